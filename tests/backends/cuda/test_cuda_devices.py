"""Device selection, the self-check, memory and errors."""

import gc
import logging
import os
from functools import partial

import numpy as np
import pytest
from support.gpu_devices import HAS_GPU, get_test_device, run_function
from support.gpu_emulator import DataRace, EmulatedDevice, MemoryFault

import ropewalk
from ropewalk import tensor as T
from ropewalk.backends import devices, open_backend
from ropewalk.backends.cuda import driver, kernel_selection, ptx, self_check
from ropewalk.backends.cuda.backend import CudaBackend
from ropewalk.backends.cuda.kernel_call import link_calls, wrap_address
from ropewalk.backends.cuda.kernels.gather import build_copy_call
from ropewalk.backends.cuda.kv_pages import VirtualPages
from ropewalk.engine.kv_cache.page_pool import PageAllocator
from ropewalk.errors import DeviceError, InputError, OutOfMemoryError


@pytest.fixture
def auto_finds_gpu(monkeypatch, cuda_device):
    monkeypatch.delenv("ROPEWALK_DEVICE")
    monkeypatch.setattr(devices, "_AUTO_SELECTS_GPU", True)
    monkeypatch.setattr(devices, "is_cuda_extra_installed", lambda: True)
    return cuda_device


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "CPU", "", None, 0])
def test_invalid_device_name_is_refused(name):
    with pytest.raises(InputError, match="device must be auto, cpu, cuda or cuda:N"):
        ropewalk.load("unopened.gguf", device=name)


def test_absent_gpu_is_a_one_line_error():
    with pytest.raises(DeviceError, match=r"cuda extra|NVIDIA driver|no cuda:999"):
        open_backend(device="cuda:999")


def test_auto_selects_a_usable_gpu(auto_finds_gpu, load_tiny):
    assert load_tiny("llama").info.device == auto_finds_gpu.name


def test_model_that_exceeds_gpu_memory_falls_back_only_with_auto(auto_finds_gpu, load_tiny, monkeypatch, caplog):
    monkeypatch.setattr(auto_finds_gpu, "get_free_memory", lambda: 1 << 20)
    with pytest.raises(OutOfMemoryError, match=r"needs 0.1 GiB of memory, but 0.0 GiB is free"):
        load_tiny("llama", device="cuda")
    with caplog.at_level(logging.WARNING, "ropewalk"):
        assert "thread" in load_tiny("llama").info.device
    assert "Using the CPU" in caplog.text


def test_op_without_a_kernel_falls_back_only_with_auto(auto_finds_gpu, load_tiny, monkeypatch):
    monkeypatch.delitem(kernel_selection._CALL_BUILDERS, "attend")
    with pytest.raises(DeviceError, match="The op attend has no GPU kernel"):
        load_tiny("llama", device="cuda")
    assert "thread" in load_tiny("llama").info.device


def test_self_check_passes_and_detects_wrong_results(monkeypatch, tmp_path):
    monkeypatch.setenv("ROPEWALK_HOME", str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(ptx, "exp2_approximate", lambda x: x * 0 + 1)
        with pytest.raises(DeviceError, match="failed its self-check"):
            self_check.validate_device(EmulatedDevice())
    self_check.validate_device(get_test_device())


@pytest.mark.parametrize("method", ["map_memory", "synchronize"])
def test_device_error_fails_only_its_request(cuda_device, load_tiny, monkeypatch, method):
    def raise_error(*_, **__):
        raise (OutOfMemoryError if method == "map_memory" else DeviceError)("Injected.")

    generate = partial(load_tiny("llama", device="cuda").generate, [5], max_tokens=1, ignore_eos=True)
    with monkeypatch.context() as patch:
        patch.setattr(cuda_device, method, raise_error)
        with pytest.raises(ropewalk.Error, match="Injected"):
            generate()
    assert len(generate().tokens) == 1


def test_closing_a_model_frees_its_device_memory(cuda_device, load_tiny, monkeypatch):
    device = EmulatedDevice()
    monkeypatch.setattr(driver, "open_device", lambda index: device)
    initial_bytes = device.get_free_memory()
    model = load_tiny("llama", "Q8_0", device="cuda")
    model.generate([5], max_tokens=1)
    assert device.get_free_memory() < initial_bytes
    model.close()
    gc.collect()
    assert device.get_free_memory() == initial_bytes


def test_pages_are_mapped_only_while_committed():
    device = EmulatedDevice()
    pages = VirtualPages(device, page_bytes=10 << 20, count=1000 // 10)

    def get_mapped_mib():
        return (256 << 20) - device.get_free_memory() >> 20

    for page in (0, 1):
        pages.commit_page(page)
    assert get_mapped_mib() == 32
    pages.discard_page(1)
    assert get_mapped_mib() == 16
    pages.discard_page(0)
    assert get_mapped_mib() == 0


def test_allocation_that_exhausts_the_device_leaks_no_pages():
    allocator = PageAllocator(budget_bytes=1 << 30, cache_size=0)
    pool = allocator.create_pool(partial(VirtualPages, EmulatedDevice(capacity=20 << 20), 8 << 20), 8 << 20, 4)
    with pytest.raises(OutOfMemoryError):
        allocator.allocate_pages({pool: 3})
    assert allocator.used_page_count == 0
    assert allocator.allocate_pages({pool: 2}) == [[0, 1]]


def test_size_beyond_32_bit_indices_is_refused(gpu):
    pointer = wrap_address(0, None)
    with pytest.raises(DeviceError, match="index at most"):
        link_calls(gpu.device, [build_copy_call(pointer, pointer, 16 << 31)], lambda node: node.data.address)


def test_emulator_reports_an_out_of_bounds_access():
    device = EmulatedDevice()
    memory = device.allocate_memory(64)
    pointer = wrap_address(memory.address, memory)
    with pytest.raises(MemoryFault, match="out of bounds"):
        device.launch_kernel(
            link_calls(device, [build_copy_call(pointer, pointer, 80)], lambda node: node.data.address)
        )


@pytest.mark.parametrize("omitted_function", ["synchronize_block", "wait_for_inputs"])
def test_emulator_reports_missing_synchronization(monkeypatch, omitted_function):
    monkeypatch.setattr(ptx, omitted_function, lambda *_: None)
    backend = CudaBackend(EmulatedDevice(), open_backend())
    with pytest.raises(DataRace):
        run_function(backend, lambda x: [T.softmax(T.softmax(x).T)], np.ones((2, 100), np.float32))


def test_driver_refuses_a_forked_process(monkeypatch):
    monkeypatch.setattr(driver, "_owner_pid", os.getpid() + 1)
    with pytest.raises(DeviceError, match="forked"):
        open_backend(device="cuda")


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_use_after_fork_is_an_error(gpu):
    if not (pid := os.fork()):
        try:
            run_function(gpu, lambda x: [x + 1], np.ones(3, np.float32))
        except DeviceError:
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0


def test_tensor_library_evaluates_on_the_selected_device(cuda_device, monkeypatch):
    graphs = []
    capture_graph = cuda_device.capture_graph
    monkeypatch.setattr(
        cuda_device, "capture_graph", lambda launches: graphs.append(launches) or capture_graph(launches)
    )
    T.set_device("cuda")
    try:
        assert (T.arange(4) * 2).sum().item() == 12
    finally:
        T.set_device("cpu")
    assert graphs
