"""Converts the ways in which datasets attach images to a chat into the content parts that `Model.chat` takes."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ropewalk.errors import InputError
from ropewalk.finetune.data.record_formats import Fields, pop_list
from ropewalk.text.chat.messages import MEDIA_PLACEHOLDER_PATTERN, MEDIA_PLACEHOLDERS, Message, find_media_parts

MediaPart = tuple[str, Mapping[str, Any]]  # its name in error messages, and the content part

_IMAGE_TAG = re.compile(r"\n?<image>\n?")  # LLaVA's format puts it on its own line, which `Model.chat` would not


def attach_images(fields: Fields, messages: list[Message]) -> list[Message]:
    """Remove `images` and `image` from `fields`, and return `messages` with those images in their placeholders.

    Without placeholders, the images are prepended to the first user message. Raises `InputError` if the counts differ.
    """
    sources = [source for key in ("images", "image") for source in _pop_image_sources(fields, key)]
    if not sources:
        return messages
    messages = [message if message["role"] == "assistant" else _split_image_tags(message) for message in messages]
    placeholders = [
        part for _, part in find_media_parts(messages) if part["type"] == "image" and part.get("image") is None
    ]
    first_user_message = next((message for message in messages if message["role"] == "user"), None)
    if not placeholders and first_user_message:
        placeholders = [{"type": "image"} for _ in sources]
        first_user_message["content"] = [*placeholders, *first_user_message["content"]]
    if len(placeholders) != len(sources):
        raise InputError(
            f"This chat lists {len(sources)} images, but its prompts have {len(placeholders)} image placeholders."
        )
    for part, source in zip(placeholders, sources, strict=True):
        assert isinstance(part, dict)
        part["image"] = source
    return messages


def _pop_image_sources(fields: Fields, key: str) -> list[Any]:
    value = fields.get(key, "")
    # A string is a list if it is empty or starts like a JSON array of strings.
    if isinstance(value, list | tuple) or (isinstance(value, str) and re.match(r'$|\[\s*["\]]', value)):
        return pop_list(fields, key)
    return [fields.pop(key)]


def _split_image_tags(message: Message) -> Message:
    """Return a copy of `message` whose content is a list of parts, with an empty image part for each `<image>`."""
    content: Any = message.get("content")
    parts: list[Any] = []
    for part in content if isinstance(content, list | tuple) else [{"type": "text", "text": content}]:
        if isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str):
            for index, text in enumerate(_IMAGE_TAG.split(part["text"])):
                if index:
                    parts.append({"type": "image"})
                parts.append({"type": "text", "text": text})
        else:
            parts.append(dict(part) if isinstance(part, Mapping) else part)
    return message | {"content": parts}


def restore_media_parts(message: Message) -> Message:
    """Convert a validated message's media placeholders back into parts, so that it can be validated again.

    The placeholders are not valid text.
    """
    part_types = {placeholder: part_type for part_type, placeholder in MEDIA_PLACEHOLDERS.items()}
    parts = [
        {"type": part_types[segment]} if segment in part_types else {"type": "text", "text": segment}
        for segment in MEDIA_PLACEHOLDER_PATTERN.split(message["content"])
    ]
    return message | {"content": parts} if len(parts) > 1 else message


def resolve_media_parts(messages: list[Message], base_directory: Path) -> list[MediaPart]:
    """Return the image and video parts of `messages` in order, with paths resolved against `base_directory`."""

    def resolve_source(source: Any) -> Any:
        if isinstance(source, list | tuple):
            return [resolve_source(frame) for frame in source]
        if isinstance(source, Mapping):  # the image format of the `datasets` library
            source = source.get("bytes") or source.get("path")
        if isinstance(source, os.PathLike) or (isinstance(source, str) and not re.match("data:|https?://", source)):
            return base_directory / os.path.expanduser(source)
        return source

    return [
        (name, {key: resolve_source(value) if key in ("image", "video") else value for key, value in part.items()})
        for name, part in find_media_parts(messages)
    ]
