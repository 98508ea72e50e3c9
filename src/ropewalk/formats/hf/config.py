"""Translates transformers' config.json and generation_config.json to GGUF metadata.

Every setting that would change a model's output is either translated or rejected.
"""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ropewalk.formats.architecture import FormatSpec, FormatSpecs, Metadata
from ropewalk.formats.checkpoint import MAX_HEAD_SIZE, SUPPRESSED_TOKENS_KEY
from ropewalk.formats.hf.json_config import JsonConfig
from ropewalk.formats.hf.quantization import BlockShape, read_block_shape

SLIDING_ATTENTION = "sliding_attention"
FULL_ATTENTION = "full_attention"

_UNSUPPORTED_KEYS = {
    "num_local_experts": "This model type has no experts.",
    "num_experts": "This model type has no experts.",
    "attn_logit_softcapping": "Attention scores cannot be capped.",
    "use_bidirectional_attention": "Attention must be causal.",
}
_SAMPLING_KEYS = {"temperature": "temp", "top_p": "top_p", "min_p": "min_p", "repetition_penalty": "penalty_repeat"}


class HFConfig(NamedTuple):
    """A config.json. In a multimodal model, `text` is the text model's section; otherwise it is the root object."""

    root: JsonConfig
    text: JsonConfig  # with the model type's defaults

    @property
    def tie_word_embeddings(self) -> bool:
        return bool(self.root.values.get("tie_word_embeddings", self.text.get("tie_word_embeddings")))

    @property
    def eos_token_ids(self) -> list[int]:
        return self.root.get_token_ids("eos_token_id") + self.text.get_token_ids("eos_token_id")


class TranslatedConfig(NamedTuple):
    hyperparameters: Metadata  # GGUF's keys, without the architecture prefix
    tie_word_embeddings: bool  # whether the embedding is also the output matrix
    eos_token_ids: list[int]
    rope_frequency_factors: NDArray[np.float32] | None = None  # Llama 3's scaling, which GGUF stores as a tensor
    scale_block_shape: BlockShape = ()  # of FP8 weights


class HFModelType(NamedTuple):
    """How to translate the config.json of one `model_type`."""

    translate_config: Callable[[HFConfig], TranslatedConfig]
    defaults: Mapping[str, Any]  # of transformers' class. Saved configs omit them: Gemma 3 4B's has no head count
    get_text_config: Callable[[JsonConfig], JsonConfig] | None = None  # for a nested text model
    handled_keys: Collection[str] = ()  # those of _UNSUPPORTED_KEYS that `translate_config` does support
    matches: Callable[[JsonConfig], bool] = lambda root: True  # decides between architectures that share the type


def read_config(directory: Path, model_name: str, architectures: FormatSpecs) -> tuple[FormatSpec, TranslatedConfig]:
    """Return the architecture that `directory`'s config.json names, and the translated config.

    Raise ModelFileError if the model type is in none of `architectures`, or a setting is invalid or unsupported.
    """
    root = JsonConfig.from_file(directory / "config.json", model_name)
    type_name = str(root.get("model_type"))
    specs_by_type = {
        name: spec
        for spec in architectures.values()
        for name, model_type in spec.hf_model_types.items()
        if name != type_name or model_type.matches(root)
    }
    if type_name not in specs_by_type:
        raise root.build_unsupported_error("model_type", f"The supported types are {', '.join(specs_by_type)}.")
    spec = specs_by_type[type_name]
    model_type = spec.hf_model_types[type_name]
    text = model_type.get_text_config(root) if model_type.get_text_config else root
    config = HFConfig(root=root, text=text.with_defaults(model_type.defaults))

    for section in (config.root, config.text):
        for key, explanation in _UNSUPPORTED_KEYS.items():
            if section.get(key) and key not in model_type.handled_keys:
                raise section.build_unsupported_error(key, explanation)
    return spec, model_type.translate_config(config)._replace(scale_block_shape=read_block_shape(root))


def read_generation_config(directory: Path, model_name: str, config: TranslatedConfig) -> Metadata:
    """Return the model's sampling defaults and all its EOS token ids, under llama.cpp's keys."""
    generation = JsonConfig.from_optional_file(directory / "generation_config.json", model_name)
    sampling = {
        gguf_key: generation.get_float(hf_key, allow_zero=True)
        for hf_key, gguf_key in _SAMPLING_KEYS.items()
        if hf_key in generation
    }
    if "top_k" in generation:
        sampling["top_k"] = max(0, generation.get_integer("top_k", minimum=-1))  # both -1 and 0 disable it
    if generation.get("do_sample") is False:
        sampling["temp"] = 0.0

    metadata: Metadata = {f"general.sampling.{key}": value for key, value in sampling.items()}
    if eos_token_ids := sorted({*config.eos_token_ids, *generation.get_token_ids("eos_token_id")}):
        metadata["tokenizer.ggml.eos_token_ids"] = np.array(eos_token_ids, np.int32)
    if suppressed_ids := generation.get_token_ids("suppress_tokens"):
        metadata[SUPPRESSED_TOKENS_KEY] = np.array(suppressed_ids, np.int32)
    return metadata


def translate_decoder_sizes(config: JsonConfig) -> Metadata:
    """Return the hyperparameters that all decoders have."""
    hidden_size = config.get_integer("hidden_size")
    head_count = config.get_integer("num_attention_heads")
    head_size = config.get_integer("head_dim", hidden_size // head_count)
    if head_size % 2 or head_size > MAX_HEAD_SIZE:
        raise config.build_invalid_error("head_dim", f"even and at most {MAX_HEAD_SIZE} (the head size is {head_size})")
    return {
        "block_count": config.get_integer("num_hidden_layers"),
        "context_length": config.get_integer("max_position_embeddings"),
        "embedding_length": hidden_size,
        "feed_forward_length": config.get_integer("intermediate_size"),
        "attention.head_count": head_count,
        "attention.head_count_kv": config.get_integer("num_key_value_heads", head_count),
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": config.get_float("rms_norm_eps", 1e-6, allow_zero=True),
        "rope.dimension_count": head_size,
    }


def get_sliding_layer_mask(config: JsonConfig) -> NDArray[np.bool_]:
    """Return, for each layer, whether `layer_types` gives it a sliding window."""
    layer_count = config.get_integer("num_hidden_layers")
    layer_types = config.get("layer_types")
    if (
        not isinstance(layer_types, list)
        or len(layer_types) != layer_count
        or any(layer_type not in (SLIDING_ATTENTION, FULL_ATTENTION) for layer_type in layer_types)
    ):
        expected = f"{SLIDING_ATTENTION} or {FULL_ATTENTION} for each of {layer_count} layers"
        raise config.build_invalid_error("layer_types", expected)
    return np.array([layer_type == SLIDING_ATTENTION for layer_type in layer_types])
