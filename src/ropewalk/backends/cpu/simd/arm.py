"""The primitives for AArch64: NEON, with and without the dot product extension."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from ropewalk.backends.compiler.ir_builder import (
    Pointer,
    Value,
    call_intrinsic,
    concatenate,
    emit_assembly,
    i8,
    i16,
    i32,
    u8,
    u32,
)
from ropewalk.backends.cpu.simd.byte_dot import ByteDot, PreparedWeights
from ropewalk.backends.cpu.simd.target import FmaHalfTarget


@dataclass(frozen=True)
class _SignedByteDot(ByteDot):
    """NEON multiplies signed bytes by signed bytes. If `bias` is subtracted from the codes, they need no offset."""

    bias: int

    def prepare_weights(self, codes: Value) -> PreparedWeights:
        return ((codes - self.bias).view(i8),)

    def prepare_table_weights(self, table: Sequence[int], codes: Value) -> PreparedWeights:
        return (self.target.look_up_entries([entry - self.bias for entry in table], codes).view(i8),)

    def make_initializer(self, weights: Sequence[PreparedWeights]) -> Callable[[Value], Value]:
        return (lambda _: (i32 * 4)(0)) if self.bias else self._broadcast_word


class _SdotByteDot(_SignedByteDot):
    """Uses the `sdot` instruction."""

    def accumulate_products(self, total: Value, weights: PreparedWeights, activations: Value) -> Value:
        broadcast = self._broadcast_word(activations).view(i8)
        total = call_intrinsic("llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, weights[0], broadcast)
        return self.target.pin_register(total)


def _multiply_bytes(weights: Value, activations: Value) -> list[Value]:
    """Return the int16 products of the first two rows' bytes, and those of the last two rows'."""
    return [
        call_intrinsic("llvm.aarch64.neon.smull.v8i16", i16 * 8, weights[half], activations[half])
        for half in (slice(8), slice(8, 16))
    ]


def _add_pairs_widening(values: Value) -> Value:
    return call_intrinsic("llvm.aarch64.neon.saddlp.v4i32.v8i16", i32 * 4, values)


def _add_pairs(low: Value, high: Value) -> Value:
    return call_intrinsic(f"llvm.aarch64.neon.addp.{low.type.suffix}", low.type, low, high)


class _Int16ByteDot(_SignedByteDot):
    """Accumulates in int16, with four accumulators per row, and widens once."""

    def make_initializer(self, weights: Sequence[PreparedWeights]) -> Callable[[Value], Value]:
        return lambda _: (i16 * 16)(0)

    def accumulate_products(self, total: Value, weights: PreparedWeights, activations: Value) -> Value:
        low, high = _multiply_bytes(weights[0], self._broadcast_word(activations).view(i8))
        return concatenate([self.target.pin_register(total[:8] + low), self.target.pin_register(total[8:] + high)])

    def finalize_sum(self, total: Value) -> Value:
        return _add_pairs(_add_pairs_widening(total[:8]), _add_pairs_widening(total[8:]))


class _PairwiseByteDot(_SignedByteDot):
    """Widens each pair of products immediately. A pair's sum fits an int16, because no activation is -128."""

    def accumulate_products(self, total: Value, weights: PreparedWeights, activations: Value) -> Value:
        products = _multiply_bytes(weights[0], self._broadcast_word(activations).view(i8))
        return self.target.pin_register(total + _add_pairs_widening(_add_pairs(*products)))


def _shuffle_bytes(entries: Value, indices: Value) -> Value:
    return call_intrinsic("llvm.aarch64.neon.tbl1.v16i8", entries.type, entries, indices)


def _fits_int8(max_code: int, zero_point: int) -> bool:
    return zero_point <= 128 and max_code - zero_point < 128


class Neon(FmaHalfTarget):
    architecture = "aarch64"
    float_accumulator_count = 16  # Apple's cores issue four FMAs per cycle, with a latency of four cycles

    def pin_register(self, value: Value) -> Value:
        return emit_assembly("", "=w,0", value)

    def make_scalar_reader(self, address: Pointer) -> Callable[[int], Value]:
        """A multiplication can take one lane of a register as an operand, so one load serves four scalars."""
        load_vector = cache(lambda first: (address + first).load(4))
        return lambda index: load_vector(index // 4 * 4)[index % 4]

    def move_bits(self, words: Value, width: int, source_bit: int, target_bit: int) -> Value:
        """NEON shifts single bytes, which often makes the mask redundant."""
        codes = words.view(u8)
        shifted = codes >> source_bit - target_bit if source_bit >= target_bit else codes << target_bit - source_bit
        return (shifted & (1 << width) - 1 << target_bit).view(u32)

    def look_up_entries(self, table: Sequence[int], codes: Value) -> Value:
        entries = [entry & 0xFF for entry in table] * (16 // len(table))
        return _shuffle_bytes(codes.type(entries), codes)

    def select_byte_dot(self, max_code: int, zero_point: int, column_count: int) -> tuple[ByteDot, int]:
        if column_count // 4 * max(zero_point, max_code - zero_point) * 127 <= 32767:
            return _Int16ByteDot(self, zero_point), zero_point
        if _fits_int8(max_code, zero_point):
            return _PairwiseByteDot(self, zero_point), zero_point
        return ByteDot(self), zero_point

    def accumulate_int16_dot(self, word: Value, words: Value, total: Value) -> Value:
        order = (u8 * 16)([4 * lane + 2 * half + byte for half in (0, 1) for lane in range(4) for byte in (0, 1)])
        factors = (i32 * 2)(word).view(i16)
        halves = _shuffle_bytes(words.view(u8), order).view(i16)
        for half in (0, 1):
            operands = halves[4 * half : 4 * half + 4], (i16 * 4)(factors[half])
            total = self.pin_register(total + call_intrinsic("llvm.aarch64.neon.smull.v4i32", total.type, *operands))
        return total


class NeonDot(Neon):
    def select_byte_dot(self, max_code: int, zero_point: int, column_count: int) -> tuple[ByteDot, int]:
        if max_code < 128:  # the codes are already valid signed bytes
            return _SdotByteDot(self, 0), zero_point
        if _fits_int8(max_code, zero_point):
            return _SdotByteDot(self, zero_point), zero_point
        return ByteDot(self), zero_point
