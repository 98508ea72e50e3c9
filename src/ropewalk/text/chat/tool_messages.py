"""Detects a chat template's tool-call format, and rewrites tool messages into a form that the template can render."""

import json
from collections import deque
from collections.abc import Callable
from itertools import groupby
from typing import Any, NamedTuple

from ropewalk.errors import Error
from ropewalk.text.chat.messages import MEDIA_PLACEHOLDER_PATTERN, REASONING_KEYS, Message
from ropewalk.text.chat.tools import Tool
from ropewalk.text.parsers.tool_calls import HERMES_TOOL_PARSER, TOOL_PARSERS, ToolParser, format_calls

_TOOL_INSTRUCTIONS = """\
You can call these tools:
{tools}

To call one, write its name and arguments like this, and then wait for the result:
<tool_call>
{{"name": "tool_name", "arguments": {{"argument_name": "value"}}}}
</tool_call>
If no tool is needed, just answer."""


class ToolSupport(NamedTuple):
    parser: ToolParser
    renders_calls: bool  # otherwise the template expects them as text in the assistant's content


def detect_tool_support(source: str, render: Callable[[list[Message], list[Tool]], str]) -> ToolSupport | None:
    """Render a probe conversation with the template `source`, and return the format of its tool calls.

    Return None if the template omits tools or results, or renders calls in an unknown format.
    """
    call: dict[str, Any] = {"name": "probe_name", "arguments": {"probe": "value"}}
    parameters = {"type": "object", "properties": {"probe": {"type": "string", "description": ""}}}
    tool = {"name": "probe_tool", "description": "", "parameters": parameters}
    messages: list[Message] = [
        {"role": "user", "content": "?"},
        _make_call_message({"id": "123456789", "type": "function", "function": call}),
        {"role": "tool", "content": "probe_result", "tool_call_id": "123456789", "name": "probe_name"},
    ]
    try:
        prompt = render(messages, [{"type": "function", "function": tool}])
    except Error:  # for example, from a template that requires alternating roles
        return None
    if "probe_tool" not in prompt or "probe_result" not in prompt:
        return None
    for parser in TOOL_PARSERS:
        if format_calls(parser, [call]) in prompt:
            return ToolSupport(parser, renders_calls=True)
    for parser in TOOL_PARSERS:
        if parser.source_marker and parser.source_marker in source and "probe_name" not in prompt:
            return ToolSupport(parser, renders_calls=False)
    return None


def inline_tool_calls(message: Message, parser: ToolParser, separator: str = "") -> Message:
    """Return `message` with its calls, if any, appended to its content in the format of `parser`."""
    if "tool_calls" not in message:
        return message
    calls_text = format_calls(parser, [call["function"] for call in message["tool_calls"]])
    return _remove_tool_calls(message) | {"content": _join_non_empty(separator, message["content"], calls_text)}


def complete_tool(tool: Tool) -> Tool:
    """Return `tool` with the optional fields that some templates require, and the defaults that they quote as text."""
    return tool | {"function": {"description": "", **tool["function"]} | _complete_parameters(tool["function"])}


def _complete_parameters(function: dict[str, Any]) -> dict[str, Any]:
    return {"parameters": _complete_schema({"type": "object", "properties": {}} | function.get("parameters", {}))}


def _complete_schema(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_complete_schema, schema))
    if not isinstance(schema, dict):
        return {"description": ""}
    result = {"description": "", **schema}
    if "default" in schema and not isinstance(schema["default"], str) and schema.keys() & {"enum", "oneOf"}:
        result["default"] = json.dumps(schema["default"], ensure_ascii=False)
    if isinstance(schema.get("properties"), dict):
        result["properties"] = {key: _complete_schema(value) for key, value in schema["properties"].items()}
    return result | {key: _complete_schema(schema[key]) for key in ("items", "oneOf", "anyOf") if key in schema}


def sort_tool_results(messages: list[Message]) -> list[Message]:
    """Order tool results like their calls. Templates omit call ids, so only position links a result to its call."""
    sorted_messages: list[Message] = []
    for is_result_group, group_iterator in groupby(messages, lambda message: message["role"] == "tool"):
        group = list(group_iterator)
        # Placeholders are matched to images by position, so results that contain images are not reordered.
        has_media = any(MEDIA_PLACEHOLDER_PATTERN.search(message["content"]) for message in group)
        if is_result_group and sorted_messages and not has_media:
            calls = sorted_messages[-1].get("tool_calls", ())
            call_indices = {str(call.get("id")): index for index, call in enumerate(calls)}
            group.sort(key=lambda result: call_indices.get(str(result.get("tool_call_id")), len(call_indices)))
        sorted_messages += group
    return sorted_messages


def inline_tool_messages(messages: list[Message], tools: list[Tool], supports_system_role: bool) -> list[Message]:
    """Rewrite `messages` for a template without tool support.

    `tools` move into the system message, calls into the assistant's content, and results into user messages.
    """
    turns: list[Message] = []
    follows_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        calls = message.get("tool_calls")
        if is_result:
            # A result must not close its own block. `<\/` is also a valid JSON escape of `</`.
            result = message["content"].replace("</tool_response>", "<\\/tool_response>")
            message = {"role": "user", "content": f"<tool_response>\n{result}\n</tool_response>"}
        elif calls:
            message = inline_tool_calls(message, HERMES_TOOL_PARSER, separator="\n")
        if turns and turns[-1]["role"] == message["role"] and (follows_result or is_result or calls):
            # Merge with the previous turn so that roles alternate.
            message = message | {"content": _join_non_empty("\n", turns.pop()["content"], message["content"])}
        turns.append(message)
        follows_result = is_result
    if not tools:
        return turns
    definitions = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    instructions = _TOOL_INSTRUCTIONS.format(tools=definitions)
    if turns[0]["role"] == "system":
        return [turns[0] | {"content": _join_non_empty("\n\n", turns[0]["content"], instructions)}, *turns[1:]]
    if supports_system_role:
        return [{"role": "system", "content": instructions}, *turns]
    return [turns[0] | {"content": _join_non_empty("\n\n", instructions, turns[0]["content"])}, *turns[1:]]


def split_parallel_calls(messages: list[Message], text_is_reasoning: bool) -> list[Message]:
    """Give each tool call its own message, followed by its result.

    Text beside the calls gets a separate message or, with `text_is_reasoning`, joins the first call's reasoning.
    """
    turns: list[Message] = []
    pending_calls: deque[Message] = deque()
    for message in messages:
        if message["role"] == "tool":
            turns += [pending_calls.popleft(), message] if pending_calls else [message]
            continue
        turns += pending_calls
        pending_calls = deque(map(_make_call_message, message.get("tool_calls", ())))
        if pending_calls and (text_is_reasoning or not message["content"]):
            if reasoning := _join_non_empty("\n\n", message.get(REASONING_KEYS[0], ""), message["content"]):
                pending_calls[0] |= dict.fromkeys(REASONING_KEYS, reasoning)
        else:
            turns.append(_remove_tool_calls(message))
    return [*turns, *pending_calls]


def _make_call_message(call: dict[str, Any]) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _remove_tool_calls(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "tool_calls"}


def _join_non_empty(separator: str, *texts: str) -> str:
    return separator.join(filter(None, texts))
