"""Reverse-mode differentiation and gradient checkpointing. Both create new nodes and never modify a graph."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, cast

import numpy as np

from ropewalk.backends.graph import compute_signature, toposort
from ropewalk.errors import InputError
from ropewalk.tensor.core import FLOAT16, FLOAT_DTYPES, Array, Op, Operand, array
from ropewalk.tensor.indexing import BOUNDS_CHECK
from ropewalk.tensor.linear_algebra import STORED
from ropewalk.tensor.program import placeholder
from ropewalk.tensor.trees import collect_arrays, is_module, map_arrays, tracing, unflatten_tree
from ropewalk.tensor.views import ones_like, zeros_like

__all__ = ["after", "grad", "recompute", "stop_gradient", "value_and_grad"]

# An identity node that distinguishes an argument from other uses of the same array, such as in a closure.
_ARGUMENT = Op("argument", definition=lambda x: x)
_ARGUMENT.register_gradient(lambda dy, y, x: dy)

_STOP_GRADIENT = Op("stop_gradient", definition=lambda x: x)
_STOP_GRADIENT.register_gradient(lambda dy, y, x: (None,))


def _mark_argument(x: Array) -> Array:
    return _ARGUMENT.make_node([x], x.shape, x.dtype)


def stop_gradient(x: Operand) -> Array:
    """Return `x`, with no gradient flowing through it."""
    x = array(x)
    return _STOP_GRADIENT.make_node([x], x.shape, x.dtype)


def _sort_nodes(outputs: Sequence[Array], boundary: set[Array]) -> list[Array]:
    return cast(list[Array], toposort(outputs, boundary.__contains__))


def _is_differentiable(x: Array) -> bool:
    return x.dtype.kind == "f" and x.op is not STORED


def backpropagate(output: Array, output_gradient: Array, sources: Sequence[Array]) -> dict[Array, Array]:
    """Return the gradient of each of `sources` that `output` depends on, given `output_gradient`."""
    order = _sort_nodes([output], set(sources))
    requires_gradient = {source for source in sources if _is_differentiable(source)}
    for node in order:
        if node.dtype.kind == "f" and not requires_gradient.isdisjoint(node.inputs):
            requires_gradient.add(node)
    gradients = {output: output_gradient}
    for node in reversed(order):
        if node in requires_gradient and node in gradients:
            for source, gradient in _compute_input_gradients(node, gradients.pop(node)):
                if gradient is not None and source in requires_gradient:
                    gradient = _sum_broadcast_axes(gradient, source)
                    gradients[source] = _add_gradients(gradients[source], gradient) if source in gradients else gradient
    return {source: gradients[source] for source in sources if source in gradients}


def _compute_input_gradients(node: Array, dy: Array) -> list[tuple[Array, Array | None]]:
    inputs = cast(tuple[Array, ...], node.inputs)
    rule = cast(Op, node.op).gradient_rule
    if rule:
        gradients = rule(dy, node, *inputs, **dict(node.params))
        return list(zip(inputs, gradients if isinstance(gradients, tuple) else (gradients,), strict=True))
    if node.op.definition:
        return list(backpropagate(cast(Array, node.expand_composite()), dy, inputs).items())
    raise InputError(f"The op {node.op.name} has no gradient.")


def _add_gradients(a: Array, b: Array) -> Array:
    return (a.astype(np.float32) + b.astype(np.float32)).astype(FLOAT16) if a.dtype == FLOAT16 else a + b


def _sum_broadcast_axes(gradient: Array, source: Array) -> Array:
    """Reduce `gradient` to the shape of `source`."""
    if gradient.shape == source.shape:
        return gradient
    padded_shape = (1,) * (gradient.ndim - source.ndim) + source.shape
    axes = [axis for axis, size in enumerate(padded_shape) if size != gradient.shape[axis]]
    return gradient.sum(axes, keepdims=True).reshape(source.shape)


def value_and_grad(f: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., tuple[Any, Any]]:
    """Return a function that computes the value of `f` and its gradient for the positional arguments `argnums`.

    `f` returns a float scalar, or a tuple that starts with one. A differentiated argument is a tree of float arrays.
    Its gradient has the same structure; that of a module is a dictionary like its `parameters()`. The function raises
    InputError if the arguments or the result of `f` do not meet these conditions.
    """
    indices = list(argnums) if isinstance(argnums, Sequence) else [argnums]

    def compute_value_and_grad(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if not all(isinstance(index, int) and -len(args) <= index < len(args) for index in indices):
            raise InputError(f"argnums is {argnums}, but the function was given {len(args)} positional arguments.")
        arguments = list(args)
        for index in {index % len(args) for index in indices}:
            tree = array(float(args[index])) if type(args[index]) in (int, float) else args[index]
            arrays = collect_arrays(tree)
            if not arrays or not all(map(_is_differentiable, arrays)):
                raise InputError(f"Argument {index} has no gradient: it must contain arrays, all of a float dtype.")
            arguments[index] = map_arrays(_mark_argument, tree)
        with tracing():
            value = f(*arguments, **kwargs)
        loss = value[0] if isinstance(value, tuple) and value else value
        if not isinstance(loss, Array) or loss.shape or loss.dtype not in FLOAT_DTYPES:
            actual = f"{loss.dtype} of shape {loss.shape}" if isinstance(loss, Array) else type(loss).__name__
            raise InputError(f"A gradient needs a loss that is a float scalar, not {actual}. Use sum or mean.")
        selected = [arguments[index] for index in indices]
        trees = [argument.parameters() if is_module(argument) else argument for argument in selected]
        gradients = backpropagate(loss, ones_like(loss), collect_arrays(trees))
        results = map_arrays(lambda source: gradients[source] if source in gradients else zeros_like(source), trees)
        return value, tuple(results) if isinstance(argnums, Sequence) else results[0]

    return compute_value_and_grad


def grad(f: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """Return a function like that of `value_and_grad`, which returns only the gradient."""
    compute_value_and_grad = value_and_grad(f, argnums)
    return lambda *args, **kwargs: compute_value_and_grad(*args, **kwargs)[1]


def substitute_nodes(output: Array, replacements: dict[Array, Array]) -> Array:
    """Return a copy of the graph of `output` in which each key of `replacements` is replaced by its value."""
    copies = dict(replacements)
    for node in _sort_nodes([output], set(replacements)):
        copies[node] = cast(Array, node.with_inputs(tuple(copies[cast(Array, source)] for source in node.inputs)))
    return copies[output]


class _Subgraph:
    """A graph that can be instantiated on new inputs. It holds no data, and compares equal by structure."""

    def __init__(self, output: Array, inputs: Sequence[Array]) -> None:
        self._inputs = [placeholder(source.shape, source.dtype) for source in inputs]
        self._output = substitute_nodes(output, dict(zip(inputs, self._inputs, strict=True)))
        self._signature = compute_signature([*self._inputs, self._output])[0]
        self._hash = hash(self._signature)

    def __call__(self, *inputs: Array) -> Array:
        return substitute_nodes(self._output, dict(zip(self._inputs, inputs, strict=True)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Subgraph) and self._signature == other._signature

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"<{len(self._signature[0]) - len(self._inputs)} ops>"


_AFTER = Op("after")
_AFTER.register_gradient(lambda dy, y, x, first: (dy, None))


def after(x: Operand, first: Operand) -> Array:
    """Return `x` with a control dependency: its consumers run after `first` is computed.

    Ops are otherwise scheduled as early as possible, which can increase peak memory.
    """
    x = array(x)
    return _AFTER.make_node([x, array(first)], x.shape, x.dtype)


# The first `argument_count` inputs are the function's arguments; the others are values that it captures.
_RECOMPUTE = Op("recompute", definition=lambda *inputs, subgraph, argument_count: subgraph(*inputs))


@_RECOMPUTE.register_gradient
def _differentiate_recompute(
    dy: Array, y: Array, *inputs: Array, subgraph: _Subgraph, argument_count: int
) -> tuple[Array | None, ...]:
    delayed_inputs = [after(source, dy) for source in inputs[:argument_count]] + list(inputs[argument_count:])
    gradients = backpropagate(subgraph(*delayed_inputs), dy, delayed_inputs)
    return tuple(gradients.pop(source, None) for source in delayed_inputs)


def recompute(f: Callable[..., Any]) -> Callable[..., Any]:
    """Return `f` with gradient checkpointing: the backward pass recomputes its activations instead of storing them."""

    @wraps(f, updated=())
    def run_checkpointed(*args: Any, **kwargs: Any) -> Any:
        arguments = [_mark_argument(source) for source in collect_arrays((args, kwargs))]
        traced_args, traced_kwargs = unflatten_tree((args, kwargs), arguments)
        with tracing():
            results = f(*traced_args, **traced_kwargs)
        return map_arrays(lambda output: _make_recompute_node(output, arguments), results)

    return run_checkpointed


def _make_recompute_node(output: Array, arguments: list[Array]) -> Array:
    """Collapse the part of the graph of `output` that depends on `arguments` into one node."""
    argument_set = set(arguments)
    dependents = set(arguments)
    for node in _sort_nodes([output], argument_set):
        if not dependents.isdisjoint(node.inputs):
            dependents.add(node)
    dependents = {node for node in dependents if node.op is not BOUNDS_CHECK}  # evaluation must find these nodes
    if output not in dependents:
        return output
    body = toposort([output], lambda node: node not in dependents or node in argument_set)
    captured = dict.fromkeys(cast(Array, source) for node in body for source in node.inputs if source not in dependents)
    inputs = [*arguments, *captured]
    subgraph = _Subgraph(output, inputs)
    return _RECOMPUTE.make_node(inputs, output.shape, output.dtype, subgraph=subgraph, argument_count=len(arguments))
