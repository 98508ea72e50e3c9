"""Seeded random views, indices, reductions and products against NumPy, on inputs between guard pages."""

import operator
from functools import reduce

import numpy as np
import pytest
from support.arrays import assert_close, assert_gradients, compute_vjp, make_guarded_constant, make_random_arrays

from ropewalk import InputError
from ropewalk import tensor as T


def sample_choice(rng, choices):
    return choices[rng.integers(len(choices))]


def sample_shape(rng, min_rank=0):
    return tuple(sample_choice(rng, [0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 6, 35]) for _ in range(rng.integers(min_rank, 4)))


def sample_slice(rng, size):
    start, stop = (sample_choice(rng, [None, None, None, int(rng.integers(-size - 1, size + 2))]) for _ in range(2))
    return slice(start, stop, sample_choice(rng, [None, None, 2, 3, -1, -2]))


def sample_factorization(rng, size):
    shape = []
    for _ in range(rng.integers(4)):
        shape.append(sample_choice(rng, [n for n in range(1, 7) if size % n == 0]))
        size //= shape[-1]
    return tuple(rng.permutation([*shape, size]).tolist())


def sample_view(rng, shape):
    """Return a function that takes the array library (`np` or `T`) and an array."""
    order = rng.permutation(len(shape)).tolist()
    axis = int(rng.integers(-len(shape) - 1, len(shape) + 1))
    key = tuple(sample_slice(rng, size) for size in shape)
    other = sample_factorization(rng, int(np.prod(shape)))
    views = [lambda _, x: x.transpose(order), lambda _, x: x[key], lambda _, x: x.reshape(other)] * 3
    views += [lambda xp, x: xp.expand_dims(x, axis), lambda _, x: x.squeeze(), lambda xp, x: xp.stack([x, -x], axis)]
    views += [lambda xp, x: xp.broadcast_to(x, (2, *[3 if size == 1 else size for size in shape]))]
    if shape:
        views += [lambda xp, x: xp.concatenate(xp.split(x, [1, 3], order[0])[::-1], order[0])]
        views += [lambda xp, x: xp.moveaxis(x, order[0], -1)]
    return sample_choice(rng, views)


def check_against_numpy(rng, f, *values):
    arrays = [make_guarded_constant(item, rng.random() < 0.7) for item in values]
    assert_gradients(lambda *x: f(T, *x), arrays, lambda *x: f(np, *x))


def sample_view_chain(rng, values, length):
    steps = []
    for _ in range(length):
        steps.append(sample_view(rng, values.shape))
        values = np.asarray(steps[-1](np, values))
    return (lambda xp, x: reduce(lambda x, step: step(xp, x), steps, x)), values


@pytest.mark.parametrize("seed", range(4))
def test_view_chains_match_numpy(seed):
    rng = np.random.default_rng([0, seed])
    for _ in range(30):
        (x,) = make_random_arrays(sample_shape(rng))
        check_against_numpy(rng, sample_view_chain(rng, x, rng.integers(1, 6))[0], x)


@pytest.mark.parametrize("dtype", [np.float16, np.int32, np.bool_])
def test_views_support_every_dtype(dtype):
    rng = np.random.default_rng(1)
    for _ in range(15):
        x = rng.integers(-2, 3, (4, 3, 35)).astype(dtype)
        key = tuple(sample_slice(rng, size) for size in x.shape)
        order = rng.permutation(3).tolist()
        actual, expected = (
            xp.concatenate([a[[3, 0, -1, 0]][key].transpose(order)] * 2)
            for xp, a in ((T, make_guarded_constant(x)), (np, x))
        )
        np.testing.assert_array_equal(actual.numpy(), expected, strict=True)


def test_take_accumulates_float16_gradients_of_repeated_rows():
    _, (dx,) = compute_vjp(lambda x: x[[1, 1, 0]], [np.ones(3, np.float16)], np.array([0.5, 2, -1]))
    assert dx.tolist() == [-1, 2.5, 0]


def sample_index_key(rng, shape):
    key = []
    axis = 0
    while axis < len(shape) and rng.random() < 0.9:
        size = shape[axis]
        kind = rng.integers(8)
        if kind == 0:
            key.append(sample_choice(rng, [None, ...]))
            continue
        if kind == 1:
            key.append(rng.random(shape[axis : axis + rng.integers(1, 3)]) < 0.6)
            axis += key[-1].ndim - 1
        elif kind < 4:
            key.append(sample_slice(rng, size))
        elif kind == 4:
            key.append(int(rng.integers(-size, size + 1)))
        else:
            key.append(rng.integers(-size, max(size, 1), sample_choice(rng, [(), (1,), (2,), (2,), (3, 1), (3, 2)])))
        axis += 1
    return tuple(key)


@pytest.mark.parametrize("seed", range(4))
def test_basic_advanced_and_mask_indexing_match_numpy(seed):
    rng = np.random.default_rng([2, seed])
    for _ in range(50):
        (x,) = make_random_arrays(sample_shape(rng, 1) + (3,) * rng.integers(2))
        key = sample_index_key(rng, x.shape)
        try:
            x[key]
        except IndexError:
            with pytest.raises(InputError):
                T.array(x)[key].numpy()
            continue
        computed = tuple(T.array(item) + 0 if getattr(item, "dtype", None) == np.int64 else item for item in key)
        tensor_key = sample_choice(rng, [key, computed])
        if x.size:  # NumPy allows an out-of-range index if the result is empty
            check_against_numpy(rng, lambda xp, x, tensor_key=tensor_key, key=key: x[tensor_key if xp is T else key], x)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_take_and_take_along_axis_match_numpy(axis):
    rng = np.random.default_rng(3)
    indices = rng.integers(-3, 3, (3, 4, 5))
    (x,) = make_random_arrays((3, 4, 5))
    check_against_numpy(rng, lambda xp, x: xp.take_along_axis(x, indices, axis), x)
    check_against_numpy(rng, lambda xp, x: xp.take(x, indices[0], axis), x)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["sum", "mean", "var", "max", "min"])
def test_reductions_of_views_match_numpy_over_any_axes(name):
    rng = np.random.default_rng([4, *name.encode()])
    for _ in range(16):
        (x,) = make_random_arrays(sample_shape(rng))
        view, viewed = sample_view_chain(rng, x, rng.integers(2))
        axes = sample_choice(rng, [None, *[tuple(np.flatnonzero(rng.random(viewed.ndim) < 0.6))] * 3])
        keepdims = rng.random() < 0.5
        if viewed.size or name == "sum":
            check_against_numpy(
                rng, lambda xp, x, v=view, a=axes, k=keepdims: getattr(xp, name)(v(xp, x), a, keepdims=k), x
            )


@pytest.mark.parametrize("shape", [(70_001,), (2, 70_001), (4_100, 3), (65, 2_050), (3, 129, 2), (0, 3), (3, 0)])
def test_reductions_support_long_and_empty_axes(shape):
    (x,) = make_random_arrays(shape)
    for axis in (None, *range(len(shape))):
        assert_close(make_guarded_constant(x).sum(axis), x.sum(axis))
        if x.size:
            assert_close(make_guarded_constant(x).max(axis), x.max(axis))


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.bool_])
@pytest.mark.parametrize("name", ["argmax", "argmin", "any", "all", "sum", "max", "min"])
def test_integer_reductions_are_exact_and_select_first_tie(name, dtype):
    x = np.random.default_rng(5).integers(-1, 3, (3, 4, 37)).astype(dtype)
    for axis in (None, 1, -1):
        actual = getattr(T.array(x), name)(axis).numpy()
        expected = getattr(x, name)(axis)
        np.testing.assert_array_equal(actual, expected)
        assert actual.dtype.kind == expected.dtype.kind


BINARY_FUNCTIONS = {
    "arithmetic": lambda xp, a, b: (a - b) * a / (b * b + 1),
    "maximum": lambda xp, a, b: xp.maximum(a, b),
    "where": lambda xp, a, b: xp.where((a > b) & ~(b > 1) | (a != a), a, 2 * b),
    "broadcast": lambda xp, a, b: xp.abs(xp.broadcast_to(a, np.broadcast_shapes(a.shape, b.shape))),
}


@pytest.mark.parametrize("name", BINARY_FUNCTIONS)
def test_broadcasting_matches_numpy(name):
    rng = np.random.default_rng([6, *name.encode()])
    for _ in range(16):
        shape = sample_shape(rng)
        shapes = [
            [sample_choice(rng, [size, size, 1]) for size in shape[sample_choice(rng, [0, 0, 1, 2]) :]]
            for _ in range(2)
        ]
        check_against_numpy(rng, BINARY_FUNCTIONS[name], *make_random_arrays(*shapes))


@pytest.mark.parametrize("shape", [(5,), (3, 40)])
def test_activation_of_broadcast_scalar_has_full_shape(shape):
    y = T.sigmoid(T.zeros(shape))
    assert_close(y, np.full(shape, 0.5))
    assert_close(y.sum(-1), np.full(shape, 0.5).sum(-1))


@pytest.mark.parametrize("name", ["lt", "le", "gt", "ge", "eq", "ne"])
def test_comparisons_match_numpy_including_nan(name):
    x = np.float32([-np.inf, -1, 0, 1, np.nan])
    compare = getattr(operator, name)
    np.testing.assert_array_equal(compare(T.array(x)[:, None], x).numpy(), compare(x[:, None], x), strict=True)


BLOCK_BOUNDARY_SHAPES = [
    (1, 1, 1),
    (0, 3, 2),
    (3, 0, 2),
    (3, 2, 0),
    (7, 257, 65),
    (529, 5, 17),
    (13, 3, 1025),
    (64, 513, 63),
]
BLOCK_BOUNDARY_SHAPES += [(1061, 3, 9), (100, 260, 273)]


@pytest.mark.parametrize("layouts", ["nn", "nt", "tn", "tt"])
def test_matmul_matches_numpy_at_block_boundaries_in_every_layout(layouts, target):
    for rows, depth, columns in BLOCK_BOUNDARY_SHAPES:
        a, b = make_random_arrays((rows, depth), (depth, columns), dtype=np.float32)
        left, right = (
            make_guarded_constant(x.T).T if layout == "t" else make_guarded_constant(x)
            for x, layout in zip((a, b), layouts, strict=True)
        )
        assert_close(left @ right, a.astype(float) @ b, 1e-4)


@pytest.mark.parametrize("seed", range(2))
def test_matmul_supports_vectors_batches_and_views(seed):
    rng = np.random.default_rng([7, seed])
    for _ in range(25):
        batch = sample_shape(rng)[:2]
        rows, depth, columns = rng.choice([0, 1, 2, 3, 7, 9, 18], 3).tolist()
        batch_shapes = [[sample_choice(rng, [size, 1]) for size in batch[rng.integers(2) :]] for _ in range(2)]
        a = sample_choice(rng, [(depth,), *[(*batch_shapes[0], rows, depth)] * 4])
        b = sample_choice(rng, [(depth,), *[(*batch_shapes[1], depth, columns)] * 4])
        steps = [tuple(slice(None, None, sample_choice(rng, [1, 1, -1])) for _ in shape) for shape in (a, b)]
        check_against_numpy(rng, lambda _, x, y, s=steps: x[s[0]] @ y.T[s[1]], *make_random_arrays(a, b[::-1]))
