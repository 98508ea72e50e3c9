"""Gemma 4's chat format, for files without a template. Ollama renders it in code, so its files have none."""

SMALL_MODEL_TEMPLATE = r"""
{%- macro format_value(value, is_schema=false) -%}
    {%- if value is string -%}
        {{- '<|"|>' ~ value ~ '<|"|>' -}}
    {%- elif value is mapping -%}
        {{- '{' -}}
        {%- for key, item in value | dictsort -%}
            {{- ('' if loop.first else ',') ~ key ~ ':' -}}
            {{- format_value(item | upper if is_schema and key == 'type' and item is string else item, is_schema) -}}
        {%- endfor -%}
        {{- '}' -}}
    {%- elif value is sequence -%}
        [{%- for item in value -%}{{- ('' if loop.first else ',') ~ format_value(item, is_schema) -}}{%- endfor -%}]
    {%- else -%}
        {{- value | tojson -}}
    {%- endif -%}
{%- endmacro -%}
{%- macro format_content(content) -%}
    {%- if content is string -%}
        {{- content | trim -}}
    {%- else -%}
        {%- for part in content or [] -%}
            {{- part.text | trim if part.type == 'text' else '<|video|>' if part.type == 'video' else '<|image|>' -}}
        {%- endfor -%}
    {%- endif -%}
{%- endmacro -%}

{%- set has_system = messages[0].role == 'system' -%}
{{- bos_token -}}
{%- if has_system or tools or enable_thinking -%}
    {{- '<|turn>system\n' ~ ('<|think|>\n' if enable_thinking else '') -}}
    {{- format_content(messages[0].content) if has_system else '' -}}
    {%- for tool in tools or [] -%}
        {%- set declaration = {'description': tool.function.description or ''} -%}
        {%- if tool.function.parameters -%}
            {%- set declaration = dict(declaration, parameters=tool.function.parameters) -%}
        {%- endif -%}
        {{- '<|tool>declaration:' ~ tool.function.name ~ format_value(declaration, true) ~ '<tool|>' -}}
    {%- endfor -%}
    {{- '<turn|>\n' -}}
{%- endif -%}

{#- Calls, their results and the answer are one turn of the model. Reasoning is kept only in the latest such turn. -#}
{%- set state = namespace(is_open=false, calls=[], last_user_index=-1) -%}
{%- set turns = messages[1:] if has_system else messages -%}
{%- for message in turns -%}
    {%- set state.last_user_index = loop.index0 if message.role == 'user' else state.last_user_index -%}
{%- endfor -%}
{%- for message in turns -%}
    {%- if message.role == 'tool' -%}
        {%- set names = state.calls | selectattr('id', 'eq', message.tool_call_id) | map(attribute='function.name') -%}
        {{- '<|tool_response>response:' ~ (names | first or message.name or 'unknown') -}}
        {{- '{value:<|"|>' ~ (message.content if message.content is string else format_content(message.content)) -}}
        {{- '<|"|>}<tool_response|>' -}}
    {%- else -%}
        {%- set is_model = message.role == 'assistant' -%}
        {%- if not (is_model and state.is_open) -%}
            {{- ('<turn|>\n' if state.is_open else '') ~ '<|turn>' ~ ('model' if is_model else message.role) ~ '\n' -}}
        {%- endif -%}
        {%- set state.calls = message.tool_calls or [] -%}
        {%- set state.is_open = state.calls | length > 0 -%}
        {%- if state.is_open and message.reasoning_content and loop.index0 > state.last_user_index -%}
            {{- '<|channel>thought\n' ~ message.reasoning_content ~ '\n<channel|>' -}}
        {%- endif -%}
        {{- format_content(message.content) -}}
        {%- for call in state.calls -%}
            {{- '<|tool_call>call:' ~ call.function.name ~ format_value(call.function.arguments) ~ '<tool_call|>' -}}
        {%- endfor -%}
        {{- '<turn|>\n' if not state.is_open else '<|tool_response>' if loop.last else '' -}}
    {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt and not state.is_open -%}
    {{- '<|turn>model\n' -}}
{%- endif -%}
"""

# All sizes but E2B and E4B start with an empty reasoning block when reasoning is off.
LARGE_MODEL_TEMPLATE = (
    SMALL_MODEL_TEMPLATE
    + r"""
{%- if add_generation_prompt and not state.is_open and not enable_thinking -%}
    {{- '<|channel>thought\n<channel|>' -}}
{%- endif -%}
"""
)
