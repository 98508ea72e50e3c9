"""Translates the RoPE settings of a config.json to GGUF metadata.

transformers 4 has `rope_theta` beside `rope_scaling`. Version 5 has both in `rope_parameters`, which may hold one
such object for each layer type.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ropewalk.formats.architecture import Metadata
from ropewalk.formats.hf.config import FULL_ATTENTION, SLIDING_ATTENTION
from ropewalk.formats.hf.json_config import JsonConfig

_ORIGINAL_CONTEXT_KEY = "original_max_position_embeddings"
_INHERITED_KEYS = ("rope_theta", "partial_rotary_factor", "max_position_embeddings", _ORIGINAL_CONTEXT_KEY)


def get_rope_parameters(config: JsonConfig) -> JsonConfig:
    """Return the RoPE settings of the full-attention layers under version 5's keys, whichever `config` uses."""
    rope = config.get_section("rope_parameters")
    if FULL_ATTENTION in rope:
        rope = rope.get_section(FULL_ATTENTION)
    if config.get("rope_scaling"):  # model cards tell users to add this, whichever version saved the config
        rope = _normalize_rope_type(config.get_section("rope_scaling")).with_defaults(rope.values)
    return _normalize_rope_type(rope).with_defaults({key: config.get(key) for key in _INHERITED_KEYS})


def get_sliding_rope_base(config: JsonConfig) -> float:
    """Return the RoPE base of the sliding-window layers. Raise ModelFileError if they are scaled."""
    rope = _normalize_rope_type(config.get_section("rope_parameters").get_section(SLIDING_ATTENTION))
    if rope.get("rope_type") != "default":
        raise rope.build_unsupported_error("rope_type", "Layers with a sliding window cannot be scaled.")
    return rope.get_float("rope_theta", config.get_float("rope_local_base_freq", 1e4))


def translate_rope(rope: JsonConfig, extra_types: Sequence[str] = ()) -> Metadata:
    """Return the `rope.` hyperparameters for the result of `get_rope_parameters`.

    `extra_types` are values of `rope_type` that the caller translates, and that need no scaling keys.
    """
    if rope.get_float("partial_rotary_factor", 1) != 1:
        raise rope.build_unsupported_error("partial_rotary_factor", "This architecture rotates all of each head.")
    rope_type = rope.get("rope_type")
    scaling: Metadata
    if rope_type in ("default", *extra_types):
        scaling = {"type": "none"}
    elif rope_type == "linear":
        scaling = {"type": "linear", "factor": rope.get_float("factor")}
    elif rope_type == "yarn":
        scaling = _translate_yarn(rope)
    else:
        supported = ", ".join(["default", "linear", "yarn", *extra_types])
        raise rope.build_unsupported_error("rope_type", f"The supported types are {supported}.")
    scaling_keys = {f"rope.scaling.{key}": value for key, value in scaling.items()}
    return {"rope.freq_base": rope.get_float("rope_theta")} | scaling_keys


def compute_frequency_factors(rope: JsonConfig, head_size: int) -> NDArray[np.float32] | None:
    """Return the divisor of each rotary pair for `rope_type` llama3, or None for any other type.

    It is 1 at high frequencies, `factor` at low ones, and interpolated between.
    """
    if rope.get("rope_type") != "llama3":
        return None
    low_factor = rope.get_float("low_freq_factor")
    high_factor = rope.get_float("high_freq_factor")
    if high_factor < low_factor:
        raise rope.build_invalid_error("high_freq_factor", "at least low_freq_factor")
    wavelengths = 2 * np.pi * rope.get_float("rope_theta") ** (np.arange(0, head_size, 2) / head_size)
    rotation_counts = _get_original_context_length(rope) / wavelengths
    unscaled_fraction = np.clip((rotation_counts - low_factor) / max(high_factor - low_factor, 1e-9), 0, 1)
    return (1 / (unscaled_fraction + (1 - unscaled_fraction) / rope.get_float("factor"))).astype(np.float32)


def _translate_yarn(rope: JsonConfig) -> Metadata:
    original_context_length = _get_original_context_length(rope)
    factor = rope.get_float("factor", rope.get_integer("max_position_embeddings") / original_context_length)

    def compute_magnitude(mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(factor, 1))

    magnitude = compute_magnitude(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        magnitude = compute_magnitude(rope.get_float("mscale")) / compute_magnitude(rope.get_float("mscale_all_dim"))
    return {
        "type": "yarn",
        "factor": factor,
        "original_context_length": original_context_length,
        "yarn_beta_fast": rope.get_float("beta_fast", 32),
        "yarn_beta_slow": rope.get_float("beta_slow", 1),
        **({"yarn_truncate": False} if rope.get("truncate") is False else {}),
        # transformers stores the final magnitude, and GGUF a multiplier on the default magnitude.
        "attn_factor": rope.get_float("attention_factor", magnitude) / compute_magnitude(1),
    }


def _normalize_rope_type(rope: JsonConfig) -> JsonConfig:
    return rope.with_defaults({"rope_type": rope.get("type") or "default"})


def _get_original_context_length(rope: JsonConfig) -> int:
    return rope.get_integer(_ORIGINAL_CONTEXT_KEY, rope.get_integer("max_position_embeddings"))
