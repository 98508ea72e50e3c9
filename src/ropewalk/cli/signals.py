"""Exit on a signal. The stack unwinds, which removes temporary files and saves training; threads are not joined."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from ropewalk.errors import Error

_EXIT_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_RESEND_DELAY_SECONDS = 0.01


class _Terminated(SystemExit):
    """Raised for SIGTERM and SIGHUP. Unlike KeyboardInterrupt, it also ends an interactive chat."""


@contextmanager
def handle_exit_signals() -> Iterator[None]:
    """Make SIGINT, SIGTERM and SIGHUP unwind the `with` body and exit with status 128 + the signal number."""
    received_signal = 0

    def raise_exit_exception(signal_number: int, _frame: object) -> NoReturn:
        nonlocal received_signal
        received_signal = signal_number
        raise KeyboardInterrupt if signal_number == signal.SIGINT else _Terminated

    def handle_unraisable(unraisable: Any) -> None:
        if isinstance(unraisable.exc_value, KeyboardInterrupt | _Terminated):  # raised in a finalizer, so it was lost
            threading.Timer(_RESEND_DELAY_SECONDS, os.kill, [os.getpid(), received_signal]).start()
        else:
            sys.__unraisablehook__(unraisable)

    sys.unraisablehook = handle_unraisable
    for signal_number in _EXIT_SIGNALS:
        if signal.getsignal(signal_number) != signal.SIG_IGN:  # signals that `nohup` or `&` ignored stay ignored
            signal.signal(signal_number, raise_exit_exception)
    try:
        yield
    except KeyboardInterrupt:
        exit_immediately(128 + signal.SIGINT)
    except _Terminated:
        exit_immediately(128 + received_signal)
    except Exception as error:
        # An extension module that is interrupted during its import raises ImportError instead.
        if received_signal and not isinstance(error, Error | OSError):
            exit_immediately(128 + received_signal)
        raise
    finally:
        for signal_number in _EXIT_SIGNALS:
            if signal.getsignal(signal_number) is raise_exit_exception:
                signal.signal(signal_number, signal.SIG_DFL)  # only interpreter shutdown remains


def exit_immediately(status: int) -> NoReturn:
    """Flush the output and exit with `status`, without joining download, compilation or tokenizer threads."""
    try:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):
                stream.flush()
    finally:
        os._exit(status)
