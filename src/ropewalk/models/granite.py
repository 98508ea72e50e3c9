"""Granite, dense or with experts: Llama with multipliers on the embedding, the scores, the sublayers and the logits."""

from dataclasses import dataclass, replace
from typing import Any, cast

from ropewalk import tensor as T
from ropewalk.formats.architecture import DECODER_MODULE_NAMES
from ropewalk.formats.hf.config import HFConfig, HFModelType, TranslatedConfig
from ropewalk.formats.hf.experts import EXPERT_COUNT_KEYS, translate_expert_config
from ropewalk.formats.hf.json_config import JsonConfig
from ropewalk.models.config import ModelConfig
from ropewalk.models.decoder import Decoder
from ropewalk.models.llama import LLAMA_HF_DEFAULTS, LlamaLayer, build_llama, translate_llama_config
from ropewalk.models.spec import ArchitectureSpec
from ropewalk.models.weights import WeightSource

_MULTIPLIER_KEYS = {
    "embedding_multiplier": "embedding_scale",
    "attention_multiplier": "attention.scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_USES_ROPE_KEY = "rope.scaling.finetuned"  # llama.cpp's use of the key for this architecture
_MOE_HF_DEFAULTS = LLAMA_HF_DEFAULTS | {"num_local_experts": 8, "num_experts_per_tok": 2}
_HYBRID_HF_DEFAULTS = _MOE_HF_DEFAULTS | {"shared_intermediate_size": 1024}

_DEFAULT_TEMPLATE = r"""
{%- for message in messages -%}
    {{- '<|start_of_role|>' ~ message.role ~ '<|end_of_role|>' ~ message.content ~ '<|end_of_text|>\n' -}}
{%- endfor -%}
{{- '<|start_of_role|>assistant<|end_of_role|>' if add_generation_prompt else '' -}}
"""


@dataclass(frozen=True)
class GraniteDecoder(Decoder):
    logit_divisor: float = 1.0

    def compute_logits(self, hidden_states: T.Array, top_k_filter: T.Array | None = None) -> T.Array:
        """The input of the output matrix is divided, since `top_k_filter` allows no op on its result."""
        return super().compute_logits(hidden_states / self.logit_divisor, top_k_filter)


def build_granite(config: ModelConfig, weights: WeightSource) -> Decoder:
    def get_multiplier(name: str) -> float:
        return config.get_float(name, default=1.0) or 1.0

    decoder = build_llama(config, weights)
    layers = cast(list[LlamaLayer], decoder.layers)
    if config.get_value(bool, _USES_ROPE_KEY) is False:
        for attention in decoder.attention_layers:
            attention.rope = None
    overrides: dict[str, Any] = {
        "layers": [replace(layer, residual_scale=get_multiplier("residual_scale")) for layer in layers],
        "embedding_scale": get_multiplier("embedding_scale"),
    }
    return GraniteDecoder(**vars(decoder) | overrides, logit_divisor=get_multiplier("logit_scale"))


def _has_experts(config: JsonConfig) -> bool:
    return config.get("model_type") != "granite" and config.get("num_local_experts") != 0


def _translate_config(config: HFConfig) -> TranslatedConfig:
    text = config.text
    translated = translate_llama_config(config)
    metadata = {gguf_key: text.get_float(key, 1.0) for key, gguf_key in _MULTIPLIER_KEYS.items()}
    hyperparameters = translated.hyperparameters | metadata
    if _has_experts(text):
        hyperparameters |= translate_expert_config(text)
    if text.get("model_type") == "granitemoehybrid":
        layer_types = text.get("layer_types")
        if not isinstance(layer_types, list) or any(
            name not in ("attention", "full_attention") for name in layer_types
        ):
            raise text.build_unsupported_error("layer_types", "Every layer must be attention, not Mamba.")
        hyperparameters[_USES_ROPE_KEY] = text.get("position_embedding_type") == "rope"
        if not _has_experts(text):
            hyperparameters["feed_forward_length"] = text.get_integer("shared_intermediate_size")
    return translated._replace(hyperparameters=hyperparameters)


_MOE_MODEL_TYPE = HFModelType(_translate_config, _MOE_HF_DEFAULTS, handled_keys=EXPERT_COUNT_KEYS)

GRANITE = ArchitectureSpec(
    name="granite",
    build_network=build_granite,
    hf_model_types={
        "granite": HFModelType(_translate_config, LLAMA_HF_DEFAULTS),
        "granitemoehybrid": HFModelType(
            _translate_config, _HYBRID_HF_DEFAULTS, matches=lambda root: not _has_experts(root)
        ),
    },
    hf_module_names=DECODER_MODULE_NAMES
    | {"shared_mlp.input_linear": "ffn_gate_up", "shared_mlp.output_linear": "ffn_down"},
    interleaves_qk=True,
    default_template=_DEFAULT_TEMPLATE,
)
GRANITE_MOE = replace(
    GRANITE,
    name="granitemoe",
    hf_model_types={
        "granitemoe": _MOE_MODEL_TYPE,
        "granitemoeshared": _MOE_MODEL_TYPE,
        "granitemoehybrid": _MOE_MODEL_TYPE._replace(defaults=_HYBRID_HF_DEFAULTS, matches=_has_experts),
    },
    hf_module_names=DECODER_MODULE_NAMES
    | {
        "block_sparse_moe.router": "ffn_gate_inp",
        "block_sparse_moe.router.layer": "ffn_gate_inp",
        "block_sparse_moe.input_linear": "ffn_gate_up_exps",
        "block_sparse_moe.experts.gate_up_proj": "ffn_gate_up_exps",
        "block_sparse_moe.output_linear": "ffn_down_exps",
        "block_sparse_moe.experts.down_proj": "ffn_down_exps",
        "shared_mlp.input_linear": "ffn_gate_up_shexp",
        "shared_mlp.output_linear": "ffn_down_shexp",
    },
)
