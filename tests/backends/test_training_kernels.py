"""The LoRA kernels and the quantized matmul's backward pass, on every instruction set, against float64 NumPy."""

import numpy as np
import pytest
from support.comparisons import assert_bitwise_equal
from support.stored_matrices import (
    COMMON_SCALE_OFFSETS,
    RandomMatrix,
    draw_normal,
    get_ragged_shapes,
    round_activations,
)

from ropewalk import tensor as T
from ropewalk.backends import open_backend

pytestmark = pytest.mark.usefixtures("target")

RANKS = [1, 3, 8, 33]


def assert_sums_close(actual, expected, absolute_sums):
    """`absolute_sums` is the same sum over absolute values."""
    assert actual.shape == expected.shape
    assert (abs(actual - expected) <= 3e-6 * absolute_sums).all()


@pytest.mark.parametrize(("type_name", "column_count"), [("Q4_0", 96), ("F16", 45)])
def test_lora_matmul_matches_numpy_and_is_batch_invariant(type_name, column_count):
    backend = open_backend()
    placeholder = T.placeholder((T.SymbolicDim("tokens", 131), column_count))
    for rank, row_count in zip(RANKS, [37, 2, 64, 131], strict=True):
        matrix = RandomMatrix(type_name, row_count, column_count)
        x = draw_normal(131, column_count)
        a = draw_normal(rank, column_count)
        b = draw_normal(rank, row_count)
        program = T.Program(
            backend, [placeholder], [T.linear(placeholder, matrix.store_on(backend), low_rank=(T.array(a), T.array(b)))]
        )
        full_batch = program(x)[0].copy()
        effective_x = round_activations(x) if matrix.quantized else x
        weights = matrix.values.astype(float)
        expected = effective_x @ weights.T + x.astype(float) @ a.T @ b
        assert_sums_close(full_batch, expected, abs(x) @ abs(weights).T + abs(x) @ abs(a).T @ abs(b))
        for token_count in (0, 1, 2, 3, 5, 16, 17, 65):
            assert_bitwise_equal(program(x[131 - token_count :])[0], full_batch[131 - token_count :])


@pytest.mark.parametrize("rank", RANKS)
def test_lora_gradients_match_chain_rule(rank):
    backend = open_backend(exact=True)
    matrix = RandomMatrix("Q4_0", 37, 96)

    def compute_reference_gradients(x, a, b, dy, weights):
        return dy @ weights + dy @ b.T @ a, b @ dy.T @ x, a @ x.T @ dy

    def compute_loss(primals, dy):
        return (T.linear(primals[0], matrix.store_on(backend), low_rank=primals[1:]) * dy).sum()

    for token_count in (1, 19):
        arrays = (
            draw_normal(token_count, 96),
            draw_normal(rank, 96),
            draw_normal(rank, 37),
            draw_normal(token_count, 37),
        )
        *primals, dy = inputs = [T.placeholder(array.shape) for array in arrays]
        actual = T.Program(backend, inputs, T.grad(compute_loss)(primals, dy))(*arrays)
        float64_arrays = [array.astype(float) for array in (*arrays, matrix.values)]
        for comparison in zip(
            actual,
            compute_reference_gradients(*float64_arrays),
            compute_reference_gradients(*map(abs, float64_arrays)),
            strict=True,
        ):
            assert_sums_close(*comparison)


def test_top_k_matmul_includes_lora_update():
    backend = open_backend()
    matrix = RandomMatrix("Q8_0", 20_011, 64)
    x = T.array(draw_normal(1, 64))
    lora_weights = T.array(draw_normal(3, 64)), T.array(draw_normal(3, 20_011))
    (unpruned,) = T.linear(x, matrix.store_on(backend), low_rank=lora_weights).numpy()
    (pruned,) = T.linear(
        x, matrix.store_on(backend, for_top_k=True), top_k=T.array([5], np.int32), low_rank=lora_weights
    ).numpy()
    top_k_ids = np.argsort(unpruned)[-5:]
    assert_bitwise_equal(pruned[top_k_ids], unpruned[top_k_ids])
    assert np.delete(pruned, top_k_ids).max() < unpruned[top_k_ids].min()


def compute_input_gradient(matrix, dy, thread_count=None):
    backend = open_backend(thread_count)
    placeholder = T.placeholder(dy.shape)
    stored = matrix.store_on(backend)
    x = T.array(draw_normal(len(dy), matrix.tensor.shape[1]))
    return T.Program(backend, [placeholder], [T.grad(lambda x: (T.linear(x, stored) * placeholder).sum())(x)])(dy)[0]


def assert_input_gradient_close(actual, matrix, dy):
    """Weights are rounded to 12 bits of their column's maximum magnitude, and dY to 13 bits of its row's."""
    dy = dy.astype(float)
    weights = matrix.values.astype(float)
    dy_step = abs(dy).max(axis=1, keepdims=True) / 4095
    weight_step = abs(weights).max(axis=0) / 2047
    bound = abs(dy).sum(axis=1, keepdims=True) * weight_step + dy_step * abs(weights).sum(axis=0)
    assert (abs(actual - dy @ weights) <= 0.51 * bound).all()


@pytest.mark.parametrize("type_name", COMMON_SCALE_OFFSETS)
def test_input_gradient_matches_decoded_matrix(type_name):
    shapes = [*get_ragged_shapes(type_name), (517, 256)]
    for (row_count, column_count), token_count in zip(shapes, [1, 7, 531, 2, 33], strict=True):
        matrix = RandomMatrix(type_name, row_count, column_count)
        dy = draw_normal(token_count, row_count) * np.exp(5 * draw_normal(token_count, 1))
        dy[3:4] = 0
        actual = compute_input_gradient(matrix, dy, thread_count=3)
        assert_input_gradient_close(actual, matrix, dy)
        assert_bitwise_equal(compute_input_gradient(matrix, dy[-1:], thread_count=1), actual[-1:])


@pytest.mark.parametrize("type_name", COMMON_SCALE_OFFSETS)
def test_input_gradient_does_not_overflow_on_maximal_codes(type_name):
    matrix = RandomMatrix(type_name, 600, 256)
    data = matrix.tensor.read()
    data[:] = data[0]
    matrix.values[:] = matrix.values[0]
    dy = np.float32([[1], [-1], [1e30], [-1e-25]]) * np.ones(600, np.float32)
    assert_input_gradient_close(compute_input_gradient(matrix, dy), matrix, dy)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_gradient_affects_only_its_token(value):
    dy = draw_normal(5, 300)
    dy[2, 270] = value
    finite = np.isfinite(compute_input_gradient(RandomMatrix("Q4_0", 300, 64), dy))
    np.testing.assert_array_equal(finite, np.broadcast_to(np.arange(5)[:, None] != 2, (5, 64)))
