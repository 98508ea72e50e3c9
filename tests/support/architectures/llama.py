"""Llama, whose results check the harness itself."""

from support.architectures import BASE_CONFIG, ArchitectureCase

CASES = [
    ArchitectureCase(
        "llama",
        BASE_CONFIG
        | {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "num_hidden_layers": 2,
            "hidden_size": 96,
            "intermediate_size": 160,
            "num_attention_heads": 6,
            "num_key_value_heads": 2,
        },
    )
]
