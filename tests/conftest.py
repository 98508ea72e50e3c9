"""Isolation from the caller's environment, and fixtures that the tests of several packages share."""

import itertools
import os
import signal
import threading

import pytest
from support import tiny_models

import ropewalk
from ropewalk.backends.cpu import simd


def pytest_configure():
    # A shell starts a background job with SIGINT ignored. Child processes would inherit that, and ignore Ctrl-C.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, signal.default_int_handler)
    for name in list(os.environ):
        if name.startswith(("ROPEWALK_", "OLLAMA_")) and not name.startswith("ROPEWALK_TEST_"):
            del os.environ[name]
    os.environ["ROPEWALK_DEVICE"] = os.environ.get("ROPEWALK_TEST_DEVICE", "cpu")


@pytest.fixture(scope="session", autouse=True)
def isolated_directories(tmp_path_factory):
    """Keeps the tests from reading or writing the user's caches, and from reading their Ollama store."""
    with pytest.MonkeyPatch.context() as patch:
        temp_directory = tmp_path_factory.getbasetemp()
        # Each xdist worker has a subdirectory of the run's directory. The workers share one kernel cache.
        run_directory = temp_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else temp_directory
        patch.setenv("ROPEWALK_HOME", str(run_directory / "home"))
        patch.setenv("OLLAMA_MODELS", str(temp_directory / "ollama-store"))
        yield


@pytest.fixture(params=simd.get_available_targets())
def target(request, monkeypatch):
    """Runs a test once for each instruction set that this CPU supports."""
    monkeypatch.setenv("ROPEWALK_CPU", request.param)
    return request.param


@pytest.fixture
def load_tiny(tmp_path):
    """A function that writes a model with `tiny_models.write_gguf` and loads it. The model closes after the test."""
    file_indices = itertools.count()
    models = []

    def load_model(name, quant_type="F32", metadata=None, tensors=None, **options):
        path = tiny_models.write_gguf(name, tmp_path / f"tiny-{next(file_indices)}.gguf", quant_type, metadata, tensors)
        models.append(ropewalk.load(path, **options))
        return models[-1]

    yield load_model
    for model in models:
        model.close()
