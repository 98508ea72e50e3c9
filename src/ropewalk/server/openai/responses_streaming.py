"""Builds the `response` object of the Responses API, and its stream of events, from engine output."""

import itertools
import secrets
from collections.abc import AsyncIterator, Callable

from ropewalk.engine.outputs import Reply
from ropewalk.server.openai.responses_protocol import ResponsesRequest, encode_reasoning
from ropewalk.server.openai.responses_tools import ToolSet
from ropewalk.server.output_collector import OutputCollector
from ropewalk.server.serialization import JsonObject, format_named_events

# By the type of an output item.
_ITEM_ID_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc", "custom_tool_call": "ctc"}
_ITEM_EVENT_NAMES = {
    "reasoning": "reasoning_text",
    "message": "output_text",
    "function_call": "function_call_arguments",
    "custom_tool_call": "custom_tool_call_input",
}
_CALL_TEXT_KEYS = {"function_call": "arguments", "custom_tool_call": "input"}


class ResponseBuilder:
    """Builds the `response` object of the Responses API from output deltas.

    Each public method returns the events that it caused. Objects within an event are never mutated afterwards.
    `on_finish` receives a response that did not fail, before its last event.
    """

    def __init__(
        self,
        header: JsonObject,
        body: ResponsesRequest,
        tool_set: ToolSet,
        collector: OutputCollector,
        on_finish: Callable[[JsonObject], None],
    ) -> None:
        self.response: JsonObject = (
            header
            | body.get_echoed_fields()
            | {
                "status": "in_progress",
                "output": [],
                "error": None,
                "incomplete_details": None,
            }
        )
        self._encodes_reasoning = "reasoning.encrypted_content" in body.include
        self._tool_set = tool_set
        self._collector = collector
        self._on_finish = on_finish
        self._sequence_numbers = itertools.count()
        self._pending_events: list[JsonObject] = []
        self._closed_items: list[JsonObject] = []
        self._current_item: JsonObject | None = None
        self._item_text_deltas: list[str] = []
        self._item_logprobs: list[JsonObject] = []
        self._pending_logprobs: list[JsonObject] = []  # of tokens whose text the detokenizer still buffers

    def start_response(self) -> list[JsonObject]:
        """Return the events that open the stream."""
        self._emit_event("created", response=self.response)
        return self.report_progress()

    def report_progress(self) -> list[JsonObject]:
        """Return an event that also serves as a heartbeat, since Codex does not count comments as activity."""
        self._emit_event("in_progress", response=self.response)
        return self._drain_events()

    def add_delta(self, delta: Reply) -> list[JsonObject]:
        """Append `delta` to the output items. A delta with a finish reason completes the response."""
        self._pending_logprobs += self._collector.format_logprobs(delta)
        if delta.reasoning:
            self._pending_logprobs = []
            self._append_text("reasoning", delta.reasoning)
        if delta.text:
            self._append_text("message", delta.text)
        for call in delta.tool_calls:
            item_type = "custom_tool_call" if "custom" in call else "function_call"
            text_key = _CALL_TEXT_KEYS[item_type]
            fields = call.get("custom") or call["function"]
            if "id" in call:
                name_fields = self._tool_set.split_name(fields["name"])
                self._open_item(item_type, call_id=call["id"], **name_fields, **{text_key: ""})
            if fields[text_key]:
                self._append_text(item_type, fields[text_key])
        if delta.finish_reason:
            self._finish_response(delta)
        return self._drain_events()

    def fail_response(self, message: str) -> list[JsonObject]:
        """End the response with the error `message`."""
        self._close_response("failed", error={"code": "server_error", "message": message})
        return self._drain_events()

    def _finish_response(self, delta: Reply) -> None:
        if not self._current_item:
            self._open_item("message")
        usage = {
            "input_tokens": delta.usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": delta.usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": delta.usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": delta.usage.reasoning_tokens},
            "total_tokens": delta.usage.prompt_tokens + delta.usage.completion_tokens,
            **self._collector.usage_extensions,
        }
        if delta.finish_reason == "length":
            self._close_response("incomplete", usage=usage, incomplete_details={"reason": "max_output_tokens"})
        else:
            self._close_response("completed", usage=usage)

    def _close_response(self, status: str, **fields: object) -> None:
        self._close_item("completed" if status == "completed" else "incomplete")
        self.response = self.response | fields | {"status": status, "output": self._closed_items}
        if status != "failed":
            self._on_finish(self.response)
        self._emit_event(status, response=self.response)

    def _append_text(self, item_type: str, text: str) -> None:
        if not self._current_item or self._current_item["type"] != item_type:
            self._open_item(item_type)
        self._item_text_deltas.append(text)
        extra_fields: JsonObject = {}
        if item_type == "message":
            extra_fields["logprobs"] = self._pending_logprobs
            self._item_logprobs += self._pending_logprobs
            self._pending_logprobs = []
        self._emit_event(f"{_ITEM_EVENT_NAMES[item_type]}.delta", **self._get_item_ids(), delta=text, **extra_fields)

    def _open_item(self, item_type: str, **fields: object) -> None:
        self._close_item("completed")
        item_id = f"{_ITEM_ID_PREFIXES[item_type]}_{secrets.token_hex(12)}"
        item: JsonObject = {"id": item_id, "type": item_type, "status": "in_progress"}
        if item_type == "message":
            item["role"] = "assistant"
        elif item_type == "reasoning":
            item["summary"] = []
        self._current_item = item | (fields or {"content": []})
        self._item_text_deltas = []
        self._item_logprobs = []
        self._emit_event("output_item.added", output_index=len(self._closed_items), item=self._current_item)
        if item_type not in _CALL_TEXT_KEYS:
            self._emit_event("content_part.added", **self._get_item_ids(), part=self._build_content_part())

    def _close_item(self, status: str) -> None:
        if not (item := self._current_item):
            return
        event_name = f"{_ITEM_EVENT_NAMES[item['type']]}.done"
        if item["type"] in _CALL_TEXT_KEYS:
            text_fields = {_CALL_TEXT_KEYS[item["type"]]: "".join(self._item_text_deltas)}
            self._emit_event(event_name, **self._get_item_ids(), name=item["name"], **text_fields)
            item = item | text_fields | {"status": status}
        else:
            part = self._build_content_part()
            text_fields = {key: part[key] for key in ("text", "logprobs") if key in part}
            self._emit_event(event_name, **self._get_item_ids(), **text_fields)
            self._emit_event("content_part.done", **self._get_item_ids(), part=part)
            item = item | {"content": [part], "status": status}
            if item["type"] == "reasoning" and self._encodes_reasoning:
                item["encrypted_content"] = encode_reasoning(part["text"])
        self._emit_event("output_item.done", output_index=len(self._closed_items), item=item)
        self._closed_items.append(item)
        self._current_item = None

    def _build_content_part(self) -> JsonObject:
        assert self._current_item
        item_type = self._current_item["type"]
        part: JsonObject = {"type": _ITEM_EVENT_NAMES[item_type], "text": "".join(self._item_text_deltas)}
        if item_type == "message":
            part |= {"annotations": [], "logprobs": list(self._item_logprobs)}
        return part

    def _get_item_ids(self) -> JsonObject:
        """Return the fields by which an event refers to the current item."""
        assert self._current_item
        fields = {"item_id": self._current_item["id"], "output_index": len(self._closed_items)}
        if self._current_item["type"] not in _CALL_TEXT_KEYS:
            fields["content_index"] = 0
        return fields

    def _emit_event(self, event_name: str, /, **fields: object) -> None:
        event = {"type": f"response.{event_name}", "sequence_number": next(self._sequence_numbers), **fields}
        self._pending_events.append(event)

    def _drain_events(self) -> list[JsonObject]:
        events = self._pending_events
        self._pending_events = []
        return events


async def stream_response_events(builder: ResponseBuilder, collector: OutputCollector) -> AsyncIterator[str]:
    """Yield the named events of a /v1/responses stream. An error becomes a `response.failed` event."""
    yield format_named_events(builder.start_response())
    try:
        async for batch in collector.iter_batches():
            events = [event for _, delta in batch for event in builder.add_delta(delta)]
            yield format_named_events(events if batch else builder.report_progress())
    except Exception as error:
        yield format_named_events(builder.fail_response(collector.context.record_error(error).message))
