"""Decodes images from paths, bytes, data URLs and PIL objects to RGB, with the EXIF orientation applied."""

import base64
import functools
import hashlib
import io
import os
import re
import struct
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from ropewalk import concurrency
from ropewalk.errors import InputError

MAX_PIXELS = 160_000_000
_MAX_QUOTED_PATH_LENGTH = 1000
_MAX_CACHE_ENTRIES = 4096
_MAX_CACHED_FILE_BYTES = 64 << 20
# A larger JPEG is not kept in memory. It is decoded when it is resized, at the smallest scale that is at least
# _MIN_OVERSAMPLING times the target size.
_MAX_RETAINED_JPEG_PIXELS = 1 << 24
_MIN_OVERSAMPLING = 3
_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)
_HASHED_ROW_COUNT = 256
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # most others are rarely tested, or start subprocesses
_SUPPORTED_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG",
    "WebP": rb"RIFF....WEBP",
    "GIF": rb"GIF8",
    "BMP": rb"BM",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "AVIF": rb"....ftyp(....){0,8}avi[fs]",
    "HEIC": rb"....ftyp(he[iv][cxms]|m[is]f1)",
}
_OTHER_SIGNATURES = {
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "JPEG 2000": rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ",
    "MP4": rb"....ftyp",
    "PDF": rb"%PDF",
    "PostScript": rb"%!PS",
    "Photoshop": rb"8BPS",
    "ICO": rb"\0\0\x01\0",
    "SVG": rb"\s*(<\?xml.*)?<svg",
}
_SIGNATURE_BYTES = 256
_large_jpeg_lock = concurrency.create_fork_safe_lock()  # a progressive JPEG needs full-size buffers at any scale


def decode_data_url(url: object, name: str) -> bytes:
    """Return the payload of a base64 data URL. Raise InputError, which calls it `name`, for any other value."""
    header, _, payload = url.partition(",") if isinstance(url, str) else ("", "", "")
    if not (header.lower().startswith("data:") and header.lower().endswith(";base64")):
        raise InputError(f"{name} must be a data URL, such as data:image/png;base64,... Other URLs are not fetched.")
    return decode_base64(payload, name)


def decode_base64(text: str, name: str) -> bytes:
    """Decode standard or URL-safe base64, ignoring whitespace and padding. Raise InputError, which calls it `name`."""
    # `altchars` is not an option: with it, "+" and "/" are deprecated in Python 3.15 and will later be discarded.
    standard_text = "".join(text.split()).replace("-", "+").replace("_", "/")
    try:
        return base64.b64decode(standard_text.rstrip("=") + "==")
    except ValueError as error:
        raise InputError(f"{name} is not valid base64.") from error


@dataclass(frozen=True)
class Frame:
    """An image that has been validated. After a cache hit, and for a large JPEG, decoding is deferred."""

    size: tuple[int, int]  # (width, height)
    digest: bytes  # SHA-256 of the size and the pixels, or of a large JPEG's file
    load_image: Callable[[], Image.Image]
    load_resized: Callable[[tuple[int, int], Image.Resampling], Image.Image] | None = None

    def resize(self, size: tuple[int, int], resampling: Image.Resampling) -> Image.Image:
        """Return the image resized to `size`, which is (width, height)."""
        return self.load_resized(size, resampling) if self.load_resized else self.load_image().resize(size, resampling)


FrameCache = dict[bytes, tuple[tuple[int, int], bytes]]  # salted digest of a file -> size and digest of its frame


def read_frame(source: Any, name: str, cache: FrameCache | None = None, cache_salt: bytes = b"") -> Frame:
    """Return the frame for `source`: a path, a data URL, the bytes of a file, a PIL image or a Frame.

    `cache` skips decoding for files seen before. Every chat request repeats all earlier images, and decoding them would
    take longer than the request. Only calls with equal `cache_salt` share entries.
    Raise InputError, which calls the image `name`, if it cannot be decoded.
    """
    if isinstance(source, Frame):
        return source
    source, name = _normalize_source(source, name)
    with suppress(OSError, ValueError):  # `_open_image` reports the error
        if isinstance(source, str) and os.path.isfile(source) and os.path.getsize(source) <= _MAX_CACHED_FILE_BYTES:
            source = Path(source).read_bytes()
    if not isinstance(source, bytes):
        return _decode_frame(source, name)
    file_digest = hashlib.sha256(source).digest()
    cache = {} if cache is None else cache
    frame = Frame((0, 0), file_digest, partial(_decode_image, source, name))
    if entry := cache.get(file_digest + cache_salt):
        frame = replace(frame, size=entry[0], digest=entry[1])
    elif size := _get_large_jpeg_size(source, name):
        _decode_resized_jpeg(source, name, (1, 1), Image.Resampling.NEAREST)  # validates it
        frame = replace(frame, size=size)
    else:
        frame = _decode_frame(source, name)
    if len(cache) >= _MAX_CACHE_ENTRIES:
        cache.clear()
    cache[file_digest + cache_salt] = frame.size, frame.digest
    is_large_jpeg = frame.digest == file_digest
    return replace(frame, load_resized=partial(_decode_resized_jpeg, source, name)) if is_large_jpeg else frame


def _decode_frame(source: str | bytes | Image.Image, name: str) -> Frame:
    image = _decode_image(source, name)
    hasher = hashlib.sha256(repr(image.size).encode())
    for top in range(0, image.height, _HASHED_ROW_COUNT):
        hasher.update(image.crop((0, top, image.width, min(top + _HASHED_ROW_COUNT, image.height))).tobytes())
    return Frame(size=image.size, digest=hasher.digest(), load_image=lambda: image)


def _get_large_jpeg_size(data: bytes, name: str) -> tuple[int, int] | None:
    """Return the upright size if `data` is a JPEG with over _MAX_RETAINED_JPEG_PIXELS."""
    with _open_image(data, name) as image:
        if image.format not in ("JPEG", "MPO") or image.width * image.height <= _MAX_RETAINED_JPEG_PIXELS:
            return None
        return _orient_size(image, image.size)


def _decode_resized_jpeg(data: bytes, name: str, size: tuple[int, int], resampling: Image.Resampling) -> Image.Image:
    with _large_jpeg_lock, _open_image(data, name) as image:
        width, height = _orient_size(image, size)
        draft = image.draft(None, (width * _MIN_OVERSAMPLING, height * _MIN_OVERSAMPLING))
        return _convert_to_rgb(image.resize((width, height), resampling, box=draft[1] if draft else None))


def _orient_size(image: Image.Image, size: tuple[int, int]) -> tuple[int, int]:
    return size[::-1] if image.getexif().get(ExifTags.Base.Orientation) in _TRANSPOSING_ORIENTATIONS else size


def _normalize_source(source: Any, name: str) -> tuple[str | bytes | Image.Image, str]:
    """Return `source` as a path, bytes or a PIL image, and its name for error messages."""
    if isinstance(source, str) and source.startswith("data:"):
        source = decode_data_url(source, name)
    if isinstance(source, str) and source.startswith(("http://", "https://")):
        raise InputError(f"{name} is a URL, and URLs are not fetched. Pass the file or its bytes.")
    if isinstance(source, str | os.PathLike):
        path = os.fsdecode(os.path.expanduser(source))
        return path, path if len(path) <= _MAX_QUOTED_PATH_LENGTH else f"{name}, interpreted as a path,"
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source), name
    if not isinstance(source, Image.Image):
        raise InputError(f"{name} must be a path, bytes or a PIL image, not {type(source).__name__}.")
    return source, name


def _decode_image(source: str | bytes | Image.Image, name: str) -> Image.Image:
    """Return the RGB image. For an animation or a multi-page file, return the first frame."""
    with _open_image(source, name) as image:
        return _convert_to_rgb(image.copy() if image is source else image)


@contextmanager
def _open_image(source: str | bytes | Image.Image, name: str) -> Iterator[Image.Image]:
    """Yield the image, which is not decoded yet. Decoding errors in the `with` body are raised as InputError too."""
    format_name = None
    try:
        # Pillow warns about metadata and size; MAX_PIXELS is our limit.
        with warnings.catch_warnings(action="ignore"), ExitStack() as exit_stack:
            if isinstance(source, Image.Image):
                image = source
            else:
                file = io.BytesIO(source) if isinstance(source, bytes) else exit_stack.enter_context(open(source, "rb"))
                file = file if file.seekable() else io.BytesIO(file.read(_MAX_CACHED_FILE_BYTES))
                format_name = _identify_format(file.read(_SIGNATURE_BYTES))
                image = Image.open(file, formats=_register_heif() if format_name == "HEIC" else _FORMATS)
            if not 0 < image.width * image.height <= MAX_PIXELS:
                raise InputError(
                    f"{name} is {image.width} by {image.height}, but must have 1 to {MAX_PIXELS:,} pixels."
                )
            yield image
    except InputError:
        raise
    except UnidentifiedImageError:
        if format_name in _SUPPORTED_SIGNATURES:
            raise InputError(f"{name} is a corrupt {format_name} image.") from None
        *supported, last = _SUPPORTED_SIGNATURES
        actual = f"is in {format_name} format, and is" if format_name else "is"
        raise InputError(f"{name} {actual} not a {', '.join(supported)} or {last} image.") from None
    except Image.DecompressionBombError:
        raise InputError(f"{name} has more than {MAX_PIXELS:,} pixels.") from None
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, RuntimeError, struct.error) as error:
        reason = str(getattr(error, "strerror", None) or error).strip()
        raise InputError(f"{name} cannot be read{f' as {format_name}' if format_name else ''}: {reason}.") from error


def _identify_format(header: bytes) -> str | None:
    signatures = _SUPPORTED_SIGNATURES | _OTHER_SIGNATURES
    return next((name for name, pattern in signatures.items() if re.match(pattern, header, re.DOTALL)), None)


@functools.cache
def _register_heif() -> tuple[str]:
    """Load the HEIF decoder, which is a large library, and return Pillow's name for the format."""
    import pillow_heif

    pillow_heif.register_heif_opener()
    return ("HEIF",)


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    """Return `image` upright and in RGB. It may be modified."""
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        image = _convert_to_8bit_grayscale(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _convert_to_8bit_grayscale(image: Image.Image) -> Image.Image:
    """Rescale a 16-bit or 32-bit grayscale image, which Pillow would clip to white.

    The 32-bit modes have no fixed range, so the smallest conventional white level that covers the values is used.
    """
    values = np.nan_to_num(np.asarray(image, np.float32))
    white_levels = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
    white_level = next((level for level in white_levels if values.max() <= level), values.max())
    grayscale = np.rint(values.clip(0) * (255 / white_level)).astype(np.uint8)
    grayscale[values == image.info.get("transparency", np.nan)] = 255
    return Image.fromarray(grayscale)
