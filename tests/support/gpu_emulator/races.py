"""Detects accesses whose result would depend on timing, although the emulator's threads run in lockstep."""

import numpy as np

_NONE = -1
_SEVERAL = -2


class DataRace(AssertionError):
    """Two accesses to an address, of which one is a write, are not ordered."""


class SharedMemoryTracker:
    """Records which thread wrote and which read each 2 bytes of each block since its last barrier."""

    def __init__(self, block_count, block_bytes):
        self._writers, self._readers = np.full((2, block_count, block_bytes // 2), _NONE, np.int32)

    def record_barrier(self, is_active_block):
        self._writers[is_active_block] = self._readers[is_active_block] = _NONE

    def record_access(self, addresses, nbytes, threads, is_write):
        indices = addresses.astype(np.int64) // 2 + np.arange(nbytes // 2)[:, None]
        writers, readers = self._writers.reshape(-1), self._readers.reshape(-1)
        for owners in (writers, readers)[: 1 + is_write]:
            if ((owners[indices] != _NONE) & (owners[indices] != threads)).any():
                raise DataRace("two threads access shared memory with no barrier between them")
        owners = writers if is_write else readers
        previous = owners[indices]
        owners[indices] = threads
        is_contended = (owners[indices] != threads) | ((previous != _NONE) & (previous != threads))
        if is_write and is_contended.any():
            raise DataRace("two threads write one address of shared memory")
        owners[indices[is_contended]] = _SEVERAL


class LaunchTracker:
    """Records what overlapping launches write, which a kernel may read only after waiting for its predecessor."""

    def __init__(self, nbytes):
        self._epochs = np.zeros(nbytes // 16, np.uint32)
        self._epoch = 0

    def record_serial_launch(self):
        self._epoch += 1

    def record_access(self, addresses, has_waited, is_write):
        indices = addresses // 16
        if (~has_waited & (is_write or self._epochs[indices] == self._epoch)).any():
            raise DataRace("a kernel accesses global memory before waiting for its predecessor")
        if is_write:
            self._epochs[indices] = self._epoch
