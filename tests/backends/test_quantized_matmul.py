"""Stored matrices of every type, on every instruction set, against the gguf package and float64 NumPy."""

import gguf
import numpy as np
import pytest
from support.comparisons import assert_bitwise_equal
from support.stored_matrices import (
    COMMON_SCALE_OFFSETS,
    COMMON_TYPES,
    RandomMatrix,
    draw_normal,
    get_ragged_shapes,
    make_extreme_activations,
)

from ropewalk import tensor as T
from ropewalk.backends import open_backend
from ropewalk.formats import StoredTensor
from ropewalk.formats.quant_types import TYPES

pytestmark = pytest.mark.usefixtures("target")

TOKEN_COUNTS = [0, 1, 2, 3, 4, 5, 7, 9, 16, 33, 64, 65, 131]
TOKENS = T.SymbolicDim("tokens", max(TOKEN_COUNTS))

for_precisions = pytest.mark.parametrize("exact", [False, True], ids=["default", "exact"])


def compile_matmuls(backend, *matrices):
    x = T.placeholder((TOKENS, matrices[0].tensor.shape[1]))
    return T.Program(backend, [x], [T.linear(x, matrix.store_on(backend)) for matrix in matrices])


@pytest.mark.parametrize("type_name", COMMON_TYPES)
def test_lookup_matches_gguf_decoder(type_name):
    for row_count, column_count in get_ragged_shapes(type_name):
        matrix = RandomMatrix(type_name, row_count, column_count)
        order = np.random.default_rng(0).permutation(row_count)
        decoded = T.lookup(matrix.store_on(open_backend()), T.array(order, np.int32)).numpy()
        np.testing.assert_array_equal(decoded, matrix.values[order])


def test_lookup_clamps_out_of_range_indices():
    matrix = RandomMatrix("Q8_0", 37, 64)
    backend = open_backend()
    rows = T.placeholder((4,), np.int32)
    (decoded,) = T.Program(backend, [rows], [T.lookup(matrix.store_on(backend), rows)])(
        np.int32([-1, -(2**31), 37, 2**31 - 1])
    )
    np.testing.assert_array_equal(decoded, matrix.values[[0, 0, 36, 36]])


@for_precisions
@pytest.mark.parametrize("type_name", COMMON_TYPES)
def test_matmul_of_ragged_shapes_matches_numpy_and_is_batch_invariant(type_name, exact):
    for row_count, column_count in get_ragged_shapes(type_name):
        matrix = RandomMatrix(type_name, row_count, column_count)
        x = draw_normal(TOKENS.max_size, column_count)
        x *= np.exp(3 * draw_normal(len(x), 1))
        x[5, :32] = x[6] = 0
        program = compile_matmuls(open_backend(exact=exact), matrix)
        full_batch = program(x)[0].copy()
        matrix.assert_matmul_close(full_batch, x, exact)
        for token_count in TOKEN_COUNTS:
            assert_bitwise_equal(program(x[len(x) - token_count :])[0], full_batch[len(x) - token_count :])


@pytest.mark.parametrize("type_name", COMMON_SCALE_OFFSETS)
def test_extreme_codes_do_not_overflow(type_name):
    matrix = RandomMatrix(type_name, 256, 512, fill=np.arange(256, dtype=np.uint8))
    x = make_extreme_activations(512)
    program = compile_matmuls(open_backend(), matrix)
    for batch in (x, *x[:, None]):
        matrix.assert_matmul_close(program(batch)[0], batch, exact=False)


@pytest.mark.parametrize("type_name", ["Q8_0", "F16"])
def test_nan_activation_affects_only_its_token(type_name):
    x = draw_normal(5, 64)
    x[2, 40] = np.nan
    (result,) = compile_matmuls(open_backend(), RandomMatrix(type_name, 37, 64))(x)
    np.testing.assert_array_equal(np.isnan(result), np.broadcast_to(np.arange(5)[:, None] == 2, (5, 37)))


def test_matmuls_of_different_types_share_one_input():
    type_names = ["Q5_0", "Q6_K", "Q4_K", "Q8_0", "F16"]
    matrices = [RandomMatrix(type_name, 30 + 9 * index, 256) for index, type_name in enumerate(type_names)]
    program = compile_matmuls(open_backend(), *matrices)
    for x in (draw_normal(1, 256), draw_normal(70, 256)):
        for matrix, result in zip(matrices, program(x), strict=True):
            matrix.assert_matmul_close(result, x, exact=False)


@pytest.mark.parametrize(
    ("type_names", "intermediate_size"), [(("Q5_0", "Q8_0", "Q4_1"), 96), (("F32", "F32", "F32"), 45)]
)
def test_fused_epilogue_matches_unfused_ops(type_names, intermediate_size):
    backend = open_backend()
    shapes = [(intermediate_size, 64), (intermediate_size, 64), (64, intermediate_size)]
    gate, up, down = (
        RandomMatrix(type_name, *shape).store_on(backend) for type_name, shape in zip(type_names, shapes, strict=True)
    )

    def apply_ffn(x, materialize):
        gated = T.silu(materialize(T.linear(x, gate)) + T.array(draw_normal(intermediate_size))) * materialize(
            T.linear(x, up)
        )
        return materialize(T.linear(materialize(gated), down)) * T.array(draw_normal(len(x.data), 1)) + x

    for token_count in (1, 67):
        x = T.array(draw_normal(token_count, 64))
        assert_bitwise_equal(apply_ffn(x, lambda y: y).numpy(), apply_ffn(x, lambda y: T.array(y.numpy())).numpy())


@pytest.mark.parametrize("type_name", ["Q8_0", "Q4_0"])
def test_load_time_quantization_matches_gguf(type_name):
    weights = draw_normal(67, 96) * np.exp(3 * draw_normal(67, 1))
    weights[0] = 0
    weights[1] = np.resize([127, *np.arange(-15, 16) + 0.5], 96)  # ties
    weights[2] = np.resize([-8, 8, 0.5, -0.5], 96)  # two weights with the largest magnitude
    weights[3] = -weights[2]
    backend = open_backend()
    ggml_type = gguf.GGMLQuantizationType[type_name]
    tensor = StoredTensor.from_bytes_factory(TYPES["F32"], weights.shape, lambda: weights.view(np.uint8))
    matrix = T.wrap_storage(backend.store_matrix(tensor, TYPES[type_name]), weights.shape)
    expected = gguf.dequantize(gguf.quantize(weights, ggml_type), ggml_type)
    np.testing.assert_array_equal(T.lookup(matrix, T.array(range(67), np.int32)).numpy(), expected)


def test_float16_decoding_matches_numpy_for_all_patterns():
    halves = np.arange(2**16, dtype="<u2").reshape(256, 256)
    tensor = StoredTensor.from_bytes_factory(TYPES["F16"], halves.shape, lambda: halves.view(np.uint8))
    matrix = T.wrap_storage(open_backend().store_matrix(tensor), halves.shape)
    decoded = T.lookup(matrix, T.array(range(256), np.int32)).numpy()
    expected = halves.view("<f2").astype(np.float32)
    is_number = ~np.isnan(expected)
    assert_bitwise_equal(decoded[is_number], expected[is_number])
    assert np.isnan(decoded[~is_number]).all()
