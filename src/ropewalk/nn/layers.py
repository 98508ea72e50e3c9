"""Position-wise layers. Activations are [..., hidden_size]. A size that is not a positive integer is an InputError."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from ropewalk import tensor as T
from ropewalk.errors import InputError
from ropewalk.nn.module import Module, get_generator


def _validate_shape(*sizes: int) -> tuple[int, ...]:
    if not all(isinstance(size, int | np.integer) and size > 0 for size in sizes):
        raise InputError(f"A layer's sizes must be positive integers, not {sizes}.")
    return sizes


class _Layer(Module):
    @classmethod
    def from_attributes(cls, **attributes: Any) -> Self:
        """Return a layer with these attributes, such as loaded weights, without initializing new weights."""
        layer = cls.__new__(cls)
        vars(layer).update(attributes)
        return layer


class Linear(_Layer):
    """`x @ weight.T + bias`. The weight is [output_size, input_size]; both start uniform in ±1 / sqrt(input_size)."""

    low_rank: tuple[T.Array, T.Array] | None = None  # LoRA matrices, as `T.linear` takes them
    scale: T.Array | None = None  # multiplies the outputs before the bias, in some quantized models

    def __init__(self, input_size: int, output_size: int, bias: bool = True, dtype: DTypeLike = np.float32) -> None:
        shape = _validate_shape(output_size, input_size)
        self.weight = T.array(get_generator().uniform(-1, 1, shape) / np.sqrt(input_size), dtype)
        self.bias = T.array(get_generator().uniform(-1, 1, output_size) / np.sqrt(input_size), dtype) if bias else None

    def __call__(self, x: T.Array, top_k: T.Array | None = None) -> T.Array:
        # A scale or a bias changes which outputs are largest, so `top_k` applies only without them.
        y = T.linear(x, self.weight, top_k if self.bias is None and self.scale is None else None, self.low_rank)
        y = y if self.scale is None else y * self.scale
        return y if self.bias is None else y + self.bias


class Embedding(_Layer):
    """Maps integer ids to rows of a [row_count, hidden_size] table."""

    def __init__(self, row_count: int, hidden_size: int, dtype: DTypeLike = np.float32) -> None:
        shape = _validate_shape(row_count, hidden_size)
        self.weight = T.array(get_generator().standard_normal(shape) / np.sqrt(hidden_size), dtype)

    def __call__(self, ids: T.Array) -> T.Array:
        return T.lookup(self.weight, ids)


class RMSNorm(_Layer):
    """Root mean square normalization over the last axis, with a learned scale."""

    def __init__(self, hidden_size: int, eps: float = 1e-6, dtype: DTypeLike = np.float32) -> None:
        self.weight = T.array(np.ones(_validate_shape(hidden_size)), dtype)
        self.eps = eps

    def __call__(self, x: T.Array) -> T.Array:
        return T.rms_norm(x, self.weight, eps=self.eps)


class LayerNorm(_Layer):
    """Layer normalization over the last axis, with a learned scale and bias."""

    def __init__(self, hidden_size: int, eps: float = 1e-5, dtype: DTypeLike = np.float32) -> None:
        self.weight = T.array(np.ones(_validate_shape(hidden_size)), dtype)
        self.bias = T.array(np.zeros(hidden_size), dtype)
        self.eps = eps

    def __call__(self, x: T.Array) -> T.Array:
        return T.layer_norm(x, self.weight, self.bias, eps=self.eps)


class Sequential(Module):
    """Applies modules and plain functions in order."""

    def __init__(self, *layers: Callable[[T.Array], T.Array]) -> None:
        self.layers = list(layers)

    def __call__(self, x: T.Array) -> T.Array:
        for layer in self.layers:
            x = layer(x)
        return x


@dataclass(eq=False)
class GatedFFN(Module):
    """A gated feed-forward network, such as SwiGLU or GeGLU."""

    gate: Linear
    up: Linear
    down: Linear
    activation: Callable[[T.Array], T.Array]

    def __call__(self, x: T.Array) -> T.Array:
        return self.down(self.activation(self.gate(x)) * self.up(x))
