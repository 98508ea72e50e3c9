"""PEFT's adapters in ropewalk, and ropewalk's files in llama.cpp. Run with -s to print the measurements."""

import numpy as np
import pytest
from support import tiny_models
from support.adapters import make_random_lora_pairs, write_peft
from support.comparisons import compute_mean_kl
from support.real_models import SMOLLM, TEXTS, TOKENS, compute_llama_cpp_logits, compute_logits, load_llama_cpp

import ropewalk
from ropewalk.formats.lora import open_adapter, write_adapter
from ropewalk.models import open_checkpoint

pytestmark = pytest.mark.reference


@pytest.mark.parametrize("rslora", [False, True])
@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_peft_adapter_logits_match_peft(tmp_path, name, rslora):
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    base = tiny_models.write_hf_model(name, tmp_path / "base")
    config = peft.LoraConfig(
        r=4,
        lora_alpha=2,
        target_modules=r".*(_proj|lm_head)",
        rank_pattern={"k_proj": 2},
        alpha_pattern={"layers.1.mlp.up_proj": 5},
        use_rslora=rslora,
        init_lora_weights=False,
    )
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), config).eval()
    model.save_pretrained(tmp_path / "peft")
    with torch.no_grad():
        expected = model(torch.tensor([TOKENS])).logits[0].numpy()
    np.testing.assert_allclose(compute_logits(base, lora=tmp_path / "peft"), expected, atol=1e-3)
    assert compute_mean_kl(expected, compute_logits(base)) > 0.01


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3"])
def test_llama_cpp_applies_exported_adapter(tmp_path, name):
    directory = tiny_models.write_hf_model(name, tmp_path / "model")
    base = open_checkpoint(ropewalk.convert(directory, tmp_path / "base.gguf"))
    adapter = write_peft(tmp_path / "peft", make_random_lora_pairs(name))
    write_adapter(tmp_path / "lora.gguf", base, {key: pair[:2] for key, pair in open_adapter(adapter, base).items()}, 8)
    fused = ropewalk.fuse(directory, tmp_path / "lora.gguf", tmp_path / "fused.gguf").path
    expected = compute_logits(directory, lora=adapter)
    for llama_cpp_model in (load_llama_cpp(base.path, lora_path=str(tmp_path / "lora.gguf")), load_llama_cpp(fused)):
        assert compute_mean_kl(expected, compute_llama_cpp_logits(llama_cpp_model)) < 1e-4
    assert compute_mean_kl(expected, compute_logits(directory)) > 0.1


def test_converted_smollm_matches_source_and_llama_cpp(tmp_path):
    out = ropewalk.convert(SMOLLM, tmp_path / "smollm.gguf")
    text = "<|im_start|>" + "\n\n".join(TEXTS)
    with ropewalk.load(SMOLLM, exact=True) as model:
        tokens = model.tokenize(text)
        expected = model.logits(tokens)
    np.testing.assert_array_equal(compute_logits(out, text), expected)
    llama_cpp_model = load_llama_cpp(out)
    assert llama_cpp_model.tokenize(text.encode(), special=True) == tokens
    assert "<|im_start|>" in llama_cpp_model.metadata["tokenizer.chat_template"]
    kl = compute_mean_kl(expected, compute_llama_cpp_logits(llama_cpp_model, tokens))
    print(f"\nConverted SmolLM2 in llama.cpp: mean KL {kl:.2g}")
    assert kl < 1e-3
