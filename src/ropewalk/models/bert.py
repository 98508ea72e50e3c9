"""BERT: bidirectional attention, with a norm after each residual.

RoBERTa and XLM-R differ only in their tokenizers and first position. Nomic's variant has RoPE and a gated FFN.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from ropewalk import nn
from ropewalk import tensor as T
from ropewalk.formats import Checkpoint
from ropewalk.formats.hf.config import HFConfig, HFModelType, TranslatedConfig
from ropewalk.models.config import ModelConfig
from ropewalk.models.decoder import build_cache_spec, load_attention, load_ffn
from ropewalk.models.encoder import Encoder
from ropewalk.models.spec import ArchitectureSpec
from ropewalk.models.weights import WeightSource

type FeedForward = Callable[[T.Array], T.Array]

HF_MODULE_NAMES = {
    "embeddings.word_embeddings": "token_embd",
    "embeddings.position_embeddings": "position_embd",
    "embeddings.token_type_embeddings": "token_types",
    "embeddings.LayerNorm": "token_embd_norm",
    "attention.self.query": "attn_q",
    "attention.self.key": "attn_k",
    "attention.self.value": "attn_v",
    "attention.output.dense": "attn_output",
    "attention.output.LayerNorm": "attn_output_norm",
    "intermediate.dense": "ffn_up",
    "output.dense": "ffn_down",
    "output.LayerNorm": "layer_output_norm",
    "pooler.dense": "cls",
    "classifier.dense": "cls",
    "classifier": "cls.output",
    "classifier.out_proj": "cls.output",
    "lm_head": "output",
}


@dataclass(frozen=True)
class BertLayer:
    attn: nn.Attention
    attn_output_norm: nn.LayerNorm
    ffn: FeedForward
    layer_output_norm: nn.LayerNorm

    def __call__(self, hidden_states: T.Array, batch: nn.ForwardBatch, output_indices: T.Array | None) -> T.Array:
        residual = nn.gather_rows(output_indices, hidden_states)
        hidden_states = self.attn_output_norm(residual + self.attn(hidden_states, batch, output_indices))
        return self.layer_output_norm(hidden_states + self.ffn(hidden_states))


def build_bert(config: ModelConfig, weights: WeightSource, has_token_types: bool = True) -> Encoder:
    def load_mlp(index: int) -> FeedForward:
        up = weights.load_linear(f"blk.{index}.ffn_up", config.hidden_size, config.intermediate_size)
        down = weights.load_linear(f"blk.{index}.ffn_down", config.intermediate_size, config.hidden_size)
        return nn.Sequential(up, T.gelu, down)

    return _load_encoder(config, weights, load_mlp, rope=None, has_token_types=has_token_types)


def build_nomic_bert(config: ModelConfig, weights: WeightSource) -> Encoder:
    rope = config.build_rope(
        mode="neox",
        dims=config.get_rotary_dims(config.get_head_size(default=config.hidden_size // config.head_count)),
        base=config.get_float("rope.freq_base", default=1e4),
        **config.get_rope_scaling(),
    )
    load_feed_forward = partial(load_ffn, config, weights, activation=T.silu)
    return _load_encoder(config, weights, load_feed_forward, rope, has_token_types=True)


def _load_encoder(
    config: ModelConfig,
    weights: WeightSource,
    load_feed_forward: Callable[[int], FeedForward],
    rope: T.Rope | None,
    has_token_types: bool,
) -> Encoder:
    epsilon = config.get_float("attention.layer_norm_epsilon", default=1e-12)
    head_size = config.get_head_size(default=config.hidden_size // config.head_count)
    cache_spec = build_cache_spec(config, 0, head_size)  # of all layers

    def load_embedding(name: str, row_count: int | None = None) -> T.Array:
        return weights.load_matrix(name, row_count or weights.get_row_count(name), config.hidden_size)

    def load_norm(name: str) -> nn.LayerNorm:
        return weights.load_layer_norm(name, config.hidden_size, epsilon)

    def load_layer(index: int) -> BertLayer:
        return BertLayer(
            attn=load_attention(config, weights, index, cache_spec, rope, head_size**-0.5, use_qk_norm=False),
            attn_output_norm=load_norm(f"blk.{index}.attn_output_norm"),
            layer_output_norm=load_norm(f"blk.{index}.layer_output_norm"),
            ffn=load_feed_forward(index),
        )

    return Encoder(
        token_embd=load_embedding("token_embd.weight"),
        token_types=load_embedding("token_types.weight") if has_token_types else None,
        position_embd=None if rope else load_embedding("position_embd.weight", config.context_length),
        token_embd_norm=load_norm("token_embd_norm"),
        layers=[load_layer(index) for index in range(config.layer_count)],
    )


def translate_config(config: HFConfig, skips_padding_positions: bool = False) -> TranslatedConfig:
    """With `skips_padding_positions`, as in RoBERTa, the first position is the padding token's id plus 1."""
    text = config.text
    text.validate_value("hidden_act", "gelu")
    text.validate_value("position_embedding_type", "absolute")
    text.validate_value("is_decoder", False)
    first_position = text.get_integer("pad_token_id", 1, minimum=0) + 1 if skips_padding_positions else 0
    hyperparameters = {
        "block_count": text.get_integer("num_hidden_layers", 12),
        "context_length": text.get_integer("max_position_embeddings", 512, first_position + 1) - first_position,
        "embedding_length": text.get_integer("hidden_size", 768),
        "feed_forward_length": text.get_integer("intermediate_size", 3072),
        "attention.head_count": text.get_integer("num_attention_heads", 12),
        "attention.layer_norm_epsilon": text.get_float("layer_norm_eps", 1e-12, allow_zero=True),
        "attention.causal": False,
        **({"first_position": first_position} if first_position else {}),
    }
    return TranslatedConfig(hyperparameters=hyperparameters, tie_word_embeddings=True, eos_token_ids=[])


def normalize_checkpoint(model: Checkpoint) -> Checkpoint:
    """Drop the bias of a masked-language head and the unused positions. Restore a one-row table's first axis."""
    tensors = {name: tensor for name, tensor in model.tensors.items() if name != "output.bias"}
    metadata = dict(model.metadata)
    first_position = metadata.pop(f"{model.architecture}.first_position", 0) if model.path.is_dir() else 0
    if (positions := tensors.get("position_embd.weight")) and 0 < first_position < positions.shape[0]:
        tensors["position_embd.weight"] = positions.slice_rows(first_position, positions.shape[0])
    if (types := tensors.get("token_types.weight")) and len(types.shape) == 1:
        tensors["token_types.weight"] = types.rearrange_elements((1, *types.shape), lambda row: row[None])
    return replace(model, metadata=metadata, tensors=tensors)


_ROBERTA_TYPE = HFModelType(partial(translate_config, skips_padding_positions=True), defaults={})
BERT = ArchitectureSpec(
    name="bert",
    build_network=build_bert,
    is_encoder=True,
    hf_model_types={
        "bert": HFModelType(translate_config, defaults={}),
        "roberta": _ROBERTA_TYPE,
        "xlm-roberta": _ROBERTA_TYPE,
    },
    hf_module_names=HF_MODULE_NAMES,
    normalize_checkpoint=normalize_checkpoint,
    uses_wordpiece=True,
    classifier_activation="tanh",
)
NOMIC_BERT = ArchitectureSpec(name="nomic-bert", build_network=build_nomic_bert, is_encoder=True)
