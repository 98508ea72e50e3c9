"""The interface of a vision encoder, as the engine and the trainer use it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ropewalk import tensor as T

if TYPE_CHECKING:
    from ropewalk.formats.images import Frame

type EncoderInputs = tuple[NDArray[Any], ...]  # the arguments of one call of a vision encoder


@dataclass(frozen=True)
class ProcessedImage:
    """The preprocessing plan for one image or video. Creating it decodes no pixels.

    Attributes:
        size: The width and height after resizing.
        prompt_segments: What replaces the chat template's media marker: text with special tokens, and counts of
            consecutive image tokens.
        iter_encoder_inputs: Resizes the frames and extracts patches. The encoder's outputs for these inputs,
            concatenated, are the embeddings of the image tokens.
        positions: M-RoPE positions [3, token_count], from 0 in each run of consecutive image tokens. The text after a
            run continues from its maximum.
        is_video: Whether the text model must treat the tokens as a video's. Only an n-gram table does so.
    """

    size: tuple[int, int]
    prompt_segments: Sequence[str | int]
    iter_encoder_inputs: Callable[[], Iterator[EncoderInputs]]
    positions: NDArray[np.int32] | None = None
    is_video: bool = False

    @property
    def token_count(self) -> int:
        return sum(segment for segment in self.prompt_segments if isinstance(segment, int))

    @property
    def max_run_length(self) -> int:
        """The largest number of consecutive image tokens."""
        return max(segment for segment in self.prompt_segments if isinstance(segment, int))


class VisionEncoder(Protocol):
    @property
    def media_markers(self) -> dict[str, str]:
        """The text that the chat template writes for an "image" part and, if they are supported, a "video" part."""

    @property
    def bidirectional(self) -> bool:
        """Whether an image's tokens attend to each other in both directions in the text model."""

    def process_frames(self, frames: Sequence[Frame], fps: float | None, max_tokens: int | None) -> ProcessedImage:
        """Plan the preprocessing of RGB `frames`. An image is one frame with no `fps`.

        Raise InputError if the result cannot have at most `max_tokens` image tokens.
        """

    def __call__(self, *inputs: T.Array) -> T.Array:
        """Map one EncoderInputs to [tokens, `Decoder.image_embedding_size`]. Equal shapes must give equal graphs."""
