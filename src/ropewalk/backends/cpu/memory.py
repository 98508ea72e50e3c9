"""Allocation of aligned host memory that kernels can address."""

import ctypes
import math
import mmap
import sys
from contextlib import suppress
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from ropewalk.errors import OutOfMemoryError
from ropewalk.integer_math import ceil_div

CACHE_LINE_BYTES = 64
_HUGE_PAGE_BYTES = 2 << 20
_MIN_ALIGNED_ARRAY_BYTES = 32 << 10
# A forked child must not share the memory. Windows has no fork, and would charge a copy-on-write mapping twice.
_PRIVATE_ACCESS = mmap.ACCESS_WRITE if sys.platform == "win32" else mmap.ACCESS_COPY


def round_up(count: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `count`."""
    return ceil_div(count, multiple) * multiple


def get_address(array: NDArray[Any]) -> int:
    """Return the address of the first element of `array`."""
    try:
        # Three times as fast as the fallback, but it needs a writable, contiguous, non-empty buffer.
        return ctypes.addressof(ctypes.c_char.from_buffer(cast(Any, array)))
    except (TypeError, ValueError):
        return array.__array_interface__["data"][0]


def allocate_bytes(size: int) -> NDArray[np.uint8]:
    """Return `size` zeroed, aligned bytes. Large blocks are committed lazily, in huge pages where available.

    Raises OutOfMemoryError if the operating system refuses the mapping.
    """
    if size < _HUGE_PAGE_BYTES:
        block = np.zeros(size + CACHE_LINE_BYTES, np.uint8)
        alignment = CACHE_LINE_BYTES
    else:
        try:
            mapping = mmap.mmap(-1, size + _HUGE_PAGE_BYTES, access=_PRIVATE_ACCESS)
        except (OSError, OverflowError) as error:
            raise OutOfMemoryError(f"The system refused {size / 2**30:.1f} GiB of memory.") from error
        if sys.platform == "linux":
            with suppress(OSError):  # a kernel without transparent huge pages
                # Linux merges adjacent mappings with equal flags, and refuses to fork if one exceeds physical memory.
                # Different advice on the last page prevents the merge.
                mapping.madvise(mmap.MADV_RANDOM, (len(mapping) - 1) // mmap.PAGESIZE * mmap.PAGESIZE)
                mapping.madvise(mmap.MADV_HUGEPAGE)
        block = np.frombuffer(mapping, np.uint8)
        alignment = _HUGE_PAGE_BYTES
    start = -get_address(block) % alignment
    return block[start : start + size]


def allocate_array(shape: tuple[int, ...], dtype: np.dtype) -> NDArray[Any]:
    """Return an uninitialized array, or raise OutOfMemoryError.

    All but small arrays are aligned to a cache line, since storing a vector that straddles two lines is slower.
    """
    try:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < _MIN_ALIGNED_ARRAY_BYTES:
            return np.empty(shape, dtype)
        block = np.empty(nbytes + CACHE_LINE_BYTES, np.uint8)
        return np.ndarray(shape, dtype, block, -get_address(block) % CACHE_LINE_BYTES)
    except MemoryError as error:
        raise OutOfMemoryError(f"There is not enough memory for a result of shape {shape}.") from error


def decommit_memory(region: NDArray[Any]) -> None:
    """Release the physical pages under `region`, a view of a large block. It stays usable, but loses its contents."""
    block: Any = region
    while isinstance(block.base, np.ndarray):
        block = block.base
    if sys.platform != "win32" and isinstance(block.base, memoryview):
        offset = get_address(region) - get_address(block)
        start = round_up(offset, mmap.PAGESIZE)
        stop = (offset + region.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
        if start < stop:
            advice = mmap.MADV_DONTNEED if sys.platform == "linux" else mmap.MADV_FREE  # macOS's DONTNEED frees nothing
            cast(mmap.mmap, block.base.obj).madvise(advice, start, stop - start)


class BumpAllocator:
    """Allocates consecutive blocks, so that small matrices share huge pages and are stored in order of use."""

    _CHUNK_BYTES = 256 << 20

    def __init__(self) -> None:
        self._free_bytes = np.zeros(0, np.uint8)

    def allocate_block(self, size: int) -> NDArray[np.uint8]:
        """Return `size` zeroed bytes, aligned to a cache line."""
        if size > len(self._free_bytes):
            self._free_bytes = allocate_bytes(max(size, self._CHUNK_BYTES))
        block = self._free_bytes[:size]
        self._free_bytes = self._free_bytes[round_up(size, CACHE_LINE_BYTES) :]
        return block
