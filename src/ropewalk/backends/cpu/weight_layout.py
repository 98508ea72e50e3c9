"""The memory layout of a weight matrix, and the readers that kernels use to address and decode it.

- A *panel* is as many rows as a vector has lanes, one row per lane, so a matmul needs no horizontal sums.
- A *band* is two adjacent panels, stored contiguously from its first column to its last.
- A *strip* is 32 rows, a whole number of bands. A matrix is padded to whole strips, and a work item computes one.
- A *step* is 32 columns of a band: one iteration of a matmul's inner loop.

Floats are stored as [column][row]. A quantized block keeps its size in the file, and is stored as

    for the scale, then the minimum:  float16 [row],  and for each bit plane of its codes  byte [k][row]
    for each step and each plane:     byte [k][row][4]

In both, byte k of a plane holds that plane's bits of 8 / width successive *units*, lowest first. A factor's unit is
one code. A step has eight units of four adjacent columns, which is what a byte dot product reduces into one lane.

A matrix that is stored for top-k selection keeps its lowest plane, the *fine* bits, in a separate buffer as
[band][step][k][row][4].
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import or_
from typing import Any, NamedTuple

from ropewalk.backends.compiler.ir_builder import (
    Index,
    Pointer,
    Type,
    Value,
    emit_if,
    f32,
    i8,
    i32,
    select,
    u8,
    u16,
    u32,
)
from ropewalk.backends.cpu.memory import CACHE_LINE_BYTES, round_up
from ropewalk.backends.cpu.simd import Target
from ropewalk.formats.quant_types import BF16, F8_E4M3, F16, Codes, ElementType, Factor, QuantType
from ropewalk.integer_math import ceil_div

STEP_COLUMNS = 32
UNITS_PER_STEP = 8  # of four columns each
STRIP_ROWS = 32  # whole bands on every target, and one step of the next matmul's input
PANELS_PER_BAND = 2
_MAX_PREFETCH_BURST = 8  # up to this many cache lines are fastest when prefetched all at once


@dataclass(frozen=True)
class WeightLayout:
    """The sizes and offsets of one element type's blocks, on a target with `lanes` 32-bit lanes."""

    type: ElementType
    lanes: int
    fine_bits: int = 0  # how many of each code's lowest bits are stored in the separate buffer

    @property
    def band_rows(self) -> int:
        return PANELS_PER_BAND * self.lanes

    @property
    def steps_per_block(self) -> int:
        return max(1, self.type.block_size // STEP_COLUMNS)

    @property
    def fine_step_bytes(self) -> int:
        """The bytes of one step's fine bits."""
        return self.band_rows * 4 * self.fine_bits

    @property
    def block_bytes(self) -> int:
        """The bytes of one block of a band, without the fine bits."""
        row_bytes = self.type.get_row_bytes(self.steps_per_block * STEP_COLUMNS)
        return self.band_rows * row_bytes - self.steps_per_block * self.fine_step_bytes

    @cached_property
    def quant_type(self) -> QuantType:
        """The element type, with the fine bits declared as a plane of their own."""
        assert isinstance(self.type, QuantType)
        if not self.fine_bits:
            return self.type
        return replace(self.type, codes=self.type.codes.split_plane((self.fine_bits, 4 - self.fine_bits, 4)))

    @property
    def zero_point(self) -> int:
        """The stored value that represents 0. Codes and table entries are stored unsigned."""
        if self.quant_type.get_table:
            min_entry = min(self.quant_type.get_table())
            return -min_entry if min_entry >= -64 else 128
        return self.quant_type.zero_point + (128 if self.quant_type.codes.signed else 0)

    @cached_property
    def table(self) -> list[int] | None:
        """The type's lookup table with unsigned entries, if it has one."""
        get_table = self.quant_type.get_table
        return [entry + self.zero_point for entry in get_table()] if get_table else None

    @property
    def max_code(self) -> int:
        """The largest code, or the largest entry of the table."""
        return max(self.table) if self.table else (1 << self.quant_type.codes.bits) - 1

    @property
    def groups_per_step(self) -> int:
        """How many scales a row has in one step, and how many minimums if it has any."""
        scale_codes = self.quant_type.scale.codes
        return scale_codes.count // self.steps_per_block if scale_codes else 1

    @cached_property
    def factor_offsets(self) -> dict[Factor, int]:
        """The byte offset in a block of the scale, and of the minimum if there is one."""
        scale = self.quant_type.scale
        minimum = self.quant_type.minimum
        code_bytes = scale.codes.count * scale.codes.bits // 8 if scale.codes else 0
        return {scale: 0, minimum: self.band_rows * (scale.half_bytes + code_bytes)} if minimum else {scale: 0}

    def compute_buffer_sizes(self, row_count: int, column_count: int) -> tuple[int, int]:
        """Return the bytes of a matrix's blocks and of its fine bits."""
        step_count = round_up(row_count, STRIP_ROWS) // self.band_rows * count_steps(column_count)
        return step_count // self.steps_per_block * self.block_bytes, step_count * self.fine_step_bytes


def count_steps(column_count: int) -> int:
    """Return the number of steps that cover `column_count` columns."""
    return ceil_div(column_count, STEP_COLUMNS)


def convert_to_float32(target: Target, float_type: ElementType, bits: Value) -> Value:
    """Return the float32 values of the bit patterns `bits` of a float type."""
    if float_type is F8_E4M3:  # Its magnitude, read as a float16, is 256 times too small. All ones is NaN.
        halves = bits.view(i8).to(u16) << 7 & 0xBF80
        return target.from_half(halves | halves + 0x80 & 0x4000) * 256
    if float_type is BF16:
        return (bits.to(u32) << 16).view(f32)
    return target.from_half(bits) if float_type is F16 else bits.view(f32)


class PanelBuffers(NamedTuple):
    """The kernel arguments for a stored matrix: arrays and an int in a call, pointers and a value in a kernel."""

    blocks: Any
    fine: Any  # the fine bits, or an empty buffer
    steps: Any  # per band


@dataclass(frozen=True, eq=False)
class PanelMatrix:
    """A weight matrix stored in panels."""

    layout: WeightLayout
    matrix: PanelBuffers

    @property
    def nbytes(self) -> int:
        return self.matrix.blocks.nbytes + self.matrix.fine.nbytes


class Band:
    """Computes addresses in the band `band_index` of a matrix."""

    def __init__(self, layout: WeightLayout, matrix: PanelBuffers, band_index: Value) -> None:
        self.layout = layout
        self._blocks = matrix.blocks + band_index * matrix.steps // layout.steps_per_block * layout.block_bytes
        self._fine = matrix.fine + band_index * matrix.steps * layout.fine_step_bytes

    def get_block(self, block_index: Index) -> Pointer:
        return self._blocks + block_index * self.layout.block_bytes

    def get_code_words(self, block_index: Index, step_in_block: Index, k: int) -> Pointer:
        """Return the address of a step's k-th array of [row][4] bytes, counting over all planes."""
        layout = self.layout
        code_bits = layout.quant_type.codes.bits
        if k < layout.fine_bits:
            step = block_index * layout.steps_per_block + step_in_block
            return self._fine.cast(u32) + (step * layout.fine_bits + k) * layout.band_rows
        later_arrays = (layout.steps_per_block - 1 - step_in_block) * (code_bits - layout.fine_bits)
        return self.get_block(block_index + 1).cast(u32) + (k - code_bits - later_arrays) * layout.band_rows

    def plan_prefetches(self, step: Value, distance: int, with_fine_bits: bool) -> list[Pointer]:
        """Return one step's worth of cache lines to prefetch, `distance` bytes after `step`.

        If only some steps start one more line, its conditional prefetch is emitted here.
        """
        block_step_bytes = self.layout.block_bytes // self.layout.steps_per_block
        buffers = [(self._blocks, block_step_bytes)]
        if with_fine_bits:
            buffers.append((self._fine, self.layout.fine_step_bytes))
        lines = []
        for buffer, step_bytes in buffers:
            first_offset = step * step_bytes + (CACHE_LINE_BYTES - 1) & -CACHE_LINE_BYTES
            base = buffer + distance * step_bytes // block_step_bytes // CACHE_LINE_BYTES * CACHE_LINE_BYTES
            line_count = step_bytes // CACHE_LINE_BYTES
            lines += [base + first_offset + line * CACHE_LINE_BYTES for line in range(line_count)]
            if step_bytes % CACHE_LINE_BYTES:
                last_offset = first_offset + line_count * CACHE_LINE_BYTES
                with emit_if(last_offset < (step + 1) * step_bytes):
                    (base + last_offset).prefetch()
        return lines


class StepPrefetcher:
    """Prefetches cache lines in order, interleaved with a step's loads: one long burst reads up to 20% slower."""

    def __init__(self, band: Band, step: Value, distance: int, with_fine_bits: bool) -> None:
        layout = band.layout
        self._lines = band.plan_prefetches(step, distance, with_fine_bits)
        if len(self._lines) <= _MAX_PREFETCH_BURST:
            self._remaining_loads = 1
        elif isinstance(layout.type, QuantType):
            skipped_bits = 0 if with_fine_bits else layout.fine_bits
            self._remaining_loads = PANELS_PER_BAND * (layout.quant_type.codes.bits - skipped_bits)
        else:
            self._remaining_loads = PANELS_PER_BAND * STEP_COLUMNS

    def emit_prefetches(self) -> None:
        """Emit the prefetches that precede the next load."""
        for _ in range(round(len(self._lines) / max(1, self._remaining_loads))):
            self._lines.pop(0).prefetch()
        self._remaining_loads -= 1


class StepReader:
    """Reads one step of one panel. With `panel=None`, it reads the scales and minimums of the whole band."""

    def __init__(
        self,
        target: Target,
        band: Band,
        step: Value,
        panel: Index | None = None,
        prefetcher: StepPrefetcher | None = None,
    ) -> None:
        self._target = target
        self._band = band
        self._layout = layout = band.layout
        self._prefetcher = prefetcher
        self._lanes = layout.band_rows if panel is None else layout.lanes
        self._block_index = step // layout.steps_per_block
        self._step_in_block = step % layout.steps_per_block
        self._block = band.get_block(self._block_index)
        self._first_row = 0 if panel is None else panel * layout.lanes

    def load_codes(self, with_fine_bits: bool = True) -> list[Value]:
        """Return the bytes [row][4] of each unit. Without the fine bits, the other bits are shifted down."""
        codes = self._layout.quant_type.codes
        lowest_bit = 0 if with_fine_bits else self._layout.fine_bits
        words = {
            k: self._load_rows(self._band.get_code_words(self._block_index, self._step_in_block, k))
            for k in range(lowest_bit, codes.bits)
        }

        def extract_unit(unit: int) -> Value:
            parts = []
            for plane, shift in codes.get_plane_shifts():
                if shift >= lowest_bit:
                    k, bit = divmod(unit * plane.width, 8)
                    parts.append(self._target.move_bits(words[shift + k], plane.width, bit, shift - lowest_bit))
            return reduce(or_, parts).view(u8)

        return [extract_unit(unit) for unit in range(UNITS_PER_STEP)]

    def load_scales(self) -> list[Value]:
        """Return the float32 scales of each group in the step."""
        return self._load_factor(self._layout.quant_type.scale)

    def load_minimums(self) -> list[Value]:
        """Return the float32 minimums of each group in the step, or [] if the type has none."""
        factor = self._layout.quant_type.minimum
        return self._load_factor(factor) if factor else []

    def make_column_decoder(self) -> Callable[[int], Value]:
        """Return a function from a column of the step to its float32 weights, exactly as the type defines them."""
        layout = self._layout
        if not isinstance(layout.type, QuantType):
            return self._load_float_column
        units = self.load_codes()
        scales = self.load_scales()
        minimums = self.load_minimums()
        if layout.table:
            units = [self._target.look_up_entries(layout.table, unit) for unit in units]

        def decode_column(column: int) -> Value:
            code = (units[column // 4].view(u32) >> column % 4 * 8 & 0xFF).view(i32)
            group = column * layout.groups_per_step // STEP_COLUMNS
            weight = scales[group] * (code - layout.zero_point).to(f32)
            return weight + minimums[group] if minimums else weight

        return decode_column

    def _load_rows(self, address: Pointer) -> Value:
        if self._prefetcher:
            self._prefetcher.emit_prefetches()
        return (address + self._first_row).load(self._lanes)

    def _load_float_column(self, column: int) -> Value:
        layout = self._layout
        element = Type("u", 8 * layout.type.block_bytes)
        bits = self._load_rows(self._block.cast(element) + column * layout.band_rows)
        return convert_to_float32(self._target, layout.type, bits)

    def _load_factor(self, factor: Factor) -> list[Value]:
        layout = self._layout
        block_factor = f32(factor.multiplier)
        address = self._block + layout.factor_offsets[factor]
        if factor.half_offset is not None:
            block_factor *= self._target.from_half((address.cast(u16) + self._first_row).load(self._lanes))
        if factor.codes is None:
            return [block_factor]
        address += factor.half_bytes * layout.band_rows + self._first_row
        units = [self._step_in_block * layout.groups_per_step + group for group in range(layout.groups_per_step)]
        return [
            block_factor * self._decode_factor_code(factor, self._load_factor_code(factor.codes, address, unit))
            for unit in units
        ]

    def _decode_factor_code(self, factor: Factor, code: Value) -> Value:
        if factor.minifloat == "E8M0":  # 2 ** (code - 128), which is subnormal for codes 0 and 1
            return select(code < 2, code + 1 << 21, code - 1 << 23).view(f32)
        if factor.minifloat == "E4M3":  # Read as a float16 it is 256 times too small. Its NaN represents 0.
            return self._target.from_half(select(code.equals(0x7F), 0, (code & 0x7F) << 7).to(u16)) * 128
        return code.to(f32) - factor.zero_point

    def _load_factor_code(self, codes: Codes, address: Pointer, unit: Value) -> Value:
        parts = []
        for plane, shift in codes.get_plane_shifts():
            width = plane.width
            k = shift * codes.count // 8 + unit * width // 8
            words = (address + k * self._layout.band_rows).load(self._lanes).view(u32)  # four rows per word
            parts.append((words >> (unit * width % 8).to(u32) & 0x01010101 * ((1 << width) - 1)) << shift)
        return reduce(or_, parts).view(i8 if codes.signed else u8).to(i32)
