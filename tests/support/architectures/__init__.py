"""Tiny random checkpoints that are described by their config.json alone, and transformers' results for them.

Each module of this package has a list `CASES`. `scripts/record_architectures.py` records a case's tensor shapes, logits
and gradients from transformers, and the weights are regenerated from those shapes. `test_architecture_cases.py` and
`test_llama_cpp_architectures.py` run on every case. Nothing here uses ropewalk.
"""

import json
import math
import pkgutil
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from support import tiny_models

REFERENCE_DIRECTORY = Path(__file__).parents[2] / "references" / "architectures"
TOKENS = tiny_models.REFERENCE_TOKENS  # 150, so they span two KV pages
LOGIT_ROWS = [0, 1, 2, 3, 4, 9, 17, 33, 64, 100, 127, 128, 129, 149]
GRADIENT_SEQUENCES = [TOKENS[:23], TOKENS[23:64]]  # packed together by the test, and run separately by the script
LORA_RANK = 2

# Keys that most configs share. The vocabulary is that of `tiny_models`.
BASE_CONFIG = {
    "vocab_size": tiny_models.VOCAB_SIZE,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
    "bos_token_id": tiny_models.BOS,
    "eos_token_id": tiny_models.EOS,
    "pad_token_id": None,
}

# (mean, std) by a pattern of the tensor's name; the first match applies. The std of a tensor with several axes is
# divided by the square root of its last axis. Attention is peaked, so that a small error changes the logits.
_DEFAULT_DISTRIBUTIONS = {
    r"embed_tokens\.weight|lm_head": (0.0, 2.0),
    r"[qk]_norm\.weight": (1.5, 0.3),
    r"norm\w*\.weight": (1.0, 0.2),
    r"[qk]_proj\.weight": (0.0, 1.5),
    r"bias$": (0.0, 0.3),
    r"": (0.0, 1.0),
}


@dataclass(frozen=True, eq=False)
class ArchitectureCase:
    """One tiny model.

    Attributes:
        name: The test id, and the name of the recorded file.
        config: The content of config.json. `architectures` names transformers' class.
        distributions: Entries that precede `_DEFAULT_DISTRIBUTIONS`.
        lora_modules: A pattern for the names of the linear layers that get an adapter in the gradient check.
        tolerance: The maximum error of a logit in exact mode.
        max_quantized_kl: The maximum median KL divergence with Q8_0 weights.
        converter_flags: Arguments of llama.cpp's converter: one list for each file layout to check.
        runs_in_llama_cpp: Whether llama-cpp-python has this architecture.
        llama_cpp_overrides: Config keys to replace because llama.cpp ignores their values. It is then compared with
            ropewalk's exact mode.
        max_llama_cpp_kl: The maximum mean KL divergence of llama.cpp from transformers.
    """

    name: str
    config: Mapping[str, Any]
    distributions: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    lora_modules: str = r"^model\.(language_model\.)?layers\.\d+\."
    tolerance: float = 2e-4
    max_quantized_kl: float = 1e-2
    converter_flags: Sequence[Sequence[str]] = ((),)
    runs_in_llama_cpp: bool = True
    llama_cpp_overrides: Mapping[str, Any] = field(default_factory=dict)
    max_llama_cpp_kl: float = 1e-4

    @property
    def reference_path(self):
        return REFERENCE_DIRECTORY / f"{self.name}.npz"

    def load_reference(self):
        """Return the recorded arrays, and the `tensor_shapes` and `lora_shapes` by transformers' names."""
        with np.load(self.reference_path) as recorded:
            arrays = dict(recorded)
        return arrays | json.loads(arrays.pop("shapes").tobytes())

    def build_weights(self, reference=None):
        """Return the tensors as transformers saves them. Those that are not floats are recorded, not generated."""
        reference = reference or self.load_reference()
        return {
            name: reference[name] if name in reference else self._generate_tensor(name, shape)
            for name, shape in reference["tensor_shapes"].items()
        }

    def _generate_tensor(self, name, shape):
        distributions = [*self.distributions.items(), *_DEFAULT_DISTRIBUTIONS.items()]
        mean, std = next(distribution for pattern, distribution in distributions if re.search(pattern, name))
        if len(shape) > 1 and not name.endswith("bias"):
            std /= math.sqrt(shape[-1])
        return np.asarray(mean + std * tiny_models.generate_uniform(f"{self.name}/{name}", *shape), np.float32)

    def build_lora_pairs(self, reference=None):
        """Return {module name: (A, B)} of an adapter with scale 1."""
        pairs = {}
        for name, (output_size, input_size) in (reference or self.load_reference())["lora_shapes"].items():
            a = tiny_models.generate_uniform(f"{name}/a", LORA_RANK, input_size) / math.sqrt(input_size)
            b = tiny_models.generate_uniform(f"{name}/b", output_size, LORA_RANK) / 8
            pairs[name] = a.astype(np.float32), b.astype(np.float32)
        return pairs

    def write_hf_model(self, directory, weights=None, **config_overrides):
        """Write the model, or else `weights`, as a transformers directory with a tokenizer but no chat template."""
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "config.json").write_text(json.dumps({**self.config, **config_overrides}))
        save_file(weights or self.build_weights(), directory / "model.safetensors", {"format": "pt"})
        tiny_models.write_hf_tokenizer(directory)
        return directory


@cache
def get_cases():
    """Return the cases of all modules of this package, by name."""
    modules = (import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return {case.name: case for module in modules for case in module.CASES}
