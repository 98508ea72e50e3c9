"""ggml's types and reference decoders: the gguf package's, and ones written here for the types that it lacks."""

import math
from enum import IntEnum

import gguf
import numpy as np

NewType = IntEnum("NewType", {"Q1_0": 41, "Q2_0": 42, "F8_E4M3": 43, "PQ2_0": 142, "PTQ1_0": 143})
GGML_TYPES = {**NewType.__members__, **gguf.GGMLQuantizationType.__members__}
# (weights, bytes) of a block. The package's writer reads this table.
gguf.GGML_QUANT_SIZES.update({41: (128, 18), 42: (64, 18), 43: (1, 1), 142: (128, 34), 143: (128, 28)})


def _decode_e4m3(code):
    exponent, mantissa = code >> 3 & 15, code & 7
    magnitude = (8 + mantissa) * 2.0 ** (exponent - 10) if exponent else mantissa * 2.0**-9
    return math.nan if code & 127 == 127 else -magnitude if code & 128 else magnitude


E4M3_VALUES = np.array([_decode_e4m3(code) for code in range(256)], np.float32)


def _decode_blocks(blocks, type_name):
    if type_name == "F8_E4M3":
        return E4M3_VALUES[blocks]
    if type_name == "PTQ1_0":
        runs = zip(np.split(blocks[:, :26], [16, 24], axis=1), (5, 5, 4), strict=True)
        codes = np.hstack(
            [run.astype(int) * 3**digit % 256 * 3 // 256 for run, count in runs for digit in range(count)]
        )
        return np.float32(codes - 1) * blocks[:, 26:].view("<f2")
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32)
    levels = 2 * bits - 1 if type_name == "Q1_0" else bits[:, ::2] + 2 * bits[:, 1::2] - 1
    return levels * blocks[:, :2].view("<f2")


def dequantize(data, type_name):
    """Return the float32 values of `data` [..., row_bytes]."""
    ggml_type = GGML_TYPES[type_name]
    if type_name not in NewType.__members__:
        return gguf.dequantize(data, ggml_type)
    blocks = data.reshape(-1, gguf.GGML_QUANT_SIZES[ggml_type][1])
    return _decode_blocks(blocks, type_name).reshape(*data.shape[:-1], -1)


def encode_e4m3(values):
    """Return the bytes of the nearest F8_E4M3 values."""
    magnitudes = E4M3_VALUES[:127]
    codes = np.searchsorted((magnitudes[1:] + magnitudes[:-1]) / 2, abs(values))
    return (codes + 128 * (values < 0)).astype(np.uint8)
