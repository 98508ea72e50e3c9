"""The register tile, which is the inner loop of every matmul of two float arrays, and the transpose that feeds it.

A *register tile* is a block of the result whose accumulators all stay in vector registers. A *slab* is as many columns
as a full tile is wide. Operands are copied into slabs so that a tile reads them contiguously.
"""

from collections.abc import Callable, Sequence

from ropewalk.backends.compiler.ir_builder import Index, Type, Value, Variable, concatenate, emit_loop
from ropewalk.backends.cpu.simd import Target

MAX_TILE_ROWS = 6  # A tile of this many rows and one slab of columns takes three quarters of the registers.


def get_lane_count(target: Target, element_bits: int) -> int:
    """Return how many elements of `element_bits` bits fit in a vector."""
    return target.lanes * 32 // element_bits


def get_slab_width(target: Target, element_bits: int) -> int:
    """Return how many columns of `element_bits` bits a full register tile has."""
    return get_lane_count(target, element_bits) * target.registers // 8


def make_zero_tile(target: Target, element: Type, row_count: int, width: int) -> list[list[Value]]:
    """Return zero accumulators [row][vector] for a tile of `width` columns."""
    lanes = get_lane_count(target, element.bits)
    return [[(element * lanes)(0)] * (width // lanes)] * row_count


def multiply_tile(
    multiply_add: Callable[[Value, Value, Value], Value],
    initial: Sequence[Sequence[Value]],
    load_left: Callable[[int, Value], Value],
    load_right: Callable[[Value], Sequence[Value]],
    start: Index,
    stop: Index,
) -> list[list[Value]]:
    """Return the tile [row][vector] of `initial` plus the scalar `load_left(row, k)` times the vectors `load_right(k)`.

    The terms are added in order of k, from `start` to `stop`.
    """
    accumulators = [[Variable(value) for value in row] for row in initial]
    for k in emit_loop(start, stop):
        vectors = load_right(k)
        for row, totals in enumerate(accumulators):
            scalar = load_left(row, k)
            for vector, total in zip(vectors, totals, strict=True):
                total.value = multiply_add(scalar, vector, total.value)
    return [[total.value for total in totals] for totals in accumulators]


def transpose_square(vectors: Sequence[Value]) -> list[Value]:
    """Transpose the square matrix whose rows are `vectors`.

    Each round swaps the off-diagonal blocks of squares that are twice as large as in the previous round.
    """
    size = len(vectors)
    rows = list(vectors)
    block = 1
    while block < size:
        for upper in (row for row in range(size) if not row & block):
            pair = concatenate([rows[upper], rows[upper + block]])
            rows[upper] = pair[[size + i - block if i & block else i for i in range(size)]]
            rows[upper + block] = pair[[size + i if i & block else i + block for i in range(size)]]
        block *= 2
    return rows
