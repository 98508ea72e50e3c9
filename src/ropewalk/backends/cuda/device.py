"""The interface of a GPU, which the driver implements, and so does the emulator in the tests."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class GpuTarget:
    """The properties that code generation and tiling depend on. None of them changes a result."""

    capability: int  # 90 for compute capability 9.0
    multiprocessor_count: int
    max_shared_bytes: int  # per block

    @property
    def has_dependent_launch(self) -> bool:
        """Whether a kernel can start before its predecessor ends, and prefetch in bulk."""
        return self.capability >= 90

    @property
    def has_wgmma(self) -> bool:
        return self.capability == 90

    @property
    def architecture(self) -> str:
        """The PTX target. The driver compiles sm_80 and sm_90 code for later GPUs too."""
        return "sm_90a" if self.has_wgmma else "sm_90" if self.has_dependent_launch else "sm_80"


@dataclass(frozen=True, eq=False)
class Allocation:
    """A range of device addresses, which is released when this object is collected."""

    address: int
    nbytes: int


class Launch(NamedTuple):
    """A loaded kernel with its grid and its 64-bit argument words."""

    kernel: Any
    block_count: int
    shared_bytes: int
    arguments: list[int]
    may_start_early: bool = False  # before the previous launch ends; see `ptx.wait_for_inputs`


class Device(Protocol):
    """Copies and launches are asynchronous, and run in order. Methods raise DeviceError or OutOfMemoryError."""

    name: str
    target: GpuTarget
    driver_version: int
    mapping_granularity: int  # of `reserve_addresses` and `map_memory`, in bytes

    def get_free_memory(self) -> int: ...

    def allocate_memory(self, nbytes: int) -> Allocation: ...

    def allocate_host_memory(self, nbytes: int) -> tuple[NDArray[np.uint8], int]:
        """Return pinned host memory, and the address at which kernels access it."""

    def reserve_addresses(self, nbytes: int) -> Allocation: ...

    def map_memory(self, address: int, nbytes: int) -> Allocation:
        """Back reserved addresses with zeroed memory."""

    def upload_array(self, address: int, array: NDArray[Any]) -> None: ...

    def download_array(self, address: int, array: NDArray[Any]) -> None:
        """Fill `array`, after all earlier work."""

    def copy_memory(self, target: int, source: int, nbytes: int) -> None: ...

    def synchronize(self) -> None: ...

    def load_kernel(self, description: str, trace: Callable[[], Any]) -> Any:
        """Return the kernel whose LLVM module `trace` returns. `description` must determine its code."""

    def launch_kernel(self, launch: Launch) -> None: ...

    def capture_graph(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """Return a function that enqueues all `launches` with one driver call."""

    def time_launches(self, launches: Sequence[Launch]) -> list[float]:
        """Run `launches` without overlap, and return the seconds of each."""
