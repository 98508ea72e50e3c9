"""Loads a dataset's images. Each is validated up front and decoded again on demand, so no pixels stay in memory."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from ropewalk.engine.loader import ModelLoader
from ropewalk.engine.multimodal import ImageInput, load_images
from ropewalk.errors import InputError
from ropewalk.finetune.data.diagnostics import annotate_errors
from ropewalk.finetune.data.media import MediaPart
from ropewalk.models.vision.interface import EncoderInputs, VisionEncoder


class ImageLoader:
    """Turns image and video content parts into encoder inputs of at most `max_tokens` tokens each."""

    def __init__(self, model_loader: ModelLoader, max_tokens: int | None) -> None:
        self._model_loader = model_loader
        self._max_tokens = max_tokens
        self._images_by_path: dict[Path, ImageInput] = {}

    @cached_property
    def vision_encoder(self) -> VisionEncoder:
        return self._model_loader.load_vision_encoder()

    def load_image(self, media_part: MediaPart, location: str) -> ImageInput:
        """Return the image or video of `media_part`. Errors from decoding it again later name `location`.

        Raises `InputError` if it cannot be read, or if the model has no vision encoder.
        """
        if not self._model_loader.has_vision_encoder:
            raise InputError(
                f"This chat has an image, but {self._model_loader.checkpoint.name} has no vision weights. "
                "Pass a projector file as mmproj (--mmproj)."
            )
        _, part = media_part
        if part["type"] != "image" or not isinstance(path := part.get("image"), Path):
            return self._load_lazy_image(media_part, location)
        if path not in self._images_by_path:  # many datasets have several records per image
            self._images_by_path[path] = self._load_lazy_image(media_part, location)
        return self._images_by_path[path]

    def _load_lazy_image(self, media_part: MediaPart, location: str) -> ImageInput:
        (image,) = load_images([media_part], self.vision_encoder, self._max_tokens)
        content_hash = image.content_hash  # the closure must not reference `image`, which holds the pixels

        def reload_encoder_inputs() -> Iterator[EncoderInputs]:
            with annotate_errors(location):
                (reloaded,) = load_images([media_part], self.vision_encoder, self._max_tokens)
                if reloaded.content_hash != content_hash:
                    raise InputError(f"The image in {media_part[0]} has changed since training started.")
            return reloaded.processed.iter_encoder_inputs()

        processed = replace(image.processed, iter_encoder_inputs=reload_encoder_inputs)
        return ImageInput(content_hash=content_hash, processed=processed)
