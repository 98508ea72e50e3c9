"""A kernel call: its compile-time constants, its run-time arguments and its grid."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ropewalk.backends.compiler.argument_trees import iterate_leaves, map_leaves
from ropewalk.backends.compiler.ir_builder import Pointer, Type, Value, emit_if, i32
from ropewalk.backends.cuda import ptx
from ropewalk.backends.cuda.device import Device, GpuTarget, Launch
from ropewalk.backends.cuda.jit import trace_kernel
from ropewalk.backends.graph import Node, Op, SymbolicDim
from ropewalk.concurrency import fork_lock
from ropewalk.errors import DeviceUnavailableError

_MAX_SIZE = 2**31 - 2**20  # indices are int32, and a thread's may pass the end
_DEVICE_MEMORY = Op("device_memory")
_SCRATCH = Op("scratch")
_loaded_kernels: WeakKeyDictionary[Device, dict[str, Any]] = WeakKeyDictionary()


class DeviceAddress(NamedTuple):
    """An address within `owner`, which it keeps alive."""

    address: int
    owner: object


def wrap_address(address: int, owner: object, dtype: Any = np.uint8) -> Node:
    """Return a leaf that reaches a kernel as a pointer to `dtype` at `address`."""
    return Node(_DEVICE_MEMORY, (), (), np.dtype(dtype), data=DeviceAddress(address, owner))


def make_scratch(element_count: int, dtype: Any) -> Node:
    """Return a temporary array, which the memory planner places in the arena."""
    return Node(_SCRATCH, (), (element_count,), np.dtype(dtype))


@dataclass(frozen=True)
class CallContext:
    """What the calls of one CUDA graph are built for: a GPU, and an upper bound of each symbolic dimension."""

    target: GpuTarget
    dim_bounds: Mapping[SymbolicDim, int]

    def get_bound(self, size: int | SymbolicDim) -> int:
        return self.dim_bounds[size] if isinstance(size, SymbolicDim) else size


class Block(NamedTuple):
    """The first argument of a kernel."""

    target: GpuTarget
    number: Value  # among the blocks of its call

    def get_global_thread(self) -> Value:
        """Return the thread's index among all threads of the call."""
        return self.number * ptx.BLOCK_THREADS + ptx.get_thread_index()

    def get_global_warp(self) -> Value:
        """Return the warp's index among all warps of the call."""
        return self.number * ptx.BLOCK_WARPS + ptx.get_warp()


@dataclass
class KernelCall:
    """A call of `kernel(block, *constants, **arguments)`. The repr of `constants` must identify the code.

    Arguments may be nested in tuples. A Node reaches the kernel as a Pointer, and an int or a SymbolicDim as an int32.
    """

    kernel: Callable[..., None]
    block_count: int
    constants: tuple[Any, ...]
    arguments: dict[str, Any]
    shared_bytes: int = 0
    waits_for_inputs: bool = False  # whether the kernel calls `ptx.wait_for_inputs` itself, after loading weights
    follows_previous_call: bool = False  # whether it reads a result of the previous call for the same node
    label: str = ""  # shown after the kernel's name in profiles
    cost: tuple[int, int] = (0, 0)  # the bytes and the operations, for profiles

    @cached_property
    def leaves(self) -> list[Any]:
        """The arguments, in the order of the kernel's parameters."""
        return list(iterate_leaves(tuple(self.arguments.values())))

    @property
    def description(self) -> str:
        """Everything that the code depends on except the target."""
        signature = {name: map_leaves(_describe_leaf, argument) for name, argument in self.arguments.items()}
        return f"{self.kernel.__module__}.{self.kernel.__name__}{self.constants} {signature}"


def _describe_leaf(leaf: Any) -> str:
    return leaf.dtype.str if isinstance(leaf, Node) else "dynamic" if isinstance(leaf, SymbolicDim) else "int"


def link_calls(device: Device, calls: Sequence[KernelCall], resolve: Callable[[Any], int]) -> Launch:
    """Return one launch that runs the independent `calls`, each in its own range of blocks.

    `resolve` returns the address of a Node, or of the int32 size of a SymbolicDim.
    """
    sizes = [size for call in calls for size in (call.block_count * ptx.BLOCK_THREADS, *call.leaves)]
    max_size = max(abs(size) for size in sizes if isinstance(size, int))
    if max_size > _MAX_SIZE:
        raise DeviceUnavailableError(
            f"GPU kernels index at most {_MAX_SIZE:,} elements, not {max_size:,}. Use device cpu."
        )
    description = " | ".join(call.description for call in calls)
    with fork_lock:
        kernels = _loaded_kernels.setdefault(device, {})
        if description not in kernels:
            kernels[description] = device.load_kernel(description, partial(trace_calls, device.target, calls))
    words = [
        resolve(leaf) if isinstance(leaf, Node | SymbolicDim) else int(leaf)
        for call in calls
        for leaf in (call.block_count, *call.leaves)
    ]
    block_count = sum(call.block_count for call in calls)
    return Launch(kernels[description], block_count, max(call.shared_bytes for call in calls), words)


def trace_calls(target: GpuTarget, calls: Sequence[KernelCall]) -> Any:
    """Return the LLVM module of the kernel that `link_calls` launches."""

    def emit_body(parameters: Sequence[Value]) -> None:
        words = iter(parameters)

        def load_argument(leaf: Any) -> Value | Pointer:
            if isinstance(leaf, Node):
                return Pointer.from_address(next(words), Type.from_dtype(leaf.dtype), ptx.GLOBAL_SPACE)
            if isinstance(leaf, SymbolicDim):
                return Pointer.from_address(next(words), i32, ptx.GLOBAL_SPACE)[0]
            return next(words).to(i32)

        ptx.allow_next_launch(target)
        number = ptx.get_block_index()
        for call in calls:
            block_count = next(words).to(i32)
            with emit_if((number >= 0) & (number < block_count)):
                arguments = {name: map_leaves(load_argument, value) for name, value in call.arguments.items()}
                if not call.waits_for_inputs:
                    ptx.wait_for_inputs(target)
                call.kernel(Block(target, number), *call.constants, **arguments)
            number -= block_count
        ptx.wait_for_inputs(target)  # even an idle block must not end first: later kernels wait only for this one

    return trace_kernel(sum(1 + len(call.leaves) for call in calls), emit_body)
