"""Paged attention over non-contiguous pages, compared with a naive NumPy implementation."""

import numpy as np
import pytest
from support.comparisons import assert_bitwise_equal

from ropewalk import InputError
from ropewalk import tensor as T
from ropewalk.backends import open_backend
from ropewalk.backends.interface import PAGE_SIZE, PageShape

SCALE = 0.3
SEQUENCE_COUNT = 3
PAGES_PER_SEQUENCE = 4
PAGE_COUNT = SEQUENCE_COUNT * PAGES_PER_SEQUENCE


class AttentionRunner:
    """Runs attention on sequences with shuffled pages. Every slot starts as NaN, like stale data of a freed page."""

    def __init__(self, kv_head_count, group_size, head_size, window=None, exact=False, sinks=None):
        backend = open_backend(exact=exact)
        tokens = T.SymbolicDim("tokens", PAGE_COUNT * PAGE_SIZE)
        self.shapes = [
            (head_count, head_size) for head_count in (kv_head_count * group_size, kv_head_count, kv_head_count)
        ]
        inputs = [T.placeholder((tokens, *shape)) for shape in self.shapes]
        slots = T.SlotMapping(*(T.placeholder((tokens,), np.int32) for _ in range(2)))
        pages = T.wrap_storage(backend.reserve_pages(PageShape(2, kv_head_count, head_size), PAGE_COUNT))
        table = T.array(np.random.default_rng(0).permutation(PAGE_COUNT), np.int32)
        kv_write = T.store_kv(inputs[1], inputs[2], pages, table, slots, layer=1)
        attended = T.attend_paged(inputs[0], kv_write, slots, scale=SCALE, window=window, sinks=sinks)
        self._program = T.Program(backend, [*inputs, *slots], [attended])
        self.fill_with_nan()

    def fill_with_nan(self):
        count = PAGE_COUNT * PAGE_SIZE
        sequences, indices = np.divmod(np.arange(count), PAGES_PER_SEQUENCE * PAGE_SIZE)
        self.run_step([np.full((count, *shape), np.nan, np.float32) for shape in self.shapes], sequences, indices)

    def run_step(self, qkv, sequences, indices):
        return self._program(*qkv, np.int32(sequences * PAGES_PER_SEQUENCE), np.int32(indices))[0].copy()

    def draw_inputs(self, length):
        rng = np.random.default_rng(length)
        return [rng.standard_normal((length, *shape), np.float32) for shape in self.shapes]

    def run_chunked(self, sequence_inputs, chunk_size):
        """Run the next `chunk_size` tokens of every sequence in each step, and return the concatenated results."""
        qkv = [np.concatenate(parts) for parts in zip(*sequence_inputs, strict=True)]
        sequences, indices = np.array(
            [(s, i) for s, qkv_arrays in enumerate(sequence_inputs) for i in range(len(qkv_arrays[0]))]
        ).T
        results = np.empty_like(qkv[0])
        for step in range(indices.max() // chunk_size + 1):
            rows = indices // chunk_size == step
            results[rows] = self.run_step([array[rows] for array in qkv], sequences[rows], indices[rows])
        return results


def compute_reference_attention(q, k, v, window, kv_dtype, sinks=None):
    k, v = (array.astype(kv_dtype).astype(float).repeat(q.shape[1] // k.shape[1], axis=1) for array in (k, v))
    distances = np.subtract.outer(range(len(q)), range(len(q)))
    is_visible = (distances >= 0) & (distances < (window or len(q)))
    weights = np.exp(q.transpose(1, 0, 2) @ k.transpose(1, 2, 0) * SCALE) * is_visible
    sink_weights = 0 if sinks is None else np.exp(sinks.astype(float))[:, None, None]
    return (weights / (weights.sum(axis=-1, keepdims=True) + sink_weights) @ v.transpose(1, 0, 2)).transpose(1, 0, 2)


@pytest.mark.parametrize(
    ("kv_head_count", "group_size", "head_size", "exact"),
    [
        *[(3, 1, 24, False), (2, 2, 80, True), (3, 3, 64, False), (1, 4, 256, False)],
        *[(1, 5, 24, True), (2, 6, 24, False), (1, 7, 80, False), (1, 8, 64, False)],
    ],
)
def test_attention_matches_numpy_and_is_chunk_invariant(kv_head_count, group_size, head_size, exact, target):
    for window in (None, 1, 37, PAGE_SIZE + 2):
        runner = AttentionRunner(kv_head_count, group_size, head_size, window, exact)
        sequence_inputs = [runner.draw_inputs(length) for length in (2 * PAGE_SIZE + 9, 1, PAGE_SIZE + 1)]
        unchunked = runner.run_chunked(sequence_inputs, chunk_size=1000)
        expected = [
            compute_reference_attention(*qkv_arrays, window, np.float32 if exact else np.float16)
            for qkv_arrays in sequence_inputs
        ]
        np.testing.assert_allclose(unchunked, np.concatenate(expected), atol=5e-5, equal_nan=False)
        for chunk_size in (1, 13, 100):
            runner.fill_with_nan()
            assert_bitwise_equal(runner.run_chunked(sequence_inputs, chunk_size), unchunked)


@pytest.mark.parametrize("window", [None, 37])
def test_sinks_match_numpy_and_are_chunk_invariant(window, target):
    sinks = np.float32([-80, 0, 3, 80])
    runner = AttentionRunner(2, 2, 24, window, sinks=sinks)
    qkv = runner.draw_inputs(2 * PAGE_SIZE + 9)
    unchunked = runner.run_chunked([qkv], chunk_size=1000)
    np.testing.assert_allclose(unchunked, compute_reference_attention(*qkv, window, np.float16, sinks), atol=5e-5)
    assert_bitwise_equal(runner.run_chunked([qkv], chunk_size=1), unchunked)  # each page is a split


def test_large_score_differences_do_not_overflow(target):
    runner = AttentionRunner(3, 1, 24)
    q, k, v = runner.draw_inputs(3 * PAGE_SIZE)
    q[:] = 100
    k[:] = -100
    k[PAGE_SIZE + 5] = 100
    result = runner.run_chunked([(q, k, v)], chunk_size=50)[PAGE_SIZE + 5 :]
    np.testing.assert_array_equal(result, np.broadcast_to(v[PAGE_SIZE + 5].astype(np.float16), result.shape))


def test_float16_overflow_does_not_affect_earlier_tokens(target):
    runner = AttentionRunner(3, 1, 24)
    q, k, v = runner.draw_inputs(6)
    v[5] = 1e6
    assert_bitwise_equal(
        runner.run_chunked([(q, k, v)], chunk_size=6)[:5], runner.run_chunked([(q, k, v)], chunk_size=1)[:5]
    )


def test_cache_float16_rounding_matches_numpy(target):
    """Every finite float16, the ties between them, and the floats either side of each tie."""
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = np.append((halves[1:] + halves[:-1]) / 2, np.float32(65520))
    magnitudes = np.concatenate(
        [halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [1e30, np.inf, np.nan]]
    )
    values = np.resize(np.float32([magnitudes, -magnitudes]), (1000, 1, 256))
    runner = AttentionRunner(1, 4, 256)
    zeros = np.zeros((3, 4, 256), np.float32)
    for v in np.resize(values, (334, 3, 1, 256)):  # a sequence's first token attends only to its own value
        with np.errstate(over="ignore"):
            expected = v.astype(np.float16)
        expected[~np.isfinite(expected).all(axis=(1, 2))] = np.nan  # a non-finite value makes the whole output NaN
        np.testing.assert_array_equal(
            runner.run_step([zeros, zeros[:, :1], v], np.arange(3), np.zeros(3))[:, :1], expected
        )


def test_out_of_range_slots_do_not_crash(target):
    runner = AttentionRunner(3, 1, 24, window=37)
    invalid_indices = np.array([-1, -(2**28), 2**28, PAGE_COUNT * PAGE_SIZE, -129])
    assert runner.run_step(runner.draw_inputs(5), invalid_indices, invalid_indices[::-1]).shape == (5, 3, 24)


@pytest.mark.parametrize(
    "overrides",
    [{"q": (5, 3, 8)}, {"q": (4, 4, 8)}, {"q": (5, 4, 9)}, {"k": (5, 1, 8)}, {"v": (6, 2, 8)}, {"layer": 1}],
)
def test_attention_rejects_mismatched_shapes(overrides):
    arguments = {"q": (5, 4, 8), "k": (5, 2, 8), "v": (5, 2, 8), "layer": 0} | overrides
    pages = T.wrap_storage(open_backend().reserve_pages(PageShape(1, 2, 8), 1))
    zeros = T.array([0] * 5, np.int32)
    qkv = [T.placeholder(arguments[name]) for name in "qkv"]
    slots = T.SlotMapping(zeros, zeros)
    with pytest.raises(InputError, match="do not fit"):
        T.attend_paged(qkv[0], T.store_kv(*qkv[1:], pages, zeros, slots, arguments["layer"]), slots, scale=1.0)
