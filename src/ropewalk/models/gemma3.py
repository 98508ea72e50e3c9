"""Gemma 3's text model. Ollama's files name some metadata keys differently from llama.cpp's, and omit others."""

import math
from dataclasses import dataclass, replace

import numpy as np

from ropewalk import nn
from ropewalk import tensor as T
from ropewalk.formats import Checkpoint
from ropewalk.formats.architecture import DECODER_MODULE_NAMES
from ropewalk.formats.chat_templates import GEMMA_TEMPLATE
from ropewalk.formats.hf.config import (
    HFConfig,
    HFModelType,
    TranslatedConfig,
    get_sliding_layer_mask,
    translate_decoder_sizes,
)
from ropewalk.formats.hf.rope import get_rope_parameters, get_sliding_rope_base, translate_rope
from ropewalk.models.config import ModelConfig
from ropewalk.models.decoder import Decoder, build_cache_spec, load_attention, load_decoder, load_ffn
from ropewalk.models.spec import ArchitectureSpec
from ropewalk.models.vision.gemma3 import GEMMA3_PROJECTOR
from ropewalk.models.weights import WeightSource

# Some hyperparameters have no metadata key, so they are inferred from the layer count.
_LAYER_COUNT_1B = 26
_LAYER_COUNT_4B = 34
_LAYER_COUNT_12B = 48
_LAYER_COUNT_27B = 62

_WINDOW_PATTERN_KEY = "attention.sliding_window_pattern"

HF_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
HF_MODULE_NAMES = DECODER_MODULE_NAMES | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}


@dataclass(frozen=True)
class Gemma3Layer:
    # GGUF conversion adds Gemma's 1 to these norm weights, so a plain RMSNorm is correct.
    attn_norm: nn.RMSNorm
    post_attention_norm: nn.RMSNorm
    ffn_norm: nn.RMSNorm
    post_ffw_norm: nn.RMSNorm
    attn: nn.Attention
    ffn: nn.GatedFFN

    def __call__(self, hidden_states: T.Array, batch: nn.ForwardBatch, output_indices: T.Array | None) -> T.Array:
        residual = nn.gather_rows(output_indices, hidden_states)
        attention_output = self.attn(self.attn_norm(hidden_states), batch, output_indices)
        hidden_states = residual + self.post_attention_norm(attention_output)
        return hidden_states + self.post_ffw_norm(self.ffn(self.ffn_norm(hidden_states)))


def build_gemma3(config: ModelConfig, weights: WeightSource) -> Decoder:
    head_size = config.get_head_size(default=256)
    sliding_windows = config.get_sliding_windows(default_period=6)
    scale = (config.hidden_size / config.head_count if config.layer_count == _LAYER_COUNT_27B else head_size) ** -0.5
    rotary_dims = config.get_rotary_dims(head_size)
    local_rope = config.build_rope(
        dims=rotary_dims, base=config.get_float("rope.freq_base_swa", "rope.local.freq_base", default=1e4)
    )
    is_scaled = config.layer_count in (_LAYER_COUNT_4B, _LAYER_COUNT_12B, _LAYER_COUNT_27B)
    global_rope = config.build_rope(
        dims=rotary_dims,
        base=config.get_float("rope.freq_base", "rope.global.freq_base", default=1e6),
        **config.get_rope_scaling(default_factor=8 if is_scaled else 1),
    )

    def load_layer(index: int) -> Gemma3Layer:
        def load_norm(name: str) -> nn.RMSNorm:
            return weights.load_rms_norm(f"blk.{index}.{name}", config.hidden_size, config.norm_epsilon)

        window = sliding_windows[index]
        cache_spec = build_cache_spec(config, index, head_size, window)
        rope = local_rope if window else global_rope
        return Gemma3Layer(
            attn=load_attention(config, weights, index, cache_spec, rope, scale, use_qk_norm=True),
            ffn=load_ffn(config, weights, index, T.gelu_tanh),
            attn_norm=load_norm("attn_norm"),
            post_attention_norm=load_norm("post_attention_norm"),
            ffn_norm=load_norm("ffn_norm"),
            post_ffw_norm=load_norm("post_ffw_norm"),
        )

    softcap = _get_softcap(config, has_sliding_window=any(sliding_windows))
    return load_decoder(config, weights, load_layer, embedding_scale=math.sqrt(config.hidden_size), softcap=softcap)


def _get_softcap(config: ModelConfig, has_sliding_window: bool) -> float:
    """Ollama's 1B file has a spurious softcap inherited from Gemma 2, which is ignored."""
    is_ollama_file = config.get_value(float, "rope.local.freq_base", "rope.global.freq_base") is not None
    if is_ollama_file and has_sliding_window and config.layer_count == _LAYER_COUNT_1B:
        return 0.0
    return config.get_float("final_logit_softcapping", default=0.0)


def _translate_config(config: HFConfig) -> TranslatedConfig:
    text = config.text
    hyperparameters = translate_decoder_sizes(text)
    text.validate_value("hidden_activation", "gelu_pytorch_tanh")
    hyperparameters["attention.scale"] = text.get_float("query_pre_attn_scalar", 256) ** -0.5
    hyperparameters["rope.freq_base_swa"] = get_sliding_rope_base(text)
    if "sliding_window" in text:
        hyperparameters["attention.sliding_window"] = text.get_integer("sliding_window")
        hyperparameters[_WINDOW_PATTERN_KEY] = (
            get_sliding_layer_mask(text) if "layer_types" in text else text.get_integer("sliding_window_pattern", 6)
        )
    if text.get("final_logit_softcapping"):
        hyperparameters["final_logit_softcapping"] = text.get_float("final_logit_softcapping")
    return TranslatedConfig(
        hyperparameters=hyperparameters | translate_rope(get_rope_parameters(text)),
        tie_word_embeddings=config.tie_word_embeddings,
        eos_token_ids=config.eos_token_ids,
    )


def _convert_window_pattern_to_period(model: Checkpoint) -> Checkpoint:
    """Replace a periodic mask from config.json by its period, the only form that llama.cpp reads."""
    key = f"{model.architecture}.{_WINDOW_PATTERN_KEY}"
    sliding_mask = model.metadata.get(key)
    if not model.path.is_dir() or not isinstance(sliding_mask, np.ndarray):
        return model
    period = int(np.pad(sliding_mask, (0, 1)).argmin()) + 1
    if not np.array_equal(sliding_mask, np.arange(1, len(sliding_mask) + 1) % period != 0):
        return model
    return replace(model, metadata={**model.metadata, key: period})


GEMMA3 = ArchitectureSpec(
    name="gemma3",
    build_network=build_gemma3,
    hf_model_types={
        "gemma3_text": HFModelType(_translate_config, HF_DEFAULTS),
        "gemma3": HFModelType(_translate_config, HF_DEFAULTS, lambda root: root.get_section("text_config")),
    },
    hf_module_names=HF_MODULE_NAMES,
    norm_weight_offset=1.0,
    add_space_prefix=False,  # Ollama's files never have the key
    default_template=GEMMA_TEMPLATE,
    projectors=(GEMMA3_PROJECTOR,),
    prepare_export=_convert_window_pattern_to_period,
)
