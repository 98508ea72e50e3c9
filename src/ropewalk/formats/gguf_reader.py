"""Reads GGUF files, single or sharded: a header of metadata and tensor descriptors, followed by the tensor data.

Header values are little-endian. Strings and arrays are prefixed with a 64-bit length.
"""

import re
import struct
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ropewalk.errors import ModelFileError, ModelNotFoundError
from ropewalk.formats.checkpoint import Checkpoint, StoredTensor
from ropewalk.formats.file_reader import MAX_HEADER_BYTES, MAX_VALUE_COUNT, ModelFile, TensorLocation
from ropewalk.formats.quant_types import TYPES, ElementType

SHARD_SUFFIX = re.compile(r"-\d{5}-of-\d{5}\.gguf$")

# GGUF value type id -> the format character that struct and NumPy share.
NUMBER_FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
STRING_TYPE_ID = 8
ARRAY_TYPE_ID = 9

_SUPPORTED_TYPES = {element_type.ggml_id: element_type for element_type in TYPES.values()}
_UNSUPPORTED_TYPE_NAMES = {
    9: "Q8_1",
    15: "Q8_K",
    24: "I8",
    25: "I16",
    26: "I32",
    27: "I64",
    28: "F64",
}
_READ_AHEAD_BYTES = 1 << 20
_SCAN_BYTES = 1 << 16  # covered by one vectorized scan for strings
_MIN_SCAN_STRINGS = 64  # a scan that finds no more than this is slower than reading the strings one by one


def open_gguf(path: Path) -> Checkpoint:
    """Open the GGUF file at `path`, which may be any shard of a split model.

    Raise ModelNotFoundError if a file is missing, and ModelFileError if one is corrupt or unsupported.
    """
    checkpoint = _read_file(path)
    shard_count = checkpoint.get_metadata("split.count", int) or 1
    if shard_count == 1:
        return checkpoint
    if shard_count < 0 or not SHARD_SUFFIX.search(path.name):
        raise ModelFileError(
            f"{path.name} is one of {shard_count} shards, so its name must end like -00001-of-{shard_count:05}.gguf."
        )

    shards = []
    for index in range(shard_count):
        label = f"shard {index + 1} of {shard_count}"
        shard_path = path.with_name(SHARD_SUFFIX.sub(f"-{index + 1:05}-of-{shard_count:05}.gguf", path.name))
        if not shard_path.exists():
            raise ModelNotFoundError(f"{shard_path.name}, {label}, is missing from {path.parent}.")
        shard = checkpoint if shard_path == path else _read_file(shard_path)
        if (shard.get_metadata("split.no", int), shard.get_metadata("split.count", int)) != (index, shard_count):
            raise shard.build_error(f"according to split.no and split.count it is not {label}")
        shards.append(shard)
    return _merge_shards(shards)


class HeaderReader:
    """Reads header values sequentially. The `label` of each method names the value in error messages."""

    def __init__(self, file: ModelFile, offset: int) -> None:
        self.file = file
        self.offset = offset
        self._buffer = memoryview(b"")  # read-ahead data, starting at `offset`
        self._remaining_string_count = MAX_VALUE_COUNT

    def read_numbers(self, struct_format: str, label: str) -> tuple[Any, ...]:
        """Return the next numbers, which `struct_format` describes without a byte order prefix."""
        return struct.unpack("<" + struct_format, self._read_bytes(struct.calcsize("<" + struct_format), label))

    def read_string(self, label: str) -> str:
        """Return the next string, with invalid UTF-8 replaced."""
        return self._read_bytes(self.read_numbers("Q", label)[0], label).decode("utf-8", "replace")

    def read_name(self, label: str) -> str:
        """Return the next string, validated as a metadata key or a tensor name."""
        name = self.read_string(label)
        self.file.check_name(name, label)
        return name

    def read_value(self, label: str) -> Any:
        """Return the next type-prefixed metadata value. Numbers are NumPy scalars or arrays of the stored type."""
        (type_id,) = self.read_numbers("I", label)
        if type_id == STRING_TYPE_ID:
            return self.read_string(label)
        if type_id != ARRAY_TYPE_ID:
            number_format = self._get_number_format(type_id, label)
            return np.dtype(number_format).type(*self.read_numbers(number_format, label))
        item_type_id, count = self.read_numbers("IQ", label)
        if item_type_id == STRING_TYPE_ID:
            return self._read_strings(count, label)
        dtype = np.dtype("<" + self._get_number_format(item_type_id, label))
        return np.frombuffer(self._read_bytes(count * dtype.itemsize, label), dtype)

    def _check_bounds(self, size: int, label: str) -> None:
        if self.offset + size > min(self.file.size, MAX_HEADER_BYTES):
            raise self.file.build_error(f"the file is truncated or corrupt: {label} is out of bounds")

    def _read_bytes(self, size: int, label: str) -> bytes:
        self._check_bounds(size, label)
        data = self._peek_bytes(size).tobytes()
        self._skip_bytes(size)
        return data

    def _peek_bytes(self, size: int) -> memoryview:
        if len(self._buffer) < min(size, self.file.size - self.offset):
            self._buffer = memoryview(self.file.read_range(self.offset, size + _READ_AHEAD_BYTES))
        return self._buffer[:size]

    def _skip_bytes(self, size: int) -> None:
        self._buffer = self._buffer[size:]
        self.offset += size

    def _read_strings(self, count: int, label: str) -> list[str]:
        self._check_bounds(8 * count, label)
        self._remaining_string_count -= count
        if self._remaining_string_count < 0:
            raise self.file.build_error(f"with {label}, its header has over {MAX_VALUE_COUNT:,} strings")
        strings: list[str] = []
        backoff_count = 1  # strings to read one by one before the next scan; doubles after each short scan
        while (remaining_count := count - len(strings)) > 0:
            self._check_bounds(8 * remaining_count, label)
            scanned = self._scan_short_strings(remaining_count)
            backoff_count = 1 if len(scanned) > _MIN_SCAN_STRINGS else 2 * backoff_count
            strings += scanned
            strings += [self.read_string(label) for _ in range(min(backoff_count, remaining_count - len(scanned)))]
        return strings

    def _scan_short_strings(self, max_count: int) -> list[str]:
        """Read up to `max_count` consecutive strings of 1 to 255 bytes without NUL, using only vectorized operations.

        The vocabulary is nearly all of a header. The length prefix of such a string is one nonzero byte and 7 zeros.
        """
        data = np.frombuffer(self._peek_bytes(_SCAN_BYTES), np.uint8)
        is_zero = data == 0
        starts = (~is_zero[:-1] & is_zero[1:]).nonzero()[0][:max_count]  # candidate prefix offsets, verified below
        starts = starts[starts + 8 < len(data)]
        ends = starts + 8 + data[starts]
        if not len(starts):
            return []
        lengths = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))[starts]
        is_contiguous = starts == np.append(0, ends[:-1])
        is_valid = is_contiguous & (lengths < 256) & ~is_zero[starts + 8] & (ends + 8 < len(data))
        string_count = int(np.append(is_valid, False).argmin()) - 1  # the last valid candidate may contain a NUL
        if string_count < 1:
            return []
        delimited = data[: ends[string_count - 1]].copy()
        delimited[starts[:string_count]] = 0  # once the original zeros are dropped, each prefix is a single NUL
        self._skip_bytes(len(delimited))
        return delimited[~is_zero[: len(delimited)]].tobytes().decode("utf-8", "replace").split("\0")[1:]

    def _get_number_format(self, type_id: int, label: str) -> str:
        if type_id not in NUMBER_FORMATS:
            raise self.file.build_error(f"{label} has the unsupported value type {type_id}")
        return NUMBER_FORMATS[type_id]


def _merge_shards(shards: list[Checkpoint]) -> Checkpoint:
    first_shard = shards[0]  # the only shard with the model's metadata
    tensors: dict[str, StoredTensor] = {}
    for shard in shards:
        if duplicates := tensors.keys() & shard.tensors.keys():
            raise shard.build_error(f"tensor {min(duplicates)} is also in an earlier shard")
        tensors.update(shard.tensors)
    expected_count = first_shard.require_metadata("split.tensors.count", int)
    if expected_count != len(tensors):
        raise first_shard.build_error(
            f"its shards contain {len(tensors)} tensors, but split.tensors.count is {expected_count}"
        )
    return replace(first_shard, tensors=tensors)


def _read_file(path: Path) -> Checkpoint:
    file = ModelFile(path)
    _check_signature(file)
    header = HeaderReader(file, offset=8)
    tensor_count, key_count = header.read_numbers("QQ", "the header")
    file.check_count(tensor_count, "tensors")
    file.check_count(key_count, "keys")
    values = _read_metadata(header, key_count)
    typed_numbers = {key: value for key, value in values.items() if isinstance(value, np.generic)}
    metadata = values | {key: number.item() for key, number in typed_numbers.items()}
    tensors = _read_tensors(header, tensor_count, metadata)
    return Checkpoint(name=path.name, path=path, metadata=metadata, tensors=tensors, typed_numbers=typed_numbers)


def _check_signature(file: ModelFile) -> None:
    name = file.path.name
    signature = file.read_range(0, 8)  # the magic number and the version
    if signature == b"version ":
        raise ModelFileError(f"{name} is a Git LFS pointer, not the GGUF file itself. Run `git lfs pull`.")
    if not b"GGUF".startswith(signature[:4]):
        raise ModelFileError(f"{name} is not a GGUF file: it starts with {signature[:4]!r}, not b'GGUF'.")
    if len(signature) < 8:
        raise file.build_error(f"the file is truncated after {len(signature)} bytes")
    if int.from_bytes(signature[4:], "big") in (2, 3):
        raise ModelFileError(f"{name} is a big-endian GGUF file. Use a little-endian one.")
    if (version := int.from_bytes(signature[4:], "little")) not in (2, 3):
        raise file.build_error(f"this is GGUF version {version}, but only 2 and 3 are supported")


def _read_metadata(header: HeaderReader, key_count: int) -> dict[str, Any]:
    metadata: dict[str, Any] = {}
    for index in range(key_count):
        key = header.read_name(f"metadata key number {index + 1}")
        if key in metadata:
            raise header.file.build_error(f"metadata key {key} appears twice")
        metadata[key] = header.read_value(f"metadata key {key}")
    return metadata


def _read_tensors(header: HeaderReader, tensor_count: int, metadata: dict[str, Any]) -> dict[str, StoredTensor]:
    file = header.file
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise file.build_error("general.alignment is not a power of two")

    locations: dict[str, TensorLocation] = {}  # with offsets relative to the data section
    for index in range(tensor_count):
        name = header.read_name(f"tensor number {index + 1}")
        if name in locations:
            raise file.build_error(f"tensor {name} appears twice")
        (rank,) = header.read_numbers("I", f"tensor {name}")
        if rank > 4:
            raise file.build_error(f"tensor {name} has {rank} dimensions, but GGUF allows 4")
        *dimensions, type_id, offset = header.read_numbers(f"{rank}QIQ", f"tensor {name}")
        if offset % alignment:
            raise file.build_error(f"tensor {name} has offset {offset}, which is not a multiple of {alignment}")
        element_type = _get_element_type(file, name, type_id)
        locations[name] = TensorLocation(type=element_type, shape=tuple(reversed(dimensions)), offset=offset)

    data_offset = header.offset + -header.offset % alignment
    return file.open_tensors(
        {name: location._replace(offset=data_offset + location.offset) for name, location in locations.items()}
    )


def _get_element_type(file: ModelFile, tensor_name: str, type_id: int) -> ElementType:
    if type_id not in _SUPPORTED_TYPES:
        raise ModelFileError(
            f"{file.path.name}: tensor {tensor_name} has type {_UNSUPPORTED_TYPE_NAMES.get(type_id, type_id)}, "
            f"which is not supported. The supported types are {', '.join(TYPES)}."
        )
    return _SUPPORTED_TYPES[type_id]
