"""Kernels compile for every instruction set and operating system, on any host."""

import importlib
import inspect
import re
import struct
from dataclasses import replace
from functools import partial
from pkgutil import iter_modules

import llvmlite.binding as llvm
import pytest
from support.kernel_calls import KernelCallCollector, get_runtime_functions

from ropewalk.backends.compiler.ir_builder import call_overloaded, emit_loop, f32
from ropewalk.backends.cpu import jit, kernels, simd

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()

SYSTEMS = [
    simd.System(f"{architecture}-{system}")
    for architecture in ("x86_64", "arm64")
    for system in ("unknown-linux-gnu", "apple-darwin24", "pc-windows-msvc")
]
_COMBINATIONS = [replace(target, system=system) for target in simd.TARGETS for system in SYSTEMS]
ALL_TARGETS = [target for target in _COMBINATIONS if target.matches_system]
# Each instruction set once, and each system once.
SYSTEM_INDICES = {"avx512-vnni": 2, "avx-vnni": 1, "avx2": 0, "neon-dot": 4, "neon": 5, "portable": 3}
SAMPLED_TARGETS = [target for target in ALL_TARGETS if target.system == SYSTEMS[SYSTEM_INDICES[target.name]]]

# Instructions for a byte dot product, a table lookup, an int16 dot product, a float FMA, and a float16 conversion.
EXPECTED_INSTRUCTIONS = {
    "avx512-vnni": (r"vpdpbusd.*zmm", r"vpshufb.*zmm", r"vpdpwssd.*zmm", r"vfmadd.*zmm", "vcvtph2ps"),
    "avx-vnni": (r"\{vex\}\s+vpdpbusd", "vpshufb", r"\{vex\}\s+vpdpwssd", r"vfmadd.*ymm", "vcvtph2ps"),
    "avx2": ("vpmaddubsw", "vpshufb", "vpmaddwd", r"vfmadd.*ymm", "vcvtph2ps"),
    "neon-dot": (r"sdot.*\[3\]", "tbl", r"smlal2.*\[1\]", r"fmla.*\[\d\]", "fcvtl"),
    "neon": ("smull2", "tbl", r"smlal2.*\[1\]", r"fmla.*\[\d\]", "fcvtl"),
}
FORBIDDEN_INSTRUCTIONS = {
    "avx-vnni": "zmm",
    "avx2": "zmm|vpdp",
    "neon": "sdot|ldadd",
    "portable": r"[yz]mm|\tv[a-z]+\t|sdot|ldadd",
}


def parametrize_targets(targets):
    return pytest.mark.parametrize("target", targets, ids=lambda target: f"{target.name}-{target.system.triple}")


def compile_to_assembly(target, body):
    return jit._get_target_machine(target).emit_assembly(jit.build_optimized_module(target, "kernel", body))


def find_external_symbols(target, body):
    code = jit._get_target_machine(target).emit_object(jit.build_optimized_module(target, "kernel", body))
    if code.startswith(b"\x7fELF"):
        sections = {section.name(): section.data() for section in llvm.ObjectFileRef.from_data(code).sections()}
        names = sections[b".strtab"]
        symbols = struct.iter_unpack("<I2xH16x", sections[b".symtab"])
    else:  # Mach-O: the LC_SYMTAB command is its id and size, followed by the offsets and the symbol count
        start, count, names_offset = struct.unpack_from("<3I", code, code.index(struct.pack("<2I", 2, 24), 32) + 8)
        names = code[names_offset:]
        symbols = struct.iter_unpack("<IxB10x", code[start : start + 16 * count])
    return [
        names[name_offset:].partition(b"\0")[0].decode()
        for name_offset, section in symbols
        if name_offset and not section
    ]


def assert_expected_instructions(target, name, text):
    assert target.name not in FORBIDDEN_INSTRUCTIONS or not re.search(FORBIDDEN_INSTRUCTIONS[target.name], text), name
    if target.name in EXPECTED_INSTRUCTIONS:
        byte_dot, table, int16_dot, float_fma, half_conversion = EXPECTED_INSTRUCTIONS[target.name]
        multiplication = f"{byte_dot}|{float_fma}" if "exact" in name else byte_dot
        expected = {
            r"compute_(quantized|top_k)_matmul (I?Q|TQ|..FP)": multiplication,
            r"compute_quantized_matmul IQ4": table,
            r"compute_input_gradient": int16_dot,
            r"compute_(quantized_matmul B?F|matmul|attention|query_gradient|key_value_gradients)": float_fma,
            r"compute_(quantized_matmul F16|attention_states$)": half_conversion,
        }
        for kernel, instruction in expected.items():
            assert not re.match(kernel, name) or re.search(instruction, text), f"{name} has no {instruction}"


@parametrize_targets(ALL_TARGETS)
@pytest.mark.matrix
def test_all_kernels_use_expected_instructions_and_no_external_symbol(target):
    collector = KernelCallCollector(target)
    collector.add_all_kernels()
    for name, body in [*collector.get_functions(), *get_runtime_functions(target)]:
        assert find_external_symbols(target, body) == [], name
        if target in SAMPLED_TARGETS or name.startswith(
            ("compute_quantized_matmul IQ4_NL", "compute_quantized_matmul F16", "compute_input_gradient")
        ):
            assert_expected_instructions(target, name, compile_to_assembly(target, body))


@parametrize_targets(SAMPLED_TARGETS)
def test_main_kernels_use_expected_instructions_and_no_external_symbol(target):
    collector = KernelCallCollector(target)
    collector.add_linear("IQ4_NL")
    collector.add_paged_attention(group_size=1, head_size=16)
    for name, body in [*collector.get_functions(), *get_runtime_functions(target)]:
        assert find_external_symbols(target, body) == [], name
        if name.startswith(("compute_quantized_matmul", "compute_attention_states")):
            assert_expected_instructions(target, name, compile_to_assembly(target, body))


def test_collector_covers_every_kernel():
    """Kernels are the only functions in their package that have keyword-only parameters."""
    modules = [importlib.import_module(f"{kernels.__name__}.{info.name}") for info in iter_modules(kernels.__path__)]
    functions = {function for module in modules for _, function in inspect.getmembers(module, inspect.isfunction)}
    defined_kernels = {
        function
        for function in functions
        if kernels.__name__ in function.__module__ and function.__code__.co_kwonlyargcount
    }
    collector = KernelCallCollector(simd.PORTABLE)
    collector.add_all_kernels()
    assert {call.kernel for call in collector.calls} == defined_kernels


@pytest.mark.parametrize("system", SYSTEMS, ids=lambda system: system.triple)
def test_external_symbol_is_detected(system):
    def emit_sine(words, *_):
        words.cast(f32)[0] = call_overloaded("sin", words.cast(f32)[0])

    symbols = find_external_symbols(replace(simd.PORTABLE, system=system), emit_sine)
    assert [name.lstrip("_") for name in symbols] == ["sinf"]


@pytest.mark.parametrize("system", SYSTEMS, ids=lambda system: system.triple)
def test_large_stack_frame_needs_no_external_symbol(system):
    def emit_spilling_loop(words, count, scratch):
        live_vector = words.load(1024)
        for index in emit_loop(count):
            (scratch.cast(words.element) + index).store(live_vector)

    target = replace(simd.PORTABLE, system=system)
    assert find_external_symbols(target, emit_spilling_loop) == []


@parametrize_targets([target for target in ALL_TARGETS if target.system.architecture == "aarch64"])
def test_arm_dispatch_loop_uses_only_unprivileged_instructions(target):
    text = compile_to_assembly(target, dict(get_runtime_functions(target))["worker"])
    assert set(re.findall(r"mrs\s+\w+, (\w+)", text)) == {"CNTVCT_EL0"}
    assert "isb" in text and "ldar" in text
    assert ("ldaddal" if target.name == "neon-dot" else "stlxr") in text
    assert "linux" in target.system.triple or not re.search(r"\b[xw]18\b", text)  # reserved by the platform ABI


@pytest.mark.parametrize("type_name", ["Q4_0", "Q8_0"])
def test_arm_dot_product_tile_has_no_register_spills(type_name):
    target = next(target for target in SAMPLED_TARGETS if target.name == "neon-dot")
    collector = KernelCallCollector(target)
    collector.add_linear(type_name)
    text = compile_to_assembly(target, partial(collector.calls[-1].trace_kernel, target))
    basic_blocks = re.split(r"LBB\w+", text)  # between labels and branches
    tiles = [block for block in basic_blocks if "sdot" in block]
    assert sorted(body.count("sdot") for body in tiles) == [16, 16, 64]
    assert not any("[sp" in body for body in tiles)
