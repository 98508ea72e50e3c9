"""Turns a row of data into a prompt, and into the reply that the data expects."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ropewalk.errors import InputError
from ropewalk.finetune.data.media import attach_images, resolve_media_parts
from ropewalk.finetune.data.null_padding import drop_call_padding
from ropewalk.finetune.data.options import DataOptions
from ropewalk.finetune.data.readers.documents import TextChunks
from ropewalk.finetune.data.record_formats import (
    CHAT_KEYS,
    COMPLETION_KEYS,
    PROMPT_KEYS,
    Fields,
    find_content_keys,
    normalize_fields,
    normalize_key,
    pop_completion,
    pop_prompt,
    pop_tools,
)
from ropewalk.finetune.data.sources import Row
from ropewalk.text.chat.messages import Message, find_media_parts


class RowChat(NamedTuple):
    messages: list[Message]  # up to the reply; images are resolved against the data file's directory
    tools: list[Fields]
    expected_reply: Message | None


def read_document(row: Row) -> Row:
    """Return `row`, with a text file's lazily read content as a string."""
    if not isinstance(text := row.columns.get("text"), TextChunks):
        return row
    return row._replace(columns={**row.columns, "text": str(text)})


def find_prompt_key(columns: Mapping[str, Any]) -> str:
    """Return the lowercase name of the column that holds the prompt. Raise InputError if that is not clear."""
    keys = [normalize_key(name) for name in columns]
    known_keys = [key for key in (*CHAT_KEYS, *PROMPT_KEYS, "text") if key in keys]
    if "user" in known_keys and find_content_keys(keys) == ("text",):  # it is the text's author, as in training
        known_keys.remove("user")
    if not known_keys and len(keys) != 1:
        example = f"'{{{next(iter(columns), 'COLUMN')}}}'"
        raise InputError(
            f"This record has the keys {list(columns)}, but no messages, prompt or text. "
            f"Name its prompt with prompt_template (--prompt-template {example})."
        )
    filled_keys = normalize_fields(columns, "A record").items()  # a table's rows may differ in layout
    return next((key for key in known_keys if dict(filled_keys).get(key, "") != ""), (known_keys or keys)[0])


def parse_row_chat(row: Row, options: DataOptions, system: str | None = None, reads_completion: bool = True) -> RowChat:
    """Return the chat in `row`. `system` is the default system message. Raise InputError if `row` is malformed.

    Without `reads_completion`, columns such as `response` and `label` may hold any value.
    """
    fields = normalize_fields(row.columns, "A record")
    tools = pop_tools(fields)
    if template := options.templates.get("prompt") or options.templates.get("text"):
        messages = pop_prompt(fields, None) + [{"role": "user", "content": template.render_row(row.columns)}]  # noqa: RUF005
    else:
        key = find_prompt_key(row.columns)
        if fields.get(key, "") == "":
            raise InputError(f"The column {key!r} is empty.")
        messages = pop_prompt(fields, key)
    if system is not None and (not messages or messages[0]["role"] != "system"):
        messages.insert(0, {"role": "system", "content": system})

    expected_reply = messages.pop() if messages and messages[-1]["role"] == "assistant" else None
    completion_key = next(filter(fields.__contains__, (*COMPLETION_KEYS, "chosen", "label")), None)
    if template := options.templates.get("completion"):
        expected_reply = {"role": "assistant", "content": template.render_row(row.columns)}
    elif reads_completion and completion_key:
        expected_reply = expected_reply or pop_completion(fields, completion_key)[-1]

    messages = [_clean_message(message, tools) for message in attach_images(fields, messages)]
    resolved_parts = resolve_media_parts(messages, row.base_directory)
    for (_, part), (_, resolved_part) in zip(find_media_parts(messages), resolved_parts, strict=True):
        part.update(resolved_part)  # type: ignore[attr-defined]
    return RowChat(messages, tools, expected_reply and _clean_message(expected_reply, tools))


def _clean_message(message: Message, tools: list[Fields]) -> Message:
    """Return a copy without the training weight, whose content parts can be modified."""
    message = drop_call_padding(message, tools) if "tool_calls" in message else message
    if isinstance(content := message.get("content"), list | tuple):
        message = message | {"content": [dict(part) if isinstance(part, Mapping) else part for part in content]}
    return {key: value for key, value in message.items() if key != "weight"}


def get_plain_text(chat: RowChat) -> str:
    """Return the text of a chat that is one user message. Raise InputError for any other."""
    if len(chat.messages) != 1 or not isinstance(text := chat.messages[0].get("content"), str):
        raise InputError("A raw prompt or a text to embed must be plain text, but this record has a chat or an image.")
    return text
