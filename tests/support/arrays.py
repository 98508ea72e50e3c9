"""Random inputs and gradient checks for tests of the tensor library."""

import ctypes
import mmap
import os

import numpy as np

from ropewalk import tensor as T
from ropewalk.integer_math import ceil_div
from ropewalk.tensor.core import make_constant


def make_random_arrays(*shapes, dtype=np.float64, seed=0):
    """Return one standard normal array per shape."""
    rng = np.random.default_rng(seed)
    return [np.asarray(rng.standard_normal(shape), dtype) for shape in shapes]


def make_guarded_constant(values, at_end=True):
    """Return a constant that ends (or starts) at a guard page, so that an out-of-bounds read causes a fault."""
    if os.name != "posix":
        return T.array(values)
    page_bytes = mmap.PAGESIZE
    capacity = ceil_div(values.nbytes, page_bytes) * page_bytes
    memory = np.frombuffer(mmap.mmap(-1, capacity + 2 * page_bytes), np.uint8)
    for guard_offset in (0, page_bytes + capacity):
        address = ctypes.c_void_p(memory.ctypes.data + guard_offset)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page_bytes), 0) == 0
    data = np.ndarray(values.shape, values.dtype, memory, page_bytes + (capacity - values.nbytes) * at_end)
    data[...] = values
    return make_constant(data)


def assert_close(actual, expected, tolerance=None):
    """Assert equal shapes and close values. The default `tolerance` depends on the dtype of `actual`."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    tolerance = tolerance or {2: 2e-3, 4: 2e-5, 8: 1e-11}[actual.itemsize]
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def compute_vjp(f, inputs, dy):
    """Return `f(*inputs)` and the gradient of each input, given the output's gradient `dy`."""

    def compute_loss(*arrays):
        y = f(*arrays)
        return (y.astype(np.float64) * T.array(dy, np.float64)).sum(), y

    (_, y), gradients = T.evaluate(T.value_and_grad(compute_loss, range(len(inputs)))(*inputs))
    assert [(gradient.shape, gradient.dtype) for gradient in gradients] == [(x.shape, x.dtype) for x in inputs]
    return y.numpy(), [gradient.numpy() for gradient in gradients]


def assert_gradients(f, inputs, reference=None, step=1e-6, tolerance=1e-6):
    """Compare each input's gradient with a central difference of `f`, or of `reference`, in a random direction."""
    arrays = [x if isinstance(x, T.Array) else T.array(x) for x in inputs]
    values = [x.numpy().astype(np.float64) for x in arrays]
    dy, *directions = make_random_arrays(f(*arrays).shape, *[x.shape for x in values], seed=1)
    y, gradients = compute_vjp(f, arrays, dy)
    if reference:
        assert_close(y, reference(*values))
    evaluate = reference or (lambda *perturbed: f(*map(T.array, perturbed)).numpy())
    for index, (gradient, direction) in enumerate(zip(gradients, directions, strict=True)):
        y_plus, y_minus = (
            evaluate(*values[:index], values[index] + sign * step * direction, *values[index + 1 :]) for sign in (1, -1)
        )
        expected = (dy * (y_plus - y_minus)).sum() / (2 * step)
        terms = gradient * direction
        assert abs(terms.sum() - expected) <= tolerance * (1 + np.linalg.norm(terms.ravel())), f"input {index}"
