"""The only package that names an instruction set. Every primitive has a portable implementation in LLVM vectors."""

from ropewalk.backends.compiler.math_functions import cos, erfc, exp, exp2_nonpositive, log, round_to_int, sin, tanh
from ropewalk.backends.cpu.simd.abi import System
from ropewalk.backends.cpu.simd.byte_dot import ByteDot
from ropewalk.backends.cpu.simd.registry import PORTABLE, TARGETS, get_available_targets, get_requested_targets
from ropewalk.backends.cpu.simd.target import Target

__all__ = [
    "PORTABLE",
    "TARGETS",
    "ByteDot",
    "System",
    "Target",
    "cos",
    "erfc",
    "exp",
    "exp2_nonpositive",
    "get_available_targets",
    "get_requested_targets",
    "log",
    "round_to_int",
    "sin",
    "tanh",
]
