"""Validates a caller's JSON Schema, and rebuilds it from only the keywords that constrained decoding enforces.

llguidance overflows its stack on long reference chains, copies merged references without limit, and obeys options
embedded in a schema. It is therefore never passed the caller's original schema.
"""

import json
from collections.abc import Container, Mapping
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote

from ropewalk.errors import InputError
from ropewalk.text.structured.keywords import (
    COMBINATOR_KEYWORDS,
    ENFORCED_KEYWORDS,
    IN_PLACE_KEYWORDS,
    KEYWORDS,
    MAPPING_KEYWORDS,
    SUBSCHEMA_KEYWORDS,
    get_keyword_error,
)
from ropewalk.text.structured.pattern import translate_pattern
from ropewalk.text.structured.terminals import FORMAT_PATTERNS, is_inexact_bound
from ropewalk.text.tokenizer.tokenizer import validate_text

type Schema = dict[str, Any] | bool
type Relaxations = set[tuple[str, str]]  # (JSON pointer, keyword) for each keyword that is not enforced

MAX_JSON_LENGTH = 1 << 20
MAX_SUBSCHEMAS = 10_000
_MAX_DEPTH = 50
_MAX_REFERENCE_DEPTH = 600  # total nesting depth if every definition referenced the next one
# Keywords that can declare properties, so that an object must stay open if one of them is relaxed.
_DECLARING_KEYWORDS = {*IN_PLACE_KEYWORDS, "patternProperties", "then", "else", "dependencies", "dependentSchemas"}
_ANNOTATIONS = {"$schema", "$id", "$comment", "$defs", "definitions", "title", "description", "default", "examples"}


def normalize_json(value: object, name: str) -> Any:
    """Return a copy of `value` in plain JSON types. A string is parsed, and a Pydantic class becomes its schema.

    Raises an InputError that refers to the value as `name` if it is not valid JSON or is too large.
    """
    try:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=_convert_to_dict)
        if len(text) <= MAX_JSON_LENGTH:
            value = json.loads(text)
            text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except Exception as error:  # Pydantic raises its own exception types
        raise InputError(f"{name} is not valid JSON: {error}") from None
    if len(validate_text(text, name)) > MAX_JSON_LENGTH:
        raise InputError(f"{name} is too large: it has {len(text):,} characters, and the limit is {MAX_JSON_LENGTH:,}.")
    return value


def _convert_to_dict(value: object) -> Any:
    if isinstance(value, type) and hasattr(value, "model_json_schema"):
        return value.model_json_schema()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it contains a {type(value).__name__}")


class Subschema(NamedTuple):
    path: str
    original: dict[str, Any]
    normalized: dict[str, Any]


class _NodeContext(NamedTuple):
    path: str  # a JSON pointer into the caller's schema
    close_objects: bool  # whether an object here can be restricted to its declared properties
    depth: int = 1
    inlined_references: tuple[str, ...] | None = None  # if the node is merged with siblings: the $refs that led here
    discriminator: str | None = None  # a property that is required because it identifies this branch of a oneOf


class NormalizedSchema:
    """The schema `source`, reduced to enforced keywords. Raises an InputError that names `name` if it is unsupported.

    With `close_objects`, a schema that declares properties matches only objects and, unless it explicitly allows
    others, only those properties. Without it, the result is for llguidance to check for contradictions and overlapping
    oneOf branches, and omits what only our compiler enforces.

    With `relaxations`, the keywords in it are omitted, and unsupported keywords are added to it instead of refused.
    """

    def __init__(self, source: Any, name: str, *, close_objects: bool, relaxations: Relaxations | None = None) -> None:
        self._relaxations = relaxations
        self._is_for_llguidance = not close_objects
        self.subschemas: list[Subschema] = []  # in post-order
        self._source = source
        self._name = name
        self._reference_targets: list[_NodeContext] = []
        self._reference_depth = 0
        self._embedded_node_ids = _find_embedded_nodes(source)
        if isinstance(source, dict) and source.keys() - _ANNOTATIONS and not source.keys() & KEYWORDS:
            raise self.build_error("#", f"{next(iter(source.keys() - _ANNOTATIONS))!r} is not a JSON Schema keyword")
        self.root = self._normalize_node(source, _NodeContext("#", close_objects))
        self.definitions: dict[str, Schema] = {}
        for index, target in enumerate(self._reference_targets):  # the list grows during iteration
            self.definitions[str(index)] = self._normalize_node(self._resolve_reference(target.path, "#"), target)
        self._check_recursion_terminates()

    def to_dict(self) -> dict[str, Any]:
        """Return the complete normalized schema."""
        return {"allOf": [self.root], "$defs": self.definitions}

    def isolate_subschema(self, subschema: Schema) -> dict[str, Any]:
        """Return `subschema` as a standalone schema in which every reference matches any value."""
        return {"allOf": [subschema], "$defs": dict.fromkeys(self.definitions, True)}

    def build_error(self, path: str, problem: str) -> InputError:
        """Return an error that reports `problem` at the JSON pointer `path`."""
        return InputError(f"{self._name}{'' if path == '#' else f' at {path[:200]}'}: {problem}.")

    def _reject_keyword(self, path: str, keyword: str, problem: str) -> None:
        if self._relaxations is None:
            raise self.build_error(path, problem)
        self._relaxations.add((path, keyword))

    def _select_keywords(self, node: dict[str, Any], path: str) -> tuple[dict[str, Any], set[str]]:
        """Return the entries of `node` that are enforced, and the keywords that are relaxed."""
        problems = {keyword: get_keyword_error(keyword, value) for keyword, value in node.items()}
        result = {key: value for key, value in node.items() if key in ENFORCED_KEYWORDS and not problems[key]}
        if "$ref" in result and id(node) in self._embedded_node_ids:
            problems["$ref"] = "$ref cannot be resolved under an inner $id. Remove that $id"
        if result.get("minProperties", 0) > len(result.get("required", ())) + 1:
            problems["minProperties"] = "minProperties cannot be enforced, since a model can repeat a key"
        if "prefixItems" in result and ("additionalItems" in result or isinstance(result.get("items"), list)):
            problems["prefixItems"] = "prefixItems cannot be combined with additionalItems or an items list"
        for keyword, problem in problems.items():
            if problem:
                self._reject_keyword(path, keyword, problem)
        relaxed_keywords = {keyword for keyword in node if (path, keyword) in (self._relaxations or ())}
        omitted_keywords = relaxed_keywords - ({"oneOf"} if not problems.get("oneOf") else set())  # it acts as anyOf
        if "patternProperties" in relaxed_keywords:
            omitted_keywords.add("additionalProperties")
        if result.get("format") not in FORMAT_PATTERNS:
            omitted_keywords.add("format")
        if self._is_for_llguidance:
            omitted_keywords |= {"minProperties", "maxProperties", "propertyNames"}
            omitted_keywords |= {keyword for keyword, value in result.items() if is_inexact_bound(keyword, value)}
            if "pattern" in result:
                result["pattern"] = _convert_pattern(result["pattern"])
            if "patternProperties" in result:
                nodes = result["patternProperties"]
                result["patternProperties"] = {_convert_pattern(pattern): nodes[pattern] for pattern in nodes}
        return {key: value for key, value in result.items() if key not in omitted_keywords}, relaxed_keywords

    def _normalize_node(self, node: Any, context: _NodeContext) -> Schema:
        if isinstance(node, bool):
            return node
        if not isinstance(node, dict):
            self._reject_keyword(context.path, "", f"a schema must be an object, not {json.dumps(node)[:40]}")
            return True
        if context.depth > _MAX_DEPTH:
            raise self.build_error("#", f"it is nested more than {_MAX_DEPTH} levels deep")
        if len(self.subschemas) > MAX_SUBSCHEMAS:
            raise self.build_error("#", f"it is too large, with over {MAX_SUBSCHEMAS:,} subschemas")
        result, relaxed_keywords = self._select_keywords(node, context.path)
        if node.get("not") == {}:
            return False
        if (len(result) > 1 and result.keys() & IN_PLACE_KEYWORDS) or len(result.get("allOf", ())) > 1:
            # The node merges several schemas, any of which may declare properties.
            context = context._replace(close_objects=False, inlined_references=context.inlined_references or ())

        if context.discriminator is not None and "$ref" not in result:
            result["required"] = list(dict.fromkeys([*result.get("required", ()), context.discriminator]))
        required = result.get("required", [])
        discriminator = None
        if "oneOf" in result and "anyOf" not in result:
            discriminator = self._find_discriminator(result["oneOf"], context.path)
        for keyword in [keyword for keyword in result if keyword in SUBSCHEMA_KEYWORDS]:
            child_context = context._replace(discriminator=discriminator if keyword == "oneOf" else None)
            result[keyword] = self._normalize_children(keyword, result[keyword], child_context)
        if discriminator is not None:
            result["anyOf"] = result.pop("oneOf")

        if context.close_objects:
            properties = result.get("properties")
            controls_other_keys = result.keys() & {"additionalProperties", "patternProperties", "minProperties"}
            may_declare_more = relaxed_keywords & _DECLARING_KEYWORDS
            if (
                properties
                and not controls_other_keys
                and not may_declare_more
                and all(key in properties for key in required)
            ):
                result["additionalProperties"] = False
            if (
                properties or "items" in result
            ) and "type" not in relaxed_keywords:  # without a type, the standard would also allow any string
                result.setdefault("type", "object" if properties else "array")
        if "$ref" in result:
            result["allOf"] = [self._normalize_reference(result.pop("$ref"), context), *result.get("allOf", ())]
        self.subschemas.append(Subschema(path=context.path, original=node, normalized=result))
        return result

    def _normalize_children(self, keyword: str, value: Any, context: _NodeContext) -> Any:
        def normalize_child(node: Any, *path_segments: object) -> Schema:
            child_context = context._replace(
                path="/".join(map(str, (context.path, keyword, *path_segments))),
                depth=context.depth + 1,
                inlined_references=context.inlined_references if keyword in COMBINATOR_KEYWORDS else None,
            )
            return self._normalize_node(node, child_context)

        if keyword in MAPPING_KEYWORDS:
            return {key: normalize_child(node, key) for key, node in value.items()}
        if isinstance(value, list):
            return [normalize_child(node, index) for index, node in enumerate(value)]
        return normalize_child(value)

    def _find_discriminator(self, branches: list[Any], path: str) -> str | None:
        """Return a property whose constant differs in each branch, as in Pydantic's unions. llguidance can miss it."""
        with suppress(
            AttributeError, InputError, LookupError, TypeError
        ):  # a branch is not an object schema with properties
            schemas = [self._resolve_reference(node["$ref"], path) if "$ref" in node else node for node in branches]
            if all(schema["type"] == "object" and "$ref" not in schema for schema in schemas):
                for key in schemas[0]["properties"]:
                    fields = [schema["properties"].get(key, {}) for schema in schemas]
                    values = [value for field in fields for value in field.get("enum", [field.get("const")])]
                    if all(isinstance(value, str | int) for value in values) and len(set(values)) == len(values):
                        return key
        return None

    def _normalize_reference(self, reference: str, context: _NodeContext) -> Schema:
        try:
            node = self._resolve_reference(reference, context.path)
        except InputError:
            if self._relaxations is None:
                raise
            self._relaxations.add((context.path, "$ref"))
            return True
        if context.inlined_references is not None:  # inline it here, where the copies count towards MAX_SUBSCHEMAS
            if reference in context.inlined_references:
                self._reject_keyword(context.path, "$ref", f"$ref {reference!r} refers back to itself")
                return True
            inlined_context = _NodeContext(
                path=reference,
                close_objects=False,
                depth=context.depth + 1,
                inlined_references=(*context.inlined_references, reference),
                discriminator=context.discriminator,
            )
            return self._normalize_node(node, inlined_context)
        target = _NodeContext(path=reference, close_objects=context.close_objects, discriminator=context.discriminator)
        if target not in self._reference_targets:
            self._reference_targets.append(target)
            self._reference_depth += context.depth
            if self._reference_depth > _MAX_REFERENCE_DEPTH:
                raise self.build_error("#", "it is too large, with $ref pointing to too many definitions")
        return {"$ref": f"#/$defs/{self._reference_targets.index(target)}"}

    def _resolve_reference(self, reference: str, path: str) -> Any:
        root, *segments = reference.split("/")
        if root != "#":
            raise self.build_error(
                path, f"$ref {reference[:200]!r} must point into this schema, as '#/$defs/name' does"
            )
        node = self._source
        try:
            for segment in segments:
                key = unquote(segment).replace("~1", "/").replace("~0", "~")
                node = node[int(key) if isinstance(node, list) else key]
        except (LookupError, TypeError, ValueError):
            raise self.build_error(path, f"$ref {reference[:200]!r} has no target") from None
        return node

    def _check_recursion_terminates(self) -> None:
        """Raise InputError if a definition matches no finite value."""
        unproven = dict(reversed(self.definitions.items()))
        while unproven:
            previous_count = len(unproven)
            for key in list(unproven):
                if _has_finite_value(unproven[key], unproven):
                    del unproven[key]
            if len(unproven) == previous_count:
                path = self._reference_targets[int(next(iter(unproven)))].path
                raise self.build_error(path, "no finite value matches, because $ref always recurs")


def _convert_pattern(pattern: str) -> str:
    """Return `pattern` in llguidance's dialect, without its look-aheads."""
    return f"^{translate_pattern(pattern).required[0]}$"


def _find_embedded_nodes(source: Any) -> set[int]:
    """Return the `id()` of each node under an inner `$id`, where "#" refers to that subschema instead of the root."""
    queue = [(source, False)]
    for node, is_embedded in queue:
        children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
        for child in children:
            if isinstance(child, dict | list):
                schema_id = child.get("$id") if isinstance(child, dict) else None
                changes_base_uri = isinstance(schema_id, str) and bool(schema_id.partition("#")[0])
                queue.append((child, is_embedded or changes_base_uri))
    return {id(node) for node, is_embedded in queue if is_embedded}


def _has_finite_value(node: Schema, excluded_definitions: Container[str]) -> bool:
    """Return whether some value matches `node` without using any of `excluded_definitions`."""
    if isinstance(node, bool):
        return True
    if "$ref" in node:
        return node["$ref"].rpartition("/")[2] not in excluded_definitions
    mandatory = list(node.get("allOf", ()))
    if node.get("type", "object") in ("object", ["object"]):
        properties = node.get("properties", {})
        mandatory += [properties.get(key, node.get("additionalProperties", True)) for key in node.get("required", ())]
    elif node["type"] in ("array", ["array"]):
        items = node.get("items", [])
        item_schemas = [*node.get("prefixItems", ()), *(items if isinstance(items, list) else [items])]
        mandatory += item_schemas[: node.get("minItems", 0)]
    unions = [node[keyword] for keyword in ("anyOf", "oneOf") if keyword in node]
    return all(_has_finite_value(child, excluded_definitions) for child in mandatory) and all(
        any(_has_finite_value(branch, excluded_definitions) for branch in branches) for branches in unions
    )
