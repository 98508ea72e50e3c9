"""What follows pooling: sentence-transformers' Dense modules, or a reranker's classifier.

It runs on the host, one vector at a time, since that costs less than one token of the network.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

import numpy as np
from numpy.typing import NDArray

from ropewalk.errors import ModelFileError
from ropewalk.formats import StoredTensor
from ropewalk.formats.hf.pooling import (
    DENSE_ACTIVATIONS_KEY,
    FIRST_DENSE_INDEX,
    HEAD_TENSOR_PREFIXES,
    LAYER_NORM,
    RANK_POOLING_VALUE,
)
from ropewalk.models.config import ModelConfig

type Vector = NDArray[np.floating]
type Layer = Callable[[Vector], Vector]

_LAYER_NORM_EPSILON = 1e-5  # PyTorch's default
_erf = np.vectorize(math.erf, otypes=[np.float32])
_ACTIVATIONS: dict[str, Layer] = {
    "identity": np.asarray,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: 0.5 * x * (1 + _erf(x / math.sqrt(2))),
    "silu": lambda x: x / (1 + np.exp(-x)),
}


@dataclass(frozen=True)
class PooledHead:
    layers: list[Layer]
    output_size: int

    @np.errstate(all="ignore")  # callers reject a non-finite result
    def __call__(self, vector: Vector) -> Vector:
        for layer in self.layers:
            vector = layer(vector)
        return vector


def is_reranker(config: ModelConfig) -> bool:
    """Return whether the model scores pairs of texts. llama.cpp's converter may omit the pooling type of one."""
    has_classifier = "cls.output.weight" in config.checkpoint.tensors
    return has_classifier or config.get_value(int, "pooling_type") == RANK_POOLING_VALUE


def load_pooled_head(config: ModelConfig) -> PooledHead:
    """Return the head, which has no layers for most embedding models. Raise ModelFileError if it is invalid."""
    loader = _HeadLoader(config)
    activations = config.get_value(list, DENSE_ACTIVATIONS_KEY) or []
    for index in count():
        name = f"dense_{FIRST_DENSE_INDEX + index}"
        if f"{name}.weight" not in loader.tensors and index >= len(activations):
            break
        activation = activations[index] if index < len(activations) else "identity"
        if activation == LAYER_NORM:
            loader.add_layer_norm(name, _LAYER_NORM_EPSILON)
        else:
            loader.add_linear(name, activation)
    if "cls.output.weight" in loader.tensors:
        _add_classifier(loader, config)
    if loader.tensors:
        raise ModelFileError(f"{config.checkpoint.name}: tensor {min(loader.tensors)} is not part of a known head.")
    if is_reranker(config) and loader.size != 1:
        raise ModelFileError(
            f"{config.checkpoint.name} has {loader.size} outputs, but a reranker has one. Classifiers cannot be run."
        )
    return PooledHead(loader.layers, loader.size)


class _HeadLoader:
    def __init__(self, config: ModelConfig) -> None:
        self._checkpoint = config.checkpoint
        tensors = config.checkpoint.tensors
        self.tensors = {name: tensor for name, tensor in tensors.items() if name.startswith(HEAD_TENSOR_PREFIXES)}
        self.layers: list[Layer] = []
        self.size = config.hidden_size  # of the last layer's output

    def add_linear(self, name: str, activation: str) -> None:
        if activation not in _ACTIVATIONS:
            raise ModelFileError(f"{self._checkpoint.name}: the activation {activation!r} of {name} is not supported.")
        tensor = self._pop_weight(name)
        if tensor.shape[-1] != self.size or len(tensor.shape) > 2:
            raise self._checkpoint.build_error(f"{name}.weight has shape {tensor.shape} for inputs of {self.size}")
        weight = tensor.decode().reshape(-1, self.size)  # llama.cpp stores one row as a vector
        self.size = len(weight)
        bias = self._load_bias(name)
        self.layers += (lambda x: weight @ x + bias), _ACTIVATIONS[activation]

    def add_layer_norm(self, name: str, epsilon: float) -> None:
        weight = self._decode_vector(f"{name}.weight", self._pop_weight(name))
        bias = self._load_bias(name)
        self.layers.append(lambda x: (x - x.mean()) / np.sqrt(x.var() + epsilon) * weight + bias)

    def _pop_weight(self, name: str) -> StoredTensor:
        if f"{name}.weight" not in self.tensors:
            raise self._checkpoint.build_error(f"tensor {name}.weight is missing")
        return self.tensors.pop(f"{name}.weight")

    def _load_bias(self, name: str) -> Vector | float:
        tensor = self.tensors.pop(f"{name}.bias", None)
        return self._decode_vector(f"{name}.bias", tensor) if tensor else 0.0

    def _decode_vector(self, name: str, tensor: StoredTensor) -> Vector:
        if tensor.shape != (self.size,):
            raise self._checkpoint.build_error(f"{name} has shape {tensor.shape}, not {(self.size,)}")
        return tensor.decode()


def _add_classifier(loader: _HeadLoader, config: ModelConfig) -> None:
    if config.checkpoint.spec.classifier_activation is None:  # a decoder: the logits of "yes" and, if present, "no"
        loader.add_linear("cls.output", "identity")
        if loader.size == 2:
            loader.layers.append(lambda logits: logits[:1] - logits[1:])
            loader.size = 1
        return
    activation = config.get_value(str, "classifier.activation") or config.checkpoint.spec.classifier_activation
    loader.add_linear("cls", activation)
    if "cls.norm.weight" in loader.tensors:
        loader.add_layer_norm("cls.norm", config.get_float("attention.layer_norm_epsilon", default=_LAYER_NORM_EPSILON))
    loader.add_linear("cls.output", "identity")
