"""Lark terminals for the numbers and the unescaped strings that a schema allows."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any

from ropewalk.text.structured.pattern import ANY_TEXT, escape_text, translate_pattern

MAX_EXACT_NUMBER = 2**53  # llguidance stores numbers as float64
LOWER_BOUND_KEYWORDS = ("minimum", "exclusiveMinimum")
UPPER_BOUND_KEYWORDS = ("maximum", "exclusiveMaximum")
NUMBER_KEYWORDS = (*LOWER_BOUND_KEYWORDS, *UPPER_BOUND_KEYWORDS, "multipleOf")
STRING_KEYWORDS = ("minLength", "maxLength", "pattern", "format")

_MAX_DIGITS = 20  # in a row: a small model may otherwise never end a number
_INTEGER = f"(0|[1-9][0-9]{{0,{_MAX_DIGITS - 1}}})"
_FRACTION = rf"(\.[0-9]{{1,{_MAX_DIGITS}}})?"
_EXPONENT = "([eE][+-]?[0-9]{1,2})?"

_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_MONTH_DAY = "((0[13578]|1[02])-(0[1-9]|[12][0-9]|3[01])|(0[469]|11)-(0[1-9]|[12][0-9]|30)|02-(0[1-9]|1[0-9]|2[0-8]))"
_DATE = f"([0-9]{{4}}-{_MONTH_DAY}|{_LEAP_YEAR}-02-29)"
_HOUR_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR_MINUTE}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_HOUR_MINUTE})"
_DURATION_TIME = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_DURATION_DATE = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEXTET = "[0-9A-Fa-f]{1,4}"
_URI_TEXT = r"([A-Za-z0-9._~!$&'()*+,;=:@?\x2f-]|%[0-9A-Fa-f]{2})*"


def _build_hextets(min_count: int, max_count: int) -> str:
    return f"({_HEXTET}(:{_HEXTET}){{{max(0, min_count - 1)},{max_count - 1}}}){'' if min_count else '?'}" * bool(
        max_count
    )


# Any other format is an annotation. These are for notations without JSON strings; llguidance has its own for those.
FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P({_DURATION_DATE}({_DURATION_TIME})?|{_DURATION_TIME}|[0-9]+W)",
    "email": rf"[A-Za-z0-9_%+'-]+(\.[A-Za-z0-9_%+'-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": "|".join(
        [_build_hextets(8, 8), *(f"{_build_hextets(n, n)}::{_build_hextets(0, 7 - n)}" for n in range(8))]
    ),
    "uri": f"[A-Za-z][A-Za-z0-9+.-]*:{_URI_TEXT}(#{_URI_TEXT})?",
    "uuid": "[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}",
}


def build_string_terminal(schemas: Iterable[Mapping[str, Any]]) -> str:
    """Return a terminal for the text of a string that satisfies all of `schemas`, without quotes or escapes."""
    operands = []
    for schema in schemas:
        if "pattern" in schema:
            required, forbidden = translate_pattern(schema["pattern"])
            operands += [*(f"/{regex}/" for regex in required), *(f"~/{regex}/" for regex in forbidden)]
        if "format" in schema:
            operands.append(f"/{FORMAT_PATTERNS[schema['format']]}/")
        if schema.get("minLength") or "maxLength" in schema:
            operands.append(f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/")
    return " & ".join(operands) or f"/{ANY_TEXT}/"


def exclude_substring(terminal: str, substring: str) -> str:
    """Return a terminal for the matches of `terminal` that do not contain `substring`."""
    return f"{terminal} & ~/{ANY_TEXT}{escape_text(substring)}{ANY_TEXT}/"


def build_number_terminal(schemas: Sequence[Mapping[str, Any]], is_integer: bool) -> str:
    """Return a terminal for a JSON number that satisfies all of `schemas`."""
    max_magnitudes = {"": 10**_MAX_DIGITS - 1, "-": 10**_MAX_DIGITS - 1}  # of the integer part, by sign
    operands = []
    has_bounds = False
    # llguidance cannot intersect many remainders with a limit on the digits, so wide bounds are narrowed instead.
    moduli = [Decimal(str(schema["multipleOf"])) for schema in schemas if "multipleOf" in schema]
    has_large_modulus = any(modulus > 100 or len(modulus.as_tuple().digits) > 2 for modulus in moduli)
    for schema in schemas:
        keywords = {keyword: schema[keyword] for keyword in NUMBER_KEYWORDS if keyword in schema}
        has_bounds |= bool(keywords)
        for keyword, bound in list(keywords.items()):
            if is_inexact_bound(keyword, bound) and has_large_modulus:
                keywords[keyword] = (MAX_EXACT_NUMBER - 1) * (1 if bound > 0 else -1)
            elif is_inexact_bound(keyword, bound):  # enforced on the digits instead
                del keywords[keyword]
                sign = "-" if bound < 0 else ""
                is_inclusive = is_integer and not any(key.startswith("exclusive") for key in schema)
                max_magnitudes[sign] = min(max_magnitudes[sign], math.floor(abs(bound)) - (not is_inclusive))
        if keywords:
            operands.append(f"%regex {json.dumps({'type': 'integer' if is_integer else 'number', **keywords})}")
    if has_large_modulus:
        return " & ".join(operands)
    digits = "|".join(sign + _build_integer_range(maximum) for sign, maximum in max_magnitudes.items())
    suffix = "" if is_integer else _FRACTION + ("" if has_bounds else _EXPONENT)
    return " & ".join([*operands, f"/({digits}){suffix}/"])


def is_inexact_bound(keyword: str, value: Any) -> bool:
    """Return whether `keyword` is a bound whose `value` llguidance cannot represent exactly."""
    return keyword in (*LOWER_BOUND_KEYWORDS, *UPPER_BOUND_KEYWORDS) and abs(value) >= MAX_EXACT_NUMBER - 1


def _build_integer_range(maximum: int) -> str:
    """Return an expression for the integers from 0 to `maximum`, which has at least two digits."""
    if maximum == 10**_MAX_DIGITS - 1:
        return _INTEGER
    digits = str(maximum)
    alternatives = ["0", f"[1-9][0-9]{{0,{len(digits) - 2}}}", digits]
    for index, digit in enumerate(map(int, digits)):  # equal before `index`, and smaller there
        lowest = int(index == 0)
        if digit > lowest:
            alternatives.append(f"{digits[:index]}[{lowest}-{digit - 1}][0-9]{{{len(digits) - index - 1}}}")
    return f"({'|'.join(alternatives)})"
