"""Array creation, and ops that rearrange elements. Only `concatenate` copies if the consumer accepts strides."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ropewalk.backends.graph import FusionClass, SymbolicDim
from ropewalk.errors import InputError
from ropewalk.tensor.core import (
    DTYPES,
    Array,
    Axes,
    Op,
    Operand,
    array,
    broadcast_shapes,
    format_type,
    normalize_axes,
    normalize_axis,
    normalize_shape,
    promote_operands,
    require_static_shape,
)

__all__ = [
    "arange", "broadcast_to", "concatenate", "expand_dims", "full", "moveaxis", "ones", "ones_like", "reshape", "split",
    "squeeze", "stack", "swapaxes", "transpose", "zeros", "zeros_like",
]  # fmt: skip

_RESHAPE = Op("reshape")
_RESHAPE.register_gradient(lambda dy, y, x: reshape(dy, x.shape))


def reshape(x: Operand, shape: Any) -> Array:
    """Return `x` with `shape`, in which one size may be -1. A symbolic first dimension must stay unchanged."""
    x = array(x)
    requested_shape = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
    first_static = int(x.is_dynamic)
    element_count = prod(x.shape[first_static:])
    explicit_sizes = normalize_shape([size for size in requested_shape if size != -1])
    if (
        explicit_sizes[:first_static] == x.shape[:first_static]
        and requested_shape.count(-1) < 2
        and not any(isinstance(size, SymbolicDim) for size in explicit_sizes[first_static:])
    ):
        inferred_size = element_count // max(prod(explicit_sizes[first_static:]), 1)
        new_shape = normalize_shape([inferred_size if size == -1 else size for size in requested_shape])
        if prod(new_shape[first_static:]) == element_count:
            return x if new_shape == x.shape else _RESHAPE.make_node([x], new_shape, x.dtype)
    raise InputError(f"An array of shape {x.shape} cannot be reshaped to {requested_shape}.")


def expand_dims(x: Array, axis: int) -> Array:
    """Insert an axis of size 1 at `axis`."""
    axis = normalize_axis(axis, x.ndim + 1)
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def squeeze(x: Array, axis: Axes = None) -> Array:
    """Remove `axis`, which must have size 1, or by default every axis of size 1."""
    axes = normalize_axes(axis, x.ndim)
    if axis is not None and any(x.shape[index] != 1 for index in axes):
        raise InputError(f"Axis {axis} of shape {x.shape} is not of size 1.")
    return reshape(x, [size for index, size in enumerate(x.shape) if size != 1 or index not in axes])


_TRANSPOSE = Op("transpose")
_TRANSPOSE.register_gradient(lambda dy, y, x, axes: transpose(dy, [axes.index(axis) for axis in range(x.ndim)]))


def transpose(x: Operand, axes: Sequence[int] | None = None) -> Array:
    """Permute the axes of `x` by `axes`, or by default reverse them."""
    x = array(x)
    permutation = tuple(reversed(range(x.ndim))) if axes is None else normalize_axes(axes, x.ndim)
    if len(permutation) != x.ndim:
        raise InputError(f"axes={axes} is not a permutation of the {x.ndim} axes of {format_type(x)}.")
    if permutation == tuple(range(x.ndim)):
        return x
    if permutation[0]:
        require_static_shape("Moving the first axis", x)
    return _TRANSPOSE.make_node([x], tuple(x.shape[axis] for axis in permutation), x.dtype, axes=permutation)


def moveaxis(x: Array, source: Axes, destination: Axes) -> Array:
    """Move the axes `source` to the positions `destination`, keeping the order of the others."""
    sources = normalize_axes(source, x.ndim)
    destinations = normalize_axes(destination, x.ndim)
    if len(sources) != len(destinations):
        raise InputError(f"source={source} and destination={destination} must have the same number of axes.")
    moved_axes = dict(zip(destinations, sources, strict=True))
    other_axes = (axis for axis in range(x.ndim) if axis not in sources)
    return transpose(x, [moved_axes[axis] if axis in moved_axes else next(other_axes) for axis in range(x.ndim)])


def swapaxes(x: Array, first: int, second: int) -> Array:
    """Exchange the axes `first` and `second`."""
    first, second = normalize_axis(first, x.ndim), normalize_axis(second, x.ndim)
    permutation = list(range(x.ndim))
    permutation[first], permutation[second] = second, first
    return transpose(x, permutation)


_BROADCAST = Op("broadcast", FusionClass.ELEMENTWISE)
_BROADCAST.register_gradient(lambda dy, y, x: dy)


def broadcast_to(x: Operand, shape: Any) -> Array:
    """Broadcast `x` to `shape`. Raises InputError if that is not possible."""
    x = array(x)
    shape = normalize_shape(shape)
    if broadcast_shapes(x.shape, shape) != shape:
        raise InputError(f"Shape {x.shape} does not broadcast to {shape}.")
    return x if shape == x.shape else _BROADCAST.make_node([x], shape, x.dtype)


def full(shape: Any, value: Operand, dtype: DTypeLike | None = None) -> Array:
    """Return an array of `shape` filled with `value`."""
    return broadcast_to(array(value, dtype), shape)


def zeros(shape: Any, dtype: DTypeLike = np.float32) -> Array:
    """Return an array of `shape` filled with 0."""
    return full(shape, 0, dtype)


def ones(shape: Any, dtype: DTypeLike = np.float32) -> Array:
    """Return an array of `shape` filled with 1."""
    return full(shape, 1, dtype)


def zeros_like(x: Operand) -> Array:
    """Return zeros with the shape and dtype of `x`."""
    x = array(x)
    return zeros(x.shape, x.dtype)


def ones_like(x: Operand) -> Array:
    """Return ones with the shape and dtype of `x`."""
    x = array(x)
    return ones(x.shape, x.dtype)


def arange(*bounds: float, dtype: DTypeLike | None = None) -> Array:
    """Return `numpy.arange(*bounds)` as a constant, by default of int32 or float32."""
    if bounds[2:] == (0,):
        raise InputError("arange cannot have a step of 0.")
    values = np.arange(*bounds)
    return array(values, dtype or (np.float32 if values.dtype.kind == "f" else None))


_SLICE = Op("slice")


def slice_axis(x: Array, axis: int, indices: range) -> Array:
    """Return the elements at `indices` along `axis`. The caller ensures that they are in range."""
    if indices == range(x.shape[axis]):
        return x
    shape = (*x.shape[:axis], len(indices), *x.shape[axis + 1 :])
    return _SLICE.make_node([x], shape, x.dtype, axis=axis, indices=indices or range(0))


@_SLICE.register_gradient
def _differentiate_slice(dy: Array, y: Array, x: Array, axis: int, indices: range) -> Array:
    """Dilate `dy` by the slice's step, and pad it with zeros to the shape of `x`."""
    if indices.step < 0:
        dy = slice_axis(dy, axis, range(len(indices))[::-1])
        indices = indices[::-1]
    if indices.step > 1 and len(indices) > 1:
        dilated = _pad_axis(expand_dims(dy, axis + 1), axis + 1, 0, indices.step - 1)
        dy = reshape(dilated, (*x.shape[:axis], len(indices) * indices.step, *x.shape[axis + 1 :]))
        dy = slice_axis(dy, axis, range(indices[-1] + 1 - indices[0]))
    return _pad_axis(dy, axis, indices.start, x.shape[axis] - indices.start - dy.shape[axis])


def _pad_axis(x: Array, axis: int, before: int, after: int) -> Array:
    prefix, suffix = (zeros((*x.shape[:axis], count, *x.shape[axis + 1 :]), x.dtype) for count in (before, after))
    return concatenate([prefix, x, suffix], axis)


_CONCATENATE = Op("concatenate")


def concatenate(arrays: Sequence[Operand], axis: int = 0) -> Array:
    """Join `arrays` along an existing `axis`. Raises InputError if there are none, or their other sizes differ."""
    inputs = promote_operands("concatenate", [array(operand) for operand in arrays], DTYPES)
    if not inputs:
        raise InputError("There are no arrays to concatenate.")
    require_static_shape("concatenate", *inputs)
    axis = normalize_axis(axis, inputs[0].ndim)
    if len({(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in inputs}) > 1:
        raise InputError(f"Shapes {', '.join(str(x.shape) for x in inputs)} cannot be concatenated along axis {axis}.")
    first_shape = inputs[0].shape
    shape = (*first_shape[:axis], sum(x.shape[axis] for x in inputs), *first_shape[axis + 1 :])
    return _CONCATENATE.make_node(inputs, shape, inputs[0].dtype, axis=axis)


@_CONCATENATE.register_gradient
def _differentiate_concatenate(dy: Array, y: Array, *inputs: Array, axis: int) -> tuple[Array, ...]:
    return tuple(split(dy, list(accumulate(x.shape[axis] for x in inputs))[:-1], axis))


def stack(arrays: Sequence[Operand], axis: int = 0) -> Array:
    """Join `arrays` of one shape along a new `axis`."""
    return concatenate([expand_dims(array(operand), axis) for operand in arrays], axis)


def split(x: Operand, sections: int | Sequence[int], axis: int = 0) -> list[Array]:
    """Split `x` along `axis` into `sections` equal parts, or before each index if `sections` is a sequence."""
    x = array(x)
    axis = normalize_axis(axis, x.ndim)
    if axis == 0:
        require_static_shape("split", x)
    size = x.shape[axis]
    if isinstance(sections, int | np.integer):
        if sections < 1 or size % sections:
            raise InputError(f"An axis of size {size} does not split into {sections} equal sections.")
        sections = [size // sections * index for index in range(1, sections)]
    bounds = zip([0, *sections], [*sections, size], strict=True)
    return [slice_axis(x, axis, range(size)[start:stop]) for start, stop in bounds]
