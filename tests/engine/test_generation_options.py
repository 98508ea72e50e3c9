"""Stop conditions, prompt log-probabilities, fill-in-the-middle and the reasoning budget."""

import json

import numpy as np
import pytest
from support import tiny_models

import ropewalk

MESSAGES = [{"role": "user", "content": "Hello"}]
TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}<think>"
ADDED_TOKENS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>", "</think>"]
PREFIX_ID, SUFFIX_ID, MIDDLE_ID, FILE_ID, END_THINK_ID = range(tiny_models.VOCAB_SIZE - 5, tiny_models.VOCAB_SIZE)
GREEDY = {"temperature": 0, "max_tokens": 12}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    token_types = tiny_models.build_gguf_metadata("qwen3")["tokenizer.ggml.token_type"]
    metadata = {
        "tokenizer.ggml.tokens": [*tiny_models.TOKENS[:-5], *ADDED_TOKENS],
        "tokenizer.ggml.token_type": [*token_types[:-5], 3, 4, 3, 4, 4],
        "tokenizer.ggml.merges": [" ".join(merge) for merge in tiny_models.MERGES[:-5]],
    }
    path = tiny_models.write_gguf("qwen3", tmp_path_factory.mktemp("options") / "tiny.gguf", metadata=metadata)
    with ropewalk.load(path, chat_template=TEMPLATE, ctx_size=2048) as model:
        yield model


def test_stop_token_id_ends_the_reply_even_with_ignore_eos(model):
    tokens = model.generate("abc", ignore_eos=True, **GREEDY).tokens
    reply = model.generate("abc", ignore_eos=True, stop_token_ids=[tokens[-1]], **GREEDY)
    assert reply.tokens == tokens[: tokens.index(tokens[-1])]
    assert (reply.finish_reason, reply.stop_reason) == ("stop", tokens[-1])


@pytest.mark.parametrize(("stop", "token_count"), [("<|fim_prefix|>", 1), ("<|fim_prefix|>" * 2, 2)])
def test_stop_string_matches_control_tokens(model, stop, token_count):
    reply = model.generate("abc", logit_bias={PREFIX_ID: 100}, stop=[stop], **GREEDY)
    assert (reply.text, len(reply.tokens), reply.finish_reason, reply.stop_reason) == ("", token_count, "stop", stop)
    unmatched = model.generate("abc", logit_bias={PREFIX_ID: 100}, stop=["<|fim_prefix|>x"], **GREEDY)
    assert (unmatched.text, unmatched.finish_reason, unmatched.stop_reason) == ("", "length", None)


@pytest.mark.parametrize("token_count", [1, 5, 65, 150])
@pytest.mark.parametrize("options", [{"max_tokens": 0}, {"max_tokens": 6}, {"max_tokens": 6, "regex": "[a-f]+"}])
def test_prompt_logprobs_match_logits_and_leave_the_reply_unchanged(model, token_count, options):
    prompt = np.random.default_rng(0).integers(10, 200, token_count).tolist()
    expected_reply = model.generate(prompt, seed=1, **options)
    chunks = list(model.generate(prompt, seed=1, prompt_logprobs=2, stream=True, **options))
    reply = ropewalk.Reply.join(chunks)
    assert (reply.tokens, reply.finish_reason) == (expected_reply.tokens, expected_reply.finish_reason)
    assert reply.prompt_tokens == prompt and all(chunk.prompt_logprobs is None for chunk in chunks[1:])

    logits = model.logits(prompt).astype(np.float64)
    logprobs = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    assert reply.prompt_logprobs[0] is None
    for row, token, entry in zip(logprobs[:-1], prompt[1:], reply.prompt_logprobs[1:], strict=True):
        assert (entry.token, entry.logprob) == (token, pytest.approx(row[token], abs=1e-4))
        assert [top_token for top_token, _ in entry.top] == np.argsort(-row, kind="stable")[:2].tolist()


def test_suffix_builds_a_fill_in_the_middle_prompt(model):
    def get_prompt(**options):
        return model.generate("a<|fim_suffix|>", max_tokens=0, prompt_logprobs=0, **options).prompt_tokens

    prefix_ids = model.tokenize("a<|fim_") + model.tokenize("suffix|>")
    expected = [PREFIX_ID, *prefix_ids, SUFFIX_ID, *model.tokenize("z"), MIDDLE_ID]
    assert model.info.fills_in_middle and get_prompt(suffix="z") == expected
    file_ids = [FILE_ID, *model.tokenize("f\nx"), FILE_ID, *model.tokenize("current\n")]
    assert get_prompt(suffix="z", context_files=[{"filename": "f", "text": "x"}]) == file_ids + expected


def test_suffix_requires_fill_in_the_middle_tokens(load_tiny):
    model = load_tiny("qwen3")
    assert not model.info.fills_in_middle
    with pytest.raises(ropewalk.InputError, match="fill-in-the-middle tokens"):
        model.generate("a", suffix="z")


@pytest.mark.parametrize("options", [{}, {"json_schema": {"type": "boolean"}}])
def test_reasoning_budget_closes_the_block(model, options):
    (letter_id,) = model.tokenize("q")
    options = options | {"logit_bias": {letter_id: 100}, "max_tokens": 20, "temperature": 0}
    assert model.chat(MESSAGES, **options).reasoning == "q" * 20
    reply = model.chat(MESSAGES, reasoning_budget=7, **options)
    assert (reply.reasoning, reply.usage.reasoning_tokens, reply.tokens[7]) == ("q" * 7, 7, END_THINK_ID)
    assert isinstance(json.loads(reply.text), bool) if "json_schema" in options else set(reply.text) == {"q"}
    assert reply == model.chat(MESSAGES, reasoning_budget=7, speculate=False, **options)


def test_prefill_continues_like_the_equivalent_raw_prompt(model):
    reply = model.chat([*MESSAGES, {"role": "assistant", "content": "It is"}], **GREEDY)
    assert reply.tokens == model.generate("user:Hello<|im_end|><think>\n\n</think>\n\nIt is", **GREEDY).tokens
