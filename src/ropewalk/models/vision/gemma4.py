"""Gemma 4's vision encoders: a transformer with pooling, and the unified model's embedder, which has no layers."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from ropewalk import nn
from ropewalk import tensor as T
from ropewalk.formats import Checkpoint
from ropewalk.formats.architecture import Metadata, OllamaProjectorFormat
from ropewalk.formats.hf.json_config import JsonConfig
from ropewalk.formats.mmproj import AXIS_POSITION_TENSORS
from ropewalk.models.spec import ProjectorSpec
from ropewalk.models.vision.encoder import MAX_TOKEN_EDGE, ArrayFunction, VisionConfig, validate_token_limit
from ropewalk.models.vision.interface import EncoderInputs, ProcessedImage
from ropewalk.models.weights import WeightSource

if TYPE_CHECKING:
    from ropewalk.formats.images import Frame

_TOKEN_BUDGETS = (70, 140, 280, 560, 1120)  # the tokens per image that the models were trained with
_DEFAULT_IMAGE_TOKENS = 280
_MAX_BIDIRECTIONAL_TOKENS = 280  # a larger budget would not fit in one step
_CAUSAL_HIDDEN_SIZES = (1536, 2560)  # of E2B and E4B, for files without the key `bidirectional`
_CLAMP_NAMES = ("input_min", "input_max", "output_min", "output_max")


class _Gemma4Encoder:
    """Preprocessing, position embeddings and the projection. Each token covers `merge_size` × `merge_size` patches."""

    def __init__(self, config: VisionConfig, weights: WeightSource, patch_size: int, merge_size: int) -> None:
        self.media_markers = {"image": "<|image|>", "video": "<|video|>"}
        bidirectional = config.get_value(bool, "bidirectional")
        self.bidirectional = config.output_size not in _CAUSAL_HIDDEN_SIZES if bidirectional is None else bidirectional
        self._config = config
        self._patch_size = patch_size
        self._merge_size = merge_size
        self._resampling = config.get_resampling(default="bicubic")
        self._default_budget = config.get_count("max_soft_tokens", _DEFAULT_IMAGE_TOKENS, maximum=_TOKEN_BUDGETS[-1])
        position_count = weights.get_row_count(AXIS_POSITION_TENSORS[0])
        if position_count < merge_size:
            raise config.checkpoint.build_error(f"its {position_count} position embeddings cover no image token")
        self._max_tokens_per_side = position_count // merge_size
        self._position_embd = [
            weights.load_matrix(name, position_count, config.hidden_size) for name in AXIS_POSITION_TENSORS
        ]
        self._patch_embd = weights.load_linear("v.patch_embd", 3 * patch_size**2, config.hidden_size)
        self._input_projection = _load_clamped_linear(
            weights, "mm.input_projection", config.hidden_size, config.output_size
        )

    def process_frames(self, frames: Sequence[Frame], fps: float | None, max_tokens: int | None) -> ProcessedImage:
        validate_token_limit(f"A video of {len(frames)} frames" if fps else "An image", len(frames), max_tokens)
        budget = self._select_budget(max_tokens and max_tokens // len(frames), is_video=fps is not None)
        merge_size = self._merge_size
        token_edge = self._patch_size * merge_size
        column_count, row_count = (
            min(count, self._max_tokens_per_side) for count in _compute_token_grid(frames[0].size, token_edge, budget)
        )
        size = column_count * token_edge, row_count * token_edge

        def iter_encoder_inputs() -> Iterator[EncoderInputs]:
            # The patches of each token are consecutive, so that pooling is a reshape.
            token_y, token_x, offset_y, offset_x = np.indices(
                (row_count, column_count, merge_size, merge_size), np.int32
            ).reshape(4, -1)
            x = token_x * merge_size + offset_x
            y = token_y * merge_size + offset_y
            for frame in frames:
                patches = self._config.extract_patches(frame.resize(size, self._resampling), self._patch_size)
                yield patches[y * column_count * merge_size + x], np.stack([x, y])

        segments: list[str | int] = []
        for index in range(len(frames)):
            timestamp = "{}{:02}:{:02} ".format(" " if index else "", *divmod(int(index / fps), 60)) if fps else ""
            segments += [f"{timestamp}<|image>", row_count * column_count, "<image|>"]
        return ProcessedImage(size=size, prompt_segments=segments, iter_encoder_inputs=iter_encoder_inputs)

    def _select_budget(self, max_tokens: int | None, is_video: bool) -> int:
        """Return the tokens per frame: the default, or the largest trained budget within `max_tokens`."""
        if not max_tokens:
            max_tokens = _TOKEN_BUDGETS[0] if is_video else self._default_budget
        if self.bidirectional:
            max_tokens = min(max_tokens, _MAX_BIDIRECTIONAL_TOKENS)
        return max((budget for budget in _TOKEN_BUDGETS if budget <= max_tokens), default=max_tokens)

    def _embed_positions(self, positions: T.Array) -> T.Array:
        return T.lookup(self._position_embd[0], positions[0]) + T.lookup(self._position_embd[1], positions[1])

    def _project_tokens(self, hidden_states: T.Array) -> T.Array:
        return self._input_projection(T.rms_norm(hidden_states, eps=self._config.norm_epsilon))


def _compute_token_grid(size: tuple[int, int], token_edge: int, budget: int) -> tuple[int, int]:
    """Return the largest (columns, rows) of tokens within `budget` that have the aspect ratio of `size`."""
    scale = math.sqrt(budget * token_edge**2 / (size[0] * size[1]))
    column_count, row_count = (math.floor(scale * edge / token_edge) for edge in size)
    if column_count and row_count:
        return column_count, row_count
    long_count = min(max(size) // min(size), budget)
    return (long_count, 1) if size[0] >= size[1] else (1, long_count)


def _load_clamped_linear(weights: WeightSource, name: str, input_size: int, output_size: int) -> ArrayFunction:
    """Load a linear layer that clamps its input and its output to those bounds that the weights include."""
    linear = weights.load_linear(name, input_size, output_size)
    input_min, input_max, output_min, output_max = (
        weights.load_vector(f"{name}.{bound}", 1) if f"{name}.{bound}" in weights else None for bound in _CLAMP_NAMES
    )
    return lambda x: T.clip(linear(T.clip(x, input_min, input_max)), output_min, output_max)


@dataclass(frozen=True)
class Gemma4VisionLayer:
    head_count: int
    rope: T.Rope
    ln1: nn.RMSNorm
    attn_q: ArrayFunction
    attn_k: ArrayFunction
    attn_v: ArrayFunction
    attn_q_norm: nn.RMSNorm
    attn_k_norm: nn.RMSNorm
    attn_out: ArrayFunction
    attn_post_norm: nn.RMSNorm
    ln2: nn.RMSNorm
    ffn_gate: ArrayFunction
    ffn_up: ArrayFunction
    ffn_down: ArrayFunction
    ffn_post_norm: nn.RMSNorm
    out_scale: T.Array | float

    def __call__(self, positions: T.Array, hidden_states: T.Array) -> T.Array:
        normalized = self.ln1(hidden_states)
        q, k, v = (
            projection(normalized).reshape(len(hidden_states), self.head_count, -1)
            for projection in (self.attn_q, self.attn_k, self.attn_v)
        )
        q = self._rotate_heads(self.attn_q_norm(q), positions)
        k = self._rotate_heads(self.attn_k_norm(k), positions)
        attended = T.attention(q, k, T.rms_norm(v, eps=self.ln1.eps), scale=1.0, causal=False)
        hidden_states = hidden_states + self.attn_post_norm(self.attn_out(attended.reshape(hidden_states.shape)))
        normalized = self.ln2(hidden_states)
        ffn_output = self.ffn_down(T.gelu_tanh(self.ffn_gate(normalized)) * self.ffn_up(normalized))
        return (hidden_states + self.ffn_post_norm(ffn_output)) * self.out_scale

    def _rotate_heads(self, heads: T.Array, positions: T.Array) -> T.Array:
        """A head is [axis, pair half, pair], and `T.rope` takes [pair half, axis, pair]. Scores do not change."""
        reordered = T.swapaxes(heads.reshape(*heads.shape[:2], 2, 2, -1), 2, 3)
        return T.rope(reordered.reshape(heads.shape), positions, self.rope)


def _load_layer(config: VisionConfig, weights: WeightSource, rope: T.Rope, prefix: str) -> Gemma4VisionLayer:
    hidden_size = config.hidden_size
    intermediate_size = weights.get_row_count(prefix + "ffn_up.weight")

    def load_norm(name: str, size: int = hidden_size) -> nn.RMSNorm:
        return weights.load_rms_norm(prefix + name, size, config.norm_epsilon)

    def load_linear(name: str, input_size: int = hidden_size, output_size: int = hidden_size) -> ArrayFunction:
        return _load_clamped_linear(weights, prefix + name, input_size, output_size)

    scale_name = prefix + "out_scale.weight"
    return Gemma4VisionLayer(
        head_count=config.head_count,
        rope=rope,
        ln1=load_norm("ln1"),
        attn_q=load_linear("attn_q"),
        attn_k=load_linear("attn_k"),
        attn_v=load_linear("attn_v"),
        attn_q_norm=load_norm("attn_q_norm", hidden_size // config.head_count),
        attn_k_norm=load_norm("attn_k_norm", hidden_size // config.head_count),
        attn_out=load_linear("attn_out"),
        attn_post_norm=load_norm("attn_post_norm"),
        ln2=load_norm("ln2"),
        ffn_gate=load_linear("ffn_gate", output_size=intermediate_size),
        ffn_up=load_linear("ffn_up", output_size=intermediate_size),
        ffn_down=load_linear("ffn_down", input_size=intermediate_size),
        ffn_post_norm=load_norm("ffn_post_norm"),
        out_scale=weights.load_vector(scale_name, 1) if scale_name in weights else 1.0,
    )


def _get_merge_size(config: VisionConfig) -> int:
    return config.get_count("projector.scale_factor", 3, maximum=MAX_TOKEN_EDGE // config.patch_size)


class Gemma4VisionEncoder(_Gemma4Encoder):
    def __init__(self, config: VisionConfig, weights: WeightSource) -> None:
        super().__init__(config, weights, config.patch_size, _get_merge_size(config))
        head_size = config.hidden_size // config.head_count
        if head_size % 4:
            raise config.checkpoint.build_error(f"its head size is {head_size}, but must be a multiple of 4")
        rope = config.build_rope(mode="vision", dims=head_size, base=config.get_float("rope.freq_base", default=100))
        self._layers = [_load_layer(config, weights, rope, f"v.blk.{index}.") for index in range(config.layer_count)]
        self._standardization = None
        if "v.std_bias" in weights:
            self._standardization = [
                weights.load_vector(name, config.hidden_size) for name in ("v.std_bias", "v.std_scale")
            ]

    def __call__(self, *inputs: T.Array) -> T.Array:
        patches, positions = inputs
        hidden_states = self._patch_embd(2 * patches - 1) + self._embed_positions(positions)
        for layer in self._layers:
            hidden_states = T.recompute(partial(layer, positions))(hidden_states)
        hidden_size = self._config.hidden_size
        pooled = hidden_states.reshape(-1, self._merge_size**2, hidden_size).mean(axis=1) * math.sqrt(hidden_size)
        if self._standardization:
            bias, scale = self._standardization
            pooled = (pooled - bias) * scale
        return self._project_tokens(pooled)


class Gemma4UnifiedVisionEncoder(_Gemma4Encoder):
    """Each token is one large patch. The text model does the rest."""

    def __init__(self, config: VisionConfig, weights: WeightSource) -> None:
        patch_size = config.patch_size * _get_merge_size(config)
        super().__init__(config, weights, patch_size, merge_size=1)
        self._patch_norms = [
            weights.load_layer_norm(f"v.patch_norm.{number}", size, eps=1e-5)
            for number, size in enumerate((3 * patch_size**2, config.hidden_size, config.hidden_size), start=1)
        ]

    def __call__(self, *inputs: T.Array) -> T.Array:
        patches, positions = inputs
        pixel_norm, patch_norm, position_norm = self._patch_norms
        hidden_states = patch_norm(self._patch_embd(pixel_norm(patches))) + self._embed_positions(positions)
        return self._project_tokens(position_norm(hidden_states))


def _translate_shared_keys(vision: JsonConfig, processor: JsonConfig, text: JsonConfig) -> Metadata:
    return {
        "patch_size": vision.get_integer("patch_size", 16),
        "projector.scale_factor": vision.get_integer("pooling_kernel_size", 3),
        "attention.layer_norm_epsilon": vision.get_float("rms_norm_eps", 1e-6, allow_zero=True),
        "max_soft_tokens": processor.get_integer("max_soft_tokens", _DEFAULT_IMAGE_TOKENS),
        "bidirectional": text.get("use_bidirectional_attention") == "vision",
    }


def _translate_config(root: JsonConfig, vision: JsonConfig, processor: JsonConfig) -> Metadata:
    vision.validate_value("hidden_activation", "gelu_pytorch_tanh")
    return _translate_shared_keys(vision, processor, root.get_section("text_config")) | {
        "block_count": vision.get_integer("num_hidden_layers", 16),
        "embedding_length": vision.get_integer("hidden_size", 768),
        "attention.head_count": vision.get_integer("num_attention_heads", 12),
        "rope.freq_base": vision.get_section("rope_parameters").get_float("rope_theta", 100),
    }


def _translate_unified_config(root: JsonConfig, vision: JsonConfig, processor: JsonConfig) -> Metadata:
    text = root.get_section("text_config").with_defaults({"use_bidirectional_attention": "vision"})
    sizes = {"block_count": 0, "attention.head_count": 0, "embedding_length": vision.get_integer("mm_embed_dim", 3840)}
    return _translate_shared_keys(vision, processor, text) | sizes


def _complete_ollama_projector(file: Checkpoint, metadata: Metadata) -> Metadata:
    return metadata | {"clip.use_gelu": True}


GEMMA4_PROJECTOR = ProjectorSpec(
    name="gemma4v",
    build_encoder=Gemma4VisionEncoder,
    hf_model_types=("gemma4",),
    hf_default_activation="gelu_pytorch_tanh",
    translate_hf_config=_translate_config,
    image_mean=(0, 0, 0),
    image_std=(1, 1, 1),
    ollama_format=OllamaProjectorFormat(architectures=("gemma4",), complete_metadata=_complete_ollama_projector),
)
GEMMA4_UNIFIED_PROJECTOR = replace(
    GEMMA4_PROJECTOR,
    name="gemma4uv",
    build_encoder=Gemma4UnifiedVisionEncoder,
    hf_model_types=("gemma4_unified",),
    translate_hf_config=_translate_unified_config,
    ollama_format=None,
)
