"""The CPU implementation of the `Backend` interface."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ropewalk.backends.cpu import host
from ropewalk.backends.cpu.kernel_call import KernelCall
from ropewalk.backends.cpu.kernel_selection import build_stages
from ropewalk.backends.cpu.kernels.kv_cache import CpuPagePool, HeadLayout, get_kv_dtype
from ropewalk.backends.cpu.kernels.quantize import build_quantize_call
from ropewalk.backends.cpu.kernels.repack import build_repack_call, build_widen_call
from ropewalk.backends.cpu.kernels.state_slots import CpuSlotPool
from ropewalk.backends.cpu.kernels.top_k_matmul import get_fine_bits
from ropewalk.backends.cpu.lowering import lower_graph
from ropewalk.backends.cpu.memory import CACHE_LINE_BYTES, BumpAllocator, allocate_bytes, round_up
from ropewalk.backends.cpu.program import CpuProgram
from ropewalk.backends.cpu.target_selection import select_target
from ropewalk.backends.cpu.thread_pool import MAX_THREADS
from ropewalk.backends.cpu.weight_layout import STRIP_ROWS, PanelBuffers, PanelMatrix, WeightLayout, count_steps
from ropewalk.backends.graph import Node, toposort
from ropewalk.backends.interface import PageShape
from ropewalk.errors import InputError
from ropewalk.formats.checkpoint import StoredTensor
from ropewalk.formats.expert_layout import flatten_experts
from ropewalk.formats.quant_recipes import WeightOverflowError
from ropewalk.formats.quant_types import F32, CodebookType, ElementType, FloatType

_LOAD_CHUNK_ELEMENTS = 4 << 20  # per file read: few enough to still be in the CPU cache when they are repacked
_MAX_SINGLE_THREAD_BYTES = 256 << 10


def _should_use_threads(outputs: Sequence[Node]) -> bool:
    """Return whether any value is large enough that parallelism gains more than moving data between cores costs."""
    for node in toposort(outputs):
        cost_factor = 1 + node.inputs[0].shape[-1] // 32 if node.op.name == "matmul" else 1
        if node.op.name == "stored" or node.nbytes * cost_factor > _MAX_SINGLE_THREAD_BYTES:
            return True
    return False


class CpuBackend:
    """See `Backend` for the methods, and `open_backend` for the arguments."""

    def __init__(self, threads: int | None = None, exact: bool = False) -> None:
        if threads is not None and (type(threads) is not int or not 1 <= threads <= MAX_THREADS):
            raise InputError(f"threads must be an integer from 1 to {MAX_THREADS}, not {threads!r}.")
        if not isinstance(exact, bool | np.bool_):
            raise InputError(f"exact must be True or False, not {exact!r}.")
        self.target = select_target()
        self.thread_count = threads or host.get_usable_core_count()
        self.exact = exact
        self._weight_allocator = BumpAllocator()

    @property
    def description(self) -> str:
        return f"{self.thread_count} thread{'s' * (self.thread_count != 1)}, {self.target.name}"

    def get_available_memory(self) -> int:
        return host.get_available_memory()

    def upload_array(self, values: NDArray[Any]) -> NDArray[Any]:
        return values

    def store_matrix(
        self, tensor: StoredTensor, quant_type: ElementType | None = None, for_top_k: bool = False
    ) -> PanelMatrix:
        group_rows = STRIP_ROWS  # a chunk holds whole groups
        if len(tensor.shape) == 3:  # each expert starts a strip
            group_rows = round_up(tensor.shape[1], STRIP_ROWS)
            tensor = flatten_experts(tensor, group_rows)
        row_count, column_count = tensor.shape
        element_type = quant_type or tensor.type
        fine_bits = get_fine_bits(element_type) if for_top_k and not self.exact else 0
        layout = WeightLayout(element_type.loaded_type, self.target.lanes, fine_bits)
        buffer_sizes = layout.compute_buffer_sizes(row_count, column_count)
        block_buffer, fine_buffer = map(self._weight_allocator.allocate_block, buffer_sizes)
        matrix = PanelMatrix(layout, PanelBuffers(block_buffer, fine_buffer, count_steps(column_count)))
        chunk_rows = max(1, _LOAD_CHUNK_ELEMENTS // (group_rows * column_count)) * group_rows
        for first_row in range(0, row_count, chunk_rows):
            chunk = self.convert_rows(tensor.read(first_row, first_row + chunk_rows), tensor.type, element_type)
            self._run_call(build_repack_call(matrix, first_row, chunk, column_count))
        return matrix

    def convert_rows(
        self, data: NDArray[np.uint8], source_type: ElementType, target_type: ElementType
    ) -> NDArray[np.uint8]:
        """Return rows of `source_type` as rows of the type that `target_type` has after loading."""
        if target_type is not source_type:
            return self.encode_rows(target_type, data, source_type)
        return self._widen_rows(target_type, data) if isinstance(target_type, CodebookType) else data

    def encode_rows(
        self, target_type: ElementType, data: NDArray[Any], source_type: ElementType = F32
    ) -> NDArray[np.uint8]:
        if not isinstance(source_type, FloatType):
            with np.errstate(invalid="ignore", over="ignore"):
                return self.encode_rows(target_type, source_type.decode(data))
        data = np.ascontiguousarray(data).view(np.uint8)
        overflow_flag = np.zeros(1, np.int32)
        blocks = np.zeros((len(data), target_type.get_row_bytes(data.shape[1] // source_type.block_bytes)), np.uint8)
        self._run_call(build_quantize_call(target_type, source_type, data, blocks, overflow_flag))
        if overflow_flag[0]:
            raise WeightOverflowError(target_type, float(abs(source_type.decode(data)).max()))
        return blocks

    def _widen_rows(self, element_type: CodebookType, data: NDArray[np.uint8]) -> NDArray[np.uint8]:
        block_count = data.shape[1] // element_type.block_bytes
        blocks = np.zeros((len(data), block_count * element_type.widened_type.block_bytes), np.uint8)
        self._run_call(build_widen_call(element_type, data, blocks))
        return blocks

    def get_page_bytes(self, shape: PageShape) -> int:
        layout = HeadLayout.from_target(self.target, shape.head_size)
        return shape.layer_count * shape.head_count * layout.element_count * get_kv_dtype(self.exact).itemsize

    def reserve_pages(self, shape: PageShape, page_count: int) -> CpuPagePool:
        memory = allocate_bytes(page_count * self.get_page_bytes(shape)).view(get_kv_dtype(self.exact))
        layout = HeadLayout.from_target(self.target, shape.head_size)
        pages = memory.reshape(page_count, shape.layer_count, shape.head_count, layout.element_count)
        return CpuPagePool(shape=shape, layout=layout, memory=pages)

    def reserve_slots(self, float_count: int, slot_count: int) -> CpuSlotPool:
        return CpuSlotPool(allocate_bytes(4 * slot_count * float_count).view(np.float32).reshape(slot_count, -1))

    def compile_graph(
        self, inputs: Sequence[Node], outputs: Sequence[Node], share_workspace: bool = False
    ) -> CpuProgram:
        outputs = lower_graph(self.target, outputs, self.exact)
        thread_count = self.thread_count if _should_use_threads(outputs) else 1
        stages = build_stages(outputs, thread_count)
        workspace = self._workspace if share_workspace else None
        return CpuProgram(self.target, thread_count, stages, inputs, outputs, workspace)

    @cached_property
    def _workspace(self) -> NDArray[np.uint8]:
        byte_count = min(self.get_available_memory(), host.get_free_address_space() // 2)  # the rest is for the heap
        return allocate_bytes(byte_count // CACHE_LINE_BYTES * CACHE_LINE_BYTES)

    def _run_call(self, call: KernelCall) -> None:
        CpuProgram(self.target, self.thread_count, [[call]]).run((), {})
