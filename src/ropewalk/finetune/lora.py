"""LoRA training: the choice of matrices, and their initialization, either random or from an existing adapter."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ropewalk import tensor as T
from ropewalk.engine.loader import ModelLoader
from ropewalk.errors import InputError
from ropewalk.finetune.config import PROJECTIONS, VISION_TARGET_PATTERNS, VOCABULARY_TARGETS
from ropewalk.finetune.model import TrainableModel
from ropewalk.finetune.parameters import FloatArray, LoRAPairs, LoRAParameters
from ropewalk.formats.lora import HeldOutRows, LoRAMatrices, write_adapter
from ropewalk.models import Network

# The matrices that a target selects besides that of PROJECTIONS: in a shared expert, and in a DeltaNet layer.
_EQUIVALENT_MATRICES = {
    **dict.fromkeys("qkv", ("attn_qkv",)),
    "o": ("attn_gate", "ssm_out"),
    **{target: (f"ffn_{target}_shexp",) for target in ("gate", "up", "down")},
}
_TARGET_MATRICES = {target: (name, *_EQUIVALENT_MATRICES[target]) for target, name in PROJECTIONS.items()}
_TARGET_MATRICES["experts"] = ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")
_TARGET_PATTERNS = {target: rf"blk\.\d+\.({'|'.join(names)})\.weight" for target, names in _TARGET_MATRICES.items()}
_TARGET_PATTERNS |= {target: re.escape(name) for target, name in VOCABULARY_TARGETS.items()} | VISION_TARGET_PATTERNS


class LoRAModel(TrainableModel):
    """The frozen weights of `loader`, with a trainable adapter that starts as `initial_adapter`."""

    text_layout: LoRAParameters

    def __init__(
        self,
        loader: ModelLoader,
        targets: Sequence[str],
        rank: int,
        alpha: float,
        cache_directory: Path | None = None,
        initial_adapter: Mapping[str, LoRAMatrices] | None = None,
    ) -> None:
        loader.load_network({})  # loads and validates every weight
        vision_checkpoint = loader.projector or loader.checkpoint
        patterns = [VISION_TARGET_PATTERNS[target] for target in targets if target in VISION_TARGET_PATTERNS]
        vision_names = [
            name
            for name in sorted(vision_checkpoint.tensors)
            if any(re.fullmatch(pattern, name) for pattern in patterns)
        ]
        text = LoRAParameters(loader.checkpoint, _select_text_tensors(loader, targets), rank, alpha)
        super().__init__(loader, text, LoRAParameters(vision_checkpoint, vision_names, rank, alpha), cache_directory)
        self.trains_head = "output.weight" in text.tensor_names
        self.held_out_rows: HeldOutRows | None = None  # stored in the adapter, for `evaluate`
        self._alpha = alpha
        self._initial_adapter = initial_adapter or {}

    def initialize_parameters(self, seed: int) -> FloatArray:
        generator = np.random.default_rng(seed)
        layouts = self.text_layout, self.vision_layout
        parameters = np.concatenate([layout.initialize_vector(generator) for layout in layouts])
        _copy_adapter_weights(self.get_pairs(parameters), self.text_layout.scale, self._initial_adapter)
        return parameters

    def build_network(self, matrices: Sequence[T.Array]) -> Network:
        return self.loader.load_network(self.text_layout.build_adapters(matrices))

    def write_parameters(self, path: Path, parameters: FloatArray, chat_template: str | None) -> None:
        write_adapter(
            path, self.loader.checkpoint, self.get_pairs(parameters), self._alpha, chat_template, self.held_out_rows
        )

    def get_pairs(self, parameters: FloatArray) -> LoRAPairs:
        """Return views of the A and B matrices in `parameters`, by base tensor name."""
        text_parameters, vision_parameters = np.split(parameters, [self.text_layout.size])
        return self.text_layout.get_pairs(text_parameters) | self.vision_layout.get_pairs(vision_parameters)


def _select_text_tensors(loader: ModelLoader, targets: Sequence[str]) -> list[str]:
    """Return the names of the built text model's matrices that `targets` select. Checkpoints depend on their order.

    Raises `InputError` if `experts` selects none, or if the text targets together select none.
    """
    matrices = dict.fromkeys(name for target in targets for name in _TARGET_MATRICES.get(target, ()))
    names = (f"blk.{layer}.{name}.weight" for layer in range(loader.config.layer_count) for name in matrices)
    selected = [name for name in names if name in loader.checkpoint.tensors]  # loading has rejected unused tensors
    if "experts" in targets and not loader.config.expert_count:
        raise InputError(f"targets has experts, but {loader.checkpoint.name} is not a mixture of experts.")
    if matrices and not selected:
        advice = " For its routed experts, pass the target experts." if loader.config.expert_count else ""
        raise InputError(f"targets={','.join(targets)} selects no matrix of {loader.checkpoint.name}.{advice}")
    if loader.pooling and (unsupported := [target for target in targets if target in VOCABULARY_TARGETS]):
        raise InputError(f"targets has {unsupported[0]}, but {loader.checkpoint.name} is an embedding model.")
    return selected + [name for target, name in VOCABULARY_TARGETS.items() if target in targets]


def infer_adapter_options(adapter: Mapping[str, LoRAMatrices]) -> dict[str, Any]:
    """Return the `rank`, `alpha` and `targets` that can represent `adapter`. None means the default."""
    largest = max(adapter.values(), key=lambda matrices: matrices.rank)
    rank = largest.rank
    targets = [
        target for target, pattern in _TARGET_PATTERNS.items() if any(re.fullmatch(pattern, name) for name in adapter)
    ]
    return {"rank": rank, "alpha": abs(largest.scale) * rank or None, "targets": targets or None}


def _copy_adapter_weights(pairs: LoRAPairs, scale: float, adapter: Mapping[str, LoRAMatrices]) -> None:
    """Write into newly initialized `pairs`, so that at `scale` they are equivalent to `adapter`.

    Rows beyond the adapter's rank keep their initial values. Raises `InputError` if the adapter has a higher rank, or a
    tensor that is not in `pairs`.
    """
    for name, source in adapter.items():
        if name not in pairs:
            raise InputError(
                f"The lora adapter modifies {name}, which is not in targets, so its weights would be lost."
            )
        if source.row_gains is not None:
            raise InputError("The lora adapter is a DoRA adapter, which cannot be trained. Fuse it, and train on that.")
        a, b = pairs[name]
        if source.rank > a.shape[-2]:
            raise InputError(f"The lora adapter has rank {source.rank}, which exceeds rank={a.shape[-2]}.")
        a[..., : source.rank, :] = source.a
        b[..., : source.rank] = source.b * (source.scale / scale)
