"""Differentiating, copying, recomputing, compiling and printing graphs."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.arrays import assert_close, make_random_arrays
from support.comparisons import assert_bitwise_equal
from support.stored_matrices import RandomMatrix

from ropewalk import InputError, nn
from ropewalk import tensor as T
from ropewalk.backends import open_backend
from ropewalk.backends.cpu import jit
from ropewalk.backends.graph import toposort
from ropewalk.tensor import evaluation
from ropewalk.tensor.autodiff import backpropagate, substitute_nodes


def make_float32_arrays(*shapes):
    return [T.array(gradient) for gradient in make_random_arrays(*shapes, dtype=np.float32)]


def compute_loss(x, w):
    return T.cross_entropy(T.linear(T.silu(T.rms_norm(x)), w), np.arange(len(x)) % len(w)).mean()


def capture_graph(output):
    return [
        (id(n), n.op, [*map(id, n.inputs)], n.shape, n.dtype, n.params, n.data is None or n.data.tobytes())
        for n in toposort([output])
    ]


def test_substitution_and_backpropagation_do_not_modify_graph():
    x, w = make_float32_arrays((5, 8), (3, 8))
    original = compute_loss(x, w)
    w_copy = T.array(w.numpy())
    before = capture_graph(original)
    value = original.numpy()
    substituted = substitute_nodes(original, {w: w_copy})
    first, copied, repeated = (
        backpropagate(y, T.ones(()), [a])[a].numpy() for y, a in ((original, w), (substituted, w_copy), (original, w))
    )
    for other in (copied, repeated, T.grad(compute_loss, 1)(x, w).numpy()):
        assert_bitwise_equal(other, first)
    for other in (original, substituted, copy.deepcopy(original), pickle.loads(pickle.dumps(original))):
        assert_bitwise_equal(other.numpy(), value)
    assert capture_graph(original) == before


def test_array_shares_no_memory_with_caller():
    values = np.ones(3)
    x = T.array(values)
    values[0] = x.numpy()[1] = x[:].numpy()[2] = x.reshape(3, 1).numpy()[2] = 9
    assert x.tolist() == [1, 1, 1]


def test_gradients_have_structure_of_arguments():
    x = T.array(3.0)
    (value, note), (tree, second) = T.value_and_grad(lambda t, b: (t["a"][0] * b * x, "note"), (0, -1))(
        {"a": [x, T.ones(2)]}, 2
    )
    assert (value.item(), note, second.item()) == (18, "note", 9)
    assert [gradient.tolist() for gradient in tree["a"]] == [6, [0, 0]]  # the x in the closure is a constant


def test_nested_grad_has_no_perturbation_confusion():
    assert T.grad(lambda x: x * T.grad(lambda y: x + y)(x))(5.0).item() == 1


def test_array_from_list_of_arrays_preserves_gradients():
    assert T.grad(lambda x: T.array([[x, 2 * x], [1.0, x * x]]).sum())(3.0).item() == 9


def make_layer_case(variant):
    """Return a weight `w` and a function `layer(wrap, x, w)` that applies `wrap` to its block."""
    (w,) = make_float32_arrays((32, 32))
    stored = RandomMatrix("F16", 32, 32).store_on(open_backend())

    def apply_block(x, w):
        for _ in range(4):
            x = T.tanh(T.linear(x, w) / 6)
        return x

    def make_nested_block(wrap):
        return wrap(lambda x, w: wrap(apply_block)(wrap(apply_block)(x, w), w))

    ids = T.array(np.arange(2048) % 32)
    return w, {
        "arguments": lambda wrap, x, w: wrap(apply_block)(x, w=w),
        "closure": lambda wrap, x, w: wrap(lambda x: apply_block(x, w * 1))(x),
        "module": lambda wrap, x, w: wrap(lambda m, x: apply_block(m(x), m.weight))(
            nn.Linear.from_attributes(weight=w, bias=None), x
        ),
        "stored argument": lambda wrap, x, w: wrap(apply_block)(x @ w, stored),
        "stored closure": lambda wrap, x, w: wrap(lambda x, i: apply_block(x @ w + T.lookup(stored, i), stored))(
            x, ids
        ),
        "two results": lambda wrap, x, w: T.add(*wrap(lambda x: (apply_block(x, w), x))(x)),
        "nested": lambda wrap, x, w: make_nested_block(wrap)(x, w),
    }[variant]


@pytest.mark.parametrize(
    "variant", ["arguments", "closure", "module", "stored argument", "stored closure", "two results", "nested"]
)
def test_recompute_preserves_gradients_and_reduces_memory(variant):
    w, layer = make_layer_case(variant)
    (x,) = make_float32_arrays((2048, 32))

    def compute_deep_loss(x, w, wrap):
        for _ in range(8):
            x = layer(wrap, x, w)
        return (x * x).mean()

    baseline, checkpointed = (
        T.Program(open_backend(1), [], T.grad(compute_deep_loss, (0, 1))(x, w, f)) for f in (lambda f: f, T.recompute)
    )
    for actual, expected in zip(checkpointed(), baseline(), strict=True):
        assert_close(actual / abs(expected).max(), expected / abs(expected).max())
    assert checkpointed.compiled.nbytes < 0.7 * baseline.compiled.nbytes


@pytest.mark.parametrize("wrap", [lambda f: f, T.compile, T.recompute], ids=["plain", "compiled", "recomputed"])
@pytest.mark.parametrize(
    ("f", "bad_index"), [(T.index, 3), (T.index, -4), (T.lookup, -1), (lambda x, i: T.cross_entropy(x[:1], i), 2)]
)
def test_computed_index_out_of_range_raises_input_error(f, bad_index, wrap):
    wrapped = wrap(f)
    with pytest.raises(InputError, match=f"Index {bad_index} is out of range"):
        wrapped(T.ones((3, 2)), T.array([bad_index]) + 0).numpy()
    assert wrapped(T.ones((3, 2)), T.array([1]) + 0).numpy().all()


def test_describe_and_to_dot_list_ops_and_edges():
    x = T.ones((2, 3)) * T.array([1.0, 2, 3])
    y = T.exp(x).T
    assert T.describe(y, x).splitlines() == [
        "%0: float32[2, 3] = broadcast(1)",
        "%1: float32[3] = constant()",
        "%2: float32[2, 3] = multiply(%0, %1)",
        "%3: float32[2, 3] = exp(%2)",
        "%4: float32[3, 2] = transpose(%3, axes=(1, 0))",
        "return %4, %2",
    ]
    lines = T.to_dot(y).splitlines()
    assert (lines[0], lines[-1]) == ("digraph {", "}")
    assert [line.strip() for line in lines if "->" in line] == ["n0 -> n2;", "n1 -> n2;", "n2 -> n3;", "n3 -> n4;"]
    assert [line.split()[0] for line in lines if "peripheries" in line] == ["n4"]


def test_compile_retraces_only_for_new_shapes_dtypes_and_static_values():
    traces = []

    @T.compile
    def scale_input(x, by=2):
        traces.append(by)
        return {"y": x * by, "same": x, "by": by}

    calls = [(np.ones(2), {}, 1), (np.zeros(2), {}, 1), (T.array(np.ones(2)) + 1, {}, 1), (np.ones(3), {}, 2)]
    calls += [(np.ones(2, "f4"), {}, 3), (np.ones(2), {"by": 3}, 4), (np.ones(2), {"by": 4}, 5), (np.ones(2), {}, 5)]
    results = []
    for x, keywords, count in calls:
        results.append(scale_input(x, **keywords))
        assert len(traces) == count
    for (x, keywords, _), result in zip(calls, results, strict=True):  # later calls must not modify earlier results
        assert_close(result["y"], np.asarray(x) * keywords.get("by", 2))
        assert_close(result["same"], x)


def test_compile_tracks_module_parameters_and_attributes():
    norm = nn.RMSNorm(2, eps=0)
    x = T.array([3.0, 3.0])
    traces = []
    run = T.compile(lambda module, x: traces.append(1) or module(x))
    assert_close(run(norm, x), [1, 1])
    assert_close(run(norm.update({"weight": [2.0, 4.0]}), x), [2, 4])
    assert len(traces) == 1
    norm.eps = 27
    assert_close(run(norm, x), [1, 2])
    assert_close(run(norm.freeze(), x), [1, 2])
    norm.weight = T.array([8.0, 8.0])
    assert_close(run(norm, x), [4, 4])


def test_compile_accepts_stored_weights_as_argument():
    matrix = RandomMatrix("F16", 5, 8)
    (x,) = make_float32_arrays((3, 8))
    assert_close(T.compile(T.linear)(x, matrix.store_on(open_backend())), x.numpy() @ matrix.values.T)


def test_compile_and_grad_nest_in_either_order():
    x, w = make_float32_arrays((5, 8), (3, 8))
    for f in (
        T.compile(T.grad(compute_loss, 1)),
        T.grad(T.compile(compute_loss), 1),
        T.compile(T.grad(T.compile(compute_loss), 1)),
    ):
        assert_bitwise_equal(f(x, w).numpy(), T.grad(compute_loss, 1)(x, w).numpy())


def test_compiled_function_and_program_cache_are_thread_safe():
    def run_task(number):
        x = np.full((300, 300 + number % 2), number, np.float32)
        return compiled(x).item(), compute_gram_max(T.array(x)).item()

    def compute_gram_max(x):
        return (x.T @ x).max()

    compiled = T.compile(compute_gram_max)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run_task, range(40))) == [(300 * n * n,) * 2 for n in range(40)]


def test_gradients_are_bitwise_independent_of_thread_count():
    def compute_attention_loss(x, w):
        h = (x[np.arange(600) % 170] @ w).reshape(600, 10, 21)
        return compute_loss(T.attention(h, h, h, scale=0.4).reshape(600, -1), w) + h.sum()

    gradients = T.value_and_grad(compute_attention_loss, (0, 1))(*make_float32_arrays((170, 300), (300, 210)))
    single_threaded, *multi_threaded = (
        T.Program(open_backend(count), [], [gradients[0], *gradients[1]])() for count in (1, 2, 3)
    )
    for results in multi_threaded:
        for result, expected in zip(results, single_threaded, strict=True):
            assert_bitwise_equal(result, expected)


def test_evaluate_reuses_kernels_and_bounds_program_cache(monkeypatch):
    monkeypatch.setattr(evaluation._program_cache, "max_count", 6)

    def run_step(row_count):
        T.evaluate(
            T.value_and_grad(compute_loss, (0, 1))(
                *make_float32_arrays((row_count, row_count + 7), (row_count + 3, row_count + 7))
            )
        )

    for row_count in (2, 70):
        run_step(row_count)
    kernel_count = len(jit._addresses)
    for row_count in range(3, 60, 4):
        run_step(row_count)
    assert len(jit._addresses) == kernel_count
    assert len(evaluation._program_cache) <= 6
