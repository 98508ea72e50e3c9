"""The memory layout of a matmul's packed activations: [token tile][step][token] records.

A *tile* of tokens is up to 64 of them, which all use a step of weights once it is unpacked. A *record* is one token's
activations for one step of 32 columns.

For float weights a record is 32 floats. For quantized weights it is 32 int8 codes, their float scale, and one 32-bit
word for each term that the weights' types need. One packed buffer serves every matmul that shares the activations.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ropewalk.backends.compiler.ir_builder import Pointer, Value, f32, i8, i16, i32, maximum, minimum, select
from ropewalk.backends.cpu import simd
from ropewalk.backends.cpu.weight_layout import STEP_COLUMNS

TILE_TOKENS = 64


class OffsetTerm(NamedTuple):
    """The initial value of a byte dot product over some columns, which subtracts `center` from each weight code."""

    byte_dot: simd.ByteDot
    center: int
    first_column: int
    column_count: int


@dataclass(frozen=True)
class SumTerm:
    """The float sum of some columns' quantized activations, which multiplies the weights' minimum."""

    first_column: int
    column_count: int


@dataclass(frozen=True)
class BoundTerm:
    """`max_fine_value` times the sum of the activation codes of one sign.

    It bounds how much the weights' unread fine bits can change a dot product.
    """

    max_fine_value: int
    positive: bool


type RecordTerm = OffsetTerm | SumTerm | BoundTerm


@dataclass(frozen=True)
class ActivationLayout:
    """The contents of a record: int8 codes followed by `terms`, or floats if `terms` is None."""

    terms: tuple[RecordTerm, ...] | None
    is_row_major: bool = False  # [token][step] without tiles, for experts, which each read a subset of the tokens

    @staticmethod
    def from_terms(terms: Iterable[RecordTerm]) -> ActivationLayout:
        """Return the int8 layout that provides `terms`. An offset whose center is 0 is always 0, and is omitted."""
        return ActivationLayout(tuple(term for term in terms if not isinstance(term, OffsetTerm) or term.center))

    @property
    def record_bytes(self) -> int:
        return 4 * STEP_COLUMNS if self.terms is None else STEP_COLUMNS + 4 + 4 * len(self.terms)

    def get_record_pointer(
        self, packed: Pointer, token: Value, step: Value | int, token_count: Value, step_count: Value
    ) -> Pointer:
        """Return the address of the record of `token` and `step` in the buffer `packed`."""
        tile_start = token // TILE_TOKENS * TILE_TOKENS
        index = tile_start * step_count + step * minimum(token_count - tile_start, TILE_TOKENS) + token - tile_start
        return packed + index * self.record_bytes

    def get_scale_address(self, record: Pointer) -> Pointer:
        return (record + STEP_COLUMNS).cast(f32)

    def get_term_address(self, record: Pointer, term: RecordTerm) -> Pointer:
        assert self.terms is not None
        return (record + STEP_COLUMNS + 4 + 4 * self.terms.index(term)).cast(f32 if isinstance(term, SumTerm) else i32)

    def write_record(self, record: Pointer, values: Value) -> None:
        """Store the 32 float32 `values` at `record`, quantizing them if this is an int8 layout."""
        if self.terms is None:
            record.cast(f32).store(values)
            return
        max_abs = abs(values).view(i32).max().view(f32)  # Compared as integers, a NaN is the maximum and propagates.
        scale = max_abs / 127
        codes = simd.round_to_int(values * select(max_abs > 1e-30, 127 / max_abs, 0))[1].to(i16)
        record.cast(i8).store(codes.to(i8))
        self.get_scale_address(record).store(scale)
        for term in self.terms:
            if isinstance(term, BoundTerm):
                word = (maximum if term.positive else minimum)(codes, 0).sum().to(i32) * term.max_fine_value
            else:
                term_codes = codes[term.first_column : term.first_column + term.column_count]
                if isinstance(term, SumTerm):
                    word = scale * term_codes.sum().to(f32)
                else:
                    word = term.byte_dot.compute_offset(term_codes * -term.center)
            self.get_term_address(record, term).store(word)
