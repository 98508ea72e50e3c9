"""An address space that knows which of its bytes are accessible."""

import numpy as np

POISON = 0xFF  # NaN in every float type


class MemoryFault(AssertionError):
    """A kernel accessed an unallocated or misaligned address."""


class Memory:
    def __init__(self, nbytes):
        self.contents = np.zeros(nbytes, np.uint8)
        self.is_valid = np.zeros(nbytes, bool)

    def map_range(self, address, nbytes, fill=POISON):
        self.contents[address : address + nbytes] = fill
        self.is_valid[address : address + nbytes] = True

    def unmap_range(self, address, nbytes):
        self.is_valid[address : address + nbytes] = False

    def get_bytes(self, address, nbytes):
        if not self.is_valid[address : address + nbytes].all():
            raise MemoryFault(f"{nbytes} bytes at {address:#x} are not all allocated")
        return self.contents[address : address + nbytes]

    def _get_indices(self, addresses, dtype, count):
        size = dtype.itemsize * count
        addresses = addresses.astype(np.int64)
        if (addresses % size).any():
            raise MemoryFault(f"an access of {size} bytes is misaligned")
        is_inside = (addresses >= 0).all() and (addresses + size <= len(self.contents)).all()
        if not is_inside or not (self.is_valid[addresses] & self.is_valid[addresses + size - 1]).all():
            raise MemoryFault(f"an access of {size} bytes is out of bounds")
        return addresses // dtype.itemsize + np.arange(count)[:, None]

    def load_elements(self, addresses, dtype, count):
        """Return [count, len(addresses)]."""
        return self.contents.view(dtype)[self._get_indices(addresses, dtype, count)]

    def store_elements(self, addresses, values):
        self.contents.view(values.dtype)[self._get_indices(addresses, values.dtype, len(values))] = values
