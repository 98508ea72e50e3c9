"""Reads JSONL, indented or not, or a JSON array, without holding more than one record in memory."""

import json
import re
from collections.abc import Iterator
from typing import Any

from ropewalk.errors import InputError
from ropewalk.finetune.data.diagnostics import DataWarnings
from ropewalk.finetune.data.options import DataOptions
from ropewalk.finetune.data.readers.text_file import MAX_RECORD_CHARACTERS, TextFile
from ropewalk.finetune.data.record_formats import build_unique_dict

# Whitespace, comment lines, Markdown fences, and the byte order marks between concatenated files.
SEPARATOR_PATTERN = re.compile(r"(?:[\s\ufeff]+|(?:#|//|```)[^\n]*)*+")
_MAX_TRUNCATED_TOKEN_LENGTH = 16  # a literal or an escape that the end of the buffer cuts


class _JsonScanner:
    """A cursor that rests at the start of a value or of a punctuation character."""

    def __init__(self, file: TextFile) -> None:
        self._file = file
        self._decoder = json.JSONDecoder(object_pairs_hook=build_unique_dict)
        self._text = ""
        self._offset = 0
        self._line_number = 1
        self._advance_to(0)

    @property
    def location(self) -> str:
        return self._file.format_location(self._line_number)

    @property
    def next_character(self) -> str:
        return self._text[self._offset : self._offset + 1]

    def consume_character(self, character: str) -> bool:
        if is_present := self.next_character == character:
            self._advance_to(self._offset + 1)
        return is_present

    def read_value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._offset)
            except json.JSONDecodeError as error:
                is_at_end = error.pos + _MAX_TRUNCATED_TOKEN_LENGTH > len(self._text)
                if (is_at_end or error.msg.startswith("Unterminated")) and self._extend_buffer():
                    continue
                line_number = self._line_number + self._text.count("\n", self._offset, error.pos)
                reason = f"{error.msg.removesuffix(' at')} at line {line_number}, column {error.colno}"
                raise InputError(f"{self.location}: This record is not valid JSON: {reason}.") from None
            except InputError as error:
                raise InputError(f"{self.location}: {error}") from None
            except (ValueError, RecursionError) as error:
                raise InputError(f"{self.location}: This record cannot be read: {error}") from None
            self._advance_to(end)
            return value

    def _advance_to(self, offset: int) -> None:
        self._line_number += self._text.count("\n", self._offset, offset)
        self._offset = offset
        while True:
            separator = SEPARATOR_PATTERN.match(self._text, self._offset)
            assert separator
            if separator.end() < len(self._text) or not self._extend_buffer():
                break
        self._line_number += self._text.count("\n", self._offset, separator.end())
        self._offset = separator.end()

    def _extend_buffer(self) -> bool:
        """Drop the consumed text and at least double the rest. Return False, and change nothing, at the end."""
        remaining_size = len(self._text) - self._offset
        if remaining_size > MAX_RECORD_CHARACTERS:
            raise self._file.build_size_error(self._line_number)
        blocks = []
        added_size = 0
        while added_size <= remaining_size and (block := self._file.read_block()):
            blocks.append(block)
            added_size += len(block)
        if blocks:
            self._text = "".join([self._text[self._offset :], *blocks])
            self._offset = 0
        return bool(blocks)


def read_json_values(file: TextFile, options: DataOptions, warnings: DataWarnings) -> Iterator[tuple[str, Any]]:
    """Yield consecutive JSON values, the items of one array, or the records inside the file's only object."""
    scanner = _JsonScanner(file)
    is_array = scanner.consume_character("[")
    is_first = not is_array
    while scanner.next_character not in ("", "]"):
        location = scanner.location
        value = scanner.read_value()
        if is_first and not scanner.next_character and isinstance(value, dict):
            yield from _unwrap_records(file, location, value, options, warnings)
        else:
            yield location, value
        is_first = False
        scanner.consume_character(",")
    if scanner.consume_character("]") != is_array or scanner.next_character:
        raise InputError(f"{scanner.location}: Expected one record per line, or one array of records closed by ].")


def _unwrap_records(
    file: TextFile, location: str, root: dict[str, Any], options: DataOptions, warnings: DataWarnings
) -> Iterator[tuple[str, Any]]:
    columns = list(root.values())
    lists = [key for key, value in root.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if columns and all(isinstance(column, dict) and column and all(map(str.isdigit, column)) for column in columns):
        for index in dict.fromkeys(index for column in columns for index in column):  # pandas' default layout
            yield f"{file.path}, index {index}", {key: column.get(index) for key, column in root.items()}
    elif len(lists) == 1 and not options.is_header(root):
        for key in root.keys() - lists:
            warnings.add(f"Ignored the key {key!r} beside the records", location)
        yield from ((f"{file.path}, {lists[0]}[{index}]", value) for index, value in enumerate(root[lists[0]]))
    else:
        yield location, root
