"""Adapters for routed experts: training, files, PEFT's layouts and fusing."""

import numpy as np
import pytest
from support import finetuning, tiny_models
from support.adapters import write_peft
from support.architectures import TOKENS, get_cases
from support.comparisons import assert_bitwise_equal
from support.stored_matrices import draw_normal

import ropewalk
from ropewalk.formats.lora import open_adapter
from ropewalk.models import open_checkpoint

OPTIONS = {"data": finetuning.CHATS, "chat_template": finetuning.TEMPLATE, "learning_rate": 3e-3, "exact": True}


def compute_logits(source, tokens=TOKENS[:30], **options):
    with ropewalk.load(source, exact=True, **options) as model:
        return model.logits(tokens)


def get_adapted_matrices(adapter_path, base):
    return {name.split(".")[2] for name in open_adapter(adapter_path, open_checkpoint(base))}


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    return get_cases()["granite-moe"].write_hf_model(tmp_path_factory.mktemp("granite"))


def test_default_targets_have_the_shared_expert_but_no_routed_expert(granite, tmp_path):
    result = ropewalk.train(granite, out=tmp_path / "adapter.gguf", steps=1, **OPTIONS)
    expected = {"attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp"}
    assert get_adapted_matrices(result.out, granite) == expected


def test_expert_adapter_trains_continues_and_fuses(granite, tmp_path):
    result = ropewalk.train(granite, out=tmp_path / "first.gguf", targets="experts", rank=3, steps=6, **OPTIONS)
    assert result.losses[-1] < 0.95 * result.losses[0]
    assert get_adapted_matrices(result.out, granite) == {"ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"}
    continued = ropewalk.train(granite, out=tmp_path / "second.gguf", lora=result.out, steps=1, **OPTIONS)
    assert continued.losses[0] < result.losses[-1]

    adapted = compute_logits(granite, lora=result.out)
    assert abs(adapted - compute_logits(granite)).max() > 0.05
    assert_bitwise_equal(compute_logits(granite, TOKENS[:2], lora=result.out), adapted[:2])
    fused = ropewalk.fuse(granite, result.out, tmp_path / "fused.gguf")
    np.testing.assert_allclose(compute_logits(fused.path), adapted, atol=1e-4)


def test_targets_without_a_matrix_are_rejected(tmp_path):
    qwen = get_cases()["qwen3-moe"].write_hf_model(tmp_path / "qwen")
    with pytest.raises(ropewalk.InputError, match=r"targets=gate,up selects no matrix.*the target experts"):
        ropewalk.train(qwen, out=tmp_path / "adapter.gguf", targets="gate,up", **OPTIONS)
    llama = tiny_models.write_hf_model("llama", tmp_path / "llama")
    with pytest.raises(ropewalk.InputError, match="llama is not a mixture of experts"):
        ropewalk.train(llama, out=tmp_path / "adapter.gguf", targets="text,experts", **OPTIONS)


def test_peft_adapter_with_a_module_per_expert_matches_merged_weights(tmp_path):
    case = get_cases()["qwen3-moe"]
    weights = case.build_weights()
    pairs = {}
    for index, name in enumerate(name for name in weights if ".experts." in name):
        output_size, input_size = weights[name].shape
        a, b = np.roll(draw_normal(4, input_size), index) / 10, np.roll(draw_normal(output_size, 4), index) / 10
        pairs[name.removesuffix(".weight")] = a, b
        weights[name] += 2 * b @ a
    actual = compute_logits(case.write_hf_model(tmp_path / "base"), lora=write_peft(tmp_path / "peft", pairs))
    np.testing.assert_allclose(actual, compute_logits(case.write_hf_model(tmp_path / "merged", weights)), atol=1e-4)
