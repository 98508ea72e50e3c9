"""The layout of a stored matrix, derived from its type's declaration, and its decoding into `mma` fragments.

A tile is 16 rows. For each step of a tile, a lane holds 32 columns of rows `quad` and `quad + 8`, as 32 pairs of
adjacent columns in fragment order. Its words are each bit plane (the pair's columns in the low and high half of a
word), then a byte for each scale and minimum code, then the float16 factors. Where a block spans two steps, those
factors are stored once for each quad, after both steps. Float32 matrices stay row-major.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ropewalk.backends.compiler.ir_builder import Pointer, Value, f32, i8, i32, i64, select, u32
from ropewalk.backends.cuda import ptx
from ropewalk.backends.cuda.activation_layout import STEP_COLUMNS, count_steps
from ropewalk.backends.cuda.device import Allocation
from ropewalk.formats.quant_types import BF16, F32, ElementType, Factor, QuantType
from ropewalk.integer_math import ceil_div

TILE_ROWS = 16
PANEL_ROWS = 128  # a matrix is padded to a multiple of this many rows
PAIR_COUNT = 32  # per lane and step
LANE_COLUMNS = 32

# A code of up to 8 bits is the bit pattern of the bfloat16 code * 2**-133, so one fused multiply-add dequantizes a
# pair. To keep its multiplier finite, the result is the weight divided by FRAGMENT_DIVISOR.
FRAGMENT_DIVISOR = 2.0**32
_CODE_MULTIPLIER = 2.0**133 / FRAGMENT_DIVISOR


def locate_pair(pair: int) -> tuple[int, int]:
    """Return the row half of `pair`, and its first column among the lane's."""
    return pair % 2, pair // 2 * 2


@dataclass(frozen=True)
class WeightLayout:
    type: ElementType

    @cached_property
    def plane_widths(self) -> list[int]:
        return [plane.width for plane in self.type.codes.planes] if isinstance(self.type, QuantType) else [16]

    @cached_property
    def factors(self) -> list[Factor]:
        """The scale, and the minimum if there is one."""
        return list(filter(None, (self.type.scale, self.type.minimum))) if isinstance(self.type, QuantType) else []

    @cached_property
    def group_count(self) -> int:
        """The number of scales among a lane's columns of a row."""
        counts = (factor.codes.count * LANE_COLUMNS // self.type.block_size for factor in self.factors if factor.codes)
        return max(counts, default=1)

    @cached_property
    def factor_bytes(self) -> list[tuple[Factor, int, int]]:
        """The factor, group and row half of each of a lane's code bytes."""
        coded_factors = [factor for factor in self.factors if factor.codes]
        return [(factor, group, half) for factor in coded_factors for group, half in np.ndindex(self.group_count, 2)]

    @cached_property
    def half_factors(self) -> list[Factor]:
        return [factor for factor in self.factors if factor.half_offset is not None]

    @property
    def record_steps(self) -> int:
        return ceil_div(self.type.block_size, STEP_COLUMNS)

    @property
    def quad_word_count(self) -> int:
        return len(self.half_factors) if self.record_steps > 1 else 0

    @cached_property
    def lane_word_count(self) -> int:
        factor_words = ceil_div(len(self.factor_bytes), 4) + len(self.half_factors) - self.quad_word_count
        return 2 * sum(self.plane_widths) + factor_words

    @property
    def record_bytes(self) -> int:
        return 4 * (self.record_steps * ptx.WARP_THREADS * self.lane_word_count + 8 * self.quad_word_count)

    @property
    def result_scale(self) -> float:
        """The factor that turns a product with this layout's fragments into one with the weights."""
        return FRAGMENT_DIVISOR if self.factors else 1.0

    def get_tile_bytes(self, step_count: int) -> int:
        return step_count // self.record_steps * self.record_bytes

    def count_bytes(self, row_count: int, column_count: int) -> int:
        if self.type is F32:
            return 4 * row_count * column_count
        return (
            ceil_div(row_count, PANEL_ROWS) * PANEL_ROWS // TILE_ROWS * self.get_tile_bytes(count_steps(column_count))
        )

    def get_record(self, weights: Pointer, tile: Value, step: Value, step_count: int | Value) -> Pointer:
        record_index = tile * (step_count // self.record_steps) + step // self.record_steps
        return weights + record_index.to(i64) * self.record_bytes

    def locate_words(self, record: Pointer, step: Value, lane: Value) -> list[tuple[Pointer, int]]:
        """Return the address and the length of each vector of a lane's words. A warp's vectors are contiguous."""
        step_words = ptx.WARP_THREADS * self.lane_word_count
        words = record.cast(u32)
        vectors = []
        start = 0
        while start < self.lane_word_count:
            count = next(count for count in (4, 2, 1) if start + count <= self.lane_word_count)
            vectors.append((words + (step % self.record_steps * step_words + lane * count) + start * 32, count))
            start += count
        if self.quad_word_count:
            quad_words = words + lane // 4 * self.quad_word_count + self.record_steps * step_words
            vectors.append((quad_words, self.quad_word_count))
        return vectors

    def load_step(
        self, weights: Pointer, tile: Value, step: Value, step_count: int | Value, lane: Value
    ) -> list[Value]:
        vectors = self.locate_words(self.get_record(weights, tile, step, step_count), step, lane)
        return [word for address, count in vectors for word in ptx.stream_words(address, count)]

    def decode_fragments(self, words: Sequence[Value]) -> list[list[Value]]:
        """Return the step's eight bfloat16 fragments, divided by `result_scale`."""
        if isinstance(self.type, QuantType):
            pairs = self._dequantize_pairs(self.type, words)
        elif self.type is BF16:
            pairs = list(words)
        else:
            pairs = [ptx.pack_halves(ptx.from_half(word), ptx.from_half(word >> 16), "bf16") for word in words]
        return [pairs[start : start + 4] for start in range(0, PAIR_COUNT, 4)]

    def decode_exactly(self, words: Sequence[Value]) -> list[tuple[Value, Value]]:
        """Return the float32 weights of each pair."""
        if self.type is BF16:
            return [((word << 16).view(f32), (word >> 16 << 16).view(f32)) for word in words]
        if not isinstance(self.type, QuantType):
            return [(ptx.from_half(word), ptx.from_half(word >> 16)) for word in words]
        factors = self._decode_factors(words, 1.0, 1.0)
        pairs = []
        for pair in range(PAIR_COUNT):
            codes = self._extract_codes(self.type, words, pair, 0).view(i32)
            scale, *minimum = factors[self._get_factor_key(pair)]
            low, high = (scale * ((codes >> shift & 0xFF) - _get_zero_point(self.type)).to(f32) for shift in (0, 16))
            pairs.append((low + minimum[0], high + minimum[0]) if minimum else (low, high))
        return pairs

    def _get_factor_key(self, pair: int) -> tuple[int, int]:
        half, column = locate_pair(pair)
        return column * self.group_count // LANE_COLUMNS, half

    def _dequantize_pairs(self, quant_type: QuantType, words: Sequence[Value]) -> list[Value]:
        # The second row's nibbles stay in the high half of their byte, which saves a shift.
        row_shifts = (0, 4) if self.plane_widths == [4] and not quant_type.get_table else (0, 0)
        coefficients = {}
        for key, (scale, *minimum) in self._decode_factors(words, _CODE_MULTIPLIER, 1 / FRAGMENT_DIVISOR).items():
            # A zero point is a power of two, so the rounded offset is an exact multiple of the rounded scale.
            offset = minimum[0] if minimum else scale * 2.0**-100 * (-_get_zero_point(quant_type) * 2.0**-33)
            multiplier = scale * 2.0 ** -row_shifts[key[1]]
            coefficients[key] = [ptx.pack_halves(value, value, "bf16") for value in (multiplier, offset)]
        return [
            ptx.fma_bfloat_pairs(
                self._extract_codes(quant_type, words, pair, row_shifts[pair % 2]),
                *coefficients[self._get_factor_key(pair)],
            )
            for pair in range(PAIR_COUNT)
        ]

    def _extract_codes(self, quant_type: QuantType, words: Sequence[Value], pair: int, shift: int) -> Value:
        """Return the unsigned codes of `pair`, `shift` bits above the start of each half of a word."""
        codes = u32(0)
        first_word = 0
        for width in self.plane_widths:
            word_index, bit = divmod(pair * width, 16)
            word = words[first_word + word_index]
            codes |= (word >> bit - shift if bit >= shift else word << shift - bit) & (
                (1 << width) - 1 << shift
            ) * 0x10001
            first_word += 2 * width
            shift += width
        if not quant_type.get_table:
            return codes
        table = (np.resize(quant_type.get_table(), 16) + 128).astype(np.uint8).view("<u4").tolist()
        nibbles = codes | codes >> 8
        low, high = (ptx.permute_bytes(table[index], table[index + 1], nibbles & 0x0707) for index in (0, 2))
        return ptx.permute_bytes(low, high, nibbles >> 1 & 0x0404 | 0x0200) & 0x00FF00FF

    def _decode_factors(self, words: Sequence[Value], *multipliers: float) -> dict[tuple[int, int], list[Value]]:
        """Return the scale and the minimum, times their `multipliers`, by group and row half."""
        code_words = words[2 * sum(self.plane_widths) :]
        half_words = code_words[ceil_div(len(self.factor_bytes), 4) :]
        values: dict[tuple[int, int], list[Value]] = {}
        for group, half in np.ndindex(self.group_count, 2):
            for factor, multiplier in zip(self.factors, multipliers, strict=False):
                value = f32(factor.multiplier * multiplier)
                if factor.half_offset is not None:
                    value *= ptx.from_half(half_words[self.half_factors.index(factor)] >> 16 * half)
                if factor.codes:
                    word_index, byte = divmod(self.factor_bytes.index((factor, group, half)), 4)
                    value *= _convert_factor_code(factor, code_words[word_index] >> 8 * byte & 0xFF)
                values.setdefault((group, half), []).append(value)
        return values


def count_expert_rows(layout: WeightLayout, row_count: int) -> int:
    """Return the stored rows of each of several stacked matrices: each starts a panel."""
    return row_count if layout.type is F32 else ceil_div(row_count, PANEL_ROWS) * PANEL_ROWS


def _get_zero_point(quant_type: QuantType) -> int:
    """Signed codes and table entries are stored with 128 added."""
    return 128 if quant_type.codes.signed or quant_type.get_table else quant_type.zero_point


def _convert_factor_code(factor: Factor, code: Value) -> Value:
    if factor.minifloat == "E8M0":
        return select(code < 2, u32(0x00200000) << code, code - 1 << 23).view(f32)
    if factor.minifloat == "E4M3":  # 0x7F is NaN, and counts as 0
        return select(code.equals(0x7F), 0, ptx.from_half((code & 0x7F) << 7) * 128)
    value = (code.to(i8) if factor.codes and factor.codes.signed else code).to(f32)
    return value - factor.zero_point if factor.zero_point else value


@dataclass(frozen=True, eq=False)
class DeviceMatrix:
    """A stored matrix."""

    layout: WeightLayout
    memory: Allocation

    @property
    def address(self) -> int:
        return self.memory.address

    @property
    def nbytes(self) -> int:
        return self.memory.nbytes
