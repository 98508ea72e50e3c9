"""The JIT compiler: traces and compiles native functions with LLVM, and loads their code into the process."""

from collections.abc import Callable
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from ropewalk.backends.compiler import kernel_cache
from ropewalk.backends.compiler.ir_builder import Pointer, Value, trace_function
from ropewalk.backends.cpu.simd import System, Target
from ropewalk.concurrency import fork_lock

type FunctionBody = Callable[[Pointer, Value, Pointer], None]

_addresses: dict[tuple[Target, str], int] = {}


def compile_function(target: Target, description: str, body: FunctionBody) -> int:
    """Return the address of the machine code for `body`.

    `description` must determine the code, because `body` is not traced on a cache hit.
    """
    with fork_lock:
        if (target, description) not in _addresses:
            key = f"{target} {target.system} {target.tune_cpu} {description}"
            name = "ropewalk_" + kernel_cache.compute_digest(key.encode()).hex()[:32]
            path = kernel_cache.get_kernel_path(kernel_cache.compute_cache_version(), name)
            code = kernel_cache.read_kernel(path)
            if code is None:
                code = _get_target_machine(target).emit_object(build_optimized_module(target, name, body))
                kernel_cache.write_kernel(path, code)
            engine = _get_execution_engine(target.system)
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _addresses[target, description] = engine.get_function_address(name)
        return _addresses[target, description]


def build_optimized_module(target: Target, name: str, body: FunctionBody) -> Any:
    """Trace and optimize `body`. Kernels are already vectorized and unrolled, so only addressing is simplified."""
    machine = _get_target_machine(target)
    tuning = f'"tune-cpu"="{target.tune_cpu}"' if target.tune_cpu else ""
    text = trace_function(name, body, target.has_masks, target.system.calling_convention)
    module = llvm.parse_assembly(text.replace("nounwind", f"nounwind {target.system.function_attributes} {tuning}"))
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2)))
    return module


def _create_target_machine(system: System, **options: Any) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    return llvm.Target.from_triple(system.code_triple).create_target_machine(jit=True, **options)


@cache
def _get_target_machine(target: Target) -> Any:
    return _create_target_machine(target.system, opt=2, **target.llvm_options)


@cache
def _get_execution_engine(system: System) -> Any:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _create_target_machine(system))
