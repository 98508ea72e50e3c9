"""Writes a stream of rows as JSONL, CSV or Parquet."""

import base64
import csv
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.util import find_spec
from itertools import batched
from pathlib import Path
from typing import Any

from ropewalk.errors import InputError
from ropewalk.formats.atomic_write import write_atomically

SUFFIXES = (".jsonl", ".csv", ".parquet")
_ROW_GROUP_SIZE = 2048
_FORMULA_START = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")

type RowFactory = Callable[[], Iterable[Mapping[str, Any]]]


def validate_table_path(path: Path) -> None:
    """Raise InputError unless the extension of `path` names a format that can be written."""
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"out must end in {', '.join(SUFFIXES[:-1])} or {SUFFIXES[-1]}, but it is {path.name!r}.")
    if path.suffix.lower() == ".parquet" and find_spec("pyarrow") is None:
        raise InputError('Writing Parquet needs pyarrow. In ropewalk\'s directory, run: pip install ".[data]"')


def write_table(path: Path, column_names: Sequence[str], read_rows: RowFactory) -> None:
    """Write the rows atomically. `read_rows` may be called several times, so that none need stay in memory."""
    write_rows = {".jsonl": _write_jsonl, ".csv": _write_csv, ".parquet": _write_parquet}[path.suffix.lower()]
    with write_atomically(path) as temporary_path:
        write_rows(temporary_path, column_names, read_rows)


def format_json(value: Any) -> str:
    """Return strict JSON: NaN is null, bytes are base64, and any other foreign value is its text."""

    def convert_value(item: Any) -> Any:
        if isinstance(item, Mapping):
            return {str(key): convert_value(child) for key, child in item.items()}
        if isinstance(item, list | tuple):
            return [convert_value(child) for child in item]
        if isinstance(item, bytes):
            return base64.b64encode(item).decode()
        if hasattr(item, "tolist"):  # NumPy's arrays and scalars
            return convert_value(item.tolist())
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(convert_value(value), ensure_ascii=False, default=str)


def _write_jsonl(path: Path, _: Sequence[str], read_rows: RowFactory) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        file.writelines(format_json(row) + "\n" for row in read_rows())


def _format_text(value: Any) -> str | None:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    text = format_json(value) if isinstance(value, Mapping | list | tuple | bytes | bool) else str(value)
    return text.encode(errors="backslashreplace").decode()  # UTF-8 has no lone surrogates


def _format_cell(value: Any) -> str:
    """A spreadsheet would evaluate text that starts like a formula, unless an apostrophe precedes it."""
    text = _format_text(value) or ""
    return f"'{text}" if _FORMULA_START.match(text) and not _NUMBER.fullmatch(text) else text


def _write_csv(path: Path, column_names: Sequence[str], read_rows: RowFactory) -> None:
    # Excel reads a file without a byte order mark in a legacy encoding.
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(_format_cell, column_names))
        writer.writerows([_format_cell(row.get(name)) for name in column_names] for row in read_rows())


def _write_parquet(path: Path, column_names: Sequence[str], read_rows: RowFactory) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    # A column's type must fit all row groups. One that has no common type, or an empty struct, is stored as text.
    fields = {name: pa.field(name, pa.null()) for name in column_names}
    text_columns: set[str] = set()
    for is_final in (False, True):  # the second pass finds values that do not fit a type that later rows promoted
        for rows in batched(read_rows(), _ROW_GROUP_SIZE):
            for name in fields.keys() - text_columns:
                try:
                    array = pa.array([row.get(name) for row in rows], fields[name].type if is_final else None)
                    schemas = [pa.schema([fields[name]]), pa.schema([pa.field(name, array.type)])]
                    fields[name] = pa.unify_schemas(schemas, promote_options="permissive").field(0)
                except (pa.ArrowException, OverflowError, UnicodeEncodeError):
                    text_columns.add(name)
    text_columns |= {name for name, field in fields.items() if field.type == pa.null() or "struct<>" in str(field.type)}
    schema = pa.schema(pa.field(name, pa.string()) if name in text_columns else field for name, field in fields.items())
    with parquet.ParquetWriter(path, schema) as writer:
        for rows in batched(read_rows(), _ROW_GROUP_SIZE):
            columns = {name: [row.get(name) for row in rows] for name in column_names}
            columns |= {name: [*map(_format_text, columns[name])] for name in text_columns}
            writer.write_table(pa.table(columns, schema))
