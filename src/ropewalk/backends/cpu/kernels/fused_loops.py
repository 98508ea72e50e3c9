"""Kernels that evaluate a fused expression, and the reduction across rows, which fused expressions cannot do."""

import math

from ropewalk.backends.compiler import views
from ropewalk.backends.compiler.fused_expression import ExpressionOperands, FusedExpression
from ropewalk.backends.compiler.ir_builder import Pointer, Value, emit_loop, emit_vector_loop, i64, minimum
from ropewalk.backends.compiler.legalization import REDUCTION_CHUNK_ROWS
from ropewalk.backends.compiler.loop_codegen import REDUCTIONS, RowEmitter
from ropewalk.backends.cpu.kernel_call import KernelCall, WorkGrid, WorkItem, get_units_per_item
from ropewalk.backends.cpu.simd import Target
from ropewalk.backends.cpu.vector_ops import get_vector_ops
from ropewalk.backends.cpu.weight_layout import STEP_COLUMNS
from ropewalk.backends.graph import Node, get_max_size
from ropewalk.integer_math import ceil_div

_CHUNK_COLUMNS = 2048  # of a column reduction, per work item


def build_fused_call(expression: FusedExpression) -> KernelCall:
    """Return the call that evaluates `expression`, as one flat array if possible and otherwise row by row."""
    label = " ".join(dict.fromkeys(node.op.name for node in expression.nodes))
    if expression.is_flat:
        return KernelCall(
            kernel=evaluate_elements,
            profile_name="elements",
            grid=WorkGrid(expression.widths[0], units_per_item=get_units_per_item(1)),
            constants=(expression,),
            arguments={"operands": expression.get_operands()},
            label=label,
        )
    outer_size, *inner_shape = expression.leading_shape
    max_width = max(map(get_max_size, expression.widths), default=1)
    return KernelCall(
        kernel=evaluate_rows,
        profile_name="rows",
        grid=WorkGrid(outer_size, units_per_item=get_units_per_item(math.prod(inner_shape) * max_width)),
        constants=(expression,),
        arguments={"operands": expression.get_operands(), "inner_shape": tuple(inner_shape)},
        scratch_bytes=expression.scratch_bytes,
        label=label,
    )


def evaluate_rows(
    target: Target,
    item: WorkItem,
    expression: FusedExpression,
    *,
    operands: ExpressionOperands,
    inner_shape: tuple[Value, ...],
) -> None:
    """Evaluate every row under the item's indices of axis 0. `inner_shape` has the axes between it and the last."""

    def emit_inner_loops(coordinates: list[Value]) -> None:
        if len(coordinates) > len(inner_shape):
            RowEmitter(get_vector_ops(target), expression, operands, coordinates, item.unit_count).emit_row(
                item.scratch
            )
        else:
            for index in emit_loop(inner_shape[len(coordinates) - 1]):
                emit_inner_loops([*coordinates, index])

    for outer_index in emit_loop(item.start, item.stop):
        emit_inner_loops([outer_index])


def evaluate_elements(
    target: Target, item: WorkItem, expression: FusedExpression, *, operands: ExpressionOperands
) -> None:
    """Evaluate the item's range of elements of a flat expression."""
    emitter = RowEmitter(get_vector_ops(target), expression, operands, [i64(0)], item.unit_count)
    for column, mask in emit_vector_loop(item.stop - item.start, STEP_COLUMNS):
        emitter.emit_vector(item.start + column, mask, ())


def build_concatenate_calls(node: Node) -> list[KernelCall]:
    """Return one call for each non-empty input, which copies it into its slice of the result."""
    return [
        build_fused_call(FusedExpression([copy], [copy], destinations=[destination]))
        for copy, destination in views.split_concatenation(node)
    ]


def build_reduce_columns_call(node: Node) -> KernelCall:
    (source,) = node.inputs
    outer_size, chunk_count, inner_size = node.shape
    row_count = source.shape[1]
    grid = WorkGrid(
        outer_size * chunk_count,
        units_per_item=get_units_per_item(min(row_count, REDUCTION_CHUNK_ROWS) * inner_size),
        part_count=ceil_div(inner_size, _CHUNK_COLUMNS),
    )
    arguments = {"source": source, "out": node, "sizes": (chunk_count, row_count, inner_size)}
    return KernelCall(kernel=reduce_columns, grid=grid, constants=(node.get_param("kind"),), arguments=arguments)


def reduce_columns(
    _: Target, item: WorkItem, reduction: str, *, source: Pointer, out: Pointer, sizes: tuple[Value, ...]
) -> None:
    """Reduce each chunk of rows of `source` [outer][row][inner] to one row of `out` [outer][chunk][inner]."""
    chunk_count, row_count, inner_size = sizes
    identity, combine = REDUCTIONS[reduction]
    first_column = item.part_index * _CHUNK_COLUMNS
    for chunk in emit_loop(item.start, item.stop):
        totals = out + chunk * inner_size + first_column
        first_row = chunk % chunk_count * REDUCTION_CHUNK_ROWS
        width = minimum(inner_size - first_column, _CHUNK_COLUMNS)
        for column, mask in emit_vector_loop(width, STEP_COLUMNS):
            (totals + column).store((out.element * STEP_COLUMNS)(identity), mask)
        for row in emit_loop(first_row, minimum(first_row + REDUCTION_CHUNK_ROWS, row_count)):
            values = source + (chunk // chunk_count * row_count + row) * inner_size + first_column
            for column, mask in emit_vector_loop(width, STEP_COLUMNS):
                total = (totals + column).load(STEP_COLUMNS, mask)
                total = combine(total, (values + column).load(STEP_COLUMNS, mask))
                (totals + column).store(total, mask)
