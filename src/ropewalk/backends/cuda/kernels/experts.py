"""The matmuls of a mixture of experts. An assignment is a token and one of its k experts.

With stored weights, a plan groups each expert's assignments into work items, which the direct matmul takes as tokens.
The order within a group is arbitrary and changes no result.
"""

import math
from typing import Any, NamedTuple

from ropewalk.backends.compiler import views
from ropewalk.backends.compiler.fused_expression import ExpressionOperands
from ropewalk.backends.compiler.ir_builder import Pointer, Value, Variable, clamp_index, emit_if, i32, i64, minimum, u8
from ropewalk.backends.cuda import ptx
from ropewalk.backends.cuda.activation_layout import TOKEN_TILE, ActivationLayout
from ropewalk.backends.cuda.expression_codegen import Column, ElementEmitter, GpuExpression
from ropewalk.backends.cuda.kernel_call import Block, CallContext, KernelCall, make_scratch
from ropewalk.backends.cuda.kernels.quantized_matmul import MatmulSpec, emit_segment_sums, get_matmul_spec, load_result
from ropewalk.backends.cuda.weight_layout import PANEL_ROWS
from ropewalk.backends.graph import Node
from ropewalk.integer_math import ceil_div

_MAX_UNPLANNED_TOKENS = 2  # few assignments then share an expert, so each is its own work item
_HEADER_WORDS = 2  # of a work item: its expert and its size; its assignments follow


class Routing(NamedTuple):
    expert_ids: Any
    token_count: Any
    k: Any
    expert_count: Any

    @staticmethod
    def from_ids(expert_ids: Node, expert_count: int) -> "Routing":
        return Routing(expert_ids, expert_ids.shape[0], expert_ids.shape[1], expert_count)

    @property
    def assignment_count(self) -> Value:
        return self.token_count * self.k

    def load_expert(self, assignment: Value) -> Value:
        return clamp_index(self.expert_ids[assignment], self.expert_count.to(i64)).to(i32)


class ExpertOperands(NamedTuple):
    routing: Routing
    items: tuple[Any, ...]  # the plan, if there is one
    weights: tuple[Any, ...]
    activations: tuple[Any, ...]
    assignments_per_row: tuple[Any, ...]  # of each of the activations: k or 1
    scales: tuple[tuple[Any, ...], ...]  # for each matrix, [expert, row] if it has one
    biases: tuple[tuple[Any, ...], ...]
    row_count: Any
    row_block_count: Any
    epilogue: ExpressionOperands
    inner_shape: tuple[Any, ...]  # the epilogue's leading axes after the first


def build_expert_calls(expression: GpuExpression, context: CallContext) -> list[KernelCall]:
    """Return the calls for the expert matmuls that are the kernel values of `expression`."""
    matmuls = expression.kernel_values
    tokens, k, row_count = matmuls[0].shape
    expert_count = matmuls[0].inputs[1].shape[0]
    token_bound = context.get_bound(tokens)
    routing = Routing.from_ids(matmuls[0].inputs[2], expert_count)
    spec, sources = get_matmul_spec(matmuls, k * row_count)
    spec = spec.tile_directly(token_bound * k // expert_count)
    item_count = token_bound * k
    calls = []
    items: tuple[Node, ...] = ()
    if token_bound > _MAX_UNPLANNED_TOKENS:
        item_count = min(item_count, item_count // spec.block_tokens + expert_count)
        items = (make_scratch(item_count * (_HEADER_WORDS + spec.block_tokens), "i4"),)
        arguments = {"routing": routing, "items": items[0], "item_count": item_count}
        calls.append(KernelCall(plan_items, 1, (spec.block_tokens,), arguments, 8 * expert_count))
    row_block_count = ceil_div(row_count, PANEL_ROWS) * PANEL_ROWS // spec.block_rows
    operands = ExpertOperands(
        routing=routing,
        items=items,
        weights=tuple(node.inputs[1] for node in matmuls),
        activations=tuple(sources),
        assignments_per_row=tuple(k if len(source.shape) == 2 else 1 for source in sources),
        scales=tuple(node.inputs[3 : 3 + node.get_param("has_scale")] for node in matmuls),
        biases=tuple(node.inputs[3 + node.get_param("has_scale") :] for node in matmuls),
        row_count=row_count,
        row_block_count=row_block_count,
        epilogue=expression.operands,
        inner_shape=tuple(expression.leading_shape[1:]),
    )
    call = KernelCall(
        kernel=multiply_experts,
        block_count=item_count * row_block_count,
        constants=(spec, expression),
        arguments={"operands": operands},
        shared_bytes=spec.direct_shared_bytes,
        follows_previous_call=bool(items),
        label=spec.describe_matrices(row_count),
        cost=(
            spec.count_costs(row_count, 1)[0] * min(token_bound * k, expert_count),
            spec.count_costs(row_count, token_bound * k)[1],
        ),
    )
    return [*calls, call]


def plan_items(_: Block, item_size: int, *, routing: Routing, items: Pointer, item_count: Value) -> None:
    """Write the work items with a counting sort. Unused items get size 0."""
    thread = ptx.get_thread_index()
    counts = ptx.get_shared_memory(i32)
    next_slots = counts + routing.expert_count
    item_words = _HEADER_WORDS + item_size
    for expert in ptx.emit_range(thread, routing.expert_count, ptx.BLOCK_THREADS):
        counts[expert] = 0
    for item in ptx.emit_range(thread, item_count, ptx.BLOCK_THREADS):
        items[item * item_words + 1] = 0
    ptx.synchronize_block()
    for assignment in ptx.emit_range(thread, routing.assignment_count, ptx.BLOCK_THREADS):
        ptx.increment_shared(counts + routing.load_expert(assignment))
    ptx.synchronize_block()
    for expert in ptx.emit_range(thread, routing.expert_count, ptx.BLOCK_THREADS):
        first_item = Variable(i32(0))
        for earlier_expert in ptx.emit_range(0, expert):
            first_item.value += (counts[earlier_expert] + (item_size - 1)) // item_size
        next_slots[expert] = first_item.value * item_size
        for start in ptx.emit_range(0, counts[expert], item_size):
            header = items + (first_item.value + start // item_size) * item_words
            header[0] = expert
            header[1] = minimum(counts[expert] - start, item_size)
    ptx.synchronize_block()
    for assignment in ptx.emit_range(thread, routing.assignment_count, ptx.BLOCK_THREADS):
        slot = ptx.increment_shared(next_slots + routing.load_expert(assignment))
        items[slot // item_size * item_words + _HEADER_WORDS + slot % item_size] = assignment


def multiply_experts(block: Block, spec: MatmulSpec, expression: GpuExpression, *, operands: ExpertOperands) -> None:
    """Multiply one work item by some rows of its expert."""
    item_index = block.number // operands.row_block_count
    first_row = block.number % operands.row_block_count * spec.block_rows
    item = operands.items[0] + item_index * (_HEADER_WORDS + spec.block_tokens) if operands.items else None
    size = item[1] if item else (item_index < operands.routing.assignment_count).to(i32)

    def get_assignment(index: Value) -> Value:
        return item[_HEADER_WORDS + ptx.clamp_below(index, size)] if item else item_index

    with emit_if(size > 0):
        expert = item[0] if item else operands.routing.load_expert(item_index)
        assignments = [get_assignment(ptx.get_lane() // 4 + start) for start in range(0, spec.block_tokens, TOKEN_TILE)]
        rows = [[assignment // divisor for assignment in assignments] for divisor in operands.assignments_per_row]
        stacked_row = expert * operands.row_block_count * spec.block_rows + first_row
        emit_segment_sums(
            block, spec, [weights.cast(u8) for weights in operands.weights], operands.activations, stacked_row, rows
        )
        ptx.synchronize_block()
        thread = ptx.get_thread_index()
        row = thread % spec.block_rows
        table_index = expert * operands.row_count + ptx.clamp_below(first_row + row, operands.row_count)
        for index in ptx.emit_range(thread // spec.block_rows, size, ptx.BLOCK_THREADS // spec.block_rows):
            assignment = get_assignment(index)
            coordinates = (
                [assignment // operands.inner_shape[0], assignment % operands.inner_shape[0]]
                if operands.inner_shape
                else [assignment]
            )
            emitter = ElementEmitter(expression, operands.epilogue, coordinates, ActivationLayout.DIRECT)
            column = Column(first_row + row)
            for matrix, node in enumerate(emitter.kernel_values):
                value = load_result(spec, matrix, spec.segment_count, index, row)
                for scale in operands.scales[matrix]:
                    value *= scale[table_index]
                for bias in operands.biases[matrix]:
                    value += bias[table_index]
                column.values[node] = value
            emitter.store_results(column, emitter.emit_results(column), index < size)


def build_dense_expert_calls(node: Node, context: CallContext) -> list[KernelCall]:
    """For `expert_matmul` on arrays. Further inputs are a scale and a bias, as the parameters say."""
    source, matrices, expert_ids, *tables = node.inputs
    has_scale = ("has_scale", True) in node.params
    arguments = {
        "routing": Routing.from_ids(expert_ids, matrices.shape[0]),
        "source": source,
        "matrices": matrices,
        "tables": (tuple(tables[:has_scale]), tuple(tables[has_scale:])),
        "out": node,
        "strides": views.get_strides(matrices),
        "sizes": (*matrices.shape[1:], node.shape[1] if len(source.shape) == 2 else 1),
    }
    block_count = ceil_div(math.prod(map(context.get_bound, node.shape)), ptx.BLOCK_THREADS)
    return [KernelCall(multiply_dense_experts, block_count, (), arguments)]


def multiply_dense_experts(
    block: Block,
    *,
    routing: Routing,
    source: Pointer,
    matrices: Pointer,
    tables: tuple[tuple[Pointer, ...], tuple[Pointer, ...]],
    out: Pointer,
    strides: tuple[Value, ...],
    sizes: tuple[Value, ...],
) -> None:
    """Compute one element of `out` in each thread."""
    input_size, output_size, assignments_per_row = sizes
    element = block.get_global_thread()
    assignment = element // output_size
    column = element % output_size
    with emit_if(assignment < routing.assignment_count):
        expert = routing.load_expert(assignment)
        row = source + (assignment // assignments_per_row).to(i64) * input_size.to(i64)
        weights = matrices + expert.to(i64) * strides[0].to(i64) + column * strides[2]
        total = Variable(out.element(0))
        for index in ptx.emit_range(0, input_size):
            total.value = ptx.fma(row[index], weights[index * strides[1]], total.value)
        for scale in tables[0]:
            total.value *= scale[expert * output_size + column]
        for bias in tables[1]:
            total.value += bias[expert * output_size + column]
        out[element] = total.value


def build_outer_product_calls(node: Node, _: CallContext) -> list[KernelCall]:
    *factors, expert_ids = node.inputs
    arguments = {
        "routing": Routing.from_ids(expert_ids, node.shape[0]),
        "factors": tuple(
            (factor, factor.shape[-1], expert_ids.shape[1] if len(factor.shape) == 2 else 1) for factor in factors
        ),
        "out": node,
    }
    return [KernelCall(sum_outer_products, ceil_div(math.prod(node.shape), ptx.BLOCK_THREADS), (), arguments)]


def sum_outer_products(
    block: Block, *, routing: Routing, factors: tuple[tuple[Pointer, Value, Value], ...], out: Pointer
) -> None:
    """Compute one element of `out` in each thread. A factor is an array, its row size and its assignments per row."""
    (_, input_size, _), (_, output_size, _) = factors
    element = block.get_global_thread()
    expert = element // (input_size * output_size)
    columns = (element // output_size % input_size, element % output_size)
    with emit_if(expert < routing.expert_count):
        total = Variable(out.element(0))
        for assignment in ptx.emit_range(0, routing.assignment_count):
            with emit_if(routing.load_expert(assignment).equals(expert)):
                a, b = (
                    (array + (assignment // divisor).to(i64) * size.to(i64))[column]
                    for (array, size, divisor), column in zip(factors, columns, strict=True)
                )
                total.value = ptx.fma(a, b, total.value)
        out[element] = total.value
