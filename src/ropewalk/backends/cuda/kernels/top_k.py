"""Top-k selection, and the copy of the selected logits to the host.

An element's key is its value's bits in sort order above its inverted column, so keys are unique, and 0 is excluded.
One kernel finds the maximum key of each chunk of a row. Another takes the k-th largest of those as a threshold,
collects the few keys that reach it, and ranks them by counting.
"""

import math
from typing import Any, NamedTuple

from ropewalk.backends.compiler.ir_builder import (
    Pointer,
    Value,
    Variable,
    emit_if,
    emit_while,
    i32,
    i64,
    maximum,
    minimum,
    select,
    u32,
    u64,
)
from ropewalk.backends.cuda import ptx
from ropewalk.backends.cuda.kernel_call import Block, CallContext, KernelCall, make_scratch
from ropewalk.backends.graph import Node
from ropewalk.integer_math import ceil_div

_CHUNK_COLUMNS = 128
_MIN_CAPACITY = 512  # keys in shared memory
_EXPORT_COLUMNS = 4096  # per block
_UNROLL = 4


class TopKOperands(NamedTuple):
    source: Any
    filters: Any  # for each row, k and then optionally a bitmask of allowed columns
    filter_stride: Any
    chunk_keys: Any
    row_count: Any
    column_count: Any
    chunk_count: Any

    def load_chunk_keys(self, row: Value, chunk: Value) -> list[Value]:
        """Return the keys of the lane's columns of `chunk`."""
        keys = []
        for offset in range(0, _CHUNK_COLUMNS, ptx.WARP_THREADS):
            column = chunk * _CHUNK_COLUMNS + offset + ptx.get_lane()
            source = self.source + row.to(i64) * self.column_count.to(i64)
            value = minimum(source[ptx.clamp_below(column, self.column_count)], math.inf) + 0.0  # no NaN and no -0
            mask = self.filters[row * self.filter_stride + ptx.clamp_below(1 + column // 32, self.filter_stride)]
            is_allowed = self.filter_stride.equals(1) | (mask >> column % 32 & 1).not_equals(0)
            bits = value.view(u32) ^ ((value.view(i32) >> 31).view(u32) | 1 << 31)
            key = bits.to(u64) << 32 | (~column).view(u32).to(u64)
            keys.append(select(is_allowed & (column < self.column_count) & (value > -math.inf), key, 0))
        return keys


def build_top_k_calls(node: Node, context: CallContext) -> list[KernelCall]:
    source, filters = node.inputs
    rows, max_k = node.shape
    row_bound = context.get_bound(rows)
    chunk_count = ceil_div(source.shape[1], _CHUNK_COLUMNS)
    chunk_keys = make_scratch(row_bound * chunk_count, "u8")
    operands = TopKOperands(
        source, filters, math.prod(filters.shape[1:]), chunk_keys, rows, source.shape[1], chunk_count
    )
    if chunk_count * _CHUNK_COLUMNS <= _MIN_CAPACITY:
        return [
            KernelCall(
                rank_short_row, row_bound, (), {"operands": operands, "out": node, "max_k": max_k}, 8 * _MIN_CAPACITY
            )
        ]
    capacity = max(_MIN_CAPACITY, 2 * max_k)
    arguments = {"operands": operands, "out": node, "max_k": max_k, "capacity": capacity}
    return [
        KernelCall(find_chunk_maxima, ceil_div(row_bound * chunk_count, ptx.BLOCK_WARPS), (), {"operands": operands}),
        KernelCall(select_top_k, row_bound, (), arguments, 8 * (capacity + 2), follows_previous_call=True),
    ]


def find_chunk_maxima(block: Block, *, operands: TopKOperands) -> None:
    warp = block.get_global_warp()
    with emit_if(warp < operands.row_count * operands.chunk_count):
        max_key = u64(0)
        for key in operands.load_chunk_keys(warp // operands.chunk_count, warp % operands.chunk_count):
            max_key = maximum(max_key, key)
        max_key = ptx.reduce_lanes(max_key, maximum)
        with emit_if(ptx.get_lane().equals(0)):
            operands.chunk_keys[warp] = max_key


def _count_larger(keys: Pointer, count: Value, key: Value) -> Value:
    rank = Variable(i32(0))
    for index in ptx.emit_range(0, count):
        rank.value += (keys[index] > key).to(i32)
    return rank.value


def rank_short_row(block: Block, *, operands: TopKOperands, out: Pointer, max_k: Value) -> None:
    """Like `select_top_k`, for a row whose keys all fit in shared memory, such as a router's scores."""
    row = block.number
    thread = ptx.get_thread_index()
    keys = ptx.get_shared_memory(u64)
    with emit_if(row < operands.row_count):
        k = operands.filters[row * operands.filter_stride]
        for index in ptx.emit_range(thread, max_k, ptx.BLOCK_THREADS):
            out[row * max_k + index] = -1
        chunk = thread // ptx.WARP_THREADS
        with emit_if(chunk < operands.chunk_count):
            for part, key in enumerate(operands.load_chunk_keys(row, chunk)):
                keys[chunk * _CHUNK_COLUMNS + part * ptx.WARP_THREADS + ptx.get_lane()] = key
        ptx.synchronize_block()
        for column in ptx.emit_range(thread, operands.column_count, ptx.BLOCK_THREADS):
            rank = _count_larger(keys, operands.column_count, keys[column])
            with emit_if((rank < k) & (k <= max_k) & (keys[column] > 0)):
                out[row * max_k + rank] = column


def select_top_k(block: Block, *, operands: TopKOperands, out: Pointer, max_k: Value, capacity: Value) -> None:
    """Write the columns of one row's k largest allowed values in descending order, padded with -1 to `max_k`."""
    row = block.number
    thread = ptx.get_thread_index()
    threshold = ptx.get_shared_memory(u64)
    counter = (threshold + 1).cast(i32)
    keys = threshold + 2

    def raise_threshold(key_count: Value) -> None:
        """Set the threshold to the k-th largest of `keys`, if there are k."""
        for index in ptx.emit_range(thread, key_count, ptx.BLOCK_THREADS):
            key = keys[index]
            with emit_if(_count_larger(keys, key_count, key).equals(k - 1) & (key > 0)):
                threshold[0] = key

    with emit_if(row < operands.row_count):
        k = operands.filters[row * operands.filter_stride]
        chunk_keys = operands.chunk_keys + row * operands.chunk_count
        count = Variable(i32(0))
        with emit_if((k > 0) & (k <= max_k)):
            max_key = Variable(u64(0))
            for start in ptx.emit_range(thread, operands.chunk_count, _UNROLL * ptx.BLOCK_THREADS):
                for offset in range(0, _UNROLL * ptx.BLOCK_THREADS, ptx.BLOCK_THREADS):
                    chunk = select(start + offset < operands.chunk_count, start + offset, start)
                    max_key.value = maximum(max_key.value, chunk_keys[chunk])
            keys[thread] = max_key.value
            with emit_if(thread.equals(0)):
                threshold[0] = 1
            ptx.synchronize_block()
            key_count = Variable(i32(ptx.BLOCK_THREADS))
            count.value = capacity + 1
            with emit_while(lambda: count.value > capacity):  # an overflow repeats this with a higher threshold
                raise_threshold(key_count.value)
                with emit_if(thread.equals(0)):
                    counter[0] = 0
                ptx.synchronize_block()
                _collect_keys(operands, row, threshold[0], keys, counter, capacity)
                ptx.synchronize_block()
                count.value = counter[0]
                key_count.value = capacity
                ptx.synchronize_block()
        columns = out + row * max_k
        for index in ptx.emit_range(thread, count.value, ptx.BLOCK_THREADS):
            rank = _count_larger(keys, count.value, keys[index])
            with emit_if(rank < k):
                columns[rank] = ~keys[index].to(i32)
        for index in ptx.emit_range(maximum(minimum(count.value, k), 0) + thread, max_k, ptx.BLOCK_THREADS):
            columns[index] = -1


def _collect_keys(
    operands: TopKOperands, row: Value, threshold: Value, keys: Pointer, counter: Pointer, capacity: Value
) -> None:
    """Append the row's keys that reach `threshold` to `keys`, in any order, and count even those that do not fit."""
    chunk_keys = operands.chunk_keys + row * operands.chunk_count
    for first_chunk in ptx.emit_range(ptx.get_warp() * ptx.WARP_THREADS, operands.chunk_count, ptx.BLOCK_THREADS):
        chunk = first_chunk + ptx.get_lane()
        max_key = chunk_keys[ptx.clamp_below(chunk, operands.chunk_count)]
        votes = Variable(ptx.collect_votes((chunk < operands.chunk_count) & (max_key >= threshold)))
        with emit_while(lambda: votes.value.not_equals(0)):  # noqa: B023
            bit = ptx.find_highest_bit(votes.value)
            votes.value ^= u32(1) << bit.view(u32)
            for key in operands.load_chunk_keys(row, first_chunk + bit):
                with emit_if(key >= threshold):
                    index = ptx.increment_shared(counter)
                    with emit_if(index < capacity):
                        keys[index] = key


def build_retain_calls(node: Node, context: CallContext) -> list[KernelCall]:
    source, columns = node.inputs
    part_count = ceil_div(node.shape[1], _EXPORT_COLUMNS)
    arguments = {
        "source": source,
        "columns": columns,
        "out": node,
        "sizes": (*node.shape, columns.shape[1], part_count),
    }
    return [KernelCall(copy_selected_columns, context.get_bound(node.shape[0]) * part_count, (), arguments)]


def copy_selected_columns(
    block: Block, *, source: Pointer, columns: Pointer, out: Pointer, sizes: tuple[Value, ...]
) -> None:
    """Copy a row's selected columns, or one part of the whole row if none is selected."""
    row_count, column_count, max_k, part_count = sizes
    row = block.number // part_count
    first_column = block.number % part_count * _EXPORT_COLUMNS
    thread = ptx.get_thread_index()
    with emit_if(row < row_count):
        selected = columns + row * max_k
        source_row, out_row = (array + row.to(i64) * column_count.to(i64) for array in (source, out))
        with emit_if(selected[0] < 0):
            stop = minimum(first_column + _EXPORT_COLUMNS, column_count)
            for column in ptx.emit_range(first_column + thread, stop, ptx.BLOCK_THREADS):
                out_row[column] = source_row[column]
        with emit_if(first_column.equals(0)):
            for index in ptx.emit_range(thread, max_k, ptx.BLOCK_THREADS):
                column = selected[index]
                with emit_if((column >= 0) & (column < column_count)):
                    out_row[column] = source_row[column]
