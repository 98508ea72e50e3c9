"""gpt-oss: alternating sliding-window and full attention with sinks, and experts with a clamped SwiGLU."""

import re
from dataclasses import replace

import numpy as np

from ropewalk import tensor as T
from ropewalk.formats import Checkpoint, StoredTensor
from ropewalk.formats.architecture import DECODER_MODULE_NAMES
from ropewalk.formats.chat_templates import HARMONY_TEMPLATE
from ropewalk.formats.expert_layout import split_gate_up
from ropewalk.formats.hf.config import (
    HFConfig,
    HFModelType,
    TranslatedConfig,
    get_sliding_layer_mask,
    translate_decoder_sizes,
)
from ropewalk.formats.hf.experts import EXPERT_COUNT_KEYS, EXPERT_MODULE_NAMES, translate_expert_config
from ropewalk.formats.hf.rope import get_rope_parameters, translate_rope
from ropewalk.models.config import ModelConfig
from ropewalk.models.decoder import Decoder, build_cache_spec, load_attention, load_decoder
from ropewalk.models.llama import LlamaLayer
from ropewalk.models.moe import load_moe
from ropewalk.models.spec import ArchitectureSpec
from ropewalk.models.weights import WeightSource

_SWIGLU_LIMIT = 7.0
_SWIGLU_ALPHA = 1.702  # which makes the activation `T.gelu_quick`
_HF_DEFAULTS = {
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "sliding_window": 128,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
}
_DEFAULT_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
_OLLAMA_TENSOR_NAMES = {
    r"attn_out\b": "attn_output",
    "ffn_norm": "post_attention_norm",
    "attn_sinks$": "attn_sinks.weight",
}


def _combine_clamped(gate: T.Array, up: T.Array) -> T.Array:
    clamped_up = T.maximum(T.minimum(up, _SWIGLU_LIMIT), -_SWIGLU_LIMIT)
    return T.gelu_quick(T.minimum(gate, _SWIGLU_LIMIT)) * (clamped_up + 1)


def build_gpt_oss(config: ModelConfig, weights: WeightSource) -> Decoder:
    head_size = config.get_head_size(default=64)
    rope = config.build_rope(
        dims=config.get_rotary_dims(head_size),
        base=config.get_float("rope.freq_base", default=150000.0),
        **config.get_rope_scaling(default_truncate=False),
    )
    sliding_windows = config.get_sliding_windows(default_period=2)

    def load_layer(index: int) -> LlamaLayer:
        cache_spec = build_cache_spec(config, index, head_size, sliding_windows[index])
        attn = load_attention(config, weights, index, cache_spec, rope, head_size**-0.5, use_qk_norm=False)
        attn.sinks = weights.load_vector(f"blk.{index}.attn_sinks.weight", config.get_layer_config(index).head_count)
        ffn = load_moe(config, weights, index)
        ffn.experts.combine = _combine_clamped
        return LlamaLayer(
            attn_norm=weights.load_rms_norm(f"blk.{index}.attn_norm", config.hidden_size, config.norm_epsilon),
            attn=attn,
            ffn_norm=weights.load_rms_norm(f"blk.{index}.post_attention_norm", config.hidden_size, config.norm_epsilon),
            ffn=ffn,
        )

    return load_decoder(config, weights, load_layer)


def _translate_config(config: HFConfig) -> TranslatedConfig:
    text = config.text
    text.validate_value("swiglu_limit", _SWIGLU_LIMIT)
    text.validate_value("swiglu_alpha", _SWIGLU_ALPHA)
    if not {"rope_parameters", "rope_scaling"} & text.values.keys():
        text = text.with_defaults({"rope_scaling": _DEFAULT_YARN})
    hyperparameters = {
        **translate_decoder_sizes(text),
        **translate_rope(get_rope_parameters(text)),
        **translate_expert_config(text),
        "expert_feed_forward_length": text.get_integer("intermediate_size"),
        "attention.sliding_window": text.get_integer("sliding_window"),
    }
    hyperparameters.setdefault("rope.scaling.yarn_truncate", True)  # transformers' default, unlike the files'
    if "layer_types" in text:
        sliding_mask = get_sliding_layer_mask(text)
        if (sliding_mask != (np.arange(len(sliding_mask)) % 2 == 0)).any():
            hyperparameters["attention.sliding_window_pattern"] = sliding_mask
    return TranslatedConfig(hyperparameters, config.tie_word_embeddings, config.eos_token_ids)


def _translate_ollama_file(checkpoint: Checkpoint) -> Checkpoint:
    """Ollama's file has other names, lacks two keys, and names the wrong pre-tokenizer."""
    checkpoint = checkpoint.rename_architecture(GPT_OSS)
    tensors: dict[str, StoredTensor] = {}
    for name, tensor in checkpoint.tensors.items():
        for pattern, replacement in _OLLAMA_TENSOR_NAMES.items():
            name = re.sub(pattern, replacement, name)
        tensors |= split_gate_up(name, tensor, checkpoint.build_error, is_interleaved=True)
    defaults: dict[str, object] = {"gpt-oss.rope.scaling.type": "yarn"}
    if down := tensors.get("blk.0.ffn_down_exps.weight"):
        defaults["gpt-oss.expert_feed_forward_length"] = down.shape[-1]
    metadata = {**defaults, **checkpoint.metadata, "tokenizer.ggml.pre": "gpt-4o"}
    return replace(checkpoint, metadata=metadata, tensors=tensors)


GPT_OSS = ArchitectureSpec(
    name="gpt-oss",
    build_network=build_gpt_oss,
    hf_model_types={"gpt_oss": HFModelType(_translate_config, _HF_DEFAULTS, handled_keys=EXPERT_COUNT_KEYS)},
    hf_module_names=DECODER_MODULE_NAMES
    | EXPERT_MODULE_NAMES
    | {"mlp.router": "ffn_gate_inp", "post_attention_layernorm": "post_attention_norm"},
    hf_parameter_names={"self_attn.sinks": "attn_sinks.weight"},
    interleaves_gate_up=True,
    default_template=HARMONY_TEMPLATE,
)
OLLAMA_GPT_OSS = replace(GPT_OSS, name="gptoss", hf_model_types={}, normalize_checkpoint=_translate_ollama_file)
