"""Every architecture against logits recorded from transformers."""

import math

import numpy as np
import pytest
from support import tiny_models
from support.comparisons import assert_bitwise_equal, compute_mean_kl

import ropewalk
from ropewalk import tensor as T

TOLERANCE = 2e-4  # on logits with a standard deviation of about 2


def compute_expected_and_actual(name, model):
    """Return the logits recorded from transformers, and the model's."""
    tokens, rows, expected = tiny_models.load_reference(name)
    return expected, model.logits(tokens)[rows]


def compute_max_error(name, model):
    return abs(np.subtract(*compute_expected_and_actual(name, model))).max()


@pytest.mark.parametrize("name", tiny_models.MODELS)
def test_gguf_logits_match_transformers_in_exact_mode(name, load_tiny):
    assert compute_max_error(name, load_tiny(name, exact=True)) < TOLERANCE


@pytest.mark.parametrize("shard_count", [1, 3])
@pytest.mark.parametrize("name", tiny_models.MODELS)
def test_hf_logits_match_transformers_in_exact_mode(name, shard_count, tmp_path):
    with ropewalk.load(tiny_models.write_hf_model(name, tmp_path, shard_count), exact=True) as model:
        assert compute_max_error(name, model) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "type_name"), [("llama", "Q4_0"), ("qwen2", "F16"), ("qwen3", "Q8_0"), ("gemma3", "F32")]
)
def test_fused_qkv_matches_separate_tensors_bitwise(name, type_name, load_tiny):
    tensors = tiny_models.build_gguf_tensors(name)
    overrides = {}
    for key in (key for key in tensors if ".attn_q." in key):
        parts = [key.replace("_q.", f"_{part}.") for part in "qkv"]
        overrides |= dict.fromkeys(parts) | {
            key.replace("_q.", "_qkv."): np.concatenate([tensors[key] for key in parts])
        }
    assert_bitwise_equal(
        load_tiny(name, type_name, tensors=overrides).logits("hello"), load_tiny(name, type_name).logits("hello")
    )


def test_fused_qkv_rejects_indivisible_row_count(load_tiny):
    overrides = {f"blk.0.attn_{part}.weight": None for part in "qkv"} | {"blk.0.attn_qkv.weight": np.ones((161, 96))}
    with pytest.raises(ropewalk.ModelFileError, match=r"blk.0.attn_qkv.weight has shape \(161, 96\)"):
        load_tiny("llama", tensors=overrides)


def test_split_gguf_matches_transformers(tmp_path):
    first = tiny_models.write_gguf("llama3", tmp_path / "split.gguf", split_max_tensors=7)
    assert len(list(tmp_path.iterdir())) > 2
    with ropewalk.load(first, exact=True) as model:
        assert compute_max_error("llama3", model) < TOLERANCE


@pytest.mark.parametrize("name", tiny_models.MODELS)
def test_float16_cache_bounds_kl_divergence(name, load_tiny):
    assert 0 < compute_mean_kl(*compute_expected_and_actual(name, load_tiny(name))) < 1e-4


def test_quantized_model_runs_on_every_target(target, load_tiny):
    assert compute_mean_kl(*compute_expected_and_actual("gemma3", load_tiny("gemma3", "Q8_0"))) < 5e-3


@pytest.mark.parametrize(("quant", "max_kl"), [("Q8_0", 5e-3), ("Q4_0", 0.4)])
@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "gemma3"])
def test_load_time_quantization_bounds_kl_divergence(name, quant, max_kl, tmp_path):
    with ropewalk.load(tiny_models.write_hf_model(name, tmp_path), quant=quant) as model:
        assert compute_mean_kl(*compute_expected_and_actual(name, model)) < max_kl


def test_load_time_quantization_matches_quantized_file(load_tiny):
    at_load = load_tiny("llama", quant="q8_0")
    stored = load_tiny("llama", "Q8_0")
    assert_bitwise_equal(at_load.logits(tiny_models.REFERENCE_TOKENS), stored.logits(tiny_models.REFERENCE_TOKENS))
    assert at_load.info.weight_bytes == stored.info.weight_bytes


# Sensitivity checks: common implementation errors must exceed TOLERANCE by a large factor.


@pytest.mark.parametrize("name", ["gemma3", "gemma3-yarn"])
def test_tolerance_detects_off_by_one_window(name, load_tiny):
    wider = {"gemma3.attention.sliding_window": tiny_models.CONFIGS[name]["sliding_window"] + 1}
    assert compute_max_error(name, load_tiny(name, metadata=wider, exact=True)) > 100 * TOLERANCE


def test_tolerance_detects_scaled_local_rope(load_tiny, monkeypatch):
    rope = T.Rope
    monkeypatch.setattr(T, "Rope", lambda **fields: rope(**{"scaling": "linear", "factor": 8.0} | fields))
    assert compute_max_error("gemma3", load_tiny("gemma3", exact=True)) > 100 * TOLERANCE


@pytest.mark.parametrize("name", ["qwen2-yarn", "gemma3-yarn"])
def test_tolerance_detects_missing_yarn_magnitude(name, load_tiny):
    key = f"{tiny_models.get_architecture(name)}.rope.scaling.attn_factor"
    cancelled = {key: tiny_models.build_gguf_metadata(name).get(key, 1) / (1 + 0.1 * math.log(4))}
    assert compute_max_error(name, load_tiny(name, metadata=cancelled, exact=True)) > 100 * TOLERANCE


def test_tolerance_detects_missing_frequency_factors(load_tiny):
    assert (
        compute_max_error("llama3", load_tiny("llama3", tensors={"rope_freqs.weight": None}, exact=True))
        > 100 * TOLERANCE
    )
