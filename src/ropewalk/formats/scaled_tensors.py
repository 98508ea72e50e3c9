"""Tensors whose stored values are multiplied by separate scales."""

from dataclasses import replace

import numpy as np

from ropewalk.formats.checkpoint import ByteArray, Checkpoint, StoredTensor
from ropewalk.formats.quant_types import DEQUANTIZED
from ropewalk.integer_math import ceil_div

# These scales serve only engines that quantize activations or the KV cache to 8-bit floats.
ACTIVATION_SCALE_SUFFIXES = (".input_scale", ".k_scale", ".v_scale", "activation_scale")


def apply_block_scales(weight: StoredTensor, scales: StoredTensor, block_shape: tuple[int, ...]) -> StoredTensor:
    """Return `weight` with each block of `block_shape` multiplied by its element of `scales`, which has the same rank.

    The last block of an axis may be incomplete.
    """

    @np.errstate(all="ignore")
    def read_range(start: int, stop: int) -> ByteArray:
        first_block = start // block_shape[0]
        factors = scales.decode(first_block, ceil_div(stop, block_shape[0]))
        factors = factors[np.arange(start, stop) // block_shape[0] - first_block]
        for axis in range(1, len(block_shape)):
            if factors.shape[axis] > 1:
                factors = factors.take(np.arange(weight.shape[axis]) // block_shape[axis], axis)
        values = weight.decode(start, stop)
        values *= factors
        return values.view(np.uint8)

    return StoredTensor(DEQUANTIZED, weight.shape, read_range)


def normalize_scale_tensors(checkpoint: Checkpoint) -> Checkpoint:
    """Return a GGUF file without scales of activations, and with the embedding's scale applied to the embedding."""
    tensors = {
        name: tensor for name, tensor in checkpoint.tensors.items() if not name.endswith(ACTIVATION_SCALE_SUFFIXES)
    }
    embedding = tensors.get("token_embd.weight")
    if embedding and len(embedding.shape) == 2 and (scale := tensors.pop("token_embd.scale", None)):
        row_count, column_count = embedding.shape
        if scale.shape not in ((1,), (row_count,)):
            raise checkpoint.build_error(f"token_embd.scale has shape {scale.shape}, expected (1,) or ({row_count},)")
        block_shape = (row_count // scale.shape[0], column_count)
        tensors["token_embd.weight"] = apply_block_scales(
            embedding, scale.rearrange_elements((*scale.shape, 1)), block_shape
        )
    return replace(checkpoint, tensors=tensors)
