"""Multimodal models on chats with images, against transformers' logits."""

import functools
from dataclasses import replace

import numpy as np
import pytest
from support import tiny_vision
from support.comparisons import assert_bitwise_equal, compute_mean_kl
from support.tiny_vision import LOGIT_STEP, MODELS, build_messages, load_reference

import ropewalk
from ropewalk.backends.cpu import host
from ropewalk.engine import scheduler
from ropewalk.engine.multimodal import Prompt
from ropewalk.errors import ModelFileError, OutOfMemoryError
from ropewalk.models.vision.gemma3 import Gemma3VisionEncoder

TOLERANCE = 2e-4


@pytest.fixture(scope="module")
def get_model_directory(tmp_path_factory):
    return functools.cache(lambda name: tiny_vision.write_hf_model(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="module")
def exact_models(get_model_directory):
    models = {name: ropewalk.load(get_model_directory(name), exact=True) for name in MODELS}
    yield models
    for model in models.values():
        model.close()


def compute_token_errors(name, logits, case="images"):
    """Return the maximum logit error of each token."""
    return abs(logits[:, ::LOGIT_STEP] - load_reference(name)[f"{case}/logits"]).max(axis=1)


@pytest.mark.parametrize(
    ("name", "case"), [*((name, "images") for name in MODELS), ("qwen2-vl", "video"), ("qwen2.5-vl", "video")]
)
def test_logits_match_transformers_for_any_chunk_size(name, case, exact_models, monkeypatch):
    unchunked = exact_models[name].logits(build_messages(case))
    assert compute_token_errors(name, unchunked, case).max() < TOLERANCE
    for size in (16, 23) if name == "gemma3" else (1, 5, 23):  # a bidirectional image must fit in one step
        monkeypatch.setattr(scheduler, "MAX_BATCHED_TOKENS", size)
        assert_bitwise_equal(exact_models[name].logits(build_messages(case)), unchunked)


@pytest.mark.parametrize("name", MODELS)
def test_decode_continues_from_position_after_images(name, exact_models):
    model = exact_models[name]
    options = {"temperature": 0, "logprobs": 1, "max_tokens": 3}
    logit_bias = {tiny_vision.TOKEN_IDS[letter]: 100 for letter in "xyz"}  # tokens that are in no merge
    reply = model.chat(build_messages(), logit_bias=logit_bias, **options)
    prompt = model._encode_prompt(build_messages())
    assert [max(token, -1) for token in prompt.tokens] == load_reference(name)["images/tokens"].tolist()
    rows = model._compute_logits(replace(prompt, tokens=prompt.tokens + reply.tokens))
    expected = [row[token] - np.logaddexp.reduce(row) for row, token in zip(rows[-4:], reply.tokens, strict=False)]
    np.testing.assert_allclose([entry.logprob for entry in reply.logprobs], expected, atol=1e-4)


@pytest.mark.parametrize("name", ["qwen2-vl", "qwen2.5-vl"])
def test_tolerance_detects_off_by_one_position_after_image(name, exact_models, monkeypatch):
    text_start = np.flatnonzero(load_reference(name)["images/tokens"] < 0)[-1] + 1
    get_positions = Prompt.get_rotary_positions
    monkeypatch.setattr(
        Prompt,
        "get_rotary_positions",
        lambda self, *span: get_positions(self, *span) + (np.arange(*span) >= text_start),
    )
    token_errors = compute_token_errors(name, exact_models[name].logits(build_messages()))
    assert token_errors[:text_start].max() < TOLERANCE < token_errors[text_start:].min() / 20


def test_tolerance_detects_causal_mask_in_gemma_image(exact_models, monkeypatch):
    monkeypatch.setattr(Gemma3VisionEncoder, "bidirectional", False)
    token_errors = compute_token_errors("gemma3", exact_models["gemma3"].logits(build_messages()))
    image_start = load_reference("gemma3")["images/tokens"].argmin()
    assert token_errors[:image_start].max() < TOLERANCE < token_errors[image_start : image_start + 15].min() / 100


@pytest.mark.parametrize("name", MODELS)
def test_gguf_logits_match_transformers(name, exact_models, tmp_path):
    path = tiny_vision.write_gguf_and_mmproj(name, tmp_path)
    with ropewalk.load(path, exact=True) as model:
        assert compute_token_errors(name, model.logits(build_messages())).max() < TOLERANCE
    if name == "qwen2.5-vl":
        with ropewalk.load(path, quant="Q8_0") as model:
            assert (
                0 < compute_mean_kl(exact_models[name].logits(build_messages()), model.logits(build_messages())) < 0.02
            )


@pytest.mark.parametrize("name", ["gemma3", "qwen2.5-vl"])
def test_ollama_file_logits_match_transformers(name, tmp_path):
    path = tiny_vision.write_ollama(name, tmp_path / "blob")
    with ropewalk.load(path, exact=True, chat_template=tiny_vision.TEMPLATES[name]) as model:
        assert compute_token_errors(name, model.logits(build_messages())).max() < TOLERANCE


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen2-vl", "system\nYou are a helpful assistant.\nuser\nand thenWhat is in these?\nassistant\n"),
        ("gemma3", "user\n\n\n\n\nand then\n\n\n\nWhat is in these?\nmodel\n"),
        ("smolvlm", "User:\n\n\n\nand then\n\n\n\nWhat is in these?\nAssistant:"),
    ],
)
def test_missing_template_uses_architecture_default(name, expected, tmp_path):
    tiny_vision.write_mmproj(name, tmp_path / "mmproj.gguf")
    with ropewalk.load(
        tiny_vision.write_gguf(name, tmp_path / "m", metadata={"tokenizer.chat_template": None})
    ) as model:
        tokens = model._encode_prompt(build_messages()).tokens
        assert model.detokenize([token for token in tokens if token >= 0]) == expected
        assert sum(token < 0 for token in tokens) == (load_reference(name)["images/tokens"] < 0).sum()


def test_invalid_projector_error_is_deferred_unless_explicit(tmp_path):
    path = tiny_vision.write_gguf("gemma3", tmp_path / "m.gguf")
    mmproj = tiny_vision.write_mmproj("gemma3", tmp_path / "mmproj-m.gguf", metadata={"clip.vision.block_count": 3})
    for message in ("tensor v.blk.2.ffn_up.weight is missing", "the file is truncated"):
        with pytest.raises(ModelFileError, match=message):
            ropewalk.load(path, mmproj=mmproj)
        with ropewalk.load(path, exact=True) as model:
            for _ in range(2):
                with pytest.raises(ModelFileError, match=message):
                    model.logits(build_messages())
            assert len(model.logits([1, 2])) == 2
        mmproj.write_bytes(mmproj.read_bytes()[:-999])


def test_vision_encoder_out_of_memory_is_recoverable(get_model_directory, monkeypatch):
    with ropewalk.load(get_model_directory("gemma3"), exact=True) as model, monkeypatch.context() as patch:
        patch.setattr(host, "get_available_memory", lambda: 100 << 20)
        with pytest.raises(OutOfMemoryError, match=r"The vision encoder of gemma3\S* needs"):
            model.logits(build_messages())
        patch.undo()
        assert compute_token_errors("gemma3", model.logits(build_messages())).max() < TOLERANCE
