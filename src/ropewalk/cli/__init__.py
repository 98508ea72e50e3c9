"""The `ropewalk` command: argument parsing, terminal output and progress reporting.

Imports dominate the time to the first token, so these modules import slow dependencies inside functions.
"""

import os
import sys
from typing import NoReturn

from ropewalk.cli.signals import handle_exit_signals
from ropewalk.cli.terminal import prepare_streams, print_stderr
from ropewalk.errors import Error


def main() -> NoReturn:
    """Run the command in `sys.argv`, print any error to stderr, and exit with the command's status."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's threads are unused, and would spin against ours
    prepare_streams()
    try:
        with handle_exit_signals():
            from ropewalk.cli.app import dispatch_command

            exit_status = dispatch_command()
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        print_stderr(f"error: {_format_error(error)}")
        exit_status = 1
    sys.exit(exit_status)


def _format_error(error: Exception) -> str:
    if isinstance(error, Error | OSError):
        return str(error)
    if isinstance(error, MemoryError):
        return "Out of memory."
    return f"{error!r}\nThis is a bug in ropewalk. Set PYTHONDEVMODE=1 to see the traceback."
