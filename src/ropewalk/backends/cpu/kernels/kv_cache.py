"""The memory layout of a KV cache page, and the kernels that store keys and values in it and load them back.

A page is [layer][head][keys | values]. Both halves are split into slabs as wide as a register tile, so a tile reads
contiguous memory: keys as [slab of tokens][channel][token], values as [slab of channels][token][channel].
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ropewalk.backends.compiler.ir_builder import (
    Index,
    Pointer,
    Value,
    clamp_index,
    emit_loop,
    f32,
    i64,
    make_lane_mask,
    minimum,
    select,
)
from ropewalk.backends.cpu.kernel_call import KernelCall, WorkGrid, WorkItem
from ropewalk.backends.cpu.kernels.register_tiles import get_slab_width
from ropewalk.backends.cpu.memory import decommit_memory, round_up
from ropewalk.backends.cpu.simd import Target
from ropewalk.backends.graph import Node, get_max_size
from ropewalk.backends.interface import PAGE_SIZE, PageShape

_MAX_FINITE_IN_HALF = 65519.996  # the largest float32 that rounds to a finite float16
_TOKENS_PER_ITEM = 32


@dataclass(frozen=True)
class HeadLayout:
    """Offsets, in elements, within one head's part of a page."""

    head_size: int
    lanes: int
    slab_width: int

    @staticmethod
    def from_target(target: Target, head_size: int) -> HeadLayout:
        return HeadLayout(head_size=head_size, lanes=target.lanes, slab_width=get_slab_width(target, 32))

    @property
    def padded_size(self) -> int:
        """The channels of a stored value: the head size, rounded up to whole vectors."""
        return round_up(self.head_size, self.lanes)

    @property
    def element_count(self) -> int:
        return PAGE_SIZE * (self.head_size + self.padded_size)

    def get_key_offset(self, first_token: Index) -> Index:
        """Return the offset of the slab of keys that starts at `first_token`."""
        return first_token * self.head_size

    def get_value_offset(self, first_channel: Index) -> Index:
        """Return the offset of the slab of values that starts at `first_channel`."""
        return PAGE_SIZE * (self.head_size + first_channel)


@dataclass(frozen=True, eq=False)
class CpuPagePool:
    """A pool of KV cache pages in host memory."""

    shape: PageShape
    layout: HeadLayout
    memory: NDArray[Any]  # [page][layer][head][element]: float32, or the bits of float16

    @property
    def count(self) -> int:
        return len(self.memory)

    @property
    def nbytes(self) -> int:
        return self.memory.nbytes

    def commit_page(self, page: int) -> None:
        """Do nothing: the operating system commits memory when it is first written."""

    def discard_page(self, page: int) -> None:
        """Return the memory of `page` to the operating system until it is written again."""
        decommit_memory(self.memory[page])

    def copy_page(self, source: int, target: int) -> None:
        """Copy the page `source` over the page `target`."""
        self.memory[target] = self.memory[source]


class LayerCache(NamedTuple):
    """The kernel arguments that locate a sequence's pages: one layer's part of a pool, and the batch's page table."""

    memory: Any
    page_count: Any
    page_stride: Any  # elements
    page_table: Any
    page_table_size: Any

    @staticmethod
    def from_pool(pool: CpuPagePool, layer: int, page_table: Node) -> LayerCache:
        first_page = pool.memory[0]
        return LayerCache(
            memory=first_page[layer],
            page_count=pool.count,
            page_stride=first_page.size,
            page_table=page_table,
            page_table_size=get_max_size(page_table.shape[0]),
        )

    def get_head_address(self, layout: HeadLayout, table_offset: Value, page_index: Value, head: Index) -> Pointer:
        """Return the address of `head` in page `page_index` of the sequence whose entries start at `table_offset`."""
        entry = self.page_table[clamp_index(table_offset + page_index, self.page_table_size)]
        return self.memory + clamp_index(entry, self.page_count) * self.page_stride + head * layout.element_count


def convert_cached_to_float32(target: Target, cached: Value) -> Value:
    """Return the float32 values of elements that were loaded from a page."""
    return cached if cached.type * 0 == f32 else target.from_half(cached)


def get_kv_dtype(exact: bool) -> np.dtype:
    """Return the dtype of a page's elements: float32 if `exact`, otherwise the bits of float16."""
    return np.dtype(np.float32 if exact else np.uint16)


def build_store_kv_call(node: Node) -> KernelCall:
    pages, keys, values, page_table, table_offsets, indices = node.inputs
    pool = pages.data
    arguments = {
        "cache": LayerCache.from_pool(pool, node.get_param("layer"), page_table),
        "keys": keys,
        "values": values,
        "table_offsets": table_offsets,
        "indices": indices,
        "head_count": pool.shape.head_count,
    }
    return KernelCall(
        kernel=store_kv,
        grid=WorkGrid(keys.shape[0], units_per_item=_TOKENS_PER_ITEM, part_count=pool.shape.head_count),
        constants=(pool.layout,),
        arguments=arguments,
        scratch_bytes=4 * pool.layout.padded_size,
    )


def store_kv(
    target: Target,
    item: WorkItem,
    layout: HeadLayout,
    *,
    cache: LayerCache,
    keys: Pointer,
    values: Pointer,
    table_offsets: Pointer,
    indices: Pointer,
    head_count: Value,
) -> None:
    """Store one head of the item's tokens, each at its index in its sequence.

    Attention multiplies a masked value by 0, so every stored value must be finite. A non-finite value is stored as 0
    and makes its key NaN, which propagates only to the tokens that attend to it.
    """
    slab = layout.slab_width
    key = item.scratch.cast(cache.memory.element)
    max_finite = float(np.finfo(np.float32).max) if key.element == f32 else _MAX_FINITE_IN_HALF

    def load_channels(source: Pointer, channel: int) -> Value:
        remaining = layout.head_size - channel
        address = source + channel
        return address.load(layout.lanes, make_lane_mask(remaining, layout.lanes) if remaining < layout.lanes else None)

    def convert_to_cached(vector: Value) -> Value:
        return vector if key.element == f32 else target.to_half(vector)

    for token in emit_loop(item.start, item.stop):
        index = indices[token].to(i64)
        source_offset = (token * head_count + item.part_index) * layout.head_size
        head = cache.get_head_address(layout, table_offsets[token].to(i64), index // PAGE_SIZE, item.part_index)
        slot = index % PAGE_SIZE
        for channel in range(0, layout.head_size, layout.lanes):
            value = load_channels(values + source_offset, channel)
            is_finite = abs(value) <= max_finite
            slab_start = channel // slab * slab
            width = min(slab, layout.padded_size - slab_start)
            value_address = head + (layout.get_value_offset(slab_start) + slot * width + channel - slab_start)
            value_address.store(convert_to_cached(select(is_finite, value, 0)))
            (key + channel).store(
                convert_to_cached(select(is_finite, load_channels(keys + source_offset, channel), np.nan))
            )
        key_column = head + layout.get_key_offset(slot // slab * slab) + slot % slab
        for row in emit_loop(layout.head_size):
            key_column[row * slab] = key[row]


def build_load_kv_call(node: Node) -> KernelCall:
    pages, page_table, table_offsets, indices = node.inputs
    pool = pages.data
    arguments = {
        "cache": LayerCache.from_pool(pool, node.get_param("layer"), page_table),
        "out": node,
        "table_offsets": table_offsets,
        "indices": indices,
        "head_count": pool.shape.head_count,
    }
    return KernelCall(
        kernel=load_kv,
        grid=WorkGrid(node.shape[0], units_per_item=_TOKENS_PER_ITEM, part_count=pool.shape.head_count),
        constants=(pool.layout, node.get_param("keys")),
        arguments=arguments,
    )


def load_kv(
    target: Target,
    item: WorkItem,
    layout: HeadLayout,
    loads_keys: bool,
    *,
    cache: LayerCache,
    out: Pointer,
    table_offsets: Pointer,
    indices: Pointer,
    head_count: Value,
) -> None:
    """Load one head of the item's tokens into `out` [token][head][channel]: keys if `loads_keys`, otherwise values."""
    slab = layout.slab_width
    for token in emit_loop(item.start, item.stop):
        index = indices[token].to(i64)
        head = cache.get_head_address(layout, table_offsets[token].to(i64), index // PAGE_SIZE, item.part_index)
        slot = index % PAGE_SIZE
        for channel in emit_loop(layout.head_size):
            if loads_keys:
                offset = layout.get_key_offset(slot // slab * slab) + channel * slab + slot % slab
            else:
                slab_start = channel // slab * slab
                width = minimum(slab, layout.padded_size - slab_start)
                offset = slot * width + layout.get_value_offset(slab_start) + channel - slab_start
            value = convert_cached_to_float32(target, (head + offset).load(1))[0]
            out[(token * head_count + item.part_index) * layout.head_size + channel] = value
