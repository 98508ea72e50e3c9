"""Builds validated llguidance grammars for answers and tool arguments, and composes them into an output constraint."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from llguidance import regex_to_lark

from ropewalk.errors import InputError
from ropewalk.text.chat.tools import ToolChoice
from ropewalk.text.parsers.argument_syntax import FLEXIBLE_JSON_SYNTAX
from ropewalk.text.parsers.output_parser import OutputFormat, OutputParser
from ropewalk.text.parsers.reasoning import ReasoningParser
from ropewalk.text.parsers.tool_calls import ToolParser, build_lark_literal
from ropewalk.text.structured.compiler import compile_schema
from ropewalk.text.structured.gbnf import convert_gbnf_to_lark, is_gbnf
from ropewalk.text.structured.keywords import MAX_PATTERN_LENGTH, drop_null_keywords
from ropewalk.text.structured.matcher import Grammar, GrammarConstraint, TokenTrie
from ropewalk.text.structured.pattern import ANY_TEXT
from ropewalk.text.structured.schema import NormalizedSchema, normalize_json
from ropewalk.text.structured.schema_grammar import ToolSchema, compile_tool_schema, normalize_strict_schema
from ropewalk.text.tokenizer.tokenizer import SpecialTokenMatcher, validate_text

_MAX_GRAMMAR_LENGTH = 1 << 16
_MAX_RULES = 2000  # including groups and repetitions: llguidance recurses through these and can overflow its stack
_MAX_TOOL_CALLS = 32  # a small model can repeat one call indefinitely

_LARK_TOKEN_PATTERN = re.compile(
    r"""(?P<json> %json \s* ) | "(?:[^"\\\n]|\\.)*" | (?://|\#).* | (?P<regex> /(?:[^/\\\n]|\\.)+/ )
    | (?P<unsupported> \b(?:stop|temperature) ) \s* = | (?P<rule> [:(\[?*] )""",
    re.VERBOSE,
)


class ToolCallSpec(NamedTuple):
    parser: ToolParser
    choice: ToolChoice
    schemas: Mapping[str, ToolSchema]  # for each tool that may be called


def build_answer_grammar(option: str, value: object) -> Grammar:
    """Return the grammar for `option`: "json_schema", "json_mode", "regex" or "grammar".

    Raises InputError if `value` is invalid, too large, or cannot be enforced.
    """
    if option in ("json_schema", "json_mode"):
        schema = _parse_schema(value if option == "json_schema" else {"type": "object"}, option)
        return _make_lark_grammar(compile_schema(schema, FLEXIBLE_JSON_SYNTAX))
    text = validate_text(value, option)
    max_length = MAX_PATTERN_LENGTH if option == "regex" else _MAX_GRAMMAR_LENGTH
    if len(text) > max_length:
        raise InputError(f"{option} has {len(text):,} characters, and the limit is {max_length:,}.")
    if option == "regex":  # "d" restricts \d to ASCII digits
        return _make_lark_grammar(f"start: /{regex_to_lark(text, 'd') or '()'}/")
    return _make_lark_grammar(_validate_lark(convert_gbnf_to_lark(text) if is_gbnf(text) else text))


def build_output_constraint(
    token_trie: TokenTrie,
    output_format: OutputFormat,
    answer_grammar: Grammar | None,
    tool_calls: ToolCallSpec | None,
    name: str,
    prefill: str = "",
) -> GrammarConstraint:
    """Return the constraint for a complete output: optional reasoning, followed by an answer or tool calls.

    The answer continues `prefill`. Error messages refer to the constraint as `name`.
    """
    markers = token_trie.markers
    reasoning_parser = output_format.reasoning_parser
    if tool_calls and tool_calls.choice.mode == "none":
        answer_grammar = answer_grammar or _build_no_call_grammar(tool_calls.parser)
    alternatives = [[answer_grammar]] if answer_grammar else []
    if answer_grammar and reasoning_parser.answer_headers and not prefill:
        headers = " | ".join(build_lark_literal(header, markers) for header in reasoning_parser.answer_headers[:-1])
        alternatives = [[_make_lark_grammar(f"start: ({headers}) @message"), answer_grammar | {"name": "message"}]]
    if tool_calls and tool_calls.choice.mode != "none":
        call_grammars = _build_call_grammars(tool_calls, markers)
        if tool_calls.choice.mode == "auto" and not answer_grammar:
            return GrammarConstraint(token_trie, [call_grammars], name, trigger_parser=OutputParser(output_format))
        if tool_calls.choice.mode == "required":
            alternatives, prefill = [call_grammars], ""
        else:
            alternatives = [call_grammars, *alternatives]
    if output_format.reasoning_state in ("open", "continued"):
        reasoning_grammar = _build_reasoning_grammar(reasoning_parser, markers)
        alternatives = [[reasoning_grammar, root | {"name": "answer"}, *others] for root, *others in alternatives]
    constraint = GrammarConstraint(token_trie, alternatives, name)
    if prefill:
        constraint.accept_prefill(prefill)
    return constraint


def _build_reasoning_grammar(parser: ReasoningParser, markers: SpecialTokenMatcher) -> Grammar:
    """Match reasoning, then the grammar named "answer".

    The end marker may be one special token or ordinary text. An end token cannot end the reasoning.
    """
    token_alternative = ""
    if parser.end_marker in markers.ids:
        token_alternative = f"| /{ANY_TEXT}/ {build_lark_literal(parser.end_marker, markers)}"
    return _make_lark_grammar(
        f"start: (reasoning {token_alternative}) {build_lark_literal(parser.separator, markers)} @answer",
        f"reasoning[lazy]: /{ANY_TEXT}{_build_alternation([parser.end_marker])}/",
    )


def _build_call_grammars(tool_calls: ToolCallSpec, markers: SpecialTokenMatcher) -> list[Grammar]:
    """Return the grammar of a sequence of tool calls, followed by the argument grammars that it references."""
    parser, choice, schemas = tool_calls
    opening = " | ".join(build_lark_literal(text, markers) or '""' for text in parser.call_list.openings)
    separator = build_lark_literal(parser.call_list.separator, markers)
    closing = build_lark_literal(parser.call_list.closing, markers)
    repetition = ""
    if choice.parallel and not parser.single_call_only:
        if not closing:
            # The trailing newline lets a model that intended to continue with text stop, instead of forcing a call.
            separator = closing = r"/\n{0,2}/"
        repetition = f"({separator} call){{0,{_MAX_TOOL_CALLS - 1}}}"
    call_rule = parser.build_call_rule({name: f"@tool{index}" for index, name in enumerate(schemas)}, markers)
    marker_ids = tuple(markers.ids.items())
    return [
        _make_lark_grammar(f"start: ({opening}) call {repetition} {closing}", f"call: {call_rule}"),
        *(
            _make_lark_grammar(compile_tool_schema(schema, parser.syntax, marker_ids)) | {"name": f"tool{index}"}
            for index, schema in enumerate(schemas.values())
        ),
    ]


def _build_no_call_grammar(parser: ToolParser) -> Grammar:
    """Match any text that does not trigger a tool call."""
    prefix = r"\s*" if parser.single_call_only else ANY_TEXT
    call_pattern = f"{prefix}{_build_alternation(parser.triggers)}{ANY_TEXT}"
    return _make_lark_grammar("start: TEXT", f"TEXT: /{ANY_TEXT}/ & ~/{call_pattern}/")


def _build_alternation(texts: Iterable[str]) -> str:
    return regex_to_lark(f"({'|'.join(map(re.escape, texts))})")


def _make_lark_grammar(*rules: str) -> Grammar:
    return {"lark_grammar": "\n".join(rules)}


def _parse_schema(value: Any, name: str) -> NormalizedSchema:
    return normalize_strict_schema(drop_null_keywords(normalize_json(value, name)), name)


def _validate_lark(text: str) -> str:
    """Check the size limits of a Lark grammar, and return it with each `%json` schema compiled."""
    chunks: list[str] = []
    offset = copied_length = rule_count = 0
    while match := _LARK_TOKEN_PATTERN.search(text, offset):
        offset = match.end()
        rule_count += match.lastgroup == "rule"
        if rule_count > _MAX_RULES:
            raise InputError(f"grammar is too large, with over {_MAX_RULES:,} rules, groups and repetitions.")
        if match.lastgroup == "unsupported":
            raise InputError(f"grammar cannot set {match['unsupported']}; use the option of that name.")
        if match.lastgroup == "regex" and len(match[0]) > 4 * MAX_PATTERN_LENGTH:
            raise InputError(f"grammar is too large, with a pattern of over {4 * MAX_PATTERN_LENGTH:,} characters.")
        if match.lastgroup == "json":
            try:
                _, offset = json.JSONDecoder().raw_decode(text, offset)
            except (ValueError, RecursionError) as error:
                raise InputError(f"grammar has a %json that is not valid JSON: {error}") from None
            rules = compile_schema(_parse_schema(text[match.end() : offset], "json_schema"), FLEXIBLE_JSON_SYNTAX)
            chunks += text[copied_length : match.start()], f"%lark {{\n{rules}\n}}"
            copied_length = offset
    return "".join([*chunks, text[copied_length:]])
