"""The CUDA driver calls that the back end needs. This is the only module that imports cuda-bindings."""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ropewalk.backends.cuda.device import Allocation, GpuTarget, Launch
from ropewalk.backends.cuda.jit import KERNEL_NAME, load_ptx
from ropewalk.backends.cuda.ptx import BLOCK_THREADS
from ropewalk.backends.devices import is_cuda_extra_installed
from ropewalk.errors import DeviceError, DeviceUnavailableError, Error, OutOfMemoryError

_MIN_CAPABILITY = 80
_MIN_DRIVER_VERSION = 12030  # for dependent launches in a graph
_FORK_MESSAGE = "The GPU cannot be used in a process forked after its parent used it. Use the spawn start method."

_owner_pid: int | None = None  # of the process that initialized the driver


def open_device(index: int) -> CudaDevice:
    """Return GPU `index`. Raises DeviceUnavailableError if there is no such GPU or it cannot be used."""
    if _owner_pid not in (None, os.getpid()):
        raise DeviceUnavailableError(_FORK_MESSAGE)
    return _create_device(index)


@cache
def _create_device(index: int) -> CudaDevice:
    global _owner_pid
    if not is_cuda_extra_installed():
        raise DeviceUnavailableError('A GPU needs the cuda extra: pip install "ropewalk[cuda]".', is_absent=True)
    from cuda.bindings import driver

    try:
        (status,) = driver.cuInit(0)
    except RuntimeError as error:  # the library is missing
        raise DeviceUnavailableError("No NVIDIA driver is installed.", is_absent=True) from error
    if status:
        is_absent = status.name in ("CUDA_ERROR_NO_DEVICE", "CUDA_ERROR_STUB_LIBRARY")
        raise DeviceUnavailableError(f"The NVIDIA driver found no usable GPU: {status.name}.", is_absent)
    _owner_pid = os.getpid()
    device_count = driver.cuDeviceGetCount()[1]
    if index >= device_count:
        raise DeviceUnavailableError(f"There is no cuda:{index}; the GPU count is {device_count}.", is_absent=True)
    try:
        return CudaDevice(driver, index)
    except DeviceError as error:
        raise DeviceUnavailableError(str(error)) from error


class CudaDevice:
    """Implements `Device`. All work goes to one stream, so it runs in the order of the calls."""

    def __init__(self, driver: Any, index: int) -> None:
        self._driver = driver
        self._handle = driver.cuDeviceGet(index)[1]
        self.name = driver.cuDeviceGetName(256, self._handle)[1].split(b"\0")[0].decode()
        status, self._context = driver.cuDevicePrimaryCtxRetain(self._handle)
        if status:
            raise DeviceError(f"{self.name} cannot be opened: {status.name}.")
        self.driver_version = self._call("cuDriverGetVersion")
        major, minor = (self._get_attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        if 10 * major + minor < _MIN_CAPABILITY or self.driver_version < _MIN_DRIVER_VERSION:
            raise DeviceError(
                f"{self.name} has compute capability {major}.{minor} and CUDA "
                f"{self.driver_version // 1000}.{self.driver_version % 1000 // 10}; "
                "at least 8.0 and CUDA 12.3 are required."
            )
        self.target = GpuTarget(
            capability=10 * major + minor,
            multiprocessor_count=self._get_attribute("MULTIPROCESSOR_COUNT"),
            max_shared_bytes=self._get_attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        )
        self._stream, self._capture_stream = (
            self._call("cuStreamCreate", driver.CUstream_flags.CU_STREAM_NON_BLOCKING) for _ in range(2)
        )
        self._capture_lock = threading.Lock()
        self._memory_properties = driver.CUmemAllocationProp()
        self._memory_properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._memory_properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        self._memory_properties.location.id = index
        minimum = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self.mapping_granularity = self._call("cuMemGetAllocationGranularity", self._memory_properties, minimum)

    def _call(self, name: str, *arguments: Any) -> Any:
        """Return the result of the driver function `name`, as a tuple if there are several."""
        if os.getpid() != _owner_pid:
            raise DeviceError(_FORK_MESSAGE)
        self._driver.cuCtxSetCurrent(self._context)  # the current context is per thread
        status, *results = getattr(self._driver, name)(*arguments)
        if status:
            if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
                raise OutOfMemoryError(f"{self.name} is out of memory in {name}. Close other programs that use it.")
            raise DeviceError(f"{self.name}: {name} failed with {status.name}.")
        return results[0] if len(results) == 1 else tuple(results)

    def _get_attribute(self, name: str) -> int:
        attribute = getattr(self._driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return self._call("cuDeviceGetAttribute", attribute, self._handle)

    def _release_with(self, owner: object, name: str, *arguments: Any) -> None:
        """Call the driver function `name` when `owner` is collected."""

        def release_resource() -> None:
            with suppress(Error):  # after a fork or a fatal driver error, the resource is already gone
                self._call(name, *arguments)

        weakref.finalize(owner, release_resource).atexit = False

    def get_free_memory(self) -> int:
        return self._call("cuMemGetInfo")[0]

    def allocate_memory(self, nbytes: int) -> Allocation:
        try:
            allocation = Allocation(int(self._call("cuMemAlloc", max(1, nbytes))), nbytes)
        except OutOfMemoryError:
            raise OutOfMemoryError(
                f"{self.name} has {self.get_free_memory() / 2**30:.2f} GiB of memory free, "
                f"but {nbytes / 2**30:.2f} GiB more is needed."
            ) from None
        self._release_with(allocation, "cuMemFree", allocation.address)
        return allocation

    def allocate_host_memory(self, nbytes: int) -> tuple[NDArray[np.uint8], int]:
        flags = self._driver.CU_MEMHOSTALLOC_DEVICEMAP | self._driver.CU_MEMHOSTALLOC_PORTABLE
        pointer = int(self._call("cuMemHostAlloc", nbytes, flags))
        memory = (ctypes.c_uint8 * nbytes).from_address(pointer)
        self._release_with(memory, "cuMemFreeHost", pointer)
        return np.frombuffer(memory, np.uint8), int(self._call("cuMemHostGetDevicePointer", pointer, 0))

    def reserve_addresses(self, nbytes: int) -> Allocation:
        reservation = Allocation(int(self._call("cuMemAddressReserve", nbytes, 0, 0, 0)), nbytes)
        self._release_with(reservation, "cuMemAddressFree", reservation.address, nbytes)
        return reservation

    def map_memory(self, address: int, nbytes: int) -> Allocation:
        handle = self._call("cuMemCreate", nbytes, self._memory_properties, 0)
        try:
            self._call("cuMemMap", address, nbytes, 0, handle, 0)
        finally:
            self._call("cuMemRelease", handle)  # the mapping holds its own reference
        mapping = Allocation(address, nbytes)
        self._release_with(mapping, "cuMemUnmap", address, nbytes)
        access = self._driver.CUmemAccessDesc()
        access.location.type = self._memory_properties.location.type
        access.location.id = self._memory_properties.location.id
        access.flags = self._driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        self._call("cuMemSetAccess", address, nbytes, [access], 1)
        self._call("cuMemsetD8Async", address, 0, nbytes, self._stream)
        return mapping

    def upload_array(self, address: int, array: NDArray[Any]) -> None:
        if array.nbytes:
            self._call("cuMemcpyHtoDAsync", address, array.ctypes.data, array.nbytes, self._stream)

    def download_array(self, address: int, array: NDArray[Any]) -> None:
        if array.nbytes:
            self._call("cuMemcpyDtoHAsync", array.ctypes.data, address, array.nbytes, self._stream)
            self.synchronize()

    def copy_memory(self, target: int, source: int, nbytes: int) -> None:
        self._call("cuMemcpyDtoDAsync", target, source, nbytes, self._stream)

    def synchronize(self) -> None:
        self._call("cuStreamSynchronize", self._stream)

    def load_kernel(self, description: str, trace: Callable[[], Any]) -> Any:
        text = np.frombuffer(load_ptx(self.target, description, trace) + b"\0", np.uint8)
        module = self._call("cuModuleLoadData", text.ctypes.data)  # the driver caches the machine code itself
        function = self._call("cuModuleGetFunction", module, KERNEL_NAME.encode())
        attribute = self._driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self._call("cuFuncSetAttribute", function, attribute, self.target.max_shared_bytes)
        return function

    def launch_kernel(self, launch: Launch) -> None:
        self._launch_on_stream(launch, self._stream)

    def _launch_on_stream(self, launch: Launch, stream: Any) -> None:
        config = self._driver.CUlaunchConfig()
        config.gridDimX = launch.block_count
        config.blockDimX = BLOCK_THREADS
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.sharedMemBytes = launch.shared_bytes
        config.hStream = stream
        if launch.may_start_early and self.target.has_dependent_launch:
            attribute = self._driver.CUlaunchAttribute()
            attribute.id = self._driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs = [attribute]
            config.numAttrs = 1
        words = np.array(launch.arguments, np.int64)
        word_addresses = words.ctypes.data + 8 * np.arange(len(words), dtype=np.int64)
        self._call("cuLaunchKernelEx", config, launch.kernel, word_addresses.ctypes.data, 0)

    def capture_graph(self, launches: Sequence[Launch], events: Sequence[Any] = ()) -> Callable[[], None]:
        """With `events`, record one before each launch and one after the last."""
        stream = self._capture_stream
        external = self._driver.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL
        with self._capture_lock:
            # The relaxed mode lets a finalizer free memory meanwhile.
            self._call("cuStreamBeginCapture", stream, self._driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            try:
                for index in range(len(launches) + 1):
                    if events:
                        self._call("cuEventRecordWithFlags", events[index], stream, external)
                    if index < len(launches):
                        self._launch_on_stream(launches[index], stream)
            finally:
                graph = self._call("cuStreamEndCapture", stream)
        try:
            executable = self._call("cuGraphInstantiate", graph, 0)
        finally:
            self._call("cuGraphDestroy", graph)

        def replay_graph() -> None:
            self._call("cuGraphLaunch", executable, self._stream)

        self._release_with(replay_graph, "cuGraphExecDestroy", executable)
        return replay_graph

    def time_launches(self, launches: Sequence[Launch]) -> list[float]:
        events = [self._call("cuEventCreate", 0) for _ in range(len(launches) + 1)]
        try:
            replay_graph = self.capture_graph([launch._replace(may_start_early=False) for launch in launches], events)
            replay_graph()
            self.synchronize()
            return [self._call("cuEventElapsedTime", *pair) / 1000 for pair in pairwise(events)]
        finally:
            for event in events:
                self._call("cuEventDestroy", event)
