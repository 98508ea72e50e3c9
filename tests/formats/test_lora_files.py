import numpy as np
import pytest
from support import tiny_models
from support.adapters import make_random_lora_pairs, write_merged_checkpoint, write_peft

from ropewalk import ModelFileError
from ropewalk.formats.gguf_writer import OutputTensor, write_gguf
from ropewalk.formats.lora import open_adapter, write_adapter
from ropewalk.formats.quant_types import F32
from ropewalk.models import open_checkpoint

Q_NAME = "blk.0.attn_q.weight"
A = np.full((2, 96), 0.5, np.float32)
B = np.ones((96, 2), np.float32)


@pytest.fixture
def base(tmp_path):
    return open_checkpoint(tiny_models.write_gguf("llama", tmp_path / "base.gguf"))


@pytest.mark.parametrize("prefix", ["model.", "model.language_model.", "language_model.model."])
@pytest.mark.parametrize("name", ["llama", "qwen2", "gemma3"])
def test_peft_adapter_matches_merged_weights(tmp_path, name, prefix):
    pairs = make_random_lora_pairs(name)
    stored = {module.replace("model.", prefix): pair for module, pair in pairs.items()}
    stored["model.vision_tower.encoder.layers.0.self_attn.q_proj"] = A, 0 * B
    base = open_checkpoint(tiny_models.write_gguf(name, tmp_path / "base.gguf"))
    merged = open_checkpoint(write_merged_checkpoint(name, tmp_path / "merged", pairs))
    adapter = open_adapter(write_peft(tmp_path / "peft", stored), base)
    assert len(adapter) == len(pairs)
    for key, (a, b, scale, *_) in adapter.items():
        np.testing.assert_allclose(base.tensors[key].decode() + scale * b @ a, merged.tensors[key].decode(), atol=1e-6)


def test_peft_scale_follows_rslora_and_patterns(tmp_path, base):
    pairs = make_random_lora_pairs("llama") | make_random_lora_pairs("llama", rank=16, modules="up_proj")
    config = {"use_rslora": True, "rank_pattern": {"up_proj": 16}, "alpha_pattern": {r"1\.mlp.up_proj": 2, "proj": 1}}
    adapter = open_adapter(write_peft(tmp_path / "peft", pairs, **config), base)
    assert [adapter[key].scale for key in (Q_NAME, "blk.0.ffn_up.weight", "blk.1.ffn_up.weight")] == [4, 2, 0.5]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("peft_type", "IA3"),
        ("modules_to_save", ["norm"]),
        ("bias", "all"),
        ("alora_invocation_tokens", [1]),
        ("init_lora_weights", "pissa"),
        ("arrow_config", {"top_k": 2}),
        ("alpha_pattern", {"(": 1}),
    ],
)
def test_unsupported_peft_setting_is_rejected_by_name(tmp_path, base, key, value):
    with pytest.raises(ModelFileError, match=key):
        open_adapter(write_peft(tmp_path / "peft", make_random_lora_pairs("llama"), **{key: value}), base)


@pytest.mark.parametrize(
    "tensor",
    ["model.embed_tokens.lora_a", "model.norm.weight", "model.layers.0.mlp.up_proj.lora_B.weight"],
)
def test_unsupported_peft_tensor_is_rejected_by_name(tmp_path, base, tensor):
    with pytest.raises(ModelFileError, match=tensor):
        open_adapter(
            write_peft(tmp_path / "peft", make_random_lora_pairs("llama", modules="q_proj"), {tensor: B}), base
        )


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "qwen2"}, {}, "architecture is qwen2"),
        ({"adapter.alora.invocation_tokens": np.array([1])}, {}, "aLoRA"),
        ({}, {"blk.0.attn_norm.weight": A[0]}, "attn_norm"),
        ({}, {"token_embd.weight.lora_a": A, "token_embd.weight.lora_b": B}, "token_embd"),
        ({}, {"blk.1.attn_q.weight.lora_a": A}, "other half"),
        ({}, {"blk.7.attn_q.weight.lora_a": A, "blk.7.attn_q.weight.lora_b": B}, "another model.*blk.7"),
        ({}, {f"{Q_NAME}.lora_b": B[:64]}, r"another model.*\(64, 2\)"),
        ({}, {f"{Q_NAME}.lora_b": B * np.nan}, "NaN"),
    ],
)
def test_invalid_gguf_adapter_is_rejected(tmp_path, base, metadata, tensors, message):
    metadata = {"general.architecture": "llama", "general.type": "adapter", "adapter.type": "lora"} | metadata
    tensors = {f"{Q_NAME}.lora_a": A, f"{Q_NAME}.lora_b": B} | tensors
    write_gguf(
        tmp_path / "lora", metadata, {key: OutputTensor(F32, values.shape, [values]) for key, values in tensors.items()}
    )
    with pytest.raises(ModelFileError, match=message):
        open_adapter(tmp_path / "lora", base)


def test_fingerprint_accepts_only_same_base_weights(tmp_path, base):
    write_adapter(tmp_path / "lora", base, {Q_NAME: (A, B)}, alpha=6)
    norm = tiny_models.build_gguf_tensors("llama")["output_norm.weight"]
    rounded = {"output_norm.weight": norm.astype(np.float16)}
    for equivalent_base in (
        tiny_models.write_hf_model("llama", tmp_path / "f"),
        tiny_models.write_gguf("llama", tmp_path / "q", "Q4_0", {}, rounded),
    ):
        a, b, scale, *_ = open_adapter(tmp_path / "lora", open_checkpoint(equivalent_base))[Q_NAME]
        assert (a == A).all() and (b == B).all() and scale == 3
    retrained = tiny_models.write_gguf("llama", tmp_path / "other", tensors={"output_norm.weight": norm * 1.01})
    with pytest.raises(ModelFileError, match="other weights"):
        open_adapter(tmp_path / "lora", open_checkpoint(retrained))


def test_write_adapter_is_deterministic(tmp_path, base):
    pairs = {Q_NAME: (A, B), "blk.1.attn_q.weight": (B.T, A.T)}
    write_adapter(tmp_path / "one", base, pairs, 8)
    write_adapter(tmp_path / "two", base, dict(reversed(pairs.items())), 8.0)
    assert (tmp_path / "one").read_bytes() == (tmp_path / "two").read_bytes()


def test_openers_distinguish_models_from_adapters(tmp_path, base):
    write_adapter(tmp_path / "lora", base, {Q_NAME: (A, B)}, 8)
    for adapter in (tmp_path / "lora", write_peft(tmp_path / "peft", make_random_lora_pairs("llama"))):
        with pytest.raises(ModelFileError, match="is a LoRA adapter, not a model"):
            open_checkpoint(adapter)
    for model in (base.path, tiny_models.write_hf_model("llama", tmp_path / "model")):
        with pytest.raises(ModelFileError, match="is a model, not a LoRA adapter"):
            open_adapter(model, base)
