"""Response encodings: JSON, server-sent events (SSE) and newline-delimited JSON (NDJSON)."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

from starlette.responses import Response, StreamingResponse

JsonObject = dict[str, Any]

MAX_DURATION_SECONDS = 100 * 365 * 86400  # a longer duration counts as infinite
SSE_HEARTBEAT = ": heartbeat\n\n"  # a comment, which clients skip

# The output is ASCII, since some clients split a stream at every Unicode line break.
_encode_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def build_json_response(body: JsonObject, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Return a response with `body` as compact JSON."""
    return Response(_encode_json(body), status, headers, "application/json")


async def build_large_json_response(body: JsonObject, key: str, items: Iterable[Any]) -> Response:
    """Return a response with `body`, which must not be empty, plus the list of `items` under `key`.

    Encoding embeddings can take seconds, so this yields to the event loop after each item.
    """
    encoded_items = []
    for item in items:
        encoded_items.append(_encode_json(item))
        await asyncio.sleep(0)
    content = f"{_encode_json(body)[:-1]},{_encode_json(key)}:[{','.join(encoded_items)}]}}"
    return Response(content, media_type="application/json")


def format_timestamp(unix_time: float | None = None) -> str:
    """Return `unix_time`, or else the current time, in RFC 3339 format. Infinity is clamped to a distant date."""
    now = time.time()
    unix_time = now if unix_time is None else min(unix_time, now + MAX_DURATION_SECONDS)
    return datetime.fromtimestamp(unix_time, UTC).isoformat().removesuffix("+00:00") + "Z"


def format_sse_event(data: JsonObject) -> str:
    """Return `data` as one server-sent event."""
    return f"data: {_encode_json(data)}\n\n"


def format_named_events(events: Iterable[JsonObject]) -> str:
    """Return `events` as server-sent events, each named by its "type"."""
    return "".join(f"event: {event['type']}\n{format_sse_event(event)}" for event in events)


def format_ndjson_line(data: JsonObject) -> str:
    """Return `data` as one line of JSON."""
    return f"{_encode_json(data)}\n"


def build_sse_response(events: AsyncIterator[str]) -> Response:
    """Return an unbuffered response that streams formatted server-sent `events`."""
    return _build_streaming_response(events, "text/event-stream")


def build_ndjson_response(lines: AsyncIterator[str]) -> Response:
    """Return an unbuffered response that streams formatted JSON `lines`."""
    return _build_streaming_response(lines, "application/x-ndjson")


def _build_streaming_response(chunks: AsyncIterator[str], media_type: str) -> Response:
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(chunks, media_type=media_type, headers=headers)
