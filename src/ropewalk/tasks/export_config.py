"""Describes a built decoder as the config.json of transformers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ropewalk import nn
from ropewalk.errors import InputError
from ropewalk.formats.hf.config import FULL_ATTENTION, SLIDING_ATTENTION
from ropewalk.models import Decoder, ModelConfig

_HF_CLASSES = {  # by architecture: the model type and the class
    "llama": ("llama", "LlamaForCausalLM"),
    "qwen2": ("qwen2", "Qwen2ForCausalLM"),
    "qwen3": ("qwen3", "Qwen3ForCausalLM"),
    "gemma3": ("gemma3_text", "Gemma3ForCausalLM"),
}
_LLAMA3_ORIGINAL_LENGTH = 8192


def validate_exportable(config: ModelConfig) -> None:
    """Raise InputError unless `build_hf_config` knows the model's architecture."""
    checkpoint = config.checkpoint
    if checkpoint.architecture not in _HF_CLASSES or config.expert_count or config.get_value(int, "pooling_type"):
        raise InputError(
            f"{checkpoint.name} cannot be exported. That works for dense generative models of the architectures "
            f"{', '.join(_HF_CLASSES)}, and for adapters."
        )


def build_hf_config(config: ModelConfig, decoder: Decoder) -> dict[str, Any]:
    """Return the config.json for `decoder`. The caller verifies it, since GGUF can express more than this does."""
    checkpoint = config.checkpoint
    model_type, class_name = _HF_CLASSES[checkpoint.architecture]
    attention = decoder.attention_layers[0]
    values = {
        "architectures": [class_name],
        "model_type": model_type,
        "vocab_size": decoder.vocab_size,
        "hidden_size": config.hidden_size,
        "intermediate_size": config.intermediate_size,
        "num_hidden_layers": config.layer_count,
        "num_attention_heads": config.head_count,
        "num_key_value_heads": config.kv_head_count,
        "head_dim": attention.cache_spec.head_size,
        "max_position_embeddings": config.context_length,
        "rms_norm_eps": config.norm_epsilon,
        "tie_word_embeddings": "output.weight" not in checkpoint.tensors,
        "attention_bias": "blk.0.attn_output.bias" in checkpoint.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in checkpoint.tensors,
    }
    if model_type != "gemma3_text":
        return values | {"rope_parameters": _build_rope_parameters(attention)}
    layers = decoder.attention_layers
    layer_types = [SLIDING_ATTENTION if layer.cache_spec.sliding_window else FULL_ATTENTION for layer in layers]
    return values | {
        "layer_types": layer_types,
        "sliding_window": max(layer.cache_spec.sliding_window or 1 for layer in layers),
        "query_pre_attn_scalar": round(attention.scale**-2),
        "final_logit_softcapping": decoder.softcap or None,
        "rope_parameters": {
            layer_type: _build_rope_parameters(layer) for layer_type, layer in zip(layer_types, layers, strict=True)
        },
    }


def _build_rope_parameters(attention: nn.Attention) -> dict[str, Any]:
    rope = attention.rope
    assert rope
    parameters: dict[str, Any] = {"rope_type": "default", "rope_theta": rope.base}
    if rope.frequency_factors:
        return parameters | _fit_llama3_scaling(np.array(rope.frequency_factors), rope.base)
    if rope.scaling == "none" or rope.factor == 1:
        return parameters
    parameters |= {"rope_type": rope.scaling, "factor": rope.factor}
    if rope.scaling != "yarn":
        return parameters
    return parameters | {
        "original_max_position_embeddings": rope.original_context,
        "beta_fast": rope.beta_fast,
        "beta_slow": rope.beta_slow,
        "attention_factor": rope.attention_factor * (1 + 0.1 * float(np.log(rope.factor))),
    }


def _fit_llama3_scaling(factors: NDArray[np.float64], base: float) -> dict[str, Any]:
    """Recover the settings from the factor of each frequency, which is all that GGUF stores.

    Between the two thresholds, a frequency's weight for no scaling is linear in its rotations per original context.
    """
    if (factor := float(factors.max())) == 1:
        return {}
    rotations = _LLAMA3_ORIGINAL_LENGTH * base ** -(np.arange(len(factors)) / len(factors)) / (2 * np.pi)
    weights = (1 / factors - 1 / factor) / (1 - 1 / factor)
    is_interpolated = (factors > 1) & (factors < factor)
    if is_interpolated.sum() < 2:  # any thresholds between the neighboring frequencies fit
        index = int((factors > 1).argmax())
        width = 0.05 * rotations[index]
        low = rotations[index] - weights[index] * width
    else:
        width, low = np.polyfit(weights[is_interpolated], rotations[is_interpolated], 1)
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": round(float(low), 5),
        "high_freq_factor": round(float(low + width), 5),
        "original_max_position_embeddings": _LLAMA3_ORIGINAL_LENGTH,
    }
