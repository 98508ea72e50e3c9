"""Infinite or NaN logits raise an error wherever they would be used, and affect no other call."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType, quantize
from support import finetuning, tiny_bert, tiny_models

import ropewalk
from ropewalk import NonFiniteError
from ropewalk.tasks.perplexity import perplexity

PROMPT = [20, 30, 40, 50, 60] * 3  # repetitive, so that speculative decoding proposes draft tokens
NAN_TOKEN_ID = 77
TEMPLATE = {"tokenizer.chat_template": finetuning.TEMPLATE}
CALLS = {
    "greedy": lambda model: model.generate(PROMPT, max_tokens=3, temperature=0, speculate=False),
    "speculating": lambda model: model.generate(PROMPT, max_tokens=3, temperature=0),
    "top-k": lambda model: model.generate(PROMPT, max_tokens=3),
    "wide top-k": lambda model: model.generate(PROMPT, max_tokens=3, top_k=200),
    "nucleus": lambda model: model.generate(PROMPT, max_tokens=3, top_k=0),
    "penalized": lambda model: model.generate(PROMPT, max_tokens=3, repeat_penalty=1.2, logit_bias={9: -1}),
    "logprobs": lambda model: model.generate(PROMPT, max_tokens=3, logprobs=2),
    "grammar": lambda model: model.generate(PROMPT, max_tokens=3, regex="[a-z]+"),
    "grammar, no top-k": lambda model: model.generate(PROMPT, max_tokens=3, regex="[a-z]+", top_k=0),
    "stream": lambda model: list(model.chat([{"role": "user", "content": "Hello"}], max_tokens=3, stream=True)),
    "logits": lambda model: model.logits(PROMPT),
    "blocks": lambda model: list(model.logit_blocks(PROMPT)),
    "score": lambda model: model.score(PROMPT),
    "perplexity": lambda model: perplexity(model, "a rope " * 400),
}


def override_weight(name, tensor, value, row=0):
    values = tiny_models.build_gguf_tensors(name)[tensor].copy()
    values.reshape(len(values), -1)[row, 0] = value
    return {tensor: values}


def override_block_scale(name, tensor, value, row):
    blocks = quantize(tiny_models.build_gguf_tensors(name)[tensor], GGMLQuantizationType.Q8_0)
    blocks.view(np.float16)[row, 0] = value
    return {tensor: ("Q8_0", blocks)}


def find_non_raising_calls(calls, model):
    def runs_without_error(call):
        try:
            call(model)
        except NonFiniteError:
            return False
        return True

    return [name for name, call in calls.items() if runs_without_error(call)]


@pytest.mark.parametrize("tensor", ["output.weight", "blk.0.ffn_down.weight"])
def test_nan_scale_raises_in_every_call(tensor, load_tiny):
    model = load_tiny(
        "llama", "Q8_0", TEMPLATE, override_block_scale("llama", tensor, np.nan, tiny_models.TOKENS.index("q"))
    )
    assert find_non_raising_calls(CALLS, model) == []


@pytest.mark.parametrize("value", [np.inf, -np.inf])
def test_single_infinite_logit_is_not_sampled_or_returned(value, load_tiny):
    bias = np.zeros(tiny_models.VOCAB_SIZE)
    bias[tiny_models.TOKENS.index("q")] = value
    model = load_tiny("llama", "Q8_0", TEMPLATE, {"output.bias": bias})
    calls = CALLS if value > 0 else {name: CALLS[name] for name in ("logits", "blocks")}  # -inf is never sampled
    assert find_non_raising_calls(calls, model) == []


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_weight_propagates_through_every_layer(value, load_tiny):
    """Gemma has each op that clamps: softmax, GELU, rounding to int8 and float16, and logit soft-capping."""
    names = [name for name in tiny_models.build_gguf_tensors("gemma3") if name.startswith(("blk.3.", "output_"))]
    undetected = []
    for name in names:
        corrupted = (
            override_weight("gemma3", name, value) if "norm" in name else override_block_scale("gemma3", name, value, 0)
        )
        with load_tiny("gemma3", "Q8_0", tensors=corrupted) as model:
            undetected += find_non_raising_calls({name: CALLS["logits"]}, model)
    assert undetected == []


@pytest.mark.parametrize("name", ["llama", "gemma3-yarn"])
def test_nan_in_kv_cache_does_not_affect_later_calls(name, load_tiny):
    model = load_tiny(name, tensors=override_weight(name, "token_embd.weight", np.nan, NAN_TOKEN_ID))
    expected = load_tiny(name).logits(PROMPT)
    for corrupted in ([NAN_TOKEN_ID] * 300, [*PROMPT, NAN_TOKEN_ID], [*PROMPT[:5], *[NAN_TOKEN_ID] * 200]):
        with pytest.raises(NonFiniteError):
            model.generate(corrupted, max_tokens=1)
        assert model.generate(PROMPT, max_tokens=1, temperature=0).tokens == [expected[-1].argmax()]
        assert np.array_equal(model.logits(PROMPT), expected)


def test_nan_embedding_raises(tmp_path):
    path = tiny_bert.write_gguf(tmp_path / "bert.gguf")
    path.write_bytes(path.read_bytes()[:-4] + b"\xff" * 4)
    with ropewalk.load(path) as model, pytest.raises(NonFiniteError, match="embedding"):
        model.embed("a")


def test_training_reports_non_finite_weights_before_first_step(tmp_path):
    corrupted = override_block_scale("llama", "blk.0.ffn_down.weight", np.nan, 0)
    path = tiny_models.write_gguf("llama", tmp_path / "model.gguf", "Q8_0", TEMPLATE, corrupted)
    with pytest.raises(NonFiniteError, match="weights may be damaged"):
        ropewalk.train(path, data=finetuning.CHATS, out=tmp_path / "adapter.gguf", steps=1)
    assert list(tmp_path.iterdir()) == [path]
