import os
import struct
import subprocess
import sys

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import tiny_models

from ropewalk.errors import Error, ModelFileError, ModelNotFoundError
from ropewalk.formats.quant_types import TYPES
from ropewalk.models import open_checkpoint


def encode_string(text):
    return struct.pack("<Q", len(text.encode())) + text.encode()


def encode_metadata(name, type_id, struct_format, *values):
    return encode_string(name) + struct.pack("<I" + struct_format, type_id, *values)


def encode_tensor_info(name="w", shape=(2, 32), type=0, offset=0):
    return encode_string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *reversed(shape), type, offset)


def build_gguf_bytes(keys=(), tensors=(), version=3, counts=None):
    header = struct.pack("<4sIQQ", b"GGUF", version, *(counts or (len(tensors), len(keys))))
    header += b"".join([*keys, *tensors])
    return header + bytes(-len(header) % 32 + 256)


SMALL_FILE = build_gguf_bytes(
    [
        encode_metadata("number", 4, "I", 7),
        encode_metadata("floats", 9, "IQ2f", 6, 2, 1, 2),
        encode_metadata("texts", 9, "IQ", 8, 2) + encode_string("é") * 2,
    ],
    [encode_tensor_info("a", (32,)), encode_tensor_info("b", (1, 32), offset=128)],
)


def assert_same_tensors(checkpoint, expected):
    assert checkpoint.tensors.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(checkpoint.tensors[name].decode(), values, strict=True)


@pytest.mark.parametrize("type", ["F32", "F16", "BF16", "Q8_0", "Q5_1"])
def test_reader_matches_gguf_package(type, tmp_path):
    path = tiny_models.write_gguf("gemma3-yarn", tmp_path / "m.gguf", type)
    checkpoint = open_checkpoint(path)
    reference = gguf.GGUFReader(path)

    fields = {name: field.contents() for name, field in reference.fields.items() if not name.startswith("GGUF.")}
    np.testing.assert_equal(dict(checkpoint.metadata), fields)
    assert checkpoint.tensors["token_embd.weight"].type is TYPES[type]
    assert_same_tensors(checkpoint, {t.name: gguf.dequantize(t.data, t.tensor_type) for t in reference.tensors})


def test_reader_supports_all_value_types_and_custom_alignment(tmp_path):
    values = {"BOOL": True, "STRING": "a\0▁😀", "FLOAT32": 0.25, "FLOAT64": 0.1}
    for bits in (8, 16, 32, 64):
        values |= {f"UINT{bits}": 2**bits - 1, f"INT{bits}": -(2 ** (bits - 1))}
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    writer.add_custom_alignment(4096)
    for name, value in values.items():
        writer.add_key_value(name, value, gguf.GGUFValueType[name])
        writer.add_key_value(f"{name}[]", [value] * 3, gguf.GGUFValueType.ARRAY, gguf.GGUFValueType[name])
    tensors = {"a": np.arange(5, dtype="f4"), "b": np.arange(24, dtype="f4").reshape(2, 3, 4)}
    for name, array in tensors.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    checkpoint = open_checkpoint(tmp_path / "m.gguf")
    for name, value in values.items():
        assert checkpoint.require_metadata(name, type(value)) == value
        assert list(checkpoint.require_metadata(f"{name}[]", list if name == "STRING" else np.ndarray)) == [value] * 3
    assert_same_tensors(checkpoint, tensors)


def test_open_checkpoint_imports_no_slow_packages(tmp_path):
    (tmp_path / "m.gguf").write_bytes(SMALL_FILE)
    code = "import sys; from ropewalk.models import open_checkpoint; open_checkpoint('m.gguf'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split()
    assert not {"gguf", "huggingface_hub"} & set(modules)


@pytest.mark.parametrize(
    ("mutate", "message"), [(lambda p: os.truncate(p, 200), "changed"), (os.remove, "Cannot read")]
)
def test_tensor_read_fails_after_file_is_truncated_or_removed(mutate, message, tmp_path):
    path = tiny_models.write_gguf("llama", tmp_path / "m.gguf")
    checkpoint = open_checkpoint(path)
    mutate(path)
    with pytest.raises(ModelFileError, match=message):
        checkpoint.tensors["output.weight"].decode()


INVALID_FILES = {
    "truncated after 0 bytes": b"",
    "not a GGUF file": b"<!DOCTYPE html>",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1",
    "version 1,": build_gguf_bytes(version=1),
    "version 4,": build_gguf_bytes(version=4),
    "big-endian": build_gguf_bytes(version=3 << 24),
    "1,000,000,000,000 tensors": build_gguf_bytes(counts=(10**12, 0)),
    "1,000,000,000,000 keys": build_gguf_bytes(counts=(0, 10**12)),
    "key number 1 has the unreadable name": build_gguf_bytes(counts=(0, 1)),
    "metadata key text is out of bounds": build_gguf_bytes([encode_metadata("text", 8, "Q", 2**64 - 1)]),
    "metadata key texts is out of bounds": build_gguf_bytes([encode_metadata("texts", 9, "IQ", 8, 2**60)]),
    "metadata key tokens is out of bounds": build_gguf_bytes([encode_metadata("tokens", 9, "IQQ", 8, 2, 2**63)]),
    "metadata key floats is out of bounds": build_gguf_bytes([encode_metadata("floats", 9, "IQ", 6, 2**62)]),
    "key k has the unsupported value type 13": build_gguf_bytes([encode_metadata("k", 13, "I", 0)]),
    "key k has the unsupported value type 9": build_gguf_bytes([encode_metadata("k", 9, "IQ", 9, 1)]),
    "key k appears twice": build_gguf_bytes([encode_metadata("k", 4, "I", 1)] * 2),
    "general.alignment": build_gguf_bytes([encode_metadata("general.alignment", 4, "I", 0)]),
    "tensor w appears twice": build_gguf_bytes(tensors=[encode_tensor_info()] * 2),
    "tensor w has type 99": build_gguf_bytes(tensors=[encode_tensor_info(type=99)]),
    "tensor w has rows of 32, but Q4_K needs a multiple of 256": build_gguf_bytes(
        tensors=[encode_tensor_info(type=12)]
    ),
    "tensor w has 5 dimensions": build_gguf_bytes(tensors=[encode_tensor_info(shape=(1,) * 5)]),
    "tensor w has the impossible shape": build_gguf_bytes(tensors=[encode_tensor_info(shape=(0, 32))]),
    "tensor w has offset 4": build_gguf_bytes(tensors=[encode_tensor_info(offset=4)]),
    "tensor late ends at byte": build_gguf_bytes(tensors=[encode_tensor_info("late", offset=32)]),
    "tensor huge ends at byte": build_gguf_bytes(
        tensors=[encode_tensor_info("huge", shape=(2**32, 2**32))]
    ),  # 0 bytes, modulo 2**64
}


@pytest.mark.parametrize("message", INVALID_FILES)
def test_reader_rejects_invalid_file_with_filename(message, tmp_path):
    (tmp_path / "bad.gguf").write_bytes(INVALID_FILES[message])
    with pytest.raises(ModelFileError, match=f"^bad.gguf.*{message}"):
        open_checkpoint(tmp_path / "bad.gguf")


def test_unsupported_type_error_uses_ggml_name(tmp_path):
    for type in gguf.GGMLQuantizationType:
        if type.name not in TYPES and type <= 41:  # higher ids are newer than the table of names
            (tmp_path / "m.gguf").write_bytes(build_gguf_bytes(tensors=[encode_tensor_info(type=type)]))
            with pytest.raises(ModelFileError, match=f"tensor w has type {type.name},"):
                open_checkpoint(tmp_path / "m.gguf")


def test_reader_reports_truncation_at_every_offset(tmp_path):
    path = tmp_path / "m.gguf"
    path.write_bytes(SMALL_FILE)
    assert len(open_checkpoint(path).tensors) == 2
    for size in reversed(range(len(SMALL_FILE))):
        os.truncate(path, size)
        with pytest.raises(ModelFileError, match="truncated"):
            open_checkpoint(path)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.dictionaries(st.integers(0, len(SMALL_FILE) - 257), st.integers(0, 255), min_size=1, max_size=3))
def test_corrupt_header_yields_readable_tensors_or_short_error(tmp_path_factory, changes):
    path = tmp_path_factory.getbasetemp() / "corrupted.gguf"
    path.write_bytes(bytes(changes.get(index, byte) for index, byte in enumerate(SMALL_FILE)))
    try:
        checkpoint = open_checkpoint(path)
    except Error as error:
        assert str(error).isprintable() and len(str(error)) < 500
    else:
        assert all(stored.decode().shape == stored.shape for stored in checkpoint.tensors.values())


@pytest.fixture
def shards(tmp_path):
    tiny_models.write_gguf("qwen3", tmp_path / "m.gguf", split_max_tensors=10, small_first_shard=True)
    return sorted(tmp_path.iterdir())


def test_sharded_model_opens_from_any_shard(shards):
    assert len(shards) == 4
    for shard in shards:
        checkpoint = open_checkpoint(shard)
        assert (checkpoint.path, checkpoint.architecture) == (shards[0], "qwen3")
        assert_same_tensors(checkpoint, tiny_models.build_gguf_tensors("qwen3"))


def test_missing_shard_error_names_file(shards):
    shards[2].unlink()
    with pytest.raises(ModelNotFoundError, match=r"m-00003-of-00004\.gguf, shard 3 of 4"):
        open_checkpoint(shards[0])


def test_wrong_shard_index_error_names_file(shards):
    shards[2].write_bytes(shards[1].read_bytes())
    with pytest.raises(ModelFileError, match=r"m-00003-of-00004\.gguf.*not shard 3"):
        open_checkpoint(shards[0])


def test_reader_rejects_shard_without_suffix(shards):
    with pytest.raises(ModelFileError, match="one of 4 shards"):
        open_checkpoint(shards[0].rename(shards[0].with_name("single.gguf")))


@pytest.mark.parametrize(
    ("second_shard_tensors", "message"),
    [([encode_tensor_info("a")], "tensor a is also in an earlier shard"), ([], "contain 1 tensors")],
)
def test_reader_rejects_inconsistent_shards(second_shard_tensors, message, tmp_path):
    for index, tensors in enumerate([[encode_tensor_info("a")], second_shard_tensors]):
        keys = [
            encode_metadata("split.no", 2, "H", index),
            encode_metadata("split.count", 2, "H", 2),
            encode_metadata("split.tensors.count", 5, "i", 2),
        ]
        (tmp_path / f"m-0000{index + 1}-of-00002.gguf").write_bytes(build_gguf_bytes(keys, tensors))
    with pytest.raises(ModelFileError, match=message):
        open_checkpoint(tmp_path / "m-00001-of-00002.gguf")


@pytest.mark.parametrize("edge_case_fraction", [0, 0.002, 0.1, 1])
def test_string_array_round_trips_with_edge_cases(edge_case_fraction, tmp_path):
    rng = np.random.default_rng(0)
    edge_cases = [
        b"",
        b"\0",
        b"a\0",
        b"\0a",
        b"\1" + bytes(7) + b"a",
        bytes(20),
        b"x" * 255,
        b"x" * 256,
        b"y" * 257,
        b"\xe2\x96",
    ]
    texts = [
        edge_cases[rng.integers(len(edge_cases))]
        if rng.random() < edge_case_fraction
        else f"▁{index}".encode() * (1 + index % 3)
        for index in range(12_000)
    ]
    array_entry = encode_metadata("texts", 9, "IQ", 8, len(texts)) + b"".join(
        struct.pack("<Q", len(text)) + text for text in texts
    )
    (tmp_path / "a.gguf").write_bytes(build_gguf_bytes([array_entry, encode_metadata("after", 4, "I", 7)]))
    metadata = open_checkpoint(tmp_path / "a.gguf").metadata
    assert (metadata["texts"], metadata["after"]) == ([text.decode(errors="replace") for text in texts], 7)
