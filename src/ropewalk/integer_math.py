"""Integer arithmetic that the standard library lacks."""

from typing import Any


def ceil_div(dividend: Any, divisor: Any) -> Any:
    """Return `dividend / divisor` rounded up, for Python integers or NumPy integer arrays and a positive `divisor`."""
    return -(-dividend // divisor)
