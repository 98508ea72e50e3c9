"""Parses rows in any supported layout into validated chats and documents."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

from ropewalk.engine.params import ChatDefaults
from ropewalk.errors import InputError
from ropewalk.finetune.data.diagnostics import DataWarnings, UnusableRecordError
from ropewalk.finetune.data.media import MediaPart, attach_images, resolve_media_parts, restore_media_parts
from ropewalk.finetune.data.null_padding import drop_call_padding
from ropewalk.finetune.data.options import DataOptions
from ropewalk.finetune.data.readers.documents import TextChunks
from ropewalk.finetune.data.record_formats import (
    CHAT_KEYS,
    COMPLETION_KEYS,
    PROMPT_KEYS,
    SUPPORTED_FORMATS,
    Fields,
    find_content_keys,
    is_plain_message,
    normalize_fields,
    normalize_key,
    pop_messages,
    pop_text,
    pop_tools,
)
from ropewalk.finetune.data.sources import DataSource, Row, read_rows
from ropewalk.text.chat.messages import MEDIA_PLACEHOLDER_PATTERN, REASONING_KEYS, Message, validate_messages
from ropewalk.text.tokenizer.tokenizer import validate_text

# These keys beside `text` describe a document. Any other may be a label, which must not be dropped.
_DOCUMENT_METADATA_KEYS = {"id", "idx", "index", "url", "source", "meta", "metadata", "date", "timestamp"}
_REPLACED_KEYS = {"prompt": (*PROMPT_KEYS, "context", *CHAT_KEYS), "completion": (*COMPLETION_KEYS, *CHAT_KEYS)}
_MESSAGE_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id", "weight", *REASONING_KEYS}


class Document(NamedTuple):
    """Plain text, which is trained on without a chat template."""

    location: str
    text: str | TextChunks


class Chat(NamedTuple):
    location: str
    messages: list[Message]
    tools: list[Fields]
    completion_indices: list[int]  # of the assistant messages to train on
    media_parts: Sequence[MediaPart] = ()

    def prepend_defaults(self, chat_defaults: ChatDefaults) -> Self:
        """Return this chat with the messages that the model prepends at inference. They are excluded from the loss."""
        messages = [dict(message) for message in chat_defaults.prepend_messages(self.messages)]
        offset = len(messages) - len(self.messages)
        return self._replace(
            messages=messages, completion_indices=[index + offset for index in self.completion_indices]
        )


type RecordParser[Record] = Callable[[Row, Fields, DataWarnings], Record | None]


def parse_supervised_record(row: Row, fields: Fields, warnings: DataWarnings) -> Chat | Document | None:
    """A `RecordParser`: it removes the keys that it uses from `fields`, and returns None for an excluded record."""
    non_empty_keys = [key for key, value in fields.items() if value != ""]  # a table's rows may differ in layout
    content_keys = find_content_keys(non_empty_keys) or find_content_keys([*map(normalize_key, row.columns), *fields])
    if not content_keys and "chosen" in fields:
        raise InputError("This record has 'chosen' and no completion. For preferences, pass --objective dpo.")
    if not content_keys:
        raise build_layout_error(row, SUPPORTED_FORMATS)
    if content_keys != ("text",):
        if is_negative_label(fields):
            warnings.add_excluded("Excluded records with label false", row.location)
            return None
        return build_chat(row, fields, pop_messages(fields, content_keys), warnings)
    if labels := [key for key in non_empty_keys if key != "text" and key not in _DOCUMENT_METADATA_KEYS]:
        raise InputError(
            f"This record has {labels[0]!r} beside 'text'. To learn one from the other, pass "
            f"--prompt-template '{{text}}' --completion-template '{{{labels[0]}}}'. "
            "To learn the text alone, as a document, pass --text-column text."
        )
    text = fields.pop("text") if isinstance(fields.get("text"), TextChunks) else pop_text(fields, "text")
    if isinstance(text, str) and not text.strip():
        warnings.add_excluded("Skipped empty text", row.location)
        return None
    return Document(location=row.location, text=text)


def read_records[Record](
    data: DataSource,
    warnings: DataWarnings,
    options: DataOptions | None = None,
    parse_record: RecordParser[Record] = parse_supervised_record,  # type: ignore[assignment]
    name: str = "data",
) -> Iterator[Record]:
    """Yield the records of `data`. Skipped records and ignored keys are reported in `warnings`.

    Raises `InputError`, with the location, for a malformed record.
    """
    options = options or DataOptions()
    for row in read_rows(data, options, warnings, name):
        warnings.record_count += 1
        try:
            fields = _map_columns(row, options)
            record = parse_record(row, fields, warnings)
        except UnusableRecordError as error:
            warnings.add_skipped(str(error), row.location)
            continue
        except InputError as error:
            raise InputError(f"{row.location}: {error}") from None
        if record is not None:
            for key, value in fields.items():
                if value != "":
                    warnings.add(f"Ignored the key {key!r}", row.location)
            yield record


def build_layout_error(row: Row, layouts: str) -> InputError:
    """Return the error for a row that has none of `layouts`, with templates for its columns."""
    names = list(row.columns) or ["COLUMN"]
    return InputError(
        f"This record has the keys {list(row.columns)}, but it needs {layouts}. Name these in a table's header, or "
        f"map its columns: --prompt-template '{{{names[0]}}}' --completion-template '{{{names[-1]}}}'."
    )


def is_negative_label(fields: Fields) -> bool:
    """Remove a boolean `label` from `fields`, and return whether it is false: an example of what not to do."""
    label = str(fields.get("label")).lower()
    if label in ("true", "false"):
        del fields["label"]
    return label == "false"


def _map_columns(row: Row, options: DataOptions) -> Fields:
    """Return the row's fields, with the templates' results in place of the columns that they use or replace."""
    fields = normalize_fields(row.columns, "A record")
    if not options.templates:
        return fields
    if options.text_column is not None:
        value = fields.get(normalize_key(options.text_column))
        return {"text": value if isinstance(value, TextChunks) else options.templates["text"].render_row(row.columns)}
    mapped = {key: template.render_row(row.columns) for key, template in options.templates.items()}
    for key, template in options.templates.items():
        if template.columns and not any(str(fields.get(name, "")).strip() for name in template.columns):
            raise UnusableRecordError(f"Skipped records with an empty {key}")
    if "prompt" not in mapped and "text" in fields and fields.keys().isdisjoint(PROMPT_KEYS):
        mapped["prompt"] = fields.pop("text")
    replaced_keys = options.template_columns.union(*(_REPLACED_KEYS[key] for key in mapped), ["label"])
    return {key: value for key, value in fields.items() if key not in replaced_keys} | mapped


def build_chat(row: Row, fields: Fields, messages: list[Message], warnings: DataWarnings) -> Chat:
    """Return `messages` as a validated chat, with the images and tools that are removed from `fields`."""
    tools = pop_tools(fields)
    messages = [drop_call_padding(message, tools) if "tool_calls" in message else message for message in messages]
    if "image" in fields or "images" in fields:
        messages = attach_images(fields, messages)
    if messages and all(map(is_plain_message, messages)):
        for index, message in enumerate(messages):
            validate_text(message["content"], f"messages[{index}].content")
        return _validate_chat(row.location, messages, tools, warnings)
    chat = _validate_chat(row.location, validate_messages(messages), tools, warnings)
    return chat._replace(
        messages=[*map(restore_media_parts, chat.messages)],
        media_parts=resolve_media_parts(messages, row.base_directory),
    )


def _validate_chat(location: str, messages: list[Message], tools: list[Fields], warnings: DataWarnings) -> Chat:
    for index, message in enumerate(messages):
        if message.get("weight", 1) not in (0, 1):
            raise InputError(f"messages[{index}] has weight={message['weight']!r}; it must be 0 or 1.")
        if _is_completion(message) and not message["content"].strip() and "tool_calls" not in message:
            raise UnusableRecordError("Skipped records with an empty reply")
        if _is_completion(message) and MEDIA_PLACEHOLDER_PATTERN.search(message["content"]):
            raise InputError(f"The assistant message messages[{index}] has an image, but only text can be a target.")

    prompt_index = next((index for index, message in enumerate(messages) if message["role"] == "user"), len(messages))
    completion_indices = [index for index in range(prompt_index, len(messages)) if _is_completion(messages[index])]
    if not completion_indices:
        raise InputError("This chat has no training target: it needs a user message followed by an assistant message.")
    if any(map(_is_completion, messages[:prompt_index])):
        warnings.add("Kept an assistant turn that comes before any user message as context only", location)
    if completion_indices[-1] < len(messages) - 1:
        warnings.add("Ignored the messages after the last reply", location)
    for key in sorted({key for message in messages for key in message} - _MESSAGE_KEYS):
        warnings.add(f"Passed the unknown message key {key!r} to the chat template, which may ignore it", location)
    return Chat(location=location, messages=messages, tools=tools, completion_indices=completion_indices)


def _is_completion(message: Message) -> bool:
    """Return whether `message` contributes to the loss."""
    return message["role"] == "assistant" and message.get("weight", 1) == 1
