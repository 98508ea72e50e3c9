"""The gradient of a quantized matmul with respect to its input, in int16, at twice the throughput of float32.

In dY · W the weights' scales vary along the reduction axis, so their codes cannot be used directly. Each DEPTH_BLOCK
rows of a column of W are decoded and requantized to 12 bits, and each DEPTH_BLOCK columns of a row of dY to 13 bits.
Their dot product then just fits an int32. That is 16 times more precise than the forward pass quantizes its input.
"""

from dataclasses import replace

from ropewalk.backends.compiler.ir_builder import (
    Pointer,
    Value,
    emit_loop,
    emit_tiled_loop,
    f32,
    i16,
    i32,
    make_lane_mask,
    maximum,
    minimum,
    select,
)
from ropewalk.backends.cpu import simd
from ropewalk.backends.cpu.kernel_call import KernelCall, WorkItem
from ropewalk.backends.cpu.kernels.matmul import (
    COLUMN_GROUP,
    DEPTH_BLOCK,
    MAX_INT16_BLOCK_ROWS,
    MatmulSizes,
    StridedMatrix,
    build_matmul_call,
)
from ropewalk.backends.cpu.kernels.register_tiles import (
    MAX_TILE_ROWS,
    get_slab_width,
    make_zero_tile,
    multiply_tile,
    transpose_square,
)
from ropewalk.backends.cpu.weight_layout import STEP_COLUMNS, Band, PanelBuffers, StepReader, WeightLayout
from ropewalk.backends.graph import Node

_MAX_WEIGHT_CODE = 2047
_MAX_GRADIENT_CODE = 4095
MAX_BLOCK_COLUMNS = 1024
_WORD_COUNT = DEPTH_BLOCK // 2  # A 32-bit word holds two int16 codes that are adjacent along the reduction axis.
_LINE_STRIDE = _WORD_COUNT + 16  # words; padded so that lines do not all map to one cache set


def build_backward_call(node: Node, thread_count: int) -> KernelCall:
    """Return the call for dY · W. It partitions its work like the float matmul, whose scratch is large enough."""
    call = build_matmul_call(node, thread_count, max_block_shape=(MAX_INT16_BLOCK_ROWS, MAX_BLOCK_COLUMNS))
    _, weight_layout = call.constants
    return replace(call, kernel=compute_input_gradient, profile_name="word_product", constants=(weight_layout,))


def _quantize_line(source: Pointer, count: Value, max_code: int, words: Pointer) -> Value:
    """Quantize `count` floats to DEPTH_BLOCK int16 codes at `words`, padded with zeros. Return their scale."""
    vectors = [
        (source + offset).load(STEP_COLUMNS, make_lane_mask(count - offset, STEP_COLUMNS))
        for offset in range(0, DEPTH_BLOCK, STEP_COLUMNS)
    ]
    lane_maxima = abs(vectors[0]).view(i32)  # Compared as integers, a NaN is the maximum and propagates.
    for vector in vectors[1:]:
        lane_maxima = maximum(lane_maxima, abs(vector).view(i32))
    max_abs = lane_maxima.max().view(f32)
    inverse_scale = select(max_abs > 1e-34, max_code / max_abs, 0)
    for index, vector in enumerate(vectors):
        (words.cast(i16) + index * STEP_COLUMNS).store(simd.round_to_int(vector * inverse_scale)[1].to(i16))
    return max_abs / max_code


def compute_input_gradient(
    target: simd.Target,
    item: WorkItem,
    layout: WeightLayout,
    *,
    a: StridedMatrix,
    b: PanelBuffers,
    out: Pointer,
    batch_shape: tuple[()],
    sizes: MatmulSizes,
) -> None:
    """Compute the item's blocks of `out` = dY · W, where `a` is dY and `b` is W."""
    row_count, column_count, depth, block_height, block_width = sizes
    lanes = target.lanes
    slab = get_slab_width(target, 32)
    weight_codes = item.scratch.cast(i32)  # [slab of columns][word][column], for one COLUMN_GROUP
    gradient_codes = weight_codes + COLUMN_GROUP * _WORD_COUNT  # [row][word]
    step_codes = gradient_codes + MAX_INT16_BLOCK_ROWS * _LINE_STRIDE  # [column][word], for one step of columns
    step_weights = (step_codes + STEP_COLUMNS * _LINE_STRIDE).cast(f32)  # [column][2 * _LINE_STRIDE], for the same
    row_scales = step_weights + STEP_COLUMNS * 2 * _LINE_STRIDE
    column_scales = row_scales + MAX_INT16_BLOCK_ROWS

    def requantize_step(first_k: Value, k_count: Value, group_start: Value, column: Value) -> None:
        """Fill `weight_codes` and `column_scales` for the step that starts `column` columns into the group."""
        for k in emit_loop(0, k_count, lanes):
            band = Band(layout, b, (first_k + k) // layout.band_rows)
            step = (group_start + column) // STEP_COLUMNS
            for cache_line in band.plan_prefetches(step + 2, 0, with_fine_bits=True):
                cache_line.prefetch()
            decode_column = StepReader(target, band, step, k % layout.band_rows // lanes).make_column_decoder()
            for i in range(STEP_COLUMNS):
                (step_weights + i * 2 * _LINE_STRIDE + k).store(decode_column(i))
        for index in emit_loop(STEP_COLUMNS):
            column_scales[column + index] = _quantize_line(
                step_weights + index * 2 * _LINE_STRIDE, k_count, _MAX_WEIGHT_CODE, step_codes + index * _LINE_STRIDE
            )
        for first in emit_loop(column, column + STEP_COLUMNS, lanes):
            for word in emit_loop(0, _WORD_COUNT, lanes):
                square = [(step_codes + (first - column + i) * _LINE_STRIDE + word).load(lanes) for i in range(lanes)]
                for i, line in enumerate(transpose_square(square)):
                    (weight_codes + first // slab * _WORD_COUNT * slab + first % slab + (word + i) * slab).store(line)

    def accumulate_tile(result: Pointer, row: Value, height: int, column: Value, width: int, overwrite: Value) -> None:
        right = weight_codes + column // slab * _WORD_COUNT * slab + column % slab
        offsets = range(0, width, lanes)
        sums = multiply_tile(
            target.accumulate_int16_dot,
            make_zero_tile(target, i32, height, width),
            lambda r, k: (gradient_codes + row * _LINE_STRIDE + k)[r * _LINE_STRIDE],
            lambda k: [(right + k * slab + offset).load(lanes) for offset in offsets],
            0,
            _WORD_COUNT,
        )
        for r, totals in enumerate(sums):
            for offset, total in zip(offsets, totals, strict=True):
                address = result + (row + r) * column_count + column + offset
                scales = (column_scales + column + offset).load(lanes)
                scaled = total.to(f32) * scales
                address.store(target.fma(scaled, row_scales[row + r], select(overwrite, 0, address.load(lanes))))

    for first_row in emit_loop(item.start * block_height, item.stop * block_height, block_height):
        height = minimum(block_height, row_count - first_row)
        for first_k in emit_loop(0, depth, DEPTH_BLOCK):
            k_count = minimum(depth - first_k, DEPTH_BLOCK)
            for row in emit_loop(height):
                source = a.start + (first_row + row) * a.stride + first_k
                for offset in range(0, DEPTH_BLOCK, 16):
                    (source + 4 * a.stride + offset).prefetch()
                row_scales[row] = _quantize_line(
                    source, k_count, _MAX_GRADIENT_CODE, gradient_codes + row * _LINE_STRIDE
                )
            first_column = item.part_index * block_width
            stop_column = minimum((item.part_index + 1) * block_width, column_count)
            for group_start in emit_loop(first_column, stop_column, COLUMN_GROUP):
                width = minimum(column_count - group_start, COLUMN_GROUP)  # A quantized row is whole steps.
                for column in emit_loop(0, width, STEP_COLUMNS):
                    requantize_step(first_k, k_count, group_start, column)
                for column, tile_width in emit_tiled_loop(width, (slab, min(slab, STEP_COLUMNS))):
                    for row, tile_height in emit_tiled_loop(height, (MAX_TILE_ROWS, 2, 1)):
                        result = out + first_row * column_count + group_start
                        accumulate_tile(result, row, tile_height, column, tile_width, first_k.equals(0))
