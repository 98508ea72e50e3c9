"""Reads a LoRA directory as PEFT or mlx-lm saves it, translated to GGUF's tensor names and row order."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ropewalk.errors import ModelFileError
from ropewalk.formats.adapter_variants import append_magnitudes, normalize_factors
from ropewalk.formats.checkpoint import Checkpoint, StoredTensor
from ropewalk.formats.expert_layout import split_gate_up
from ropewalk.formats.file_reader import ModelFile
from ropewalk.formats.hf.checkpoint import NON_TEXT_TENSOR_PATTERN, translate_tensor_name
from ropewalk.formats.hf.json_config import JsonConfig
from ropewalk.formats.hf.vision import translate_vision_tensor_name
from ropewalk.formats.peft_experts import stack_expert_adapters
from ropewalk.formats.qkv_layout import ROTARY_HEAD_COUNT_KEYS, interleave_rotary_pairs, split_fused_qkv
from ropewalk.formats.rearrangement import rearrange_columns, rearrange_rows
from ropewalk.formats.safetensors import read_tensors

PEFT_CONFIG = "adapter_config.json"
PEFT_WEIGHTS = "adapter_model.safetensors"
_MLX_WEIGHTS = "adapters.safetensors"

_LORA_TENSOR_PATTERN = re.compile(r"(?P<prefix>(?:base_model\.model\.)?(?P<module>.+))\.lora_[AB]\.weight")
_FROZEN_TENSORS = ("lm_head.base_layer.weight", "embed_tokens.base_layer.weight")  # PEFT saves them if it adapts them
_UNSUPPORTED_KEYS = {
    "modules_to_save": "Entire modules cannot be replaced.",
    "trainable_token_indices": "Embeddings cannot be changed.",
    "lora_bias": "Biases cannot be changed.",
    "alora_invocation_tokens": "An activated LoRA (aLoRA) applies to only a part of the prompt.",
    "layer_replication": "Layers cannot be repeated.",
}
_VARIANT_KEY_PATTERN = re.compile(r"use_(?!rslora|dora)\w+|(?!(eva|corda|loftq|lora_ga|megatron|runtime)_)\w+_config")
# Other values of `init_lora_weights`, such as PiSSA's, subtract from the base's weights.
_BASE_PRESERVING_INITIALIZERS = (None, True, False, "gaussian", "eva", "orthogonal")


class StoredPair(NamedTuple):
    """The LoRA matrices of one layer, before they are read and validated."""

    a: StoredTensor
    b: StoredTensor
    scale: float
    has_magnitude: bool = False  # whether the last column of `b` is DoRA's magnitude vector


def read_peft(directory: Path, base: Checkpoint) -> dict[str, StoredPair]:
    """Return the adapter's matrices by GGUF tensor name. Raise ModelFileError if it is invalid or unsupported."""
    config = _read_adapter_config(directory)
    if not (directory / PEFT_WEIGHTS).exists() and (directory / "adapter_model.bin").exists():
        raise ModelFileError(
            f"{directory.name} has only pickled weights, which can run code when loaded. Save them as safetensors."
        )
    is_mlx = _is_mlx_config(config)
    is_dora = config.get("fine_tune_type") == "dora" if is_mlx else bool(config.get("use_dora"))
    file = ModelFile(directory / (_MLX_WEIGHTS if is_mlx else PEFT_WEIGHTS))
    tensors = read_tensors(file, lambda name: not name.endswith(_FROZEN_TENSORS))
    tensors = stack_expert_adapters(normalize_factors(tensors), base, file.build_error)
    tensors = append_magnitudes(tensors, file.build_error) if is_dora else tensors
    pairs: dict[str, StoredPair] = {}
    get_alpha = _build_alpha_lookup(config)
    rearrangements = base.spec.build_hf_rearrangements(base)
    for peft_name in tensors:
        if not (match := _LORA_TENSOR_PATTERN.fullmatch(peft_name)):
            raise _build_unsupported_tensor_error(directory, peft_name)
        a, b = (tensors.get(f"{match['prefix']}.lora_{suffix}.weight") for suffix in "AB")
        if a is None or b is None:
            raise file.build_error(f"tensor {peft_name} lacks the other half of its pair")
        if NON_TEXT_TENSOR_PATTERN.match(match["module"]) and not b.decode().any():
            continue  # a target such as q_proj also matches in a vision encoder, which training on text leaves at zero
        rank = a.shape[-2:][0]  # from the matrix, so `rank_pattern` need not be read
        scale = get_alpha(match["module"]) / (math.sqrt(rank) if config.get("use_rslora") else rank)
        scale = config.get_section("lora_parameters").get_float("scale", allow_zero=True) if is_mlx else scale
        hf_name = f"{match['module']}.weight"
        gguf_name = translate_tensor_name(base.spec, hf_name) or translate_vision_tensor_name(hf_name)
        if gguf_name is None or ("_embd." in gguf_name and gguf_name != "token_embd.weight"):
            raise _build_unsupported_tensor_error(directory, peft_name)
        if gguf_name.startswith("v."):
            b_matrices = split_fused_qkv(gguf_name, b, file.build_error)
        else:
            a = rearrange_columns(gguf_name, a, rearrangements, file.build_error)
            b = _permute_to_gguf_order(base, gguf_name, b)
            b_matrices = {}
            for name, part in split_gate_up(gguf_name, b, file.build_error, base.spec.interleaves_gate_up).items():
                b_matrices |= rearrange_rows(name, part, rearrangements, file.build_error)
        pairs |= {name: StoredPair(a, b_matrix, scale, is_dora) for name, b_matrix in b_matrices.items()}
    return pairs


def read_base_name(directory: Path) -> str | None:
    """Return the hub name or the path of the model that the adapter was trained on, if it is recorded."""
    name = _read_adapter_config(directory).get("base_model_name_or_path")
    return name if isinstance(name, str) else None


def _read_adapter_config(directory: Path) -> JsonConfig:
    if not (directory / PEFT_CONFIG).exists():
        actual = "a model" if (directory / "config.json").exists() else f"a directory with no {PEFT_CONFIG}"
        raise ModelFileError(f"{directory.name} is {actual}, not a LoRA adapter.")
    config = JsonConfig.from_file(directory / PEFT_CONFIG, directory.name)
    if _is_mlx_config(config):
        if config.get("fine_tune_type") not in (None, "lora", "dora"):
            raise config.build_unsupported_error("fine_tune_type", "Have mlx-lm fuse it, and load the resulting model.")
        return config
    if config.get("peft_type") != "LORA":
        raise config.build_unsupported_error("peft_type", "The supported type is LORA.")
    for key, value in config.values.items():
        if value and (key in _UNSUPPORTED_KEYS or _VARIANT_KEY_PATTERN.fullmatch(key)):
            explanation = _UNSUPPORTED_KEYS.get(key, "The supported variants are plain LoRA, rsLoRA and DoRA.")
            raise config.build_unsupported_error(key, explanation)
    if config.get("bias") not in (None, "none"):
        raise config.build_unsupported_error("bias", _UNSUPPORTED_KEYS["lora_bias"])
    if config.get("init_lora_weights") not in _BASE_PRESERVING_INITIALIZERS:
        explanation = "It changes the base's weights. Have PEFT convert it to plain LoRA."
        raise config.build_unsupported_error("init_lora_weights", explanation)
    return config


def _is_mlx_config(config: JsonConfig) -> bool:
    return "peft_type" not in config and "lora_parameters" in config


def _build_alpha_lookup(config: JsonConfig) -> Callable[[str], float]:
    """Return a function from a module's name to its alpha.

    `alpha_pattern` is matched by a linear-time regex engine, because `re` can backtrack exponentially.
    """
    from pydantic_core import SchemaError, SchemaValidator
    from pydantic_core.core_schema import str_schema

    overrides = config.get_section("alpha_pattern")
    try:
        patterns = {key: SchemaValidator(str_schema(pattern=rf"^(.*\.)?({key})$")) for key in overrides.values}
    except (SchemaError, ValueError):
        raise config.build_invalid_error("alpha_pattern", "keyed by regular expressions with no look-around") from None

    def get_alpha(module: str) -> float:
        for key, pattern in patterns.items():
            if pattern.isinstance_python(module):
                return overrides.get_float(key, allow_zero=True)
        return config.get_float("lora_alpha", 8, allow_zero=True)

    return get_alpha


def _permute_to_gguf_order(base: Checkpoint, name: str, b: StoredTensor) -> StoredTensor:
    head_count_key = ROTARY_HEAD_COUNT_KEYS.get(name.split(".")[-2])
    if not base.spec.interleaves_qk or not head_count_key:
        return b
    matrix = base.tensors.get(name)
    if not matrix or matrix.shape[0] != b.shape[0] or len(b.shape) != 2:
        return b  # `open_adapter` reports the shape mismatch
    head_count = base.get_metadata(f"{base.architecture}.{head_count_key}", int)
    head_count = head_count or base.require_metadata(f"{base.architecture}.attention.head_count", int)
    if head_count < 1 or b.shape[0] % (2 * head_count):
        raise base.build_error(f"{name} has {b.shape[0]} rows, which do not divide into {head_count} heads")
    return interleave_rotary_pairs(b, head_count)


def _build_unsupported_tensor_error(directory: Path, tensor_name: str) -> ModelFileError:
    return ModelFileError(
        f"{directory.name}: tensor {tensor_name} is not supported. "
        "Only linear layers and PEFT's token embeddings can be adapted, not norms or biases."
    )
