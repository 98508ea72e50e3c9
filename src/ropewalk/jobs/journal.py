"""The results of a batch job so far, in a file that survives a kill.

Line 1 is a JSON header with the format version and the job's fingerprint. Each later line is one row's result, as JSON.
"""

import json
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from ropewalk.errors import InputError
from ropewalk.formats.atomic_write import build_write_error, write_atomically

FORMAT_VERSION = 1
_SYNC_INTERVAL_SECONDS = 10


class Journal:
    """Appends results in row order. `row_count` is the number that it holds."""

    def __init__(self, file: IO[bytes], start_offset: int) -> None:
        self._file = file
        self._start_offset = start_offset
        self._sync_time = time.monotonic()
        self.row_count = 0
        end_offset = start_offset
        for _ in self.read_results():
            self.row_count += 1
            end_offset = file.tell()
        file.truncate(end_offset)
        file.seek(end_offset)

    def read_results(self) -> Iterator[dict[str, Any]]:
        """Yield the results up to the first incomplete line, which a kill or a power failure can leave."""
        self._file.seek(self._start_offset)
        while (line := self._file.readline()).endswith(b"\n"):
            try:
                result = json.loads(line)
            except ValueError:
                return
            yield result

    def append_result(self, result: Mapping[str, Any]) -> None:
        self._file.write(json.dumps(result).encode() + b"\n")
        self._file.flush()
        self.row_count += 1
        if time.monotonic() - self._sync_time > _SYNC_INTERVAL_SECONDS:
            os.fsync(self._file.fileno())
            self._sync_time = time.monotonic()


@contextmanager
def open_journal(path: Path, fingerprint: Mapping[str, Any], resume: bool) -> Iterator[Journal]:
    """Yield a new journal or, with `resume`, the existing one. It is deleted if the block succeeds or it is empty.

    Raise InputError if it exists without `resume`, or belongs to a job with another `fingerprint`.
    """
    header = json.loads(json.dumps({"version": FORMAT_VERSION, "job": fingerprint}))
    if not path.exists():
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(json.dumps(header).encode() + b"\n")
    elif not resume:
        raise InputError(
            f"{path} is the checkpoint of an unfinished job. "
            "Pass resume=True (--resume) to continue it, or delete it to start again."
        )
    journal = None
    is_complete = False
    try:
        with path.open("r+b") as file:
            _validate_header(path, file.readline(), header)
            journal = Journal(file, file.tell())
            yield journal
            is_complete = True
    except OSError as error:
        raise build_write_error(path, error.strerror or str(error)) from error
    finally:
        if is_complete or (journal and not journal.row_count):
            path.unlink()


def _validate_header(path: Path, line: bytes, expected: Mapping[str, Any]) -> None:
    try:
        header = json.loads(line)
        job = dict(header["job"]) if header["version"] == FORMAT_VERSION else None
    except (ValueError, KeyError, TypeError):
        job = None
    if job is None:
        raise InputError(
            f"{path} is not a batch checkpoint of format version {FORMAT_VERSION}. Delete it to start again."
        )
    if changed := sorted(name for name in job | expected["job"] if job.get(name) != expected["job"].get(name)):
        raise InputError(
            f"{path} belongs to a job with other values of: {', '.join(changed)}. "
            "Restore them to resume it, or delete it to start again."
        )
