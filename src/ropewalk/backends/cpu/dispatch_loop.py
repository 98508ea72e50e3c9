"""The native loop in which threads execute a program's call table, with work stealing.

A program is a list of stages, and a stage is a list of independent kernel calls. Each thread claims work items from
its own slice of a stage, so that it reads memory sequentially, and then steals from the other slices. A stage ends
when its items are complete, not at a barrier, so a late or sleeping thread delays no other.
"""

from enum import IntEnum

from ropewalk.backends.compiler.ir_builder import (
    Pointer,
    Value,
    Variable,
    call_address,
    call_intrinsic,
    emit_if,
    emit_loop,
    emit_while,
    i64,
)
from ropewalk.backends.cpu.memory import CACHE_LINE_BYTES
from ropewalk.backends.cpu.simd import Target

CACHE_LINE_WORDS = CACHE_LINE_BYTES // 8
_PREFETCH_LINES = 8
_SPINS_BEFORE_YIELD = 256
_SPINS_BEFORE_SLEEP = 1 << 16  # a millisecond or two: longer than the Python code between two decode steps


# Records shared with native code are arrays of int64 words. These enums hold the word indices of their fields.
class PoolField(IntEnum):
    """Constant fields, fields that the leader writes and the field that workers write are on separate cache lines."""

    THREAD_COUNT = 0
    YIELD_FUNCTION = 1
    JOB = 8
    ACTIVE_RUN_ID = 9  # 0 while workers may not join
    RUN_COUNT = 10
    ACTIVE_WORKER_COUNT = 16
    WORD_COUNT = 24


class JobField(IntEnum):
    FIRST_STAGE = 0
    STAGE_COUNT = 1
    COMPLETION_COUNTERS = 2  # one cache line per stage
    CLAIM_COUNTERS = 3  # [thread][stage]
    CLAIM_STRIDE = 4  # in words
    SCRATCH = 5
    SCRATCH_STRIDE = 6  # in bytes
    CYCLE_COUNTER_OFFSET = 7  # in words from the start of a thread's scratch; 0 unless profiling
    CANCELLED = 8


class StageField(IntEnum):
    """A stage's header. Its call records follow, and then their argument words."""

    NEXT_STAGE = 0
    CALL_COUNT = 1


class CallField(IntEnum):
    FUNCTION = 0
    ARGUMENTS = 1
    UNIT_COUNT_ADDRESS = 2
    UNITS_PER_ITEM = 3
    PART_COUNT = 4
    CALL_INDEX = 5


def emit_leader(target: Target, pool: Pointer) -> None:
    """Emit the caller's code: publish the pool's job, work on it as thread 0, and wait until all workers leave it."""
    pool[PoolField.RUN_COUNT] += 1
    (pool + PoolField.ACTIVE_RUN_ID).atomic_update("xchg", pool[PoolField.RUN_COUNT])
    _emit_job(target, pool, i64(0))
    (pool + PoolField.ACTIVE_RUN_ID).atomic_update("xchg", 0)
    spin_count = Variable(0)
    with emit_while(lambda: (pool + PoolField.ACTIVE_WORKER_COUNT).atomic_load() > 0):
        _emit_spin(target, pool, spin_count)


def emit_worker(target: Target, pool: Pointer, thread_index: Value) -> None:
    """Emit a worker's code: join each published job, and return after _SPINS_BEFORE_SLEEP idle spins."""
    spin_count = Variable(0)
    last_run_id = Variable(0)
    with emit_while(lambda: spin_count.value < _SPINS_BEFORE_SLEEP):
        run_id = (pool + PoolField.ACTIVE_RUN_ID).atomic_load()
        with emit_if(run_id > last_run_id.value):
            (pool + PoolField.ACTIVE_WORKER_COUNT).atomic_update("add", 1)
            # If the run id has changed, the leader may have returned without seeing the increment.
            with emit_if((pool + PoolField.ACTIVE_RUN_ID).atomic_load().equals(run_id)):
                _emit_job(target, pool, thread_index)
            (pool + PoolField.ACTIVE_WORKER_COUNT).atomic_update("add", -1)
            last_run_id.value = run_id
            spin_count.value = i64(0)
        _emit_spin(target, pool, spin_count)


def _emit_spin(target: Target, pool: Pointer, spin_count: Variable) -> None:
    spin_count.value += 1
    target.emit_pause()
    with emit_if((spin_count.value % _SPINS_BEFORE_YIELD).equals(0)):
        call_address(pool[PoolField.YIELD_FUNCTION])


def _count_items(call: Pointer) -> Value:
    unit_count = Pointer.from_address(call[CallField.UNIT_COUNT_ADDRESS], i64)[0]
    units_per_item = call[CallField.UNITS_PER_ITEM]
    return (unit_count + units_per_item - 1) // units_per_item * call[CallField.PART_COUNT]


def _is_active(job: Pointer) -> Value:
    return (job + JobField.CANCELLED).atomic_load().equals(0)


def _emit_job(target: Target, pool: Pointer, thread_index: Value) -> None:
    job = Pointer.from_address(pool[PoolField.JOB], i64)
    thread_count = pool[PoolField.THREAD_COUNT]
    stage_index = Variable(0)
    stage_address = Variable(job[JobField.FIRST_STAGE])

    with emit_while(lambda: (stage_index.value < job[JobField.STAGE_COUNT]) & _is_active(job)):
        stage = Pointer.from_address(stage_address.value, i64)
        item_count = Variable(0)
        calls = stage + len(StageField)
        completion_counters = Pointer.from_address(job[JobField.COMPLETION_COUNTERS], i64)
        completion_counter = completion_counters + stage_index.value * CACHE_LINE_WORDS
        # Reading the weights has evicted the table from every cache level since the last run.
        for line in range(_PREFETCH_LINES):
            (Pointer.from_address(stage[StageField.NEXT_STAGE], i64) + line * CACHE_LINE_WORDS).prefetch()
        for call_index in emit_loop(stage[StageField.CALL_COUNT]):
            item_count.value += _count_items(calls + call_index * len(CallField))

        # Reading a cache line that another core has written is slow, so shared counters are read only if necessary.
        visited_slices = Variable(0)
        completed_count = Variable(0)
        spin_count = Variable(0)
        with emit_while(lambda: (visited_slices.value < thread_count) & (completed_count.value < item_count.value)):
            owner = (thread_index + visited_slices.value) % thread_count
            claim_counters = Pointer.from_address(job[JobField.CLAIM_COUNTERS], i64)
            claim_counter = claim_counters + owner * job[JobField.CLAIM_STRIDE] + stage_index.value
            start, stop = (
                (item_count.value * boundary + thread_count - 1) // thread_count for boundary in (owner, owner + 1)
            )
            unclaimed_count = Variable(stop - start)
            with emit_if((visited_slices.value > 0) & (unclaimed_count.value > 0)):
                unclaimed_count.value = stop - start - claim_counter.atomic_load()
            with emit_if(unclaimed_count.value > 0):
                executed_count = _drain_slice(job, thread_index, calls, claim_counter, start, stop)
                completed_count.value = completion_counter.atomic_update("add", executed_count) + executed_count
            visited_slices.value += 1
        with emit_while(lambda: (completed_count.value < item_count.value) & _is_active(job)):
            _emit_spin(target, pool, spin_count)
            completed_count.value = completion_counter.atomic_load()
        stage_index.value += 1
        stage_address.value = stage[StageField.NEXT_STAGE]


def _drain_slice(
    job: Pointer, thread_index: Value, calls: Pointer, claim_counter: Pointer, start: Value, stop: Value
) -> Value:
    """Claim and execute items in [start, stop) until none is left. Return how many this thread executed."""
    scratch = job[JobField.SCRATCH] + thread_index * job[JobField.SCRATCH_STRIDE]
    cycle_counters = Pointer.from_address(scratch, i64) + job[JobField.CYCLE_COUNTER_OFFSET]
    is_profiling = job[JobField.CYCLE_COUNTER_OFFSET] > 0
    item_index = Variable(start + claim_counter.atomic_update("add", 1))
    executed_count = Variable(0)
    # The call that contains the item: the offset of its record, and its range of item indices.
    call_offset = Variable(0)
    call_start = Variable(0)
    call_stop = Variable(_count_items(calls))
    with emit_while(lambda: (item_index.value < stop) & _is_active(job)):
        with emit_while(lambda: item_index.value >= call_stop.value):
            call_offset.value += len(CallField)
            call_start.value = call_stop.value
            call_stop.value += _count_items(calls + call_offset.value)
        call = calls + call_offset.value
        with emit_if(is_profiling):
            cycle_counters[call[CallField.CALL_INDEX]] -= read_cycle_counter()
        call_address(call[CallField.FUNCTION], call[CallField.ARGUMENTS], item_index.value - call_start.value, scratch)
        with emit_if(is_profiling):
            cycle_counters[call[CallField.CALL_INDEX]] += read_cycle_counter()
        executed_count.value += 1
        item_index.value = start + claim_counter.atomic_update("add", 1)
    return executed_count.value


def read_cycle_counter() -> Value:
    """Emit a read of the CPU's cycle counter."""
    return call_intrinsic("llvm.readcyclecounter", i64)
