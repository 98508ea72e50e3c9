"""Reads a data file as a stream of (location, value) pairs. The file's extension selects the reader."""

import zlib
from collections.abc import Callable, Iterator
from lzma import LZMAError
from pathlib import Path, PurePath
from typing import Any

from ropewalk.errors import InputError
from ropewalk.finetune.data.diagnostics import DataWarnings
from ropewalk.finetune.data.options import DataOptions
from ropewalk.finetune.data.readers.binary import read_arrow_rows, read_workbook_rows
from ropewalk.finetune.data.readers.documents import read_text_values
from ropewalk.finetune.data.readers.json_values import read_json_values
from ropewalk.finetune.data.readers.tables import read_delimited_rows
from ropewalk.finetune.data.readers.text_file import DECOMPRESSORS, TextFile, get_format_suffix

type Values = Iterator[tuple[str, Any]]

_TEXT_READERS: dict[str, Callable[[TextFile, DataOptions, DataWarnings], Values]] = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), read_json_values),
    **dict.fromkeys((".csv", ".tsv"), read_delimited_rows),
    **dict.fromkeys((".txt", ".md", ".rst"), read_text_values),
}
_BINARY_READERS: dict[str, Callable[[Path, DataOptions, DataWarnings], Values]] = {
    **dict.fromkeys((".parquet", ".arrow", ".feather"), read_arrow_rows),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), read_workbook_rows),
}
_UNSUPPORTED_SUFFIXES = {".yaml", ".yml", ".toml", ".xml", ".json5", ".pkl", ".pickle", ".npy", ".npz", ".pt", ".db"}
_UNSUPPORTED_SUFFIXES |= {".sqlite", ".zip", ".tar", ".tgz", ".zst", ".7z", ".pdf", ".doc", ".docx", ".odt", ".rtf"}
_METADATA_STEMS = {"readme", "license", "dataset_info", "dataset_infos", "dataset_dict", "state"}


def is_data_file(relative_path: str) -> bool:
    """Return whether a file in a directory or in a hub dataset holds data."""
    path = PurePath(relative_path)
    is_metadata = path.stem.lower() in _METADATA_STEMS or any(part.startswith((".", "~$")) for part in path.parts)
    return get_format_suffix(path) in _TEXT_READERS | _BINARY_READERS and not is_metadata


def read_values(path: Path, options: DataOptions, warnings: DataWarnings) -> Values:
    """Yield (location, value) pairs. Raises `InputError` if the file is unreadable or malformed."""
    suffix = get_format_suffix(path)
    is_compressed = path.suffix.lower() in DECOMPRESSORS
    if suffix in _UNSUPPORTED_SUFFIXES or (is_compressed and suffix in _BINARY_READERS):
        raise InputError(
            f"{path} is a {'compressed ' * is_compressed}{suffix[1:].upper()} file, which cannot be read as data. "
            "Save it as JSONL, JSON, CSV, TSV, Parquet, Arrow, xlsx or text."
        )
    try:
        if suffix in _BINARY_READERS:
            yield from _BINARY_READERS[suffix](path, options, warnings)
        else:
            with path.open("rb") as file:
                text_file = TextFile(path, file, options.encoding)
                yield from _TEXT_READERS.get(suffix, read_text_values)(text_file, options, warnings)
    except (OSError, EOFError, zlib.error, LZMAError) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
