"""Files crafted to exhaust resources, and files that change while they are read."""

import json
import os
import struct
import zipfile

import numpy as np
import pytest
from support import adapters, finetuning, tiny_models, tiny_vision

import ropewalk
from ropewalk import ModelFileError
from ropewalk.backends.cpu.backend import CpuBackend
from ropewalk.formats import file_reader, gguf_reader
from ropewalk.formats.lora import open_adapter
from ropewalk.formats.npz_archive import read_archive
from ropewalk.models import open_checkpoint
from ropewalk.text import load_tokenizer

CHAT = [{"role": "user", "content": "Hello"}]


def truncate_file(path):
    os.truncate(path, 0)


def replace_file(path):
    tiny_models.write_gguf("llama", path.with_name("new.gguf"), "Q8_0").replace(path)


@pytest.mark.parametrize("modify_file", [truncate_file, replace_file])
def test_load_detects_file_changed_before_kernel_reads_weights(modify_file, tmp_path, monkeypatch):
    path = tiny_models.write_gguf("llama", tmp_path / "model.gguf")
    launch = CpuBackend._run_call
    monkeypatch.setattr(CpuBackend, "_run_call", lambda *arguments: (modify_file(path), launch(*arguments)))
    with pytest.raises(ModelFileError, match="changed while it was being loaded"):
        ropewalk.load(path)


def test_loaded_model_survives_file_truncation(tmp_path):
    with ropewalk.load(path := tiny_models.write_gguf("llama", tmp_path / "model.gguf"), exact=True) as model:
        truncate_file(path)
        tokens, rows, expected = tiny_models.load_reference("llama")
        assert np.allclose(model.logits(tokens)[rows], expected, atol=1e-3)


def test_overlapping_tensors_are_rejected(tmp_path):
    """A small file could otherwise describe a model of any size."""
    entries = b"".join(struct.pack("<QcIQIQ", 1, name, 1, 8, 0, 0) for name in (b"a", b"b"))
    (tmp_path / "m.gguf").write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 2, 0) + entries + bytes(64))
    with pytest.raises(ModelFileError, match="tensors a and b overlap"):
        open_checkpoint(tmp_path / "m.gguf")


def test_value_count_limit_is_checked_before_parsing(tmp_path, monkeypatch):
    monkeypatch.setattr(gguf_reader, "MAX_VALUE_COUNT", tiny_models.VOCAB_SIZE)
    with pytest.raises(ModelFileError, match=r"with metadata key tokenizer\.ggml\.merges, its header has over 301"):
        open_checkpoint(tiny_models.write_gguf("llama", tmp_path / "model.gguf"))
    (tmp_path / "config.json").write_text("[" + "[]," * file_reader.MAX_VALUE_COUNT + "[]]")
    with pytest.raises(ModelFileError, match="its JSON has over"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("key", "value"),
    [("bos_token_id", 301), ("eos_token_id", -1), ("eot_token_id", 2**31), ("eos_token_ids", [0, 301])],
)
def test_special_id_outside_vocabulary_is_rejected(key, value, load_tiny):
    with pytest.raises(ModelFileError, match="but there are 301 tokens"):
        load_tiny("llama", metadata={f"tokenizer.ggml.{key}": value})


def test_boolean_head_count_is_rejected(load_tiny):
    with pytest.raises(ModelFileError, match="head_count_kv has type bool"):
        load_tiny("qwen2", metadata={"qwen2.attention.head_count_kv": True})


def test_error_quotes_metadata_on_one_short_line(load_tiny):
    with pytest.raises(ModelFileError, match=r"the architecture '\\x1b.*….* is not supported") as error_info:
        load_tiny("llama", metadata={"general.architecture": "\x1b[2J\n" * 10_000})
    assert str(error_info.value).isprintable()
    assert len(str(error_info.value)) <= 600


def test_constrained_chat_handles_unusual_vocabulary(load_tiny):
    tokens = [*tiny_models.TOKENS[:-1], "a" * 5000]
    token_types = [3] * 6 + [3 if token == "r" else 1 for token in tiny_models.TOKENS[6:]]
    metadata = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": token_types}
    model = load_tiny("llama", metadata=metadata | {"tokenizer.chat_template": finetuning.TEMPLATE})
    assert model.chat(CHAT, regex="a{3}").text == "aaa"


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"added_tokens": [{"id": 2**24, "content": "far"}]}, "token ids must be from 0"),
        ({"normalizer": [{"type": "Replace", "pattern": {"String": "a"}, "content": "aa"}] * 40}, "multiply"),
        ({"normalizer": [{"type": "Replace", "pattern": {"Regex": r"(.*)*(.*)*\d{5}"}, "content": ""}]}, "fails on"),
    ],
    ids=["large id", "doubling", "backtracking"],
)
def test_tokenizer_with_unbounded_cost_is_rejected(overrides, expected_message, tmp_path):
    path = tiny_models.write_hf_model("llama", tmp_path) / "tokenizer.json"
    steps = {"type": "Sequence", "normalizers": overrides.get("normalizer", [])}
    path.write_text(json.dumps(json.loads(path.read_text()) | overrides | {"normalizer": steps}))
    with pytest.raises(ModelFileError, match=expected_message):
        load_tokenizer(open_checkpoint(tmp_path)).encode("a rope that is long enough for any pattern to get lost in")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
@pytest.mark.parametrize("name", ["tokenizer.json", "chat_template.jinja"])
def test_named_pipe_is_rejected_without_reading(name, tmp_path):
    (tiny_models.write_hf_model("llama", tmp_path) / name).unlink(missing_ok=True)
    os.mkfifo(tmp_path / name)
    with pytest.raises(ropewalk.Error, match="not a regular file"):
        load_tokenizer(open_checkpoint(tmp_path))


def test_chat_template_byte_order_mark_is_ignored(tmp_path):
    (tiny_models.write_hf_model("llama", tmp_path) / "chat_template.jinja").write_text(finetuning.TEMPLATE, "utf-8-sig")
    assert load_tokenizer(open_checkpoint(tmp_path)).chat_template == finetuning.TEMPLATE


def test_adapter_patterns_do_not_backtrack_exponentially(tmp_path):
    base = open_checkpoint(tiny_models.write_hf_model("llama", tmp_path))
    pairs = adapters.make_random_lora_pairs("llama")
    directory = adapters.write_peft(tmp_path / "adapter", pairs, alpha_pattern={"(.*)*(.*)*!": 1, "[qk]_proj": 12})
    scales = {name.split(".")[2]: pair.scale for name, pair in open_adapter(directory, base).items()}
    assert (scales["attn_q"], scales["attn_v"]) == (3, 2)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gemma3", "image_size", 48 * 1024),
        ("gemma3", "patch_size", 4096),
        ("qwen2-vl", "spatial_merge_size", 100),
        ("smolvlm", "preproc_image_size", 4096),
    ],
)
def test_oversized_vision_config_is_rejected(name, key, value, tmp_path):
    mmproj = tiny_vision.write_mmproj(name, tmp_path / "mmproj.gguf", metadata={f"clip.vision.{key}": value})
    with pytest.raises(ModelFileError, match=f"{key} cannot be"):
        ropewalk.load(tiny_vision.write_gguf(name, tmp_path / "model.gguf"), mmproj=mmproj)


def test_compressed_state_archive_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "state", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("arrays.npy", bytes(1 << 20))
    with pytest.raises(ModelFileError, match="unpacks to more"), read_archive(tmp_path / "state", ModelFileError):
        pass
