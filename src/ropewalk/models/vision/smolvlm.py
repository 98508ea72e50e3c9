"""The vision encoder of SmolVLM and Idefics3: SigLIP on each tile and on the full image, then a pixel shuffle."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from typing import TYPE_CHECKING

from ropewalk import tensor as T
from ropewalk.formats.architecture import Metadata
from ropewalk.formats.hf.json_config import JsonConfig
from ropewalk.integer_math import ceil_div
from ropewalk.models.spec import ProjectorSpec
from ropewalk.models.vision.encoder import MAX_IMAGE_SIZE, VisionConfig, validate_token_limit
from ropewalk.models.vision.interface import EncoderInputs, ProcessedImage
from ropewalk.models.vision.siglip import Siglip, translate_siglip_config
from ropewalk.models.weights import WeightSource

if TYPE_CHECKING:
    from ropewalk.formats.images import Frame

_DELIMITER_TOKEN = "<fake_token_around_image>"
_MAX_TILES_PER_SIDE = 16


class SmolVLMVisionEncoder:
    bidirectional = False

    def __init__(self, config: VisionConfig, weights: WeightSource) -> None:
        self.media_markers = {"image": "<image>"}
        self._config = config
        self._resampling = config.get_resampling(default="lanczos")
        self._siglip = Siglip(config, weights, default_merge_size=2)
        tile_size = self._siglip.image_size
        # transformers has the same limit.
        self._longest_edge = min(config.get_count("preproc_image_size", 4 * tile_size), MAX_IMAGE_SIZE)
        if self._longest_edge > _MAX_TILES_PER_SIDE * tile_size:
            raise config.checkpoint.build_error(
                f"metadata key {config.get_full_key('preproc_image_size')} cannot be {self._longest_edge}: "
                f"that is over {_MAX_TILES_PER_SIDE} tiles per side"
            )
        self._splits_images = config.get_value(int, "preproc_max_tiles") != 1
        merged_size = config.hidden_size * self._siglip.merge_size**2
        self._fc = weights.load_linear("mm.model.fc", merged_size, config.output_size)

    def process_frames(self, frames: Sequence[Frame], fps: float | None, max_tokens: int | None) -> ProcessedImage:
        (image,) = frames
        tile_size = self._siglip.image_size
        tokens_per_tile = self._siglip.token_count
        validate_token_limit("An image", tokens_per_tile, max_tokens)
        # Shorten the longest edge by one tile at a time until the tokens fit.
        shorter_edges = range((self._longest_edge - 1) // tile_size * tile_size, 0, -tile_size)
        for longest_edge in (self._longest_edge, *shorter_edges):
            scaled_size = _scale_to_longest_edge(image.size, longest_edge)
            column_count, row_count = _compute_tile_grid(scaled_size, tile_size) if self._splits_images else (1, 1)
            tiles = list(product(range(row_count), range(column_count))) if row_count * column_count > 1 else []
            if max_tokens is None or (len(tiles) + 1) * tokens_per_tile <= max_tokens:
                break
        size = column_count * tile_size, row_count * tile_size

        def iter_encoder_inputs() -> Iterator[EncoderInputs]:
            # Resized twice, as in training.
            resized = image.resize(scaled_size, self._resampling).resize(size, self._resampling)
            for row, column in tiles:
                box = (column * tile_size, row * tile_size, (column + 1) * tile_size, (row + 1) * tile_size)
                yield (self._config.extract_patches(resized.crop(box)),)
            yield (self._config.extract_patches(resized.resize((tile_size, tile_size), self._resampling)),)

        segments: list[str | int] = []
        for row, column in tiles:
            separator = "\n" if row and not column else ""
            segments += [f"{separator}{_DELIMITER_TOKEN}<row_{row + 1}_col_{column + 1}>", tokens_per_tile]
        separator = "\n\n" if tiles else ""
        segments += [f"{separator}{_DELIMITER_TOKEN}<global-img>", tokens_per_tile, _DELIMITER_TOKEN]
        return ProcessedImage(size=size, prompt_segments=segments, iter_encoder_inputs=iter_encoder_inputs)

    def __call__(self, *inputs: T.Array) -> T.Array:
        return self._fc(self._siglip(*inputs).reshape(self._siglip.token_count, -1))


def _scale_to_longest_edge(size: tuple[int, int], longest_edge: int) -> tuple[int, int]:
    short_edge = _compute_short_edge(size, longest_edge)
    short_edge = max(1, short_edge + short_edge % 2)
    return (longest_edge, short_edge) if size[0] >= size[1] else (short_edge, longest_edge)


def _compute_tile_grid(size: tuple[int, int], tile_size: int) -> tuple[int, int]:
    """Return (columns, rows). The image is scaled up until its long edge is a multiple of `tile_size`."""
    long_count = ceil_div(max(size), tile_size)
    short_count = max(1, ceil_div(_compute_short_edge(size, long_count * tile_size), tile_size))
    return (long_count, short_count) if size[0] >= size[1] else (short_count, long_count)


def _compute_short_edge(size: tuple[int, int], long_edge: int) -> int:
    """Uses the same float arithmetic as transformers, because rounding can change the result by a pixel."""
    aspect_ratio = size[0] / size[1]
    return int(long_edge / aspect_ratio if size[0] >= size[1] else long_edge * aspect_ratio)


def _translate_config(root: JsonConfig, vision: JsonConfig, processor: JsonConfig) -> Metadata:
    keys = translate_siglip_config(vision, hidden_size=1152, head_count=16, patch_size=32)
    tile_size = keys["image_size"]
    if processor.get_section("max_image_size").get_integer("longest_edge", tile_size) != tile_size:
        raise processor.build_unsupported_error("max_image_size", f"It must equal the image_size, {tile_size}.")
    keys["projector.scale_factor"] = root.get_integer("scale_factor", 2)
    keys["preproc_image_size"] = processor.get_section("size").get_integer("longest_edge", 4 * tile_size)
    if processor.get("do_image_splitting") is False:
        keys["preproc_max_tiles"] = 1
    return keys


IDEFICS3_PROJECTOR = ProjectorSpec(
    name="idefics3",
    build_encoder=SmolVLMVisionEncoder,
    hf_model_types=("idefics3", "smolvlm"),
    hf_default_activation="gelu_pytorch_tanh",
    translate_hf_config=_translate_config,
    required_token=_DELIMITER_TOKEN,  # distinguishes SmolVLM from SmolLM2, which has the same sizes
)
