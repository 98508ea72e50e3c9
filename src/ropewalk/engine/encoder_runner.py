"""Runs a vision encoder in time slices between model steps, and caches its embeddings."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from ropewalk import concurrency
from ropewalk import tensor as T
from ropewalk.engine.multimodal import ImageInput
from ropewalk.models.vision.interface import EncoderInputs, VisionEncoder
from ropewalk.tensor.program import ProgramCache, get_input_specs

if TYPE_CHECKING:
    from ropewalk.formats.images import FrameCache

_MAX_CACHE_BYTES = 128 << 20  # of embeddings, excluding those of the latest image
_TIME_SLICE_SECONDS = 0.1  # how long the encoder may delay decode requests
_POLL_SECONDS = 0.001  # the same, while a background thread works for the encoder


def _run_in_time_slices(program: T.Program, inputs: EncoderInputs) -> Generator[None, None, list[NDArray[np.float32]]]:
    outputs: list[NDArray[np.float32]] = []
    while not outputs:  # restart after a cancellation that was meant for the previous image
        slice_start = time.monotonic()
        for outputs in program.run_in_stages(*inputs):  # noqa: B007
            if time.monotonic() - slice_start > _TIME_SLICE_SECONDS:
                yield
                slice_start = time.monotonic()
        yield
    return outputs


class EncoderRunner:
    """Computes image embeddings with the encoder that `load_encoder` returns. `enable_cache` allows their reuse."""

    def __init__(self, backend: T.Backend, load_encoder: Callable[[], VisionEncoder], enable_cache: bool) -> None:
        self.frame_cache: FrameCache | None = {} if enable_cache else None
        self._backend = backend
        self._load_encoder = load_encoder
        self._enable_cache = enable_cache
        self._load_lock = concurrency.create_fork_safe_lock()
        self._encoder: VisionEncoder | None = None
        self._background_thread: threading.Thread | None = None
        self._programs: ProgramCache[T.Program] = ProgramCache(max_count=1)  # each holds much working memory
        # `encode_image` applies the size limit, because LRUCache rejects an entry that exceeds its `maxsize`.
        self._embedding_cache: LRUCache[bytes, NDArray[np.float32]] = LRUCache(
            math.inf, getsizeof=lambda embeddings: embeddings.nbytes
        )

    @property
    def vision_encoder(self) -> VisionEncoder:
        """The encoder. Its weights are loaded on first access."""
        with self._load_lock:
            self._encoder = self._encoder or self._load_encoder()
            return self._encoder

    def encode_image(self, image: ImageInput) -> Iterator[None]:
        """Set `image.embeddings`, yielding after each time slice. Finish or drop the generator before the next call."""
        embeddings = self._embedding_cache.get(image.content_hash)
        if embeddings is None:
            outputs: list[NDArray[np.float32]] = []
            # Advancing this generator resizes frames and compiles, neither of which can be time-sliced.
            passes = ((self._get_program(inputs), inputs) for inputs in image.processed.iter_encoder_inputs())
            while encoder_pass := (yield from self._run_in_background(partial(next, passes, None))):
                outputs += yield from _run_in_time_slices(*encoder_pass)
            while self._embedding_cache.currsize > _MAX_CACHE_BYTES:
                self._embedding_cache.popitem()
            embeddings = np.concatenate(outputs)
            if self._enable_cache:
                self._embedding_cache[image.content_hash] = embeddings
        image.embeddings = embeddings

    def cancel_encoding(self) -> None:
        """End the current time slice from another thread, since one stage of a large image can take many seconds."""
        if program := self._programs.latest:
            program.compiled.cancel()

    def _get_program(self, inputs: EncoderInputs) -> T.Program:
        specs = get_input_specs(inputs)
        build = partial(T.Program.from_function, self._backend, lambda *arrays: [self.vision_encoder(*arrays)], specs)
        return self._programs.get_or_build(specs, build)

    def _run_in_background[Result](self, work: Callable[[], Result]) -> Generator[None, None, Result]:
        """Run `work` on another thread, and yield until it returns."""
        outcome: Future[Result] = Future()
        yield from self._wait_for_background_thread()  # that of a cancelled request's image
        self._background_thread = concurrency.start_background_thread(work, outcome)
        yield from self._wait_for_background_thread()
        return outcome.result()

    def _wait_for_background_thread(self) -> Iterator[None]:
        while self._background_thread and self._background_thread.is_alive():
            yield
            self._background_thread.join(_POLL_SECONDS)
