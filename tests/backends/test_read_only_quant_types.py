"""The types that are read but not written, against the gguf package and float64 NumPy."""

import gguf
import numpy as np
import pytest
from support.comparisons import assert_bitwise_equal
from support.ggml_types import E4M3_VALUES
from support.stored_matrices import (
    RARE_SCALE_OFFSETS,
    RandomMatrix,
    draw_normal,
    make_extreme_activations,
    make_random_blocks,
)

from ropewalk import tensor as T
from ropewalk.backends import open_backend
from ropewalk.backends.cpu import simd
from ropewalk.formats import StoredTensor
from ropewalk.formats.quant_types import TYPES

# Together these cover every kind of scale, table and byte dot product.
REPRESENTATIVE_TYPES = ["Q2_K", "Q3_K", "IQ4_XS", "MXFP4", "NVFP4", "TQ1_0", "IQ2_XS", "IQ3_XXS"]
BEST_TARGET, *OTHER_TARGETS = simd.get_available_targets()
for_types_and_targets = pytest.mark.parametrize(
    ("type_name", "cpu"),
    [
        *((type_name, BEST_TARGET) for type_name in RARE_SCALE_OFFSETS),
        *((type_name, cpu) for type_name in REPRESENTATIVE_TYPES for cpu in OTHER_TARGETS),
    ],
)


def decode_rows(stored):
    return T.lookup(stored, T.array(range(stored.shape[0]), np.int32)).numpy()


def compile_matmul(matrix, backend):
    x = T.placeholder((T.SymbolicDim("tokens", 71), matrix.tensor.shape[1]))
    return T.Program(backend, [x], [T.linear(x, matrix.store_on(backend))])


@for_types_and_targets
def test_lookup_and_matmul_match_reference_for_ragged_shapes_and_extreme_codes(type_name, cpu, monkeypatch):
    monkeypatch.setenv("ROPEWALK_CPU", cpu)
    backend = open_backend()
    column_count = 3 * TYPES[type_name].block_size
    x = np.concatenate([draw_normal(66, column_count), make_extreme_activations(column_count)])
    for matrix in (
        RandomMatrix(type_name, 131, column_count),
        RandomMatrix(type_name, 256, column_count, fill=np.arange(256, dtype=np.uint8)),
    ):
        np.testing.assert_array_equal(decode_rows(matrix.store_on(backend)), matrix.values)
        program = compile_matmul(matrix, backend)
        full_batch = program(x)[0].copy()
        matrix.assert_matmul_close(full_batch, x, exact=False)
        for token_count in (1, 7):
            assert_bitwise_equal(program(x[-token_count:])[0], full_batch[-token_count:])


def test_f8_e4m3_decodes_every_code(target):
    data = np.arange(256, dtype=np.uint8).reshape(4, 64)
    stored = open_backend().store_matrix(StoredTensor.from_bytes_factory(TYPES["F8_E4M3"], data.shape, lambda: data))
    np.testing.assert_array_equal(decode_rows(T.wrap_storage(stored, data.shape)), E4M3_VALUES[data])


def test_mxfp4_decodes_every_scale_code():
    data = make_random_blocks("MXFP4", 256, 32)
    data[:, 0] = range(256)
    stored = open_backend().store_matrix(StoredTensor.from_bytes_factory(TYPES["MXFP4"], (256, 32), lambda: data))
    with np.errstate(over="ignore"):
        expected = gguf.dequantize(data, gguf.GGMLQuantizationType.MXFP4)
    np.testing.assert_array_equal(decode_rows(T.wrap_storage(stored, (256, 32))), expected)


@pytest.mark.parametrize("type_name", RARE_SCALE_OFFSETS)
def test_stored_matrix_size_matches_loaded_type(type_name):
    stored = open_backend().store_matrix(RandomMatrix(type_name, 64, 512).tensor)
    assert stored.nbytes == 64 * TYPES[type_name].loaded_type.get_row_bytes(512)
