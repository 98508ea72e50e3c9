"""Converts floats to a file's element types, 256 weights at a time.

Q8_0 and Q4_0 use ggml's reference rounding, which is fast and gives the bytes that other programs write.

For the other block types, the scales and minimums are searched, with one group of weights in each lane. Which grid of
levels fits 16 or 32 weights best is close to random, so many are tried. A trial maps the group's extremes near the end
codes, rounds the weights, and then moves the grid to the least-squares fit of those codes. If a file stores scales as
small integers, the integers around the best fit are tried too, since rounding the fit can make it much worse.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ropewalk.backends.compiler.ir_builder import (
    Pointer,
    Type,
    Value,
    Variable,
    call_overloaded,
    emit_if,
    emit_loop,
    emit_vector_loop,
    f32,
    i32,
    i64,
    maximum,
    minimum,
    select,
    u8,
    u16,
    u32,
)
from ropewalk.backends.cpu.kernel_call import KernelCall, WorkGrid, WorkItem
from ropewalk.backends.cpu.kernels.register_tiles import transpose_square
from ropewalk.backends.cpu.simd import Target, round_to_int
from ropewalk.backends.cpu.weight_layout import STEP_COLUMNS, convert_to_float32
from ropewalk.formats.quant_types import BF16, F16, Q4_0, Q8_0, Codes, ElementType, Factor, QuantType

_BATCH_SIZE = 256  # weights
_MAX_STORE_BYTES = 32
# Where trials map an extreme weight, in codes inward from the end code: (first offset, spacing, trial count).
_SCALE_ONLY_TRIALS = (-0.8, 0.2, 20)
_SCALE_AND_MINIMUM_TRIALS = (-0.5, 0.3, 5)  # for each of the two ends


# The kernel


def build_quantize_call(
    target_type: ElementType,
    source_type: ElementType,
    data: NDArray[np.uint8],
    blocks: NDArray[np.uint8],
    overflow_flag: NDArray[np.int32],
) -> KernelCall:
    """Return the call that converts `data` from the float type `source_type` to `target_type`, into `blocks`.

    `blocks` must be zeroed. `overflow_flag[0]` is set if a weight is not finite, before or after the conversion.
    """
    element_bytes = source_type.block_bytes
    return KernelCall(
        kernel=quantize_weights,
        grid=WorkGrid(data.size // element_bytes, units_per_item=64 * _BATCH_SIZE),
        constants=(target_type, source_type),
        arguments={"data": data.view(f"u{element_bytes}"), "blocks": blocks, "overflow_flag": overflow_flag},
        scratch_bytes=16 * _BATCH_SIZE,
    )


def quantize_weights(
    target: Target,
    item: WorkItem,
    target_type: ElementType,
    source_type: ElementType,
    *,
    data: Pointer,
    blocks: Pointer,
    overflow_flag: Pointer,
) -> None:
    def check_finite(values: Value) -> None:
        with emit_if(~(abs(values) < math.inf).all()):
            overflow_flag[0] = 1

    weights = item.scratch.cast(f32)
    for first in emit_loop(item.start, item.stop, _BATCH_SIZE):
        count = minimum(item.stop - first, _BATCH_SIZE)
        out = blocks + first // target_type.block_size * target_type.block_bytes
        for offset, mask in emit_vector_loop(count, STEP_COLUMNS):
            values = convert_to_float32(target, source_type, (data + first + offset).load(STEP_COLUMNS, mask))
            if isinstance(target_type, QuantType):
                check_finite(values)
                (weights + offset).store(values)
            else:
                bits = _convert_from_float32(target, target_type, values)
                check_finite(convert_to_float32(target, target_type, bits) + values * 0)
                (out.cast(Type("u", 8 * target_type.block_bytes)) + offset).store(bits, mask)
        if isinstance(target_type, QuantType):
            quantize_blocks = _round_blocks if target_type in _REFERENCE_QUANTIZERS else _fit_blocks
            quantize_blocks(target, target_type, weights, count // target_type.block_size, out)
            for index in emit_loop(count // target_type.block_size):
                for factor in filter(None, (target_type.scale, target_type.minimum)):
                    half_address = out + index * target_type.block_bytes + (factor.half_offset or 0)
                    check_finite(target.from_half(half_address.cast(u16).load(1)))


def _convert_from_float32(target: Target, float_type: ElementType, values: Value) -> Value:
    """Return the bit patterns of the nearest values in `float_type`, ties to even."""
    bits = values.view(u32)
    if float_type is BF16:
        return (bits + 0x7FFF + (bits >> 16 & 1) >> 16).to(u16)
    return target.to_half(values) if float_type is F16 else bits


# Reading and writing a file's blocks, at the bit positions that their type declares


def gather_elements(source: Pointer, offsets: Sequence[int]) -> Value:
    """Return a vector of `source[offset]` for each of `offsets`. Nothing outside their range is read."""
    first = min(offsets)
    return (source + first).load(max(offsets) - first + 1)[[offset - first for offset in offsets]]


def write_half(block: Pointer, factor: Factor, bits: Value) -> None:
    """Store the float16 bit pattern `bits` of `factor` in `block`."""
    assert factor.half_offset is not None
    (block + factor.half_offset).cast(u16).store(bits)


def write_codes(block: Pointer, codes: Codes, source: Pointer) -> None:
    """Pack `codes` from `source`, which has one byte per code, into `block`, which must have been zeroed."""
    parts: dict[tuple[int, int], list[Value]] = defaultdict(list)  # by first byte and length
    for plane, shift in codes.get_plane_shifts():
        for byte, bit, indices in _find_byte_runs([plane.locate_bits(index) for index in range(codes.count)]):
            parts[byte, len(indices)].append(
                (gather_elements(source, indices) >> shift & (1 << plane.width) - 1) << bit
            )
    for (byte, length), values in parts.items():
        (block + byte).store(reduce(or_, values, (block + byte).load(length)))


def _find_byte_runs(locations: Sequence[tuple[int, int]]) -> list[tuple[int, int, list[int]]]:
    """Group codes whose (byte, bit) `locations` are the same bit of adjacent bytes.

    Returns each run's first byte, its bit and the indices of its codes.
    """
    runs: list[tuple[int, int, list[int]]] = []
    for bit, byte, index in sorted((bit, byte, index) for index, (byte, bit) in enumerate(locations)):
        if not runs or runs[-1][:2] != (byte - len(runs[-1][2]), bit) or len(runs[-1][2]) == _MAX_STORE_BYTES:
            runs.append((byte, bit, []))
        runs[-1][2].append(index)
    return runs


# Reference rounding


def _invert_scale(scale: Value) -> Value:
    """Return 1 / `scale`, or 0 if `scale` is nearly 0."""
    return select(abs(scale) > 1e-30, 1 / scale, 0)


def _quantize_q8_0(values: Value) -> tuple[Value, Value]:
    """Return a block's scale and codes. Ties round away from 0."""
    scale = abs(values).max() / 127
    scaled = values * _invert_scale(scale)
    return scale, (scaled + select(scaled < 0, scaled.type(-0.49999997), 0.49999997)).to(i32)


def _quantize_q4_0(values: Value) -> tuple[Value, Value]:
    """Return a block's scale and codes. The first weight with the largest magnitude gets code 0."""
    is_largest = abs(values).equals(abs(values).max())
    negated_lane = (-select(is_largest, (i32 * STEP_COLUMNS)(range(STEP_COLUMNS)), STEP_COLUMNS - 1)).max()
    scale = values[(-negated_lane).to(i64)] / -8
    return scale, minimum((values * _invert_scale(scale) + 8.5).to(i32), 15)


_REFERENCE_QUANTIZERS: dict[ElementType, Callable[[Value], tuple[Value, Value]]] = {
    Q8_0: _quantize_q8_0,
    Q4_0: _quantize_q4_0,
}


def _round_blocks(target: Target, quant_type: QuantType, weights: Pointer, block_count: Value, out: Pointer) -> None:
    codes = (weights + _BATCH_SIZE).cast(u8)
    for index in emit_loop(block_count):
        values = (weights + index * quant_type.block_size).load(quant_type.block_size)
        scale, block_codes = _REFERENCE_QUANTIZERS[quant_type](values)
        codes.store(block_codes.to(u8))
        write_codes(out + index * quant_type.block_bytes, quant_type.codes, codes)
        write_half(out + index * quant_type.block_bytes, quant_type.scale, target.to_half(scale))


# The search for scales and minimums


def _fit_blocks(target: Target, quant_type: QuantType, weights: Pointer, block_count: Value, out: Pointer) -> None:
    """A batch is one block of several groups, or several blocks of one group. Lanes past the last block are unused."""
    group_count = quant_type.scale.codes.count if quant_type.scale.codes else _BATCH_SIZE // quant_type.block_size
    group_size = _BATCH_SIZE // group_count
    transposed = weights + _BATCH_SIZE  # [weight][group]
    codes = (weights + 3 * _BATCH_SIZE).cast(u8)
    for first in emit_loop(0, group_size, group_count):
        square = [(weights + group * group_size + first).load(group_count) for group in range(group_count)]
        for i, vector in enumerate(transpose_square(square)):
            (transposed + (first + i) * group_count).store(vector)
    search = _GridSearch(target, quant_type, transposed, group_size, group_count)
    factors = search.find_factors()
    grid = search.decode_grid(factors)
    inverse_scale = _invert_scale(grid.scale)
    for group in emit_loop(group_count):
        scaled = ((weights + group * group_size).load(group_size) - grid.offset[group]) * inverse_scale[group]
        levels = _round_and_clamp(scaled, *_get_level_range(quant_type))
        (codes + group * group_size).store((levels.to(i32) + quant_type.zero_point).to(u8))
    for index in emit_loop(block_count):
        block = out + index * quant_type.block_bytes
        write_codes(block, quant_type.codes, codes + index * quant_type.block_size)
        for factor, (half, code) in factors.items():
            write_half(block, factor, target.to_half(half[index]))
            if factor.codes:
                (codes + _BATCH_SIZE).store(code.to(i32).to(u8))
                write_codes(block, factor.codes, codes + _BATCH_SIZE)


class _Grid(NamedTuple):
    """The values `scale * level + offset`, where a level is a code minus the type's zero point."""

    scale: Value
    offset: Value


class _EncodedFactor(NamedTuple):
    """A scale or a minimum as a file stores it."""

    half: Value  # the float16's value, in each lane
    code: Value  # 1 if the factor has no codes

    def decode_value(self, factor: Factor) -> Value:
        return self.half * factor.multiplier * self.code


class _BestCandidate:
    """Tracks, in each lane, the values with the smallest error so far. A NaN error is never selected."""

    def __init__(self, *values: Value) -> None:
        self._error = Variable(values[0].type(math.inf))
        self._variables = [Variable(value) for value in values]

    def update_best(self, error: Value, *values: Value) -> None:
        is_better = error < self._error.value
        for variable, value in zip([self._error, *self._variables], [error, *values], strict=True):
            variable.value = select(is_better, value, variable.value)

    @property
    def values(self) -> list[Value]:
        return [variable.value for variable in self._variables]


def _round_and_clamp(x: Value, low: float, high: float) -> Value:
    """Return the integer in `low`..`high` that is nearest to `x`, as a float. A NaN gives `low`."""
    return round_to_int(minimum(maximum(x, low), high))[0]


def _get_level_range(quant_type: QuantType) -> tuple[int, int]:
    return -quant_type.zero_point, (1 << quant_type.codes.bits) - 1 - quant_type.zero_point


def _get_code_range(factor: Factor) -> tuple[int, int]:
    assert factor.codes
    return (-128, 127) if factor.codes.signed else (0, (1 << factor.codes.bits) - 1)


class _GridSearch:
    """Searches for the grids of `group_count` groups of `group_size` weights, with one group in each lane.

    `weights` is [weight][group], and is followed by scratch of the same size.
    """

    def __init__(
        self, target: Target, quant_type: QuantType, weights: Pointer, group_size: int, group_count: int
    ) -> None:
        self._target = target
        self._quant_type = quant_type
        self._group_size = group_size
        self._lanes = group_count
        self._weights = weights
        self._importances = weights + group_size * group_count
        self._zeros = (f32 * group_count)(0)
        min_weight = Variable(self._load_weight(0))
        max_weight = Variable(self._load_weight(0))
        square_sum = Variable(self._zeros)
        for i in emit_loop(group_size):
            x = self._load_weight(i)
            min_weight.value, max_weight.value = minimum(x, min_weight.value), maximum(x, max_weight.value)
            square_sum.value = target.fma(x, x, square_sum.value)
        self._min_weight = min_weight.value
        self._max_weight = max_weight.value
        # The error of a large weight has more importance, since it is more likely to affect the model's output.
        rms = call_overloaded("sqrt", square_sum.value / group_size)
        moments = [Variable(self._zeros) for _ in range(3)]
        for i in emit_loop(group_size):
            x = self._load_weight(i)
            importance = rms + abs(x)
            (self._importances + i * group_count).store(importance)
            x -= self._min_weight
            for moment, term in zip(moments, (importance, importance * x, importance * x * x), strict=True):
                moment.value += term
        self._moments = [moment.value for moment in moments]

    def find_factors(self) -> dict[Factor, _EncodedFactor]:
        """Return the best scale, and the best minimum if the type has one."""
        quant_type = self._quant_type
        encoded = {
            factor: self._encode_factor(factor, value)
            for factor, value in zip((quant_type.scale, quant_type.minimum), self._find_best_grid(), strict=True)
            if factor
        }
        return self._refine_factor_codes(encoded) if quant_type.scale.codes else encoded

    def decode_grid(self, encoded: dict[Factor, _EncodedFactor]) -> _Grid:
        scale, *minimums = (encoding.decode_value(factor) for factor, encoding in encoded.items())
        return _Grid(scale, minimums[0] if minimums else self._zeros)

    def _load_weight(self, index: Value | int) -> Value:
        return (self._weights + index * self._lanes).load(self._lanes)

    def _find_best_grid(self) -> _Grid:
        minimum_factor = self._quant_type.minimum
        min_level, max_level = _get_level_range(self._quant_type)
        first, spacing, count = _SCALE_AND_MINIMUM_TRIALS if minimum_factor else _SCALE_ONLY_TRIALS
        # A minimum's codes are unsigned, so such a minimum cannot be positive.
        low = minimum(self._min_weight, 0) if minimum_factor and minimum_factor.codes else self._min_weight
        extreme = select(self._max_weight > -low, self._max_weight, low)

        def make_trial_grid(low_margin: Value, high_margin: Value) -> _Grid:
            if not minimum_factor:
                return _Grid(extreme / (min_level + low_margin), self._zeros)
            scale = (self._max_weight - low) / (max_level - low_margin - high_margin)
            return _Grid(scale, low - scale * low_margin)

        best = _BestCandidate(*make_trial_grid(f32(0), f32(0)))
        for index in emit_loop(count**2 if minimum_factor else count):
            margins = (k.to(f32) * spacing + first for k in (index % count, index // count))
            error, grid = self._refit_grid(make_trial_grid(*margins))
            best.update_best(error, *grid)
        return _Grid(*best.values)

    def _compute_moments(self, origin: Value) -> tuple[Value, Value, Value]:
        """Return the importance-weighted sums of 1, `weight - origin` and its square."""
        total, x, xx = self._moments
        shift = origin - self._min_weight
        return total, x - shift * total, xx - shift * (2 * x - shift * total)

    def _sum_residuals(self, grid: _Grid) -> list[Value]:
        """Return the importance-weighted sums of r * r, r * weight and r, where r is the rounding error in levels."""
        fma = self._target.fma
        inverse_scale = _invert_scale(grid.scale)
        shift = -grid.offset * inverse_scale
        sums = [Variable(self._zeros) for _ in range(3)]
        for first in emit_loop(0, self._group_size, 4):
            for i in (first + k for k in range(4)):
                x = self._load_weight(i)
                exact = fma(x, inverse_scale, shift)
                residual = exact - _round_and_clamp(exact, *_get_level_range(self._quant_type))
                weighted = residual * (self._importances + i * self._lanes).load(self._lanes)
                sums[0].value = fma(weighted, residual, sums[0].value)
                sums[1].value = fma(weighted, x, sums[1].value)
                sums[2].value += weighted
        return [total.value for total in sums]

    def _refit_grid(self, grid: _Grid) -> tuple[Value, _Grid]:
        """Return the least-squares error of the codes that `grid` gives, and the grid that attains it.

        It regresses the residuals r on the levels q = t - r, where t is a weight in units of levels. A name such as
        `rq` is the weighted sum of r * q. Regressing the weights themselves would cancel all but a few bits.
        """
        rr, rx, r = self._sum_residuals(grid)
        total, x, xx = self._compute_moments(grid.offset)
        inverse_scale = _invert_scale(grid.scale)
        rt = (rx - grid.offset * r) * inverse_scale
        t = x * inverse_scale
        tt = xx * inverse_scale * inverse_scale
        q = t - r
        rq = rt - rr
        qq = tt - 2 * rt + rr
        slope = rq / qq
        intercept = self._zeros
        if self._quant_type.minimum:
            determinant = qq * total - q * q  # 0, up to rounding, if all codes are equal
            joint_slope = (rq * total - r * q) / determinant
            intercept = (r - joint_slope * q) / total
            is_valid = grid.offset + intercept * grid.scale <= (0 if self._quant_type.minimum.codes else math.inf)
            is_valid &= determinant > 1e-3 * qq * total
            slope = select(is_valid, joint_slope, slope)
            intercept = select(is_valid, intercept, 0)
        error = (rr - slope * rq - intercept * r) * grid.scale * grid.scale
        return error, _Grid(grid.scale + slope * grid.scale, grid.offset + intercept * grid.scale)

    def _encode_factor(self, factor: Factor, values: Value) -> _EncodedFactor:
        """If `factor` has codes, the group with the largest magnitude gets the code of the largest magnitude."""
        values = values / factor.multiplier
        if not factor.codes:
            return _EncodedFactor(self._round_to_half(values), values.type(1))
        min_code, max_code = _get_code_range(factor)
        extreme = values.reduce_lanes(lambda a, b: select(abs(a) > abs(b), a, b))
        half = self._round_to_half(values.type(extreme / (min_code or max_code)))
        return _EncodedFactor(half, _round_and_clamp(values * _invert_scale(half), min_code, max_code))

    def _round_to_half(self, x: Value) -> Value:
        return self._target.from_half(self._target.to_half(x))

    def _refine_factor_codes(self, encoded: dict[Factor, _EncodedFactor]) -> dict[Factor, _EncodedFactor]:
        """Try every combination of adding -1, 0 or 1 to each factor's code, and return the best."""
        best = _BestCandidate(*(encoding.code for encoding in encoded.values()))
        for index in emit_loop(3 ** len(encoded)):
            candidate = {}
            for k, (factor, (half, code)) in enumerate(encoded.items()):
                neighbor = code + (index // 3**k % 3 - 1).to(f32)
                candidate[factor] = _EncodedFactor(half, _round_and_clamp(neighbor, *_get_code_range(factor)))
            error = self._compute_error(self.decode_grid(candidate))
            best.update_best(error, *(encoding.code for encoding in candidate.values()))
        return {
            factor: _EncodedFactor(encoded[factor].half, code)
            for factor, code in zip(encoded, best.values, strict=True)
        }

    def _compute_error(self, grid: _Grid) -> Value:
        zero_scale_error = self._compute_moments(grid.offset)[2]  # Every weight then decodes to the offset.
        return select(grid.scale.equals(0), zero_scale_error, self._sum_residuals(grid)[0] * grid.scale * grid.scale)
