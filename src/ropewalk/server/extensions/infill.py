"""Formats a fill-in-the-middle completion as llama.cpp does, and applies its line-based limits."""

import math
import re
import time
from collections.abc import AsyncIterator

from ropewalk.engine.outputs import Reply
from ropewalk.server.extensions.protocol import InfillRequest
from ropewalk.server.output_collector import OutputCollector
from ropewalk.server.serialization import JsonObject

_LINE_START_PATTERN = re.compile(r"\n([ \t]*)([^ \t\r\n]|\Z)")


def find_line_limit(text: str, min_indent: int, deadline_offset: float) -> tuple[int, bool]:
    """Return the length of the part of `text` that can be sent, and whether generation ends there.

    It ends before the first later line that has less than `min_indent` or that starts after `deadline_offset`.
    """
    for match in _LINE_START_PATTERN.finditer(text):
        if match.start() >= deadline_offset:
            return match.start(1), True
        if len(match[1]) < min_indent:  # without a character after it, the indentation may still grow
            return match.start(1), bool(match[2])
    return len(text), False


async def iter_infill_chunks(body: InfillRequest, collector: OutputCollector) -> AsyncIterator[JsonObject]:
    """Yield a chunk for each batch of text. The last one has `stop` set, and the statistics."""
    text = ""
    sent_length = 0
    deadline_offset = math.inf
    async for batch in collector.iter_batches():
        if not batch:
            continue
        elapsed_ms = 1000 * (time.perf_counter() - (collector.context.first_token_time or math.inf))
        if 0 < body.t_max_predict_ms < elapsed_ms:
            deadline_offset = min(deadline_offset, len(text))
        text += "".join(delta.text for _, delta in batch)
        last_delta = batch[-1][1]
        length, is_limited = find_line_limit(text, body.n_indent, deadline_offset)
        chunk = {"content": text[sent_length:length], "stop": False}
        sent_length = length
        if is_limited or last_delta.finish_reason:
            yield chunk | _format_final_fields(collector, last_delta, is_limited, elapsed_ms)
            return
        yield chunk


def _format_final_fields(collector: OutputCollector, delta: Reply, is_limited: bool, elapsed_ms: float) -> JsonObject:
    context = collector.context
    usage = delta.usage
    stopping_word = delta.stop_reason if isinstance(delta.stop_reason, str) and not is_limited else ""
    return {
        "stop": True,
        "stop_type": "limit" if is_limited or delta.finish_reason == "length" else "word" if stopping_word else "eos",
        "stopping_word": stopping_word,
        "model": context.model_name,
        "tokens_evaluated": usage.prompt_tokens,
        "tokens_cached": usage.cached_tokens,
        "tokens_predicted": usage.completion_tokens,
        "truncated": usage.dropped_tokens > 0,
        "timings": {
            "prompt_n": usage.prompt_tokens - usage.cached_tokens,
            "prompt_ms": 1000 * ((context.first_token_time or 0) - (context.ready_time or 0)),
            "predicted_n": usage.completion_tokens,
            "predicted_ms": elapsed_ms,
        },
    } | collector.usage_extensions
