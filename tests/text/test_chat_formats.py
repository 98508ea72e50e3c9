"""Reasoning and tool calls in each family's format, from the prompt through the grammar to the parsed message."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import chat_formats
from support.chat_formats import TOKENIZER, TOOLS, USER, make_template, replay_output
from support.format_templates import TEMPLATES as SOURCES

from ropewalk.models import ARCHITECTURES
from ropewalk.text import ChatTemplate
from ropewalk.text.parsers.output_parser import OutputParser
from ropewalk.text.parsers.tool_calls import HERMES_TOOL_PARSER, format_calls
from ropewalk.text.structured.params import StructuredOutputParams

TEMPLATES = {name: make_template(source) for name, source in SOURCES.items()}
ANALYSIS = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"


def replay_text(name, text, messages=(USER,), **options):
    return replay_output(TEMPLATES[name], messages, TOKENIZER.encode(text), **options)


def render_prompt(name, messages=(USER,), **options):
    return StructuredOutputParams(options).render_prompt(TEMPLATES[name], messages)


@pytest.mark.parametrize("name", TEMPLATES)
def test_training_targets_are_allowed_and_parse_back(name):
    assert TEMPLATES[name].supports_reasoning == (name not in ("python", "granite"))
    assert "You can call these tools" not in TEMPLATES[name].render_messages([USER], TOOLS)
    chat_formats.assert_replies_round_trip(TEMPLATES[name])


@pytest.mark.parametrize("architecture", ["qwen35", "gemma4", "gpt-oss"])
def test_builtin_template_uses_the_native_format(architecture):
    template = ChatTemplate(TOKENIZER, ARCHITECTURES[architecture])
    assert template.supports_reasoning and template.tool_parser is not HERMES_TOOL_PARSER
    chat_formats.assert_replies_round_trip(template)


TEXTS = st.text("ab \n\"'\\<>|/{}[](),:=é🦙", max_size=8)
KEYS = st.text("abc_", min_size=1, max_size=3)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-99, 99) | st.sampled_from([0.5, -1e-07]) | TEXTS,
    lambda children: st.lists(children, max_size=3) | st.dictionaries(KEYS, children, max_size=3),
    max_leaves=6,
)


@pytest.mark.parametrize("name", TEMPLATES)
@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(arguments=st.dictionaries(KEYS, VALUES, max_size=3), chunk_size=st.integers(1, 9))
def test_arguments_round_trip_at_any_chunk_size(name, arguments, chunk_size):
    properties = {key: {"type": "string"} if isinstance(value, str) else {} for key, value in arguments.items()}
    tools = [{"name": "f", "description": "", "parameters": {"type": "object", "properties": properties}}]
    parser = TEMPLATES[name].tool_parser
    text = format_calls(parser, [{"name": "f", "arguments": arguments}])
    assert replay_text(name, text, tools=tools, think=False)["calls"] == [("f", arguments)]

    output_format = StructuredOutputParams({"tools": tools}).build_output_format("none", parser)
    output_parser = OutputParser(output_format)
    chunks = [text[start : start + chunk_size] for start in range(0, len(text), chunk_size)]
    events = [event for chunk in chunks for event in output_parser.parse_chunk(chunk)] + output_parser.flush_buffer()
    assert events[0] == ("name", "f") and {kind for kind, _ in events[1:]} == {"arguments"}
    assert json.loads("".join(text for _, text in events[1:])) == arguments


@pytest.mark.parametrize("name", ["xml", "glm", "gemma", "python"])
def test_string_argument_streams_before_it_ends(name):
    parser = TEMPLATES[name].tool_parser
    text = format_calls(parser, [{"name": "run", "arguments": {"code": "first second"}}]).partition("second")[0]
    output_parser = OutputParser(StructuredOutputParams({"tools": TOOLS}).build_output_format("none", parser))
    assert "".join(text for _, text in output_parser.parse_chunk(text)[1:]) == '{"code": "first '


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("arguments", [{}, {"code": "", "count": 0.5}, {"code": "", "other": 1}])
def test_grammar_rejects_arguments_that_violate_the_schema(name, arguments):
    text = format_calls(TEMPLATES[name].tool_parser, [{"name": "run", "arguments": arguments}])
    with pytest.raises(AssertionError, match="rejected"):
        replay_text(name, text, tools=TOOLS, think=False)


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "number"}]}, "12", 12),
        ({"enum": ["1", "true"]}, "true", "true"),
        ({"$ref": "#/$defs/flag"}, "True", True),
        ({}, "NaN", "NaN"),
        ({}, '"quoted"', '"quoted"'),
    ],
)
def test_unquoted_value_takes_its_type_from_the_schema(schema, text, expected):
    parameters = {"type": "object", "properties": {"v": schema}, "$defs": {"flag": {"type": "boolean"}}}
    call = f"<tool_call>\n<function=f>\n<parameter=v>\n{text}\n</parameter>\n</function>\n</tool_call>"
    reply = replay_text("xml", call, tools=[{"name": "f", "parameters": parameters}], think=False)
    assert reply["calls"] == [("f", {"v": expected})]


@pytest.mark.parametrize(
    ("output", "content", "calls"),
    [
        (f"{FINAL}Use to=functions.run here<|return|>", "Use to=functions.run here", []),
        (
            '<|channel|>commentary to=functions.run <|constrain|>json<|message|>{"code":"x"}<|call|>',
            "",
            [{"code": "x"}],
        ),
        (
            "<|channel|>commentary<|message|>Running.<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.run<|message|>{\n  "code": "x"\n}<|call|>',
            "Running.",
            [{"code": "x"}],
        ),
        ("<|channel|>fin", "", []),
    ],
)
def test_harmony_messages_are_separated(output, content, calls):
    expected = {"content": content, "reasoning": "Hm", "calls": [("run", arguments) for arguments in calls]}
    assert replay_text("harmony", ANALYSIS + output, tools=TOOLS) == expected


def test_harmony_schema_applies_to_the_final_channel_only():
    output = f"Hm<|end|><|start|>assistant{FINAL}"
    reply = replay_text("harmony", output + "[1]<|return|>", json_schema={"type": "array"})
    assert (reply["reasoning"], reply["content"]) == ("Hm", "[1]")
    with pytest.raises(AssertionError, match="rejected"):
        replay_text("harmony", output + "text", json_schema={"type": "array"})
    assert replay_text("harmony", FINAL + "Hi<|return|>", think=False)["content"] == "Hi"


def test_granite_call_may_start_with_the_plain_tag():
    reply = replay_text("granite", '<tool_call>[{"name": "run", "arguments": {"code": "x"}}]', tools=TOOLS)
    assert (reply["content"], reply["calls"]) == ("", [("run", {"code": "x"})])


def test_end_tokens_of_harmony_and_gemma():
    end_texts = {TOKENIZER.vocabulary.tokens[token_id] for token_id in TOKENIZER.end_ids}
    assert {"<|return|>", "<|call|>", "<turn|>", "<|tool_response>"} <= end_texts and "<|end|>" not in end_texts


def test_gemma_reasons_only_on_request_even_under_a_schema():
    assert render_prompt("gemma", json_mode=True).reasoning_state == "none"
    text, state, _ = render_prompt("gemma", json_mode=True, reasoning_effort="low")
    assert "<|think|>" in text and text.endswith("assistant:<|channel>thought") and state == "open"


@pytest.mark.parametrize(
    ("name", "options", "level", "state"),
    [
        ("glm", {"reasoning_effort": "minimal"}, "[low]", "open"),
        ("glm", {"reasoning_effort": "medium"}, "[high]", "open"),
        ("glm", {"chat_template_kwargs": {"reasoning_effort": "max"}}, "[xhigh]", "open"),
        ("glm", {"reasoning_effort": "none"}, "", "none"),
        ("glm", {"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": False}}, "", "none"),
        ("glm", {"reasoning_budget": 0}, "", "none"),
        ("harmony", {"reasoning_effort": "xhigh"}, "<|message|>high", "open"),
        ("harmony", {"think": False}, "<|message|>low", "none"),
        ("harmony", {}, "<|message|>medium", "possible"),
        ("python", {"reasoning_effort": "high", "reasoning_budget": 5}, "", "none"),
        ("python", {"chat_template_kwargs": {"enable_thinking": True}}, "", "none"),
    ],
)
def test_effort_selects_the_nearest_level(name, options, level, state):
    prompt = render_prompt(name, **options)
    assert level in prompt.text and prompt.reasoning_state == state


@pytest.mark.parametrize(
    ("name", "fields", "suffix", "state"),
    [
        ("python", {"content": "It is "}, "assistant\nIt is ", "none"),
        ("xml", {"content": "It"}, "assistant\n<think>\n\n</think>\n\nIt", "none"),
        ("xml", {"content": "It", "reasoning_content": "Hm"}, "assistant\n<think>\nHm\n</think>\n\nIt", "none"),
        ("xml", {"content": "<think>\nHm, so"}, "assistant\n<think>\nHm, so", "continued"),
        ("xml", {"content": ""}, "assistant\n<think>\n", "open"),
        ("glm", {"content": "It"}, "assistant\n<think></think>It", "none"),
        ("gemma", {"content": "It"}, "assistant:<|channel>thought\n<channel|>It", "none"),
        ("gemma", {"thinking": "Hm"}, "assistant:<|channel>thought\nHm", "continued"),
        ("harmony", {"content": "It", "thinking": "Hm"}, f"<|start|>assistant{ANALYSIS}{FINAL}It", "none"),
    ],
)
def test_final_assistant_message_is_continued(name, fields, suffix, state):
    prompt = render_prompt(name, [USER, {"role": "assistant", **fields}])
    assert prompt.text.endswith(suffix) and prompt.reasoning_state == state
    assert prompt.text.count("assistant") == suffix.count("assistant")


@pytest.mark.parametrize("name", TEMPLATES)
def test_schema_applies_to_prefill_and_continuation_together(name):
    messages = [USER, {"role": "assistant", "content": "[1,"}]
    assert replay_text(name, " 2]", messages, json_schema={"type": "array"})["content"] == " 2]"
    with pytest.raises(AssertionError, match="rejected"):
        replay_text(name, "]", messages, json_schema={"type": "array"})


@pytest.mark.parametrize("name", TEMPLATES)
def test_markers_in_caller_text_stay_text(name):
    def count_control_tokens(text):
        call = chat_formats.make_call(arguments={"code": text})
        messages = [USER | {"content": text}, {"role": "assistant", "tool_calls": [call], "reasoning": text}]
        prompt = render_prompt(name, [*messages, {"role": "tool", "content": text}], tools=TOOLS)
        return sum(i < len(chat_formats.CONTROL_TOKENS) for i in TEMPLATES[name].encode_rendered(prompt.text))

    assert count_control_tokens("".join(chat_formats.CONTROL_TOKENS)) == count_control_tokens("x")


def test_template_that_requires_a_description_accepts_a_tool_without_one():
    assert "lookup" in TEMPLATES["harmony"].render_messages([USER], [{"name": "lookup"}])
