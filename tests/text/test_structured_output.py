import json
import re
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from support.constrained_decoding import TOKENIZERS, ConstrainedDecoder, get_token_trie, unpack_bitmask
from support.vocabularies import BPE_NORMAL, make_bpe_tokenizer

from ropewalk.errors import InputError
from ropewalk.integer_math import ceil_div
from ropewalk.text.structured.params import StructuredOutputParams


def make_object_schema(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


STRING = {"type": "string"}
INTEGER = {"type": "integer"}
SCHEMAS = [
    make_object_schema(
        z=STRING, a={"type": "integer", "minimum": -3, "exclusiveMaximum": 40, "multipleOf": 3}, m={"type": "null"}
    ),
    {"type": "array", "items": {"enum": ["é", "日本", "a▁b", 1.5, None, {"k": [1]}]}, "minItems": 2, "maxItems": 4},
    make_object_schema(id={"type": "string", "pattern": r"^[A-Z]{2}-\d+$"}, day={"type": "string", "format": "date"}),
    {"type": "string", "minLength": 2, "maxLength": 5, "description": "x", "x-unknown": 1},
    {"type": "number", "minimum": 0.25, "maximum": 0.5},
    {"type": "object", "properties": {"left": {"$ref": "#"}, "value": {"type": "boolean"}}, "required": ["value"]},
    {
        "allOf": [make_object_schema(a=INTEGER), {"$ref": "#/definitions/b~1c"}],
        "definitions": {"b/c": make_object_schema(b=STRING)},
    },
    make_object_schema(a={"$ref": "#/$defs/a"}) | {"$id": "root.json", "$defs": {"a": INTEGER | {"$id": "a.json"}}},
    {"oneOf": [make_object_schema(kind={"const": "a"}, x=INTEGER), make_object_schema(kind={"const": "b"})]},
    {"type": "object", "additionalProperties": {"type": "boolean"}, "minProperties": 1},
    {"type": "object", "properties": {"a": INTEGER}, "required": ["b"]},
    {"$schema": "http://json-schema.org/draft-07/schema#", "type": "array", "items": [INTEGER], "maxItems": 1},
]


@pytest.mark.parametrize("tokenizer_name", ["plain", "sentencepiece"])
@pytest.mark.parametrize("schema", SCHEMAS)
def test_json_schema_random_outputs_are_valid_and_terminate(schema, tokenizer_name):
    for seed in range(6):
        text, _, _ = ConstrainedDecoder(tokenizer_name, json_schema=schema).sample_output(seed)
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize(
    ("text", "accepted"),
    [
        ('{"z":"<|im_end|>","a":1}', True),
        ('{\n  "z": "x",\n  "a": 1\n}', True),
        ('{"a":1,"z":"x"}', False),
        ('{"z":"x","a":1,"extra":1}', False),
        ('{"z":"x",  "a":1}', False),
        ('{"z":"x",\n\n"a":1}', False),
        ('{"z":"x",\n' + " " * 33 + '"a":1}', False),
        ('{"z":"x","a":1} ', False),
        ('{"z":"x","a":1', False),
    ],
)
def test_json_schema_enforces_key_order_and_bounds_whitespace(text, accepted):
    assert ConstrainedDecoder(json_schema=make_object_schema(z=STRING, a=INTEGER)).accepts_output(text) == accepted


@pytest.mark.parametrize("reasoning", ["", '"' + "1" * 30 + "</think>\n\n"])
def test_number_limit_applies_only_outside_strings(reasoning):
    def accepts_value(value):
        decoder = ConstrainedDecoder(reasoning_state="open" if reasoning else "none", json_mode=True)
        return decoder.accepts_output(reasoning + '{"a\\"":' + value + "}")

    assert all(map(accepts_value, ["1" * 20 + "." + "2" * 20 + "e-10", '"' + "1" * 50 + 'e123"']))
    assert not any(map(accepts_value, ["1" * 21, "0." + "2" * 21, "1e111"]))
    assert ConstrainedDecoder(regex="[0-9]+").accepts_output("1" * 50)


def test_properties_imply_object_type():
    assert not ConstrainedDecoder(json_schema={"properties": {"a": INTEGER}}).accepts_output('"a"')


def test_all_of_preserves_optional_properties():
    schema = {"allOf": [{"type": "object", "properties": {"a": INTEGER}}, {"properties": {"b": INTEGER}}]}
    assert ConstrainedDecoder(json_schema=schema).accepts_output('{"a":1,"b":2}')


def test_json_schema_accepts_pydantic_class_and_json_text():
    class Cat(pydantic.BaseModel):
        kind: Literal["cat"]
        lives: int = pydantic.Field(ge=1, le=9)

    class Dog(pydantic.BaseModel):
        kind: Literal["dog", "wolf"] = "dog"

    class Owner(pydantic.BaseModel):
        pet: Cat | Dog = pydantic.Field(discriminator="kind")
        friend: Owner | None = pydantic.Field(None, description="Another owner")

    for seed in range(8):
        Owner.model_validate_json(ConstrainedDecoder(json_schema=Owner).sample_output(seed)[0])
        Cat.model_validate_json(
            ConstrainedDecoder(json_schema=json.dumps(Cat.model_json_schema())).sample_output(seed)[0]
        )


def test_json_mode_produces_object():
    assert all(
        isinstance(json.loads(ConstrainedDecoder(json_mode=True).sample_output(seed)[0]), dict) for seed in range(8)
    )
    assert StructuredOutputParams({"json_mode": False}).build_constraint(None, "none", None) is None


@pytest.mark.parametrize("tokenizer_name", ["added", "sentencepiece"])
@pytest.mark.parametrize("pattern", [r"\d{3}/\d{2}", "^(yes|no)$", " ab ab\n\n<think>", "[é日]{2,3}", ""])
def test_regex_outputs_match_pattern(pattern, tokenizer_name):
    for seed in range(4):
        assert re.fullmatch(pattern, ConstrainedDecoder(tokenizer_name, regex=pattern).sample_output(seed)[0], re.ASCII)


@pytest.mark.parametrize(
    ("grammar", "valid_text", "invalid_text"),
    [
        ('start: "(" start ")" | NUMBER\nNUMBER: /[0-9]+/', "((12))", "((12)"),
        ('start: "x=" %json {"type": "array", "maxItems": 1} // %json', "x=[1]", "x=[1,2]"),
        ('# sums\nroot ::= term ("+" term)*\nterm ::= [0-9]+ |\n  "(" root ")"', "1+(22+3)", "1+"),
        ('root ::= a-word "s"\na-word ::= [a-z]+', "cats", "cat"),
        (r'root ::= "\u00e9\x41/#\"" .{2, 3}', 'éA/#"\n\n', 'éA/#"\n'),
        (r'root ::= [^\]a-c] [x-] ("." | )', "d-", "bx"),
    ],
)
def test_grammar_accepts_lark_and_gbnf(grammar, valid_text, invalid_text):
    assert ConstrainedDecoder(grammar=grammar).accepts_output(valid_text)
    assert not ConstrainedDecoder(grammar=grammar).accepts_output(invalid_text)


def test_forced_tokens_are_canonical_and_constraint_finishes_without_end_token():
    decoder = ConstrainedDecoder(regex="abc 123[.!]")
    tokens = decoder.constraint.get_forced_tokens()
    assert tokens == decoder.tokenizer.encode("abc 123")
    for token in tokens:
        decoder.push_token(token)
    assert not decoder.constraint.finished
    assert decoder.push_text("!") and decoder.constraint.finished


@pytest.mark.parametrize("extra_token_count", [-9, 0, 70])
def test_mask_matches_vocab_size_and_allows_only_text_and_end_tokens(extra_token_count):
    tokenizer = TOKENIZERS["added"]
    size = len(tokenizer) + extra_token_count
    mask = (
        StructuredOutputParams({"regex": "(?s).*"})
        .build_constraint(lambda: get_token_trie("added", extra_token_count), "none", None)
        .compute_token_mask()
    )
    assert (mask.dtype, mask.shape) == (np.uint32, (ceil_div(size, 32),))
    assert unpack_bitmask(mask).max() == min(size, len(tokenizer)) - 1
    assert set(unpack_bitmask(mask)) & set(tokenizer.special_tokens.ids.values()) == tokenizer.end_ids


def test_get_all_token_bytes_matches_get_token_bytes():
    unusual_tokens = ["", "日Ġ本", "Ā", "a b"]
    unusual_tokenizer = make_bpe_tokenizer(
        tokens=["<a>", "<b>", "<c>", *unusual_tokens, *BPE_NORMAL], token_type=np.ones(len(BPE_NORMAL) + 7, int)
    )
    for tokenizer in (*TOKENIZERS.values(), unusual_tokenizer):
        assert tokenizer.vocabulary.get_all_token_bytes() == list(map(tokenizer.get_token_bytes, range(len(tokenizer))))


def make_reference_chain(length, wrap_reference):
    definitions = {str(i): wrap_reference({"$ref": f"#/$defs/{i + 1}"}) for i in range(length)} | {str(length): {}}
    return {"$ref": "#/$defs/0", "$defs": definitions}


def make_nested_schema(depth):
    return {"items": make_nested_schema(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("schema", "expected_message"),
    [
        ("{", "not valid JSON"),
        ({"const": float("nan")}, "not valid JSON"),
        ({"enum": {1}}, "contains a set"),
        ([STRING], "must be an object"),
        (False, "false"),
        ({"name": "string"}, "'name' is not a JSON Schema keyword"),
        ({"type": "string", "max_length": 3}, "maxLength"),
        ({"type": "text"}, "type .*text"),
        ({"type": "string", "enum": [1]}, r"type \+ enum"),
        ({"enum": []}, "enum"),
        ({"type": "string", "minLength": "3"}, "minLength must be an integer"),
        (
            make_object_schema(a=make_object_schema(b=INTEGER | {"minimum": 2, "maximum": 1})),
            r"#/properties/a/properties/b: minimum \+ maximum",
        ),
        (
            make_object_schema(a={"$ref": "#/$defs/a"}) | {"$defs": {"a": {"pattern": r"\bx"}}},
            r"#/\$defs/a: pattern .*\\b",
        ),
        ({"type": "object", "required": ["a"], "additionalProperties": False}, "required"),
        ({"type": "string", "pattern": "(?=a)"}, "pattern .*look-around"),
        ({"type": "array", "items": {"type": "array", "uniqueItems": True}}, "#/items: uniqueItems"),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "if": STRING}, "if cannot"),
        ({"not": STRING, "x-guidance": {"lenient": True}}, "not cannot"),
        ({"type": "string", "x-guidance": {"whitespace_flexible": True}}, "x-guidance"),
        ({"oneOf": [make_object_schema(a=INTEGER), {"type": "object", "properties": {"b": INTEGER}}]}, "oneOf"),
        ({"oneOf": [make_object_schema(kind={"enum": ["a", "b"]}), make_object_schema(kind={"const": "b"})]}, "oneOf"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"prefixItems": [STRING], "additionalItems": False}, "prefixItems"),
        ({"const": 2**53 + 1}, "const"),
        ({"$ref": "other.json#/a"}, r"\$ref .* must point into this schema"),
        ({"$ref": "#/$defs/none"}, r"\$ref .* has no target"),
        (make_object_schema(a={"$id": "a.json", "items": {"$ref": "#"}}), r"#/properties/a/items: \$ref .* inner \$id"),
        ({"$ref": "#/$defs/a/items", "$defs": {"a": {"$id": "a", "items": {"$ref": "#/$defs/a"}}}}, r"inner \$id"),
        (make_object_schema(next={"$ref": "#"}), r"\$ref always recurs"),
        ({"type": "array", "items": {"$ref": "#"}, "minItems": 1}, r"\$ref always recurs"),
        ({"type": "object", "$ref": "#"}, r"\$ref .* back to itself"),
        (make_nested_schema(60), "nested"),
        (make_reference_chain(20_000, lambda ref: ref), "too large"),
        (
            make_reference_chain(
                20, lambda ref: make_object_schema(a=ref | {"type": "object"}, b=ref | {"type": "object"})
            ),
            "too large",
        ),
        ({"description": "x" * 2**20}, "too large"),
    ],
)
def test_unenforceable_schema_error_names_keyword(schema, expected_message):
    with pytest.raises(InputError, match=expected_message):
        ConstrainedDecoder(json_schema=schema)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"regex": "("}, "regex .*unclosed group"),
        ({"regex": r"[^\s\S]"}, "no text can match"),
        ({"regex": "a?" * 5000}, "limit"),
        ({"regex": 1}, "regex must be a string"),
        ({"grammar": "start: other"}, "other"),
        ({"grammar": "root ::= other"}, "no rule named 'other'"),
        ({"grammar": 'root ::= "a"\nb ::= "b'}, "line 2"),
        ({"grammar": r'root ::= "\q"'}, "escape"),
        ({"grammar": 'start: %json {"x-guidance": {"lenient": true}}'}, "x-guidance"),
        ({"grammar": "start: a\na[temperature=0.5]: /.*/"}, "temperature"),
        ({"grammar": "".join(f"r{i}: r{i + 1}\n" for i in range(3000))}, "too large"),
        ({"regex": "a", "json_mode": True}, "json_mode and regex"),
        ({"json_mode": True, "ignore_eos": True}, "ignore_eos"),
    ],
)
def test_invalid_constraint_options_raise_input_error(options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        ConstrainedDecoder(**options)
