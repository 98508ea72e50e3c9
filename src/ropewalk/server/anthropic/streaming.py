"""Formats engine output as an Anthropic message or as its stream of events, and formats errors."""

import hashlib
import json
import secrets
from collections.abc import AsyncIterator, Iterator

from pydantic_core import from_json

from ropewalk.engine.outputs import Reply
from ropewalk.server.anthropic.protocol import MessagesRequest
from ropewalk.server.errors import APIError
from ropewalk.server.output_collector import OutputCollector
from ropewalk.server.serialization import JsonObject, format_named_events

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
# Clients send a thinking block back only if it has a signature. This server does not verify them.
_SIGNATURE = hashlib.sha256(b"ropewalk").hexdigest()


def format_error(error: APIError) -> JsonObject:
    """Return the body, or the event, for `error`."""
    message = error.message
    if (cause := error.context_error) and cause.context_length:
        # Clients parse this sentence, and then compact the conversation.
        message = f"prompt is too long: {cause.token_count} tokens > {cause.context_length} maximum. {message}"
    error_type = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    return {"type": "error", "error": {"type": error_type, "message": message}}


def format_message(body: MessagesRequest, collector: OutputCollector, output: Reply) -> JsonObject:
    """Return the message for the complete `output`."""
    blocks: list[JsonObject] = []
    if output.reasoning:
        blocks.append({"type": "thinking", "thinking": output.reasoning, "signature": _SIGNATURE})
    if output.text or not (output.tool_calls or output.reasoning):
        blocks.append({"type": "text", "text": output.text})
    for call in output.tool_calls:
        arguments = _parse_arguments(call["function"]["arguments"])
        blocks.append({"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": arguments})
    return _build_empty_message(body, collector) | {"content": blocks} | _format_stop_fields(body, collector, output)


def _parse_arguments(text: str) -> object:
    """Of arguments that `max_tokens` or a stop sequence truncated, return the complete ones."""
    try:
        return json.loads(text)
    except ValueError:
        return from_json(text.strip() or "{}", allow_partial=True)


async def stream_message_events(body: MessagesRequest, collector: OutputCollector) -> AsyncIterator[str]:
    """Yield the events of a message. An error becomes the last event."""
    blocks = _BlockSequence()
    has_started = False
    try:
        async for batch in collector.iter_batches():
            # `message_start` waits for the first batch, which has the prompt's token counts unless it is a heartbeat.
            events = (
                [] if has_started else [{"type": "message_start", "message": _build_empty_message(body, collector)}]
            )
            has_started = True
            for _, delta in batch:
                events += blocks.add_delta(delta)
                if delta.finish_reason:
                    stop_fields = _format_stop_fields(body, collector, delta)
                    events.append({"type": "message_delta", "delta": stop_fields, "usage": _format_usage(collector)})
                    events.append({"type": "message_stop"})
            yield format_named_events(events if batch else [*events, {"type": "ping"}])
    except Exception as error:
        yield format_named_events([format_error(collector.context.record_error(error))])


class _BlockSequence:
    """Turns deltas into the start, delta and stop events of consecutive content blocks."""

    def __init__(self) -> None:
        self._index = -1
        self._open_type: str | None = None

    def add_delta(self, delta: Reply) -> Iterator[JsonObject]:
        if delta.reasoning:
            if self._open_type != "thinking":
                yield from self._start_block({"type": "thinking", "thinking": "", "signature": ""})
            yield self._build_delta_event(type="thinking_delta", thinking=delta.reasoning)
        if delta.text:
            if self._open_type != "text":
                yield from self._start_block({"type": "text", "text": ""})
            yield self._build_delta_event(type="text_delta", text=delta.text)
        for call in delta.tool_calls:
            function = call["function"]
            if "id" in call:
                yield from self._start_block(
                    {"type": "tool_use", "id": call["id"], "name": function["name"], "input": {}}
                )
            if function["arguments"]:
                yield self._build_delta_event(type="input_json_delta", partial_json=function["arguments"])
        if delta.finish_reason:
            if not self._open_type:
                yield from self._start_block({"type": "text", "text": ""})
            yield from self._stop_block()

    def _start_block(self, block: JsonObject) -> Iterator[JsonObject]:
        yield from self._stop_block()
        self._index += 1
        self._open_type = block["type"]
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _stop_block(self) -> Iterator[JsonObject]:
        if self._open_type == "thinking":
            yield self._build_delta_event(type="signature_delta", signature=_SIGNATURE)
        if self._open_type:
            yield {"type": "content_block_stop", "index": self._index}

    def _build_delta_event(self, **delta: str) -> JsonObject:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}


def _build_empty_message(body: MessagesRequest, collector: OutputCollector) -> JsonObject:
    return {
        "id": f"msg_{secrets.token_hex(12)}",
        "type": "message",
        "role": "assistant",
        "model": body.model,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": _format_usage(collector),
    }


def _format_usage(collector: OutputCollector) -> JsonObject:
    """Unlike in OpenAI's API, `input_tokens` excludes the cached tokens."""
    usage = collector.usage
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    } | collector.usage_extensions


def _format_stop_fields(body: MessagesRequest, collector: OutputCollector, output: Reply) -> JsonObject:
    stop_sequence = None
    if output.finish_reason == "length":
        usage = output.usage
        is_context_full = usage.prompt_tokens + usage.completion_tokens == collector.model.info.context
        stop_reason = (
            "model_context_window_exceeded"
            if is_context_full and usage.completion_tokens != body.max_tokens
            else "max_tokens"
        )
    elif output.finish_reason == "tool_calls":
        stop_reason = "tool_use"
    elif output.stop_reason in (body.stop or ()):  # a Modelfile's stop string only ends the turn
        stop_reason = "stop_sequence"
        stop_sequence = output.stop_reason
    else:
        stop_reason = "end_turn"
    return {"stop_reason": stop_reason, "stop_sequence": stop_sequence}
