import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.constrained_decoding import MARKERS, TOKENIZERS, ConstrainedDecoder

from ropewalk.errors import InputError
from ropewalk.text import IncrementalDetokenizer
from ropewalk.text.parsers.output_parser import OutputFormat, OutputParser
from ropewalk.text.parsers.tool_calls import HERMES_TOOL_PARSER, LLAMA3_TOOL_PARSER

PARAMETERS = {
    "add": {"type": "object", "properties": {"a": {"type": "integer", "maximum": 9}}, "required": ["a"]},
    "add_note": {"properties": {"text": {"type": "string"}, "tags": {"type": "object"}}, "required": ["text"]},
    "now": {"type": "object", "properties": {}, "additionalProperties": False},
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in PARAMETERS.items()]
ADD_CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
ANSWER_SCHEMA = {"type": "object", "properties": {"name": {"type": "boolean"}}, "required": ["name"]}
FORMAT_WITH_CALLS = OutputFormat("possible", HERMES_TOOL_PARSER, dict.fromkeys(PARAMETERS), allow_calls_after_text=True)
deterministic = settings(derandomize=True, deadline=None, database=None, max_examples=150)


def parse_chunks(output_format, chunks):
    parser = OutputParser(output_format)
    events = []
    for event_type, text in [
        *(event for chunk in chunks for event in parser.parse_chunk(chunk)),
        *parser.flush_buffer(),
    ]:
        extends_previous = events and events[-1][0] == event_type != "name"
        events.append((event_type, events.pop()[1] + text if extends_previous else text))
    return events


FRAGMENTS = [
    *MARKERS,
    *dict(HERMES_TOOL_PARSER.headers),
    *dict(LLAMA3_TOOL_PARSER.headers),
    HERMES_TOOL_PARSER.call_suffix,
    ADD_CALL,
    "<tool",
    "</thi",
    *'\n <>{}"\\x',
]
FRAGMENTS += ["add" + HERMES_TOOL_PARSER.headers[0][1], "now" + LLAMA3_TOOL_PARSER.headers[0][1]]
OUTPUT_FORMATS = [
    FORMAT_WITH_CALLS,
    OutputFormat("open", HERMES_TOOL_PARSER, {"add": None}),
    OutputFormat("none", LLAMA3_TOOL_PARSER, {"now": None}),
    OutputFormat("possible"),
]


@deterministic
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12), st.randoms(use_true_random=False))
def test_output_parser_is_independent_of_chunk_boundaries(fragments, random):
    text = "".join(fragments)
    offsets = sorted(random.randint(0, len(text)) for _ in range(5))
    chunks = [text[start:end] for start, end in zip([0, *offsets], [*offsets, None], strict=True)]
    for output_format in OUTPUT_FORMATS:
        assert (
            parse_chunks(output_format, chunks)
            == parse_chunks(output_format, list(text))
            == parse_chunks(output_format, [text])
        )


_ambiguous_texts = st.lists(st.sampled_from([*MARKERS, *'{}"\\\né'])).map("".join)


@deterministic
@given(
    st.lists(
        st.dictionaries(
            _ambiguous_texts, _ambiguous_texts | st.dictionaries(_ambiguous_texts, _ambiguous_texts), max_size=2
        ),
        max_size=2,
    )
)
def test_output_parser_round_trips_reasoning_text_and_calls(arguments):
    calls = [f"<tool_call>\n{json.dumps({'name': 'add', 'arguments': value})}\n</tool_call>" for value in arguments]
    text = "\n".join(["<think>\nHm, <tool_call>?\n</think>\n\nIs 1 < 2?", *calls])
    expected = [event for value in arguments for event in (("name", "add"), ("arguments", json.dumps(value)))]
    assert parse_chunks(FORMAT_WITH_CALLS, list(text)) == [
        ("reasoning", "Hm, <tool_call>?"),
        ("text", "Is 1 < 2?"),
        *expected,
    ]


@pytest.mark.parametrize(
    ("text", "events"),
    [
        ("<thi", [("text", "<thi")]),
        ("<think>so\n</thi", [("reasoning", "so\n</thi")]),
        ("a <think>b</think> ", [("text", "a <think>b</think> ")]),
        ('Hi\n<tool_call>\n{"name": "ad', [("text", 'Hi\n<tool_call>\n{"name": "ad')]),
        (ADD_CALL[:-16], [("name", "add"), ("arguments", '{"a": ')]),
        (ADD_CALL[:-4], [("name", "add"), ("arguments", '{"a": 1}')]),
        (ADD_CALL.replace("add", "other"), [("text", ADD_CALL.replace("add", "other"))]),
    ],
)
def test_output_parser_preserves_truncated_and_malformed_output(text, events):
    assert parse_chunks(FORMAT_WITH_CALLS, list(text)) == events


def validate_calls(calls):
    for name, arguments in calls:
        jsonschema.validate(arguments, PARAMETERS[name] | {"type": "object"})
    return [name for name, _ in calls]


@pytest.mark.parametrize("tool_parser", [HERMES_TOOL_PARSER, LLAMA3_TOOL_PARSER])
@pytest.mark.parametrize("tokenizer_name", TOKENIZERS)
def test_tool_choice_required_or_named_produces_valid_calls(tokenizer_name, tool_parser):
    outputs = [
        ConstrainedDecoder(tokenizer_name, tool_parser=tool_parser, tools=TOOLS, tool_choice="required").sample_output(
            n
        )
        for n in range(10)
    ]
    assert {text for text, _, _ in outputs} == {""}
    names = [validate_calls(calls) for _, _, calls in outputs]
    assert {name for call_names in names for name in call_names} == set(PARAMETERS)
    assert min(map(len, names)) == 1
    for parallel in (True, False):
        decoder = ConstrainedDecoder(
            tokenizer_name, tool_parser=tool_parser, tools=TOOLS, tool_choice="required", parallel_tool_calls=parallel
        )
        assert decoder.accepts_output("\n".join([tool_parser.format_call("now", {})] * 2)) == (
            parallel and tool_parser is HERMES_TOOL_PARSER
        )

    tool_choice = {"type": "function", "function": {"name": "add"}}
    for seed in range(3):
        assert validate_calls(
            ConstrainedDecoder(tokenizer_name, "none", tool_parser, tools=TOOLS, tool_choice=tool_choice).sample_output(
                seed
            )[2]
        ) == ["add"]


@pytest.mark.parametrize("avoid_marker_tokens", [False, True])
@pytest.mark.parametrize("tokenizer_name", TOKENIZERS)
def test_tool_choice_auto_is_unconstrained_until_trigger(tokenizer_name, avoid_marker_tokens):
    decoder = ConstrainedDecoder(tokenizer_name, "possible", tools=TOOLS, parallel_tool_calls=False)
    assert (
        decoder.push_text("<think>A <tool_call>?</think>\n\nLet me see.\n", avoid_marker_tokens)
        and decoder.constraint.compute_token_mask() is None
    )
    assert decoder.push_text("<tool_call>", avoid_marker_tokens) and decoder.constraint.compute_token_mask() is not None
    text, reasoning, calls = decoder.sample_output(0)
    assert (text, reasoning, len(validate_calls(calls))) == ("Let me see.", "A <tool_call>?", 1)


def test_tool_trigger_can_end_inside_token():
    decoder = ConstrainedDecoder(tools=TOOLS)
    assert decoder.push_text("<tool_call>, or ") and decoder.constraint.compute_token_mask() is None
    assert decoder.push_text("<tool_call>{") and decoder.sample_output(0)[2]


@pytest.mark.parametrize("prefix", ["<|python_tag|>", ' {"name": "', '{"type": "function", "name": "'])
def test_llama3_parser_detects_calls_only_at_start(prefix):
    call_decoder, text_decoder = (
        ConstrainedDecoder("control", tool_parser=LLAMA3_TOOL_PARSER, tools=TOOLS) for _ in range(2)
    )
    assert call_decoder.push_text(prefix) and len(validate_calls(call_decoder.sample_output(0)[2])) == 1
    assert text_decoder.push_text("Use " + prefix) and text_decoder.constraint.compute_token_mask() is None


@pytest.mark.parametrize("tokenizer_name", ["plain", "added"])
def test_tool_choice_none_forbids_calls(tokenizer_name):
    def accepts_output(text, tool_parser=HERMES_TOOL_PARSER):
        return ConstrainedDecoder(
            tokenizer_name, tool_parser=tool_parser, tools=TOOLS, tool_choice="none"
        ).accepts_output(text)

    assert accepts_output("a <tool> é") and not accepts_output("a " + ADD_CALL)
    assert accepts_output('{"a": 1}', LLAMA3_TOOL_PARSER) and not accepts_output('{"name": "add"}', LLAMA3_TOOL_PARSER)


@pytest.mark.parametrize("tool_parser", [HERMES_TOOL_PARSER, LLAMA3_TOOL_PARSER])
@pytest.mark.parametrize("reasoning_state", ["none", "open"])
def test_schema_with_tools_allows_calls_or_answer(tool_parser, reasoning_state):
    prefix = "Hm</think>\n\n" if reasoning_state == "open" else ""
    for text, accepted in [('{"name": true}', True), (tool_parser.format_call("now", {}), True), ("Hello", False)]:
        decoder = ConstrainedDecoder("added", reasoning_state, tool_parser, tools=TOOLS, json_schema=ANSWER_SCHEMA)
        assert decoder.accepts_output(prefix + text) == accepted
        if accepted:
            assert decoder.take_output()[::2] == ((text, []) if "true" in text else ("", [("now", {})]))


@pytest.mark.parametrize("avoid_marker_tokens", [False, True])
@pytest.mark.parametrize("tokenizer_name", ["plain", "added", "control"])
def test_constraint_starts_after_reasoning_and_forbids_early_end(tokenizer_name, avoid_marker_tokens):
    decoder = ConstrainedDecoder(tokenizer_name, "open", regex="\n[ab]")
    assert decoder.push_text("\nNot {json} </b>\n") and not decoder.tokenizer.end_ids & set(decoder.get_allowed_ids())
    assert decoder.push_text("</think>", avoid_marker_tokens)
    text, reasoning, _ = decoder.sample_output(0)
    assert text in ("\na", "\nb") and reasoning == "Not {json} </b>"


def test_stop_strings_match_only_answer_text():
    decoder = ConstrainedDecoder(reasoning_state="possible", tools=TOOLS, stop=["a", "Hi!"])
    assert decoder.push_text("<think>a</think>Hi" + ADD_CALL)
    assert (decoder.take_output(), decoder.detokenizer.stopped) == (("Hi", "a", [("add", {"a": 1})]), False)
    decoder = ConstrainedDecoder(reasoning_state="possible", tools=TOOLS, stop=["a"])
    assert decoder.push_text("<think>a</think>Ha" + ADD_CALL)
    assert (decoder.take_output(), decoder.detokenizer.stopped) == (("H", "a", []), True)


def test_detokenizer_streams_tool_call_deltas():
    tokenizer = TOKENIZERS["control"]
    detokenizer = IncrementalDetokenizer(tokenizer, (), FORMAT_WITH_CALLS)
    deltas = []
    for token in tokenizer.encode(ADD_CALL + "\n" + ADD_CALL):
        detokenizer.push_token(token)
        deltas += detokenizer.take_delta().tool_calls
    first, second = (delta for delta in deltas if "id" in delta)
    assert first | {"id": ""} == {
        "index": 0,
        "id": "",
        "type": "function",
        "function": {"name": "add", "arguments": ""},
    }
    assert (second["index"], second["id"] != first["id"]) == (1, True)
    assert [delta["function"]["arguments"] for delta in deltas if delta["index"] == 1] == ["", *'{"a": 1}']


def test_tool_without_parameters_takes_no_arguments():
    for tool in ({"name": "now"}, {"name": "now", "parameters": {"type": "object", "properties": {}}}):
        assert ConstrainedDecoder(tools=[tool], tool_choice="required", parallel_tool_calls=False).sample_output(0)[
            2
        ] == [("now", {})]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"tools": TOOLS[0]}, "must be a list"),
        ({"tools": [len]}, "not valid JSON"),
        ({"tools": [{"type": "web_search"}]}, r"tools\[0\]"),
        ({"tools": [{"name": 'a"b'}]}, "needs a name"),
        ({"tools": TOOLS * 2}, "Two tools"),
        ({"tools": TOOLS * 200}, "limit"),
        ({"tools": [{"name": "f", "parameters": {"type": "string"}}]}, "'f'.*object"),
        ({"tools": [{"name": "f", "strict": True, "parameters": {"enum": [1]}}]}, "'f'.*enum"),
        (
            {"tools": [{"name": "f", "strict": True, "parameters": {"properties": {"a": {"not": True}}}}]},
            "'f' at #/properties/a: not",
        ),
        ({"tools": TOOLS, "tool_choice": "add"}, "tool_choice must be"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "'x'"),
        ({"tool_choice": "required"}, "no tools"),
    ],
)
def test_invalid_tools_raise_input_error(options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        ConstrainedDecoder(**options)
