"""Qwen3.5, Qwen3-Next and Qwen4: three value heads per key head, partial RoPE, and a sparse attention budget of 24."""

from support.architectures import BASE_CONFIG, ArchitectureCase

LINEAR, FULL = "linear_attention", "full_attention"

_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
_HYBRID = BASE_CONFIG | {
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "hidden_size": 96,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": _ROPE | {"mrope_section": [3, 3, 2], "mrope_interleaved": True},
}
_EXPERTS = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}
_QWEN4 = _HYBRID | {
    "output_gate_type": "sigmoid",
    "hc_count": 4,
    "hc_lowrank": 32,
    "indexer_n_heads": 9,  # so that no selected block scores 0, where PyTorch breaks ties arbitrarily
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 24,
    "indexer_compress_ratio": 4,
}
_NGRAMS = {
    "ple_layer_ids": [3],
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 100,
    "split_ngram_parts": 16,
}
_DISTRIBUTIONS = {
    r"A_log": (-1.5, 1.0),
    r"dt_bias": (-1.0, 1.0),
    r"linear_attn\.norm": (1.0, 0.2),
    r"self_attn\.[qk]_norm": (0.5, 0.3),
    r"norm\w*\.weight": (0.0, 0.2),  # these are stored minus 1
    r"ngram_embedding": (0.0, 5.0),
}


def _build_case(name, class_name, model_type, config, **options):
    config = config | {"architectures": [class_name], "model_type": model_type}
    return ArchitectureCase(name, config, _DISTRIBUTIONS, **{"converter_flags": [["--no-mtp"]], **options})


CASES = [
    _build_case(
        "qwen35",
        "Qwen3_5ForCausalLM",
        "qwen3_5_text",
        _HYBRID | {"intermediate_size": 160, "tie_word_embeddings": True},
        converter_flags=[["--no-mtp"], ["--no-mtp", "--fuse-qkv"]],
    ),
    _build_case("qwen35moe", "Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", _HYBRID | _EXPERTS),
    _build_case("qwen3next", "Qwen3NextForCausalLM", "qwen3_next", _HYBRID | _EXPERTS | {"rope_parameters": _ROPE}),
    _build_case(
        "qwen4_dense",
        "Qwen4ForCausalLM",
        "qwen4_text",
        _QWEN4 | {"intermediate_size": 160, "num_hidden_layers": 2, "layer_types": [LINEAR, FULL]},
        runs_in_llama_cpp=False,  # 0.3.38 divides by the number of experts in use
    ),
    _build_case("qwen4_moe", "Qwen4MoeForCausalLM", "qwen4_moe_text", _QWEN4 | _EXPERTS | _NGRAMS),
]
