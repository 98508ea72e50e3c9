"""The text models of Qwen3-VL. `support/multimodal_cases.py` uses their vision encoders too."""

from support.architectures import BASE_CONFIG, ArchitectureCase

_TEXT_CONFIG = BASE_CONFIG | {
    "num_hidden_layers": 3,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e3,
        "mrope_section": [6, 5, 5],
        "mrope_interleaved": True,
    },
}
VISION_CONFIG = {
    "depth": 3,
    "hidden_size": 96,
    "intermediate_size": 80,
    "num_heads": 4,
    "patch_size": 4,
    "out_hidden_size": 96,
    "num_position_embeddings": 25,
    "deepstack_visual_indexes": [1, 2],
}
DENSE_CONFIG = {
    "architectures": ["Qwen3VLForConditionalGeneration"],
    "model_type": "qwen3_vl",
    "tie_word_embeddings": False,
    "text_config": _TEXT_CONFIG,
    "vision_config": VISION_CONFIG,
}
_MOE_CONFIG = DENSE_CONFIG | {
    "architectures": ["Qwen3VLMoeForConditionalGeneration"],
    "model_type": "qwen3_vl_moe",
    "text_config": _TEXT_CONFIG
    | {"num_hidden_layers": 2, "num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
}


class TransposedExpertsCase(ArchitectureCase):
    """Stores stacked experts as [expert, input, output], like the released checkpoints."""

    def build_weights(self, reference=None):
        weights = super().build_weights(reference)
        return {
            name: values.swapaxes(1, 2).copy() if ".experts." in name else values for name, values in weights.items()
        }


CASES = [TransposedExpertsCase("qwen3-vl-moe", _MOE_CONFIG)]
