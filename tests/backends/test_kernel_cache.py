"""The kernel cache persists machine code between processes, and a corrupt cache only causes recompilation."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from ropewalk.backends.compiler import kernel_cache

SCRIPT = """
from unittest.mock import patch
from ropewalk import tensor as T
from ropewalk.backends.cpu import jit

with patch.object(jit, "trace_function", wraps=jit.trace_function) as trace:
    assert (T.array([1.0, 2.0]) * 3).numpy().tolist() == [3, 6]
print(trace.call_count)
"""


def count_traced_functions(home, prelude="", **environment):
    """Return how many functions a new process traces to compute a correct result, with ROPEWALK_HOME=`home`."""
    env = os.environ | {"ROPEWALK_HOME": str(home), **environment}
    return int(subprocess.check_output([sys.executable, "-c", prelude + SCRIPT], env=env, timeout=120))


def list_files(home):
    return sorted(path for path in home.rglob("*") if path.is_file())


@pytest.fixture(scope="module")
def populated_home(tmp_path_factory):
    home = tmp_path_factory.mktemp("populated")
    assert count_traced_functions(home) == len(list_files(home)) > 1
    return home


def test_warm_start_traces_no_kernels(populated_home):
    assert count_traced_functions(populated_home) == 0


MUTATIONS = {
    "emptied": lambda original, other: b"",
    "truncated": lambda original, other: original[: len(original) // 2],
    "one bit flipped": lambda original, other: original[:200] + bytes([original[200] ^ 1]) + original[201:],
    "another kernel's": lambda original, other: other,
}


@pytest.mark.parametrize("mutation", MUTATIONS)
def test_corrupt_cache_file_is_recompiled(mutation, populated_home, tmp_path):
    paths = list_files(shutil.copytree(populated_home, tmp_path / "home"))
    contents = [path.read_bytes() for path in paths]
    for index, path in enumerate(paths):
        path.write_bytes(MUTATIONS[mutation](contents[index], contents[index - 1]))
    assert count_traced_functions(tmp_path / "home") == len(paths)
    assert count_traced_functions(tmp_path / "home") == 0


def test_unwritable_cache_is_skipped(tmp_path):
    (tmp_path / "file").touch()  # unlike a read-only directory, this also fails for root
    assert count_traced_functions(tmp_path / "file" / "home") > 0


def test_cache_key_includes_instruction_set(tmp_path, target):
    assert count_traced_functions(tmp_path, ROPEWALK_CPU="portable") > 0
    assert (count_traced_functions(tmp_path) == 0) == (target == "portable")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no RLIMIT_FSIZE")
def test_full_disk_leaves_no_partial_file(tmp_path):
    prelude = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    assert count_traced_functions(tmp_path, prelude) > 0
    assert not list_files(tmp_path)


def test_concurrent_processes_write_identical_cache(populated_home, tmp_path):
    with ThreadPoolExecutor(3) as executor:
        assert any(list(executor.map(count_traced_functions, [tmp_path] * 3)))
    assert [path.read_bytes() for path in list_files(tmp_path)] == [
        path.read_bytes() for path in list_files(populated_home)
    ]


def test_cache_files_respect_umask(populated_home, tmp_path):
    (tmp_path / "reference").touch()
    assert {path.stat().st_mode for path in list_files(populated_home)} == {(tmp_path / "reference").stat().st_mode}


def test_eviction_keeps_used_kernels_and_unrelated_files(tmp_path, monkeypatch):
    monkeypatch.setenv("ROPEWALK_HOME", str(tmp_path))
    monkeypatch.setattr(kernel_cache, "_MAX_KERNELS", 8)
    (unrelated := tmp_path / "kernels" / "unrelated").mkdir(parents=True)
    os.utime(unrelated, (0, 0))
    used_path = kernel_cache.get_kernel_path(bytes(32), "used")
    kernel_cache.write_kernel(used_path, b"code")
    for version in range(1, 10):
        for kernel in range(20):
            path = kernel_cache.get_kernel_path(bytes([version] * 32), f"k{kernel}")
            kernel_cache.write_kernel(path, b"code")
        os.utime(path.parent, (version, version))
        os.utime(used_path.parent, (0, 0))
        assert kernel_cache.read_kernel(used_path) == kernel_cache.read_kernel(path) == b"code"
        os.utime(path.parent, (version, version))
    assert unrelated.exists() and len(list(unrelated.parent.iterdir())) == 1 + 4
    assert len(list_files(tmp_path)) <= 1 + 3 * 8
