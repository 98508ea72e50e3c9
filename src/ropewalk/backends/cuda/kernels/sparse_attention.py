"""Indexed sparse attention, in float32 without tensor cores: the index keys, block selection, and paged attention."""

from collections.abc import Callable
from operator import add
from typing import Any, NamedTuple

from ropewalk.backends.compiler.ir_builder import (
    Pointer,
    Value,
    Variable,
    clamp_index,
    emit_if,
    f32,
    i32,
    i64,
    maximum,
    minimum,
    select,
)
from ropewalk.backends.cuda import ptx
from ropewalk.backends.cuda.kernel_call import Block, CallContext, KernelCall, make_scratch, wrap_address
from ropewalk.backends.cuda.kernels.dense_attention import LN_2, RowSoftmax, compute_dot, load_channels, store_channels
from ropewalk.backends.cuda.kernels.kv_cache import LayerCache
from ropewalk.backends.cuda.kv_pages import HeadLayout
from ropewalk.backends.graph import Node
from ropewalk.backends.interface import PAGE_SIZE
from ropewalk.integer_math import ceil_div

_SHARED_BYTES = 4 * ptx.BLOCK_WARPS
_MAX_SCORE_COUNT = 1 << 26  # in scratch memory; with more, fewer blocks take the queries in turn


class IndexSpec(NamedTuple):
    block_size: int
    head_count: int
    key_size: int


class IndexPages(NamedTuple):
    memory: Any
    page_count: Any
    page_stride: Any
    table: Any
    table_size: Any

    @staticmethod
    def from_node(node: Node) -> "IndexPages":
        pages, table = node.inputs[:2]
        memory = wrap_address(pages.data.address + 4 * node.get_param("offset"), pages.data, "f4")
        return IndexPages(memory, pages.data.count, pages.data.float_count, table, table.shape[0])

    def locate_key(self, spec: IndexSpec, table_offset: Value, index: Value) -> Pointer:
        """Return the key of the block that has token `index`."""
        entry = self.table[clamp_index(table_offset + index // PAGE_SIZE, self.table_size.to(i64))]
        page = self.memory + clamp_index(entry, self.page_count.to(i64)) * self.page_stride.to(i64)
        return page + index % PAGE_SIZE // spec.block_size * spec.key_size


def build_store_keys_calls(node: Node, context: CallContext) -> list[KernelCall]:
    keys, *slots = node.inputs[2:]
    spec = IndexSpec(node.get_param("block_size"), 1, keys.shape[1])
    arguments = {"pages": IndexPages.from_node(node), "keys": keys, "slots": tuple(slots), "count": keys.shape[0]}
    return [
        KernelCall(store_block_keys, ceil_div(context.get_bound(keys.shape[0]), ptx.BLOCK_WARPS), (spec,), arguments)
    ]


def store_block_keys(
    block: Block, spec: IndexSpec, *, pages: IndexPages, keys: Pointer, slots: tuple[Pointer, ...], count: Value
) -> None:
    token = block.get_global_warp()
    with emit_if(token < count):
        table_offset, index = (values[token] for values in slots)
        with emit_if((index % spec.block_size).equals(spec.block_size - 1)):
            target = pages.locate_key(spec, table_offset, index)
            store_channels(target, i32(0), spec.key_size, load_channels(keys, token, spec.key_size))


class Selection(NamedTuple):
    queries: Any
    query_count: Any
    scores: Any  # int32 [block of threads][capacity]: the bits of non-negative floats, which sort as they do
    capacity: Any
    grid_size: Any
    max_count: Any

    def select_blocks(
        self,
        block: Block,
        spec: IndexSpec,
        query: Value,
        count: Value,
        locate_key: Callable[[Value], Pointer],
        store_block: Callable[[Value, Value], None],
    ) -> None:
        """Call `store_block(rank, index)` for the query's best of `count` blocks, ranked by ascending index."""
        count = minimum(count, self.capacity)
        scores = self.scores + block.number.to(i64) * self.capacity.to(i64)
        heads = [
            load_channels(self.queries, query * spec.head_count + head, spec.key_size)
            for head in range(spec.head_count)
        ]
        for index in ptx.emit_range(ptx.get_warp(), count, ptx.BLOCK_WARPS):
            key = load_channels(locate_key(index), i32(0), spec.key_size)
            score = sum((maximum(compute_dot(head, key), 0) for head in heads), f32(0))
            with emit_if(ptx.get_lane().equals(0)):
                scores[index] = score.view(i32)
        ptx.synchronize_block()

        def count_at_least(bound: Value) -> Value:
            total = Variable(i32(0))
            for index in ptx.emit_range(ptx.get_thread_index(), count, ptx.BLOCK_THREADS):
                total.value += (scores[index] >= bound).to(i32)
            return _sum_over_block(total.value)

        threshold = Variable(i32(0))  # the lowest selected score, found bit by bit
        for bit in ptx.emit_range(0, select(count > self.max_count, i32(31), 0)):
            candidate = threshold.value | i32(1 << 30) >> bit
            threshold.value = select(count_at_least(candidate) >= self.max_count, candidate, threshold.value)
        tie_budget = Variable(self.max_count - count_at_least(threshold.value + 1))
        with emit_if(ptx.get_warp().equals(0)):
            rank = Variable(i32(0))
            for start in ptx.emit_range(0, count, ptx.WARP_THREADS):
                index = start + ptx.get_lane()
                score = select(index < count, scores[ptx.clamp_below(index, count)], -1)
                is_tie = score.equals(threshold.value)
                earlier_ties, tie_count = ptx.count_votes(is_tie)
                is_selected = (score > threshold.value) | (is_tie & (earlier_ties < tie_budget.value))
                earlier_count, selected_count = ptx.count_votes(is_selected)
                with emit_if(is_selected):
                    store_block(rank.value + earlier_count, index)
                tie_budget.value -= tie_count
                rank.value += selected_count
        ptx.synchronize_block()


def _sum_over_block(value: Value) -> Value:
    shared = ptx.get_shared_memory(value.type)
    warp = ptx.get_warp()
    total = ptx.reduce_lanes(value, add)
    with emit_if(ptx.get_lane().equals(0)):
        shared[warp] = total
    ptx.synchronize_block()
    total = sum((shared[index] for index in range(1, ptx.BLOCK_WARPS)), shared[0])
    ptx.synchronize_block()
    return total


def _plan_selection(
    node: Node, queries: Node, key_count: int, max_count: int, context: CallContext
) -> tuple[IndexSpec, Selection]:
    spec = IndexSpec(node.get_param("block_size"), queries.shape[1], queries.shape[2])
    capacity = max(1, key_count // spec.block_size)
    grid_size = min(context.get_bound(queries.shape[0]), ceil_div(_MAX_SCORE_COUNT, capacity))
    return spec, Selection(
        queries, queries.shape[0], make_scratch(grid_size * capacity, "i4"), capacity, grid_size, max_count
    )


def build_select_calls(node: Node, context: CallContext) -> list[KernelCall]:
    _, table, queries, *slots, _ = node.inputs
    spec, selection = _plan_selection(
        node, queries, context.get_bound(table.shape[0]) * PAGE_SIZE, node.shape[1], context
    )
    arguments = {"selection": selection, "pages": IndexPages.from_node(node), "slots": tuple(slots), "out": node}
    return [KernelCall(select_paged_blocks, selection.grid_size, (spec,), arguments, _SHARED_BYTES)]


def select_paged_blocks(
    block: Block, spec: IndexSpec, *, selection: Selection, pages: IndexPages, slots: tuple[Pointer, ...], out: Pointer
) -> None:
    def select_for_query(query: Value) -> None:
        table_offset, index = (values[query] for values in slots)
        selection.select_blocks(
            block,
            spec,
            query,
            (index + 1) // spec.block_size,
            lambda number: pages.locate_key(spec, table_offset, number * spec.block_size),
            lambda rank, number: (out + query * selection.max_count + rank).store(number),
        )

    for query in ptx.emit_range(block.number, selection.query_count, selection.grid_size):
        select_for_query(query)


def build_mask_calls(node: Node, context: CallContext) -> list[KernelCall]:
    queries, keys, *ranges = node.inputs
    spec, selection = _plan_selection(node, queries, keys.shape[0], node.get_param("max_block_count"), context)
    arguments = {
        "selection": selection,
        "keys": keys,
        "ranges": tuple(ranges),
        "out": node,
        "sizes": (keys.shape[0], node.shape[1]),
    }
    return [KernelCall(write_block_mask, selection.grid_size, (spec,), arguments, _SHARED_BYTES)]


def write_block_mask(
    block: Block,
    spec: IndexSpec,
    *,
    selection: Selection,
    keys: Pointer,
    ranges: tuple[Pointer, ...],
    out: Pointer,
    sizes: tuple[Value, Value],
) -> None:
    """Write each query's row of the mask. Its padding rows are never read."""
    key_count, width = sizes

    def write_row(query: Value) -> None:
        start, last = (clamp_index(values[query], key_count.to(i64)).to(i32) for values in ranges)
        count = maximum(last + 1 - start, 0) // spec.block_size
        row = out + query.to(i64) * width.to(i64)
        for key in ptx.emit_range(ptx.get_thread_index(), width, ptx.BLOCK_THREADS):
            row[key] = ((key >= start + count * spec.block_size) & (key <= last)).to(out.element)

        def mark_block(_: Value, number: Value) -> None:
            for offset in range(spec.block_size):
                row[start + number * spec.block_size + offset] = 1

        def locate_key(number: Value) -> Pointer:
            return keys + (start + (number + 1) * spec.block_size - 1) * spec.key_size

        selection.select_blocks(block, spec, query, count, locate_key, mark_block)

    for query in ptx.emit_range(block.number, selection.query_count, selection.grid_size):
        write_row(query)


def build_attend_calls(node: Node, context: CallContext) -> list[KernelCall]:
    pages, table, queries, table_offsets, indices, blocks, _ = node.inputs
    arguments = {
        "cache": LayerCache.from_pool(pages.data, node.get_param("layer"), table),
        "arrays": (queries, table_offsets, indices, blocks, node),
        "sizes": (*queries.shape[:2], blocks.shape[1]),
    }
    constants = (pages.data.layout, node.get_param("block_size"), node.get_param("scale"))
    block_count = ceil_div(context.get_bound(queries.shape[0]) * queries.shape[1], ptx.BLOCK_WARPS)
    return [KernelCall(attend_blocks, block_count, constants, arguments)]


def attend_blocks(
    block: Block,
    layout: HeadLayout,
    block_size: int,
    scale: float,
    *,
    cache: LayerCache,
    arrays: tuple[Pointer, ...],
    sizes: tuple[Value, ...],
) -> None:
    """A warp takes one head of one token, and the keys of its selected blocks and then of its incomplete block."""
    queries, table_offsets, indices, blocks, out = arrays
    token_count, head_count, max_count = sizes
    row = block.get_global_warp()
    token = row // head_count
    with emit_if(token < token_count):
        stop = indices[token] + 1
        count = minimum(stop // block_size, max_count)
        softmax = RowSoftmax(load_channels(queries, row, layout.head_size), scale / LN_2)
        for position in ptx.emit_range(0, count * block_size + stop % block_size):
            rank = position // block_size
            number = select(
                rank < count, blocks[token * max_count + ptx.clamp_below(rank, max_count)], stop // block_size
            )
            key = number * block_size + position % block_size
            kv_head = row % head_count // (head_count // cache.head_count)
            softmax.add_key(*cache.load_token(layout, table_offsets[token], key, kv_head))
        store_channels(
            out, row, layout.head_size, [total.value / softmax.weight_sum.value for total in softmax.value_sums]
        )
