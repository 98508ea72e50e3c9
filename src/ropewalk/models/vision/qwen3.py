"""The vision encoder of Qwen3-VL and later Qwens: Qwen2-VL's, with learned positions, deepstack and timestamps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ropewalk import nn
from ropewalk import tensor as T
from ropewalk.formats import Checkpoint
from ropewalk.formats.architecture import Metadata, OllamaProjectorFormat
from ropewalk.formats.hf.json_config import JsonConfig
from ropewalk.formats.mmproj import DEEPSTACK_LAYERS_KEY, VISION_KEY_PREFIX, get_deepstack_layers
from ropewalk.models.config import MAX_LAYERS
from ropewalk.models.spec import ProjectorSpec
from ropewalk.models.vision.encoder import VisionConfig
from ropewalk.models.vision.interface import ProcessedImage
from ropewalk.models.vision.qwen import END_TOKEN, START_TOKEN, Qwen2VisionEncoder, translate_qwen2_config
from ropewalk.models.weights import WeightSource

if TYPE_CHECKING:
    from ropewalk.formats.images import Frame

DEFAULT_DEEPSTACK_LAYERS = [8, 16, 24]


class Qwen3VisionEncoder(Qwen2VisionEncoder):
    """A token's output is its embedding, followed by one for each deepstack layer of the text model."""

    _default_min_tokens = 64

    def __init__(self, config: VisionConfig, weights: WeightSource) -> None:
        super().__init__(config, weights)
        self._grid_edge = math.isqrt(weights.get_row_count("v.position_embd.weight"))
        self._position_embd = weights.load_matrix("v.position_embd.weight", self._grid_edge**2, config.hidden_size)
        merged_size = config.hidden_size * self._merge_size**2
        self._deepstack_mergers = {
            layer_index: nn.Sequential(
                weights.load_layer_norm(f"v.deepstack.{index}.norm", merged_size, config.norm_epsilon),
                weights.load_linear(f"v.deepstack.{index}.fc1", merged_size, merged_size),
                T.gelu,
                weights.load_linear(f"v.deepstack.{index}.fc2", merged_size, config.output_size),
            )
            for index, layer_index in enumerate(get_deepstack_layers(config.checkpoint))
        }

    def process_frames(self, frames: Sequence[Frame], fps: float | None, max_tokens: int | None) -> ProcessedImage:
        """Each pair of a video's frames is positioned like an image, and follows the time of its middle."""
        processed = super().process_frames(frames, fps, max_tokens)
        if not fps:
            return processed
        pair_starts = range(0, len(frames), 2)
        segments: list[str | int] = []
        for start in pair_starts:
            seconds = (start / fps + min(start + 1, len(frames) - 1) / fps) / 2
            segments += [f"<{seconds:.1f} seconds>{START_TOKEN}", processed.token_count // len(pair_starts), END_TOKEN]
        return replace(processed, prompt_segments=segments, is_video=True)

    def __call__(self, *inputs: T.Array) -> T.Array:
        first_frame, second_frame, positions, corner_indices, corner_weights = inputs
        corners = T.lookup(self._position_embd, corner_indices) * T.expand_dims(corner_weights, -1)
        hidden_states = self._embed_patches(first_frame, second_frame) + corners.sum(axis=0)
        merged_shape = (len(hidden_states) // self._merge_size**2, -1)

        def attend(q: T.Array, k: T.Array, v: T.Array) -> T.Array:
            return T.attention(T.rope(q, positions, self._rope), T.rope(k, positions, self._rope), v, causal=False)

        deepstack_outputs = []
        for index, layer in enumerate(self._layers):
            hidden_states = layer(hidden_states, attend)
            if index in self._deepstack_mergers:
                deepstack_outputs.append(self._deepstack_mergers[index](hidden_states.reshape(merged_shape)))
        embeddings = self._merger(self._post_ln(hidden_states).reshape(merged_shape))
        return T.concatenate([embeddings, *deepstack_outputs], axis=1)

    def _compute_layout(self, row_count: int, column_count: int) -> list[NDArray[Any]]:
        """Return each patch's row-major index and (y, x), and its four rows of the position table with their weights.

        The table is resized to the image bilinearly, with aligned corners.
        """
        patch_order, positions, *_ = super()._compute_layout(row_count, column_count)
        last_index = self._grid_edge - 1
        last_positions = np.array([[row_count], [column_count]]) * self._merge_size - 1
        coordinates = positions.astype(np.float64) * last_index / np.maximum(last_positions, 1)
        lower = coordinates.astype(np.int32)
        y_indices, x_indices = np.stack([lower, np.minimum(lower + 1, last_index)], axis=1)
        y_weights, x_weights = np.stack([1 - (coordinates - lower), coordinates - lower], axis=1)
        corner_indices = (y_indices[:, None] * self._grid_edge + x_indices).reshape(4, -1)
        corner_weights = (y_weights[:, None] * x_weights).reshape(4, -1)
        return [patch_order, positions, corner_indices, corner_weights.astype(np.float32)]

    def _compute_temporal_positions(self, pair_count: int, fps: float) -> NDArray[np.int64]:
        return np.zeros(pair_count, np.int64)


def get_hf_deepstack_layers(root: JsonConfig) -> NDArray[np.int32]:
    """Return the indices of the encoder's layers whose outputs the text model adds. Only Qwen3-VL has any."""
    has_deepstack = "vision_config" in root and str(root.get("model_type")).startswith("qwen3_vl")
    if not has_deepstack:
        return np.zeros(0, np.int32)
    return root.get_section("vision_config").get_integers("deepstack_visual_indexes", DEFAULT_DEEPSTACK_LAYERS)


def _translate_config(root: JsonConfig, vision: JsonConfig, processor: JsonConfig) -> Metadata:
    vision = vision.with_defaults({"depth": 27, "hidden_size": 1152, "patch_size": 16})
    keys = translate_qwen2_config(root, vision, processor, hidden_size_key="hidden_size")
    layer_indices = get_hf_deepstack_layers(root)
    if (np.diff(layer_indices) <= 0).any() or (layer_indices >= keys["block_count"]).any():
        raise vision.build_invalid_error("deepstack_visual_indexes", "increasing, and less than depth")
    keys["image_size"] = math.isqrt(vision.get_integer("num_position_embeddings", 2304)) * keys["patch_size"]
    keys["is_deepstack_layers"] = np.isin(np.arange(min(keys["block_count"], MAX_LAYERS)), layer_indices)
    return keys


def _complete_ollama_metadata(file: Checkpoint, metadata: Metadata) -> Metadata:
    prefix = f"{file.architecture}.vision."
    layer_count = min(file.require_metadata(prefix + "block_count", int), MAX_LAYERS)
    layer_indices = file.get_metadata(prefix + "deepstack_visual_indexes", np.ndarray)
    if not any(name.startswith("v.deepstack") for name in file.tensors):
        layer_indices = np.zeros(0)
    is_deepstack = np.isin(np.arange(layer_count), DEFAULT_DEEPSTACK_LAYERS if layer_indices is None else layer_indices)
    for ollama_key, key in (("shortest_edge", "image_min_pixels"), ("longest_edge", "image_max_pixels")):
        if pixel_count := file.get_metadata(prefix + ollama_key, int):
            metadata[VISION_KEY_PREFIX + key] = pixel_count
    return metadata | {DEEPSTACK_LAYERS_KEY: is_deepstack, "clip.use_gelu": True}


QWEN3_PROJECTOR = ProjectorSpec(
    name="qwen3vl_merger",
    build_encoder=Qwen3VisionEncoder,
    hf_model_types=("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp"),
    hf_default_activation="gelu_pytorch_tanh",
    translate_hf_config=_translate_config,
    fuses_qkv=True,
    ollama_format=OllamaProjectorFormat(
        architectures=("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe", "qwen4exp"),
        complete_metadata=_complete_ollama_metadata,
    ),
)
