"""The declarations of an architecture and of a vision encoder. `registry.py` lists them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from ropewalk import nn
from ropewalk import tensor as T
from ropewalk.formats import Checkpoint
from ropewalk.formats.architecture import FormatSpec, ProjectorFormatSpec
from ropewalk.models.config import ModelConfig
from ropewalk.models.vision.encoder import VisionConfig
from ropewalk.models.vision.interface import VisionEncoder
from ropewalk.models.weights import WeightSource


class Network(Protocol):
    """A text model: a `Decoder`, or an encoder that only computes hidden states."""

    @property
    def attention_layers(self) -> list[nn.Attention]: ...

    @property
    def state_specs(self) -> list[nn.RecurrentStateSpec]: ...

    @property
    def token_embd(self) -> T.Array: ...

    @property
    def bidirectional(self) -> bool: ...

    @property
    def vocab_size(self) -> int: ...

    @property
    def cache_specs(self) -> list[nn.KVCacheSpec]: ...

    def compute_hidden_states(self, batch: nn.ForwardBatch) -> T.Array: ...


@dataclass(frozen=True, kw_only=True, eq=False)
class ProjectorSpec(ProjectorFormatSpec):
    """A vision encoder: its file formats (see ProjectorFormatSpec) and its builder."""

    build_encoder: Callable[[VisionConfig, WeightSource], VisionEncoder]


@dataclass(frozen=True, kw_only=True, eq=False)
class ArchitectureSpec(FormatSpec):
    """Everything that is specific to one architecture. FormatSpec documents the inherited attributes.

    Attributes:
        build_network: Builds the model. It must return a `Decoder` unless `is_encoder` is set.
        is_encoder: Whether attention is bidirectional. Such a model computes embeddings and predicts no tokens.
        projectors: The vision encoders that the architecture accepts.
        prepare_export: Rewrites the metadata of a model that is being converted to the form that llama.cpp reads.
    """

    build_network: Callable[[ModelConfig, WeightSource], Network]
    is_encoder: bool = False
    projectors: Sequence[ProjectorSpec] = ()
    prepare_export: Callable[[Checkpoint], Checkpoint] | None = None
