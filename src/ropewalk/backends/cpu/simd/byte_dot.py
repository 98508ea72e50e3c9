"""The byte dot product: four unsigned weight codes times four signed activations, summed into each 32-bit lane."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ropewalk.backends.compiler.ir_builder import Value, i16, i32, u16

if TYPE_CHECKING:
    from ropewalk.backends.cpu.simd.target import Target

type PreparedWeights = tuple[Value, ...]  # codes in an implementation's operand format, reused for many tokens


@dataclass(frozen=True)
class ByteDot:
    """Sums `code * activation` exactly. This class is the portable implementation, which targets subclass.

    A sum is made by `make_initializer`, `accumulate_products` for each vector of codes, and `finalize_sum`. It starts
    from an offset, which centers the codes: `compute_offset` of the activations times minus the weights' zero point.
    No activation may be -128.
    """

    target: Target

    def compute_offset(self, terms: Value) -> Value:
        """Return the word that makes an initializer add `terms`, one per activation, to a sum."""
        return terms.to(i32).sum()

    def prepare_weights(self, codes: Value) -> PreparedWeights:
        """Convert the bytes `codes` [row][4] to the operand format of `accumulate_products`."""
        words = codes.view(u16)
        return (words & 0xFF).view(i16), (words >> 8).view(i16)

    def prepare_table_weights(self, table: Sequence[int], codes: Value) -> PreparedWeights:
        """Like `prepare_weights`, for the entries of `table` that `codes` index."""
        return self.prepare_weights(self.target.look_up_entries(table, codes))

    def make_initializer(self, weights: Sequence[PreparedWeights]) -> Callable[[Value], Value]:
        """Return a function from an offset word to the initial accumulator of a sum over `weights`."""
        return self._broadcast_word

    def accumulate_products(self, total: Value, weights: PreparedWeights, activations: Value) -> Value:
        """Return `total` plus each row's dot product with `activations`, one word of four bytes for all lanes."""
        words = self._broadcast_word(activations).view(i16)
        for products in (weights[0] * (words << 8 >> 8), weights[1] * (words >> 8)):
            pairs = products.view(i32)
            total += (pairs << 16 >> 16) + (pairs >> 16)
        return total

    def finalize_sum(self, total: Value) -> Value:
        """Convert the accumulator `total` to one int32 per row."""
        return total

    def _broadcast_word(self, word: Value) -> Value:
        return (i32 * self.target.lanes)(word)
