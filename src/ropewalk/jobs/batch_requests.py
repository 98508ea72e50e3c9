"""The request for one row of a batch job, and its execution."""

import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, NamedTuple

from ropewalk.engine.model import Model
from ropewalk.engine.params import Messages
from ropewalk.errors import InputError, NonFiniteError, OutOfMemoryError
from ropewalk.finetune.data.options import DataOptions
from ropewalk.finetune.data.sources import Row
from ropewalk.jobs.rows import RowChat, get_plain_text, parse_row_chat
from ropewalk.jobs.table_writer import format_json
from ropewalk.text.chat.messages import find_media_parts

ROW_ERRORS = (InputError, NonFiniteError, OutOfMemoryError)  # any other error ends the job
_EMBEDDING_OPTIONS = ("truncate", "dimensions", "prompt_name")
_IMAGE_ROW_SLOTS = threading.Semaphore(8)


class RowRequest(NamedTuple):
    method: Literal["chat", "generate", "embed", "fail"]
    prompt: Any  # messages, text or token ids; for "fail", the error message
    options: Mapping[str, Any]


class RowResult(NamedTuple):
    columns: dict[str, Any]
    token_count: int = 0  # generated, or embedded


def limit_image_rows(messages: Messages) -> AbstractContextManager[Any]:
    """Return a context that few rows with images are in at once, since each decodes its images in full."""
    return _IMAGE_ROW_SLOTS if find_media_parts(messages) else nullcontext()


def is_openai_request(columns: Mapping[str, Any]) -> bool:
    """Return whether a row is a line of OpenAI's batch format."""
    return isinstance(columns.get("body"), Mapping) and ("url" in columns or "custom_id" in columns)


def build_request(
    row: Row, data_options: DataOptions, method: Any, system: str | None, options: Mapping[str, Any]
) -> RowRequest:
    """Return the call of `method` for `row`, or one that fails if the row is malformed."""
    try:
        if is_openai_request(row.columns) and not data_options.templates:
            return _parse_openai_request(row.columns, options)
        chat = parse_row_chat(row, data_options, system, reads_completion=False)
        return (
            build_chat_request(chat, options) if method == "chat" else RowRequest(method, get_plain_text(chat), options)
        )
    except InputError as error:
        return RowRequest("fail", str(error), {})


def build_chat_request(chat: RowChat, options: Mapping[str, Any]) -> RowRequest:
    return RowRequest("chat", chat.messages, {**options, "tools": chat.tools} if chat.tools else options)


def _parse_openai_request(columns: Mapping[str, Any], options: Mapping[str, Any]) -> RowRequest:
    """The body's fields override `options`. Its `model` is replaced by the job's."""
    from ropewalk.server.errors import APIError
    from ropewalk.server.openai.protocol import ChatCompletionRequest, CompletionRequest, EmbeddingRequest
    from ropewalk.server.protocol import parse_body

    url = columns.get("url", "/v1/chat/completions")
    body = format_json({**columns["body"], "model": "model"}).encode(errors="backslashreplace")
    try:
        if url == "/v1/embeddings":
            embedding = parse_body(body, EmbeddingRequest)
            if len(embedding.input) != 1:
                raise InputError(f"A row must have one text to embed, but this has {len(embedding.input)}.")
            fields = embedding.get_explicit_fields("dimensions")
            fields |= {"prompt_name": embedding.input_type} if embedding.input_type else {}
            fields |= {"truncate": embedding.truncation == "auto"} if embedding.truncation else {}
            return RowRequest("embed", embedding.input[0], {**options, **fields})
        if url == "/v1/chat/completions":
            request = parse_body(body, ChatCompletionRequest).to_generation_request()
        elif url == "/v1/completions":
            request = parse_body(body, CompletionRequest).to_generation_request()
        else:
            raise InputError(f"url must be /v1/chat/completions, /v1/completions or /v1/embeddings, not {url!r}.")
    except APIError as error:
        raise InputError(error.message) from None
    if request.n > 1 or len(request.prompts) > 1:
        raise InputError("A row has one output, so its request cannot have n above 1 or several prompts.")
    options = {**options, **{name: value for name, value in request.options.items() if value is not None}}
    if request.messages is None:
        return RowRequest("generate", request.prompts[0], options)
    return RowRequest("chat", list(request.messages), options)


def execute_request(model: Model, request: RowRequest) -> RowResult:
    """Return the output columns for `request`. An error that concerns only this row is returned in `error`."""
    try:
        if request.method == "fail":
            raise InputError(request.prompt)
        if request.method == "embed":
            options = {name: request.options[name] for name in _EMBEDDING_OPTIONS if name in request.options}
            (embedding,) = model.embed([request.prompt], **options)
            # The shortest decimals that identify each float32.
            return RowResult({"output": [*map(float, embedding.astype(str))], "finish_reason": "stop", "error": None})
        with limit_image_rows(request.prompt if request.method == "chat" else []):
            reply = getattr(model, request.method)(request.prompt, **request.options)
    except ROW_ERRORS as error:
        return RowResult({"output": None, "finish_reason": None, "error": str(error)})
    extras = {
        "reasoning": reply.reasoning,
        "tool_calls": reply.tool_calls,
        "logprobs": [vars(entry) for entry in reply.logprobs or ()],
        "prompt_logprobs": [entry and vars(entry) for entry in reply.prompt_logprobs or ()],
        "dropped_tokens": reply.usage.dropped_tokens,
    }
    columns = {"output": reply.text, "finish_reason": reply.finish_reason, "error": None}
    return RowResult(columns | {name: value for name, value in extras.items() if value}, reply.usage.completion_tokens)
