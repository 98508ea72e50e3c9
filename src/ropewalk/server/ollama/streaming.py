"""Formats engine output and download progress as Ollama's JSON objects and NDJSON streams."""

import asyncio
import hashlib
import json
import time
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

from ropewalk.engine.outputs import Reply
from ropewalk.server.errors import APIError
from ropewalk.server.ollama.protocol import GenerateRequest
from ropewalk.server.output_collector import OutputCollector
from ropewalk.server.request_context import RequestContext
from ropewalk.server.serialization import JsonObject, format_ndjson_line, format_timestamp
from ropewalk.text.detokenizer import ToolCall, merge_tool_call_deltas

ContentFormatter = Callable[[Reply], JsonObject]  # returns the route-specific fields that hold an output's content

PULL_SUCCESS = {"status": "success"}
_PROGRESS_INTERVAL_SECONDS = 0.25


def format_error(error: APIError) -> JsonObject:
    """Return the body for `error`. Ollama truncates prompts by default, so its clients are told how to request that."""
    hint = ' To truncate the input, send "truncate": true.' if error.context_error else ""
    return {"error": error.message + hint}


def format_durations(context: RequestContext) -> JsonObject:
    """Return the `total_duration` so far and the `load_duration` of a request, in nanoseconds."""
    total_seconds = time.perf_counter() - context.arrival_time
    return {"total_duration": _to_nanoseconds(total_seconds), "load_duration": _to_nanoseconds(context.load_seconds)}


def create_chat_formatter() -> ContentFormatter:
    """Return the formatter for one /api/chat response.

    Ollama's tool-call arguments are objects, so calls are buffered until the end. A truncated call is sent as text.
    """
    tool_call_deltas: list[ToolCall] = []

    def format_content(output: Reply) -> JsonObject:
        message: JsonObject = {"role": "assistant", "content": output.text} | _format_thinking(output)
        tool_call_deltas.extend(output.tool_calls)
        for index, call in enumerate(merge_tool_call_deltas(tool_call_deltas) if output.finish_reason else ()):
            try:
                function = call["function"] | {"index": index, "arguments": json.loads(call["function"]["arguments"])}
                message.setdefault("tool_calls", []).append({"id": call["id"], "function": function})
            except ValueError:
                message["content"] += f"{call['function']['name']}({call['function']['arguments']}"
        return {"message": message}

    return format_content


def create_generate_formatter(body: GenerateRequest) -> ContentFormatter:
    """Return the formatter for the /api/generate response to `body`. It adds `context` to the final output."""
    text_deltas: list[str] = []

    def format_content(output: Reply) -> JsonObject:
        text_deltas.append(output.text)
        fields = {"response": output.text} | _format_thinking(output)
        if output.finish_reason and not (body.raw or body.suffix):
            fields["context"] = body.encode_next_context("".join(text_deltas))
        return fields

    return format_content


def format_chunk(
    output: Reply, model_name: str, collector: OutputCollector, format_content: ContentFormatter
) -> JsonObject:
    """Return the response object for `output`, which is a delta or a complete output."""
    chunk = {"model": model_name, "created_at": format_timestamp()} | format_content(output) | {"done": False}
    if output.logprobs:
        chunk["logprobs"] = collector.format_logprobs(output)
    return chunk | _format_final_fields(output, collector) if output.finish_reason else chunk


async def stream_chunks(
    model_name: str, collector: OutputCollector, format_content: ContentFormatter
) -> AsyncIterator[str]:
    """Yield the NDJSON lines of a generation. An error becomes the last line."""
    try:
        async for batch in collector.iter_batches():
            chunks = (format_chunk(delta, model_name, collector, format_content) for _, delta in batch)
            yield "".join(format_ndjson_line(part) for chunk in chunks for part in _split_final_chunk(chunk))
    except Exception as error:
        yield format_ndjson_line(format_error(collector.context.record_error(error)))


async def stream_pull_progress(
    download_task: asyncio.Task[Any], progress: Mapping[str, tuple[int, int]], context: RequestContext
) -> AsyncIterator[str]:
    """Yield NDJSON status lines until `download_task` ends. It updates `progress`: (completed, total) bytes by file."""
    yield format_ndjson_line({"status": "pulling manifest"})
    reported: dict[str, tuple[int, int]] = {}
    finished = False
    while not finished:
        done_tasks, _ = await asyncio.wait([download_task], timeout=_PROGRESS_INTERVAL_SECONDS)
        finished = bool(done_tasks)
        snapshot = dict(progress)
        updates = [
            _format_file_progress(name, *sizes) for name, sizes in snapshot.items() if reported.get(name) != sizes
        ]
        reported = snapshot
        yield "".join(map(format_ndjson_line, updates))
    try:
        download_task.result()
        yield format_ndjson_line(PULL_SUCCESS)
    except Exception as error:
        yield format_ndjson_line(format_error(context.record_error(error)))


def _format_file_progress(name: str, completed_bytes: int, total_bytes: int) -> JsonObject:
    digest = f"sha256:{hashlib.sha256(name.encode()).hexdigest()}"  # clients show one progress bar for each digest
    return {"status": f"pulling {name}", "digest": digest, "total": total_bytes, "completed": completed_bytes}


def _format_thinking(output: Reply) -> JsonObject:
    return {"thinking": output.reasoning} if output.reasoning else {}


def _split_final_chunk(chunk: JsonObject) -> list[JsonObject]:
    """Move a final chunk's content to a preceding chunk: Ollama's last line has none, and some clients ignore it."""
    if not chunk["done"]:
        return [chunk]
    content = {key: chunk.pop(key) for key in ("message", "response", "thinking", "logprobs") if key in chunk}
    empty: JsonObject = {"message": {"role": "assistant", "content": ""}} if "message" in content else {"response": ""}
    header = {"model": chunk["model"], "created_at": chunk["created_at"]}
    final_chunk = header | empty | chunk
    return [final_chunk] if content == empty else [header | content | {"done": False}, final_chunk]


def _format_final_fields(output: Reply, collector: OutputCollector) -> JsonObject:
    context = collector.context
    now = time.perf_counter()
    first_token_time = context.first_token_time or now
    return {
        "done": True,
        "done_reason": "length" if output.finish_reason == "length" else "stop",
        **format_durations(context),
        "prompt_eval_count": output.usage.prompt_tokens,
        "prompt_eval_cached_count": output.usage.cached_tokens,
        "prompt_eval_duration": _to_nanoseconds(first_token_time - (context.ready_time or first_token_time)),
        "eval_count": output.usage.completion_tokens,
        "eval_duration": _to_nanoseconds(now - first_token_time),
        **collector.usage_extensions,
    }


def _to_nanoseconds(seconds: float) -> int:
    return max(1, int(seconds * 1e9))  # never 0, since clients divide by durations
