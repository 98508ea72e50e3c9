"""The progress of a job over rows: a bar in a terminal, and otherwise a line every ten seconds."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from ropewalk.cli.terminal import print_stderr

_LOG_INTERVAL_SECONDS = 10.0

type RowCallback = Callable[[int, int, str], None]  # (completed rows, total rows, status text)


@contextmanager
def show_row_progress() -> Iterator[RowCallback]:
    """Yield a callback that reports progress on stderr."""
    next_log_time = time.monotonic() + _LOG_INTERVAL_SECONDS

    def log_progress(completed: int, total: int, status: str) -> None:
        nonlocal next_log_time
        if time.monotonic() >= next_log_time:
            next_log_time = time.monotonic() + _LOG_INTERVAL_SECONDS
            print_stderr(f"Row {completed:,} of {total:,}{status and ': '}{status}")

    if not sys.stderr.isatty():
        yield log_progress
        return

    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = "Row", MofNCompleteColumn(), BarColumn(), "{task.description}", TimeRemainingColumn(), "left"
    progress_bar = Progress(
        *columns, console=Console(stderr=True), transient=True, refresh_per_second=2, speed_estimate_period=600
    )

    def update_bar(completed: int, total: int, status: str) -> None:
        if not progress_bar.tasks:  # started lazily, because a download has its own bar
            exit_stack.enter_context(progress_bar).add_task(status, total=total, completed=completed)
        progress_bar.update(progress_bar.task_ids[0], completed=completed, description=status)

    with ExitStack() as exit_stack:
        yield update_bar
