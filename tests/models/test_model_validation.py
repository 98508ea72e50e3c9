"""Loading an invalid model raises a one-line error that names the file and the cause."""

import numpy as np
import pytest
from support import tiny_models

import ropewalk
from ropewalk import InputError, ModelFileError, ModelNotFoundError, OutOfMemoryError
from ropewalk.backends.cpu import host


def get_load_error(path, error_type=ModelFileError):
    with pytest.raises(error_type) as error_info:
        ropewalk.load(path)
    message = str(error_info.value)
    assert path.name in message
    assert "\n" not in message
    return message


def test_load_names_missing_file(tmp_path):
    get_load_error(tmp_path / "absent.gguf", ModelNotFoundError)


def test_load_names_non_gguf_file(tmp_path):
    (tmp_path / "page.gguf").write_text("<html>Not found</html>")
    assert "not a GGUF file" in get_load_error(tmp_path / "page.gguf")


@pytest.mark.parametrize("retained_bytes", [0, 100, 20_000, -40])
def test_load_names_truncated_file(retained_bytes, tmp_path):
    path = tiny_models.write_gguf("llama", tmp_path / "cut.gguf")
    path.write_bytes(path.read_bytes()[:retained_bytes])
    assert "truncated" in get_load_error(path)


@pytest.mark.parametrize(
    ("name", "key", "value", "expected_message"),
    [
        ("llama", "general.architecture", "mamba", "'mamba' is not supported"),
        ("llama", "general.architecture", None, "general.architecture is missing"),
        ("llama", "llama.expert_count", 5000, "expert_count cannot be 5000"),
        ("llama", "llama.block_count", None, "llama.block_count is missing"),
        ("llama", "llama.block_count", 0, "llama.block_count cannot be 0"),
        ("llama", "llama.block_count", "2", "llama.block_count has type str"),
        ("llama", "llama.block_count", 1, "tensor blk.1."),
        ("llama", "llama.block_count", 3, "blk.2.attn_norm.weight is missing"),
        ("llama", "llama.block_count", 2**31 - 1, "block_count cannot be 2147483647"),
        ("llama", "llama.context_length", -5, "llama.context_length cannot be -5"),
        ("llama", "llama.embedding_length", 128, "has shape (96,), but the metadata implies (128,)"),
        ("llama", "llama.feed_forward_length", 2**31 - 1, "blk.0.ffn_gate."),
        ("llama", "llama.attention.head_count", 0, "head_count cannot be 0"),
        ("llama", "llama.attention.head_count_kv", 0, "head_count_kv cannot be 0"),
        ("llama", "llama.attention.head_count_kv", 4, "6 attention heads cannot share 4"),
        ("llama", "llama.attention.head_count_kv", 3, "blk.0.attn_k."),
        ("llama", "llama.attention.value_length", 8, "one head size"),
        ("llama", "llama.attention.layer_norm_rms_epsilon", float("nan"), "epsilon cannot be nan"),
        ("llama", "llama.rope.dimension_count", 18, "dimension_count is 18"),
        ("llama", "llama.rope.dimension_count", 7, "not dims=7"),
        ("llama", "llama.rope.freq_base", 0.0, "base cannot be 0"),
        ("llama", "llama.rope.scaling.type", "longrope", "'longrope' is not supported"),
        ("qwen2", "qwen2.attention.head_count", 100, "head size"),
        ("gemma3", "gemma3.attention.sliding_window", -1, "sliding_window cannot be -1"),
        ("gemma3", "gemma3.attention.sliding_window_pattern", 0, "pattern cannot be 0"),
        ("gemma3", "gemma3.attention.sliding_window_pattern", [True, False], "2 entries for 4 layers"),
        ("gemma3", "gemma3.attention.sliding_window_pattern", ["local"] * 4, "pattern has type list"),
    ],
)
def test_load_reports_invalid_metadata(name, key, value, expected_message, tmp_path):
    assert expected_message in get_load_error(
        tiny_models.write_gguf(name, tmp_path / "bad.gguf", metadata={key: value})
    )


@pytest.mark.parametrize(
    ("tensor", "value", "expected_message"),
    [
        ("blk.1.ffn_up.weight", None, "blk.1.ffn_up.weight is missing"),
        ("token_embd.weight", None, "token_embd.weight is missing"),
        (
            "blk.0.attn_q.weight",
            np.ones((48, 96)),
            "attn_q.weight has shape (48, 96), but the metadata implies (96, 96)",
        ),
        ("token_embd.weight", np.ones(96), "token_embd.weight has shape (96,)"),
        ("output.weight", np.ones((300, 96)), "output.weight has shape (300, 96)"),
        ("blk.0.attn_q.bias", np.ones(5), "blk.0.attn_q.bias has shape (5,)"),
        ("blk.0.attn_sinks.weight", np.ones(4), "blk.0.attn_sinks.weight is not part of a llama model"),
        ("rope_freqs.weight", np.zeros(12), "positive frequency factors"),
        ("blk.0.ffn_up.weight", ("I8", np.zeros((160, 96), np.uint8)), "blk.0.ffn_up.weight has type I8"),
    ],
)
def test_load_reports_invalid_tensor(tensor, value, expected_message, tmp_path):
    assert expected_message in get_load_error(
        tiny_models.write_gguf("llama3", tmp_path / "bad.gguf", tensors={tensor: value})
    )


def test_load_reports_required_and_available_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "get_available_memory", lambda: 1000)
    message = get_load_error(tiny_models.write_gguf("llama", tmp_path / "large.gguf"), OutOfMemoryError)
    assert "needs 0.1 GiB" in message
    assert "0.0 GiB is free" in message


@pytest.mark.parametrize(
    ("option", "value"), [("quant", "Q3_K"), ("quant", 4), ("ctx_size", 0), ("ctx_size", 1.5), ("threads", -3)]
)
def test_load_reports_invalid_option(option, value, load_tiny):
    with pytest.raises(InputError, match=f"not (to )?{value!r}"):
        load_tiny("llama", **{option: value})
