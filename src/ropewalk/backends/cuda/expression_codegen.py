"""Generates the scalar code of a fused expression for one thread's columns of one row."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ropewalk.backends.compiler import views
from ropewalk.backends.compiler.fused_expression import ExpressionOperands, FusedExpression
from ropewalk.backends.compiler.fusion import PACK_ACTIVATIONS
from ropewalk.backends.compiler.ir_builder import Pointer, Type, Value, emit_if, i32, i64, maximum, minimum, select
from ropewalk.backends.cuda import ptx
from ropewalk.backends.cuda.activation_layout import ActivationLayout
from ropewalk.backends.cuda.kv_pages import WRITE_KV
from ropewalk.backends.graph import Node, toposort

_SINK_OPS = (PACK_ACTIVATIONS, WRITE_KV)  # they store their inputs in a layout of their own


def _follows_token_count(node: Node) -> bool:
    """Return whether `node` is packed in a layout that depends on the token count. Experts gather rows instead."""
    return node.op is PACK_ACTIVATIONS and not node.get_param("is_row_major")


class GpuExpression(FusedExpression):
    """A fused expression that remembers its description, since each bucket of a program asks for it."""

    @cached_property
    def constant_sources(self) -> list[bool]:
        """For each source, whether no kernel writes it, so that it can be loaded before `ptx.wait_for_inputs`."""
        return [isinstance(views.get_base(node).data, np.ndarray) for node in self.sources]

    @cached_property
    def operands(self) -> ExpressionOperands:
        return self.get_operands()._replace(scratch_row_bytes=0)

    @cached_property
    def _description(self) -> str:
        return f"{super().__repr__()} {self.constant_sources}"

    def __repr__(self) -> str:
        return self._description


@dataclass
class Column:
    """A column index, with the values already emitted for it."""

    index: Value
    values: dict[Node, Value] = field(default_factory=dict)
    partners: dict[Any, "Column"] = field(default_factory=dict)  # by the parameters of `swap_pairs`


class ElementEmitter:
    """Emits `expression` for the row at `coordinates`. Loads clamp their column, and stores are predicated."""

    def __init__(
        self,
        expression: GpuExpression,
        operands: ExpressionOperands,
        coordinates: Sequence[Value],
        packed_layout: ActivationLayout,
    ) -> None:
        self._expression = expression
        self._packed_layout = packed_layout
        self._token = coordinates[0]
        self._widths = {1: i32(1), **dict(zip(expression.widths, operands.widths, strict=True))}
        leaves, results = expression.expand_to_primitives()
        self.kernel_values = leaves[: len(expression.kernel_values)]
        self.sources = leaves[len(expression.kernel_values) :]
        self.results = results
        self.order = toposort(results)
        self.scalars: dict[Node, Value] = {}  # the values of width 1

        def get_row(operand: Any) -> Pointer:
            terms = (index.to(i64) * stride.to(i64) for index, stride in zip(coordinates, operand.strides, strict=True))
            return operand.start + sum(terms, i64(0))

        self._source_rows = dict(zip(self.sources, map(get_row, operands.sources), strict=True))
        self._column_strides = {
            node: operand.column_stride
            for node, operand, is_strided in zip(self.sources, operands.sources, expression.needs_gather, strict=True)
            if is_strided
        }
        self._result_rows = [
            operand.start if _follows_token_count(node) else get_row(operand)
            for node, operand in zip(results, operands.results, strict=True)
        ]

    def is_scalar(self, node: Node) -> bool:
        return self._expression.get_width(node) == 1

    def get_width(self, node: Node) -> Value:
        return self._widths[self._expression.get_width(node)]

    def preload_sources(self, columns: Sequence[Column], is_constant: bool) -> None:
        """Load the constant sources or the others now, so that their latencies overlap."""
        addresses = {node.inputs[-1] for node in self.results if node.op is WRITE_KV}
        for node, is_node_constant in zip(self.sources, self._expression.constant_sources, strict=True):
            if is_node_constant == is_constant and node not in addresses:
                for column in columns:
                    self.emit_value(node, column)

    def emit_value(self, node: Node, column: Column) -> Value:
        """Return the element of `node` at `column`. Reductions must be in `scalars` already."""
        values = self.scalars if self.is_scalar(node) and node not in column.values else column.values
        if node not in values:
            values[node] = self._emit_new_value(node, column)
        return values[node]

    def _emit_new_value(self, node: Node, column: Column) -> Value:
        if node in self._source_rows:
            if self.is_scalar(node):
                return self._source_rows[node][0]
            index = maximum(minimum(column.index, self.get_width(node) - 1), 0).to(i64)
            return self._source_rows[node][
                index * self._column_strides[node].to(i64) if node in self._column_strides else index
            ]
        if node.op.name == "constant":
            return Type.from_dtype(node.dtype)(node.data.item())
        if node.op.name == "swap_pairs":
            index = column.index
            half = node.get_param("span") // 2
            partner = index ^ 1 if node.get_param("adjacent") else select(index < half, index + half, index - half)
            value = self.emit_value(node.inputs[0], column.partners.setdefault(node.params, Column(partner)))
            return select(index < 2 * half, value, 0)
        return ptx.SCALAR_OPS.emit_op(node, [self.emit_value(source, column) for source in node.inputs])

    def emit_results(self, column: Column) -> list[list[Value]]:
        """Return the values that `store_results` stores for `column`."""
        return [
            [self.emit_value(source, column) for source in (node.inputs[:3] if node.op in _SINK_OPS else [node])]
            for node in self.results
        ]

    def store_results(self, column: Column, results: Sequence[Sequence[Value]], is_valid_row: Value) -> None:
        index = column.index
        for node, row, values in zip(self.results, self._result_rows, results, strict=True):
            with emit_if(is_valid_row & (index < self.get_width(node))):
                if node.op is PACK_ACTIVATIONS:
                    value = select(index < self.get_width(node.inputs[0]), values[0], 0)
                    layout, token = (
                        (self._packed_layout, self._token)
                        if _follows_token_count(node)
                        else (ActivationLayout.DIRECT, i32(0))
                    )
                    layout.store_value(row, token, index, self.get_width(node), value)
                elif node.op is WRITE_KV:
                    node.get_param("layout").store_channel(self._source_rows[node.inputs[-1]], index, *values)
                else:
                    row[index] = values[0]
