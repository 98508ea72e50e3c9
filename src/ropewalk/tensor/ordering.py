"""Prefix sums and sorting, as fixed networks of elementwise ops and gathers, which every device supports."""

import math

import numpy as np

from ropewalk.backends.interface import INDEX_DTYPE
from ropewalk.tensor.arithmetic import where
from ropewalk.tensor.core import BOOL, Array, Operand, array, normalize_axis, require_static_shape
from ropewalk.tensor.indexing import take_along_axis
from ropewalk.tensor.views import broadcast_to, concatenate, full, moveaxis, reshape, slice_axis
from ropewalk.validation import validate_integer

__all__ = ["argsort", "cumsum", "sort", "top_k"]


def cumsum(x: Operand, axis: int | None = None) -> Array:
    """Return the cumulative sums along `axis`, or of the flattened array, like `numpy.cumsum`."""
    x = array(x)
    require_static_shape("cumsum", x)
    x = x.astype(INDEX_DTYPE) if x.dtype == BOOL else x
    x = reshape(x, -1) if axis is None else x
    axis = normalize_axis(axis or 0, x.ndim)
    size = x.shape[axis]
    for shift in (1 << level for level in range(max(size - 1, 0).bit_length())):  # Hillis and Steele's scan
        sums = slice_axis(x, axis, range(shift, size)) + slice_axis(x, axis, range(size - shift))
        x = concatenate([slice_axis(x, axis, range(shift)), sums], axis)
    return x


def argsort(x: Operand, axis: int = -1, descending: bool = False) -> Array:
    """Return the int32 indices that sort `x` along `axis`. Equal elements keep their order, and NaN comes last."""
    x = array(x)
    require_static_shape("argsort", x)
    keys = moveaxis(x, normalize_axis(axis, x.ndim), 0).astype(np.float64)
    size, *other_sizes = keys.shape
    padded_size = 1 << max(size - 1, 0).bit_length()
    keys = concatenate([-keys if descending else keys, full((padded_size - size, *other_sizes), math.nan, np.float64)])
    rows = np.arange(padded_size)
    row_column = rows.reshape(-1, *[1] * len(other_sizes))
    # Indices break ties. NaN and padding compare as infinity, with an index above all others.
    indices = broadcast_to(array(row_column), keys.shape) + where(keys != keys, padded_size, 0)
    keys = where(keys != keys, math.inf, keys)
    for level in range(padded_size.bit_length() - 1):  # a bitonic sorting network
        for distance in (1 << shift for shift in range(level, -1, -1)):
            partner_keys, partner_indices = keys[array(rows ^ distance)], indices[array(rows ^ distance)]
            is_smaller = (keys < partner_keys) | ((keys == partner_keys) & (indices < partner_indices))
            takes_smaller = array((row_column & distance == 0) == (row_column & (2 << level) == 0))
            is_retained = (is_smaller & takes_smaller) | (~is_smaller & ~takes_smaller)
            keys, indices = where(is_retained, keys, partner_keys), where(is_retained, indices, partner_indices)
    return moveaxis(where(indices >= padded_size, indices - padded_size, indices)[:size], 0, axis)


def sort(x: Operand, axis: int = -1, descending: bool = False) -> Array:
    """Return `x` sorted along `axis`, in the order of `argsort`."""
    return take_along_axis(array(x), argsort(x, axis, descending), axis)


def top_k(x: Operand, k: int, axis: int = -1) -> tuple[Array, Array]:
    """Return the `k` largest elements along `axis` in descending order, and their indices."""
    x = array(x)
    axis = normalize_axis(axis, x.ndim)
    k = validate_integer("k", k, minimum=0, maximum=x.shape[axis])
    indices = slice_axis(argsort(x, axis, descending=True), axis, range(k))
    return take_along_axis(x, indices, axis), indices
