"""Image decoding: sources, formats, color modes and invalid input."""

import base64
import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image

from ropewalk import InputError
from ropewalk.formats import images
from ropewalk.formats.images import decode_base64, read_frame

PIXELS = np.kron(
    np.uint8([[[255, 0, 0], [0, 255, 0], [0, 0, 255]], [[0, 0, 0], [255, 255, 255], [0, 255, 255]]]),
    np.ones((16, 16, 1), np.uint8),
)
IMAGE = Image.fromarray(PIXELS)


def encode_image(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def decode_pixels(source):
    return np.asarray(read_frame(source, "the image").load_image()).astype(int)


@pytest.mark.parametrize(
    ("format", "mode"),
    [
        *((image_format, "RGB") for image_format in ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")),
        ("JPEG", "CMYK"),
        ("TIFF", "CMYK"),
        ("PNG", "P"),
    ],
)
def test_read_frame_preserves_colors_across_formats_and_modes(format, mode):
    assert abs(decode_pixels(encode_image(IMAGE.convert(mode), format)) - PIXELS)[8::16, 8::16].max() <= 6


def test_read_frame_accepts_path_bytes_data_url_and_pil_image(tmp_path):
    data = encode_image(IMAGE, "PNG")
    (path := tmp_path / "no suffix").write_bytes(data)
    for source in (path, str(path), data, "data:image/png;base64," + base64.encodebytes(data).decode(), IMAGE):
        assert np.array_equal(decode_pixels(source), PIXELS)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "JPEG"])
@pytest.mark.parametrize(("orientation", "rotation_count"), [(3, 2), (6, -1), (8, 1)])
def test_read_frame_applies_exif_orientation(format, orientation, rotation_count):
    (exif := Image.Exif())[0x0112] = orientation
    assert (
        abs(decode_pixels(encode_image(IMAGE, format, exif=exif)) - np.rot90(PIXELS, rotation_count))[
            8::16, 8::16
        ].max()
        <= 6
    )


def test_read_frame_composites_alpha_on_white():
    transparent = Image.fromarray(np.uint8([[[255, 0, 0, 0], [0, 0, 0, 128], [0, 0, 255, 255]]]))
    assert decode_pixels(encode_image(transparent, "PNG")).tolist() == [[[255, 255, 255], [127, 127, 127], [0, 0, 255]]]
    assert decode_pixels(encode_image(transparent.convert("LA"), "PNG"))[0, 0].tolist() == [255, 255, 255]
    palette = IMAGE.convert("P")
    assert decode_pixels(encode_image(palette, "GIF", transparency=palette.getpixel((0, 0))))[0, 0].tolist() == [
        255,
        255,
        255,
    ]


@pytest.mark.parametrize(
    ("format", "values"),
    [
        ("PNG", np.uint16([0, 32896, 65535])),
        ("TIFF", np.uint16([0, 32896, 65535])),
        ("TIFF", np.float32([0, 0.502, 1])),
    ],
)
def test_read_frame_rescales_high_bit_depth_grayscale(format, values):
    assert decode_pixels(encode_image(Image.fromarray(values[None]), format))[0, :, 0].tolist() == [0, 128, 255]


def build_png_with_declared_size(side_length):
    data = bytearray(encode_image(Image.new("1", (1, 1)), "PNG"))
    data[16:24] = struct.pack(">II", side_length, side_length)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"plain text", "is not a JPEG"),
        (b"", "is not a JPEG"),
        (encode_image(IMAGE, "PPM"), "is not a JPEG"),
        (encode_image(IMAGE, "JPEG")[:-9], "truncated"),
        (build_png_with_declared_size(13_000), "160,000,000"),
        (build_png_with_declared_size(100_000), "160,000,000"),
        ("no/such.png", "no/such.png cannot be read"),
        ("https://example.com/a.png", "not fetched"),
        ("data:image/png,raw", "data URL"),
        (None, "must be a path"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_read_frame_rejects_invalid_source_with_reason(source, message):
    with pytest.raises(InputError, match=message):
        read_frame(source, "the image", {})


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"])
def test_corrupt_file_yields_image_or_input_error(format):
    data = np.frombuffer(encode_image(IMAGE, format), np.uint8)
    rng = np.random.default_rng(0)
    for _ in range(40):
        corrupted = data[: rng.choice([len(data), rng.integers(1, len(data))])].copy()
        corrupted[rng.integers(min(len(corrupted), 200))] ^= 1 << rng.integers(4)
        try:
            assert read_frame(corrupted.tobytes(), "the image").load_image().mode == "RGB"
        except InputError as error:
            assert "the image" in str(error)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes])
@pytest.mark.parametrize("byte_count", [254, 255, 256])
def test_decode_base64_accepts_both_alphabets_without_warning(encode, byte_count):
    data = bytes(reversed(range(256)))[:byte_count]
    text = encode(data).decode()
    assert {"+", "/"} <= set(text) or {"-", "_"} <= set(text)
    assert decode_base64(text, "the image") == data
    assert decode_base64(text.rstrip("=\n"), "the image") == data


@pytest.mark.parametrize("text", ["AAAAA", "AAAé"])
def test_decode_base64_rejects_invalid_text(text):
    with pytest.raises(InputError, match="the image is not valid base64"):
        decode_base64(text, "the image")


@pytest.mark.parametrize("format", ["AVIF", "HEIF"])
def test_phone_formats_decode_upright(format):
    pillow_heif.register_heif_opener()
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    data = encode_image(IMAGE, format, quality=95, exif=exif.tobytes())
    assert np.abs(np.asarray(read_frame(data, "photo").load_image(), int) - np.rot90(PIXELS, -1)).mean() < 8
    with pytest.raises(InputError, match=format.replace("HEIF", "HEIC")):
        read_frame(data[: len(data) // 2], "photo")


def test_error_names_unsupported_format():
    with pytest.raises(InputError, match="JPEG XL"):
        read_frame(b"\xff\x0a" + bytes(100), "photo")


@pytest.mark.parametrize(("orientation", "mode"), [(1, "RGB"), (6, "RGB"), (3, "CMYK"), (7, "L")])
def test_large_jpeg_is_decoded_at_reduced_size_within_tolerance(monkeypatch, orientation, mode):
    noise = np.random.default_rng(0).integers(0, 256, (61, 83, 3), np.uint8)
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    data = encode_image(Image.fromarray(noise).resize((1603, 1201)).convert(mode), "JPEG", exif=exif)
    full_frame = read_frame(data, "photo")
    monkeypatch.setattr(images, "_MAX_RETAINED_JPEG_PIXELS", 1000)
    cache = {}
    decoded_sizes = []
    resize = Image.Image.resize
    monkeypatch.setattr(
        Image.Image,
        "resize",
        lambda image, *args, **kwargs: decoded_sizes.append(image.size) or resize(image, *args, **kwargs),
    )
    frames = [read_frame(data, "photo", cache) for _ in range(2)]
    results = [np.asarray(frame.resize((100, 90), Image.Resampling.BICUBIC), int) for frame in frames]
    assert max(decoded_sizes) == (401, 301) and frames[0].size == full_frame.size
    np.testing.assert_array_equal(*results)
    assert np.abs(results[0] - full_frame.resize((100, 90), Image.Resampling.BICUBIC)).mean() < 1.5
    with pytest.raises(InputError, match="truncated"):
        read_frame(data[:-2000], "photo")
