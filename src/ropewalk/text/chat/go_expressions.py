"""Translates the pipelines of Go's text/template to Jinja expressions.

Values keep the form of OpenAI's messages and tools, so each field of Ollama's structs is translated to a key.
"""

import ast
import json
import re
from collections import ChainMap, deque
from collections.abc import Callable
from typing import NamedTuple

TOKEN_PATTERN = re.compile(r""""(?:[^"\\\n]|\\.)*"|`[^`]*`|:=|\)[\w.]*|[(|=,]|[^\s"`()|=,:]+""")

# Go's field name: the key, and the field's zero value.
_FIELDS = {
    **{name: (name.lower(), "''") for name in ("Role", "Content", "Name", "Description", "Type", "ID")},
    **{name: (name.lower(), "''") for name in ("System", "Prompt", "Response", "Suffix")},
    **{name: (name.lower(), "[]") for name in ("Messages", "Tools", "Required", "Enum", "Images")},
    **{name: (name.lower(), "{}") for name in ("Function", "Arguments", "Parameters", "Properties", "Items")},
    "Thinking": ("reasoning_content", "''"),
    "ToolCalls": ("tool_calls", "[]"),
    "ToolName": ("name", "''"),
    "ToolCallID": ("tool_call_id", "''"),
    "AnyOf": ("anyOf", "[]"),
}
_CONSTANTS = {"true": "true", "false": "false", "nil": "none"}
_COMPARISONS = {"ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_FORMAT_VERB_PATTERN = re.compile(r"(%.?)", re.DOTALL)


class Expression(NamedTuple):
    code: str  # Jinja
    field: str = ""  # the last field that it selects, if it is a field access
    literal: str | None = None  # its value, if it is a string constant

    @property
    def text_code(self) -> str:
        """The code for this value as Go prints it. Ollama's tools and arguments print as JSON."""
        if self.literal is not None:
            return self.code
        return self.json_code if self.field == "Arguments" else f"format_value({self.code})"

    @property
    def json_code(self) -> str:
        """Arguments are spaced as models generate them, so that a call reads the same when it becomes history."""
        separators = "(', ', ': ')" if self.field == "Arguments" else "(',', ':')"
        return f"({self.code} | tojson(separators={separators}))"

    @property
    def sequence_code(self) -> str:
        """The code for indexing. In Ollama, the type of a tool's property is always a list."""
        return f"([{self.code}] if {self.code} is string else {self.code})" if self.field == "Type" else self.code


def quote_string(text: str) -> str:
    """Return a Jinja string literal."""
    return json.dumps(text, ensure_ascii=False)


def translate_pipeline(tokens: deque[str], variables: ChainMap[str, str]) -> Expression:
    """Consume commands separated by `|`, up to the end or a `)`. Raise ValueError if they are invalid or unsupported.

    `variables` maps `.`, `$` and each variable in scope to its Jinja expression.
    """
    result = _translate_command(tokens, variables, piped=[])
    while tokens and tokens[0] == "|":
        tokens.popleft()
        result = _translate_command(tokens, variables, piped=[result])
    return result


def _translate_command(tokens: deque[str], variables: ChainMap[str, str], piped: list[Expression]) -> Expression:
    function_name = tokens.popleft() if tokens and tokens[0] in _FUNCTIONS else None
    arguments = []
    while tokens and tokens[0][0] not in "|)":
        arguments.append(_translate_operand(tokens, variables))
    arguments += piped
    if function_name is None:
        if len(arguments) != 1 or piped:
            raise ValueError("a command is empty, or passes arguments to a value that is not a function")
        return arguments[0]
    try:
        return Expression(f"({_FUNCTIONS[function_name](*arguments)})")
    except TypeError:
        raise ValueError(f"{function_name} cannot take {len(arguments)} arguments") from None


def _translate_operand(tokens: deque[str], variables: ChainMap[str, str]) -> Expression:
    token = tokens.popleft()
    if token == "(":
        result = translate_pipeline(tokens, variables)
        if not tokens:
            raise ValueError("a parenthesis is not closed")
        return _select_fields(result, tokens.popleft()[1:])  # the token is `)`, or for example `).Role`
    if token[0] in '"`':
        text = token[1:-1].replace("\r", "") if token[0] == "`" else ast.literal_eval(token)
        return Expression(quote_string(text), literal=text)
    if token[0] == ".":
        return _select_fields(Expression(variables["."]), token)
    name = token.partition(".")[0]
    if name in variables:
        return _select_fields(Expression(variables[name]), token.removeprefix(name))
    if token in _CONSTANTS or re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", token):
        return Expression(_CONSTANTS.get(token, token))
    if token == "currentDate":
        return _translate_command(deque([token]), variables, piped=[])
    raise ValueError(f"{token} is undefined or not supported")


def _select_fields(value: Expression, path: str) -> Expression:
    for name in filter(None, path.split(".")):
        key, zero_value = _FIELDS.get(name, (name, None))
        # A subscript costs less than a call, but would find the methods of a dict.
        access = f".get({quote_string(key)})" if hasattr(dict, key) else f"[{quote_string(key)}]"
        value = Expression(f"({value.code}{access}{f' or {zero_value}' if zero_value else ''})", field=name)
    return value


def _translate_slice(sequence: Expression, start: Expression | None = None, stop: Expression | None = None) -> str:
    return f"{sequence.sequence_code}[{start.code if start else ''}:{stop.code if stop else ''}]"


def _translate_printf(format_string: Expression, *arguments: Expression) -> str:
    pieces = _FORMAT_VERB_PATTERN.split(format_string.literal or "")
    verbs = [verb for verb in pieces[1::2] if verb != "%%"]
    if format_string.literal is None or len(verbs) != len(arguments) or not set(verbs) <= {"%s", "%d", "%v", "%q"}:
        raise ValueError("printf needs a constant format with one %s, %d, %v or %q for each argument")
    values = iter(arguments)
    return " ~ ".join(
        (next(values).json_code if piece == "%q" else next(values).text_code)
        if piece in verbs
        else quote_string(piece.replace("%%", "%"))
        for piece in pieces
    )


def _make_comparison(operator: str) -> Callable[..., str]:
    return lambda left, right: f"{left.code} {operator} {right.code}"


_FUNCTIONS: dict[str, Callable[..., str]] = {
    **{name: _make_comparison(operator) for name, operator in _COMPARISONS.items()},
    "eq": lambda left, right, *others: f"{left.code} in [{', '.join(value.code for value in (right, *others))}]",
    "and": lambda first, *others: " and ".join(value.code for value in (first, *others)),
    "or": lambda first, *others: " or ".join(value.code for value in (first, *others)),
    "not": lambda value: f"not {value.code}",
    "len": lambda value: f"{value.sequence_code} | length",
    "index": lambda value, *indices: value.sequence_code + "".join(f"[{index.code}]" for index in indices),
    "slice": _translate_slice,
    "json": lambda value: value.json_code,
    "print": lambda *values: f"print_values([{', '.join(value.code for value in values)}])",
    "println": lambda *values: f"[{', '.join(value.text_code for value in values)}] | join(' ') ~ '\\n'",
    "printf": _translate_printf,
    "currentDate": lambda *_: "strftime_now('%Y-%m-%d')",
}
