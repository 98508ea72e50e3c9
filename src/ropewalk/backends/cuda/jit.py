"""Traces a kernel into LLVM IR, and compiles that to PTX."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from ropewalk.backends.compiler import kernel_cache
from ropewalk.backends.compiler.ir_builder import Value, i64, trace_into
from ropewalk.backends.cuda.device import GpuTarget
from ropewalk.backends.cuda.ptx import BLOCK_THREADS, SHARED_SYMBOL
from ropewalk.concurrency import fork_lock

KERNEL_NAME = "ropewalk_kernel"


def trace_kernel(word_count: int, body: Callable[[Sequence[Value]], None]) -> Any:
    """Return the LLVM module of a kernel with `word_count` 64-bit parameters, which `body` emits."""
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [i64.llvm] * word_count), KERNEL_NAME)
    function.calling_convention = "ptx_kernel"
    function.attributes.add("nounwind")
    with fork_lock, trace_into(function, has_masks=True, is_aligned=True):
        body([Value(argument, i64) for argument in function.args])
    return module


def compile_ptx(target: GpuTarget, traced_module: Any) -> str:
    """Return the PTX of a result of `trace_kernel`."""
    with fork_lock:
        machine = _get_target_machine(target.architecture)
        text = str(traced_module).replace("nounwind", f'nounwind "nvvm.maxntid"="{BLOCK_THREADS}"')
        module = llvm.parse_assembly(text)
        module.triple = machine.triple
        module.data_layout = str(machine.target_data)
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2)))
        ptx = machine.emit_assembly(module)
    return ptx.replace(".visible", f".extern .shared .align 128 .b8 {SHARED_SYMBOL}[];\n.visible", 1)


def load_ptx(target: GpuTarget, description: str, trace: Callable[[], Any]) -> bytes:
    """Return a kernel's PTX, from the kernel cache if possible. `description` must determine the code."""
    name = "cuda_" + kernel_cache.compute_digest(f"{target} {description}".encode()).hex()[:32]
    path = kernel_cache.get_kernel_path(kernel_cache.compute_cache_version(), name)
    code = kernel_cache.read_kernel(path)
    if code is None:
        code = compile_ptx(target, trace()).encode()
        kernel_cache.write_kernel(path, code)
    return code


@cache
def _get_target_machine(architecture: str) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine(architecture, "+ptx80", opt=2)
