"""Expert matmuls and recurrent ops on the GPU, against NumPy and the CPU back end."""

import numpy as np
import pytest
from support.gpu_devices import HAS_GPU, compute_relative_error, open_test_backend, run_function
from support.stored_matrices import RandomMatrix, draw_normal

from ropewalk import tensor as T
from ropewalk.backends import open_backend
from ropewalk.backends.recurrent_state import get_convolution_state_size, get_delta_rule_state_size
from ropewalk.formats import StoredTensor
from ropewalk.tensor.recurrent import RecurrentState, apply_delta_rule, convolve_causal


def store_experts(backend, type_name, *shape):
    matrix = RandomMatrix(type_name, shape[0] * shape[1], shape[2])
    data = matrix.tensor.read().reshape(*shape[:2], -1)
    tensor = StoredTensor.from_bytes_factory(matrix.tensor.type, shape, lambda: data)
    return T.wrap_storage(backend.store_matrix(tensor), shape)


@pytest.mark.parametrize(("exact", "tolerance"), [(False, 1e-2), (True, 1e-5)])
def test_routed_experts_match_cpu_and_are_batch_invariant(exact, tolerance):
    x = draw_normal(200 if HAS_GPU else 25, 256)

    def compile_layer(backend):
        tokens = T.placeholder((T.SymbolicDim("tokens", len(x)), 256))
        ids = T.select_experts(T.linear(tokens, RandomMatrix("F32", 5, 256).store_on(backend)), 2)
        scale, bias = (T.array(values) for values in draw_normal(2, 5, 96))
        gate = T.expert_linear(tokens, store_experts(backend, "Q4_K", 5, 96, 256), ids, scale=scale, bias=bias)
        up = T.expert_linear(tokens, store_experts(backend, "Q6_K", 5, 96, 256), ids)
        down = T.expert_linear(gate * up, store_experts(backend, "MXFP4", 5, 40, 96), ids)
        return T.Program(backend, [tokens], [T.sum_experts(down)])

    layer = compile_layer(open_test_backend(exact))
    actual = layer(x)[0].copy()
    assert compute_relative_error(actual, compile_layer(open_backend(exact=True))(x)[0]) < tolerance
    for count in (1, 3):
        np.testing.assert_array_equal(layer(x[4 : 4 + count])[0], actual[4 : 4 + count])


def test_expert_gradients_match_cpu(gpu):
    ids = np.array([[0, 2], [2, 1], [0, 1]], np.int32)

    def compute_gradients(backend):
        matrices = store_experts(backend, "Q8_0", 3, 20, 32)
        gradients = T.grad(lambda v: T.tanh(T.expert_linear(v[0], matrices, ids, low_rank=(v[1], v[2])) / 9).sum())
        return run_function(
            backend, lambda *v: gradients(list(v)), draw_normal(3, 32), draw_normal(3, 2, 32), draw_normal(3, 2, 20)
        )

    for actual, expected in zip(compute_gradients(gpu), compute_gradients(open_backend(exact=True)), strict=True):
        assert compute_relative_error(actual, expected) < 1e-2


def make_delta_inputs(token_count):
    q, k = draw_normal(2, token_count, 1, 40) / 7
    decay, beta = 1 / (1 + np.exp(draw_normal(2, token_count, 2)))
    return q, k, draw_normal(token_count, 2, 10), decay, beta


def test_cached_recurrence_with_drafts_and_snapshots_matches_cpu(gpu):
    inputs = make_delta_inputs(6)
    offset = get_convolution_state_size(64, 4)
    snapshots = np.int32([-1, 2, -1, -1, -1, -1])
    # Slot 0 logs two drafts and accepts one. Slot 2 continues from the snapshot after the second token.
    tables = np.int32([[[0, 3, 5, 0, -1], [5, 6, 6, 1, -1]], [[0, 2, 2, 2, 0], [2, 5, 6, 0, 1]]])

    def run_steps(backend):
        pool = backend.reserve_slots(offset + get_delta_rule_state_size(2, 40, 10), 3)
        for slot in range(3):
            pool.commit_page(slot)

        def compute_step(table, snapshots, q, k, v, decay, beta):
            state = RecurrentState(T.wrap_storage(pool), 0, table, snapshots)
            v = convolve_causal(v.reshape(6, 20), T.array(draw_normal(4, 20)), state).reshape(v.shape)
            return [apply_delta_rule(q, k, v, decay, beta, state._replace(offset=offset))]

        steps = zip(tables, (snapshots, np.full_like(snapshots, -1)), strict=True)
        return np.stack([run_function(backend, compute_step, *step, *inputs)[0] for step in steps])

    assert compute_relative_error(run_steps(gpu), run_steps(open_backend())) < 1e-5


def test_delta_rule_gradients_match_cpu(gpu):
    positions = T.array(np.r_[0:12, 0:7].astype(np.int32))

    def compute_gradients(*inputs):
        return T.grad(lambda values: T.tanh(apply_delta_rule(*values, positions)).sum())(list(inputs))

    results = (run_function(backend, compute_gradients, *make_delta_inputs(19)) for backend in (gpu, open_backend()))
    for actual, expected in zip(*results, strict=True):
        assert compute_relative_error(actual, expected) < 1e-5
