"""The kernel that evaluates a fused expression, and the reduction across rows, which fused expressions cannot do."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ropewalk.backends.compiler.fused_expression import ExpressionOperands
from ropewalk.backends.compiler.ir_builder import Pointer, Type, Value, Variable, emit_if, i32, i64, maximum, select
from ropewalk.backends.compiler.loop_codegen import REDUCTIONS
from ropewalk.backends.cuda import ptx
from ropewalk.backends.cuda.activation_layout import PACKED_DTYPE, ActivationLayout
from ropewalk.backends.cuda.expression_codegen import Column, ElementEmitter, GpuExpression
from ropewalk.backends.cuda.kernel_call import Block, CallContext, KernelCall
from ropewalk.backends.graph import FusionClass, Node, get_max_size
from ropewalk.integer_math import ceil_div

_MAX_REGISTER_COLUMNS = 24  # per thread; a wider row is read again for each reduction
_LOOP_COLUMNS = 8
_ELEMENTWISE_COLUMNS = 4


class RowTiling(NamedTuple):
    """How a row is shared. With reductions it depends on the width alone, which fixes the order of their sums."""

    row_threads: int
    thread_columns: int
    has_loop: bool


def build_fused_call(expression: GpuExpression, context: CallContext) -> KernelCall:
    width = max(1, *map(get_max_size, expression.widths), 1)
    row_threads = min(ptx.BLOCK_THREADS, 1 << (width - 1).bit_length())
    thread_columns = ceil_div(width, row_threads)
    part_count = 1
    if all(node.op.fusion_class is FusionClass.ELEMENTWISE for node in expression.nodes):
        tiling = RowTiling(row_threads, min(thread_columns, _ELEMENTWISE_COLUMNS), has_loop=False)
        part_count = ceil_div(max(map(context.get_bound, [1, *expression.widths])), row_threads * tiling.thread_columns)
    else:
        has_loop = thread_columns > _MAX_REGISTER_COLUMNS
        tiling = RowTiling(row_threads, _LOOP_COLUMNS if has_loop else thread_columns, has_loop)
    bounds = list(map(context.get_bound, expression.leading_shape))
    is_packed = any(node.dtype == PACKED_DTYPE for node in expression.results)
    return KernelCall(
        kernel=evaluate_rows,
        block_count=ceil_div(math.prod(bounds), ptx.BLOCK_THREADS // row_threads) * part_count,
        constants=(expression, tiling, ActivationLayout.from_token_bound(bounds[0] * is_packed)),
        arguments={"operands": expression.operands, "shape": tuple(expression.leading_shape), "part_count": part_count},
        shared_bytes=8 * ptx.BLOCK_WARPS,
        waits_for_inputs=True,
        label=" ".join(dict.fromkeys(node.op.name for node in expression.nodes)),
    )


def evaluate_rows(
    block: Block,
    expression: GpuExpression,
    tiling: RowTiling,
    packed_layout: ActivationLayout,
    *,
    operands: ExpressionOperands,
    shape: tuple[Value, ...],
    part_count: Value,
) -> None:
    """Evaluate one part of the columns of BLOCK_THREADS / `row_threads` rows. `shape` has the leading axes."""
    thread = ptx.get_thread_index()
    row_count = math.prod(shape[1:], start=shape[0])
    first_row = block.number // part_count * (ptx.BLOCK_THREADS // tiling.row_threads)
    chunk_width = tiling.row_threads * tiling.thread_columns
    first_column = block.number % part_count * chunk_width + thread % tiling.row_threads

    def make_columns(start: Value) -> list[Column]:
        return [Column(start + offset) for offset in range(0, chunk_width, tiling.row_threads)]

    def emit_chunks(width: Value) -> Iterator[list[Column]]:
        if tiling.has_loop:
            yield from map(make_columns, ptx.emit_range(first_column, width, chunk_width))
        else:
            yield register_columns

    with emit_if(first_row < row_count):
        row = first_row + thread // tiling.row_threads
        coordinates = [ptx.clamp_below(row, row_count)]
        for size in reversed(shape[1:]):
            coordinates[:1] = [coordinates[0] // size, coordinates[0] % size]
        emitter = ElementEmitter(expression, operands, coordinates, packed_layout)
        register_columns = [] if tiling.has_loop else make_columns(first_column)
        emitter.preload_sources(register_columns, is_constant=True)
        ptx.wait_for_inputs(block.target)
        emitter.preload_sources(register_columns, is_constant=False)
        for node in emitter.order:
            if node.op.name in REDUCTIONS:
                width = emitter.get_width(node.inputs[0])
                total = _emit_reduction(emitter, node, emit_chunks(width), tiling.row_threads)
                emitter.scalars[node] = total / width.to(total.type) if node.op.name == "mean" else total
            elif tiling.has_loop and emitter.is_scalar(node):  # it must not be first emitted inside a loop
                emitter.emit_value(node, Column(i32(0)))
        max_width = i32(0)
        for node in emitter.results:
            max_width = maximum(max_width, emitter.get_width(node))
        for columns in emit_chunks(max_width):
            for column, results in [(column, emitter.emit_results(column)) for column in columns]:
                emitter.store_results(column, results, row < row_count)


def _emit_reduction(emitter: ElementEmitter, node: Node, chunks: Iterator[list[Column]], row_threads: int) -> Value:
    identity, combine = REDUCTIONS[node.op.name]
    (source,) = node.inputs
    partial = Variable(Type.from_dtype(node.dtype)(identity))
    for columns in chunks:
        for column in columns:
            value = select(column.index < emitter.get_width(source), emitter.emit_value(source, column), identity)
            partial.value = combine(partial.value, value)
    total = ptx.reduce_lanes(partial.value, combine, min(row_threads, ptx.WARP_THREADS))
    warp_count = row_threads // ptx.WARP_THREADS
    if warp_count <= 1:
        return total
    warp = ptx.get_thread_index() // ptx.WARP_THREADS
    shared = ptx.get_shared_memory(total.type)
    with emit_if(ptx.get_lane().equals(0)):
        shared[warp] = total
    ptx.synchronize_block()
    total, *others = (shared[(warp & -warp_count) + index] for index in range(warp_count))
    ptx.synchronize_block()
    for other in others:
        total = combine(total, other)
    return total


def build_reduce_columns_calls(node: Node, _: CallContext) -> list[KernelCall]:
    (source,) = node.inputs
    outer_size, chunk_count, inner_size = node.shape
    return [
        build_reduction_call(
            node.get_param("kind"), source, node, (outer_size, chunk_count, source.shape[1], inner_size)
        )
    ]


def build_reduction_call(reduction: str, source: Node, out: Node, sizes: tuple[int, int, int, int]) -> KernelCall:
    block_count = ceil_div(math.prod(out.shape), ptx.BLOCK_THREADS)
    return KernelCall(reduce_columns, block_count, (reduction,), {"source": source, "out": out, "sizes": sizes})


def reduce_columns(block: Block, reduction: str, *, source: Pointer, out: Pointer, sizes: tuple[Value, ...]) -> None:
    """Reduce every `chunk_count`-th row of `source` [outer][row][inner] to a row of `out` [outer][chunk][inner]."""
    outer_size, chunk_count, row_count, inner_size = sizes
    identity, combine = REDUCTIONS[reduction]
    element = block.get_global_thread()
    chunk = element // inner_size
    with emit_if(chunk < outer_size * chunk_count):
        total = Variable(out.element(identity))
        for row in ptx.emit_range(chunk % chunk_count, row_count, chunk_count):
            values = source + (chunk // chunk_count * row_count + row).to(i64) * inner_size.to(i64)
            total.value = combine(total.value, values[element % inner_size])
        out[element] = total.value
