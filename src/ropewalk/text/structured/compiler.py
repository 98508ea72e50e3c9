"""Compiles a normalized JSON Schema to a Lark grammar, in JSON or in another `ArgumentSyntax`.

llguidance's own compiler handles only JSON, and fixes the order of all keys. Here, required keys keep their order and
optional keys may come anywhere, once each: a parametric rule tracks the keys so far in its 64-bit parameter.
"""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ropewalk.text.memoization import memoize_by_size
from ropewalk.text.parsers.argument_syntax import GEMMA_QUOTE, JSON_SYNTAX, ArgumentSyntax, ObjectLayout
from ropewalk.text.parsers.tool_calls import build_lark_literal, quote_lark_text
from ropewalk.text.structured.alternatives import Conjunction, SchemaExpander, get_type_name, get_types
from ropewalk.text.structured.matcher import get_start_error, matches_text
from ropewalk.text.structured.pattern import escape_text, translate_pattern
from ropewalk.text.structured.schema import MAX_SUBSCHEMAS, NormalizedSchema, Schema
from ropewalk.text.structured.terminals import (
    FORMAT_PATTERNS,
    STRING_KEYWORDS,
    build_number_terminal,
    build_string_terminal,
    exclude_substring,
)
from ropewalk.text.tokenizer.tokenizer import SpecialTokenMatcher

_WHITESPACE = r"/( |\n[ \t]{0,32})?/"
_UNESCAPED_JSON_TEXT = r'/[^"\\\x00-\x1f\x7f]*/'
_JSON_TEXT = r'/([^"\\\x00-\x1f\x7f]|\\["\\bfnrt])*/'
_UNESCAPED_PYTHON_TEXT = r"/[^'\\\x00-\x08\x0b-\x1f\x7f]*/"
_PYTHON_STRING = r"""/'([^'\\\x00-\x08\x0b-\x1f\x7f]|\\[\\'"nrt])*'/"""
_BARE_KEY_PATTERN = r"""[^\s:=,<>"'(){}\[\]][^\n:=,<>"'(){}\[\]]*"""

# The parameter of an object's rule: one bit for each optional key, one for all undeclared keys, and a counter.
_UNDECLARED_BIT = 53
_OPTIONAL_BITS = f"[0:{_UNDECLARED_BIT + 1}]"
_ORDERED_INDEX = f"[{_UNDECLARED_BIT + 1}:64]"  # of the next key among those that keep their order
_NO_MARKERS = SpecialTokenMatcher({})


class _Members(NamedTuple):
    """Lark expressions for an object's members."""

    required: list[str]
    optional: list[str]
    undeclared: list[str]


def compile_schema(schema: NormalizedSchema, syntax: ArgumentSyntax, markers: SpecialTokenMatcher = _NO_MARKERS) -> str:
    """Return the Lark grammar of the values that match `schema`.

    `markers` holds the delimiters that are single tokens in the model's vocabulary. Raises InputError if no value
    matches, or the grammar is too large.
    """
    expander = SchemaExpander(schema)
    compiler = _Compiler(expander, syntax, markers)
    if syntax.root == syntax.nested:
        start = compiler.compile_value([schema.root], syntax.root)
    else:
        objects = [conjunction for conjunction in expander.expand([schema.root]) if "object" in get_types(conjunction)]
        start = _join_alternatives(compiler.compile_object(conjunction, syntax.root) for conjunction in objects)
    if start is None:
        raise schema.build_error("#", "no value matches it")
    return compiler.build_grammar(start)


class _Compiler:
    """Each `compile` method returns a Lark expression, or None if no value matches."""

    def __init__(self, expander: SchemaExpander, syntax: ArgumentSyntax, markers: SpecialTokenMatcher) -> None:
        self._expander = expander
        self._syntax = syntax
        self._markers = markers
        self._rules: list[str] = []
        self._names: dict[str, str] = {}  # by definition
        self._value_rules: dict[tuple[str, ObjectLayout], str | None] = {}  # by schemas

    def build_grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def compile_value(self, schemas: Sequence[Schema], layout: ObjectLayout) -> str | None:
        """Match a value that satisfies all of `schemas`, and then `layout.value_suffix`."""
        conjunctions = self._expander.expand(schemas)
        key = json.dumps(conjunctions), layout
        if key not in self._value_rules:
            if len(self._value_rules) > MAX_SUBSCHEMAS:
                raise self._expander.build_size_error()
            name = self._value_rules[key] = f"value{len(self._value_rules)}"  # a recursive schema refers to it
            if layout.string_style == "raw" and any(map(_allows_any_string, conjunctions)):
                body = self._compile_string([], layout)  # which includes the text of every other value
            else:
                body = _join_alternatives(self._compile_conjunction(each, layout) for each in conjunctions)
            if body is None:
                self._value_rules[key] = None
            else:
                self._rules.append(f"{name}: {body}")
        return self._value_rules[key]

    def compile_object(self, conjunction: Conjunction, layout: ObjectLayout) -> str | None:
        members = self._compile_members(conjunction, layout)
        if members is None:
            return None
        required, optional, undeclared = members
        min_count = max([0, *(schema.get("minProperties", 0) for schema in conjunction)]) - len(required)
        max_counts = [schema["maxProperties"] - len(required) for schema in conjunction if "maxProperties" in schema]
        max_count = min(max_counts, default=None)  # like `min_count`, of the members that are not required
        if len(required) + len(optional) >= 1 << 64 - _UNDECLARED_BIT - 1:  # merged schemas can overflow the counter
            raise self._expander.build_size_error()
        if min_count > len(optional) + bool(undeclared) or (max_count is not None and max_count < max(0, min_count)):
            return None
        opening = self._build_punctuation(layout.opening, before=False)
        separator = self._build_punctuation(layout.separator)
        closing = self._build_punctuation(layout.closing, after=False)
        if not optional and not undeclared:
            return f"{opening} {f' {separator} '.join(required)} {closing}"

        # Optional keys for which the parameter has no bit follow the required ones, in order, and may be skipped.
        overflow = optional[_UNDECLARED_BIT:] if max_count is None else []
        has_room = "true" if max_count is None else f"bit_count_lt({_OPTIONAL_BITS}, {min(max_count, 64)})"
        has_required = f"ge({_ORDERED_INDEX}, {len(required)})"
        # Undeclared keys come after the required ones, which a model could otherwise postpone forever.
        undeclared_limit = "true" if max_count is None else f"and(bit_clear({_UNDECLARED_BIT}), {has_room})"
        undeclared_condition = f"and({has_required}, {undeclared_limit})"
        transitions = [
            *((member, f"incr({_ORDERED_INDEX})", f"eq({_ORDERED_INDEX}, {i})") for i, member in enumerate(required)),
            *(
                (member, f"set_bit({bit})", f"and(bit_clear({bit}), {has_room})")
                for bit, member in enumerate(optional[:_UNDECLARED_BIT])
            ),
            *((member, f"set_bit({_UNDECLARED_BIT})", undeclared_condition) for member in undeclared),
        ]
        is_complete = f"and({has_required}, bit_count_ge({_OPTIONAL_BITS}, {max(0, min_count)}))"
        first, rest, later = (f"{name}{len(self._rules)}" for name in ("first", "rest", "later"))
        last_index = len(required) + len(overflow) - 1
        # Each `""?` below avoids a panic of llguidance on an alternative that is only a parametric reference.
        for name, prefix in ((first, ""), (rest, separator)):
            alternatives = [f"{prefix} {member} {rest}::{update} %if {test}" for member, update, test in transitions]
            alternatives.append(f"{closing} %if {is_complete}")
            if overflow:
                alternatives.append(
                    f'{prefix} ""? {later}::_ %if and({has_required}, le({_ORDERED_INDEX}, {last_index}))'
                )
            self._rules.append(f"{name}::_: " + "\n | ".join(alternatives))
        if overflow:
            alternatives = [
                f"{member} {rest}::incr({_ORDERED_INDEX}) %if eq({_ORDERED_INDEX}, {index})"
                for index, member in enumerate(overflow, len(required))
            ]
            alternatives.append(f'""? {later}::incr({_ORDERED_INDEX}) %if lt({_ORDERED_INDEX}, {last_index})')
            self._rules.append(f"{later}::_: " + "\n | ".join(alternatives))
        return f"{opening} {first}::0x0"

    def _compile_members(self, conjunction: Conjunction, layout: ObjectLayout) -> _Members | None:
        required_keys = dict.fromkeys(key for schema in conjunction for key in schema.get("required", ()))
        keys = list(
            dict.fromkeys(key for schema in conjunction for key in schema.get("properties", ())) | required_keys
        )
        members = _Members([], [], [])
        name_terminal = self._build_name_terminal(conjunction)
        is_allowed = matches_text(f"start: KEY\nKEY: {name_terminal}", keys) if name_terminal else [True] * len(keys)
        forbidden_keys = {key for key, allowed in zip(keys, is_allowed, strict=True) if not allowed}
        for key in sorted(keys, key=str.lower) if self._syntax.sorts_keys else keys:
            value = self.compile_value(self._expander.get_property_schemas(conjunction, key), layout)
            if value and key not in forbidden_keys:
                member = f"{self._build_key(key, layout)} {value}"
                (members.required if key in required_keys else members.optional).append(member)
            elif key in required_keys:
                return None
        patterns = list(dict.fromkeys(key for schema in conjunction for key in schema.get("patternProperties", ())))
        key_text, declared_texts = f"/{_BARE_KEY_PATTERN}/", keys
        if layout.key_prefix == '"':  # a pattern would not see through escapes
            key_text = _UNESCAPED_JSON_TEXT if patterns or name_terminal or layout.python_literals else _JSON_TEXT
            declared_texts = [json.dumps(key, ensure_ascii=False)[1:-1] for key in keys]
        for pattern in [*patterns, None]:
            if value := self.compile_value(self._expander.get_undeclared_schemas(conjunction, pattern), layout):
                operands = [
                    key_text,
                    *([f"({name_terminal})"] if name_terminal else []),
                    *(f"{'' if p == pattern else '~'}({build_string_terminal([{'pattern': p}])})" for p in patterns),
                    *([f"~/{'|'.join(map(escape_text, declared_texts)) or '()'}/"] if keys else []),
                ]
                terminal = " & ".join(operands)
                if not (name_terminal or patterns) or not _is_unsatisfiable(f"KEY\nKEY: {terminal}"):
                    members.undeclared.append(f"{self._wrap_key(terminal, layout)} {value}")
        return members

    def _build_name_terminal(self, conjunction: Conjunction) -> str | None:
        """Return a terminal for the keys that `propertyNames` allows, or None if it allows all."""
        names = self._expander.expand([schema.get("propertyNames", True) for schema in conjunction])
        if any(map(_allows_any_string, names)):
            return None
        alternatives = []
        for name in filter(lambda name: "string" in get_types(name), names):
            if any("enum" in schema for schema in name):
                alternatives += [quote_lark_text(key) for key in self._filter_enum(name) if isinstance(key, str)]
            else:
                alternatives.append(build_string_terminal(name))
        return " | ".join(alternatives) or r"/[^\s\S]/"

    def _compile_conjunction(self, conjunction: Conjunction, layout: ObjectLayout) -> str | None:
        if any("enum" in schema for schema in conjunction):
            return self._compile_constants(self._filter_enum(conjunction), layout)
        types = get_types(conjunction)
        constants = [value for value in (True, False, None) if get_type_name(value) in types]
        alternatives = [self._compile_constants(constants, layout)]
        if "string" in types:
            alternatives.append(self._compile_string(conjunction, layout))
        others = [
            self._compile_number(conjunction, is_integer="number" not in types) if "integer" in types else None,
            self._compile_array(conjunction) if "array" in types else None,
            self.compile_object(conjunction, self._syntax.nested) if "object" in types else None,
        ]
        suffix = build_lark_literal(layout.value_suffix, self._markers)
        return _join_alternatives([*alternatives, *(f"{other} {suffix}" for other in others if other)])

    def _filter_enum(self, conjunction: Conjunction) -> list[Any]:
        """Return the values that are in every `enum` of `conjunction`, and satisfy its other keywords."""
        enums = [
            {_get_identity(value): value for value in schema["enum"]} for schema in conjunction if "enum" in schema
        ]
        values = [value for identity, value in enums[0].items() if all(identity in enum for enum in enums)]
        others = [{keyword: schema[keyword] for keyword in schema.keys() - {"enum"}} for schema in conjunction]
        if all(schema.keys() <= {"type"} for schema in others):
            types = get_types(conjunction)
            return [value for value in values if get_type_name(value) in types]
        compiler = _Compiler(self._expander, JSON_SYNTAX, _NO_MARKERS)
        start = compiler.compile_value(others, JSON_SYNTAX.root)
        texts = [json.dumps(value, ensure_ascii=False) for value in values]
        matches = matches_text(compiler.build_grammar(start), texts) if start else [False] * len(texts)
        return [value for value, is_match in zip(values, matches, strict=True) if is_match]

    def _compile_constants(self, values: list[Any], layout: ObjectLayout) -> str | None:
        """Match any of `values`. Scalars share one terminal, since an enum can have thousands."""
        suffix = build_lark_literal(layout.value_suffix, self._markers)
        containers = [self._compile_container(value) for value in values if isinstance(value, dict | list)]
        alternatives = [f"{container} {suffix}" for container in containers]
        texts: list[str] = []
        quoted_texts: list[str] = []  # between Gemma's quotes
        for value in values:
            json_text = json.dumps(value, ensure_ascii=False)
            if isinstance(value, dict | list):
                continue
            if not isinstance(value, str):
                texts += [json_text, repr(value)] if layout.python_literals else [json_text]
            elif layout.string_style == "python":
                texts += json_text, "'" + json_text[1:-1].replace('\\"', '"').replace("'", "\\'") + "'"
            elif layout.string_style == "gemma":
                quoted_texts.append(value)
            else:
                texts.append(value if layout.string_style == "raw" else json_text)
        for opening, group, closing in (("", texts, layout.value_suffix), (GEMMA_QUOTE, quoted_texts, GEMMA_QUOTE)):
            if group:
                alternatives.append(self._wrap_terminal(opening, " | ".join(map(quote_lark_text, group)), closing))
        return _join_alternatives(alternatives)

    def _compile_container(self, value: dict[str, Any] | list[Any]) -> str | None:
        if isinstance(value, list):
            items = [{"enum": [item]} for item in value]
            return self._compile_array([{"prefixItems": items, "items": False, "minItems": len(value)}])
        properties = {key: {"enum": [item]} for key, item in value.items()}
        schema = {"properties": properties, "required": list(value), "additionalProperties": False}
        return self.compile_object([schema], self._syntax.nested)

    def _compile_number(self, conjunction: Conjunction, is_integer: bool) -> str | None:
        terminal = build_number_terminal(conjunction, is_integer)
        return (
            None
            if "%regex" in terminal and _is_unsatisfiable(f"NUMBER\nNUMBER: {terminal}")
            else self._define(terminal)
        )

    def _compile_string(self, conjunction: Conjunction, layout: ObjectLayout) -> str | None:
        schemas = [{key: schema[key] for key in STRING_KEYWORDS if key in schema} for schema in conjunction]
        schemas = list(filter(None, schemas))
        json_string = self._build_json_string(schemas)
        if schemas and json_string and _is_unsatisfiable(json_string):
            return None
        text = build_string_terminal(schemas)
        if layout.string_style in ("raw", "gemma"):
            opening, closing = ("", layout.value_suffix) if layout.string_style == "raw" else (GEMMA_QUOTE, GEMMA_QUOTE)
            return self._wrap_terminal(opening, exclude_substring(text, closing.rstrip()), closing)
        if json_string:
            rule = self._define(json_string, prefix="string")
        else:
            rule = self._wrap_terminal('"', f"{text} & {_UNESCAPED_JSON_TEXT}", '"')
        if layout.string_style == "json":
            return rule
        single_quoted = (
            self._wrap_terminal("'", f"{text} & {_UNESCAPED_PYTHON_TEXT}", "'") if schemas else _PYTHON_STRING
        )
        return f"({rule} | {single_quoted})"

    @staticmethod
    def _build_json_string(schemas: list[dict[str, Any]]) -> str | None:
        """Delegate a JSON string to llguidance, which handles escapes. Return None if it must not match a pattern."""
        parts = []
        for schema in schemas:
            parts.append({keyword: value for keyword, value in schema.items() if keyword != "pattern"})
            if schema.get("format") in ("date", "date-time"):  # llguidance allows February 29 in every year
                parts[-1]["pattern"] = f"^{FORMAT_PATTERNS[parts[-1].pop('format')]}$"
            if "pattern" in schema:
                required, forbidden = translate_pattern(schema["pattern"])
                if forbidden:
                    return None
                parts += [{"pattern": f"^{regex}$"} for regex in required]
        options = {"type": "string", "x-guidance": {"whitespace_flexible": False}}
        return f"%json {json.dumps(options | ({'allOf': parts} if parts else {}))}"

    def _compile_array(self, conjunction: Conjunction) -> str | None:
        layout = self._syntax.nested
        min_count = max([0, *(schema.get("minItems", 0) for schema in conjunction)])
        max_count = min((schema["maxItems"] for schema in conjunction if "maxItems" in schema), default=None)
        prefix_count = max([1, *(len(schema.get("prefixItems", ())) for schema in conjunction)])
        items = []  # one for each of the first `prefix_count` items, and one for all later items
        for index in range(prefix_count + 1):
            schemas = [self._expander.get_item_schema(schema, index) for schema in conjunction]
            if index == max_count or not (item := self.compile_value(schemas, layout)):
                max_count = index
                break
            items.append(item)
        if max_count is not None and max_count < min_count:
            return None
        separator = self._build_punctuation(layout.separator)
        body = ""
        if len(items) > prefix_count:
            max_repeats = "" if max_count is None else max_count - prefix_count
            body = f"({separator} {items.pop()}){{{max(0, min_count - prefix_count)},{max_repeats}}}"
        for index in reversed(range(len(items))):
            body = self._define(f"{separator if index else ''} {items[index]} {body}", prefix="items")
            body += "" if index < min_count else "?"
        return f"{self._build_punctuation('[', before=False)} {body} {self._build_punctuation(']', after=False)}"

    def _build_key(self, key: str, layout: ObjectLayout) -> str:
        if layout.key_prefix == '"':
            return self._wrap_key(quote_lark_text(json.dumps(key, ensure_ascii=False)[1:-1]), layout)
        if not layout.key_prefix and not re.fullmatch(_BARE_KEY_PATTERN, key):
            return f"{self._compile_constants([key], layout)} {quote_lark_text(layout.key_suffix)}"
        return self._wrap_key(quote_lark_text(key), layout)

    def _wrap_key(self, terminal: str, layout: ObjectLayout) -> str:
        if self._syntax.flexible_whitespace:
            return self._wrap_terminal('"', terminal, '"') + " " + self._build_punctuation(":")
        if layout.string_style == "python" and layout.key_prefix:
            single_quoted = self._wrap_terminal("'", f"({terminal}) & {_UNESCAPED_PYTHON_TEXT}", "': ")
            return f"({self._wrap_terminal(layout.key_prefix, terminal, layout.key_suffix)} | {single_quoted})"
        return self._wrap_terminal(layout.key_prefix, terminal, layout.key_suffix)

    def _wrap_terminal(self, prefix: str, terminal: str, suffix: str) -> str:
        """Match `terminal` between two literals. Those that are plain text join its lexeme, as the lexer is greedy."""
        inner = [quote_lark_text(text) if text and self._is_text(text) else "" for text in (prefix, suffix)]
        outer = ["" if self._is_text(text) else build_lark_literal(text, self._markers) for text in (prefix, suffix)]
        return f"{outer[0]} {self._define(f'{inner[0]} ({terminal}) {inner[1]}')} {outer[1]}"

    def _build_punctuation(self, text: str, before: bool = True, after: bool = True) -> str:
        if not self._syntax.flexible_whitespace:
            return build_lark_literal(text, self._markers)
        return self._define(f"{_WHITESPACE * before} {quote_lark_text(text.strip())} {_WHITESPACE * after}")

    def _is_text(self, text: str) -> bool:
        return not any(self._markers.find_tokens(text))

    def _define(self, definition: str, prefix: str = "TERMINAL") -> str:
        """Return the name of a terminal or, with a lowercase `prefix`, a rule. Equal definitions share a name."""
        if definition not in self._names:
            self._names[definition] = f"{prefix}{len(self._names)}"
            self._rules.append(f"{self._names[definition]}: {definition}")
        return self._names[definition]


def _join_alternatives(alternatives: Iterable[str | None]) -> str | None:
    texts = list(filter(None, alternatives))
    return f"({' | '.join(texts)})" if texts else None


def _allows_any_string(conjunction: Conjunction) -> bool:
    is_restricted = any(schema.keys() & {"enum", *STRING_KEYWORDS} for schema in conjunction)
    return "string" in get_types(conjunction) and not is_restricted


@memoize_by_size
def _is_unsatisfiable(expression: str) -> bool:
    """A model that entered such an expression could not leave it."""
    error = get_start_error(f"start: {expression}")
    return "unsatisfiable" in error.lower() or "NoExtension" in error


def _get_identity(value: Any) -> str:
    """Return a key under which equal JSON values coincide, such as 1 and 1.0, but not 1 and true."""
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value, sort_keys=True)
