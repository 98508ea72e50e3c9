"""Converting and fusing multimodal models."""

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file
from support import tiny_vision
from support.adapters import write_peft
from support.comparisons import assert_bitwise_equal
from support.tiny_vision import MODELS, build_messages

import ropewalk
from ropewalk.errors import InputError, ModelFileError
from ropewalk.formats.lora import open_adapter, write_adapter
from ropewalk.models import open_checkpoint, open_projector


def compute_logits(source, **options):
    with ropewalk.load(source, exact=True, **options) as model:
        return model.logits(build_messages())


def read_gguf(path):
    """Return (metadata, tensors) as the gguf package reads them."""
    file = gguf.GGUFReader(path)
    return {key: field.contents() for key, field in file.fields.items()}, {
        tensor.name: tensor for tensor in file.tensors
    }


@pytest.mark.parametrize(
    ("name", "write_source"),
    [
        *((name, tiny_vision.write_hf_model) for name in MODELS),
        *((name, tiny_vision.write_ollama) for name in MODELS[1:3]),
    ],
)
@pytest.mark.filterwarnings("error")
def test_exported_mmproj_matches_llama_cpp_converter(name, write_source, tmp_path):
    source = write_source(name, tmp_path / "source")
    progress_calls = []
    out = ropewalk.convert(source, tmp_path / "out.gguf", progress=lambda *arguments: progress_calls.append(arguments))
    keys, tensors = read_gguf(tmp_path / "mmproj-out.gguf")
    text_keys, text_tensors = read_gguf(out)
    assert (tensors.keys(), text_tensors.keys()) == (
        tiny_vision.build_mmproj_tensors(name).keys(),
        tiny_vision.build_text_tensors(name).keys(),
    )
    for key, values in tiny_vision.build_mmproj_tensors(name).items():
        np.testing.assert_array_equal(tensors[key].data, values)
    for key, value in tiny_vision.build_mmproj_metadata(name).items():
        if not key.endswith(("feed_forward_length", "_pixels")):
            assert keys[key] == pytest.approx(value), key
    for key in ("general.architecture", "qwen2vl.rope.dimension_sections"):
        assert text_keys.get(key) == tiny_vision.build_text_metadata(name).get(key)
    assert progress_calls == sorted(progress_calls)
    assert progress_calls[-1][0] == progress_calls[0][1]
    assert open_projector(open_checkpoint(out)).name == "mmproj-out.gguf"


def test_quantized_export_matches_load_time_quantization(tmp_path):
    directory = tiny_vision.write_hf_model("qwen2.5-vl", tmp_path / "model")
    out = ropewalk.convert(directory, tmp_path / "out.gguf", quant="Q8_0")
    types = {key: tensor.tensor_type.name for key, tensor in read_gguf(tmp_path / "mmproj-out.gguf")[1].items()}
    actual_types = [types[f"{key}.weight"] for key in ("v.blk.0.ffn_up", "mm.2", "v.blk.0.ffn_down", "v.patch_embd")]
    assert actual_types == ["Q8_0", "Q8_0", "F32", "F32"]
    with ropewalk.load(out) as converted, ropewalk.load(directory, quant="Q8_0") as quantized_at_load:
        assert_bitwise_equal(converted.logits(build_messages()), quantized_at_load.logits(build_messages()))


def test_convert_refuses_to_overwrite_input_projector(tmp_path):
    model = tiny_vision.write_gguf("gemma3", tmp_path / "model.gguf")
    mmproj = tiny_vision.write_mmproj("gemma3", tmp_path / "mmproj-out.gguf")
    for out in (mmproj, tmp_path / "out.gguf"):
        with pytest.raises(InputError, match="would overwrite the input mmproj-out"):
            ropewalk.convert(model, out, mmproj=mmproj)


def test_failed_convert_leaves_neither_file(tmp_path):
    directory = tiny_vision.write_hf_model("smolvlm", tmp_path / "model")
    weights = tiny_vision.build_hf_weights("smolvlm")
    save_file(weights | {"lm_head.weight": weights["lm_head.weight"] * 1e9}, directory / "model.safetensors")
    with pytest.raises(InputError, match="overflows F16"):
        ropewalk.convert(directory, tmp_path / "out.gguf", quant="F16")
    assert list(tmp_path.iterdir()) == [directory]


def test_peft_adapter_applies_to_text_encoder_and_projector(tmp_path):
    name = "qwen2-vl"
    rng = np.random.default_rng(0)
    base, merged = (tiny_vision.write_hf_model(name, tmp_path / subdirectory) for subdirectory in ("base", "merged"))
    weights = tiny_vision.build_hf_weights(name)
    pairs = {}
    for module in ("model.layers.0.mlp.up_proj", "visual.blocks.0.attn.qkv", "visual.merger.mlp.2"):
        output_size, input_size = weights[f"{module}.weight"].shape
        a, b = pairs[module] = [rng.normal(0, 0.1, shape).astype("f4") for shape in ((4, input_size), (output_size, 4))]
        weights[f"{module}.weight"] = weights[f"{module}.weight"] + 2 * b @ a
    save_file(weights, merged / "model.safetensors")
    adapter = write_peft(tmp_path / "peft", pairs)
    expected = compute_logits(merged)
    np.testing.assert_allclose(compute_logits(base, lora=adapter), expected, atol=1e-3)
    np.testing.assert_allclose(
        compute_logits(ropewalk.fuse(base, adapter, tmp_path / "out.gguf").path), expected, atol=1e-3
    )
    assert abs(compute_logits(base) - expected).max() > 0.5


def test_fuse_handles_transposed_gemma_projection(tmp_path):
    path = tiny_vision.write_gguf_and_mmproj("gemma3", tmp_path)
    key = "mm.input_projection.weight"
    a, b = np.random.default_rng(0).normal(0, 0.1, (2, 2, 96)).astype("f4")
    write_adapter(tmp_path / "lora.gguf", open_checkpoint(path), {key: (a, b.T)}, alpha=2)
    ropewalk.fuse(path, tmp_path / "lora.gguf", tmp_path / "out.gguf")
    fused = read_gguf(tmp_path / "mmproj-out.gguf")[1][key].data
    np.testing.assert_allclose(fused, tiny_vision.build_mmproj_tensors("gemma3")[key] + a.T @ b, atol=1e-6)
    with pytest.raises(ModelFileError, match=r"adapts a vision encoder, but .* has none"):
        open_adapter(tmp_path / "lora.gguf", open_checkpoint(path))
