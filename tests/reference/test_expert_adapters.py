"""Adapters for routed experts: PEFT's in ropewalk, and ropewalk's in llama.cpp."""

import numpy as np
import pytest
from support.architectures import TOKENS, get_cases
from support.comparisons import compute_mean_kl
from support.real_models import compute_llama_cpp_logits, compute_logits, load_llama_cpp

import ropewalk
from ropewalk.formats.lora import open_adapter, write_adapter
from ropewalk.models import open_checkpoint

pytestmark = pytest.mark.reference


@pytest.mark.parametrize("name", ["granite-moe", "qwen3-moe", "gpt-oss"])
def test_expert_adapter_matches_peft_and_llama_cpp(name, tmp_path):
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    base = get_cases()[name].write_hf_model(tmp_path / "base", **get_cases()[name].llama_cpp_overrides)
    parameters = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(
        r=3, lora_alpha=6, target_modules=[], target_parameters=parameters, init_lora_weights=False
    )
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), config).eval()
    model.save_pretrained(tmp_path / "peft")
    with torch.no_grad():
        expected = model(torch.tensor([TOKENS[:40]])).logits[0].numpy()
    np.testing.assert_allclose(compute_logits(base, lora=tmp_path / "peft"), expected, atol=1e-3)
    assert compute_mean_kl(expected, compute_logits(base)) > 0.01

    converted = open_checkpoint(ropewalk.convert(base, tmp_path / "base.gguf"))
    pairs = {key: pair[:2] for key, pair in open_adapter(tmp_path / "peft", open_checkpoint(base)).items()}
    write_adapter(tmp_path / "lora.gguf", converted, pairs, 6)
    llama_cpp_model = load_llama_cpp(converted.path, lora_path=str(tmp_path / "lora.gguf"))
    assert compute_mean_kl(expected, compute_llama_cpp_logits(llama_cpp_model)) < get_cases()[name].max_llama_cpp_kl * 5
