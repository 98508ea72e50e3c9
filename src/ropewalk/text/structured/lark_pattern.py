"""Converts a Lark grammar without recursion to one regular expression.

A custom tool's input is written inside a string of the model's call format, where only a regular expression can apply:
a grammar's lexer would not see through JSON's escapes.
"""

import json
import re

from ropewalk.text.structured.keywords import MAX_PATTERN_LENGTH

_MAX_DEPTH = 50
_TOKEN_PATTERN = re.compile(
    r"""(?P<space> \s+ | (?://|\#).* | ->\s*\w+ )
    | %import \s+ common (?: \. | \s*\( ) (?P<imports> \w+ (?: \s*,\s* \w+ )* ) \)? (?! \w | \s*-> )
    | [?!]?? (?P<rule> [A-Za-z_][\w-]* ) (?: \.\d+ )? [ \t]* :
    | (?P<name> [A-Za-z_][\w-]* )
    | (?P<range> "(?:[^"\\]|\\.)+" \s*\.\.\s* "(?:[^"\\]|\\.)+" )
    | (?P<literal> "(?:[^"\\\n]|\\.)*" i? )
    | (?P<regex> /(?:[^/\\\n]|\\.)+/ [is]* )
    | (?P<repetition> ~ \s* \d+ (?: \s*\.\.\s* \d+ )? | \{ \d* ,? \d* \} )
    | (?P<operator> [()\[\]|*+?] )
    | (?P<unknown> .+ )""",
    re.VERBOSE,
)
_OPERATORS = {"(": "(?:", "[": "(?:", "]": ")?"}
_FLOAT = r"(?:\d+\.\d*|\.\d+)(?:[eE][+-]?\d+)?|\d+[eE][+-]?\d+"
_COMMON_TERMINALS = {
    "DIGIT": r"\d",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": r"\d+",
    "SIGNED_INT": r"[+-]?\d+",
    "DECIMAL": r"\d+\.\d*|\.\d+",
    "FLOAT": _FLOAT,
    "NUMBER": rf"{_FLOAT}|\d+",
    "SIGNED_NUMBER": rf"[+-]?(?:{_FLOAT}|\d+)",
    "ESCAPED_STRING": r'"(?:[^"\\]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": r"[A-Za-z_]\w*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
}


def convert_lark_to_pattern(source: str) -> str:
    """Return a pattern for the sentences of `source`. Raises ValueError if it is recursive, large or unsupported."""
    rules: dict[str, list[tuple[str, str]]] = {}  # name -> (group name in _TOKEN_PATTERN, text) of each token
    body = None
    for match in _TOKEN_PATTERN.finditer(source):
        token_type = str(match.lastgroup)
        text = match[token_type]
        if token_type == "rule":
            body = rules[text] = []
        elif token_type == "imports":
            names = set(re.findall(r"\w+", text)) & _COMMON_TERMINALS.keys()
            rules |= {name: [("regex", f"/{_COMMON_TERMINALS[name]}/")] for name in names}
        elif token_type != "space":
            if token_type == "unknown" or body is None:
                raise ValueError(f"{match[0][:40]!r} is not supported")
            body.append((token_type, text))

    def expand_rule(name: str, parents: tuple[str, ...]) -> str:
        if name in parents or len(parents) > _MAX_DEPTH or name not in rules:
            raise ValueError(f"the rule {name!r} is {'recursive' if name in rules else 'undefined'}")
        pattern = ""
        for token_type, text in rules[name]:
            pattern += expand_rule(text, (*parents, name)) if token_type == "name" else _convert_token(token_type, text)
            if len(pattern) > MAX_PATTERN_LENGTH:
                raise ValueError(f"it expands to a pattern of over {MAX_PATTERN_LENGTH:,} characters")
        return f"(?:{pattern})"

    return expand_rule("start", ())


def _convert_token(token_type: str, text: str) -> str:
    if token_type == "range":
        return f"[{'-'.join(re.escape(json.loads(end)) for end in re.findall(r'\"(?:[^\"\\]|\\.)+\"', text))}]"
    if token_type == "literal":
        return f"(?{'i' if text.endswith('i') else ''}:{re.escape(json.loads(text.removesuffix('i')))})"
    if token_type == "regex":
        pattern, _, flags = text[1:].rpartition("/")
        return f"(?{flags}:{pattern})"
    if text.startswith("~"):
        return f"{{{','.join(re.findall(r'\d+', text))}}}"
    return _OPERATORS.get(text, text)
