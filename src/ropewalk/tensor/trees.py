"""Trees: arrays nested in tuples, lists, dictionaries and modules."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import is_, itemgetter
from typing import Any

import numpy as np

from ropewalk.tensor.core import Array, array
from ropewalk.tensor.linear_algebra import STORED

__all__ = ["map_arrays"]

_SEQUENCE_TYPES = (tuple, list)
_NUMPY_TYPES = (np.ndarray, np.floating)


class IdentityKey:
    """A key that compares `value` by identity, and keeps it alive so that its id is not reused."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, IdentityKey) and self._value is other._value

    def __hash__(self) -> int:
        return id(self._value)


def is_module(tree: Any) -> bool:
    """Return whether `tree` has the parameter interface of `nn.Module`, which this layer cannot import."""
    return hasattr(tree, "with_parameters")


def map_arrays(function: Callable[[Array], Any], tree: Any) -> Any:
    """Return `tree` with `function` applied to each array. NumPy arrays are included; stored matrices are not."""
    if isinstance(tree, Array):
        return tree if tree.op is STORED else function(tree)
    if isinstance(tree, _NUMPY_TYPES):
        return function(array(tree))
    if isinstance(tree, dict):
        return {key: map_arrays(function, child) for key, child in tree.items()}
    if isinstance(tree, _SEQUENCE_TYPES):
        children = [map_arrays(function, child) for child in tree]
        return type(tree)(*children) if hasattr(tree, "_fields") else type(tree)(children)
    return tree.with_parameters(map_arrays(function, tree.parameters())) if is_module(tree) else tree


def flatten_tree(tree: Any, arrays: list[Array]) -> tuple[Any, ...]:
    """Append the arrays of `tree` to `arrays`, in the order of `map_arrays`.

    Returns a cache key with everything else: the structure, the shapes, the dtypes and the non-array values.
    """
    if isinstance(tree, Array):
        if tree.op is STORED:
            return (IdentityKey(tree),)
        arrays.append(tree)
        return tree.shape, tree.dtype
    if isinstance(tree, _SEQUENCE_TYPES):
        return type(tree), *[flatten_tree(child, arrays) for child in tree]
    if isinstance(tree, _NUMPY_TYPES):
        return flatten_tree(array(tree), arrays)
    if isinstance(tree, dict):
        return tuple(tree), *[flatten_tree(child, arrays) for child in tree.values()]
    return (tree.get_signature(), flatten_tree(tree.parameters(), arrays)) if is_module(tree) else (type(tree), tree)


def collect_arrays(tree: Any) -> list[Array]:
    """Return the arrays of `tree`, in the order of `map_arrays`."""
    arrays: list[Array] = []
    flatten_tree(tree, arrays)
    return arrays


def unflatten_tree(tree: Any, arrays: list[Array]) -> Any:
    """Return `tree` with its arrays replaced by `arrays`, in order."""
    replacements = iter(arrays)
    return map_arrays(lambda _: next(replacements), tree)


def make_unflattener(tree: Any) -> Callable[[list[Array]], Any]:
    """Return `unflatten_tree` bound to `tree`, with no traversal if it is one array or a flat sequence of them."""
    arrays = collect_arrays(tree)
    if arrays and arrays[0] is tree:
        return itemgetter(0)
    if type(tree) in _SEQUENCE_TYPES and len(tree) == len(arrays) and all(map(is_, tree, arrays)):
        return type(tree)
    return partial(unflatten_tree, tree)


class _TracingState(threading.local):
    active = False

    @contextmanager
    def __call__(self) -> Iterator[None]:
        was_active = self.active
        self.active = True
        try:
            yield
        finally:
            self.active = was_active


# Active while a function is differentiated or compiled: compiled functions are then inlined to keep one graph.
tracing = _TracingState()
