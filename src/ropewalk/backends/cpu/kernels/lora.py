"""The two matmuls of a LoRA adapter, which are too narrow for panels: the down projection and the up projection."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

from ropewalk.backends.compiler.ir_builder import (
    Pointer,
    Value,
    Variable,
    emit_loop,
    emit_tiled_loop,
    emit_vector_loop,
    f32,
    make_lane_mask,
    minimum,
)
from ropewalk.backends.cpu.kernel_call import KernelCall, WorkGrid, WorkItem
from ropewalk.backends.cpu.kernels.register_tiles import make_zero_tile, multiply_tile
from ropewalk.backends.cpu.simd import Target
from ropewalk.backends.cpu.weight_layout import STRIP_ROWS
from ropewalk.backends.graph import Node
from ropewalk.integer_math import ceil_div

_TOKENS_PER_ITEM = 16
_RANKS_PER_ITEM = 4


def build_down_projection_call(node: Node) -> KernelCall:
    x, lora_a = node.inputs
    rank, input_size = lora_a.shape
    return KernelCall(
        kernel=compute_down_projection,
        profile_name="project",
        grid=WorkGrid(node.shape[0], units_per_item=_TOKENS_PER_ITEM, part_count=ceil_div(rank, _RANKS_PER_ITEM)),
        constants=(),
        arguments={"x": x, "lora_a": lora_a, "out": node, "rank": rank, "input_size": input_size},
    )


def compute_down_projection(
    target: Target, item: WorkItem, *, x: Pointer, lora_a: Pointer, out: Pointer, rank: Value, input_size: Value
) -> None:
    """Compute `x` [token][input] times the transpose of `lora_a` [rank][input], with the lanes along the inputs."""
    rank_indices = [minimum(item.part_index * _RANKS_PER_ITEM + index, rank - 1) for index in range(_RANKS_PER_ITEM)]
    for first, count in emit_tiled_loop(item.stop - item.start, (target.registers // 8, 1)):
        tokens = [item.start + first + index for index in range(count)]
        accumulators = [[Variable((f32 * target.lanes)(0)) for _ in rank_indices] for _ in tokens]
        for column, mask in emit_vector_loop(input_size, target.lanes):
            weight_rows = [(lora_a + row * input_size + column).load(target.lanes, mask) for row in rank_indices]
            for token, totals in zip(tokens, accumulators, strict=True):
                values = (x + token * input_size + column).load(target.lanes, mask)
                for weights, total in zip(weight_rows, totals, strict=True):
                    total.value = target.fma(values, weights, total.value)
        for token, totals in zip(tokens, accumulators, strict=True):
            for rank_index, total in zip(rank_indices, totals, strict=True):
                out[token * rank + rank_index] = total.value.sum()


class UpProjection(NamedTuple):
    """The kernel arguments for `projected` times `lora_b`, which initializes the base matmul's accumulators."""

    projected: Any  # [token][rank]
    lora_b: Any  # [rank][output]
    rank: Any
    output_size: Any

    @staticmethod
    def from_nodes(projected: Node, lora_b: Node) -> UpProjection:
        rank, output_size = lora_b.shape
        return UpProjection(projected=projected, lora_b=lora_b, rank=rank, output_size=output_size)

    def write_strip(self, target: Target, item: WorkItem, result: Pointer) -> None:
        """Store the item's strip of outputs at `result`, as [token][STRIP_ROWS]."""
        column = item.part_index * STRIP_ROWS
        offsets = range(0, STRIP_ROWS, target.lanes)
        masks = [make_lane_mask(self.output_size - column - offset, target.lanes) for offset in offsets]

        def load_weights(k: Value) -> list[Value]:
            row = self.lora_b + k * self.output_size + column
            return [(row + offset).load(target.lanes, mask) for offset, mask in zip(offsets, masks, strict=True)]

        def load_projected(first: Value, token: int, k: Value) -> Value:
            return self.projected[(item.start + first + token) * self.rank + k]

        for k in emit_loop(self.rank):
            for line_offset in (0, STRIP_ROWS // 2):
                (self.lora_b + k * self.output_size + column + 2 * STRIP_ROWS + line_offset).prefetch()
        for first, count in emit_tiled_loop(item.stop - item.start, (max(1, 8 // len(offsets)), 1)):
            zeros = make_zero_tile(target, f32, count, STRIP_ROWS)
            sums = multiply_tile(target.fma, zeros, partial(load_projected, first), load_weights, 0, self.rank)
            for token, totals in enumerate(sums):
                for offset, total in zip(offsets, totals, strict=True):
                    (result + (first + token) * STRIP_ROWS + offset).store(total)
