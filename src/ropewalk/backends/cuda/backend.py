"""The NVIDIA implementation of the `Backend` interface."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ropewalk.backends.cpu.backend import CpuBackend
from ropewalk.backends.cuda import kv_pages
from ropewalk.backends.cuda.buffer import DeviceArray, write_buffer
from ropewalk.backends.cuda.device import Allocation, Device
from ropewalk.backends.cuda.kernel_call import link_calls, wrap_address
from ropewalk.backends.cuda.kernels.repack import build_location_table, build_repack_call
from ropewalk.backends.cuda.lowering import lower_graph
from ropewalk.backends.cuda.program import CudaProgram, Workspace
from ropewalk.backends.cuda.weight_layout import PANEL_ROWS, DeviceMatrix, WeightLayout, count_expert_rows
from ropewalk.backends.graph import Node
from ropewalk.backends.interface import PageShape
from ropewalk.formats.checkpoint import StoredTensor
from ropewalk.formats.expert_layout import flatten_experts
from ropewalk.formats.quant_types import F32, ElementType

_LOAD_CHUNK_ELEMENTS = 32 << 20


class CudaBackend:
    """See `Backend` for the methods. `host` converts weights between types."""

    def __init__(self, device: Device, host: CpuBackend) -> None:
        self.device = device
        self.host = host
        self.exact = host.exact
        self._shared_workspace = Workspace(device)
        self._location_tables: dict[WeightLayout, Allocation] = {}

    @property
    def description(self) -> str:
        return self.device.name

    def get_available_memory(self) -> int:
        return self.device.get_free_memory()

    def upload_array(self, values: NDArray[Any]) -> DeviceArray:
        array = DeviceArray(self.device, values.shape, values.dtype)
        write_buffer(self.device, array.memory.address, values)
        return array

    def store_matrix(
        self, tensor: StoredTensor, quant_type: ElementType | None = None, for_top_k: bool = False
    ) -> DeviceMatrix:
        element_type = quant_type or tensor.type
        layout = WeightLayout(element_type.loaded_type)
        group_rows = PANEL_ROWS
        if len(tensor.shape) == 3:
            group_rows = count_expert_rows(layout, tensor.shape[1])
            tensor = flatten_experts(tensor, group_rows)
        row_count, column_count = tensor.shape
        matrix = DeviceMatrix(layout, self.device.allocate_memory(layout.count_bytes(row_count, column_count)))
        self._upload_rows(tensor, element_type, matrix.address, group_rows)
        return matrix

    def _upload_rows(self, tensor: StoredTensor, element_type: ElementType, address: int, group_rows: int) -> None:
        """Convert, upload and repack `tensor` in chunks of whole groups of rows."""
        row_count, column_count = tensor.shape
        layout = WeightLayout(element_type.loaded_type)
        chunk_rows = max(1, _LOAD_CHUNK_ELEMENTS // (group_rows * column_count)) * group_rows
        staging = Workspace(self.device)
        for first_row in range(0, row_count, chunk_rows):
            chunk = self.host.convert_rows(tensor.read(first_row, first_row + chunk_rows), tensor.type, element_type)
            target_address = address + layout.count_bytes(first_row, column_count)
            if layout.type is F32:
                self.device.upload_array(target_address, chunk)
                continue
            self.device.upload_array(staging.reserve_bytes(chunk.nbytes), chunk)
            call = build_repack_call(
                layout,
                blocks=wrap_address(staging.memory.address, staging),
                locations=wrap_address(self._get_location_table(layout).address, self, np.int32),
                out=wrap_address(target_address, self),
                shape=(len(chunk), column_count),
            )
            self.device.launch_kernel(link_calls(self.device, [call], lambda node: node.data.address))
        self.device.synchronize()

    def _get_location_table(self, layout: WeightLayout) -> Allocation:
        if layout not in self._location_tables:
            table = build_location_table(layout)
            memory = self.device.allocate_memory(table.nbytes)
            self.device.upload_array(memory.address, table)
            self._location_tables[layout] = memory
        return self._location_tables[layout]

    def encode_rows(
        self, target_type: ElementType, data: NDArray[Any], source_type: ElementType = F32
    ) -> NDArray[np.uint8]:
        return self.host.encode_rows(target_type, data, source_type)

    def get_page_bytes(self, shape: PageShape) -> int:
        return kv_pages.get_page_bytes(shape, self.exact)

    def reserve_pages(self, shape: PageShape, page_count: int) -> kv_pages.CudaPagePool:
        return kv_pages.CudaPagePool(self.device, shape, page_count, self.exact)

    def reserve_slots(self, float_count: int, slot_count: int) -> kv_pages.CudaSlotPool:
        return kv_pages.CudaSlotPool(self.device, float_count, slot_count)

    def compile_graph(
        self, inputs: Sequence[Node], outputs: Sequence[Node], share_workspace: bool = False
    ) -> CudaProgram:
        workspace = self._shared_workspace if share_workspace else Workspace(self.device)
        return CudaProgram(self.device, inputs, lower_graph(outputs, self.exact), workspace)
