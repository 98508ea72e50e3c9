"""The Responses API as coding agents use it: tool types, reasoning items and stored responses."""

import logging

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from request_data import MESSAGES, SCHEMA
from support.scripted_replies import format_tool_call, script_sequence
from support.servers import serve_in_thread

from ropewalk.server.openai import response_store

FUNCTION = {"type": "function", "name": "first", "parameters": SCHEMA}
NAMESPACE = {"type": "namespace", "name": "crew", "description": "Crew records.", "tools": [FUNCTION]}
CUSTOM = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "regex", "definition": "[ab]\n[cd]"},
}
EVENT_ADAPTER = pydantic.TypeAdapter(ResponseStreamEvent)


def create_response(server, model="model", input="Hello", seed=1, **fields):
    """Return the final response of a stream, whose events must be valid."""
    stream = server.openai.responses.create(model=model, input=input, stream=True, extra_body={"seed": seed}, **fields)
    events = [EVENT_ADAPTER.validate_python(event.to_dict()) for event in stream]
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[-1].response.output
    return events[-1].response


def test_namespaced_call_round_trips_and_hosted_tools_are_logged(server, caplog):
    caplog.set_level(logging.INFO, "ropewalk")
    tools = [FUNCTION, NAMESPACE, {"type": "web_search"}]
    with script_sequence(format_tool_call("crew.first", n=2), "Done") as calls:
        (call,) = create_response(server, tools=tools).output
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "Two"}
        create_response(server, input=[*MESSAGES, call.to_dict(), result], tools=tools)
    assert (call.namespace, call.name, call.arguments) == ("crew", "first", '{"n": 2}')
    assert format_tool_call("crew.first", n=2) in calls[1].text and "Crew records." in calls[1].text
    assert "web_search" not in calls[0].text and "ignored=web_search" in caplog.text


def test_custom_tool_input_follows_its_grammar_and_round_trips(server):
    (call,) = create_response(server, tools=[FUNCTION, CUSTOM], tool_choice={"type": "custom", "name": "patch"}).output
    assert (call.type, call.name) == ("custom_tool_call", "patch") and call.input in ("a\nc", "a\nd", "b\nc", "b\nd")
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Applied"}
    with script_sequence("Done") as calls:
        create_response(server, input=[*MESSAGES, call.to_dict(), result], tools=[CUSTOM])
    assert call.input.replace("\n", "\\n") in calls[0].text and "Applied" in calls[0].text


@pytest.mark.parametrize(
    ("allowed_tool", "namespace"),
    [
        ({"type": "function", "name": "first"}, None),
        ({"type": "function", "name": "first", "namespace": "crew"}, "crew"),
        ({"type": "namespace", "name": "crew"}, "crew"),
    ],
)
def test_allowed_tools_restrict_calls(server, allowed_tool, namespace):
    tool_choice = {"type": "allowed_tools", "mode": "required", "tools": [allowed_tool, {"type": "web_search"}]}
    for seed in range(3):
        response = create_response(
            server, tools=[CUSTOM, FUNCTION, NAMESPACE], tool_choice=tool_choice, parallel_tool_calls=False, seed=seed
        )
        assert [(call.namespace, call.name) for call in response.output] == [(namespace, "first")]


@pytest.mark.parametrize("kept_field", ["content", "encrypted_content"])
def test_reasoning_item_is_accepted_as_history(server, kept_field):
    with script_sequence("Hmm</think>Yes", "</think>No") as calls:
        reasoning, message = create_response(server, "reasoner", include=["reasoning.encrypted_content"]).output
        item = {"type": "reasoning", "summary": [], kept_field: reasoning.to_dict()[kept_field]}
        foreign_item = {"type": "reasoning", "summary": [], "encrypted_content": "gAAAA"}
        create_response(server, "reasoner", [*MESSAGES, foreign_item, item, message.to_dict(), *MESSAGES])
    assert calls[1].prompt[1]["reasoning_content"] == "Hmm"


def test_previous_response_id_and_item_reference_equal_the_full_history(server):
    with script_sequence("One", "Two", "Three", "Three", "Three") as calls:
        first = create_response(server, instructions="Be brief")
        second = create_response(server, input="More", previous_response_id=first.id)
        server.openai.responses.delete(first.id)
        create_response(server, input="Again", previous_response_id=second.id)
        for last_item in (second.output[0].to_dict(), {"type": "item_reference", "id": second.output[0].id}):
            turns = [{"role": "assistant", "content": "One"}, {"role": "user", "content": "More"}, last_item]
            create_response(server, input=[*MESSAGES, *turns, {"role": "user", "content": "Again"}])
    assert calls[2].text == calls[3].text == calls[4].text and "Be brief" not in calls[1].text
    assert Response.model_validate(server.openai.responses.retrieve(second.id).to_dict()) == second
    token_count = server.openai.responses.input_tokens.count(
        model="model", input="Again", previous_response_id=second.id
    )
    assert token_count.input_tokens == len(calls[2].request.prompt.tokens)
    with pytest.raises(openai.NotFoundError):
        server.openai.responses.retrieve(first.id)


def test_store_is_bounded_and_optional(model_files, monkeypatch):
    monkeypatch.setattr(response_store, "_MAX_STORE_BYTES", 50_000)
    with serve_in_thread(model_files.model) as server:
        unstored = create_response(server, max_output_tokens=1, store=False)
        oversized = create_response(server, max_output_tokens=1, metadata={"note": "a" * 60_000})
        oldest, *_, newest = (create_response(server, max_output_tokens=1) for _ in range(20))
        assert (unstored.store, oversized.store, newest.store) == (False, False, True)
        create_response(server, max_output_tokens=1, previous_response_id=newest.id)
        for response in (unstored, oversized, oldest):
            with pytest.raises(openai.BadRequestError, match=r"previous response .* was not found"):
                create_response(server, previous_response_id=response.id)
