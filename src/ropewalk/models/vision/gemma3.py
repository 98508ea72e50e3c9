"""Gemma 3's vision encoder: the image resized to a square, SigLIP, and average pooling over groups of patches."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ropewalk import tensor as T
from ropewalk.formats import Checkpoint
from ropewalk.formats.architecture import Metadata, OllamaProjectorFormat
from ropewalk.formats.hf.json_config import JsonConfig
from ropewalk.models.spec import ProjectorSpec
from ropewalk.models.vision.encoder import VisionConfig, validate_token_limit
from ropewalk.models.vision.interface import EncoderInputs, ProcessedImage
from ropewalk.models.vision.siglip import Siglip, translate_siglip_config
from ropewalk.models.weights import WeightSource

if TYPE_CHECKING:
    from ropewalk.formats.images import Frame

_DEFAULT_TOKENS_PER_IMAGE = 256


class Gemma3VisionEncoder:
    bidirectional = True

    def __init__(self, config: VisionConfig, weights: WeightSource) -> None:
        self.media_markers = {"image": "<start_of_image>"}
        self._config = config
        self._resampling = config.get_resampling(default="bilinear")
        self._siglip = Siglip(config, weights, default_merge_size=4)
        self._soft_emb_norm = weights.load_rms_norm("mm.soft_emb_norm", config.hidden_size, config.norm_epsilon)
        self._input_projection = weights.load_linear("mm.input_projection", config.hidden_size, config.output_size)

    def process_frames(self, frames: Sequence[Frame], fps: float | None, max_tokens: int | None) -> ProcessedImage:
        (image,) = frames
        size = (self._siglip.image_size, self._siglip.image_size)
        validate_token_limit("An image", self._siglip.token_count, max_tokens)

        def iter_encoder_inputs() -> Iterator[EncoderInputs]:
            yield (self._config.extract_patches(image.resize(size, self._resampling)),)

        segments: list[str | int] = ["\n\n<start_of_image>", self._siglip.token_count, "<end_of_image>\n\n"]
        return ProcessedImage(size=size, prompt_segments=segments, iter_encoder_inputs=iter_encoder_inputs)

    def __call__(self, *inputs: T.Array) -> T.Array:
        return self._input_projection(self._soft_emb_norm(self._siglip(*inputs).mean(axis=1)))


def _translate_config(root: JsonConfig, vision: JsonConfig, processor: JsonConfig) -> Metadata:
    keys = translate_siglip_config(vision, hidden_size=768, head_count=12, patch_size=16)
    tokens_per_side = math.isqrt(root.get_integer("mm_tokens_per_image", _DEFAULT_TOKENS_PER_IMAGE))
    return keys | {"projector.scale_factor": keys["image_size"] // keys["patch_size"] // tokens_per_side}


def _complete_ollama_metadata(file: Checkpoint, metadata: Metadata) -> Metadata:
    image_size = file.require_metadata("gemma3.vision.image_size", int)
    patch_size = max(1, file.require_metadata("gemma3.vision.patch_size", int))
    token_count = file.get_metadata("gemma3.mm.tokens_per_image", int) or _DEFAULT_TOKENS_PER_IMAGE
    scale_factor = image_size // patch_size // math.isqrt(abs(token_count))
    return metadata | {"clip.vision.projector.scale_factor": scale_factor, "clip.use_gelu": True}


GEMMA3_PROJECTOR = ProjectorSpec(
    name="gemma3",
    build_encoder=Gemma3VisionEncoder,
    hf_model_types=("gemma3",),
    hf_default_activation="gelu_pytorch_tanh",
    translate_hf_config=_translate_config,
    ollama_format=OllamaProjectorFormat(architectures=("gemma3",), complete_metadata=_complete_ollama_metadata),
)
