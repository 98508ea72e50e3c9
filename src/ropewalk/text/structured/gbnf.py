"""Converts llama.cpp's GBNF to llguidance's Lark dialect.

llguidance has its own converter, but it breaks `\\u00e9`, prevents `.` from matching a newline, and compiles a
non-recursive grammar to greedy lexemes, after which `root ::= word "s"` can never terminate.
"""

import re

from ropewalk.errors import InputError

_TOKEN_PATTERN = re.compile(
    r"""(?P<space> \s+ | \#.* )
    | (?P<rule> [\w-]+ ) \s* ::=
    | (?P<name> [\w-]+ )
    | " (?P<literal> (?: [^"\\] | \\. )* ) "
    | \[ (?P<set> (?: [^]\\] | \\. )* ) ]
    | (?P<operator> [()|*+?.] | \{ \s* \d+ \s* (?: , \s* \d* \s* )? } )
    | (?P<unknown> .+ )""",
    re.VERBOSE,
)
_CHARACTER_PATTERN = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\?.", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"} | {character: character for character in '\\"[]-'}

type Token = tuple[str, str]  # (group name in _TOKEN_PATTERN, text)


def is_gbnf(text: str) -> bool:
    """Return whether `text` contains a GBNF rule definition."""
    return bool(re.search(r"^[ \t]*[\w-]+\s*::=", text, re.MULTILINE))


def convert_gbnf_to_lark(source: str) -> str:
    """Return the Lark equivalent of `source`. Raises InputError for invalid syntax or an undefined rule."""
    rules = _parse_rules(source)
    references = {name: {text for token_type, text in body if token_type == "name"} for name, body in rules.items()}
    if undefined_rules := {"root"}.union(*references.values()) - rules.keys():
        raise InputError(f"grammar has no rule named {min(undefined_rules)!r}.")
    terminals: set[str] = set()  # non-recursive rules become regular expressions, which have uppercase names in Lark
    while new_terminals := {name for name in rules.keys() - terminals if references[name] <= terminals}:
        terminals |= new_terminals
    lark_names = {name: f"{'R' if name in terminals else 'r'}{index}" for index, name in enumerate(rules)}
    lines = [
        f"{lark_names[name]}: {' '.join(_convert_token(token, lark_names) for token in body)}"
        for name, body in rules.items()
    ]
    return "\n".join([f"start: {lark_names['root']}", *lines])


def _parse_rules(source: str) -> dict[str, list[Token]]:
    rules: dict[str, list[Token]] = {}
    for match in _TOKEN_PATTERN.finditer(source):
        token_type = str(match.lastgroup)
        if token_type == "rule":
            body = rules[match[token_type]] = []
        elif token_type == "unknown" or (token_type != "space" and not rules):
            line_number = source.count("\n", 0, match.start()) + 1
            raise InputError(f"grammar is not valid GBNF: line {line_number} has {match[0][:40]!r}.")
        elif token_type != "space":
            body.append((token_type, match[token_type]))
    return rules


def _convert_token(token: Token, lark_names: dict[str, str]) -> str:
    token_type, text = token
    if token_type == "name":
        return lark_names[text]
    if token_type == "literal":
        return f"/{''.join(map(_convert_character, _CHARACTER_PATTERN.findall(text)))}/" if text else '""'
    if token_type == "set":
        negation = "^" if text.startswith("^") else ""
        characters = _CHARACTER_PATTERN.findall(text.removeprefix("^"))
        members = (
            "-" if character == "-" and 0 < index < len(characters) - 1 else _convert_character(character)
            for index, character in enumerate(characters)
        )
        return f"/[{negation}{''.join(members)}]/"
    return "/(?s:.)/" if text == "." else "".join(text.split())


def _convert_character(character: str) -> str:
    """Convert one GBNF character or escape sequence to a regular expression that matches it literally."""
    if len(character) == 2 and character[1] not in _ESCAPES:
        raise InputError(f"grammar is not valid GBNF: it has the unknown escape {character}.")
    code_point = int(character[2:], 16) if len(character) > 2 else ord(_ESCAPES.get(character[1:], character))
    return chr(code_point) if code_point < 128 and chr(code_point).isalnum() else f"\\x{{{code_point:x}}}"
