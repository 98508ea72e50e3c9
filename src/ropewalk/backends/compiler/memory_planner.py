"""Packs a program's intermediate values into one arena, reusing memory between values with disjoint lifetimes."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

from ropewalk.integer_math import ceil_div

BUFFER_ALIGNMENT = 64  # bytes: a cache line, and the widest vector


class Lifetime(NamedTuple):
    """A buffer that is live from `first_stage` to `last_stage`, inclusive."""

    nbytes: int
    first_stage: int
    last_stage: int


def align_size(nbytes: int) -> int:
    """Round `nbytes` up to a multiple of BUFFER_ALIGNMENT."""
    return ceil_div(nbytes, BUFFER_ALIGNMENT) * BUFFER_ALIGNMENT


def plan_arena[Key: Hashable](lifetimes: Mapping[Key, Lifetime]) -> tuple[dict[Key, int], int]:
    """Return each buffer's offset and the arena size, in bytes. Buffers that are live together never overlap."""
    offsets: dict[Key, int] = {}
    live_blocks: list[tuple[int, int, int]] = []  # start, end, last stage
    arena_bytes = 0
    for key, (nbytes, first_stage, last_stage) in sorted(lifetimes.items(), key=lambda item: item[1].first_stage):
        live_blocks = sorted(block for block in live_blocks if block[2] >= first_stage)
        size = align_size(nbytes)
        start = 0
        for block_start, block_end, _ in live_blocks:  # first fit
            if start + size <= block_start:
                break
            start = max(start, block_end)
        offsets[key] = start
        live_blocks.append((start, start + size, last_stage))
        arena_bytes = max(arena_bytes, start + size)
    return offsets, arena_bytes
