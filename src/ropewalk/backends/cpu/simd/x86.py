"""The primitives for x86-64: AVX2, and VNNI in 256 or 512 bits."""

from collections.abc import Callable, Sequence
from functools import reduce

import llvmlite.binding as llvm

from ropewalk.backends.compiler.ir_builder import Value, call_intrinsic, emit_assembly, i8, i16, i32, u8, u16
from ropewalk.backends.cpu.simd.abi import System
from ropewalk.backends.cpu.simd.byte_dot import ByteDot, PreparedWeights
from ropewalk.backends.cpu.simd.target import FmaHalfTarget


class _VnniByteDot(ByteDot):
    """Uses the `vpdpbusd` instruction."""

    def prepare_weights(self, codes: Value) -> PreparedWeights:
        return (codes.view(i32),)

    def accumulate_products(self, total: Value, weights: PreparedWeights, activations: Value) -> Value:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * self.target.lanes}"
        total = call_intrinsic(name, total.type, total, weights[0], self._broadcast_word(activations))
        return self.target.pin_register(total)


def _multiply_add_pairs(unsigned: Value, signed: Value) -> Value:
    return call_intrinsic("llvm.x86.avx2.pmadd.ub.sw", i16 * 16, unsigned, signed)


def _add_pairs_widening(values: Value) -> Value:
    return call_intrinsic("llvm.x86.avx2.pmadd.wd", i32 * 8, values, (i16 * 16)(1))


class _Int16ByteDot(ByteDot):
    """Accumulates in wrapping int16, two per lane, and widens once. The centered result fits, so it is exact."""

    def compute_offset(self, terms: Value) -> Value:
        halves = ([lane for lane in range(terms.type.lanes) if lane % 4 // 2 == half] for half in (0, 1))
        low, high = (terms[lanes].sum().view(u16).to(i32) for lanes in halves)
        return low | high << 16

    def prepare_weights(self, codes: Value) -> PreparedWeights:
        return (codes,)

    def make_initializer(self, weights: Sequence[PreparedWeights]) -> Callable[[Value], Value]:
        return lambda offset: self._broadcast_word(offset).view(i16)

    def accumulate_products(self, total: Value, weights: PreparedWeights, activations: Value) -> Value:
        pair_sums = _multiply_add_pairs(weights[0], self._broadcast_word(activations).view(i8))
        return self.target.pin_register(total + pair_sums)

    def finalize_sum(self, total: Value) -> Value:
        return _add_pairs_widening(total)


class _PairwiseByteDot(ByteDot):
    """Widens each pair of products immediately. For codes up to 128."""

    def prepare_weights(self, codes: Value) -> PreparedWeights:
        return (codes,)

    def accumulate_products(self, total: Value, weights: PreparedWeights, activations: Value) -> Value:
        pair_sums = _multiply_add_pairs(weights[0], self._broadcast_word(activations).view(i8))
        return self.target.pin_register(total + _add_pairs_widening(pair_sums))


class _SignMagnitudeByteDot(ByteDot):
    """For codes centered on 128, whose pairs of products would saturate: moves each weight's sign to the activation.

    Inverting an activation's bits gives -a - 1, and the initial value compensates for the ones. That is 13% faster
    than `psign`, which competes with the multiplications for execution ports.
    """

    def prepare_weights(self, codes: Value) -> PreparedWeights:
        signed = (codes ^ 0x80).view(i8)
        return abs(signed).view(u8), self.target.pin_register(signed >> 7)

    def prepare_table_weights(self, table: Sequence[int], codes: Value) -> PreparedWeights:
        magnitudes = [abs(entry - 128) for entry in table]
        signs = [-(entry < 128) for entry in table]
        return self.target.look_up_entries(magnitudes, codes), self.target.look_up_entries(signs, codes).view(i8)

    def make_initializer(self, weights: Sequence[PreparedWeights]) -> Callable[[Value], Value]:
        initial = -_add_pairs_widening(reduce(Value.__add__, [_multiply_add_pairs(*unit) for unit in weights]))
        return lambda _: initial

    def accumulate_products(self, total: Value, weights: PreparedWeights, activations: Value) -> Value:
        magnitudes, signs = weights
        inverted = self._broadcast_word(activations).view(i8) ^ signs
        return self.target.pin_register(total + _add_pairs_widening(_multiply_add_pairs(magnitudes, inverted)))


class Avx2(FmaHalfTarget):
    architecture = "x86_64"
    has_masks = True
    tuning_flags = ("fast-variable-perlane-shuffle", "fast-dpwssd")

    @property
    def tune_cpu(self) -> str:
        """With only 16 registers, scheduling instructions for the host CPU makes matmuls 3% faster."""
        return llvm.get_host_cpu_name() if self.system == System() else ""

    def pin_register(self, value: Value) -> Value:
        return emit_assembly("", "=v,0", value)

    def look_up_entries(self, table: Sequence[int], codes: Value) -> Value:
        name = "llvm.x86.avx512.pshuf.b.512" if self.lanes == 16 else "llvm.x86.avx2.pshuf.b"
        entries = [entry & 0xFF for entry in table] * (codes.type.lanes // len(table))
        return call_intrinsic(name, codes.type, codes.type(entries), codes)

    def select_byte_dot(self, max_code: int, zero_point: int, column_count: int) -> tuple[ByteDot, int]:
        for center in (zero_point, zero_point or (max_code + 1) // 2):
            max_magnitude = max(center, max_code - center)
            if column_count // 2 * max_magnitude * 127 <= 32767:
                return _Int16ByteDot(self), center
        if max_code <= 128:
            return _PairwiseByteDot(self), zero_point
        if zero_point == 128:
            return _SignMagnitudeByteDot(self), zero_point
        return ByteDot(self), zero_point

    def accumulate_int16_dot(self, word: Value, words: Value, total: Value) -> Value:
        broadcast = words.type(word).view(i16)
        pair_sums = call_intrinsic("llvm.x86.avx2.pmadd.wd", total.type, broadcast, words.view(i16))
        return self.pin_register(total + pair_sums)


class Vnni(Avx2):
    tune_cpu = ""

    def select_byte_dot(self, max_code: int, zero_point: int, column_count: int) -> tuple[ByteDot, int]:
        return _VnniByteDot(self), zero_point

    def accumulate_int16_dot(self, word: Value, words: Value, total: Value) -> Value:
        name = f"llvm.x86.avx512.vpdpwssd.{32 * self.lanes}"
        return call_intrinsic(name, total.type, total, words.type(word), words)
