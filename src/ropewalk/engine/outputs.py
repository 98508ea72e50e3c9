"""What a request returns to its caller, and the stream that delivers it."""

from __future__ import annotations

import queue
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, Self

from ropewalk.concurrency import INTERRUPT_POLL_SECONDS
from ropewalk.errors import InputError
from ropewalk.text.detokenizer import ToolCall, merge_tool_call_deltas

if TYPE_CHECKING:
    from ropewalk.engine.request import Request

FinishReason = Literal["stop", "length", "tool_calls"]

END_OF_STREAM = object()


@dataclass(frozen=True)
class TokenLogprob:
    """A token's log-probability, before temperature and penalties."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]  # the most probable tokens and their log-probabilities, in rank order


@dataclass(frozen=True)
class Usage:
    """The token counts of a request."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = field(default=0, compare=False)  # prompt tokens found in the prefix cache
    dropped_tokens: int = 0  # tokens removed by context shifts
    reasoning_tokens: int = 0  # among `completion_tokens`


@dataclass(frozen=True)
class Reply:
    """A complete output or, in a stream, the delta since the previous chunk. Only the last has a finish reason."""

    text: str
    tokens: list[int]  # excluding the end token
    logprobs: list[TokenLogprob] | None
    finish_reason: FinishReason | None
    usage: Usage  # cumulative
    image_sizes: list[tuple[int, int]] = field(default_factory=list)  # each image's width and height after resizing
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)  # in a stream, deltas in OpenAI's format
    stop_reason: str | int | None = None  # the stop string or the entry of `stop_token_ids` that ended the output
    # With the option `prompt_logprobs`, in the first chunk. The first token and an image's tokens have None.
    prompt_tokens: list[int] | None = None
    prompt_logprobs: list[TokenLogprob | None] | None = None

    @property
    def message(self) -> dict[str, Any]:
        """A complete reply as an assistant message, to append to the conversation."""
        extras = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.text} | {key: value for key, value in extras.items() if value}

    @staticmethod
    def join(chunks: Iterable[Reply]) -> Reply:
        """Merge a stream's `chunks`, from the first on, into one Reply. Raise InputError if there are none."""
        deltas = list(chunks)
        if not deltas:
            raise InputError("Reply.join needs at least one chunk, but got none.")
        logprobs = [logprob for delta in deltas for logprob in delta.logprobs or ()]
        return replace(
            deltas[-1],
            text="".join(delta.text for delta in deltas),
            tokens=[token for delta in deltas for token in delta.tokens],
            logprobs=None if deltas[0].logprobs is None else logprobs,
            prompt_tokens=deltas[0].prompt_tokens,
            prompt_logprobs=deltas[0].prompt_logprobs,
            reasoning="".join(delta.reasoning for delta in deltas),
            tool_calls=merge_tool_call_deltas(call for delta in deltas for call in delta.tool_calls),
        )


class OutputStream[Output]:
    """A synchronous and asynchronous iterator over the outputs of a request.

    The first read submits the request. Closing the stream, or dropping the last reference to it, cancels the request.
    """

    def __init__(self, request: Request, submit: Callable[[Request], None], wake_core: Callable[[], None]) -> None:
        self._request = request
        self._wake_core = wake_core
        self._is_submitted = False
        self._submit: Callable[[Request], None] | None = submit  # keeps the model alive; None once closed

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Output:
        try:
            self.submit_request()
            output: Any = self._wait_for_output() if self._submit else END_OF_STREAM
            if isinstance(output, BaseException):
                raise output
            if output is END_OF_STREAM:
                raise StopIteration
        except BaseException:
            self.close()
            raise
        if self._request.output_queue.qsize() == self._request.max_queued_outputs // 2:
            self._wake_core()
        return output

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Output:
        import asyncio

        if self._submit and self._request.output_queue.empty():
            loop = asyncio.get_running_loop()
            output_ready = asyncio.Event()

            def notify_reader() -> None:
                with suppress(RuntimeError):  # the event loop is closed
                    loop.call_soon_threadsafe(output_ready.set)

            self._request.on_output = notify_reader
            try:
                self.submit_request()
                while self._request.output_queue.empty():
                    await output_ready.wait()
                    output_ready.clear()
            except BaseException:
                self.close()
                raise
        try:
            return next(self)
        except StopIteration:
            raise StopAsyncIteration from None

    def submit_request(self) -> None:
        """Submit the request, unless it was already submitted or has finished."""
        if not self._is_submitted and (submit := self._submit) and not self._request.is_finished:
            self._is_submitted = True
            submit(self._request)

    def close(self) -> None:
        """Cancel the request. Any thread may call this, even while another waits for an output."""
        self._submit = None
        if not self._request.is_finished:
            self._request.finish()
            self._wake_core()

    __del__ = close

    def _wait_for_output(self) -> Any:
        while True:
            with suppress(queue.Empty):
                return self._request.output_queue.get(timeout=INTERRUPT_POLL_SECONDS)
