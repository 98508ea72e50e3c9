"""Formats engine output as the server-sent events of OpenAI's completion routes."""

from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace

from ropewalk.engine.outputs import Reply
from ropewalk.server.openai.errors import format_error
from ropewalk.server.output_collector import OutputCollector
from ropewalk.server.serialization import SSE_HEARTBEAT, JsonObject, format_sse_event

ChoiceFormatter = Callable[[int, Reply], JsonObject]  # (choice index, output or delta) -> an element of `choices`


def format_usage(collector: OutputCollector) -> JsonObject:
    """Return the `usage` object of a completion."""
    usage = collector.usage
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    } | collector.usage_extensions


async def stream_completion_chunks(
    header: JsonObject,
    collector: OutputCollector,
    format_choice: ChoiceFormatter,
    include_usage: bool,
    initial_choices: Sequence[JsonObject] = (),
) -> AsyncIterator[str]:
    """Yield the events of a completion, each with the fields of `header`. An error becomes the last event."""

    def format_chunk(choice: JsonObject) -> str:
        return format_sse_event(header | {"choices": [choice]})

    yield "".join(map(format_chunk, initial_choices))
    try:
        async for batch in collector.iter_batches():
            choices = (format_choice(index, part) for index, delta in batch for part in _split_finish_reason(delta))
            yield "".join(map(format_chunk, choices)) if batch else SSE_HEARTBEAT
    except Exception as error:
        yield format_sse_event(format_error(collector.context.record_error(error)))
        return
    usage_event = format_sse_event(header | {"choices": [], "usage": format_usage(collector)}) if include_usage else ""
    yield f"{usage_event}data: [DONE]\n\n"


def _split_finish_reason(delta: Reply) -> list[Reply]:
    """Return the content of `delta`, if any, then its finish reason, if any. Clients expect separate chunks."""
    has_content = delta.text or delta.reasoning or delta.tool_calls or delta.logprobs or delta.prompt_logprobs
    if not delta.finish_reason:
        return [delta] if has_content else []
    final_delta = Reply(text="", tokens=[], logprobs=None, finish_reason=delta.finish_reason, usage=delta.usage)
    return [replace(delta, finish_reason=None), final_delta] if has_content else [final_delta]
