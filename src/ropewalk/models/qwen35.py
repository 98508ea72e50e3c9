"""Qwen3.5, 3.6 and 3.8, dense and MoE, and their precursor Qwen3-Next.

Most layers are Gated DeltaNet. The others are attention with QK norms, partial RoPE and an output gate.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ropewalk import nn
from ropewalk import tensor as T
from ropewalk.formats import Checkpoint
from ropewalk.formats.architecture import DECODER_MODULE_NAMES
from ropewalk.formats.chat_templates import CHATML_TEMPLATE, CHATML_XML_TOOLS_TEMPLATE
from ropewalk.formats.hf.config import HFConfig, HFModelType, TranslatedConfig, translate_decoder_sizes
from ropewalk.formats.hf.experts import EXPERT_COUNT_KEYS, EXPERT_MODULE_NAMES, translate_expert_config
from ropewalk.formats.hf.json_config import JsonConfig
from ropewalk.formats.hf.rope import get_rope_parameters, translate_rope
from ropewalk.formats.mtp import HAS_MTP_KEY, remove_mtp_block, report_removed_mtp_block
from ropewalk.formats.qkv_layout import split_fused_qkv
from ropewalk.formats.rearrangement import rearrange_tensors
from ropewalk.models import delta_net
from ropewalk.models.config import MAX_LAYERS, ModelConfig
from ropewalk.models.decoder import Decoder, build_cache_spec, load_attention, load_decoder, load_ffn
from ropewalk.models.llama import LlamaLayer
from ropewalk.models.moe import has_experts, load_moe
from ropewalk.models.qwen import get_mrope_sections, get_text_config
from ropewalk.models.spec import ArchitectureSpec
from ropewalk.models.vision.qwen3 import QWEN3_PROJECTOR
from ropewalk.models.weights import WeightSource

_DEFAULT_MROPE_SECTIONS = [11, 11, 10]
_DEFAULT_ATTENTION_INTERVAL = 4
_SECTION_KEYS = ("rope.dimension_sections", "rope.mrope_section", "mrope_sections")  # the last two are Ollama's
_LINEAR_ATTENTION = "linear_attention"
_LAYER_TYPES = (_LINEAR_ATTENTION, "full_attention", "indexed_attention")

_HF_DEFAULTS = delta_net.HF_DEFAULTS | {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.25,
}
MOE_HF_DEFAULTS = _HF_DEFAULTS | {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_NEXT_HF_DEFAULTS = MOE_HF_DEFAULTS | {
    "intermediate_size": 5632,
    "num_hidden_layers": 48,
    "num_experts": 512,
    "num_experts_per_tok": 10,
}


def get_recurrent_layers(config: ModelConfig) -> list[bool]:
    """Return, for each layer, whether it is a DeltaNet."""
    flags = config.get_value(np.ndarray, "attention.recurrent_layers")
    if flags is None:
        interval = config.get_count("full_attention_interval", _DEFAULT_ATTENTION_INTERVAL)
        return [(index + 1) % interval != 0 for index in range(config.layer_count)]
    if len(flags) != config.layer_count:
        key = config.get_full_key("attention.recurrent_layers")
        raise config.checkpoint.build_error(f"{key} has {len(flags)} entries for {config.layer_count} layers")
    return flags.astype(bool).tolist()


def load_gated_attention(config: ModelConfig, weights: WeightSource, layer_index: int) -> nn.Attention:
    """Load attention whose RoPE is interleaved M-RoPE if the metadata has sections, and otherwise NeoX."""
    head_size = config.get_head_size(default=config.hidden_size // config.head_count)
    uses_mrope = config.get_integers("rope.dimension_sections") is not None
    rope = config.build_rope(
        mode="interleaved" if uses_mrope else "neox",
        sections=get_mrope_sections(config, _DEFAULT_MROPE_SECTIONS) if uses_mrope else (),
        dims=config.get_rotary_dims(head_size),
        base=config.get_float("rope.freq_base", default=1e4),
        **config.get_rope_scaling(),
    )
    cache_spec = build_cache_spec(config, layer_index, head_size)
    scale = head_size**-0.5
    return load_attention(config, weights, layer_index, cache_spec, rope, scale, use_qk_norm=True, gated_output=True)


def build_qwen35(config: ModelConfig, weights: WeightSource, grouped: bool = False) -> Decoder:
    """Build the decoder. See `load_delta_net` for `grouped`."""
    recurrent_layers = get_recurrent_layers(config)

    def load_layer(index: int) -> LlamaLayer:
        def load_norm(name: str) -> nn.RMSNorm:
            return weights.load_rms_norm(f"blk.{index}.{name}", config.hidden_size, config.norm_epsilon)

        return LlamaLayer(
            attn_norm=load_norm("attn_norm"),
            attn=(
                delta_net.load_delta_net(config, weights, index, grouped=grouped)
                if recurrent_layers[index]
                else load_gated_attention(config, weights, index)
            ),
            ffn_norm=load_norm("post_attention_norm"),
            ffn=(load_moe if has_experts(config, index) else load_ffn)(config, weights, index, T.silu),
        )

    return load_decoder(config, weights, load_layer)


def normalize_hybrid_checkpoint(checkpoint: Checkpoint, uses_mrope: bool = True) -> Checkpoint:
    """Remove the MTP block, split merged matrices, and translate Ollama's keys to llama.cpp's."""
    checkpoint = delta_net.normalize_delta_net_tensors(remove_mtp_block(checkpoint))
    config = ModelConfig(checkpoint)
    tensors = dict(checkpoint.tensors)
    updates: dict[str, Any] = {"attention.head_count_kv": config.kv_head_count, "ssm.v_head_reordered": None}
    kv_head_counts = np.array([config.get_layer_config(index).kv_head_count for index in range(config.layer_count)])
    if not kv_head_counts.all():
        updates["attention.recurrent_layers"] = kv_head_counts == 0
    if uses_mrope:
        sections = config.get_integers(*_SECTION_KEYS) or _DEFAULT_MROPE_SECTIONS
        if len(sections) == 3 and max(map(abs, sections)) < 2**31:
            updates["rope.dimension_sections"] = np.array([*sections, 0], np.int32)  # GGUF has an unused fourth axis
        if config.get_value(bool, "ssm.v_head_reordered") is False:
            rearrangements = delta_net.build_value_head_rearrangements(checkpoint)
            tensors = rearrange_tensors(tensors, rearrangements, checkpoint.build_error)
    for name in [name for name in tensors if name.startswith("blk.") and ".attn_qkv." in name]:
        prefix = name.partition("attn_qkv")[0]
        if f"{prefix}attn_output.weight" in tensors and f"{prefix}attn_q.weight" not in checkpoint.tensors:
            ratio = (2 * config.head_count, config.kv_head_count, config.kv_head_count)
            tensors |= split_fused_qkv(name, tensors.pop(name), checkpoint.build_error, ratio)
    return replace(checkpoint.update_hyperparameters(updates), tensors=tensors)


def translate_hybrid_config(config: HFConfig, uses_mrope: bool = True) -> TranslatedConfig:
    """Translate the settings that all of these architectures and Qwen4 share."""
    text = config.text
    text.validate_value("hidden_act", "silu")
    metadata = translate_decoder_sizes(text) | delta_net.translate_delta_net_config(text) | _translate_layer_types(text)
    rope = get_rope_parameters(text)
    rotary_fraction = rope.get_float("partial_rotary_factor", 1)
    if rotary_fraction > 1:
        raise rope.build_invalid_error("partial_rotary_factor", "at most 1")
    metadata |= translate_rope(replace(rope, values={**rope.values, "partial_rotary_factor": 1}))
    metadata["rope.dimension_count"] = int(metadata["attention.key_length"] * rotary_fraction)
    if uses_mrope:
        metadata["rope.dimension_sections"] = rope.get_integers("mrope_section", _DEFAULT_MROPE_SECTIONS)
    if text.get("num_experts"):
        metadata |= translate_expert_config(text)
    if text.get("mtp_num_hidden_layers") or text.get("num_mtp_layers"):
        metadata[HAS_MTP_KEY] = True
    return TranslatedConfig(metadata, config.tie_word_embeddings, config.eos_token_ids)


def _translate_layer_types(config: JsonConfig) -> dict[str, Any]:
    layer_count = config.get_integer("num_hidden_layers")
    if layer_count > MAX_LAYERS:
        raise config.build_invalid_error("num_hidden_layers", f"at most {MAX_LAYERS}")
    interval = config.get_integer("full_attention_interval", _DEFAULT_ATTENTION_INTERVAL)
    default_types = [_LAYER_TYPES[(index + 1) % interval == 0] for index in range(layer_count)]
    layer_types = config.get("layer_types") or default_types
    is_valid = isinstance(layer_types, list) and all(layer_type in _LAYER_TYPES for layer_type in layer_types)
    if not is_valid or len(layer_types) != layer_count:
        raise config.build_invalid_error("layer_types", f"one of {_LAYER_TYPES} for each of {layer_count} layers")
    recurrent_layers = np.array([layer_type == _LINEAR_ATTENTION for layer_type in layer_types])
    return {"full_attention_interval": interval, "attention.recurrent_layers": recurrent_layers}


def _build_model_types(name: str, defaults: dict[str, Any], handled_keys: tuple[str, ...]) -> dict[str, HFModelType]:
    model_type = HFModelType(translate_hybrid_config, defaults, get_text_config, handled_keys)
    return {name: model_type, f"{name}_text": model_type}


QWEN35 = ArchitectureSpec(
    name="qwen35",
    build_network=build_qwen35,
    hf_model_types=_build_model_types("qwen3_5", _HF_DEFAULTS, handled_keys=()),
    hf_module_names=(
        DECODER_MODULE_NAMES
        | EXPERT_MODULE_NAMES
        | delta_net.HF_MODULE_NAMES
        | {"post_attention_layernorm": "post_attention_norm"}
    ),
    hf_parameter_names=delta_net.HF_PARAMETER_NAMES,
    build_hf_rearrangements=delta_net.build_value_head_rearrangements,
    normalize_checkpoint=normalize_hybrid_checkpoint,
    prepare_export=report_removed_mtp_block,
    norm_weight_offset=1.0,
    offset_norm_pattern=r"(?<!ssm)_norm(_\w+)?$",
    default_template=CHATML_XML_TOOLS_TEMPLATE,
    default_template_supports_reasoning=True,
    projectors=(QWEN3_PROJECTOR,),
)
QWEN35_MOE = replace(
    QWEN35, name="qwen35moe", hf_model_types=_build_model_types("qwen3_5_moe", MOE_HF_DEFAULTS, EXPERT_COUNT_KEYS)
)
QWEN3_NEXT = replace(
    QWEN35,
    name="qwen3next",
    default_template=CHATML_TEMPLATE,  # it writes calls in JSON
    build_network=partial(build_qwen35, grouped=True),
    hf_model_types={
        "qwen3_next": HFModelType(
            partial(translate_hybrid_config, uses_mrope=False), _NEXT_HF_DEFAULTS, handled_keys=EXPERT_COUNT_KEYS
        )
    },
    build_hf_rearrangements=delta_net.build_qkvz_rearrangements,
    normalize_checkpoint=partial(normalize_hybrid_checkpoint, uses_mrope=False),
    projectors=(),
)
