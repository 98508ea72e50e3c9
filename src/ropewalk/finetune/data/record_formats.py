"""Detects a record's format (OpenAI, ShareGPT, Alpaca, prompt and completion) and converts it to OpenAI messages.

The `pop_*` functions remove the keys that they use from `fields`, so that the caller can report the unused ones. They
raise `InputError` for a malformed value.
"""

import json
import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from ropewalk.errors import InputError
from ropewalk.finetune.data.diagnostics import UnusableRecordError
from ropewalk.finetune.data.null_padding import drop_schema_padding
from ropewalk.text.chat.messages import Message
from ropewalk.text.tokenizer.tokenizer import validate_text
from ropewalk.validation import validate_unique_keys

Fields = dict[str, Any]

SUPPORTED_FORMATS = "messages, conversations, prompt and completion, instruction and output, or text"

CHAT_KEYS = ("messages", "conversations", "conversation")
PROMPT_KEYS = ("instruction", "prompt", "question", "user", "input")
_CONTEXT_KEYS = ("input", "context")  # the text that an instruction refers to
COMPLETION_KEYS = ("completion", "output", "response", "answer", "assistant")
ANCHOR_KEYS = ("anchor", "query", "sentence1", *PROMPT_KEYS)  # of a pair for an embedding model
POSITIVE_KEYS = ("positive", "pos", "passage", "document", "sentence2", *COMPLETION_KEYS, "context")
_MESSAGE_KEY_ALIASES = {"from": "role", "value": "content"}
_MESSAGE_LIST_START = re.compile(r'\[\s*\{\s*"role"\s*:\s*"(system|user|assistant)"')
_ROLE_ALIASES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
}


def find_content_keys(keys: Collection[str]) -> tuple[str, ...]:
    """Return (chat key,), (prompt key, completion key), ("text",), or () if `keys` match no format.

    A chat key has priority, because many datasets repeat the chat as `prompt` or `text`.
    """
    if CHAT_KEYS[0] in keys:
        return CHAT_KEYS[:1]
    chat_keys, prompt_keys, completion_keys = (
        [key for key in aliases if key in keys] for aliases in (CHAT_KEYS, PROMPT_KEYS, COMPLETION_KEYS)
    )
    if chat_keys:
        return (chat_keys[0],)
    if prompt_keys and completion_keys:
        return prompt_keys[0], completion_keys[0]
    return ("text",) if "text" in keys else ()


def is_known_layout(keys: Collection[str]) -> bool:
    """Return whether some objective can read a record with the lowercase `keys`."""
    is_pair = any(key in keys for key in ANCHOR_KEYS) and any(key in keys for key in POSITIVE_KEYS)
    return bool(find_content_keys(keys)) or is_pair or "chosen" in keys or "prompt" in keys


def is_missing(value: object) -> bool:
    """Tables use null for an absent key, and pandas uses NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def normalize_key(key: object) -> str:
    return str(key).strip().lower()


def build_unique_dict(pairs: Collection[tuple[str, Any]]) -> Fields:
    """Return `pairs` as a dictionary. Raises `InputError` for a duplicate key."""
    if len(fields := dict(pairs)) == len(pairs):
        return fields
    return validate_unique_keys(pairs, lambda key: InputError(f"The key {key!r} appears twice."))


def normalize_fields(value: object, name: str) -> Fields:
    """Return a copy of the mapping `value` with lowercase keys and without missing values.

    Raises `InputError`, in which it is called `name`, if `value` is not a mapping.
    """
    if not isinstance(value, Mapping):
        raise InputError(f"{name} must be a JSON object, not {type(value).__name__}.")
    return build_unique_dict([(normalize_key(key), item) for key, item in value.items() if not is_missing(item)])


def pop_text(fields: Fields, key: str) -> str:
    """Return the value under `key` as text, or "" if it is absent. A number, a list or an object becomes JSON."""
    value = fields.pop(key, "")
    if isinstance(value, int | float | dict | list):
        try:
            value = json.dumps(value, ensure_ascii=False, allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"{key!r} cannot be written as JSON: {error}.") from None
    return validate_text(value, repr(key))


def pop_messages(fields: Fields, content_keys: tuple[str, ...]) -> list[Message]:
    """Return the record's chat. `content_keys` is the result of `find_content_keys`."""
    if len(content_keys) == 1:
        return _pop_system_message(fields) + _pop_message_list(fields, *content_keys)
    prompt_key, completion_key = content_keys
    return pop_prompt(fields, prompt_key) + pop_completion(fields, completion_key)


def pop_prompt(fields: Fields, key: str | None) -> list[Message]:
    """Return the system prompt, the history and the text or messages under `key`. None of them is a target."""
    messages = _pop_system_message(fields)
    for pair in pop_list(fields, "history"):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise InputError("'history' must be a list of [prompt, completion] pairs.")
        messages += {"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}
    if key is None:
        return messages
    if key in CHAT_KEYS or is_message_list(fields.get(key)):
        turns = _pop_message_list(fields, key)
        return messages + [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in turns]
    paragraphs = [text for name in (key, *_CONTEXT_KEYS) if (text := pop_text(fields, name)).strip()]
    if not paragraphs:
        raise UnusableRecordError("Skipped records with an empty prompt")
    return [*messages, {"role": "user", "content": "\n\n".join(paragraphs)}]


def pop_completion(fields: Fields, key: str) -> list[Message]:
    """Return the messages under `key`, or an assistant message with its value."""
    if is_message_list([fields.get(key)]):
        fields[key] = [fields[key]]
    if is_message_list(fields.get(key)):
        return _pop_message_list(fields, key)
    return [{"role": "assistant", "content": pop_text(fields, key)}]


def is_plain_message(message: object) -> bool:
    """Return whether `message` has only a standard role and text, so that it needs no normalization."""
    if type(message) is not dict or len(message) != 2:
        return False
    return message.get("role") in ("user", "assistant", "system") and type(message.get("content")) is str


def is_message_list(value: object) -> bool:
    """Distinguishes messages from a reply that is itself a JSON array. A table stores them as a JSON string."""
    if isinstance(value, str):
        return bool(_MESSAGE_LIST_START.match(value))
    if not isinstance(value, list | tuple) or not value or not isinstance(value[0], Mapping):
        return False
    keys = {normalize_key(key) for key in value[0]}
    return {"from", "value"} <= keys or ("role" in keys and not keys.isdisjoint(("content", "tool_calls")))


def pop_tools(fields: Fields) -> list[Fields]:
    """Return the tools in OpenAI's format. ShareGPT and the legacy `functions` key list unwrapped functions."""
    tools = []
    for key in ("tools", "functions"):
        if key in fields:
            is_padded = not isinstance(fields[key], str)
            items = pop_list(fields, key)
            tools += [normalize_fields(tool, "A tool") for tool in (drop_schema_padding(items) if is_padded else items)]
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def _pop_system_message(fields: Fields) -> list[Message]:
    system_prompt = pop_text(fields, "system")
    return [{"role": "system", "content": system_prompt}] if system_prompt.strip() else []


def pop_list(fields: Fields, key: str) -> list[Any]:
    """Return the list, or JSON-encoded list, under `key`, or [] if it is absent."""
    value = _decode_json_string(fields.pop(key, None) or [], repr(key))
    if not isinstance(value, list | tuple):
        raise InputError(f"{key!r} must be a list, not {type(value).__name__}.")
    return list(value)


def _decode_json_string(value: Any, name: str) -> Any:
    """Tables and ShareGPT store lists and objects as JSON-encoded strings. Other values are returned unchanged."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is a string that does not contain valid JSON ({error}).") from None


def _pop_message_list(fields: Fields, key: str) -> list[Message]:
    return [
        dict(message) if is_plain_message(message) else _normalize_message(normalize_fields(message, f"{key}[{index}]"))
        for index, message in enumerate(pop_list(fields, key))
    ]


def _normalize_message(fields: Fields) -> Message:
    message = build_unique_dict([(_MESSAGE_KEY_ALIASES.get(key, key), value) for key, value in fields.items()])
    role = normalize_key(message.get("role"))
    if role == "function_call":
        role = "assistant"
        message["function_call"] = message.pop("content", None)
    if "function_call" in message:
        calls = _decode_json_string(message.pop("function_call"), "A function call")
        message["tool_calls"] = pop_list(message, "tool_calls") + (calls if isinstance(calls, list) else [calls])
    if calls := pop_list(message, "tool_calls"):  # templates treat even an empty list as a call
        message["tool_calls"] = calls
    content = message.get("content")
    if isinstance(content, dict | int | float) and not (isinstance(content, dict) and content.get("type") == "text"):
        message["content"] = pop_text(message, "content")
    elif content is None and role == "assistant":
        message["content"] = ""
    return message | {"role": _ROLE_ALIASES.get(role, role)}
