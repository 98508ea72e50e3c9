"""Indexed sparse attention: each query attends to its highest-scoring blocks of tokens, and to the incomplete block.

A block is `block_size` consecutive tokens of a sequence, and has one *index key*. Its score for a token is the sum over
the token's *index queries* of relu(query @ key). Ties go to the earlier block. The selection has no gradient.
"""

from typing import cast

from ropewalk.backends.interface import INDEX_DTYPE, PAGE_SIZE
from ropewalk.errors import InputError
from ropewalk.integer_math import ceil_div
from ropewalk.tensor.core import BOOL, Array, Op, format_type
from ropewalk.tensor.paged_attention import SlotMapping
from ropewalk.tensor.reductions import reduce_row_sum
from ropewalk.tensor.views import reshape, split

__all__ = ["attend_packed_blocks", "attend_paged_blocks", "select_paged_blocks"]

BLOCK_SIZES = (1, 2, 4, 8)  # a block must not span two slabs of a KV page
MASK_ALIGNMENT = 64  # both axes of a mask are padded to this, so that kernels load whole vectors

_STORE_BLOCK_KEYS = Op("store_block_keys")
_SELECT_BLOCKS = Op("select_blocks")
_ATTEND_BLOCKS = Op("attend_blocks")

_BLOCK_MASK = Op("block_mask")  # bool [query, key]
# The ops of `dense_attention`, with a mask as their last input. Its last axis is that of the resident tokens.
_MASKED_FORWARD = Op("masked_attention_forward")
_MASKED_QUERY_GRADIENT = Op("masked_attention_query_gradient")
_MASKED_KEY_GRADIENT = Op("masked_attention_key_gradient")


def _validate_index(queries: Array, keys: Array, block_size: int, max_block_count: int) -> None:
    if (queries.ndim, keys.ndim) != (3, 2) or (queries.shape[2], queries.dtype) != (keys.shape[1], keys.dtype):
        raise InputError(f"The index queries {format_type(queries)} do not fit the index keys {format_type(keys)}.")
    if block_size not in BLOCK_SIZES or max_block_count < 1:
        raise InputError(
            f"block_size must be one of {BLOCK_SIZES} and max_block_count positive, "
            f"not {block_size} and {max_block_count}."
        )


def _validate_token_arrays(x: Array, *arrays: Array) -> None:
    if any((values.dtype, values.shape) != (INDEX_DTYPE, x.shape[:1]) for values in arrays):
        raise InputError(f"Each row of {format_type(x)} needs one int32 in every index array.")


def select_paged_blocks(
    queries: Array,
    keys: Array,
    pages: Array,
    table: Array,
    *,
    query_slots: SlotMapping,
    key_slots: SlotMapping,
    layer: int,
    block_size: int,
    max_block_count: int,
) -> Array:
    """Store the index keys of completed blocks, and return each query's blocks as int32 [queries, max_block_count].

    queries: [query_count, head_count, key_size].
    keys: [token_count, key_size]. Only the row of a block's last token is used.
    pages: slot storage, each [layer][block][key_size], which `table` indexes.

    A row is in ascending order. Entries beyond the query's number of complete blocks are undefined.
    """
    _validate_index(queries, keys, block_size, max_block_count)
    _validate_token_arrays(queries, *query_slots)
    _validate_token_arrays(keys, *key_slots)
    layer_size = PAGE_SIZE // block_size * keys.shape[1]
    if not 0 <= layer < pages.data.float_count // layer_size or (keys.dtype, table.dtype) != (pages.dtype, INDEX_DTYPE):
        raise InputError(f"The index keys {format_type(keys)} of layer={layer} do not fit the pages.")
    params = {"offset": layer * layer_size, "block_size": block_size}
    key_write = _STORE_BLOCK_KEYS.make_node([pages, table, keys, *key_slots], (0,), keys.dtype, **params)
    inputs = [pages, table, queries, *query_slots, key_write]
    return _SELECT_BLOCKS.make_node(inputs, (queries.shape[0], max_block_count), INDEX_DTYPE, **params)


def attend_paged_blocks(
    queries: Array, kv_write: Array, query_slots: SlotMapping, blocks: Array, *, block_size: int, scale: float
) -> Array:
    """Like `attend_paged`, over only `blocks`, a result of `select_paged_blocks`, and each query's incomplete block."""
    pages, _, _, table, *_ = cast(tuple[Array, ...], kv_write.inputs)
    page_shape = pages.data.shape
    _validate_token_arrays(queries, *query_slots)
    if (
        (queries.shape[2:], queries.dtype) != ((page_shape.head_size,), pages.dtype)
        or queries.shape[1] % page_shape.head_count
        or (blocks.op, blocks.shape[0]) != (_SELECT_BLOCKS, queries.shape[0])
        or block_size not in BLOCK_SIZES
    ):
        raise InputError(f"queries {format_type(queries)} do not fit {page_shape} and blocks {format_type(blocks)}.")
    inputs = [pages, table, queries, *query_slots, blocks, kv_write]
    layer = kv_write.get_param("layer")
    return _ATTEND_BLOCKS.make_node(
        inputs, queries.shape, queries.dtype, layer=layer, block_size=block_size, scale=scale
    )


def _compute_masked_forward(q: Array, *other_inputs: Array, scale: float) -> list[Array]:
    """Return the output and the base-2 logsumexp values, both flat."""
    *kernel_inputs, mask = other_inputs
    shape = (q.size + q.shape[0] * q.shape[1],)
    return split(_MASKED_FORWARD.make_node([q, *kernel_inputs, mask.T], shape, q.dtype, scale=scale), [q.size])


_MASKED_ATTENTION = Op(
    "masked_attention",
    definition=lambda q, *others, scale: reshape(_compute_masked_forward(q, *others, scale=scale)[0], q.shape),
)


@_MASKED_ATTENTION.register_gradient
def _differentiate_masked_attention(
    dy: Array, y: Array, q: Array, k: Array, v: Array, starts: Array, stops: Array, mask: Array, scale: float
) -> tuple[Array | None, ...]:
    _, logsumexp = _compute_masked_forward(q, k, v, starts, stops, mask, scale=scale)
    inputs = [q, k, v, starts, stops, dy, logsumexp, reduce_row_sum(dy * y)]
    dk, dv = _MASKED_KEY_GRADIENT.make_node([*inputs, mask], (2, *k.shape), q.dtype, scale=scale)
    return _MASKED_QUERY_GRADIENT.make_node([*inputs, mask.T], q.shape, q.dtype, scale=scale), dk, dv, None, None, None


def attend_packed_blocks(
    q: Array,
    k: Array,
    v: Array,
    index_queries: Array,
    index_keys: Array,
    *,
    starts: Array,
    query_indices: Array,
    block_size: int,
    max_block_count: int,
    scale: float,
) -> Array:
    """Return causal sparse attention over concatenated sequences, differentiable in `q`, `k` and `v`.

    `query_indices` has each query's index among the keys, and `starts` that of the first token of its sequence. The
    index is as in `select_paged_blocks`. Raises InputError for inconsistent arguments.
    """
    _validate_index(index_queries, index_keys, block_size, max_block_count)
    _validate_token_arrays(q, starts, query_indices)
    if (
        not q.ndim == k.ndim == 3
        or (k.shape, q.shape[2]) != (v.shape, k.shape[2])
        or 0 in k.shape
        or q.shape[1] % k.shape[1]
        or (len(q), len(k)) != (len(index_queries), len(index_keys))
        or {k.dtype, v.dtype, index_keys.dtype} != {q.dtype}
    ):
        raise InputError(f"The shapes of q {q.shape}, k {k.shape}, v {v.shape} and the index are incompatible.")
    mask_shape = tuple(ceil_div(len(x), MASK_ALIGNMENT) * MASK_ALIGNMENT for x in (q, k))
    mask = _BLOCK_MASK.make_node(
        [index_queries, index_keys, starts, query_indices],
        mask_shape,
        BOOL,
        block_size=block_size,
        max_block_count=max_block_count,
    )
    return _MASKED_ATTENTION.make_node([q, k, v, starts, query_indices + 1, mask], q.shape, q.dtype, scale=scale)
