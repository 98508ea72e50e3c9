"""Elementwise functions, reductions and views against NumPy, however they are fused and laid out in memory."""

import operator

import numpy as np
import pytest

from ropewalk import InputError
from ropewalk import tensor as T
from ropewalk.backends import open_backend
from ropewalk.tensor.reductions import reduce_row_max, reduce_row_mean, reduce_row_sum

for_float_dtypes = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@for_float_dtypes
@pytest.mark.parametrize(("name", "max_magnitude"), [("exp", 87), ("tanh", 30), ("sin", 2e6), ("cos", 2e6)])
def test_math_functions_are_within_four_ulp(name, max_magnitude, dtype, target):
    magnitudes = np.concatenate(
        [np.geomspace(1e-30, max_magnitude, 5001), np.linspace(0, max_magnitude, 5001), np.linspace(0, 7, 5001)]
    )
    x = np.concatenate([magnitudes, -magnitudes]).astype(dtype)
    expected = getattr(np, name)(x.astype(np.longdouble))
    errors = abs(getattr(T, name)(T.array(x)).numpy() - expected) / np.spacing(abs(expected).astype(dtype))
    assert errors.max() <= 4


@for_float_dtypes
@pytest.mark.parametrize("name", ["exp", "tanh", "sin", "cos"])
def test_math_functions_match_numpy_on_non_finite_input(name, dtype, target):
    large_magnitudes = [1e3, 1e30, np.finfo(dtype).max] if name in ("exp", "tanh") else []
    x = np.array([sign * size for size in (0, np.inf, np.nan, *large_magnitudes) for sign in (1, -1)], dtype)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(getattr(T, name)(T.array(x)).numpy(), getattr(np, name)(x))


def test_row_max_propagates_nan_from_any_column(target):
    x = np.where(np.eye(70, 69), np.nan, -1 - np.arange(69)).astype(np.float32)
    np.testing.assert_array_equal(reduce_row_max(T.array(x)).numpy(), x.max(axis=-1, keepdims=True))


ROW_INDICES = np.array([3, 0, 0, 4, 1], np.int32)
# Each op, and its NumPy form if that differs. They are chosen so that errors grow slowly.
UNARY_OPS = [
    (operator.neg,),
    (lambda x: 0.5 - x / 3,),
    (T.tanh, np.tanh),
    (T.sigmoid, sigmoid),
    (lambda x: T.sqrt(x * x + 1), lambda x: np.sqrt(x * x + 1)),
    (lambda x: T.rms_norm(x, eps=0.1), lambda x: x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.1)),
    (lambda x: reduce_row_sum(x) / 8, lambda x: x.sum(-1, keepdims=True) / 8),
    (reduce_row_mean, lambda x: x.mean(-1, keepdims=True)),
    (reduce_row_max, lambda x: x.max(-1, keepdims=True)),
    (lambda x: x.astype(np.float64).astype(np.float32),),
    (lambda x: x.reshape(x.shape[0], -1),),
    (lambda x: x.reshape(x.shape[0], 1, -1),),
    (lambda x: x.reshape(x.shape[0], *x.shape[:0:-1]),),
    (lambda x: x[T.array(ROW_INDICES % x.shape[0])], lambda x: x[ROW_INDICES % x.shape[0]]),
]
BINARY_OPS = [(operator.add,), (operator.sub,), (operator.mul,), (lambda a, b: a / (b * b + 1),)]


@pytest.mark.parametrize("seed", range(6))
def test_random_graphs_match_numpy(seed, target):
    rng = np.random.default_rng([seed, *target.encode()])
    token_count = rng.choice([1, 5, 70])
    head_count = rng.choice([2, 3])
    head_size = rng.choice([2, 31, 32, 77])
    shapes = [
        (token_count, head_count, head_size),
        (token_count, 1, head_size),
        (token_count, head_count, 1),
        (head_count, head_size),
        (head_size,),
        (1,),
    ]
    leaves = [rng.standard_normal(shape, np.float32) for shape in shapes]
    pairs = [(T.array(leaf), leaf.astype(np.float64)) for leaf in leaves]
    while len(pairs) < 36:
        ops, input_count = (UNARY_OPS, 1) if rng.random() < 0.45 else (BINARY_OPS, 2)
        op = ops[rng.integers(len(ops))]
        arrays, values = zip(*(pairs[index] for index in rng.integers(len(pairs), size=input_count)), strict=True)
        try:
            shape = np.broadcast_shapes(*(value.shape for value in values))
        except ValueError:
            with pytest.raises(InputError, match="do not broadcast"):
                op[0](*arrays)
            continue
        if np.prod(shape) < 100_000:
            pairs.append((op[0](*arrays), op[-1](*values)))
    outputs, expected = zip(*pairs[::-3], strict=True)
    program = T.Program(open_backend(), [], outputs)
    for _ in range(2):  # the second run starts with the first run's values in the arena
        for result, values in zip(program(), expected, strict=True):
            np.testing.assert_allclose(result, values.astype(np.float32), rtol=1e-4, atol=1e-4, strict=True)


def test_program_accepts_every_length_up_to_max_size():
    x = T.placeholder((T.SymbolicDim("tokens", 200), 45))
    rows = T.placeholder((T.SymbolicDim("rows", 9),), np.int32)
    program = T.Program(open_backend(), [x, rows], [x - reduce_row_max(x), (x * 2)[rows]])
    for count in (200, 1, 91, 2):
        values = np.random.default_rng(count).standard_normal((count, 45), np.float32)
        row_indices = np.arange(count, dtype=np.int32)[::-23]
        shifted, gathered = program(values, row_indices)
        np.testing.assert_array_equal(shifted, values - values.max(axis=1, keepdims=True))
        np.testing.assert_array_equal(gathered, values[row_indices] * 2)


def test_gather_clamps_out_of_range_indices():
    x = np.arange(12.0).reshape(4, 3)
    rows = T.placeholder((5,), np.int32)
    (gathered,) = T.Program(open_backend(), [rows], [T.array(x)[rows]])(np.int32([-2, -5, -(2**31), 4, 2**31 - 1]))
    np.testing.assert_array_equal(gathered, x[[2, 0, 0, 3, 3]])


def test_gather_past_dynamic_size_does_not_read_previous_run():
    x = T.placeholder((T.SymbolicDim("tokens", 8), 1))
    program = T.Program(open_backend(), [x], [x[T.array([7], np.int32)]])
    program(np.full((8, 1), 9, np.float32))
    assert program(np.float32([[1], [2]]))[0].item() == 2


def test_graph_depth_may_exceed_recursion_limit():
    x = one = T.array(np.ones((2, 3)))
    for _ in range(1200):
        x = (x + one).reshape(2, 3)
    np.testing.assert_array_equal(x.numpy(), np.full((2, 3), 1201))


@pytest.mark.parametrize(
    ("shape", "dtype"), [((9, 3), "f4"), ((5, 3), "f4"), ((4, 2), "f4"), ((12,), "f4"), ((), "f4"), ((4, 3), "f8")]
)
def test_program_rejects_mismatched_input(shape, dtype):
    tokens = T.SymbolicDim("tokens", 8)
    a = T.placeholder((tokens, 3))
    b = T.placeholder((tokens, 3))
    program = T.Program(open_backend(), [a, b], [a + b])
    invalid = np.ones(shape, dtype)
    with pytest.raises(InputError, match="does not fit"):
        program(invalid if shape == (9, 3) else np.ones((4, 3), np.float32), invalid)
