"""Generates the vector loops of a fused expression for one row, with one pass per reduction and per result."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ropewalk.backends.compiler.fused_expression import ExpressionOperands, FusedExpression
from ropewalk.backends.compiler.ir_builder import (
    Mask,
    Pointer,
    Type,
    Value,
    Variable,
    call_overloaded,
    concatenate,
    emit_vector_loop,
    f64,
    i64,
    maximum,
    minimum,
    select,
    u8,
)
from ropewalk.backends.graph import Node, toposort

_ARITHMETIC_OPS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "less": lambda a, b: (a < b).to(u8),
    "less_equal": lambda a, b: (a <= b).to(u8),
    "equal": lambda a, b: a.equals(b).to(u8),
    "where": lambda condition, if_true, if_false: select(condition.not_equals(0), if_true, if_false),
    "broadcast": lambda x: x,
    "sqrt": lambda x: call_overloaded("sqrt", x),
}
# The identity element and the combining function of each reduction.
REDUCTIONS: dict[str, tuple[float, Callable[[Value, Value], Value]]] = {
    "sum": (0, operator.add),
    "mean": (0, operator.add),
    "max": (-math.inf, lambda a, b: select(a.equals(a), maximum(a, b), a)),  # propagates a NaN from either side
}


@dataclass(frozen=True, kw_only=True)
class VectorOps:
    """The device-specific part of loop generation."""

    lanes: int  # columns per vector, and per record of packed activations
    math_functions: Mapping[str, Callable[[Value], Value]]  # by op name: exp, log, erfc, tanh, sin and cos
    from_half: Callable[[Value], Value]
    to_half: Callable[[Value], Value]

    def _emit_cast(self, x: Value, source_dtype: np.dtype, target_dtype: np.dtype) -> Value:
        if np.float16 in (source_dtype, target_dtype):
            return self.from_half(x) if source_dtype == np.float16 else self.to_half(x)
        if source_dtype.kind == "f" and target_dtype.kind == "i":  # LLVM leaves an out-of-range result undefined
            x = minimum(maximum(select(x.equals(x), x, 0).to(f64), -(2**31)), 2**31 - 1)
        return x.to(Type.from_dtype(target_dtype))

    def emit_op(self, node: Node, inputs: list[Value]) -> Value:
        """Emit the elementwise primitive `node`."""
        name = node.op.name
        if name == "cast":
            return self._emit_cast(inputs[0], node.inputs[0].dtype, node.dtype)
        if name in _ARITHMETIC_OPS:
            return _ARITHMETIC_OPS[name](*inputs)
        return self.math_functions[name](*inputs)


class RowEmitter:
    """Emits `expression` for the row at `coordinates`. `token_count` is the size of the first leading axis.

    In the methods, `registers` holds the values already emitted for the current vector of columns.
    """

    def __init__(
        self,
        vector_ops: VectorOps,
        expression: FusedExpression,
        operands: ExpressionOperands,
        coordinates: Sequence[Value],
        token_count: Value,
    ) -> None:
        self._vector_ops = vector_ops
        self._lanes = vector_ops.lanes
        self._scratch_row_bytes = operands.scratch_row_bytes
        self._token_index = coordinates[0]
        self._token_count = token_count
        self._get_static_width = expression.get_width
        self._runtime_widths = {1: i64(1), **dict(zip(expression.widths, operands.widths, strict=True))}
        leaves, results = expression.expand_to_primitives()
        self._kernel_values = leaves[: len(expression.kernel_values)]
        sources = list(zip(leaves[len(expression.kernel_values) :], operands.sources, strict=True))
        outputs = list(zip(results, operands.results, strict=True))
        self._order = toposort(results)
        self._result_rows = [(node, operand.get_row_pointer(coordinates)) for node, operand in outputs]
        self._result_starts = {node: operand.start for node, operand in outputs}
        self._stored_rows = {node: operand.get_row_pointer(coordinates) for node, operand in sources}
        self._gather_strides = {
            node: operand.column_stride
            for (node, operand), needs_gather in zip(sources, expression.needs_gather, strict=True)
            if needs_gather
        }
        self._scalars: dict[Node, Value] = {}

    def emit_row(self, scratch: Pointer) -> None:
        """Emit the whole row. `scratch` must have the expression's `scratch_bytes`."""
        for node in self._order:
            if node.op.name in REDUCTIONS:
                self._scalars[node] = self._emit_reduction(node)
            elif node.op.name == "swap_pairs":
                self._stored_rows[node] = self._emit_swap_pairs(node, scratch.cast(Type.from_dtype(node.dtype)))
                scratch += 2 * self._scratch_row_bytes
            elif self._get_static_width(node) == 1:
                self._scalars[node] = self._emit_value(node, None, None, {})
            for row in (row for result, row in self._result_rows if result is node):
                for column, mask in emit_vector_loop(self._get_width(node), self._lanes):
                    self._emit_store(node, row, column, mask, {})
                self._stored_rows[node] = row

    def emit_vector(self, column: Value, mask: Mask | None, kernel_values: Sequence[Value]) -> None:
        """Emit one vector of each result, starting at `column`. The expression must have no reductions."""
        registers = dict(zip(self._kernel_values, kernel_values, strict=True))
        for node, row in self._result_rows:
            self._emit_store(node, row, column, mask, registers)

    def _get_width(self, node: Node) -> Value:
        return self._runtime_widths[self._get_static_width(node.inputs[0] if node.op.name == "pack" else node)]

    def _emit_store(
        self, node: Node, row: Pointer, column: Value, mask: Mask | None, registers: dict[Node, Value]
    ) -> None:
        if node.op.name != "pack":
            (row + column).store(self._emit_broadcast_value(node, column, mask, registers), mask)
            return
        layout = node.get_param("activation_layout")
        values = self._emit_broadcast_value(node.inputs[0], column, mask, registers)
        step = column // self._lanes
        if layout.is_row_major:
            record = row + step * layout.record_bytes
        else:
            step_count = (self._get_width(node) + self._lanes - 1) // self._lanes
            start = self._result_starts[node]
            record = layout.get_record_pointer(start, self._token_index, step, self._token_count, step_count)
        layout.write_record(record, values if mask is None else select(mask, values, 0))

    def _emit_broadcast_value(
        self, node: Node, column: Value, mask: Mask | None, registers: dict[Node, Value]
    ) -> Value:
        return (Type.from_dtype(node.dtype) * self._lanes)(self._emit_value(node, column, mask, registers))

    def _emit_value(self, root: Node, column: Value | None, mask: Mask | None, registers: dict[Node, Value]) -> Value:
        """Return the vector that starts at `column`, or a scalar if `root` has width 1."""

        def is_available(node: Node) -> bool:
            return node in registers or node in self._scalars or node in self._stored_rows

        for node in toposort([root], is_available):
            if node.op.name == "constant":
                registers[node] = Type.from_dtype(node.dtype)(node.data.item())
            else:
                inputs = [self._get_or_load(source, column, mask, registers) for source in node.inputs]
                registers[node] = self._vector_ops.emit_op(node, inputs)
        return self._get_or_load(root, column, mask, registers)

    def _get_or_load(self, node: Node, column: Value | None, mask: Mask | None, registers: dict[Node, Value]) -> Value:
        if node in self._scalars:
            return self._scalars[node]
        if node not in registers:
            registers[node] = self._emit_load(node, column, mask)
        return registers[node]

    def _emit_load(self, node: Node, column: Value | None, mask: Mask | None) -> Value:
        row = self._stored_rows[node]
        if column is None or self._get_static_width(node) == 1:
            return row[0]
        if node not in self._gather_strides:
            return (row + column).load(self._lanes, mask)
        indices = (
            column + lane if mask is None else minimum(column + lane, self._get_width(node) - 1)
            for lane in range(self._lanes)
        )
        return concatenate([(row + index * self._gather_strides[node]).load(1) for index in indices])

    def _emit_reduction(self, node: Node) -> Value:
        (source,) = node.inputs
        identity, combine = REDUCTIONS[node.op.name]
        accumulator = Variable((Type.from_dtype(node.dtype) * self._lanes)(identity))
        for column, mask in emit_vector_loop(self._get_width(source), self._lanes):
            values = self._emit_broadcast_value(source, column, mask, {})
            accumulator.value = combine(accumulator.value, values if mask is None else select(mask, values, identity))
        result = accumulator.value.reduce_lanes(combine)
        return result / self._get_width(source).to(result.type) if node.op.name == "mean" else result

    def _emit_swap_pairs(self, node: Node, output: Pointer) -> Pointer:
        """Swap adjacent columns, or the two halves, of the first `span` columns. The other columns become 0."""
        (source,) = node.inputs
        span = node.get_param("span")
        lanes = self._lanes
        if source not in self._stored_rows or source in self._gather_strides:
            row = (output.cast(u8) + self._scratch_row_bytes).cast(output.element)
            for column, mask in emit_vector_loop(self._get_width(source), lanes):
                (row + column).store(self._emit_broadcast_value(source, column, mask, {}), mask)
            self._stored_rows[source] = row
            self._gather_strides.pop(source, None)
        row = self._stored_rows[source]
        if node.get_param("adjacent"):
            for column, mask in emit_vector_loop(span, lanes):
                (output + column).store((row + column).load(lanes, mask)[[lane ^ 1 for lane in range(lanes)]], mask)
        else:
            half = span // 2
            for column, mask in emit_vector_loop(half, lanes):
                for output_offset, source_offset in ((0, half), (half, 0)):
                    (output + output_offset + column).store((row + source_offset + column).load(lanes, mask), mask)
        for column, mask in emit_vector_loop(self._get_width(source) - span, lanes):
            (output + span + column).store((output.element * lanes)(0), mask)
        return output
