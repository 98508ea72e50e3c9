"""Phi-3 and Phi-4: Llama with NeoX rotary pairs, merged matrices, and optionally LongRoPE or a sliding window."""

import math
from dataclasses import dataclass

import numpy as np

from ropewalk import nn
from ropewalk import tensor as T
from ropewalk.formats import Checkpoint
from ropewalk.formats.architecture import DECODER_MODULE_NAMES, Metadata
from ropewalk.formats.hf.config import HFConfig, HFModelType, TranslatedConfig, translate_decoder_sizes
from ropewalk.formats.hf.json_config import JsonConfig
from ropewalk.formats.hf.rope import get_rope_parameters
from ropewalk.formats.metadata_tensors import move_metadata_to_tensors
from ropewalk.formats.rearrangement import Rearrangement, split_rows
from ropewalk.models.config import ModelConfig
from ropewalk.models.decoder import Decoder, build_cache_spec, load_attention, load_decoder
from ropewalk.models.llama import LlamaLayer
from ropewalk.models.spec import ArchitectureSpec
from ropewalk.models.weights import WeightSource

_MAX_QUERY_SIZE = 1 << 20  # bounds the memory of a row permutation
_HF_DEFAULTS = {
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e4,
}
_FACTOR_TENSORS = {f"rope_factors_{length}.weight": f"rope.scaling.{length}_factor" for length in ("short", "long")}


@dataclass(frozen=True)
class MergedGatedFFN:
    """SwiGLU whose `up` matrix has the gate's rows first."""

    up: nn.Linear
    down: nn.Linear

    def __call__(self, x: T.Array) -> T.Array:
        gate, up = T.split(self.up(x), 2, axis=1)
        return self.down(T.silu(gate) * up)


def build_phi3(config: ModelConfig, weights: WeightSource) -> Decoder:
    head_size = config.get_head_size(default=config.hidden_size // config.head_count)
    rotary_dims = config.get_rotary_dims(head_size)
    rope = config.build_rope(
        dims=rotary_dims,
        base=config.get_float("rope.freq_base", default=1e4),
        frequency_factors=_load_frequency_factors(config, weights, rotary_dims),
        **config.get_rope_scaling(),
    )
    window = config.get_count("attention.sliding_window") if config.get_value(int, "attention.sliding_window") else None
    if window and window >= config.max_sequence_length:
        window = None

    def load_layer(index: int) -> LlamaLayer:
        cache_spec = build_cache_spec(config, index, head_size, window)
        return LlamaLayer(
            attn_norm=weights.load_rms_norm(f"blk.{index}.attn_norm", config.hidden_size, config.norm_epsilon),
            attn=load_attention(config, weights, index, cache_spec, rope, head_size**-0.5, use_qk_norm=False),
            ffn_norm=weights.load_rms_norm(f"blk.{index}.ffn_norm", config.hidden_size, config.norm_epsilon),
            ffn=MergedGatedFFN(
                up=weights.load_linear(f"blk.{index}.ffn_up", config.hidden_size, 2 * config.intermediate_size),
                down=weights.load_linear(f"blk.{index}.ffn_down", config.intermediate_size, config.hidden_size),
            ),
        )

    return load_decoder(config, weights, load_layer)


def _load_frequency_factors(config: ModelConfig, weights: WeightSource, rotary_dims: int) -> tuple[float, ...] | None:
    """LongRoPE's factors are selected by the context size, so that cached keys stay valid as a sequence grows."""
    if "rope_factors_long.weight" not in weights:
        return None
    short_factors, long_factors = (weights.load_vector(name, rotary_dims // 2) for name in _FACTOR_TENSORS)
    is_long = config.max_sequence_length > config.get_count("rope.scaling.original_context_length")
    return tuple((long_factors if is_long else short_factors).data.tolist())


def _translate_config(config: HFConfig) -> TranslatedConfig:
    text = config.text
    text.validate_value("hidden_act", "silu")
    sizes = translate_decoder_sizes(text)
    rope = get_rope_parameters(text)
    original_context_length = text.get_integer("original_max_position_embeddings")
    hyperparameters = sizes | {
        "attention.sliding_window": text.get_integer("sliding_window", 0, minimum=0),
        "rope.dimension_count": int(sizes["rope.dimension_count"] * rope.get_float("partial_rotary_factor", 1)),
        "rope.freq_base": rope.get_float("rope_theta"),
        "rope.scaling.original_context_length": original_context_length,
    }
    if rope.get("rope_type") != "default":
        hyperparameters |= _translate_long_rope(rope, sizes["context_length"], original_context_length)
    return TranslatedConfig(hyperparameters, config.tie_word_embeddings, config.eos_token_ids)


def _translate_long_rope(rope: JsonConfig, context_length: int, original_context_length: int) -> Metadata:
    if rope.get("rope_type") not in ("longrope", "su", "yarn"):  # the last two are older names of the first
        raise rope.build_unsupported_error("rope_type", "The supported types are default and longrope.")
    factor = max(1.0, rope.get_float("factor", context_length / original_context_length))
    magnitude = math.sqrt(1 + math.log(factor) / math.log(max(2, original_context_length)))
    keys: Metadata = {key: rope.get_floats(key.removeprefix("rope.scaling.")) for key in _FACTOR_TENSORS.values()}
    # Rounded as GGUF stores it, so that conversion does not change the logits.
    return keys | {"rope.scaling.attn_factor": float(np.float32(rope.get_float("attention_factor", magnitude)))}


def _build_hf_rearrangements(checkpoint: Checkpoint) -> dict[str, Rearrangement]:
    config = ModelConfig(checkpoint)
    head_size = config.get_head_size(default=config.hidden_size // config.head_count)
    kv_size = config.kv_head_count * head_size
    if config.head_count * head_size > _MAX_QUERY_SIZE:
        raise checkpoint.build_error(f"{config.head_count} heads of size {head_size} exceed {_MAX_QUERY_SIZE:,} rows")
    return {"attn_qkv": split_rows(attn_q=config.head_count * head_size, attn_k=kv_size, attn_v=kv_size)}


PHI3 = ArchitectureSpec(
    name="phi3",
    build_network=build_phi3,
    hf_model_types={"phi3": HFModelType(_translate_config, _HF_DEFAULTS)},
    hf_module_names=DECODER_MODULE_NAMES | {"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"},
    build_hf_rearrangements=_build_hf_rearrangements,
    normalize_checkpoint=lambda checkpoint: move_metadata_to_tensors(checkpoint, _FACTOR_TENSORS),
)
