"""The parts that decoder-only transformers share. An architecture supplies the layers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, is_dataclass
from functools import partial
from typing import Any, ClassVar, Literal, Protocol

from ropewalk import nn
from ropewalk import tensor as T
from ropewalk.models.config import ModelConfig
from ropewalk.models.weights import WeightSource
from ropewalk.nn.cache_spec import deduplicate_cache_specs
from ropewalk.tensor.linear_algebra import project_to_rank


class DecoderLayer(Protocol):
    """A dataclass. Its attention and recurrent sublayers, at any depth of its fields, declare what is cached."""

    def __call__(self, hidden_states: T.Array, batch: nn.ForwardBatch, output_indices: T.Array | None) -> T.Array:
        """Update the cache with every token. Return the hidden states at `output_indices`, or all if it is None."""


@dataclass(frozen=True)
class Decoder:
    token_embd: T.Array
    layers: Sequence[DecoderLayer]
    output_norm: Callable[[T.Array], T.Array]
    output: nn.Linear
    embedding_scale: float = 1.0
    softcap: float = 0.0
    lookup_table: nn.LookupTable | None = None  # the table that the forward pass reads from disk
    deepstack_layer_count: int = 0  # leading layers after which further embeddings are added to image tokens
    token_embd_low_rank: tuple[T.Array, T.Array] | None = None  # see `WeightSource.load_embedding_adapter`
    bidirectional: ClassVar[bool] = False

    @property
    def vocab_size(self) -> int:
        return self.token_embd.shape[0]

    @property
    def cache_specs(self) -> list[nn.KVCacheSpec]:
        modules = _iterate_sublayers(self.layers)
        return deduplicate_cache_specs(module.cache_spec for module in modules if hasattr(module, "cache_spec"))

    @property
    def attention_layers(self) -> list[nn.Attention]:
        return [module for module in _iterate_sublayers(self.layers) if isinstance(module, nn.Attention)]

    @property
    def state_specs(self) -> list[nn.RecurrentStateSpec]:
        """The `state_spec` of each sublayer that has one."""
        return [module.state_spec for module in _iterate_sublayers(self.layers) if hasattr(module, "state_spec")]

    @property
    def image_embedding_size(self) -> int:
        """The size of the vision encoder's output for a token: its embedding, then one for each deepstack layer."""
        return self.token_embd.shape[1] * (1 + self.deepstack_layer_count)

    def __call__(self, batch: nn.ForwardBatch) -> T.Array:
        return self.compute_logits(self.compute_hidden_states(batch), batch.top_k_filter)

    def compute_hidden_states(self, batch: nn.ForwardBatch, recomputed_layer_count: int = 0) -> T.Array:
        """Return the final hidden states at `batch.logits_indices`. The last layer computes only those rows.

        The first `recomputed_layer_count` layers use gradient checkpointing.
        """
        hidden_states = self.embed_tokens(batch)
        for layer_index, layer in enumerate(self.layers):
            output_indices = batch.logits_indices if layer is self.layers[-1] else None
            apply_layer = partial(layer, batch=batch, output_indices=output_indices)
            if layer_index < recomputed_layer_count:
                hidden_states = T.recompute(apply_layer)(hidden_states)
            else:
                hidden_states = apply_layer(hidden_states)
            if batch.images and layer_index < self.deepstack_layer_count:
                deepstack = batch.images.select_part(layer_index + 1, hidden_states.shape[1])
                hidden_states = hidden_states + nn.gather_rows(output_indices, deepstack.merge_with_text(0.0))
        return self.output_norm(hidden_states)

    def select_position_axes(self, axes: tuple[T.Array, ...]) -> nn.Positions:
        """Return all of the position `axes` if the model uses M-RoPE, and otherwise the first."""
        return next((layer.select_position_axes(axes) for layer in self.attention_layers), axes[0])

    def embed_tokens(self, batch: nn.ForwardBatch) -> T.Array:
        """Return the input of the first layer. Image embeddings are not scaled."""
        embeddings = T.lookup(self.token_embd, batch.token_ids)
        if factors := self.token_embd_low_rank:
            embeddings = embeddings + project_to_rank(T.lookup(factors[0], batch.token_ids), factors[1])
        embeddings = embeddings * self.embedding_scale
        if not batch.images:
            return embeddings
        return batch.images.select_part(0, embeddings.shape[1]).merge_with_text(embeddings)

    def compute_logits(self, hidden_states: T.Array, top_k_filter: T.Array | None = None) -> T.Array:
        """Return [rows, vocab_size]. With `top_k_filter`, only each row's largest logits need be computed."""
        if self.softcap:  # the cap can round unequal logits to one value, so the top k depend on all of them
            return T.softcap(self.output(hidden_states), self.softcap)
        return self.output(hidden_states, top_k_filter)


def _iterate_sublayers(modules: Iterable[object]) -> Iterator[Any]:
    for module in modules:
        if is_dataclass(module):
            yield module
            yield from _iterate_sublayers(vars(module).values())


def load_decoder(
    config: ModelConfig,
    weights: WeightSource,
    load_layer: Callable[[int], DecoderLayer],
    embedding_scale: float = 1.0,
    softcap: float = 0.0,
    output_norm: Callable[[T.Array], T.Array] | None = None,
) -> Decoder:
    """Load the embedding, the output head, and `load_layer(layer_index)` for each layer.

    `output_norm` replaces the final RMSNorm.
    """
    vocab_size = weights.get_row_count("token_embd.weight")
    return Decoder(
        layers=[load_layer(layer_index) for layer_index in range(config.layer_count)],
        token_embd=weights.load_matrix("token_embd.weight", vocab_size, config.hidden_size),
        output=weights.load_linear("output", config.hidden_size, vocab_size, tied_to="token_embd.weight"),
        output_norm=output_norm or weights.load_rms_norm("output_norm", config.hidden_size, config.norm_epsilon),
        embedding_scale=embedding_scale,
        softcap=softcap,
        token_embd_low_rank=weights.load_embedding_adapter("token_embd.weight"),
    )


def build_cache_spec(
    config: ModelConfig, layer_index: int, head_size: int, sliding_window: int | None = None
) -> nn.KVCacheSpec:
    """Return the spec of a KV cache that belongs to the layer `layer_index`."""
    head_count = config.get_layer_config(layer_index).kv_head_count
    if not head_count:
        raise config.checkpoint.build_error(f"layer {layer_index} has attention, but its KV head count is 0")
    return nn.KVCacheSpec(head_count, head_size, sliding_window, cache_index=layer_index)


def load_attention(
    config: ModelConfig,
    weights: WeightSource,
    layer_index: int,
    cache_spec: nn.KVCacheSpec,
    rope: T.Rope | None,
    default_scale: float,
    use_qk_norm: bool,
    gated_output: bool = False,
    projections: Literal["kv", "k", ""] = "kv",
) -> nn.Attention:
    """Load one layer's self-attention. The metadata key `attention.scale` overrides `default_scale`.

    `projections` says which of the key and value matrices the layer has.
    """
    prefix = f"blk.{layer_index}.attn_"
    head_size = cache_spec.head_size
    query_size = config.get_layer_config(layer_index).head_count * head_size
    kv_size = cache_spec.head_count * head_size
    return nn.Attention(
        cache_spec=cache_spec,
        gated_output=gated_output,
        rope=rope,
        scale=config.get_float("attention.scale", default=0.0) or default_scale,
        q=weights.load_linear(prefix + "q", config.hidden_size, 2 * query_size if gated_output else query_size),
        k=weights.load_linear(prefix + "k", config.hidden_size, kv_size) if projections else None,
        v=weights.load_linear(prefix + "v", config.hidden_size, kv_size) if "v" in projections else None,
        output=weights.load_linear(prefix + "output", query_size, config.hidden_size),
        q_norm=weights.load_rms_norm(prefix + "q_norm", head_size, config.norm_epsilon) if use_qk_norm else None,
        k_norm=weights.load_rms_norm(prefix + "k_norm", head_size, config.norm_epsilon)
        if use_qk_norm and projections
        else None,
    )


def load_ffn(
    config: ModelConfig, weights: WeightSource, layer_index: int, activation: Callable[[T.Array], T.Array]
) -> nn.GatedFFN:
    """Load one layer's gated feed-forward network."""
    prefix = f"blk.{layer_index}.ffn_"
    intermediate_size = config.get_layer_config(layer_index).intermediate_size
    gate = weights.load_linear(prefix + "gate", config.hidden_size, intermediate_size)
    up = weights.load_linear(prefix + "up", config.hidden_size, intermediate_size)
    down = weights.load_linear(prefix + "down", intermediate_size, config.hidden_size)
    return nn.GatedFFN(gate, up, down, activation)
