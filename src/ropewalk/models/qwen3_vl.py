"""Qwen3-VL's text models: Qwen3 and Qwen3-MoE with interleaved M-RoPE and deepstack."""

from dataclasses import replace

import numpy as np

from ropewalk.formats import Checkpoint
from ropewalk.formats.hf.config import HFConfig, HFModelType, TranslatedConfig
from ropewalk.formats.hf.experts import EXPERT_COUNT_KEYS, translate_expert_config
from ropewalk.formats.hf.json_config import JsonConfig
from ropewalk.formats.hf.rope import get_rope_parameters
from ropewalk.models.config import ModelConfig
from ropewalk.models.decoder import Decoder
from ropewalk.models.llama import LLAMA_HF_DEFAULTS, build_llama, translate_llama_config
from ropewalk.models.qwen import QWEN3, get_mrope_sections
from ropewalk.models.qwen3_moe import QWEN3_MOE
from ropewalk.models.vision.qwen3 import QWEN3_PROJECTOR, get_hf_deepstack_layers
from ropewalk.models.weights import WeightSource

_DEFAULT_SECTIONS = [24, 20, 20]
_HF_DEFAULTS = LLAMA_HF_DEFAULTS | {
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "head_dim": 128,
    "max_position_embeddings": 128000,
    "rope_theta": 5e5,
}
_MOE_HF_DEFAULTS = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "max_position_embeddings": 128000,
    "rope_theta": 5e5,
    "moe_intermediate_size": 1408,
    "num_experts": 60,
    "num_experts_per_tok": 4,
}


def build_qwen3_vl(config: ModelConfig, weights: WeightSource) -> Decoder:
    sections = get_mrope_sections(config, default=_DEFAULT_SECTIONS)
    decoder = build_llama(config, weights, use_qk_norm=True, mode="interleaved", sections=sections)
    return replace(decoder, deepstack_layer_count=config.get_deepstack_layer_count())


def _translate_config(config: HFConfig) -> TranslatedConfig:
    translated = translate_llama_config(config, extra_rope_types=["mrope"])
    sections = get_rope_parameters(config.text).get_integers("mrope_section", _DEFAULT_SECTIONS)
    keys = {
        "rope.dimension_sections": np.pad(sections, (0, 1)),  # GGUF has a fourth axis, which is unused
        "n_deepstack_layers": len(get_hf_deepstack_layers(config.root)),
    }
    return translated._replace(hyperparameters=translated.hyperparameters | keys)


def _translate_moe_config(config: HFConfig) -> TranslatedConfig:
    """Unlike Qwen3-MoE, this model always normalizes the weights of the selected experts."""
    translated = _translate_config(config)
    expert_keys = translate_expert_config(config.text) | {"expert_weights_norm": True}
    return translated._replace(hyperparameters=translated.hyperparameters | expert_keys)


def _get_text_config(root: JsonConfig) -> JsonConfig:
    return root.get_section("text_config")


def _add_missing_keys(checkpoint: Checkpoint) -> Checkpoint:
    """Supply the keys that llama.cpp requires and Ollama's files omit."""
    prefix = f"{checkpoint.architecture}."
    sections = checkpoint.get_metadata(prefix + "rope.mrope_section", np.ndarray)
    defaults = {
        prefix + "rope.dimension_sections": np.pad(
            _DEFAULT_SECTIONS if sections is None else sections[:3], (0, 1)
        ).astype(np.int32),
        prefix + "n_deepstack_layers": sum(
            name.startswith("v.deepstack") and name.endswith(".norm.weight") for name in checkpoint.tensors
        ),
    }
    return replace(checkpoint, metadata=defaults | dict(checkpoint.metadata))


QWEN3_VL = replace(
    QWEN3,
    name="qwen3vl",
    build_network=build_qwen3_vl,
    hf_model_types={"qwen3_vl": HFModelType(_translate_config, _HF_DEFAULTS, _get_text_config)},
    normalize_checkpoint=_add_missing_keys,
    default_template_supports_reasoning=False,
    projectors=(QWEN3_PROJECTOR,),
)
QWEN3_VL_MOE = replace(
    QWEN3_VL,
    name="qwen3vlmoe",
    hf_model_types={
        "qwen3_vl_moe": HFModelType(_translate_moe_config, _MOE_HF_DEFAULTS, _get_text_config, EXPERT_COUNT_KEYS)
    },
    hf_module_names=QWEN3_MOE.hf_module_names,
)
