"""Elementwise primitives, and the NumPy functions that are composed from them."""

import math

import numpy as np
from numpy.typing import DTypeLike

from ropewalk.backends.graph import FusionClass
from ropewalk.backends.interface import INDEX_DTYPE
from ropewalk.errors import InputError
from ropewalk.tensor.core import (
    BOOL,
    DTYPES,
    FLOAT16,
    FLOAT32,
    FLOAT_DTYPES,
    Array,
    Op,
    Operand,
    array,
    broadcast_shapes,
    normalize_dtype,
    promote_operands,
)

__all__ = [
    "abs", "add", "astype", "clip", "cos", "divide", "equal", "erfc", "exp", "less", "less_equal", "log", "logical_and",
    "logical_not", "logical_or", "maximum", "minimum", "multiply", "negative", "not_equal", "power", "sin", "sqrt",
    "square", "subtract", "tanh", "where",
]  # fmt: skip

_NUMERIC_DTYPES = (*FLOAT_DTYPES, INDEX_DTYPE)
_MAX_INTEGER_EXPONENT = 2**20  # the largest that is computed by repeated squaring

add = Op("add", FusionClass.ELEMENTWISE, input_dtypes=_NUMERIC_DTYPES)
add.register_gradient(lambda dy, y, a, b: (dy, dy))

subtract = Op("subtract", FusionClass.ELEMENTWISE, input_dtypes=_NUMERIC_DTYPES)
subtract.register_gradient(lambda dy, y, a, b: (dy, -dy))

multiply = Op("multiply", FusionClass.ELEMENTWISE, input_dtypes=_NUMERIC_DTYPES)
multiply.register_gradient(lambda dy, y, a, b: (dy * b, dy * a))

_DIVIDE = Op("divide", FusionClass.ELEMENTWISE)
_DIVIDE.register_gradient(lambda dy, y, a, b: (dy / b, -dy * y / b))


def divide(a: Operand, b: Operand) -> Array:
    """Return `a / b`. Integer operands are converted to float32."""
    operands = promote_operands("divide", [a, b], _NUMERIC_DTYPES)
    return _DIVIDE(*[operand.astype(FLOAT32) if operand.dtype == INDEX_DTYPE else operand for operand in operands])


negative = Op("negative", FusionClass.ELEMENTWISE, input_dtypes=_NUMERIC_DTYPES)
negative.register_gradient(lambda dy, y, x: -dy)

sqrt = Op("sqrt", FusionClass.ELEMENTWISE)
sqrt.register_gradient(lambda dy, y, x: dy * 0.5 / y)

exp = Op("exp", FusionClass.ELEMENTWISE)
exp.register_gradient(lambda dy, y, x: dy * y)

log = Op("log", FusionClass.ELEMENTWISE)
log.register_gradient(lambda dy, y, x: dy / x)

tanh = Op("tanh", FusionClass.ELEMENTWISE)
tanh.register_gradient(lambda dy, y, x: dy - dy * y * y)

sin = Op("sin", FusionClass.ELEMENTWISE)
sin.register_gradient(lambda dy, y, x: dy * cos(x))

cos: Op = Op("cos", FusionClass.ELEMENTWISE)
cos.register_gradient(lambda dy, y, x: -dy * sin(x))

erfc = Op("erfc", FusionClass.ELEMENTWISE)
erfc.register_gradient(lambda dy, y, x: dy * exp(-x * x) * (-2 / math.sqrt(math.pi)))

less, less_equal, equal = (
    Op(name, FusionClass.ELEMENTWISE, input_dtypes=(*_NUMERIC_DTYPES, BOOL), output_dtype=BOOL)
    for name in ("less", "less_equal", "equal")
)

_WHERE = Op("where", FusionClass.ELEMENTWISE)
_WHERE.register_gradient(lambda dy, y, condition, a, b: (None, where(condition, dy, 0), where(condition, 0, dy)))


def where(condition: Operand, yes: Operand, no: Operand) -> Array:
    """Return `yes` where the bool `condition` is true, and `no` elsewhere."""
    (mask,) = promote_operands("condition", [array(condition)], [BOOL])
    inputs = [mask, *promote_operands("where", [yes, no], (*_NUMERIC_DTYPES, BOOL))]
    return _WHERE.make_node(inputs, broadcast_shapes(*[operand.shape for operand in inputs]), inputs[1].dtype)


_CAST = Op("cast", FusionClass.ELEMENTWISE, input_dtypes=DTYPES)
_CAST.register_gradient(lambda dy, y, x: astype(dy, x.dtype))


def astype(x: Operand, dtype: DTypeLike) -> Array:
    """Convert `x` to `dtype`. Conversion from float to int32 truncates towards zero and saturates."""
    x = array(x)
    target_dtype = normalize_dtype(dtype)
    if x.dtype == target_dtype:
        return x
    if FLOAT16 in (x.dtype, target_dtype) and FLOAT32 not in (x.dtype, target_dtype):
        x = astype(x, FLOAT32)
    return x != 0 if target_dtype == BOOL else _CAST.make_node([x], x.shape, target_dtype)


def logical_not(x: Operand) -> Array:
    """Return `~x` for a bool operand."""
    return where(x, False, True)


def logical_and(a: Operand, b: Operand) -> Array:
    """Return `a & b` for bool operands."""
    return where(a, where(b, True, False), False)


def logical_or(a: Operand, b: Operand) -> Array:
    """Return `a | b` for bool operands."""
    return where(a, True, where(b, True, False))


def not_equal(a: Operand, b: Operand) -> Array:
    """Return `a != b`, which is true if either is NaN."""
    return logical_not(equal(a, b))


def _differentiate_extremum(dy: Array, y: Array, a: Array, b: Array) -> tuple[Array, Array]:
    """The gradient goes to the selected operand, and is split evenly in a tie."""
    gradient = where(a == b, dy * 0.5, dy)
    return where(a == y, gradient, 0), where(b == y, gradient, 0)


# Both propagate a NaN from either operand.
maximum = Op("maximum", FusionClass.ELEMENTWISE, lambda a, b: where(a == a, where(a > b, a, b), a), _NUMERIC_DTYPES)
minimum = Op("minimum", FusionClass.ELEMENTWISE, lambda a, b: where(a == a, where(a < b, a, b), a), _NUMERIC_DTYPES)
maximum.register_gradient(_differentiate_extremum)
minimum.register_gradient(_differentiate_extremum)

abs = Op("abs", FusionClass.ELEMENTWISE, lambda x: where(x > 0, x, 0 - x), _NUMERIC_DTYPES)
abs.register_gradient(lambda dy, y, x: where(x > 0, dy, where(x < 0, -dy, 0)))


def clip(x: Operand, low: Operand | None = None, high: Operand | None = None) -> Array:
    """Limit `x` to [low, high]; None is no limit. The gradient flows to `x` within that range, bounds included."""
    result = array(x)
    if low is not None:
        result = where(result < low, low, result)
    return result if high is None else where(result > high, high, result)


def square(x: Operand) -> Array:
    """Return `x * x`."""
    return multiply(x, x)


def power(base: Operand, exponent: Operand) -> Array:
    """Return `base ** exponent`. The result is NaN for a finite negative base and a non-integer exponent."""
    if (
        isinstance(exponent, int | float | np.integer)
        and exponent % 1 == 0
        and math.fabs(exponent) <= _MAX_INTEGER_EXPONENT
    ):
        return _compute_integer_power(array(base), int(exponent))
    x, y = promote_operands("power", [base, exponent])
    # In float32, rounding the logarithm would cost up to two digits. log(0) would make the gradient NaN.
    magnitude = exp(y.astype(float) * log(where(x == 0, 1, abs(x)).astype(float))).astype(x.dtype)
    magnitude = where((magnitude != magnitude) & ((y == 0) | (abs(x) == 1)), 1, magnitude)
    for_negative_base = where(
        _is_integer(y), where(_is_integer(y * 0.5), magnitude, -magnitude), where(x == -math.inf, magnitude, math.nan)
    )
    for_zero_base = where(y == 1, x, where(y > 0, 0, where(y < 0, math.inf, y + 1)))
    return where(x == 0, for_zero_base, where(x < 0, for_negative_base, magnitude))


def _is_integer(x: Array) -> Array:
    magnitude = abs(x)
    threshold = 2.0 ** np.finfo(x.dtype).nmant  # floats of at least this magnitude have no fractional bits
    return (magnitude >= threshold) | (magnitude + threshold - threshold == magnitude)


def _compute_integer_power(x: Array, exponent: int) -> Array:
    if exponent < 0 and x.dtype == INDEX_DTYPE:
        raise InputError(f"An int32 base cannot have the negative exponent {exponent}. Use astype.")
    if exponent < 0:
        return 1 / _compute_integer_power(x, -exponent)
    if exponent < 2:
        return x if exponent else where(True, 1, x)
    root = _compute_integer_power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root
