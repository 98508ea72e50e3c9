"""A CPU program: stages of kernel calls, linked against one arena into a call table that one native call executes."""

import time
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, cached_property
from itertools import accumulate, chain, count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ropewalk.backends.compiler import views
from ropewalk.backends.compiler.memory_planner import Lifetime, plan_arena
from ropewalk.backends.cpu.dispatch_loop import CACHE_LINE_WORDS, CallField, JobField, StageField, read_cycle_counter
from ropewalk.backends.cpu.kernel_call import KernelCall, RuntimeCount
from ropewalk.backends.cpu.memory import CACHE_LINE_BYTES, allocate_array, allocate_bytes, get_address, round_up
from ropewalk.backends.cpu.profiling import Profiler
from ropewalk.backends.cpu.simd import Target
from ropewalk.backends.cpu.thread_pool import compile_callable, get_thread_pool
from ropewalk.backends.graph import Node, SymbolicDim, get_max_size
from ropewalk.backends.interface import Buffer, KernelProfile
from ropewalk.errors import OutOfMemoryError

_MAX_UNINTERRUPTIBLE_SECONDS = 0.1  # longer runs must respond to Ctrl-C

type _StageArguments = list[list[list[Any]]]  # [stage][call][argument word]


class CpuProgram:
    """Implements `CompiledProgram`. The arena is part of `workspace` if that is given.

    Inputs and outputs with a symbolic dimension are in the arena. The others are external arrays: the caller's
    inputs, and outputs that each run allocates.
    """

    def __init__(
        self,
        target: Target,
        thread_count: int,
        stages: Sequence[Sequence[KernelCall]],
        inputs: Sequence[Node] = (),
        outputs: Sequence[Node] = (),
        workspace: NDArray[np.uint8] | None = None,
    ) -> None:
        self.profile: dict[str, KernelProfile] | None = None
        self._target = target
        self._thread_count = thread_count
        # Assumed until a run proves short. Programs without outputs load weights, in small chunks.
        self._may_run_long = bool(outputs)
        self._calls = [call for stage in stages for call in stage]  # these keep the weights alive
        arguments = [[call.flatten_arguments() for call in stage] for stage in stages]
        static_inputs = [node for node in inputs if not node.is_dynamic]
        static_outputs = list(dict.fromkeys(views.get_base(node) for node in outputs if not node.is_dynamic))
        self._external_indices = {node: index for index, node in enumerate([*static_inputs, *static_outputs])}
        self._static_output_specs = [(node.shape, node.dtype) for node in static_outputs]
        lifetimes = _compute_lifetimes(arguments, inputs, outputs)
        self._arena_offsets, arena_bytes = plan_arena(
            {node: lifetime for node, lifetime in lifetimes.items() if node not in self._external_indices}
        )
        if workspace is not None and arena_bytes > len(workspace):
            raise OutOfMemoryError(
                f"The program needs {arena_bytes / 2**30:.1f} GiB of working memory, "
                f"but only {len(workspace) / 2**30:.1f} GiB is free."
            )

        # Each thread's scratch ends with its cycle counters, one per call. The sizes below are in words.
        max_scratch_bytes = max((call.scratch_bytes for call in self._calls), default=0)
        self._cycle_counter_offset = round_up(max_scratch_bytes + 1, CACHE_LINE_BYTES) // 8
        scratch_stride = round_up(self._cycle_counter_offset + len(self._calls), CACHE_LINE_WORDS)
        # A cache line for each stage's completion counter, then each thread's claim counters for all stages.
        claim_stride = round_up(len(stages), CACHE_LINE_WORDS)
        counter_size = len(stages) * CACHE_LINE_WORDS + thread_count * claim_stride
        table_size = sum(len(StageField) + sum(len(CallField) + len(leaves) for leaves in stage) for stage in arguments)
        section_sizes = [thread_count * scratch_stride, counter_size, table_size]
        section_ends = list(accumulate(round_up(size, CACHE_LINE_WORDS) for size in section_sizes))
        # One allocation, so that the sections share huge pages.
        memory = allocate_bytes(8 * section_ends[-1] + (arena_bytes if workspace is None else 0))
        self.nbytes = memory.nbytes
        scratch, self._counters, table, arena = np.split(memory.view(np.int64), section_ends)
        self._scratch = scratch.reshape(thread_count, scratch_stride)
        self._arena = arena.view(np.uint8) if workspace is None else workspace[:arena_bytes]
        self._input_buffers = [self._get_arena_array(node) if node.is_dynamic else None for node in inputs]
        # For each output: its arena buffer or None, the index of its external array, and its shape.
        self._output_bindings = [
            (
                self._get_arena_array(node) if node.is_dynamic else None,
                self._external_indices.get(views.get_base(node), 0),
                node.shape,
            )
            for node in outputs
        ]

        # For each external array: the table words that point into it, with their byte offsets.
        self._relocations: list[list[tuple[int, int]]] = [[] for _ in self._external_indices]
        self._dim_cells: dict[SymbolicDim, NDArray[np.int64]] = {}
        self._table_address = get_address(table)
        self._stage_count = len(stages)
        table[:table_size] = self._link_table(stages, arguments)
        self._table = table.data

        job = np.zeros(len(JobField), np.int64)
        job[JobField.COMPLETION_COUNTERS] = get_address(self._counters)
        job[JobField.CLAIM_COUNTERS] = get_address(self._counters) + len(stages) * CACHE_LINE_BYTES
        job[JobField.CLAIM_STRIDE] = claim_stride
        job[JobField.SCRATCH] = get_address(self._scratch)
        job[JobField.SCRATCH_STRIDE] = 8 * scratch_stride
        self._job_address = get_address(job)
        self._job = job.data  # memoryviews are faster to index than NumPy arrays
        self._cancel_flag = job[JobField.CANCELLED :].data

    def run(self, inputs: Sequence[NDArray[Any]], dim_sizes: Mapping[SymbolicDim, int]) -> list[NDArray[Any]] | None:
        external_arrays = self._bind_arrays(inputs, dim_sizes)
        self._select_stages(self._table_address, self._stage_count)
        if self.profile is not None:
            self._run_with_profiling(self.profile, dim_sizes)
        elif self._may_run_long:
            start_time = time.perf_counter()
            get_thread_pool(self._target, self._thread_count).run_job(self._job_address, self.cancel)
            self._may_run_long = bool(dim_sizes) or time.perf_counter() - start_time > _MAX_UNINTERRUPTIBLE_SECONDS
        else:
            get_thread_pool(self._target, self._thread_count).run_job(self._job_address)
        return None if self._cancel_flag[0] else self._collect_outputs(external_arrays, dim_sizes)

    def run_on_device(self, inputs: Sequence[Buffer]) -> Sequence[Buffer] | None:
        return self.run([np.asarray(values, order="C") for values in inputs], {})

    def run_in_stages(
        self, inputs: Sequence[NDArray[Any]], dim_sizes: Mapping[SymbolicDim, int]
    ) -> Iterator[list[NDArray[Any]]]:
        external_arrays = self._bind_arrays(inputs, dim_sizes)
        stage_address = self._table_address
        for _ in range(self._stage_count):
            self._select_stages(stage_address, 1)
            get_thread_pool(self._target, self._thread_count).run_job(self._job_address)
            stage_address = self._table[(stage_address - self._table_address) // 8 + StageField.NEXT_STAGE]
            yield []
        if not self._cancel_flag[0]:
            yield self._collect_outputs(external_arrays, dim_sizes)

    def cancel(self) -> None:
        self._cancel_flag[0] = 1

    def _select_stages(self, first_stage_address: int, stage_count: int) -> None:
        self._job[JobField.FIRST_STAGE] = first_stage_address
        self._job[JobField.STAGE_COUNT] = stage_count
        self._counters.fill(0)

    def _bind_arrays(self, inputs: Sequence[NDArray[Any]], dim_sizes: Mapping[SymbolicDim, int]) -> list[NDArray[Any]]:
        """Prepare the table for a run. Return the external arrays, which must outlive the run."""
        self._cancel_flag[0] = 0
        external_arrays = []
        for buffer, values in zip(self._input_buffers, inputs, strict=True):
            if buffer is None:
                external_arrays.append(values)
            else:
                buffer[: len(values)] = values
        for shape, dtype in self._static_output_specs:
            external_arrays.append(allocate_array(shape, dtype))
        table = self._table
        for address, relocations in zip(map(get_address, external_arrays), self._relocations, strict=True):
            for word_index, offset in relocations:
                table[word_index] = address + offset
        for dim, cell in self._dim_cells.items():
            cell[0] = dim_sizes[dim]
        return external_arrays

    def _collect_outputs(
        self, external_arrays: list[NDArray[Any]], dim_sizes: Mapping[SymbolicDim, int]
    ) -> list[NDArray[Any]]:
        return [
            external_arrays[index].reshape(shape) if buffer is None else buffer[: dim_sizes[shape[0]]]
            for buffer, index, shape in self._output_bindings
        ]

    def _get_arena_array(self, node: Node) -> NDArray[Any]:
        memory = self._arena[self._arena_offsets[views.get_base(node)] :][: node.nbytes]
        return memory.view(node.dtype).reshape([get_max_size(size) for size in node.shape])

    def _link_table(self, stages: Sequence[Sequence[KernelCall]], arguments: _StageArguments) -> list[int]:
        """Return the words of the call table, and record its relocations."""
        arena_address = get_address(self._arena)

        @cache
        def resolve_address(leaf: Node | SymbolicDim) -> int:
            """For an external array, the result is an offset that `_bind_arrays` relocates."""
            if isinstance(leaf, SymbolicDim):
                return get_address(self._dim_cells.setdefault(leaf, np.zeros(1, np.int64)))
            base = views.get_base(leaf)
            offset = views.get_offset(leaf) * leaf.dtype.itemsize
            if base in self._external_indices:
                return offset
            return offset + (arena_address + self._arena_offsets[base] if base.data is None else get_address(base.data))

        def encode_argument(leaf: Any) -> int:
            if isinstance(leaf, int):
                return leaf
            if isinstance(leaf, np.ndarray):
                return get_address(leaf)
            return resolve_address(leaf.node if isinstance(leaf, RuntimeCount) else leaf)

        table: list[int] = []
        call_indices = count()
        for stage, stage_arguments in zip(stages, arguments, strict=True):
            arguments_address = self._table_address + 8 * (len(table) + len(StageField) + len(stage) * len(CallField))
            table += [arguments_address + 8 * sum(map(len, stage_arguments)), len(stage)]
            for call, leaves in zip(stage, stage_arguments, strict=True):
                unit_count, units_per_item, part_count = call.grid
                # The first argument word holds a static unit count, or the address of a dynamic one.
                count_address = arguments_address if isinstance(unit_count, int) else encode_argument(unit_count)
                function = call.compile_kernel(self._target)
                table += [function, arguments_address, count_address, units_per_item, part_count, next(call_indices)]
                arguments_address += 8 * len(leaves)
            for leaf in chain(*stage_arguments):
                if self._external_indices and isinstance(leaf, Node) and views.get_base(leaf) in self._external_indices:
                    external_index = self._external_indices[views.get_base(leaf)]
                    self._relocations[external_index].append((len(table), resolve_address(leaf)))
                table.append(encode_argument(leaf))
        return table

    @cached_property
    def _profiler(self) -> Profiler:
        return Profiler(self._calls)

    def _run_with_profiling(self, profile: dict[str, KernelProfile], dim_sizes: Mapping[SymbolicDim, int]) -> None:
        store_timestamp = compile_callable(self._target, "clock", lambda output, *_: output.store(read_cycle_counter()))
        timestamps = np.zeros(2, np.int64)
        cycle_counters = self._scratch[:, self._cycle_counter_offset :]
        cycle_counters.fill(0)
        self._job[JobField.CYCLE_COUNTER_OFFSET] = self._cycle_counter_offset
        start_time = time.perf_counter()
        store_timestamp(get_address(timestamps), 0, 0)
        get_thread_pool(self._target, self._thread_count).run_job(self._job_address)
        store_timestamp(get_address(timestamps) + 8, 0, 0)
        seconds = time.perf_counter() - start_time
        self._job[JobField.CYCLE_COUNTER_OFFSET] = 0
        call_seconds = cycle_counters[:, : len(self._calls)].mean(axis=0) * seconds / (timestamps[1] - timestamps[0])
        self._profiler.record_run(profile, call_seconds, dim_sizes, self._get_arena_array)
        profile.setdefault("waiting", KernelProfile()).seconds += seconds - float(call_seconds.sum())
        profile.setdefault("profiler", KernelProfile()).seconds += time.perf_counter() - start_time - seconds


def _compute_lifetimes(
    arguments: _StageArguments, inputs: Sequence[Node], outputs: Sequence[Node]
) -> dict[Node, Lifetime]:
    """Return the lifetime of each value that has no storage of its own."""
    stage_count = len(arguments)
    intervals = {views.get_base(node): [0, stage_count] for node in inputs}
    for stage_index, stage_arguments in enumerate(arguments):
        for leaf in chain(*stage_arguments):
            if isinstance(leaf, Node):
                interval = intervals.setdefault(views.get_base(leaf), [stage_index, stage_index])
                interval[1] = max(interval[1], stage_index)
            elif isinstance(leaf, RuntimeCount):  # a late thread may read it during any later stage
                intervals[views.get_base(leaf.node)][1] = stage_count
    for node in outputs:
        intervals.setdefault(views.get_base(node), [0, stage_count])[1] = stage_count
    return {
        node: Lifetime(nbytes=node.nbytes, first_stage=first_stage, last_stage=last_stage)
        for node, (first_stage, last_stage) in intervals.items()
        if node.data is None
    }
