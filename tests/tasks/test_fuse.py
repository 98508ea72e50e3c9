import gguf
import numpy as np
import pytest
from support import tiny_models
from support.adapters import make_random_lora_pairs, write_merged_checkpoint, write_peft

import ropewalk
from ropewalk.backends.cpu import host, program
from ropewalk.tasks import convert


def compute_logits(source, **options):
    with ropewalk.load(source, exact=True, **options) as model:
        return model.logits(tiny_models.REFERENCE_TOKENS[:20])


def read_tensor_bytes(path):
    return {tensor.name: (tensor.tensor_type.name, tensor.data.tobytes()) for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize("name", ["llama", "gemma3-yarn"])
def test_fuse_adds_scaled_adapter_to_weights(tmp_path, name, monkeypatch):
    monkeypatch.setattr(convert, "_CHUNK_ELEMENT_COUNT", 5000)
    pairs = make_random_lora_pairs(name)
    base = tiny_models.write_hf_model(name, tmp_path / "base")
    result = ropewalk.fuse(base, write_peft(tmp_path / "peft", pairs), tmp_path / "out.gguf", lora_scale=0.5)
    merged = write_merged_checkpoint(name, tmp_path / "merged", pairs, scale=1.0)
    np.testing.assert_allclose(compute_logits(result.path), compute_logits(merged), atol=1e-3)
    assert result.fused.kl < 1e-7 and result.base.kl > 1e-2
    assert result.fused.agreement == 1 > result.base.agreement


@pytest.mark.parametrize(
    ("base_type", "size", "expected_type"),
    [("Q4_0", 0.1, "Q8_0"), ("BF16", 0.1, "BF16"), ("BF16", 6e-4, "F16"), ("F16", 1e-5, "F32")],
)
def test_fuse_rewrites_only_adapted_tensors_in_sufficient_precision(tmp_path, base_type, size, expected_type):
    base = tiny_models.write_gguf("llama", tmp_path / "base.gguf", base_type)
    pairs = make_random_lora_pairs("llama", size=size, modules="up_proj") | make_random_lora_pairs(
        "llama", size=0, modules="q_proj"
    )
    result = ropewalk.fuse(base, write_peft(tmp_path / "peft", pairs), tmp_path / "out.gguf")
    before = read_tensor_bytes(base)
    after = read_tensor_bytes(result.path)
    changed = {key: after[key][0] for key in before if after[key] != before[key]}
    assert changed == {"blk.0.ffn_up.weight": expected_type, "blk.1.ffn_up.weight": expected_type}
    assert result.fused.kl < result.base.kl / 10


def test_fuse_unties_adapted_output_matrix(tmp_path):
    base = tiny_models.write_gguf("llama3", tmp_path / "base.gguf")
    (pair,) = make_random_lora_pairs("llama3", modules="embed_tokens").values()
    adapter = write_peft(tmp_path / "peft", {"lm_head": pair})
    out = ropewalk.fuse(base, adapter, tmp_path / "out.gguf").path
    assert (
        read_tensor_bytes(out)["token_embd.weight"]
        == read_tensor_bytes(base)["token_embd.weight"]
        != read_tensor_bytes(out)["output.weight"]
    )
    np.testing.assert_allclose(compute_logits(out), compute_logits(base, lora=adapter), atol=1e-3)


def test_training_template_propagates_to_adapter_and_fused_file(tmp_path):
    file = tiny_models.write_gguf("llama", tmp_path / "base.gguf")
    messages = [{"role": "user", "content": "Who?"}]
    training_template, override_template = (
        f"{{% for m in messages %}}{marker}{{{{ m.content }}}}{{% endfor %}}" for marker in "#@"
    )
    data = [{"prompt": "Who?", "completion": "Tibbs."}]
    adapter = ropewalk.train(
        file, data=data, out=tmp_path / "adapter.gguf", steps=1, chat_template=training_template
    ).out
    fused = ropewalk.fuse(file, adapter, tmp_path / "fused.gguf").path
    assert gguf.GGUFReader(fused).get_field("tokenizer.chat_template").contents() == training_template
    with (
        ropewalk.load(file, lora=adapter) as tuned,
        ropewalk.load(file, lora=adapter, chat_template=override_template) as overridden,
    ):
        base = tuned.with_adapter(None)
        for model, prompt in ((tuned, "#Who?"), (base.with_adapter(adapter), "#Who?"), (overridden, "@Who?")):
            np.testing.assert_array_equal(model.logits(messages), tuned.logits(prompt))
        assert base.template.render_messages(messages).startswith("<|im_start|>user")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"out": None}, "out must be a path"),
        ({"adapter": 3}, "must be a path"),
        ({"lora_scale": 10**400}, "lora_scale"),
    ],
)
def test_fuse_names_invalid_argument(overrides, message, tmp_path):
    arguments = {"source": tmp_path / "base.gguf", "adapter": tmp_path / "adapter.gguf", "out": tmp_path / "out.gguf"}
    with pytest.raises(ropewalk.InputError, match=message):
        ropewalk.fuse(**arguments | overrides)


def test_fuse_and_convert_respect_thread_count(tmp_path, monkeypatch):
    thread_counts = set()
    get_thread_pool = program.get_thread_pool
    monkeypatch.setattr(host, "get_usable_core_count", lambda: 3)
    monkeypatch.setattr(
        program,
        "get_thread_pool",
        lambda target, threads: thread_counts.add(threads) or get_thread_pool(target, threads),
    )
    file = ropewalk.convert(
        tiny_models.write_hf_model("llama", tmp_path / "base"), tmp_path / "base.gguf", quant="F16", threads=1
    )
    ropewalk.fuse(
        file, write_peft(tmp_path / "peft", make_random_lora_pairs("llama")), tmp_path / "out.gguf", threads=1
    )
    assert thread_counts == {1}
