"""Every op has a finite-difference gradient check in float64, or is listed with the reason why it has none."""

import numpy as np
import pytest
from support.arrays import assert_close, assert_gradients, compute_vjp, make_random_arrays
from support.stored_matrices import RandomMatrix, get_ragged_shapes

from ropewalk import InputError
from ropewalk import tensor as T
from ropewalk.backends import open_backend
from ropewalk.backends.graph import rewrite_graph, toposort
from ropewalk.formats.quant_types import TYPES
from ropewalk.tensor.core import OPS
from ropewalk.tensor.reductions import reduce_row_max, reduce_row_mean, reduce_row_sum

X = (3, 5)
ROW = (5,)
HEADS = (3, 2, 4)
INDICES = np.array([2, 0, 2])
EXPERTS = (4, 6, 5)
EXPERT_IDS = np.array([[3, 0], [0, 1], [1, 0]])


def make_derivative(f):
    """Return a function whose graph contains the ops of the backward pass of `f`."""
    return lambda *inputs: T.grad(lambda *arrays: T.sin(f(*arrays)).sum())(*inputs)


def attend_sparsely(q, k, v):
    index = T.ones((3, 1, 2)), T.ones((3, 2))
    indices = {"starts": T.zeros(3, np.int32), "query_indices": T.arange(3)}
    return T.attend_packed_blocks(
        q, k, v, *[x.astype(q.dtype) for x in index], **indices, block_size=1, max_block_count=2, scale=1
    )


def apply_rope(x):
    return T.rope(x, INDICES, T.Rope())


# For each op, a function whose graph contains it, and the shapes of the inputs.
CASES = {name: (getattr(T, name), X, ROW) for name in ("add", "subtract", "multiply", "divide", "maximum", "minimum")}
ACTIVATIONS = ("relu", "silu", "gelu", "gelu_tanh", "gelu_quick")
CASES |= {
    name: (getattr(T, name), X)
    for name in (
        *("negative", "exp", "tanh", "sin", "cos", "erfc", "abs", "sigmoid", "softplus", *ACTIVATIONS),
        *("transpose", "softmax", "log_softmax", "logsumexp"),
    )
}
CASES |= {
    "sqrt": (lambda x: T.sqrt(x * x + 0.1), X),
    "log": (lambda x: T.log(x * x + 0.1), X),
    "where": (lambda a, b: T.where(a > 0, a, b), X, ROW),
    "softcap": (lambda x, cap: T.softcap(x, cap + 3), X, ()),
    "reshape": (lambda x: x.T.reshape(-1), X),
    "broadcast": (lambda x: T.broadcast_to(x, (2, 3, 5)), (3, 1)),
    "slice": (lambda x: x[1:, ::-3], X),
    "concatenate": (lambda a, b: T.concatenate([a, b, a], 1), X, (3, 2)),
    "sum": (reduce_row_sum, X),
    "mean": (reduce_row_mean, X),
    "max": (reduce_row_max, X),
    "reduce_columns": (
        lambda x: x.sum(0, keepdims=True).expand_composite() * x.max(0, keepdims=True).expand_composite(),
        X,
    ),
    "sum_over": (lambda x: x.sum((0, 2)), HEADS),
    "max_over": (lambda x: x.max((0, 2)), HEADS),
    "take": (lambda x: x[INDICES], X),
    "scatter_add": (make_derivative(lambda x: x[INDICES]), X),
    "matmul": (T.matmul, (2, 1, 3, 5), (4, 5, 2)),
    "expert_matmul": (lambda x, matrices: T.expert_linear(x, matrices, EXPERT_IDS), X, EXPERTS),
    "expert_outer_product": (make_derivative(lambda matrices, x: T.expert_linear(x, matrices, EXPERT_IDS)), EXPERTS, X),
    "sum_experts": (T.sum_experts, HEADS),
    "learned_linear": (T.linear, X, (4, 5)),
    "argument": (make_derivative(T.exp), X),
    "recompute": (T.recompute(lambda a, b: T.tanh(a * b)), X, ROW),
    "after": (make_derivative(T.recompute(T.tanh)), X),
    "rms_norm": (T.rms_norm, X, ROW, ROW),
    "reciprocal_rms": (lambda x: T.rms_norm(x, eps=0.1).inputs[1], X),
    "cross_entropy": (lambda x: T.cross_entropy(x, INDICES), X),
    "rope": (apply_rope, HEADS),
    "attention": (T.attention, HEADS, (3, 1, 4), (3, 1, 4)),
    "delta_rule": (lambda *inputs: T.apply_delta_rule(*inputs, T.arange(3)), HEADS, HEADS, HEADS, (3, 2), (3, 2)),
    "masked_attention": (attend_sparsely, HEADS, HEADS, HEADS),
}
FIRST_ORDER_ONLY = ("attention", "masked_attention", "delta_rule")
CASES |= {
    f"{name}_gradient": (make_derivative(CASES[name][0]), *CASES[name][1:])
    for name in (*ACTIVATIONS, "rms_norm", "log_softmax", "cross_entropy")
}

LEAVES = {"constant", "placeholder", "stored"}
DISCRETE = {
    "less": lambda x: x < 0,
    "less_equal": lambda x: x <= 0,
    "equal": lambda x: x == 0,
    "top_k": lambda x: T.select_top_k(x, T.array(INDICES), 2),
    "block_mask": lambda x: attend_sparsely(*[x.reshape(3, 1, 5)] * 3),
    "bounded": lambda x: x[x.argmax(0)],
}
FROM_INTEGERS_AND_FROZEN_WEIGHTS = {"rotary_table", "lookup"}
PAGED_CACHE = {"store_kv", "load_kv", "attend", "attend_with_bias"}  # inference only: they use memory outside the graph
PAGED_CACHE |= {"cached_convolution", "cached_delta_rule", "store_block_keys", "select_blocks", "attend_blocks"}
SAMPLING = {"retain_columns"}  # inference only: most of the result is undefined
# Each key appears only when its value's op, or that op's gradient, is expanded; that op's check covers it.
SUB_OPS = {"swap_pairs": "rope", "delta_rule_gradient": "delta_rule"} | dict.fromkeys(
    ["attention_forward", "attention_query_gradient", "attention_key_gradient"], "attention"
)
SUB_OPS |= {f"masked_attention_{name}": "masked_attention" for name in ("forward", "query_gradient", "key_gradient")}
CHECKED_SEPARATELY = {
    "cast",
    "stop_gradient",
    "linear",
    "linear_gradient",
    "expert_linear",
    "lora_projection",
}  # these do not map float64 to float64


def find_nodes(name, *outputs):
    return [node for node in toposort(outputs) if node.op is OPS[name]]


def make_case(name):
    f, *shapes = CASES[name]
    return f, [T.array(operand) for operand in make_random_arrays(*shapes)]


def test_registry_lists_every_op_in_one_category():
    categories = CASES, LEAVES, DISCRETE, FROM_INTEGERS_AND_FROZEN_WEIGHTS, PAGED_CACHE, SUB_OPS, CHECKED_SEPARATELY
    categories += (SAMPLING,)
    assert sorted(name for category in categories for name in category) == sorted(OPS)


@pytest.mark.parametrize("name", CASES)
def test_gradient_matches_finite_differences(name):
    f, inputs = make_case(name)
    assert any(set(inputs) & set(toposort([node])) for node in find_nodes(name, f(*inputs)))
    assert_gradients(f, inputs)


@pytest.mark.parametrize(
    "name", [name for name in CASES if name not in FIRST_ORDER_ONLY and not name.endswith("_gradient")]
)
def test_second_derivative_matches_finite_differences(name):
    f, inputs = make_case(name)
    assert_gradients(make_derivative(f), inputs, tolerance=1e-5)


def test_attention_second_derivative_raises_input_error():
    f, inputs = make_case("attention")
    with pytest.raises(InputError, match="attention_query_gradient has no gradient"):
        make_derivative(make_derivative(f))(*inputs)


@pytest.mark.parametrize("name", DISCRETE)
def test_discrete_ops_return_int_or_bool(name):
    (node,) = find_nodes(name, DISCRETE[name](T.ones(X)))[-1:]
    assert node.dtype.kind in "ib"


@pytest.mark.parametrize("name", SUB_OPS)
def test_sub_ops_are_covered_by_parent_gradient_check(name):
    f, inputs = make_case(SUB_OPS[name])
    gradients = T.grad(lambda *arrays: f(*arrays).sum(), range(len(inputs)))(*inputs)
    assert not find_nodes(name, f(*inputs))
    assert find_nodes(name, *rewrite_graph(gradients, lambda node: node.op.definition and node.expand_composite()))


def test_ops_without_gradient_have_no_differentiable_inputs():
    table = RandomMatrix("F16", 3, 4).store_on(open_backend())
    graphs = [apply_rope(T.placeholder(HEADS)).expand_composite(), T.lookup(table, INDICES)]
    for name in LEAVES | FROM_INTEGERS_AND_FROZEN_WEIGHTS:
        node, *_ = find_nodes(name, *graphs)
        assert all(operand is table or operand.dtype == np.int32 for operand in node.inputs)
    assert not any(OPS[name].gradient_rule or OPS[name].definition for name in PAGED_CACHE)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_narrowing_cast_has_straight_through_gradient(dtype):
    x, dy = make_random_arrays(X, X)
    _, (dx,) = compute_vjp(lambda x: x.astype(dtype), [x], dy)
    np.testing.assert_array_equal(dx, dy.astype(dtype))


def test_stop_gradient_and_integer_cast_block_gradient():
    (x,) = make_random_arrays(X)
    _, (dx,) = compute_vjp(lambda x: x * T.stop_gradient(x) + x.astype(np.int32).astype(x.dtype), [x], np.ones(X))
    np.testing.assert_array_equal(dx, x)


@pytest.mark.parametrize("exact", [False, True], ids=["default", "exact"])
@pytest.mark.parametrize(("type_name", "for_top_k"), [*((type_name, False) for type_name in TYPES), ("Q8_0", True)])
def test_stored_linear_gradient_matches_dequantized_matmul(type_name, for_top_k, exact, target):
    backend = open_backend(exact=exact)
    for token_count, (rows, columns) in zip(
        [1, 7, 0, 70, 13], [*get_ragged_shapes(type_name), (300, 256)], strict=True
    ):
        matrix = RandomMatrix(type_name, rows, columns)
        (dy,) = make_random_arrays((token_count, rows), dtype=np.float32)
        weights = matrix.store_on(backend, for_top_k)
        dx = T.grad(lambda x, w, dy: (T.linear(x, w) * dy).sum())(T.zeros((token_count, columns)), weights, dy)
        assert find_nodes("linear_gradient", dx)
        errors = abs(T.Program(backend, [], [dx])()[0] - dy.astype(float) @ matrix.values)
        magnitudes = abs(matrix.values)
        if matrix.quantized and not exact:  # both sides are rounded, to 12 and 13 bits
            assert (errors <= 1e-3 * np.linalg.norm(dy, axis=1, keepdims=True) * magnitudes.max()).all()
        else:
            assert (errors <= 2e-6 * (abs(dy) @ magnitudes)).all()


def test_stored_linear_lora_gradients_match_reference(target):
    matrix = RandomMatrix("F16", 37, 45)
    weights = matrix.store_on(open_backend())
    inputs = make_random_arrays((7, 45), (3, 45), (3, 37), dtype=np.float32)

    def apply_lora(x, a, b):
        return T.linear(x, weights, low_rank=(a, b))

    assert find_nodes("lora_projection", apply_lora(*map(T.array, inputs)))
    assert_gradients(apply_lora, inputs, lambda x, a, b: x @ matrix.values.T + x @ a.T @ b, tolerance=2e-5)


def test_stored_linear_has_second_derivative():
    matrix = RandomMatrix("F16", 5, 8)
    x, dy = make_random_arrays((3, 8), (3, 8), dtype=np.float32)
    weights = matrix.store_on(open_backend())
    _, (dx,) = compute_vjp(T.grad(lambda x: T.square(T.linear(x, weights)).sum() / 2), [x], dy)
    assert_close(dx, dy @ matrix.values.T @ matrix.values)
