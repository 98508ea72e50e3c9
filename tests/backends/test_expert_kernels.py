"""The grouped matmuls and the routers of a mixture of experts, against NumPy."""

import numpy as np
import pytest
from support.comparisons import assert_bitwise_equal
from support.stored_matrices import RandomMatrix, draw_normal, round_activations

from ropewalk import InputError, nn
from ropewalk import tensor as T
from ropewalk.backends import open_backend
from ropewalk.formats import StoredTensor
from ropewalk.formats.quant_types import TYPES

EXPERT_COUNT = 5


class RandomExperts:
    def __init__(self, backend, type_name, output_size=37):
        element_type = TYPES[type_name]
        self.input_size = 2 * element_type.block_size if element_type.block_size > 1 else 45
        shape = (EXPERT_COUNT, output_size, self.input_size)
        matrix = RandomMatrix(type_name, EXPERT_COUNT * output_size, self.input_size)
        tensor = StoredTensor.from_bytes_factory(
            element_type, shape, lambda: matrix.tensor.read().reshape(*shape[:2], -1)
        )
        self.values = matrix.values.reshape(shape).astype(np.float64)
        self.stored = T.wrap_storage(backend.store_matrix(tensor), shape)
        self.rounds_activations = matrix.quantized and not backend.exact

    def multiply(self, x, ids):
        x = round_activations(x.reshape(-1, self.input_size)).reshape(x.shape) if self.rounds_activations else x
        return np.einsum("tki,tkoi->tko", x.reshape(len(x), -1, self.input_size), self.values[ids])


def draw_expert_ids(token_count, k):
    """Expert 1 gets no token, and expert 0 the most: several tiles of a long batch."""
    ids = np.random.default_rng(token_count).choice([0, 0, 0, 2, 3, 4], (token_count, k))
    return ids.astype(np.int32)


def compile_for_any_token_count(backend, function, row_shape, k):
    token_count = T.SymbolicDim("tokens", 200)
    inputs = [T.placeholder((token_count, *row_shape)), T.placeholder((token_count, k), np.int32)]
    return T.Program(backend, inputs, [function(*inputs)])


def assert_close(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(actual, expected, atol=tolerance * abs(expected).max())


def check_stored_experts(backend, type_name):
    experts = RandomExperts(backend, type_name)
    program = compile_for_any_token_count(
        backend, lambda x, ids: T.expert_linear(x, experts.stored, ids), (experts.input_size,), k=3
    )
    x = draw_normal(150, experts.input_size)
    ids = draw_expert_ids(150, 3)
    result = program(x, ids)[0].copy()
    assert_close(result, experts.multiply(x, ids))
    for tokens in (slice(0, 1), slice(7, 9), slice(9, 12), slice(20, 33)):
        assert_bitwise_equal(program(x[tokens], ids[tokens])[0], result[tokens])


@pytest.mark.parametrize("type_name", ["F32", "F16", "Q8_0", "Q4_0", "Q6_K", "MXFP4"])
def test_stored_experts_match_numpy_for_any_batch(type_name):
    check_stored_experts(open_backend(2), type_name)


def test_stored_experts_run_on_every_target(target):
    check_stored_experts(open_backend(2), "Q4_K")


@pytest.mark.matrix
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("type_name", TYPES)
def test_stored_experts_support_every_type(type_name, exact):
    check_stored_experts(open_backend(2, exact), type_name)


@pytest.mark.parametrize("k", [1, 3])
def test_scale_bias_and_adapter_match_numpy(k):
    backend = open_backend(2)
    experts = RandomExperts(backend, "Q8_0")
    scale, bias = draw_normal(2, EXPERT_COUNT, 37)
    a = draw_normal(EXPERT_COUNT, 3, experts.input_size)
    b = draw_normal(EXPERT_COUNT, 3, 37)

    def apply_experts(x, ids):
        return T.expert_linear(x, experts.stored, ids, T.array(scale), T.array(bias), (T.array(a), T.array(b)))

    program = compile_for_any_token_count(backend, apply_experts, (k, experts.input_size), k)
    x = draw_normal(70, k, experts.input_size)
    ids = draw_expert_ids(70, k)
    result = program(x, ids)[0].copy()
    delta = np.einsum("tki,tkri,tkro->tko", x, a[ids], b[ids])
    assert_close(result, experts.multiply(x, ids) * scale[ids] + bias[ids] + delta)
    assert_bitwise_equal(program(x[5:6], ids[5:6])[0], result[5:6])


@pytest.mark.parametrize(("type_name", "tolerance"), [("F16", 1e-5), ("Q4_K", 2e-3)])
def test_stored_expert_gradients_match_numpy(type_name, tolerance):
    backend = open_backend(2)
    experts = RandomExperts(backend, type_name, output_size=300)
    x = draw_normal(400, experts.input_size)  # expert 0 gets more rows than one block holds
    ids = draw_expert_ids(400, 3)
    scale, bias = draw_normal(2, EXPERT_COUNT, 300)
    dy = draw_normal(400, 3, 300)

    def compute_loss(x, scale, bias):
        return (T.expert_linear(x, experts.stored, ids, scale, bias) * dy).sum()

    gradients = T.grad(compute_loss, (0, 1, 2))(*map(T.array, (x, scale, bias)))
    dx, d_scale, d_bias = T.Program(backend, [], gradients)()
    is_assigned = np.eye(EXPERT_COUNT)[ids]
    expected_dx = sum((dy * scale[ids] * is_assigned[..., [e]]).sum(1) @ experts.values[e] for e in range(EXPERT_COUNT))
    assert_close(dx, expected_dx, tolerance)
    assert_close(d_bias, np.einsum("tke,tko->eo", is_assigned, dy))
    assert_close(d_scale, np.einsum("tke,tko->eo", is_assigned, dy * experts.multiply(x, ids)))


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_router_matches_numpy(scoring, normalize):
    logits = draw_normal(9, 37)
    logits[0] = 0.5  # a tie
    bias = np.float32(np.arange(37) % 3 / 4) if scoring == "sigmoid" else None
    router = nn.Router(lambda x: x, 4, scoring, normalize, 2.5, None if bias is None else T.array(bias))
    scores = np.exp(logits) / (np.exp(logits).sum(1, keepdims=True) if scoring == "softmax" else 1 + np.exp(logits))
    expected_ids = np.argsort(-(scores if bias is None else scores + bias), kind="stable")[:, :4]
    selected = np.take_along_axis(scores, expected_ids, 1)
    ids, weights = router(T.array(logits))
    np.testing.assert_array_equal(ids.numpy(), expected_ids)
    assert_close(weights.numpy(), 2.5 * selected / (selected.sum(1, keepdims=True) if normalize else 1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": np.ones((2, 4), np.float32)}, "expert_linear needs"),
        ({"expert_ids": [[0, 3], [1, 2]]}, "Index 3 is out of range"),
        ({"bias": T.ones((3, 5))}, r"bias has shape \(3, 5\), expected \(3, 4\)"),
        ({"low_rank": (T.ones((3, 2, 5)), T.ones((3, 1, 4)))}, r"low_rank\[1\] has shape"),
    ],
)
def test_expert_linear_rejects_invalid_operands(arguments, message):
    defaults = {"x": T.ones((2, 5)), "matrices": T.ones((3, 4, 5)), "expert_ids": [[0, 1], [1, 2]]}
    with pytest.raises(InputError, match=message):
        T.expert_linear(**defaults | arguments)
