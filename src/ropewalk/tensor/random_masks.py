"""Dropout. Its mask is a hash of a seed and each element's index, so a compiled function takes the seed as an input."""

import numpy as np

from ropewalk.backends.interface import INDEX_DTYPE
from ropewalk.errors import InputError
from ropewalk.tensor.arithmetic import where
from ropewalk.tensor.core import Array, Operand, array, format_type, promote_operands
from ropewalk.tensor.views import arange
from ropewalk.validation import validate_number

__all__ = ["dropout"]

_MULTIPLIERS = (0x2C1B3C6D, 0x297A2D39, 0x45D9F3B)  # odd, which makes each quadratic a permutation modulo 2**32


def hash_integers(values: Array) -> Array:
    """Return a pseudorandom int32 for each int32. Products wrap around, and the high bits are added to the low ones."""
    for multiplier in _MULTIPLIERS:
        values = (values + 1) * (2 * values + multiplier)
        values = values + (values.astype(np.float64) / 2**15).astype(INDEX_DTYPE)
    return values * _MULTIPLIERS[0]


def dropout(x: Operand, rate: float, seed: Operand) -> Array:
    """Return `x` with each element set to 0 with probability `rate`, and the others divided by 1 - rate.

    `seed` is an integer or an int32 scalar array. The same seed and shape give the same mask.
    """
    (x,) = promote_operands("dropout", [array(x)])
    rate = validate_number("rate", rate, "[0, 1)")
    seed = array(seed)
    if seed.shape or seed.dtype != INDEX_DTYPE:
        raise InputError(f"seed must be an integer or an int32 scalar, not {format_type(seed)}.")
    draws = hash_integers(hash_integers(arange(x.size).reshape(x.shape)) + hash_integers(seed))
    return where(draws >= int(rate * 2**32) - 2**31, x / (1 - rate), 0)
