"""Model architectures, their registry, and the sources of their weights."""

from ropewalk.models.config import ModelConfig
from ropewalk.models.decoder import Decoder
from ropewalk.models.loading import open_checkpoint, open_projector
from ropewalk.models.registry import (
    ARCHITECTURES,
    build_vision_encoder,
    get_architecture,
    get_decoder_builder,
    get_network_builder,
    get_pooling_type,
)
from ropewalk.models.spec import ArchitectureSpec, Network
from ropewalk.models.trainable import LanguageModel
from ropewalk.models.weights import CheckpointWeights, LoRAWeights

__all__ = [
    "ARCHITECTURES",
    "ArchitectureSpec",
    "CheckpointWeights",
    "Decoder",
    "LanguageModel",
    "LoRAWeights",
    "ModelConfig",
    "Network",
    "build_vision_encoder",
    "get_architecture",
    "get_decoder_builder",
    "get_network_builder",
    "get_pooling_type",
    "open_checkpoint",
    "open_projector",
]
