"""What is measured for one row of an evaluation."""

import json
import string
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ropewalk.engine.model import Model
from ropewalk.errors import InputError
from ropewalk.finetune.data.chat_turns import TurnTokenizer
from ropewalk.finetune.data.media import restore_media_parts
from ropewalk.finetune.data.options import DataOptions
from ropewalk.finetune.data.record_formats import COMPLETION_KEYS, normalize_fields, pop_list
from ropewalk.finetune.data.records import Chat
from ropewalk.finetune.data.sources import Row
from ropewalk.jobs.batch_requests import ROW_ERRORS, build_chat_request, limit_image_rows
from ropewalk.jobs.rows import RowChat, parse_row_chat
from ropewalk.text.chat.messages import Message, validate_messages

_MIN_REPLY_TOKENS = 32  # by default a reply may have twice the expected one's tokens, and at least these


class EvaluationTask(NamedTuple):
    chat: RowChat | None
    choices: list[str]
    options: Mapping[str, Any]  # of `Model.chat`
    error: str | None = None


class Measurement(NamedTuple):
    output: str | None = None  # the reply, or the most probable choice
    total_loss: float = 0.0  # of the expected reply
    token_count: int = 0
    error: str | None = None


def build_task(row: Row, data_options: DataOptions, system: str | None, options: Mapping[str, Any]) -> EvaluationTask:
    """Return the task for `row`. With a `choices` column, its answer is replaced by the text of the right choice."""
    try:
        chat = parse_row_chat(row, data_options, system)
        fields = normalize_fields(row.columns, "A record")
        values = pop_list(fields, "choices")
        choices = [*map(str, values)]
        if choices and chat.expected_reply:
            text = str(chat.expected_reply["content"]).strip()
            answers = map(fields.get, (*COMPLETION_KEYS, "label", *data_options.template_columns))
            is_integer = any(type(answer) is int and str(answer) == text for answer in answers)
            answer = _find_choice(text, choices, prefers_index=is_integer and isinstance(values[0], str))
            chat = chat._replace(expected_reply={"role": "assistant", "content": answer})
        elif chat.expected_reply and not format_reply(chat.expected_reply):
            raise InputError("The expected reply is empty.")
        return EvaluationTask(chat, choices, options)
    except InputError as error:
        return EvaluationTask(None, [], {}, str(error))


def _find_choice(text: str, choices: list[str], prefers_index: bool) -> str:
    """`prefers_index` resolves a `text` that is both an index and a choice, as 2 is for ["1", "2", "3"]."""
    by_index = {str(index): choice for index, choice in enumerate(choices)}
    by_text = {choice.strip(): choice for choice in choices}
    aliases = dict(zip(string.ascii_uppercase, choices, strict=False))
    aliases |= by_text | by_index if prefers_index else by_index | by_text
    if text not in aliases:
        raise InputError(
            f"The answer {text!r} is not the text, letter or 0-based index of one of {len(choices)} choices."
        )
    return aliases[text]


def format_reply(message: Message) -> str:
    """Return a reply as it is compared: without surrounding white space, and with JSON and tool calls normalized."""
    (validated,) = validate_messages([{"role": "user", "content": "-"}, message])[1:]
    calls = [call["function"] for call in validated.get("tool_calls", ())]
    text = validated["content"].strip()
    if calls:
        return json.dumps([{key: call[key] for key in ("name", "arguments")} for call in calls], sort_keys=True)
    try:
        return json.dumps(json.loads(text), sort_keys=True, ensure_ascii=False) if text.startswith(("{", "[")) else text
    except (ValueError, RecursionError):
        return text


def measure_task(model: Model, task: EvaluationTask) -> Measurement:
    """Score the expected reply, and generate one or else rank the choices."""
    if (chat := task.chat) is None:
        return Measurement(error=task.error)
    with limit_image_rows(chat.messages):
        return _measure_chat(model, chat, task)


def _measure_chat(model: Model, chat: RowChat, task: EvaluationTask) -> Measurement:
    try:
        total_loss, token_count = _score_reply(model, chat, chat.expected_reply) if chat.expected_reply else (0.0, 0)
        if task.choices:
            replies = [{"role": "assistant", "content": text} for text in task.choices]
            best_reply = min(replies, key=lambda reply: _score_reply(model, chat, reply)[0])
            return Measurement(format_reply(best_reply), total_loss, token_count)
        options = dict(build_chat_request(chat, task.options).options)
        if token_count and not (model.info.thinks and options.get("think", True)):
            options.setdefault("max_tokens", max(2 * token_count, _MIN_REPLY_TOKENS))
        return Measurement(format_reply(model.chat(chat.messages, **options).message), total_loss, token_count)
    except ROW_ERRORS as error:
        return Measurement(error=str(error))


def _score_reply(model: Model, chat: RowChat, reply: Message) -> tuple[float, int]:
    """Return the summed loss and the count of the tokens that training would learn for `reply`."""
    messages = model.habits.prepend_messages([*chat.messages, reply])
    images, vision_encoder = model.load_images(messages)
    record = Chat("", [*map(restore_media_parts, validate_messages(messages))], chat.tools, [len(messages) - 1])
    (turn,) = TurnTokenizer(record, model.tokenizer, model.template, images, vision_encoder)
    sequence = replace(turn.prompt, tokens=turn.prompt.tokens + turn.completion_ids)
    return -float(model.score(sequence, len(turn.prompt.tokens)).sum(dtype=float)), len(turn.completion_ids)
