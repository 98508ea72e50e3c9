"""Measures this machine's peak memory read bandwidth and peak int8 multiply throughput."""

import time
from functools import cache, reduce
from operator import add

import numpy as np

from ropewalk.backends.compiler.ir_builder import Variable, emit_loop, i32, u8
from ropewalk.backends.cpu.host import get_usable_core_count
from ropewalk.backends.cpu.kernel_call import KernelCall, WorkGrid
from ropewalk.backends.cpu.memory import CACHE_LINE_BYTES, allocate_bytes
from ropewalk.backends.cpu.program import CpuProgram
from ropewalk.backends.cpu.target_selection import select_target

_READ_BYTES = 1 << 30  # far larger than any cache
_ITEM_BYTES = 1 << 18
_PREFETCH_BYTES = 4096
_ACCUMULATOR_COUNT = 10
_ITERATION_COUNT = 1 << 16
_ITEMS_PER_THREAD = 256
_REPEAT_COUNT = 5


def _emit_read_kernel(target, item, *, data):
    total = Variable((i32 * (CACHE_LINE_BYTES // 4))(0))
    for offset in emit_loop(item.start, item.stop, CACHE_LINE_BYTES):
        (data + offset + _PREFETCH_BYTES).prefetch()
        total.value += (data + offset).cast(i32).load(CACHE_LINE_BYTES // 4)
    item.scratch.cast(i32).store(total.value.sum())


def _emit_multiply_kernel(target, item, *, data):
    """Independent chains of the byte dot product that four-bit weights use."""
    dot, _ = target.select_byte_dot(max_code=15, zero_point=8, column_count=32)
    weights = dot.prepare_weights(data.cast(u8).load(4 * target.lanes))
    accumulators = [Variable(dot.make_initializer([weights])(data[index])) for index in range(_ACCUMULATOR_COUNT)]
    for iteration in emit_loop(_ITERATION_COUNT):
        read_word = target.make_scalar_reader(data + iteration % 2)
        for index, total in enumerate(accumulators):
            total.value = dot.accumulate_products(total.value, weights, read_word(index))
    item.scratch.cast(i32).store(reduce(add, [dot.finalize_sum(total.value) for total in accumulators]).sum())


def _measure_min_seconds(thread_count, call):
    program = CpuProgram(select_target(), thread_count, [[call]])
    times = []
    for _ in range(_REPEAT_COUNT):
        start_time = time.perf_counter()
        program.run((), {})
        times.append(time.perf_counter() - start_time)
    return min(times)


@cache
def _get_read_buffer():
    data = allocate_bytes(_READ_BYTES)
    data.fill(1)
    return data


def measure_read_bandwidth(thread_count):
    """Return the bytes per second that `thread_count` threads read."""
    call = KernelCall(
        _emit_read_kernel, WorkGrid(_READ_BYTES, _ITEM_BYTES), (), {"data": _get_read_buffer()}, CACHE_LINE_BYTES
    )
    return _READ_BYTES / _measure_min_seconds(thread_count, call)


def measure_multiply_throughput(thread_count):
    """Return the operations per second, counting a multiplication and an addition as two."""
    call = KernelCall(
        _emit_multiply_kernel,
        WorkGrid(_ITEMS_PER_THREAD * thread_count),
        (),
        {"data": np.ones(CACHE_LINE_BYTES, np.int32)},
        CACHE_LINE_BYTES,
    )
    return (
        _ITEMS_PER_THREAD
        * thread_count
        * _ITERATION_COUNT
        * _ACCUMULATOR_COUNT
        * select_target().lanes
        * 8
        / _measure_min_seconds(thread_count, call)
    )


if __name__ == "__main__":
    for thread_count in sorted({1, get_usable_core_count()}):
        read_gigabytes = measure_read_bandwidth(thread_count) / 1e9
        giga_operations = measure_multiply_throughput(thread_count) / 1e9
        print(f"{thread_count} threads: reads {read_gigabytes:.1f} GB/s, multiplies {giga_operations:.0f} GOP/s")
