"""The JSON Schema keywords that constrained decoding enforces, and the validation of their values."""

import json
from typing import Any

from ropewalk.text.structured.pattern import translate_pattern
from ropewalk.text.structured.terminals import LOWER_BOUND_KEYWORDS, MAX_EXACT_NUMBER, UPPER_BOUND_KEYWORDS

MAX_PATTERN_LENGTH = 2000
TYPE_NAMES = ("object", "array", "string", "number", "integer", "boolean", "null")
_MAX_PROPERTIES = 1000

_COUNT_KEYWORDS = ("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties")
COMBINATOR_KEYWORDS = ("anyOf", "oneOf", "allOf")
IN_PLACE_KEYWORDS = ("$ref", "const", "enum", *COMBINATOR_KEYWORDS)  # apply to the same value as their siblings
MAPPING_KEYWORDS = ("properties", "patternProperties")
SUBSCHEMA_KEYWORDS = (
    *COMBINATOR_KEYWORDS,
    *MAPPING_KEYWORDS,
    *("items", "prefixItems", "additionalItems", "additionalProperties", "propertyNames"),
)
# keyword -> (allowed types of its value, their description for error messages)
ENFORCED_KEYWORDS: dict[str, tuple[tuple[type, ...], str]] = {
    **dict.fromkeys(_COUNT_KEYWORDS, ((int,), "an integer")),
    **dict.fromkeys(("minimum", "maximum", "multipleOf"), ((int, float), "a number")),
    **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), ((int, float, bool), "a number")),
    **dict.fromkeys(("$ref", "pattern", "format"), ((str,), "a string")),
    **dict.fromkeys((*COMBINATOR_KEYWORDS, "enum", "required", "prefixItems"), ((list,), "a list")),
    **dict.fromkeys(MAPPING_KEYWORDS, ((dict,), "an object")),
    **dict.fromkeys(("additionalItems", "additionalProperties", "propertyNames"), ((dict, bool), "a schema")),
    "items": ((dict, bool, list), "a schema"),
    "type": ((str, list), "a string or a list"),
    "const": ((dict, list, str, int, float, bool, type(None)), "JSON"),
}
_UNSUPPORTED_KEYWORDS = (
    *("not", "if", "then", "else", "contains", "minContains", "maxContains", "uniqueItems"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
    *("$dynamicRef", "$recursiveRef", "x-guidance"),
)
_NO_OP_ENTRIES = [("uniqueItems", False), ("not", {})]  # the latter is zod's `never`, and becomes the schema `false`
KEYWORDS = {*ENFORCED_KEYWORDS, *_UNSUPPORTED_KEYWORDS}
_KEYWORD_BY_LOWERCASE_NAME = {keyword.lower().lstrip("$"): keyword for keyword in KEYWORDS}


def drop_null_keywords(schema: Any) -> Any:
    """Return `schema` without the null keywords that typed clients send. A null `const` or `default` stays."""
    if isinstance(schema, list):
        return list(map(drop_null_keywords, schema))
    if not isinstance(schema, dict):
        return schema
    result = {}
    for keyword, value in schema.items():
        if keyword in (*MAPPING_KEYWORDS, "$defs", "definitions") and isinstance(value, dict):
            result[keyword] = {key: drop_null_keywords(node) for key, node in value.items() if node is not None}
        elif value is not None or keyword in ("const", "default"):
            result[keyword] = drop_null_keywords(value) if keyword in SUBSCHEMA_KEYWORDS else value
    return result


def get_keyword_error(keyword: str, value: Any) -> str | None:
    """Return why a schema cannot contain this entry, or None. The standard treats unknown keywords as annotations."""
    if keyword in ENFORCED_KEYWORDS:
        problem = _get_value_error(keyword, value)
        return problem and f"{keyword} {problem}"
    if keyword in _UNSUPPORTED_KEYWORDS and (keyword, value) not in _NO_OP_ENTRIES:
        return f"{keyword} cannot be enforced"
    suggestion = _KEYWORD_BY_LOWERCASE_NAME.get(keyword.lower().replace("_", "").replace("-", ""), keyword)
    return None if suggestion == keyword else f"{keyword!r} is not a keyword, but {suggestion} is"


def _get_value_error(keyword: str, value: Any) -> str | None:
    allowed_types, type_description = ENFORCED_KEYWORDS[keyword]
    if type(value) not in allowed_types:
        return f"must be {type_description}, not {json.dumps(value)[:40]}"
    if keyword in (*COMBINATOR_KEYWORDS, "enum", "type") and not value:
        return "must not be empty"
    if keyword == "type" and not all(name in TYPE_NAMES for name in ([value] if isinstance(value, str) else value)):
        return f"must be among {', '.join(TYPE_NAMES)}, not {json.dumps(value)[:40]}"
    if keyword == "required" and not all(isinstance(key, str) for key in value):
        return "must be a list of strings"
    if keyword in _COUNT_KEYWORDS and not 0 <= value < 2**31:
        return f"must be from 0 to {2**31 - 1}"
    if keyword == "multipleOf" and value <= 0:
        return "must be greater than 0"
    if keyword in ("required", *MAPPING_KEYWORDS) and len(value) > _MAX_PROPERTIES:
        return f"has over {_MAX_PROPERTIES:,} entries"
    patterns = {"pattern": [value], "patternProperties": value}.get(keyword, ())
    if any(len(pattern) > MAX_PATTERN_LENGTH for pattern in patterns):
        return f"is longer than {MAX_PATTERN_LENGTH:,} characters"
    for pattern in patterns:
        try:
            translate_pattern(pattern)
        except ValueError as error:
            return f"cannot be enforced: {error}"
    if (
        (keyword in LOWER_BOUND_KEYWORDS and value >= MAX_EXACT_NUMBER)
        or (keyword in UPPER_BOUND_KEYWORDS and value <= -MAX_EXACT_NUMBER)
        or (keyword in ("const", "enum") and _contains_inexact_number(value))
    ):
        return "cannot be enforced for numbers beyond 2**53"
    return None


def _contains_inexact_number(value: Any) -> bool:
    queue = [value]
    for item in queue:
        if isinstance(item, dict | list):
            queue += item.values() if isinstance(item, dict) else item
        elif isinstance(item, int | float) and abs(item) > MAX_EXACT_NUMBER:
            return True
    return False
