"""The matmul of two float arrays, either of which may be transposed, or of a float array and stored weights.

A work item is a block of the result. It iterates over the reduction axis DEPTH_BLOCK terms at a time, and packs its
part of the right operand into slabs (see `register_tiles`) that stay in the cache. A chunk of rows of the left operand
is then multiplied by all those columns while the next chunk is prefetched, so the left operand is copied only if it is
transposed. Each DEPTH_BLOCK terms are summed in order, and so are those sums.
"""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ropewalk.backends.compiler import views
from ropewalk.backends.compiler.ir_builder import (
    Index,
    Pointer,
    Value,
    Variable,
    emit_if_else,
    emit_loop,
    emit_tiled_loop,
    emit_vector_loop,
    i64,
    make_lane_mask,
    maximum,
    minimum,
    select,
)
from ropewalk.backends.cpu.kernel_call import KernelCall, WorkGrid, WorkItem
from ropewalk.backends.cpu.kernels.register_tiles import (
    MAX_TILE_ROWS,
    get_lane_count,
    get_slab_width,
    multiply_tile,
    transpose_square,
)
from ropewalk.backends.cpu.memory import CACHE_LINE_BYTES, round_up
from ropewalk.backends.cpu.simd import Target
from ropewalk.backends.cpu.weight_layout import STEP_COLUMNS, Band, PanelBuffers, StepReader, WeightLayout
from ropewalk.backends.graph import Node
from ropewalk.integer_math import ceil_div

DEPTH_BLOCK = 256
COLUMN_GROUP = 64  # A block's width is a multiple of this, and this is a multiple of every target's slab width.
MAX_INT16_BLOCK_ROWS = 528  # in the int16 backward kernel, which copies all rows of a block
# The largest block of a float matmul. Its packed right operand fills half of the L2 cache.
_MAX_BLOCK_ROWS = 1056
_MAX_BLOCK_ROW_BYTES = 1024
_CHUNK_ROWS = 48  # whole tiles, and whole vectors on every target
_LINE_PADDING = 16  # elements after each copied line, so that lines do not all map to one cache set
_MIN_ITEM_MULTIPLICATIONS = 1 << 18
_PREFETCH_LINES = 8  # how far a copy prefetches ahead

type AddressFunction = Callable[[Index, Index], Pointer]  # from a row and a column to their address in a copy


class Submatrix(NamedTuple):
    """A rectangle of a matrix: `line_count` lines of `line_length` contiguous elements, `stride` elements apart."""

    start: Pointer
    stride: Value
    line_count: Value
    line_length: Value

    def copy_lines(self, lanes: int, get_address: AddressFunction) -> None:
        """Copy each line to a row, padded to whole vectors."""
        for line in emit_loop(self.line_count):
            source = self.start + line * self.stride
            for offset, mask in emit_vector_loop(self.line_length, lanes):
                (source + _PREFETCH_LINES * self.stride + offset).prefetch()
                get_address(line, offset).store((source + offset).load(lanes, mask))

    def copy_transposed(self, lanes: int, get_address: AddressFunction) -> None:
        """Copy each line to a column, padded to whole vectors in both directions."""
        for line in emit_loop(0, self.line_count, lanes):
            sources = [self.start + minimum(line + i, self.line_count - 1) * self.stride for i in range(lanes)]
            for offset, mask in emit_vector_loop(self.line_length, lanes):
                for source in sources:
                    (source + lanes * self.stride + offset).prefetch(level=2)
                square = [(source + offset).load(lanes, mask) for source in sources]
                for i, vector in enumerate(transpose_square(square)):
                    get_address(offset + i, line).store(vector)


class _SubmatrixPrefetcher:
    """Spreads the prefetches of a submatrix over `call_count` calls, so that memory reads overlap with computation."""

    def __init__(self, submatrix: Submatrix, call_count: Value) -> None:
        self._submatrix = submatrix
        self._next_line = Variable(0)
        self._line_count = select((submatrix.line_length > 0) & (submatrix.line_count > 0), submatrix.line_count, 0)
        self._lines_per_call = (self._line_count + maximum(call_count, 1) - 1) // maximum(call_count, 1)

    def emit_prefetches(self) -> None:
        start, stride, _, line_length = self._submatrix
        cache_line_elements = CACHE_LINE_BYTES * 8 // start.element.bits
        first_line = self._next_line.value
        stop_line = minimum(self._next_line.value + self._lines_per_call, self._line_count)
        for line in emit_loop(first_line, stop_line):
            for offset in emit_loop(0, line_length + cache_line_elements - 1, cache_line_elements):
                (start + line * stride + minimum(offset, line_length - 1)).prefetch(level=2)
        self._next_line.value += self._lines_per_call


class StridedMatrix(NamedTuple):
    """The kernel arguments for a batch of matrices whose lines (rows, or columns if transposed) are `stride` apart."""

    start: Any
    stride: Any
    batch_strides: tuple[Any, ...]

    def get_submatrix(
        self, coordinates: list[Value], is_transposed: bool, rows: tuple[Value, Value], columns: tuple[Value, Value]
    ) -> Submatrix:
        """Return a rectangle of the matrix at batch `coordinates`. `rows` and `columns` are each (first, count)."""
        first_line, line_count = columns if is_transposed else rows
        offset, line_length = rows if is_transposed else columns
        batch_offsets = (index * stride for index, stride in zip(coordinates, self.batch_strides, strict=True))
        start = sum(batch_offsets, self.start + first_line * self.stride + offset)
        return Submatrix(start=start, stride=self.stride, line_count=line_count, line_length=line_length)


class MatmulSizes(NamedTuple):
    """The kernel arguments for the sizes of [row_count, depth] times [depth, column_count], and of a result block."""

    row_count: Any
    column_count: Any
    depth: Any
    block_height: Any
    block_width: Any


def has_contiguous_axis(operand: Node) -> bool:
    """Return whether the rows or the columns of `operand` are contiguous. Any other operand must be copied first."""
    return bool({0, 1} & {*views.get_strides(operand)[-2:]})


def describe_operand(operand: Node, batch_shape: tuple[int, ...]) -> tuple[bool, StridedMatrix]:
    """Return whether `operand` is transposed, and its kernel arguments broadcast to `batch_shape`."""
    *batch_strides, row_stride, column_stride = views.get_strides(operand)
    is_transposed = column_stride not in (0, 1)
    return is_transposed, StridedMatrix(
        start=operand,
        stride=column_stride if is_transposed else row_stride,
        batch_strides=(0,) * (len(batch_shape) - len(batch_strides)) + tuple(batch_strides),
    )


def _choose_block_shape(
    matrix_count: int,
    row_count: int,
    column_count: int,
    max_block_shape: tuple[int, int],
    thread_count: int,
    max_item_count: int,
) -> tuple[int, int]:
    """Return the (height, width) of the fewest blocks that divide evenly among the threads.

    Fewer is faster, since each block reads its own operands. Splitting stops at `max_item_count` blocks.
    """
    row_splits = max(1, ceil_div(row_count, max_block_shape[0]))
    column_splits = max(1, ceil_div(column_count, max_block_shape[1]))
    while True:
        height = round_up(max(1, ceil_div(row_count, row_splits)), MAX_TILE_ROWS)
        width = round_up(max(1, ceil_div(column_count, column_splits)), COLUMN_GROUP)
        item_count = matrix_count * ceil_div(row_count, height) * ceil_div(column_count, width)
        if item_count % thread_count == 0 or matrix_count * row_splits * column_splits >= max_item_count:
            return height, width
        if height > width or width < 2 * COLUMN_GROUP:
            row_splits += 1
        else:
            column_splits += 1


def get_max_block_width(dtype: np.dtype) -> int:
    return _MAX_BLOCK_ROW_BYTES // dtype.itemsize


def get_scratch_bytes(dtype: np.dtype) -> int:
    return dtype.itemsize * (MAX_INT16_BLOCK_ROWS + _LINE_PADDING) * (DEPTH_BLOCK + _LINE_PADDING)


def build_matmul_call(node: Node, thread_count: int, max_block_shape: tuple[int, int] | None = None) -> KernelCall:
    """Return the call for the matmul `node`, in blocks of up to `max_block_shape` that suit `thread_count` threads."""
    left, right = node.inputs
    batch_shape = node.shape[:-2]
    row_count, column_count = node.shape[-2:]
    depth = left.shape[-1]
    left_transposed, a = describe_operand(left, batch_shape)
    if right.op.name == "stored":
        right_format, b = right.data.layout, right.data.matrix
        right_bytes = right.data.nbytes
    else:
        right_format, b = describe_operand(right, batch_shape)
        right_bytes = right.nbytes

    matrix_count = prod(batch_shape)
    multiplication_count = matrix_count * row_count * column_count * depth
    max_item_count = max(1, multiplication_count // _MIN_ITEM_MULTIPLICATIONS)
    block_height, block_width = _choose_block_shape(
        matrix_count,
        row_count,
        column_count,
        max_block_shape or (_MAX_BLOCK_ROWS, get_max_block_width(node.dtype)),
        thread_count,
        min(4 * thread_count, max_item_count),
    )
    row_block_count = matrix_count * ceil_div(row_count, block_height)
    sizes = MatmulSizes(
        row_count=row_count, column_count=column_count, depth=depth, block_height=block_height, block_width=block_width
    )
    return KernelCall(
        kernel=compute_matmul,
        profile_name="matmul",
        grid=WorkGrid(
            row_block_count,
            units_per_item=max(1, row_block_count // max_item_count),
            part_count=ceil_div(column_count, block_width),
        ),
        constants=(left_transposed, right_format),
        arguments={"a": a, "b": b, "out": node, "batch_shape": batch_shape, "sizes": sizes},
        scratch_bytes=get_scratch_bytes(node.dtype),
        label=f"{row_count}x{depth}x{column_count}",
        cost=lambda _: (right_bytes + left.nbytes + node.nbytes, 2 * multiplication_count),
    )


def compute_matmul(
    target: Target,
    item: WorkItem,
    left_transposed: bool,
    right_format: bool | WeightLayout,
    *,
    a: StridedMatrix,
    b: Any,
    out: Pointer,
    batch_shape: tuple[Value, ...],
    sizes: MatmulSizes,
) -> None:
    """Compute the item's blocks of `out` = `a` · `b`.

    `right_format` is the layout of `b` if it is a stored matrix, and otherwise whether `b` is transposed.
    """
    row_count, column_count, depth, block_height, block_width = sizes
    lanes = get_lane_count(target, out.element.bits)
    slab = get_slab_width(target, out.element.bits)
    # The columns are divided evenly among the blocks, in multiples of `alignment`.
    alignment = max(slab, STEP_COLUMNS) if isinstance(right_format, WeightLayout) else slab
    aligned_count = (column_count + alignment - 1) // alignment
    column_splits = (column_count + block_width - 1) // block_width
    first_column = aligned_count * item.part_index // column_splits * alignment
    width = minimum(aligned_count * (item.part_index + 1) // column_splits * alignment, column_count) - first_column
    packed_right = item.scratch.cast(out.element)  # [slab of columns][k][column]
    packed_left = packed_right + DEPTH_BLOCK * block_width  # [row of a chunk][k]

    def get_right_address(k: Index, column: Index) -> Pointer:
        return packed_right + (column // slab * DEPTH_BLOCK * slab + column % slab + k * slab)

    def get_k_range(first_k: Value) -> tuple[Value, Value]:
        return first_k, minimum(depth - first_k, DEPTH_BLOCK)

    def multiply_chunk(chunk: Submatrix, result: Pointer, next_chunk: Submatrix, accumulate: Value) -> None:
        left, stride, height, k_count = chunk
        if left_transposed:
            left = packed_left
            stride = i64(DEPTH_BLOCK + _LINE_PADDING)
            height, k_count = k_count, height
            chunk.copy_transposed(lanes, lambda row, k: packed_left + row * stride + k)
        prefetcher = _SubmatrixPrefetcher(next_chunk, height // MAX_TILE_ROWS * (width // slab))
        for row, tile_height in emit_tiled_loop(height, (MAX_TILE_ROWS, 4, 2, 1)):
            left_rows = [left + (row + r) * stride for r in range(tile_height)]
            for column, tile_width in emit_tiled_loop((width + lanes - 1) // lanes * lanes, (slab, lanes)):
                prefetcher.emit_prefetches()
                sums = _compute_tile(target, left_rows, get_right_address(0, column), tile_width, k_count)
                _store_tile(sums, result + row * column_count + column, column_count, width - column, accumulate)

    for block in emit_loop(item.start, item.stop):
        matrix_index = block // ((row_count + block_height - 1) // block_height)
        first_row = block % ((row_count + block_height - 1) // block_height) * block_height
        result = out + matrix_index * row_count * column_count + first_column
        stop_row = minimum(first_row + block_height, row_count)
        coordinates: list[Value] = []
        for extent in reversed(batch_shape):
            coordinates.insert(0, matrix_index % extent)
            matrix_index //= extent
        for first_k in emit_loop(0, maximum(depth, 1), DEPTH_BLOCK):
            if isinstance(right_format, WeightLayout):
                _decode_weights(target, right_format, b, get_right_address, *get_k_range(first_k), first_column, width)
            else:
                right = b.get_submatrix(coordinates, right_format, get_k_range(first_k), (first_column, width))
                (right.copy_transposed if right_format else right.copy_lines)(lanes, get_right_address)
            for row in emit_loop(first_row, stop_row, _CHUNK_ROWS):
                is_last = row + _CHUNK_ROWS >= stop_row
                next_row = select(is_last, first_row, row + _CHUNK_ROWS)
                next_k = select(is_last, first_k + DEPTH_BLOCK, first_k)
                chunk, next_chunk = (
                    a.get_submatrix(
                        coordinates, left_transposed, (start, minimum(stop_row - start, _CHUNK_ROWS)), get_k_range(k)
                    )
                    for start, k in ((row, first_k), (next_row, next_k))
                )
                multiply_chunk(chunk, result + row * column_count, next_chunk, first_k > 0)


def _compute_tile(target: Target, left_rows: list[Pointer], right: Pointer, width: int, depth: Value) -> list[Value]:
    """Return, for each of `left_rows`, its `width` dot products with the columns of the slab `right`."""
    slab = get_slab_width(target, right.element.bits)
    zeros = [[(right.element * width)(0)]] * len(left_rows)
    sums = multiply_tile(
        target.fma, zeros, lambda row, k: left_rows[row][k], lambda k: [(right + k * slab).load(width)], 0, depth
    )
    return [total for (total,) in sums]


def _store_tile(sums: list[Value], result: Pointer, stride: Value, column_count: Value, accumulate: Value) -> None:
    """Store the first `column_count` columns of a tile at `result`, adding the previous contents if `accumulate`."""
    width = sums[0].type.lanes
    for is_full in emit_if_else(column_count >= width):
        mask = None if is_full else make_lane_mask(column_count, width)
        for is_accumulating in emit_if_else(accumulate):
            for row, total in enumerate(sums):
                address = result + row * stride
                address.store(address.load(width, mask) + total if is_accumulating else total, mask)


def _decode_weights(
    target: Target,
    layout: WeightLayout,
    matrix: PanelBuffers,
    get_address: AddressFunction,
    first_k: Value,
    k_count: Value,
    first_column: Value,
    width: Value,
) -> None:
    """Decode a rectangle of stored weights into the packed right operand.

    The reduction is over the weights' rows, which are the lanes of their panels, so each square is transposed.
    """
    for k in emit_loop(0, k_count, layout.lanes):
        band = Band(layout, matrix, (first_k + k) // layout.band_rows)
        for column in emit_loop(0, width, STEP_COLUMNS):
            step = (first_column + column) // STEP_COLUMNS
            decode_column = StepReader(target, band, step, k % layout.band_rows // layout.lanes).make_column_decoder()
            for offset in range(0, STEP_COLUMNS, layout.lanes):
                square = [decode_column(offset + lane) for lane in range(layout.lanes)]
                for i, vector in enumerate(transpose_square(square)):
                    get_address(k + i, column + offset).store(vector)
