"""Type promotion, conversion and printing of arrays, and the errors for invalid operations."""

import numpy as np
import pytest
from support.arrays import assert_close
from support.stored_matrices import RandomMatrix

from ropewalk import InputError
from ropewalk import tensor as T
from ropewalk.backends import open_backend


def make_ones(*shape, dtype=np.float32):
    return T.array(np.ones(shape, dtype))


def make_integers(*shape):
    return make_ones(*shape, dtype=int)


def test_promotion_gives_python_scalars_32_bits_or_array_dtype():
    arrays = [
        T.array([1.5]),
        T.array([1]),
        T.array(np.ones(1)),
        make_ones(1, dtype=float) * 2,
        make_ones(1) * np.float64(2),
    ]
    arrays += [
        (make_ones(1) > 0) * 0.5,
        make_ones(1).astype(int),
        np.ones(1, "f4") - make_ones(1),
        np.ones(1, bool) & (make_ones(1) > 0),
    ]
    assert [array.dtype.str[1:] for array in arrays] == ["f4", "i4", "f8", "f8", "f4", "f4", "i4", "f4", "b1"]


def test_promotion_converts_int32_for_division_and_float_scalars():
    counts = T.arange(3)
    for halves in (counts / 2, counts * 0.5, counts / (counts * 0 + 2)):
        np.testing.assert_array_equal(halves.numpy(), np.float32([0, 0.5, 1]), strict=True)


def test_str_shows_values_if_array_can_be_evaluated():
    assert str(T.arange(2) + 1) == "Array([1, 2], int32)"
    assert str(T.placeholder((2,)) + 1) == repr(make_ones(2) + 1) == "Array(add, float32[2])"


def test_astype_int32_truncates_and_saturates():
    assert T.array([-1.9, 1.9, 1e20, -np.inf, np.nan]).astype(np.int32).tolist() == [-1, 1, 2**31 - 1, -(2**31), 0]


def test_scalar_array_converts_and_formats_as_number():
    x = make_ones(2, 3).sum() / 4
    assert (float(x), int(x), bool(x), f"{x:.2f}") == (1.5, 1, True, "1.50")
    assert [row.shape for row in make_ones(2, 3)] == [(3,), (3,)]


def test_ops_accept_numpy_arrays():
    x = np.arange(6.0).reshape(2, 3)
    assert_close(T.transpose(x).flatten(), x.T.flatten())
    assert_close(T.split(x, np.array([1]), 1)[1], x[:, 1:])
    assert_close(T.take(x, [2], 1), x[:, [2]])
    assert_close(T.astype(x, np.float32), x)
    assert_close(T.linear(x, x), x @ x.T)
    assert_close(T.lookup(x, [1]), x[[1]])


INVALID_OPERATIONS = {
    r"\(2, 3\) and \(4,\) do not broadcast": lambda: make_ones(2, 3) + make_ones(4),
    r"\(n, 3\) and \(8, 3\) do not broadcast": lambda: T.placeholder((T.SymbolicDim("n", 8), 3)) + make_ones(8, 3),
    "too large": lambda: T.ones((2**35, 1)) + T.ones(2**35),
    "float32 and float64": lambda: make_ones(3) * make_ones(3, dtype=np.float64),
    "not int32": lambda: T.exp(make_integers(3)),
    "not complex64": lambda: make_ones(3, dtype=np.complex64),
    "not floaty": lambda: make_ones(3).astype("floaty"),
    "do not fit an array's int32": lambda: T.array([2**31]),
    "cannot be converted to an array": lambda: T.array([[1], [1, 2]]),
    r"cannot be reshaped to \(4, -1\)": lambda: make_ones(2, 3).reshape(4, -1),
    r"\[-2, -3\] is not a shape": lambda: make_ones(2, 3).reshape(-2, -3),
    r"cannot be reshaped to \(-1,\)": lambda: T.placeholder((T.SymbolicDim("n", 8), 3)).reshape(-1),
    "Axis 2 is out of range": lambda: make_ones(2, 3).sum(2),
    "repeated axis": lambda: make_ones(2, 3).transpose(0, -2),
    "no maximum or minimum": lambda: make_ones(0, 3).max(0),
    "cannot be concatenated": lambda: T.concatenate([make_ones(2, 3), make_ones(2, 4)]),
    "no arrays to concatenate": lambda: T.concatenate([]),
    "equal sections": lambda: T.split(make_ones(5), 2),
    "Indices must be integers": lambda: make_ones(2, 3)[make_ones(2)],
    "Index -3 is out of range for an axis of size 2": lambda: make_ones(2, 3)[[0, -3]],
    "Index 3 is out of range for an axis of size 3": lambda: make_ones(2, 3)[:, 3],
    "no rows": lambda: make_ones(0, 3)[make_integers(2) + 0],
    "Too many indices": lambda: make_ones(2)[0, 0],
    "one ellipsis": lambda: make_ones(2)[..., ...],
    "scale must be finite": lambda: T.attention(*[make_ones(2, 1, 4)] * 3, scale=np.inf),
    "mask of size 3": lambda: make_ones(2)[make_ones(3) > 0],
    "cannot be converted to a scalar": lambda: bool(make_ones(2) > 0),
    "equal inner dimensions": lambda: make_ones(2, 3) @ make_ones(2, 3),
    "linear needs": lambda: T.linear(make_ones(2, 3), make_ones(3, 4)),
    "lookup needs": lambda: T.lookup(make_ones(4), make_integers(2)),
    "eps must be": lambda: T.rms_norm(make_ones(3), eps=-1),
    r"weight or bias of shape \(1,\)": lambda: T.layer_norm(make_ones(2, 3), make_ones(1)),
    "integer labels of shape": lambda: T.cross_entropy(make_ones(2, 3), make_integers(3)),
    "tiles of 2": lambda: T.avg_pool(make_ones(4, 5, 1), 2),
    "patch weight": lambda: T.patch_conv(make_ones(3, 4, 4), make_ones(1, 2, 2, 2)),
    "are incompatible": lambda: T.attention(make_ones(2, 3, 4), make_ones(2, 2, 4), make_ones(2, 2, 4)),
    "window must be a positive integer, not 0": lambda: T.attention(*[make_ones(2, 1, 4)] * 3, window=0),
    "not within 2 tokens": lambda: T.attention(*[make_ones(2, 1, 4)] * 3, spans=[(1, 3)]),
    "rope needs": lambda: T.rope(make_ones(2, 1, 8), make_integers(3), T.Rope(dims=8)),
    "10 or more": lambda: T.rope(make_ones(2, 1, 8), make_integers(2), T.Rope(dims=10)),
    "cannot take 2 axes": lambda: T.rope(
        make_ones(2, 1, 8), make_integers(2, 2), T.Rope(mode="mrope", sections=(2, 1, 1))
    ),
    "even number": lambda: T.Rope(dims=7),
    "4 positive frequency factors": lambda: T.Rope(dims=8, frequency_factors=(1.0, 2.0)),
    "original_context cannot be 0": lambda: T.Rope(dims=8, scaling="yarn", factor=4),
    r"float scalar, not float32 of shape \(2,\)": lambda: T.grad(T.exp)(make_ones(2)),
    "Argument 0 has no gradient": lambda: T.grad(T.sum)(make_integers(2)),
    "Argument 1 has no gradient": lambda: T.grad(T.linear, 1)(
        make_ones(4), RandomMatrix("F16", 2, 4).store_on(open_backend())
    ),
    "argnums is 1": lambda: T.grad(T.sum, 1)(make_ones(2)),
    "hashable values": lambda: T.compile(lambda x, _: x)(make_ones(2), set()),
    "has no value": lambda: T.compile(lambda x: x if x > 0 else -x)(make_ones()),
}


@pytest.mark.parametrize("message", INVALID_OPERATIONS)
def test_invalid_operation_raises_input_error_when_recorded(message):
    with pytest.raises(InputError, match=message):
        INVALID_OPERATIONS[message]()
