"""A decoder of any architecture whose weights are dense, trainable arrays."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ropewalk import nn
from ropewalk import tensor as T
from ropewalk.errors import InputError
from ropewalk.formats import Checkpoint
from ropewalk.models.config import ModelConfig
from ropewalk.models.decoder import Decoder
from ropewalk.models.registry import get_decoder_builder
from ropewalk.models.weights import WeightSource

CONSTANT_TENSORS = ("rope_freqs.weight",)  # hyperparameters that GGUF stores as tensors
_INITIAL_STD = 0.02  # of a new matrix's weights


class ArrayWeights(WeightSource):
    """Looks up `arrays` by name. With a `dtype`, it initializes missing arrays and adds them to `arrays`."""

    def __init__(self, arrays: dict[str, T.Array], vocab_size: int, dtype: DTypeLike | None = None) -> None:
        self._arrays = arrays
        self._vocab_size = vocab_size
        self._dtype = dtype

    def __contains__(self, name: str) -> bool:
        return name in self._arrays

    def get_row_count(self, name: str) -> int:
        return len(self._arrays[name]) if name in self and "token_embd" not in name else self._vocab_size

    def get_shape(self, name: str) -> tuple[int, ...]:
        return self._arrays[name].shape

    def load_matrix(self, name: str, *shape: int) -> T.Array:
        return self.load_array(name, shape)

    def load_array(self, name: str, shape: tuple[int, ...]) -> T.Array:
        if name not in self and self._dtype:
            values = nn.get_generator().normal(0, _INITIAL_STD, shape) if len(shape) > 1 else np.ones(shape)
            self._arrays[name] = T.array(values, self._dtype)
        if self._arrays[name].shape != shape:
            raise InputError(f"{name} has shape {self._arrays[name].shape}, but the metadata implies {shape}.")
        return self._arrays[name]


class LanguageModel(nn.Module):
    """The forward pass that `ropewalk.load` serves, as a trainable module.

    Args:
        metadata: The hyperparameters, under GGUF's keys.
        vocabulary: The number of tokens.
        weights: Initial values, under GGUF's tensor names. Missing matrices are initialized randomly. The output
            matrix is tied to the embedding unless it is given.
        dtype: The type of all weights.
    """

    def __init__(
        self,
        metadata: Mapping[str, Any],
        vocabulary: int,
        weights: Mapping[str, Any] | None = None,
        dtype: DTypeLike = np.float32,
    ) -> None:
        self._config = ModelConfig(Checkpoint(name="The model", path=Path(), metadata=dict(metadata), tensors={}))
        self._vocab_size = vocabulary
        self.weights = {name: T.array(values, dtype) for name, values in (weights or {}).items()}
        # Constants. The attribute's name is a part of the keys in saved state.
        self._fixed = {name: self.weights.pop(name) for name in CONSTANT_TENSORS if name in self.weights}
        self.freeze("_fixed")
        arrays = self.weights | self._fixed
        self._build_decoder(arrays, dtype)
        self.weights = {name: array for name, array in arrays.items() if name not in self._fixed}

    def _build_decoder(self, arrays: dict[str, T.Array], dtype: DTypeLike | None = None) -> Decoder:
        build_decoder = get_decoder_builder(self._config.checkpoint)
        return build_decoder(self._config, ArrayWeights(arrays, self._vocab_size, dtype))

    def __call__(self, tokens: T.Array) -> T.Array:
        """Map int32 [sequences, length] to logits [sequences, length, vocabulary]."""
        decoder = self._build_decoder(self.weights | self._fixed)
        tokens = T.array(tokens)
        if tokens.ndim != 2:
            raise InputError(f"tokens must be [sequences, length], not of shape {tokens.shape}.")
        positions = T.array(np.indices(tokens.shape)[1].ravel())
        batch = nn.PackedBatch(tokens.reshape(-1), positions)
        return decoder(batch).reshape(*tokens.shape, decoder.vocab_size)
