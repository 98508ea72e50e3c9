"""ModernBERT: norms before each sublayer, RoPE, a gated FFN, and a symmetric sliding window in most layers."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ropewalk import nn
from ropewalk import tensor as T
from ropewalk.errors import ModelFileError
from ropewalk.formats import Checkpoint
from ropewalk.formats.hf.config import HFConfig, HFModelType, TranslatedConfig, get_sliding_layer_mask
from ropewalk.formats.hf.pooling import RANK_POOLING_KEY, PoolingType
from ropewalk.formats.hf.rope import get_rope_parameters, get_sliding_rope_base, translate_rope
from ropewalk.formats.rearrangement import concatenate_rows
from ropewalk.models.config import ModelConfig
from ropewalk.models.decoder import build_cache_spec, load_attention, load_ffn
from ropewalk.models.encoder import Encoder, get_symmetric_window
from ropewalk.models.spec import ArchitectureSpec
from ropewalk.models.weights import WeightSource

_ACTIVATIONS = {"gelu": T.gelu, "gelu_pytorch_tanh": T.gelu_tanh, "silu": T.silu, "swish": T.silu}
_HF_MODULE_NAMES = {
    "embeddings.tok_embeddings": "token_embd",
    "embeddings.norm": "token_embd_norm",
    "attn_norm": "attn_norm",
    "attn.Wqkv": "attn_qkv",
    "attn.Wo": "attn_output",
    "mlp_norm": "ffn_norm",
    "mlp.Wi": "ffn_up",
    "mlp.Wo": "ffn_down",
    "final_norm": "output_norm",
    "head.dense": "cls",
    "head.norm": "cls.norm",
    "classifier": "cls.output",
}


@dataclass(frozen=True)
class ModernBertLayer:
    attn_norm: nn.LayerNorm | None  # the first layer's input is already normalized
    attn: nn.Attention
    ffn_norm: nn.LayerNorm
    ffn: nn.GatedFFN

    def __call__(self, hidden_states: T.Array, batch: nn.ForwardBatch, output_indices: T.Array | None) -> T.Array:
        normalized = self.attn_norm(hidden_states) if self.attn_norm else hidden_states
        hidden_states = nn.gather_rows(output_indices, hidden_states) + self.attn(normalized, batch, output_indices)
        return hidden_states + self.ffn(self.ffn_norm(hidden_states))


def build_modern_bert(config: ModelConfig, weights: WeightSource) -> Encoder:
    epsilon = config.get_float("attention.layer_norm_epsilon", default=1e-5)
    head_size = config.get_head_size(default=config.hidden_size // config.head_count)
    period = config.get_count("attention.sliding_window_pattern", 3)  # the first layer of each has full attention
    window = get_symmetric_window(config.get_count("attention.sliding_window"))
    global_rope = config.build_rope(
        dims=head_size, base=config.get_float("rope.freq_base", default=160_000), **config.get_rope_scaling()
    )
    local_rope = config.build_rope(dims=head_size, base=config.get_float("rope.freq_base_swa", default=1e4))
    global_spec = build_cache_spec(config, 0, head_size)
    local_spec = replace(global_spec, sliding_window=window, cache_index=1)
    activation = _get_activation(config)

    def load_norm(name: str) -> nn.LayerNorm:
        if f"{name}.bias" in weights:
            return weights.load_layer_norm(name, config.hidden_size, epsilon)
        weight = weights.load_vector(f"{name}.weight", config.hidden_size)
        return nn.LayerNorm.from_attributes(weight=weight, bias=None, eps=epsilon)

    def load_layer(index: int) -> ModernBertLayer:
        cache_spec, rope = (local_spec, local_rope) if index % period else (global_spec, global_rope)
        return ModernBertLayer(
            attn_norm=load_norm(f"blk.{index}.attn_norm") if index else None,
            attn=load_attention(config, weights, index, cache_spec, rope, head_size**-0.5, use_qk_norm=False),
            ffn_norm=load_norm(f"blk.{index}.ffn_norm"),
            ffn=load_ffn(config, weights, index, activation),
        )

    vocab_size = weights.get_row_count("token_embd.weight")
    return Encoder(
        token_embd=weights.load_matrix("token_embd.weight", vocab_size, config.hidden_size),
        token_types=None,
        position_embd=None,
        token_embd_norm=load_norm("token_embd_norm"),
        layers=[load_layer(index) for index in range(config.layer_count)],
        output_norm=load_norm("output_norm"),
    )


def _get_activation(config: ModelConfig) -> Callable[[T.Array], T.Array]:
    name = config.get_value(str, "hidden_activation") or "gelu"
    if name not in _ACTIVATIONS:
        raise ModelFileError(
            f"{config.checkpoint.name}: hidden_activation {name!r} is none of {', '.join(_ACTIVATIONS)}."
        )
    return _ACTIVATIONS[name]


def _translate_config(config: HFConfig) -> TranslatedConfig:
    text = config.text
    layer_count = text.get_integer("num_hidden_layers", 22)
    period = text.get_integer("global_attn_every_n_layers", 3)
    if "layer_types" in text:
        sliding_mask = get_sliding_layer_mask(text)
        period = int(np.append(sliding_mask[1:], False).argmin()) + 1
        if not np.array_equal(sliding_mask, np.arange(layer_count) % period != 0):
            raise text.build_unsupported_error(
                "layer_types", "Full attention must recur at a fixed period from layer 0."
            )
    global_base = text.get_float("global_rope_theta", 160_000)
    local_base = text.get_float("local_rope_theta", 1e4 if "local_rope_theta" not in text.values else global_base)
    text = text.with_defaults({"rope_theta": global_base, "rope_local_base_freq": local_base})
    if text.get("classifier_pooling") not in (None, "cls", "mean"):
        raise text.build_unsupported_error("classifier_pooling", "It must be cls or mean.")
    hyperparameters = {
        "block_count": layer_count,
        "context_length": text.get_integer("max_position_embeddings", 8192),
        "embedding_length": text.get_integer("hidden_size", 768),
        "feed_forward_length": text.get_integer("intermediate_size", 1152),
        "attention.head_count": text.get_integer("num_attention_heads", 12),
        "attention.layer_norm_epsilon": text.get_float("norm_eps", 1e-5, allow_zero=True),
        "attention.causal": False,
        "attention.sliding_window": text.get_integer("local_attention", 128),
        "attention.sliding_window_pattern": period,
        "rope.freq_base_swa": get_sliding_rope_base(text),
        "hidden_activation": str(text.get("hidden_activation") or "gelu"),
        "classifier.activation": str(text.get("classifier_activation") or "gelu"),
        RANK_POOLING_KEY: int(PoolingType.MEAN if text.get("classifier_pooling") == "mean" else PoolingType.FIRST),
        **translate_rope(get_rope_parameters(text)),
    }
    return TranslatedConfig(hyperparameters=hyperparameters, tie_word_embeddings=True, eos_token_ids=[])


def _normalize_checkpoint(model: Checkpoint) -> Checkpoint:
    """Files store the gate as the first half of `ffn_up`. Separate matrices fuse with the activation."""
    tensors = dict(model.tensors)
    for name, tensor in model.tensors.items():
        if ".ffn_up." in name and (half := tensor.shape[0] // 2):
            tensors[name.replace("ffn_up", "ffn_gate")] = tensor.slice_rows(0, half)
            tensors[name] = tensor.slice_rows(half, tensor.shape[0])
    defaults = {
        f"{model.architecture}.{RANK_POOLING_KEY}": int(PoolingType.MEAN),  # as llama.cpp does without the key
        "tokenizer.ggml.normalizer.nfc": True,  # the tokenizer's normalization, which llama.cpp omits
    }
    return replace(model, metadata={**defaults, **model.metadata}, tensors=tensors)


def _merge_matrices(model: Checkpoint) -> Checkpoint:
    """Restore the fused tensors that llama.cpp requires."""
    tensors = dict(model.tensors)
    for merged, parts in {"attn_qkv": ("attn_q", "attn_k", "attn_v"), "ffn_up": ("ffn_gate", "ffn_up")}.items():
        for name in [name for name in tensors if f".{parts[0]}." in name]:
            rows = [tensors.pop(name.replace(parts[0], part)) for part in parts]
            tensors[name.replace(parts[0], merged)] = concatenate_rows(rows)
    return replace(model, tensors=tensors)


MODERN_BERT = ArchitectureSpec(
    name="modern-bert",
    build_network=build_modern_bert,
    is_encoder=True,
    hf_model_types={"modernbert": HFModelType(_translate_config, defaults={})},
    hf_module_names=_HF_MODULE_NAMES,
    normalize_checkpoint=_normalize_checkpoint,
    prepare_export=_merge_matrices,
    classifier_activation="gelu",
)
