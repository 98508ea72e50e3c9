"""The notations in which models write a tool call's arguments. Formatters, parsers and grammars derive from them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

GEMMA_QUOTE = '<|"|>'


@dataclass(frozen=True)
class ObjectLayout:
    """An object is `opening`, its members with `separator` between them, and `closing`.

    A member is `key_prefix`, the key, `key_suffix`, the value, and `value_suffix`.
    """

    opening: str = "{"
    key_prefix: str = '"'
    key_suffix: str = '": '
    value_suffix: str = ""
    separator: str = ", "
    closing: str = "}"
    # "json": in double quotes, with escapes. "python": in either kind of quotes. "gemma": between two GEMMA_QUOTEs,
    # without escapes. "raw": everything up to `value_suffix`.
    string_style: Literal["json", "python", "gemma", "raw"] = "json"
    python_literals: bool = False  # whether True, False and None are accepted besides true, false and null


@dataclass(frozen=True)
class ArgumentSyntax:
    """The layout of the arguments themselves, and of the arrays and objects inside them."""

    root: ObjectLayout = ObjectLayout()
    nested: ObjectLayout = ObjectLayout()
    sorts_keys: bool = False  # the model was trained on keys in alphabetical order
    flexible_whitespace: bool = False  # a space or an indented line break may surround punctuation

    def format_arguments(self, arguments: Mapping[str, Any]) -> str:
        """Return `arguments` as chat templates render them."""
        return self._format_object(arguments, self.root)

    def _format_object(self, members: Mapping[str, Any], layout: ObjectLayout) -> str:
        texts = []
        for key in sorted(members, key=str.lower) if self.sorts_keys else members:
            key_text = json.dumps(str(key), ensure_ascii=False)[1:-1] if layout.key_prefix == '"' else key
            value_text = self._format_value(members[key], layout)
            texts.append(layout.key_prefix + key_text + layout.key_suffix + value_text + layout.value_suffix)
        return layout.opening + layout.separator.join(texts) + layout.closing

    def _format_value(self, value: Any, layout: ObjectLayout) -> str:
        if isinstance(value, Mapping):
            return self._format_object(value, self.nested)
        if isinstance(value, list | tuple):
            return f"[{self.nested.separator.join(self._format_value(item, self.nested) for item in value)}]"
        if isinstance(value, str) and layout.string_style in ("raw", "gemma"):
            return value if layout.string_style == "raw" else GEMMA_QUOTE + value + GEMMA_QUOTE
        return repr(value) if layout.string_style == "python" else json.dumps(value, ensure_ascii=False)


def _make_tag_syntax(key_prefix: str, key_suffix: str, value_suffix: str, closing: str) -> ArgumentSyntax:
    root = ObjectLayout(
        opening="",
        key_prefix=key_prefix,
        key_suffix=key_suffix,
        value_suffix=value_suffix,
        separator="",
        closing=closing,
        string_style="raw",
        python_literals=True,  # some templates render a boolean with Jinja's `string` filter
    )
    return ArgumentSyntax(root=root)


_GEMMA_LAYOUT = ObjectLayout(key_prefix="", key_suffix=":", separator=",", string_style="gemma", python_literals=True)
_PYTHON_LAYOUT = ObjectLayout(string_style="python", python_literals=True)

JSON_SYNTAX = ArgumentSyntax()
FLEXIBLE_JSON_SYNTAX = ArgumentSyntax(flexible_whitespace=True)
XML_SYNTAX = _make_tag_syntax("<parameter=", ">\n", "\n</parameter>\n", "</function>")
GLM_SYNTAX = _make_tag_syntax("<arg_key>", "</arg_key><arg_value>", "</arg_value>", "</tool_call>")
MULTILINE_GLM_SYNTAX = _make_tag_syntax("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n", "</tool_call>")
GEMMA_SYNTAX = ArgumentSyntax(root=_GEMMA_LAYOUT, nested=_GEMMA_LAYOUT, sorts_keys=True)
PYTHON_SYNTAX = ArgumentSyntax(
    root=replace(_PYTHON_LAYOUT, opening="(", key_prefix="", key_suffix="=", closing=")"), nested=_PYTHON_LAYOUT
)
