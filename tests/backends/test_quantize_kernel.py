"""The quantization kernel, whose blocks are decoded by the gguf package."""

import gguf
import numpy as np
import pytest
from support.stored_matrices import draw_normal

from ropewalk.backends import open_backend
from ropewalk.formats.quant_recipes import WeightOverflowError
from ropewalk.formats.quant_types import TYPES

# (bits per code, weights per scale, whether the type has a minimum)
SEARCHED_TYPES = {"Q4_K": (4, 32, True), "Q5_K": (5, 32, True), "Q6_K": (6, 16, False)}
SEARCHED_TYPES |= {"Q5_0": (5, 32, False), "Q5_1": (5, 32, True)}

for_searched_types = pytest.mark.parametrize("type_name", SEARCHED_TYPES)


def quantize_and_decode(type_name, weights):
    return gguf.dequantize(open_backend().encode_rows(TYPES[type_name], weights), gguf.GGMLQuantizationType[type_name])


def round_min_max(type_name, weights):
    """Map each group's extremes to the end codes, with unquantized scales."""
    bits, group_size, has_minimum = SEARCHED_TYPES[type_name]
    groups = weights.reshape(-1, group_size)
    if has_minimum:
        low = groups.min(axis=1, keepdims=True)
        scale = np.ptp(groups, axis=1, keepdims=True) / (2**bits - 1)
    else:
        low = np.take_along_axis(groups, abs(groups).argmax(axis=1, keepdims=True), axis=1)
        scale = low / -(2 ** (bits - 1))
    return (np.clip(np.rint((groups - low) / scale), 0, 2**bits - 1) * scale + low).reshape(weights.shape)


@for_searched_types
def test_scale_search_beats_min_max_rounding(type_name, target):
    weights = draw_normal(67, 3 * TYPES[type_name].block_size) / 50
    searched_error, min_max_error = (
        ((quantize(type_name, weights) - weights) ** 2).mean() for quantize in (quantize_and_decode, round_min_max)
    )
    assert searched_error < 0.92 * min_max_error


@for_searched_types
def test_edge_case_rows_stay_near_their_weights(type_name):
    noise = draw_normal(256)
    outlier = np.arange(256) == 77
    rows = [0 * noise, 0 * noise + 3, 0 * noise - 3, 1 + noise / 1e3, noise / 1e3 - 1, abs(noise), -abs(noise)]
    rows += [outlier, noise - 1e3 * outlier, np.sign(noise), noise * 1e4, noise * np.geomspace(1e-6, 1, 256)]
    weights = np.array([*rows, noise * 1e-12, noise * 1e-40], np.float32)
    step = 2 * abs(weights).max(axis=1, keepdims=True) / (2 ** SEARCHED_TYPES[type_name][0] - 1)
    assert (abs(quantize_and_decode(type_name, weights) - weights) <= 1.5 * step + 1e-7).all()


@for_searched_types
def test_encoded_row_is_independent_of_batch_and_threads(type_name):
    quant_type = TYPES[type_name]
    weights = draw_normal(201, 3 * TYPES[type_name].block_size).astype(np.float16)
    expected = open_backend(3).encode_rows(quant_type, weights.astype(np.float32))
    np.testing.assert_array_equal(open_backend(1).encode_rows(quant_type, weights[5:].astype(np.float32)), expected[5:])
    if type_name == "Q4_K":
        np.testing.assert_array_equal(open_backend().encode_rows(quant_type, weights, TYPES["F16"]), expected)


@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e12, -3e38])
@pytest.mark.parametrize("type_name", [*SEARCHED_TYPES, "Q8_0", "Q4_0", "F16"])
def test_unrepresentable_weight_raises_overflow_error(type_name, value):
    weights = draw_normal(3, 256)
    weights[2, 255] = value
    with pytest.raises(WeightOverflowError):
        open_backend().encode_rows(TYPES[type_name], weights)
