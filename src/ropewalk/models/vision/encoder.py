"""The parts that vision encoders share: hyperparameters, patch extraction and transformer layers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ropewalk import nn
from ropewalk import tensor as T
from ropewalk.errors import InputError
from ropewalk.formats import Checkpoint, mmproj
from ropewalk.formats.architecture import ProjectorFormatSpec
from ropewalk.formats.checkpoint import MAX_HEAD_SIZE
from ropewalk.models.config import MAX_LAYERS, MetadataReader
from ropewalk.models.weights import WeightSource

if TYPE_CHECKING:
    from PIL.Image import Image, Resampling

type ArrayFunction = Callable[[T.Array], T.Array]
type AttentionFunction = Callable[[T.Array, T.Array, T.Array], T.Array]  # of Q, K and V: [patches, heads, head_size]
type NormLoader = Callable[[str, int, float], ArrayFunction]  # of a name, a size and an epsilon

# In pixels. Without these limits, a small file could request images of any size.
_MAX_PATCH_SIZE = 64
MAX_TOKEN_EDGE = 128
MAX_IMAGE_SIZE = 4096


class VisionConfig(MetadataReader):
    """The hyperparameters that every vision encoder has."""

    def __init__(self, projector: Checkpoint, spec: ProjectorFormatSpec) -> None:
        super().__init__(projector, mmproj.VISION_KEY_PREFIX)
        has_layers = mmproj.PATCH_NORM_TENSOR not in projector.tensors
        self.layer_count = self.get_count("block_count", maximum=MAX_LAYERS) if has_layers else 0
        self.hidden_size = self.get_count("embedding_length")
        self.head_count = self.get_count("attention.head_count") if has_layers else 0
        self.patch_size = self.get_count("patch_size", maximum=_MAX_PATCH_SIZE)
        if has_layers and (self.hidden_size % self.head_count or self.hidden_size // self.head_count > MAX_HEAD_SIZE):
            raise projector.build_error(
                f"embedding_length {self.hidden_size} cannot be split into {self.head_count} attention heads"
            )
        self.norm_epsilon = self.get_float("attention.layer_norm_epsilon", default=1e-6)
        self.output_size = mmproj.get_output_size(projector)
        use_gelu = projector.get_metadata("clip.use_gelu", bool)
        use_silu = projector.get_metadata("clip.use_silu", bool)
        self.activation: ArrayFunction = T.gelu_tanh if use_gelu else T.silu if use_silu else T.gelu_quick
        self._image_mean, self._image_std = mmproj.get_normalization(projector, spec)

    def get_resampling(self, default: str) -> Resampling:
        """Return the filter that `image_resize_algo` names, or else the one that `default` names."""
        from PIL.Image import Resampling

        name = self.get_value(str, "image_resize_algo") or default
        if name.upper() not in Resampling.__members__:
            key = self.get_full_key("image_resize_algo")
            raise self.checkpoint.build_error(f"metadata key {key} cannot be {name!r}")
        return Resampling[name.upper()]

    def extract_patches(self, image: Image, patch_size: int | None = None) -> NDArray[np.float32]:
        """Return normalized patches [patches, 3 × patch_size²] in row-major order, each in (channel, y, x) order."""
        size = patch_size or self.patch_size
        pixels = (np.asarray(image, np.float32) / 255 - self._image_mean) / self._image_std
        grid = pixels.reshape(image.height // size, size, image.width // size, size, 3)
        return grid.transpose(0, 2, 4, 1, 3).reshape(-1, 3 * size**2)


def validate_token_limit(description: str, min_tokens: int, max_tokens: int | None) -> None:
    """Raise InputError if `max_tokens` is less than the `min_tokens` that an image or video needs."""
    if max_tokens is not None and max_tokens < min_tokens:
        raise InputError(
            f"{description} takes at least {min_tokens} tokens in this model, but the limit is {max_tokens}. "
            "Raise image_max_tokens (--image-max-tokens)."
        )


@dataclass(frozen=True)
class VisionLayer:
    head_count: int
    ln1: ArrayFunction
    attn_q: nn.Linear
    attn_k: nn.Linear
    attn_v: nn.Linear
    attn_out: nn.Linear
    ln2: ArrayFunction
    ffn: ArrayFunction

    def __call__(self, hidden_states: T.Array, attend: AttentionFunction) -> T.Array:
        """Always uses gradient checkpointing: SigLIP's activations for one image would take 9 GB."""
        return T.recompute(partial(self._apply_layer, attend))(hidden_states)

    def _apply_layer(self, attend: AttentionFunction, hidden_states: T.Array) -> T.Array:
        normalized = self.ln1(hidden_states)
        q, k, v = (
            projection(normalized).reshape(len(hidden_states), self.head_count, -1)
            for projection in (self.attn_q, self.attn_k, self.attn_v)
        )
        hidden_states = hidden_states + self.attn_out(attend(q, k, v).reshape(hidden_states.shape))
        return hidden_states + self.ffn(self.ln2(hidden_states))


def load_vision_layers(config: VisionConfig, weights: WeightSource, load_norm: NormLoader) -> list[VisionLayer]:
    """Load the encoder's layers. An FFN is gated if its gate is among the weights."""
    hidden_size = config.hidden_size

    def load_layer(prefix: str) -> VisionLayer:
        intermediate_size = weights.get_row_count(prefix + "ffn_up.weight")  # `feed_forward_length` is often wrong
        up = weights.load_linear(prefix + "ffn_up", hidden_size, intermediate_size)
        down = weights.load_linear(prefix + "ffn_down", intermediate_size, hidden_size)
        ffn: ArrayFunction = nn.Sequential(up, config.activation, down)
        if prefix + "ffn_gate.weight" in weights:
            gate = weights.load_linear(prefix + "ffn_gate", hidden_size, intermediate_size)
            ffn = nn.GatedFFN(gate, up, down, config.activation)
        return VisionLayer(
            head_count=config.head_count,
            attn_q=weights.load_linear(prefix + "attn_q", hidden_size, hidden_size),
            attn_k=weights.load_linear(prefix + "attn_k", hidden_size, hidden_size),
            attn_v=weights.load_linear(prefix + "attn_v", hidden_size, hidden_size),
            attn_out=weights.load_linear(prefix + "attn_out", hidden_size, hidden_size),
            ln1=load_norm(prefix + "ln1", hidden_size, config.norm_epsilon),
            ln2=load_norm(prefix + "ln2", hidden_size, config.norm_epsilon),
            ffn=ffn,
        )

    return [load_layer(f"v.blk.{index}.") for index in range(config.layer_count)]
