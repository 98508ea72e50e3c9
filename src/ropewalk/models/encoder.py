"""The parts that bidirectional encoders share. An architecture supplies the embedding and the layers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol, cast

from ropewalk import nn
from ropewalk import tensor as T
from ropewalk.models.decoder import DecoderLayer
from ropewalk.nn.cache_spec import deduplicate_cache_specs


class EncoderBatch(nn.ForwardBatch, Protocol):
    """A batch of complete texts. A sliding window of w covers the w - 1 tokens on each side of a query."""

    @property
    def token_types(self) -> T.Array | None:
        """[token_count]: 1 in the second text of a pair, and otherwise 0. None if there are no pairs."""

    def attend_with_bias(
        self, spec: nn.KVCacheSpec, q: T.Array, scale: float, query_indices: T.Array | None, position_bias: T.Array
    ) -> T.Array:
        """Like `attend`, with the `position_bias` of `T.attend_paged`."""


class EncoderLayer(DecoderLayer, Protocol):
    @property
    def attn(self) -> nn.Attention: ...


@dataclass(frozen=True)
class Encoder:
    """A text is encoded in one step, so layers of one type share a KV cache, and each overwrites the previous one's."""

    token_embd: T.Array
    token_types: T.Array | None
    position_embd: T.Array | None
    token_embd_norm: Callable[[T.Array], T.Array]
    layers: Sequence[EncoderLayer]
    output_norm: Callable[[T.Array], T.Array] | None = None
    bidirectional: ClassVar[bool] = True

    @property
    def vocab_size(self) -> int:
        return self.token_embd.shape[0]

    @property
    def attention_layers(self) -> list[nn.Attention]:
        return [layer.attn for layer in self.layers]

    @property
    def state_specs(self) -> list[nn.RecurrentStateSpec]:
        return []

    @property
    def cache_specs(self) -> list[nn.KVCacheSpec]:
        return deduplicate_cache_specs(layer.cache_spec for layer in self.attention_layers)

    def compute_hidden_states(self, batch: nn.ForwardBatch) -> T.Array:
        """Return the final hidden states at `batch.logits_indices`. The last layer computes only those rows."""
        hidden_states = T.lookup(self.token_embd, batch.token_ids)
        if self.token_types is not None:
            type_ids = cast(EncoderBatch, batch).token_types
            hidden_states = hidden_states + T.lookup(self.token_types, T.array([0]) if type_ids is None else type_ids)
        if self.position_embd is not None:
            assert isinstance(batch.positions, T.Array)
            hidden_states = hidden_states + T.lookup(self.position_embd, batch.positions)
        hidden_states = self.token_embd_norm(hidden_states)
        for layer in self.layers:
            hidden_states = layer(hidden_states, batch, batch.logits_indices if layer is self.layers[-1] else None)
        return self.output_norm(hidden_states) if self.output_norm else hidden_states


def get_symmetric_window(width: int) -> int:
    """Return the `sliding_window` of a KV cache for a window that a model's files state as its full `width`."""
    return width // 2 + 1
