"""Reads a text file as one document, unless its first lines show that it holds records."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ropewalk.finetune.data.diagnostics import DataWarnings
from ropewalk.finetune.data.options import DataOptions
from ropewalk.finetune.data.readers.json_values import SEPARATOR_PATTERN, read_json_values
from ropewalk.finetune.data.readers.tables import MAX_HEADER_LINES, read_delimited_rows, split_header
from ropewalk.finetune.data.readers.text_file import TextFile

_JSON_START = re.compile(SEPARATOR_PATTERN.pattern + r'(\[\s*)?\{\s*"')
_COLUMN_NAMES = re.compile(r'"?\w+"?([,;\t])"?\w+"?(\1"?\w+"?)*')


@dataclass(frozen=True)
class TextChunks:
    """A long text in consecutive chunks. They must be consumed before the next row is read."""

    chunks: Iterator[str]

    def __str__(self) -> str:
        return "".join(self.chunks)


def read_text_values(file: TextFile, options: DataOptions, warnings: DataWarnings) -> Iterator[tuple[str, Any]]:
    """Yield the file's records if it is JSON or a table, and otherwise its text without surrounding whitespace."""
    start = file.peek_block()
    if _JSON_START.match(start):
        yield from read_json_values(file, options, warnings)
    elif _is_table(start.split("\n")[:MAX_HEADER_LINES], options):
        yield from read_delimited_rows(file, options, warnings)
    else:
        first_block = file.read_block().lstrip()
        text = TextChunks(_iterate_chunks(first_block, file)) if file.peek_block() else first_block.rstrip()
        yield file.format_location(1), {"text": text}


def _is_table(lines: list[str], options: DataOptions) -> bool:
    rows = (split_header(line, delimiter) for line in lines for delimiter in ",;\t")
    if any(len(row) > 1 and options.is_header(row) and max(map(len, row)) < 40 and " " not in row[0] for row in rows):
        return True
    first_line, *other_lines = [line for line in lines if line.strip()] or [""]
    header = _COLUMN_NAMES.fullmatch(first_line.strip())
    return bool(header and other_lines and other_lines[0].count(header[1]) >= first_line.count(header[1]))


def _iterate_chunks(chunk: str, file: TextFile) -> Iterator[str]:
    while block := file.read_block():
        yield chunk
        chunk = block
    yield chunk.rstrip()
