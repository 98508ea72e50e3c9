"""Every case in `support/multimodal_cases.py`, on a chat with a video and an image."""

import re
from dataclasses import replace

import numpy as np
import pytest
from support import tiny_vision
from support.adapters import write_peft
from support.architectures import LORA_RANK
from support.comparisons import assert_bitwise_equal, compute_mean_kl
from support.multimodal_cases import CASES, LOGIT_STEP
from support.vision_runner import VisionRunner

import ropewalk
from ropewalk.engine import scheduler
from ropewalk.models import open_checkpoint, open_projector
from ropewalk.models.registry import validate_projector

MESSAGES = tiny_vision.build_messages("video")
TOLERANCE = 3e-4


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return CASES[request.param]


@pytest.fixture(scope="module")
def hf_directory(case, tmp_path_factory):
    return case.write_hf_model(tmp_path_factory.mktemp("model"))


def assert_matches_transformers(case, source, key="logits", **options):
    reference = case.load_reference()
    with ropewalk.load(source, exact=True, threads=1, **options) as model:
        assert [max(token, -1) for token in model._encode_prompt(MESSAGES).tokens] == reference["tokens"].tolist()
        logits = model.logits(MESSAGES)
    np.testing.assert_allclose(logits[reference["tokens"] >= 0, ::LOGIT_STEP], reference[key], atol=TOLERANCE)


def test_logits_match_transformers(case, hf_directory):
    assert_matches_transformers(case, hf_directory)


def test_quantized_logits_are_independent_of_chunk_size(case, hf_directory, monkeypatch):
    reference = case.load_reference()
    with ropewalk.load(hf_directory, quant="Q8_0", threads=1) as model:
        expected = model.logits(MESSAGES)
        assert compute_mean_kl(reference["logits"], expected[reference["tokens"] >= 0, ::LOGIT_STEP]) < 0.02
        monkeypatch.setattr(scheduler, "MAX_BATCHED_TOKENS", 71)  # holds one frame, but not the video
        assert_bitwise_equal(model.logits(MESSAGES), expected)


def test_vision_adapter_matches_transformers_before_and_after_fusing(case, hf_directory, tmp_path):
    adapter = write_peft(tmp_path / "adapter", case.build_lora_pairs(), r=LORA_RANK, lora_alpha=LORA_RANK)
    assert_matches_transformers(case, hf_directory, "adapted_logits", lora=adapter)
    ropewalk.fuse(hf_directory, adapter, tmp_path / "fused.gguf", threads=1)
    assert_matches_transformers(case, tmp_path / "fused.gguf", "adapted_logits")


def test_training_loss_matches_inference(case, hf_directory, tmp_path):
    prompt = [{"role": "user", "content": [{"type": "image", "image": tiny_vision.IMAGES[1]}]}]
    options = {"exact": True, "threads": 1, "image_max_tokens": 20}
    chat = [*prompt, {"role": "assistant", "content": "xyz"}]
    training = {"targets": "projector" if case.name == "gemma4-12b" else "projector,tower", "learning_rate": 1e-2}
    result = ropewalk.train(
        hf_directory, data=[{"messages": chat}], out=tmp_path / "a.gguf", steps=3, **training, **options
    )
    with ropewalk.load(hf_directory, **options) as model:
        encoded = model._encode_prompt(prompt)
        labels = [*model.tokenize("xyz"), tiny_vision.TOKEN_IDS["<|im_end|>"]]
        rows = model._compute_logits(replace(encoded, tokens=encoded.tokens + labels[:-1]))[-len(labels) :]
    expected = np.mean(np.logaddexp.reduce(rows, axis=1) - rows[np.arange(len(labels)), labels])
    assert result.losses[0] == pytest.approx(expected, rel=1e-4)
    assert result.losses[-1] < result.losses[0]


def write_ollama_file(case, directory):
    """Rewrite a converted model and its mmproj file as one file in Ollama's layout."""
    metadata, tensors = tiny_vision.read_file(
        ropewalk.convert(case.write_hf_model(directory / "hf"), directory / "hf" / "m.gguf")
    )
    vision_metadata, vision_tensors = tiny_vision.read_file(directory / "hf" / "mmproj-m.gguf")
    architecture = metadata["general.architecture"]
    keys = {
        key: vision_metadata[f"clip.vision.{key}"]
        for key in ("block_count", "embedding_length", "attention.head_count", "patch_size")
    }
    if architecture == "gemma4":
        keys["max_soft_tokens"] = 70  # these two are implied by a real model's sizes
        keys["bidirectional"] = False
        tensors |= vision_tensors | {"a.blk.0.ln1.weight": np.ones(3), "mm.a.fc.weight": np.ones((3, 3))}
        tensors["blk.4.attn_k.weight"] = np.ones((64, 96))  # of a layer with shared KV
    else:
        keys |= {"deepstack_visual_indexes": [1, 2], "shortest_edge": 4 * 64, "longest_edge": 40 * 64}
        metadata["qwen3vl.rope.mrope_section"] = metadata.pop("qwen3vl.rope.dimension_sections")[:3]
        del metadata["qwen3vl.n_deepstack_layers"]
        renames = {r"model\.visual": "v", "blocks": "blk", r"attn\.proj": "attn_out", r"\.proj\.": ".", "_list": ""}
        for name, values in case.build_weights().items():
            for pattern, replacement in renames.items() if "visual" in name else ():
                name = re.sub(pattern, replacement, name)
            if "attn.qkv" in name:
                tensors |= {
                    name.replace(".qkv", f"_{x}"): part for x, part in zip("qkv", np.split(values, 3), strict=True)
                }
            elif name.startswith("v."):
                tensors[name] = values.reshape(-1, *values.shape[2:]) if values.ndim == 5 else values
    metadata |= {f"{architecture}.vision.{key}": value for key, value in keys.items()}
    return tiny_vision.write_file(directory / "ollama.gguf", metadata, tensors)


@pytest.mark.parametrize("name", ["qwen3-vl", "gemma4-e2b"])
def test_ollama_file_matches_transformers_before_and_after_conversion(name, tmp_path):
    path = write_ollama_file(CASES[name], tmp_path)
    assert_matches_transformers(CASES[name], path)
    assert_matches_transformers(CASES[name], ropewalk.convert(path, tmp_path / "converted.gguf"))


def test_projector_with_other_deepstack_count_is_rejected(tmp_path):
    model = open_checkpoint(CASES["qwen3-vl"].write_hf_model(tmp_path))
    other_model = replace(model, metadata={**model.metadata, "qwen3vl.n_deepstack_layers": 1})
    with pytest.raises(ropewalk.ModelFileError, match="2 deepstack outputs, not 1"):
        validate_projector(open_projector(model), other_model)


@pytest.mark.parametrize(("name", "max_count"), [("gemma4-e2b", 1120), ("gemma4-31b", 280)])
def test_gemma4_uses_largest_trained_budget_within_limit(name, max_count, tmp_path):
    runner = VisionRunner(CASES[name].write_hf_model(tmp_path))
    image = tiny_vision.make_image(100, 100)
    for max_tokens, budget in ((None, 70), (1, 1), (50, 50), (139, 70), (500, 280), (5000, max_count)):
        assert runner.process_image(image, max_tokens).token_count == int(budget**0.5) ** 2
    assert runner.process_image(tiny_vision.make_image(1, 900)).size == (12, 70 * 12)
