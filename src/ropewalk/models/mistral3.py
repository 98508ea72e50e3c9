"""The text models of Ministral 3 and Mistral Small 3: Llama, with queries that may grow with their position."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from ropewalk import tensor as T
from ropewalk.formats import Checkpoint
from ropewalk.formats.hf.config import HFConfig, HFModelType, TranslatedConfig
from ropewalk.formats.hf.json_config import JsonConfig
from ropewalk.formats.hf.rope import get_rope_parameters
from ropewalk.models.config import ModelConfig
from ropewalk.models.decoder import Decoder
from ropewalk.models.llama import LLAMA, MISTRAL_HF_DEFAULTS, build_llama, translate_mistral_config
from ropewalk.models.weights import WeightSource

_LOG_MULTIPLIER_KEY = "rope.scaling.yarn_log_multiplier"
_TEMPERATURE_KEY = "attention.temperature_scale"
_OLLAMA_KEYS = {
    "rope.scaling.mscale_all_dim": _LOG_MULTIPLIER_KEY,
    "rope.scaling_beta": _TEMPERATURE_KEY,
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
}
_HF_DEFAULTS = MISTRAL_HF_DEFAULTS | {
    "num_hidden_layers": 34,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
}


def build_mistral3(config: ModelConfig, weights: WeightSource) -> Decoder:
    decoder = build_llama(config, weights)
    log_multiplier = config.get_float(_LOG_MULTIPLIER_KEY, default=0.0)
    growth = config.get_float(_TEMPERATURE_KEY, default=0.0)
    for attention in decoder.attention_layers:
        if (rope := attention.rope) and rope.scaling == "yarn":
            divisor = _compute_yarn_divisor(rope.factor, log_multiplier)
            attention.rope = replace(rope, attention_factor=rope.attention_factor / divisor)
        if growth:
            period = config.get_count("rope.scaling.original_context_length")
            attention.compute_query_scales = partial(_compute_query_scales, growth, period)
    return decoder


def _compute_yarn_divisor(factor: float, log_multiplier: float) -> float:
    """With a multiplier of 1, this cancels YaRN's own magnitude."""
    return 1 + 0.1 * log_multiplier * math.log(max(factor, 1))


def _compute_query_scales(growth: float, period: int, positions: T.Array) -> T.Array:
    period_counts = ((positions.astype(np.float64) + 0.5) / period).astype(np.int32)
    return 1 + growth * T.log(1 + period_counts.astype(np.float32))


def _translate_config(config: HFConfig) -> TranslatedConfig:
    if config.text.get("model_type") not in (None, "mistral", "ministral3"):
        raise config.text.build_unsupported_error("model_type", "The text model must be mistral or ministral3.")
    config.text.validate_value("is_causal", True)
    translated = translate_mistral_config(config)
    keys = dict(translated.hyperparameters)
    rope = get_rope_parameters(config.text)
    if keys["rope.scaling.type"] == "yarn" and rope.get("mscale_all_dim"):
        keys[_LOG_MULTIPLIER_KEY] = rope.get_float("mscale_all_dim")
        keys["rope.scaling.attn_factor"] *= _compute_yarn_divisor(
            keys["rope.scaling.factor"], keys[_LOG_MULTIPLIER_KEY]
        )
    if rope.get("llama_4_scaling_beta"):
        keys[_TEMPERATURE_KEY] = rope.get_float("llama_4_scaling_beta")
        keys["rope.scaling.original_context_length"] = rope.get_integer("original_max_position_embeddings")
    return translated._replace(hyperparameters=keys)


def _get_text_config(root: JsonConfig) -> JsonConfig:
    return root.get_section("text_config")


def _rename_ollama_keys(checkpoint: Checkpoint) -> Checkpoint:
    renames = {f"mistral3.{old}": f"mistral3.{new}" for old, new in _OLLAMA_KEYS.items()}
    return replace(
        checkpoint,
        metadata={renames.get(key, key): value for key, value in checkpoint.metadata.items()},
        typed_numbers={renames.get(key, key): value for key, value in checkpoint.typed_numbers.items()},
    )


MISTRAL3 = replace(
    LLAMA,
    name="mistral3",
    build_network=build_mistral3,
    hf_model_types={
        "ministral3": HFModelType(_translate_config, _HF_DEFAULTS),
        "mistral3": HFModelType(_translate_config, _HF_DEFAULTS, _get_text_config),
    },
    normalize_checkpoint=_rename_ollama_keys,
    projectors=(),
)
