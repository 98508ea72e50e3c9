"""A kernel call: its compile-time constants, its run-time arguments, and the division of its work into items."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ropewalk.backends.compiler.argument_trees import iterate_leaves, map_leaves
from ropewalk.backends.compiler.ir_builder import Pointer, Type, Value, i64, minimum
from ropewalk.backends.cpu.jit import compile_function
from ropewalk.backends.cpu.simd import Target
from ropewalk.backends.graph import Node, SymbolicDim

_MIN_ITEM_ELEMENTS = 4096  # enough that claiming a work item costs little compared with executing it


@dataclass(frozen=True)
class RuntimeCount:
    """A count that an earlier kernel wrote to the first word of the int64 `node`."""

    node: Node


class WorkGrid(NamedTuple):
    """`unit_count` units (such as rows) in groups of `units_per_item`, with `part_count` work items per group.

    Threads claim work items one at a time.
    """

    unit_count: int | SymbolicDim | RuntimeCount
    units_per_item: int = 1
    part_count: int = 1


def get_units_per_item(element_count: int) -> int:
    """Return how many units of `element_count` elements a work item should hold."""
    return max(1, _MIN_ITEM_ELEMENTS // max(1, element_count))


@dataclass(frozen=True)
class WorkItem:
    """The work of one kernel invocation: part `part_index` of the units [start, stop), out of `unit_count`."""

    start: Value
    stop: Value
    unit_count: Value
    part_index: Value
    scratch: Pointer  # private to the thread


@dataclass
class KernelCall:
    """A call of `kernel(target, item, *constants, **arguments)`. The repr of `constants` must identify the code.

    Arguments may be nested in tuples. A Node or a NumPy array reaches the kernel as a Pointer, and an int or a
    SymbolicDim as a Value, so calls that differ only in sizes share their code.
    """

    kernel: Callable[..., None]
    grid: WorkGrid
    constants: tuple[Any, ...]
    arguments: dict[str, Any]
    scratch_bytes: int = 0
    profile_name: str = ""  # its key in profiles and in `bench --json`; the default is the name of `kernel`
    label: str = ""  # shown after the kernel's name in profiles
    # For profiles: maps the grid's unit count (for a RuntimeCount, its node's contents) to bytes and operations.
    # The default counts the bytes of the nodes among the arguments.
    cost: Callable[[Any], tuple[int, int]] | None = None

    def flatten_arguments(self) -> list[Any]:
        """Return the grid's fields and the arguments in the order of the native function's argument words."""
        return list(iterate_leaves((self.grid, *self.arguments.values())))

    @property
    def description(self) -> str:
        """Everything that the code depends on except the target. It is part of the kernel cache key."""
        named_arguments = (("grid", self.grid), *self.arguments.items())
        signature = {name: map_leaves(_describe_leaf, argument) for name, argument in named_arguments}
        return f"{self.kernel.__module__}.{self.kernel.__name__}{self.constants} {signature}"

    def compile_kernel(self, target: Target) -> int:
        """Return the address of the native function, compiling it unless it is cached."""
        return compile_function(target, self.description, partial(self.trace_kernel, target))

    def trace_kernel(self, target: Target, argument_words: Pointer, item_index: Value, scratch: Pointer) -> None:
        """Emit the native function's body, which loads the arguments and executes work item `item_index`."""
        word_indices = iter(range(len(self.flatten_arguments())))

        def load_argument(leaf: Any) -> Value | Pointer:
            word = argument_words[next(word_indices)]
            if isinstance(leaf, Node | np.ndarray):
                return Pointer.from_address(word, Type.from_dtype(leaf.dtype))
            return Pointer.from_address(word, i64)[0] if isinstance(leaf, SymbolicDim | RuntimeCount) else word

        unit_count, units_per_item, part_count = map_leaves(load_argument, self.grid)
        arguments = {name: map_leaves(load_argument, argument) for name, argument in self.arguments.items()}
        start = item_index // part_count * units_per_item
        item = WorkItem(
            start=start,
            stop=minimum(start + units_per_item, unit_count),
            unit_count=unit_count,
            part_index=item_index % part_count,
            scratch=scratch,
        )
        self.kernel(target, item, *self.constants, **arguments)


def _describe_leaf(leaf: Any) -> str:
    if isinstance(leaf, Node | np.ndarray):
        return leaf.dtype.str
    return "dynamic" if isinstance(leaf, SymbolicDim | RuntimeCount) else "int"
