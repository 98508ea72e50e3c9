"""The device of the CUDA back end's tests, and programs that run on it."""

import os
from functools import cache

import numpy as np

from ropewalk import tensor as T
from ropewalk.backends.cpu.backend import CpuBackend
from ropewalk.backends.cuda.backend import CudaBackend
from ropewalk.backends.cuda.driver import open_device
from ropewalk.tensor.program import get_input_specs
from support.gpu_emulator import TARGETS, EmulatedDevice

HAS_GPU = os.environ.get("ROPEWALK_TEST_DEVICE") == "cuda"


@cache
def get_emulator(target_name):
    return EmulatedDevice(TARGETS[target_name])


def get_test_device(target_name="sm_90"):
    return open_device(0) if HAS_GPU else get_emulator(target_name)


def open_test_backend(exact=False, target_name="sm_90"):
    return CudaBackend(get_test_device(target_name), CpuBackend(exact=exact))


def run_function(backend, function, *values):
    """Return the results of `function`, which returns a list of arrays, for `values`."""
    return T.Program.from_function(backend, function, get_input_specs(values))(*values)


def compute_relative_error(actual, expected):
    assert actual.shape == expected.shape
    return np.linalg.norm(actual.astype(np.float64) - expected) / np.linalg.norm(expected)
