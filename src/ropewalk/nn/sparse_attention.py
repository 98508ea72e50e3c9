"""Self-attention over the blocks of tokens that a small indexer selects."""

from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np

from ropewalk import tensor as T
from ropewalk.nn.attention import Attention
from ropewalk.nn.cache_spec import BlockKeySpec
from ropewalk.nn.forward_batch import BlockIndex, ForwardBatch, Positions, gather_rows
from ropewalk.nn.layers import Linear, RMSNorm
from ropewalk.nn.module import Module
from ropewalk.nn.recurrent import CausalConvolution

_AXIS_COUNT = 3  # of M-RoPE


@dataclass(eq=False)
class SparseAttention(Module):
    """`attention`, restricted to each token's `max_block_count` best blocks and its incomplete block.

    A block's index key is the mean of its tokens' projections, normalized, and rotated at its first position. A step
    may end inside a block, so both of those are convolutions, which carry the earlier tokens as state.
    """

    attention: Attention
    cache_spec: BlockKeySpec
    max_block_count: int
    q: Linear
    k: Linear
    q_norm: RMSNorm
    k_norm: RMSNorm

    def __post_init__(self) -> None:
        name = f"index.{self.cache_spec.cache_index}"
        block_size = self.cache_spec.block_size
        averaging_weight = np.full((block_size, self.cache_spec.head_size), 1 / block_size)
        delaying_weight = np.repeat(np.eye(block_size, 1), _AXIS_COUNT, axis=1)
        self.pool_keys = CausalConvolution(f"{name}.keys", T.array(averaging_weight, self.k_norm.weight.dtype))
        self.delay_positions = CausalConvolution(f"{name}.positions", T.array(delaying_weight, np.float32))

    def __call__(self, x: T.Array, batch: ForwardBatch, query_indices: T.Array | None = None) -> T.Array:
        """Attend over `x` [token_count, hidden_size]. With `query_indices`, return only those tokens' rows."""
        self.attention.store_kv(x, batch)
        query_rows = gather_rows(query_indices, x)
        key_size = self.cache_spec.head_size
        queries = self.q_norm(self.q(query_rows).reshape(query_rows.shape[0], -1, key_size))
        keys = self.k_norm(self.pool_keys(self.k(x), batch)).reshape(x.shape[0], 1, key_size)
        if rope := self.attention.rope:
            queries = T.rope(
                queries, T.map_arrays(lambda axis: gather_rows(query_indices, axis), batch.positions), rope
            )
            keys = T.rope(keys, self._get_block_positions(batch), rope)
        index = BlockIndex(self.cache_spec, queries, keys.reshape(x.shape[0], key_size), self.max_block_count)
        return self.attention.attend(query_rows, batch, query_indices, index)

    def _get_block_positions(self, batch: ForwardBatch) -> Positions:
        """Return, for each token, the rotary position of the first token of the block that would end with it."""
        if isinstance(batch.positions, T.Array):
            return batch.positions - (self.cache_spec.block_size - 1)
        token_count = batch.token_ids.shape[0]
        columns = (
            axis.reshape(token_count, 1).astype(np.float32) * one_hot  # exact for positions below 2**24
            for axis, one_hot in zip(batch.positions, np.eye(_AXIS_COUNT, dtype=np.float32), strict=True)
        )
        delayed = self.delay_positions(reduce(add, columns), batch).astype(np.int32)
        return tuple(axis.reshape(token_count) for axis in T.split(delayed, _AXIS_COUNT, axis=1))
