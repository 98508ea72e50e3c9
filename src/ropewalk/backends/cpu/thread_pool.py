"""The thread pool that runs programs. Workers are Python threads that stay in native code while there is work."""

import atexit
import ctypes
import sys
import threading
import time
from collections.abc import Callable
from functools import cache, partial

import numpy as np

from ropewalk.backends.cpu import dispatch_loop
from ropewalk.backends.cpu.dispatch_loop import PoolField
from ropewalk.backends.cpu.jit import FunctionBody, compile_function
from ropewalk.backends.cpu.memory import allocate_bytes, get_address
from ropewalk.backends.cpu.simd import Target
from ropewalk.concurrency import register_after_fork, run_interruptibly
from ropewalk.errors import Error

MAX_THREADS = 1024
_JOIN_TIMEOUT_SECONDS = 0.5
_NativeFunction = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)  # releases the GIL


def compile_callable(target: Target, name: str, body: FunctionBody) -> Callable[[int, int, int], None]:
    """Compile `body` and return it as a Python callable that releases the GIL. `name` is its cache key."""
    return _NativeFunction(compile_function(target, name, body))


class ThreadPool:
    """Runs one job at a time, on the calling thread and `thread_count - 1` workers."""

    def __init__(self, target: Target, thread_count: int) -> None:
        self._run_leader = compile_callable(target, "leader", lambda pool, *_: dispatch_loop.emit_leader(target, pool))
        self._run_worker = compile_callable(
            target, "worker", lambda pool, thread_index, _: dispatch_loop.emit_worker(target, pool, thread_index)
        )
        self._state = allocate_bytes(8 * PoolField.WORD_COUNT).view(np.int64)
        self._state_address = get_address(self._state)
        self._job_slot = self._state[PoolField.JOB :].data
        self._state[PoolField.THREAD_COUNT] = thread_count
        self._state[PoolField.YIELD_FUNCTION] = _get_yield_address()
        self._job_lock = threading.Lock()
        self._wakeup = threading.Condition()
        self._is_busy = False
        self._is_closed = False
        self._sleeping_count = 0
        self._workers: list[threading.Thread] = []
        _pools.append(self)
        try:
            for index in range(1, thread_count):
                worker = threading.Thread(
                    target=self._run_worker_loop, args=(index,), name=f"ropewalk-worker-{index}", daemon=True
                )
                worker.start()
                self._workers.append(worker)
        except RuntimeError as error:
            self.close()
            raise Error(
                f"The operating system allows only {index} of the {thread_count} threads. Set threads={index} or less."
            ) from error

    def run_job(self, job_address: int, cancel: Callable[[], None] | None = None) -> None:
        """Run the job record at `job_address`. If `cancel` is given, Ctrl-C calls it instead of waiting for the job."""
        with self._job_lock:
            self._job_slot[0] = job_address
            try:
                self._is_busy = True
                if self._sleeping_count:  # a worker increments this before it reads `_is_busy`, so none is missed
                    with self._wakeup:
                        self._wakeup.notify_all()
                if cancel:
                    run_interruptibly(partial(self._run_leader, self._state_address, 0, 0), cancel)
                else:
                    self._run_leader(self._state_address, 0, 0)
            finally:
                self._is_busy = False

    def _run_worker_loop(self, thread_index: int) -> None:
        while True:
            with self._wakeup:
                self._sleeping_count += 1
                self._wakeup.wait_for(lambda: self._is_busy or self._is_closed)
                self._sleeping_count -= 1
            if self._is_closed:
                return
            self._run_worker(self._state_address, thread_index, 0)

    def close(self) -> None:
        """Stop the workers, so that they leave native code before Python frees the memory that they poll."""
        with self._wakeup:
            self._is_closed = True
            self._wakeup.notify_all()
        # A job started by a daemon thread may outlast the timeout; that thread keeps the job's memory alive.
        deadline = time.monotonic() + _JOIN_TIMEOUT_SECONDS
        for worker in self._workers:
            worker.join(deadline - time.monotonic())


def _get_yield_address() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@cache
def get_thread_pool(target: Target, thread_count: int) -> ThreadPool:
    """Return the process-wide pool. Serializing models on one pool is faster than letting several pools spin."""
    return ThreadPool(target, thread_count)


_pools: list[ThreadPool] = []


@atexit.register
def _close_pools() -> None:
    for pool in _pools:
        pool.close()


register_after_fork(get_thread_pool.cache_clear)  # a forked child has none of the workers
register_after_fork(_pools.clear)
