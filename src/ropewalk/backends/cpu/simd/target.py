"""The portable implementations of the primitives that differ between instruction sets, which override them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from ropewalk.backends.compiler.ir_builder import (
    Operand,
    Pointer,
    Value,
    call_intrinsic,
    call_overloaded,
    f16,
    f32,
    i32,
    minimum,
    promote_operands,
    select,
    u16,
    u32,
)
from ropewalk.backends.cpu.simd.abi import System
from ropewalk.backends.cpu.simd.byte_dot import ByteDot


@dataclass(frozen=True)
class Target:
    """An instruction set on a system. Its methods emit IR for the function that is being traced."""

    name: str
    lanes: int = field(repr=False)  # 32-bit lanes in a vector
    registers: int = field(repr=False)  # vector registers
    features: tuple[str, ...] = field(repr=False)  # all that the compiler may use beyond the architecture's baseline
    system: System = field(default=System(), repr=False)

    architecture: ClassVar[str] = ""  # empty if the target runs on any
    has_masks: ClassVar[bool] = False  # whether it has masked loads and stores
    float_accumulator_count: ClassVar[int] = 8  # independent sums that are needed to saturate the FMA units
    tuning_flags: ClassVar[tuple[str, ...]] = ()  # LLVM takes them in the same list as the features

    @property
    def matches_system(self) -> bool:
        return self.architecture in ("", self.system.architecture)

    @property
    def tune_cpu(self) -> str:
        """The CPU to schedule instructions for, or "" for none."""
        return ""

    @property
    def llvm_options(self) -> dict[str, str]:
        flags = self.features + self.tuning_flags + self.system.features
        return {"cpu": self.system.baseline_cpu, "features": ",".join(f"+{flag}" for flag in flags)}

    def emit_pause(self) -> None:
        """Emit the delay of one spin-wait iteration. ARM's `yield` takes no time on most cores, so ARM uses `isb`."""
        if self.system.architecture == "x86_64":
            call_intrinsic("llvm.x86.sse2.pause", None)
        elif self.system.architecture == "aarch64":
            call_intrinsic("llvm.aarch64.isb", None, i32(15))

    def pin_register(self, value: Value) -> Value:
        """Return `value` behind an optimization barrier. LLVM would reassociate integer sums and spill registers."""
        return value

    def fma(self, a: Operand, b: Operand, c: Operand) -> Value:
        """Return a * b + c, rounded once if the CPU has a fused multiply-add."""
        a, b, c = promote_operands(a, b, c)
        return a * b + c

    def from_half(self, bits: Value) -> Value:
        """Return the float32 values of the float16 bit patterns `bits`."""
        words = bits.to(u32)
        shifted = (words & 0x7FFF) << 13
        finite = (shifted.view(f32) * 2.0**112).view(u32)  # adjusts the exponent's bias, for subnormals too
        return (select(shifted >= 0x7C00 << 13, shifted | 0x7F800000, finite) | (words & 0x8000) << 16).view(f32)

    def to_half(self, x: Value) -> Value:
        """Return the bit patterns of the float16 values nearest to `x`, ties to even."""
        magnitude = abs(x).view(u32)
        normal = minimum((magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13, 0x7C00)
        subnormal = (abs(x) + 0.5).view(u32) - 0x3F000000  # At 0.5, a float32's ULP is the smallest float16.
        bits = select(magnitude > 0x7F800000, 0x7E00, select(magnitude < 113 << 23, subnormal, normal))
        return (bits | x.view(u32) >> 16 & 0x8000).to(u16)

    def make_scalar_reader(self, address: Pointer) -> Callable[[int], Value]:
        """Return a function that loads the 32-bit element at an index from `address`, to multiply a vector by.

        All four elements of the aligned group that contains the index must be readable.
        """
        return address.__getitem__

    def move_bits(self, words: Value, width: int, source_bit: int, target_bit: int) -> Value:
        """In each byte of the u32s `words`, move `width` bits from `source_bit` to `target_bit` and clear the rest."""
        shifted = words >> source_bit - target_bit if source_bit >= target_bit else words << target_bit - source_bit
        return shifted & 0x01010101 * ((1 << width) - 1 << target_bit)

    def look_up_entries(self, table: Sequence[int], codes: Value) -> Value:
        """Return `table[code]` for each byte of `codes`. The table has 2, 4, 8 or 16 bytes."""
        choices = [codes.type(entry & 0xFF) for entry in table]
        for bit in range(len(table).bit_length() - 1):
            is_set = (codes & 1 << bit).not_equals(0)
            choices = [select(is_set, high, low) for low, high in zip(choices[::2], choices[1::2], strict=True)]
        return choices[0]

    def select_byte_dot(self, max_code: int, zero_point: int, column_count: int) -> tuple[ByteDot, int]:
        """Return the fastest ByteDot for sums of `column_count` codes in 0..`max_code`, and the center to subtract.

        The center is `zero_point`, except that an implementation may need another one when `zero_point` is 0.
        """
        return ByteDot(self), zero_point

    def accumulate_int16_dot(self, word: Value, words: Value, total: Value) -> Value:
        """Return `total` plus the dot product of `word` with each lane of `words`. Each int32 holds two int16s."""
        broadcast = words.type(word)
        return total + (broadcast << 16 >> 16) * (words << 16 >> 16) + (broadcast >> 16) * (words >> 16)


class FmaHalfTarget(Target):
    """A target with FMA and float16 conversion instructions. Without them, LLVM would emit library calls for these."""

    def fma(self, a: Operand, b: Operand, c: Operand) -> Value:
        return call_overloaded("fma", a, b, c)

    def from_half(self, bits: Value) -> Value:
        return bits.view(f16).to(f32)

    def to_half(self, x: Value) -> Value:
        return x.to(f16).view(u16)
