"""Granite, Qwen3-MoE and gpt-oss."""

from support.architectures import BASE_CONFIG, ArchitectureCase

_SIZES = BASE_CONFIG | {"num_hidden_layers": 2, "hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 2}
_GRANITE = _SIZES | {
    "intermediate_size": 64,
    "tie_word_embeddings": True,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.7,
    "logits_scaling": 1.5,
}
_YARN = {"rope_type": "yarn", "rope_theta": 150000.0, "factor": 4.0, "original_max_position_embeddings": 256}

CASES = [
    ArchitectureCase(
        "granite-dense",
        _GRANITE
        | {
            "architectures": ["GraniteMoeHybridForCausalLM"],
            "model_type": "granitemoehybrid",
            "layer_types": ["attention", "attention"],
            "position_embedding_type": "rope",
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "intermediate_size": 160,  # unused, but llama.cpp takes it for the shared size
            "shared_intermediate_size": 160,
            **{f"mamba_{key}": 4 for key in ("n_heads", "n_groups", "d_state", "d_conv")},  # unused, but required
            "mamba_expand": 2,
            "mamba_d_head": 48,
        },
    ),
    ArchitectureCase(
        "granite-moe",
        _GRANITE
        | {
            "architectures": ["GraniteMoeSharedForCausalLM"],
            "model_type": "granitemoeshared",
            "num_local_experts": 7,
            "num_experts_per_tok": 3,
            "shared_intermediate_size": 160,
        },
    ),
    ArchitectureCase(
        "qwen3-moe",
        _SIZES
        | {
            "architectures": ["Qwen3MoeForCausalLM"],
            "model_type": "qwen3_moe",
            "head_dim": 32,
            "intermediate_size": 160,
            "moe_intermediate_size": 64,
            "num_experts": 11,
            "num_experts_per_tok": 3,
            "norm_topk_prob": True,
        },
        converter_flags=[[], ["--fuse-qkv"]],
    ),
    ArchitectureCase(
        "gpt-oss",
        _SIZES
        | {
            "architectures": ["GptOssForCausalLM"],
            "model_type": "gpt_oss",
            "head_dim": 32,
            "intermediate_size": 64,
            "num_local_experts": 5,
            "num_experts_per_tok": 3,
            "sliding_window": 9,
            "rope_parameters": _YARN | {"truncate": False},
        },
        distributions={"sinks": (1.0, 1.0), "gate_up_proj$": (0.0, 4.0), "down_proj$": (0.0, 0.15)},  # the clamps apply
        llama_cpp_overrides={"rope_parameters": _YARN},
    ),
]
