"""Go templates, translated to Jinja. The expected texts follow the documentation of Go's text/template and Ollama."""

import random

import pytest

from ropewalk import Error, ModelFileError
from ropewalk.text.chat.go_template import select_modelfile_template, translate_go_template
from ropewalk.text.chat.sandbox import compile_template

TURN_TEMPLATE = "{{ if .System }}[{{ .System }}]{{ end }}<user>{{ .Prompt }}<bot>{{ .Response }}<end>\n"
MESSAGE_TEMPLATE = """{{- range $i, $message := .Messages }}
{{- $last := eq (len (slice $.Messages $i)) 1 -}}
<{{ .Role }}>{{ $message.Content }}{{ if or (not $last) (ne .Role "assistant") }}<end>{{ end }}
{{- if and $last (ne .Role "assistant") }}<assistant>{{ end }}
{{- end }}"""
PARAMETERS = {"type": "object", "properties": {"b": {"type": "string"}, "a": {"type": ["integer", "null"]}}}
TOOL = {"type": "function", "function": {"name": "find", "description": "Finds.", "parameters": PARAMETERS}}


def render(source, *turns, **variables):
    roles = {"s": "system", "u": "user", "a": "assistant"}
    messages = [{"role": roles[turn[0]], "content": turn} if isinstance(turn, str) else turn for turn in turns]
    variables = {"tools": None, "add_generation_prompt": True} | variables
    return compile_template(translate_go_template(source), ModelFileError)(messages=messages, **variables)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("a \n{{- 1 -}}\t b {{ -2 }} {{/* }} */}}{{- /* c */ -}} c", "a1b -2 c"),
        ('{{ "}}\\n\\u00e9" }}{{ `\\n"` }}{% raw {#', '}}\né\\n"{% raw {#'),
        ("{{ if false }}a{{ else if .System }}b{{ else }}c{{ end }}", "c"),
        ('{{ with .System }}a{{ else with "b" }}{{ . }}{{ $.Prompt }}{{ end }}{{ .Prompt }}', "bu1u1"),
        ("{{ $x := 1 }}{{ range 3 }}{{ $x = . }}{{ $x := 9 }}{{ end }}{{ $x }}", "2"),
        ("{{ range 5 }}{{ if eq . 1 2 }}{{ continue }}{{ else if gt . 3 }}{{ break }}{{ end }}{{ . }}{{ end }}", "03"),
        ("{{ range .Tools }}a{{ else }}{{ .Prompt }}{{ end }}", "u1"),
        ('{{ or .System "b" }}{{ and 1 0 }}{{ not "" }}{{ .Prompt | len | le 2 }}', "b0truetrue"),
        ('{{ print 1 2 "a" 3 }}|{{ println "a" 1 }}{{ .Prompt | printf "%d%% %q" 5 }}', '1 2a3|a 1\n5% "u1"'),
        ('{{ if $x := slice "abcd" 1 3 }}{{ $x }}{{ end }}', "bc"),
        ('{{ (index .Messages 0).Content }}{{ eq (index .Messages 0).Thinking "" }}', "u1true"),
    ],
)
def test_go_syntax(source, expected):
    assert render(source, "u1") == expected


@pytest.mark.parametrize(
    ("turns", "add_generation_prompt", "expected_by_turn", "expected_by_message"),
    [
        (
            ["s1", "u1", "u2", "u3", "a1", "u4"],
            True,
            "[s1]<user>u1\n\nu2\n\nu3<bot>a1<end>\n<user>u4<bot>",
            "<system>s1<end><user>u1\n\nu2\n\nu3<end><assistant>a1<end><user>u4<end><assistant>",
        ),
        (["u1", "a1"], False, "<user>u1<bot>a1<end>", "<user>u1<end><assistant>a1<end>"),
        (["u1", "a1"], True, "<user>u1<bot>a1<end>\n<user><bot>", "<user>u1<end><assistant>a1<end><assistant>"),
    ],
)
def test_conversation_rendering(turns, add_generation_prompt, expected_by_turn, expected_by_message):
    assert render(TURN_TEMPLATE, *turns, add_generation_prompt=add_generation_prompt) == expected_by_turn
    assert render(MESSAGE_TEMPLATE, *turns, add_generation_prompt=add_generation_prompt) == expected_by_message


def test_tools_and_calls():
    source = """{{ range .Tools }}{{ slice (json .Function) 0 15 }}
{{- range $name, $property := .Function.Parameters.Properties }} {{ $name }}:{{ index $property.Type 0 }}{{ end }}
{{- end }}{{ range .Messages }}{{ range .ToolCalls }} {{ .Function.Name }}{{ .Function.Arguments }}{{ end }}{{ end }}"""
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "find", "arguments": {"a": 1}}}]}
    assert render(source, "u1", call, "u2", tools=[TOOL]) == '{"name":"find", a:integer b:string find{"a": 1}'


@pytest.mark.parametrize(("variables", "expected"), [({}, "truetrue"), ({"enable_thinking": False}, "falsetrue")])
def test_reasoning_is_on_by_default(variables, expected):
    source = "{{ range .Messages }}{{ .Thinking }}{{ end }}{{ .Think }}{{ .IsThinkSet }}"
    assert render(source, "u1", **variables) == expected


@pytest.mark.parametrize(
    "source",
    [
        "{{ if 1 }}",
        "{{ end }}",
        "{{ $x }}",
        "{{ $x = 1 }}",
        "{{ (1 }}",
        "{{ 1) }}",
        "{{ 1",
        '{{ template "a" }}',
        "{{ len }}",
    ],
)
def test_invalid_template_is_refused(source):
    with pytest.raises(ModelFileError, match="TEMPLATE of mine cannot be rendered"):
        select_modelfile_template("mine", source, None)


def test_mutated_templates_translate_or_raise_library_errors():
    generator = random.Random(0)
    words = MESSAGE_TEMPLATE.split(" ")
    translated_count = 0
    for _ in range(400):
        mutated = list(words)
        mutated[generator.randrange(len(words))] = generator.choice([*words, "", "|", ",", "=", '"', "else"])
        try:
            translated_count += bool(select_modelfile_template("mine", " ".join(mutated), None))
        except Error:
            continue
    assert 0 < translated_count < 400
