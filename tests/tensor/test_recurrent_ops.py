"""The causal convolution and the gated delta rule, against NumPy: on packed sequences, and over cached state."""

from functools import partial

import numpy as np
import pytest
from support.arrays import assert_close, assert_gradients, make_random_arrays
from support.comparisons import assert_bitwise_equal

from ropewalk import InputError
from ropewalk import tensor as T
from ropewalk.backends import open_backend
from ropewalk.backends.recurrent_state import (
    MAX_LOGGED_TOKENS,
    SequenceField,
    get_convolution_state_size,
    get_delta_rule_state_size,
)

TOKEN_COUNT = 37
POSITIONS = np.concatenate([np.arange(length) for length in (1, 2, 34)])


def convolve_reference(x, weight, positions, dilation):
    result = np.zeros_like(x)
    for token, position in enumerate(positions):
        for lag, factors in enumerate(weight[::-1]):
            if lag * dilation <= position:
                result[token] += factors * x[token - lag * dilation]
    return result


def apply_delta_rule_reference(q, k, v, decay, beta, positions, grouped):
    head_count = v.shape[1]
    heads = np.arange(head_count)
    key_heads = heads // (head_count // q.shape[1]) if grouped else heads % q.shape[1]
    result = np.zeros_like(v)
    for token, position in enumerate(positions):
        if position == 0:
            state = np.zeros((head_count, q.shape[2], v.shape[2]))
        key = k[token, key_heads]
        state = state * decay[token, :, None, None]
        correction = beta[token, :, None] * (v[token] - np.einsum("hk,hkv->hv", key, state))
        state = state + key[:, :, None] * correction[:, None, :]
        result[token] = np.einsum("hk,hkv->hv", q[token, key_heads], state)
    return result


def make_delta_rule_inputs(key_size, value_size, dtype):
    key_shape = (TOKEN_COUNT, 2, key_size)
    shapes = key_shape, key_shape, (TOKEN_COUNT, 6, value_size), (TOKEN_COUNT, 6), (TOKEN_COUNT, 6)
    q, k, v, decay, beta = make_random_arrays(*shapes, dtype=dtype)
    return [q, k / key_size**0.5, v, 1 / (1 + np.exp(-decay - 2)), 1 / (1 + np.exp(-beta))]


@pytest.mark.parametrize(("kernel_size", "dilation"), [(4, 1), (3, 3), (1, 1)])
def test_packed_convolution_and_gradients_match_reference(kernel_size, dilation):
    assert_gradients(
        lambda x, weight: T.convolve_causal(x, weight, T.array(POSITIONS), dilation),
        make_random_arrays((TOKEN_COUNT, 5), (kernel_size, 5)),
        partial(convolve_reference, positions=POSITIONS, dilation=dilation),
    )


@pytest.mark.parametrize(("key_size", "value_size", "grouped"), [(19, 70, False), (16, 64, True)])
def test_packed_delta_rule_and_gradients_match_reference(key_size, value_size, grouped, target):
    assert_gradients(
        lambda *inputs: T.apply_delta_rule(*inputs, T.array(POSITIONS), grouped),
        make_delta_rule_inputs(key_size, value_size, np.float64),
        partial(apply_delta_rule_reference, positions=POSITIONS, grouped=grouped),
    )


class CachedOp:
    """Runs `apply_op(*inputs, state)` on rows of `inputs`, over three slots that start with invalid contents."""

    def __init__(self, apply_op, inputs, float_count):
        backend = open_backend(threads=2)
        slots = backend.reserve_slots(64 + float_count, 3)
        slots.memory[:] = np.nan
        token_dim = T.SymbolicDim("tokens", 2 * TOKEN_COUNT)
        operands = [T.placeholder((token_dim, *values.shape[1:])) for values in inputs]
        sequences = T.placeholder((T.SymbolicDim("sequences", 2), len(SequenceField)), np.int32)
        snapshot_slots = T.placeholder((token_dim,), np.int32)
        result = apply_op(*operands, T.RecurrentState(T.wrap_storage(slots), 64, sequences, snapshot_slots))
        self._program = T.Program(backend, [sequences, snapshot_slots, *operands], [result])
        self._inputs = inputs

    def run_step(self, rows, sequences, snapshot_slots=None):
        snapshots = np.array([(snapshot_slots or {}).get(row, -1) for row in rows], np.int32)
        return self._program(np.int32(sequences), snapshots, *[values[rows] for values in self._inputs])[0].copy()


def make_cached_convolution():
    x, weight = make_random_arrays((TOKEN_COUNT, 1030), (3, 1030), dtype=np.float32)
    op = CachedOp(
        lambda x, state: T.convolve_causal(x, T.array(weight), state, 2), [x], get_convolution_state_size(1030, 3, 2)
    )
    return op, convolve_reference(x, weight, range(TOKEN_COUNT), 2)


def make_cached_delta_rule():
    inputs = make_delta_rule_inputs(19, 70, np.float32)
    op = CachedOp(T.apply_delta_rule, inputs, get_delta_rule_state_size(6, 19, 70))
    return op, apply_delta_rule_reference(*inputs, range(TOKEN_COUNT), grouped=False)


@pytest.mark.parametrize("make_op", [make_cached_convolution, make_cached_delta_rule])
def test_cached_op_is_independent_of_chunks_drafts_and_snapshots(make_op, target):
    op, expected = make_op()
    rows = list(range(TOKEN_COUNT))
    outputs = op.run_step(rows, [[0, TOKEN_COUNT, TOKEN_COUNT, 0, -1]], snapshot_slots={10: 2})
    assert_close(outputs, expected)

    generator = np.random.default_rng(0)
    for _ in range(10):
        start = 0
        replay_count = -1
        while start < TOKEN_COUNT:
            stop = min(TOKEN_COUNT, start + generator.integers(1, 5))
            accepted = rows[stop:][: generator.integers(MAX_LOGGED_TOKENS + 1)]
            rejected = generator.integers(TOKEN_COUNT, size=generator.integers(MAX_LOGGED_TOKENS + 1 - len(accepted)))
            step_rows = [*rows[start:stop], *accepted, *rejected]
            result = op.run_step(step_rows, [[0, stop - start, len(step_rows), 1, replay_count]])
            valid_count = stop - start + len(accepted)
            assert_bitwise_equal(result[:valid_count], outputs[start : start + valid_count])
            start += valid_count
            replay_count = len(accepted)

    step_rows = rows[:5] + rows[11:20]  # a new sequence, and one that resumes from the snapshot
    assert_bitwise_equal(op.run_step(step_rows, [[0, 5, 5, 0, -1], [5, 14, 14, 2, 0]]), outputs[step_rows])


def test_inconsistent_arguments_raise_input_error():
    q, k, v, decay, beta = map(T.array, make_delta_rule_inputs(4, 4, np.float32))
    with pytest.raises(InputError, match="incompatible"):
        T.apply_delta_rule(q, k, v[:, :5], decay[:, :5], beta[:, :5], T.array(POSITIONS))
    with pytest.raises(InputError, match="position for each row"):
        T.apply_delta_rule(q, k, v, decay, beta, T.array(POSITIONS[1:]))
    with pytest.raises(InputError, match="kernel_size, channels"):
        T.convolve_causal(decay, T.ones((4, 5)), T.array(POSITIONS))
    with pytest.raises(InputError, match="does not fit"):
        CachedOp(T.apply_delta_rule, make_delta_rule_inputs(4, 4, np.float32), get_delta_rule_state_size(6, 4, 4) - 1)
