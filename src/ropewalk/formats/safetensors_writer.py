"""Writes a safetensors file, one tensor at a time."""

import json
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ropewalk.formats.checkpoint import StoredTensor


def write_safetensors(path: Path, tensors: Mapping[str, StoredTensor]) -> None:
    """Write `tensors`, which are F32, F16 or BF16, to `path`."""
    names = sorted(tensors, key=lambda name: -tensors[name].type.block_bytes)  # widest first, which aligns them all
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name in names:
        tensor = tensors[name]
        end = offset + math.prod(tensor.shape) * tensor.type.block_bytes
        header[name] = {"dtype": tensor.type.name, "shape": tensor.shape, "data_offsets": [offset, end]}
        offset = end
    encoded_header = json.dumps(header).encode()
    encoded_header += b" " * (-len(encoded_header) % 8)
    with path.open("wb") as file:
        file.write(len(encoded_header).to_bytes(8, "little") + encoded_header)
        for name in names:
            file.write(np.ascontiguousarray(tensors[name].read()).data)
