"""Stored matrices on the GPU, against the gguf package's decoding."""

import numpy as np
import pytest
from support.gpu_devices import HAS_GPU, compute_relative_error, open_test_backend, run_function
from support.stored_matrices import RandomMatrix, draw_normal

from ropewalk import tensor as T
from ropewalk.formats.quant_types import TYPES

BFLOAT_TOLERANCE = 6e-3  # a wrong 8-bit code in one column of 256 would exceed it
# One type for each combination of bit planes, factors and tables.
TYPE_NAMES = (
    list(TYPES) if HAS_GPU else ["F32", "F16", "Q8_0", "Q5_1", "Q4_K", "Q6_K", "Q2_K", "MXFP4", "NVFP4", "IQ2_XS"]
)


@pytest.mark.parametrize("type_name", TYPE_NAMES)
def test_every_type_decodes_exactly_and_multiplies_within_bfloat_rounding(gpu, type_name):
    block_size = TYPES[type_name].block_size
    matrix = RandomMatrix(type_name, 37, {1: 131, 256: 512}.get(block_size, 3 * block_size))
    stored = matrix.store_on(gpu)
    x = draw_normal(3, stored.shape[1])
    indices = np.arange(37, dtype=np.int32)[::-1].copy()
    product, rows = run_function(gpu, lambda x, i: [T.linear(x, stored), T.lookup(stored, i)], x, indices)
    np.testing.assert_allclose(rows, matrix.values[indices], rtol=1e-6, atol=1e-7)
    assert compute_relative_error(product, x @ matrix.values.T.astype(np.float64)) < BFLOAT_TOLERANCE


@pytest.mark.parametrize("target_name", ["sm_90", "sm_86"])
def test_gated_ffn_is_batch_invariant_across_tilings(target_name):
    gpu = open_test_backend(target_name=target_name)
    matrices = [RandomMatrix("Q4_K", 160, 768), RandomMatrix("Q6_K", 160, 768), RandomMatrix("Q8_0", 50, 160)]
    gate, up, down = (matrix.store_on(gpu) for matrix in matrices)
    x = draw_normal(300 if HAS_GPU else 41, 768) * np.float32(1e5)  # beyond the range of float16
    tokens = T.placeholder((T.SymbolicDim("tokens", len(x)), 768))
    program = T.Program(gpu, [tokens], [T.linear(T.linear(tokens, gate) * T.linear(tokens, up), down)])
    actual = program(x)[0].copy()
    weights = [matrix.values.T.astype(np.float64) for matrix in matrices]
    assert compute_relative_error(actual, (x @ weights[0]) * (x @ weights[1]) @ weights[2]) < 2 * BFLOAT_TOLERANCE
    for count in (0, 1, 9, 17, 33, 65, 129) if HAS_GPU else (0, 1, 9):
        np.testing.assert_array_equal(program(x[5 : 5 + count])[0], actual[5 : 5 + count])


@pytest.mark.parametrize("exact", [False, True])
def test_linear_gradients_with_lora_match_numpy(exact):
    gpu = open_test_backend(exact)
    matrix = RandomMatrix("Q4_K", 150, 256)
    stored = matrix.store_on(gpu)
    x, a, b, dy = draw_normal(5, 256), draw_normal(4, 256), draw_normal(4, 150), draw_normal(5, 150) * np.float32(1e-9)

    def compute_gradients(x, a, b, dy):
        return T.grad(lambda v: (T.linear(v[0], stored, low_rank=(v[1], v[2])) * dy).sum())([x, a, b])

    expected = [dy @ matrix.values + dy @ b.T @ a, (dy @ b.T).T @ x, (x @ a.T).T @ dy]
    for actual, gradient in zip(run_function(gpu, compute_gradients, x, a, b, dy), expected, strict=True):
        assert compute_relative_error(actual, gradient.astype(np.float64)) < (1e-5 if exact else BFLOAT_TOLERANCE)
