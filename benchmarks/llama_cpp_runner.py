"""llama.cpp, driven as llama-bench drives it: bare decode calls, no sampling, default settings."""

import os
import random
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from ropewalk.tasks.bench import Timing, Workload

_BATCH_SIZE = 512  # llama.cpp's default batch size
SILENT_LOG_CALLBACK = llama_cpp.llama_log_callback(
    lambda *_: None
)  # a global, because llama.cpp keeps only its address

llama_cpp.llama_log_set(SILENT_LOG_CALLBACK, None)
llama_cpp.llama_backend_init()


class LlamaCppRunner:
    """A loaded model, with one context that holds all sequences of a workload."""

    def __init__(self, context: int, vocab_size: int, batch: llama_cpp.llama_batch) -> None:
        self._context = context
        self._vocab_size = vocab_size
        self._batch = batch
        self._random = random.Random(0)

    def measure_workload(self, workload: Workload) -> dict[str, Timing]:
        self._clear_kv_cache()
        start_time = time.perf_counter()
        for start in range(0, workload.prompt_token_count, _BATCH_SIZE):
            self._decode_batch(
                self._make_random_tokens(workload.stream_count, min(_BATCH_SIZE, workload.prompt_token_count - start)),
                start,
            )
        first_token_time = time.perf_counter()
        for step in range(workload.step_count):
            self._decode_batch(self._make_random_tokens(workload.stream_count, 1), workload.prompt_token_count + step)
        return workload.build_timings(start_time, first_token_time, time.perf_counter())

    def compute_logits(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """Return the logits of every position, as [token_count, vocab_size]."""
        self._clear_kv_cache()
        logits = np.empty((len(tokens), self._vocab_size), np.float32)
        for start in range(0, len(tokens), _BATCH_SIZE):
            self._decode_batch([tokens[start : start + _BATCH_SIZE]], start, first_logit_position=0)
            rows = logits[start : start + _BATCH_SIZE]
            rows[:] = np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), rows.shape)
        return logits

    def decode_window(self, tokens: Sequence[int]) -> None:
        """Decode a window as llama-perplexity does, with logits for its second half."""
        self._clear_kv_cache()
        for start in range(0, len(tokens), _BATCH_SIZE):
            self._decode_batch([tokens[start : start + _BATCH_SIZE]], start, first_logit_position=len(tokens) // 2)

    def _make_random_tokens(self, stream_count: int, length: int) -> list[list[int]]:
        return [self._random.choices(range(self._vocab_size), k=length) for _ in range(stream_count)]

    def _clear_kv_cache(self) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)

    def _decode_batch(
        self, streams: Sequence[Sequence[int]], start: int, first_logit_position: int | None = None
    ) -> None:
        batch = self._batch
        rows = [
            (stream, *indexed_token)
            for stream, tokens in enumerate(streams)
            for indexed_token in enumerate(tokens, start)
        ]
        first_logit_position = start + len(streams[0]) - 1 if first_logit_position is None else first_logit_position
        for row, (stream, position, token) in enumerate(rows):
            batch.token[row] = token
            batch.pos[row] = position
            batch.logits[row] = position >= first_logit_position
            batch.n_seq_id[row] = 1
            batch.seq_id[row][0] = stream
        batch.n_tokens = len(rows)
        if status := llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        llama_cpp.llama_synchronize(self._context)


@contextmanager
def open_llama_cpp(file: Path, thread_count: int, length: int, stream_count: int = 1) -> Iterator[LlamaCppRunner]:
    model = llama_cpp.llama_model_load_from_file(os.fsencode(file), llama_cpp.llama_model_default_params())
    if not model:
        raise RuntimeError(f"llama.cpp cannot load {file}")
    context_params = llama_cpp.llama_context_default_params()
    context_params.n_threads = context_params.n_threads_batch = thread_count
    context_params.n_ctx = length * stream_count
    context_params.n_seq_max = stream_count
    context_params.swa_full = False  # as in llama.cpp's own programs; the library's default is slower at depth
    context = llama_cpp.llama_init_from_model(model, context_params)
    batch = llama_cpp.llama_batch_init(_BATCH_SIZE, 0, 1)
    if not context:
        raise RuntimeError(f"llama.cpp cannot make a context of {context_params.n_ctx} tokens for {file}")
    try:
        yield LlamaCppRunner(context, llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model)), batch)
    finally:
        llama_cpp.llama_batch_free(batch)
        llama_cpp.llama_free(context)
        llama_cpp.llama_model_free(model)
