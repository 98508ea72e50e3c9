"""Activation functions."""

import math
from collections.abc import Callable

from ropewalk.backends.graph import FusionClass
from ropewalk.tensor.arithmetic import abs, erfc, exp, log, tanh, where
from ropewalk.tensor.core import Array, Op, Operand, array, define_composite

__all__ = ["gelu", "gelu_quick", "gelu_tanh", "log_sigmoid", "relu", "sigmoid", "silu", "softcap", "softplus"]

_CUBIC_COEFFICIENT = 0.044715
_TANH_SCALE = 2 * math.sqrt(2 / math.pi)
_QUICK_SCALE = 1.702


def _register_derivative(op: Op, derivative: Callable[[Array], Array]) -> None:
    """Make `dy * derivative(x)` a single op, so that it runs in the backward pass and no derivative is stored."""
    backward_op = Op(f"{op.name}_gradient", FusionClass.ELEMENTWISE, lambda dy, x: dy * derivative(x))
    op.register_gradient(lambda dy, y, x: backward_op(dy, x))


def _compute_gated_derivative(x: Array, gate: Array, gate_derivative: Array | float) -> Array:
    """Return the derivative of `x * sigmoid(gate)` with respect to `x`."""
    s = sigmoid(gate)
    return s + s * (1 - s) * x * gate_derivative


@define_composite(FusionClass.ELEMENTWISE)
def sigmoid(x: Array) -> Array:
    """Return the logistic function of `x`."""
    return 1 / (1 + exp(-x))


sigmoid.register_gradient(lambda dy, y, x: dy * y * (1 - y))


@define_composite(FusionClass.ELEMENTWISE)
def relu(x: Array) -> Array:
    """Return `x` with negative elements set to 0."""
    return where(x < 0, 0, x)


_register_derivative(relu, lambda x: (x > 0).astype(x.dtype))


@define_composite(FusionClass.ELEMENTWISE)
def silu(x: Array) -> Array:
    """Return `x * sigmoid(x)`."""
    return x * sigmoid(x)


_register_derivative(silu, lambda x: _compute_gated_derivative(x, x, 1))


@define_composite(FusionClass.ELEMENTWISE)
def gelu(x: Array) -> Array:
    """Return the exact GELU: `x` times the standard normal CDF of `x`."""
    return x * 0.5 * erfc(x * -math.sqrt(0.5))


_register_derivative(gelu, lambda x: 0.5 * erfc(x * -math.sqrt(0.5)) + x * exp(x * x * -0.5) / math.sqrt(2 * math.pi))


def _compute_tanh_gate(x: Array) -> Array:
    # (1 + tanh u) / 2 is sigmoid(2u), which is cheaper and keeps its precision for negative x.
    return x * (x * x * _CUBIC_COEFFICIENT + 1) * _TANH_SCALE


@define_composite(FusionClass.ELEMENTWISE)
def gelu_tanh(x: Array) -> Array:
    """Return the tanh approximation of GELU."""
    return x * sigmoid(_compute_tanh_gate(x))


_register_derivative(
    gelu_tanh,
    lambda x: _compute_gated_derivative(x, _compute_tanh_gate(x), (x * x * (3 * _CUBIC_COEFFICIENT) + 1) * _TANH_SCALE),
)


@define_composite(FusionClass.ELEMENTWISE)
def gelu_quick(x: Array) -> Array:
    """Return the sigmoid approximation of GELU."""
    return x * sigmoid(x * _QUICK_SCALE)


_register_derivative(gelu_quick, lambda x: _compute_gated_derivative(x, x * _QUICK_SCALE, _QUICK_SCALE))


@define_composite(FusionClass.ELEMENTWISE)
def softplus(x: Array) -> Array:
    """Return `log(1 + exp(x))`, without overflow."""
    return relu(x) + log(1 + exp(-abs(x)))


softplus.register_gradient(lambda dy, y, x: dy * sigmoid(x))


@define_composite(FusionClass.ELEMENTWISE)
def _softcap(x: Array, cap: Array) -> Array:
    return cap * tanh(x / cap)


def log_sigmoid(x: Operand) -> Array:
    """Return `log(sigmoid(x))`, which does not overflow for a very negative `x`."""
    return -softplus(-array(x))


def softcap(x: Operand, cap: Operand) -> Array:
    """Return `cap * tanh(x / cap)`."""
    return _softcap(x, cap)
