"""Qwen3-MoE and Qwen3-Coder: Qwen3 with a mixture of experts in place of the feed-forward network."""

from dataclasses import replace

from ropewalk.formats.architecture import DECODER_MODULE_NAMES
from ropewalk.formats.hf.config import HFConfig, HFModelType, TranslatedConfig
from ropewalk.formats.hf.experts import EXPERT_COUNT_KEYS, EXPERT_MODULE_NAMES, translate_expert_config
from ropewalk.models.llama import add_sliding_window, translate_llama_config
from ropewalk.models.qwen import QWEN3

_HF_DEFAULTS = {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 1e4,
    "sliding_window": 4096,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": False,
}


def _translate_config(config: HFConfig) -> TranslatedConfig:
    """The tensors determine which layers are dense, so `mlp_only_layers` and `decoder_sparse_step` are not read."""
    translated = translate_llama_config(config, extra_rope_types=())
    if config.text.get("use_sliding_window"):
        translated = add_sliding_window(translated, config.text)
    return translated._replace(hyperparameters=translated.hyperparameters | translate_expert_config(config.text))


QWEN3_MOE = replace(
    QWEN3,
    name="qwen3moe",
    hf_model_types={"qwen3_moe": HFModelType(_translate_config, _HF_DEFAULTS, handled_keys=EXPERT_COUNT_KEYS)},
    hf_module_names=DECODER_MODULE_NAMES | EXPERT_MODULE_NAMES,
)
