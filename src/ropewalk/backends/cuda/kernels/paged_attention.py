"""Attention over KV pages, on tensor cores.

A warp computes the softmax state of 16 query rows for one chunk of keys, and the states of a row are merged in chunk
order. Three kernels divide that work differently and give the same bits: with many tokens a warp loops over the
chunks; with few, a block's warps share them; and for a long context they are spread over the GPU.
"""

import math
from collections.abc import Iterator, Sequence
from operator import add
from typing import Any, NamedTuple

from ropewalk.backends.compiler.ir_builder import (
    Pointer,
    Value,
    Variable,
    emit_if,
    emit_while,
    f32,
    i32,
    i64,
    maximum,
    minimum,
    select,
)
from ropewalk.backends.cuda import ptx
from ropewalk.backends.cuda.activation_layout import PACKED_DTYPE, ActivationLayout
from ropewalk.backends.cuda.kernel_call import Block, CallContext, KernelCall, make_scratch
from ropewalk.backends.cuda.kernels.dense_attention import MIN_SCORE, RowSoftmax, load_channels, store_channels
from ropewalk.backends.cuda.kernels.kv_cache import LayerCache
from ropewalk.backends.cuda.kv_pages import CHUNK_KEYS, HeadLayout
from ropewalk.backends.graph import Node
from ropewalk.backends.interface import PAGE_SIZE
from ropewalk.integer_math import ceil_div

_TILE_ROWS = 16
_MAX_DECODE_TOKENS = 64
_MAX_SPLIT_CHUNKS = 4096  # over all tokens, which bounds the scratch memory
_MAX_INDEX = 2**31 - 1
_MERGE_UNROLL = 8
_LOG2_E = 1 / math.log(2)


class AttentionSpec(NamedTuple):
    layout: HeadLayout
    head_count: int
    group_size: int  # query heads for each KV head
    scale: float  # includes log2(e)
    window: int | None
    packed_layout: ActivationLayout | None  # of the result, if a matmul is its only reader

    @property
    def state_size(self) -> int:
        """A row's state is its weighted sum of values, then its maximum score and its sum of weights."""
        return self.layout.padded_size + 2

    @property
    def group_tiles(self) -> int:
        return ceil_div(self.group_size, _TILE_ROWS)


class AttentionOperands(NamedTuple):
    queries: Any
    cache: LayerCache
    table_offsets: Any
    indices: Any
    stops: Any
    sinks: tuple[Any, ...]
    biases: tuple[tuple[Any, Any], ...]  # a table [head][relative position] of unscaled scores, and its width
    out: Any
    token_count: Any


class QueryRow(NamedTuple):
    token: Value
    head: Value
    start: Value  # the range of visible keys
    stop: Value


def build_attention_calls(node: Node, context: CallContext) -> list[KernelCall]:
    queries, pages, _, page_table, table_offsets, indices, stops, *tables = node.inputs
    sinks, biases = ([], tables) if node.op.name == "attend_with_bias" else (tables, [])
    tokens, head_count, head_size = queries.shape
    token_bound = context.get_bound(tokens)
    kv_head_count = pages.data.shape.head_count
    window = node.get_param("window")
    spec = AttentionSpec(
        layout=pages.data.layout,
        head_count=head_count,
        group_size=head_count // kv_head_count,
        scale=node.get_param("scale") * _LOG2_E,
        window=window and min(window, _MAX_INDEX),
        packed_layout=ActivationLayout.from_token_bound(token_bound) if node.dtype == PACKED_DTYPE else None,
    )
    cache = LayerCache.from_pool(pages.data, node.get_param("layer"), page_table)
    arguments: dict[str, Any] = {
        "operands": AttentionOperands(
            queries,
            cache,
            table_offsets,
            indices,
            stops,
            tuple(sinks),
            tuple((table, table.shape[1]) for table in biases),
            node,
            tokens,
        )
    }
    if spec.layout.exact:
        return [KernelCall(attend_exactly, ceil_div(token_bound * head_count, ptx.BLOCK_WARPS), (spec,), arguments)]
    if token_bound > _MAX_DECODE_TOKENS:
        block_count = ceil_div(token_bound * spec.group_size, _TILE_ROWS * ptx.BLOCK_WARPS) * kv_head_count
        return [KernelCall(attend_tiles, block_count, (spec,), arguments | {"block_count": block_count})]

    tile_count = token_bound * kv_head_count * spec.group_tiles
    max_chunks = context.get_bound(page_table.shape[0]) * PAGE_SIZE // CHUNK_KEYS
    is_long = max_chunks > ptx.BLOCK_WARPS * token_bound and 2 * tile_count <= context.target.multiprocessor_count
    if not is_long or token_bound * max_chunks > _MAX_SPLIT_CHUNKS:
        shared_bytes = 4 * ptx.BLOCK_WARPS * min(spec.group_size, _TILE_ROWS) * spec.state_size
        if shared_bytes <= context.target.max_shared_bytes:
            return [KernelCall(attend_in_block, tile_count, (spec,), arguments, shared_bytes)]
    states = make_scratch(token_bound * head_count * max_chunks * spec.state_size, "f4")
    arguments |= {"states": states, "max_chunks": max_chunks}
    part_count = max(1, min(max_chunks, context.target.multiprocessor_count // max(1, tile_count)))
    merge_blocks = ceil_div(token_bound * head_count * head_size, ptx.BLOCK_THREADS)
    return [
        KernelCall(compute_chunk_states, tile_count * part_count, (spec,), arguments | {"part_count": part_count}),
        KernelCall(merge_chunk_states, merge_blocks, (spec,), arguments, follows_previous_call=True),
    ]


def _load_row(spec: AttentionSpec, operands: AttentionOperands, token: Value, head: Value) -> QueryRow:
    start = maximum(operands.indices[token] + (1 - spec.window), 0) if spec.window else i32(0)
    return QueryRow(token, head, start, operands.stops[token])


def _add_bias(operands: AttentionOperands, row: QueryRow, key: Value, score: Value) -> Value:
    for table, width in operands.biases:
        column = key - operands.indices[row.token] + width // 2
        score += table[row.head * width + maximum(ptx.clamp_below(column, width), 0)]
    return score


def _load_query_fragments(
    spec: AttentionSpec, operands: AttentionOperands, rows: Sequence[QueryRow]
) -> list[list[Value]]:
    """Member m holds channels 8 m to 8 m + 7 of every 32, as it does of the keys."""
    head_size = spec.layout.head_size
    sources = [operands.queries + (row.token * spec.head_count + row.head).to(i64) * head_size for row in rows]
    member_start = ptx.get_lane() % 4 * 8

    def load_pair(source: Pointer, offset: int) -> Value:
        if head_size % 32 == 0:
            low, high = ((source + member_start)[offset + index] for index in (0, 1))
        else:
            channels = [member_start + offset + index for index in (0, 1)]
            low, high = (select(index < head_size, source[ptx.clamp_below(index, head_size)], 0) for index in channels)
        return ptx.pack_halves(low, high, "f16")

    starts = [group + offset for group in range(0, spec.layout.padded_size, 32) for offset in (0, 4)]
    return [[load_pair(source, start + offset) for offset in (0, 2) for source in sources] for start in starts]


class _ChunkState(NamedTuple):
    max_scores: list[Value]  # for each of the lane's two rows
    weight_sums: list[Value]
    value_sums: Iterator[list[Value]]  # emits a fragment for every 8 channels


def _compute_chunk(
    spec: AttentionSpec,
    operands: AttentionOperands,
    head: Pointer,
    first_key: Value,
    queries: Sequence[Sequence[Value]],
    rows: Sequence[QueryRow],
) -> _ChunkState:
    """Return the state of the chunk at `first_key` of the page part `head`. A row with no visible key gets zeros."""
    layout = spec.layout
    lane = ptx.get_lane()
    keys = head + (first_key % PAGE_SIZE * layout.padded_size + lane * 8)
    values = keys + PAGE_SIZE * layout.padded_size
    lane_key = first_key + lane % 4 * 2
    bounds = [(row.start - lane_key, row.stop - lane_key) for row in rows]
    scores: list[list[Value]] = [[], []]
    for key_group in range(0, CHUNK_KEYS, 8):
        sums = [f32(0)] * 4
        for channel in range(0, layout.padded_size, 32):
            words = ptx.load_words(keys + (key_group * layout.padded_size + channel * 8), 4)
            for index in range(2):
                sums = ptx.mma(sums, queries[channel // 16 + index], words[2 * index : 2 * index + 2], "f16")
        for index, value in enumerate(sums):
            start, stop = bounds[index // 2]
            is_visible = stop > key_group + index % 2
            if spec.window:
                is_visible &= start <= key_group + index % 2
            score = _add_bias(operands, rows[index // 2], lane_key + (key_group + index % 2), value)
            scores[index // 2].append(select(is_visible, score * spec.scale, -math.inf))
    max_scores = []
    weight_sums = []
    weight_pairs = []
    for row_scores in scores:
        max_score = f32(MIN_SCORE)
        for score in row_scores:
            max_score = ptx.find_maximum(score, max_score)
        max_scores.append(ptx.reduce_lanes(max_score, ptx.find_maximum, 4))
        weights = [ptx.exp2_approximate(score - max_scores[-1]) for score in row_scores]
        weight_sums.append(ptx.reduce_lanes(sum(weights[1:], weights[0]), add, 4))
        weight_pairs.append([ptx.pack_halves(weights[index], weights[index + 1], "f16") for index in range(0, 16, 2)])

    def emit_value_sums() -> Iterator[list[Value]]:
        for channel in range(0, layout.head_size, 8):
            words = [word for half in range(2) for word in ptx.load_words(values + (channel * 64 + half * 256), 4)]
            sums = [f32(0)] * 4
            for index in range(0, 8, 2):
                a = [pairs[index + offset] for offset in (0, 1) for pairs in weight_pairs]
                sums = ptx.mma(sums, a, words[index : index + 2], "f16")
            yield sums

    return _ChunkState(max_scores, weight_sums, emit_value_sums())


def _get_head(
    block: Block,
    spec: AttentionSpec,
    operands: AttentionOperands,
    table_offset: Value,
    first_key: Value,
    kv_head: Value,
    prefetches: bool = True,
) -> Pointer:
    """Return the page part that holds the chunk at `first_key`, and request all of the chunk at once."""
    layout = spec.layout
    head = operands.cache.memory + operands.cache.get_head_offset(layout, table_offset, first_key, kv_head)
    if prefetches:
        lane = ptx.get_lane()
        with emit_if(lane < 2):
            start = head + (lane * PAGE_SIZE + first_key % PAGE_SIZE) * layout.padded_size
            ptx.prefetch_bytes(block.target, start, 2 * CHUNK_KEYS * layout.padded_size)
    return head


class _RunningState:
    """The merged state of one row, for `count` of its channels. Merging a chunk with no visible key changes nothing."""

    def __init__(self, count: int) -> None:
        self.max_score = Variable(f32(MIN_SCORE))
        self.weight_sum = Variable(f32(0))
        self.value_sums = [Variable(f32(0)) for _ in range(count)]

    def merge_scores(self, max_score: Value, weight_sum: Value) -> None:
        new_max = ptx.find_maximum(max_score, self.max_score.value)
        self._old_factor = ptx.exp2_approximate(self.max_score.value - new_max)
        self._new_factor = ptx.exp2_approximate(max_score - new_max)
        self.max_score.value = new_max
        self._accumulate(self.weight_sum, weight_sum)

    def merge_value(self, index: int, value_sum: Value) -> None:
        """Call this after `merge_scores` for the same chunk."""
        self._accumulate(self.value_sums[index], value_sum)

    def _accumulate(self, total: Variable, value: Value) -> None:
        total.value = ptx.fma(value, self._new_factor, total.value * self._old_factor)

    def merge_stored(self, spec: AttentionSpec, states: Sequence[tuple[Pointer, Value]], channel: Value) -> None:
        """Merge `channel` of the states in memory whose flag is true. All loads come first."""
        size = spec.layout.padded_size
        loaded = [(is_valid, state[size], state[size + 1], state[channel]) for state, is_valid in states]
        for is_valid, max_score, weight_sum, value_sum in loaded:
            self.merge_scores(select(is_valid, max_score, MIN_SCORE), select(is_valid, weight_sum, 0))
            self.merge_value(0, select(is_valid, value_sum, 0))

    def store_output(
        self, spec: AttentionSpec, operands: AttentionOperands, token: Value, head: Value, channels: Sequence[Value]
    ) -> None:
        head_size = spec.layout.head_size
        factor = _compute_output_factor(operands, head, self.max_score.value, self.weight_sum.value)
        for channel, value_sum in zip(channels, self.value_sums, strict=True):
            with emit_if(channel < head_size):
                column = head * head_size + channel
                width = spec.head_count * head_size
                if spec.packed_layout:
                    spec.packed_layout.store_value(operands.out, token, column, width, value_sum.value * factor)
                else:
                    (operands.out + token.to(i64) * width)[column] = value_sum.value * factor


def _compute_output_factor(operands: AttentionOperands, head: Value, max_score: Value, weight_sum: Value) -> Value:
    for sinks in operands.sinks:
        weight_sum += ptx.exp2_approximate(sinks[head] * _LOG2_E - max_score)
    return select(weight_sum.equals(0), 0, 1 / weight_sum)


def attend_tiles(block: Block, spec: AttentionSpec, *, operands: AttentionOperands, block_count: Value) -> None:
    """Each warp takes 16 (token, head) rows of one KV head, and loops over their sequences and chunks."""
    lane = ptx.get_lane()
    number = block_count - 1 - block.number  # later tokens have more keys, so they start first
    kv_head_count = spec.head_count // spec.group_size
    kv_head = number % kv_head_count
    first_row = (number // kv_head_count * ptx.BLOCK_WARPS + ptx.get_warp()) * _TILE_ROWS
    row_count = operands.token_count * spec.group_size
    with emit_if(first_row < row_count):
        row_indices = [first_row + lane // 4 + offset for offset in (0, 8)]
        rows = [
            _load_row(spec, operands, index // spec.group_size, kv_head * spec.group_size + index % spec.group_size)
            for index in (ptx.clamp_below(index, row_count) for index in row_indices)
        ]
        queries = _load_query_fragments(spec, operands, rows)
        channels = [lane % 4 * 2 + start + index for start in range(0, spec.layout.head_size, 8) for index in (0, 1)]
        states = [_RunningState(len(channels)) for _ in rows]
        offsets = [operands.table_offsets[row.token] for row in rows]  # they identify the sequences
        table_offset = Variable(ptx.reduce_lanes(minimum(*offsets), minimum))
        with emit_while(lambda: table_offset.value < _MAX_INDEX):
            matches = [offset.equals(table_offset.value) for offset in offsets]
            visible_rows = [
                row._replace(start=select(match, row.start, _MAX_INDEX), stop=select(match, row.stop, 0))
                for row, match in zip(rows, matches, strict=True)
            ]
            start = ptx.reduce_lanes(minimum(*(row.start for row in visible_rows)), minimum)
            stop = ptx.reduce_lanes(maximum(*(row.stop for row in visible_rows)), maximum)
            for first_key in ptx.emit_range(start & -CHUNK_KEYS, stop, CHUNK_KEYS):
                head = _get_head(block, spec, operands, table_offset.value, first_key, kv_head, prefetches=False)
                chunk = _compute_chunk(spec, operands, head, first_key, queries, visible_rows)
                for state, max_score, weight_sum in zip(states, chunk.max_scores, chunk.weight_sums, strict=True):
                    state.merge_scores(max_score, weight_sum)
                for group, sums in enumerate(chunk.value_sums):
                    for index, value in enumerate(sums):
                        states[index // 2].merge_value(2 * group + index % 2, value)
            later_offsets = (select(offset > table_offset.value, offset, _MAX_INDEX) for offset in offsets)
            table_offset.value = ptx.reduce_lanes(minimum(*later_offsets), minimum)
        for state, row, row_index in zip(states, rows, row_indices, strict=True):
            with emit_if(row_index < row_count):
                state.store_output(spec, operands, row.token, row.head, channels)


class _TokenTile:
    """Up to 16 query heads of one token that share a KV head."""

    def __init__(self, spec: AttentionSpec, number: Value) -> None:
        kv_head_count = spec.head_count // spec.group_size
        first_member = number % spec.group_tiles * _TILE_ROWS
        self._spec = spec
        self.token = number // (spec.group_tiles * kv_head_count)
        self.kv_head = number // spec.group_tiles % kv_head_count
        self.first_head = self.kv_head * spec.group_size + first_member
        self.row_count = minimum(spec.group_size - first_member, _TILE_ROWS)

    def load_inputs(self, operands: AttentionOperands) -> None:
        heads = (self.first_head + ptx.clamp_below(ptx.get_lane() // 4 + offset, self.row_count) for offset in (0, 8))
        self._rows = [_load_row(self._spec, operands, self.token, head) for head in heads]
        self._table_offset = operands.table_offsets[self.token]
        self._queries = _load_query_fragments(self._spec, operands, self._rows)
        self.first_key = self._rows[0].start & -CHUNK_KEYS
        self.chunk_count = _count_chunks(self._rows[0])

    def store_chunk_state(
        self, block: Block, operands: AttentionOperands, chunk_index: Value, states: Pointer, row_stride: Value
    ) -> None:
        """Compute a chunk, and write the state of row i to `states` + i * `row_stride`."""
        spec = self._spec
        first_key = self.first_key + chunk_index * CHUNK_KEYS
        head = _get_head(block, spec, operands, self._table_offset, first_key, self.kv_head)
        chunk = _compute_chunk(spec, operands, head, first_key, self._queries, self._rows)
        value_sums = list(chunk.value_sums)
        lane = ptx.get_lane()
        for half in range(1 + (spec.group_size > 8)):
            row = lane // 4 + 8 * half
            state = states + row * row_stride
            with emit_if(row < self.row_count):
                for group, sums in enumerate(value_sums):
                    for index in range(2):
                        (state + lane % 4 * 2)[8 * group + index] = sums[2 * half + index]
                with emit_if((lane % 4).equals(0)):
                    state[spec.layout.padded_size] = chunk.max_scores[half]
                    state[spec.layout.padded_size + 1] = chunk.weight_sums[half]


def _count_chunks(row: QueryRow) -> Value:
    return maximum(row.stop - (row.start & -CHUNK_KEYS) + (CHUNK_KEYS - 1), 0) // CHUNK_KEYS


def attend_in_block(block: Block, spec: AttentionSpec, *, operands: AttentionOperands) -> None:
    """A block takes one token tile. Its warps compute a chunk each, and its threads then merge one channel each."""
    tile = _TokenTile(spec, block.number)
    head_size = spec.layout.head_size
    max_rows = min(spec.group_size, _TILE_ROWS)
    warp_floats = max_rows * spec.state_size
    with emit_if(tile.token < operands.token_count):
        tile.load_inputs(operands)
        warp = ptx.get_warp()
        shared = ptx.get_shared_memory(f32)
        elements = [ptx.get_thread_index() + start for start in range(0, max_rows * head_size, ptx.BLOCK_THREADS)]
        states = [_RunningState(1) for _ in elements]
        for first_chunk in ptx.emit_range(0, tile.chunk_count, ptx.BLOCK_WARPS):
            with emit_if(first_chunk + warp < tile.chunk_count):
                tile.store_chunk_state(
                    block, operands, first_chunk + warp, shared + warp * warp_floats, i32(spec.state_size)
                )
            ptx.synchronize_block()
            for state, element in zip(states, elements, strict=True):
                row = shared + ptx.clamp_below(element // head_size, tile.row_count) * spec.state_size
                stored = [
                    (row + index * warp_floats, first_chunk + index < tile.chunk_count)
                    for index in range(ptx.BLOCK_WARPS)
                ]
                state.merge_stored(spec, stored, element % head_size)
            ptx.synchronize_block()
        for state, element in zip(states, elements, strict=True):
            with emit_if(element // head_size < tile.row_count):
                state.store_output(
                    spec, operands, tile.token, tile.first_head + element // head_size, [element % head_size]
                )


def compute_chunk_states(
    block: Block,
    spec: AttentionSpec,
    *,
    operands: AttentionOperands,
    states: Pointer,
    max_chunks: Value,
    part_count: Value,
) -> None:
    """Write `states` [token][head][chunk], with the chunks of a token tile spread over `part_count` blocks."""
    tile = _TokenTile(spec, block.number // part_count)
    with emit_if(tile.token < operands.token_count):
        tile.load_inputs(operands)
        row_stride = max_chunks * spec.state_size
        rows = states + (tile.token * spec.head_count + tile.first_head).to(i64) * row_stride.to(i64)
        first_chunk = ptx.get_warp() * part_count + block.number % part_count
        for index in ptx.emit_range(first_chunk, minimum(tile.chunk_count, max_chunks), part_count * ptx.BLOCK_WARPS):
            tile.store_chunk_state(block, operands, index, rows + index * spec.state_size, row_stride)


def merge_chunk_states(
    block: Block, spec: AttentionSpec, *, operands: AttentionOperands, states: Pointer, max_chunks: Value
) -> None:
    """Merge one channel of one row in each thread."""
    element = block.get_global_thread()
    row_index = element // spec.layout.head_size
    channel = element % spec.layout.head_size
    with emit_if(row_index < operands.token_count * spec.head_count):
        row = _load_row(spec, operands, row_index // spec.head_count, row_index % spec.head_count)
        chunk_count = minimum(_count_chunks(row), max_chunks)
        row_states = states + row_index.to(i64) * (max_chunks * spec.state_size).to(i64)
        state = _RunningState(1)
        for start in ptx.emit_range(0, chunk_count, 2 * _MERGE_UNROLL):
            indices = [start + offset for offset in range(2 * _MERGE_UNROLL)]
            stored = [
                (row_states + ptx.clamp_below(index, chunk_count) * spec.state_size, index < chunk_count)
                for index in indices
            ]
            state.merge_stored(spec, stored, channel)
        state.store_output(spec, operands, row.token, row.head, [channel])


def attend_exactly(block: Block, spec: AttentionSpec, *, operands: AttentionOperands) -> None:
    """The float32 form: a warp takes one row, and one key at a time."""
    layout = spec.layout
    row_index = block.get_global_warp()
    with emit_if(row_index < operands.token_count * spec.head_count):
        row = _load_row(spec, operands, row_index // spec.head_count, row_index % spec.head_count)
        table_offset = operands.table_offsets[row.token]
        softmax = RowSoftmax(load_channels(operands.queries, row_index, layout.head_size), spec.scale)
        for key in ptx.emit_range(row.start, row.stop):
            key_and_value = operands.cache.load_token(layout, table_offset, key, row.head // spec.group_size)
            softmax.add_key(*key_and_value, bias=_add_bias(operands, row, key, f32(0)))
        factor = _compute_output_factor(operands, row.head, softmax.max_score.value, softmax.weight_sum.value)
        store_channels(
            operands.out, row_index, layout.head_size, [total.value * factor for total in softmax.value_sums]
        )
