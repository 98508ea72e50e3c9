"""Decoders that differ little from Llama. llama.cpp ignores the sliding windows of Mistral, Qwen and Phi-3."""

from support.architectures import BASE_CONFIG, ArchitectureCase

_CONFIG = BASE_CONFIG | {
    "num_hidden_layers": 2,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
}
_WINDOW_OPTIONS = {"runs_in_llama_cpp": False, "converter_flags": ()}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 16.0,
    "original_max_position_embeddings": 64,
    "beta_fast": 8.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
}
_LONG_ROPE = {
    "partial_rotary_factor": 0.75,
    "original_max_position_embeddings": 16,  # less than every test sequence, so transformers uses the long factors
    "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 6, "long_factor": [1.0, 1.5, 2.0, 4.0, 9.0, 30.0]},
}
_MUSE_CONFIG = {
    "architectures": ["MuseGlimmerForConditionalGeneration"],
    "model_type": "muse_glimmer",
    "text_config": _CONFIG
    | {
        "num_hidden_layers": 3,
        "head_dim": 16,
        "sliding_window": 9,
        "final_logit_softcapping": 6.0,
        "output_multiplier": 0.8,
        "qk_scale_factor": 2.0,
    },
    "vision_config": {
        "num_hidden_layers": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_attention_heads": 2,
        "patch_size": 2,
    },
    "out_hidden_size": 64,
    "projector_hidden_size": 16,
}


def _build_case(name, class_prefix, model_type, keys, **options):
    config = _CONFIG | keys | {"architectures": [f"{class_prefix}ForCausalLM"], "model_type": model_type}
    return ArchitectureCase(name, config, **options)


CASES = [
    _build_case(
        "qwen2-window",
        "Qwen2",
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
        **_WINDOW_OPTIONS,
    ),
    _build_case("mistral-window", "Mistral", "mistral", {"sliding_window": 9}, **_WINDOW_OPTIONS),
    _build_case("ministral3", "Ministral3", "ministral3", {"head_dim": 16, "rope_parameters": _YARN}),
    _build_case("phi4-mini", "Phi3", "phi3", _LONG_ROPE | {"tie_word_embeddings": True}),
    _build_case("phi3-window", "Phi3", "phi3", {"sliding_window": 9}, runs_in_llama_cpp=False),
    _build_case("smollm3", "SmolLM3", "smollm3", {"num_hidden_layers": 4}),
    ArchitectureCase("muse-glimmer", _MUSE_CONFIG, distributions={r"layernorm": (0.0, 0.2)}),
]
