"""Selects the instruction set. On an untested system, it must first pass a self-test against the portable target."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial

import numpy as np

from ropewalk.backends.compiler.ir_builder import Pointer, Value, emit_loop, f32, i8, i16, i32, u8, u16, u32
from ropewalk.backends.cpu.memory import get_address
from ropewalk.backends.cpu.simd import PORTABLE, Target, get_requested_targets
from ropewalk.backends.cpu.thread_pool import compile_callable
from ropewalk.errors import Error

# The self-test's input is bytes [unit][row][4], followed by 32 activations for every 16 rows.
_ROW_COUNT = 64
_UNIT_COUNT = 8
_MAX_RESULTS = 32  # per row
# (max_code, zero_point, column_count). Together these select every ByteDot implementation.
_BYTE_DOT_CASES = ((15, 8, 32), (31, 0, 32), (63, 32, 16), (127, 64, 32), (255, 128, 32))
_LOOKUP_TABLE = (1, 24, 45, 63, 79, 93, 106, 118, 128, 141, 153, 166, 181, 197, 217, 255)


def select_target() -> Target:
    """Return the fastest requested target that is known to be correct or passes the self-test.

    Raises InputError if ROPEWALK_CPU names an unavailable target, and Error if it names one that fails.
    """
    targets = get_requested_targets()
    for target in targets:
        if target.system.is_tested or target.name == PORTABLE.name or _passes_self_test(target):
            return target
    raise Error(f"ROPEWALK_CPU={targets[0].name} selects code that gives wrong results on this machine. Unset it.")


@cache
def _passes_self_test(target: Target) -> bool:
    passed = _run_self_test(target) == _run_self_test(replace(PORTABLE, system=target.system))
    if not passed:
        logging.getLogger("ropewalk").warning(
            f"The {target.name} code gives wrong results on this machine, so it is not used. Please report this."
        )
    return passed


def _run_self_test(target: Target) -> bytes:
    """Return the results of every primitive on fixed pseudo-random input.

    Random sums never overflow, so half of the rows have extreme codes and extreme activations.
    """
    activation_count = 2 * _ROW_COUNT
    data = (np.arange(4 * _UNIT_COUNT * _ROW_COUNT + activation_count) ** 3 % 1021).astype(np.uint8)
    codes = data[:-activation_count].reshape(_UNIT_COUNT, _ROW_COUNT, 4)
    codes[:, 0:32:2] = 0
    codes[:, 1:32:2] = 255
    activations = data[-activation_count:].view(np.int8)
    activations[:32] = 127
    activations[32:64] = -127
    activations[activations == -128] = 0
    results = np.zeros((_MAX_RESULTS, _ROW_COUNT), np.int32)
    compile_callable(target, "self_test", partial(emit_self_test, target))(get_address(data), 0, get_address(results))
    return results.tobytes()


def emit_self_test(target: Target, data: Pointer, _: Value, results: Pointer) -> None:
    """Emit the native function that applies every primitive to `data` and fills `results` [result][row]."""
    for row in emit_loop(0, _ROW_COUNT, target.lanes):
        units = [(data.cast(u32) + unit * _ROW_COUNT + row).load(target.lanes) for unit in range(_UNIT_COUNT)]
        activations = data.cast(i8) + 4 * _UNIT_COUNT * _ROW_COUNT + row // 16 * 32
        vectors = [*_emit_byte_dots(target, units, activations), *_emit_other_primitives(target, units, activations)]
        assert len(vectors) <= _MAX_RESULTS
        for index, vector in enumerate(vectors):
            (results.cast(i32) + index * _ROW_COUNT + row).store(vector.view(i32))


def _emit_byte_dots(target: Target, units: list[Value], activations: Pointer) -> Iterator[Value]:
    cases = [*((*case, ()) for case in _BYTE_DOT_CASES), (*_BYTE_DOT_CASES[-1], _LOOKUP_TABLE)]
    for max_code, zero_point, column_count, table in cases:
        dot, center = target.select_byte_dot(max_code, zero_point, column_count)
        terms = activations.load(column_count).to(i16)
        units_of_codes = [
            unit.view(u8) & (len(table) - 1 if table else max_code) for unit in units[: column_count // 4]
        ]
        weights = [
            dot.prepare_table_weights(table, codes) if table else dot.prepare_weights(codes) for codes in units_of_codes
        ]
        total = dot.make_initializer(weights)(dot.compute_offset(terms * -center))
        read_word = target.make_scalar_reader(activations.cast(i32))
        for index, unit_weights in enumerate(weights):
            total = dot.accumulate_products(total, unit_weights, read_word(index))
        yield dot.finalize_sum(total) + terms.sum().to(i32) * (center - zero_point)


def _emit_other_primitives(target: Target, units: list[Value], activations: Pointer) -> Iterator[Value]:
    a, b, c = (unit.view(i32) for unit in units[:3])
    yield target.accumulate_int16_dot(activations.cast(i32)[0], a, b)
    yield target.look_up_entries(_LOOKUP_TABLE, units[0].view(u8) & 15)
    for width, source_bit, target_bit in ((4, 4, 0), (2, 2, 4), (1, 7, 4)):
        yield target.move_bits(units[0], width, source_bit, target_bit)
    yield target.fma(*((operand >> 22).to(f32) for operand in (a, b, c)))  # exact, whether it rounds once or twice
    yield target.from_half(a.to(u16) & 0xFBFF)  # excludes NaNs, whose bit patterns may differ
    yield target.to_half(a.to(f32) * 2.0**-20).to(i32)
