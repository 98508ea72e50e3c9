"""KV cache pages on the device: their layout, and a pool that grows through the driver's virtual memory calls.

A page is [layer][head][keys | values], each in the order of the `mma` fragments that attention loads.
"""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from ropewalk.backends.compiler.ir_builder import Index, Pointer, Value, f32, select, u16
from ropewalk.backends.cuda import ptx
from ropewalk.backends.cuda.device import Allocation, Device
from ropewalk.backends.graph import FusionClass, Op
from ropewalk.backends.interface import PAGE_SIZE, PageShape
from ropewalk.integer_math import ceil_div

CHUNK_KEYS = 64  # the keys whose softmax terms are summed together
_MAPPING_BYTES = 16 << 20
_MAX_FINITE_IN_HALF = 65519.996  # the largest float32 that rounds to a finite float16

# Inputs: keys and values [token, head, channel], their slots [token, head, 1], and the layer's memory. It is
# elementwise so that it fuses with RoPE. A slot is the element offset of a head in the pool plus the token's index.
WRITE_KV = Op("write_kv", FusionClass.ELEMENTWISE)


@dataclass(frozen=True)
class HeadLayout:
    """Offsets, in elements, within one head's part of a page. Padding channels stay zero."""

    head_size: int
    exact: bool

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32 if self.exact else np.float16)

    @property
    def padded_size(self) -> int:
        return ceil_div(self.head_size, 32) * 32

    @property
    def element_count(self) -> int:
        return 2 * PAGE_SIZE * self.padded_size

    def get_key_offset(self, index: Value, channel: Index) -> Value:
        """Keys are [8 tokens][32 channels] matrices."""
        return index // 8 * (8 * self.padded_size) + index % 8 * 32 + (channel // 32 * 256 + channel % 32)

    def get_value_offset(self, index: Value, channel: Index) -> Value:
        """Values are [chunk][8 channels][32 tokens] matrices, with the tokens in the order of a score fragment."""
        chunk_start = (PAGE_SIZE + (index & -CHUNK_KEYS)) * self.padded_size
        token_offset = index // 32 % 2 * 256 + index // 2 % 4 * 8 + index // 8 % 4 * 2 + index % 2
        return chunk_start + token_offset + (channel // 8 * 512 + channel % 8 * 32)

    def load_element(self, head: Pointer, offset: Value) -> Value:
        return head[offset] if self.exact else ptx.from_half(head[offset])

    def store_channel(self, memory: Pointer, channel: Value, key: Value, value: Value, slot: Value) -> None:
        """Attention multiplies a masked value by 0, so a non-finite value is stored as 0 and makes its key NaN."""
        is_finite = abs(value) <= (float(np.finfo(np.float32).max) if self.exact else _MAX_FINITE_IN_HALF)
        head = memory.cast(f32 if self.exact else u16) + (slot & -PAGE_SIZE)
        index = (slot % PAGE_SIZE).to(channel.type)
        for offset, element in (
            (self.get_key_offset(index, channel), select(is_finite, key, math.nan)),
            (self.get_value_offset(index, channel), select(is_finite, value, 0)),
        ):
            head[offset] = element if self.exact else ptx.to_half(element)


def get_page_bytes(shape: PageShape, exact: bool) -> int:
    layout = HeadLayout(shape.head_size, exact)
    return shape.layer_count * shape.head_count * layout.element_count * layout.dtype.itemsize


class VirtualPages:
    """Reserved addresses for `count` pages. Memory is mapped in fixed ranges, while a committed page overlaps them."""

    def __init__(self, device: Device, page_bytes: int, count: int) -> None:
        self.count = count
        self.page_bytes = page_bytes
        self.nbytes = count * page_bytes
        self._device = device
        granularity = device.mapping_granularity
        self._mapping_bytes = ceil_div(min(_MAPPING_BYTES, self.nbytes), granularity) * granularity
        self._committed_pages: set[int] = set()
        self._page_counts: Counter[int] = Counter()  # by mapping index
        self._mappings: dict[int, Allocation] = {}  # released before the reservation, which is assigned later
        self._reservation = device.reserve_addresses(ceil_div(self.nbytes, self._mapping_bytes) * self._mapping_bytes)
        self.address = self._reservation.address

    def _get_mapping_indices(self, page: int) -> range:
        return range(
            page * self.page_bytes // self._mapping_bytes, ceil_div((page + 1) * self.page_bytes, self._mapping_bytes)
        )

    def commit_page(self, page: int) -> None:
        if page in self._committed_pages:
            return
        for index in self._get_mapping_indices(page):
            if index not in self._mappings:
                self._mappings[index] = self._device.map_memory(
                    self.address + index * self._mapping_bytes, self._mapping_bytes
                )
        self._page_counts.update(self._get_mapping_indices(page))
        self._committed_pages.add(page)

    def discard_page(self, page: int) -> None:
        if page not in self._committed_pages:
            return
        self._committed_pages.remove(page)
        self._page_counts.subtract(self._get_mapping_indices(page))
        for index in self._get_mapping_indices(page):
            if not self._page_counts[index]:
                self._device.synchronize()  # unmapping does not wait for queued copies
                del self._mappings[index]

    def copy_page(self, source: int, target: int) -> None:
        target_address, source_address = (self.address + page * self.page_bytes for page in (target, source))
        self._device.copy_memory(target_address, source_address, self.page_bytes)


class CudaPagePool(VirtualPages):
    """Implements `PageStorage`."""

    def __init__(self, device: Device, shape: PageShape, count: int, exact: bool) -> None:
        super().__init__(device, get_page_bytes(shape, exact), count)
        self.shape = shape
        self.layout = HeadLayout(shape.head_size, exact)

    def get_layer_address(self, layer: int) -> int:
        """Return the address of `layer` in page 0."""
        return self.address + layer * self.page_bytes // self.shape.layer_count


class CudaSlotPool(VirtualPages):
    """Implements `SlotStorage`."""

    def __init__(self, device: Device, float_count: int, count: int) -> None:
        super().__init__(device, 4 * float_count, count)
        self.float_count = float_count
