"""Writes GGUF files from streamed chunks, so that no tensor has to be in memory in full."""

import math
import os
import struct
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ropewalk.formats.atomic_write import StrPath, write_atomically
from ropewalk.formats.gguf_reader import ARRAY_TYPE_ID, NUMBER_FORMATS, STRING_TYPE_ID
from ropewalk.formats.quant_types import ElementType

_ALIGNMENT = 32
_MAX_UNSYNCED_BYTES = 64 << 20  # fsync is uninterruptible, so a single one at the end would delay Ctrl-C
_NUMBER_TYPE_IDS = {np.dtype(number_format): type_id for type_id, number_format in NUMBER_FORMATS.items()}
_DEFAULT_DTYPES = {bool: np.bool_, int: np.uint32, float: np.float32}  # llama.cpp expects these for nearly every key
_LAYOUT_KEYS = ("general.alignment", "split.")  # these describe the source file, so they are not copied


class OutputTensor(NamedTuple):
    """A tensor to write."""

    type: ElementType
    shape: tuple[int, ...]
    chunks: Iterable[NDArray[Any]]  # its encoded data, in order

    @property
    def nbytes(self) -> int:
        return self.type.get_row_bytes(math.prod(self.shape))


def write_gguf(
    path: StrPath,
    metadata: Mapping[str, Any],
    tensors: Mapping[str, OutputTensor],
    progress: Callable[[int, int], None] | None = None,
) -> None:
    """Write `metadata` and `tensors` to `path` atomically. Raise InputError if `path` cannot be written.

    NumPy scalars and arrays keep their dtypes; a Python int is stored as uint32 and a Python float as float32.
    `progress` is called with the tensor bytes written so far and their total.
    """
    with write_atomically(path) as temporary_path:
        write_gguf_in_place(temporary_path, metadata, tensors, progress)


def write_gguf_in_place(
    path: Path,
    metadata: Mapping[str, Any],
    tensors: Mapping[str, OutputTensor],
    progress: Callable[[int, int], None] | None = None,
) -> None:
    """Like `write_gguf`, for a `path` that `write_atomically` yielded."""
    total_bytes = sum(tensor.nbytes for tensor in tensors.values())
    written_bytes = synced_bytes = 0
    with path.open("wb") as file:
        file.write(_encode_header(metadata, tensors))
        for tensor in tensors.values():
            file.write(_get_padding(file.tell()))
            expected_bytes = written_bytes + tensor.nbytes
            for chunk in tensor.chunks:
                written_bytes += file.write(np.ascontiguousarray(chunk).data)
                if written_bytes - synced_bytes > _MAX_UNSYNCED_BYTES:
                    os.fsync(file.fileno())
                    synced_bytes = written_bytes
                if progress:
                    progress(written_bytes, total_bytes)
            assert written_bytes == expected_bytes
        file.write(_get_padding(file.tell()))


def _encode_header(metadata: Mapping[str, Any], tensors: Mapping[str, OutputTensor]) -> bytes:
    entries = [
        _encode_string(key) + _encode_value(value)
        for key, value in metadata.items()
        if not key.startswith(_LAYOUT_KEYS)
    ]
    descriptors: list[bytes] = []
    offset = 0
    for name, tensor in tensors.items():
        rank = len(tensor.shape)
        fields = struct.pack(f"<I{rank}QIQ", rank, *tensor.shape[::-1], tensor.type.ggml_id, offset)
        descriptors.append(_encode_string(name) + fields)
        offset += tensor.nbytes + len(_get_padding(tensor.nbytes))
    return b"".join([b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(entries)), *entries, *descriptors])


def _encode_value(value: Any) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", STRING_TYPE_ID) + _encode_string(value)
    if isinstance(value, list):
        return struct.pack("<IIQ", ARRAY_TYPE_ID, STRING_TYPE_ID, len(value)) + b"".join(map(_encode_string, value))
    numbers = np.asarray(value, _DEFAULT_DTYPES.get(type(value)))
    type_id = _NUMBER_TYPE_IDS[numbers.dtype]
    prefix = struct.pack("<IIQ", ARRAY_TYPE_ID, type_id, len(numbers)) if numbers.ndim else struct.pack("<I", type_id)
    return prefix + numbers.tobytes()


def _encode_string(text: str) -> bytes:
    data = text.encode(errors="replace")
    return struct.pack("<Q", len(data)) + data


def _get_padding(offset: int) -> bytes:
    return bytes(-offset % _ALIGNMENT)
