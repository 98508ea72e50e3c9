"""Forward batches for encoders, for sequences that share a prefix, and for reproducing the engine's attention."""

from collections.abc import Mapping, Sequence

from ropewalk import nn
from ropewalk import tensor as T
from ropewalk.backends.interface import PoolStorage
from ropewalk.engine.kv_cache.manager import plan_page_storage
from ropewalk.nn.cache_spec import deduplicate_cache_specs, get_pool_layer_index


class BidirectionalBatch(nn.PackedBatch):
    """The `EncoderBatch` of training: each token attends to its whole sequence, or to a window on both sides."""

    token_types = None

    def __init__(self, token_ids: T.Array, positions: T.Array, logits_indices: T.Array) -> None:
        super().__init__(token_ids, positions, logits_indices)
        same_sequence = self._sequence_starts[:, None] == self._sequence_starts
        self._same_sequence = same_sequence
        self._sequence_ends = self._sequence_starts + same_sequence.sum(-1) - 1

    def attend(
        self,
        spec: nn.KVCacheSpec,
        q: T.Array,
        scale: float,
        query_indices: T.Array | None,
        sinks: T.Array | None = None,
        always_causal: bool = False,
    ) -> T.Array:
        token_count = len(self.token_ids)
        radius = min(spec.sliding_window or token_count, token_count) - 1
        self._last_visible_indices = T.minimum(self._sequence_ends, T.arange(token_count) + radius)
        return super().attend(spec, q, scale, query_indices, sinks, always_causal)

    def attend_with_bias(
        self, spec: nn.KVCacheSpec, q: T.Array, scale: float, query_indices: T.Array | None, position_bias: T.Array
    ) -> T.Array:
        """The dense kernels take no bias, so this stores the scores [head_count, query_count, token_count]."""
        k, v = (array.transpose(1, 0, 2) for array in self._stored_kv[spec.cache_index])
        indices = T.arange(len(self.token_ids))
        radius = position_bias.shape[1] // 2
        offsets = T.minimum(T.maximum(indices - nn.gather_rows(query_indices, indices)[:, None], -radius), radius)
        scores = scale * (q.transpose(1, 0, 2) @ k.transpose(0, 2, 1))
        scores = scores + position_bias.T[offsets + radius].transpose(2, 0, 1)
        weights = T.softmax(T.where(nn.gather_rows(query_indices, self._same_sequence), scores, -1e30))
        return (weights @ v).transpose(1, 0, 2)


class TrainingPages:
    """Up to `page_count` KV pages for each of `cache_specs`, which hold one pack at a time."""

    def __init__(self, backend: T.Backend, cache_specs: Sequence[nn.KVCacheSpec], page_count: int) -> None:
        self.cache_specs = [
            spec for spec in deduplicate_cache_specs(cache_specs) if not isinstance(spec, nn.BlockKeySpec)
        ]
        self.page_count = page_count
        self.storages: dict[nn.KVCacheSpec, PoolStorage] = {}
        for spec in dict.fromkeys(self.cache_specs):
            reserve_pages, _ = plan_page_storage(backend, spec, self.cache_specs.count(spec))
            self.storages[spec] = reserve_pages(page_count)
        self._committed_count = 0

    def commit_pages(self, page_count: int) -> None:
        """Back the first `page_count` pages with memory."""
        assert page_count <= self.page_count
        for page in range(self._committed_count, page_count):
            for storage in self.storages.values():
                storage.commit_page(page)
            self._committed_count += 1


class SharedPrefixBatch(nn.PackedBatch):
    """A prefix is computed once, and its keys and values are copied for each sequence. See `packing.KeyLayout`.

    With `pages`, attention has the value that the engine computes from its KV cache, bit for bit, and the gradient of
    dense attention. Every other op is already the same in both, so training sees the sampler's log-probabilities.
    """

    def __init__(self, inputs: Mapping[str, T.Array], pages: TrainingPages | None) -> None:
        super().__init__(inputs["token_ids"], inputs["positions"], inputs["logits_indices"])
        self._inputs = inputs
        self._pages = pages

    def attend(
        self,
        spec: nn.KVCacheSpec,
        q: T.Array,
        scale: float,
        query_indices: T.Array | None,
        sinks: T.Array | None = None,
        always_causal: bool = False,
    ) -> T.Array:
        inputs = self._inputs
        k, v = (array[inputs["key_sources"]] for array in self._stored_kv[spec.cache_index])
        key_indices = nn.gather_rows(query_indices, inputs["key_indices"])
        positions = nn.gather_rows(query_indices, inputs["positions"])
        window = spec.sliding_window
        dense = T.attention(
            q, k, v, scale=scale, window=window, starts=key_indices - positions, places=key_indices, sinks=sinks
        )
        if self._pages is None:
            return dense
        q, k, v, sinks = T.map_arrays(T.stop_gradient, (q, k, v, sinks))
        kv_write = T.store_kv(
            k,
            v,
            T.wrap_storage(self._pages.storages[spec]),
            T.arange(self._pages.page_count),
            T.SlotMapping(inputs["key_first_pages"], inputs["key_positions"]),
            get_pool_layer_index(self._pages.cache_specs, spec),
        )
        query_slots = T.SlotMapping(inputs["key_first_pages"][key_indices], positions)
        paged = T.attend_paged(q, kv_write, query_slots, scale=scale, window=window, sinks=sinks)
        return T.stop_gradient(paged) + (dense - T.stop_gradient(dense))
