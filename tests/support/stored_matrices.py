"""Random stored matrices of every type, with their values as the gguf package decodes them."""

import gguf
import numpy as np

from ropewalk import tensor as T
from ropewalk.formats import StoredTensor
from ropewalk.formats.quant_types import TYPES
from support.ggml_types import GGML_TYPES, dequantize, encode_e4m3

# The byte offsets of a block's float16 factors in ggml's layout. All other bytes may have any value.
COMMON_SCALE_OFFSETS = {"Q4_0": [0], "Q4_1": [0, 2], "Q5_0": [0], "Q5_1": [0, 2], "Q8_0": [0]}
COMMON_SCALE_OFFSETS |= {"Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208]}
# The rarer types. They share most of their code, so only some tests cover all of them.
RARE_SCALE_OFFSETS = {
    "Q2_K": [80, 82],
    "Q3_K": [108],
    "TQ1_0": [52],
    "TQ2_0": [64],
    "MXFP4": [],
    "NVFP4": [],
    "IQ1_M": [],
    "PTQ1_0": [26],
}
RARE_SCALE_OFFSETS |= {
    name: [0]
    for name in ("IQ4_NL", "IQ4_XS", "IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "Q1_0", "Q2_0")
}
COMMON_TYPES = [name for name in TYPES if name not in RARE_SCALE_OFFSETS]


def draw_normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def make_random_blocks(type_name, row_count, column_count, fill=None):
    element_type = TYPES[type_name]
    blocks = np.random.default_rng(row_count).integers(
        0, 256, (row_count, column_count // element_type.block_size, element_type.block_bytes), np.uint8
    )
    if fill is not None:
        blocks[:] = fill[:, None, None]
    halves = (draw_normal(*blocks.shape[:2], 2) / 100).astype("<f2").view(np.uint8)
    for index, offset in enumerate((COMMON_SCALE_OFFSETS | RARE_SCALE_OFFSETS)[type_name]):
        blocks[..., offset : offset + 2] = halves[..., 2 * index : 2 * index + 2]
    if type_name == "MXFP4":  # a power of two, near 1 / 100
        blocks[..., 0] = 118 + halves[..., 0] % 8
    if type_name == "IQ1_M":  # the float16's top four bits
        blocks[..., 55] = blocks[..., 55] & 0x0F | halves[..., 1] & 0xF0
    return blocks.reshape(row_count, -1)


class RandomMatrix:
    """Random weights. With `fill` [row_count], every code byte of row i is `fill[i]`."""

    def __init__(self, type_name, row_count, column_count, fill=None):
        element_type = TYPES[type_name]
        if element_type.block_size > 1:
            data = make_random_blocks(type_name, row_count, column_count, fill)
        elif type_name == "F8_E4M3":
            data = encode_e4m3(draw_normal(row_count, column_count))
        else:
            data = gguf.quantize(draw_normal(row_count, column_count), GGML_TYPES[type_name]).view(np.uint8)
        self.quantized = element_type.block_size > 1
        self.values = dequantize(data, type_name)
        self.tensor = StoredTensor.from_bytes_factory(element_type, (row_count, column_count), lambda: data)

    def store_on(self, backend, for_top_k=False):
        return T.wrap_storage(backend.store_matrix(self.tensor, for_top_k=for_top_k), self.tensor.shape)

    def assert_matmul_close(self, result, x, exact):
        """The tolerance is the rounding error of float32 sums, far less than one wrong code would cause."""
        x = (round_activations(x) if self.quantized and not exact else x).astype(np.float64)
        weights = self.values.astype(np.float64)
        assert result.shape == (len(x), len(weights))
        assert (abs(result - x @ weights.T) <= 2e-6 * (abs(x) @ abs(weights).T)).all()


def round_activations(x):
    """Return `x` after quantization to int8 in blocks of 32, each with its own scale."""
    blocks = x.reshape(len(x), x.shape[1] // 32, 32)
    max_abs = abs(blocks).max(axis=-1, keepdims=True)
    return (np.rint(blocks * (127 / np.where(max_abs > 0, max_abs, 1))) * (max_abs / 127)).reshape(x.shape)


def make_extreme_activations(column_count):
    patterns = ([1], [-1], [1, -1], [1, 1, -1, -1], [-1] * 16 + [1] * 16)
    return 127 * np.array([np.resize(pattern, column_count) for pattern in patterns], np.float32)


def get_ragged_shapes(type_name):
    block_size = TYPES[type_name].block_size
    return [
        (2, block_size * 2),
        (37, block_size * 3),
        (64, block_size * 5),
        (131, max(block_size, 101 // block_size * block_size)),
    ]
