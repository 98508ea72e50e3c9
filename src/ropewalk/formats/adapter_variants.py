"""Rewrites the tensors of other adapter layouts as the plain `lora_A.weight` and `lora_B.weight` of PEFT."""

import re
from collections.abc import Callable, Mapping

import numpy as np

from ropewalk.formats.checkpoint import StoredTensor

# Each of these is the transpose of the factor that it maps to.
_TRANSPOSED_SUFFIXES = {"lora_embedding_A": "B", "lora_embedding_B": "A", "lora_a": "A", "lora_b": "B"}
_MAGNITUDE_PATTERN = re.compile(r"(?P<prefix>.+)\.(lora_magnitude_vector(\.weight)?|m)")


def transpose_matrix(tensor: StoredTensor) -> StoredTensor:
    """Return the transpose of a float matrix. Any other shape is left for validation to reject."""
    return tensor.rearrange_elements(tensor.shape[::-1], np.transpose) if len(tensor.shape) == 2 else tensor


def normalize_factors(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Rename and transpose the factors of PEFT's embeddings and of mlx-lm's linear layers."""
    normalized = {}
    for name, tensor in tensors.items():
        prefix, _, suffix = name.rpartition(".")
        is_mlx_embedding = suffix in ("lora_a", "lora_b") and "embed" in prefix  # it also changes a tied output matrix
        if suffix in _TRANSPOSED_SUFFIXES and len(tensor.shape) == 2 and not is_mlx_embedding:
            normalized[f"{prefix}.lora_{_TRANSPOSED_SUFFIXES[suffix]}.weight"] = transpose_matrix(tensor)
        else:
            normalized[name] = tensor
    return normalized


def append_magnitudes(
    tensors: Mapping[str, StoredTensor], build_error: Callable[[str], Exception]
) -> dict[str, StoredTensor]:
    """Make each DoRA magnitude vector the last column of its B, so that it follows every permutation of B's rows."""
    magnitudes = {match["prefix"]: name for name in tensors if (match := _MAGNITUDE_PATTERN.fullmatch(name))}
    result = dict(tensors)
    for name in (name for name in tensors if name.endswith(".lora_B.weight")):
        b = tensors[name]
        magnitude = result.pop(magnitudes.get(name.removesuffix(".lora_B.weight"), ""), None)
        if "embed" in name or len(b.shape) != 2 or magnitude is None or magnitude.shape != b.shape[:1]:
            raise build_error(f"tensor {name} is not that of a linear layer with a DoRA magnitude for each output")
        values = np.column_stack([b.decode(), magnitude.decode()])
        result[name] = StoredTensor.from_float32_factory(values.shape, values.view)
    return result
