"""Matmuls of float arrays in their own precision. The order of each sum depends only on the inner dimension."""

import math
from operator import add
from typing import Any, NamedTuple

import numpy as np

from ropewalk.backends.compiler import views
from ropewalk.backends.compiler.ir_builder import Pointer, Value, Variable, emit_if, i64, select
from ropewalk.backends.cuda import ptx
from ropewalk.backends.cuda.kernel_call import Block, CallContext, KernelCall
from ropewalk.backends.graph import Node
from ropewalk.integer_math import ceil_div

_SIDE_THREADS = 16  # a block's threads form a square
_WARP_OUTPUTS = 4  # the tokens, and the rows, of a warp in `multiply_rows`
_UNROLL = 4


class MatmulTile(NamedTuple):
    thread_sizes: tuple[int, int]  # the rows and the columns of the result that a thread computes
    depth: int  # along the inner dimension
    is_inner_contiguous: tuple[bool, bool]

    def get_shared_stride(self, side: int) -> int:
        return _SIDE_THREADS * self.thread_sizes[side] + 4


class MatrixOperand(NamedTuple):
    start: Any
    batch_strides: tuple[Any, ...]
    outer_stride: Any
    inner_stride: Any
    outer_size: Any


def build_matmul_calls(node: Node, context: CallContext) -> list[KernelCall]:
    *batch_shape, row_count, column_count = node.shape
    operands = []
    for source, size, (outer_axis, inner_axis) in zip(node.inputs, node.shape[-2:], ((-2, -1), (-1, -2)), strict=True):
        strides = (0,) * (len(node.shape) - len(source.shape)) + views.get_strides(source)
        operands.append(MatrixOperand(source, strides[:-2], strides[outer_axis], strides[inner_axis], size))
    bounds = (context.get_bound(row_count), column_count)
    for limit in (4, 2, 1):  # the largest tile that fills the GPU
        rows, columns = (limit if bound > _SIDE_THREADS * limit // 2 else 1 for bound in bounds)
        tile_counts = (ceil_div(bounds[0], _SIDE_THREADS * rows), ceil_div(bounds[1], _SIDE_THREADS * columns))
        block_count = math.prod(batch_shape) * math.prod(tile_counts)
        if block_count >= context.target.multiprocessor_count:
            break
    inner_size = node.inputs[0].shape[-1]
    depth = 16 if inner_size <= 16 or rows * columns == 16 else 128 // max(rows, columns)
    tile = MatmulTile((rows, columns), depth, (operands[0].inner_stride == 1, operands[1].inner_stride == 1))
    arguments = {
        "operands": tuple(operands),
        "out": node,
        "batch_shape": tuple(batch_shape),
        "inner_size": inner_size,
        "tile_counts": tile_counts,
    }
    shared_bytes = depth * (tile.get_shared_stride(0) + tile.get_shared_stride(1)) * node.dtype.itemsize
    cost = (0, 2 * math.prod(batch_shape) * math.prod(bounds) * inner_size)
    return [KernelCall(multiply_tiles, block_count, (tile,), arguments, shared_bytes, cost=cost)]


def multiply_tiles(
    block: Block,
    tile: MatmulTile,
    *,
    operands: tuple[MatrixOperand, MatrixOperand],
    out: Pointer,
    batch_shape: tuple[Value, ...],
    inner_size: Value,
    tile_counts: tuple[Value, Value],
) -> None:
    """Compute one tile of `out`. Both operands pass through shared memory as [inner][outer]."""
    thread = ptx.get_thread_index()
    tile_indices = (block.number // tile_counts[1] % tile_counts[0], block.number % tile_counts[1])
    origins = [index * (_SIDE_THREADS * size) for index, size in zip(tile_indices, tile.thread_sizes, strict=True)]
    batch = block.number // (tile_counts[0] * tile_counts[1])
    starts = [operand.start for operand in operands]
    remainder = batch
    for axis in reversed(range(len(batch_shape))):
        coordinate = (remainder % batch_shape[axis]).to(i64)
        starts = [
            start + coordinate * operand.batch_strides[axis].to(i64)
            for start, operand in zip(starts, operands, strict=True)
        ]
        remainder //= batch_shape[axis]
    shared = [ptx.get_shared_memory(out.element) + side * tile.depth * tile.get_shared_stride(0) for side in (0, 1)]
    copies = []  # the side, and the outer and inner index within the tile, of each element that this thread copies
    for side in (0, 1):
        width = _SIDE_THREADS * tile.thread_sizes[side]
        for element in (thread + start for start in range(0, width * tile.depth, ptx.BLOCK_THREADS)):
            if tile.is_inner_contiguous[side]:
                copies.append((side, element // tile.depth, element % tile.depth))
            else:
                copies.append((side, element % width, element // width))

    def load_element(side: int, outer: Value, inner: Value) -> Value:
        operand = operands[side]
        offset = ptx.clamp_below(origins[side] + outer, operand.outer_size).to(i64) * operand.outer_stride.to(i64)
        value = starts[side][offset + select(inner < inner_size, inner, 0).to(i64) * operand.inner_stride.to(i64)]
        return select(inner < inner_size, value, 0)

    firsts = (thread // _SIDE_THREADS * tile.thread_sizes[0], thread % _SIDE_THREADS * tile.thread_sizes[1])
    sums = {index: Variable(out.element(0)) for index in np.ndindex(tile.thread_sizes)}
    with emit_if(origins[0] < operands[0].outer_size):
        pending = [Variable(load_element(*copy)) for copy in copies]
        for start in ptx.emit_range(0, inner_size, tile.depth):
            for (side, outer, inner), value in zip(copies, pending, strict=True):
                shared[side][inner * tile.get_shared_stride(side) + outer] = value.value
            ptx.synchronize_block()
            for (side, outer, inner), value in zip(copies, pending, strict=True):
                value.value = load_element(side, outer, start + tile.depth + inner)
            for first in ptx.emit_range(0, tile.depth, 16):
                for offset in range(16):
                    a, b = (
                        (
                            shared[side]
                            + (first * tile.get_shared_stride(side) + firsts[side])
                            + offset * tile.get_shared_stride(side)
                        ).load(size)
                        for side, size in enumerate(tile.thread_sizes)
                    )
                    for (row, column), total in sums.items():
                        total.value = ptx.fma(a[row], b[column], total.value)
            ptx.synchronize_block()
        row_count, column_count = (operand.outer_size for operand in operands)
        for (row_offset, column_offset), total in sums.items():
            out_row = origins[0] + firsts[0] + row_offset
            out_column = origins[1] + firsts[1] + column_offset
            with emit_if((out_row < row_count) & (out_column < column_count)):
                (out + (batch * row_count + out_row).to(i64) * column_count.to(i64))[out_column] = total.value


def build_row_product_calls(node: Node, context: CallContext) -> list[KernelCall]:
    """For `x @ matrix.T` with both row-major: float32 weights, and LoRA's down projection."""
    source, matrix = node.inputs
    tokens, row_count = node.shape
    tile_count = ceil_div(context.get_bound(tokens), _WARP_OUTPUTS) * ceil_div(row_count, _WARP_OUTPUTS)
    arguments = {"source": source, "matrix": matrix, "out": node, "sizes": (tokens, row_count, source.shape[1])}
    return [KernelCall(multiply_rows, ceil_div(tile_count, ptx.BLOCK_WARPS), (), arguments)]


def multiply_rows(block: Block, *, source: Pointer, matrix: Pointer, out: Pointer, sizes: tuple[Value, ...]) -> None:
    """Each warp computes the dot products of a few tokens with a few rows, with the columns divided among its lanes."""
    token_count, row_count, column_count = sizes
    row_tile_count = (row_count + _WARP_OUTPUTS - 1) // _WARP_OUTPUTS
    warp = block.get_global_warp()
    first_token = warp // row_tile_count * _WARP_OUTPUTS
    first_row = warp % row_tile_count * _WARP_OUTPUTS
    with emit_if(first_token < token_count):
        rows = [
            [
                array + ptx.clamp_below(first + index, count).to(i64) * column_count.to(i64)
                for index in range(_WARP_OUTPUTS)
            ]
            for array, first, count in ((source, first_token, token_count), (matrix, first_row, row_count))
        ]
        sums = {index: Variable(out.element(0)) for index in np.ndindex(_WARP_OUTPUTS, _WARP_OUTPUTS)}
        for start in ptx.emit_range(0, column_count, _UNROLL * ptx.WARP_THREADS):
            for column in (start + ptx.get_lane() + index * ptx.WARP_THREADS for index in range(_UNROLL)):
                a, b = (
                    [select(column < column_count, row[ptx.clamp_below(column, column_count)], 0) for row in side]
                    for side in rows
                )
                for (token, row), total in sums.items():
                    total.value = ptx.fma(a[token], b[row], total.value)
        for (token, row), total in sums.items():
            value = ptx.reduce_lanes(total.value, add)
            with emit_if(
                ptx.get_lane().equals(0) & (first_token + token < token_count) & (first_row + row < row_count)
            ):
                (out + (first_token + token).to(i64) * row_count.to(i64))[first_row + row] = value
