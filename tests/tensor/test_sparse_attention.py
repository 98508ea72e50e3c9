"""Indexed sparse attention against NumPy: over pages, and over packed sequences with gradients."""

import numpy as np
import pytest
from support.arrays import assert_close, assert_gradients, make_random_arrays

from ropewalk import InputError
from ropewalk import tensor as T
from ropewalk.backends import open_backend
from ropewalk.backends.interface import PAGE_SIZE, PageShape

SCALE = 0.3


def make_index(token_count, dtype):
    """Return index queries and keys of small integers, so that many scores are tied, at 0 and above."""
    queries, keys = make_random_arrays((token_count, 5, 19), (token_count, 19), seed=2)
    return (queries / 3).round().astype(dtype), keys.round().astype(dtype)


def attend_reference(q, k, v, index, positions, block_size, max_block_count):
    index_queries, index_keys = index
    group_size = q.shape[1] // k.shape[1]
    result = np.zeros_like(q)
    for token, position in enumerate(positions):
        tokens = np.arange(token - position, token + 1)
        blocks = tokens[: len(tokens) // block_size * block_size].reshape(-1, block_size)
        block_scores = np.maximum(index_queries[token] @ index_keys[blocks[:, -1]].T, 0).sum(0)
        visible = [*blocks[np.argsort(-block_scores, kind="stable")[:max_block_count]].ravel(), *tokens[blocks.size :]]
        weights = np.exp(SCALE * np.einsum("hc,thc->ht", q[token], k[visible].repeat(group_size, 1)))
        weights /= weights.sum(1, keepdims=True)
        result[token] = np.einsum("ht,thc->hc", weights, v[visible].repeat(group_size, 1))
    return result


@pytest.mark.parametrize(("block_size", "group_size", "head_size"), [(4, 3, 36), (8, 13, 16), (1, 1, 16)])
def test_paged_attention_matches_reference(block_size, group_size, head_size, target):
    lengths = [PAGE_SIZE + 14, 3]
    positions = np.concatenate([np.arange(length) for length in lengths], dtype=np.int32)
    shapes = [(len(positions), head_count, head_size) for head_count in (2 * group_size, 2, 2)]
    q, k, v = make_random_arrays(*shapes, dtype=np.float32)
    index = make_index(len(positions), np.float32)

    backend = open_backend(threads=2, exact=True)
    pages = T.wrap_storage(backend.reserve_pages(PageShape(1, 2, head_size), 3))
    key_pages = T.wrap_storage(backend.reserve_slots(2 * PAGE_SIZE // block_size * 19, 3))
    table = T.array([2, 0, 1])
    slots = T.SlotMapping(T.array(np.repeat([0, 2], lengths)), T.array(positions))
    options = {"query_slots": slots, "key_slots": slots, "layer": 1, "block_size": block_size, "max_block_count": 5}
    blocks = T.select_paged_blocks(*map(T.array, index), key_pages, table, **options)
    kv_write = T.store_kv(T.array(k), T.array(v), pages, table, slots, layer=0)
    result = T.attend_paged_blocks(T.array(q), kv_write, slots, blocks, block_size=block_size, scale=SCALE)
    assert_close(T.Program(backend, [], [result])()[0], attend_reference(q, k, v, index, positions, block_size, 5))


def test_packed_attention_and_gradients_match_reference(target):
    positions = np.concatenate([np.arange(length) for length in (3, 50, 150)])
    index = make_index(len(positions), np.float64)
    query_indices = np.arange(1, len(positions), 2)
    options = {
        "starts": T.array(query_indices - positions[query_indices]),
        "query_indices": T.array(query_indices),
        "block_size": 4,
        "max_block_count": 5,
        "scale": SCALE,
    }
    assert_gradients(
        lambda q, k, v: T.attend_packed_blocks(
            q[query_indices], k, v, T.array(index[0][query_indices]), T.array(index[1]), **options
        ),
        make_random_arrays(*[(len(positions), head_count, 4) for head_count in (2, 1, 1)]),
        lambda q, k, v: attend_reference(q, k, v, index, positions, 4, 5)[query_indices],
    )


def test_unsupported_block_size_raises_input_error():
    x = T.ones((3, 1, 4))
    indices = {"starts": T.zeros(3, np.int32), "query_indices": T.arange(3)}
    with pytest.raises(InputError, match="block_size must be one of"):
        T.attend_packed_blocks(x, x, x, x, T.ones((3, 4)), **indices, block_size=3, max_block_count=1, scale=1)
