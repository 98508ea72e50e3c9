"""Attention over selected blocks of the paged KV cache. Queries select different blocks, so each is a tile of its own.

A query's keys are numbered consecutively: those of its selected blocks, then those of its incomplete block.
"""

import math
from collections.abc import Iterable

from ropewalk.backends.compiler.ir_builder import (
    Index,
    Pointer,
    Value,
    Variable,
    concatenate,
    emit_loop,
    emit_tiled_loop,
    f32,
    i64,
    make_lane_mask,
    maximum,
    minimum,
    select,
)
from ropewalk.backends.cpu import simd
from ropewalk.backends.cpu.kernel_call import KernelCall, WorkGrid, WorkItem
from ropewalk.backends.cpu.kernels.kv_cache import LayerCache, convert_cached_to_float32
from ropewalk.backends.cpu.kernels.paged_attention import AttentionConfig
from ropewalk.backends.cpu.kernels.register_tiles import make_zero_tile, multiply_tile
from ropewalk.backends.cpu.memory import round_up
from ropewalk.backends.graph import Node
from ropewalk.backends.interface import PAGE_SIZE

_MAX_TILE_HEADS = 12  # each has one vector of accumulators
_SOFTMAX_LANES = 32  # the same on every target


def build_block_attention_call(node: Node) -> KernelCall:
    pages, page_table, queries, table_offsets, indices, blocks, _ = node.inputs
    pool = pages.data
    block_size = node.get_param("block_size")
    group_size = queries.shape[1] // pool.shape.head_count
    score_stride = round_up((blocks.shape[1] + 1) * block_size, _SOFTMAX_LANES)
    arguments = {
        "cache": LayerCache.from_pool(pool, node.get_param("layer"), page_table),
        "queries": queries,
        "table_offsets": table_offsets,
        "indices": indices,
        "blocks": blocks,
        "out": node,
        "sizes": (pool.shape.head_count, blocks.shape[1], score_stride),
    }
    return KernelCall(
        kernel=attend_blocks,
        grid=WorkGrid(queries.shape[0], part_count=pool.shape.head_count),
        constants=(AttentionConfig(pool.layout, group_size, node.get_param("scale")), block_size),
        arguments=arguments,
        scratch_bytes=4 * _MAX_TILE_HEADS * (score_stride + 1),
    )


def attend_blocks(
    target: simd.Target,
    item: WorkItem,
    config: AttentionConfig,
    block_size: int,
    *,
    cache: LayerCache,
    queries: Pointer,
    table_offsets: Pointer,
    indices: Pointer,
    blocks: Pointer,
    out: Pointer,
    sizes: tuple[Value, ...],
) -> None:
    """Compute the query heads of one token that share one KV head."""
    kv_head_count, max_block_count, score_stride = sizes
    layout = config.layout
    slab = layout.slab_width
    query = item.start
    index = maximum(indices[query].to(i64), 0)
    selected_count = minimum((index + 1) // block_size, max_block_count)
    key_count = selected_count * block_size + (index + 1) % block_size
    scores = item.scratch.cast(f32)  # [head][key]
    inverse_sums = scores + _MAX_TILE_HEADS * score_stride

    def locate_block(entry: Value) -> tuple[Pointer, Value]:
        """Return the head's address in a block's page, and its first slot. Excess entries are the last block."""
        selected = blocks[query * max_block_count + minimum(entry, max_block_count - 1)].to(i64)
        first_token = select(entry < selected_count, maximum(selected, 0), index // block_size) * block_size
        head = cache.get_head_address(layout, table_offsets[query].to(i64), first_token // PAGE_SIZE, item.part_index)
        return head, first_token % PAGE_SIZE

    def compute_scores(rows: Pointer, height: int) -> None:
        width = max(target.lanes, block_size)
        for key in emit_loop(0, key_count, width):
            locations = [locate_block(key // block_size + entry) for entry in range(width // block_size)]
            columns = [head + layout.get_key_offset(slot // slab * slab) + slot % slab for head, slot in locations]

            def load_keys(channel: Value, columns: list[Pointer] = columns) -> list[Value]:
                cached = concatenate([(column + channel * slab).load(block_size) for column in columns])
                return [convert_cached_to_float32(target, cached)]

            def load_query(row: int, channel: Value) -> Value:
                return (rows + channel)[row * layout.head_size]

            zeros = [[(f32 * width)(0)]] * height
            for row, (total,) in enumerate(
                multiply_tile(target.fma, zeros, load_query, load_keys, 0, layout.head_size)
            ):
                (scores + row * score_stride + key).store(total)

    def accumulate_values(rows: Pointer, height: int, channel: Value) -> None:
        slab_start = channel // slab * slab
        width = minimum(slab, layout.padded_size - slab_start)
        totals = [Variable(zeros[0]) for zeros in make_zero_tile(target, f32, height, target.lanes)]

        def accumulate_block(entry: Value, tokens: Iterable[Index]) -> None:
            head, slot = locate_block(entry)
            for token in tokens:
                address = head + layout.get_value_offset(slab_start) + ((slot + token) * width + channel - slab_start)
                (address + PAGE_SIZE * slab).prefetch(level=2)  # the token's next slab of channels
                values = convert_cached_to_float32(target, address.load(target.lanes))
                for row, total in enumerate(totals):
                    total.value = target.fma(
                        (scores + row * score_stride)[entry * block_size + token], values, total.value
                    )

        for entry in emit_loop(selected_count):
            accumulate_block(entry, range(block_size))
        accumulate_block(selected_count, emit_loop(key_count % block_size))
        mask = make_lane_mask(layout.head_size - channel, target.lanes) if layout.head_size % target.lanes else None
        for row, total in enumerate(totals):
            (rows + row * layout.head_size + channel).store(total.value * inverse_sums[row], mask)

    tile_heights = [
        height for height in (_MAX_TILE_HEADS, config.group_size % _MAX_TILE_HEADS) if 0 < height <= config.group_size
    ]
    for first_head, height in emit_tiled_loop(config.group_size, tile_heights):
        offset = ((query * kv_head_count + item.part_index) * config.group_size + first_head) * layout.head_size
        compute_scores(queries + offset, height)
        for row in emit_loop(height):
            inverse_sums[row] = 1 / _apply_softmax(target, scores + row * score_stride, key_count, config.scale)
        for channel in emit_loop(0, layout.head_size, target.lanes):
            accumulate_values(out + offset, height, channel)


def _apply_softmax(target: simd.Target, scores: Pointer, key_count: Value, scale: float) -> Value:
    """Replace `key_count` scores by unnormalized weights, and return their sum."""
    maxima = Variable((f32 * _SOFTMAX_LANES)(-math.inf))
    for key in emit_loop(0, key_count, _SOFTMAX_LANES):
        scaled = (scores + key).load(_SOFTMAX_LANES) * (scale / math.log(2))
        scaled = select(make_lane_mask(key_count - key, _SOFTMAX_LANES), scaled, -math.inf)
        (scores + key).store(scaled)
        maxima.value = maximum(scaled, maxima.value)
    max_score = maxima.value.max()
    total = Variable((f32 * _SOFTMAX_LANES)(0))
    for key in emit_loop(0, key_count, _SOFTMAX_LANES):
        weights = simd.exp2_nonpositive(target, (scores + key).load(_SOFTMAX_LANES) - max_score)
        (scores + key).store(weights)
        total.value += weights
    return total.value.sum()
