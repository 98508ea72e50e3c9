"""A GPU program: a CUDA graph of kernel launches for each bucket of dimension sizes, linked against one arena."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from ropewalk.backends.compiler import views
from ropewalk.backends.compiler.fusion import fuse_nodes
from ropewalk.backends.compiler.memory_planner import Lifetime, plan_arena
from ropewalk.backends.cuda.activation_layout import PACKED_DTYPE, TOKEN_TILE
from ropewalk.backends.cuda.buffer import DeviceArray, write_buffer
from ropewalk.backends.cuda.device import Allocation, Device, Launch
from ropewalk.backends.cuda.kernel_call import CallContext, KernelCall, link_calls, wrap_address
from ropewalk.backends.cuda.kernel_selection import build_launches, select_kernels
from ropewalk.backends.cuda.kernels.gather import build_copy_call
from ropewalk.backends.graph import Node, SymbolicDim, get_max_size, toposort
from ropewalk.backends.interface import Buffer, KernelProfile
from ropewalk.integer_math import ceil_div

_ALIGNMENT = 256
_MAX_GRAPHS = 128  # per program


def _align(nbytes: int) -> int:
    return ceil_div(max(1, nbytes), _ALIGNMENT) * _ALIGNMENT


class Workspace:
    """Device memory for arenas. It grows on demand, which moves it."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.memory = Allocation(0, 0)

    def reserve_bytes(self, nbytes: int) -> int:
        """Return the address of at least `nbytes`."""
        if nbytes > self.memory.nbytes:
            self.memory = Allocation(0, 0)  # frees the old memory first
            self.memory = self._device.allocate_memory(nbytes)
        return self.memory.address


@dataclass
class _Plan:
    """The launches for one bucket. The arena starts with a copy of the staging memory: sizes, then dynamic inputs."""

    launch_calls: list[list[KernelCall]]
    offsets: dict[Node, int]
    staging_bytes: int
    arena_bytes: int
    arena_address: int = -1  # that `launches` and `replay` were linked against
    launches: Sequence[Launch] = ()
    replay: Callable[[], None] = lambda: None

    def get_address(self, output: Node) -> int:
        return self.arena_address + self.offsets[views.get_base(output)]


class CudaProgram:
    """Implements `CompiledProgram` for the lowered `outputs`.

    Inputs and outputs with a symbolic dimension are in pinned host memory that kernels access, so a step is one graph
    launch. The others are copied to and from the arena.
    """

    def __init__(self, device: Device, inputs: Sequence[Node], outputs: Sequence[Node], workspace: Workspace) -> None:
        self.profile: dict[str, KernelProfile] | None = None
        self._device = device
        self._inputs = inputs
        self._outputs = outputs
        self._workspace = workspace
        self._stages = [list(map(select_kernels, groups)) for groups in fuse_nodes(list(outputs))]
        self._plans: LRUCache[tuple[int, ...], _Plan] = LRUCache(_MAX_GRAPHS)
        self._is_cancelled = False
        nodes = toposort(outputs)
        self._dims = list(dict.fromkeys(node.shape[0] for node in inputs if node.is_dynamic))
        # A dimension that only inputs have, such as a page table's, affects few kernels and gets coarser buckets.
        computed_dims = {node.shape[0] for node in nodes if node.inputs and node.is_dynamic}
        self._bucket_bits = [1 if dim in computed_dims else 2 for dim in self._dims]

        self._addresses: dict[Node, int] = {}  # of the values outside the arena
        self._constants = self._upload_constants([node for node in nodes if isinstance(node.data, np.ndarray)])
        self._host_outputs: dict[Node, NDArray[Any]] = {}
        if self._dims:
            self._allocate_host_memory()
        else:
            self._get_plan(())

    @property
    def nbytes(self) -> int:
        return self._constants.nbytes + max((plan.arena_bytes for plan in self._plans.values()), default=0)

    def _upload_constants(self, constants: list[Node]) -> Allocation:
        offsets = list(accumulate((_align(node.nbytes) for node in constants), initial=0))
        contents = np.zeros(offsets[-1], np.uint8)
        memory = self._device.allocate_memory(offsets[-1]) if constants else Allocation(0, 0)
        for node, offset in zip(constants, offsets, strict=False):
            contents[offset : offset + node.nbytes] = np.ascontiguousarray(node.data).reshape(-1).view(np.uint8)
            self._addresses[node] = memory.address + offset
        self._device.upload_array(memory.address, contents)
        return memory

    def _allocate_host_memory(self) -> None:
        dynamic_outputs = [node for node in self._outputs if node.is_dynamic]
        staging_bytes = _align(4 * len(self._dims)) + sum(
            _align(node.nbytes) for node in self._inputs if node.is_dynamic
        )
        offsets = list(accumulate((_align(node.nbytes) for node in dynamic_outputs), initial=staging_bytes))
        self._host_memory, self._host_address = self._device.allocate_host_memory(offsets[-1])
        self._host_memory[:] = 0
        self._host_sizes = self._host_memory[: 4 * len(self._dims)].view(np.int32)
        for node, offset in zip(dynamic_outputs, offsets, strict=False):
            self._addresses[node] = self._host_address + offset
            memory = self._host_memory[offset : offset + node.nbytes]
            self._host_outputs[node] = memory.view(node.dtype).reshape([get_max_size(size) for size in node.shape])

    def _execute(self, inputs: Sequence[Buffer], dim_sizes: Mapping[SymbolicDim, int]) -> _Plan:
        self._is_cancelled = False
        # An interrupted run may still be reading the host memory. A forked child lacks that memory, and raises here.
        self._device.synchronize()
        sizes = [dim_sizes[dim] for dim in self._dims]
        plan = self._get_plan(tuple(map(_round_up_to_bucket, sizes, self._bucket_bits)))
        if self._workspace.reserve_bytes(plan.arena_bytes) != plan.arena_address:
            self._link_plan(plan, self._workspace.memory.address)
        if sizes:
            self._host_sizes[:] = sizes
        for node, values in zip(self._inputs, inputs, strict=True):
            offset = plan.offsets[node]
            if node.is_dynamic:
                contents = np.asarray(values).reshape(-1).view(np.uint8)
                self._host_memory[offset : offset + len(contents)] = contents
            else:
                write_buffer(self._device, plan.arena_address + offset, values)
        if self.profile is None:
            plan.replay()
        else:
            self._run_with_profiling(plan, self.profile)
        self._device.synchronize()
        return plan

    def run_on_device(self, inputs: Sequence[Buffer]) -> Sequence[Buffer] | None:
        plan = self._execute(inputs, {})
        arrays = [DeviceArray(self._device, node.shape, node.dtype) for node in self._outputs]
        for node, array in zip(self._outputs, arrays, strict=True):
            self._device.copy_memory(array.memory.address, plan.get_address(node), node.nbytes)
        return None if self._is_cancelled else arrays

    def run(self, inputs: Sequence[NDArray[Any]], dim_sizes: Mapping[SymbolicDim, int]) -> list[NDArray[Any]] | None:
        plan = self._execute(inputs, dim_sizes)
        if self._is_cancelled:
            return None
        return [
            self._host_outputs[node][: dim_sizes[node.shape[0]]] if node.is_dynamic else self._download(plan, node)
            for node in self._outputs
        ]

    def run_in_stages(
        self, inputs: Sequence[NDArray[Any]], dim_sizes: Mapping[SymbolicDim, int]
    ) -> Iterator[list[NDArray[Any]]]:
        if outputs := self.run(inputs, dim_sizes):  # a whole graph takes about as long as one stage on a CPU
            yield outputs

    def cancel(self) -> None:
        self._is_cancelled = True

    def _download(self, plan: _Plan, node: Node) -> NDArray[Any]:
        array = np.empty(node.shape, node.dtype)
        self._device.download_array(plan.get_address(node), array)
        return array

    def _get_plan(self, bucket: tuple[int, ...]) -> _Plan:
        if bucket not in self._plans:
            bounds = {dim: min(size, dim.max_size) for dim, size in zip(self._dims, bucket, strict=True)}
            self._plans[bucket] = self._build_plan(CallContext(self._device.target, bounds))
        return self._plans[bucket]

    def _build_plan(self, context: CallContext) -> _Plan:
        def count_bytes(node: Node) -> int:
            shape = [context.get_bound(size) for size in node.shape]
            if node.dtype == PACKED_DTYPE:
                shape[0] = ceil_div(shape[0], TOKEN_TILE) * TOKEN_TILE
            return _align(math.prod(shape) * node.dtype.itemsize)

        launch_calls = build_launches(self._stages, context)
        dynamic_inputs = [node for node in self._inputs if node.is_dynamic]
        *input_offsets, staging_bytes = accumulate(
            map(count_bytes, dynamic_inputs), initial=_align(4 * len(self._dims))
        )
        offsets = dict(zip(dynamic_inputs, input_offsets, strict=True))
        intervals = {node: [0, 0] for node in self._inputs}
        for index, calls in enumerate(launch_calls):
            for leaf in (leaf for call in calls for leaf in call.leaves if isinstance(leaf, Node)):
                intervals.setdefault(views.get_base(leaf), [index, index])[1] = index
        for node in self._outputs:
            intervals.setdefault(views.get_base(node), [0, 0])[1] = len(launch_calls)
        value_offsets, value_bytes = plan_arena(
            {
                node: Lifetime(count_bytes(node), *interval)
                for node, interval in intervals.items()
                if node.data is None and node not in offsets and node not in self._addresses
            }
        )
        offsets |= {node: staging_bytes + offset for node, offset in value_offsets.items()}
        return _Plan(launch_calls, offsets, staging_bytes, staging_bytes + value_bytes)

    def _link_plan(self, plan: _Plan, arena_address: int) -> None:
        def resolve_address(leaf: Node | SymbolicDim) -> int:
            if isinstance(leaf, SymbolicDim):
                return arena_address + 4 * self._dims.index(leaf)
            base = views.get_base(leaf)
            if base in plan.offsets:
                start = arena_address + plan.offsets[base]
            else:
                start = self._addresses[base] if base in self._addresses else base.data.address
            return start + views.get_offset(leaf) * leaf.dtype.itemsize

        # The first kernel starts only after the copy of the staging memory, so any kernel may read the sizes early.
        launches = [
            link_calls(self._device, calls, resolve_address)._replace(may_start_early=index > 0)
            for index, calls in enumerate(plan.launch_calls)
        ]
        if self._dims:
            target, source = (wrap_address(address, None) for address in (arena_address, self._host_address))
            launches.insert(
                0, link_calls(self._device, [build_copy_call(target, source, plan.staging_bytes)], resolve_address)
            )
        plan.replay = self._device.capture_graph(launches)
        plan.launches = launches
        plan.arena_address = arena_address

    def _run_with_profiling(self, plan: _Plan, profile: dict[str, KernelProfile]) -> None:
        launch_seconds = self._device.time_launches(plan.launches)[bool(self._dims) :]
        for calls, seconds in zip(plan.launch_calls, launch_seconds, strict=True):
            labels = " + ".join(dict.fromkeys(call.label for call in calls))
            totals = profile.setdefault(f"{calls[0].kernel.__name__} {labels}".strip(), KernelProfile())
            totals.seconds += seconds
            totals.bytes += sum(call.cost[0] for call in calls)
            totals.operations += sum(call.cost[1] for call in calls)


def _round_up_to_bucket(size: int, bits: int) -> int:
    """Round `size` up to a power of 2**`bits`."""
    return size and 1 << ceil_div((size - 1).bit_length(), bits) * bits
