"""Qwen2 (and 2.5) is Llama with NeoX rotary pairs and biases on Q, K and V. Qwen3 has QK norms instead of biases."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ropewalk.formats import Checkpoint
from ropewalk.formats.chat_templates import CHATML_TEMPLATE
from ropewalk.formats.hf.config import (
    HFConfig,
    HFModelType,
    TranslatedConfig,
)
from ropewalk.formats.hf.json_config import JsonConfig
from ropewalk.formats.hf.rope import get_rope_parameters
from ropewalk.models.config import ModelConfig
from ropewalk.models.decoder import Decoder
from ropewalk.models.llama import LLAMA_HF_DEFAULTS, add_sliding_window, build_llama, translate_llama_config
from ropewalk.models.spec import ArchitectureSpec
from ropewalk.models.vision.qwen import QWEN2_PROJECTOR, QWEN25_PROJECTOR
from ropewalk.models.weights import WeightSource

_DEFAULT_MROPE_SECTIONS = [16, 24, 24]

_HF_DEFAULTS = LLAMA_HF_DEFAULTS | {
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
}
_VL_HF_DEFAULTS = {
    "hidden_size": 8192,
    "intermediate_size": 29568,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 80,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
}

_DEFAULT_SYSTEM_TEMPLATE = r"""
{{- '' if messages[0].role == 'system' else '<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n' -}}
"""


def build_qwen2(config: ModelConfig, weights: WeightSource) -> Decoder:
    return build_llama(config, weights, mode="neox")


def build_qwen3(config: ModelConfig, weights: WeightSource) -> Decoder:
    return build_llama(config, weights, use_qk_norm=True, mode="neox")


def build_qwen2vl(config: ModelConfig, weights: WeightSource) -> Decoder:
    """Build Qwen2 with M-RoPE, which divides the rotary pairs among time, row and column."""
    return build_llama(config, weights, mode="mrope", sections=get_mrope_sections(config, _DEFAULT_MROPE_SECTIONS))


def get_mrope_sections(config: ModelConfig, default: list[int]) -> list[int]:
    """Return the number of rotary pairs for each of the three position axes."""
    sections = config.get_integers("rope.dimension_sections", "rope.mrope_section") or default  # the second is Ollama's
    if len(sections) < 3 or any(sections[3:]):
        raise config.checkpoint.build_error(f"its rotary sections are {sections}, but positions have three axes")
    return sections[:3]


def _translate_config(config: HFConfig, extra_rope_types: Sequence[str] = ()) -> TranslatedConfig:
    translated = translate_llama_config(config, extra_rope_types)
    if not config.text.get("use_sliding_window"):  # many configs have a `sliding_window` that is disabled
        return translated
    return add_sliding_window(translated, config.text, config.text.get_integer("max_window_layers", 28, minimum=0))


def _translate_vl_config(config: HFConfig) -> TranslatedConfig:
    translated = _translate_config(config, extra_rope_types=["mrope"])
    sections = get_rope_parameters(config.text).get_integers("mrope_section", _DEFAULT_MROPE_SECTIONS)
    return translated._replace(
        # GGUF has a fourth axis, which is unused.
        hyperparameters=translated.hyperparameters | {"rope.dimension_sections": np.pad(sections, (0, 1))},
        tie_word_embeddings=config.tie_word_embeddings or bool(config.text.get("tie_word_embeddings")),
    )


def get_text_config(root: JsonConfig) -> JsonConfig:
    """Return the text model's section. Text-only models and early configs have its settings in the root object."""
    return root.get_section("text_config") if "text_config" in root else root


def _rename_to_qwen2vl(model: Checkpoint) -> Checkpoint:
    """Translate Ollama's architecture name and M-RoPE key to llama.cpp's."""

    def rename_keys(values: Mapping[str, Any]) -> dict[str, Any]:
        return {
            key.replace("qwen25vl.", "qwen2vl.", 1) if key.startswith("qwen25vl.") else key: value
            for key, value in values.items()
        }

    metadata = rename_keys(model.metadata) | {"general.architecture": "qwen2vl"}
    if "qwen2vl.rope.dimension_sections" not in metadata:
        sections = metadata.pop("qwen2vl.rope.mrope_section", np.array(_DEFAULT_MROPE_SECTIONS))
        metadata["qwen2vl.rope.dimension_sections"] = np.pad(sections[:3], (0, 1)).astype(np.int32)
    return replace(model, metadata=metadata, typed_numbers=rename_keys(model.typed_numbers), spec=QWEN2_VL)


QWEN2 = ArchitectureSpec(
    name="qwen2",
    build_network=build_qwen2,
    hf_model_types={"qwen2": HFModelType(_translate_config, _HF_DEFAULTS)},
    default_template=CHATML_TEMPLATE,
)
QWEN3 = ArchitectureSpec(
    name="qwen3",
    build_network=build_qwen3,
    hf_model_types={"qwen3": HFModelType(_translate_config, _HF_DEFAULTS | {"head_dim": 128})},
    default_template=CHATML_TEMPLATE,
    default_template_supports_reasoning=True,
)
QWEN2_VL = ArchitectureSpec(
    name="qwen2vl",
    build_network=build_qwen2vl,
    hf_model_types={
        "qwen2_vl": HFModelType(_translate_vl_config, _VL_HF_DEFAULTS, get_text_config),
        "qwen2_5_vl": HFModelType(_translate_vl_config, _VL_HF_DEFAULTS, get_text_config),
    },
    default_template=_DEFAULT_SYSTEM_TEMPLATE + CHATML_TEMPLATE,
    projectors=(QWEN2_PROJECTOR, QWEN25_PROJECTOR),
)
OLLAMA_QWEN25_VL = replace(QWEN2_VL, name="qwen25vl", hf_model_types={}, prepare_export=_rename_to_qwen2vl)
