"""Random LoRA adapters for the tiny models in PEFT format, and the equivalent merged weights."""

import json

import numpy as np
from safetensors.numpy import save_file

from support import tiny_models


def make_random_lora_pairs(name, rank=4, size=0.1, modules="_proj"):
    """Return {transformers module name: (A, B)} for the matrices whose names contain `modules`. `size` is B's std."""
    rng = np.random.default_rng(0)
    pairs = {}
    for key, weight in tiny_models.build_hf_weights(name).items():
        if modules in key and weight.ndim == 2:
            a = rng.normal(0, 0.1, (rank, weight.shape[1]))
            b = rng.normal(0, size, (weight.shape[0], rank))
            pairs[key.removesuffix(".weight")] = a.astype(np.float32), b.astype(np.float32)
    return pairs


def write_peft(path, pairs, extra=None, **config):
    """Write `pairs` and the `extra` tensors as a PEFT adapter in the new directory `path`."""
    path.mkdir()
    (path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 8} | config))
    tensors = {
        f"base_model.model.{module}.lora_{letter}.weight": values
        for module, matrices in pairs.items()
        for letter, values in zip("AB", matrices, strict=True)
    }
    save_file(tensors | (extra or {}), path / "adapter_model.safetensors")
    return path


def write_merged_checkpoint(name, path, pairs, scale=2.0):
    """Write the tiny model `name` with `scale * B @ A` added to its weights, as a safetensors directory."""
    deltas = {f"{module}.weight": scale * b @ a for module, (a, b) in pairs.items()}
    weights = {key: values + deltas.get(key, 0) for key, values in tiny_models.build_hf_weights(name).items()}
    save_file(weights, tiny_models.write_hf_model(name, path) / "model.safetensors")
    return path
