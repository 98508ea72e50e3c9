"""Reads Parquet, Arrow and spreadsheet files with the libraries of the `data` extra."""

import json
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ropewalk.errors import InputError
from ropewalk.finetune.data.diagnostics import DataWarnings
from ropewalk.finetune.data.options import DataOptions
from ropewalk.finetune.data.readers.tables import MAX_HEADER_LINES, build_records, select_header_index

_BATCH_ROW_COUNT = 256
_READ_BUFFER_BYTES = 1 << 20
_ARROW_FILE_MAGIC = b"ARROW1"  # the `datasets` library writes the streaming format, which has none


def _import_reader(module_name: str, path: Path) -> Any:
    try:
        return import_module(module_name)
    except ImportError:
        raise InputError(f"Reading {path} needs {module_name}. Install it: pip install 'ropewalk[data]'") from None


def read_arrow_rows(path: Path, options: DataOptions, warnings: DataWarnings) -> Iterator[tuple[str, Any]]:
    """Yield the rows of a Parquet or Arrow file. A class label becomes its name, if the file has the names."""
    pyarrow = _import_reader("pyarrow", path)
    with path.open("rb") as file:
        try:
            if path.suffix.lower() == ".parquet":
                reader = import_module("pyarrow.parquet").ParquetFile(
                    file, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False
                )
                schema, batches = reader.schema_arrow, reader.iter_batches(_BATCH_ROW_COUNT, use_threads=False)
            elif file.peek(len(_ARROW_FILE_MAGIC)).startswith(_ARROW_FILE_MAGIC):
                reader = pyarrow.ipc.open_file(file)
                schema, batches = reader.schema, map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pyarrow.ipc.open_stream(file)
                schema = batches.schema
            class_names = _read_class_names(schema)
            parts = (
                batch.slice(start, _BATCH_ROW_COUNT)
                for batch in batches
                for start in range(0, len(batch), _BATCH_ROW_COUNT)
            )
            for row_number, row in enumerate(chain.from_iterable(part.to_pylist() for part in parts), 1):
                row.pop("__index_level_0__", None)  # pandas' index
                labels = {key: names.get(row[key]) for key, names in class_names.items() if key in row}
                yield f"{path}, row {row_number}", row | labels
        except (pyarrow.ArrowException, UnicodeError) as error:
            raise InputError(f"Cannot read {path}: {error}") from None


def _read_class_names(schema: Any) -> dict[str, dict[int, str]]:
    """The `datasets` library stores a ClassLabel column as integers, with -1 for no label."""
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {
            key: dict(enumerate(feature["names"]))
            for key, feature in features.items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    return {}


def read_workbook_rows(path: Path, options: DataOptions, warnings: DataWarnings) -> Iterator[tuple[str, Any]]:
    """Yield the rows of each sheet that has the expected columns, or else of the first that is not empty."""
    calamine = _import_reader("python_calamine", path)
    try:
        with path.open("rb") as file, calamine.CalamineWorkbook.from_filelike(file) as workbook:
            sheets = {
                name: workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)
                for name in workbook.sheet_names
            }
    except calamine.CalamineError as error:
        raise InputError(f"Cannot read {path}: {error}.") from None
    headers = {}
    for name, rows in sheets.items():
        leading_rows = [[str(cell).strip() for cell in row] for row in rows[:MAX_HEADER_LINES]]
        if (index := select_header_index(leading_rows, options)) is not None:
            headers[name] = index, options.is_header(leading_rows[index])
    selected = [name for name, (_, is_expected) in headers.items() if is_expected] or list(headers)[:1]
    for name, (header_index, _) in headers.items():
        if name not in selected:
            warnings.add("Ignored a sheet with other columns", f"{path}, sheet {name}")
            continue
        if any(cell != "" for row in sheets[name][:header_index] for cell in row):
            warnings.add("Ignored the rows above the header", f"{path}, sheet {name}")
        numbered_rows = islice(enumerate(sheets[name], 1), header_index, None)
        cells = ((f"{path}, sheet {name}, row {number}", [*map(_format_cell, row)]) for number, row in numbered_rows)
        yield from build_records(cells, options, warnings)


def _format_cell(cell: Any) -> str:
    """Return the text that a CSV export would have. A workbook stores every number as a float."""
    if isinstance(cell, bool):
        return str(cell).lower()
    return f"{cell:.15g}" if isinstance(cell, float) else str(cell)
