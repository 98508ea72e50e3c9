"""Paged and dense attention on the GPU, against the CPU back end."""

import numpy as np
import pytest
from support.gpu_devices import HAS_GPU, compute_relative_error, open_test_backend, run_function
from support.stored_matrices import draw_normal

from ropewalk import tensor as T
from ropewalk.backends import open_backend
from ropewalk.backends.interface import PageShape
from ropewalk.tensor.sparse_attention import attend_packed_blocks, attend_paged_blocks, select_paged_blocks

PAGE_TABLE = np.array([5, 0, 3, 1, 6, 2, 7, 4], np.int32)
SHAPES = [(6, 2, 24, None), (2, 2, 32, 70)] + [(32, 8, 128, None), (4, 1, 256, 100), (40, 2, 64, None)] * HAS_GPU


class PagedAttention:
    def __init__(self, backend, head_count, kv_head_count, head_size, window):
        pool = backend.reserve_pages(PageShape(2, kv_head_count, head_size), len(PAGE_TABLE))
        for page in PAGE_TABLE:
            pool.commit_page(int(page))
        tokens = T.SymbolicDim("tokens", 1024)
        q, k, v = (T.placeholder((tokens, count, head_size)) for count in (head_count, kv_head_count, kv_head_count))
        slots = T.SlotMapping(*(T.placeholder((tokens,), np.int32) for _ in range(2)))
        table = T.placeholder((T.SymbolicDim("pages", 64),), np.int32)
        kv_write = T.store_kv(k, v, T.wrap_storage(pool), table, slots, 1)
        sinks = T.array(draw_normal(head_count)) if window else None
        attended = T.attend_paged(q, kv_write, slots, scale=head_size**-0.5, window=window, sinks=sinks)
        self._program = T.Program(backend, [q, k, v, *slots, table], [attended])

    def __call__(self, inputs, rows, page_count=8):
        return self._program(*(values[rows] for values in inputs), PAGE_TABLE[:page_count])[0].copy()


def make_inputs(head_count, kv_head_count, head_size, lengths):
    """Two sequences, whose pages start at entries 0 and 4 of the table."""
    q = draw_normal(sum(lengths), head_count, head_size)
    k, v = draw_normal(2, sum(lengths), kv_head_count, head_size)
    indices = np.concatenate([np.arange(length, dtype=np.int32) for length in lengths])
    return q, k, v, np.repeat(np.int32([0, 4])[: len(lengths)], lengths), indices


@pytest.mark.parametrize("shape", SHAPES)
def test_paged_attention_matches_cpu_and_is_batch_invariant(gpu, shape):
    inputs = make_inputs(*shape[:3], (203, 7))
    attend = PagedAttention(gpu, *shape)
    actual = attend(inputs, slice(None))
    assert compute_relative_error(actual, PagedAttention(open_backend(), *shape)(inputs, slice(None))) < 1e-3
    for rows, page_count in (([202], 2), ([202], 8), ([3, 130, 209], 8)):  # in one block, split, and several tokens
        np.testing.assert_array_equal(attend(inputs, rows, page_count), actual[rows])


def test_exact_paged_attention_matches_cpu():
    inputs = make_inputs(2, 2, 24, (20, 7))
    backends = open_test_backend(exact=True), open_backend(exact=True)
    assert (
        compute_relative_error(*(PagedAttention(backend, 2, 2, 24, 9)(inputs, slice(None)) for backend in backends))
        < 1e-5
    )


def test_non_finite_value_affects_only_tokens_that_attend_to_it(gpu):
    inputs = make_inputs(6, 2, 24, (5, 3))
    inputs[2][3, 0, 0] = np.inf
    is_finite = np.isfinite(PagedAttention(gpu, *SHAPES[0])(inputs, slice(None), 5)).all(axis=(1, 2))
    assert is_finite.tolist() == [True, True, True, False, False, True, True, True]


@pytest.mark.parametrize(
    ("dtype", "exact", "tolerance"), [("f4", False, 2e-3), ("f4", True, 1e-5), ("f8", False, 1e-12)]
)
def test_dense_attention_and_gradients_match_cpu(dtype, exact, tolerance):
    token_count = 150 if HAS_GPU else 35
    q, dy = draw_normal(2, token_count, 4, 20).astype(dtype)
    k, v = draw_normal(2, token_count, 2, 20).astype(dtype)
    starts = np.where(np.arange(token_count) < 19, 0, 19).astype(np.int32)

    def compute_results(q, k, v, dy, starts):
        gradients = T.grad(lambda qkv: (T.attention(*qkv, starts=starts) * dy).sum())([q, k, v])
        return [T.attention(q, k, v, starts=starts), *gradients]

    results = (
        run_function(backend, compute_results, q, k, v, dy, starts)
        for backend in (open_test_backend(exact), open_backend())
    )
    for actual, expected in zip(*results, strict=True):
        assert compute_relative_error(actual, expected) < tolerance


def test_sparse_attention_and_gradients_match_cpu(gpu):
    q, k, v, _, indices = make_inputs(2, 1, 8, (23,))
    index_queries, index_keys = draw_normal(23, 2, 6), draw_normal(23, 6)
    index_keys[[1, 5, 9]] = 0  # tied scores
    sizes = {"block_size": 2, "max_block_count": 4}

    def compute_results(backend):
        pools = backend.reserve_pages(PageShape(1, 1, 8), 1), backend.reserve_slots(64 * 6, 1)
        for pool in pools:
            pool.commit_page(0)
        pages, index_pages = map(T.wrap_storage, pools)

        def build_graph(q, k, v, index_queries, index_keys, zeros, indices):
            slots = T.SlotMapping(zeros, indices)
            blocks = select_paged_blocks(
                index_queries, index_keys, index_pages, zeros, query_slots=slots, key_slots=slots, layer=0, **sizes
            )
            paged = attend_paged_blocks(
                q, T.store_kv(k, v, pages, zeros, slots, 0), slots, blocks, block_size=2, scale=0.3
            )

            def compute_loss(qkv):
                options = {"starts": zeros, "query_indices": indices, "scale": 0.3, **sizes}
                return T.tanh(attend_packed_blocks(*qkv, index_queries, index_keys, **options)).sum()

            return [paged, *T.grad(compute_loss)([q, k, v])]

        return run_function(backend, build_graph, q, k, v, index_queries, index_keys, 0 * indices, indices)

    for actual, expected in zip(compute_results(gpu), compute_results(open_backend()), strict=True):
        assert compute_relative_error(actual, expected) < 1e-5


def test_position_bias_matches_cpu(gpu):
    q, k, v, zeros, indices = make_inputs(2, 2, 8, (9,))

    def compute_output(backend):
        pool = backend.reserve_pages(PageShape(1, 2, 8), 1)
        pool.commit_page(0)

        def build_graph(q, k, v, zeros, indices):
            slots = T.SlotMapping(zeros, indices)
            kv_write = T.store_kv(k, v, T.wrap_storage(pool), zeros, slots, 0)
            return [
                T.attend_paged(q, kv_write, slots, scale=0.3, stops=zeros + 9, position_bias=T.array(draw_normal(2, 7)))
            ]

        return run_function(backend, build_graph, q, k, v, zeros, indices)[0]

    assert compute_relative_error(compute_output(gpu), compute_output(open_backend())) < 1e-3
