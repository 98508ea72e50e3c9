"""Collects the engine's output streams for one HTTP request."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import suppress

from ropewalk.engine.model import Model, ReplyStream
from ropewalk.engine.outputs import Reply, Usage
from ropewalk.errors import Error
from ropewalk.server.request_context import RequestContext
from ropewalk.server.serialization import JsonObject

_MAX_QUEUED_DELTAS = 256  # for a slow client; beyond this, backpressure pauses the engine request
# Each write wakes the client, which takes a core from the model. Tokens within one interval share a write.
_WRITE_INTERVAL_SECONDS = 0.04
_HEARTBEAT_SECONDS = 10  # agents and proxies abandon a stream that stays silent for minutes
MIN_LOGPROB = -9999.0  # replaces -inf, which JSON cannot represent


class OutputCollector:
    """Merges `streams`, one for each choice, into one queue. They are closed when the request of `context` ends.

    One choice at a time runs in the request's own slot. Each further one needs one of the shared `choice_slots`.
    """

    def __init__(
        self,
        model: Model,
        streams: list[ReplyStream],
        choices_per_prompt: int,
        context: RequestContext,
        choice_slots: asyncio.Semaphore,
    ) -> None:
        self.context = context
        self.model = model
        self._streams = streams
        self._choices_per_prompt = choices_per_prompt
        self._usages = [Usage(prompt_tokens=0, completion_tokens=0)] * len(streams)  # each choice's latest
        self._image_sizes: list[tuple[int, int]] = []
        self._queue: asyncio.Queue[tuple[int, Reply] | Exception] = asyncio.Queue(_MAX_QUEUED_DELTAS)
        self._flush_event = asyncio.Event()  # set when a choice finishes or the queue is full
        self._unstarted_streams = deque(enumerate(streams))
        self._reader_tasks = [
            asyncio.create_task(self._read_in_own_slot()),
            *(asyncio.create_task(self._read_in_shared_slot(choice_slots)) for _ in streams[1:]),
        ]
        context.exit_stack.callback(self._close_streams)

    @property
    def usage(self) -> Usage:
        """The token counts so far. Each prompt is counted once, whatever its number of choices."""
        prompt_usages = self._usages[:: self._choices_per_prompt]
        return Usage(
            prompt_tokens=sum(usage.prompt_tokens for usage in prompt_usages),
            completion_tokens=sum(usage.completion_tokens for usage in self._usages),
            cached_tokens=sum(usage.cached_tokens for usage in prompt_usages),
            dropped_tokens=sum(usage.dropped_tokens for usage in self._usages),
            reasoning_tokens=sum(usage.reasoning_tokens for usage in self._usages),
        )

    @property
    def usage_extensions(self) -> JsonObject:
        """Fields that no API defines, which report prompt truncation and image resizing if they occurred."""
        fields = {"dropped_tokens": self.usage.dropped_tokens, "image_sizes": self._image_sizes}
        return {name: value for name, value in fields.items() if value}

    async def iter_batches(self) -> AsyncIterator[list[tuple[int, Reply]]]:
        """Yield the queued (choice index, delta) pairs, one list for each write. Raise the error of a failed stream.

        While nothing is generated, as in a long prefill, an empty list is yielded periodically for a heartbeat.
        """
        unfinished_count = len(self._streams)
        next_write_time = 0.0
        loop = asyncio.get_running_loop()
        while unfinished_count:
            try:
                async with asyncio.timeout(_HEARTBEAT_SECONDS):
                    items = [await self._queue.get()]
            except TimeoutError:
                yield []
                continue
            if loop.time() < next_write_time:
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(next_write_time):
                        await self._flush_event.wait()
            self._flush_event.clear()
            # Aligned to the interval, so that all requests write at the same time.
            next_write_time = (loop.time() // _WRITE_INTERVAL_SECONDS + 1) * _WRITE_INTERVAL_SECONDS
            items += [self._queue.get_nowait() for _ in range(self._queue.qsize())]
            self.context.first_token_time = self.context.first_token_time or time.perf_counter()
            batch = [item for item in items if not isinstance(item, Exception)]
            errors = [item for item in items if isinstance(item, Exception)]
            for choice_index, delta in batch:
                self._usages[choice_index] = delta.usage
                self._image_sizes = delta.image_sizes
                unfinished_count -= delta.finish_reason is not None
            yield batch
            if errors:
                raise errors[0]

    async def collect_outputs(self) -> list[Reply]:
        """Wait for all choices to finish, and return the complete output of each."""
        deltas_by_choice: list[list[Reply]] = [[] for _ in self._streams]
        async for batch in self.iter_batches():
            for choice_index, delta in batch:
                deltas_by_choice[choice_index].append(delta)
        return [Reply.join(deltas) for deltas in deltas_by_choice]

    def format_logprobs(self, output: Reply) -> list[JsonObject]:
        """Return the log-probabilities of `output`, in the format that OpenAI's and Ollama's chat routes use."""
        return [
            self._format_token(entry.token, entry.logprob)
            | {"top_logprobs": [self._format_token(*alternative) for alternative in entry.top]}
            for entry in output.logprobs or ()
        ]

    def _format_token(self, token_id: int, logprob: float) -> JsonObject:
        data = self.model.tokenizer.get_output_bytes(token_id)
        return {"token": data.decode(errors="replace"), "logprob": max(MIN_LOGPROB, logprob), "bytes": list(data)}

    async def _read_in_own_slot(self) -> None:
        while self._unstarted_streams:
            await self._read_stream(*self._unstarted_streams.popleft())

    async def _read_in_shared_slot(self, choice_slots: asyncio.Semaphore) -> None:
        async with choice_slots:
            if self._unstarted_streams:
                await self._read_stream(*self._unstarted_streams.popleft())

    async def _read_stream(self, choice_index: int, stream: ReplyStream) -> None:
        try:
            async for delta in stream:
                await self._queue.put((choice_index, delta))
                if delta.finish_reason or self._queue.full():
                    self._flush_event.set()
                if delta.finish_reason:
                    return
            raise Error("The request was cancelled.")
        except Exception as error:
            await self._queue.put(error)

    def _close_streams(self) -> None:
        self.context.usage = self.usage
        for reader_task in self._reader_tasks:
            reader_task.cancel()
        for stream in self._streams:
            stream.close()
