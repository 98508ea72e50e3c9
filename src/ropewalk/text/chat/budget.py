"""Time and size limits for one template rendering. Built-ins cannot be interrupted, so their cost is checked first."""

import re
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from string import Formatter
from typing import Any

from jinja2.exceptions import SecurityError

TIMEOUT_SECONDS = 5.0  # of thread CPU time
MAX_TOTAL_SIZE = 1 << 28  # characters in all values that one rendering creates
BASE_MAX_VALUE_SIZE = 1 << 21  # characters in one value, plus...
INPUT_SIZE_FACTOR = 8  # ...this many for each character of the template's variables
MAX_INTEGER_BITS = 1 << 12
_MAX_STEPS_PER_CHARACTER = 16  # for one call of a built-in, per character of the maximum value size

# Filters and methods whose result size or running time can be the product of two arguments' sizes.
_PRODUCT_COST_FUNCTIONS = {
    *("batch", "center", "expandtabs", "indent", "join", "ljust", "rjust", "slice", "translate", "zfill"),
    *("lstrip", "rstrip", "strip", "trim", "rfind", "rindex", "rpartition", "rsplit", "to_bytes"),
    *("groupby", "max", "min", "sort"),  # with a long attribute path
}
_QUADRATIC_COST_FUNCTIONS = {"encode", "fromkeys", "round", "striptags", "urlize", "wordwrap"}
_PERCENT_FORMAT_FUNCTIONS = {"%", "strftime_now"}
_BRACE_FORMAT_FUNCTIONS = {"format", "format_map"}
_MAX_FIELD_WIDTH = 10_000
_UNBOUNDED_BRACE_SPEC_PATTERN = re.compile(r"\d{5}|\{")
_UNBOUNDED_PERCENT_FIELD_PATTERN = re.compile(r"[%)][-+#^_ .\d]*(\d{5}|\*)")


@dataclass
class _Budget:
    deadline: float  # in thread CPU time
    earliest_deadline: float  # in monotonic time, which is much cheaper to read and never runs slower
    remaining_size: int
    max_value_size: int


_current_budget: ContextVar[_Budget] = ContextVar("budget")


def reset_budget(variables: Any) -> None:
    """Start a new budget in the current context, for a rendering with the inputs `variables`."""
    budget = _Budget(
        deadline=time.thread_time() + TIMEOUT_SECONDS,
        earliest_deadline=time.monotonic() + TIMEOUT_SECONDS,
        remaining_size=MAX_TOTAL_SIZE,
        max_value_size=BASE_MAX_VALUE_SIZE,
    )
    _current_budget.set(budget)
    budget.max_value_size += INPUT_SIZE_FACTOR * estimate_size(variables)


def charge_size(size: int = 0) -> None:
    """Charge for one value of `size` characters. Raises SecurityError if a size limit or the timeout is exceeded."""
    budget = _current_budget.get()
    budget.remaining_size -= size
    if budget.remaining_size < 0 or size > budget.max_value_size:
        raise SecurityError("it exceeds the output size limit")
    if time.monotonic() > budget.earliest_deadline and time.thread_time() > budget.deadline:
        raise SecurityError(f"it exceeds the timeout of {TIMEOUT_SECONDS:g} seconds")


def estimate_size(value: Any) -> int:
    """Return the approximate length of `value` as text. An object that is referenced twice counts twice."""
    if isinstance(value, (str, bytes)):
        return len(value)
    if isinstance(value, int):
        check_integer_bits(value.bit_length())
        return 1 + value.bit_length() // 4
    if isinstance(value, range):
        return 8 * len(value)
    if isinstance(value, (dict, list, Collection)):  # the abstract class is several times slower to test
        charge_size()
        items = [*value, *value.values()] if isinstance(value, (dict, Mapping)) else value
        return 8 * len(value) + sum(map(estimate_size, items))
    return 1


def check_integer_bits(bit_count: int) -> None:
    """Raise SecurityError if `bit_count` exceeds MAX_INTEGER_BITS."""
    if bit_count > MAX_INTEGER_BITS:
        raise SecurityError(f"it computes an integer of more than {MAX_INTEGER_BITS:,} bits")


def charge_value(value: Any) -> Any:
    """Charge for `value`, including its items, and return it."""
    charge_size(estimate_size(value))
    return value


def charge_items(values: Iterable[Any]) -> Iterator[Any]:
    """Return an iterator over `values` that charges for each item as it is consumed."""
    return map(charge_value, values)


def join_chunks(chunks: Iterable[str]) -> str:
    """Concatenate `chunks` and charge for the result. Stops consuming them once the size limit is exceeded."""
    max_value_size = _current_budget.get().max_value_size
    consumed_chunks = []
    length = 0
    for chunk in chunks:
        consumed_chunks.append(chunk)
        length += len(chunk)
        if length > max_value_size:
            break
    charge_size(length)
    return "".join(consumed_chunks)


def check_call_cost(name: str, arguments: Sequence[Any]) -> None:
    """Raise SecurityError if the filter, method or operator `name` could cost too much. `arguments[0]` is its input."""
    subject = next(iter(arguments), None)
    step_count = 0
    if name in _PRODUCT_COST_FUNCTIONS or name in _QUADRATIC_COST_FUNCTIONS:
        sizes = (abs(argument) if isinstance(argument, int) else estimate_size(argument) for argument in arguments[1:])
        second_size, max_size = sorted([1, estimate_size(subject), *sizes])[-2:]
        step_count = max_size * (second_size if name in _PRODUCT_COST_FUNCTIONS else max_size)
    elif name == "replace":
        text, old, new = (value if isinstance(value, str) else str(value) for value in (*arguments, "", "")[:3])
        step_count = text.count(old) * len(new)
    elif name in _PERCENT_FORMAT_FUNCTIONS or name in _BRACE_FORMAT_FUNCTIONS:
        field_count = _count_format_fields(str(subject), uses_braces=name in _BRACE_FORMAT_FUNCTIONS)
        step_count = field_count * (_MAX_FIELD_WIDTH + estimate_size(arguments[1:]))
    if step_count > _MAX_STEPS_PER_CHARACTER * _current_budget.get().max_value_size:
        raise SecurityError("it exceeds the output size limit")


def _count_format_fields(format_string: str, uses_braces: bool) -> int:
    """Return an upper bound on the field count. Raises SecurityError if a field can exceed _MAX_FIELD_WIDTH."""
    if uses_braces:
        specs = [spec for _, _, spec, _ in Formatter().parse(format_string) if spec is not None]
        is_unbounded = any(map(_UNBOUNDED_BRACE_SPEC_PATTERN.search, specs))
        field_count = len(specs)
    else:
        is_unbounded = bool(_UNBOUNDED_PERCENT_FIELD_PATTERN.search(format_string))
        field_count = format_string.count("%")
    if is_unbounded:
        raise SecurityError("it formats a field of unbounded width")
    return field_count
