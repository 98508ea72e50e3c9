"""The OpenAI API, through the official client, compared with the Python API."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from request_data import END_THINK_TOKEN_ID, MESSAGES, SCHEMA, TOOLS, make_image_messages, make_png

SEEDED_OPTIONS = {"max_tokens": 12, "seed": 1}
SHORT_REASONING_OPTIONS = {"max_tokens": 60, "seed": 2, "logit_bias": {END_THINK_TOKEN_ID: 3}}


class Record(pydantic.BaseModel):
    n: Literal[1, 2, 3]


def create_chat(server, model="model", messages=MESSAGES, **options):
    return server.openai.chat.completions.create(model=model, messages=messages, **options)


def test_model_list_includes_adapters(server):
    assert [model.id for model in server.openai.models.list()] == ["model", "reasoner", "embedder", "vlm", "tuned"]
    assert server.openai.models.retrieve("Tuned:latest").parent == "model"
    with pytest.raises(openai.NotFoundError, match="Did you mean model"):
        server.openai.models.retrieve("modle")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 1.7, "top_p": 0.6},
        {"presence_penalty": 2, "frequency_penalty": -2},
        {"logit_bias": {100: 8, 101: -100}},
        {"stop": ["e", "a", "t"]},
    ],
)
def test_chat_completion_matches_python_api_with_and_without_streaming(server, python_api, options):
    expected = python_api.model.chat(MESSAGES, **SEEDED_OPTIONS, **options)
    response = create_chat(server, **SEEDED_OPTIONS, **options)
    ChatCompletion.model_validate(response.to_dict())
    assert (response.choices[0].message.content, response.choices[0].finish_reason) == (
        expected.text,
        expected.finish_reason,
    )
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (
        expected.usage.prompt_tokens,
        len(expected.tokens),
    )

    role_chunk, *content_chunks, finish_chunk, usage_chunk = create_chat(
        server, stream=True, stream_options={"include_usage": True}, **SEEDED_OPTIONS, **options
    )
    for chunk in (role_chunk, *content_chunks, finish_chunk, usage_chunk):
        assert ChatCompletionChunk.model_validate(chunk.to_dict()).id == role_chunk.id
    assert role_chunk.choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content for chunk in content_chunks) == expected.text
    assert (finish_chunk.choices[0].finish_reason, finish_chunk.choices[0].delta.content) == (
        expected.finish_reason,
        None,
    )
    assert usage_chunk.choices == [] and usage_chunk.usage.total_tokens == response.usage.total_tokens
    assert usage_chunk.usage.prompt_tokens_details.cached_tokens == usage_chunk.usage.prompt_tokens - 1


def test_adapter_shares_its_base_model(server, python_api):
    tuned = create_chat(server, "tuned", **SEEDED_OPTIONS).choices[0].message.content
    assert (
        tuned
        == python_api.tuned.chat(MESSAGES, **SEEDED_OPTIONS).text
        != python_api.model.chat(MESSAGES, **SEEDED_OPTIONS).text
    )
    assert server.get_metric("ropewalk_models_loaded") == 4


def test_n_choices_increment_seed_and_count_prompt_once(server, python_api):
    expected = [python_api.model.chat(MESSAGES, max_tokens=6, seed=seed) for seed in (5, 6, 7)]
    response = create_chat(server, n=3, seed=5, max_completion_tokens=6)
    texts = [""] * 3
    for chunk in create_chat(server, n=3, seed=5, max_completion_tokens=6, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert [choice.message.content for choice in response.choices] == texts == [output.text for output in expected]
    assert response.usage.total_tokens == expected[0].usage.prompt_tokens + sum(
        len(output.tokens) for output in expected
    )


def test_logprobs_precede_temperature_and_decode_to_text(server, python_api):
    choice = create_chat(server, temperature=1.9, logprobs=True, top_logprobs=3, **SEEDED_OPTIONS).choices[0]
    logits = python_api.model.logits(MESSAGES)[-1].astype(np.float64)
    expected_top_logprobs = np.sort(logits - np.logaddexp.reduce(logits))[::-1][:3]
    np.testing.assert_allclose(
        [entry.logprob for entry in choice.logprobs.content[0].top_logprobs], expected_top_logprobs, atol=1e-4
    )
    assert (
        b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode(errors="replace")
        == choice.message.content
    )


def test_concurrent_requests_match_serial_text_and_logprobs(server):
    def request_choices(index):
        messages = [{"role": "user", "content": "word " * index}]
        return create_chat(server, messages=messages, logprobs=True, top_logprobs=2, max_tokens=40, seed=index).choices

    with ThreadPoolExecutor(8) as executor:
        assert list(executor.map(request_choices, range(8))) == [request_choices(index) for index in range(8)]


def test_response_format_is_enforced(server):
    parsed = server.openai.chat.completions.parse(model="model", messages=MESSAGES, response_format=Record, seed=1)
    assert parsed.choices[0].message.parsed.n in (1, 2, 3)
    assert server.openai.responses.parse(model="model", input="Hi", text_format=Record).output_parsed.n in (1, 2, 3)
    assert (
        create_chat(server, response_format={"type": "json_object"}, **SEEDED_OPTIONS)
        .choices[0]
        .message.content.startswith("{")
    )


def test_regex_and_grammar_are_enforced_and_guided_json_is_rejected(server):
    assert create_chat(server, extra_body={"regex": "yes|no", "grammar": ""}).choices[0].message.content in (
        "yes",
        "no",
    )
    grammar = {"model": "model", "prompt": "Hi", "grammar": 'root ::= "left" | "right"', "stream": False}
    assert server.http.post("/v1/completions", json=grammar).json()["choices"][0]["text"] in ("left", "right")
    assert server.http.post("/api/generate", json=grammar).json()["response"] in ("left", "right")
    rejected = server.http.post("/v1/completions", json={"model": "model", "prompt": "Hi", "guided_json": SCHEMA})
    assert rejected.status_code == 400 and "guided_json is not supported" in rejected.text


def test_tool_calls_stream_with_ids_and_round_trip(server, python_api):
    options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "seed": 3}
    expected = python_api.model.chat(MESSAGES, **options)
    choice = create_chat(server, **options).choices[0]
    assert [call.to_dict() for call in choice.message.tool_calls] == expected.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    with server.openai.chat.completions.stream(model="model", messages=MESSAGES, **options) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert (call.id, call.index, call.function.arguments) == (
        choice.message.tool_calls[0].id,
        0,
        expected.tool_calls[0]["function"]["arguments"],
    )

    result = {"role": "tool", "tool_call_id": call.id, "content": "Done"}
    follow_up = create_chat(
        server, messages=[*MESSAGES, choice.message, result], tools=TOOLS, tool_choice="none", **SEEDED_OPTIONS
    )
    expected_follow_up = python_api.model.chat(
        [*MESSAGES, expected.message, result], tools=TOOLS, tool_choice="none", **SEEDED_OPTIONS
    )
    assert follow_up.choices[0].message.content == expected_follow_up.text


def test_reasoning_is_separated_and_can_be_disabled(server, python_api):
    expected = python_api.reasoner.chat(MESSAGES, **SHORT_REASONING_OPTIONS)
    message = create_chat(server, "reasoner", **SHORT_REASONING_OPTIONS).choices[0].message
    assert expected.reasoning and expected.text
    assert (message.reasoning, message.reasoning_content, message.content) == (
        expected.reasoning,
        expected.reasoning,
        expected.text,
    )
    assert (
        "reasoning"
        not in create_chat(server, "reasoner", reasoning_effort="none", **SEEDED_OPTIONS).choices[0].message.to_dict()
    )
    reasoning_off = {"reasoning": {"effort": "none"}}
    assert (
        "reasoning"
        not in create_chat(server, "reasoner", extra_body=reasoning_off, **SEEDED_OPTIONS).choices[0].message.to_dict()
    )


def test_images_are_accepted_as_data_urls(server, python_api):
    url = f"data:image/png;base64,{base64.b64encode(make_png()).decode()}"
    expected = python_api.vlm.chat(make_image_messages(make_png()), **SEEDED_OPTIONS)
    parts = [{"type": "image_url", "image_url": {"url": url, "detail": "auto"}}, {"type": "text", "text": "What?"}]
    response = create_chat(server, "vlm", [{"role": "user", "content": parts}], **SEEDED_OPTIONS)
    sizes = [[*expected.image_sizes[0]]]
    assert (response.choices[0].message.content, response.usage.image_sizes) == (expected.text, sizes)
    parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "What?"}]
    arguments = {"input": [{"role": "user", "content": parts}], "max_output_tokens": 12, "extra_body": {"seed": 1}}
    response = server.openai.responses.create(model="vlm", **arguments)
    assert (response.output_text, response.usage.image_sizes) == (expected.text, sizes)


def test_completions_accept_text_and_token_ids_without_template(server, python_api):
    create = server.openai.completions.create
    expected = [python_api.model.generate(prompt, logprobs=2, **SEEDED_OPTIONS) for prompt in "ab"]
    for prompt in (["a", "b"], [python_api.model.tokenize("a"), python_api.model.tokenize("b")]):
        assert [choice.text for choice in create(model="model", prompt=prompt, **SEEDED_OPTIONS).choices] == [
            output.text for output in expected
        ]
    logprobs = (
        create(model="model", prompt=python_api.model.tokenize("a"), logprobs=2, **SEEDED_OPTIONS).choices[0].logprobs
    )
    assert logprobs.token_logprobs == [entry.logprob for entry in expected[0].logprobs]
    chunks = create(model="model", prompt="a", echo=True, stream=True, **SEEDED_OPTIONS)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "a" + expected[0].text


def test_responses_stream_events_match_complete_response(server, python_api):
    expected = python_api.reasoner.chat(
        [{"role": "system", "content": "Be kind"}, *MESSAGES], **SHORT_REASONING_OPTIONS
    )
    assert expected.reasoning and expected.text
    extra_body = {name: SHORT_REASONING_OPTIONS[name] for name in ("seed", "logit_bias")}
    arguments = {
        "model": "reasoner",
        "input": "Hello",
        "instructions": "Be kind",
        "max_output_tokens": 60,
        "extra_body": extra_body,
    }
    response = Response.model_validate(server.openai.responses.create(**arguments).to_dict())
    assert (response.output[0].content[0].text, response.output_text) == (expected.reasoning, expected.text)
    assert response.status == {"stop": "completed", "length": "incomplete"}[expected.finish_reason]
    assert (
        0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens == len(expected.tokens)
    )

    events = list(server.openai.responses.create(stream=True, **arguments))
    event_adapter = pydantic.TypeAdapter(ResponseStreamEvent)
    assert [event_adapter.validate_python(event.to_dict()).sequence_number for event in events] == list(
        range(len(events))
    )
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == expected.text
    assert (events[0].type, events[-1].response.output_text) == ("response.created", expected.text)


def test_responses_call_functions_and_accept_their_outputs(server, python_api):
    flat_tools = [{"type": "function", "name": name, "parameters": SCHEMA} for name in ("first", "second")]
    arguments = {"model": "model", "tools": flat_tools, "extra_body": {"seed": 1}}
    with server.openai.responses.stream(
        input="Hello", tool_choice={"type": "function", "name": "second"}, **arguments
    ) as stream:
        deltas = [event.delta for event in stream if event.type == "response.function_call_arguments.delta"]
        (call,) = stream.get_final_response().output
    assert (call.name, call.arguments) == ("second", "".join(deltas)) and json.loads(call.arguments)["n"] in (1, 2, 3)

    items = [*MESSAGES, call.to_dict(), {"type": "function_call_output", "call_id": call.call_id, "output": "Done"}]
    call_message = {"role": "assistant", "tool_calls": [{"function": {"name": "second", "arguments": call.arguments}}]}
    expected_follow_up = python_api.model.chat(
        [*MESSAGES, call_message, {"role": "tool", "content": "Done"}],
        tools=TOOLS,
        tool_choice="none",
        **SEEDED_OPTIONS,
    )
    follow_up = server.openai.responses.create(input=items, tool_choice="none", max_output_tokens=12, **arguments)
    assert follow_up.output_text == expected_follow_up.text


def test_embeddings_preserve_order_as_base64_or_floats(server, python_api):
    texts = [f"text {index}" for index in range(130)]
    expected = python_api.embedder.embed(texts)
    create = server.openai.embeddings.create
    base64_response = create(model="embedder", input=texts)
    np.testing.assert_array_equal([item.embedding for item in base64_response.data], expected)
    assert base64_response.usage.prompt_tokens == sum(len(python_api.embedder.tokenize(text)) for text in texts)
    float_response = create(model="embedder", input="a", dimensions=8, encoding_format="float")
    np.testing.assert_array_equal([float_response.data[0].embedding], python_api.embedder.embed("a", dimensions=8))
