"""Llama, and the models that GGUF stores under its name, such as Mistral, SmolLM2 and SmolVLM's text model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ropewalk import nn
from ropewalk import tensor as T
from ropewalk.formats.hf.config import (
    HFConfig,
    HFModelType,
    TranslatedConfig,
    get_sliding_layer_mask,
    translate_decoder_sizes,
)
from ropewalk.formats.hf.json_config import JsonConfig
from ropewalk.formats.hf.rope import compute_frequency_factors, get_rope_parameters, translate_rope
from ropewalk.models.config import MAX_LAYERS, ModelConfig
from ropewalk.models.decoder import Decoder, build_cache_spec, load_attention, load_decoder, load_ffn
from ropewalk.models.moe import has_experts, load_moe
from ropewalk.models.spec import ArchitectureSpec
from ropewalk.models.vision.smolvlm import IDEFICS3_PROJECTOR
from ropewalk.models.weights import WeightSource

_WINDOW_PATTERN_KEY = "attention.sliding_window_pattern"

LLAMA_HF_DEFAULTS = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rope_theta": 1e4,
}
MISTRAL_HF_DEFAULTS = LLAMA_HF_DEFAULTS | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}

# Mistral has no system role. The template omits the message, and ChatTemplate merges it into the first user message.
_INST_TEMPLATE = r"""
{%- for message in messages if message.role != 'system' -%}
    {%- if message.role == 'assistant' -%}
        {{- ' ' ~ message.content | trim ~ eos_token -}}
    {%- else -%}
        {{- '[INST] ' ~ message.content | trim ~ ' [/INST]' -}}
    {%- endif -%}
{%- endfor -%}
"""


@dataclass(frozen=True)
class LlamaLayer:
    attn_norm: nn.RMSNorm
    attn: nn.Attention | nn.GatedDeltaNet
    ffn_norm: nn.RMSNorm
    ffn: Callable[[T.Array], T.Array]
    residual_scale: float = 1.0  # multiplies each sublayer's output

    def __call__(self, hidden_states: T.Array, batch: nn.ForwardBatch, output_indices: T.Array | None) -> T.Array:
        residual = nn.gather_rows(output_indices, hidden_states)
        hidden_states = self._add_residual(residual, self.attn(self.attn_norm(hidden_states), batch, output_indices))
        return self._add_residual(hidden_states, self.ffn(self.ffn_norm(hidden_states)))

    def _add_residual(self, residual: T.Array, output: T.Array) -> T.Array:
        return residual + (output if self.residual_scale == 1 else output * self.residual_scale)


def build_llama(config: ModelConfig, weights: WeightSource, use_qk_norm: bool = False, **rope_layout: Any) -> Decoder:
    """Build a Llama-like decoder. `rope_layout` has the `mode` and `sections` of its `T.Rope`.

    The default mode rotates adjacent pairs, because GGUF conversion interleaves the rows of Llama's Q and K.
    """
    head_size = config.get_head_size(default=config.hidden_size // config.head_count)
    rotary_dims = config.get_rotary_dims(head_size)
    frequency_factors = None
    if "rope_freqs.weight" in weights:  # Llama 3's scaling, which has no metadata key
        frequency_factors = tuple(weights.load_vector("rope_freqs.weight", rotary_dims // 2).data.tolist())
    rope = config.build_rope(
        dims=rotary_dims,
        base=config.get_float("rope.freq_base", default=1e4),
        frequency_factors=frequency_factors,
        **(rope_layout or {"mode": "normal"}),
        **config.get_rope_scaling(),
    )
    # Other converters copy a `sliding_window` that the model does not use, so it needs the pattern too.
    windows: Sequence[int | None] = [None] * config.layer_count
    if config.get_value(object, _WINDOW_PATTERN_KEY) is not None:
        windows = config.get_sliding_windows(default_period=1)

    def load_layer(index: int) -> LlamaLayer:
        cache_spec = build_cache_spec(config, index, head_size, windows[index])
        return LlamaLayer(
            attn_norm=weights.load_rms_norm(f"blk.{index}.attn_norm", config.hidden_size, config.norm_epsilon),
            attn=load_attention(config, weights, index, cache_spec, rope, head_size**-0.5, use_qk_norm),
            ffn_norm=weights.load_rms_norm(f"blk.{index}.ffn_norm", config.hidden_size, config.norm_epsilon),
            ffn=(load_moe if has_experts(config, index) else load_ffn)(config, weights, index, T.silu),
        )

    return load_decoder(config, weights, load_layer)


def translate_llama_config(config: HFConfig, extra_rope_types: Sequence[str] = ("llama3",)) -> TranslatedConfig:
    """Translate the config.json of a Llama-like decoder. See `translate_rope` for `extra_rope_types`."""
    sizes = translate_decoder_sizes(config.text)
    config.text.validate_value("hidden_act", "silu")
    rope = get_rope_parameters(config.text)
    return TranslatedConfig(
        hyperparameters=sizes | translate_rope(rope, extra_rope_types),
        tie_word_embeddings=config.tie_word_embeddings,
        rope_frequency_factors=compute_frequency_factors(rope, sizes["rope.dimension_count"]),
        eos_token_ids=config.eos_token_ids,
    )


def add_sliding_window(translated: TranslatedConfig, text: JsonConfig, first_layer: int = 0) -> TranslatedConfig:
    """Add the keys for `sliding_window`, unless it covers the context.

    Without `layer_types`, it applies to the layers from `first_layer` on.
    """
    keys = translated.hyperparameters
    window = text.get_integer("sliding_window", keys["context_length"])
    is_sliding = np.arange(min(keys["block_count"], MAX_LAYERS)) >= first_layer
    if "layer_types" in text and text.get("model_type") != "mistral":  # transformers ignores the key for that type
        is_sliding = get_sliding_layer_mask(text)
    if window >= keys["context_length"] or not is_sliding.any():
        return translated
    return translated._replace(
        hyperparameters=keys | {"attention.sliding_window": window, _WINDOW_PATTERN_KEY: is_sliding}
    )


def translate_mistral_config(config: HFConfig) -> TranslatedConfig:
    return add_sliding_window(translate_llama_config(config), config.text)


def _get_smolvlm_text_config(root: JsonConfig) -> JsonConfig:
    text = root.get_section("text_config")
    text.validate_value("model_type", "llama")
    return text


LLAMA = ArchitectureSpec(
    name="llama",
    build_network=build_llama,
    hf_model_types={
        "llama": HFModelType(translate_llama_config, LLAMA_HF_DEFAULTS),
        "mistral": HFModelType(translate_mistral_config, MISTRAL_HF_DEFAULTS),
        "ministral": HFModelType(translate_mistral_config, MISTRAL_HF_DEFAULTS),
        "idefics3": HFModelType(translate_llama_config, LLAMA_HF_DEFAULTS, _get_smolvlm_text_config),
        "smolvlm": HFModelType(translate_llama_config, LLAMA_HF_DEFAULTS, _get_smolvlm_text_config),
    },
    interleaves_qk=True,
    fallback_template=_INST_TEMPLATE,  # many chat formats share this architecture, so special tokens come first
    projectors=(IDEFICS3_PROJECTOR,),
)
