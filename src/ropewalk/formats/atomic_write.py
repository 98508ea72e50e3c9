"""Atomic file replacement: a failed or interrupted write never destroys data."""

import glob
import os
import shutil
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ropewalk.errors import InputError

StrPath = str | os.PathLike[str]

_MAX_PREFIX_LENGTH = 48
_STALE_SECONDS = 600  # a running writer modifies its temporary file far more often


@contextmanager
def write_atomically(path: StrPath) -> Iterator[Path]:
    """Yield the path of an empty temporary file, which replaces `path` if the `with` body succeeds.

    On failure the temporary file is removed and `path` is unchanged. An OSError is raised as InputError.
    """
    target = resolve_path(path)
    remove_partial_files(target, _STALE_SECONDS)
    temporary_path = target.with_name(f"{get_sibling_prefix(target)}.{uuid.uuid4().hex[:8]}.partial")
    try:
        temporary_path.touch(exist_ok=False)  # unlike tempfile, this applies the umask
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        with suppress(OSError):  # keep the permissions, if the target exists and the file system has them
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)
    except OSError as error:
        raise build_write_error(path, error.strerror or str(error)) from error
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def remove_partial_files(path: StrPath, min_age_seconds: float) -> None:
    """Delete the temporary files that killed writers of `path` left, unless modified in the last `min_age_seconds`."""
    target = resolve_path(path)
    pattern = f"{glob.escape(get_sibling_prefix(target))}.{'[0-9a-f]' * 8}.partial"
    for partial_path in target.parent.glob(pattern):
        with suppress(OSError):
            if not min_age_seconds or time.time() - partial_path.stat().st_mtime > min_age_seconds:
                partial_path.unlink()


def get_sibling_prefix(target: Path) -> str:
    """Return a prefix that identifies `target`, and is short enough to extend within a file name's length limit."""
    if len(target.name) <= _MAX_PREFIX_LENGTH:
        return target.name
    return f"{target.name[: _MAX_PREFIX_LENGTH - 9]}-{zlib.crc32(os.fsencode(target.name)):08x}"


def resolve_path(path: StrPath) -> Path:
    """Return the absolute path with `~` and symbolic links resolved."""
    return Path(os.path.realpath(os.path.expanduser(path)))


def build_write_error(path: StrPath, reason: str) -> InputError:
    """Return an error that reports why `path` cannot be written."""
    return InputError(f"Cannot write {os.fspath(path)}: {reason}.")
