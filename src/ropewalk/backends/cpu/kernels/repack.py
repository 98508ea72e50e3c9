"""Kernels that run while weights load.

*Repacking* rearranges a file's rows of blocks into the panels of `weight_layout`.

*Widening* precedes it for the codebook types, in which several weights share a code. It converts them losslessly to
blocks with one code per weight. In an IQ type, an *octet* of eight weights is one or two grid entries and a pattern
of signs. Each type's reader returns these for octet `n` of a step of 32 weights, with the code of their scale.
"""

from collections.abc import Callable, Sequence
from functools import cache, reduce
from operator import or_
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ropewalk.backends.compiler.ir_builder import Index, Pointer, Type, Value, emit_loop, minimum, u8, u16, u32, u64
from ropewalk.backends.cpu.kernel_call import KernelCall, WorkGrid, WorkItem
from ropewalk.backends.cpu.kernels.quantize import gather_elements, write_codes, write_half
from ropewalk.backends.cpu.simd import Target
from ropewalk.backends.cpu.weight_layout import (
    STEP_COLUMNS,
    UNITS_PER_STEP,
    Band,
    PanelBuffers,
    PanelMatrix,
    WeightLayout,
)
from ropewalk.formats.quant_types import BitPlane, CodebookType, QuantType, TernaryType

# Repacking


def build_repack_call(panels: PanelMatrix, first_row: int, data: NDArray[np.uint8], column_count: int) -> KernelCall:
    """Return the call that repacks `data` [row][row bytes] into the rows of `panels` from `first_row`.

    `panels` must have been zeroed, which pads the matrix to whole strips and steps.
    """
    return KernelCall(
        kernel=repack_rows,
        grid=WorkGrid(len(data), units_per_item=panels.layout.band_rows),
        constants=(panels.layout,),
        arguments={"data": data, "matrix": panels.matrix, "first_row": first_row, "column_count": column_count},
    )


def repack_rows(
    _: Target,
    item: WorkItem,
    layout: WeightLayout,
    *,
    data: Pointer,
    matrix: PanelBuffers,
    first_row: Value,
    column_count: Value,
) -> None:
    """Fill one band of `matrix`."""
    element_type = layout.type
    band = Band(layout, matrix, (first_row + item.start) // layout.band_rows)
    for block_index in emit_loop(matrix.steps // layout.steps_per_block):
        first_column = block_index * layout.steps_per_block * STEP_COLUMNS
        for row in emit_loop(item.stop - item.start):
            first_weight = (item.start + row) * column_count + first_column
            source = data + first_weight // element_type.block_size * element_type.block_bytes
            if isinstance(element_type, QuantType):
                _repack_block(source, band, block_index, row)
            else:
                element = Type("u", 8 * element_type.block_bytes)
                for column in emit_loop(minimum(column_count - first_column, STEP_COLUMNS)):
                    bits = source.cast(element)[column]
                    band.get_block(block_index).cast(element)[column * layout.band_rows + row] = bits


def _repack_block(source: Pointer, band: Band, block_index: Value, row: Value) -> None:
    layout = band.layout
    codes = layout.quant_type.codes
    for factor, offset in layout.factor_offsets.items():
        destination = band.get_block(block_index) + offset
        if factor.half_offset is not None:
            destination.cast(u16)[row] = (source + factor.half_offset).cast(u16)[0]
        if factor.codes:
            for plane, shift in factor.codes.get_plane_shifts():
                packed = _gather_plane(source, plane, [[index] for index in range(factor.codes.count)])
                first_byte = factor.half_bytes + shift * factor.codes.count // 8
                for k in range(factor.codes.count * plane.width // 8):
                    destination[(first_byte + k) * layout.band_rows + row] = packed[k]
    for step in range(layout.steps_per_block):
        unit_starts = [step * STEP_COLUMNS + 4 * unit for unit in range(UNITS_PER_STEP)]
        units = [range(start, start + 4) for start in unit_starts]
        for plane, shift in codes.get_plane_shifts():
            packed = _gather_plane(source, plane, units)
            if codes.signed and plane is codes.planes[-1]:  # Flipping the sign bit adds 128.
                packed ^= sum(0x80 >> bit for bit in range(0, 8, plane.width))
            for k in range(plane.width):
                band.get_code_words(block_index, step, shift + k)[row] = packed.view(u32)[k]


def _gather_plane(source: Pointer, plane: BitPlane, units: Sequence[Sequence[int]]) -> Value:
    """Return the bytes of `plane` as panels store them. Each of `units` is a sequence of code indices."""
    units_per_byte = 8 // plane.width
    parts = []
    for slot in range(units_per_byte):
        locations = [plane.locate_bits(index) for unit in units[slot::units_per_byte] for index in unit]
        byte_offsets, bit_offsets = zip(*locations, strict=True)
        gathered = gather_elements(source, byte_offsets)
        parts.append((gathered >> gathered.type(bit_offsets) & (1 << plane.width) - 1) << slot * plane.width)
    return reduce(or_, parts)


# Widening


class _Octet(NamedTuple):
    entries: list[Value]  # indices into the type's grid
    signs: Value  # one bit per weight
    scale: Value  # the scale's code


def _read_bits(block: Pointer, byte: Index, first_bit: int, bit_count: int) -> Value:
    """Return `bit_count` bits of `block`, starting `first_bit` bits after the offset `byte`."""
    word = (block + byte + first_bit // 8).cast(u8 if first_bit % 8 + bit_count <= 8 else u16).load()
    return word.to(u32) >> first_bit % 8 & (1 << bit_count) - 1


def _append_parity_bit(signs: Value) -> Value:
    """Extend seven `signs` with the eighth, which makes the number of negative signs even."""
    folded = signs ^ signs >> 4
    return signs | (u32(0x6996) >> (folded & 15) & 1) << 7


def _read_iq1_s(block: Pointer, step: Value, n: int) -> _Octet:
    word = 34 + 2 * step  # four times 3 high bits, the scale, and the sign
    entry = _read_bits(block, 2 + 4 * step, 8 * n, 8) | _read_bits(block, word, 3 * n, 3) << 8
    return _Octet(entries=[entry], signs=_read_bits(block, word, 15, 1) * 0xFF, scale=_read_bits(block, word, 12, 3))


def _read_iq1_m(block: Pointer, step: Value, n: int) -> _Octet:
    nibbles = 32 + 2 * step  # each of 3 high bits and a sign
    entry = _read_bits(block, 4 * step, 8 * n, 8) | _read_bits(block, nibbles, 4 * n, 3) << 8
    scales = _read_bits(block, 48 + step // 2 * 2, 0, 12) >> (step % 2 * 6).to(u32)
    signs = _read_bits(block, nibbles, 4 * n + 3, 1) * 0xFF
    return _Octet(entries=[entry], signs=signs, scale=scales >> n // 2 * 3 & 7)


def _read_iq2_xxs(block: Pointer, step: Value, n: int) -> _Octet:
    start = 2 + 8 * step  # four entries, four times 7 signs, and the scale
    signs = _append_parity_bit(_read_bits(block, start, 32 + 7 * n, 7))
    return _Octet(entries=[_read_bits(block, start, 8 * n, 8)], signs=signs, scale=_read_bits(block, start, 60, 4))


def _read_iq2_xs(block: Pointer, step: Value, n: int) -> _Octet:
    word = 2 + 8 * step + 2 * n
    signs = _append_parity_bit(_read_bits(block, word, 9, 7))
    entry = _read_bits(block, word, 0, 9)
    return _Octet(entries=[entry], signs=signs, scale=_read_bits(block, 66 + step, n // 2 * 4, 4))


def _read_iq2_s(block: Pointer, step: Value, n: int) -> _Octet:
    entry = _read_bits(block, 2 + 4 * step, 8 * n, 8) | _read_bits(block, 66 + step, 2 * n, 2) << 8
    signs = _read_bits(block, 34 + 4 * step, 8 * n, 8)
    return _Octet(entries=[entry], signs=signs, scale=_read_bits(block, 74 + step, n // 2 * 4, 4))


def _read_iq3_xxs(block: Pointer, step: Value, n: int) -> _Octet:
    entries = [_read_bits(block, 2 + 8 * step, 8 * k, 8) for k in (2 * n, 2 * n + 1)]
    word = 66 + 4 * step
    signs = _append_parity_bit(_read_bits(block, word, 7 * n, 7))
    return _Octet(entries=entries, signs=signs, scale=_read_bits(block, word, 28, 4))


def _read_iq3_s(block: Pointer, step: Value, n: int) -> _Octet:
    entries = [
        _read_bits(block, 2 + 8 * step, 8 * k, 8) | _read_bits(block, 66 + step, k, 1) << 8 for k in (2 * n, 2 * n + 1)
    ]
    scale = _read_bits(block, 106 + step // 2, 0, 8) >> (step % 2 * 4).to(u32) & 15
    return _Octet(entries=entries, signs=_read_bits(block, 74 + 4 * step, 8 * n, 8), scale=scale)


_OCTET_READERS: dict[str, Callable[[Pointer, Value, int], _Octet]] = {
    "IQ1_S": _read_iq1_s,
    "IQ1_M": _read_iq1_m,
    "IQ2_XXS": _read_iq2_xxs,
    "IQ2_XS": _read_iq2_xs,
    "IQ2_S": _read_iq2_s,
    "IQ3_XXS": _read_iq3_xxs,
    "IQ3_S": _read_iq3_s,
}


def _read_block_scale(codebook_type: CodebookType, block: Pointer) -> Value:
    """Return the bit pattern of the block's float16 scale."""
    if codebook_type.name != "IQ1_M":
        return block.cast(u16)[0]
    nibbles = (block + 48).cast(u16).load(4) >> 12  # the top four bits of each word of scales
    return (nibbles << nibbles.type([0, 4, 8, 12])).sum()


@cache
def _build_code_tables(codebook_type: CodebookType) -> dict[str, NDArray[np.uint8]]:
    """Return the widened type's codes for each entry of the grid, and their top bits for each pattern of signs."""
    grid = codebook_type.get_grid()
    signs = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    return {
        "grid": np.searchsorted(np.unique(grid), grid).astype(np.uint8),
        "signs": (signs << codebook_type.widened_type.codes.bits - 1).astype(np.uint8),
    }


def build_widen_call(codebook_type: CodebookType, data: NDArray[np.uint8], blocks: NDArray[np.uint8]) -> KernelCall:
    """Return the call that converts `data` to `codebook_type.widened_type` in `blocks`, which must be zeroed."""
    has_grid = codebook_type.name in _OCTET_READERS
    return KernelCall(
        kernel=widen_grid if has_grid else widen_ternary,
        grid=WorkGrid(data.size // codebook_type.block_bytes, units_per_item=256),
        constants=(codebook_type,),
        arguments={"data": data, "blocks": blocks, **(_build_code_tables(codebook_type) if has_grid else {})},
        scratch_bytes=2 * codebook_type.block_size,
    )


def widen_grid(
    _: Target,
    item: WorkItem,
    codebook_type: CodebookType,
    *,
    data: Pointer,
    blocks: Pointer,
    grid: Pointer,
    signs: Pointer,
) -> None:
    """Widen the item's blocks of an IQ type."""
    widened_type = codebook_type.widened_type
    assert widened_type.scale.codes
    codes = item.scratch
    scales = item.scratch + codebook_type.block_size
    groups_per_step = widened_type.scale.codes.count * STEP_COLUMNS // codebook_type.block_size
    for index in emit_loop(item.start, item.stop):
        source = data + index * codebook_type.block_bytes
        block = blocks + index * widened_type.block_bytes
        for step in emit_loop(codebook_type.block_size // STEP_COLUMNS):
            for n in range(STEP_COLUMNS // 8):
                octet = _OCTET_READERS[codebook_type.name](source, step, n)
                word = signs.cast(u64)[octet.signs]
                entry_bits = 64 // len(octet.entries)
                for k, entry in enumerate(octet.entries):
                    word |= grid.cast(Type("u", entry_bits))[entry].to(u64) << k * entry_bits
                (codes + step * STEP_COLUMNS).cast(u64)[n] = word
                scales[step * groups_per_step + n * groups_per_step // 4] = octet.scale.to(u8)
        write_codes(block, widened_type.codes, codes)
        write_codes(block, widened_type.scale.codes, scales)
        write_half(block, widened_type.scale, _read_block_scale(codebook_type, source))


def widen_ternary(_: Target, item: WorkItem, codebook_type: TernaryType, *, data: Pointer, blocks: Pointer) -> None:
    """Widen the item's blocks of a ternary type."""
    widened_type = codebook_type.widened_type
    locations = codebook_type.locate_digits()
    for index in emit_loop(item.start, item.stop):
        source = data + index * codebook_type.block_bytes
        block = blocks + index * widened_type.block_bytes
        for first in range(0, codebook_type.block_size, 16):
            byte_offsets, powers = zip(*locations[first : first + 16], strict=True)
            fractions = gather_elements(source, byte_offsets).to(u16) * (u16 * 16)(powers) & 0xFF
            (item.scratch + first).store((fractions * 3 >> 8).to(u8))
        write_codes(block, widened_type.codes, item.scratch)
        write_half(block, widened_type.scale, (source + (codebook_type.block_bytes - 2)).cast(u16)[0])
