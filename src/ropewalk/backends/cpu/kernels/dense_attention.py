"""Flash attention over arrays, and its gradients. Scores are scaled by log2(e), and exist for one block at a time.

A work item keeps some tokens *resident*, one in each lane, as [slab of tokens][channel][token]; a slab is as wide as a
register tile. The tokens of the other side are *streamed* in blocks of row-major rows, whose elements are broadcast one
by one. So only the resident side is transposed, and only once; any head size fills the registers; and a softmax never
reduces across lanes.

The forward pass saves only each row's logsumexp, from which the backward pass recomputes a block's weights. It does so
twice, once for the queries and once for the keys and values, so that no two work items write to the same address.
Streamed blocks start at multiples of their length, so a token's result does not depend on the other resident tokens.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ropewalk.backends.compiler.ir_builder import (
    Mask,
    Pointer,
    Value,
    Variable,
    emit_if,
    emit_loop,
    emit_tiled_loop,
    i32,
    i64,
    make_lane_mask,
    maximum,
    minimum,
    select,
)
from ropewalk.backends.cpu import simd
from ropewalk.backends.cpu.kernel_call import KernelCall, WorkGrid, WorkItem
from ropewalk.backends.cpu.kernels.register_tiles import (
    MAX_TILE_ROWS,
    get_lane_count,
    get_slab_width,
    multiply_tile,
    transpose_square,
)
from ropewalk.backends.cpu.memory import CACHE_LINE_BYTES, round_up
from ropewalk.backends.graph import Node
from ropewalk.integer_math import ceil_div

_MAX_SLAB_WIDTH = 64  # on any target
_PREFETCH_ROWS = 8  # A head's tokens are too far apart for the hardware prefetcher.
_INITIAL_MAX = -1e30  # the maximum of no scores
_INT32_MAX = 2**31 - 1
_LOG2_E = 1 / math.log(2)
_MIN_ITEM_COUNT = 32  # Work items are made smaller, down to one slab, until there are this many.


@dataclass(frozen=True)
class HeadConfig:
    """The compile-time parameters of the kernels, and the block sizes that follow from them."""

    head_size: int
    scale: float

    @property
    def row_stride(self) -> int:
        """Of a streamed block: an odd number of cache lines, so that rows do not map to only a few cache sets."""
        return (round_up(self.head_size, 16) // 16 | 1) * 16

    @property
    def max_resident_tokens(self) -> int:
        """This many resident tokens and a streamed block fit in the L2 cache."""
        return 256 if self.head_size <= 128 else 128

    @property
    def block_tokens(self) -> int:
        """The length of a streamed block."""
        return 192 if self.head_size <= 96 else 96

    @property
    def scratch_elements(self) -> int:
        """For four resident arrays, two streamed blocks with their scores, and two arrays of row statistics."""
        resident = 4 * self.max_resident_tokens * self.row_stride
        streamed = 2 * (self.block_tokens + MAX_TILE_ROWS) * (self.row_stride + _MAX_SLAB_WIDTH)
        return resident + streamed + 2 * self.max_resident_tokens


class _TokenRange(NamedTuple):
    """Consecutive tokens of one head, in an array of [token][head][channel]."""

    first: Value
    length: Value
    head: Value
    head_count: Value

    def get_flat_index(self, row: Value) -> Value:
        """Return the index of `row` in [token][head]. Rows past the end repeat the last one."""
        return (self.first + minimum(row, self.length - 1)) * self.head_count + self.head


class _Workspace:
    """Allocates buffers from a work item's scratch, and operates on them in vectors as wide as a slab."""

    def __init__(self, target: simd.Target, config: HeadConfig, scratch: Pointer) -> None:
        self._target = target
        self._config = config
        self._next_free = scratch
        self._lanes = get_lane_count(target, scratch.element.bits)
        self._padded_size = round_up(config.head_size, self._lanes)
        self.slab_width = get_slab_width(target, scratch.element.bits)
        self.vector_type = scratch.element * self.slab_width

    def allocate_buffer(self, element_count: int) -> Pointer:
        buffer = self._next_free
        self._next_free += element_count
        return buffer

    def get_slab(self, resident: Pointer, token: Value) -> Pointer:
        """Return the address of the slab of `resident` that contains `token`."""
        return resident + token // self.slab_width * self.slab_width * self._padded_size

    def allocate_zeros(self, tokens: _TokenRange) -> Pointer:
        """Return a zeroed resident array for `tokens`."""
        slab = self.slab_width
        resident = self.allocate_buffer(self._config.max_resident_tokens * self._padded_size)
        for offset in emit_loop(0, (tokens.length + slab - 1) // slab * slab * self._padded_size, slab):
            (resident + offset).store(self.vector_type(0))
        return resident

    def load_resident(self, array: Pointer, tokens: _TokenRange, factor: float = 1) -> Pointer:
        """Return a resident array that holds `tokens` of `array`, times `factor`."""
        lanes = self._lanes
        slab = self.slab_width
        head_size = self._config.head_size
        resident = self.allocate_buffer(self._config.max_resident_tokens * self._padded_size)
        for token in emit_loop(0, (tokens.length + slab - 1) // slab * slab, lanes):
            for row in emit_loop(token, token + lanes):
                self._prefetch_row(array, tokens.get_flat_index(row + 2 * lanes))
            rows = [array + tokens.get_flat_index(token + i) * head_size for i in range(lanes)]
            for channel in emit_loop(0, head_size, lanes):
                mask = make_lane_mask(head_size - channel, lanes) if head_size % lanes else None
                for i, vector in enumerate(transpose_square([(row + channel).load(lanes, mask) for row in rows])):
                    (self.get_slab(resident, token) + (channel + i) * slab + token % slab).store(vector * factor)
        return resident

    def store_resident(self, resident: Pointer, array: Pointer, tokens: _TokenRange, factor: Pointer | float) -> None:
        """The inverse of `load_resident`. `factor` is one number for all tokens, or an array with one for each."""
        lanes = self._lanes
        slab = self.slab_width
        head_size = self._config.head_size
        for token in emit_loop(0, tokens.length, lanes):
            for row in emit_loop(token, token + lanes):
                self._prefetch_row(array, tokens.get_flat_index(row + 2 * lanes))
            column = self.get_slab(resident, token) + token % slab
            factors = (factor + token).load(lanes) if isinstance(factor, Pointer) else factor
            for channel in emit_loop(0, head_size, lanes):
                mask = make_lane_mask(head_size - channel, lanes) if head_size % lanes else None
                rows = transpose_square([(column + (channel + i) * slab).load(lanes) * factors for i in range(lanes)])
                for i in reversed(range(lanes)):  # The last token's row must overwrite the rows past the end.
                    (array + tokens.get_flat_index(token + i) * head_size + channel).store(rows[i], mask)

    def load_blocks(
        self,
        arrays: tuple[Pointer, Pointer],
        tokens: _TokenRange,
        transform: Callable[[Value, Value], tuple[Value, Value]],
    ) -> list[Pointer]:
        """Return the streamed blocks of `tokens` of two `arrays`, after `transform`.

        They have padding rows for a register tile that extends past the end.
        """
        config = self._config
        blocks = [self.allocate_buffer((config.block_tokens + MAX_TILE_ROWS) * config.row_stride) for _ in arrays]
        for row in emit_loop(tokens.length + MAX_TILE_ROWS - 1):
            for array in arrays:
                self._prefetch_row(array, tokens.get_flat_index(row + _PREFETCH_ROWS))
            for channel, mask in self._iterate_channels():
                vectors = (
                    (array + tokens.get_flat_index(row) * config.head_size + channel).load(self._lanes, mask)
                    for array in arrays
                )
                for block, vector in zip(blocks, transform(*vectors), strict=True):
                    (block + row * config.row_stride + channel).store(vector)
        return blocks

    def compute_dots(self, block: Pointer, slab: Pointer, start: Value, stop: Value) -> Pointer:
        """Return the dot products [streamed token][resident token] of rows `start`..`stop` of `block` with `slab`."""
        stride = self._config.row_stride
        dots = self.allocate_buffer((self._config.block_tokens + MAX_TILE_ROWS) * self.slab_width)
        for row in emit_loop(start, stop, MAX_TILE_ROWS):
            sums = self._compute_tile(MAX_TILE_ROWS, block + row * stride, (stride, 1), slab, self._config.head_size)
            for r, total in enumerate(sums):
                (dots + row * self.slab_width + r * self.slab_width).store(total)
        return dots

    def accumulate_rows(
        self, slab: Pointer, block: Pointer, weights: Pointer, start: Value, stop: Value, correction: Value | float = 1
    ) -> None:
        """Set `slab` to `correction` times itself, plus rows `start`..`stop` of `block` times their `weights`."""
        head_size = self._config.head_size
        stride = self._config.row_stride
        width = self.slab_width
        # The tiles have nearly equal heights, since a short one would be bound by the latency of its own sums.
        tile_count = ceil_div(head_size, MAX_TILE_ROWS)
        min_height = head_size // tile_count
        boundary = head_size % tile_count * (min_height + 1)
        for first_channel, stop_channel, height in ((0, boundary, min_height + 1), (boundary, head_size, min_height)):
            if first_channel == stop_channel:
                continue
            for channel in emit_loop(first_channel, stop_channel, height):
                left = block + start * stride + channel
                sums = self._compute_tile(height, left, (1, stride), weights + start * width, stop - start)
                for r, total in enumerate(sums):
                    address = slab + channel * width + r * width
                    address.store(self._target.fma(address.load(width), correction, total))

    def _iterate_channels(self) -> Iterator[tuple[int, Mask | None]]:
        """Yield the first channel of each vector of a head, and its mask if it is partial."""
        head_size = self._config.head_size
        for channel in range(0, head_size, self._lanes):
            remaining = head_size - channel
            yield channel, make_lane_mask(remaining, self._lanes) if remaining < self._lanes else None

    def _prefetch_row(self, array: Pointer, flat_index: Value) -> None:
        head_size = self._config.head_size
        for channel in (*range(0, head_size, CACHE_LINE_BYTES * 8 // array.element.bits), head_size - 1):
            (array + flat_index * head_size + channel).prefetch()

    def _compute_tile(
        self, height: int, left: Pointer, left_strides: tuple[int, int], right: Pointer, depth: Value | int
    ) -> list[Value]:
        row_stride, k_stride = left_strides
        sums = multiply_tile(
            self._target.fma,
            [[self.vector_type(0)]] * height,
            lambda row, k: (left + k * k_stride)[row * row_stride],
            lambda k: [(right + k * self.slab_width).load(self.slab_width)],
            0,
            depth,
        )
        return [total for (total,) in sums]


class AttentionInputs(NamedTuple):
    """The kernel arguments that all three kernels share. Query i attends to the keys `starts[i]`..`stops[i]`."""

    q: Any
    k: Any
    v: Any
    starts: Any
    stops: Any
    query_count: Any
    key_count: Any
    head_count: Any
    kv_head_count: Any
    # Empty, or a bool array that further restricts the keys, and its row size. It is [key][query], except for the
    # keys' gradient, and padded to whole slabs.
    key_mask: tuple[Any, ...]


def build_dense_attention_call(node: Node) -> KernelCall:
    """Return the call for `node`, whose op is a key of KERNELS."""
    q, k, v, starts, stops, *backward_inputs = node.inputs
    kernel = KERNELS[node.op.name]
    key_mask = backward_inputs.pop() if node.op.name.startswith("masked_") else None
    config = HeadConfig(head_size=q.shape[2], scale=node.get_param("scale"))
    token_count, head_count, _ = (k if kernel is compute_key_value_gradients else q).shape
    tokens_per_item = config.max_resident_tokens
    while tokens_per_item > _MAX_SLAB_WIDTH and token_count * head_count < _MIN_ITEM_COUNT * tokens_per_item:
        tokens_per_item //= 2
    inputs = AttentionInputs(
        q=q,
        k=k,
        v=v,
        starts=starts,
        stops=stops,
        query_count=q.shape[0],
        key_count=k.shape[0],
        head_count=q.shape[1],
        kv_head_count=k.shape[1],
        key_mask=() if key_mask is None else (key_mask, key_mask.shape[1]),
    )
    return KernelCall(
        kernel=kernel,
        profile_name=node.op.name,
        grid=WorkGrid(token_count, units_per_item=tokens_per_item, part_count=head_count),
        constants=(config,),
        arguments={"inputs": inputs, "backward_inputs": tuple(backward_inputs), "out": node},
        scratch_bytes=q.dtype.itemsize * config.scratch_elements,
    )


def _get_resident_tokens(item: WorkItem, head_count: Value) -> _TokenRange:
    return _TokenRange(first=item.start, length=item.stop - item.start, head=item.part_index, head_count=head_count)


def _apply_key_mask(inputs: AttentionInputs, is_visible: Value, streamed_token: Value, first_resident: Value) -> Value:
    """Return `is_visible`, which has a lane for each resident token, restricted by `inputs.key_mask`."""
    if not inputs.key_mask:
        return is_visible
    key_mask, row_size = inputs.key_mask
    return is_visible & (key_mask + (streamed_token * row_size + first_resident)).load(
        is_visible.type.lanes
    ).not_equals(0)


class _AttentionMask:
    """The visible range of keys for each of `lanes` queries from `first_query`. It is empty for those past the end."""

    def __init__(self, inputs: AttentionInputs, first_query: Value, lanes: int) -> None:
        self._inputs = inputs
        self._first_query = first_query
        is_valid = make_lane_mask(inputs.query_count - first_query, lanes)
        self.starts = select(is_valid, (inputs.starts + first_query).load(lanes, is_valid), _INT32_MAX)
        self.stops = (inputs.stops + first_query).load(lanes, is_valid)

    def compute_union(self) -> tuple[Value, Value]:
        """Return the range that covers the keys that are visible to any of the queries."""
        return self.starts.reduce_lanes(minimum).to(i64), self.stops.max().to(i64)

    def compute_intersection(self) -> tuple[Value, Value]:
        """Return the range of the keys that are visible to all of the queries."""
        if self._inputs.key_mask:
            return i64(0), i64(0)
        return self.starts.max().to(i64), self.stops.reduce_lanes(minimum).to(i64)

    def is_visible(self, key: Value) -> Value:
        is_in_range = (self.starts <= key.to(i32)) & (self.stops > key.to(i32))
        return _apply_key_mask(self._inputs, is_in_range, key, self._first_query)


def _move_non_finite_to_key(key: Value, value: Value) -> tuple[Value, Value]:
    """A masked value is multiplied by 0, so a non-finite value becomes 0 and makes its key NaN instead."""
    is_finite = abs(value) < math.inf
    return select(is_finite, key, math.nan), select(is_finite, value, 0)


class _BlockPair(NamedTuple):
    """A slab of queries and a streamed block of keys and values, of which it attends to the rows `start`..`stop`."""

    token: Value  # the slab's first, among the resident tokens
    mask: _AttentionMask
    first_key: Value
    keys: Pointer
    values: Pointer
    start: Value
    stop: Value


def _emit_block_loop(
    workspace: _Workspace, config: HeadConfig, inputs: AttentionInputs, resident: _TokenRange
) -> Iterator[_BlockPair]:
    """Emit loops over the blocks of keys and the slabs of `resident` queries, skipping fully masked pairs."""
    slab = workspace.slab_width
    start_key = Variable(inputs.key_count)
    stop_key = Variable(0)
    for token in emit_loop(0, resident.length, slab):
        start, stop = _AttentionMask(inputs, resident.first + token, slab).compute_union()
        new_start = maximum(minimum(start_key.value, start), 0)
        new_stop = minimum(maximum(stop_key.value, stop), inputs.key_count)
        start_key.value = new_start
        stop_key.value = new_stop
    block_tokens = config.block_tokens
    for block_start in emit_loop(start_key.value // block_tokens * block_tokens, stop_key.value, block_tokens):
        first_key = maximum(block_start, start_key.value)
        key_count = minimum(block_start + block_tokens, stop_key.value) - first_key
        with emit_if(key_count > 0):
            kv_head = resident.head // (inputs.head_count // inputs.kv_head_count)
            streamed = _TokenRange(first=first_key, length=key_count, head=kv_head, head_count=inputs.kv_head_count)
            keys, values = workspace.load_blocks((inputs.k, inputs.v), streamed, _move_non_finite_to_key)
            for token in emit_loop(0, resident.length, slab):
                mask = _AttentionMask(inputs, resident.first + token, slab)
                start, stop = mask.compute_union()
                start = maximum(start - first_key, 0)
                stop = minimum(stop - first_key, key_count)
                with emit_if(start < stop):
                    yield _BlockPair(
                        token=token, mask=mask, first_key=first_key, keys=keys, values=values, start=start, stop=stop
                    )


def _update_softmax(target: simd.Target, scores: Pointer, pair: _BlockPair, maxima: Pointer, sums: Pointer) -> Value:
    """Replace `scores` by unnormalized weights, and update the running `maxima` and `sums`.

    Returns the correction factor for the output of the earlier blocks.
    """
    start, stop = pair.start, pair.stop
    slab = pair.mask.starts.type.lanes
    unmasked_start, unmasked_stop = pair.mask.compute_intersection()
    unmasked_start = minimum(maximum(unmasked_start - pair.first_key, start), stop)
    for masked_rows in ((start, unmasked_start), (maximum(unmasked_stop - pair.first_key, unmasked_start), stop)):
        for row in emit_loop(*masked_rows):
            (scores + row * slab).store(
                select(pair.mask.is_visible(pair.first_key + row), (scores + row * slab).load(slab), -math.inf)
            )
    old_max = maxima.load(slab)
    new_max = Variable(old_max)
    block_sum = Variable(old_max.type(0))
    for row, count in emit_tiled_loop(stop - start, (4, 1)):
        for r in range(count):
            new_max.value = maximum((scores + (start + row + r) * slab).load(slab), new_max.value)
    for row, count in emit_tiled_loop(stop - start, (2, 1)):
        address = scores + (start + row) * slab
        weights = simd.exp2_nonpositive(target, address.load(count * slab) - new_max.value[[*range(slab)] * count])
        address.store(weights)
        for r in range(count):
            block_sum.value += weights[r * slab : (r + 1) * slab]
    correction = simd.exp2_nonpositive(target, old_max - new_max.value)
    maxima.store(new_max.value)
    sums.store(target.fma(sums.load(slab), correction, block_sum.value))
    return correction


def compute_attention(
    target: simd.Target,
    item: WorkItem,
    config: HeadConfig,
    *,
    inputs: AttentionInputs,
    backward_inputs: tuple[()],
    out: Pointer,
) -> None:
    """The forward pass. `out` is the outputs [token][head][channel], then their base-2 logsumexp [token][head]."""
    workspace = _Workspace(target, config, item.scratch.cast(out.element))
    slab = workspace.slab_width
    resident = _get_resident_tokens(item, inputs.head_count)
    queries = workspace.load_resident(inputs.q, resident, config.scale * _LOG2_E)
    outputs = workspace.allocate_zeros(resident)
    maxima = workspace.allocate_buffer(config.max_resident_tokens)
    sums = workspace.allocate_buffer(config.max_resident_tokens)
    for token in emit_loop(0, resident.length, slab):
        (maxima + token).store(workspace.vector_type(_INITIAL_MAX))
        (sums + token).store(workspace.vector_type(0))
    for pair in _emit_block_loop(workspace, config, inputs, resident):
        scores = workspace.compute_dots(pair.keys, workspace.get_slab(queries, pair.token), pair.start, pair.stop)
        correction = _update_softmax(target, scores, pair, maxima + pair.token, sums + pair.token)
        output_slab = workspace.get_slab(outputs, pair.token)
        workspace.accumulate_rows(output_slab, pair.values, scores, pair.start, pair.stop, correction)
    for token in emit_loop(0, resident.length, slab):  # `maxima` becomes the logsumexp, and `sums` their reciprocals.
        total = (sums + token).load(slab)
        total = select(total.equals(0), 1, total)  # A fully masked query gives zeros.
        (maxima + token).store((maxima + token).load(slab) + simd.log(target, total) * _LOG2_E)
        (sums + token).store(1 / total)
    workspace.store_resident(outputs, out, resident, sums)
    for row in emit_loop(resident.length):
        out[inputs.query_count * inputs.head_count * config.head_size + resident.get_flat_index(row)] = maxima[row]


def _backpropagate_softmax(
    target: simd.Target, scores: Pointer, gradients: Pointer, is_visible: Value, logsumexp: Value, delta: Value
) -> None:
    """Replace one row of `scores` by its weights, and the weights' `gradients` by the scores' gradients.

    `delta` is the dot product of a query's output with the gradient of that output.
    """
    lanes = is_visible.type.lanes
    weights = select(is_visible, simd.exp2_nonpositive(target, scores.load(lanes) - logsumexp), 0)
    scores.store(weights)
    gradients.store(weights * (gradients.load(lanes) - delta))


def compute_query_gradient(
    target: simd.Target,
    item: WorkItem,
    config: HeadConfig,
    *,
    inputs: AttentionInputs,
    backward_inputs: tuple[Pointer, ...],
    out: Pointer,
) -> None:
    """Compute the queries' gradient. `backward_inputs` are the output's gradient, the logsumexp and the deltas."""
    output_gradient, *row_stats = backward_inputs
    workspace = _Workspace(target, config, item.scratch.cast(out.element))
    slab = workspace.slab_width
    resident = _get_resident_tokens(item, inputs.head_count)
    queries = workspace.load_resident(inputs.q, resident, config.scale * _LOG2_E)
    dy = workspace.load_resident(output_gradient, resident)
    dq = workspace.allocate_zeros(resident)
    logsumexps = workspace.allocate_buffer(config.max_resident_tokens)
    deltas = workspace.allocate_buffer(config.max_resident_tokens)
    for row in emit_loop((resident.length + slab - 1) // slab * slab):
        logsumexps[row], deltas[row] = (array[resident.get_flat_index(row)] for array in row_stats)
    for token, mask, first_key, keys, values, start, stop in _emit_block_loop(workspace, config, inputs, resident):
        scores = workspace.compute_dots(keys, workspace.get_slab(queries, token), start, stop)
        gradients = workspace.compute_dots(values, workspace.get_slab(dy, token), start, stop)
        logsumexp = (logsumexps + token).load(slab)
        delta = (deltas + token).load(slab)
        for row in emit_loop(start, stop):
            _backpropagate_softmax(
                target, scores + row * slab, gradients + row * slab, mask.is_visible(first_key + row), logsumexp, delta
            )
        workspace.accumulate_rows(workspace.get_slab(dq, token), keys, gradients, start, stop)
    workspace.store_resident(dq, out, resident, config.scale)


def _find_attending_queries(
    inputs: AttentionInputs, first_query: Value, query_count: Value, first_key: Value, key_count: Value | int
) -> tuple[Value, Value]:
    """Return the range, relative to `first_query`, that covers the queries that attend to any of the keys."""
    lanes = 16
    start = Variable((i32 * lanes)(_INT32_MAX))
    stop = Variable((i32 * lanes)(0))
    for row in emit_loop(0, query_count, lanes):
        mask = _AttentionMask(inputs, first_query + row, lanes)
        rows = (i32 * lanes)(range(lanes)) + row.to(i32)
        attends = (
            make_lane_mask(query_count - row, lanes)
            & (mask.starts < (first_key + key_count).to(i32))
            & (mask.stops > first_key.to(i32))
        )
        new_start = minimum(start.value, select(attends, rows, _INT32_MAX))
        new_stop = select(attends, rows + 1, stop.value)
        start.value = new_start
        stop.value = new_stop
    return start.value.reduce_lanes(minimum).to(i64), stop.value.max().to(i64)


def compute_key_value_gradients(
    target: simd.Target,
    item: WorkItem,
    config: HeadConfig,
    *,
    inputs: AttentionInputs,
    backward_inputs: tuple[Pointer, ...],
    out: Pointer,
) -> None:
    """Write the keys' gradient to `out`, then the values'. Here the keys are resident and the queries are streamed."""
    output_gradient, *row_stats = backward_inputs
    workspace = _Workspace(target, config, item.scratch.cast(out.element))
    slab = workspace.slab_width
    resident = _get_resident_tokens(item, inputs.kv_head_count)
    keys = workspace.load_resident(inputs.k, resident)
    values = workspace.load_resident(inputs.v, resident)
    dk = workspace.allocate_zeros(resident)
    dv = workspace.allocate_zeros(resident)
    group_size = inputs.head_count // inputs.kv_head_count
    logsumexps = workspace.allocate_buffer(config.max_resident_tokens)
    deltas = workspace.allocate_buffer(config.max_resident_tokens)

    def accumulate_block(streamed: _TokenRange) -> None:
        queries, dy = workspace.load_blocks(
            (inputs.q, output_gradient), streamed, lambda q, dy: (q * (config.scale * _LOG2_E), dy)
        )
        for row in emit_loop(streamed.length):
            logsumexps[row], deltas[row] = (array[streamed.get_flat_index(row)] for array in row_stats)
        for token in emit_loop(0, resident.length, slab):
            start, stop = _find_attending_queries(inputs, streamed.first, streamed.length, resident.first + token, slab)
            with emit_if(start < stop):
                scores = workspace.compute_dots(queries, workspace.get_slab(keys, token), start, stop)
                gradients = workspace.compute_dots(dy, workspace.get_slab(values, token), start, stop)
                key_indices = (i32 * slab)(range(slab)) + (resident.first + token).to(i32)
                for row in emit_loop(start, stop):
                    query = streamed.first + row
                    offset = row * slab
                    is_visible = (key_indices >= inputs.starts[query]) & (key_indices < inputs.stops[query])
                    is_visible = _apply_key_mask(inputs, is_visible, query, resident.first + token)
                    _backpropagate_softmax(
                        target, scores + offset, gradients + offset, is_visible, logsumexps[row], deltas[row]
                    )
                workspace.accumulate_rows(workspace.get_slab(dv, token), dy, scores, start, stop)
                workspace.accumulate_rows(workspace.get_slab(dk, token), queries, gradients, start, stop)

    for block_start in emit_loop(0, inputs.query_count, config.block_tokens):
        start, stop = _find_attending_queries(
            inputs, block_start, i64(config.block_tokens), resident.first, resident.length
        )
        for head in emit_loop(resident.head * group_size, select(start < stop, (resident.head + 1) * group_size, 0)):
            accumulate_block(
                _TokenRange(first=block_start + start, length=stop - start, head=head, head_count=inputs.head_count)
            )
    workspace.store_resident(dk, out, resident, 1 / _LOG2_E)  # The queries were already multiplied by the scale.
    workspace.store_resident(dv, out + inputs.key_count * inputs.kv_head_count * config.head_size, resident, 1)


KERNELS: dict[str, Callable[..., None]] = {  # by op name
    "attention_forward": compute_attention,
    "attention_query_gradient": compute_query_gradient,
    "attention_key_gradient": compute_key_value_gradients,
}
KERNELS |= {f"masked_{name}": kernel for name, kernel in KERNELS.items()}
