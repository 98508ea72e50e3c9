"""The parser protocols support formats other than `<think>` tags and JSON arguments."""

import json
import re

import pytest
from support.constrained_decoding import TOKENIZERS, ConstrainedDecoder

from ropewalk.models import ARCHITECTURES
from ropewalk.text import ChatTemplate
from ropewalk.text.chat import template, tool_messages
from ropewalk.text.parsers.argument_syntax import JSON_SYNTAX
from ropewalk.text.parsers.arguments import ArgumentDelta, ArgumentParser
from ropewalk.text.parsers.reasoning import TagReasoningParser
from ropewalk.text.parsers.tool_calls import CallList, CallPrefix, ToolParser
from ropewalk.text.structured.params import StructuredOutputParams

TOOLS = [{"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}]


CHANNEL_PARSER = TagReasoningParser("[analysis]", "[final]", separator="\n", padding="\n")


class XmlArgumentParser(ArgumentParser):
    def parse_chunk(self, text):
        end = text.find("</call>")
        if end < 0:
            return ArgumentDelta("", consumed_length=0, is_complete=False)
        arguments = {key: int(value) for key, value in re.findall(r"<(\w+)>(\d+)</\1>", text[:end])}
        return ArgumentDelta(json.dumps(arguments), consumed_length=end, is_complete=True)


class XmlToolParser(ToolParser):
    triggers = ("<call=",)
    call_suffix = "</call>"
    call_list = CallList()
    syntax = JSON_SYNTAX
    single_call_only = False
    source_marker = None

    def format_call(self, name, arguments):
        return f"<call={name}>" + "".join(f"<{key}>{value}</{key}>" for key, value in arguments.items()) + "</call>"

    def build_call_prefixes(self, tool_names):
        return {f"<call={name}>": CallPrefix(name, len(f"<call={name}>")) for name in tool_names}

    def create_argument_parser(self, get_types):
        return XmlArgumentParser()

    def build_call_rule(self, argument_rules, markers):
        names = " | ".join(map(json.dumps, argument_rules))
        return f'"<call=" ({names}) "><a>" /[0-9]/ "</a></call>"'


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_custom_parsers_constrain_and_parse_output(tool_choice):
    decoder = ConstrainedDecoder(
        reasoning_state="open",
        tool_parser=XmlToolParser(),
        reasoning_parser=CHANNEL_PARSER,
        tools=TOOLS,
        tool_choice=tool_choice,
    )
    assert decoder.push_text("Not </think>[final]\n<call=add><a>")
    assert not decoder.push_text("x")
    assert decoder.accepts_output("7</a></call>")
    assert decoder.take_output() == ("", "Not </think>", [("add", {"a": 7})])


def test_chat_template_detects_registered_parsers(monkeypatch):
    tool_parser = XmlToolParser()
    reasoning_parser = CHANNEL_PARSER
    monkeypatch.setattr(tool_messages, "TOOL_PARSERS", (*tool_messages.TOOL_PARSERS, tool_parser))
    monkeypatch.setattr(template, "REASONING_PARSERS", (*template.REASONING_PARSERS, reasoning_parser))
    source = (
        "{{ tools }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}<call={{ c.function.name }}>"
        "{% for k, v in c.function.arguments.items() %}<{{ k }}>{{ v }}</{{ k }}>{% endfor %}</call>"
        "{% endfor %}{% endfor %}[analysis]"
    )
    chat_template = ChatTemplate(TOKENIZERS["plain"], ARCHITECTURES["llama"], source)
    assert chat_template.tool_parser is tool_parser
    assert chat_template.reasoning_parser is reasoning_parser
    prompt = StructuredOutputParams({"think": False}).render_prompt(chat_template, [{"role": "user", "content": "Hi"}])
    assert prompt == ("NoneHi[analysis]\n\n[final]\n", "none", "")
