import json
import math
import os

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file
from support import tiny_models

from ropewalk.errors import Error, ModelFileError, ModelNotFoundError
from ropewalk.models import open_checkpoint

ABSENT = object()


def write_model(path, name, tensors=None, **config):
    """Write a tiny transformers model, overriding its config keys and optionally replacing its tensors."""
    path = tiny_models.write_hf_model(name, path)
    config = {key: value for key, value in (tiny_models.CONFIGS[name] | config).items() if value is not ABSENT}
    (path / "config.json").write_text(json.dumps(config))
    if tensors is not None:
        save_file(tensors, path / "model.safetensors")
    return path


def get_hyperparameters(checkpoint):
    prefix = checkpoint.architecture + "."
    return {key.removeprefix(prefix): value for key, value in checkpoint.metadata.items() if key.startswith(prefix)}


def write_safetensors(path, header, data):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    (path / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)


def assert_gguf_tensors(checkpoint, name, **tolerance):
    expected = tiny_models.build_gguf_tensors(name)
    assert checkpoint.tensors.keys() == expected.keys()
    for key, values in expected.items():
        assert checkpoint.tensors[key].shape == values.shape
        np.testing.assert_allclose(checkpoint.tensors[key].decode(), values, strict=True, err_msg=key, **tolerance)


@pytest.mark.parametrize("shard_count", [1, 3])
@pytest.mark.parametrize("name", tiny_models.MODELS)
def test_hf_checkpoint_matches_independent_gguf_file(name, shard_count, tmp_path):
    checkpoint = open_checkpoint(tiny_models.write_hf_model(name, tmp_path / name, shard_count))
    from_file = open_checkpoint(tiny_models.write_gguf(name, tmp_path / "m.gguf"))
    assert checkpoint.architecture == from_file.architecture
    assert_gguf_tensors(checkpoint, name)

    # config.json states what a GGUF file leaves to defaults.
    config = tiny_models.CONFIGS[name]
    implied = dict.fromkeys(
        ["attention.key_length", "attention.value_length", "rope.dimension_count"], config["head_dim"]
    )
    implied["rope.scaling.type"] = "none"
    if "yarn" in name:
        implied |= {"rope.scaling.yarn_beta_fast": 32, "rope.scaling.yarn_beta_slow": 1, "rope.scaling.attn_factor": 1}
    if "gemma3" in name:
        implied |= {"rope.freq_base_swa": 1e4, "attention.sliding_window_pattern": 6}
        implied["attention.scale"] = 1 / math.sqrt(config["query_pre_attn_scalar"])
    expected = implied | get_hyperparameters(from_file)
    assert get_hyperparameters(checkpoint) == {key: pytest.approx(value) for key, value in expected.items()}


@pytest.mark.parametrize("type_name", ["BF16", "F16"])
@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_half_precision_keeps_matrices_and_widens_vectors(name, type_name, tmp_path):
    header = {}
    data = b""
    for key, values in tiny_models.build_hf_weights(name).items():
        stored = gguf.quantize(values, gguf.GGMLQuantizationType[type_name]).tobytes()
        header[key] = {"dtype": type_name, "shape": values.shape, "data_offsets": [len(data), len(data) + len(stored)]}
        data += stored
    write_safetensors(write_model(tmp_path, name), header, data)

    checkpoint = open_checkpoint(tmp_path)
    assert {(len(tensor.shape), tensor.type.name) for tensor in checkpoint.tensors.values()} == {
        (1, "F32"),
        (2, type_name),
    }
    assert_gguf_tensors(checkpoint, name, rtol=2**-8, atol=2e-3)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_multimodal_gemma_config_uses_class_defaults(prefix, tmp_path):
    tensors = {
        key.replace("model.", prefix, 1): values for key, values in tiny_models.build_hf_weights("gemma3").items()
    }
    tensors |= {"vision_tower.ids": np.arange(3), "model.multi_modal_projector.weight": np.ones(3, "f4")}
    text = {"hidden_size": 2560, "num_hidden_layers": 34, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
    config = {"model_type": "gemma3", "text_config": text, "eos_token_id": [1, 106]}
    (write_model(tmp_path, "gemma3", tensors) / "config.json").write_text(json.dumps(config))

    checkpoint = open_checkpoint(tmp_path)
    assert_gguf_tensors(checkpoint, "gemma3")
    assert checkpoint.metadata["tokenizer.ggml.eos_token_ids"].tolist() == [1, 106]
    expected = {
        "block_count": 34,
        "context_length": 131072,
        "attention.head_count": 8,
        "attention.head_count_kv": 4,
        "attention.key_length": 256,
        "attention.scale": 1 / 16,
        "attention.sliding_window_pattern": 6,
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
        "rope.scaling.factor": 8,
    }
    assert get_hyperparameters(checkpoint).items() >= expected.items()


def test_duplicate_tied_embedding_and_inv_freq_are_dropped(tmp_path):
    tensors = dict(tiny_models.build_hf_weights("llama3"))
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(12, "f4")
    assert_gguf_tensors(open_checkpoint(write_model(tmp_path, "llama3", tensors)), "llama3")


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("llama", {"model_type": "mistral", "sliding_window": None}),
        ("llama", {"model_type": "mistral", "sliding_window": 1024}),
        ("qwen2", {"head_dim": ABSENT}),
        ("qwen2", {"sliding_window": 8, "use_sliding_window": False, "max_window_layers": 0}),
        ("qwen2", {"sliding_window": 8, "use_sliding_window": True, "max_window_layers": 2}),
        ("qwen2-yarn", {"rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 256}}),
        ("qwen2-yarn", {"rope_scaling": {"rope_type": "yarn", "original_max_position_embeddings": 256}}),
        ("qwen2-yarn", {"rope_theta": 5, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}),
        ("qwen3", {"rope_parameters": ABSENT, "rope_theta": 100000, "rope_scaling": None}),
    ],
)
def test_equivalent_configs_give_equal_metadata(name, config, tmp_path):
    original = open_checkpoint(write_model(tmp_path / "original", name))
    np.testing.assert_equal(
        open_checkpoint(write_model(tmp_path / "other", name, **config)).metadata, original.metadata
    )


def test_yarn_mscale_translates_to_attention_factor(tmp_path):
    scaling = {"rope_type": "yarn", "factor": math.e, "mscale": 3, "mscale_all_dim": 2}
    keys = get_hyperparameters(open_checkpoint(write_model(tmp_path, "qwen2", rope_scaling=scaling)))
    assert keys["rope.scaling.attn_factor"] * 1.1 == pytest.approx(1.3 / 1.2)


@pytest.mark.parametrize(("do_sample", "temperature"), [(True, 0.6), (None, 0.6), (False, 0.0)])
def test_generation_config_translates_to_sampling_and_eos_keys(do_sample, temperature, tmp_path):
    generation = {"temperature": 0.6, "top_k": 20, "top_p": 1, "min_p": 0, "repetition_penalty": 1.1}
    generation |= {"do_sample": do_sample, "eos_token_id": [5, 3]}
    (write_model(tmp_path, "qwen3") / "generation_config.json").write_text(json.dumps(generation))
    metadata = open_checkpoint(tmp_path).metadata
    sampling = [metadata[f"general.sampling.{key}"] for key in ("temp", "top_k", "top_p", "min_p", "penalty_repeat")]
    assert sampling == [temperature, 20, 1, 0, 1.1]
    assert metadata["tokenizer.ggml.eos_token_ids"].tolist() == [tiny_models.EOS, 3, 5]


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("llama", {"model_type": "mixtral"}, 'model_type is "mixtral"'),
        ("llama", {"hidden_act": "gelu"}, 'hidden_act is "gelu"'),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantization_config is .*awq"),
        ("llama", {"num_local_experts": 8}, "num_local_experts is 8"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, 'rope_type is "dynamic"'),
        ("llama", {"rope_scaling": {"type": "linear"}}, "factor is missing"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ("llama", {"num_attention_heads": 0}, "num_attention_heads is 0"),
        ("llama", {"hidden_size": "96"}, 'hidden_size is "96"'),
        ("llama", {"head_dim": 15}, "head_dim is 15"),
        ("llama", {"rope_theta": math.nan}, "rope_theta is NaN"),
        ("llama", {"num_key_value_heads": 3}, "k_proj.* has 32 rows, but config.json implies 48"),
        ("llama3", {"tie_word_embeddings": False}, "lm_head.weight is missing"),
        ("llama3", {"model_type": "qwen2"}, 'rope_type is "llama3"'),
        ("llama", {"model_type": "smollm3", "no_rope_layers": [1, 0]}, r"no_rope_layers is \[1, 0\]"),
        ("llama", {"model_type": "phi3", "rope_scaling": {"type": "linear"}}, 'rope_type is "linear"'),
        ("gemma3", {"model_type": "gemma4_text", "use_bidirectional_attention": "all"}, 'attention is "all"'),
        ("gemma3", {"model_type": "gemma4_text", "per_layer_config": {"0": {"head_dim": 8}}}, "per_layer_config is"),
        ("gemma3", {"hidden_activation": "silu"}, 'hidden_activation is "silu"'),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"layer_types": ["full_attention"]}, "layer_types .* each of 4 layers"),
        ("gemma3", {"rope_parameters": {"sliding_attention": {"rope_type": "linear"}}}, "cannot be scaled"),
        ("gemma3", {"model_type": "qwen3"}, "feedforward_layernorm.weight is not part of a qwen3 model"),
    ],
)
def test_unsupported_config_is_rejected_by_key(name, config, message, tmp_path):
    with pytest.raises(ModelFileError, match=message):
        open_checkpoint(write_model(tmp_path, name, **config))


ENTRY = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
FIRST = {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (b"{", "JSON is not valid"),
        (b"[" * 2000 + b"\xff", "JSON is not valid"),
        ([], "not an object"),
        (b'{"w": 1, "w": 2}', "w appears twice"),
        ({"w": ENTRY | {"dtype": "F8_E5M2"}}, "tensor w has type F8_E5M2"),
        ({"w": ENTRY | {"shape": [1]}}, "tensor w has 8 bytes"),
        ({"w": ENTRY | {"shape": [0], "data_offsets": [0, 0]}}, "tensor w has the impossible shape"),
        ({"w": ENTRY | {"data_offsets": [-8, 0]}}, "tensor w lacks"),
        ({"w": ENTRY | {"data_offsets": [8, 16]}}, "truncated: tensor w"),
        ({"score.weight": ENTRY}, "tensor score.weight is not part of a llama model"),
        ({"norm.weight": FIRST, "model.norm.weight": FIRST | {"data_offsets": [4, 8]}}, "under two names"),
        ({"a": FIRST, "b": ENTRY}, "tensors a and b overlap"),
        ({"model." * 50: ENTRY}, "unreadable name"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_safetensors_header_is_rejected(header, message, tmp_path):
    write_safetensors(write_model(tmp_path, "llama"), header, bytes(8))
    with pytest.raises(ModelFileError, match=message):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("size", [0, 5, 100, 50_000])
def test_truncated_shard_is_named(size, tmp_path):
    os.truncate(tiny_models.write_hf_model("llama", tmp_path, shards=2) / "model-00002-of-00002.safetensors", size)
    with pytest.raises(ModelFileError, match=r"model-00002-of-00002\.safetensors: the file is truncated"):
        open_checkpoint(tmp_path)


def test_missing_shard_is_named(tmp_path):
    (tiny_models.write_hf_model("llama", tmp_path, shards=2) / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(ModelNotFoundError, match=r"model-00002-of-00002\.safetensors is missing"):
        open_checkpoint(tmp_path)


def test_index_rejects_path_outside_directory(tmp_path):
    tiny_models.write_hf_model("llama", tmp_path)
    index = tiny_models.write_hf_model("llama", tmp_path / "inner", shards=2) / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"w": "../model.safetensors"}}))
    with pytest.raises(ModelFileError, match="weight_map"):
        open_checkpoint(index.parent)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("model.safetensors", "pytorch_model.bin", r"only pickled weights \(pytorch_model.bin\)"),
        ("model.safetensors", "notes.txt", "has no weights"),
        ("config.json", "m.gguf", r"no config.json.*name the file itself: .*m\.gguf"),
    ],
)
def test_incomplete_directory_error_names_its_contents(old, new, message, tmp_path):
    (write_model(tmp_path, "llama") / old).rename(tmp_path / new)
    with pytest.raises(ModelFileError, match=message):
        open_checkpoint(tmp_path)


def test_weights_file_error_suggests_directory(tmp_path):
    with pytest.raises(ModelFileError, match="its directory instead"):
        open_checkpoint(write_model(tmp_path, "llama") / "model.safetensors")


def list_json_paths(value, prefix=()):
    """Return the key path of every value in nested JSON."""
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [path for key, child in children for path in [(*prefix, key), *list_json_paths(child, (*prefix, key))]]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.data())
def test_mutated_config_or_header_opens_or_raises_error(tmp_path_factory, data):
    name = data.draw(st.sampled_from(["llama3", "qwen2-yarn", "gemma3", "gemma3-yarn"]))
    files = json.loads(json.dumps({"config": tiny_models.CONFIGS[name], "header": {"model.norm.weight": ENTRY}}))
    *parent_keys, last_key = data.draw(st.sampled_from(list_json_paths(files)))
    parent = files
    for parent_key in parent_keys:
        parent = parent[parent_key]
    scalars = st.sampled_from([None, True, 0, -1, 1, 2**31 - 1, 10**400, 1e-300, math.inf, "", "yarn", [], {}])
    parent[last_key] = data.draw(scalars | st.lists(scalars, max_size=2))

    path = tmp_path_factory.getbasetemp() / "mutated"
    path.mkdir(exist_ok=True)
    (path / "config.json").write_text(json.dumps(files["config"]))
    write_safetensors(path, files["header"], bytes(8))
    try:
        checkpoint = open_checkpoint(path)
    except Error as error:
        assert str(error).startswith(("mutated", "config.json", "model.safetensors"))
    else:
        assert all(np.isfinite(stored.decode()).all() for stored in checkpoint.tensors.values())
