"""The Anthropic API, through the official client, compared with the Python API."""

import base64

import anthropic
import pytest
from anthropic.types import Message
from request_data import END_THINK_TOKEN_ID, MESSAGES, SCHEMA, TOOLS, make_image_messages, make_png
from support.scripted_replies import format_tool_call, script_sequence
from support.servers import serve_in_thread

from ropewalk.server import output_collector

ANTHROPIC_TOOLS = [{"name": name, "input_schema": SCHEMA} for name in ("first", "second")]
SEEDED_OPTIONS = {"max_tokens": 12, "seed": 1}


def create_message(server, model="model", messages=MESSAGES, max_tokens=12, extra_body=None, **fields):
    """Return the message, after checking that its stream accumulates to the same one."""
    request = {"model": model, "messages": messages, "max_tokens": max_tokens, **fields}
    request["extra_body"] = {"seed": 1} | (extra_body or {})
    message = Message.model_validate(server.anthropic.messages.create(**request).to_dict())
    with server.anthropic.messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    exclude = {"id": True, "usage": True, "content": {"__all__": {"parsed_output"}}}
    assert streamed.model_dump(exclude=exclude, warnings=False) == message.model_dump(exclude=exclude)
    assert streamed.usage.output_tokens == message.usage.output_tokens
    assert count_prompt_tokens(streamed) == count_prompt_tokens(message) and streamed.usage.input_tokens == 1
    return message


def count_prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_message_matches_python_api_and_token_count(server, python_api):
    system = [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in ("Be", "kind")]
    expected = python_api.model.chat([{"role": "system", "content": "Be\n\nkind"}, *MESSAGES], **SEEDED_OPTIONS)
    message = create_message(server, system=system)
    assert (message.content[0].text, message.stop_reason) == (expected.text, "max_tokens")
    token_count = server.anthropic.messages.count_tokens(model="model", messages=MESSAGES, system=system).input_tokens
    assert count_prompt_tokens(message) == token_count == expected.usage.prompt_tokens


def test_stop_reasons_and_matched_sequence(server):
    with script_sequence(*["one two three"] * 4):
        stopped = create_message(server, max_tokens=50, stop_sequences=["four", " tw"])
        ended = create_message(server, max_tokens=50)
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("one", "stop_sequence", " tw")
    assert (ended.content[0].text, ended.stop_reason, ended.stop_sequence) == ("one two three", "end_turn", None)
    long_messages = [{"role": "user", "content": "~" * 2000}]
    full = create_message(server, messages=long_messages, max_tokens=500, extra_body={"ignore_eos": True})
    assert full.stop_reason == "model_context_window_exceeded"


def test_final_assistant_message_is_continued(server):
    with script_sequence(" Paris", " Paris") as calls:
        message = create_message(server, messages=[*MESSAGES, {"role": "assistant", "content": "The capital is"}])
    assert calls[0].text.endswith("The capital is") and message.content[0].text == " Paris"


def test_tool_use_round_trips_like_the_python_api(server, python_api):
    tool_choice = {"type": "tool", "name": "second"}
    message = create_message(server, max_tokens=200, tools=ANTHROPIC_TOOLS, tool_choice=tool_choice)
    (call,) = message.content
    assert (call.name, message.stop_reason) == ("second", "tool_use") and call.input["n"] in (1, 2, 3)

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "No such file", "is_error": True}
    history = [
        *MESSAGES,
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": [result, {"type": "text", "text": "Retry"}]},
    ]
    expected_history = [
        *MESSAGES,
        {"role": "assistant", "tool_calls": [{"function": {"name": "second", "arguments": call.input}}]},
        {"role": "tool", "content": "Error: No such file"},
        {"role": "user", "content": "Retry"},
    ]
    expected = python_api.model.chat(expected_history, tools=TOOLS, tool_choice="none", **SEEDED_OPTIONS)
    follow_up = create_message(server, messages=history, tools=ANTHROPIC_TOOLS, tool_choice={"type": "none"})
    assert (follow_up.content[0].text, count_prompt_tokens(follow_up)) == (expected.text, expected.usage.prompt_tokens)


def test_text_and_parallel_calls_are_separate_blocks(server):
    reply = f"Checking.\n{format_tool_call('first', n=1)}\n{format_tool_call('second', n=2)}"
    hosted_tool = {"type": "web_search_20250305", "name": "web_search"}
    with script_sequence(reply, reply) as calls:
        text, *tool_uses = create_message(server, max_tokens=300, tools=[*ANTHROPIC_TOOLS, hosted_tool]).content
    assert text.text.strip() == "Checking." and "web_search" not in calls[0].text
    assert [(block.name, block.input) for block in tool_uses] == [("first", {"n": 1}), ("second", {"n": 2})]


def test_truncated_tool_call_has_an_object_as_input(server, python_api):
    reply = format_tool_call("first", n=1)
    max_tokens = len(python_api.model.tokenize(reply[: reply.index('": 1')]))
    with script_sequence(reply):
        message = server.anthropic.messages.create(
            model="model", messages=MESSAGES, tools=ANTHROPIC_TOOLS, max_tokens=max_tokens
        )
    assert (message.stop_reason, message.content[0].input) == ("max_tokens", {})


def test_thinking_is_off_by_default_and_has_a_budget(server, python_api):
    assert [block.type for block in create_message(server, "reasoner").content] == ["text"]
    assert [block.type for block in create_message(server, thinking={"type": "adaptive"}).content] == ["text"]
    expected = python_api.reasoner.chat(
        MESSAGES, max_tokens=30, seed=1, reasoning_budget=5, logit_bias={END_THINK_TOKEN_ID: -9}
    )
    thinking = {"type": "enabled", "budget_tokens": 5}
    extra_body = {"logit_bias": {END_THINK_TOKEN_ID: -9}}
    message = create_message(server, "reasoner", max_tokens=30, thinking=thinking, extra_body=extra_body)
    assert (message.content[0].thinking, message.content[1].text) == (expected.reasoning, expected.text)

    with script_sequence("Yes") as calls:
        history = [*MESSAGES, {"role": "assistant", "content": message.content}, *MESSAGES]
        server.anthropic.messages.create(model="reasoner", messages=history, max_tokens=9)
    assert calls[0].prompt[1]["reasoning_content"] == expected.reasoning


def test_output_format_is_enforced(server):
    message = create_message(server, max_tokens=99, output_config={"format": {"type": "json_schema", "schema": SCHEMA}})
    assert "".join(message.content[0].text.split()) in ('{"n":1}', '{"n":2}', '{"n":3}')


def test_images_are_accepted_in_messages_and_tool_results(server, python_api):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(make_png()).decode()}
    image = {"type": "image", "source": source}
    expected = python_api.vlm.chat(make_image_messages(make_png()), **SEEDED_OPTIONS)
    message = create_message(server, "vlm", [{"role": "user", "content": [image, {"type": "text", "text": "What?"}]}])
    assert message.content[0].text == expected.text
    history = [
        *MESSAGES,
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "first", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [image]}]},
    ]
    assert create_message(server, "vlm", history).usage.image_sizes == [[*expected.image_sizes[0]]]


def test_text_documents_are_read_and_pdfs_are_rejected(server):
    document = {
        "type": "document",
        "title": "Log",
        "source": {"type": "text", "media_type": "text/plain", "data": "Fog"},
    }
    with script_sequence("Yes", "Yes") as calls:
        create_message(server, messages=[{"role": "user", "content": [document]}])
    assert "Log\n\nFog" in calls[0].text
    pdf = document | {"source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}
    with pytest.raises(anthropic.BadRequestError, match="For a PDF, send its text"):
        create_message(server, messages=[{"role": "user", "content": [pdf]}])


def test_errors_have_anthropics_format(server):
    with pytest.raises(anthropic.NotFoundError) as error_info:
        create_message(server, "absent")
    assert error_info.value.body["type"] == "error" and error_info.value.body["error"]["type"] == "not_found_error"
    long_messages = [{"role": "user", "content": "~" * 3000}]
    token_count = server.anthropic.messages.count_tokens(model="model", messages=long_messages).input_tokens
    with pytest.raises(anthropic.BadRequestError, match=f"prompt is too long: {token_count} tokens > 2048 maximum"):
        create_message(server, messages=long_messages)


def test_api_key_is_accepted_in_either_header(model_files):
    with serve_in_thread(model_files.model, api_key="sesame") as server:
        assert [model.display_name for model in server.anthropic.models.list()] == ["model"]
        body = {"model": "model", "messages": MESSAGES, "max_tokens": 1}
        for headers, status in (({"x-api-key": "sesame"}, 200), ({"Authorization": "Bearer sesame"}, 200), ({}, 401)):
            assert server.http.post("/v1/messages", json=body, headers=headers).status_code == status
        rejected = server.http.post("/v1/messages", json=body, headers={"x-api-key": "sesam"})
        assert rejected.json()["error"]["type"] == "authentication_error"


@pytest.mark.parametrize(
    ("path", "heartbeat"),
    [
        ("/v1/messages", "event: ping"),
        ("/v1/responses", '"sequence_number":2,"response"'),
        ("/v1/chat/completions", ": heartbeat"),
    ],
)
def test_stream_sends_heartbeats_during_prefill(server, monkeypatch, path, heartbeat):
    monkeypatch.setattr(output_collector, "_HEARTBEAT_SECONDS", 0.001)
    messages = [{"role": "user", "content": "~" * 1900}]
    body = {"model": "model", "messages": messages, "input": messages, "max_tokens": 1, "cache_prompt": False}
    assert heartbeat in server.http.post(path, json=body | {"stream": True}).text
