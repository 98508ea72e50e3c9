"""Expands the references and combinators of a normalized JSON Schema into alternatives of plain subschemas."""

from collections.abc import Sequence
from typing import Any

from ropewalk.errors import InputError
from ropewalk.text.structured.keywords import TYPE_NAMES
from ropewalk.text.structured.matcher import matches_text
from ropewalk.text.structured.schema import MAX_SUBSCHEMAS, NormalizedSchema, Schema
from ropewalk.text.structured.terminals import build_string_terminal

# Subschemas that all apply to one value. None has a combinator, `$ref`, `const`, or a list as `items`.
type Conjunction = list[dict[str, Any]]

_MAX_DEPTH = 200


def get_types(conjunction: Conjunction) -> set[str]:
    """Return the types that every subschema allows. "number" implies "integer"."""
    types = set(TYPE_NAMES)
    for schema in conjunction:
        if "type" in schema:
            allowed = {schema["type"]} if isinstance(schema["type"], str) else set(schema["type"])
            types &= allowed | {"integer"} if "number" in allowed else allowed
    return types


def get_type_name(value: Any) -> str:
    """Return the narrowest JSON Schema type of `value`."""
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    return {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer"}.get(type(value), "null")


class SchemaExpander:
    """Looks up the subschemas that apply to the parts of a value. Raises InputError if there are too many."""

    def __init__(self, schema: NormalizedSchema) -> None:
        self._schema = schema
        self._remaining_steps = 50 * MAX_SUBSCHEMAS

    def expand(self, schemas: Sequence[Schema], depth: int = 0) -> list[Conjunction]:
        """Return conjunctions such that a value matches all of `schemas` if it matches any of the conjunctions."""
        conjunctions: list[Conjunction] = [[]]
        for schema in schemas:
            conjunctions = self._multiply(conjunctions, self._expand_schema(schema, depth + 1))
        return conjunctions

    def get_property_schemas(self, conjunction: Conjunction, key: str) -> list[Schema]:
        """Return the subschemas for the value of `key`."""
        schemas: list[Schema] = []
        for schema in conjunction:
            matches = [
                subschema
                for pattern, subschema in schema.get("patternProperties", {}).items()
                if matches_text(f"start: KEY\nKEY: {build_string_terminal([{'pattern': pattern}])}", [key])[0]
            ]
            if key in schema.get("properties", ()):
                matches.append(schema["properties"][key])
            schemas += matches or [schema.get("additionalProperties", True)]
        return schemas

    @staticmethod
    def get_undeclared_schemas(conjunction: Conjunction, pattern: str | None) -> list[Schema]:
        """Return the subschemas for the value of an undeclared key that matches only `pattern`, or no pattern."""
        return [
            schema.get("patternProperties", {}).get(pattern, schema.get("additionalProperties", True))
            for schema in conjunction
        ]

    @staticmethod
    def get_item_schema(schema: dict[str, Any], index: int) -> Schema:
        """Return the subschema for an array's item at `index`."""
        prefix_items = schema.get("prefixItems", ())
        item_schema: Schema = prefix_items[index] if index < len(prefix_items) else schema.get("items", True)
        return item_schema

    def get_argument_types(self, key: str) -> set[str]:
        """Return the types that the root object allows for the value of `key`."""
        types: set[str] = set()
        for root in self.expand([self._schema.root]):
            for conjunction in self.expand(self.get_property_schemas(root, key)):
                enum_types = [set(map(get_type_name, schema["enum"])) for schema in conjunction if "enum" in schema]
                types |= get_types(conjunction).intersection(*enum_types)
        return types

    def build_size_error(self) -> InputError:
        return self._schema.build_error(
            "#", f"it is too large, with over {MAX_SUBSCHEMAS:,} combinations of subschemas"
        )

    def _expand_schema(self, schema: Schema, depth: int) -> list[Conjunction]:
        if isinstance(schema, bool):
            return [[]] if schema else []
        if depth > _MAX_DEPTH:
            raise self._schema.build_error("#", "a $ref refers back to itself, or through too many others")
        plain = dict(schema)
        parts = list(plain.pop("allOf", ()))
        if "$ref" in plain:
            parts.append(self._schema.definitions[plain.pop("$ref").rpartition("/")[2]])
        if "const" in plain:
            parts.append({"enum": [plain.pop("const")]})
        if isinstance(plain.get("items"), list):  # draft 7's tuples
            plain |= {"prefixItems": plain["items"], "items": plain.get("additionalItems", True)}
        unions = [plain.pop(keyword) for keyword in ("anyOf", "oneOf") if keyword in plain]
        conjunctions = self._multiply([[plain] if plain else []], self.expand(parts, depth))
        for branches in unions:
            alternatives = [conjunction for branch in branches for conjunction in self.expand([branch], depth)]
            conjunctions = self._multiply(conjunctions, alternatives)
        return conjunctions

    def _multiply(self, left: list[Conjunction], right: list[Conjunction]) -> list[Conjunction]:
        self._remaining_steps -= len(left) * len(right)
        if self._remaining_steps < 0 or len(left) * len(right) > MAX_SUBSCHEMAS:
            raise self.build_size_error()
        products = (first + [schema for schema in second if schema not in first] for first in left for second in right)
        return list(filter(get_types, products))
