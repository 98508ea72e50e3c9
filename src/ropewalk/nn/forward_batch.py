"""The inputs of a forward pass: the only view that a model has of a batch and its KV cache."""

from typing import NamedTuple, Protocol, Self

from ropewalk import tensor as T
from ropewalk.nn.cache_spec import BlockKeySpec, KVCacheSpec, RecurrentStateSpec
from ropewalk.nn.lookup_table import LookupTable
from ropewalk.tensor.views import slice_axis

Positions = T.Array | tuple[T.Array, ...]  # [token_count], or one such array for each axis of M-RoPE


def gather_rows(indices: T.Array | None, x: T.Array) -> T.Array:
    """Return the rows of `x` at `indices`, or all of `x` if `indices` is None."""
    return x if indices is None else x[indices]


class ImageEmbeddings(NamedTuple):
    """The vision encoder's outputs for a batch, and the tokens that they replace."""

    embeddings: T.Array  # [image_token_count, hidden_size], or several such parts side by side
    slot_indices: T.Array  # [token_count]: each token's row of `embeddings`, or -1 for a text token

    def select_part(self, part_index: int, hidden_size: int) -> Self:
        """Return a copy with only the columns of one part of `embeddings`."""
        columns = range(part_index * hidden_size, (part_index + 1) * hidden_size)
        return self._replace(embeddings=slice_axis(self.embeddings, 1, columns))

    def merge_with_text(self, text_embeddings: T.Array | float) -> T.Array:
        """Return `text_embeddings` [token_count, hidden_size] with the rows of image tokens replaced."""
        is_text = self.slot_indices.reshape(self.slot_indices.shape[0], 1) < 0
        return T.where(is_text, text_embeddings, self.embeddings[self.slot_indices])


class BlockIndex(NamedTuple):
    """What selects the blocks that sparse attention reads. See `T.select_paged_blocks`."""

    spec: BlockKeySpec
    queries: T.Array  # [query_count, head_count, key_size]
    keys: T.Array  # [token_count, key_size]
    max_block_count: int


class ForwardBatch(Protocol):
    """The new tokens of several sequences, concatenated."""

    @property
    def token_ids(self) -> T.Array: ...

    @property
    def positions(self) -> Positions: ...

    @property
    def images(self) -> ImageEmbeddings | None: ...

    @property
    def logits_indices(self) -> T.Array | None:
        """The indices of the tokens whose logits are requested, or None for all."""

    @property
    def top_k_filter(self) -> T.Array | None:
        """For each requested row, which of its largest logits are needed: the `top_k` of `T.linear`."""

    def lookup_rows(self, table: LookupTable) -> T.Array:
        """Return each token's rows of `table`, concatenated: [token_count, table.output_size]."""

    def get_recurrent_state(self, spec: RecurrentStateSpec) -> T.RecurrentState | T.Array:
        """Return the `state` argument of the recurrent op that declared `spec`."""

    def store_kv(self, spec: KVCacheSpec, k: T.Array, v: T.Array) -> None:
        """Write every token's key and value, [token_count, head_count, head_size], to the cache `spec`."""

    def attend(
        self,
        spec: KVCacheSpec,
        q: T.Array,
        scale: float,
        query_indices: T.Array | None,
        sinks: T.Array | None = None,
        always_causal: bool = False,
    ) -> T.Array:
        """Return attention over the cache `spec` for `q`: the tokens at `query_indices`, or all.

        `store_kv` must have been called for that cache. With `always_causal`, images are not bidirectional.
        """

    def attend_blocks(
        self, spec: KVCacheSpec, q: T.Array, scale: float, query_indices: T.Array | None, index: BlockIndex
    ) -> T.Array:
        """Store the keys of `index`, and return causal attention as `attend` does, over the blocks that it selects."""


class PackedBatch:
    """A differentiable batch of complete sequences, without a KV cache. `positions` restart at 0 in each sequence."""

    top_k_filter = None
    images: ImageEmbeddings | None = None
    positions: Positions
    table_rows: T.Array | None = None  # the result of `LookupTable.read_packed`; required if `token_ids` is traced
    _last_visible_indices: T.Array | None = None

    def __init__(self, token_ids: T.Array, positions: T.Array, logits_indices: T.Array | None = None) -> None:
        self.token_ids = token_ids
        self.positions = positions
        self.logits_indices = logits_indices
        self._token_indices = positions
        self._sequence_starts = T.arange(len(token_ids)) - positions
        self._stored_kv: dict[int, tuple[T.Array, T.Array]] = {}  # by cache index

    def set_images(self, images: ImageEmbeddings, rotary_positions: Positions, last_visible_indices: T.Array) -> None:
        """Add images, which change the rotary positions and let each token attend up to `last_visible_indices`."""
        self.images = images
        self.positions = rotary_positions
        self._last_visible_indices = last_visible_indices

    def lookup_rows(self, table: LookupTable) -> T.Array:
        if self.table_rows is None:
            self.table_rows = T.array(table.read_packed(self.token_ids.numpy(), self._token_indices.numpy()))
        return self.table_rows

    def get_recurrent_state(self, spec: RecurrentStateSpec) -> T.Array:
        return self._token_indices

    def store_kv(self, spec: KVCacheSpec, k: T.Array, v: T.Array) -> None:
        self._stored_kv[spec.cache_index] = k, v

    def attend(
        self,
        spec: KVCacheSpec,
        q: T.Array,
        scale: float,
        query_indices: T.Array | None,
        sinks: T.Array | None = None,
        always_causal: bool = False,
    ) -> T.Array:
        """Return attention within each sequence for `q`: the tokens at `query_indices`, or all."""
        k, v = self._stored_kv[spec.cache_index]
        window = spec.sliding_window
        starts = self._sequence_starts
        if self._last_visible_indices is None or always_causal:
            starts = gather_rows(query_indices, starts)
            return T.attention(q, k, v, scale=scale, window=window, starts=starts, places=query_indices, sinks=sinks)
        if window:  # measured from the query itself, not from its last visible token
            starts = T.maximum(starts, T.arange(len(starts)) + (1 - min(window, len(starts))))
        starts = gather_rows(query_indices, starts)
        last_indices = gather_rows(query_indices, self._last_visible_indices)
        return T.attention(q, k, v, scale=scale, starts=starts, places=last_indices, sinks=sinks)

    def attend_blocks(
        self, spec: KVCacheSpec, q: T.Array, scale: float, query_indices: T.Array | None, index: BlockIndex
    ) -> T.Array:
        block_size = index.spec.block_size
        if len(index.keys) // block_size <= index.max_block_count:  # every block is selected
            return self.attend(spec, q, scale, query_indices, always_causal=True)
        return T.attend_packed_blocks(
            q,
            *self._stored_kv[spec.cache_index],
            index.queries,
            index.keys,
            starts=gather_rows(query_indices, self._sequence_starts),
            query_indices=T.arange(len(q)) if query_indices is None else query_indices,
            block_size=block_size,
            max_block_count=index.max_block_count,
            scale=scale,
        )
