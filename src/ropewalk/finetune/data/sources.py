"""Reads data from files, directories, hub datasets and Python objects, one row at a time."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ropewalk.errors import InputError
from ropewalk.finetune.data.diagnostics import DataWarnings
from ropewalk.finetune.data.options import DataOptions
from ropewalk.finetune.data.readers import is_data_file, read_values
from ropewalk.formats.stores.datasets import download_dataset, select_split_files
from ropewalk.validation import validate_path

DataSource = str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | Iterable[Mapping[str, Any]]

TRAINING_SPLITS = ("train",)
VALIDATION_SPLITS = ("validation", "valid", "val", "dev", "test")

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Row(NamedTuple):
    location: str  # such as "chats.jsonl, line 3"
    columns: Mapping[str, Any]  # as in the file, except that the `text` of a text file may be a `TextChunks`
    base_directory: Path  # of relative image paths


def resolve_data(
    data: DataSource, name: str = "data", default_splits: Sequence[str] = TRAINING_SPLITS
) -> list[Path] | Iterable[Mapping[str, Any]]:
    """Return the files that `data` names, downloading a hub dataset, or else its records.

    A directory or a dataset that has splits contributes the first of `default_splits` that it has, unless its name
    ends in `:SPLIT`. `name` is the parameter's name in error messages.
    """
    if isinstance(data, str | os.PathLike):
        data = [data]
    if hasattr(data, "iterrows"):  # iterating over a pandas DataFrame yields its column names
        return data.to_dict("records")  # type: ignore[union-attr]
    if not isinstance(data, Iterable) or isinstance(data, Mapping | bytes):
        raise InputError(f"{name} must be a path, a list of paths or a list of records, not {type(data).__name__}.")
    if isinstance(data, list | tuple) and all(isinstance(item, str | os.PathLike) for item in data):
        return [path for source in data for path in _list_files(source, name, default_splits)]
    return data  # type: ignore[return-value]


def read_rows(data: DataSource, options: DataOptions, warnings: DataWarnings, name: str = "data") -> Iterator[Row]:
    """Yield the rows of `data` in order. Raises `InputError`, with the location, if a file is malformed."""
    for index, source in enumerate(resolve_data(data, name)):
        is_file = isinstance(source, Path)
        base_directory = source.parent if isinstance(source, Path) else Path()
        values = read_values(source, options, warnings) if isinstance(source, Path) else [(f"{name}[{index}]", source)]
        for location, value in values:
            if not isinstance(value, Mapping):
                expected = "a JSON object" if is_file else "a dictionary"
                raise InputError(f"{location}: A record must be {expected}, not {type(value).__name__}.")
            yield Row(location, value, base_directory)


def _list_files(source: str | os.PathLike[str], name: str, default_splits: Sequence[str]) -> list[Path]:
    path = validate_path(name, source)
    stem, _, split = os.fspath(source).rpartition(":")
    if path.exists() or not stem:
        stem, split = os.fspath(source), ""
    directory = validate_path(name, stem)
    if directory.is_dir():
        files = sorted(file.relative_to(directory).as_posix() for file in directory.rglob("*") if file.is_file())
        data_files = list(filter(is_data_file, files))
        return [directory / file for file in select_split_files(stem, data_files, split, default_splits)]
    if not path.exists() and _HUB_NAME.fullmatch(stem) and not is_data_file(stem) and not directory.parent.exists():
        return download_dataset(stem, split, default_splits, is_data_file)
    return [path]
