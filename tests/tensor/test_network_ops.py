"""Norms, softmax, losses, activations and image ops against NumPy references, with their gradients."""

import math
from functools import partial

import numpy as np
import pytest
from support.arrays import assert_close, assert_gradients, compute_vjp, make_random_arrays
from support.comparisons import log_softmax

from ropewalk import tensor as T

for_each_float_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])
erfc = np.vectorize(math.erfc)


def check_op(f, reference, *shapes, dtype=np.float64):
    assert_gradients(
        f, make_random_arrays(*shapes, dtype=dtype), reference, tolerance=2e-5 if dtype == np.float32 else 1e-6
    )


@for_each_float_dtype
@pytest.mark.parametrize(("axis", "eps"), [(-1, 1e-6), (1, 0), (0, 0.3), (-2, 0.3)])
@pytest.mark.parametrize("norm", [T.rms_norm, T.layer_norm])
def test_norm_covers_axis_and_all_later_axes(norm, axis, eps, dtype):
    def compute_reference(x, weight=1, bias=0):
        axes = tuple(range(3))[axis:]
        x = x - x.mean(axes, keepdims=True) if norm is T.layer_norm else x
        return x / np.sqrt((x * x).mean(axes, keepdims=True) + eps) * weight + bias

    shape = (2, 3, 37)
    for parameters in range(3):
        check_op(partial(norm, axis=axis, eps=eps), compute_reference, shape, *[shape[axis:]] * parameters, dtype=dtype)


@for_each_float_dtype
@pytest.mark.parametrize("norm", [T.rms_norm, T.layer_norm])
def test_norm_of_empty_batch_has_zero_weight_and_bias_gradients(norm, dtype):
    y, (dx, *others) = compute_vjp(
        partial(norm, axis=1), make_random_arrays((0, 2, 3), (2, 3), (6,), dtype=dtype), np.ones((0, 2, 3))
    )
    assert y.shape == dx.shape == (0, 2, 3)
    assert not any(gradient.any() for gradient in others)


def test_rms_norm_of_zero_row_is_nan_only_without_eps():
    x = np.float32([[0, 0], [3, 3]])
    assert_close(T.rms_norm(x, eps=0), [[np.nan] * 2, [1, 1]])
    assert_close(T.rms_norm(x), [[0, 0], [1, 1]])


def test_layer_norm_is_accurate_for_large_mean():
    assert_close(T.layer_norm(np.float32([9999, 10001] * 8), eps=0), [-1, 1] * 8)


@for_each_float_dtype
@pytest.mark.parametrize(("shape", "axis"), [((3, 37), -1), ((5, 2, 3), 0), ((3, 1), 1), ((0, 4), 1)])
def test_softmax_log_softmax_and_logsumexp_support_any_axis(shape, axis, dtype):
    def compute_logsumexp(x):
        return np.logaddexp.reduce(x, axis, keepdims=True)

    check_op(partial(T.softmax, axis=axis), lambda x: np.exp(x - compute_logsumexp(x)), shape, dtype=dtype)
    check_op(partial(T.log_softmax, axis=axis), lambda x: x - compute_logsumexp(x), shape, dtype=dtype)
    check_op(partial(T.logsumexp, axis=axis), lambda x: compute_logsumexp(x).squeeze(axis), shape, dtype=dtype)


def test_softmax_and_cross_entropy_are_stable_for_extreme_logits():
    x = np.float32([[1e30, 0, -np.inf], [-1e4, -1e4, -np.inf]])
    assert_close(T.softmax(x), [[1, 0, 0], [0.5, 0.5, 0]])
    assert_close(T.logsumexp(np.float32([[-np.inf] * 2, [np.inf, 0]])), [-np.inf, np.inf])
    for labels in ([0, 0], np.float32([[1, 0, 0]] * 2)):
        loss, (dx,) = compute_vjp(partial(T.cross_entropy, labels=labels), [x], np.ones(2))
        assert_close(loss, [0, math.log(2)])
        assert_close(dx, [[0, 0, 0], [-0.5, 0.5, 0]])


@for_each_float_dtype
@pytest.mark.parametrize("shape", [(2, 3, 37), (5,), (3, 1), (0, 4)])
def test_cross_entropy_accepts_class_indices_or_probabilities(shape, dtype):
    labels = np.random.default_rng(0).integers(shape[-1], size=shape[:-1])

    def compute_reference(x, probabilities):
        return -(probabilities * log_softmax(x)).sum(-1)

    check_op(
        lambda x: T.cross_entropy(x, labels),
        lambda x: compute_reference(x, np.eye(shape[-1])[labels]),
        shape,
        dtype=dtype,
    )
    check_op(T.cross_entropy, compute_reference, shape, shape, dtype=dtype)


ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu": lambda x: x * erfc(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "gelu_quick": lambda x: x * (1 + np.tanh(0.851 * x)) / 2,
    "softcap": lambda x: 30 * np.tanh(x / 30),
}


@for_each_float_dtype
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_and_derivatives_match_reference_over_wide_range(name, dtype, target):
    x = np.array([*np.linspace(-12, 12, 200), -1e5, -200, 200, 1e5], dtype)
    compute_reference = ACTIVATIONS[name]
    y, (derivative,) = compute_vjp(
        partial(T.softcap, cap=30) if name == "softcap" else getattr(T, name), [x], np.ones(204)
    )
    x_float64 = x.astype(float)
    np.testing.assert_allclose(
        y, compute_reference(x_float64), *((2e-6, 1e-7) if dtype == np.float32 else (1e-13, 1e-14))
    )
    assert_close(derivative, (compute_reference(x_float64 + 1e-4) - compute_reference(x_float64 - 1e-4)) / 2e-4, 1e-5)


def test_lookup_accumulates_gradients_of_repeated_rows():
    ids = np.array([[4, 0, 4], [299, 4, 1]])
    check_op(lambda table: T.lookup(table, ids), lambda table: table[ids], (300, 37))


def test_patch_conv_matches_einsum():
    def compute_reference(images, weight, bias):
        return np.einsum("bcyixj,ocij->byxo", images.reshape(2, 3, 2, 2, 3, 4), weight) + bias

    check_op(T.patch_conv, compute_reference, (2, 3, 4, 12), (5, 3, 2, 4), (5,))


@pytest.mark.parametrize(("pool", "reduction"), [(T.avg_pool, np.mean), (T.max_pool, np.max)])
def test_pooling_reduces_each_tile(pool, reduction):
    def compute_reference(x):
        return reduction([x[:, i::2, j::3] for i in range(2) for j in range(3)], axis=0)

    check_op(lambda x: pool(x, (2, 3)), compute_reference, (2, 4, 9, 5))


def test_max_splits_gradient_evenly_between_ties():
    x = np.float32([[2, 2], [2, 1]])
    assert_close(T.grad(T.max)(x), [[1 / 3, 1 / 3], [1 / 3, 0]])
    assert_close(T.grad(lambda x: T.maximum(x, 2).sum())(x), [[0.5, 0.5], [0.5, 0]])
    assert_close(T.grad(lambda x: T.clip(x, 1.5, 2).sum())(x), [[1, 1], [1, 0]])


def compute_ulp_error(actual, expected):
    return abs(actual.numpy() - expected) / np.spacing(abs(expected).astype(actual.dtype))


@for_each_float_dtype
def test_log_is_within_4_ulps_including_subnormals(dtype, target):
    info = np.finfo(dtype)
    x = np.concatenate([np.geomspace(info.smallest_subnormal, info.max / 2, 4001), np.linspace(0.5, 2, 4001)])
    x = x.astype(dtype)
    assert compute_ulp_error(T.log(x), np.log(x.astype(np.longdouble))).max() <= 4
    assert_close(
        T.log(np.array([0, -0.0, -1, np.inf, -np.inf, np.nan], dtype)),
        [-np.inf, -np.inf, np.nan, np.inf, np.nan, np.nan],
    )


@for_each_float_dtype
def test_erfc_has_small_relative_error_in_tail(dtype, target):
    x = np.linspace(-6, 9 if dtype == np.float32 else 26, 4001).astype(dtype)
    assert (compute_ulp_error(T.erfc(x), erfc(x.astype(float))) <= 128 + x * x).all()  # x * x is rounded before its exp
    assert_close(T.erfc(np.array([0, np.inf, -np.inf, 1e30, np.nan], dtype)), [1, 0, 2, 0, np.nan])


@for_each_float_dtype
def test_power_matches_numpy(dtype, target):
    special = np.array([-np.inf, -3e9, -3, -2, -1, -0.5, 0, 0.5, 1, 2, 3, 3e9, np.inf, np.nan], dtype)
    with np.errstate(all="ignore"):
        assert_close(T.power(special[:, None], special), special[:, None] ** special)
        for exponent in (0, 1, 2, 5, -3, 2.0):
            assert_close(T.array(special) ** exponent, special**exponent)
    x = np.geomspace(1e-6, 1e6, 301).astype(dtype)[:, None]
    y = np.linspace(-6, 6, 50).astype(dtype)
    assert compute_ulp_error(T.power(x, y), x.astype(np.longdouble) ** y).max() <= (1 if dtype == np.float32 else 256)


def test_power_has_gradients_for_base_and_exponent():
    check_op(lambda x, y: (x * x + 0.5) ** y + 2**y + x**3, lambda x, y: (x * x + 0.5) ** y + 2**y + x**3, (3, 4), (4,))
    x = np.array([0.0, 0, -2, 1, 3])
    y = np.array([2.0, 1, 3, 2.5, 0])
    _, (dx, dy) = compute_vjp(T.power, [x, y], np.ones(5))
    assert_close(dx, [0, 1, 12, 2.5, 0])
    assert_close(dy[3:], [0, math.log(3)])
