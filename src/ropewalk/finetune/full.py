"""Full fine-tuning: every weight of the text model is a float32 parameter."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ropewalk import tensor as T
from ropewalk.backends import open_backend
from ropewalk.engine.loader import ModelLoader
from ropewalk.errors import InputError, OutOfMemoryError
from ropewalk.finetune.model import TrainableModel
from ropewalk.finetune.parameters import FloatArray, LoRAParameters, ParameterLayout
from ropewalk.formats import StoredTensor
from ropewalk.formats.mmproj import VISION_TENSOR_PREFIXES
from ropewalk.formats.provenance import compute_origin
from ropewalk.formats.quant_recipes import RECIPES
from ropewalk.formats.quant_types import F32
from ropewalk.models import Network, get_network_builder
from ropewalk.models.trainable import CONSTANT_TENSORS, ArrayWeights
from ropewalk.models.validation import validate_checkpoint
from ropewalk.tasks.convert import write_model
from ropewalk.text.tokenizer.gguf_export import export_gguf_tokenizer

OPERATION_NAME = "train"  # recorded in the output's origin
_BYTES_PER_PARAMETER = 24  # the parameter, two moments, and its gradient in the workspace, the pack's and the batch's


class FullModel(TrainableModel):
    """The vision encoder stays frozen. Raises `InputError` if the weights are quantized."""

    trains_head = True

    def __init__(self, loader: ModelLoader, cache_directory: Path | None = None) -> None:
        checkpoint = loader.checkpoint
        validate_checkpoint(checkpoint, loader.backend)
        text_tensors = {
            name: tensor for name, tensor in checkpoint.tensors.items() if not name.startswith(VISION_TENSOR_PREFIXES)
        }
        if quantized := [tensor.type for tensor in text_tensors.values() if tensor.type.get_row_bytes(256) < 512]:
            raise InputError(
                f"method full needs F32, F16 or BF16 weights, but {checkpoint.name} has {quantized[0].name}. "
                "Use the unquantized model, or method lora."
            )
        self._vocab_size = loader.weights.get_row_count("token_embd.weight")
        if checkpoint.path.is_dir():
            export_gguf_tokenizer(checkpoint, self._vocab_size)  # it must not fail after training
        self._constants = {
            name: T.array(text_tensors.pop(name).decode()) for name in CONSTANT_TENSORS if name in text_tensors
        }
        self._tensors = text_tensors
        layout = ParameterLayout(tensor.shape for tensor in text_tensors.values())
        if (required_bytes := layout.size * _BYTES_PER_PARAMETER) > (
            free_bytes := loader.backend.get_available_memory()
        ):
            raise OutOfMemoryError(
                f"method full needs {required_bytes / 2**30:.1f} GiB of memory for {checkpoint.name}, but "
                f"{free_bytes / 2**30:.1f} GiB is free. Use method lora, or a smaller model."
            )
        super().__init__(loader, layout, LoRAParameters(checkpoint, (), rank=1, alpha=1), cache_directory)

    def initialize_parameters(self, seed: int) -> FloatArray:
        parameters = np.empty(self.text_layout.size, np.float32)
        for view, tensor in zip(self.text_layout.split_matrices(parameters), self._tensors.values(), strict=True):
            view[...] = tensor.decode()
        return parameters

    def get_weights(self, parameters: FloatArray) -> dict[str, FloatArray]:
        """Return views of `parameters` by tensor name."""
        return dict(zip(self._tensors, self.text_layout.split_matrices(parameters), strict=True))

    def build_network(self, matrices: Sequence[T.Array]) -> Network:
        arrays = dict(zip(self._tensors, matrices, strict=True)) | self._constants
        return get_network_builder(self.loader.checkpoint)(self.loader.config, ArrayWeights(arrays, self._vocab_size))

    def write_parameters(self, path: Path, parameters: FloatArray, chat_template: str | None) -> None:
        """Matrices are written as F16 unless they were F32. BF16 would round away much of the update."""
        checkpoint = self.loader.checkpoint
        trained = {
            name: StoredTensor.from_float32_factory(values.shape, values.view)
            for name, values in self.get_weights(parameters).items()
        }
        write_model(
            open_backend(None),
            path,
            replace(checkpoint, tensors={**checkpoint.tensors, **trained}),
            self.loader.projector,
            None if all(tensor.type is F32 for tensor in self._tensors.values()) else RECIPES["F16"],
            origin=compute_origin(OPERATION_NAME, *filter(None, (checkpoint, self.loader.projector))),
            adapter={},
            progress=None,
            chat_template=chat_template,
        )
