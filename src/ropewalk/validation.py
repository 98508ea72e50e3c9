"""Validation of the numbers and paths that callers pass."""

import math
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from ropewalk.errors import InputError


def validate_integer(name: str, value: Any, minimum: int = 1, maximum: float = math.inf) -> int:
    """Return `value` as an int. Raise InputError, naming `name`, unless it is an integer in [minimum, maximum]."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        expected = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise InputError(f"{name} must be an integer {expected}, not {value!r}.")
    return int(value)


def validate_number(name: str, value: Any, interval: str) -> float:
    """Return `value` as a float. Raise InputError, naming `name`, unless it is in `interval`, such as "[0, 1)"."""
    low, high = map(float, interval[1:-1].split(","))
    if isinstance(value, Real) and not isinstance(value, bool):
        with suppress(OverflowError):
            number = float(value)
            is_closed_bound = (number == low and interval[0] == "[") or (number == high and interval[-1] == "]")
            if low < number < high or is_closed_bound:
                return number
    raise InputError(f"{name} must be a number in {interval}, not {value!r}.")


def validate_path(name: str, value: Any) -> Path:
    """Return `value` as a Path with `~` expanded. Raise InputError if the OS rejects it; it need not exist."""
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{name} must be a path, not {value!r}.")
    try:
        path = Path(os.path.expanduser(value))
        with suppress(FileNotFoundError, NotADirectoryError):
            path.stat()
    except (OSError, ValueError) as error:
        raise InputError(f"{name} cannot be {str(value)!r}: {getattr(error, 'strerror', error)}.") from None
    return path


def validate_unique_keys(
    pairs: Iterable[tuple[str, Any]], build_error: Callable[[str], Exception], allow_equal_values: bool = False
) -> dict[str, Any]:
    """Return `pairs` as a dict. Raise `build_error(key)` for a repeated key.

    With `allow_equal_values`, a key that is repeated with the same value is accepted.
    """
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result and (not allow_equal_values or result[key] != value):
            raise build_error(key)
        result[key] = value
    return result
