"""Kernel arguments, which may be nested in tuples and named tuples."""

from collections.abc import Callable, Iterator
from typing import Any


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if not isinstance(tree, tuple):
        return function(tree)
    children = [map_leaves(function, child) for child in tree]
    return type(tree)(*children) if hasattr(tree, "_fields") else tuple(children)


def iterate_leaves(tree: tuple[Any, ...]) -> Iterator[Any]:
    for child in tree:
        if isinstance(child, tuple):
            yield from iterate_leaves(child)
        else:
            yield child
