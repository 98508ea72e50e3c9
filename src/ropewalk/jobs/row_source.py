"""A data set that can be read several times, as a job counts its rows, processes them and writes them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ropewalk.errors import InputError
from ropewalk.finetune.data.diagnostics import DataWarnings
from ropewalk.finetune.data.options import DataOptions
from ropewalk.finetune.data.record_formats import normalize_key
from ropewalk.finetune.data.sources import TRAINING_SPLITS, VALIDATION_SPLITS, Row, read_rows, resolve_data
from ropewalk.jobs.rows import read_document

_MAX_COLUMN_COUNT = 16_384  # a spreadsheet's


class RowSource:
    """Reads `data` once, to validate its format. Files are then read again on each iteration."""

    def __init__(self, data: Any, options: DataOptions, prefers_held_out: bool = False) -> None:
        splits = (*VALIDATION_SPLITS, *TRAINING_SPLITS) if prefers_held_out else (*TRAINING_SPLITS, *VALIDATION_SPLITS)
        self._data: list[Any] = list(resolve_data(data, default_splits=splits))
        self._options = options
        self.files = [path for path in self._data if isinstance(path, Path)]
        for path in self.files:
            if path.exists() and not path.is_file():
                raise InputError(f"{path} is not a regular file, but the data is read more than once. Save it first.")
        self.warnings = DataWarnings()
        self.row_count = 0
        column_names: dict[str, None] = {}
        for row in read_rows(self._data, options, self.warnings):
            self.row_count += 1
            column_names |= dict.fromkeys(row.columns)
            if len(column_names) > _MAX_COLUMN_COUNT:
                raise InputError(f"{row.location}: The records have more than {_MAX_COLUMN_COUNT:,} different keys.")
        self.column_names = list(column_names)
        if not self.row_count:
            raise InputError(f"{', '.join(map(str, self.files)) or 'data'} has no records.")
        if absent := options.template_columns - {*map(normalize_key, column_names)}:
            raise InputError(f"A template names the column {min(absent)!r}, but the data has {self.column_names}.")

    def __iter__(self) -> Iterator[Row]:
        return map(read_document, read_rows(self._data, self._options, DataWarnings()))
