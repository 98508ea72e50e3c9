"""Generation under a JSON schema, a regular expression, a grammar or tool definitions."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
from support import tiny_models

import ropewalk

SCHEMA = {
    "type": "object",
    "properties": {
        "the answer": {"type": "string", "maxLength": 6},
        "counts": {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 99}, "maxItems": 3},
    },
    "required": ["the answer", "counts"],
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("first", "second")]
MESSAGES = [{"role": "user", "content": "Hello"}]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}"
    "{% if enable_thinking is false %}<think></think>{% endif %}"
)
END_THINK = tiny_models.VOCAB_SIZE - 1
ONE_CALL = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "think": False}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    metadata = {
        "tokenizer.ggml.tokens": [*tiny_models.TOKENS[:-1], "</think>"],
        "tokenizer.ggml.token_type": [*tiny_models.build_gguf_metadata("qwen3")["tokenizer.ggml.token_type"][:-1], 4],
        "tokenizer.ggml.merges": [" ".join(merge) for merge in tiny_models.MERGES[:-1]],
    }
    path = tiny_models.write_gguf("qwen3", tmp_path_factory.mktemp("constrained") / "tiny.gguf", metadata=metadata)
    with ropewalk.load(path, chat_template=TEMPLATE, ctx_size=2048) as model:
        yield model


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {}, {"top_k": 0, "logprobs": 2}, {"repeat_penalty": 1.3}])
def test_schema_output_is_valid_and_independent_of_batch_and_drafts(model, sampling):
    def generate_record(seed, **options):
        return model.generate(f"Record {seed}", json_schema=SCHEMA, seed=seed, **sampling, **options)

    serial_replies = [generate_record(seed, speculate=False) for seed in range(4)]
    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(generate_record, range(4))) == serial_replies
    for reply in serial_replies:
        jsonschema.validate(json.loads(reply.text), SCHEMA)
        assert (reply.finish_reason, list(json.loads(reply.text))) == ("stop", SCHEMA["required"])


def test_grammar_completed_at_max_tokens_finishes_with_stop(model):
    assert [model.generate("a", regex="[qz]{3}", max_tokens=max_tokens).finish_reason for max_tokens in (2, 3)] == [
        "length",
        "stop",
    ]


def test_tool_calls_stream_deterministically_with_unique_ids(model):
    reply = model.chat(MESSAGES, seed=1, **ONE_CALL)
    (call,) = reply.tool_calls
    jsonschema.validate(json.loads(call["function"]["arguments"]), SCHEMA)
    assert (reply.finish_reason, reply.message) == (
        "tool_calls",
        {"role": "assistant", "content": "", "tool_calls": [call]},
    )

    chunks = list(model.chat(MESSAGES, seed=1, stream=True, **ONE_CALL))
    assert ropewalk.Reply.join(chunks) == reply and sum(bool(chunk.tool_calls) for chunk in chunks) > 5

    follow_up = [*MESSAGES, reply.message, {"role": "tool", "tool_call_id": call["id"], "content": "Done"}]
    other_replies = model.chat(follow_up, seed=1, **ONE_CALL), model.chat(MESSAGES, seed=2, **ONE_CALL)
    assert len({output.tool_calls[0]["id"] for output in (reply, *other_replies)}) == 3


def test_truncated_tool_call_keeps_partial_arguments(model):
    complete = model.chat(MESSAGES, seed=1, **ONE_CALL)
    early, late = (
        model.chat(MESSAGES, seed=1, max_tokens=max_tokens, **ONE_CALL)
        for max_tokens in (14, len(complete.tokens) - 18)
    )
    assert (early.text, early.tool_calls, early.finish_reason) == (model.detokenize(early.tokens), [], "length")
    arguments = late.tool_calls[0]["function"]["arguments"]
    assert late.finish_reason == "length" and arguments and model.detokenize(late.tokens).endswith(arguments)


def test_schema_applies_after_reasoning(model):
    reply = model.chat(MESSAGES, json_schema=SCHEMA, seed=0, top_k=0, logit_bias={END_THINK: 5})
    jsonschema.validate(json.loads(reply.text), SCHEMA)
    assert reply.reasoning == model.detokenize(reply.tokens[: reply.tokens.index(END_THINK)]).strip() != ""
    assert model.info.thinks and reply.message["reasoning_content"] == reply.reasoning

    truncated = model.chat(
        MESSAGES, json_schema=SCHEMA, max_tokens=5, seed=0, logit_bias={END_THINK: -100, tiny_models.EOS: 100}
    )
    assert (truncated.text, truncated.reasoning, truncated.finish_reason) == (
        "",
        model.detokenize(truncated.tokens).lstrip(),
        "length",
    )


def test_grammar_failure_does_not_affect_other_requests(model):
    expected = model.generate("a", json_schema=SCHEMA, seed=0)
    stream = model.generate("a", json_schema=SCHEMA, seed=0, stream=True)
    first_chunk = next(stream)
    with pytest.raises(ropewalk.InputError, match="grammar cannot be enforced"):
        model.generate("a", grammar="start: /[qz]/ /[qz]/ never\nnever: never")
    assert ropewalk.Reply.join([first_chunk, *stream]) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [({"tools": TOOLS}, "only chat"), ({"json_mode": "yes"}, "True or False"), ({"json_schema": {"not": True}}, "not")],
)
def test_invalid_options_raise_before_stream_is_read(model, options, message):
    with pytest.raises(ropewalk.InputError, match=message):
        model.generate("a", stream=True, **options)
