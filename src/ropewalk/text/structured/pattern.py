"""Translates the regular expressions of JSON Schemas, in JavaScript's or Python's dialect, to llguidance's.

A schema's pattern may match anywhere in a string, but llguidance matches whole strings and has no assertions. So
anchors are resolved here, and look-aheads at the start become separate expressions that must or must not match.
"""

import re
from typing import NamedTuple

from ropewalk.text.memoization import memoize_by_size

ANY_TEXT = "(?s:.*)"

_ESCAPE = r"\\(?: x[0-9a-fA-F]{2} | u[0-9a-fA-F]{4} | U[0-9a-fA-F]{8} | [uxpP]\{[^}]*\} | c[A-Za-z] | . )"
_TOKEN_PATTERN = re.compile(
    rf"""(?P<group> \( (?: \? (?: [=!] | <[=!] | P?<\w+> | [ims]*: ) )? (?!\?) )
    | (?P<set> \[\^? (?: \[:\w+:\] | [^]\\] | \\. )* \] )
    | (?P<quantifier> (?: [*+?] | \{{ (?: \d+ ,? \d* | , \d+ ) \}} ) \?? )
    | (?P<start> \^ | \\A ) | (?P<end> \$ | \\[Zz] )
    | (?P<character> {_ESCAPE} | . )""",
    re.VERBOSE | re.DOTALL,
)
_SET_MEMBER_PATTERN = re.compile(rf"\[:\w+:\] | {_ESCAPE} | .", re.VERBOSE | re.DOTALL)
_FLAGS_PATTERN = re.compile(r"\(\?([isu]+)\)")
_CLASS_ESCAPES = {"d": "[0-9]", "D": "[^0-9]", "w": "[0-9A-Za-z_]", "W": "[^0-9A-Za-z_]", "s": r"\s", "S": r"\S"}
_CONTROL_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "0": "\0"}
_SURROGATES = range(0xD800, 0xE000)
_MAX_DEPTH = 50


class Pattern(NamedTuple):
    """Expressions over a whole string, which must match all of `required` and none of `forbidden`."""

    required: tuple[str, ...]
    forbidden: tuple[str, ...] = ()


class _Node(NamedTuple):
    kind: str  # "start", "end", "atom" or "group"
    text: str  # the translated atom, or the opening of the group
    branches: list[list["_Node"]]
    quantifier: str = ""


@memoize_by_size
def translate_pattern(pattern: str) -> Pattern:
    """Return the expressions for the strings in which `pattern` finds a match.

    Raises ValueError if it is malformed or needs a feature that llguidance lacks, such as a back-reference.
    """
    flags = ""
    if match := _FLAGS_PATTERN.match(pattern):
        flags, pattern = match[1], pattern[match.end() :]
    branches = _parse_pattern(pattern, matches_newline="s" in flags)
    lookaheads = []
    if len(branches) == 1 and branches[0] and branches[0][0].kind == "start":
        while len(branches[0]) > 1 and branches[0][1].text in ("(?=", "(?!") and not branches[0][1].quantifier:
            lookaheads.append(branches[0].pop(1))

    def render(branches: list[list[_Node]], pad_start: bool) -> str:
        return f"(?{'i' if 'i' in flags else ''}:{_render_branches(branches, pad_start, pad_end=True)})"

    return Pattern(
        required=(render(branches, True), *(render(node.branches, False) for node in lookaheads if node.text == "(?=")),
        forbidden=tuple(render(node.branches, False) for node in lookaheads if node.text == "(?!"),
    )


def escape_text(text: str) -> str:
    """Return an expression that matches `text` literally, in both dialects' translations and in Lark."""
    return "".join(
        character if character.isascii() and character.isalnum() else f"\\x{{{ord(character):x}}}" for character in text
    )


def _parse_pattern(pattern: str, matches_newline: bool) -> list[list[_Node]]:
    stack = [_Node("group", "", [[]])]
    for match in _TOKEN_PATTERN.finditer(pattern):
        kind, text = str(match.lastgroup), match[0]
        sequence = stack[-1].branches[-1]
        if kind == "group":
            if len(stack) > _MAX_DEPTH:
                raise ValueError(f"it is nested more than {_MAX_DEPTH} levels deep")
            stack.append(_Node("group", text, [[]]))
        elif text == ")" and len(stack) > 1:
            group = stack.pop()
            stack[-1].branches[-1].append(group)
        elif text == "|":
            stack[-1].branches.append([])
        elif kind == "quantifier" and sequence and not sequence[-1].quantifier:
            greedy = text[0] + text[1:].removesuffix("?")  # laziness does not change which strings match
            sequence[-1] = sequence[-1]._replace(quantifier=greedy.replace("{,", "{0,"))
        elif kind == "quantifier" or text in ("(", ")", "[", "\\"):
            raise ValueError(f"it has an unsupported or unbalanced {text!r}")
        elif kind in ("start", "end"):
            sequence.append(_Node(kind, text, []))
        elif text == ".":
            in_dotall_group = any(re.fullmatch(r"\(\?\w*s\w*:", group.text) for group in stack)
            sequence.append(_Node("atom", "(?s:.)" if matches_newline or in_dotall_group else r"[^\n\r]", []))
        else:
            sequence.append(_Node("atom", _translate_set(text) if kind == "set" else _translate_character(text), []))
    if len(stack) > 1:
        raise ValueError("it has an unclosed group")
    return stack[0].branches


def _render_branches(branches: list[list[_Node]], pad_start: bool | None, pad_end: bool | None) -> str:
    """A pad is None if that side is inside the pattern, and otherwise says whether any text may lie beyond it."""
    return "|".join(_render_sequence(sequence, pad_start, pad_end) for sequence in branches)


def _render_sequence(nodes: list[_Node], pad_start: bool | None, pad_end: bool | None) -> str:
    while pad_start is not None and nodes and nodes[0].kind == "start":
        nodes, pad_start = nodes[1:], False
    while pad_end is not None and nodes and nodes[-1].kind == "end":
        nodes, pad_end = nodes[:-1], False
    texts = []
    for index, node in enumerate(nodes):
        if node.kind in ("start", "end"):
            raise ValueError(f"{node.text} is supported only at the start or the end")
        if node.text in ("(?=", "(?!", "(?<=", "(?<!"):
            raise ValueError("look-around is supported only as a look-ahead directly after the first ^")
        text = node.text
        if node.kind == "group":  # one at either end takes over that end's padding, since it may contain an anchor
            group_start = group_end = None
            if index == 0 and not node.quantifier:
                group_start, pad_start = pad_start, None
            if index == len(nodes) - 1 and not node.quantifier:
                group_end, pad_end = pad_end, None
            flags = "i" if re.fullmatch(r"\(\?\w*i\w*:", text) else ""
            text = f"(?{flags}:{_render_branches(node.branches, group_start, group_end)})"
        texts.append(text + node.quantifier)
    return (ANY_TEXT if pad_start else "") + "".join(texts) + (ANY_TEXT if pad_end else "")


def _translate_character(text: str) -> str:
    """Translate a literal character or an escape sequence."""
    code = text[1:]
    if code in _CLASS_ESCAPES:
        return _CLASS_ESCAPES[code]
    if code.startswith(("p{", "P{")):
        return text
    if len(code) > 1:
        code_point = ord(code[1]) % 32 if code[0] == "c" else int(code[1:].strip("{}"), 16)
        if code_point in _SURROGATES or code_point > 0x10FFFF:
            raise ValueError(f"{text} is not a Unicode character")
        return escape_text(chr(code_point))
    if code.isascii() and code.isalnum() and code not in _CONTROL_ESCAPES:
        raise ValueError(f"{text} is not supported")
    return escape_text(_CONTROL_ESCAPES.get(code, code or text))


def _translate_set(text: str) -> str:
    negation = "^" if text.startswith("[^") else ""
    members = _SET_MEMBER_PATTERN.findall(text[1 + len(negation) : -1])
    if not members:  # JavaScript's [^] is any character, and [] is none
        return "(?s:.)" if negation else r"[^\s\S]"
    is_class = [member[1:] in _CLASS_ESCAPES or member.startswith(("\\p", "\\P", "[:")) for member in members]
    texts: list[str] = []
    for index, member in enumerate(members):
        is_between_characters = 0 < index < len(members) - 1 and not is_class[index - 1] and not is_class[index + 1]
        if member == "-" and is_between_characters and "-" not in texts[-2:]:
            texts.append("-")
        else:
            texts.append(
                member if member.startswith("[:") else _translate_character("\b" if member == r"\b" else member)
            )
    return f"[{negation}{''.join(texts)}]"
