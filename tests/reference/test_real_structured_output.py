"""Schemas and tools on real weights and vocabularies. ROPEWALK_TEST_GEMMA names a Gemma 3 GGUF file."""

import json
import os
import re

import jsonschema
import pytest

import ropewalk

pytestmark = pytest.mark.reference

CITY_SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "population": {"type": "integer"},
        "área": {"type": "number"},
        "sights": {"type": "array", "items": {"type": "string", "maxLength": 30}, "maxItems": 2},
    },
    "required": ["name", "population", "área", "sights"],
}
ADD_PARAMETERS = {
    "type": "object",
    "properties": {"a": {"type": "number"}, "b": {"type": "number"}},
    "required": ["a", "b"],
}
ADD_TOOL = {
    "type": "function",
    "function": {"name": "add", "description": "Adds two numbers", "parameters": ADD_PARAMETERS},
}


@pytest.fixture(scope="module", params=["HuggingFaceTB/SmolLM2-135M-Instruct", os.environ.get("ROPEWALK_TEST_GEMMA")])
def model(request):
    if request.param is None:
        pytest.skip("ROPEWALK_TEST_GEMMA is not set")
    with ropewalk.load(request.param) as model:
        yield model


def make_user_messages(content):
    return [{"role": "user", "content": content}]


@pytest.mark.parametrize("temperature", [0, 1.5])
def test_json_schema_output_is_valid_and_independent_of_speculation(model, temperature):
    options = {"json_schema": CITY_SCHEMA, "temperature": temperature, "seed": 1, "max_tokens": 400}
    reply = model.chat(make_user_messages("Describe Paris in JSON."), **options)
    jsonschema.validate(json.loads(reply.text), CITY_SCHEMA)
    assert (reply.finish_reason, list(json.loads(reply.text))) == ("stop", CITY_SCHEMA["required"])
    assert model.chat(make_user_messages("Describe Paris in JSON."), speculate=False, **options) == reply


def test_regex_constraint_preserves_model_preference(model):
    assert model.generate("The capital of France is", regex=" (Rome|Paris|Oslo)", temperature=0).text == " Paris"
    assert re.fullmatch("[😀-😏]{2}日本", model.generate("Hi", regex="[😀-😏]{2}日本", seed=0).text)


def test_tool_call_uses_question_arguments_and_result_is_rendered(model):
    messages = make_user_messages("What is 2.5 plus 40?")
    reply = model.chat(messages, tools=[ADD_TOOL], tool_choice=ADD_TOOL, temperature=0)
    (call,) = reply.tool_calls
    assert (reply.finish_reason, json.loads(call["function"]["arguments"])) == ("tool_calls", {"a": 2.5, "b": 40})

    messages += reply.message, {"role": "tool", "tool_call_id": call["id"], "content": "The sum is 7391."}
    answer = model.chat(messages, tools=[ADD_TOOL], tool_choice="none", regex=r"The sum is \d{4}", temperature=0)
    assert answer.text == "The sum is 7391"
    assert answer.usage.cached_tokens >= reply.usage.prompt_tokens
