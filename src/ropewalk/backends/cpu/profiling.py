"""Accumulates kernel times into a profile, fast enough that the workers are still spinning at the next run."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ropewalk.backends.cpu.kernel_call import KernelCall, RuntimeCount
from ropewalk.backends.graph import Node, SymbolicDim
from ropewalk.backends.interface import KernelProfile


class Profiler:
    """Aggregates the measurements of one program's `calls` by kernel name and label."""

    def __init__(self, calls: Sequence[KernelCall]) -> None:
        names = [f"{call.profile_name or call.kernel.__name__} {call.label}".strip() for call in calls]
        self._names = list(dict.fromkeys(names))
        self._name_indices = np.array([self._names.index(name) for name in names], np.intp)
        # Calls with the same name and grid, such as those of different layers, have the same cost.
        self._equal_cost_calls: dict[tuple[int, Any], list[KernelCall]] = {}
        for name_index, call in zip(self._name_indices.tolist(), calls, strict=True):
            self._equal_cost_calls.setdefault((name_index, call.grid), []).append(call)

    def record_run(
        self,
        profile: dict[str, KernelProfile],
        call_seconds: NDArray[np.float64],
        dim_sizes: Mapping[SymbolicDim, int],
        read_node: Callable[[Node], NDArray[Any]],
    ) -> None:
        """Add one run to `profile`. `read_node` returns a node's contents, for calls with a `RuntimeCount`."""
        entries = [profile.setdefault(name, KernelProfile()) for name in self._names]
        for entry, seconds in zip(entries, np.bincount(self._name_indices, call_seconds).tolist(), strict=True):
            entry.seconds += seconds
        for (name_index, (units, _, _)), calls in self._equal_cost_calls.items():
            call = calls[0]
            unit_count = read_node(units.node) if isinstance(units, RuntimeCount) else dim_sizes.get(units, units)
            nbytes, operation_count = call.cost(unit_count) if call.cost else (_count_operand_bytes(call, dim_sizes), 0)
            entries[name_index].bytes += nbytes * len(calls)
            entries[name_index].operations += operation_count * len(calls)


def _count_operand_bytes(call: KernelCall, dim_sizes: Mapping[SymbolicDim, int]) -> int:
    """With symbolic dimensions, static operands are excluded: they are small or sized for the worst case."""
    nodes = {leaf for leaf in call.flatten_arguments() if isinstance(leaf, Node) and (not dim_sizes or leaf.is_dynamic)}
    return sum(node.dtype.itemsize * prod(dim_sizes.get(size, size) for size in node.shape) for node in nodes)
