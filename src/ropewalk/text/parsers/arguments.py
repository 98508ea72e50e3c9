"""Streaming parsers that convert a tool call's arguments from the model's notation to JSON text.

A grammar constrains every call, so these parsers only receive text that is valid in its notation.
"""

import json
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NamedTuple, Protocol

from ropewalk.text.parsers.argument_syntax import GEMMA_QUOTE, ArgumentSyntax, ObjectLayout
from ropewalk.text.parsers.markers import split_at_marker

type TypeLookup = Callable[[str], Collection[str]]  # an argument's name -> the JSON Schema types that it allows

_JSON_STRUCTURE_PATTERN = re.compile(r'\\.?|["{}]', re.DOTALL)
_JSON_STRING_PREFIX_PATTERN = re.compile(
    r'(?:[^"\\]|\\[^u]|\\u[dD][89abAB]\w\w\\u\w{4}|\\u(?![dD][89abAB])\w{4})*'  # never splits a surrogate pair
)
_SCALAR_PATTERN = re.compile(r"[\w.+-]+")
_PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}
_TYPE_NAMES = {dict: "object", list: "array", bool: "boolean", int: "integer", float: "number", type(None): "null"}


class ArgumentDelta(NamedTuple):
    json_text: str  # the next chunk of the arguments, as JSON regardless of the model's format
    consumed_length: int  # characters of the input; the remainder is passed again with the next chunk
    is_complete: bool


class ArgumentParser(Protocol):
    """Incrementally converts the arguments of one tool call to JSON text."""

    def parse_chunk(self, text: str) -> ArgumentDelta:
        """Consume as much of `text` as is unambiguous, up to the end of the arguments."""


def create_argument_parser(syntax: ArgumentSyntax, get_types: TypeLookup) -> ArgumentParser:
    """Return a parser for the arguments of one call in `syntax`."""
    if syntax.root.string_style == "raw":
        return TagArgumentParser(syntax.root, get_types)
    return JsonArgumentParser() if syntax.root.string_style == "json" else LiteralArgumentParser(syntax)


class JsonArgumentParser(ArgumentParser):
    """Passes a JSON object through unchanged, and finds its end by matching braces."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = False

    def parse_chunk(self, text: str) -> ArgumentDelta:
        for match in _JSON_STRUCTURE_PATTERN.finditer(text):
            if match[0] == "\\":  # the escaped character is in the next chunk
                return ArgumentDelta(text[: match.start()], consumed_length=match.start(), is_complete=False)
            if match[0] == '"':
                self._in_string = not self._in_string
            elif not self._in_string and match[0] in "{}":
                self._depth += 1 if match[0] == "{" else -1
                if self._depth <= 0:
                    return ArgumentDelta(text[: match.end()], consumed_length=match.end(), is_complete=True)
        return ArgumentDelta(text, consumed_length=len(text), is_complete=False)


class _StepParser(ArgumentParser):
    """Calls `_parse_step` until it consumes nothing. A step returns its JSON text and its consumed length."""

    _is_complete = False

    def parse_chunk(self, text: str) -> ArgumentDelta:
        json_chunks = []
        offset = 0
        while offset < len(text) and not self._is_complete:
            json_text, length = self._parse_step(text[offset:])
            if not length:
                break
            json_chunks.append(json_text)
            offset += length
        return ArgumentDelta("".join(json_chunks), consumed_length=offset, is_complete=self._is_complete)

    def _parse_step(self, text: str) -> tuple[str, int]:
        raise NotImplementedError


class TagArgumentParser(_StepParser):
    """Parses `<parameter=key>value</parameter>` and the like. Strings are unquoted, so types come from the schema."""

    def __init__(self, layout: ObjectLayout, get_types: TypeLookup) -> None:
        self._layout = layout
        self._get_types = get_types
        self._has_members = False
        self._value_types: Collection[str] | None = None  # None between members

    def _parse_step(self, text: str) -> tuple[str, int]:
        layout = self._layout
        if self._value_types is not None:
            return self._parse_value(text, self._value_types)
        if text.startswith(layout.closing):
            self._is_complete = True
            return "}" if self._has_members else "{}", len(layout.closing)
        head, found, _ = text.partition(layout.key_suffix)
        if not found:
            return "", 0
        key = head.removeprefix(layout.key_prefix)
        self._value_types = set(self._get_types(key))
        json_text = f'{", " if self._has_members else "{"}"{_escape_string(key)}": '
        self._has_members = True
        return json_text + ('"' if self._value_types == {"string"} else ""), len(head + found)

    def _parse_value(self, text: str, types: Collection[str]) -> tuple[str, int]:
        """Stream a string. Buffer any other value, since only its complete text determines its type."""
        value, is_complete = split_at_marker(text, self._layout.value_suffix)
        if not is_complete:
            return (_escape_string(value), len(value)) if types == {"string"} else ("", 0)
        self._value_types = None
        json_text = _escape_string(value) + '"' if types == {"string"} else _convert_raw_value(value, types)
        return json_text, len(value + self._layout.value_suffix)


class LiteralArgumentParser(_StepParser):
    """Parses notations that differ from JSON in their quotes, keys and constants: Gemma 4's and Python's."""

    def __init__(self, syntax: ArgumentSyntax) -> None:
        self._syntax = syntax
        self._quotes = (GEMMA_QUOTE,) if syntax.root.string_style == "gemma" else ("'", '"')
        self._open_quote = ""
        self._brackets: list[str] = []  # "{" or "[" for each open container
        self._expects_key = False

    def _parse_step(self, text: str) -> tuple[str, int]:
        if self._open_quote:
            return self._parse_string(text)
        character = text[0]
        for quote in self._quotes:
            if text.startswith(quote):
                self._open_quote = quote
                self._expects_key = False
                return '"', len(quote)
            if quote.startswith(text):
                return "", 0
        if character in "}])":
            self._brackets.pop()
            self._is_complete = not self._brackets
            self._expects_key = False
            return "]" if character == "]" else "}", 1
        if character == " ":
            return "", 1
        if self._expects_key:
            layout = self._syntax.root if len(self._brackets) == 1 else self._syntax.nested
            key, found, _ = text.partition(layout.key_suffix)
            self._expects_key = not found
            return (f'"{_escape_string(key)}": ', len(key + found)) if found else ("", 0)
        if character in "{[(":
            self._brackets.append("[" if character == "[" else "{")
        if character in "{[(,":
            self._expects_key = self._brackets[-1] == "{"
            return ", " if character == "," else self._brackets[-1], 1
        if not (match := _SCALAR_PATTERN.match(text)):
            return ": ", 1  # after a quoted key
        return (_PYTHON_LITERALS.get(match[0], match[0]), match.end()) if match.end() < len(text) else ("", 0)

    def _parse_string(self, text: str) -> tuple[str, int]:
        if text.startswith(self._open_quote):
            length = len(self._open_quote)
            self._open_quote = ""
            return '"', length
        if self._open_quote != GEMMA_QUOTE:
            if text[0] == "\\":  # every escape but \' is also JSON's
                return ("'" if text[1] == "'" else text[:2], 2) if len(text) > 1 else ("", 0)
            text = text.partition("\\")[0]
        content, _ = split_at_marker(text, self._open_quote)
        return _escape_string(content), len(content)


class InputDecoder:
    """Incrementally extracts a custom tool's text from its arguments, which are `{"input": text}` in JSON."""

    def __init__(self) -> None:
        self._buffer = ""
        self._is_in_string = False

    def decode_chunk(self, json_text: str) -> str:
        """Append `json_text` to the arguments, and return the text that it completes."""
        self._buffer += json_text
        if not self._is_in_string:
            if self._buffer.count('"') < 3:
                return ""
            self._buffer = self._buffer.split('"', 3)[3]
            self._is_in_string = True
        content = _JSON_STRING_PREFIX_PATTERN.findall(self._buffer)[0]
        self._buffer = self._buffer[len(content) :]
        return str(json.loads(f'"{content}"'))


def _escape_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _convert_raw_value(text: str, types: Collection[str]) -> str:
    """Return `text` as JSON: as a value of one of `types` other than "string" if it is one, or else as a string."""
    json_text = _PYTHON_LITERALS.get(text, text)
    with suppress(ValueError, RecursionError):
        value = json.loads(json_text)
        json.dumps(value, allow_nan=False)
        type_name = _TYPE_NAMES.get(type(value))
        if "string" not in types or type_name in types or (type_name == "integer" and "number" in types):
            return json_text
    return f'"{_escape_string(text)}"'
