"""The outputs of Model's public methods, and their errors for invalid arguments."""

import numpy as np
import pytest
from support import tiny_models
from support.comparisons import log_softmax
from support.engine_recorder import REPRODUCIBLE, make_prompt

from ropewalk import ContextLengthError, InputError

MESSAGES = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def model(load_tiny):
    return load_tiny("qwen2")


def test_greedy_generation_selects_argmax(model):
    reply = model.generate("The sun", max_tokens=20, temperature=0, ignore_eos=True)
    tokens = model.tokenize("The sun")
    assert reply.tokens == model.logits(tokens + reply.tokens)[len(tokens) - 1 : -1].argmax(axis=1).tolist()
    assert (reply.text, reply.finish_reason, reply.logprobs) == (model.detokenize(reply.tokens), "length", None)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(tokens), 20)


@pytest.mark.parametrize(
    "options", [{}, {"top_k": 0}, {"temperature": 0, "repeat_penalty": 1.5, "presence_penalty": 1}]
)
def test_logprobs_option_does_not_change_tokens(options, model):
    without_logprobs, with_logprobs = (
        model.generate("Hi", max_tokens=80, **options, **REPRODUCIBLE | {"logprobs": count}) for count in (None, 3)
    )
    assert without_logprobs.tokens == with_logprobs.tokens == [logprob.token for logprob in with_logprobs.logprobs]


@pytest.mark.parametrize("length", [1, 2, 65, 600])
def test_score_matches_log_softmax_of_logits(length, model):
    tokens = make_prompt(length)
    expected = log_softmax(model.logits(tokens))[range(length - 1), tokens[1:]]
    np.testing.assert_allclose(model.score(tokens), expected.astype(np.float32), atol=1e-5, strict=True)


def test_chat_matches_generate_on_rendered_messages(load_tiny):
    model = load_tiny("qwen2", chat_template="{{ messages[0].content }}{{ '!' if add_generation_prompt }}")
    assert model.chat(MESSAGES, max_tokens=9, **REPRODUCIBLE) == model.generate("Hello!", max_tokens=9, **REPRODUCIBLE)
    np.testing.assert_array_equal(model.logits(MESSAGES), model.logits("Hello!"))


def test_generation_ends_before_first_stop_string(model):
    full_text = model.generate("Hi", max_tokens=200, **REPRODUCIBLE).text
    stop = next(
        full_text[index : index + 3] for index in range(20, len(full_text)) if full_text[index : index + 3].isascii()
    )
    for stop_option in (stop, ["never said", stop]):
        reply = model.generate("Hi", max_tokens=200, stop=stop_option, **REPRODUCIBLE)
        assert (reply.text, reply.finish_reason) == (full_text[: full_text.index(stop)], "stop")
    assert model.generate("Hi", max_tokens=200, stop=full_text[-3:] + "never said", **REPRODUCIBLE).text == full_text


@pytest.mark.parametrize("end_token", ["<|endoftext|>", "<|im_end|>"])
def test_end_token_stops_generation_unless_ignored(end_token, load_tiny):
    bias = 100 * np.eye(tiny_models.VOCAB_SIZE)[tiny_models.TOKENS.index(end_token)]
    model = load_tiny("qwen2", tensors={"output.bias": bias})
    reply = model.generate("Hi", max_tokens=3)
    assert (reply.text, reply.tokens, reply.finish_reason) == ("", [], "stop")
    assert model.generate("Hi", max_tokens=3, ignore_eos=True).tokens == [tiny_models.TOKENS.index(end_token)] * 3


def test_padding_token_has_no_text(load_tiny):
    tensors = tiny_models.build_gguf_tensors("qwen2")
    padded = {name: np.resize(tensors[name], (320, 72)) for name in ("token_embd.weight", "output.weight")}
    model = load_tiny("qwen2", tensors=padded | {"output.bias": 100 * np.eye(320)[310]})
    reply = model.generate("Hi", max_tokens=2)
    assert (reply.tokens, reply.text, model.detokenize(reply.tokens)) == ([310, 310], "", "")


@pytest.mark.parametrize(("length", "max_tokens", "expected"), [(5, 0, 0), (5, None, 35), (39, 9, 1), (40, 9, 0)])
def test_generation_ends_at_max_tokens_or_context_length(length, max_tokens, expected, load_tiny):
    reply = load_tiny("qwen2", ctx_size=40).generate(make_prompt(length), max_tokens=max_tokens, **REPRODUCIBLE)
    assert (len(reply.tokens), reply.finish_reason) == (expected, "length")


@pytest.mark.parametrize(("ctx_size", "context_length"), [(None, 1024), (1, 1), (1500, 1500)])
def test_overlong_prompt_error_names_both_lengths(ctx_size, context_length, load_tiny):
    model = load_tiny("qwen2", ctx_size=ctx_size)
    assert model.logits(make_prompt(context_length)).shape == (context_length, tiny_models.VOCAB_SIZE)
    for call in (model.logits, model.score, model.generate, lambda tokens: model.generate(tokens, stream=True)):
        with pytest.raises(ContextLengthError, match=rf"has {context_length + 1} tokens.* holds {context_length}\."):
            call(make_prompt(context_length + 1))


@pytest.mark.parametrize("token", [-1, tiny_models.VOCAB_SIZE, 2**32 + 5, 1.0, True, "a", None, [1]])
def test_invalid_token_id_error_names_value(token, model):
    for call in (model.logits, model.score, model.generate, model.detokenize):
        with pytest.raises(InputError) as raised:
            call([5, token])
        assert str(raised.value) == f"{token!r} is not a token id: expected an integer from 0 to 300."


@pytest.mark.parametrize("prompt", ["", [], None, 5, b"bytes", np.array(5), np.ones((2, 2), int), {5, 6}], ids=repr)
def test_generate_rejects_invalid_prompt(prompt, model):
    with pytest.raises(InputError):
        model.generate(prompt, max_tokens=1)


@pytest.mark.parametrize("options", [{"max_tokens": -1}, {"max_tokens": 1.5}, {"top_p": 2}, {"stop": 5}, {"beams": 2}])
def test_invalid_option_raises_before_stream_is_read(options, model):
    with pytest.raises(InputError, match=next(iter(options))):
        model.generate("Hi", stream=True, **options)
