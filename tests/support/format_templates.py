"""Minimal chat templates, one for each reasoning and tool-call format. Their prose is not any model's."""

_CHATML = (
    "{%- if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' %}REASONING{% endif %}{{ m.content }}CALLS<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\nOPENING{% endif %}"
)
_EACH_CALL = "{% for c in m.tool_calls %}{% set f = c.function %}"
_EACH_ARGUMENT = "{% for k, v in f.arguments.items() %}"


def _build_chatml(calls, reasoning="", opening=""):
    return _CHATML.replace("CALLS", calls).replace("REASONING", reasoning).replace("OPENING", opening)


XML = _build_chatml(
    _EACH_CALL
    + "{{ '<tool_call>\n<function=' ~ f.name ~ '>\n' }}"
    + _EACH_ARGUMENT
    + "{{ '<parameter=' ~ k ~ '>\n' ~ (v | tojson if v is mapping else v) ~ '\n</parameter>\n' }}{% endfor %}"
    + "{{ '</function>\n</tool_call>' ~ ('' if loop.last else '\n') }}{% endfor %}",
    reasoning="{{ '<think>\n' ~ m.reasoning_content | default('') ~ '\n</think>\n\n' }}",
    opening="{{ '<think>\n\n</think>\n\n' if enable_thinking is false else '<think>\n' }}",
)
# No whitespace around the tags, a fixed set of effort levels, and no opening tag in a message without reasoning.
GLM = (
    "{% if reasoning_effort and reasoning_effort not in ('low', 'high', 'xhigh') %}{{ raise_exception('Level') }}"
    "{% endif %}[{{ reasoning_effort }}]"
) + _build_chatml(
    _EACH_CALL
    + "<tool_call>{{ f.name }}"
    + _EACH_ARGUMENT
    + "<arg_key>{{ k }}</arg_key><arg_value>{{ v if v is string else v | tojson }}</arg_value>{% endfor %}"
    + "</tool_call>{% endfor %}",
    reasoning="{% if m.reasoning_content %}<think>{{ m.reasoning_content }}{% endif %}</think>",
    opening="{{ '</think>' if enable_thinking is false else '<think>' }}",
)
MISTRAL = "{# [THINK] #}" + _build_chatml(
    _EACH_CALL + "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}{% endfor %}"
)
PYTHON = _build_chatml(
    "{% if m.tool_calls %}<|tool_call_start|>["
    + _EACH_CALL
    + "{{ f.name }}("
    + _EACH_ARGUMENT
    + "{{ k }}={{ '%r' % (v,) }}{{ '' if loop.last else ', ' }}{% endfor %}){{ '' if loop.last else ', ' }}{% endfor %}"
    + "]<|tool_call_end|>{% endif %}"
)
GRANITE = "{% if tools %}Start calls with <|tool_call|>.{% endif %}" + _build_chatml("")
GEMMA = """
{%- macro value(v) -%}
  {%- if v is string %}<|"|>{{ v }}<|"|>
  {%- elif v is mapping %}{{ '{' }}{% for k, x in v | dictsort %}{{ k }}:{{ value(x) }}{{ '' if loop.last else ',' }}
    {%- endfor %}}
  {%- elif v is sequence %}[{% for x in v %}{{ value(x) }}{{ '' if loop.last else ',' }}{% endfor %}]
  {%- else %}{{ v | tojson }}{% endif -%}
{%- endmacro -%}
<|turn>system {{ '<|think|>' if enable_thinking }}{{ tools | tojson }}<turn|>
{%- for m in messages -%}
  {%- if m.role == 'tool' %}{{ m.content }}<tool_response|>{% continue %}{% endif -%}
  {%- if not loop.previtem or loop.previtem.role != 'tool' %}<|turn>{{ m.role }}:{% endif -%}
  {%- if m.reasoning and m.tool_calls %}{{ '<|channel>thought\n' ~ m.reasoning ~ '\n<channel|>' }}{% endif -%}
  {%- for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{{ value(c.function.arguments) }}<tool_call|>
  {%- endfor -%}
  {{ m.content }}{{ '<|tool_response>' if m.tool_calls else '<turn|>' }}
{%- endfor -%}
{%- if add_generation_prompt and messages[-1].role != 'tool' -%}
  <|turn>assistant:{{ '' if enable_thinking else '<|channel>thought\n<channel|>' }}
{%- endif -%}
"""
HARMONY = """
<|start|>system<|message|>{{ reasoning_effort | default('medium') }}
{%- for tool in tools or [] %}{{ ' ' + tool.function.description + tool.function.name }}{% endfor %}<|end|>
{%- for m in messages -%}
  {%- set is_final = loop.last and not add_generation_prompt -%}
  {%- if m.thinking and (is_final or messages[-1].role == 'tool') -%}
    <|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>
  {%- endif -%}
  <|start|>{{ m.role }}
  {%- if m.tool_calls -%}
    {%- set f = m.tool_calls[0].function -%}
    {{ ' to=functions.' ~ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>
  {%- else -%}
    {{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}
    {{- '<|return|>' if is_final else '<|end|>' }}
  {%- endif -%}
{%- endfor -%}
{{ '<|start|>assistant' if add_generation_prompt }}"""

TEMPLATES = {
    "xml": XML,
    "glm": GLM,
    "mistral": MISTRAL,
    "python": PYTHON,
    "granite": GRANITE,
    "gemma": GEMMA,
    "harmony": HARMONY,
}
