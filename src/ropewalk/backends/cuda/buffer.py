"""An array in GPU memory."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ropewalk.backends.cuda.device import Device
from ropewalk.backends.interface import Buffer


class DeviceArray:
    """Implements `Buffer`. Its contents are undefined until they are written."""

    def __init__(self, device: Device, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.device = device
        self.shape = shape
        self.dtype = dtype
        self.memory = device.allocate_memory(math.prod(shape) * dtype.itemsize)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        values = np.empty(self.shape, self.dtype)
        self.device.download_array(self.memory.address, values)
        return np.asarray(values, dtype)


def write_buffer(device: Device, address: int, values: Buffer) -> None:
    """Copy `values`, from wherever they are, to `address`."""
    if isinstance(values, DeviceArray) and values.device is device:
        device.copy_memory(address, values.memory.address, values.memory.nbytes)
    else:
        device.upload_array(address, np.asarray(values, order="C"))
