"""The vision encoders of Qwen2-VL and Qwen2.5-VL: images of any size, and videos in pairs of frames."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ropewalk import nn
from ropewalk import tensor as T
from ropewalk.errors import InputError
from ropewalk.formats import Checkpoint
from ropewalk.formats.architecture import Metadata, OllamaProjectorFormat
from ropewalk.formats.hf.json_config import JsonConfig
from ropewalk.formats.mmproj import FULL_ATTENTION_LAYERS_KEY
from ropewalk.integer_math import ceil_div
from ropewalk.models.spec import ProjectorSpec
from ropewalk.models.vision.encoder import (
    MAX_TOKEN_EDGE,
    NormLoader,
    VisionConfig,
    load_vision_layers,
    validate_token_limit,
)
from ropewalk.models.vision.interface import EncoderInputs, ProcessedImage
from ropewalk.models.weights import WeightSource

if TYPE_CHECKING:
    from ropewalk.formats.images import Frame

START_TOKEN = "<|vision_start|>"
END_TOKEN = "<|vision_end|>"
# Released models allow 16,384 tokens per image, which take many minutes on a CPU. 1280 is transformers' default.
_DEFAULT_MAX_IMAGE_TOKENS = 1280
_DEFAULT_MAX_VIDEO_TOKENS = 4096
_MAX_TEMPORAL_POSITION = 1 << 24
_DEFAULT_FULL_ATTENTION_LAYERS = [7, 15, 23, 31]


class Qwen2VisionEncoder:
    """Each token merges a square of patches. Tokens are ordered by attention window; here the image is one window."""

    bidirectional = False
    _default_min_tokens = 4

    def __init__(self, config: VisionConfig, weights: WeightSource, load_norm: NormLoader | None = None) -> None:
        self.media_markers = {
            media_type: f"{START_TOKEN}<|{media_type}_pad|>{END_TOKEN}" for media_type in ("image", "video")
        }
        self._config = config
        self._resampling = config.get_resampling(default="bicubic")
        self._merge_size = config.get_count("spatial_merge_size", 2, maximum=MAX_TOKEN_EDGE // config.patch_size)
        self._token_edge = config.patch_size * self._merge_size  # in pixels
        self._min_pixels = config.get_count("image_min_pixels", self._default_min_tokens * self._token_edge**2)
        self._max_pixels = config.get_count("image_max_pixels", 16384 * self._token_edge**2)
        self._window_edge: int | None = None  # in tokens
        self._full_attention_layers: Sequence[int] = range(config.layer_count)
        self._rope = config.build_rope(
            mode="vision",
            dims=config.hidden_size // config.head_count,
            base=config.get_float("rope.freq_base", default=1e4),
        )

        load_norm = load_norm or weights.load_layer_norm
        patch_value_count = 3 * config.patch_size**2
        self._first_frame_embd = weights.load_linear("v.patch_embd", patch_value_count, config.hidden_size)
        self._second_frame_embd = weights.load_matrix("v.patch_embd.weight.1", config.hidden_size, patch_value_count)
        self._layers = load_vision_layers(config, weights, load_norm)
        self._post_ln = load_norm("v.post_ln", config.hidden_size, config.norm_epsilon)
        merged_size = config.hidden_size * self._merge_size**2
        self._merger = nn.Sequential(
            weights.load_linear("mm.0", merged_size, merged_size),
            T.gelu,
            weights.load_linear("mm.2", merged_size, config.output_size),
        )

    def process_frames(self, frames: Sequence[Frame], fps: float | None, max_tokens: int | None) -> ProcessedImage:
        pair_count = ceil_div(len(frames), 2)
        validate_token_limit(f"A video of {len(frames)} frames" if fps else "An image", pair_count, max_tokens)
        if max_tokens:
            max_tokens_per_pair = max_tokens // pair_count
        else:
            max_tokens_per_pair = min(_DEFAULT_MAX_IMAGE_TOKENS, max(1, _DEFAULT_MAX_VIDEO_TOKENS // pair_count))
        column_count, row_count = self._compute_token_grid(frames[0].size, max_tokens_per_pair)
        size = column_count * self._token_edge, row_count * self._token_edge

        def iter_encoder_inputs() -> Iterator[EncoderInputs]:
            patch_order, *layout = self._compute_layout(row_count, column_count)
            for start in range(0, len(frames), 2):
                pair = frames[start : start + 2]
                patches = [self._config.extract_patches(frame.resize(size, self._resampling)) for frame in pair]
                yield patches[0][patch_order], patches[-1][patch_order], *layout

        positions = np.indices((pair_count, row_count, column_count), np.int32)
        positions[0] = self._compute_temporal_positions(pair_count, fps or 1)[:, None, None]
        return ProcessedImage(
            size=size,
            prompt_segments=[START_TOKEN, positions[0].size, END_TOKEN],
            iter_encoder_inputs=iter_encoder_inputs,
            positions=positions.reshape(3, -1),
        )

    def __call__(self, *inputs: T.Array) -> T.Array:
        first_frame, second_frame, positions, window_starts, window_ends, inverse_order = inputs

        def attend(q: T.Array, k: T.Array, v: T.Array, is_full: bool) -> T.Array:
            q = T.rope(q, positions, self._rope)
            k = T.rope(k, positions, self._rope)
            if is_full:
                return T.attention(q, k, v, causal=False)
            # Causal attention from the index of a window's last patch covers exactly that window.
            return T.attention(q, k, v, starts=window_starts, places=window_ends)

        hidden_states = self._embed_patches(first_frame, second_frame)
        for index, layer in enumerate(self._layers):
            hidden_states = layer(hidden_states, partial(attend, is_full=index in self._full_attention_layers))
        return self._merger(self._post_ln(hidden_states).reshape(len(inverse_order), -1))[inverse_order]

    def _embed_patches(self, first_frame: T.Array, second_frame: T.Array) -> T.Array:
        return self._first_frame_embd(first_frame) + T.linear(second_frame, self._second_frame_embd)

    def _compute_token_grid(self, size: tuple[int, int], max_tokens: int) -> tuple[int, int]:
        """Return (columns, rows) of tokens closest to `size`, within the model's pixel limits and `max_tokens`."""
        token_edge = self._token_edge
        area = size[0] * size[1]
        max_pixels = min(self._max_pixels, max_tokens * token_edge**2)
        min_pixels = min(self._min_pixels, max_pixels)
        counts = [round(edge / token_edge) for edge in size]
        if math.prod(counts) * token_edge**2 > max_pixels:
            counts = [max(1, math.floor(edge / math.sqrt(area / max_pixels) / token_edge)) for edge in size]
        elif math.prod(counts) * token_edge**2 < min_pixels:
            counts = [math.ceil(edge * math.sqrt(min_pixels / area) / token_edge) for edge in size]
        short_count = min(*counts, math.isqrt(max_tokens))  # both branches can round up past `max_tokens`
        long_count = min(max(counts), max_tokens // short_count)
        return (long_count, short_count) if size[0] >= size[1] else (short_count, long_count)

    def _compute_layout(self, row_count: int, column_count: int) -> list[NDArray[Any]]:
        """Return five index arrays for a grid of tokens.

        For each patch in window order: its row-major index, its (y, x), and the first and the last (inclusive) index of
        its window. Then, for each token in row-major order, its index in window order.
        """
        merge_size = self._merge_size
        window_edge = self._window_edge or max(row_count, column_count)
        token_y, token_x = np.indices((row_count, column_count)).reshape(2, -1)
        token_windows = token_y // window_edge * column_count + token_x // window_edge
        token_order = token_windows.argsort(kind="stable")
        token_origins = np.stack([token_y, token_x])[:, token_order] * merge_size
        patch_offsets = np.indices((merge_size, merge_size)).reshape(2, -1)
        positions = (token_origins[:, :, None] + patch_offsets[:, None]).reshape(2, -1)
        patch_order = positions[0] * column_count * merge_size + positions[1]
        patch_windows = token_windows[token_order].repeat(merge_size**2)
        window_starts = patch_windows.searchsorted(patch_windows)
        window_ends = patch_windows.searchsorted(patch_windows, "right") - 1
        arrays = (patch_order, positions, window_starts, window_ends, token_order.argsort())
        return [indices.astype(np.int32) for indices in arrays]

    def _compute_temporal_positions(self, pair_count: int, fps: float) -> NDArray[np.int64]:
        return np.arange(pair_count)


class Qwen25VisionEncoder(Qwen2VisionEncoder):
    """Has RMSNorm instead of LayerNorm, window attention in most layers, and positions proportional to video time."""

    def __init__(self, config: VisionConfig, weights: WeightSource) -> None:
        super().__init__(config, weights, weights.load_rms_norm)
        window_size = config.get_count("window_size", 112)
        self._window_edge = window_size // self._token_edge
        if not self._window_edge:
            raise config.checkpoint.build_error(
                f"window_size {window_size} is smaller than a token's {self._token_edge} pixels"
            )
        if (layer_indices := config.get_integers("fullatt_block_indexes")) is not None:
            self._full_attention_layers = layer_indices
        else:
            period = config.get_count("n_wa_pattern")
            self._full_attention_layers = range(period - 1, config.layer_count, period)
        self._tokens_per_second = config.get_float("tokens_per_second", default=2.0)  # llama.cpp's files omit the key

    def _compute_temporal_positions(self, pair_count: int, fps: float) -> NDArray[np.int64]:
        if not (pair_count - 1) * 2 * self._tokens_per_second / fps < _MAX_TEMPORAL_POSITION:
            raise InputError(f"At fps={fps:g}, this video is too long for the model's positions.")
        return (np.arange(pair_count) * 2 * self._tokens_per_second / fps).astype(np.int64)


def translate_qwen2_config(
    root: JsonConfig, vision: JsonConfig, processor: JsonConfig, hidden_size_key: str = "embed_dim"
) -> Metadata:
    if vision.get_integer("temporal_patch_size", 2) != 2:
        raise vision.build_unsupported_error("temporal_patch_size", "A patch must span two frames.")
    size = processor.get_section("size")
    min_pixels = size.get_integer("min_pixels", size.get_integer("shortest_edge", 56 * 56))
    max_pixels = size.get_integer("max_pixels", size.get_integer("longest_edge", 28 * 28 * 1280))
    return {
        "block_count": vision.get_integer("depth", 32),
        "embedding_length": vision.get_integer(hidden_size_key, 1280),
        "attention.head_count": vision.get_integer("num_heads", 16),
        "patch_size": vision.get_integer("patch_size", 14),
        "spatial_merge_size": vision.get_integer("spatial_merge_size", 2),
        "rope.freq_base": vision.get_section("rope_parameters").get_float("rope_theta", 1e4),
        "image_min_pixels": processor.get_integer("min_pixels", min_pixels),
        "image_max_pixels": processor.get_integer("max_pixels", max_pixels),
    }


def _translate_qwen25_config(root: JsonConfig, vision: JsonConfig, processor: JsonConfig) -> Metadata:
    return translate_qwen2_config(root, vision, processor, hidden_size_key="hidden_size") | {
        "window_size": vision.get_integer("window_size", 112),
        "fullatt_block_indexes": vision.get_integers("fullatt_block_indexes", _DEFAULT_FULL_ATTENTION_LAYERS),
        "tokens_per_second": vision.get_float("tokens_per_second", 4),
    }


def _complete_ollama_metadata(file: Checkpoint, metadata: Metadata) -> Metadata:
    defaults = {FULL_ATTENTION_LAYERS_KEY: np.array(_DEFAULT_FULL_ATTENTION_LAYERS, np.int32), "clip.use_silu": True}
    return defaults | metadata


QWEN2_PROJECTOR = ProjectorSpec(
    name="qwen2vl_merger",
    build_encoder=Qwen2VisionEncoder,
    hf_model_types=("qwen2_vl",),
    hf_default_activation="quick_gelu",
    translate_hf_config=translate_qwen2_config,
    image_mean=(0.48145466, 0.4578275, 0.40821073),  # CLIP's statistics
    image_std=(0.26862954, 0.26130258, 0.27577711),
)
QWEN25_PROJECTOR = replace(
    QWEN2_PROJECTOR,
    name="qwen2.5vl_merger",
    build_encoder=Qwen25VisionEncoder,
    hf_model_types=("qwen2_5_vl",),
    hf_default_activation="silu",
    translate_hf_config=_translate_qwen25_config,
    ollama_format=OllamaProjectorFormat(architectures=("qwen25vl",), complete_metadata=_complete_ollama_metadata),
)
