"""Decompresses and decodes a text file incrementally."""

import bz2
import codecs
import gzip
import io
import lzma
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import IO, Any

from ropewalk.errors import InputError

DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
MAX_RECORD_CHARACTERS = 1 << 27

_BLOCK_CHARACTERS = 1 << 16
_BOM_ENCODINGS = {  # UTF-32's little-endian mark starts with UTF-16's
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
    (codecs.BOM_UTF8,): "utf-8-sig",
}


def get_format_suffix(path: PurePath) -> str:
    """Return the lowercase extension of `path`, without that of a compression format."""
    return (path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path).suffix.lower()


class TextFile:
    """The text of `file`, with line ends as LF. A byte order mark overrides `encoding`, whose default is UTF-8."""

    def __init__(self, path: Path, file: IO[bytes], encoding: str | None) -> None:
        self.path = path
        stream: Any = DECOMPRESSORS[path.suffix.lower()](file) if path.suffix.lower() in DECOMPRESSORS else file
        start = stream.peek(4)
        self._encoding = next((name for marks, name in _BOM_ENCODINGS.items() if start.startswith(marks)), encoding)
        self._stream = io.TextIOWrapper(stream, self._encoding or "utf-8")
        self._line_count = 0  # of the decoded text
        self._lookahead = ""

    def format_location(self, line_number: int) -> str:
        return f"{self.path}, line {line_number}"

    def peek_block(self) -> str:
        """Return the next block of text without consuming it."""
        self._lookahead = self.read_block()
        return self._lookahead

    def read_block(self) -> str:
        """Return the next block of text, which ends with a line unless that is very long, or "" at the end."""
        if block := self._lookahead:
            self._lookahead = ""
            return block
        lines = []
        size = 0
        try:
            while size < _BLOCK_CHARACTERS and (line := self._stream.readline(_BLOCK_CHARACTERS)):
                lines.append(line)
                size += len(line)
        except UnicodeError as error:
            preceding = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
            raise self._build_encoding_error(len(lines) + preceding.count(b"\n")) from None
        block = "".join(lines)
        if "\0" in block:
            raise self._build_encoding_error(block.count("\n", 0, block.index("\0")))
        self._line_count += block.count("\n")
        return block

    def iterate_lines(self) -> Iterator[str]:
        """Yield the remaining lines, each with its line feed."""
        partial_line = ""
        while block := self.read_block():
            *lines, rest = block.split("\n")
            for line in lines:
                yield f"{partial_line}{line}\n"
                partial_line = ""
            partial_line += rest
            if len(partial_line) > MAX_RECORD_CHARACTERS:
                raise self.build_size_error(self._line_count + 1)
        if partial_line:
            yield partial_line

    def build_size_error(self, line_number: int) -> InputError:
        location = self.format_location(line_number)
        return InputError(f"{location}: This record has over {MAX_RECORD_CHARACTERS:,} characters. Split it.")

    def _build_encoding_error(self, line_offset: int) -> InputError:
        location = self.format_location(self._line_count + line_offset + 1)
        return InputError(
            f"{location}: This is not {self._encoding or 'UTF-8'} text. "
            "If the file is text, pass its encoding (--encoding), such as cp1252 for a file from Excel on Windows."
        )
