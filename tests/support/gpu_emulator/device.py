"""The `Device` interface on the interpreter."""

import time
import weakref

import numpy as np

from ropewalk.backends.cuda.device import Allocation, GpuTarget
from ropewalk.errors import OutOfMemoryError
from support.gpu_emulator.interpreter import Kernel
from support.gpu_emulator.memory import Memory
from support.gpu_emulator.races import LaunchTracker

TARGETS = {
    "sm_86": GpuTarget(capability=86, multiprocessor_count=8, max_shared_bytes=99 << 10),
    "sm_90": GpuTarget(capability=90, multiprocessor_count=8, max_shared_bytes=227 << 10),
    "sm_120": GpuTarget(capability=120, multiprocessor_count=8, max_shared_bytes=99 << 10),
}
_GUARD_BYTES = 4096


class EmulatedDevice:
    name = "Emulated GPU"
    driver_version = 0
    mapping_granularity = 1 << 16

    def __init__(self, target=TARGETS["sm_90"], capacity=256 << 20):
        self.target = target
        self.free_bytes = capacity
        self.traces = {}  # by description: each loaded kernel's LLVM module
        self._memory = Memory(4 << 30)  # the system commits only what is touched
        self._launch_tracker = LaunchTracker(len(self._memory.contents))
        self._free_reservations = {}  # addresses, by the bit length of their size
        self._next_address = _GUARD_BYTES

    def get_free_memory(self):
        return self.free_bytes

    def _claim_addresses(self, nbytes):
        address = self._next_address
        self._next_address += (nbytes // _GUARD_BYTES + 2) * _GUARD_BYTES
        assert self._next_address <= len(self._memory.contents), "the emulator has no addresses left"
        return address

    def reserve_addresses(self, nbytes):
        """Only these large ranges are reused, so that a use of other freed memory is always a fault."""
        free_addresses = self._free_reservations.setdefault(nbytes.bit_length(), [])
        address = free_addresses.pop() if free_addresses else self._claim_addresses(1 << nbytes.bit_length())
        reservation = Allocation(address, nbytes)
        weakref.finalize(reservation, free_addresses.append, address)
        return reservation

    def map_memory(self, address, nbytes, fill=0):
        if nbytes > self.free_bytes:
            raise OutOfMemoryError(f"{self.name} has {self.free_bytes} bytes free, but {nbytes} are needed.")
        self.free_bytes -= nbytes
        self._memory.map_range(address, nbytes, fill)
        allocation = Allocation(address, nbytes)
        weakref.finalize(allocation, self._release_memory, address, nbytes)
        return allocation

    def _release_memory(self, address, nbytes):
        self.free_bytes += nbytes
        self._memory.unmap_range(address, nbytes)

    def allocate_memory(self, nbytes):
        return self.map_memory(self._claim_addresses(nbytes), nbytes, fill=0xFF)

    def allocate_host_memory(self, nbytes):
        address = self._claim_addresses(nbytes)
        self._memory.map_range(address, nbytes)
        return self._memory.get_bytes(address, nbytes), address

    def upload_array(self, address, array):
        self._memory.get_bytes(address, array.nbytes)[:] = array.reshape(-1).view(np.uint8)

    def download_array(self, address, array):
        array.reshape(-1).view(np.uint8)[:] = self._memory.get_bytes(address, array.nbytes)

    def copy_memory(self, target, source, nbytes):
        self.upload_array(target, self._memory.get_bytes(source, nbytes))

    def synchronize(self):
        """Work is done when it is enqueued."""

    def load_kernel(self, description, trace):
        self.traces[description] = trace()
        return Kernel(self.traces[description])

    def launch_kernel(self, launch):
        assert launch.block_count > 0 and launch.shared_bytes <= self.target.max_shared_bytes
        if not (launch.may_start_early and self.target.has_dependent_launch):
            launch = launch._replace(may_start_early=False)
            self._launch_tracker.record_serial_launch()
        launch.kernel.run_grid(self._memory, self._launch_tracker, launch)

    def capture_graph(self, launches):
        return lambda: self.time_launches(launches)

    def time_launches(self, launches):
        times = [time.perf_counter()]
        for launch in launches:
            self.launch_kernel(launch)
            times.append(time.perf_counter())
        return np.diff(times).tolist()
