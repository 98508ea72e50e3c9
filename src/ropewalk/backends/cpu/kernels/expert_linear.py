"""The grouped matmul of packed activations and stored experts, for every element type and any number of tokens.

A work item is one strip of one expert, for one tile of the plan (see `expert_plan`). It runs the loops of
`quantized_matmul`, so an output is summed in the same order whichever tokens share its tile. Activations are never
copied into the sorted order: they are packed row by row, and the kernel reads and writes through the plan's indices.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from numpy.typing import NDArray

from ropewalk.backends.compiler.fused_expression import ExpressionOperands, FusedExpression
from ropewalk.backends.compiler.fusion import PACK_ACTIVATIONS
from ropewalk.backends.compiler.ir_builder import Index, Pointer, Value, emit_if_else, emit_loop, i64, make_lane_mask
from ropewalk.backends.compiler.loop_codegen import RowEmitter
from ropewalk.backends.cpu.activation_layout import TILE_TOKENS
from ropewalk.backends.cpu.kernel_call import KernelCall, RuntimeCount, WorkGrid, WorkItem
from ropewalk.backends.cpu.kernels.expert_plan import TILE_WORDS, ExpertPlan, get_source_index_name
from ropewalk.backends.cpu.kernels.quantized_matmul import (
    STRIP_SCRATCH_BYTES,
    MatmulInputs,
    Microkernel,
    get_strip_result,
    multiply_strip,
)
from ropewalk.backends.cpu.simd import Target
from ropewalk.backends.cpu.vector_ops import get_vector_ops
from ropewalk.backends.cpu.weight_layout import STRIP_ROWS
from ropewalk.integer_math import ceil_div

# In batched decoding most experts get 2 to 4 tokens. Loops for those counts make 8 streams about 8% faster.
_MAX_UNROLLED_TOKENS = 4


class ExpertInputs(NamedTuple):
    """The kernel arguments of one grouped matmul."""

    matmul: MatmulInputs
    source_rows: Any  # by slot: the row of the packed activations
    scales: tuple[Any, ...]  # empty, or one [expert][output]
    biases: tuple[Any, ...]  # likewise


def build_expert_linear_call(expression: FusedExpression) -> KernelCall:
    """Return the call that computes `expression.kernel_values`, with `expression` as their epilogue.

    Each of those nodes has the inputs (packed activations, matrices, plan, ...). They share the plan and the shape.
    """
    nodes = expression.kernel_values
    expert_count, output_size, input_size = nodes[0].inputs[1].shape
    plan_node = nodes[0].inputs[2]
    plan = ExpertPlan.from_node(plan_node)
    microkernels = []
    inputs = []
    for node in nodes:
        activations, matrices, _, *tables = node.inputs
        scale_count = int(node.get_param("has_scale"))
        microkernels.append(Microkernel(matrices.data.layout, activations.get_param("activation_layout")))
        inputs.append(
            ExpertInputs(
                matmul=MatmulInputs(matrix=matrices.data.matrix, activations=activations, up_projections=()),
                source_rows=getattr(plan, get_source_index_name(activations)),
                scales=tuple(tables[:scale_count]),
                biases=tuple(tables[scale_count:]),
            )
        )
    expert_bytes = sum(node.inputs[1].data.nbytes for node in nodes) // expert_count
    type_names = "+".join(microkernel.weight_layout.type.name for microkernel in microkernels)

    def estimate_cost(words: NDArray[Any]) -> tuple[int, int]:
        tile_count, slot_count = int(words[0]), int(words[1 + expert_count])
        return expert_bytes * tile_count, 2 * slot_count * output_size * input_size * len(nodes)

    return KernelCall(
        kernel=compute_expert_linear,
        profile_name="expert_linear",
        grid=WorkGrid(RuntimeCount(plan_node), part_count=ceil_div(output_size, STRIP_ROWS)),
        constants=(tuple(microkernels), expression),
        arguments={
            "inputs": tuple(inputs),
            "plan": plan,
            "operands": expression.get_operands(),
            "sizes": (output_size, nodes[0].shape[1]),
        },
        scratch_bytes=len(nodes) * (STRIP_SCRATCH_BYTES + 8 * TILE_TOKENS),
        label=f"{type_names} {output_size}x{input_size}",
        cost=estimate_cost,
    )


def compute_expert_linear(
    target: Target,
    item: WorkItem,
    microkernels: tuple[Microkernel, ...],
    expression: FusedExpression,
    *,
    inputs: tuple[ExpertInputs, ...],
    plan: ExpertPlan,
    operands: ExpressionOperands,
    sizes: tuple[Value, Value],
) -> None:
    """Compute the strip `item.part_index` for the tile `item.start`, and apply the epilogue."""
    output_size, k = sizes
    expert, start, stop = (plan.tiles[item.start * TILE_WORDS + index] for index in range(TILE_WORDS))
    row_offsets = (item.scratch + len(inputs) * STRIP_SCRATCH_BYTES).cast(i64)  # [matmul][token of the tile], in bytes
    record_sizes = [microkernel.activation_layout.record_bytes for microkernel in microkernels]
    column = item.part_index * STRIP_ROWS

    def get_coordinates(slot: Value) -> list[Value]:
        if len(operands.results[0].strides) == 1:  # the expression has merged the token and rank axes
            return [plan.rows[slot]]
        return [plan.tokens[slot], plan.rows[slot] - plan.tokens[slot] * k]

    for slot in emit_loop(start, stop):
        for node, result in zip(expression.results, operands.results, strict=True):
            if node.op is not PACK_ACTIVATIONS:  # the rows are scattered, so the hardware does not prefetch them
                for offset in (0, STRIP_ROWS // 2):
                    (result.get_row_pointer(get_coordinates(slot)) + column + offset).prefetch(level=2)
        for index, (matmul, source_rows, _, _) in enumerate(inputs):
            row_bytes = matmul.matrix.steps * record_sizes[index]
            row_offsets[index * TILE_TOKENS + slot - start] = source_rows[slot] * row_bytes

    def locate_records(index: int, step: Value) -> Callable[[Index, int], Pointer]:
        records = inputs[index].matmul.activations + step * record_sizes[index]
        return lambda first, offset: records + (row_offsets + first)[index * TILE_TOKENS + offset]

    strip = expert * ((output_size + STRIP_ROWS - 1) // STRIP_ROWS) + item.part_index
    tile = replace(item, start=start, stop=stop, part_index=strip)
    is_int8 = all(microkernel.activation_layout.terms is not None for microkernel in microkernels)
    matmuls = [expert_inputs.matmul for expert_inputs in inputs]
    multiply_strip(target, tile, microkernels, matmuls, locate_records, _MAX_UNROLLED_TOKENS if is_int8 else 1)

    for is_full in emit_if_else(column + STRIP_ROWS <= output_size):
        mask = None if is_full else make_lane_mask(output_size - column, STRIP_ROWS)
        for slot in emit_loop(start, stop):
            sums = []
            for index, (_, _, scales, biases) in enumerate(inputs):
                total = get_strip_result(item, index, slot - start).load(STRIP_ROWS)
                for scale in scales:
                    total *= (scale + expert * output_size + column).load(STRIP_ROWS, mask)
                for bias in biases:
                    total += (bias + expert * output_size + column).load(STRIP_ROWS, mask)
                sums.append(total)
            emitter = RowEmitter(get_vector_ops(target), expression, operands, get_coordinates(slot), item.unit_count)
            emitter.emit_vector(column, mask, sums)
