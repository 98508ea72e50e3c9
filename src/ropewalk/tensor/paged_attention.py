"""Causal attention over a paged KV cache."""

from typing import NamedTuple, cast

import numpy as np

from ropewalk.backends.interface import INDEX_DTYPE, PAGE_SIZE
from ropewalk.errors import InputError
from ropewalk.tensor.core import Array, Op, array, format_type
from ropewalk.tensor.dense_attention import validate_sinks

__all__ = ["SlotMapping", "attend_paged", "load_kv", "store_kv"]

_STORE_KV = Op("store_kv")
_LOAD_KV = Op("load_kv")
_ATTEND = Op("attend")
_ATTEND_WITH_BIAS = Op("attend_with_bias")


class SlotMapping(NamedTuple):
    """The cache slots of tokens. Token t is in page `table[table_offsets[t] + indices[t] // PAGE_SIZE]`."""

    table_offsets: Array  # where the pages of the token's sequence start in the page table
    indices: Array  # within the sequence; causal and sliding-window masks use these


def _validate_slots(pages: Array, table: Array, slots: SlotMapping, layer: int, *per_token: Array) -> tuple[int, ...]:
    """Validate the index arrays and `layer`, and return the shape of the keys for `slots`."""
    for indices in (table, *slots, *per_token):
        has_wrong_length = indices is not table and indices.shape != slots.table_offsets.shape
        if indices.dtype != INDEX_DTYPE or indices.ndim != 1 or has_wrong_length:
            raise InputError(
                "The page table and the slot arrays must be 1-D int32, and the slot arrays of equal length; "
                f"not {format_type(indices)}."
            )
    page_shape = pages.data.shape
    if not 0 <= layer < page_shape.layer_count:
        raise InputError(f"Keys for layer={layer} do not fit {page_shape}.")
    return *slots.indices.shape, page_shape.head_count, page_shape.head_size


def store_kv(keys: Array, values: Array, pages: Array, table: Array, slots: SlotMapping, layer: int) -> Array:
    """Write `keys` and `values` to `slots` of `layer`. Returns an empty array that later readers must depend on."""
    shape = _validate_slots(pages, table, slots, layer)
    if not keys.shape == values.shape == shape or {keys.dtype, values.dtype} != {pages.dtype}:
        raise InputError(
            f"keys {format_type(keys)} and values {format_type(values)} do not fit the slots and pages, "
            f"which need {pages.dtype}{list(shape)}."
        )
    return _STORE_KV.make_node([pages, keys, values, table, *slots], (0,), keys.dtype, layer=layer)


def load_kv(pages: Array, table: Array, slots: SlotMapping, layer: int) -> tuple[Array, Array]:
    """Return the keys and values that an earlier program stored in `slots` of `layer`."""
    shape = _validate_slots(pages, table, slots, layer)
    keys = _LOAD_KV.make_node([pages, table, *slots], shape, pages.dtype, layer=layer, keys=True)
    values = _LOAD_KV.make_node([pages, table, *slots], shape, pages.dtype, layer=layer, keys=False)
    return keys, values


def attend_paged(
    queries: Array,
    kv_write: Array,
    query_slots: SlotMapping,
    *,
    scale: float,
    window: int | None = None,
    stops: Array | None = None,
    sinks: Array | None = None,
    position_bias: Array | None = None,
) -> Array:
    """Return causal attention, in the shape of `queries`, over the cache layer that `kv_write` has written to.

    `kv_write` is a result of `store_kv`. `queries` is [token_count, head_count, head_size], with a head count that is
    a multiple of the cache's. With `window`, the query at index i attends only to keys after i - window. With `stops`,
    each query attends to the keys before its stop instead of up to its own index; those keys must all be stored, and
    stops must not decrease. `sinks` is as in `attention`. Raises InputError for inconsistent arguments.

    `position_bias` [head_count, 2 * radius + 1] is added to the scaled scores. Its column is the key's index less the
    query's plus the radius, clamped to the table. It must be a constant, and excludes `sinks`.
    """
    if kv_write.op is not _STORE_KV:
        raise InputError(f"kv_write must be a result of store_kv, not {format_type(kv_write)}.")
    pages, _, _, table, *_ = cast(tuple[Array, ...], kv_write.inputs)
    layer = kv_write.get_param("layer")
    if window is not None and window < 1:
        raise InputError(f"window must be at least 1, not {window}.")
    stops = query_slots.indices + 1 if stops is None else stops
    token_count, kv_head_count, head_size = _validate_slots(pages, table, query_slots, layer, stops)
    if (
        queries.ndim != 3
        or queries.shape[::2] != (token_count, head_size)
        or queries.shape[1] % kv_head_count
        or queries.dtype != pages.dtype
    ):
        raise InputError(f"queries {format_type(queries)} do not fit {token_count} slots and {pages.data.shape}.")
    inputs = [queries, pages, kv_write, table, *query_slots, stops, *validate_sinks(sinks, queries)]
    if position_bias is not None:
        values = position_bias.numpy()
        if sinks is not None or values.ndim != 2 or len(values) != queries.shape[1] or values.shape[1] % 2 == 0:
            raise InputError(f"position_bias {format_type(position_bias)} must be [head_count, odd], without sinks.")
        # With a page of edge values on each side, a kernel clamps only the column of a page's first key.
        inputs.append(array(np.pad(values / scale, ((0, 0), (PAGE_SIZE, PAGE_SIZE)), "edge"), queries.dtype))
    op = _ATTEND if position_bias is None else _ATTEND_WITH_BIAS
    return op.make_node(inputs, queries.shape, queries.dtype, layer=layer, scale=scale, window=window)
