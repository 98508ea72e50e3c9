"""Translates the Go template of an Ollama Modelfile to Jinja, so that it is escaped and sandboxed like any other.

Python's bindings for Go's text/template are unmaintained or need a compiler, and cannot bound a template's cost.
"""

import re
from collections import ChainMap, deque
from collections.abc import Iterator
from itertools import count

from ropewalk.errors import ModelFileError
from ropewalk.text.chat.go_expressions import TOKEN_PATTERN, Expression, quote_string, translate_pipeline

_MAX_SOURCE_LENGTH = 1 << 16
_GO_WHITESPACE = " \t\r\n"
_ACTION_PATTERN = re.compile(
    r"\{\{(?P<trim_left>-\s)?"
    r"""(?:/\*.*?\*/|(?P<body>(?:"(?:[^"\\\n]|\\.)*+"|`[^`]*+`|[^"`])*?))"""
    r"(?P<trim_right>\s-)?\}\}",
    re.DOTALL,
)
_TOOL_RESULT_PATTERN = re.compile(r"""tool_response|tool_results|ipython|role(["']\])? == ["']tool["']""")
_GO_TOOL_RESULT_PATTERN = re.compile(r'eq \.Role "tool"|tool_response|TOOL_RESULTS')

_HELPERS = """\
{%- macro format_value(value) -%}
    {{- value if value is string else '' if value is undefined else value | tojson(separators=(',', ':')) -}}
{%- endmacro -%}
{%- macro print_values(values) -%}
    {%- for value in values -%}
        {{- (' ' if not (loop.first or value is string or loop.previtem is string) else '') ~ format_value(value) -}}
    {%- endfor -%}
{%- endmacro -%}
{%- set options = {
    'Think': enable_thinking if enable_thinking is defined else supports_reasoning,
    'IsThinkSet': enable_thinking is defined or supports_reasoning,
    'ThinkLevel': reasoning_effort or '',
} -%}
"""

# For a template that reads .Messages.
_RENDER_MESSAGES = """\
{%- macro render_chat(history) -%}
    {%- set system = history | selectattr('role', '==', 'system') | map(attribute='content') | join('\\n\\n') -%}
    {{- render_last(dict(options, system=system, messages=history, tools=tools)) -}}
{%- endmacro -%}
"""

# Any other template is rendered once for each turn of a system prompt, a prompt and a response.
_RENDER_TURNS = """\
{%- macro render_chat(history) -%}
    {%- set turn = namespace(system='', prompt='', response='') -%}
    {%- for message in history -%}
        {%- if turn.response or (message.role == 'system' and turn.prompt) -%}
            {{- render_turn(dict(options, system=turn.system, prompt=turn.prompt, response=turn.response)) -}}
            {%- set turn.system = '' -%} {%- set turn.prompt = '' -%} {%- set turn.response = '' -%}
        {%- endif -%}
        {%- if message.role == 'system' -%} {%- set turn.system = message.content -%}
        {%- elif message.role == 'user' -%} {%- set turn.prompt = message.content -%}
        {%- elif message.role == 'assistant' -%} {%- set turn.response = message.content -%}
        {%- endif -%}
    {%- endfor -%}
    {{- render_last(dict(options, system=turn.system, prompt=turn.prompt, response=turn.response)) -}}
{%- endmacro -%}
"""

# Ollama merges adjacent messages of a role, and leaves a final assistant message open. To close that message, the
# marker that follows an earlier one is appended.
_MAIN = """\
{%- set chat = namespace(history=messages) -%}
{%- for message in messages -%}
    {%- if not loop.first and message.role == loop.previtem.role != 'tool' -%}
        {%- set end = (chat.history | length) - loop.revindex -%}
        {%- set previous = chat.history[end - 1] -%}
        {%- set content = previous.content ~ '\\n\\n' ~ message.content -%}
        {%- set calls = (previous.tool_calls or []) + (message.tool_calls or []) -%}
        {%- set merged = dict(previous, content=content, tool_calls=calls) -%}
        {%- set chat.history = chat.history[:end - 1] + [merged] + chat.history[end + 1:] -%}
    {%- endif -%}
{%- endfor -%}
{%- if messages[-1].role != 'assistant' -%}
    {{- render_chat(chat.history) -}}
{%- elif add_generation_prompt -%}
    {{- render_chat(chat.history + [{'role': 'assistant', 'content': ''}]) -}}
{%- else -%}
    {%- set question = {'role': 'user', 'content': '?'} -%}
    {%- set probe = render_chat([question, {'role': 'assistant', 'content': 'probeforreply'}, question]) -%}
    {%- set marker = probe.partition('probeforreply')[2].partition('>')[:2] | join -%}
    {%- set text = render_chat(chat.history) -%}
    {{- text ~ (marker if marker.lstrip().startswith('<') and not text.rstrip().endswith(marker.lstrip()) else '') -}}
{%- endif -%}
"""


def select_modelfile_template(model_name: str, go_source: str | None, jinja_source: str | None) -> str | None:
    """Return `go_source` as Jinja, or None if there is none or Ollama would prefer the file's `jinja_source`.

    Raise ModelFileError if it is needed and cannot be translated.
    """
    if not go_source or (jinja_source and _prefers_jinja(go_source, jinja_source)):
        return None
    try:
        return translate_go_template(go_source)
    except (ValueError, SyntaxError, RecursionError) as error:
        raise ModelFileError(
            f"The TEMPLATE of {model_name} cannot be rendered: {error}. "
            "Pass Jinja source as chat_template (--chat-template)."
        ) from None


def translate_go_template(source: str) -> str:
    """Return a Jinja chat template that renders what Ollama would. Raise ValueError for unsupported syntax."""
    if len(source) > _MAX_SOURCE_LENGTH:
        raise ValueError(f"it has over {_MAX_SOURCE_LENGTH:,} characters")
    nodes = list(_iter_nodes(source))
    fields = {name for node in nodes if isinstance(node, list) for name in _get_field_names(node)}
    if not fields & {"Messages", "Response"}:
        nodes.append([".Response"])
    parts = [f"{{%- set supports_reasoning = {_supports_reasoning(source)} -%}}\n", _HELPERS]
    if "Messages" in fields:
        parts += _translate_macro("render_last", nodes), _RENDER_MESSAGES
    else:  # the last turn ends after the response
        end = next((index + 1 for index, node in enumerate(nodes) if node == [".Response"]), len(nodes))
        last_turn = _translate_macro("render_last", nodes[:end], close_blocks=True)
        parts += _translate_macro("render_turn", nodes), last_turn, _RENDER_TURNS
    return "".join([*parts, _MAIN])


def _prefers_jinja(go_source: str, jinja_source: str) -> bool:
    """Ollama prefers the template with more capabilities, and then the one that renders tool calls and results."""
    go_tools = ".Tools" in go_source
    go_round_trip = go_tools and ".ToolCalls" in go_source and bool(_GO_TOOL_RESULT_PATTERN.search(go_source))
    jinja_tools = "tools" in jinja_source or "tool_call" in jinja_source
    jinja_round_trip = "tool_call" in jinja_source and bool(_TOOL_RESULT_PATTERN.search(jinja_source))
    go_capabilities = go_tools, _supports_reasoning(go_source), ".Suffix" in go_source
    jinja_capabilities = jinja_tools, "</think>" in jinja_source, False
    if sum(jinja_capabilities) > sum(go_capabilities):
        return jinja_round_trip or not go_round_trip
    if jinja_capabilities != go_capabilities or not go_tools:
        return False
    return "[CALL_ID]" in jinja_source or (jinja_round_trip and not go_round_trip)


def _supports_reasoning(go_source: str) -> bool:
    return ".Thinking" in go_source


def _get_field_names(tokens: list[str]) -> list[str]:
    return [name for token in tokens if token[0] in ".$)" for name in token.split(".")[1:]]


def _iter_nodes(source: str) -> Iterator[str | list[str]]:
    """Yield each run of text, trimmed as its neighbors ask, and the tokens of each action."""
    offset = 0
    trims_next = False
    while True:
        start = source.find("{{", offset)
        text = source[offset : start if start >= 0 else None]
        text = text.lstrip(_GO_WHITESPACE) if trims_next else text
        if start < 0:
            yield text
            return
        if not (action := _ACTION_PATTERN.match(source, start)):
            raise ValueError(f"the action at character {start} is not closed")
        yield text.rstrip(_GO_WHITESPACE) if action["trim_left"] else text
        if (body := action["body"]) is not None:
            yield TOKEN_PATTERN.findall(body)
        offset = action.end()
        trims_next = bool(action["trim_right"])


def _translate_macro(name: str, nodes: list[str | list[str]], close_blocks: bool = False) -> str:
    translator = _StatementTranslator()
    code = [
        translator.translate_action(deque(node)) if isinstance(node, list) else f"{{{{- {quote_string(node)} -}}}}"
        for node in nodes
        if node != ""
    ]
    if translator.closing_tags and not close_blocks:
        raise ValueError("an if, range or with has no end")
    code += reversed(translator.closing_tags)
    return "\n".join([f"{{%- macro {name}(root) -%}}", "{%- set state = namespace() -%}", *code, "{%- endmacro -%}\n"])


class _StatementTranslator:
    """Go's variables can be assigned inside loops and Jinja's cannot, so each is an attribute of one namespace."""

    def __init__(self) -> None:
        self.closing_tags: list[str] = []  # for each open block
        self._variables = ChainMap({".": "root", "$": "root"})
        self._unique_ids = count()

    def translate_action(self, tokens: deque[str]) -> str:
        keyword = tokens[0] if tokens else ""
        if keyword in ("if", "with", "range"):
            self._variables = self._variables.new_child()
            self.closing_tags.append("")
            return self._open_branch(tokens)
        if keyword in ("else", "end"):
            if not self.closing_tags:
                raise ValueError(f"an {keyword} has no if, range or with")
            return self._translate_else(tokens) if keyword == "else" else self._close_block()
        if keyword in ("break", "continue"):
            return f"{{%- {keyword} -%}}"
        targets, value = self._translate_declaration(tokens)
        return _build_assignment(targets[0], value.code) if targets else f"{{{{- {value.text_code} -}}}}"

    def _open_branch(self, tokens: deque[str]) -> str:
        keyword = tokens.popleft()
        targets, value = self._translate_declaration(tokens)
        subject = self._create_variable()
        code = _build_assignment(subject, value.sequence_code if keyword == "range" else value.code)
        self.closing_tags[-1] = "{%- endif -%}" + self.closing_tags[-1]
        if keyword != "range":
            if keyword == "with":
                self._variables["."] = subject
            return code + "".join(_build_assignment(target, subject) for target in targets) + f"{{%- if {subject} -%}}"
        self._variables["."] = element = targets[-1] if targets else self._create_variable()
        self.closing_tags[-1] = "{%- endfor -%}" + self.closing_tags[-1]
        items = f"{subject} | dictsort(true) if {subject} is mapping else range({subject}) if {subject} is number"
        code += f"{{%- if {subject} -%}}{{%- for item in ({items} else {subject}) -%}}"
        if len(targets) == 2:
            code += _build_assignment(targets[0], f"item[0] if {subject} is mapping else loop.index0")
        return code + _build_assignment(element, f"item[1] if {subject} is mapping else item")

    def _translate_else(self, tokens: deque[str]) -> str:
        tokens.popleft()
        self._variables.maps[0].pop(".", None)
        loop_end = "{%- endfor -%}" if self.closing_tags[-1].startswith("{%- endfor") else ""
        self.closing_tags[-1] = self.closing_tags[-1].removeprefix(loop_end)
        if tokens and tokens[0] not in ("if", "with"):
            raise ValueError(f"else cannot be followed by {tokens[0]}")
        return f"{loop_end}{{%- else -%}}{self._open_branch(tokens) if tokens else ''}"

    def _close_block(self) -> str:
        self._variables = self._variables.parents
        return self.closing_tags.pop()

    def _translate_declaration(self, tokens: deque[str]) -> tuple[list[str], Expression]:
        """Translate `[$a[, $b] (:= | =)] pipeline`. Return the Jinja names of the variables, and the value."""
        names = []
        operator = next((token for token in tokens if token in (":=", "=")), None)
        while operator and (token := tokens.popleft()) != operator:
            names += [token] if token != "," else []
        value = translate_pipeline(tokens, self._variables)
        if tokens:
            raise ValueError("a parenthesis is not opened")
        for name in names:
            if not re.fullmatch(r"\$\w+", name) or (operator == "=" and name not in self._variables):
                raise ValueError(f"{name} is not a declared variable")
            if operator == ":=":
                self._variables[name] = self._create_variable()
        return [self._variables[name] for name in names], value

    def _create_variable(self) -> str:
        return f"state.variable{next(self._unique_ids)}"


def _build_assignment(target: str, code: str) -> str:
    return f"{{%- set {target} = {code} -%}}"
