"""These tests run on the emulator, or with ROPEWALK_TEST_DEVICE=cuda on a real GPU."""

import weakref

import pytest
from support.gpu_devices import get_test_device

from ropewalk.backends import devices
from ropewalk.backends.cpu.backend import CpuBackend
from ropewalk.backends.cuda import driver, self_check
from ropewalk.backends.cuda.backend import CudaBackend


@pytest.fixture(autouse=True)
def isolated_gpu_backends(monkeypatch):
    """Otherwise an emulator's small memory would make the servers of later tests evict their models."""
    monkeypatch.setattr(devices, "_gpu_backends", weakref.WeakSet())


@pytest.fixture
def gpu():
    return CudaBackend(get_test_device(), CpuBackend())


@pytest.fixture
def cuda_device(monkeypatch):
    """Makes device="cuda" open the test device, without the self-check."""
    device = get_test_device()
    monkeypatch.setattr(driver, "open_device", lambda index: device)
    monkeypatch.setattr(self_check, "validate_device", lambda device: None)
    return device
