"""Kernels that locate tokens in KV pages and load them back. Storing is part of a fused expression."""

from __future__ import annotations

from typing import Any, NamedTuple

from ropewalk.backends.compiler.ir_builder import Index, Pointer, Value, clamp_index, emit_if, i64
from ropewalk.backends.cuda import ptx
from ropewalk.backends.cuda.kernel_call import Block, CallContext, KernelCall, wrap_address
from ropewalk.backends.cuda.kv_pages import CudaPagePool, HeadLayout
from ropewalk.backends.graph import Node
from ropewalk.backends.interface import PAGE_SIZE
from ropewalk.integer_math import ceil_div


class LayerCache(NamedTuple):
    """The kernel arguments that locate a sequence's pages: one layer's part of a pool, and the batch's page table."""

    memory: Any
    page_count: Any
    page_heads: Any  # over all layers
    head_count: Any
    page_table: Any
    page_table_size: Any

    @staticmethod
    def from_pool(pool: CudaPagePool, layer: int, page_table: Node) -> LayerCache:
        return LayerCache(
            memory=wrap_address(pool.get_layer_address(layer), pool, pool.layout.dtype),
            page_count=pool.count,
            page_heads=pool.shape.layer_count * pool.shape.head_count,
            head_count=pool.shape.head_count,
            page_table=page_table,
            page_table_size=page_table.shape[0],
        )

    def get_head_offset(self, layout: HeadLayout, table_offset: Value, index: Value, head: Index) -> Value:
        """Return the element offset of `head` in the page of token `index` of a sequence."""
        entry = self.page_table[clamp_index(table_offset + index // PAGE_SIZE, self.page_table_size.to(i64))]
        page = clamp_index(entry, self.page_count.to(i64)).to(entry.type)
        return (page * self.page_heads + head).to(i64) * layout.element_count

    def load_token(
        self, layout: HeadLayout, table_offset: Value, index: Value, head: Value
    ) -> tuple[list[Value], list[Value]]:
        """Return the lane's channels of the key and the value of token `index`."""
        start = self.memory + self.get_head_offset(layout, table_offset, index, head)
        channels = [ptx.get_lane() + first for first in range(0, layout.padded_size, ptx.WARP_THREADS)]
        key, value = (
            [layout.load_element(start, get_offset(index % PAGE_SIZE, channel)) for channel in channels]
            for get_offset in (layout.get_key_offset, layout.get_value_offset)
        )
        return key, value


def build_slot_calls(node: Node, context: CallContext) -> list[KernelCall]:
    pages, page_table, table_offsets, indices = node.inputs
    arguments = {
        "cache": LayerCache.from_pool(pages.data, 0, page_table),
        "slots": (table_offsets, indices),
        "out": node,
        "token_count": node.shape[0],
    }
    block_count = ceil_div(context.get_bound(node.shape[0]) * node.shape[1], ptx.BLOCK_THREADS)
    return [KernelCall(locate_slots, block_count, (pages.data.layout,), arguments)]


def locate_slots(
    block: Block,
    layout: HeadLayout,
    *,
    cache: LayerCache,
    slots: tuple[Pointer, Pointer],
    out: Pointer,
    token_count: Value,
) -> None:
    """Write the slot of each token and head, as `WRITE_KV` takes it."""
    thread = block.get_global_thread()
    token = thread // cache.head_count
    with emit_if(token < token_count):
        table_offset, index = (values[token] for values in slots)
        out[thread] = cache.get_head_offset(layout, table_offset, index, thread % cache.head_count) + (
            index % PAGE_SIZE
        ).to(i64)


def build_load_kv_calls(node: Node, context: CallContext) -> list[KernelCall]:
    pages, page_table, table_offsets, indices = node.inputs
    arguments = {
        "cache": LayerCache.from_pool(pages.data, node.get_param("layer"), page_table),
        "slots": (table_offsets, indices),
        "out": node,
        "token_count": node.shape[0],
    }
    block_count = ceil_div(context.get_bound(node.shape[0]) * node.shape[1] * node.shape[2], ptx.BLOCK_THREADS)
    return [KernelCall(load_kv, block_count, (pages.data.layout, node.get_param("keys")), arguments)]


def load_kv(
    block: Block,
    layout: HeadLayout,
    loads_keys: bool,
    *,
    cache: LayerCache,
    slots: tuple[Pointer, Pointer],
    out: Pointer,
    token_count: Value,
) -> None:
    """Load one element of `out` [token][head][channel] in each thread."""
    thread = block.get_global_thread()
    row = thread // layout.head_size
    token = row // cache.head_count
    with emit_if(token < token_count):
        table_offset, index = (values[token] for values in slots)
        head = cache.memory + cache.get_head_offset(layout, table_offset, index, row % cache.head_count)
        get_offset = layout.get_key_offset if loads_keys else layout.get_value_offset
        out[thread] = layout.load_element(head, get_offset(index % PAGE_SIZE, thread % layout.head_size))
