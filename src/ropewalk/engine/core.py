"""The engine loop, which schedules and executes the steps of all requests on one thread."""

from __future__ import annotations

import atexit
import gc
import math
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from ropewalk import concurrency
from ropewalk.engine.encoder_runner import EncoderRunner
from ropewalk.engine.kv_cache.manager import KVCacheManager
from ropewalk.engine.model_runner import ModelRunner, Runner, ScheduledChunk, StepOutput
from ropewalk.engine.request import Request
from ropewalk.engine.retrieval import Retrieval
from ropewalk.engine.scheduler import Scheduler
from ropewalk.errors import Error
from ropewalk.text import ChatTemplate, Tokenizer

if TYPE_CHECKING:
    from ropewalk.text.structured.matcher import TokenTrie

AdapterPath = str | os.PathLike[str] | None

_CANCEL_RETRY_SECONDS = 0.05


class EngineCore:
    """Owns the engine thread, which alternates model steps with time slices of the vision encoder."""

    _thread: threading.Thread | None  # started by the first request

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self.stats = scheduler.stats
        self.closed = False
        self._reset_state()
        _live_cores.add(self)

    @property
    def kv_cache(self) -> KVCacheManager:
        """The scheduler's KV cache. It is unavailable after `stop_thread`."""
        return self._scheduler.kv_cache

    @property
    def request_count(self) -> int:
        """The number of requests that were submitted and have not been removed yet."""
        return len(self._requests)

    def submit_request(self, request: Request, runner: Runner) -> None:
        """Queue `request` for execution by `runner`. Raise Error if the core is closed or its thread cannot start."""
        with self._lock:
            if self.closed:
                raise Error("The model is closed.")
            if self._thread is None:
                self._thread = threading.Thread(target=self._run_loop, name="ropewalk-scheduler", daemon=True)
                try:
                    self._thread.start()
                except RuntimeError as error:
                    self._thread = None
                    raise Error(f"The engine thread cannot start: {error}.") from error
            request.runner = runner
            self._requests.append(request)
        self.wake_thread()

    def wake_thread(self) -> None:
        """Signal that a request was added, read or finished, and cancel running work that no request needs.

        This takes no lock, so a finalizer may call it.
        """
        runner = self._active_runner
        if runner and (self.closed or all(request.is_finished for request in self._active_requests)):
            runner.cancel_step()
        encoder = self._active_encoder
        if encoder and (task := self._encoder_task) and (self.closed or task[0].is_finished):
            encoder.cancel_encoding()
        self._wakeup_queue.put(None)

    def stop_thread(self, timeout: float = math.inf) -> None:
        """Fail all requests, and wait up to `timeout` seconds for the thread to exit."""
        with self._lock:
            was_closed = self.closed
            self.closed = True
        self.wake_thread()
        if self._thread and self._thread is not threading.current_thread():
            deadline = time.monotonic() + timeout
            while self._thread.is_alive() and time.monotonic() < deadline:
                self._thread.join(_CANCEL_RETRY_SECONDS)
                self.wake_thread()  # a step that was just starting has missed the cancellation
        elif not self._thread and not was_closed:
            del self._scheduler

    def reset_after_fork(self) -> None:
        """Reset a forked child, which has no engine thread, and whose lock and page state may be inconsistent."""
        for request in self._requests:
            request.finish(Error("A request cannot continue in a forked process. Repeat the call in this process."))
        if not self.closed:
            self._scheduler.kv_cache.free_all_pages()
        self._reset_state()

    def _reset_state(self) -> None:
        self._lock = threading.RLock()
        self._wakeup_queue: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._requests: list[Request] = []  # oldest first
        self._active_requests: list[Request] = []  # those of the running step
        self._active_runner: Runner | None = None
        self._encoder_task: tuple[Request, Iterator[None]] | None = None
        self._active_encoder: EncoderRunner | None = None  # set during the encoder's time slice
        self._thread = None

    def _run_loop(self) -> None:
        while not self.closed:
            while not self._wakeup_queue.empty():
                self._wakeup_queue.get()
            try:
                has_work = self._run_iteration()
            except BaseException as error:  # a bug or a library's panic must not leave callers blocked
                for request in self._active_requests or self._requests:
                    request.finish(error)
                has_work = True
            self._active_runner = None
            self._active_requests = []
            if not has_work and not self.closed:
                self._scheduler.kv_cache.trim_free_pages()
                self._wakeup_queue.get()
        for request in self._requests:
            request.finish(Error("The model was closed."))
            del request.runner
        self._requests = []
        self._encoder_task = None
        del self._scheduler  # a stream that is still referenced must not keep the weights alive

    def _run_iteration(self) -> bool:
        """Run one step and one time slice of the vision encoder. Return whether there may be more work."""
        for request in [request for request in self._requests if request.is_finished]:
            self._requests.remove(request)
            self._scheduler.free_request(request)
            del request.runner
        requests = list(self._requests)
        if batch := self._scheduler.schedule_step(requests):
            self._execute_batch(batch)
        return self._advance_encoder(requests) or bool(batch) or any(request.is_finished for request in requests)

    def _execute_batch(self, batch: dict[Request, ScheduledChunk]) -> None:
        self._active_requests = list(batch)
        self._active_runner = self._active_requests[0].runner
        output = self._active_runner.execute_step(list(batch.values()))
        if output is None:  # cancelled
            return
        row_start = 0
        for request, chunk in batch.items():
            row_stop = row_start + len(chunk.candidate_counts)
            try:
                self._update_from_output(request, chunk, output.slice_rows(row_start, row_stop))
            except Exception as error:
                request.finish(error)
            row_start = row_stop

    def _update_from_output(self, request: Request, chunk: ScheduledChunk, output: StepOutput) -> None:
        """Pass `output` to `request`. A draft token's row is used only if the request has sampled that same token."""
        draft_count = chunk.draft_token_count
        token_count = len(chunk.tokens) - draft_count - chunk.lookahead_count
        row_count = len(chunk.candidate_counts) - draft_count
        request.computed_token_count += token_count
        if row_count:
            request.process_output(output.slice_rows(0, row_count))
        for row, draft_token in enumerate(chunk.tokens[token_count : token_count + draft_count], row_count):
            if request.tokens[request.computed_token_count :] != [draft_token]:
                break
            request.computed_token_count += 1
            request.process_output(output.slice_rows(row, row + 1))
        request.processed_token_count = max(request.processed_token_count, request.computed_token_count)
        self._scheduler.kv_cache.commit_tokens(request.allocation, request.kv_length)
        if not request.remaining_token_count:
            request.finish()

    def _advance_encoder(self, requests: list[Request]) -> bool:
        """Run the vision encoder for one time slice. Return False if no request is waiting for it."""
        if not self._encoder_task or self._encoder_task[0].is_finished:
            self._encoder_task = _create_encoder_task(requests)
        if not self._encoder_task:
            return False
        request, time_slices = self._encoder_task
        try:
            self._active_encoder = request.runner.encoder_runner
            next(time_slices)
        except StopIteration:
            self._encoder_task = None
        except Exception as error:
            request.finish(error)
        self._active_encoder = None
        return True


def _create_encoder_task(requests: list[Request]) -> tuple[Request, Iterator[None]] | None:
    """Return the oldest admitted request whose next token needs the vision encoder, and the generator that runs it."""
    for request in requests:
        if request.prompt.placeholders and request.allocation.is_allocated and not request.is_finished:
            image = request.find_unencoded_image()
            if image and request.runner.encoder_runner:
                return request, request.runner.encoder_runner.encode_image(image)
    return None


class Engine:
    """The state that all Models over one set of weights share, whatever their adapters."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        core: EngineCore,
        create_runner: Callable[[AdapterPath, float], ModelRunner],
        image_max_tokens: int | None,
    ) -> None:
        self.retrieval: Retrieval | None = None  # of an embedding model or a reranker
        self.tokenizer = tokenizer
        self.template = template
        self.core = core
        self.image_max_tokens = image_max_tokens
        self.isolates_prompts = False
        self.runners: weakref.WeakKeyDictionary[object, ModelRunner] = weakref.WeakKeyDictionary()  # by Model
        self.create_runner: Callable[[AdapterPath, float], ModelRunner] | None = create_runner  # None once closed
        # A finalizer may run on a thread that holds a lock that the engine thread needs, so it must have a timeout.
        self._finalizer = weakref.finalize(self, core.stop_thread, timeout=1.0)
        self._token_trie: TokenTrie | None = None
        self._token_trie_lock = concurrency.create_fork_safe_lock()

    def resolve_template(self, lora: AdapterPath) -> ChatTemplate:
        """Return the chat template for `lora`. An adapter works only with the template that it was trained with."""
        if lora is None:
            return self.template
        from ropewalk.formats.lora import read_adapter_template

        return self.template.with_default_source(read_adapter_template(lora))

    def get_token_trie(self, vocab_size: int) -> TokenTrie:
        """Return the token trie for constrained decoding, which the first call builds."""
        from ropewalk.text.structured.matcher import TokenTrie

        with self._token_trie_lock:
            self._token_trie = self._token_trie or TokenTrie(self.tokenizer, vocab_size)
            return self._token_trie

    def close(self) -> None:
        """Stop the engine thread, and free the weights and the KV cache."""
        self.create_runner = None
        self._token_trie = None
        self.runners.clear()
        if self._finalizer.detach():
            self.core.stop_thread()
            gc.collect()  # tracing leaves reference cycles that hold the weights


_live_cores: weakref.WeakSet[EngineCore] = weakref.WeakSet()


@atexit.register
def _stop_all_cores() -> None:
    for core in list(_live_cores):
        core.stop_thread()


def _reset_all_cores() -> None:
    for core in _live_cores:
        core.reset_after_fork()


concurrency.register_after_fork(_reset_all_cores)
