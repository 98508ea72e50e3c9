"""Multi-head self-attention."""

from collections.abc import Callable
from dataclasses import dataclass

from ropewalk import tensor as T
from ropewalk.nn.cache_spec import KVCacheSpec
from ropewalk.nn.forward_batch import BlockIndex, ForwardBatch, Positions, gather_rows
from ropewalk.nn.layers import Linear, RMSNorm
from ropewalk.nn.module import Module


@dataclass(eq=False)
class Attention(Module):
    """Grouped-query self-attention, with optional RoPE and per-head norms. The batch owns the KV cache.

    Without `k`, the layer reads the cache that an earlier layer wrote. Without `v`, the key projection is also the
    value projection.
    """

    cache_spec: KVCacheSpec
    rope: T.Rope | None
    scale: float
    q: Linear
    k: Linear | None
    v: Linear | None
    output: Linear
    q_norm: RMSNorm | None = None
    k_norm: RMSNorm | None = None
    v_norm: Callable[[T.Array], T.Array] | None = None
    sinks: T.Array | None = None  # [head_count]: a score that joins each softmax and has no value
    always_causal: bool = False  # even within an image that other layers attend to bidirectionally
    gated_output: bool = False  # each head of `q` is a query and then the logits of a sigmoid gate on its result
    gate: Linear | None = None  # computes those logits separately
    compute_query_scales: Callable[[T.Array], T.Array] | None = None  # maps positions to a factor for each query

    def __call__(self, x: T.Array, batch: ForwardBatch, query_indices: T.Array | None = None) -> T.Array:
        """Attend over `x` [token_count, hidden_size]. With `query_indices`, return only those tokens' rows."""
        self.store_kv(x, batch)
        return self.attend(gather_rows(query_indices, x), batch, query_indices)

    def store_kv(self, x: T.Array, batch: ForwardBatch) -> None:
        """Write the keys and values of all tokens `x` to the layer's cache, unless it shares another layer's."""
        if self.k is None:
            return
        projected_keys = self.k(x)
        k = self._split_heads(projected_keys, self.k_norm)
        v = self._split_heads(self.v(x) if self.v else projected_keys, self.v_norm)
        batch.store_kv(self.cache_spec, T.rope(k, batch.positions, self.rope) if self.rope else k, v)

    def attend(
        self, x: T.Array, batch: ForwardBatch, query_indices: T.Array | None, index: BlockIndex | None = None
    ) -> T.Array:
        """Return the layer's output for `x`, which has only the rows at `query_indices`, or all if that is None.

        With `index`, attention is sparse.
        """
        q = self.q(x)
        if self.gated_output:
            q, gate = T.split(q.reshape(x.shape[0], -1, 2 * self.cache_spec.head_size), 2, axis=2)
        q = self._split_heads(q, self.q_norm)
        if self.rope:
            q = T.rope(q, T.map_arrays(lambda axis: gather_rows(query_indices, axis), batch.positions), self.rope)
        if self.compute_query_scales:
            assert isinstance(batch.positions, T.Array)
            q = q * self.compute_query_scales(gather_rows(query_indices, batch.positions)).reshape(q.shape[0], 1, 1)
        if index:
            attended = batch.attend_blocks(self.cache_spec, q, self.scale, query_indices, index)
        else:
            attended = batch.attend(self.cache_spec, q, self.scale, query_indices, self.sinks, self.always_causal)
        if self.gated_output:
            attended = attended * T.sigmoid(gate)
        attended = attended.reshape(attended.shape[0], -1)
        return self.output(attended * T.sigmoid(self.gate(x)) if self.gate else attended)

    def select_position_axes(self, axes: tuple[T.Array, ...]) -> Positions:
        """Return all of the position `axes` if this layer uses M-RoPE, and otherwise the first."""
        return axes if self.rope and self.rope.sections else axes[0]

    def _split_heads(self, x: T.Array, norm: Callable[[T.Array], T.Array] | None) -> T.Array:
        x = x.reshape(x.shape[0], -1, self.cache_spec.head_size)
        return norm(x) if norm else x
