"""Sorts a step's (token, rank) assignments by expert, and moves rows into and out of that order.

An assignment's *row* is `token * k + rank`, and its *slot* is its index in the sorted order. The sort is stable. A
*tile* is up to TILE_TOKENS consecutive slots of one expert.
"""

from __future__ import annotations

from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from ropewalk.backends.compiler import views
from ropewalk.backends.compiler.ir_builder import Pointer, Value, Variable, clamp_index, emit_if, emit_loop, minimum
from ropewalk.backends.cpu.activation_layout import TILE_TOKENS
from ropewalk.backends.cpu.kernel_call import KernelCall, WorkGrid, WorkItem, get_units_per_item
from ropewalk.backends.cpu.kernels.gather import gather_rows
from ropewalk.backends.cpu.simd import Target
from ropewalk.backends.graph import Node, Op, get_max_size

PLAN_EXPERTS = Op("plan_experts")
PERMUTE_ROWS = Op("permute_expert_rows")
TILE_WORDS = 3  # the expert, and the start and stop of its slots
_TOKEN_UNROLL = 4  # the matmul is fastest for a multiple of this many tokens


class ExpertPlan(NamedTuple):
    """The int64 arrays of a plan, in their order in memory."""

    tile_count: Any
    starts: Any  # [expert_count + 1]: each expert's first slot
    tiles: Any  # [tile][TILE_WORDS]
    rows: Any  # by slot
    tokens: Any  # by slot
    slots: Any  # by row

    @staticmethod
    def from_node(plan: Node) -> ExpertPlan:
        """Return views of the parts of `plan`."""
        sizes = _get_part_sizes(plan.inputs[0], plan.get_param("expert_count"))
        parts = zip(sizes, accumulate(sizes, initial=0), strict=False)
        return ExpertPlan(*(views.make_view(plan, (size,), (1,), offset) for size, offset in parts))


def _get_part_sizes(expert_ids: Node, expert_count: int) -> list[int]:
    slot_count = get_max_size(expert_ids.shape[0]) * expert_ids.shape[1]
    max_tile_count = slot_count // TILE_TOKENS + expert_count
    return [1, expert_count + 1, TILE_WORDS * max_tile_count, slot_count, slot_count, slot_count]


def make_plan(expert_ids: Node, expert_count: int) -> Node:
    """Return the node that holds the ExpertPlan of `expert_ids`."""
    shape = (sum(_get_part_sizes(expert_ids, expert_count)),)
    return Node(PLAN_EXPERTS, (expert_ids,), shape, np.dtype(np.int64), (("expert_count", expert_count),))


def build_plan_call(node: Node) -> KernelCall:
    (expert_ids,) = node.inputs
    token_count, k = expert_ids.shape
    expert_count = node.get_param("expert_count")
    return KernelCall(
        kernel=plan_experts,
        grid=WorkGrid(1),
        constants=(),
        arguments={
            "expert_ids": expert_ids,
            "plan": ExpertPlan.from_node(node),
            "sizes": (token_count, k, expert_count),
        },
        scratch_bytes=8 * expert_count,
    )


def plan_experts(_: Target, item: WorkItem, *, expert_ids: Pointer, plan: ExpertPlan, sizes: tuple[Value, ...]) -> None:
    """Write `plan` by a counting sort. An expert's slots are divided evenly among its tiles."""
    token_count, k, expert_count = sizes
    counters = item.scratch.cast(plan.starts.element)  # each expert's slot count, and later its next free slot
    for expert in emit_loop(expert_count):
        counters[expert] = 0
    for row in emit_loop(token_count * k):
        counters[clamp_index(expert_ids[row], expert_count)] += 1

    tile_count = Variable(0)
    plan.starts[0] = 0
    for expert in emit_loop(expert_count):
        start = plan.starts[expert]
        slot_count = counters[expert]
        counters[expert] = start
        plan.starts[expert + 1] = start + slot_count
        with emit_if(slot_count > 0):
            part_count = (slot_count + TILE_TOKENS - 1) // TILE_TOKENS
            tile_size = (slot_count + _TOKEN_UNROLL * part_count - 1) // (_TOKEN_UNROLL * part_count) * _TOKEN_UNROLL
            for offset in emit_loop(0, slot_count, tile_size):
                fields = expert, start + offset, start + minimum(offset + tile_size, slot_count)
                for index, field in enumerate(fields):
                    plan.tiles[tile_count.value * TILE_WORDS + index] = field
                tile_count.value += 1
    plan.tile_count[0] = tile_count.value

    for token in emit_loop(token_count):
        for row in emit_loop(token * k, token * k + k):
            counter = counters + clamp_index(expert_ids[row], expert_count)
            slot = counter[0]
            counter[0] = slot + 1
            plan.rows[slot] = row
            plan.tokens[slot] = token
            plan.slots[row] = slot


def get_source_index_name(source: Node) -> str:
    """Return the field of ExpertPlan that maps a slot to its row of `source`, which the experts share if it is 2-D."""
    return "tokens" if len(source.shape) == 2 else "rows"


def make_permutation(source: Node, plan: Node, index_name: str) -> Node:
    """Return [token_count, k, size], whose flat row i is the row of `source` at the plan's `index_name`[i]."""
    shape = (*plan.inputs[0].shape, source.shape[-1])
    return type(source)(PERMUTE_ROWS, (source, plan), shape, source.dtype, (("index_name", index_name),))


def build_permute_call(node: Node) -> KernelCall:
    source, plan = node.inputs
    token_count, k, row_size = node.shape
    indices = getattr(ExpertPlan.from_node(plan), node.get_param("index_name"))
    return KernelCall(
        kernel=permute_expert_rows,
        grid=WorkGrid(token_count, units_per_item=get_units_per_item(k * row_size)),
        constants=(),
        arguments={"source": source, "indices": indices, "out": node, "k": k, "row_size": row_size},
    )


def permute_expert_rows(
    target: Target, item: WorkItem, *, source: Pointer, indices: Pointer, out: Pointer, k: Value, row_size: Value
) -> None:
    """Fill the k rows of each of the item's tokens."""
    rows = WorkItem(item.start * k, item.stop * k, item.unit_count * k, item.part_index, item.scratch)
    gather_rows(target, rows, source=source, indices=indices, out=out, row_size=row_size, row_count=rows.unit_count)
