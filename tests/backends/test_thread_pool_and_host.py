"""The thread pool, cancellation, and the CPU and memory limits of the host."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from ropewalk import Error, InputError
from ropewalk import tensor as T
from ropewalk.backends import open_backend
from ropewalk.backends.cpu import host

GIB = 2**30
ROW_INDICES = np.arange(300, dtype=np.int32)
VALUES = np.arange(300 * 500, dtype=np.float32).reshape(300, 500)


def compile_roll_program(thread_count, stage_count):
    """Each stage reads rows that other threads wrote in the stage before."""
    x = y = T.placeholder(VALUES.shape)
    for _ in range(stage_count):
        y = y[T.array(np.roll(ROW_INDICES, 101))] + 1
    return T.Program(open_backend(thread_count), [x], [y])


def compute_expected_roll(values, stage_count):
    return np.roll(values, 101 * stage_count, axis=0) + stage_count


@pytest.mark.parametrize("thread_count", [1, 2, 3, 4 * min(os.cpu_count(), 16) + 1])
def test_thread_pool_runs_every_item_once(thread_count):
    program = compile_roll_program(thread_count, stage_count=20)
    for run in range(20):
        np.testing.assert_array_equal(program(VALUES + run)[0], compute_expected_roll(VALUES + run, 20))


def test_programs_run_concurrently_from_several_threads():
    def check_program(stage_count):
        program = compile_roll_program(2, stage_count)
        return all(np.array_equal(program(VALUES)[0], compute_expected_roll(VALUES, stage_count)) for _ in range(20))

    with ThreadPoolExecutor(4) as executor:
        assert all(executor.map(check_program, range(1, 5)))


@pytest.mark.parametrize("thread_count", [1, 3])
def test_cancelled_run_returns_none_and_next_run_succeeds(thread_count):
    program = compile_roll_program(thread_count, stage_count=300)
    finished = threading.Event()

    def cancel_repeatedly():
        while not finished.wait(0.001):
            program.compiled.cancel()

    with ThreadPoolExecutor(1) as executor:
        executor.submit(cancel_repeatedly)
        cancelled = any(program(VALUES + 7) is None for _ in range(500))
        finished.set()
    assert cancelled
    program.compiled.cancel()  # has no effect between runs
    np.testing.assert_array_equal(program(VALUES)[0], compute_expected_roll(VALUES, 300))


def test_sigint_interrupts_long_kernel_and_next_run_succeeds(monkeypatch):
    def interrupt_after_start():
        while np.isnan(result[0, 0]):
            time.sleep(0.001)
        signal.raise_signal(signal.SIGINT)

    x = T.placeholder((6000, 6000))
    result = np.full((6000, 6000), np.nan, np.float32)
    program = T.Program(open_backend(2), [x], [x @ x])
    monkeypatch.setattr("ropewalk.backends.cpu.program.allocate_array", lambda *_: result)
    threading.Thread(target=interrupt_after_start, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        program(np.zeros_like(result))
    assert np.isnan(result).any()
    monkeypatch.undo()
    np.testing.assert_array_equal(compile_roll_program(2, 3)(VALUES)[0], compute_expected_roll(VALUES, 3))


def test_thread_start_failure_raises_error_and_leaks_no_threads(monkeypatch):
    initial_thread_count = threading.active_count()
    start_thread = threading.Thread.start

    def start_up_to_limit(thread):
        if threading.active_count() >= initial_thread_count + 3:
            raise RuntimeError("can't start new thread")
        start_thread(thread)

    monkeypatch.setattr(threading.Thread, "start", start_up_to_limit)
    with pytest.raises(Error, match="of the 777 threads"):
        compile_roll_program(777, 1)(VALUES)
    assert threading.active_count() <= initial_thread_count


@pytest.mark.parametrize("thread_count", [0, -1, 10**6, 1.5, "2", True])
def test_backend_rejects_invalid_thread_count(thread_count):
    with pytest.raises(InputError, match="threads must be"):
        open_backend(thread_count)


def test_ropewalk_cpu_selects_instruction_set(target):
    assert open_backend(1).description == f"1 thread, {target}"


def test_unknown_instruction_set_error_lists_choices(monkeypatch):
    monkeypatch.setenv("ROPEWALK_CPU", "z80")
    with pytest.raises(InputError, match=r"'z80'.*portable"):
        open_backend()


@pytest.fixture
def make_host_root(tmp_path, monkeypatch):
    """A factory for the root directory of a host with 16 cores and 64 GiB available. This process's RSS is 1 GiB."""

    def make_root(membership, limits, affinity_count=32):
        monkeypatch.setattr(psutil, "cpu_count", lambda logical=True: 32 if logical else 16)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(affinity_count)), raising=False)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * GIB))
        monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=GIB, vms=GIB, data=GIB))
        texts = {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
        for name, text in (texts | {"proc/self/cgroup": membership} if membership else {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return tmp_path

    return make_root


def make_cgroup_v1_quota(microseconds):
    return {"cpu,cpuacct/a/cpu.cfs_quota_us": microseconds, "cpu,cpuacct/a/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("membership", "limits", "affinity_count", "expected"),
    [
        (None, {}, 32, 16),
        (None, {}, 5, 5),
        ("0::/", {"cpu.max": "max 100000"}, 32, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 32, 2),
        ("0::/", {"cpu.max": "10000 100000"}, 32, 1),
        ("0::/", {"cpu.max": "800000 100000"}, 3, 3),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "400000 100000", "c/cpu.max": "1 1"}, 32, 4),
        ("5:memory:/b\n4:cpu,cpuacct:/a", make_cgroup_v1_quota(300000), 32, 3),
        ("4:cpu,cpuacct:/a", make_cgroup_v1_quota(-1), 32, 16),
    ],
)
def test_usable_core_count_is_minimum_of_cores_affinity_and_quota(
    membership, limits, affinity_count, expected, make_host_root
):
    assert host.get_usable_core_count(make_host_root(membership, limits, affinity_count)) == expected


@pytest.mark.parametrize(
    ("membership", "limits", "expected"),
    [
        (None, {}, 64),
        ("0::/", {"memory.max": "max"}, 64),
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": 4 * GIB}, 3),
        ("0::/", {"memory.max": GIB // 2}, 0),
        ("0::/", {"memory.max": 8 * GIB, "memory.stat": f"anon {4 * GIB}\nfile {3 * GIB}\nshmem {GIB}"}, 3),
        ("5:memory:/", {"memory/memory.limit_in_bytes": 8 * GIB, "memory/memory.stat": f"total_rss {2 * GIB}"}, 6),
        ("5:memory:/docker/a", {"memory/memory.limit_in_bytes": 8 * GIB}, 7),
        ("5:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, 64),
    ],
)
def test_available_memory_respects_cgroup_limit(membership, limits, expected, make_host_root):
    assert host.get_available_memory(make_host_root(membership, limits)) == expected * GIB
