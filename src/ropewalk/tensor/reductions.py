"""Reductions over any axes, built from two primitives: along the last axis, and along the middle of three axes."""

import builtins
from math import prod

import numpy as np

from ropewalk.backends.graph import FusionClass, Shape
from ropewalk.backends.interface import INDEX_DTYPE
from ropewalk.errors import InputError
from ropewalk.integer_math import ceil_div
from ropewalk.tensor.arithmetic import maximum, square, where
from ropewalk.tensor.core import (
    BOOL,
    FLOAT_DTYPES,
    Array,
    Axes,
    Op,
    Operand,
    array,
    format_type,
    normalize_axes,
    normalize_axis,
    require_static_shape,
)
from ropewalk.tensor.views import arange, broadcast_to, reshape, split

__all__ = ["all", "any", "argmax", "argmin", "max", "mean", "min", "select_top_k", "sum", "var"]

# A longer row is reduced in chunks, for parallelism and for precision.
_MAX_ROW_SIZE = 1 << 16
_CHUNK_SIZE = 1 << 12

_SUM, _MEAN, _MAX = (Op(name, FusionClass.ROWWISE) for name in ("sum", "mean", "max"))
_REDUCE_COLUMNS = Op("reduce_columns")  # [outer, count, inner] to [outer, 1, inner]


def _reduce_last_axis(op: Op, x: Array) -> Array:
    return op.make_node([x], (*x.shape[:-1], 1), x.dtype)


def reduce_row_sum(x: Array) -> Array:
    """Sum along the last axis, keeping it with size 1. Unlike `sum`, this may be used in a rowwise composite."""
    return _reduce_last_axis(_SUM, x)


def reduce_row_mean(x: Array) -> Array:
    """Like `reduce_row_sum`, for the mean."""
    return _reduce_last_axis(_MEAN, x)


def reduce_row_max(x: Array) -> Array:
    """Like `reduce_row_sum`, for the maximum."""
    return _reduce_last_axis(_MAX, x)


def _differentiate_max(dy: Array, y: Array, x: Array, axis: Axes) -> Array:
    """The gradient is split evenly between tied maxima."""
    is_max = (x == y).astype(x.dtype)
    return is_max * (dy / sum(is_max, axis, keepdims=True))


_SUM.register_gradient(lambda dy, y, x: broadcast_to(dy, x.shape))
_MEAN.register_gradient(lambda dy, y, x: broadcast_to(dy / x.shape[-1], x.shape))
_MAX.register_gradient(lambda dy, y, x: _differentiate_max(dy, y, x, -1))
_REDUCE_COLUMNS.register_gradient(
    lambda dy, y, x, kind: broadcast_to(dy, x.shape) if kind == "sum" else _differentiate_max(dy, y, x, 1)
)

_SUM_OVER = Op("sum_over", definition=lambda x, axes: _expand_reduction(_SUM, x, axes))
_SUM_OVER.register_gradient(lambda dy, y, x, axes: broadcast_to(dy, x.shape))
_MAX_OVER = Op("max_over", definition=lambda x, axes: _expand_reduction(_MAX, x, axes))
_MAX_OVER.register_gradient(lambda dy, y, x, axes: _differentiate_max(dy, y, x, axes))  # counts ties over all axes


def _get_reduced_shape(x: Array, axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))


def _expand_reduction(op: Op, x: Array, axes: tuple[int, ...]) -> Array:
    """Reduce `axes` to size 1, with one primitive reduction for each group of adjacent axes."""
    remaining_axes = sorted(axis for axis in axes if x.shape[axis] != 1)
    if not remaining_axes:
        return x
    if remaining_axes == [x.ndim - 1] and x.ndim > 1 and x.shape[-1] <= _MAX_ROW_SIZE:
        return _reduce_last_axis(op, x)
    require_static_shape(f"A reduction over axes {axes}", x)
    first_axis = last_axis = remaining_axes[-1]
    while first_axis - 1 in remaining_axes:
        first_axis -= 1
    outer = prod(x.shape[:first_axis])
    count = prod(x.shape[first_axis : last_axis + 1])
    inner = prod(x.shape[last_axis + 1 :])
    if inner != 1:
        columns = reshape(x, (outer, count, inner))
        result = _REDUCE_COLUMNS.make_node([columns], (outer, 1, inner), x.dtype, kind=op.name)
    elif count <= _MAX_ROW_SIZE:
        result = _reduce_last_axis(op, reshape(x, (outer, count)))
    else:
        chunk_count = count // _CHUNK_SIZE
        head, tail = split(reshape(x, (outer, count)), [chunk_count * _CHUNK_SIZE], axis=1)
        chunk_results = _reduce_last_axis(op, reshape(head, (outer, chunk_count, _CHUNK_SIZE)))
        head_result = _expand_reduction(op, reshape(chunk_results, (outer, chunk_count)), (1,))
        tail_result = _reduce_last_axis(op, tail)
        result = head_result + tail_result if op is _SUM else maximum(head_result, tail_result)
    return _expand_reduction(op, reshape(result, _get_reduced_shape(x, tuple(range(first_axis, last_axis + 1)))), axes)


def _reduce_axes(op: Op, x: Array, axes: tuple[int, ...], keepdims: bool) -> Array:
    if 0 in axes:
        require_static_shape("A reduction over axis 0", x)
    result = op.make_node([x], _get_reduced_shape(x, axes), x.dtype, axes=axes)
    return result if keepdims else reshape(result, [size for axis, size in enumerate(result.shape) if axis not in axes])


def _convert_to_float(x: Array) -> Array:
    """Other dtypes are reduced in float64, which represents them exactly."""
    return x if x.dtype in FLOAT_DTYPES else x.astype(np.float64)


def sum(x: Operand, axis: Axes = None, keepdims: bool = False) -> Array:
    """Return the sum over `axis` (default: all axes). A bool array gives int32."""
    x = array(x)
    result = _reduce_axes(_SUM_OVER, _convert_to_float(x), normalize_axes(axis, x.ndim), keepdims)
    return result.astype(INDEX_DTYPE if x.dtype == BOOL else x.dtype)


def mean(x: Operand, axis: Axes = None, keepdims: bool = False) -> Array:
    """Return the mean over `axis` (default: all axes). An int32 or bool array gives float32."""
    x = array(x)
    axes = normalize_axes(axis, x.ndim)
    result = _reduce_axes(_SUM_OVER, _convert_to_float(x), axes, keepdims) / prod(x.shape[index] for index in axes)
    return result.astype(x.dtype if x.dtype.kind == "f" else np.float32)


def var(x: Operand, axis: Axes = None, keepdims: bool = False) -> Array:
    """Return the population variance over `axis` (default: all axes)."""
    x = array(x)
    x = x if x.dtype in FLOAT_DTYPES else x.astype(np.float32)
    return mean(square(x - mean(x, axis, keepdims=True)), axis, keepdims)


def max(x: Operand, axis: Axes = None, keepdims: bool = False) -> Array:
    """Return the maximum over `axis` (default: all axes). Raises InputError if a reduced axis is empty."""
    x = array(x)
    axes = normalize_axes(axis, x.ndim)
    if builtins.any(x.shape[index] == 0 for index in axes):
        raise InputError(f"An array of shape {x.shape} has no maximum or minimum along axes {axes}.")
    return _reduce_axes(_MAX_OVER, _convert_to_float(x), axes, keepdims).astype(x.dtype)


def min(x: Operand, axis: Axes = None, keepdims: bool = False) -> Array:
    """Return the minimum over `axis` (default: all axes). Raises InputError if a reduced axis is empty."""
    x = array(x)
    return (-max(-_convert_to_float(x), axis, keepdims)).astype(x.dtype)


def any(x: Operand, axis: Axes = None, keepdims: bool = False) -> Array:
    """Return whether any element along `axis` (default: all axes) is nonzero."""
    return sum(array(x).astype(BOOL), axis, keepdims) > 0


def all(x: Operand, axis: Axes = None, keepdims: bool = False) -> Array:
    """Return whether all elements along `axis` (default: all axes) are nonzero."""
    return ~any(~array(x).astype(BOOL), axis, keepdims)


def argmax(x: Operand, axis: int | None = None, keepdims: bool = False) -> Array:
    """Return the index of the first maximum or first NaN along `axis` (default: in the flattened array)."""
    x = _convert_to_float(array(x))
    if axis is None:
        return reshape(argmax(reshape(x, -1), 0), (1,) * x.ndim if keepdims else ())
    axis = normalize_axis(axis, x.ndim)
    count = x.shape[axis]
    distances_from_end = arange(count, 0, -1, dtype=np.float32 if count < 2**24 else np.float64)
    is_max = (x == max(x, axis, keepdims=True)) | (x != x)
    scores = where(is_max, reshape(distances_from_end, (count, *[1] * (x.ndim - 1 - axis))), 0)
    return (count - max(scores, axis, keepdims)).astype(INDEX_DTYPE)


def argmin(x: Operand, axis: int | None = None, keepdims: bool = False) -> Array:
    """Return the index of the first minimum or first NaN along `axis` (default: in the flattened array)."""
    return argmax(-_convert_to_float(array(x)), axis, keepdims)


_TOP_K = Op("top_k")


def is_valid_top_k(top_k: Array, shape: Shape) -> bool:
    """Return whether `top_k` has an int32 k for each row of `shape`, optionally followed by a column bitmask."""
    return top_k.dtype == INDEX_DTYPE and top_k.shape in (shape[:-1], (*shape[:-1], 1 + ceil_div(shape[-1], 32)))


def select_top_k(x: Array, top_k: Array, max_k: int) -> Array:
    """Return int32 [row_count, max_k]: the columns of each row's k largest elements above -inf, padded with -1.

    They are sorted by descending value and then by column; NaN counts as +inf. A row whose k exceeds `max_k` gets
    none. `top_k` has the same format as in `linear`, so it may mask columns. Raises InputError for invalid arguments.
    """
    if x.ndim != 2 or x.dtype not in FLOAT_DTYPES or not is_valid_top_k(top_k, x.shape) or max_k < 1:
        raise InputError(
            "select_top_k needs a float matrix, an int32 top_k per row and max_k >= 1; "
            f"not {format_type(x)}, {format_type(top_k)} and {max_k}."
        )
    return _TOP_K.make_node([x, top_k], (x.shape[0], max_k), INDEX_DTYPE)


_RETAIN_COLUMNS = Op("retain_columns", definition=lambda x, columns: x)


def retain_columns(x: Array, columns: Array) -> Array:
    """Return the matrix `x`, of which only `columns`, a result of `select_top_k`, will be read.

    The other elements of a row are undefined, unless it has no selected column. A GPU does not download them.
    """
    return _RETAIN_COLUMNS.make_node([x, columns], x.shape, x.dtype)
