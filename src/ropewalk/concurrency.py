"""Fork safety and background threads.

The child of `os.fork` has one thread, and inherits every lock in the state in which the other threads left it.
"""

from __future__ import annotations

import importlib  # noqa: F401  # registers importlib._bootstrap in sys.modules, which _discard_partial_imports reads
import os
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

INTERRUPT_POLL_SECONDS = 0.2  # on Windows, a blocked thread receives Ctrl-C only when its wait times out

# `os.fork` waits for this lock. It is held during operations that a child could neither finish nor restart: a call
# into LLVM, or the import of NumPy.
fork_lock = threading.RLock()
_fork_safe_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def create_fork_safe_lock() -> threading.RLock:
    """Return a lock that is released in a forked child. Its state must always be consistent, or be rebuilt there."""
    lock = threading.RLock()
    _fork_safe_locks.add(lock)
    return lock


def register_after_fork(callback: Callable[[], object]) -> None:
    """Call `callback` in the child after each fork. Does nothing on a platform without fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=callback)


def start_background_thread[Result](work: Callable[[], Result], outcome: Future[Result]) -> threading.Thread:
    """Run `work` on a new thread, store its result or exception in `outcome`, and return the thread.

    Unlike an executor's, the thread can start after the main thread has exited. It is not a daemon, because
    interpreter shutdown would otherwise unload LLVM and the tokenizers while it uses them.
    """

    def run_work() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

    thread = threading.Thread(target=run_work, name="ropewalk-background", daemon=False)
    thread.start()
    return thread


def run_interruptibly[Result](work: Callable[[], Result], cancel: Callable[[], None]) -> Result:
    """Return the result of `work`, a long native call that would block the main thread's Ctrl-C handler.

    On an interrupt, call `cancel` and wait for `work` to return, so that it never outlives this call.
    """
    if threading.current_thread() is not threading.main_thread() or not threading.main_thread().is_alive():
        return work()
    outcome: Future[Result] = Future()
    try:
        start_background_thread(work, outcome)
        while not wait([outcome], INTERRUPT_POLL_SECONDS).done:
            pass
        return outcome.result()
    finally:
        while not outcome.done():
            with suppress(KeyboardInterrupt):  # a second Ctrl-C
                if not outcome.cancel():
                    cancel()
                    wait([outcome])


def _reset_locks() -> None:
    for lock in list(_fork_safe_locks):
        if lock.acquire(blocking=False):  # unlocked, or held by the forking thread
            lock.release()
        else:
            lock._at_fork_reinit()  # as `logging` resets its locks


def _discard_partial_imports() -> None:
    """Forget imports begun by other threads, on which the child would deadlock. Lazy imports occur in any call."""
    module_locks = sys.modules["importlib._bootstrap"]._module_locks
    for name, reference in list(module_locks.items()):
        if (lock := reference()) and lock.owner not in (None, threading.get_ident()):
            del module_locks[name]
            if getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
                del sys.modules[name]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=fork_lock.acquire, after_in_parent=fork_lock.release, after_in_child=fork_lock.release)
register_after_fork(_reset_locks)
register_after_fork(_discard_partial_imports)
