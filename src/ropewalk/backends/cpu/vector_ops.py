"""The CPU's vector width and math functions, in the form that the shared loop generator takes."""

from ropewalk.backends.compiler.loop_codegen import VectorOps
from ropewalk.backends.compiler.math_functions import bind_math_functions
from ropewalk.backends.cpu import simd
from ropewalk.backends.cpu.weight_layout import STEP_COLUMNS


def get_vector_ops(target: simd.Target) -> VectorOps:
    """Return the operations of `target`. The width is the same on every target, which fixes the order of sums."""
    return VectorOps(
        lanes=STEP_COLUMNS,
        math_functions=bind_math_functions(target),
        from_half=target.from_half,
        to_half=target.to_half,
    )
