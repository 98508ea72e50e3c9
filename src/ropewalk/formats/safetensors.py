"""Reads safetensors files: a 64-bit header length, a JSON header that describes the tensors, and the tensor data."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ropewalk.errors import ModelFileError
from ropewalk.formats.checkpoint import StoredTensor
from ropewalk.formats.file_reader import MAX_HEADER_BYTES, ModelFile, TensorLocation
from ropewalk.formats.quant_types import BF16, F8_E4M3, F16, F32, U8, ElementType

WEIGHTS_FILENAME = "model.safetensors"
INDEX_FILENAME = "model.safetensors.index.json"
PICKLE_SUFFIXES = (".bin", ".pt", ".pth")

_MAX_INTEGER_BYTES = 1 << 16
_SUPPORTED_TYPES = {element_type.name: element_type for element_type in (F32, F16, BF16)}
_QUANTIZED_TYPES = {"F8_E4M3": F8_E4M3, "U8": U8, "F8_E8M0": U8}


def read_weights(
    directory: Path, name_filter: Callable[[str], bool], quantized: bool = False
) -> dict[str, StoredTensor]:
    """Return the tensors whose names pass `name_filter`, from the single file or all the shards in `directory`.

    Raise ModelNotFoundError if a shard is missing, and ModelFileError if the weights are absent, pickled or corrupt.
    """
    tensors: dict[str, StoredTensor] = {}
    for filename in _list_weight_files(directory):
        file = ModelFile(directory / filename)
        shard = read_tensors(file, name_filter, quantized)
        if duplicates := tensors.keys() & shard.keys():
            raise file.build_error(f"tensor {min(duplicates)} is also in an earlier shard")
        tensors.update(shard)
    return tensors


def _list_weight_files(directory: Path) -> list[str]:
    if (directory / WEIGHTS_FILENAME).exists():
        return [WEIGHTS_FILENAME]
    if not (directory / INDEX_FILENAME).exists():
        if pickle_files := sorted(path.name for path in directory.glob("*") if path.suffix in PICKLE_SUFFIXES):
            raise ModelFileError(
                f"{directory.name} has only pickled weights ({pickle_files[0]}), which can run code when they are "
                "loaded. Convert them to safetensors."
            )
        raise ModelFileError(
            f"{directory.name} has no weights: it contains neither {WEIGHTS_FILENAME} nor {INDEX_FILENAME}."
        )
    index_file = ModelFile(directory / INDEX_FILENAME)
    weight_map = index_file.read_json_object().get("weight_map")
    if not isinstance(weight_map, dict) or not all(
        isinstance(filename, str) and Path(filename).name == filename for filename in weight_map.values()
    ):
        raise index_file.build_error("weight_map must map each tensor to the name of a file in the same directory")
    return sorted(set(weight_map.values()))


def read_tensors(
    file: ModelFile, name_filter: Callable[[str], bool], quantized: bool = False
) -> dict[str, StoredTensor]:
    """Return the tensors of `file` whose names pass `name_filter`. Raise ModelFileError if the file is invalid.

    With `quantized`, the 8-bit types of quantized weights and their scales are accepted.
    """
    types = _SUPPORTED_TYPES | _QUANTIZED_TYPES if quantized else _SUPPORTED_TYPES
    header, data_offset = _read_header(file)
    return file.open_tensors(
        {
            name: _parse_location(file, name, entry, data_offset, types)
            for name, entry in header.items()
            if name_filter(name)
        }
    )


def read_integer_tensors(directory: Path, name_filter: Callable[[str], bool]) -> dict[str, NDArray[np.int64]]:
    """Like `read_weights`, but return the values of short int64 vectors, which are constants and not weights."""
    vectors = {}
    for filename in _list_weight_files(directory):
        file = ModelFile(directory / filename)
        header, data_offset = _read_header(file)
        for name in filter(name_filter, header):
            match header[name]:
                case {"dtype": "I64", "shape": [int(size)], "data_offsets": [int(start), int(end)]} if (
                    0 <= start < end == start + 8 * size <= min(start + _MAX_INTEGER_BYTES, file.size - data_offset)
                ):
                    vectors[name] = np.frombuffer(file.read_range(data_offset + start, end - start), "<i8")
                case _:
                    raise file.build_error(f"tensor {name} is not a short vector of I64 within the file")
    return vectors


def _read_header(file: ModelFile) -> tuple[dict[str, Any], int]:
    """Return the entry of each tensor, and the offset of the data."""
    header_bytes = int.from_bytes(file.read_range(0, 8), "little")
    data_offset = 8 + header_bytes
    if data_offset > min(file.size, MAX_HEADER_BYTES):
        raise file.build_error("the file is truncated or is not a safetensors file: its header is out of bounds")
    header = file.read_json_object(file.read_range(8, header_bytes))
    header.pop("__metadata__", None)
    file.check_count(len(header), "tensors")
    for name in header:
        file.check_name(name, "a tensor")
    return header, data_offset


def _parse_location(
    file: ModelFile, name: str, entry: Any, data_offset: int, types: Mapping[str, ElementType]
) -> TensorLocation:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [start, end]} if all(
            type(number) is int and 0 <= number < 2**63 for number in (*shape, start, end)
        ):
            if dtype not in types:
                raise ModelFileError(
                    f"{file.path.name}: tensor {name} has type {dtype}, which is not supported. "
                    f"Use weights in {', '.join(_SUPPORTED_TYPES)}."
                )
            element_type = types[dtype]
            if len(shape) > 8 or end - start != math.prod(shape) * element_type.block_bytes:
                raise file.build_error(f"tensor {name} has {end - start:,} bytes, which is not {dtype} {tuple(shape)}")
            return TensorLocation(type=element_type, shape=tuple(shape) or (1,), offset=data_offset + start)
    raise file.build_error(f"tensor {name} lacks a valid dtype, shape or data_offsets")
