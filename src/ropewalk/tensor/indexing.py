"""NumPy indexing, implemented with slices and one gather."""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from ropewalk.backends.graph import get_max_size
from ropewalk.backends.interface import INDEX_DTYPE
from ropewalk.errors import InputError
from ropewalk.tensor.arithmetic import where
from ropewalk.tensor.core import (
    BOOL,
    CONSTANT,
    FLOAT16,
    Array,
    Op,
    Operand,
    array,
    broadcast_shapes,
    normalize_axis,
    require_static_shape,
)
from ropewalk.tensor.views import moveaxis, reshape, slice_axis

__all__ = ["index", "take", "take_along_axis"]

# Marks computed indices, so that evaluation can report one that is out of range. Kernels only clamp them.
BOUNDS_CHECK = Op("bounded", definition=lambda indices, low, high: indices)


def make_index_error(index: int, size: int) -> InputError:
    """Return the error for an `index` outside an axis of `size` elements."""
    return InputError(f"Index {index} is out of range for an axis of size {size}.")


def check_bounds(indices: Operand, size: int, allow_negative: bool = True) -> Array:
    """Return int32 `indices` that must lie in [-size, size), or in [0, size) unless `allow_negative`.

    Constant indices raise InputError immediately; computed ones raise it at evaluation.
    """
    indices = array(indices)
    low = -size if allow_negative else 0
    if indices.dtype != INDEX_DTYPE:
        raise InputError(f"Indices must be integers, not {indices.dtype}.")
    if 0 in indices.shape:
        return indices
    if indices.op is not CONSTANT:
        return BOUNDS_CHECK.make_node([indices], indices.shape, INDEX_DTYPE, low=low, high=size)
    for extremum in (indices.data.min(), indices.data.max()):
        if not low <= extremum < size:
            raise make_index_error(extremum, size)
    return indices


_TAKE = Op("take")
_SCATTER_ADD = Op("scatter_add")
_SCATTER_ADD.register_gradient(lambda dy, y, values, rows: (_TAKE.make_node([dy, rows], values.shape, dy.dtype), None))


@_TAKE.register_gradient
def _differentiate_take(dy: Array, y: Array, x: Array, rows: Array) -> tuple[Array, None]:
    dy = dy.astype(np.float32) if dy.dtype == FLOAT16 else dy
    return _SCATTER_ADD.make_node([dy, rows], x.shape, dy.dtype).astype(x.dtype), None


def _take_rows(x: Array, rows: Array) -> Array:
    if x.shape[0] == 0 and 0 not in rows.shape:
        raise InputError(f"An array of shape {x.shape} has no rows to index.")
    flat_rows = rows if rows.ndim == 1 else reshape(rows, -1)
    result = _TAKE.make_node([x, flat_rows], (*flat_rows.shape, *x.shape[1:]), x.dtype)
    return reshape(result, (*rows.shape, *x.shape[1:]))


def take(x: Array, indices: Operand, axis: int = 0) -> Array:
    """Return the elements of `x` at `indices` along `axis`, like `numpy.take`."""
    return index(x, (*[slice(None)] * normalize_axis(axis, x.ndim), array(indices)))


def take_along_axis(x: Array, indices: Operand, axis: int = -1) -> Array:
    """Index each 1-D slice of `x` along `axis` with the matching slice of `indices`, which has the rank of `x`."""
    indices = array(indices)
    axis = normalize_axis(axis, x.ndim)
    if indices.ndim != x.ndim:
        raise InputError(f"indices of shape {indices.shape} must have as many dimensions as x, of shape {x.shape}.")
    grid = np.indices(x.shape, sparse=True)
    return index(x, (*grid[:axis], indices, *grid[axis + 1 :]))


def index(x: Operand, key: Any) -> Array:
    """Return `x[key]`. A boolean mask is evaluated immediately, since the result's shape depends on it.

    Raises InputError if `key` is invalid or out of range.
    """
    x = array(x)
    if isinstance(key, Array) and key.dtype == INDEX_DTYPE and x.shape:
        return _take_rows(x, check_bounds(key, get_max_size(x.shape[0])))
    if not x.shape and isinstance(key, Array):
        raise InputError("A 0-dimensional array has no rows to index.")
    require_static_shape("Indexing by anything but one integer array", x)
    items, are_adjacent = _normalize_key(x, key if isinstance(key, tuple) else (key,))
    advanced_indices: dict[int, Array] = {}
    shape: list[int] = []
    axis = 0
    for item in items:
        if item is None:
            shape.append(1)
            continue
        size = x.shape[axis]
        if isinstance(item, Array):
            advanced_indices[len(shape)] = check_bounds(item, size)
            shape.append(size)
        elif isinstance(item, slice):
            x = slice_axis(x, axis, _resolve_slice(size, item))
            shape.append(x.shape[axis])
        elif -size <= item < size:
            x = slice_axis(x, axis, range(item % size, item % size + 1))
        else:
            raise make_index_error(item, size)
        axis += 1
    x = reshape(x, shape)
    return _gather_axes(x, advanced_indices, are_adjacent) if advanced_indices else x


def _resolve_slice(size: int, item: slice) -> range:
    try:
        return range(size)[item]
    except (TypeError, ValueError) as error:
        raise InputError(f"{item} is not valid: {error}.") from error


@dataclass(frozen=True, eq=False)
class _MaskAxis:
    """One axis of a boolean mask: the coordinates of the true elements, and the mask's size along that axis."""

    indices: Array
    size: int


def _normalize_key(x: Array, key: tuple[Any, ...]) -> tuple[list[Any], bool]:
    """Return one slice, int or int32 array per axis (None for a new axis), and whether advanced indices adjoin."""
    items: list[Any] = []
    for item in key:
        if item is None or item is ... or type(item) in (slice, int) or isinstance(item, np.integer):
            items.append(int(item) if isinstance(item, np.integer) else item)
        elif (indices := array(item, INDEX_DTYPE if isinstance(item, list) and not item else None)).dtype != BOOL:
            items.append(indices)
        elif indices.ndim:
            for coordinates, size in zip(indices.numpy().nonzero(), indices.shape, strict=True):
                items.append(_MaskAxis(indices=array(coordinates), size=size))
        else:
            raise InputError("A boolean scalar is not a valid index.")
    ellipses = [position for position, item in enumerate(items) if item is ...] or [len(items)]
    index_count = sum(item is not None and item is not ... for item in items)
    if index_count > x.ndim:
        raise InputError(f"Too many indices for an array of shape {x.shape}: {index_count}.")
    if len(ellipses) > 1:
        raise InputError(f"An index may contain one ellipsis, not {len(ellipses)}.")
    advanced = [position for position, item in enumerate(items) if isinstance(item, Array | int | _MaskAxis)]
    items[ellipses[0] : ellipses[0] + 1] = [slice(None)] * (x.ndim - index_count)
    axis_items = [(position, item) for position, item in enumerate(items) if item is not None]
    for size, (position, item) in zip(x.shape, axis_items, strict=True):
        if isinstance(item, _MaskAxis):
            if item.size != size:
                raise InputError(f"A mask of size {item.size} does not match an axis of size {size}.")
            items[position] = item.indices
    return items, not advanced or advanced[-1] - advanced[0] < len(advanced)


def _gather_axes(x: Array, axis_indices: dict[int, Array], are_adjacent: bool) -> Array:
    """Index several axes at once. As in NumPy, the result's axes replace them if adjacent, and otherwise come first."""
    axes = list(axis_indices)
    rank = len(broadcast_shapes(*[indices.shape for indices in axis_indices.values()]))
    sizes = [x.shape[axis] for axis in axes]
    if prod(sizes) >= 2**31:
        raise InputError(f"Axes of sizes {sizes} are too large to index together; their product must be below 2**31.")
    flat_indices = array(0)
    for size, indices in zip(sizes, axis_indices.values(), strict=True):
        flat_indices = flat_indices * size + where(indices < 0, indices + size, indices) if len(axes) > 1 else indices
    permuted = moveaxis(x, axes, range(len(axes)))
    rows = _take_rows(reshape(permuted, (prod(sizes), *permuted.shape[len(axes) :])), flat_indices)
    return moveaxis(rows, range(rank), range(axes[0], axes[0] + rank)) if are_adjacent else rows
