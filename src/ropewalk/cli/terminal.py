"""Text I/O on the standard streams. Control characters from a model or its files are escaped for terminals."""

import codecs
import io
import os
import select
import sys
import time
from contextlib import suppress
from typing import BinaryIO

from ropewalk.errors import InputError

_MAX_TEXT_BYTES = 16 << 20  # several million tokens
# Every escape sequence starts with a C0, DEL or C1 control character. A carriage return could overwrite a line.
_CONTROL_CODES = [code for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\t\n"]
_CONTROL_ESCAPES = {code: f"\\x{code:02x}" for code in _CONTROL_CODES} | {ord("\r"): ""}


def prepare_streams() -> None:
    """Ensure that all three standard streams exist, and that stdout replaces characters it cannot encode."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # closed by the parent process
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        # For a file or a pipe, Windows defaults to CRLF and to a legacy code page that lacks most characters.
        sys.stdout.reconfigure(encoding="utf-8" if sys.platform == "win32" else None, errors="replace", newline="")


def write_stdout(text: str) -> None:
    """Write `text` to stdout and flush. Control characters are escaped only if stdout is a terminal."""
    try:
        print(text.translate(_CONTROL_ESCAPES) if sys.stdout.isatty() else text, end="", flush=True)
    except OSError:
        # Otherwise Python retries the flush at exit and prints a second error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def print_stderr(line: str) -> None:
    """Print `line` and a newline to stderr, with control characters escaped."""
    print(line.translate(_CONTROL_ESCAPES), file=sys.stderr, flush=True)


def write_dim_stderr(text: str) -> None:
    """Write `text` to stderr without a newline, with control characters escaped. A terminal shows it dimmed."""
    import click

    click.secho(text.translate(_CONTROL_ESCAPES), nl=False, err=True, dim=True)


def wait_for_stdin(timeout: float) -> bool:
    """Return whether stdin has data or reaches EOF within `timeout` seconds."""
    if sys.platform == "win32":  # `select` accepts only sockets on Windows
        import _winapi
        import msvcrt

        deadline = time.monotonic() + timeout
        with suppress(OSError):  # the pipe is closed, or stdin is a file
            while not _winapi.PeekNamedPipe(msvcrt.get_osfhandle(sys.stdin.fileno()))[0]:
                if time.monotonic() >= deadline:
                    return False
                time.sleep(0.01)
        return True
    return bool(select.select([sys.stdin], [], [], max(0, timeout))[0])


def read_stdin() -> str:
    """Return stdin without its final newline, so that `echo text |` and the argument `text` give the same prompt."""
    return _read_text(sys.stdin.buffer, "Standard input").removesuffix("\n")


def read_text_file(path: str | os.PathLike[str]) -> str:
    """Return the text of a file or pipe that an argument names. Raise InputError if it is too large or is not text."""
    with open(path, "rb") as file:
        return _read_text(file, os.fspath(path))


def _read_text(file: BinaryIO, source_name: str) -> str:
    data = file.read(_MAX_TEXT_BYTES + 1)
    if len(data) > _MAX_TEXT_BYTES:
        raise InputError(f"{source_name} is larger than {_MAX_TEXT_BYTES >> 20} MiB. Use a part of it.")
    return decode_text(data, source_name)


def decode_text(data: bytes, source_name: str) -> str:
    """Decode `data` as UTF-8, or as UTF-16 if it has that BOM. Remove the BOM and convert CRLF to LF.

    Raise InputError, which mentions `source_name`, if the encoding is invalid.
    """
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
    try:
        return data.decode(encoding).removeprefix("\ufeff").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise InputError(
            f"{source_name} is not {encoding.upper()} text: byte {error.start} is {data[error.start]:#04x}."
        ) from error
