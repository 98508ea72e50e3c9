"""Projector discovery, and the equivalence of a projector's file formats."""

import numpy as np
import pytest
from support import tiny_models, tiny_vision
from support.tiny_vision import IMAGES, MODELS, write_gguf, write_mmproj
from support.vision_runner import VisionRunner

from ropewalk import tensor as T
from ropewalk.errors import ModelFileError, ModelNotFoundError
from ropewalk.models import open_checkpoint, open_projector


def find_projector_name(model, mmproj=None):
    projector = open_projector(open_checkpoint(model), mmproj)
    return projector and projector.name


def assert_same_encoder(first, second):
    assert first.projector.tensors.keys() == second.projector.tensors.keys()
    for name, tensor in first.projector.tensors.items():
        np.testing.assert_array_equal(tensor.decode(), second.projector.tensors[name].decode(), name)
    np.testing.assert_array_equal(*(runner.encode_image(runner.process_image(IMAGES[0])) for runner in (first, second)))


@pytest.mark.parametrize("name", MODELS)
def test_projector_is_identical_in_every_format(name, tmp_path):
    expected = VisionRunner(tiny_vision.write_gguf_and_mmproj(name, tmp_path))
    sources = [tiny_vision.write_hf_model(name, tmp_path / str(version), version) for version in (4, 5)]
    if name in ("gemma3", "qwen2.5-vl"):
        sources.append(tiny_vision.write_ollama(name, tmp_path / "sha256-0"))
    for source in sources:
        assert_same_encoder(VisionRunner(source), expected)


@pytest.mark.parametrize("name", ["qwen2-vl", "qwen2.5-vl", "gemma3"])
def test_mmproj_reader_accepts_legacy_names_and_fused_qkv(name, tmp_path):
    model = tiny_vision.write_gguf_and_mmproj(name, tmp_path)
    tensors = {}
    for key, values in (original_tensors := tiny_vision.build_mmproj_tensors(name)).items():
        if ".attn_q." in key:
            tensors[key.replace("_q.", "_qkv.")] = np.concatenate(
                [original_tensors[key.replace("_q.", f"_{projection}.")] for projection in "qkv"]
            )
        elif ".attn_k." not in key and ".attn_v." not in key:
            tensors[key.replace("_up", "_down") if "_up" in key else key.replace("_down", "_up")] = values
    keys = tiny_vision.build_mmproj_metadata(name) | {"clip.vision.feed_forward_length": 0}
    keys["clip.vision.projector_type"] = keys.pop("clip.projector_type")
    assert_same_encoder(
        VisionRunner(model, tiny_vision.write_file(tmp_path / "old.gguf", keys, tensors)), VisionRunner(model)
    )


def test_discovery_skips_unrelated_projectors(tmp_path):
    for name in MODELS:
        write_mmproj(name, tmp_path / f"mmproj-{'F16' if name == 'smolvlm' else name}.gguf")
    (tmp_path / "mmproj-cut-off.gguf").write_bytes(b"GGUF")
    assert (
        find_projector_name(tiny_models.write_gguf("llama", tmp_path / "text.gguf")) is None
    )  # although it has SmolVLM's hidden size
    assert find_projector_name(tiny_models.write_gguf("gemma3-27b", tmp_path / "gemma3-narrow.gguf")) is None
    assert (
        find_projector_name(write_gguf("gemma3", tmp_path / "medical.gguf")) is None
    )  # the sizes match, but the name does not
    assert find_projector_name(write_gguf("gemma3", tmp_path / "Gemma-3-tuned.Q4_0.gguf")) == "mmproj-gemma3.gguf"
    assert find_projector_name(write_gguf("smolvlm", tmp_path / "smol.gguf")) == "mmproj-F16.gguf"
    assert find_projector_name(tmp_path / "medical.gguf", tmp_path / "mmproj-gemma3.gguf") == "mmproj-gemma3.gguf"


def test_discovery_compares_general_name(tmp_path):
    write_mmproj("gemma3", tmp_path / "mmproj-model-f16.gguf", metadata={"general.name": "Gemma 3 4b It"})
    assert find_projector_name(write_gguf("gemma3", tmp_path / "a.gguf", metadata={"general.name": "gemma-3-4b-it"}))
    assert not find_projector_name(
        write_gguf("gemma3", tmp_path / "b.gguf", metadata={"general.name": "MedGemma 4b It"})
    )


def test_discovery_prefers_matching_name_and_type(tmp_path):
    model = write_gguf("gemma3", tmp_path / "m-BF16.gguf")
    for name in ("mmproj-F32.gguf", "mmproj-Q8_0.gguf", "mmproj-BF16.gguf", "m.mmproj-f32.gguf", "mmproj-m-BF16.gguf"):
        write_mmproj("gemma3", tmp_path / name)
        assert find_projector_name(model) == name


def test_explicit_projector_of_another_model_is_rejected(tmp_path):
    gemma, smolvlm = (write_mmproj(name, tmp_path / f"{name}.gguf") for name in ("gemma3", "smolvlm"))
    other = write_mmproj("gemma3", tmp_path / "other.gguf", metadata={"clip.projector_type": "pixtral"})
    llama = tiny_models.write_gguf("llama", tmp_path / "llama")
    narrow = tiny_models.write_gguf("gemma3-27b", tmp_path / "narrow")
    for model, mmproj, message in [
        (llama, gemma, "gemma3.gguf is the projector of another model than llama: it is of type gemma3"),
        (llama, smolvlm, "it is of type idefics3, which this llama model does not accept"),
        (tiny_models.write_hf_model("llama", tmp_path / "model"), smolvlm, "another model"),
        (narrow, gemma, "its embeddings have size 96, not 64"),
        (narrow, other, "the projector type 'pixtral' is not supported"),
        (narrow, llama, "llama holds no vision projector"),
        (gemma, None, "gemma3.gguf is a vision projector. Name its text model"),
    ]:
        with pytest.raises(ModelFileError, match=message):
            find_projector_name(model, mmproj)
    with pytest.raises(ModelNotFoundError, match="No such file"):
        find_projector_name(llama, tmp_path / "typo.gguf")


@pytest.mark.parametrize("name", ["qwen2.5-vl", "smolvlm"])
def test_invalid_projector_metadata_is_rejected_or_harmless(name, tmp_path):
    model = write_gguf(name, tmp_path / "model.gguf")
    rejected_count = 0
    optional_keys = ("window_size", "spatial_merge_size", "fullatt_block_indexes", "image_resize_algo")
    for key in [
        *tiny_vision.build_mmproj_metadata(name),
        *(f"clip.vision.{name_suffix}" for name_suffix in optional_keys),
    ]:
        for value in (None, 0, 2**31 - 1, "text", [0.0]):
            try:
                runner = VisionRunner(model, write_mmproj(name, tmp_path / "bad.gguf", "F32", {key: value}))
            except ModelFileError:
                rejected_count += 1
            else:
                runner.encoder(*map(T.array, next(runner.process_image(IMAGES[0], 64).iter_encoder_inputs())))
    assert rejected_count > 50


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("gemma3", {"processor": {"do_pan_and_scan": True}}, "do_pan_and_scan is true, which is not supported"),
        ("gemma3", {"processor": {"image_std": [0, 1, 1]}}, "image_std must hold three numbers each"),
        ("smolvlm", {"processor": {"max_image_size": {"longest_edge": 16}}}, "It must equal the image_size, 32"),
        ("qwen2-vl", {"config": {"vision_config": {"hidden_act": "relu"}}}, 'hidden_act is "relu"'),
    ],
)
def test_unsupported_hf_vision_config_is_rejected(name, overrides, message, tmp_path):
    with pytest.raises(ModelFileError, match=message):
        VisionRunner(tiny_vision.write_hf_model(name, tmp_path, **overrides))
