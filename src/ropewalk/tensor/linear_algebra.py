"""Matmul of arrays; and `linear` and `lookup`, which also take weights in a back end's own, often quantized, layout."""

from math import prod
from typing import cast

import numpy as np

from ropewalk.backends.graph import Shape
from ropewalk.backends.interface import Storage
from ropewalk.errors import InputError
from ropewalk.tensor.core import (
    Array,
    Op,
    Operand,
    array,
    broadcast_shapes,
    format_type,
    promote_operands,
    require_static_shape,
)
from ropewalk.tensor.indexing import check_bounds
from ropewalk.tensor.reductions import is_valid_top_k
from ropewalk.tensor.views import expand_dims, reshape, squeeze, swapaxes

__all__ = ["linear", "lookup", "matmul", "wrap_storage"]

_MATMUL = Op("matmul")
_MATMUL.register_gradient(lambda dy, y, a, b: (dy @ swapaxes(b, -1, -2), swapaxes(a, -1, -2) @ dy))


def _flatten_leading_axes(x: Array) -> Array:
    return x if x.ndim == 2 else reshape(x, (prod(x.shape[:-1]), x.shape[-1]))


def matmul(a: Operand, b: Operand) -> Array:
    """Return `a @ b`, with NumPy's rules for vectors and batches. Raises InputError if the shapes do not match."""
    a, b = promote_operands("matmul", [array(a), array(b)])
    require_static_shape("matmul", a, b)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise InputError(f"matmul needs equal inner dimensions, not shapes {a.shape} and {b.shape}.")
    if b.ndim == 1:
        return squeeze(matmul(a, expand_dims(b, 1)), -1)
    if b.ndim == 2 and a.ndim != 2:  # a single 2-D matmul, whose gradient for b needs no sum over the batch
        return reshape(matmul(_flatten_leading_axes(a), b), (*a.shape[:-1], b.shape[1]))
    if a.ndim == 1:
        return squeeze(matmul(expand_dims(a, 0), b), -2)
    return _MATMUL.make_node([a, b], (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), a.dtype)


STORED = Op("stored")


def wrap_storage(data: Storage, shape: Shape = ()) -> Array:
    """Return back-end memory as a graph leaf. A stored matrix is frozen, and only `linear` and `lookup` accept it."""
    return Array(STORED, (), shape, np.dtype(np.float32), data=data)


# Quantization of the activations has a straight-through gradient.
_LINEAR = Op("linear")
_LINEAR_GRADIENT = Op("linear_gradient")
_LINEAR_GRADIENT.register_gradient(lambda dx, y, dy, matrix: (linear(dx, matrix), None))

_LORA_PROJECTION = Op("lora_projection")  # x @ factor.T, for a small rank and any number of tokens
_LORA_PROJECTION.register_gradient(lambda dy, y, x, factor: (dy @ factor, dy.T @ x))

# An op of its own, so that the gradient of `matrix` is computed in its layout and needs no transpose.
_TRAINABLE_LINEAR = Op("learned_linear", definition=lambda x, matrix: x @ matrix.T)
_TRAINABLE_LINEAR.register_gradient(lambda dy, y, x, matrix: (dy @ matrix, dy.T @ x))


def project_to_rank(x: Array, factor: Array) -> Array:
    """Return `x @ factor.T` for a small `factor`. Unlike in `matmul`, the row count of `x` may be symbolic."""
    return _LORA_PROJECTION.make_node([x, factor], (x.shape[0], len(factor)), x.dtype)


@_LINEAR.register_gradient
def _differentiate_linear(
    dy: Array, y: Array, x: Array, matrix: Array, *optional: Array, has_lora: bool, has_top_k: bool
) -> tuple[Array | None, ...]:
    """`optional` holds `x @ lora_a.T` and `lora_b` if there is an adapter, and then `top_k` if it was given."""
    lora_gradients = (project_to_rank(dy, optional[1]), optional[0].T @ dy) if has_lora else ()
    require_static_shape("The gradient of linear", dy)
    dx = _LINEAR_GRADIENT.make_node([dy, matrix], (dy.shape[0], matrix.shape[1]), dy.dtype)
    return dx, None, *lora_gradients, *[None] * has_top_k


def linear(x: Operand, matrix: Array, top_k: Array | None = None, low_rank: tuple[Array, Array] | None = None) -> Array:
    """Return `x @ matrix.T` for `x` [..., inputs] and `matrix` [outputs, inputs], which may be a stored matrix.

    `low_rank` is a LoRA adapter (a [rank, inputs], b [rank, outputs]), which adds `x @ a.T @ b` in the same kernel.

    `top_k` has an int32 k per token. Where k > 0, only the token's k largest outputs are needed: they are exact, and
    any other output may be replaced by a value below all of them. Each k may be followed by a bitmask with one bit
    per output, least significant first; outputs whose bit is 0 are excluded from the top k.

    Raises InputError if the shapes or dtypes do not match.
    """
    x, matrix = array(x), array(matrix)
    if matrix.ndim != 2 or x.shape[-1:] != matrix.shape[1:] or x.dtype != matrix.dtype:
        raise InputError(
            "linear needs x [..., inputs] and matrix [outputs, inputs] of one dtype, "
            f"not {format_type(x)} and {format_type(matrix)}."
        )
    output_size = matrix.shape[0]
    if top_k is not None and not is_valid_top_k(top_k, (*x.shape[:-1], output_size)):
        raise InputError(f"top_k must have an int32 for each token of {format_type(x)}, not {format_type(top_k)}.")
    if low_rank:
        a, b = low_rank = cast(tuple[Array, Array], tuple(promote_operands("low_rank", low_rank, [x.dtype])))
        if a.ndim != 2 or (a.shape[1:], b.shape) != (matrix.shape[1:], (len(a), output_size)):
            raise InputError(f"low_rank shapes {a.shape} and {b.shape} do not match a matrix of shape {matrix.shape}.")
    rows = _flatten_leading_axes(x)
    if matrix.op is STORED:
        inputs = [rows, matrix]
        if low_rank:
            inputs += [project_to_rank(rows, low_rank[0]), low_rank[1]]
        if top_k is not None:
            inputs.append(reshape(top_k, (rows.shape[0], *top_k.shape[x.ndim - 1 :])))
        y = _LINEAR.make_node(
            inputs, (rows.shape[0], output_size), x.dtype, has_lora=bool(low_rank), has_top_k=top_k is not None
        )
    else:
        y = _TRAINABLE_LINEAR.make_node([rows, matrix], (len(rows), output_size), x.dtype)
        if low_rank:
            y = y + rows @ low_rank[0].T @ low_rank[1]
    return reshape(y, (*x.shape[:-1], output_size))


_LOOKUP = Op("lookup")


def lookup(matrix: Array, rows: Operand) -> Array:
    """Return `rows` of the embedding table `matrix`, which may be stored. A negative index is out of range."""
    matrix = array(matrix)
    if matrix.ndim != 2:
        raise InputError(f"lookup needs a 2-D matrix, not {format_type(matrix)}.")
    rows = check_bounds(rows, matrix.shape[0], allow_negative=False)
    if matrix.op is not STORED:
        return matrix[rows]
    flat_rows = rows if rows.ndim == 1 else reshape(rows, -1)
    embeddings = _LOOKUP.make_node([matrix, flat_rows], (*flat_rows.shape, matrix.shape[1]), matrix.dtype)
    return reshape(embeddings, (*rows.shape, matrix.shape[1]))
