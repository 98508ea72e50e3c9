"""Prefix sums, sorting, log-sigmoid and `ignore_index`, compared with NumPy."""

import numpy as np
import pytest

from ropewalk import InputError, optim
from ropewalk import tensor as T


@pytest.mark.parametrize(("shape", "axis"), [((1,), 0), ((13,), None), ((3, 6), 1), ((5, 2, 2), -3)])
def test_cumsum_and_its_gradient_match_numpy(shape, axis):
    x = np.random.default_rng(0).normal(size=shape)
    np.testing.assert_allclose(T.cumsum(x, axis).numpy(), np.cumsum(x, axis))
    gradient = T.grad(lambda values: (T.cumsum(values, axis) * x).sum())(T.array(x))
    np.testing.assert_allclose(gradient.numpy(), np.flip(np.cumsum(np.flip(x, axis), axis), axis))


@pytest.mark.parametrize(("shape", "axis"), [((1,), 0), ((8,), 0), ((40, 11), -1), ((5, 2, 2), 0)])
def test_argsort_is_stable_and_puts_nan_last(shape, axis):
    x = np.random.default_rng(0).choice([-np.inf, -1, 0, 0.5, 2, np.inf, np.nan], shape).astype(np.float32)
    np.testing.assert_array_equal(T.argsort(x, axis).numpy(), np.argsort(x, axis, stable=True))
    np.testing.assert_array_equal(T.sort(x, axis, descending=True).numpy(), -np.sort(-x, axis))


def test_top_k_returns_largest_values_with_gradient():
    x = T.array([[1.0, 5, 3, 5, 0], [9, 2, 4, 8, 7]])
    values, indices = T.top_k(x, 2)
    assert (values.tolist(), indices.tolist()) == ([[5, 5], [9, 8]], [[1, 3], [0, 3]])
    assert T.grad(lambda x: T.top_k(x, 2)[0].sum())(x).tolist() == [[0, 1, 0, 1, 0], [1, 0, 0, 1, 0]]
    with pytest.raises(InputError, match="k must be"):
        T.top_k(x, 6)


def test_log_sigmoid_does_not_overflow():
    x = np.float32([-200, -3, 0, 3, 200])
    np.testing.assert_allclose(T.log_sigmoid(x).numpy(), -np.logaddexp(0, -x), atol=1e-6)
    np.testing.assert_allclose(
        T.grad(lambda x: T.log_sigmoid(x).sum())(x).numpy(), np.exp(-np.logaddexp(0, x)), atol=1e-6
    )


def test_ignored_labels_have_no_loss_or_gradient():
    logits = T.array(np.log([[0.5, 0.5], [0.9, 0.1], [0.2, 0.8]]))
    loss, gradient = T.value_and_grad(optim.cross_entropy().function)(logits, T.array([0, -100, 1]))
    assert loss.item() == pytest.approx(-np.log(0.4) / 2)
    np.testing.assert_allclose(gradient.numpy(), [[-0.25, 0.25], [0, 0], [0.1, -0.1]], atol=1e-12)
