"""Removes the nulls that Arrow adds to tool calls and schemas, where it gives every object the keys of all others."""

from collections.abc import Mapping, Sequence
from typing import Any

from ropewalk.text.chat.messages import Message

_VALUE_KEYWORDS = ("default", "const")  # these may be null in a schema that allows null


def drop_schema_padding(value: Any) -> Any:
    """Return a copy of a tool definition or a schema without null members."""
    if isinstance(value, list | tuple):
        return [drop_schema_padding(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    return {
        key: drop_schema_padding(item)
        for key, item in value.items()
        if item is not None or (key in _VALUE_KEYWORDS and _allows_null(value))
    }


def drop_call_padding(message: Message, tools: Sequence[Mapping[str, Any]]) -> Message:
    """Return `message` without the null arguments that its tools' schemas do not allow.

    Arguments in a JSON string cannot have been padded, so they are unchanged.
    """
    schemas = {
        str(function.get("name")): function.get("parameters")
        for tool in tools
        if isinstance(function := tool.get("function"), Mapping)
    }

    def convert_call(call: Any) -> Any:
        if not isinstance(call, Mapping):
            return call
        fields = {key: value for key, value in call.items() if value is not None}
        if "function" in fields:
            return fields | {"function": convert_call(fields["function"])}
        schema = schemas.get(str(fields.get("name")))
        return {key: _drop_value_padding(value, schema) for key, value in fields.items()}

    return message | {"tool_calls": [convert_call(call) for call in message["tool_calls"]]}


def _drop_value_padding(value: Any, schema: Any) -> Any:
    schema = schema if isinstance(schema, Mapping) else {}
    if isinstance(value, list):
        return [_drop_value_padding(item, schema.get("items")) for item in value]
    if not isinstance(value, Mapping):
        return value
    properties = schema["properties"] if isinstance(schema.get("properties"), Mapping) else {}
    return {
        key: _drop_value_padding(item, properties.get(key))
        for key, item in value.items()
        if item is not None or _allows_null(properties.get(key))
    }


def _allows_null(schema: Any) -> bool:
    if not isinstance(schema, Mapping):
        return False
    types = schema.get("type")
    alternatives = schema.get("anyOf") or schema.get("oneOf")
    if schema.get("nullable") or "null" in (types if isinstance(types, list) else [types]):
        return True
    return isinstance(alternatives, list) and any(map(_allows_null, alternatives))
