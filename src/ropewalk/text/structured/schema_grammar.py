"""Builds the grammar of a JSON Schema, either enforced in full or relaxed to the keywords that can be enforced."""

import json
import logging
import re
import time
from typing import Any, NamedTuple

from ropewalk.errors import InputError
from ropewalk.text.memoization import memoize_by_size
from ropewalk.text.parsers.argument_syntax import JSON_SYNTAX, ArgumentSyntax
from ropewalk.text.structured.alternatives import SchemaExpander
from ropewalk.text.structured.compiler import compile_schema
from ropewalk.text.structured.matcher import get_compile_error, summarize_error
from ropewalk.text.structured.schema import NormalizedSchema, Relaxations
from ropewalk.text.tokenizer.tokenizer import SpecialTokenMatcher

_LOGGER = logging.getLogger("ropewalk")
_DIAGNOSIS_TIMEOUT_SECONDS = 0.5
_MAX_RELAXED_SUBSCHEMAS = 2000  # finding the failing keywords compiles each subschema
_COSTLY_KEYWORD_PATTERN = re.compile(r'"(pattern\w*|propertyNames|multipleOf)"|"(min|max)(Items|Length)": \d{4}')
_ORIGINAL_KEYWORDS = {"allOf": "$ref", "anyOf": "oneOf"}  # normalized keyword -> the keyword that it replaced


class ToolSchema(NamedTuple):
    schema: NormalizedSchema
    relaxed_keywords: tuple[str, ...]  # JSON pointers to what is not enforced

    def get_argument_types(self, key: str) -> set[str]:
        """Return the JSON Schema types that the argument `key` may have."""
        return SchemaExpander(self.schema).get_argument_types(key)


def normalize_strict_schema(source: Any, name: str) -> NormalizedSchema:
    """Return the schema to decode with. Raises an InputError that names `name` unless it can be enforced in full."""
    # Closed objects would make overlapping oneOf branches appear disjoint, so the open schema is the one validated.
    open_schema = NormalizedSchema(source, name, close_objects=False)
    if error := _get_schema_error(open_schema.to_dict()):
        raise _diagnose_schema_error(open_schema, error)
    return NormalizedSchema(source, name, close_objects=True)


@memoize_by_size
def prepare_tool_schema(tool_name: str, schema_json: str, is_strict: bool) -> ToolSchema:
    """Normalize a tool's parameter schema. Cached, so a relaxed tool is logged once.

    Raises InputError if `is_strict` and the schema cannot be enforced in full.
    """
    source = json.loads(schema_json)
    name = f"The parameters of the tool {tool_name!r}"
    relaxations: Relaxations = set()
    try:
        schema = normalize_strict_schema(source, name) if is_strict else _relax_schema(source, name, relaxations)
        schema.root = {"type": "object", "allOf": [schema.root]}
        grammar = compile_schema(schema, JSON_SYNTAX)
        # Only a caller's expressions and counts can make our grammar fail where llguidance's own compiled.
        if _COSTLY_KEYWORD_PATTERN.search(schema_json) and (error := get_compile_error({"lark_grammar": grammar})):
            raise schema.build_error("#", summarize_error(error))
    except InputError:
        if is_strict:
            raise
        schema = NormalizedSchema({"type": "object"}, name, close_objects=True)
        relaxations = {("#", "")}
    pointers = tuple(sorted(f"{path}/{keyword}".rstrip("/") for path, keyword in relaxations))
    if pointers:
        _LOGGER.warning("%s are in the prompt, but decoding does not enforce %.500s.", name, ", ".join(pointers))
    return ToolSchema(schema, relaxed_keywords=pointers)


@memoize_by_size
def compile_tool_schema(tool: ToolSchema, syntax: ArgumentSyntax, marker_ids: tuple[tuple[str, int], ...]) -> str:
    """Return the Lark grammar of `tool`'s arguments, for a vocabulary with the markers `marker_ids`."""
    return compile_schema(tool.schema, syntax, SpecialTokenMatcher(dict(marker_ids)))


def _relax_schema(source: Any, name: str, relaxations: Relaxations) -> NormalizedSchema:
    """Return the enforceable part of `source`, and add the rest to `relaxations`."""
    open_schema = NormalizedSchema(source, name, close_objects=False, relaxations=relaxations)
    if error := _get_schema_error(open_schema.to_dict()):
        if len(open_schema.subschemas) > _MAX_RELAXED_SUBSCHEMAS:
            raise open_schema.build_error("#", summarize_error(error))
        # An isolated oneOf appears to overlap if its branches are references, so all become anyOf at first.
        unions = [(path, node) for path, _, node in open_schema.subschemas if "oneOf" in node]
        for _, node in unions:
            node["allOf"] = [*node.get("allOf", ()), {"anyOf": node.pop("oneOf")}]
        if _get_schema_error(open_schema.to_dict()):
            _remove_failing_keywords(open_schema, relaxations)
        for path, node in unions:
            branches = node.get("allOf", [{}])[-1].get("anyOf", [True])
            if _get_schema_error({"oneOf": branches, "$defs": open_schema.definitions}):
                relaxations.add((path, "oneOf"))
    return NormalizedSchema(source, name, close_objects=True, relaxations=relaxations)


def _remove_failing_keywords(schema: NormalizedSchema, relaxations: Relaxations) -> None:
    for path, original, normalized in schema.subschemas:
        while normalized and (error := _get_schema_error(schema.isolate_subschema(normalized))):
            # Of two keywords that conflict, a pattern says more than a length.
            keyword = min(_find_failing_keywords(schema, normalized, error), key=lambda key: key in ("type", "pattern"))
            del normalized[keyword]
            relaxations.add((path, keyword if keyword in original else _ORIGINAL_KEYWORDS.get(keyword, keyword)))


def _find_failing_keywords(schema: NormalizedSchema, node: dict[str, Any], error: str) -> list[str]:
    """Return the keywords of `node` whose removal fixes its `error`. llguidance does not report them."""
    variants = {key: {name: value for name, value in node.items() if name != key} for key in node}
    keywords = [key for key in node if not _get_schema_error(schema.isolate_subschema(variants[key]))] or list(node)
    if len(keywords) > 1 and "type" in keywords and "types" not in error:
        keywords.remove("type")  # removing `type` fixes any conflict, by allowing values of other types
    return keywords


def _diagnose_schema_error(schema: NormalizedSchema, error: str) -> InputError:
    """Return an error that names the innermost failing subschema and its failing keywords."""
    deadline = time.thread_time() + _DIAGNOSIS_TIMEOUT_SECONDS
    for path, original, normalized in schema.subschemas:
        if time.thread_time() > deadline:
            break
        if subschema_error := _get_schema_error(schema.isolate_subschema(normalized)):
            keywords = _find_failing_keywords(schema, normalized, subschema_error)
            names = " + ".join(key if key in original else _ORIGINAL_KEYWORDS.get(key, key) for key in keywords)
            return schema.build_error(path, f"{names} cannot be enforced ({summarize_error(subschema_error)})")
    return schema.build_error("#", summarize_error(error))


def _get_schema_error(schema: dict[str, Any]) -> str:
    return get_compile_error({"json_schema": schema})
