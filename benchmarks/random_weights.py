"""Writes a large model's tensors with random values, already quantized, without ever holding them as floats."""

from collections.abc import Callable, Mapping
from math import prod
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from ropewalk.backends import open_backend
from ropewalk.formats import Checkpoint, StoredTensor
from ropewalk.formats.quant_recipes import RECIPES
from ropewalk.formats.quant_types import F32, MXFP4, ElementType

_POOL_SHAPE = (64, 4096)  # of the random matrix whose quantized blocks are drawn from

type Shapes = Mapping[str, tuple[int, ...]]


def select_types(shapes: Shapes, architecture: str, layer_count: int) -> dict[str, ElementType]:
    """Return the type of each tensor at Q4_K_M."""
    tensors = {name: StoredTensor.from_float32_factory(shape, np.empty) for name, shape in shapes.items()}
    metadata = {"general.architecture": architecture, f"{architecture}.block_count": layer_count}
    checkpoint = Checkpoint(architecture, Path(), metadata, tensors)
    return {name: RECIPES["Q4_K_M"].select_type(name, tensor, checkpoint) for name, tensor in tensors.items()}


def _encode_pool(element_type: ElementType, pool: NDArray[np.float32]) -> NDArray[np.uint8]:
    if element_type is MXFP4:  # which ropewalk does not write
        return gguf.quantize(pool, gguf.GGMLQuantizationType.MXFP4)
    return open_backend().encode_rows(element_type, pool)


def write_tensors(
    writer: gguf.GGUFWriter,
    shapes: Shapes,
    types: Mapping[str, ElementType],
    make_floats: Callable[[str, tuple[int, ...]], NDArray[np.float32]],
) -> None:
    """Write the file and close it. `make_floats(name, shape)` returns the values of an F32 tensor."""
    for name, shape in shapes.items():
        nbytes = types[name].get_row_bytes(prod(shape))
        writer.add_tensor_info(name, shape, np.dtype("f4"), nbytes, gguf.GGMLQuantizationType[types[name].name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    rng = np.random.default_rng(0)
    pool = 0.02 * rng.standard_normal(_POOL_SHAPE, np.float32)
    encoded_pools = {element_type: _encode_pool(element_type, pool) for element_type in {*types.values()}}
    for name, shape in shapes.items():
        element_type = types[name]
        if element_type is F32:
            writer.write_tensor_data(make_floats(name, shape))
            continue
        blocks = encoded_pools[element_type].reshape(-1, element_type.block_bytes)
        block_indices = rng.integers(len(blocks), size=prod(shape) // element_type.block_size, dtype=np.int32)
        writer.write_tensor_data(blocks.take(block_indices, axis=0))
    writer.close()
