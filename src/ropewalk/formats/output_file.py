"""Decides whether a command may write an output file, and locks it against a concurrent run."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ropewalk.errors import Error
from ropewalk.formats.atomic_write import (
    StrPath,
    build_write_error,
    get_sibling_prefix,
    remove_partial_files,
    resolve_path,
)
from ropewalk.formats.checkpoint import Checkpoint
from ropewalk.formats.gguf_reader import SHARD_SUFFIX
from ropewalk.validation import validate_path

_FORMAT_SUFFIXES = frozenset(
    {".gguf", ".safetensors", ".pt", ".pth", ".ckpt", ".onnx", ".h5", ".npy", ".npz", ".pkl", ".zip", ".gz", ".tar"}
    | {".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow", ".xlsx", ".txt", ".md", ".jinja", ".py"}
)


@contextmanager
def reserve_output(
    out: StrPath,
    *inputs: Checkpoint | StrPath,
    overwrite: bool,
    is_earlier_output: Callable[[Path], bool] = lambda _: False,
    suffixes: Sequence[str] = (".gguf",),
) -> Iterator[Path]:
    """Yield `out` as a Path, and hold a lock on it so that a second run is refused. Enter it before any slow work.

    Args:
        out: The output file. The caller writes it with `write_atomically`.
        inputs: The models and files that the operation reads. They are never replaced.
        overwrite: Allows replacing any other file.
        is_earlier_output: Returns whether an existing file is this operation's output for the same source, which may
            be replaced without `overwrite`. A ropewalk Error from it counts as False.
        suffixes: The extensions of the formats that the caller writes. That of another known format is an error.

    Raises:
        InputError: If `out` may not or cannot be written, or another run has reserved it.
    """
    check_writable(out, *inputs)
    path = Path(out).expanduser()
    if path.suffix.lower() in _FORMAT_SUFFIXES.difference(suffixes):
        raise build_write_error(out, f"{path.suffix} is the extension of another format. Use {' or '.join(suffixes)}")
    with _lock_output(out):
        if not overwrite and path.exists() and path.stat().st_size and not _test_file(is_earlier_output, path):
            raise build_write_error(
                out,
                "it exists, and is not an earlier output of this command from the same source. "
                "Choose another path, or pass overwrite=True (--overwrite)",
            )
        remove_partial_files(out, min_age_seconds=0)  # with the lock held, their writer cannot be running
        yield path


def check_writable(out: StrPath, *inputs: Checkpoint | StrPath) -> None:
    """Raise InputError if `out` cannot be written or would overwrite one of `inputs`."""
    target = resolve_path(validate_path("out", out))
    try:
        if target.is_dir() or os.fspath(out).endswith(("/", os.sep)):
            raise build_write_error(out, "it is a directory. Pass a file path")
        if target.exists() and not target.is_file():
            raise build_write_error(out, "it is not a regular file")
        check_not_input(out, *inputs)
        if target.exists() and not os.access(target, os.W_OK):
            raise build_write_error(out, "it is read-only")
        if not target.parent.is_dir():
            raise build_write_error(out, f"the directory {target.parent} does not exist")
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as error:
        raise build_write_error(out, error.strerror or str(error)) from error


def check_not_input(out: StrPath, *inputs: Checkpoint | StrPath) -> None:
    """Raise InputError if `out` is one of the files of `inputs`, or a link to one."""
    target = resolve_path(validate_path("out", out))
    for source in inputs:
        path = source.path if isinstance(source, Checkpoint) else validate_path("A model or an adapter", source)
        if _overwrites_source(path, target):
            name = source.name if isinstance(source, Checkpoint) else path
            raise build_write_error(
                out, f"that would overwrite the input {name}, or one of its files. Choose another path"
            )


@contextmanager
def _lock_output(out: StrPath) -> Iterator[None]:
    """The operating system releases the lock of a killed process, so a lock file that remains blocks nothing."""
    from filelock import FileLock, Timeout

    target = resolve_path(out)
    lock_path = target.with_name(f".{get_sibling_prefix(target)}.lock")
    with ExitStack() as exit_stack:
        try:
            exit_stack.enter_context(FileLock(lock_path, blocking=False))
            lock_path.stat()  # fails if the previous holder unlinked the file after this process opened it
        except (Timeout, FileNotFoundError):
            raise build_write_error(out, "another run is writing it. Wait for that, or choose another path") from None
        except OSError as error:
            raise build_write_error(out, f"{lock_path.name} cannot be locked ({error.strerror})") from error
        try:
            yield
        finally:
            with suppress(OSError):  # Windows cannot unlink an open file
                lock_path.unlink()


def _test_file(predicate: Callable[[Path], bool], path: Path) -> bool:
    try:
        return predicate(path)
    except Error:
        return False


def _overwrites_source(source: Path, target: Path) -> bool:
    """Return whether `target` is one of the files of the model or adapter at `source`.

    A directory includes every file in it or linked from it, except GGUF files, since conversions are often kept there.
    """
    if source.is_dir():
        if target.parent == resolve_path(source) and target.suffix != ".gguf":
            return True
        files = [file for file in source.iterdir() if file.suffix != ".gguf"]
    elif SHARD_SUFFIX.search(source.name) and source.exists():
        stem = SHARD_SUFFIX.sub("", source.name)
        files = [file for file in source.parent.iterdir() if SHARD_SUFFIX.subn("", file.name) == (stem, 1)]
    else:
        files = [source]
    return target.exists() and any(file.exists() and file.samefile(target) for file in files)
