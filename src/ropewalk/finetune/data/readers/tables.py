"""Reads CSV and TSV files, and turns the rows of any table into records."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from ropewalk.concurrency import create_fork_safe_lock
from ropewalk.errors import InputError
from ropewalk.finetune.data.diagnostics import DataWarnings, annotate_errors
from ropewalk.finetune.data.options import DataOptions
from ropewalk.finetune.data.readers.text_file import MAX_RECORD_CHARACTERS, TextFile, get_format_suffix
from ropewalk.finetune.data.record_formats import build_unique_dict, normalize_key

MAX_HEADER_LINES = 30  # in which the header must be: a spreadsheet may have titles above it

_DELIMITERS = ",;\t|"
_DELIMITER_LINE = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)  # Excel's declaration
_INDEX_COLUMN = re.compile(r"(Unnamed: \d+)?")  # pandas writes its index without a name, and reads it back with this
_CSV_LIMIT_LOCK = create_fork_safe_lock()


def split_header(line: str, delimiter: str) -> list[str]:
    return [name.strip().strip('"') for name in line.split(delimiter)]


def select_header_index(rows: Sequence[Sequence[str]], options: DataOptions) -> int | None:
    """Return the index of the row that has the expected columns, or else of the first that is not a title."""
    sizes = [sum(map(bool, row)) for row in rows]
    min_size = min(2, max(sizes, default=0)) or 1
    candidates = [index for index, size in enumerate(sizes) if size >= min_size]
    return next((index for index, row in enumerate(rows) if options.is_header(row)), next(iter(candidates), None))


def read_delimited_rows(file: TextFile, options: DataOptions, warnings: DataWarnings) -> Iterator[tuple[str, Any]]:
    """Yield the rows below the header, which determines the delimiter."""
    lines = file.iterate_lines()
    leading_lines = list(islice(lines, MAX_HEADER_LINES))
    delimiters = "\t" + _DELIMITERS if get_format_suffix(file.path) == ".tsv" else _DELIMITERS
    if leading_lines and (declaration := _DELIMITER_LINE.fullmatch(leading_lines[0])):
        delimiters = declaration[1]
        leading_lines[0] = ""

    def select_delimiter(line: str) -> str:
        by_count = sorted(delimiters, key=lambda delimiter: -line.count(delimiter))
        return next((choice for choice in by_count if options.is_header(split_header(line, choice))), by_count[0])

    candidates = [split_header(line, select_delimiter(line)) for line in leading_lines]
    if (header_index := select_header_index(candidates, options)) is None:
        return
    if title_index := next((index + 1 for index in range(header_index) if any(candidates[index])), None):
        warnings.add("Ignored the lines above the header", file.format_location(title_index))
    table_lines = chain(leading_lines[header_index:], lines)
    delimiter = select_delimiter(leading_lines[header_index])
    is_padded = f"{delimiter} " in leading_lines[header_index]
    yield from build_records(_parse_rows(file, table_lines, header_index + 1, delimiter, is_padded), options, warnings)


def build_records(
    rows: Iterator[tuple[str, Sequence[Any]]], options: DataOptions, warnings: DataWarnings
) -> Iterator[tuple[str, Any]]:
    """Yield a dictionary for each (location, cells) pair after the first, which is the header."""
    header_location, header = next(rows)
    names = [str(name).strip() for name in header]
    has_index = bool(_INDEX_COLUMN.fullmatch(names[0]))
    names[0] = "" if has_index else names[0]
    with annotate_errors(header_location):
        build_unique_dict([(normalize_key(name), None) for name in names if name])
    normalized_names = [normalize_key(name) for name in names if name]
    for location, cells in rows:
        filled_cells = [cell for cell in cells if cell != ""]
        is_header = (
            len(filled_cells) == len(normalized_names) and [*map(normalize_key, filled_cells)] == normalized_names
        )
        if not filled_cells or is_header:  # concatenated files repeat the header
            continue
        unnamed = (cell for index, cell in enumerate(cells) if index >= len(names) or (index and not names[index]))
        if any(cell != "" for cell in unnamed):
            raise InputError(f"{location}: A cell has no column name. Name it, or quote text that has the delimiter.")
        if has_index and cells[0] != "" and not str(cells[0]).isdigit():
            warnings.add("Ignored the unnamed first column", location)
        yield location, {name: cell for name, cell in zip(names, [*cells, *[""] * len(names)], strict=False) if name}


def _parse_rows(
    file: TextFile, lines: Iterable[str], line_number: int, delimiter: str, is_padded: bool
) -> Iterator[tuple[str, list[str]]]:
    row_lines: list[str] = []

    def record_lines() -> Iterator[str]:
        for line in lines:
            row_lines.append(line.removeprefix("\ufeff"))
            yield row_lines[-1]

    reader = csv.reader(record_lines(), delimiter=delimiter, skipinitialspace=is_padded, strict=True)
    while True:
        location = file.format_location(line_number)
        try:
            cells = _read_csv_row(reader)
        except csv.Error as error:
            if delimiter != "\t" or len(row_lines) > 1 or "expected after" not in str(error):
                message = f'This row has an unmatched quote ({error}). Inside a quoted cell, write "".'
                raise InputError(f"{location}: {message}") from None
            cells = row_lines[0].split(delimiter)  # many TSV files have no quoting, so a quote is text
        if cells is None:
            return
        if delimiter == "\t" and _has_swallowed_rows(row_lines, len(cells)):
            raise InputError(
                f"{location}: A cell starts with a quote that closes on line {line_number + len(row_lines) - 1}, but "
                'each of these lines looks like a row. If the quote is text, write it as "" in a quoted cell. '
                "If the cell does span these lines, save the file as CSV."
            )
        raw_text = "".join(row_lines)
        yield location, [_trim_cell(cell, raw_text) for cell in cells]
        line_number += len(row_lines)
        row_lines.clear()


def _has_swallowed_rows(lines: Sequence[str], cell_count: int) -> bool:
    """Return whether the lines of one TSV row could also be separate rows, in which the quotes are text."""
    is_row = [line.count("\t") == cell_count - 1 > 0 and not line.startswith("\t") for line in lines]
    return len(lines) > 1 and all(is_row)


def _trim_cell(cell: str, raw_text: str) -> str:
    """Remove the padding of an unquoted cell. Writers do not quote an indent, so that is kept. NaN is no value."""
    trimmed = cell.strip()
    if (trimmed == cell and cell != "NaN") or '"' + cell.replace('"', '""') + '"' in raw_text:
        return cell
    if trimmed == "NaN":
        return ""
    return cell.rstrip() if cell.startswith(("  ", "\t")) and cell == cell.rstrip(" ") else trimmed


def _read_csv_row(reader: Iterator[list[str]]) -> list[str] | None:
    """Return the next row or None. `csv.field_size_limit` is process-wide, so it is raised only during this call."""
    with _CSV_LIMIT_LOCK:
        previous_limit = csv.field_size_limit(MAX_RECORD_CHARACTERS)
        try:
            return next(reader, None)
        finally:
            csv.field_size_limit(previous_limit)
