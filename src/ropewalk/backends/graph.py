"""The input of a back end: an immutable graph of ops whose first dimensions may be symbolic."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from math import prod
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class SymbolicDim:
    """The size of a first axis, known only at run time and at most `max_size`."""

    name: str
    max_size: int

    def __repr__(self) -> str:
        return self.name


type Shape = tuple[Any, ...]  # ints, of which the first may be a SymbolicDim
type Params = tuple[tuple[str, Hashable], ...]
type GraphSignature = tuple[tuple[Hashable, ...], tuple[int, ...]]  # one record per node, and the outputs' indices


def get_max_size(size: int | SymbolicDim) -> int:
    """Return `size`, or its upper bound if it is symbolic."""
    return size.max_size if isinstance(size, SymbolicDim) else size


class FusionClass(Enum):
    """Which input elements an output element depends on. This determines what an op can be fused with."""

    ELEMENTWISE = auto()  # those at the same index, after broadcasting
    ROWWISE = auto()  # those of the same row, along the last axis
    OPAQUE = auto()  # any element


class Op:
    """A primitive, which every back end implements by name, or a composite with a `definition` in other ops."""

    def __init__(
        self, name: str, fusion_class: FusionClass = FusionClass.OPAQUE, definition: Callable[..., Node] | None = None
    ) -> None:
        self.name = name
        self.fusion_class = fusion_class
        self.definition = definition

    def __repr__(self) -> str:
        return f"Op({self.name})"


class Node:
    """An immutable value in a graph. Test membership with sets, not lists: a subclass may overload `==` as an op."""

    __slots__ = ("data", "dtype", "inputs", "op", "params", "shape")

    def __init__(
        self, op: Op, inputs: tuple[Node, ...], shape: Shape, dtype: np.dtype, params: Params = (), data: Any = None
    ) -> None:
        self.op = op
        self.inputs = inputs
        self.shape = shape
        self.dtype = dtype
        self.params = params
        self.data = data  # of a leaf: a NumPy array, or back-end storage

    @property
    def is_dynamic(self) -> bool:
        """Whether the first dimension is symbolic."""
        return bool(self.shape) and isinstance(self.shape[0], SymbolicDim)

    @property
    def nbytes(self) -> int:
        """The size of the value, with a symbolic dimension at its maximum."""
        return prod(map(get_max_size, self.shape)) * self.dtype.itemsize

    def get_param(self, name: str) -> Any:
        """Return the op parameter `name`."""
        return dict(self.params)[name]

    def with_inputs(self, inputs: tuple[Node, ...]) -> Node:
        """Return a copy of this node that reads `inputs`."""
        return type(self)(self.op, inputs, self.shape, self.dtype, self.params, self.data)

    def expand_composite(self) -> Node:
        """Return the op's definition applied to this node's inputs and parameters."""
        assert self.op.definition, f"{self.op.name} is a primitive"
        return self.op.definition(*self.inputs, **dict(self.params))


def toposort(outputs: Iterable[Node], is_boundary: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """Return `outputs` and their dependencies in topological order. Boundary nodes are omitted and not traversed."""
    order: list[Node] = []
    visited: set[Node] = set()
    stack = [(node, False) for node in reversed(list(outputs))]
    while stack:  # graphs are deeper than Python's recursion limit
        node, inputs_visited = stack.pop()
        if inputs_visited:
            order.append(node)
        elif node not in visited and not is_boundary(node):
            visited.add(node)
            stack.append((node, True))
            stack.extend((source, False) for source in reversed(node.inputs))
    return order


def compute_signature(outputs: Sequence[Node]) -> tuple[GraphSignature, list[Node]]:
    """Return a key that is equal for graphs that differ only in leaf data, and the leaves in a canonical order."""
    indices = {node: index for index, node in enumerate(toposort(outputs))}
    get_index = indices.__getitem__
    records = tuple([(node.op, node.params, node.shape, node.dtype, *map(get_index, node.inputs)) for node in indices])
    return (records, tuple(map(get_index, outputs))), [node for node in indices if not node.inputs]


def rewrite_graph(outputs: Iterable[Node], rule: Callable[[Node], Node | None]) -> list[Node]:
    """Apply `rule` to a fixed point, eliminate common subexpressions, and return the new outputs.

    `rule` returns a node's replacement, or None to keep the node.
    """
    rewritten: dict[Node, Node] = {}
    canonical: dict[Hashable, Node] = {}

    def rewrite_node(root: Node) -> Node:
        for node in toposort([root], rewritten.__contains__):
            inputs = tuple(rewritten[source] for source in node.inputs)
            key = (node.op, inputs, node.params, node.shape, node.dtype) if inputs else node
            if key not in canonical:
                candidate = node.with_inputs(inputs) if inputs else node
                replacement = rule(candidate)
                result = candidate if replacement is None else rewrite_node(replacement)
                canonical[key] = result
                rewritten[result] = result
            rewritten[node] = canonical[key]
        return rewritten[root]

    results = [rewrite_node(node) for node in outputs]
    # `rewrite_node` is in a reference cycle, which would keep the graph's weights until the next garbage collection.
    rewritten.clear()
    canonical.clear()
    return results
