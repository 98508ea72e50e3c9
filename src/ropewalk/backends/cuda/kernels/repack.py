"""Kernels that write the weight layout, from a file's blocks or as a transpose, and that read rows back from it."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ropewalk.backends.compiler.ir_builder import Pointer, Value, clamp_index, emit_if, i32, i64, select, u8, u16, u32
from ropewalk.backends.cuda import ptx
from ropewalk.backends.cuda.activation_layout import STEP_COLUMNS, count_steps
from ropewalk.backends.cuda.kernel_call import Block, CallContext, KernelCall
from ropewalk.backends.cuda.weight_layout import (
    LANE_COLUMNS,
    PAIR_COUNT,
    PANEL_ROWS,
    TILE_ROWS,
    WeightLayout,
    locate_pair,
)
from ropewalk.backends.graph import Node
from ropewalk.formats.quant_types import BF16, Codes, QuantType
from ropewalk.integer_math import ceil_div

_TRANSPOSE_STRIDE = STEP_COLUMNS + 2  # of a panel's rows in shared memory, which avoids bank conflicts


def _list_codes(layout: WeightLayout) -> list[Codes]:
    weight_codes = [layout.type.codes] if isinstance(layout.type, QuantType) else []
    return weight_codes + [factor.codes for factor in layout.factors if factor.codes]


def build_location_table(layout: WeightLayout) -> NDArray[np.int32]:
    """Return the bit offset within a block of each plane of each code: the weights' and then the factors'."""
    locations = [
        plane.locate_bits(index)
        for codes in _list_codes(layout)
        for plane in codes.planes
        for index in range(codes.count)
    ]
    return np.array([8 * byte + shift for byte, shift in locations], np.int32)


def build_repack_call(
    layout: WeightLayout, blocks: Node, locations: Node, out: Node, shape: tuple[int, int]
) -> KernelCall:
    """Return the call that repacks the encoded rows `blocks`, of `shape`, into whole panels at `out`."""
    step_count = count_steps(shape[1])
    arguments = {"blocks": blocks, "locations": locations, "out": out, "shape": shape, "step_count": step_count}
    return KernelCall(repack, ceil_div(shape[0], PANEL_ROWS) * step_count, (layout,), arguments)


def repack(
    block: Block,
    layout: WeightLayout,
    *,
    blocks: Pointer,
    locations: Pointer,
    out: Pointer,
    shape: tuple[Value, Value],
    step_count: Value,
) -> None:
    """Write one step of one panel. Padding repeats the last row or column, and is multiplied by zeros."""
    row_count, column_count = shape
    element_type = layout.type
    lane = ptx.get_lane()
    step = block.number % step_count
    tile = block.number // step_count * ptx.BLOCK_WARPS + ptx.get_warp()
    first_column = step * STEP_COLUMNS + lane % 4 * LANE_COLUMNS
    row_bytes = (column_count // element_type.block_size * element_type.block_bytes).to(i64)
    rows = [
        blocks + ptx.clamp_below(tile * TILE_ROWS + lane // 4 + 8 * half, row_count).to(i64) * row_bytes
        for half in (0, 1)
    ]
    if isinstance(element_type, QuantType):
        first_column = select(first_column < column_count, first_column, 0)
        sources = [row + first_column // element_type.block_size * element_type.block_bytes for row in rows]
        words = _gather_block_words(layout, element_type, sources, locations, first_column % element_type.block_size)
    else:
        words = []
        for half, column in map(locate_pair, range(PAIR_COUNT)):
            low, high = (rows[half].cast(u16)[ptx.clamp_below(first_column + column + i, column_count)] for i in (0, 1))
            words.append(low.to(u32) | high.to(u32) << 16)
    _store_step(layout, layout.get_record(out, tile, step, step_count), step, words)


def _store_step(layout: WeightLayout, record: Pointer, step: Value, words: Sequence[Value]) -> None:
    start = 0
    for address, count in layout.locate_words(record, step, ptx.get_lane()):
        ptx.store_words(address, words[start : start + count])
        start += count


def _gather_block_words(
    layout: WeightLayout, quant_type: QuantType, sources: Sequence[Pointer], locations: Pointer, first_index: Value
) -> list[Value]:
    """Return a lane's words for the weights from `first_index` of the blocks `sources`, one for each row half."""
    all_codes = _list_codes(layout)
    table_starts = accumulate((len(codes.planes) * codes.count for codes in all_codes), initial=0)
    tables = {codes: locations + start for codes, start in zip(all_codes, table_starts, strict=False)}

    def read_plane(codes: Codes, plane_index: int, half: int, index: Value) -> Value:
        location = tables[codes][plane_index * codes.count + index].view(u32)
        return sources[half][location >> 3].to(u32) >> (location & 7) & (1 << codes.planes[plane_index].width) - 1

    words = []
    for plane_index, width in enumerate(layout.plane_widths):
        plane_words = [u32(0x80808080 * quant_type.codes.signed)] * (2 * width)
        for pair, element in np.ndindex(PAIR_COUNT, 2):
            half, column = locate_pair(pair)
            word_index, bit = divmod(pair * width, 16)
            code = read_plane(quant_type.codes, plane_index, half, first_index + column + element)
            plane_words[word_index] ^= code << bit + 16 * element
        words += plane_words
    for byte_index, (factor, group, half) in enumerate(layout.factor_bytes):
        assert factor.codes
        if byte_index % 4 == 0:
            words.append(u32(0))
        index = (first_index + group * LANE_COLUMNS // layout.group_count) * factor.codes.count // quant_type.block_size
        for plane_index, (_, shift) in enumerate(factor.codes.get_plane_shifts()):
            words[-1] |= read_plane(factor.codes, plane_index, half, index) << shift + byte_index % 4 * 8
    for factor in layout.half_factors:
        words.append(u32(0))
        for half, byte in np.ndindex(2, 2):
            words[-1] |= sources[half][(factor.half_offset or 0) + byte].to(u32) << 16 * half + 8 * byte
    return words


def build_transpose_calls(node: Node, _: CallContext) -> list[KernelCall]:
    matrix = node.inputs[0]
    step_counts = tuple(map(count_steps, matrix.shape))
    arguments = {"weights": matrix, "out": node, "step_counts": step_counts}
    shared_bytes = 2 * PANEL_ROWS * _TRANSPOSE_STRIDE
    return [
        KernelCall(transpose_weights, step_counts[0] * step_counts[1], (matrix.data.layout,), arguments, shared_bytes)
    ]


def transpose_weights(
    block: Block, layout: WeightLayout, *, weights: Pointer, out: Pointer, step_counts: tuple[Value, Value]
) -> None:
    """Write one step of one panel, transposed, in the BF16 layout. The values stay divided by `result_scale`."""
    panel_count, step_count = step_counts
    panel = block.number // step_count
    step = block.number % step_count
    lane = ptx.get_lane()
    warp = ptx.get_warp()
    first_row = warp * TILE_ROWS + lane // 4
    first_column = lane % 4 * LANE_COLUMNS
    shared = ptx.get_shared_memory(u16)
    words = layout.load_step(weights.cast(u8), panel * ptx.BLOCK_WARPS + warp, step, step_count, lane)
    for pair, word in enumerate(word for fragment in layout.decode_fragments(words) for word in fragment):
        half, column = locate_pair(pair)
        (shared + (first_row * _TRANSPOSE_STRIDE + first_column) + (8 * half * _TRANSPOSE_STRIDE + column)).cast(
            u32
        ).store(word)
    ptx.synchronize_block()
    transposed = []
    source = shared + (first_column * _TRANSPOSE_STRIDE + first_row)
    for half, column in map(locate_pair, range(PAIR_COUNT)):
        low, high = (source[(column + element) * _TRANSPOSE_STRIDE + 8 * half].to(u32) for element in (0, 1))
        transposed.append(low | high << 16)
    out_layout = WeightLayout(BF16)
    record = out_layout.get_record(out.cast(u8), step * ptx.BLOCK_WARPS + warp, panel, panel_count)
    _store_step(out_layout, record, panel, transposed)


def build_lookup_calls(node: Node, context: CallContext) -> list[KernelCall]:
    """For `lookup`, and for `dequantize`, which decodes every row."""
    matrix = node.inputs[0]
    step_count = count_steps(node.shape[1])
    arguments: dict[str, Any] = {
        "weights": matrix,
        "indices": node.inputs[1:] if node.op.name == "lookup" else (),
        "out": node,
        "index_count": node.shape[0],
        "shape": (matrix.shape[0], node.shape[1]),
        "step_count": step_count,
    }
    block_count = ceil_div(context.get_bound(node.shape[0]) * 4 * step_count, ptx.BLOCK_THREADS)
    return [KernelCall(look_up_rows, block_count, (matrix.data.layout,), arguments)]


def look_up_rows(
    block: Block,
    layout: WeightLayout,
    *,
    weights: Pointer,
    indices: tuple[Pointer, ...],
    out: Pointer,
    index_count: Value,
    shape: tuple[Value, Value],
    step_count: Value,
) -> None:
    """Decode 32 columns of one row in each thread."""
    row_count, column_count = shape
    thread = block.get_global_thread()
    out_row = thread // 4 // step_count
    step = thread // 4 % step_count
    with emit_if(out_row < index_count):
        row = clamp_index(indices[0][out_row], row_count.to(i64)).to(i32) if indices else out_row
        words = layout.load_step(weights.cast(u8), row // TILE_ROWS, step, step_count, row % 8 * 4 + thread % 4)
        pairs = layout.decode_exactly(words)
        first_column = step * STEP_COLUMNS + thread % 4 * LANE_COLUMNS
        target = out + out_row.to(i64) * column_count.to(i64) + first_column
        for column in range(LANE_COLUMNS):
            upper, lower = (pairs[column // 2 * 2 + half][column % 2] for half in (0, 1))
            with emit_if(first_column + column < column_count):
                target[column] = select(row % TILE_ROWS < 8, upper, lower)
