"""Translates Gemma 4's transformers directories, and Ollama's files, to llama.cpp's keys and tensor names."""

import re
from dataclasses import replace

import numpy as np

from ropewalk.formats import Checkpoint
from ropewalk.formats.architecture import Metadata
from ropewalk.formats.checkpoint import MAX_HEAD_SIZE
from ropewalk.formats.hf.config import (
    FULL_ATTENTION,
    HFConfig,
    HFModelType,
    TranslatedConfig,
    get_sliding_layer_mask,
    translate_decoder_sizes,
)
from ropewalk.formats.hf.json_config import JsonConfig
from ropewalk.formats.hf.rope import get_rope_parameters, get_sliding_rope_base
from ropewalk.formats.row_reader import DISK_TABLE_NAME
from ropewalk.models import gemma3
from ropewalk.models.config import MAX_LAYERS
from ropewalk.models.gemma4_template import SMALL_MODEL_TEMPLATE

_UNROTATED_PAIR_FACTOR = 1e30
_KV_TENSOR_PATTERN = re.compile(r"blk\.(\d+)\.attn_(k|v|k_norm)\.\w+")
# Unlike any other `.scale` tensor, the router's multiplies its matrix's normalized input. So it is opened as a norm.
_ROUTER_SCALE = "ffn_gate_inp.scale"
_ROUTER_NORM = "router_norm.weight"
_TENSOR_RENAMES = {
    _ROUTER_SCALE: _ROUTER_NORM,
    "ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale",
    "model.vision_tower.": "v.",
}

_HF_DEFAULTS = gemma3.HF_DEFAULTS | {
    "num_hidden_layers": 30,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "rope_parameters": {FULL_ATTENTION: {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
}
_UNIFIED_HF_DEFAULTS = _HF_DEFAULTS | {
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
}
HF_MODULE_NAMES = gemma3.HF_MODULE_NAMES | {
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "router.proj": "ffn_gate_inp",
    **{f"experts.{name}_proj": f"ffn_{name}_exps" for name in ("gate", "up", "gate_up", "down")},
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
}
HF_PARAMETER_NAMES = {
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": _ROUTER_NORM,
    "router.per_expert_scale": "ffn_down_exps.scale",
}


def _translate_config(config: HFConfig) -> TranslatedConfig:
    text = config.text
    text.validate_value("hidden_activation", "gelu_pytorch_tanh")
    text.validate_value("use_bidirectional_attention", "vision")
    sizes = translate_decoder_sizes(text)
    layer_count = sizes["block_count"]
    if layer_count > MAX_LAYERS:
        raise text.build_invalid_error("num_hidden_layers", f"at most {MAX_LAYERS}")
    is_local = get_sliding_layer_mask(text) if "layer_types" in text else np.arange(1, layer_count + 1) % 6 != 0
    is_local[-1] = False  # transformers overrides the last layer's type
    global_head_size, global_kv_head_count = _get_global_sizes(text, is_local, sizes["attention.head_count_kv"])
    shared_layer_count = text.get_integer("num_kv_shared_layers", 0, minimum=0)
    is_doubled = (np.arange(layer_count) >= layer_count - shared_layer_count) & bool(text.get("use_double_wide_mlp"))

    rope = get_rope_parameters(text)
    if rope.get("rope_type") != "proportional":
        raise rope.build_unsupported_error("rope_type", "The full-attention layers of Gemma 4 must be proportional.")
    is_rotated = np.arange(global_head_size // 2) < rope.get_float("partial_rotary_factor", 1) * global_head_size // 2
    frequency_factors = np.where(is_rotated, rope.get_float("factor", 1), _UNROTATED_PAIR_FACTOR).astype(np.float32)

    hyperparameters: Metadata = sizes | {
        "feed_forward_length": _simplify_counts(sizes["feed_forward_length"] * (1 + is_doubled)),
        "attention.head_count_kv": _simplify_counts(
            np.where(is_local, sizes["attention.head_count_kv"], global_kv_head_count)
        ),
        "attention.sliding_window": text.get_integer("sliding_window"),
        "attention.sliding_window_pattern": is_local,
        "attention.shared_kv_layers": shared_layer_count,
        "embedding_length_per_layer_input": text.get_integer("hidden_size_per_layer_input", 0, minimum=0),
        "rope.freq_base": rope.get_float("rope_theta"),
        "rope.freq_base_swa": get_sliding_rope_base(text),
        "final_logit_softcapping": text.get_float("final_logit_softcapping", 0, allow_zero=True),
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        hyperparameters |= {key: global_head_size, f"{key}_swa": sizes[key]}
    if text.get("enable_moe_block"):
        hyperparameters["expert_count"] = text.get_integer("num_experts")
        hyperparameters["expert_used_count"] = text.get_integer("top_k_experts")
        hyperparameters["expert_feed_forward_length"] = text.get_integer("moe_intermediate_size")
    return TranslatedConfig(hyperparameters, config.tie_word_embeddings, config.eos_token_ids, frequency_factors)


def _get_global_sizes(text: JsonConfig, is_local: np.ndarray, local_kv_head_count: int) -> tuple[int, int]:
    """Return the head size and the KV head count of the full-attention layers."""
    if "per_layer_config" in text:
        section = text.get_section("per_layer_config")
        overrides = {key.lstrip("0") or "0": section.get_section(key) for key in section.values}
        expected_layers = set(map(str, np.flatnonzero(~is_local)))
        global_config = next(iter(overrides.values()), section)
        if (
            overrides.keys() not in (expected_layers, set())
            or any(override.values != global_config.values for override in overrides.values())
            or global_config.values.keys() - {"head_dim", "num_key_value_heads"}
        ):
            explanation = "It may only set one head_dim and num_key_value_heads for all full-attention layers."
            raise text.build_unsupported_error("per_layer_config", explanation)
        head_size = global_config.get_integer("head_dim", text.get_integer("head_dim"))
        kv_head_count = global_config.get_integer("num_key_value_heads", local_kv_head_count)
    else:
        head_size = text.get_integer("global_head_dim", 512)
        kv_head_count = local_kv_head_count
        if text.get("attention_k_eq_v"):
            kv_head_count = text.get_integer("num_global_key_value_heads", local_kv_head_count)
    if head_size > MAX_HEAD_SIZE:
        raise text.build_invalid_error("global_head_dim", f"at most {MAX_HEAD_SIZE} (the head size is {head_size})")
    return head_size, kv_head_count


def _simplify_counts(counts: np.ndarray) -> int | np.ndarray:
    return int(counts[0]) if (counts == counts[0]).all() else counts.astype(np.int32)


def _get_text_config(root: JsonConfig) -> JsonConfig:
    return root.get_section("text_config")


_HANDLED_KEYS = ("use_bidirectional_attention", "num_experts")
HF_MODEL_TYPES = {
    "gemma4": HFModelType(_translate_config, _HF_DEFAULTS, _get_text_config, _HANDLED_KEYS),
    "gemma4_text": HFModelType(_translate_config, _HF_DEFAULTS, None, _HANDLED_KEYS),
    "gemma4_unified": HFModelType(_translate_config, _UNIFIED_HF_DEFAULTS, _get_text_config, _HANDLED_KEYS),
    "gemma4_unified_text": HFModelType(_translate_config, _UNIFIED_HF_DEFAULTS, None, _HANDLED_KEYS),
}


def normalize_checkpoint(checkpoint: Checkpoint) -> Checkpoint:
    """Rename Ollama's tensors and the router's scale. Drop the K and V weights that some files keep for shared KV."""
    layer_count = checkpoint.get_metadata("gemma4.block_count", int) or 0
    writer_count = layer_count - (checkpoint.get_metadata("gemma4.attention.shared_kv_layers", int) or 0)
    tensors = {}
    for name, tensor in checkpoint.tensors.items():
        match = _KV_TENSOR_PATTERN.fullmatch(name)
        if not match or not writer_count <= int(match[1]) < layer_count:
            for old, new in _TENSOR_RENAMES.items():
                name = name.replace(old, new)
            tensors[name] = tensor
    spec = checkpoint.spec
    if DISK_TABLE_NAME in tensors:  # E2B or E4B
        spec = replace(spec, default_template=SMALL_MODEL_TEMPLATE)
    return replace(checkpoint, tensors=tensors, spec=spec)


def restore_router_scale_names(checkpoint: Checkpoint) -> Checkpoint:
    tensors = {name.replace(_ROUTER_NORM, _ROUTER_SCALE): tensor for name, tensor in checkpoint.tensors.items()}
    return replace(checkpoint, tensors=tensors)
