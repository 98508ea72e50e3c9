"""Parses the records of the objectives other than supervised fine-tuning. Each function is a `RecordParser`."""

from itertools import takewhile
from typing import NamedTuple

from ropewalk.errors import InputError
from ropewalk.finetune.data.diagnostics import DataWarnings, UnusableRecordError
from ropewalk.finetune.data.example import RolloutPrompt
from ropewalk.finetune.data.record_formats import (
    ANCHOR_KEYS,
    CHAT_KEYS,
    COMPLETION_KEYS,
    POSITIVE_KEYS,
    PROMPT_KEYS,
    Fields,
    normalize_key,
    pop_completion,
    pop_prompt,
    pop_text,
)
from ropewalk.finetune.data.records import Chat, Document, build_chat, build_layout_error, is_negative_label
from ropewalk.finetune.data.sources import Row

_REFERENCE_KEYS = (*COMPLETION_KEYS, "solution", "ground_truth")
_NEGATIVE_KEYS = ("negative", "neg")  # also numbered, as in `negative_1`


class PreferencePair(NamedTuple):
    location: str
    chosen: Chat | Document
    rejected: Chat | Document


class PromptRecord(NamedTuple):
    location: str
    chat: Chat  # its last message stands for the completion that will be sampled
    prompt: RolloutPrompt


class TextTuple(NamedTuple):
    location: str
    texts: list[str]  # the anchor, its positive, and any negatives


def parse_preference_record(row: Row, fields: Fields, warnings: DataWarnings) -> PreferencePair:
    """Read `chosen` and `rejected`, as text or messages. The prompt is a key of its own, or their common prefix."""
    if not {"chosen", "rejected"} <= {normalize_key(key) for key in row.columns}:
        raise InputError(f"This record has the keys {list(row.columns)}, but objective dpo needs chosen and rejected.")
    chosen, rejected = (pop_completion(fields, key) for key in ("chosen", "rejected"))
    if chosen == rejected:
        raise UnusableRecordError("Skipped pairs in which chosen equals rejected")
    prompt_key = _find_key(fields, (*PROMPT_KEYS, *CHAT_KEYS))
    if chosen[0]["role"] != "assistant":  # complete chats, of which any other key is a copy
        shared_count = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(chosen, rejected, strict=False)))
        for key in (*PROMPT_KEYS, *CHAT_KEYS):
            fields.pop(key, None)
        prompt = pop_prompt(fields, None) + chosen[:shared_count]
        chosen, rejected = chosen[shared_count:], rejected[shared_count:]
        if not chosen or not rejected or {chosen[0]["role"], rejected[0]["role"]} != {"assistant"}:
            raise UnusableRecordError("Skipped pairs whose chats do not first differ in a reply")
    elif prompt_key:
        prompt = pop_prompt(fields, prompt_key)
    elif any(normalize_key(key) in (*PROMPT_KEYS, *CHAT_KEYS) for key in row.columns):
        raise UnusableRecordError("Skipped records with an empty prompt")
    else:
        texts = (pop_text(dict(side[0]), "content") for side in (chosen, rejected))
        return PreferencePair(row.location, *(Document(row.location, text) for text in texts))
    prompt = [message | {"weight": 0} if message["role"] == "assistant" else message for message in prompt]
    rejected_chat = build_chat(row, dict(fields), prompt + rejected, DataWarnings())
    return PreferencePair(row.location, build_chat(row, fields, prompt + chosen, warnings), rejected_chat)


def parse_prompt_record(row: Row, fields: Fields, warnings: DataWarnings) -> PromptRecord:
    """Read a prompt, and the reference answer if there is one. The reward gets all columns, so none is ignored."""
    column_names = dict.fromkeys(map(normalize_key, row.columns), "?")
    keys = (*CHAT_KEYS, *PROMPT_KEYS, "problem")
    if not (prompt_key := _find_key(fields, keys) or _find_key(column_names, keys)):
        raise build_layout_error(row, "a prompt or messages")
    messages = pop_prompt(fields, prompt_key)
    reference = messages.pop() if messages and messages[-1]["role"] == "assistant" else {}
    if reference_key := _find_key(fields, _REFERENCE_KEYS):
        reference = pop_completion(fields, reference_key)[-1]
    messages = [message | {"weight": 0} if message["role"] == "assistant" else message for message in messages]
    chat = build_chat(row, fields, [*messages, {"role": "assistant", "content": "?"}], warnings)
    if chat.media_parts:
        raise InputError("This prompt has an image, but objective grpo supports only text.")
    fields.clear()
    prompt = RolloutPrompt(
        text=next(message["content"] for message in reversed(chat.messages) if message["role"] == "user"),
        reference=pop_text(reference, "content"),
        record=dict(row.columns),
    )
    return PromptRecord(row.location, chat, prompt)


def parse_text_tuple(row: Row, fields: Fields, warnings: DataWarnings) -> TextTuple | None:
    """Read a pair of texts that belong together, and any negatives."""
    column_names = dict.fromkeys([*map(normalize_key, row.columns), *fields], "?")
    anchor_key, positive_key = (
        _find_key(fields, keys) or _find_key(column_names, keys) for keys in (ANCHOR_KEYS, POSITIVE_KEYS)
    )
    if not anchor_key or not positive_key:
        raise build_layout_error(row, "anchor and positive, or query and document")
    if is_negative_label(fields):
        warnings.add_excluded("Excluded records with label false", row.location)
        return None
    if grade_key := _find_key(fields, ("label", "score")):
        raise InputError(
            f"This pair has a {grade_key!r}, but objective contrastive treats every pair as a match. Keep only the "
            "matching pairs, and remove that column."
        )
    positives = _pop_texts(fields, positive_key)
    if len(positives) > 1:
        warnings.add("Ignored all but the first positive", row.location)
    texts = [pop_text(fields, anchor_key), *positives[:1]]
    if len(texts) < 2 or not texts[0].strip():
        raise UnusableRecordError("Skipped pairs with an empty text")
    negative_keys = [key for key in fields if key.rstrip("_0123456789").removesuffix("s") in _NEGATIVE_KEYS]
    return TextTuple(row.location, texts + [text for key in negative_keys for text in _pop_texts(fields, key)])


def _find_key(fields: Fields, keys: tuple[str, ...]) -> str | None:
    return next((key for key in keys if fields.get(key, "") != ""), None)


def _pop_texts(fields: Fields, key: str) -> list[str]:
    value = fields.pop(key, "")
    texts = (pop_text({key: item}, key) for item in (value if isinstance(value, list) else [value]))
    return [text for text in texts if text.strip()]
