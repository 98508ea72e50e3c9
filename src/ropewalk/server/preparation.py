"""Request preparation (parsing, tokenizing, decoding images) on worker threads, within one shared memory budget."""

import asyncio
import io
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from PIL import Image

_BUDGET_BYTES = 64 << 20  # for all small jobs together
_LARGE_JOB_BYTES = 32 << 20
_BYTES_PER_CHARACTER = 160  # the tokenizers library's peak, for text of one-character tokens
_BYTES_PER_PIXEL = 8  # Pillow stores RGB in 4 bytes, and a conversion holds two copies


class PreparationBudget:
    """Runs small jobs concurrently within _BUDGET_BYTES, and large ones in turn. Use it only from the event loop."""

    def __init__(self) -> None:
        self.reserved_bytes = 0
        self._release_event = asyncio.Event()
        # Always the same thread, because malloc retains freed memory in an arena per thread.
        self._large_job_executor = ThreadPoolExecutor(1, "ropewalk-preparation")

    async def run_job[Result](self, job_bytes: int, job: Callable[[], Result]) -> Result:
        """Return `job()`, whose peak memory is about `job_bytes`. Its reservation outlives a cancelled caller."""
        if job_bytes >= _LARGE_JOB_BYTES:
            return await asyncio.wrap_future(self._large_job_executor.submit(job))
        while self.reserved_bytes + job_bytes > _BUDGET_BYTES:
            self._release_event.clear()
            await self._release_event.wait()
        self.reserved_bytes += job_bytes

        def release_bytes(future: asyncio.Future[Result]) -> None:
            self.reserved_bytes -= job_bytes
            self._release_event.set()
            future.exception()  # marks it as retrieved

        future = asyncio.get_running_loop().run_in_executor(None, job)
        future.add_done_callback(release_bytes)
        return await asyncio.shield(future)


def count_characters(value: Any) -> int:
    """Return the total length of the strings in the JSON-like `value`. Any other leaf counts as 1."""
    if isinstance(value, dict):
        return sum(len(key) + count_characters(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return sum(map(count_characters, value))
    return len(value) if isinstance(value, str) else 1


def estimate_preparation_bytes(value: Any) -> int:
    """Return the peak memory for tokenizing the strings in `value`, and for decoding its bytes as images."""
    if isinstance(value, dict | list | tuple):
        return sum(map(estimate_preparation_bytes, value.values() if isinstance(value, dict) else value))
    if isinstance(value, bytes):
        return _count_pixels(value) * _BYTES_PER_PIXEL
    return (len(value) if isinstance(value, str) else 1) * _BYTES_PER_CHARACTER


def _count_pixels(image_file: bytes) -> int:
    """Read only the header. If that fails, assume the worst: the engine has more decoders, and reports the error."""
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            Image.open(io.BytesIO(image_file), formats=("JPEG", "PNG")) as image,
        ):
            return image.width * image.height
    except Exception:
        return _LARGE_JOB_BYTES // _BYTES_PER_PIXEL
