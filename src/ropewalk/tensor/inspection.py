"""Text and Graphviz representations of graphs."""

import json
from typing import Any

from ropewalk.backends.graph import Node, toposort
from ropewalk.tensor.core import CONSTANT, format_type
from ropewalk.tensor.trees import collect_arrays

__all__ = ["describe", "to_dot"]


def _is_scalar_constant(node: Node) -> bool:
    return node.op is CONSTANT and not node.shape


def _assign_names(trees: Any) -> tuple[dict[Node, str], list[Node]]:
    """Return the name of each node except scalar constants, which are printed inline, and the outputs."""
    outputs: list[Node] = [*collect_arrays(trees)]
    named_nodes = [node for node in toposort(outputs) if not _is_scalar_constant(node) or node in set(outputs)]
    return {node: f"%{index}" for index, node in enumerate(named_nodes)}, outputs


def _format_call(node: Node, names: dict[Node, str]) -> str:
    operands = [names.get(source) or f"{source.data.item():g}" for source in node.inputs]
    if _is_scalar_constant(node):
        operands.append(f"{node.data.item():g}")
    operands += [f"{name}={value}" for name, value in node.params]
    return f"{node.op.name}({', '.join(operands)})"


def describe(*trees: Any) -> str:
    """Return the graph of the arrays in `trees` as text, with one line per op in topological order."""
    names, outputs = _assign_names(trees)
    lines = [f"{name}: {format_type(node)} = {_format_call(node, names)}" for node, name in names.items()]
    return "\n".join([*lines, f"return {', '.join(names[node] for node in outputs)}"])


def to_dot(*trees: Any) -> str:
    """Return the graph of the arrays in `trees` in Graphviz DOT. Leaves are grey, and outputs have a double border."""
    names, outputs = _assign_names(trees)
    lines = ["digraph {", '  node [shape=box, fontname="monospace"];']
    for node, name in names.items():
        label = json.dumps(f"{name} = {_format_call(node, names)}\n{format_type(node)}")
        style = ("" if node.inputs else ", style=filled") + (", peripheries=2" if node in set(outputs) else "")
        lines.append(f"  n{name[1:]} [label={label}{style}];")
        lines += [f"  n{names[source][1:]} -> n{name[1:]};" for source in node.inputs if source in names]
    return "\n".join([*lines, "}"]) + "\n"
