"""A fused expression: elementwise ops and last-axis reductions that one kernel computes, and its operand layout."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ropewalk.backends.compiler import views
from ropewalk.backends.compiler.ir_builder import Pointer, Value, i64
from ropewalk.backends.compiler.memory_planner import align_size
from ropewalk.backends.graph import FusionClass, Node, Op, SymbolicDim, get_max_size, rewrite_graph

_EXPRESSION_INPUT = Op("expression_input")


class StridedOperand(NamedTuple):
    """An array and its element strides: along each leading axis of the expression, and between columns."""

    start: Any
    strides: tuple[Any, ...]
    column_stride: Any

    def get_row_pointer(self, coordinates: Sequence[Value]) -> Pointer:
        """Return the address of the row at `coordinates`, one per leading axis."""
        offsets = (coordinate * stride for coordinate, stride in zip(coordinates, self.strides, strict=True))
        return self.start + sum(offsets, i64(0))


class ExpressionOperands(NamedTuple):
    """The run-time arguments of a fused expression."""

    sources: tuple[StridedOperand, ...]
    results: tuple[StridedOperand, ...]
    widths: tuple[Any, ...]
    scratch_row_bytes: Any  # the size of each temporary row in the scratch memory


class FusedExpression:
    """`nodes` are in topological order and share their leading axes.

    `kernel_values` are inputs that the enclosing kernel computes itself, such as matmul accumulators. `results` are
    written to `destinations` if those are given, otherwise to their own memory. A node's width is its column count.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        results: Sequence[Node],
        kernel_values: Sequence[Node] = (),
        destinations: Sequence[Node] = (),
    ) -> None:
        self.nodes = nodes
        self.results = results
        self.kernel_values = kernel_values
        self._destinations = destinations or results
        internal_nodes = {*nodes, *kernel_values}
        inputs = (source for node in nodes for source in node.inputs)
        self.sources = list(dict.fromkeys(source for source in inputs if source not in internal_nodes))
        all_nodes = [*kernel_values, *self.sources, *nodes, *self._destinations]
        shape = results[0].shape
        # If all ops are elementwise, on contiguous arrays of one shape and scalars, the axes collapse into one.
        self.is_flat = (
            not kernel_values
            and not any(isinstance(size, SymbolicDim) for size in shape)
            and math.prod(shape) > 1
            and all(
                node.op.fusion_class is FusionClass.ELEMENTWISE and node.op.name != "pack" and node.shape == shape
                for node in nodes
            )
            and all(views.is_contiguous(node) and (node.shape == shape or {*node.shape} <= {1}) for node in all_nodes)
        )
        self.widths = list(dict.fromkeys(width for width in map(self.get_width, all_nodes) if width != 1))
        self.needs_gather = [
            self.get_width(node) != 1 and views.get_strides(node)[-1] not in (0, 1) for node in self.sources
        ]
        self._scratch_row_bytes = align_size(8 * max(map(get_max_size, self.widths), default=0))
        self.leading_shape, self._strides = self._coalesce_axes(() if self.is_flat else shape[:-1])

    def get_width(self, node: Node) -> Any:
        """Return the number of columns of `node`: its last dimension, or all its elements in a flat expression."""
        return math.prod(node.shape) if self.is_flat or not node.shape else node.shape[-1]

    def _coalesce_axes(self, sizes: tuple[Any, ...]) -> tuple[list[Any], list[tuple[int, ...]]]:
        """Merge adjacent leading axes where possible. Return their sizes, and each source's and result's strides."""
        operands = (*self.sources, *self._destinations)
        operand_strides = [(0,) * len(sizes) + views.get_strides(node)[:-1] for node in operands]
        axes: list[tuple[Any, list[int]]] = []  # the size, and each operand's stride
        for distance_from_end, size in enumerate(reversed(sizes), 1):
            axis_strides = [strides[-distance_from_end] for strides in operand_strides]
            if axes and isinstance(size, int) and axis_strides == [stride * axes[0][0] for stride in axes[0][1]]:
                axes[0] = (size * axes[0][0], axes[0][1])
            elif size != 1:
                axes.insert(0, (size, axis_strides))
        axes = axes or [(1, [0] * len(operands))]
        return [size for size, _ in axes], list(zip(*(strides for _, strides in axes), strict=True))

    def __repr__(self) -> str:
        """The structure without the sizes. It determines the generated code, and is part of the kernel cache key."""
        indices = {node: index for index, node in enumerate((*self.kernel_values, *self.sources, *self.nodes))}
        types = [(node.dtype.str, [1, *self.widths].index(self.get_width(node))) for node in indices]
        ops = [(node.op.name, node.params, [indices[source] for source in node.inputs]) for node in self.nodes]
        return f"FusedExpression({types}, {self.needs_gather}, {ops}, {[indices[node] for node in self.results]})"

    @property
    def scratch_bytes(self) -> int:
        """The scratch memory that a thread needs: two rows for each `swap_pairs` op."""
        return 2 * self._scratch_row_bytes * sum(node.op.name == "swap_pairs" for node in self.nodes)

    def get_operands(self) -> ExpressionOperands:
        """Return the arguments to pass to the kernel."""
        operands = tuple(
            StridedOperand(start=node, strides=strides, column_stride=(1, *views.get_strides(node))[-1])
            for node, strides in zip((*self.sources, *self._destinations), self._strides, strict=True)
        )
        return ExpressionOperands(
            sources=operands[: len(self.sources)],
            results=operands[len(self.sources) :],
            widths=tuple(self.widths),
            scratch_row_bytes=self._scratch_row_bytes,
        )

    def expand_to_primitives(self) -> tuple[list[Node], list[Node]]:
        """Return the leaves (kernel values, then sources) and results of a standalone copy without composite ops."""
        inputs = (*self.kernel_values, *self.sources)
        copies = {node: type(node)(_EXPRESSION_INPUT, (), node.shape, node.dtype) for node in inputs}
        leaves = list(copies.values())
        for node in self.nodes:
            copies[node] = node.with_inputs(tuple(copies[source] for source in node.inputs))
        return leaves, rewrite_graph((copies[node] for node in self.results), _expand_composite)


def _expand_composite(node: Node) -> Node | None:
    """Lowering removed broadcasts from the inputs, so a definition's result may need broadcasting to `node.shape`."""
    if not node.op.definition:
        return None
    result = node.expand_composite()
    return result if result.shape == node.shape else views.make_copy(node).with_inputs((result,))
