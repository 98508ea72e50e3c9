"""The index of sparse attention: stores the keys of blocks of tokens, and selects each query's top blocks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ropewalk.backends.compiler.ir_builder import (
    Pointer,
    Type,
    Value,
    Variable,
    clamp_index,
    emit_if,
    emit_if_else,
    emit_loop,
    emit_vector_loop,
    i32,
    i64,
    maximum,
    minimum,
    select,
    u8,
)
from ropewalk.backends.cpu.kernel_call import KernelCall, WorkGrid, WorkItem
from ropewalk.backends.cpu.simd import Target
from ropewalk.backends.graph import Node, get_max_size
from ropewalk.backends.interface import PAGE_SIZE

_LANES = 16  # the same on every target, so that scores are summed in one order
_HEADS_PER_PASS = 4
_TOKENS_PER_ITEM = 32


class IndexConfig(NamedTuple):
    """The compile-time parameters of the kernels."""

    block_size: int
    head_count: int
    key_size: int

    @staticmethod
    def from_node(node: Node, queries: Node) -> IndexConfig:
        return IndexConfig(node.get_param("block_size"), head_count=queries.shape[1], key_size=queries.shape[2])


class KeyPages(NamedTuple):
    """The kernel arguments that locate one layer's index keys."""

    memory: Any
    page_count: Any
    page_stride: Any  # floats
    page_table: Any
    page_table_size: Any

    @staticmethod
    def from_node(node: Node) -> KeyPages:
        pages, page_table = node.inputs[:2]
        return KeyPages(
            memory=pages.data.memory[0, node.get_param("offset") :],
            page_count=pages.data.count,
            page_stride=pages.data.float_count,
            page_table=page_table,
            page_table_size=get_max_size(page_table.shape[0]),
        )

    def get_key_address(self, table_offset: Value, block: Value, block_size: int, key_size: int) -> Pointer:
        blocks_per_page = PAGE_SIZE // block_size
        entry = self.page_table[clamp_index(table_offset.to(i64) + block // blocks_per_page, self.page_table_size)]
        return self.memory + (
            clamp_index(entry, self.page_count) * self.page_stride + block % blocks_per_page * key_size
        )


def build_store_keys_call(node: Node) -> KernelCall:
    _, _, keys, table_offsets, indices = node.inputs
    return KernelCall(
        kernel=store_block_keys,
        grid=WorkGrid(keys.shape[0], units_per_item=_TOKENS_PER_ITEM),
        constants=(node.get_param("block_size"), keys.shape[1]),
        arguments={"pages": KeyPages.from_node(node), "keys": keys, "table_offsets": table_offsets, "indices": indices},
    )


def store_block_keys(
    _: Target,
    item: WorkItem,
    block_size: int,
    key_size: int,
    *,
    pages: KeyPages,
    keys: Pointer,
    table_offsets: Pointer,
    indices: Pointer,
) -> None:
    """Store the key of each of the item's tokens that completes a block."""
    for token in emit_loop(item.start, item.stop):
        index = maximum(indices[token].to(i64), 0)
        with emit_if((index % block_size).equals(block_size - 1)):
            address = pages.get_key_address(table_offsets[token], index // block_size, block_size, key_size)
            for channel, mask in emit_vector_loop(key_size, _LANES):
                (address + channel).store((keys + token * key_size + channel).load(_LANES, mask), mask)


def _compute_score(target: Target, config: IndexConfig, queries: Pointer, key: Pointer) -> Value:
    score = key.element(0)
    for first_head in range(0, config.head_count, _HEADS_PER_PASS):
        heads = range(first_head, min(first_head + _HEADS_PER_PASS, config.head_count))
        totals = [Variable((key.element * _LANES)(0)) for _ in heads]
        for channel, mask in emit_vector_loop(config.key_size, _LANES):
            key_channels = (key + channel).load(_LANES, mask)
            for head, total in zip(heads, totals, strict=True):
                query_channels = (queries + head * config.key_size + channel).load(_LANES, mask)
                total.value = target.fma(query_channels, key_channels, total.value)
        for total in totals:
            score += maximum(total.value.sum(), 0)  # NaN becomes 0
    return score


def _emit_selected_blocks(
    target: Target,
    config: IndexConfig,
    scratch: Pointer,
    queries: Pointer,
    get_key: Callable[[Value], Pointer],
    block_count: Value,
    max_block_count: Value,
) -> Iterator[Value]:
    """Emit a loop over the selected blocks of one token, in ascending order.

    Scores are not negative, so their bit patterns order like integers. The lowest selected score is found bit by bit.
    """
    integer = Type("i", queries.element.bits)
    patterns = scratch.cast(integer)

    def count_at_least(pattern: Value) -> Value:
        counts = Variable((i32 * _LANES)(0))
        for block in emit_loop(0, block_count, _LANES):
            counts.value += ((patterns + block).load(_LANES) >= pattern).to(i32)
        return counts.value.sum().to(i64)

    threshold = Variable(integer(0))
    tie_count = Variable(block_count)  # how many blocks whose score equals the threshold are selected
    for is_sparse in emit_if_else(block_count > max_block_count):
        for block in emit_loop(block_count):
            score = _compute_score(target, config, queries, get_key(block)) if is_sparse else 0
            scratch.cast(queries.element)[block] = score
        if is_sparse:
            (patterns + block_count).store((integer * _LANES)(-1))
            for bits_done in emit_loop(integer.bits - 1):
                candidate = threshold.value | (i64(1) << integer.bits - 2 - bits_done).to(integer)
                threshold.value = select(count_at_least(candidate) >= max_block_count, candidate, threshold.value)
            tie_count.value = max_block_count - count_at_least(threshold.value + 1)
    for block in emit_loop(block_count):
        is_selected_tie = patterns[block].equals(threshold.value) & (tie_count.value > 0)
        with emit_if((patterns[block] > threshold.value) | is_selected_tie):
            tie_count.value -= is_selected_tie.to(i64)
            yield block


def build_select_blocks_call(node: Node) -> KernelCall:
    _, _, queries, table_offsets, indices, _ = node.inputs
    config = IndexConfig.from_node(node, queries)
    pages = KeyPages.from_node(node)
    capacity = min(pages.page_count, pages.page_table_size) * PAGE_SIZE // config.block_size
    arguments = {
        "pages": pages,
        "queries": queries,
        "table_offsets": table_offsets,
        "indices": indices,
        "out": node,
        "max_block_count": node.shape[1],
        "capacity": capacity,
    }
    return KernelCall(
        kernel=select_blocks,
        grid=WorkGrid(queries.shape[0]),
        constants=(config,),
        arguments=arguments,
        scratch_bytes=4 * (capacity + _LANES),
    )


def select_blocks(
    target: Target,
    item: WorkItem,
    config: IndexConfig,
    *,
    pages: KeyPages,
    queries: Pointer,
    table_offsets: Pointer,
    indices: Pointer,
    out: Pointer,
    max_block_count: Value,
    capacity: Value,
) -> None:
    """Write one query's blocks. The scratch memory holds `capacity` scores."""
    query = item.start
    block_count = minimum(maximum(indices[query].to(i64) + 1, 0) // config.block_size, capacity)

    def get_key(block: Value) -> Pointer:
        return pages.get_key_address(table_offsets[query], block, config.block_size, config.key_size)

    rows = queries + query * (config.head_count * config.key_size)
    next_entry = Variable(query * max_block_count)
    for block in _emit_selected_blocks(target, config, item.scratch, rows, get_key, block_count, max_block_count):
        out[next_entry.value] = block.to(i32)
        next_entry.value += 1


def build_block_mask_call(node: Node) -> KernelCall:
    queries, keys, starts, query_indices = node.inputs
    arguments = {
        "queries": queries,
        "keys": keys,
        "starts": starts,
        "query_indices": query_indices,
        "out": node,
        "sizes": (queries.shape[0], keys.shape[0], node.shape[1]),
        "max_block_count": node.get_param("max_block_count"),
    }
    return KernelCall(
        kernel=compute_block_mask,
        grid=WorkGrid(node.shape[0]),
        constants=(IndexConfig.from_node(node, queries),),
        arguments=arguments,
        scratch_bytes=keys.dtype.itemsize * (keys.shape[0] + _LANES),
    )


def compute_block_mask(
    target: Target,
    item: WorkItem,
    config: IndexConfig,
    *,
    queries: Pointer,
    keys: Pointer,
    starts: Pointer,
    query_indices: Pointer,
    out: Pointer,
    sizes: tuple[Value, ...],
    max_block_count: Value,
) -> None:
    """Write one query's row of the mask over packed sequences. The rows that pad the mask are false."""
    query_count, key_count, row_size = sizes
    block_size = config.block_size
    query = item.start
    row = out + query * row_size
    for key in emit_loop(0, row_size, _LANES):
        (row + key).store((u8 * _LANES)(0))
    with emit_if(query < query_count):
        stop = clamp_index(query_indices[query], key_count) + 1
        start = clamp_index(starts[query], stop)
        block_count = (stop - start) // block_size

        def get_key(block: Value) -> Pointer:
            return keys + (start + block * block_size + block_size - 1) * config.key_size

        rows = queries + query * (config.head_count * config.key_size)
        for block in _emit_selected_blocks(target, config, item.scratch, rows, get_key, block_count, max_block_count):
            (row + start + block * block_size).store((u8 * block_size)(1))
        for key in emit_loop(start + block_count * block_size, stop):
            row[key] = 1
