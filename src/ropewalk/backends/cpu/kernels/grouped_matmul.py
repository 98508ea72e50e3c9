"""One float matmul for each expert, on rows that are sorted by expert: gradients, adapters and trainable experts."""

from dataclasses import replace
from typing import Any

from ropewalk.backends.compiler.ir_builder import Pointer, Value, emit_loop, i64
from ropewalk.backends.cpu.kernel_call import KernelCall, WorkGrid, WorkItem
from ropewalk.backends.cpu.kernels import matmul, quantized_matmul_backward
from ropewalk.backends.cpu.kernels.expert_plan import ExpertPlan, get_source_index_name, make_permutation, make_plan
from ropewalk.backends.cpu.kernels.matmul import MAX_INT16_BLOCK_ROWS, MatmulSizes, StridedMatrix
from ropewalk.backends.cpu.memory import round_up
from ropewalk.backends.cpu.simd import Target
from ropewalk.backends.cpu.weight_layout import WeightLayout
from ropewalk.backends.graph import Node, Op

# Each has the inputs of the tensor op that it implements, with sorted rows, and the plan in place of the expert ids.
GROUPED_MATMUL = Op("grouped_matmul")
GROUPED_INT16_MATMUL = Op("grouped_int16_matmul")  # with quantized matrices: see `quantized_matmul_backward`
GROUPED_OUTER_PRODUCT = Op("grouped_outer_product")
OP_NAMES = [op.name for op in (GROUPED_MATMUL, GROUPED_INT16_MATMUL, GROUPED_OUTER_PRODUCT)]


def lower_to_sorted_rows(node: Node) -> Node:
    """Rewrite an `expert_matmul` or an `expert_outer_product` as a grouped op between permutations."""
    left, right, expert_ids = node.inputs
    is_outer_product = node.op.name == "expert_outer_product"
    plan = make_plan(expert_ids, (node if is_outer_product else right).shape[0])
    left = make_permutation(left, plan, get_source_index_name(left))
    if is_outer_product:
        inputs = (left, make_permutation(right, plan, "rows"), plan)
        return type(node)(GROUPED_OUTER_PRODUCT, inputs, node.shape, node.dtype)
    return make_permutation(type(node)(GROUPED_MATMUL, (left, right, plan), node.shape, node.dtype), plan, "slots")


def build_grouped_call(node: Node) -> KernelCall:
    """Return the call for one of this module's ops. A work item is one expert."""
    left, right, plan = node.inputs
    expert_count = plan.get_param("expert_count")
    column_count = node.shape[-1]
    is_int16 = node.op is GROUPED_INT16_MATMUL
    max_width = quantized_matmul_backward.MAX_BLOCK_COLUMNS if is_int16 else matmul.get_max_block_width(node.dtype)
    arguments: dict[str, Any] = {
        "left": left,
        "out": node,
        "starts": ExpertPlan.from_node(plan).starts,
        "sizes": (left.shape[-1], column_count, min(max_width, round_up(column_count, matmul.COLUMN_GROUP))),
    }
    constants: tuple[Any, ...] = ()
    if node.op is GROUPED_OUTER_PRODUCT:
        arguments["right"] = right
    elif right.op.name == "stored":
        constants = (right.data.layout, is_int16)
        arguments |= {"right": right.data.matrix, "expert_stride": right.data.nbytes // expert_count}
    else:
        is_transposed, strided = matmul.describe_operand(right, (expert_count,))
        constants = (is_transposed, False)
        arguments |= {"right": strided._replace(batch_strides=()), "expert_stride": strided.batch_strides[0]}
    return KernelCall(
        kernel=compute_grouped_outer_product if node.op is GROUPED_OUTER_PRODUCT else compute_grouped_matmul,
        profile_name=node.op.name,
        grid=WorkGrid(expert_count),
        constants=constants,
        arguments=arguments,
        scratch_bytes=matmul.get_scratch_bytes(node.dtype),
        label=f"{left.shape[-1]}x{column_count}",
    )


def _make_block_item(item: WorkItem, row_count: Value, column_block: Value) -> WorkItem:
    """Return the item of a plain matmul that covers all rows of one block of columns."""
    block_count = (row_count + MAX_INT16_BLOCK_ROWS - 1) // MAX_INT16_BLOCK_ROWS
    return replace(item, start=i64(0), stop=block_count, part_index=column_block)


def compute_grouped_matmul(
    target: Target,
    item: WorkItem,
    right_format: bool | WeightLayout,
    is_int16: bool,
    *,
    left: Pointer,
    out: Pointer,
    starts: Pointer,
    sizes: tuple[Value, ...],
    right: Any,
    expert_stride: Value,
) -> None:
    """Multiply the expert's rows of `left` by its matrix. `right_format` is as in `compute_matmul`."""
    depth, column_count, block_width = sizes
    expert = item.start
    row_count = starts[expert + 1] - starts[expert]
    if isinstance(right_format, WeightLayout):
        right = right._replace(blocks=right.blocks + expert * expert_stride)
    else:
        right = right._replace(start=right.start + expert * expert_stride)
    operands = {
        "a": StridedMatrix(start=left + starts[expert] * depth, stride=depth, batch_strides=()),
        "b": right,
        "out": out + starts[expert] * column_count,
        "batch_shape": (),
        "sizes": MatmulSizes(row_count, column_count, depth, i64(MAX_INT16_BLOCK_ROWS), block_width),
    }
    for column_block in emit_loop((column_count + block_width - 1) // block_width):
        block_item = _make_block_item(item, row_count, column_block)
        if is_int16:
            assert isinstance(right_format, WeightLayout)
            quantized_matmul_backward.compute_input_gradient(target, block_item, right_format, **operands)
        else:
            matmul.compute_matmul(target, block_item, False, right_format, **operands)


def compute_grouped_outer_product(
    target: Target,
    item: WorkItem,
    *,
    left: Pointer,
    out: Pointer,
    starts: Pointer,
    sizes: tuple[Value, ...],
    right: Pointer,
) -> None:
    """Multiply the transpose of the expert's rows of `left` by its rows of `right`. Without rows, the result is 0."""
    row_count, column_count, block_width = sizes
    expert = item.start
    depth = starts[expert + 1] - starts[expert]
    for column_block in emit_loop((column_count + block_width - 1) // block_width):
        matmul.compute_matmul(
            target,
            _make_block_item(item, row_count, column_block),
            left_transposed=True,
            right_format=False,
            a=StridedMatrix(start=left + starts[expert] * row_count, stride=row_count, batch_strides=()),
            b=StridedMatrix(start=right + starts[expert] * column_count, stride=column_count, batch_strides=()),
            out=out + expert * row_count * column_count,
            batch_shape=(),
            sizes=MatmulSizes(row_count, column_count, depth, i64(MAX_INT16_BLOCK_ROWS), block_width),
        )
