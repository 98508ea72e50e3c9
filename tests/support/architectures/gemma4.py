"""Gemma 4, in the configurations of E2B (also E4B), 26B-A4B, and 12B (also 31B)."""

from support.architectures import BASE_CONFIG, ArchitectureCase

_LOCAL = "sliding_attention"
_GLOBAL = "full_attention"

TEXT_CONFIG = BASE_CONFIG | {
    "architectures": ["Gemma4ForCausalLM"],
    "model_type": "gemma4_text",
    "pad_token_id": 0,
    "num_hidden_layers": 2,
    "layer_types": [_LOCAL, _GLOBAL],
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 9,
    "final_logit_softcapping": 6.0,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "rope_parameters": {
        _LOCAL: {"rope_type": "default", "rope_theta": 1e3},
        _GLOBAL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e5},
    },
}
PER_LAYER_KEYS = {
    "num_hidden_layers": 5,
    "layer_types": [_LOCAL, _LOCAL, _GLOBAL, _LOCAL, _GLOBAL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": BASE_CONFIG["vocab_size"],
}
TIED_KV_KEYS = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_EXPERT_KEYS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 32}
_UNIFIED_KEYS = {
    "architectures": ["Gemma4UnifiedForCausalLM"],
    "model_type": "gemma4_unified_text",
    "attention_k_eq_v": True,
    "global_head_dim": None,
    "per_layer_config": {"1": {"head_dim": 32, "num_key_value_heads": 1}},
}

DISTRIBUTIONS = {
    r"[qk]_norm": (0.65, 0.15),  # scores are not divided by the square root of the head size
    r"scal(e|ar)$": (1.0, 0.2),
    r"norm": (1.0, 0.2),
    r"embed_tokens_per_layer": (0.0, 2.0),
}
_OPTIONS = {"distributions": DISTRIBUTIONS, "lora_modules": r"^model\.(layers\.|per_layer_model)"}

CASES = [
    ArchitectureCase("gemma4-e2b", TEXT_CONFIG | PER_LAYER_KEYS, converter_flags=((), ("--fuse-qkv",)), **_OPTIONS),
    ArchitectureCase("gemma4-moe", TEXT_CONFIG | TIED_KV_KEYS | _EXPERT_KEYS, **_OPTIONS),
    ArchitectureCase("gemma4-unified", TEXT_CONFIG | _UNIFIED_KEYS, converter_flags=((), ("--fuse-qkv",)), **_OPTIONS),
]
