"""Bounded, validated reads from untrusted model files.

Files are never memory-mapped. If a mapped file were truncated, for example by copying over it, the next access to its
pages would kill the process with SIGBUS.
"""

import io
import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ropewalk.errors import ModelFileError, ModelNotFoundError
from ropewalk.formats.checkpoint import ByteArray, StoredTensor
from ropewalk.formats.quant_types import ElementType
from ropewalk.validation import validate_unique_keys

# These limits bound the time and memory that a corrupt count can consume.
MAX_HEADER_BYTES = 100 << 20  # real headers are under 20 MB, and tokenizers under 40 MB
MAX_VALUE_COUNT = 1 << 22  # per header or JSON file; Gemma's tokenizer.json has about half as many
MAX_ENTRY_COUNT = 1 << 16  # tensors or metadata keys per file
MAX_NAME_LENGTH = 256  # of a tensor name or a metadata key


class TensorLocation(NamedTuple):
    """The type and shape of a tensor, and the file offset of its first byte."""

    type: ElementType
    shape: tuple[int, ...]
    offset: int


class ModelFile:
    """One file of a model. Reads raise ModelFileError if its size or modification time has changed since opening."""

    def __init__(self, path: Path) -> None:
        """Raise ModelNotFoundError unless `path` is a regular file."""
        self.path = path
        if not os.path.isfile(path):
            raise ModelNotFoundError(f"{path.name} is missing from {path.parent}, or is not a regular file.")
        self._version = _get_file_version(path.stat())
        self.size = self._version[0]

    def build_error(self, problem: str) -> ModelFileError:
        """Return an error that reports `problem` in this file."""
        return ModelFileError(f"{self.path.name}: {problem}. Download or convert it again.")

    def read_range(self, offset: int, byte_count: int) -> bytes:
        """Return `byte_count` bytes from `offset`, or fewer at the end of the file."""
        return self._read_array(offset, (max(0, min(byte_count, self.size - offset)),)).tobytes()

    def read_bytes(self) -> bytes:
        """Return the entire file. Raise ModelFileError if it exceeds MAX_HEADER_BYTES."""
        if self.size > MAX_HEADER_BYTES:
            raise self.build_error(f"it has {self.size:,} bytes, and the limit for such a file is {MAX_HEADER_BYTES:,}")
        return self.read_range(0, self.size)

    def read_text(self) -> str:
        """Return the file decoded as UTF-8, with an optional BOM and universal newlines, or raise ModelFileError."""
        try:
            return io.TextIOWrapper(io.BytesIO(self.read_bytes()), "utf-8-sig").read()
        except UnicodeDecodeError as error:
            raise self.build_error(f"it is not UTF-8 text ({error.reason} at byte {error.start:,})") from None

    def read_json_object(self, data: bytes | None = None, *, allow_duplicate_keys: bool = False) -> dict[str, Any]:
        """Like `read_json`, but raise ModelFileError unless the value is an object."""
        value = self.read_json(data, allow_duplicate_keys=allow_duplicate_keys)
        if not isinstance(value, dict):
            raise self.build_error("its JSON is not an object")
        return value

    def read_json(self, data: bytes | None = None, *, allow_duplicate_keys: bool = False) -> Any:
        """Parse the file, or `data` read from it, as JSON. Raise ModelFileError if it is invalid or too large.

        A key repeated with a different value is an error. `allow_duplicate_keys` skips that check, which is slow for a
        vocabulary.
        """
        data = self.read_bytes() if data is None else data
        if len(data) > MAX_VALUE_COUNT and sum(map(data.count, b",[{")) > MAX_VALUE_COUNT:
            raise self.build_error(f"its JSON has over {MAX_VALUE_COUNT:,} values")
        try:
            return json.loads(data, object_pairs_hook=None if allow_duplicate_keys else self._build_json_object)
        except (ValueError, RecursionError) as error:
            raise self.build_error(f"its JSON is not valid ({error})") from None

    def check_name(self, name: str, label: str) -> None:
        """Raise ModelFileError, which mentions `label`, if `name` is empty, too long or not printable.

        A corrupt length can turn any bytes into a name, and names reach regular expressions and error messages.
        """
        if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
            raise self.build_error(f"{label} has the unreadable name {name[:24]!r}")

    def check_count(self, count: int, label: str) -> None:
        """Raise ModelFileError if `count` exceeds MAX_ENTRY_COUNT. `label` is the plural noun for the entries."""
        if count > MAX_ENTRY_COUNT:
            raise self.build_error(f"it declares {count:,} {label}, and the limit is {MAX_ENTRY_COUNT:,}")

    def open_tensors(self, locations: Mapping[str, TensorLocation]) -> dict[str, StoredTensor]:
        """Return a lazy tensor per location. Raise ModelFileError if one is invalid, out of bounds or overlapping."""
        spans = sorted(
            (location.offset, self._validate_end_offset(name, location), name) for name, location in locations.items()
        )
        for (_, previous_end, previous_name), (start, _, name) in pairwise(spans):
            if start < previous_end:
                raise self.build_error(f"tensors {previous_name} and {name} overlap")
        return {
            name: StoredTensor(location.type, location.shape, FileTensorReader(self, location))
            for name, location in locations.items()
        }

    def _validate_end_offset(self, name: str, location: TensorLocation) -> int:
        element_type, shape, offset = location
        if not 1 <= len(shape) <= 5 or min(shape) < 1:
            raise self.build_error(f"tensor {name} has the impossible shape {shape}")
        if shape[-1] % element_type.block_size:
            raise self.build_error(
                f"tensor {name} has rows of {shape[-1]}, "
                f"but {element_type.name} needs a multiple of {element_type.block_size}"
            )
        end = offset + element_type.get_row_bytes(math.prod(shape))
        if end > self.size:
            raise self.build_error(f"the file is truncated: tensor {name} ends at byte {end:,} of {self.size:,}")
        return end

    def read_rows(self, location: TensorLocation, start: int, stop: int) -> ByteArray:
        """Return the encoded rows from `start` to `stop` of the tensor at `location`."""
        element_type, shape, offset = location
        *outer_shape, column_count = stop - start, *shape[1:]
        offset += element_type.get_row_bytes(start * math.prod(shape[1:]))
        return self._read_array(offset, (*outer_shape, element_type.get_row_bytes(column_count)))

    def _read_array(self, offset: int, shape: tuple[int, ...]) -> ByteArray:
        array = np.empty(shape, np.uint8)
        with self.translate_os_errors(), self.path.open("rb") as file:
            file.seek(offset)
            self.validate_unchanged(file.fileno(), is_complete=file.readinto(array.reshape(-1).data) == array.size)
        return array

    def validate_unchanged(self, descriptor: int, is_complete: bool) -> None:
        """Raise ModelFileError if a read from `descriptor` was not complete, or if the file has been modified."""
        if not is_complete or _get_file_version(os.fstat(descriptor)) != self._version:
            raise ModelFileError(f"{self.path.name} changed while it was being loaded or run. Load it again.")

    @contextmanager
    def translate_os_errors(self) -> Iterator[None]:
        """Re-raise an OSError as ModelFileError."""
        try:
            yield
        except OSError as error:
            raise ModelFileError(f"Cannot read {self.path}: {error.strerror}.") from error

    def _build_json_object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return validate_unique_keys(
            pairs, lambda key: self.build_error(f"{key} appears twice"), allow_equal_values=True
        )


@dataclass(frozen=True)
class FileTensorReader:
    """The `read_range` of a tensor that is stored contiguously in `file`."""

    file: ModelFile
    location: TensorLocation

    def __call__(self, start: int, stop: int) -> ByteArray:
        return self.file.read_rows(self.location, start, stop)


def _get_file_version(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns
