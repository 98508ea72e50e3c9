"""Runs the validation of loading a model, without reading its matrices."""

from ropewalk import tensor as T
from ropewalk.formats import Checkpoint
from ropewalk.models.config import ModelConfig
from ropewalk.models.pooled_head import load_pooled_head
from ropewalk.models.registry import build_vision_encoder, get_network_builder
from ropewalk.models.weights import CheckpointWeights, split_qkv_tensors


class ShapeOnlyWeights(CheckpointWeights):
    """Replaces each matrix by lazy zeros, which take no memory."""

    def load_matrix(self, name: str, *shape: int) -> T.Array:
        if name not in self._arrays:
            self._arrays[name] = T.zeros(self._consume_tensor(name, shape).shape)
        return self._arrays[name]


def validate_checkpoint(checkpoint: Checkpoint, backend: T.Backend) -> Checkpoint:
    """Return `checkpoint` with Q, K and V split. Raise ModelFileError unless it is a complete, supported model."""
    build_network = get_network_builder(checkpoint)
    config = ModelConfig(checkpoint)
    split_checkpoint = split_qkv_tensors(config)
    weights = ShapeOnlyWeights(split_checkpoint, backend)
    build_network(config, weights)
    weights.validate_all_used()
    load_pooled_head(config)
    return split_checkpoint


def validate_vision_encoder(projector: Checkpoint, text_config: ModelConfig, backend: T.Backend) -> None:
    """Raise ModelFileError unless `projector` is a complete vision encoder for the text model."""
    weights = ShapeOnlyWeights(projector, backend)
    build_vision_encoder(projector, weights, text_config)
    weights.validate_all_used()
