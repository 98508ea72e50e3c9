"""What the shared architecture tests do not cover of Gemma 4, and of Phi's choice between RoPE factors."""

import json

import numpy as np
import pytest
from support import chat_formats, tiny_vision
from support.architectures import LOGIT_ROWS, TOKENS, get_cases
from support.chat_formats import TOOLS, USER
from support.comparisons import assert_bitwise_equal
from support.engine_recorder import REPRODUCIBLE, make_prompt

import ropewalk
from ropewalk.engine.loader import ModelLoader
from ropewalk.models import open_checkpoint
from ropewalk.models.gemma4_template import LARGE_MODEL_TEMPLATE


def write_case(name, directory, **config_overrides):
    return get_cases()[name].write_hf_model(directory / name, **config_overrides)


def test_table_is_not_loaded_and_shared_layers_have_no_cache(tmp_path):
    loader = ModelLoader(write_case("gemma4-e2b", tmp_path), quant=None, threads=1, exact=True)
    sizes = {name: 4 * np.prod(tensor.shape) for name, tensor in loader.checkpoint.tensors.items()}
    assert loader.weights.nbytes == sum(sizes.values()) - sizes["per_layer_token_embd.weight"]
    decoder = loader.load_decoder()
    assert [layer.cache_spec.cache_index for layer in decoder.attention_layers] == [0, 1, 2, 1, 2]
    assert len(decoder.cache_specs) == 3


def test_context_shift_with_shared_kv_keeps_earlier_tokens_and_continues(tmp_path):
    with ropewalk.load(write_case("gemma4-e2b", tmp_path), ctx_size=64, exact=True, threads=1) as model:
        unshifted = model.generate(make_prompt(50), max_tokens=14, **REPRODUCIBLE)
        shifted = model.generate(make_prompt(50), max_tokens=60, context_shift=True, **REPRODUCIBLE)
    assert shifted.tokens[:14] == unshifted.tokens
    assert len(shifted.tokens) == 60
    assert shifted.usage.dropped_tokens > 0


def test_ollama_expert_scale_matches_transformers(tmp_path):
    metadata, tensors = tiny_vision.read_file(ropewalk.convert(write_case("gemma4-moe", tmp_path), tmp_path / "a.gguf"))
    assert "blk.0.ffn_gate_inp.scale" in tensors
    tensors = {name.replace("down_exps.scale", "gate_inp.per_expert_scale"): values for name, values in tensors.items()}
    with ropewalk.load(tiny_vision.write_file(tmp_path / "ollama.gguf", metadata, tensors), exact=True) as model:
        expected = get_cases()["gemma4-moe"].load_reference()["logits"]
        np.testing.assert_allclose(model.logits(TOKENS)[LOGIT_ROWS], expected, atol=2e-4)


def test_shared_layer_without_a_writer_is_rejected(tmp_path):
    with pytest.raises(ropewalk.ModelFileError, match="shared_kv_layers is 3, which leaves a layer without a KV cache"):
        ropewalk.load(write_case("gemma4-e2b", tmp_path, num_kv_shared_layers=3))


def test_suppressed_tokens_are_not_generated_after_conversion(tmp_path):
    directory = write_case("gemma4-unified", tmp_path)
    with ropewalk.load(directory, threads=1) as model:
        first_id, second_id = model.logits(TOKENS[:9])[-1].argsort()[::-1][:2].tolist()
    (directory / "generation_config.json").write_text(json.dumps({"suppress_tokens": [first_id]}))
    with ropewalk.load(ropewalk.convert(directory, tmp_path / "model.gguf"), threads=1) as model:
        for logit_bias in (None, {second_id: 0}):
            reply = model.generate(TOKENS[:9], max_tokens=1, temperature=0, ignore_eos=True, logit_bias=logit_bias)
            assert reply.tokens == [second_id]


@pytest.mark.parametrize(("name", "ending"), [("gemma4-e2b", ""), ("gemma4-moe", "<|channel>thought\n<channel|>")])
def test_default_template_depends_on_model_size(name, ending, tmp_path):
    template = chat_formats.make_template(open_checkpoint(write_case(name, tmp_path)).spec.default_template)
    assert template.render_messages([USER]).endswith(f"<|turn>user\n{USER['content']}<turn|>\n<|turn>model\n{ending}")


def test_default_template_supports_reasoning_and_tools():
    template = chat_formats.make_template(LARGE_MODEL_TEMPLATE)
    assert template.supports_reasoning
    assert "<|tool>declaration:run{" in template.render_messages([USER], TOOLS)
    chat_formats.assert_replies_round_trip(template)


def test_long_rope_uses_short_factors_within_original_context(tmp_path):
    case = get_cases()["phi4-mini"]
    scaling = case.config["rope_scaling"]
    short_only = case.write_hf_model(
        tmp_path / "short", rope_scaling=scaling | {"long_factor": scaling["short_factor"]}
    )
    with (
        ropewalk.load(write_case("phi4-mini", tmp_path), ctx_size=16, threads=1) as model,
        ropewalk.load(short_only, threads=1) as expected_model,
    ):
        assert_bitwise_equal(model.logits(TOKENS[:16]), expected_model.logits(TOKENS[:16]))
