"""Device selection: maps a device name to a back end, and resolves "auto"."""

import logging
import os
import re
import weakref
from collections.abc import Callable
from functools import wraps
from importlib.util import find_spec

from ropewalk.backends.interface import Backend
from ropewalk.concurrency import fork_lock
from ropewalk.errors import DeviceUnavailableError, InputError, OutOfMemoryError

_LOGGER = logging.getLogger("ropewalk")
_AUTO_SELECTS_GPU = False  # until the CUDA back end has passed its tests on hardware
_gpu_backends: weakref.WeakSet[Backend] = weakref.WeakSet()


def resolve_device(device: object) -> str:
    """Return `device`, or for "auto" the value of ROPEWALK_DEVICE if that is set. Raise InputError if it is invalid."""
    name = "device"
    if device == "auto" and os.environ.get("ROPEWALK_DEVICE"):
        name = "ROPEWALK_DEVICE"
        device = os.environ[name]
    if not isinstance(device, str) or not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,4})?", device):
        raise InputError(f"{name} must be auto, cpu, cuda or cuda:N, not {device!r}.")
    return device


def is_cuda_extra_installed() -> bool:
    """Return whether the `cuda` extra's bindings can be imported."""
    return find_spec("cuda") is not None and find_spec("cuda.bindings") is not None


def open_backend(threads: int | None = None, exact: bool = False, device: str = "cpu") -> Backend:
    """Return the back end of `device`: "cpu", "cuda", "cuda:N", or "auto" for the first usable GPU, else the CPU.

    `threads` is the CPU's thread count (default: the usable physical cores). With `exact=True`, activations and the KV
    cache stay in float32. Raises InputError for an invalid argument, and DeviceUnavailableError for an unusable GPU.
    """
    device = resolve_device(device)
    if device == "auto":
        return with_cpu_fallback(open_backend)(threads, exact)
    with fork_lock:
        from ropewalk.backends.cpu.backend import CpuBackend

        host = CpuBackend(threads, exact)
        if device == "cpu":
            return host
        from ropewalk.backends.cuda import driver
        from ropewalk.backends.cuda.backend import CudaBackend
        from ropewalk.backends.cuda.self_check import validate_device

        gpu = driver.open_device(int(device.partition(":")[2] or 0))
    validate_device(gpu)
    backend = CudaBackend(gpu, host)
    _gpu_backends.add(backend)
    return backend


def get_scarcest_memory() -> int:
    """Return the bytes that can still be allocated on the host, or on a GPU in use if that has fewer."""
    return min(backend.get_available_memory() for backend in (open_backend(threads=1), *_gpu_backends))


def with_cpu_fallback[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Resolve the `device` keyword of `function`, whose default is "auto".

    "auto" calls it with "cuda", and again with "cpu" if the GPU is unusable, lacks a kernel or has too little memory.
    """

    @wraps(function)
    def call_on_device(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        device = resolve_device(keywords.get("device", "auto"))
        if device == "auto" and _AUTO_SELECTS_GPU and is_cuda_extra_installed():
            try:
                keywords["device"] = "cuda"
                return function(*arguments, **keywords)
            except (DeviceUnavailableError, OutOfMemoryError) as error:
                is_gpu_absent = isinstance(error, DeviceUnavailableError) and error.is_absent
                _LOGGER.log(logging.INFO if is_gpu_absent else logging.WARNING, f"Using the CPU, not the GPU. {error}")
        keywords["device"] = "cpu" if device == "auto" else device
        return function(*arguments, **keywords)

    return call_on_device
