"""Attention and its gradients against a masked score matrix in NumPy."""

from functools import partial

import numpy as np
import pytest
from support.arrays import assert_close, assert_gradients, make_guarded_constant, make_random_arrays

from ropewalk import tensor as T
from ropewalk.backends import open_backend


def compute_reference_attention(
    q, k, v, scale=None, causal=True, window=None, spans=(), starts=0, places=None, sinks=None
):
    key_indices = np.arange(k.shape[-3])
    query_indices = np.array(places or range(len(key_indices) - q.shape[-3], len(key_indices)), int)[:, None]
    is_visible = key_indices <= query_indices if causal else key_indices - query_indices < (window or np.inf)
    for begin, end in spans:
        is_visible = is_visible | (begin <= query_indices) & (query_indices < end) & (begin <= key_indices) & (
            key_indices < end
        )
    is_visible = (
        is_visible & (query_indices - key_indices < (window or np.inf)) & (key_indices >= np.asarray(starts)[..., None])
    )
    k, v = (x.repeat(q.shape[-2] // k.shape[-2], -2) for x in (k, v))
    scores = np.einsum("...qhd,...khd->...hqk", q, k) * (scale or q.shape[-1] ** -0.5)
    shift = scores.max(-1, keepdims=True, initial=0)
    weights = np.exp(scores - shift) * is_visible[..., None, :, :]
    totals = weights.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(sinks[:, None, None] - shift))
    return np.einsum("...hqk,...khd->...qhd", weights / np.maximum(totals, 1e-300), v)


# Batch shape, query count, key count, head count, KV head count, and options.
# A work item holds 64 to 256 tokens, and iterates over the other side in blocks of 96 or 192.
CASES = {
    "one token": ((), 1, 1, 1, 1, {}),
    "one block": ((), 64, 64, 2, 2, {}),
    "grouped": ((), 131, 131, 6, 2, {}),
    "several blocks": ((), 401, 401, 2, 1, {"window": 250}),
    "large items": ((), 270, 270, 32, 32, {"starts": np.repeat([0, 200], [200, 70])}),
    "bidirectional": ((), 65, 65, 2, 1, {"causal": False}),
    "more queries": ((2,), 70, 9, 1, 1, {"causal": False}),
    "fewer queries": ((2,), 3, 129, 2, 1, {}),
    "window": ((), 200, 200, 1, 1, {"window": 66}),
    "window of one": ((), 66, 70, 1, 1, {"window": 1}),
    "bidirectional window": ((2,), 70, 70, 1, 1, {"window": 5, "causal": False}),
    "spans": ((), 140, 140, 2, 1, {"spans": [(0, 3), (60, 130), (135, 135)]}),
    "spans in a window": ((2,), 50, 80, 1, 1, {"spans": [(20, 70)], "window": 9}),
    "packed": ((), 150, 150, 2, 2, {"starts": np.repeat([0, 10, 64, 129], [10, 54, 65, 21])}),
    "starts by sequence": ((2,), 3, 5, 1, 1, {"starts": np.array([[-7, 1, 2], [2, 2**31 - 1, 0]])}),
    "explicit query indices": ((2,), 5, 140, 2, 1, {"places": [139, 0, 64, 63, 64], "window": 70}),
    "batches": ((2, 3), 23, 23, 4, 2, {}),
    "no queries": ((), 0, 5, 2, 1, {}),
    "no keys": ((), 3, 0, 2, 1, {"causal": False}),
    "no sequences": ((0,), 4, 4, 2, 1, {}),
}


def check_case(name, head_size, dtype, **extra_options):
    batch_shape, query_count, key_count, head_count, kv_head_count, options = CASES[name]
    inputs = make_random_arrays(
        (*batch_shape, query_count, head_count, head_size),
        *[(*batch_shape, key_count, kv_head_count, head_size)] * 2,
        dtype=dtype,
    )
    function, reference = (partial(f, **options, **extra_options) for f in (T.attention, compute_reference_attention))
    assert_gradients(
        function, [*map(make_guarded_constant, inputs)], reference, tolerance=2e-5 if dtype == np.float32 else 1e-6
    )


@pytest.mark.parametrize("name", CASES)
def test_attention_mask_matches_reference(name):
    check_case(name, 4, np.float64)


def test_attention_supports_odd_head_size_and_scale_on_every_target(target):
    for name in ("grouped", "spans in a window"):
        check_case(name, 21, np.float32, scale=0.4)


@pytest.mark.parametrize("name", ["grouped", "batches", "starts by sequence", "explicit query indices"])
def test_attention_with_sinks_matches_reference(name):
    batch_shape, query_count, key_count, head_count, kv_head_count, options = CASES[name]
    kv_shape = (*batch_shape, key_count, kv_head_count, 4)
    inputs = make_random_arrays((*batch_shape, query_count, head_count, 4), kv_shape, kv_shape, (head_count,))
    assert_gradients(
        lambda q, k, v, sinks: T.attention(q, k, v, sinks=sinks, **options),
        inputs,
        lambda q, k, v, sinks: compute_reference_attention(q, k, v, sinks=sinks, **options),
    )


def test_attention_supports_large_head_size():
    check_case("grouped", 130, np.float64)


def test_attention_gradient_is_bitwise_independent_of_thread_and_head_count():
    """With fewer heads, a work item holds fewer tokens."""

    def compute_gradients(threads, values):
        inputs = [T.placeholder(x.shape, x.dtype) for x in values]
        outputs = T.grad(lambda *x: T.square(T.attention(*x, window=210)).sum(), (0, 1, 2))(*inputs)
        return T.Program(open_backend(threads), inputs, outputs)(*values)

    values = make_random_arrays(*[(300, 32, 4)] * 3)
    for with_all_heads, with_one_head in zip(
        compute_gradients(3, values), compute_gradients(1, [x[:, :1] for x in values]), strict=True
    ):
        assert np.array_equal(with_all_heads[:, :1], with_one_head)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_attention_weights_are_accurate_to_few_ulps(dtype, target):
    """Each query attends to two keys, whose scores are 0 and the query's value, in units of log 2."""
    powers = np.linspace(-100, 0, 4001).astype(dtype)
    pair = np.array([0, 1], dtype).reshape(2, 1, 1)
    actual = T.attention(powers.reshape(-1, 1, 1), pair, pair, scale=np.log(2), causal=False).numpy().ravel()
    np.testing.assert_allclose(actual, 1 / (1 + 2 ** -powers.astype(float)), rtol=3 * np.finfo(dtype).eps)


def test_attention_does_not_overflow_on_large_scores():
    q, k, v = make_random_arrays(*[(70, 1, 4)] * 3)
    argmax_keys = np.where(np.tri(70), q[:, 0] @ k[:, 0].T, -np.inf).argmax(1)
    assert_close(T.attention(q * 1e8, k, v), v[argmax_keys])


def test_attention_memory_is_linear_in_token_count():
    def measure_memory(token_count):
        inputs = [T.placeholder((token_count, 2, 4), np.float64) for _ in range(3)]
        gradients = T.grad(lambda *x: T.square(T.attention(*x)).sum(), (0, 1, 2))(*inputs)
        return T.Program(open_backend(1), inputs, gradients).compiled.nbytes

    assert measure_memory(8192) < 4.5 * measure_memory(2048) < 8192**2


@pytest.mark.parametrize("non_finite_value", [np.nan, np.inf])
def test_non_finite_value_affects_only_attending_queries(non_finite_value):
    q, k, v = np.random.default_rng(0).normal(size=(3, 2, 9, 1, 8)).astype(np.float32)
    expected = T.attention(q, k, v).numpy()
    v[0, 5, 0, 3] = non_finite_value
    actual = T.attention(q, k, v).numpy()
    assert np.isnan(actual[0, 5:]).all()
    assert np.array_equal(actual[0, :5], expected[0, :5])
    assert np.array_equal(actual[1], expected[1])
