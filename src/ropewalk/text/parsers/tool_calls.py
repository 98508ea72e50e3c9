"""Tool-call formats. To add one, declare a `DelimitedToolParser` or implement `ToolParser`, and list it below."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from ropewalk.text.parsers import argument_syntax
from ropewalk.text.parsers.argument_syntax import ArgumentSyntax
from ropewalk.text.parsers.arguments import ArgumentParser, TypeLookup, create_argument_parser
from ropewalk.text.tokenizer.tokenizer import SpecialTokenMatcher


class CallList(NamedTuple):
    """The delimiters of an output's calls."""

    openings: tuple[str, ...] = ("",)  # all are accepted in output; chat templates render the first
    separator: str = "\n"  # optional in the output if there is no `closing`
    closing: str = ""


class CallPrefix(NamedTuple):
    tool_name: str
    length: int  # of the prefix without any lookahead into the arguments


class ToolParser(Protocol):
    """A format in which a tool call is a prefix that identifies the tool, the arguments, and `call_suffix`."""

    @property
    def triggers(self) -> tuple[str, ...]:
        """The first call starts with one of these. With `tool_choice="auto"`, they activate the call grammar."""

    @property
    def call_suffix(self) -> str:
        """The text between the arguments and the end of the call."""

    @property
    def call_list(self) -> CallList: ...

    @property
    def syntax(self) -> ArgumentSyntax: ...

    @property
    def single_call_only(self) -> bool:
        """Whether a call must be the entire message, with no text before it and no second call."""

    @property
    def source_marker(self) -> str | None:
        """Text that identifies the format in a chat template that renders tools but expects calls in `content`."""

    def format_call(self, name: str, arguments: Mapping[str, Any]) -> str:
        """Return a call as the model's chat template renders it, without the delimiters of `call_list`."""

    def build_call_prefixes(self, tool_names: Collection[str]) -> dict[str, CallPrefix]:
        """Return each text that a call can start with, which must identify the tool."""

    def create_argument_parser(self, get_types: TypeLookup) -> ArgumentParser:
        """Return a parser for the arguments of one call."""

    def build_call_rule(self, argument_rules: Mapping[str, str], markers: SpecialTokenMatcher) -> str:
        """Return a Lark expression that matches one call.

        `argument_rules` maps each tool's name to a Lark expression for its arguments in `syntax`. `markers` holds the
        delimiters that are single tokens in the model's vocabulary.
        """


@dataclass(frozen=True)
class DelimitedToolParser:
    """A `ToolParser` for calls of the form: name prefix, tool name, name suffix, arguments, `call_suffix`."""

    headers: tuple[tuple[str, str], ...]  # (name prefix, name suffix). All are accepted; templates render the first
    triggers: tuple[str, ...]
    call_suffix: str = ""
    syntax: ArgumentSyntax = argument_syntax.JSON_SYNTAX
    call_list: CallList = CallList()  # noqa: RUF009
    single_call_only: bool = False
    source_marker: str | None = None

    def format_call(self, name: str, arguments: Mapping[str, Any]) -> str:
        prefix, suffix = self.headers[0]
        return prefix + name + suffix + self.syntax.format_arguments(arguments) + self.call_suffix

    def build_call_prefixes(self, tool_names: Collection[str]) -> dict[str, CallPrefix]:
        # Without a suffix, only the first character of the arguments distinguishes a name from a longer one.
        lookahead = (self.syntax.root.opening or self.syntax.root.closing)[0]
        return {
            prefix + name + (suffix or lookahead): CallPrefix(name, length=len(prefix + name + suffix))
            for prefix, suffix in self.headers
            for name in tool_names
        }

    def create_argument_parser(self, get_types: TypeLookup) -> ArgumentParser:
        return create_argument_parser(self.syntax, get_types)

    def build_call_rule(self, argument_rules: Mapping[str, str], markers: SpecialTokenMatcher) -> str:
        # An alternative header with a `<|...|>` marker applies only if the vocabulary has that token.
        headers = [
            (prefix, suffix)
            for index, (prefix, suffix) in enumerate(self.headers)
            if not index or "<|" not in prefix or markers.split_text(prefix) != [prefix]
        ]
        calls = [
            f"({' | '.join(build_lark_literal(prefix + name + suffix, markers) for prefix, suffix in headers)}) {rule}"
            for name, rule in argument_rules.items()
        ]
        return f"({' | '.join(calls)}) {build_lark_literal(self.call_suffix, markers)}"


def format_calls(parser: ToolParser, functions: Sequence[Mapping[str, Any]]) -> str:
    """Return the text of an output's calls. Each of `functions` has a name and arguments."""
    openings, separator, closing = parser.call_list
    return openings[0] + separator.join(parser.format_call(**function) for function in functions) + closing


def build_lark_literal(text: str, markers: SpecialTokenMatcher) -> str:
    """Return a Lark expression that matches `text`, in which each of `markers` is matched by its token id."""
    parts = markers.split_text(text)
    return " ".join(quote_lark_text(part) if isinstance(part, str) else f"<[{part}]>" for part in parts)


def quote_lark_text(text: str) -> str:
    """Return a Lark string literal for `text`."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


_ARGUMENTS_KEY = '", "arguments": '
HERMES_TOOL_PARSER = DelimitedToolParser(
    headers=(('<tool_call>\n{"name": "', _ARGUMENTS_KEY), ('<tool_call>{"name": "', _ARGUMENTS_KEY)),
    call_suffix="}\n</tool_call>",
    triggers=("<tool_call>",),
)
_LLAMA3_NAME_PREFIXES = ('{"name": "', '{"type": "function", "name": "')
LLAMA3_TOOL_PARSER = DelimitedToolParser(
    headers=tuple(
        (tag + prefix, '", "parameters": ') for tag in ("", "<|python_tag|>") for prefix in _LLAMA3_NAME_PREFIXES
    ),
    call_suffix="}",
    triggers=(*_LLAMA3_NAME_PREFIXES, "<|python_tag|>"),
    single_call_only=True,
)
XML_TOOL_PARSER = DelimitedToolParser(
    headers=(("<tool_call>\n<function=", ">\n"),),
    syntax=argument_syntax.XML_SYNTAX,
    call_suffix="\n</tool_call>",
    triggers=("<tool_call>",),
)
GLM_TOOL_PARSER = DelimitedToolParser(
    headers=(("<tool_call>", ""),), syntax=argument_syntax.GLM_SYNTAX, triggers=("<tool_call>",)
)
GEMMA_TOOL_PARSER = DelimitedToolParser(
    headers=(("<|tool_call>call:", ""),),
    syntax=argument_syntax.GEMMA_SYNTAX,
    call_suffix="<tool_call|>",
    call_list=CallList(separator=""),
    triggers=("<|tool_call>",),
)
_HARMONY_CHANNELS = ("<|channel|>commentary", "<|channel|>analysis")
_HARMONY_HEADER_ENDS = (" json<|message|>", " <|constrain|>json<|message|>", "<|message|>")
HARMONY_TOOL_PARSER = DelimitedToolParser(
    headers=(  # the recipient may precede or follow the channel
        *((" to=functions.", _HARMONY_CHANNELS[0] + end) for end in _HARMONY_HEADER_ENDS),
        *((channel + " to=functions.", end) for channel in _HARMONY_CHANNELS for end in _HARMONY_HEADER_ENDS),
    ),
    syntax=argument_syntax.FLEXIBLE_JSON_SYNTAX,
    triggers=(" to=", *(channel + " to=" for channel in _HARMONY_CHANNELS)),
    single_call_only=True,
)
GRANITE_TOOL_PARSER = DelimitedToolParser(
    headers=(('{"name": "', _ARGUMENTS_KEY),),
    call_suffix="}",
    call_list=CallList(("<|tool_call|>[", "<tool_call>["), ", ", "]"),  # Granite 3.1 writes the second
    triggers=("<|tool_call|>", "<tool_call>"),
    source_marker="<|tool_call|>",
)
MISTRAL_TOOL_PARSER = DelimitedToolParser(
    headers=(("[TOOL_CALLS]", "[ARGS]"),), call_list=CallList(separator=""), triggers=("[TOOL_CALLS]",)
)
PYTHON_TOOL_PARSER = DelimitedToolParser(
    headers=(("", ""),),
    syntax=argument_syntax.PYTHON_SYNTAX,
    call_list=CallList(("<|tool_call_start|>[",), ", ", "]<|tool_call_end|>"),
    triggers=("<|tool_call_start|>",),
    source_marker="List of tools: ",
)
# A chat template uses the first parser that reproduces its rendering of a probe call.
TOOL_PARSERS: tuple[ToolParser, ...] = (
    HERMES_TOOL_PARSER,
    replace(HERMES_TOOL_PARSER, headers=HERMES_TOOL_PARSER.headers[::-1], call_suffix="}</tool_call>"),
    LLAMA3_TOOL_PARSER,
    XML_TOOL_PARSER,
    GLM_TOOL_PARSER,
    replace(GLM_TOOL_PARSER, headers=(("<tool_call>", "\n"),), syntax=argument_syntax.MULTILINE_GLM_SYNTAX),
    GEMMA_TOOL_PARSER,
    HARMONY_TOOL_PARSER,
    GRANITE_TOOL_PARSER,
    MISTRAL_TOOL_PARSER,
    PYTHON_TOOL_PARSER,
)
