"""Elementary functions in float32 and float64, accurate to a few ULP. Kernels cannot call the C math library."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, Protocol

import numpy as np

from ropewalk.backends.compiler.ir_builder import Operand, Type, Value, f64, i32, maximum, minimum, select

# Each table is keyed by the float type's width in bits.
_MANTISSA_BITS = {32: 23, 64: 52}
_EXP_RANGE = {32: (-87.3, 88.72283), 64: (-708.3, 709.782712893)}  # where the result is a normal number
_EXP_DEGREE = {32: 7, 64: 13}
_LOG_TERM_COUNT = {32: 5, 64: 11}
_ERFC_DEGREE = {32: 9, 64: 21}
_EXP2_COEFFICIENTS = {  # 2**r for |r| <= 0.5. For float32, (2**r - 1) / r is interpolated at six Chebyshev points.
    32: [1, 0.693147188, 0.240226508, 0.0555035711, 0.00961808256, 0.00133908634, 0.000154531629],
    64: [math.log(2) ** k / math.factorial(k) for k in range(14)],
}
_ERFC_UNDERFLOW = {32: 9.4, 64: 26.5}  # the argument above which erfc underflows
# Constants split into parts. Each leading part has few bits, so that its product with an integer is exact.
_LN_2 = {32: (0.693359375, math.log(2) - 0.693359375), 64: (6.93147180369123816490e-01, 1.90821492927058770002e-10)}
_HALF_PI = (1.57079632673412561417e00, 6.07710050630396597660e-11, 2.02226624879595063154e-21)


class Target(Protocol):
    """What these functions need of an instruction set."""

    def fma(self, a: Operand, b: Operand, c: Operand) -> Value: ...


def round_to_int(x: Value, bias: int = 0) -> tuple[Value, Value]:
    """Round `x` to the nearest integers, ties to even.

    Returns them as floats, and as integers whose low bits hold the rounded value plus `bias`.
    """
    magic = 1.5 * 2.0 ** _MANTISSA_BITS[x.type.bits] + bias  # adding it shifts the fraction out of the mantissa
    shifted = x + magic
    return shifted - magic, shifted.view(Type("i", x.type.bits))


def _evaluate_polynomial(target: Target, x: Value, coefficients: Sequence[float]) -> Value:
    total = x.type(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = target.fma(total, x, coefficient)
    return total


def _reduce_range(target: Target, x: Value, period_parts: Sequence[float]) -> tuple[Value, Value]:
    """Return n and r such that x = n * period + r, where the period is the sum of `period_parts`."""
    rounded, n = round_to_int(x * (1 / sum(period_parts)))
    for part in period_parts:
        x = target.fma(rounded, -part, x)
    return n, x


def _decompose_exp(target: Target, x: Value) -> tuple[Value, Value, Value]:
    """For e**x = 2**n * (1 + r * p), return n shifted into the exponent field, r and p."""
    bits = x.type.bits
    n, r = _reduce_range(target, x, _LN_2[bits])
    p = _evaluate_polynomial(target, r, [1 / math.factorial(k + 1) for k in range(_EXP_DEGREE[bits])])
    return n << _MANTISSA_BITS[bits], r, p


def exp(target: Target, x: Value) -> Value:
    """Return e**x. It is exactly 1 at 0, and subnormal results are flushed to 0."""
    low, high = _EXP_RANGE[x.type.bits]
    exponent, r, p = _decompose_exp(target, x)
    value = (target.fma(r, p, 1).view(exponent.type * 0) + exponent).view(x.type * 0)
    return select(x < low, 0, select(x < high, value, x + math.inf))  # NaN stays NaN


def exp2_nonpositive(target: Target, x: Value) -> Value:
    """Return 2**x for x <= 0, as softmax needs it, in two thirds of the instructions of `exp`. It is exactly 1 at 0."""
    bits = x.type.bits
    bias = np.finfo(f"f{bits // 8}").maxexp - 1
    x = maximum(-bias, x)  # At -bias the exponent field is 0, and so is the result. NaN stays NaN.
    rounded, exponent = round_to_int(x, bias)
    power = (exponent << _MANTISSA_BITS[bits]).view(x.type * 0)
    return _evaluate_polynomial(target, x - rounded, _EXP2_COEFFICIENTS[bits]) * power


def tanh(target: Target, x: Value) -> Value:
    exponent, r, p = _decompose_exp(target, 2 * maximum(-20, minimum(20, x)))
    power = (x.type(1).view(exponent.type * 0) + exponent).view(x.type * 0)
    expm1 = target.fma(r * p, power, power - 1)  # e**2x - 1, without cancellation near 0
    return expm1 / (expm1 + 2)


def log(target: Target, x: Value) -> Value:
    bits = x.type.bits
    integer_type = Type("i", bits)
    mantissa_bits = _MANTISSA_BITS[bits]
    is_subnormal = x < np.finfo(f"f{bits // 8}").smallest_normal.item()
    pattern = select(is_subnormal, x * 2.0**mantissa_bits, x).view(integer_type)
    # x = 2**n * m, with m within a factor of sqrt 2 of 1; and log m = 2 atanh(s), with s = (m - 1) / (m + 1).
    n = pattern - x.type(math.sqrt(0.5)).view(integer_type) >> mantissa_bits
    m = (pattern - (n << mantissa_bits)).view(x.type * 0)
    s = (m - 1) / (m + 1)
    exponent = (n - select(is_subnormal, n.type(mantissa_bits), 0)).to(i32).to(x.type * 0)
    value = s * _evaluate_polynomial(target, s * s, [2 / (2 * k + 1) for k in range(_LOG_TERM_COUNT[bits])])
    for part in reversed(_LN_2[bits]):
        value = target.fma(exponent, part, value)
    return select(x > 0, select(x < math.inf, value, x), select(x.equals(0), x.type(-math.inf), math.nan))


@cache
def _fit_erfc_coefficients(bits: int) -> list[float]:
    """Return a polynomial for erfc(x) * exp(x * x) * (1 + x), which is smooth in u = (x - 3) / (x + 3)."""

    def evaluate_scaled_erfc(u: Any) -> Any:
        return np.array([math.erfc(x) * math.exp(x * x) * (1 + x) for x in 3 * (1 + u) / (1 - u)])

    max_u = (_ERFC_UNDERFLOW[bits] - 3) / (_ERFC_UNDERFLOW[bits] + 3)
    series = np.polynomial.Chebyshev.interpolate(evaluate_scaled_erfc, _ERFC_DEGREE[bits], domain=[-1, max_u])
    return series.convert(kind=np.polynomial.Polynomial).coef.astype(float).tolist()


def erfc(target: Target, x: Value) -> Value:
    magnitude = minimum(_ERFC_UNDERFLOW[x.type.bits], abs(x))
    scaled = _evaluate_polynomial(target, (magnitude - 3) / (magnitude + 3), _fit_erfc_coefficients(x.type.bits))
    tail = exp(target, -(x * x)) * scaled / (1 + magnitude)
    return select(x < 0, 2 - tail, tail)


def sin(target: Target, x: Value, quadrant_offset: int = 0) -> Value:
    """Return sin(x + quadrant_offset * pi / 2). Accurate for |x| up to a few million, which covers rotary angles."""
    quadrant, r = _reduce_range(target, x.to(f64), _HALF_PI)
    quadrant += quadrant_offset
    even, odd = (
        _evaluate_polynomial(target, r * r, [(-1) ** k / math.factorial(2 * k + parity) for k in range(9)])
        for parity in (0, 1)
    )
    value = select((quadrant & 1).equals(0), r * odd, even)
    return select((quadrant & 2).equals(0), value, -value).to(x.type * 0)


def cos(target: Target, x: Value) -> Value:
    return sin(target, x, quadrant_offset=1)


def bind_math_functions(target: Target) -> dict[str, Callable[[Value], Value]]:
    """Return the function of each transcendental op on `target`, by op name."""
    return {function.__name__: partial(function, target) for function in (exp, log, erfc, tanh, sin, cos)}
