"""Schemas compiled to each argument syntax, compared with the jsonschema library and Python's regular expressions."""

import json
import logging
import random
import re
from itertools import permutations

import jsonschema
import pytest
from support.constrained_decoding import ConstrainedDecoder

from ropewalk.errors import InputError
from ropewalk.text.parsers import tool_calls
from ropewalk.text.parsers.argument_syntax import JSON_SYNTAX
from ropewalk.text.structured.compiler import compile_schema
from ropewalk.text.structured.lark_pattern import convert_lark_to_pattern
from ropewalk.text.structured.matcher import matches_text
from ropewalk.text.structured.schema_grammar import normalize_strict_schema
from ropewalk.text.structured.terminals import FORMAT_PATTERNS, build_string_terminal

STRING = {"type": "string"}
INTEGER = {"type": "integer"}
PARSERS = {
    name: getattr(tool_calls, f"{name}_TOOL_PARSER") for name in ("HERMES", "XML", "GLM", "GEMMA", "PYTHON", "GRANITE")
}


def accepts_values(schema, values):
    grammar = compile_schema(normalize_strict_schema(schema, "schema"), JSON_SYNTAX)
    return matches_text(grammar, [json.dumps(value, ensure_ascii=False) for value in values])


def make_decoder(value_schema, parser_name="HERMES", **fields):
    parameters = {"type": "object", "properties": {"v": value_schema}, "required": ["v"]}
    tools = [{"name": "f", "parameters": parameters, **fields}]
    return ConstrainedDecoder(
        "added", tool_parser=PARSERS[parser_name], tools=tools, tool_choice="required", parallel_tool_calls=False
    )


def accepts_argument(value_schema, value, parser_name="HERMES"):
    text = tool_calls.format_calls(PARSERS[parser_name], [{"name": "f", "arguments": {"v": value}}])
    return make_decoder(value_schema, parser_name).accepts_output(text)


def test_optional_keys_come_anywhere_once_and_required_keys_keep_their_order():
    schema = {"type": "object", "properties": dict.fromkeys("xaybz", INTEGER), "required": ["b", "a"]}
    orders = ["".join(keys) for count in range(6) for keys in permutations("xaybz", count)]
    expected = [bool(re.search("a.*b", order)) for order in orders]
    assert accepts_values(schema, [dict.fromkeys(order, 1) for order in orders]) == expected
    assert not ConstrainedDecoder(json_schema=schema).push_text('{"x": 1, "a": 1, "x')
    assert not ConstrainedDecoder(json_schema=schema).push_text('{"x": 1, "y": 1, "z": 1, "a": 1, "b": 1,')


def test_optional_keys_in_any_order_inside_references_unions_and_arrays():
    pair = {"type": "object", "properties": {"end": INTEGER, "start": INTEGER}}
    schema = {"type": "array", "items": {"anyOf": [{"$ref": "#/$defs/p"}, {"type": "null"}]}, "$defs": {"p": pair}}
    assert accepts_values(schema, [[{"start": 3, "end": 9}, None], [{"stop": 1}]]) == [True, False]


def test_keys_beyond_the_parameter_bits_stay_reachable():
    schema = {"type": "object", "properties": {f"k{index}": INTEGER for index in range(200)}, "required": ["k3"]}
    values = [{"k40": 1, "k3": 1, "k60": 1, "k2": 1, "k199": 1}, {"k3": 1}, {"k89": 1}]
    assert accepts_values(schema, values) == [True, True, False]


def generate_schema(rng, depth):
    def generate_children(count):
        return [generate_schema(rng, depth - 1) for _ in range(count)]

    leaves = [
        STRING,
        INTEGER,
        {"type": ["boolean", "null"]},
        {"type": "string", "minLength": 1, "maxLength": 2},
        {"type": "string", "pattern": "^(?!b)[ab]+$"},
        {"type": "number", "minimum": -1, "exclusiveMaximum": 2.5},
        {"enum": ["a", "ab", 1, None, [1], {"a": "b"}]},
        {"enum": ["a", "abc", 7, 1], "maxLength": 2, "maximum": 3},
    ]
    kind = rng.randrange(6) if depth else 0
    if kind in (1, 2):
        keys = rng.sample("abc", rng.randint(1, 3))
        extras = [{}, {"minProperties": 1}, {"maxProperties": 2}, {"propertyNames": {"pattern": "^[a-d]$"}}]
        return {
            "type": "object",
            "properties": dict(zip(keys, generate_children(len(keys)), strict=True)),
            "required": keys[: rng.randint(0, 1)],
            "additionalProperties": rng.choice([False, False, INTEGER]),
        } | rng.choice(extras)
    if kind == 3:
        prefix = {"prefixItems": generate_children(2)} if rng.random() < 0.4 else {}
        counts = {"minItems": rng.randint(0, 2), "maxItems": rng.randint(2, 3)}
        return {"type": "array", "items": generate_schema(rng, depth - 1), **prefix, **counts}
    return {"anyOf": generate_children(2)} if kind == 4 else rng.choice(leaves)


def generate_value(rng, depth):
    kind = rng.randrange(4) if depth else 0
    if kind == 1:
        return [generate_value(rng, depth - 1) for _ in range(rng.randint(0, 3))]
    if kind == 2:
        return {key: generate_value(rng, depth - 1) for key in rng.sample("abcde", rng.randint(0, 3))}
    return rng.choice(["", "a", "ab", "ba", "abc", 1, 7, -1, 2.25, True, None])


@pytest.mark.parametrize("seed", range(4))
def test_grammar_agrees_with_jsonschema_on_random_values(seed):
    def order_keys(value):
        """Return `value` with its top-level keys in every order."""
        return [dict(items) for items in permutations(value.items())] if isinstance(value, dict) else [value]

    rng = random.Random(seed)
    for _ in range(40):
        schema = generate_schema(rng, 1)
        if rng.random() < 0.3:
            schema = {"anyOf": [{"allOf": [schema, generate_schema(rng, 1)]}, {"const": "other"}]}
        validator = jsonschema.Draft202012Validator(schema)
        values = [generate_value(rng, 1) for _ in range(60)]
        results = iter(accepts_values(schema, [variant for value in values for variant in order_keys(value)]))
        for value in values:
            is_accepted = sum(next(results) for _ in order_keys(value)) > 0
            has_limit_on_undeclared_keys = isinstance(value, dict) and "maxProperties" in json.dumps(schema)
            assert is_accepted == validator.is_valid(value) or (has_limit_on_undeclared_keys and not is_accepted), (
                schema,
                value,
            )


@pytest.mark.parametrize("parser_name", PARSERS)
def test_sampled_calls_parse_to_valid_arguments(parser_name):
    rng = random.Random(1)
    for seed in range(25):
        schema = {"type": "array", "items": generate_schema(rng, 2), "maxItems": 2}
        bounded_schema = json.loads(
            json.dumps(schema).replace(json.dumps(STRING), '{"type": "string", "maxLength": 5}')
        )
        value_schema = bounded_schema if seed % 2 else bounded_schema["items"]
        if '"additionalProperties": {' not in json.dumps(value_schema):  # random keys rarely end
            text, _, calls = make_decoder(value_schema, parser_name, strict=True).sample_output(seed)
            assert (text, len(calls)) == ("", 1)
            jsonschema.validate(calls[0][1]["v"], value_schema)


@pytest.mark.parametrize(
    "pattern",
    [
        *(r"a", r"^a|b$", r"(^a|^b)c", r"^(a$|b)", r"^[\w.-]+$", r"^[^\d-]{,2}$", r"\Aa+?\Z", r"^a{1}{", r"(?i)^A.b"),
        *(r"^(?!\.)(?!.*\.\.)[ab.]+$", r"^(?=.*1)(?=.*a).{3,}$", r"^[a-c-1]*$", r"^\u0061\x62\/?", r"^[[&~]+$", ""),
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_pattern_translation_agrees_with_python(pattern):
    rng = random.Random(0)
    texts = ["".join(rng.choices("aaabbc1.-/{[&", k=rng.randint(1, 4))) for _ in range(400)]
    grammar = f"start: TEXT\nTEXT: {build_string_terminal([{'pattern': pattern}])}"
    expected = [bool(re.search(pattern, text, re.ASCII)) for text in texts]
    assert matches_text(grammar, texts) == expected and any(expected)


@pytest.mark.parametrize(
    ("pattern", "valid", "invalid"),
    [(r"^[\w-.]+$", "a-.", "a,"), (r"^[^]{2}$", 'é"', "a"), (r"^(?<n>\p{L})\u{21}$", "é!", "1!")],
)
@pytest.mark.parametrize("parser_name", ["HERMES", "XML", "GEMMA"])
def test_javascript_patterns_are_enforced(pattern, valid, invalid, parser_name):
    schema = {"type": "string", "pattern": pattern}
    assert accepts_argument(schema, valid, parser_name)
    assert not accepts_argument(schema, invalid, parser_name)


FORMAT_EXAMPLES = {
    "date": ("2024-02-29", "2023-02-29"),
    "time": ("23:59:01.5+02:00", "24:00:00Z"),
    "date-time": ("2020-12-31T10:00:00Z", "2020-12-31 10:00"),
    "duration": ("P1Y2M3DT4H", "P"),
    "email": ("a.b@example.org", "a@"),
    "hostname": ("a-b.example", "-a"),
    "ipv4": ("10.0.0.255", "10.0.0.256"),
    "ipv6": ("fe80::1:2", "1::2::3"),
    "uri": ("https://example.org/a?b=%20#c", "no scheme"),
    "uuid": ("123e4567-e89b-12d3-a456-426614174000", "123e4567"),
}


@pytest.mark.parametrize("name", FORMAT_PATTERNS)
@pytest.mark.parametrize("parser_name", ["HERMES", "XML"])
def test_known_formats_are_enforced(name, parser_name):
    results = [
        accepts_argument({"type": "string", "format": name}, text, parser_name) for text in FORMAT_EXAMPLES[name]
    ]
    assert results == [True, False]


@pytest.mark.parametrize("name", ["int64", "path", "uuid4", "binary"])
def test_unknown_format_is_an_annotation(name):
    assert ConstrainedDecoder(json_schema={"type": "string", "format": name}).accepts_output('"any text"')


def test_bounds_beyond_float_precision_are_exact():
    schema = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}
    values = [0, -5, 2**53 + 1, 2**63 - 1, -(2**63), 2**63, -(2**63) - 1]
    assert accepts_values(schema, values) == [True] * 5 + [False] * 2
    schema = {"type": "number", "minimum": 0.5, "maximum": 1.7976931348623157e308}
    assert accepts_values(schema, [0.5, 10**19, 0.25]) == [True, True, False]


@pytest.mark.parametrize("bounds", [{}, {"minimum": -(2**63), "maximum": 2**63}])
def test_large_multiple_is_enforced(bounds):
    schema = INTEGER | {"multipleOf": 1024, **bounds}
    assert accepts_argument(schema, 3072) and not accepts_argument(schema, 3073)


def test_enum_with_more_values_than_earley_items():
    schema = {"enum": [f"v{index}" for index in range(11_000)]}
    assert accepts_argument(schema, "v10999", "GEMMA")


def test_null_keywords_are_absent_except_const_and_default():
    schema = {"type": "object", "properties": {"a": {"type": None, "enum": None, "const": None}}, "required": None}
    assert ConstrainedDecoder(json_schema=schema).accepts_output('{"a": null}')
    assert not ConstrainedDecoder(json_schema=schema).accepts_output('{"a": 1}')
    assert accepts_argument(schema, {})


OBJECT_A = {"type": "object", "properties": {"a": INTEGER}}
OBJECT_B = {"type": "object", "properties": {"b": INTEGER}}


@pytest.mark.parametrize(
    ("schema", "keyword", "valid", "invalid"),
    [
        ({"type": "array", "items": STRING, "uniqueItems": True}, "uniqueItems", ["a"], [1]),
        (OBJECT_A | {"if": OBJECT_A, "then": OBJECT_B}, "then", {"a": 1, "b": 2}, {"a": "x"}),
        (STRING | {"not": {"const": "a"}}, "not", "b", 1),
        ({"oneOf": [OBJECT_A, OBJECT_B]}, "oneOf", {"b": 1}, {"b": "x"}),
        (STRING | {"pattern": r"\bword\b", "maxLength": 4}, "pattern", "word", "words"),
        (STRING | {"pattern": r"(a)\1"}, "pattern", "aa", 1),
        (STRING | {"required": True}, "required", "a", 1),
        (STRING | {"max_length": 1}, "max_length", "ab", 1),
        ({"type": "any", "maxLength": 1}, "type", 5, "ab"),
        (INTEGER | {"minimum": 2, "maximum": 1}, "minimum", 1, "a"),
        (INTEGER | {"$ref": "other.json"}, "$ref", 1, "a"),
        ({"type": "array", "items": "string"}, "items", ["a"], "a"),
    ],
)
def test_tool_is_relaxed_and_logged_once_unless_strict(schema, keyword, valid, invalid, caplog):
    with caplog.at_level(logging.WARNING, "ropewalk"):
        assert accepts_argument(schema, valid)
        assert not accepts_argument(schema, invalid)
    assert len(caplog.messages) == 1 and f"#/properties/v/{keyword}" in caplog.messages[0]
    with pytest.raises(InputError, match="'f' at #/properties/v"):
        make_decoder(schema, strict=True)
    with pytest.raises(InputError):
        ConstrainedDecoder(json_schema=schema)


def test_tool_without_any_valid_arguments_accepts_any_object():
    assert accepts_argument({"$ref": "#"}, 1)


EDIT_GRAMMAR = r"""
start: "BEGIN" LF change+ "END"i LF?  // a comment
change: ("+" | "-") /(.+)/ LF -> line
      | "@" DIGIT~1..2 ["!" "a".."c"] LF
%import common.LF
%import common (DIGIT)
"""


@pytest.mark.parametrize("parser_name", ["HERMES", "XML", "GEMMA"])
def test_custom_tool_input_follows_its_grammar(parser_name):
    def make_custom_decoder():
        tool = {
            "type": "custom",
            "name": "edit",
            "format": {"type": "grammar", "syntax": "lark", "definition": EDIT_GRAMMAR},
        }
        return ConstrainedDecoder(tool_parser=PARSERS[parser_name], tools=[tool], tool_choice="required")

    text = 'BEGIN\n+print("a\\b") 🦙\n@12!b\nend'
    decoder = make_custom_decoder()
    assert decoder.accepts_output(PARSERS[parser_name].format_call("edit", {"input": text}))
    deltas = decoder.detokenizer.take_delta(final=True).tool_calls
    assert (deltas[0]["type"], deltas[0]["custom"]) == ("custom", {"name": "edit", "input": ""})
    assert "".join(delta["custom"]["input"] for delta in deltas) == text and len(deltas) > 10
    assert not make_custom_decoder().push_text(PARSERS[parser_name].format_call("edit", {"input": "BEGIN\n@123\nEND"}))


@pytest.mark.parametrize("source", ['start: "(" start ")" | "x"', 'start: "a"\n%ignore " "', "start: other"])
def test_grammar_without_equivalent_pattern_is_relaxed(source, caplog):
    with pytest.raises(ValueError):
        convert_lark_to_pattern(source)
    tool = {"type": "custom", "custom": {"name": "f", "format": {"grammar": {"syntax": "lark", "definition": source}}}}
    decoder = ConstrainedDecoder(tools=[tool], tool_choice={"type": "custom", "custom": {"name": "f"}})
    assert decoder.accepts_output(PARSERS["HERMES"].format_call("f", {"input": "anything"}))
    assert "does not enforce" in caplog.text


@pytest.mark.parametrize("is_nested", [False, True])
def test_allowed_tools_restrict_calls(is_nested):
    fields = {"mode": "required", "tools": [{"type": "function", "function": {"name": "b"}}, {"name": "c"}]}
    tool_choice = {"type": "allowed_tools"} | ({"allowed_tools": fields} if is_nested else fields)
    for name in "abc":
        decoder = ConstrainedDecoder(tools=[{"name": name} for name in "abc"], tool_choice=tool_choice)
        assert decoder.accepts_output(PARSERS["HERMES"].format_call(name, {})) == (name != "a")
