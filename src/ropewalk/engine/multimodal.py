"""A tokenized prompt, its images, and the placeholder tokens that their embeddings replace."""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ropewalk.errors import InputError
from ropewalk.models.vision.interface import ProcessedImage, VisionEncoder
from ropewalk.nn.lookup_table import MIN_IMAGE_PLACEHOLDER
from ropewalk.text import ChatTemplate
from ropewalk.text.chat.messages import MEDIA_PLACEHOLDERS

if TYPE_CHECKING:
    from ropewalk.formats.images import FrameCache

MAX_PROMPT_PIXELS = 500_000_000  # summed over all images of a prompt


@dataclass(eq=False)
class ImageInput:
    """An image or a video."""

    content_hash: bytes  # of its pixels and of how they are resized
    processed: ProcessedImage
    embeddings: NDArray[np.float32] | None = None  # set once the vision encoder has run

    def get_placeholder_tokens(self) -> list[int]:
        """Return one negative token id per embedding. They derive from the hash, so prefix caching needs no more."""
        tokens = np.frombuffer(self.content_hash, np.int64) | MIN_IMAGE_PLACEHOLDER
        if self.processed.is_video:
            tokens += MIN_IMAGE_PLACEHOLDER
        return np.resize(tokens, self.processed.token_count).tolist()


@dataclass(frozen=True, eq=False)
class PlaceholderRange:
    """The location of an image in a prompt."""

    image: ImageInput
    token_indices: NDArray[np.intp]  # of its placeholder tokens
    start: int  # `start` and `stop` also include its marker tokens
    stop: int

    @cached_property
    def runs(self) -> list[range]:
        """The ranges of consecutive placeholder tokens. Text separates the frames of some models' videos."""
        parts = np.split(self.token_indices, np.flatnonzero(np.diff(self.token_indices) > 1) + 1)
        return [range(part[0], part[-1] + 1) for part in parts]

    def shift_indices(self, offset: int) -> PlaceholderRange:
        """Return a copy with `offset` added to every index."""
        return replace(
            self, token_indices=self.token_indices + offset, start=self.start + offset, stop=self.stop + offset
        )


@dataclass(frozen=True, eq=False)
class Prompt:
    """Token ids, in which negative ids are image placeholders."""

    tokens: list[int]
    placeholders: Sequence[PlaceholderRange] = ()
    bidirectional: bool = False  # whether the tokens of an image attend to each other in both directions
    dropped_token_count: int = 0  # tokens removed from the middle by truncation
    image_sizes: list[tuple[int, int]] = field(default_factory=list)  # including those of dropped images
    continues_turn: bool = False  # whether its last message is a tool's result

    @cached_property
    def _rotary_positions(self) -> NDArray[np.int64]:
        """[3, token_count + 1]"""
        increments = np.ones(len(self.tokens), np.int64)  # of the base position, from each token to the next
        offsets = np.zeros((3, len(self.tokens) + 1), np.int64)
        for placeholder in self.placeholders:
            if (image_positions := placeholder.image.processed.positions) is not None:
                offsets[:, placeholder.token_indices] = image_positions
                increments[placeholder.token_indices] = 0
                for run in placeholder.runs:
                    increments[run[-1]] = offsets[:, run.start : run.stop].max() + 1
        return np.concatenate([[0], increments.cumsum()]) + offsets

    def get_rotary_positions(self, start: int, stop: int) -> NDArray[np.int64]:
        """Return the M-RoPE positions [3, stop - start]. The range may extend into the generated tokens."""
        indices = np.arange(start, stop)
        prompt_indices = np.minimum(indices, len(self.tokens))
        return self._rotary_positions[:, prompt_indices] + (indices - prompt_indices)

    def get_attention_ends(self, start: int, stop: int) -> NDArray[np.int64]:
        """Return, for each token in [start, stop), the index after the last token that it attends to."""
        ends = np.arange(start, stop) + 1
        if self.bidirectional:
            for placeholder in self.find_placeholders(start, stop):
                for run in placeholder.runs:
                    ends[max(0, run.start - start) : max(0, run.stop - start)] = run.stop
        return ends

    def find_placeholders(self, start: int, stop: int) -> list[PlaceholderRange]:
        """Return the ranges whose placeholder tokens overlap [start, stop)."""
        return [
            placeholder
            for placeholder in self.placeholders
            if placeholder.token_indices[0] < stop and start <= placeholder.token_indices[-1]
        ]

    def find_boundary_before(self, index: int) -> int:
        """Return the largest index up to `index` that does not split an image."""
        for placeholder in reversed(self.placeholders):
            if placeholder.start < index < placeholder.stop:
                index = placeholder.start
        return index

    def find_boundary_after(self, index: int) -> int:
        """Return the smallest index from `index` on that does not split an image."""
        for placeholder in self.placeholders:
            if placeholder.start < index < placeholder.stop:
                index = placeholder.stop
        return index

    def drop_range(self, start: int, stop: int) -> Prompt:
        """Return a copy without the tokens and images in [start, stop)."""
        before = [placeholder for placeholder in self.placeholders if placeholder.stop <= start]
        after = [placeholder for placeholder in self.placeholders if placeholder.start >= stop]
        return replace(
            self,
            tokens=self.tokens[:start] + self.tokens[stop:],
            placeholders=before + [placeholder.shift_indices(start - stop) for placeholder in after],
            dropped_token_count=self.dropped_token_count + stop - start,
        )


def compute_slot_indices(is_image_token: NDArray[np.bool_]) -> NDArray[np.int32]:
    """Return the `slot_indices` of `nn.ImageEmbeddings`: 0, 1, 2, ... for image tokens, and -1 for text tokens."""
    return (is_image_token.cumsum() * is_image_token - 1).astype(np.int32)


def load_images(
    parts: Iterable[tuple[str, Mapping[str, Any]]],
    vision_encoder: VisionEncoder,
    max_tokens: int | None,
    file_cache: FrameCache | None = None,
    cache_salt: bytes | None = b"",
) -> list[ImageInput]:
    """Decode and hash the content `parts` that `find_media_parts` lists, with at most `max_tokens` tokens each.

    `cache_salt` partitions `file_cache`, and None bypasses it.
    Raises InputError if a part is invalid, or if they exceed MAX_PROMPT_PIXELS together.
    """
    from ropewalk.formats.images import read_frame

    images = []
    pixel_count = 0
    for name, part in parts:
        sources, fps = _get_frame_sources(name, part, vision_encoder)
        frames = []
        digest = hashlib.sha256()
        for source in sources:
            frame = read_frame(source, name) if cache_salt is None else read_frame(source, name, file_cache, cache_salt)
            frames.append(frame)
            pixel_count += math.prod(frame.size)
            if pixel_count > MAX_PROMPT_PIXELS:
                raise InputError(f"{name} exceeds the limit of {MAX_PROMPT_PIXELS:,} pixels for a prompt's images.")
            digest.update(frame.digest)
        processed = vision_encoder.process_frames(frames, fps, max_tokens)
        digest.update(repr((processed.size, processed.prompt_segments, fps)).encode())
        images.append(ImageInput(digest.digest(), processed))
    return images


def _get_frame_sources(
    name: str, part: Mapping[str, Any], vision_encoder: VisionEncoder
) -> tuple[Sequence[Any], float | None]:
    """Return the undecoded frames of a content part, and their rate if it is a video."""
    from ropewalk.formats.images import decode_data_url

    if part["type"] == "image":
        return [part.get("image")], None
    if part["type"] != "video":
        url = part.get("image_url")
        return [decode_data_url(url.get("url") if isinstance(url, Mapping) else url, name)], None
    if "video" not in vision_encoder.media_markers:
        raise InputError(f"{name} is a video, but this model accepts only images. Pass its frames as images.")
    frames = part.get("video")
    fps = part.get("fps", 2)
    if not isinstance(frames, list | tuple) or not frames or not isinstance(fps, Real) or not 1e-3 <= float(fps) <= 1e3:
        raise InputError(f'{name} must have the form {{"type": "video", "video": [frames], "fps": 2}}.')
    return frames, float(fps)


def encode_prompt(
    template: ChatTemplate, rendered: str, images: Sequence[ImageInput] = (), bidirectional: bool = False
) -> Prompt:
    """Tokenize `rendered`, expanding each media placeholder character into the tokens of the next of `images`.

    Text is joined to an adjacent image marker before it is tokenized. Raises InputError if the counts differ.
    """
    pending_text, *following_texts = re.split(f"[{''.join(MEDIA_PLACEHOLDERS.values())}]", rendered)
    if len(following_texts) != len(images):
        raise InputError(f"The chat template rendered {len(following_texts)} of the {len(images)} images.")
    tokens: list[int] = []
    placeholders: list[PlaceholderRange] = []

    def count_marker_tokens(segment: str | int) -> int:
        return len(template.encode_rendered(segment, add_bos=False)) if isinstance(segment, str) else 0

    for image, following_text in zip(images, following_texts, strict=True):
        image_tokens = image.get_placeholder_tokens()
        segments = image.processed.prompt_segments
        indices: list[int] = []
        for segment in segments:  # marker text, or a number of placeholder tokens
            if isinstance(segment, str):
                pending_text += segment
                continue
            tokens += template.encode_rendered(pending_text, add_bos=not tokens)
            pending_text = ""
            used_count = len(indices)
            indices += range(len(tokens), len(tokens) + segment)
            tokens += image_tokens[used_count : len(indices)]
        previous_stop = placeholders[-1].stop if placeholders else 0
        start = max(previous_stop, indices[0] - count_marker_tokens(segments[0]))  # line feeds can merge into one token
        stop = indices[-1] + 1 + count_marker_tokens(segments[-1])
        placeholders.append(PlaceholderRange(image=image, token_indices=np.array(indices), start=start, stop=stop))
        pending_text += following_text
    tokens += template.encode_rendered(pending_text, add_bos=not tokens)
    image_sizes = [image.processed.size for image in images]
    return Prompt(tokens, placeholders=placeholders, bidirectional=bidirectional, image_sizes=image_sizes)
