"""The table of instruction sets, and detection of those that this CPU supports."""

import os
import sys
from functools import cache

import llvmlite.binding as llvm
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from ropewalk.backends.cpu.simd.abi import System
from ropewalk.backends.cpu.simd.arm import Neon, NeonDot
from ropewalk.backends.cpu.simd.target import Target
from ropewalk.backends.cpu.simd.x86 import Avx2, Vnni
from ropewalk.errors import InputError

_AVX2_FEATURES = ("avx2", "bmi2", "f16c", "fma")
PORTABLE = Target("portable", 4, 16, ())
TARGETS = (  # name, lanes, registers, features; fastest first
    Vnni("avx512-vnni", 16, 32, (*_AVX2_FEATURES, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")),
    Vnni("avx-vnni", 8, 16, (*_AVX2_FEATURES, "avxvnni")),
    Avx2("avx2", 8, 16, _AVX2_FEATURES),
    NeonDot("neon-dot", 4, 32, ("dotprod", "lse")),
    Neon("neon", 4, 32, ()),
    PORTABLE,
)


def _detect_host_features() -> dict[str, bool]:
    """LLVM does not report ARM's dot product. All Apple silicon has it, and any CPU with it has the LSE atomics."""
    if System().architecture == Neon.architecture:
        return dict.fromkeys(("dotprod", "lse"), sys.platform == "darwin" or __cpu_features__["ASIMDDP"])
    return llvm.get_host_cpu_features()


@cache
def get_available_targets() -> dict[str, Target]:
    """Return the targets that this CPU can run, by name, fastest first."""
    host_features = _detect_host_features()
    return {
        target.name: target
        for target in TARGETS
        if target.matches_system and all(map(host_features.get, target.features))
    }


def get_requested_targets() -> list[Target]:
    """Return the target that ROPEWALK_CPU names, or all available targets if it is unset.

    Raises InputError if this CPU cannot run the named target.
    """
    targets = get_available_targets()
    name = os.environ.get("ROPEWALK_CPU")
    if not name:
        return list(targets.values())
    if name.lower() not in targets:
        raise InputError(f"ROPEWALK_CPU is {name!r}, but this CPU can run only: {', '.join(targets)}.")
    return [targets[name.lower()]]
