"""Ollama's Gemma 3 files rename or omit metadata keys. Their logits must match those for llama.cpp's keys."""

import numpy as np
import pytest
from support import tiny_models

import ropewalk

OLLAMA_KEYS = {
    "rope.freq_base": "rope.global.freq_base",
    "rope.freq_base_swa": "rope.local.freq_base",
    "rope.scaling.yarn_beta_fast": "rope.scaling.beta_fast",
    "rope.scaling.yarn_beta_slow": "rope.scaling.beta_slow",
    "rope.scaling.yarn_ext_factor": "rope.scaling.extrapolation_factor",
}
FACTOR_KEY = "rope.scaling.factor"
SOFTCAP_KEY = "final_logit_softcapping"
WINDOW_KEY = "attention.sliding_window"
PATTERN_KEY = "attention.sliding_window_pattern"


@pytest.fixture
def compute_logits(load_tiny):
    """A function that returns the logit bytes of a model with `keys` overridden, truncated to `layer_count`."""

    def compute_logit_bytes(name, keys, layer_count=None):
        layer_count = layer_count or tiny_models.CONFIGS[name]["num_hidden_layers"]
        metadata = {f"gemma3.{key}": value for key, value in (keys | {"block_count": layer_count}).items()}
        removed_tensors = [
            key
            for key in tiny_models.build_gguf_tensors(name)
            if key.startswith("blk.") and int(key.split(".")[1]) >= layer_count
        ]
        model = load_tiny(name, metadata=metadata, tensors=dict.fromkeys(removed_tensors))
        return model.logits(tiny_models.REFERENCE_TOKENS[:60]).tobytes()

    return compute_logit_bytes


@pytest.mark.parametrize(("key", "value"), list(zip(OLLAMA_KEYS, [3e3, 5e2, 3.0, 0.2, 0.5], strict=True)))
def test_ollama_key_matches_llama_cpp_key(key, value, compute_logits):
    with_ollama_key = compute_logits("gemma3-yarn", {key: None, OLLAMA_KEYS[key]: value})
    assert with_ollama_key == compute_logits("gemma3-yarn", {key: value}) != compute_logits("gemma3-yarn", {key: None})


@pytest.mark.parametrize(
    ("key", "default", "other_value"),
    [
        ("rope.freq_base", 1e6, 1e4),
        ("rope.freq_base_swa", 1e4, 1e6),
        ("rope.scaling.yarn_beta_fast", 32.0, 4.0),
        ("rope.scaling.type", "linear", "none"),
        ("rope.scaling.original_context_length", 1024, 256),
        (WINDOW_KEY, 0, 37),
        (SOFTCAP_KEY, 0.0, 30.0),
    ],
)
def test_missing_key_uses_default(key, default, other_value, compute_logits):
    without_key = compute_logits("gemma3-yarn", {key: None})
    assert (
        without_key
        == compute_logits("gemma3-yarn", {key: default})
        != compute_logits("gemma3-yarn", {key: other_value})
    )


def test_missing_epsilon_defaults_to_1e_6(compute_logits):
    key = "attention.layer_norm_rms_epsilon"
    assert (
        compute_logits("gemma3", {key: None}) == compute_logits("gemma3", {key: 1e-6}) != compute_logits("gemma3", {})
    )


def test_missing_beta_fast_defaults_to_32(compute_logits):
    key = "rope.scaling.yarn_beta_fast"
    long_context = {"rope.scaling.original_context_length": 1024}
    without_key = compute_logits("gemma3-yarn", long_context | {key: None})
    assert (
        without_key
        == compute_logits("gemma3-yarn", long_context | {key: 32.0})
        != compute_logits("gemma3-yarn", long_context | {key: 64.0})
    )


def test_missing_head_size_defaults_to_256(load_tiny):
    with pytest.raises(ropewalk.ModelFileError, match=r"implies \(512, 96\)"):
        load_tiny("gemma3", metadata={"gemma3.attention.key_length": None, "gemma3.attention.value_length": None})


@pytest.mark.parametrize(("layer_count", "factor"), [(18, 1.0), (26, 1.0), (34, 8.0), (48, 8.0), (62, 8.0)])
def test_missing_rope_factor_depends_on_layer_count(layer_count, factor, compute_logits):
    without_key = compute_logits("gemma3-27b", {FACTOR_KEY: None, "rope.scaling.type": None}, layer_count)
    assert (
        without_key
        == compute_logits("gemma3-27b", {FACTOR_KEY: factor}, layer_count)
        != compute_logits("gemma3-27b", {FACTOR_KEY: 9 - factor}, layer_count)
    )


def test_window_pattern_array_matches_period(compute_logits):
    assert compute_logits("gemma3", {PATTERN_KEY: [True, True, False, True]}) == compute_logits(
        "gemma3", {PATTERN_KEY: 3}
    )
    assert (
        compute_logits("gemma3", {PATTERN_KEY: [False] * 4})
        == compute_logits("gemma3", {WINDOW_KEY: None})
        != compute_logits("gemma3", {})
    )


@pytest.mark.parametrize(
    ("layer_count", "keys", "is_applied"),
    [
        (26, {"rope.local.freq_base": 1e4}, False),
        (26, {"rope.local.freq_base": 1e4, WINDOW_KEY: 0}, True),
        (26, {}, True),
        (18, {"rope.local.freq_base": 1e4}, True),
    ],
)
def test_softcap_is_ignored_only_in_ollama_1b_file(layer_count, keys, is_applied, compute_logits):
    assert (
        compute_logits("gemma3-27b", keys | {SOFTCAP_KEY: 30.0}, layer_count)
        != compute_logits("gemma3-27b", keys, layer_count)
    ) == is_applied


def test_load_ignores_vision_tensors_and_extra_tokens(load_tiny):
    metadata = {
        "tokenizer.ggml.tokens": [*tiny_models.TOKENS, "<image_soft_token>"],
        "tokenizer.ggml.token_type": [*tiny_models.build_gguf_metadata("gemma3")["tokenizer.ggml.token_type"], 3],
    }
    vision_tensors = dict.fromkeys(["v.patch_embedding.weight", "mm.mm_input_projection.weight"], np.ones((4, 32)))
    model = load_tiny("gemma3", metadata=metadata, tensors=vision_tensors)
    np.testing.assert_array_equal(model.logits("hello"), load_tiny("gemma3").logits("hello"))
    with pytest.raises(ropewalk.InputError, match="301 is not a token id"):
        model.logits("<image_soft_token>")
