"""Validates OpenAI-style tool definitions and `tool_choice`."""

import logging
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from ropewalk.errors import InputError
from ropewalk.text.chat.messages import CUSTOM_INPUT_KEY
from ropewalk.text.memoization import memoize_by_size
from ropewalk.text.structured.keywords import drop_null_keywords
from ropewalk.text.structured.lark_pattern import convert_lark_to_pattern
from ropewalk.text.structured.schema import normalize_json

Tool = dict[str, Any]  # {"type": "function", "function": {"name", "description", "parameters"}}

_MAX_TOOLS = 512
_TOOL_NAME_PATTERN = re.compile(r'[^"\\<\x00-\x1f\x7f]{1,128}')  # templates quote the name without escaping it
_EMPTY_OBJECT_SCHEMA = {"type": "object", "additionalProperties": False}


class ToolDefinition(NamedTuple):
    name: str
    tool: Tool  # as the chat template receives it
    schema: dict[str, Any]  # of the arguments, for constrained decoding
    is_strict: bool = False
    is_custom: bool = False  # its input is one text instead of arguments


class ToolChoice(NamedTuple):
    mode: Literal["none", "auto", "required"]
    tools: list[ToolDefinition]  # those that may be called
    parallel: bool  # whether the output may contain several calls


def validate_tools(tools: object) -> list[ToolDefinition]:
    """Parse `tools`, in the shape of the Chat or the Responses API. Pydantic classes become their schemas.

    Raises InputError if a tool is malformed or two tools have the same name.
    """
    if not isinstance(tools, list | tuple):
        raise InputError(f"tools must be a list, not {type(tools).__name__}.")
    if len(tools) > _MAX_TOOLS:
        raise InputError(f"tools has {len(tools):,} entries, and the limit is {_MAX_TOOLS}.")
    definitions = {}
    for index, tool in enumerate(normalize_json(tools, "tools")):
        if not isinstance(tool, dict) or (tool_type := tool.get("type") or "function") not in ("function", "custom"):
            raise InputError(f'tools[{index}] must have the form {{"type": "function", "function": {{"name": "f"}}}}.')
        fields = tool.get(tool_type, {key: value for key, value in tool.items() if key != "type"})
        name = fields.get("name") if isinstance(fields, dict) else None
        if not isinstance(name, str) or not _TOOL_NAME_PATTERN.fullmatch(name):
            raise InputError(f"tools[{index}] needs a name of 1 to 128 characters, with no quote, backslash or <.")
        if name in definitions:
            raise InputError(f"Two tools are named {name!r}.")
        fields = {key: value for key, value in fields.items() if value is not None}
        definitions[name] = _define_custom_tool(fields) if tool_type == "custom" else _define_function(fields)
    return list(definitions.values())


def validate_tool_choice(tools: list[ToolDefinition], tool_choice: Any, parallel: bool) -> ToolChoice | None:
    """Resolve `tool_choice` against `tools`. Return None if there are no tools.

    Raises InputError if `tool_choice` is malformed or names a tool that is not defined.
    """
    mode = tool_choice
    allowed_tools = tools
    if isinstance(tool_choice, Mapping):
        choice_type = tool_choice.get("type", "function")
        if choice_type in ("function", "custom"):
            return ToolChoice(mode="required", tools=[_find_tool(tools, tool_choice)], parallel=False)
        fields = tool_choice.get("allowed_tools", tool_choice) if choice_type == "allowed_tools" else None
        if isinstance(fields, Mapping) and isinstance(fields.get("tools"), list | tuple):
            names = {_find_tool(tools, reference).name for reference in fields["tools"]}
            allowed_tools = [tool for tool in tools if tool.name in names]
            mode = fields.get("mode", "auto")
    if mode not in ("none", "auto", "required"):
        raise InputError(
            'tool_choice must be "none", "auto", "required", {"type": "function", "function": {"name": ...}} or '
            f'{{"type": "allowed_tools", "mode": "auto", "tools": [...]}}, not {tool_choice!r}.'
        )
    if mode == "required" and not allowed_tools:
        raise InputError('tool_choice is "required", but there are no tools.')
    return ToolChoice(mode=mode if allowed_tools else "none", tools=allowed_tools, parallel=parallel) if tools else None


def _find_tool(tools: list[ToolDefinition], reference: Any) -> ToolDefinition:
    fields = (
        reference.get("function") or reference.get("custom") or reference if isinstance(reference, Mapping) else None
    )
    name = fields.get("name") if isinstance(fields, Mapping) else None
    for tool in tools:
        if tool.name == name:
            return tool
    raise InputError(f"tool_choice names {name!r}, which is not among the tools.")


def _define_function(function: dict[str, Any]) -> ToolDefinition:
    name = function["name"]
    if "input_schema" in function:
        raise InputError(f"The tool {name!r} has the key input_schema. Rename it to parameters.")
    if "parameters" in function:
        function["parameters"] = drop_null_keywords(function["parameters"])
    schema = function.get("parameters", {})
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise InputError(f'The parameters of the tool {name!r} must be a schema whose type is "object".')
    declares_nothing = schema.keys().isdisjoint(("patternProperties", "$ref", "anyOf", "oneOf", "allOf"))
    if schema == {} or (schema.get("properties") == {} and not schema.get("required") and declares_nothing):
        schema = _EMPTY_OBJECT_SCHEMA | schema
    elif schema.keys().isdisjoint(("$ref", "anyOf", "oneOf")):  # a sibling `type` would leave their objects open
        schema = {"type": "object"} | schema
    return ToolDefinition(name, {"type": "function", "function": function}, schema, function.get("strict") is True)


def _define_custom_tool(custom: dict[str, Any]) -> ToolDefinition:
    """No chat template knows custom tools, so the model sees a function with one string argument."""
    name = custom["name"]
    input_format = custom.get("format", {"type": "text"})
    description = "The tool's input, as plain text."
    constraints = {}
    if not isinstance(input_format, dict) or input_format.get("type") != "text":
        grammar = input_format.get("grammar", input_format) if isinstance(input_format, dict) else None
        syntax, definition = map(grammar.get, ("syntax", "definition")) if isinstance(grammar, dict) else (None, None)
        if syntax not in ("lark", "regex") or not isinstance(definition, str):
            raise InputError(
                f'The format of the tool {name!r} must be {{"type": "text"}}, or {{"type": "grammar"}} with a syntax '
                'of "lark" or "regex" and a definition.'
            )
        description += f" It must match this {'Lark grammar' if syntax == 'lark' else 'regex'}:\n{definition}"
        if pattern := _convert_grammar(name, syntax, definition):
            constraints = {"pattern": f"^(?:{pattern})$"}
    schema = {"type": "object", "properties": {CUSTOM_INPUT_KEY: {"type": "string", "description": description}}}
    schema["required"] = [CUSTOM_INPUT_KEY]
    function = {"name": name, "description": custom.get("description", ""), "parameters": schema}
    enforced_schema = schema | {"properties": {CUSTOM_INPUT_KEY: {"type": "string", **constraints}}}
    return ToolDefinition(name, {"type": "function", "function": function}, enforced_schema, is_custom=True)


@memoize_by_size
def _convert_grammar(tool_name: str, syntax: str, definition: str) -> str | None:
    """Return a pattern for the input of a custom tool, or None if there is none. Cached, so that is logged once."""
    try:
        return convert_lark_to_pattern(definition) if syntax == "lark" else definition
    except ValueError as error:
        message = "The grammar of the tool %r is in the prompt, but decoding does not enforce it: %s."
        logging.getLogger("ropewalk").warning(message, tool_name, error)
        return None
