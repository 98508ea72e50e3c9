"""Muse Glimmer's text model: Gemma 3's layers with SwiGLU, gated attention, and RoPE in sliding-window layers only."""

from dataclasses import dataclass

import numpy as np

from ropewalk import nn
from ropewalk import tensor as T
from ropewalk.formats import Checkpoint
from ropewalk.formats.hf.config import (
    HFConfig,
    HFModelType,
    TranslatedConfig,
    get_sliding_layer_mask,
    translate_decoder_sizes,
)
from ropewalk.formats.hf.rope import get_rope_parameters, translate_rope
from ropewalk.formats.metadata_tensors import move_metadata_to_tensors
from ropewalk.models import gemma3
from ropewalk.models.config import MAX_LAYERS, ModelConfig
from ropewalk.models.decoder import Decoder, build_cache_spec, load_attention, load_decoder, load_ffn
from ropewalk.models.spec import ArchitectureSpec
from ropewalk.models.weights import WeightSource

_PERIOD = 4
_POST_NORM_EPSILON = 1e-8  # GGUF has no key for it
_HF_DEFAULTS = {
    "hidden_size": 6656,
    "intermediate_size": 19968,
    "num_hidden_layers": 52,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e4,
    "sliding_window": 2048,
    "final_logit_softcapping": 20.0,
    "qk_scale_factor": 3.87,
    "output_multiplier": 26**-0.5,
}


@dataclass(frozen=True)
class MuseGlimmerDecoder(Decoder):
    embedding_epsilon: float = 0.0
    logit_scale: float = 1.0

    def embed_tokens(self, batch: nn.ForwardBatch) -> T.Array:
        return T.rms_norm(super().embed_tokens(batch), eps=self.embedding_epsilon)

    def compute_logits(self, hidden_states: T.Array, top_k_filter: T.Array | None = None) -> T.Array:
        return super().compute_logits(hidden_states * self.logit_scale, top_k_filter)


def build_muse_glimmer(config: ModelConfig, weights: WeightSource) -> Decoder:
    head_size = config.get_head_size(default=128)
    windows = config.get_sliding_windows(default_period=_PERIOD)
    rope = config.build_rope(
        mode="normal",
        dims=config.get_rotary_dims(head_size),
        base=config.get_float("rope.freq_base_swa", "rope.freq_base", default=1e4),
        **config.get_rope_scaling(),
    )

    def load_layer(index: int) -> gemma3.Gemma3Layer:
        def load_norm(name: str, epsilon: float = config.norm_epsilon) -> nn.RMSNorm:
            return weights.load_rms_norm(f"blk.{index}.{name}", config.hidden_size, epsilon)

        cache_spec = build_cache_spec(config, index, head_size, windows[index])
        layer_rope = rope if windows[index] else None
        attn = load_attention(config, weights, index, cache_spec, layer_rope, head_size**-0.5, use_qk_norm=True)
        attn.gate = weights.load_linear(f"blk.{index}.attn_gate", config.hidden_size, config.head_count * head_size)
        return gemma3.Gemma3Layer(
            attn_norm=load_norm("attn_norm"),
            attn=attn,
            post_attention_norm=load_norm("post_attention_norm", _POST_NORM_EPSILON),
            ffn_norm=load_norm("ffn_norm"),
            ffn=load_ffn(config, weights, index, T.silu),
            post_ffw_norm=load_norm("post_ffw_norm", _POST_NORM_EPSILON),
        )

    decoder = load_decoder(config, weights, load_layer, softcap=config.get_float("final_logit_softcapping", default=0))
    logit_scale = config.get_float("logit_scale", default=1.0)
    return MuseGlimmerDecoder(**vars(decoder), embedding_epsilon=config.norm_epsilon, logit_scale=logit_scale)


def _translate_config(config: HFConfig) -> TranslatedConfig:
    text = config.text
    text.validate_value("hidden_activation", "silu")
    text.validate_value("post_norm_eps", _POST_NORM_EPSILON)
    sizes = translate_decoder_sizes(text)
    is_local = np.arange(min(sizes["block_count"], MAX_LAYERS))[::-1] % _PERIOD != 0
    has_rope = text.get_floats("layer_rope_theta") != 0 if "layer_rope_theta" in text else is_local
    if "layer_types" in text:
        is_local = get_sliding_layer_mask(text)
    if not np.array_equal(has_rope, is_local):
        raise text.build_unsupported_error("layer_rope_theta", "Exactly the full-attention layers must have 0.")
    head_size = sizes["attention.key_length"]
    hyperparameters = sizes | translate_rope(get_rope_parameters(text))
    hyperparameters |= {
        "attention.sliding_window": text.get_integer("sliding_window"),
        "attention.sliding_window_pattern": is_local,
        "attention.q_norm_weight": np.full(head_size, text.get_float("qk_scale_factor")),
        "attention.k_norm_weight": np.ones(head_size),
        "final_logit_softcapping": text.get_float("final_logit_softcapping"),
        "logit_scale": text.get_float("output_multiplier"),
    }
    return TranslatedConfig(hyperparameters, config.tie_word_embeddings, config.eos_token_ids)


def _add_qk_norms(checkpoint: Checkpoint) -> Checkpoint:
    """GGUF has the constant scales of Q and K as the weights of each layer's norms."""
    layer_count = min(checkpoint.get_metadata("muse-glimmer.block_count", int) or 0, MAX_LAYERS)
    tensor_keys = {
        f"blk.{index}.attn_{name}_norm.weight": f"attention.{name}_norm_weight"
        for index in range(layer_count)
        for name in "qk"
    }
    return move_metadata_to_tensors(checkpoint, tensor_keys)


MUSE_GLIMMER = ArchitectureSpec(
    name="muse-glimmer",
    build_network=build_muse_glimmer,
    hf_model_types={
        "muse_glimmer": HFModelType(_translate_config, _HF_DEFAULTS, lambda root: root.get_section("text_config"))
    },
    hf_module_names=gemma3.HF_MODULE_NAMES | {"self_attn.gate_proj": "attn_gate"},
    normalize_checkpoint=_add_qk_norms,
    interleaves_qk=True,
    norm_weight_offset=1.0,
    offset_norm_pattern=r"^(attn|ffn|post_attention|post_ffw)_norm$",
)
