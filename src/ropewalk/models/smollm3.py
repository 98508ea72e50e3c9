"""SmolLM3: Llama without RoPE in every fourth layer."""

from dataclasses import replace

import numpy as np

from ropewalk.formats.hf.config import HFConfig, HFModelType, TranslatedConfig
from ropewalk.models.config import ModelConfig
from ropewalk.models.decoder import Decoder
from ropewalk.models.llama import LLAMA, build_llama, translate_llama_config
from ropewalk.models.weights import WeightSource

_PERIOD = 4  # GGUF has no key for it
_HF_DEFAULTS = {
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
}


def build_smollm3(config: ModelConfig, weights: WeightSource) -> Decoder:
    decoder = build_llama(config, weights)
    for attention in decoder.attention_layers[_PERIOD - 1 :: _PERIOD]:
        attention.rope = None
    return decoder


def _translate_config(config: HFConfig) -> TranslatedConfig:
    text = config.text
    text.validate_value("use_sliding_window", False)
    text.validate_value("no_rope_layer_interval", _PERIOD)
    uses_rope = text.get_integers("no_rope_layers", [])  # 1 means RoPE, despite the name
    if not np.array_equal(uses_rope, np.arange(1, len(uses_rope) + 1) % _PERIOD != 0):
        raise text.build_unsupported_error("no_rope_layers", f"Exactly one layer in {_PERIOD}, the last, must have 0.")
    return translate_llama_config(config)


SMOLLM3 = replace(
    LLAMA,
    name="smollm3",
    build_network=build_smollm3,
    hf_model_types={"smollm3": HFModelType(_translate_config, _HF_DEFAULTS)},
    projectors=(),
)
