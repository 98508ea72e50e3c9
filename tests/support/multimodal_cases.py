"""Tiny vision models that are described by their config.json alone, like the cases in `support/architectures/`.

`scripts/record_multimodal.py` records their tensor shapes and transformers' results. Nothing here uses ropewalk.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tokenizers import Tokenizer

from support import tiny_models, tiny_vision
from support.architectures import REFERENCE_DIRECTORY, ArchitectureCase, gemma4, get_cases, qwen3_vl

_MARKERS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_MARKERS += ["<|image>", "<image|>", "<|image|>", "<|video|>"]
TOKEN_IDS = {token: tiny_models.VOCAB_SIZE + index for index, token in enumerate(_MARKERS)}
_VOCAB_SIZE = tiny_models.VOCAB_SIZE + len(_MARKERS)
LOGIT_STEP = 23  # of the recorded columns
LORA_MODULES = r"^model\.(visual|vision_tower|embed_vision)\.(?!patch_embedder|patch_dense)"


@dataclass(frozen=True, eq=False)
class MultimodalCase(ArchitectureCase):
    """`processor` is the image processor's config. The template writes the other two for an image and a video."""

    processor: Mapping[str, Any] = field(default_factory=dict)
    image_marker: str = "<|image|>"
    video_marker: str = "<|video|>"

    @property
    def reference_path(self):
        return REFERENCE_DIRECTORY.parent / "multimodal" / f"{self.name}.npz"

    @property
    def template(self):
        role = "'<|im_start|>' + m.role + '\n'"
        markers = self.image_marker, self.video_marker
        return tiny_vision.build_template("", role, *markers, "<|im_end|>\n", "<|im_start|>assistant\n")

    def write_hf_model(self, directory, weights=None, **config_overrides):
        super().write_hf_model(directory, weights, **config_overrides)
        tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
        tokenizer.add_special_tokens(_MARKERS)
        tokenizer.save(str(directory / "tokenizer.json"))
        (directory / "preprocessor_config.json").write_text(json.dumps(self.processor))
        (directory / "chat_template.jinja").write_text(self.template)
        return directory


def _build_qwen_case(name, config, text_distributions=None):
    token_keys = {
        "vision_start_token_id": TOKEN_IDS["<|vision_start|>"],
        "vision_end_token_id": TOKEN_IDS["<|vision_end|>"],
        "image_token_id": TOKEN_IDS["<|image_pad|>"],
        "video_token_id": TOKEN_IDS["<|video_pad|>"],
    }
    processor = {"patch_size": 4, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    return MultimodalCase(
        name,
        config | token_keys | {"text_config": config["text_config"] | {"vocab_size": _VOCAB_SIZE}},
        distributions={
            r"patch_embed\.proj\.weight": (0.0, 0.3),
            r"pos_embed": (0.0, 5.0),
            r"visual.*norm\d?\.weight": (1.0, 0.2),
            **(text_distributions or {}),
        },
        lora_modules=LORA_MODULES,
        processor=processor | {"size": {"shortest_edge": 4 * 64, "longest_edge": 40 * 64}},
        image_marker="<|vision_start|><|image_pad|><|vision_end|>",
        video_marker="<|vision_start|><|video_pad|><|vision_end|>",
    )


def _build_hybrid_qwen_case(text_case, class_prefix, model_type):
    config = {
        "architectures": [f"{class_prefix}ForConditionalGeneration"],
        "model_type": model_type,
        "tie_word_embeddings": text_case.config.get("tie_word_embeddings", False),
        "text_config": text_case.config | {"architectures": None},
        "vision_config": qwen3_vl.VISION_CONFIG | {"depth": 1, "deepstack_visual_indexes": []},
    }
    return _build_qwen_case(text_case.name, config, text_case.distributions)


def _build_gemma_case(name, class_prefix, model_type, text_keys, vision_config):
    text_config = (
        gemma4.TEXT_CONFIG | text_keys | {"vocab_size": _VOCAB_SIZE, "vocab_size_per_layer_input": _VOCAB_SIZE}
    )
    config = {
        "architectures": [f"{class_prefix}ForConditionalGeneration"],
        "model_type": model_type,
        "image_token_id": TOKEN_IDS["<|image|>"],
        "video_token_id": TOKEN_IDS["<|video|>"],
        "text_config": text_config | {"model_type": f"{model_type}_text", "architectures": None},
        "vision_config": vision_config | {"patch_size": 4},
    }
    distributions = {
        r"_min$": (-2.0, 0.3),
        r"_max$": (2.0, 0.3),
        r"pos\w*_embedding": (0.0, 5.0),
        r"ln\d\.weight": (1.0, 0.2),
    }
    processor = {"patch_size": 4, "max_soft_tokens": 70, "image_mean": [0] * 3, "image_std": [1] * 3}
    return MultimodalCase(name, config, distributions | gemma4.DISTRIBUTIONS, LORA_MODULES, processor=processor)


_GEMMA_VISION_CONFIG = {
    "num_hidden_layers": 2,
    "hidden_size": 96,
    "intermediate_size": 80,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 24,
    "position_embedding_size": 212,
}
_BIDIRECTIONAL_KEYS = gemma4.TIED_KV_KEYS | {"use_bidirectional_attention": "vision"}

CASES = {
    case.name: case
    for case in [
        _build_qwen_case("qwen3-vl", qwen3_vl.DENSE_CONFIG),
        _build_hybrid_qwen_case(get_cases()["qwen35"], "Qwen3_5", "qwen3_5"),
        _build_hybrid_qwen_case(get_cases()["qwen4_moe"], "Qwen4Moe", "qwen4_moe"),
        _build_gemma_case(
            "gemma4-e2b",
            "Gemma4",
            "gemma4",
            gemma4.PER_LAYER_KEYS,
            _GEMMA_VISION_CONFIG | {"use_clipped_linears": True},
        ),
        _build_gemma_case(
            "gemma4-31b", "Gemma4", "gemma4", _BIDIRECTIONAL_KEYS, _GEMMA_VISION_CONFIG | {"standardize": True}
        ),
        _build_gemma_case(
            "gemma4-12b",
            "Gemma4Unified",
            "gemma4_unified",
            _BIDIRECTIONAL_KEYS,
            {"mm_embed_dim": 96, "output_proj_dims": 96, "mm_posemb_size": 71},
        ),
    ]
}
