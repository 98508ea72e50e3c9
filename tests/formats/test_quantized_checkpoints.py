"""FP8 and MXFP4 directories, `.scale` tensors and Ollama's gpt-oss, each against the equivalent plain model."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import load_file
from support import finetuning, tiny_models
from support.architectures import TOKENS, get_cases
from support.comparisons import assert_bitwise_equal, compute_mean_kl
from support.ggml_types import E4M3_VALUES, encode_e4m3

import ropewalk
from ropewalk.formats.gguf_reader import open_gguf
from ropewalk.formats.gguf_writer import OutputTensor, write_gguf
from ropewalk.formats.quant_types import F8_E4M3, F32
from ropewalk.models import open_checkpoint

QWEN = get_cases()["qwen3-moe"]
GPT_OSS = get_cases()["gpt-oss"]
FP4_VALUES = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
FP8_SCHEME = {"config_groups": {"all": {"weights": {"type": "float", "num_bits": 8}}}}


def compute_logits(source, exact=True, **options):
    with ropewalk.load(source, exact=exact, **options) as model:
        return model.logits(TOKENS[:40])


def assert_same_weights(source, expected_source):
    actual, expected = (open_checkpoint(path).tensors for path in (source, expected_source))
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_array_equal(actual[name].decode(), tensor.decode(), err_msg=name, strict=True)
        np.testing.assert_array_equal(actual[name].decode(1, 3), tensor.decode(1, 3), err_msg=name, strict=True)


def write_fp8_model(directory, tensors, quantization_config, case=QWEN):
    """NumPy has no 8-bit float, so the header of the U8 weights is edited."""
    path = case.write_hf_model(directory, tensors, quantization_config=quantization_config) / "model.safetensors"
    content = path.read_bytes()
    header_end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:header_end])
    for name, entry in header.items():
        if entry.get("dtype") == "U8" and name.endswith(".weight"):
            entry["dtype"] = "F8_E4M3"
    encoded = json.dumps(header).encode()
    path.write_bytes(len(encoded).to_bytes(8, "little") + encoded + content[header_end:])
    return directory


def quantize_to_fp8(block_shape, suffix="_scale_inv", uses_exponents=False, case=QWEN):
    """Return the quantized tensors and the dequantized ones. A block size of None spans the axis."""
    dequantized = case.build_weights()
    quantized = dict(dequantized)
    rng = np.random.default_rng(0)
    for name, values in dequantized.items():
        if re.search(r"_proj(_qkv|_z)?\.weight$", name):
            rows, columns = (
                np.arange(size) // (block or size) for size, block in zip(values.shape, block_shape, strict=True)
            )
            exponents = rng.integers(118, 122, (rows[-1] + 1, columns[-1] + 1), np.uint8)
            scales = np.float32(2.0 ** (exponents - 127.0) * (1 if uses_exponents else 1.1))
            quantized[name] = encode_e4m3(values / scales[rows][:, columns])
            quantized[name + suffix] = exponents if uses_exponents else scales.squeeze() if scales.size == 1 else scales
            quantized[name.replace(".weight", ".input_scale")] = np.ones((), np.float32)
            dequantized[name] = E4M3_VALUES[quantized[name]] * scales[rows][:, columns]
    return quantized, dequantized


@pytest.mark.parametrize(
    ("config", "arguments"),
    [
        ({"quant_method": "fp8", "weight_block_size": [40, 48]}, [(40, 48)]),
        ({"quant_method": "fp8"}, [(None, None), "_scale"]),
        ({"quant_method": "mxfp8", "weight_block_size": [1, 32]}, [(1, 32), "_scale_inv", True]),
        ({"quant_method": "compressed-tensors", **FP8_SCHEME}, [(1, None), "_scale"]),
    ],
    ids=["blocks", "tensor", "exponents", "rows"],
)
def test_fp8_directory_decodes_to_its_dequantized_weights(config, arguments, tmp_path):
    quantized, dequantized = quantize_to_fp8(*arguments)
    source = write_fp8_model(tmp_path / "fp8", quantized, config)
    assert_same_weights(source, QWEN.write_hf_model(tmp_path / "float", dequantized))


def test_fp8_directory_with_reordered_heads_and_ngram_shards_matches_dequantized_model(tmp_path):
    case = get_cases()["qwen4_moe"]
    quantized, dequantized = quantize_to_fp8((40, 48), case=case)
    for name in [name for name in dequantized if ".shard_" in name]:  # one scale for the whole table
        quantized[name] = encode_e4m3(dequantized[name] * 8)
        quantized[name.partition(".shard_")[0] + ".weight_scale"] = np.float32([1 / 8])
        dequantized[name] = E4M3_VALUES[quantized[name]] / 8
    source = write_fp8_model(tmp_path / "fp8", quantized, {"quant_method": "fp8", "weight_block_size": [40, 48]}, case)
    expected_source = case.write_hf_model(tmp_path / "float", dequantized)
    assert_same_weights(source, expected_source)
    assert_bitwise_equal(compute_logits(source), compute_logits(expected_source))


def test_fp8_directory_loads_as_q8_0_unless_exact(tmp_path):
    quantized, dequantized = quantize_to_fp8((40, 48))
    source = write_fp8_model(tmp_path / "fp8", quantized, {"quant_method": "fp8", "weight_block_size": [40, 48]})
    expected = compute_logits(QWEN.write_hf_model(tmp_path / "float", dequantized))
    assert_bitwise_equal(compute_logits(source), expected)
    converted = ropewalk.convert(source, tmp_path / "model.gguf")
    assert open_checkpoint(converted).tensors["blk.1.ffn_up_exps.weight"].type.name == "Q8_0"
    actual = compute_logits(source, exact=False)
    assert_bitwise_equal(actual, compute_logits(converted, exact=False))
    assert np.median(list(map(compute_mean_kl, expected, actual, strict=True))) < 1e-2


@pytest.mark.parametrize(
    ("config", "removed", "message"),
    [
        ({"quant_method": "fp8", "weight_block_size": [16, 16]}, "", "not FP8 and its scales"),
        ({"quant_method": "fp8", "weight_block_size": [40, 48]}, "1.self_attn.v_proj.weight_scale_inv", "are missing"),
        ({"quant_method": "fp8", "weight_block_size": [0, 48]}, "", "two positive integers"),
        ({"quant_method": "compressed-tensors", "config_groups": {"all": {}}}, "", "quantization_config is"),
    ],
)
def test_invalid_fp8_directory_is_rejected(config, removed, message, tmp_path):
    quantized, _ = quantize_to_fp8((40, 48))
    quantized.pop(f"model.layers.{removed}", None)
    with pytest.raises(ropewalk.ModelFileError, match=message):
        open_checkpoint(write_fp8_model(tmp_path, quantized, config))


def test_mxfp4_directory_keeps_its_weights_under_a_quantization_recipe(tmp_path):
    dequantized = GPT_OSS.build_weights()
    quantized = dict(dequantized)
    rng = np.random.default_rng(0)
    for name in (name for name in dequantized if name.endswith("_proj")):
        expert_count, input_size, output_size = quantized.pop(name).shape
        codes = rng.integers(16, size=(expert_count, output_size, input_size // 32, 32), dtype=np.uint8)
        exponents = rng.integers(120, 124, codes.shape[:3], np.uint8)
        quantized |= {f"{name}_blocks": codes[..., ::2] | codes[..., 1::2] << 4, f"{name}_scales": exponents}
        values = FP4_VALUES[codes] * np.float32(2.0 ** (exponents - 127.0))[..., None]
        dequantized[name] = values.reshape(expert_count, output_size, input_size).mT.copy()
    source = GPT_OSS.write_hf_model(tmp_path / "mxfp4", quantized, quantization_config={"quant_method": "mxfp4"})
    assert_same_weights(source, GPT_OSS.write_hf_model(tmp_path / "float", dequantized))
    converted = open_checkpoint(ropewalk.convert(source, tmp_path / "model.gguf", quant="Q4_K_M")).tensors
    expected_types = {"ffn_down_exps.weight": "MXFP4", "attn_q.weight": "Q5_0", "ffn_gate_inp.weight": "F32"}
    expected_types["ffn_up_exps.bias"] = "F32"
    assert {name: converted[f"blk.0.{name}"].type.name for name in expected_types} == expected_types

    tensors = load_file(source / "model.safetensors")
    del tensors["model.layers.1.mlp.experts.down_proj_scales"]
    with pytest.raises(ropewalk.ModelFileError, match="down_proj_blocks and its scales are not MXFP4"):
        open_checkpoint(GPT_OSS.write_hf_model(tmp_path / "incomplete", tensors))


def read_converted_model(case, directory):
    """Return the metadata and the float32 tensors of the case's GGUF file."""
    file = open_gguf(ropewalk.convert(case.write_hf_model(directory / "model"), directory / "original.gguf"))
    return {**file.metadata, **file.typed_numbers}, {name: tensor.decode() for name, tensor in file.tensors.items()}


def write_model(path, metadata, tensors):
    types = {np.dtype(np.uint8): F8_E4M3, np.dtype(np.float32): F32}
    write_gguf(path, metadata, {name: OutputTensor(types[x.dtype], x.shape, [x.copy()]) for name, x in tensors.items()})
    return path


def test_scale_tensors_multiply_outputs_but_not_adapters(tmp_path):
    metadata, dequantized = read_converted_model(QWEN, tmp_path)
    quantized = dict(dequantized)
    scale_ranks = {"token_embd": 1, "output": 0, "attn_q": 0, "attn_v": 1, "gate_exps": 0, "up_exps": 1, "down_exps": 2}
    for module, rank in scale_ranks.items():
        for name in (name for name in dequantized if re.search(rf"(^|\.|ffn_){module}\.weight", name)):
            values = dequantized[name]
            scale = np.float32(0.01 + tiny_models.generate_uniform(name, *values.shape[:rank] or (1,)) / 500)
            quantized[name] = np.ascontiguousarray(encode_e4m3((values.T / scale.T).T))
            quantized |= {name.replace("weight", "scale"): scale, name.replace("weight", "input_scale"): scale}
            dequantized[name] = (E4M3_VALUES[quantized[name]].T * scale.T).T
    source = write_model(tmp_path / "scaled.gguf", metadata, quantized)
    plain = write_model(tmp_path / "plain.gguf", metadata, dequantized)
    np.testing.assert_allclose(compute_logits(source), compute_logits(plain), atol=2e-4)

    options = {"data": finetuning.CHATS, "chat_template": finetuning.TEMPLATE, "learning_rate": 3e-3, "exact": True}
    adapter = ropewalk.train(source, out=tmp_path / "adapter.gguf", targets="q,v,experts", steps=3, **options).out
    expected = compute_logits(plain, lora=adapter)
    np.testing.assert_allclose(compute_logits(source, lora=adapter), expected, atol=2e-4)
    fused = ropewalk.fuse(source, adapter, tmp_path / "fused.gguf", quant="F32")
    np.testing.assert_allclose(compute_logits(fused.path), expected, atol=2e-4)


def test_merged_gate_and_up_experts_are_split(tmp_path):
    metadata, tensors = read_converted_model(QWEN, tmp_path)
    for layer in range(2):
        halves = [tensors.pop(f"blk.{layer}.ffn_{name}_exps.weight") for name in ("gate", "up")]
        tensors[f"blk.{layer}.ffn_gate_up_exps.weight"] = np.concatenate(halves, axis=1)
    assert_same_weights(write_model(tmp_path / "merged.gguf", metadata, tensors), tmp_path / "original.gguf")


def test_ollama_gpt_oss_file_matches_llama_cpp_layout(tmp_path):
    metadata, tensors = read_converted_model(GPT_OSS, tmp_path)
    for key in ("rope.scaling.type", "rope.scaling.yarn_truncate", "expert_feed_forward_length", "feed_forward_length"):
        del metadata[f"gpt-oss.{key}"]
    metadata = {key.replace("gpt-oss.", "gptoss."): value for key, value in metadata.items()}
    metadata |= {"general.architecture": "gptoss", "tokenizer.ggml.pre": "default"}
    for name, ollama_name in {"attn_output": "attn_out", "post_attention": "ffn", "sinks.weight": "sinks"}.items():
        tensors = {key.replace(name, ollama_name): values for key, values in tensors.items()}
    source = write_model(tmp_path / "ollama.gguf", metadata, tensors)
    assert_bitwise_equal(compute_logits(source), compute_logits(tmp_path / "original.gguf"))
    exported = open_gguf(ropewalk.convert(source, tmp_path / "exported.gguf")).metadata
    assert (exported["gpt-oss.expert_feed_forward_length"], exported["tokenizer.ggml.pre"]) == (64, "gpt-4o")


def test_hadamard_keys_are_rejected(load_tiny):
    with pytest.raises(ropewalk.ModelFileError, match=r"prism\.hadamard\.block_size is not supported"):
        load_tiny("llama", metadata={"prism.hadamard.block_size": 32})
