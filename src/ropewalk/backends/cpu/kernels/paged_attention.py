"""Causal attention over the paged KV cache, in three kernels: plan the tiles, compute their states, and merge those.

A *query tile* is a run of consecutive tokens of one sequence, with a range of that sequence's pages. Each page gets its
own maximum, sum and weighted values, and pages are merged in order into an online softmax *state*. A prefill tile
merges its pages as it computes them. In decoding, each page is a tile of its own (a *split*), so that several threads
share one sequence, and the splits are merged afterwards by the same arithmetic. Both give bitwise equal results.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ropewalk.backends.compiler.ir_builder import (
    Index,
    Pointer,
    Value,
    Variable,
    emit_if,
    emit_if_else,
    emit_loop,
    emit_tiled_loop,
    emit_vector_loop,
    emit_while,
    f32,
    i64,
    make_lane_mask,
    maximum,
    minimum,
    select,
)
from ropewalk.backends.cpu import simd
from ropewalk.backends.cpu.kernel_call import KernelCall, RuntimeCount, WorkGrid, WorkItem
from ropewalk.backends.cpu.kernels.kv_cache import HeadLayout, LayerCache, convert_cached_to_float32
from ropewalk.backends.cpu.kernels.register_tiles import MAX_TILE_ROWS, make_zero_tile, multiply_tile
from ropewalk.backends.cpu.memory import CACHE_LINE_BYTES
from ropewalk.backends.graph import Node, Op, get_max_size
from ropewalk.backends.interface import PAGE_SIZE

_QUERY_TILE_ROWS = 48  # (token, query head) pairs that share one pass over a sequence's pages
_MAX_SPLIT_BATCH = 32  # A batch of up to this many tokens is too little work for many threads, unless split by page.
_EXTRA_STATE_COUNT = 1024  # for splits; once they are used up, tiles are not split
_INITIAL_MAX = -1e30  # the maximum of no scores; finite, so that merging two empty states gives no NaN
_LOG2_E = 1 / math.log(2)  # Scores are scaled by this, so that softmax uses powers of 2.
_SOFTMAX_LANES = 32  # scores summed in parallel; the same on every target

_PLAN = Op("plan_attention")
_STATES = Op("attention_states")
_MERGE = Op("merge_attention")


# A plan is an array of int64: the tile count, a query record for each of the maximum number of tokens, then the tiles.
class QueryField(IntEnum):
    """The fields of a token's record in a plan."""

    FIRST_STATE = 0
    STATE_STRIDE = 1  # between the states of its splits
    SPLIT_COUNT = 2
    STOP_KEY = 3  # It attends to the keys before this index.


class TileField(IntEnum):
    """The fields of a query tile's record in a plan."""

    FIRST_QUERY = 0  # in the batch
    TOKEN_COUNT = 1
    TABLE_OFFSET = 2  # of its sequence in the page table
    FIRST_INDEX = 3  # of its first token in the sequence
    FIRST_PAGE = 4
    STOP_PAGE = 5
    FIRST_STATE = 6


def split_attention(node: Node) -> Node:
    """Return the merge node of the three nodes that compute the paged attention `node`.

    Layers with the same window get equal plan nodes, which the graph rewrite then shares.
    """
    queries, pages, kv_write, page_table, table_offsets, indices, stops, *extras = node.inputs
    biases, sinks = (extras, []) if node.op.name == "attend_with_bias" else ([], extras)
    pool = pages.data
    token_count, head_count, _ = queries.shape
    max_tokens = get_max_size(token_count)
    state_count = max_tokens + _EXTRA_STATE_COUNT
    window = ("window", node.get_param("window") or 2**40)
    group_size = ("group_size", head_count // pool.shape.head_count)
    plan_size = 1 + max_tokens * len(QueryField) + state_count * len(TileField)
    plan = Node(_PLAN, (table_offsets, indices, stops), (plan_size,), np.dtype(np.int64), (window, group_size))
    shape = (state_count, head_count, _get_state_size(pool.layout))
    states = Node(
        _STATES, (queries, pages, kv_write, page_table, plan, *biases), shape, node.dtype, (*node.params, window)
    )
    return type(node)(_MERGE, (states, plan, *sinks), node.shape, node.dtype, (("layout", pool.layout),))


def _get_state_size(layout: HeadLayout) -> int:
    """A state is the weighted values, then the maximum and the sum, padded to a whole vector."""
    return layout.padded_size + layout.lanes


def build_plan_call(node: Node) -> KernelCall:
    table_offsets, indices, stops = node.inputs
    arguments = {
        "out": node,
        "table_offsets": table_offsets,
        "indices": indices,
        "stops": stops,
        "token_count": indices.shape[0],
        "max_tokens": get_max_size(indices.shape[0]),
        "window": node.get_param("window"),
        "max_tile_tokens": max(1, _QUERY_TILE_ROWS // node.get_param("group_size")),
    }
    return KernelCall(kernel=plan_attention, grid=WorkGrid(1), constants=(), arguments=arguments)


def plan_attention(
    *_: object,
    out: Pointer,
    table_offsets: Pointer,
    indices: Pointer,
    stops: Pointer,
    token_count: Value,
    max_tokens: Value,
    window: Value,
    max_tile_tokens: Value,
) -> None:
    """Partition the batch into query tiles, and write the plan to `out`."""
    first = Variable(0)  # the current tile's first token
    state_count = Variable(0)
    tile_count = Variable(0)
    with emit_while(lambda: first.value < token_count):
        table_offset = table_offsets[first.value].to(i64)
        index = maximum(indices[first.value].to(i64), 0)
        size = Variable(1)  # the current tile's tokens

        def can_extend_tile() -> Value:
            token = minimum(first.value + size.value, token_count - 1)
            is_same_sequence = table_offsets[token].to(i64).equals(table_offset)
            is_consecutive = is_same_sequence & indices[token].to(i64).equals(index + size.value)
            return is_consecutive & (first.value + size.value < token_count) & (size.value < max_tile_tokens)

        with emit_while(can_extend_tile):
            size.value += 1
        last_key = maximum(stops[first.value + size.value - 1].to(i64), index + size.value) - 1
        first_page = maximum(index + 1 - window, 0) // PAGE_SIZE
        stop_page = last_key // PAGE_SIZE + 1
        extra_states = state_count.value - first.value + (stop_page - first_page - 1) * size.value
        is_split = (extra_states <= _EXTRA_STATE_COUNT) & (size.value.equals(1) | (token_count <= _MAX_SPLIT_BATCH))
        split_count = select(is_split, stop_page - first_page, 1)
        for token in emit_loop(size.value):
            query = first.value + token
            record = out + 1 + query * len(QueryField)
            _write_record(record, state_count.value + token, size.value, split_count, stops[query].to(i64))
        for split in emit_loop(split_count):
            record = out + 1 + max_tokens * len(QueryField) + tile_count.value * len(TileField)
            stop = select(is_split, first_page + split + 1, stop_page)
            _write_record(
                record, first.value, size.value, table_offset, index, first_page + split, stop, state_count.value
            )
            state_count.value += size.value
            tile_count.value += 1
        first.value += size.value
    out[0] = tile_count.value


def _write_record(record: Pointer, *fields: Value) -> None:
    for offset, value in enumerate(fields):
        record[offset] = value


class _KeyRange(NamedTuple):
    """A half-open range of keys, relative to the start of a page."""

    start: Value
    stop: Value


@dataclass(frozen=True)
class AttentionConfig:
    """The compile-time parameters of `compute_attention_states`."""

    layout: HeadLayout
    group_size: int  # query heads per KV head
    scale: float

    @property
    def register_tile_heights(self) -> tuple[int, int]:
        """Row counts of register tiles that together cover any number of tokens."""
        min_height = max(height for height in range(1, MAX_TILE_ROWS + 1) if self.group_size % height == 0)
        return MAX_TILE_ROWS // min_height * min_height, min_height


def build_attention_states_call(node: Node) -> KernelCall:
    queries, pages, _, page_table, plan, *biases = node.inputs
    pool = pages.data
    kv_head_count = pool.shape.head_count
    window = node.get_param("window")
    tiles_offset = 1 + get_max_size(queries.shape[0]) * len(QueryField)
    config = AttentionConfig(
        layout=pool.layout, group_size=queries.shape[1] // kv_head_count, scale=node.get_param("scale")
    )
    arguments = {
        "cache": LayerCache.from_pool(pool, node.get_param("layer"), page_table),
        "queries": queries,
        "states": node,
        "plan": plan,
        "tiles_offset": tiles_offset,
        "kv_head_count": kv_head_count,
        "window": window,
        "biases": tuple(biases),
        "bias_size": biases[0].shape[1] if biases else 0,
    }

    def estimate_cost(plan_words: NDArray[np.int64]) -> tuple[int, int]:
        fields = plan_words[tiles_offset:][: plan_words[0] * len(TileField)].reshape(-1, len(TileField)).T
        first_indices = fields[TileField.FIRST_INDEX]
        token_counts = fields[TileField.TOKEN_COUNT]
        first_keys = np.maximum(fields[TileField.FIRST_PAGE] * PAGE_SIZE, first_indices + 1 - window)
        stop_keys = np.minimum(fields[TileField.STOP_PAGE] * PAGE_SIZE, first_indices + token_counts)
        elements = 2 * (stop_keys - first_keys) * kv_head_count * pool.shape.head_size
        return int(elements.sum()) * pool.memory.itemsize, 2 * config.group_size * int(elements @ token_counts)

    return KernelCall(
        kernel=compute_attention_states,
        profile_name="attend",
        grid=WorkGrid(RuntimeCount(plan), part_count=kv_head_count),
        constants=(config,),
        arguments=arguments,
        scratch_bytes=4 * MAX_TILE_ROWS * (PAGE_SIZE + 2),
        cost=estimate_cost,
    )


def compute_attention_states(
    target: simd.Target,
    item: WorkItem,
    config: AttentionConfig,
    *,
    cache: LayerCache,
    queries: Pointer,
    states: Pointer,
    plan: Pointer,
    tiles_offset: Value,
    kv_head_count: Value,
    window: Value,
    biases: tuple[Pointer, ...],
    bias_size: Value,
) -> None:
    """Compute the states of one query tile for one KV head. Its rows are [token][query head of the group].

    `biases` has no pointer, or one to [query head][bias_size] addends of the unscaled scores, centered on the query.
    """
    layout = config.layout
    group_size = config.group_size
    slab = layout.slab_width
    kv_head = item.part_index
    tile = plan + tiles_offset + item.start * len(TileField)
    first_query, token_count, table_offset, first_index, first_page, stop_page, first_state = (
        tile[field] for field in TileField
    )
    scores = item.scratch.cast(f32)  # [row][key]
    # [row][2]: first the page's maximum and sum, then the factors that rescale the state's values and the page's.
    row_stats = scores + MAX_TILE_ROWS * PAGE_SIZE

    def get_head_index(row: Index, first_token: Value) -> Value:
        """Return the row's index in an array of [token][query head], where the tile starts at `first_token`."""
        return ((first_token + row // group_size) * kv_head_count + kv_head) * group_size + row % group_size

    def get_state(row: Index) -> Pointer:
        return states + get_head_index(row, first_state) * _get_state_size(layout)

    def get_first_key(row: Index, page_index: Value) -> Value:
        return first_index + row // group_size + 1 - window - page_index * PAGE_SIZE

    def get_stop_key(row: Index, page_index: Value) -> Value:
        stop_key = plan[1 + (first_query + row // group_size) * len(QueryField) + QueryField.STOP_KEY]
        return stop_key - page_index * PAGE_SIZE

    def predict_next_page(page_index: Value) -> Pointer:
        """Return what this thread will probably read next: the next page, the next head, or the next tile."""
        is_last_head = (kv_head + 1).equals(kv_head_count)
        next_tile = tile + select(is_last_head & (item.stop < item.unit_count), len(TileField), 0)
        has_next_page = page_index + 1 < stop_page
        return cache.get_head_address(
            layout,
            select(has_next_page, table_offset, next_tile[TileField.TABLE_OFFSET]),
            select(has_next_page, page_index + 1, next_tile[TileField.FIRST_PAGE]),
            select(has_next_page, kv_head, select(is_last_head, 0, kv_head + 1)),
        )

    def compute_scores(page: Pointer, next_page: Pointer, first_row: Value, height: int, keys: _KeyRange) -> None:
        rows = [queries + get_head_index(first_row + r, first_query) * layout.head_size for r in range(height)]
        for key in emit_loop(keys.start // slab * slab, keys.stop, slab):
            offset = layout.get_key_offset(key)
            sums = _multiply_slab(target, rows, page + offset, next_page + offset, 0, layout.head_size, slab)
            for r, row_sums in enumerate(sums):
                for v, total in enumerate(row_sums):
                    (scores + r * PAGE_SIZE + key + v * layout.lanes).store(total)

    def add_bias(bias: Pointer, page_index: Value, first_row: Value, height: int, keys: _KeyRange) -> None:
        for r in emit_loop(height):
            row = first_row + r
            column = page_index * PAGE_SIZE - (first_index + row // group_size) + bias_size // 2
            head_bias = bias + (kv_head * group_size + row % group_size) * bias_size
            page_bias = head_bias + minimum(maximum(column, 0), bias_size - PAGE_SIZE)
            for key in emit_loop(keys.start // layout.lanes * layout.lanes, keys.stop, layout.lanes):
                address = scores + r * PAGE_SIZE + key
                address.store(address.load(layout.lanes) + (page_bias + key).load(layout.lanes))

    def apply_softmax(page_index: Value, first_row: Value, height: int, keys: _KeyRange) -> None:
        """Each phase covers all rows before the next starts, so that the rows' dependency chains overlap."""
        aligned_keys = _KeyRange(keys.start // _SOFTMAX_LANES * _SOFTMAX_LANES, keys.stop)
        scale = config.scale * _LOG2_E
        for row in emit_loop(height):
            visible = _KeyRange(get_first_key(first_row + row, page_index), get_stop_key(first_row + row, page_index))
            row_stats[2 * row] = _scale_and_mask_scores(scores + row * PAGE_SIZE, scale, aligned_keys, visible)
        for row in emit_loop(height):
            page_sum = _exponentiate_scores(target, scores + row * PAGE_SIZE, aligned_keys, row_stats[2 * row])
            row_stats[2 * row + 1] = page_sum
        for row in emit_loop(height):
            page_stats = row_stats[2 * row], row_stats[2 * row + 1]
            factors = _merge_softmax_stats(target, layout, get_state(first_row + row), *page_stats)
            row_stats[2 * row], row_stats[2 * row + 1] = factors

    def accumulate_values(page: Pointer, next_page: Pointer, first_row: Value, height: int, keys: _KeyRange) -> None:
        rows = [scores + r * PAGE_SIZE for r in range(height)]
        widths = [width for width in (slab, layout.padded_size % slab) if 0 < width <= layout.padded_size]
        for channel, width in emit_tiled_loop(layout.padded_size, widths):
            offset = layout.get_value_offset(channel)
            sums = _multiply_slab(target, rows, page + offset, next_page + offset, keys.start, keys.stop, width)
            for r, row_sums in enumerate(sums):
                for v, total in enumerate(row_sums):
                    address = get_state(first_row + r) + channel + v * layout.lanes
                    _merge_values(target, address, total, row_stats[2 * r], row_stats[2 * r + 1])

    for row in emit_loop(token_count * group_size):
        _reset_state(layout, get_state(row))
    for page_index in emit_loop(first_page, stop_page):
        page = cache.get_head_address(layout, table_offset, page_index, kv_head)
        next_page = predict_next_page(page_index)
        for first_row, height in emit_tiled_loop(token_count * group_size, config.register_tile_heights):
            keys = _KeyRange(
                start=maximum(get_first_key(first_row, page_index), 0),
                stop=minimum(get_stop_key(first_row + height - 1, page_index), PAGE_SIZE),
            )
            with emit_if(keys.start < keys.stop):
                compute_scores(page, next_page, first_row, height, keys)
                for bias in biases:
                    add_bias(bias, page_index, first_row, height, keys)
                apply_softmax(page_index, first_row, height, keys)
                accumulate_values(page, next_page, first_row, height, keys)


def _multiply_slab(
    target: simd.Target,
    rows: Sequence[Pointer],
    slab: Pointer,
    next_slab: Pointer,
    start: Index,
    stop: Index,
    width: int,
) -> list[list[Value]]:
    """Return the register tile [row][vector] of the sums over k of row[k] * slab[k][:width]. Prefetch `next_slab`."""

    def load_vectors(k: Value) -> list[Value]:
        for offset in range(0, width, CACHE_LINE_BYTES * 8 // slab.element.bits):
            (next_slab + k * width + offset).prefetch(level=2)
        return [
            convert_cached_to_float32(target, (slab + k * width + offset).load(target.lanes))
            for offset in range(0, width, target.lanes)
        ]

    zeros = make_zero_tile(target, f32, len(rows), width)
    return multiply_tile(target.fma, zeros, lambda row, k: rows[row][k], load_vectors, start, stop)


def _scale_and_mask_scores(scores: Pointer, scale: float, keys: _KeyRange, visible: _KeyRange) -> Value:
    """Multiply a row's scores for `keys` by `scale`, set those outside `visible` to -inf, and return their maximum."""
    lanes = _SOFTMAX_LANES
    maxima = Variable((f32 * lanes)(_INITIAL_MAX))
    for is_unmasked in emit_if_else((visible.start <= 0) & (visible.stop >= PAGE_SIZE)):
        for key in map(i64, range(0, PAGE_SIZE, lanes)) if is_unmasked else emit_loop(*keys, lanes):
            vector = (scores + key).load(lanes) * scale
            if not is_unmasked:
                is_visible = make_lane_mask(visible.stop - key, lanes) & ~make_lane_mask(visible.start - key, lanes)
                vector = select(is_visible, vector, -np.inf)
            (scores + key).store(vector)
            maxima.value = maximum(vector, maxima.value)
    return maxima.value.max()


def _exponentiate_scores(target: simd.Target, scores: Pointer, keys: _KeyRange, max_score: Value) -> Value:
    """Replace a row's scores for `keys` by unnormalized weights, and return their sum. Other keys would add only 0."""
    total = Variable((f32 * _SOFTMAX_LANES)(0))
    for key in emit_loop(*keys, _SOFTMAX_LANES):
        weights = simd.exp2_nonpositive(target, (scores + key).load(_SOFTMAX_LANES) - max_score)
        (scores + key).store(weights)
        total.value += weights
    return total.value.sum()


def _reset_state(layout: HeadLayout, state: Pointer) -> None:
    for channel in range(0, layout.padded_size, layout.lanes):
        (state + channel).store((f32 * layout.lanes)(0))
    state[layout.padded_size] = _INITIAL_MAX
    state[layout.padded_size + 1] = 0


def _merge_softmax_stats(
    target: simd.Target, layout: HeadLayout, state: Pointer, page_max: Value, page_sum: Value
) -> tuple[Value, Value]:
    """Merge a page's maximum and sum into `state`. Return the factors for the state's values and for the page's."""
    state_max = state[layout.padded_size]
    correction = simd.exp2_nonpositive(target, -abs(state_max - page_max))
    state_factor = select(page_max > state_max, correction, 1)
    page_factor = select(page_max > state_max, 1, correction)
    state[layout.padded_size] = maximum(page_max, state_max)
    state[layout.padded_size + 1] = target.fma(page_sum, page_factor, state[layout.padded_size + 1] * state_factor)
    return state_factor, page_factor


def _merge_values(
    target: simd.Target, state_values: Pointer, page_values: Value, state_factor: Value, page_factor: Value
) -> None:
    state_values.store(target.fma(page_values, page_factor, state_values.load(target.lanes) * state_factor))


def build_merge_call(node: Node) -> KernelCall:
    states, plan, *sinks = node.inputs
    token_count, head_count, _ = node.shape
    return KernelCall(
        kernel=merge_attention,
        grid=WorkGrid(token_count, units_per_item=16, part_count=head_count),
        constants=(node.get_param("layout"),),
        arguments={"states": states, "plan": plan, "out": node, "head_count": head_count, "sinks": tuple(sinks)},
    )


def merge_attention(
    target: simd.Target,
    item: WorkItem,
    layout: HeadLayout,
    *,
    states: Pointer,
    plan: Pointer,
    out: Pointer,
    head_count: Value,
    sinks: tuple[Pointer, ...],
) -> None:
    """For one head of the item's tokens, merge the states of the splits in order, and normalize by the sum.

    `sinks` has no pointer, or one to each head's sink. A sink is merged last, so that splits count it once.
    """
    size = layout.padded_size
    for token in emit_loop(item.start, item.stop):
        first_state, stride, split_count, _ = ((plan + 1 + token * len(QueryField))[field] for field in QueryField)
        state = states + (first_state * head_count + item.part_index) * _get_state_size(layout)
        for split in emit_loop(1, split_count):
            split_state = state + split * stride * head_count * _get_state_size(layout)
            factors = _merge_softmax_stats(target, layout, state, split_state[size], split_state[size + 1])
            for channel in range(0, size, layout.lanes):
                _merge_values(target, state + channel, (split_state + channel).load(layout.lanes), *factors)
        row = out + (token * head_count + item.part_index) * layout.head_size
        value_factor: Value | int = 1
        for scores in sinks:
            value_factor, _ = _merge_softmax_stats(target, layout, state, scores[item.part_index] * _LOG2_E, f32(1))
        inverse_sum = value_factor / state[size + 1]
        for column, mask in emit_vector_loop(layout.head_size, layout.lanes):
            (row + column).store((state + column).load(layout.lanes) * inverse_sum, mask)
