"""Closing a model, garbage collection, forking and interpreter exit."""

import gc
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest
from support import tiny_models
from support.engine_recorder import REPRODUCIBLE, EngineRecorder
from support.polling import wait_until

import ropewalk
from ropewalk.backends.cpu.backend import CpuBackend


@pytest.fixture
def path(tmp_path):
    return tiny_models.write_gguf("gemma3", tmp_path / "model.gguf", "Q8_0")


def test_closed_model_raises_error(path):
    with ropewalk.load(path) as model:
        unstarted = model.generate("Hi", stream=True)
    model.close()
    for call in (partial(model.generate, "Hi"), partial(model.logits, "Hi"), partial(next, unstarted)):
        with pytest.raises(ropewalk.Error, match="closed"):
            call()


def test_close_fails_call_in_progress(path):
    recorder = EngineRecorder(ropewalk.load(path, ctx_size=10**6))
    with ThreadPoolExecutor(1) as executor:
        call = executor.submit(recorder.model.generate, "Hi", **REPRODUCIBLE)
        wait_until(lambda: recorder.steps)
        recorder.model.close()
        with pytest.raises(ropewalk.Error, match="closed"):
            call.result()


@pytest.mark.parametrize("release", ["closed", "closed with an open stream", "garbage collected"])
def test_close_or_collection_frees_weights_cache_and_thread(release, path, monkeypatch, request):
    references = []

    def track_allocations(method):
        def allocate_storage(*arguments):
            result = method(*arguments)
            references.append(weakref.ref(result))
            return result

        return allocate_storage

    for name in ("store_matrix", "reserve_pages"):
        monkeypatch.setattr(CpuBackend, name, track_allocations(getattr(CpuBackend, name)))
    gc.disable()
    request.addfinalizer(gc.enable)
    before = set(threading.enumerate())
    model = ropewalk.load(path, threads=1)
    stream = model.generate("Hi", stream=True, **REPRODUCIBLE)
    next(stream)
    assert references
    assert all(reference() for reference in references)
    if release != "closed with an open stream":
        stream.close()
    if release == "garbage collected":
        del model
        gc.collect()
    else:
        model.close()
    assert not any(reference() for reference in references)
    assert set(threading.enumerate()) <= before


def test_repeated_load_and_close_leaks_nothing(path):
    def measure_resources(round_count):
        for _ in range(round_count):
            with ropewalk.load(path, threads=2) as model:
                model.with_adapter(None).generate("Hi", max_tokens=2, regex="a+")
        process = psutil.Process()
        return process.num_threads(), len(process.open_files()), len(gc.get_objects()), process.memory_info().vms

    before = measure_resources(2)
    after = measure_resources(5)
    for first, last, tolerance in zip(before, after, (1, 0, 100, 200 << 20), strict=True):
        assert last <= first + tolerance


def run_script(script, path):
    """Run `script` in a new process, which must exit with status 0 and an empty stderr."""
    preamble = "import os, signal, sys, ropewalk\nmodel = ropewalk.load(sys.argv[1], threads=2, ctx_size=10**6)\n"
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", preamble + script, path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")


def test_process_exits_cleanly_with_open_stream(path):
    run_script("stream = model.generate('Hi', stream=True, ignore_eos=True); next(stream)", path)


LATE_THREADS_SCRIPT = """
import threading
from ropewalk import tensor as T

def compute_and_compile():
    for size in range(1000, 10**6):
        (T.ones((size, size)) @ T.ones((size, size)) + size).numpy()

def load_after_main_thread():
    threading.main_thread().join()
    assert ropewalk.load(sys.argv[1]).generate("Hi", max_tokens=2, ignore_eos=True).tokens

threading.Thread(target=compute_and_compile, daemon=True).start()
threading.Thread(target=load_after_main_thread).start()
"""


@pytest.mark.skipif(sys.version_info[:2] == (3, 12), reason="3.12 cannot start a thread after the main thread exits")
def test_threads_can_load_and_compute_during_exit(path):
    run_script(LATE_THREADS_SCRIPT, path)


FORK_SCRIPT = """
reply = lambda: model.generate("Hi", max_tokens=150, seed=1, ignore_eos=True, logprobs=1)
expected = reply()
stream = model.generate("Hello", stream=True, ignore_eos=True, max_tokens=600)
next(stream)
if child := os.fork():
    assert reply() == expected
    assert len(list(stream)) == 599
    assert os.waitpid(child, 0)[1] == 0
else:
    signal.alarm(20)  # so that a hang leaves no process behind
"""
CHILD_ACTIONS = {
    "generates": "assert reply() == expected",
    "closes": "model.close()",
    "reads the parent's stream": "try: list(stream)\n    except ropewalk.Error: assert reply() == expected",
}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
@pytest.mark.parametrize("action", CHILD_ACTIONS)
def test_forked_child_neither_hangs_nor_affects_parent(action, path):
    run_script(f"{FORK_SCRIPT}    {CHILD_ACTIONS[action]}", path)
