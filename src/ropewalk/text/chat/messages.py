"""Validates OpenAI-style messages, and normalizes them to the form that templates expect."""

import json
import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ropewalk.errors import InputError
from ropewalk.text.tokenizer.tokenizer import validate_text

Message = dict[str, Any]

# Lone surrogates, which valid text never contains, mark the positions of images and videos in a message's content.
MEDIA_PLACEHOLDERS = {"image": "\udfff", "video": "\udffe"}
MEDIA_PLACEHOLDER_PATTERN = re.compile(f"([{''.join(MEDIA_PLACEHOLDERS.values())}])")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # templates differ in which one they read
CUSTOM_INPUT_KEY = "input"  # a model sees a custom tool as a function with this one string argument

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_MEDIA_TYPE_BY_PART_TYPE = {"image": "image", "image_url": "image", "input_image": "image", "video": "video"}
_ROLE_ALIASES = {"developer": "system", "function": "tool"}
_TEXT_KEY_BY_PART_TYPE = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
# Where other APIs and data sets put a message's text.
FOREIGN_CONTENT_KEYS = (
    "text",
    "parts",
    "value",
    "message",
    "contents",
    "body",
    "prompt",
    "output",
    "result",
    "Content",
)


def validate_messages(messages: object, *, repair: bool = False) -> list[Message]:
    """Return copies of `messages` whose content is a string. Other keys, such as `tool_calls`, are preserved.

    With `repair`, truncated tool arguments are closed and null content becomes empty, as suits history but not
    training targets. Raises InputError, naming the offending element, if a message is malformed.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError('messages must be a non-empty list, such as [{"role": "user", "content": "Hello"}].')
    return [_validate_message(message, f"messages[{index}]", repair) for index, message in enumerate(messages)]


def find_media_parts(messages: Any) -> list[tuple[str, Mapping[str, Any]]]:
    """Return (name for error messages, part) for each image or video part of unvalidated `messages`, in order."""
    message_list = messages if isinstance(messages, list | tuple) else ()
    contents = [message.get("content") if isinstance(message, Mapping) else None for message in message_list]
    return [
        (f"messages[{message_index}].content[{part_index}]", part)
        for message_index, content in enumerate(contents)
        for part_index, part in enumerate(content if isinstance(content, list | tuple) else ())
        if _get_media_type(part)
    ]


def _get_media_type(part: object) -> str | None:
    return _MEDIA_TYPE_BY_PART_TYPE.get(str(part.get("type"))) if isinstance(part, Mapping) else None


def _validate_message(message: object, name: str, repair: bool) -> Message:
    if not isinstance(message, Mapping):
        raise InputError(f"{name} must be a dict with a role and content, not {type(message).__name__}.")
    role = message.get("role")
    if role not in _ROLES:
        raise InputError(f"{name} has the role {role!r}; it must be one of {', '.join(_ROLES)}.")
    role = _ROLE_ALIASES.get(role, role)
    # Templates test whether a key is present, not whether its value is null.
    fields = {key: value for key, value in message.items() if value is not None}
    content = fields.get("content") or fields.pop("refusal", fields.get("content"))
    reasoning = next(filter(None, map(message.get, REASONING_KEYS)), None)
    if function_call := fields.pop("function_call", None):
        fields.setdefault("tool_calls", [function_call])
    if not content and (foreign_key := next(filter(fields.get, FOREIGN_CONTENT_KEYS), None)):
        raise InputError(f"{name} has no content, but has the key {foreign_key!r}. Put its text under 'content'.")
    if content is None and role == "assistant" and (fields.get("tool_calls") or reasoning):
        content = ""
    elif content is None and role != "user" and repair:
        logging.getLogger("ropewalk").warning("%s has null content, which is rendered as empty text.", name)
        content = ""
    if isinstance(content, list | tuple):
        content = "".join(_convert_part_to_text(part, f"{name}.content[{index}]") for index, part in enumerate(content))
    else:
        validate_text(content, f"{name}.content")
    if reasoning:
        fields |= dict.fromkeys(REASONING_KEYS, validate_text(reasoning, f"The reasoning of {name}"))
    if calls := fields.pop("tool_calls", None):
        if role != "assistant":
            raise InputError(f"{name} has tool_calls, which requires the role 'assistant', not {role!r}.")
        if not isinstance(calls, list | tuple):
            raise InputError(f"{name}.tool_calls must be a list, not {type(calls).__name__}.")
        fields["tool_calls"] = [
            _validate_tool_call(call, f"{name}.tool_calls[{index}]", repair) for index, call in enumerate(calls)
        ]
    if "images" in fields:
        raise InputError(f'{name} has the key "images". Put images in its content: {{"type": "image", "image": ...}}.')
    return fields | {"role": role, "content": content}


def _validate_tool_call(call: object, name: str, repair: bool) -> dict[str, Any]:
    """OpenAI sends arguments as a JSON string. Templates expect the parsed object, and would quote a string."""
    if isinstance(call, Mapping) and isinstance(custom := call.get("custom"), Mapping):
        call = {"name": custom.get("name"), "arguments": {CUSTOM_INPUT_KEY: custom.get("input") or ""}} | (
            {"id": call["id"]} if "id" in call else {}
        )
    if isinstance(call, Mapping) and "function" not in call:
        call = {"function": call} | ({"id": call["id"]} if "id" in call else {})
    function = call["function"] if isinstance(call, Mapping) else None
    if not isinstance(call, Mapping) or not isinstance(function, Mapping) or not function.get("name"):
        raise InputError(f'{name} must have the form {{"function": {{"name": "add", "arguments": {{"a": 1}}}}}}.')
    function_name = validate_text(function["name"], f"The name of {name}")
    arguments = function.get("arguments") or function.get("parameters") or {}
    with suppress(ValueError, RecursionError):
        arguments = (json.loads(arguments) or {}) if isinstance(arguments, str) else arguments
    if repair and not isinstance(arguments, Mapping) and isinstance(text := function.get("arguments"), str):
        arguments = _repair_arguments(validate_text(text, f"The arguments of {name}"))
    if not isinstance(arguments, Mapping):
        raise InputError(f"The arguments of {name} must be a JSON object, or a string that contains one.")
    return {"type": "function", **call, "function": {"name": function_name, "arguments": arguments}}


def _repair_arguments(text: str) -> dict[str, Any]:
    """Return the object in `text`, as far as it goes if `max_tokens` truncated it. Other text becomes one argument."""
    from pydantic_core import from_json

    with suppress(ValueError):
        if isinstance(arguments := from_json(text.strip() or "{}", allow_partial="trailing-strings"), dict):
            return arguments
    return {CUSTOM_INPUT_KEY: text}


def _convert_part_to_text(part: object, name: str) -> str:
    if isinstance(part, Mapping) and (key := _TEXT_KEY_BY_PART_TYPE.get(str(part.get("type")))):
        return validate_text(part.get(key), f"{name}.{key}")
    if media_type := _get_media_type(part):
        return MEDIA_PLACEHOLDERS[media_type]
    raise InputError(f'{name} must be a text or image part, such as {{"type": "text", "text": "Hello"}}.')
