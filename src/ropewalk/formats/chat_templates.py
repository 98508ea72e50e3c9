"""Built-in Jinja chat templates, for architecture specs and for the detection by special tokens."""

CHATML_TEMPLATE = r"""
{%- for message in messages -%}
    {{- '<|im_start|>' ~ message.role ~ '\n' ~ message.content ~ '<|im_end|>\n' -}}
{%- endfor -%}
{{- '<|im_start|>assistant\n' -}}
"""

# For models that write a call's arguments as XML parameters, and read its result in a user turn.
CHATML_XML_TOOLS_TEMPLATE = r"""
{%- set has_system = messages[0].role == 'system' -%}
{%- if tools -%}
    {{- '<|im_start|>system\nYou can call these tools:\n<tools>\n' ~ tools | map('tojson') | join('\n') -}}
    {{- '\n</tools>\n\nTo call one, write this, with a parameter element for each argument:\n<tool_call>\n' -}}
    {{- '<function=tool_name>\n<parameter=argument_name>\nvalue\n</parameter>\n</function>\n</tool_call>' -}}
    {{- ('\n\n' ~ messages[0].content if has_system else '') ~ '<|im_end|>\n' -}}
{%- endif -%}
{%- for message in (messages[1:] if tools and has_system else messages) -%}
    {%- if message.role == 'tool' -%}
        {{- '<|im_start|>user' if loop.first or loop.previtem.role != 'tool' -}}
        {{- '\n<tool_response>\n' ~ message.content ~ '\n</tool_response>' -}}
        {{- '<|im_end|>\n' if loop.last or loop.nextitem.role != 'tool' -}}
    {%- else -%}
        {{- '<|im_start|>' ~ message.role ~ '\n' ~ message.content -}}
        {%- for call in message.tool_calls -%}
            {{- ('\n\n' if message.content else '') if loop.first else '\n' -}}
            {{- '<tool_call>\n<function=' ~ call.function.name ~ '>\n' -}}
            {%- for key, value in call.function.arguments.items() -%}
                {%- set text = value if value is string else value | tojson -%}
                {{- '<parameter=' ~ key ~ '>\n' ~ text ~ '\n</parameter>\n' -}}
            {%- endfor -%}
            {{- '</function>\n</tool_call>' -}}
        {%- endfor -%}
        {{- '<|im_end|>\n' -}}
    {%- endif -%}
{%- endfor -%}
{{- '<|im_start|>assistant\n' if add_generation_prompt -}}
"""

# Gemma has no system role. The template omits the message, and ChatTemplate merges it into the first user message.
GEMMA_TEMPLATE = r"""
{%- for message in messages if message.role != 'system' -%}
    {%- set speaker = 'model' if message.role == 'assistant' else 'user' -%}
    {{- '<start_of_turn>' ~ speaker ~ '\n' ~ message.content | trim ~ '<end_of_turn>\n' -}}
{%- endfor -%}
{{- '<start_of_turn>model\n' -}}
"""

# gpt-oss. Reasoning is kept only since the last user message, and tools are declared as TypeScript types.
HARMONY_TEMPLATE = r"""
{%- macro format_type(schema) -%}
    {%- set choices = schema.anyOf or schema.oneOf -%}
    {%- if schema.enum -%}
        {{- schema.enum | map('tojson') | join(' | ') -}}
    {%- elif choices -%}
        {%- for choice in choices -%} {{- format_type(choice) ~ ('' if loop.last else ' | ') -}} {%- endfor -%}
    {%- elif schema.properties -%}
        {{- '{\n' -}}
        {%- for name, field in schema.properties | items -%}
            {{- '// ' ~ field.description ~ '\n' if field.description -}}
            {{- name ~ (': ' if name in (schema.required or []) else '?: ') ~ format_type(field) ~ ',' -}}
            {{- (' // default: ' ~ field.default | tojson if field.default is defined else '') ~ '\n' -}}
        {%- endfor -%}
        {{- '}' -}}
    {%- elif schema.type == 'array' -%}
        {%- set element = format_type(schema.get('items') or {}) -%}
        {{- ('(' ~ element ~ ')' if ' | ' in element else element) ~ '[]' -}}
    {%- else -%}
        {{- ([schema.type] if schema.type is string else schema.type or ['any']) | join(' | ')
            | replace('integer', 'number') -}}
    {%- endif -%}
{%- endmacro -%}
{%- macro format_turn(header, text, end='<|end|>') -%}
    {{- '<|start|>' ~ header ~ '<|message|>' ~ text ~ end -}}
{%- endmacro -%}

{%- set settings -%}
    {{- 'You are ChatGPT, a large language model trained by OpenAI.\nKnowledge cutoff: 2024-06\n' -}}
    {{- 'Current date: ' ~ strftime_now('%Y-%m-%d') ~ '\n\nReasoning: ' ~ reasoning_effort | default('medium') -}}
    {{- '\n\n# Valid channels: analysis, commentary, final. Channel must be included for every message.' -}}
    {{- "\nCalls to these tools must go to the commentary channel: 'functions'." if tools -}}
{%- endset -%}
{%- set instructions -%}
    {{- '# Instructions\n\n' ~ messages[0].content ~ '\n\n' if messages[0].role == 'system' -}}
    {%- for tool in (tools or []) | map(attribute='function') -%}
        {%- set has_parameters = tool.parameters and tool.parameters.properties -%}
        {{- '# Tools\n\n## functions\n\nnamespace functions {\n\n' if loop.first -}}
        {{- '// ' ~ tool.description ~ '\n' if tool.description -}}
        {{- 'type ' ~ tool.name ~ ' = (' ~ ('_: ' ~ format_type(tool.parameters) if has_parameters else '') -}}
        {{- ') => any;\n\n' ~ ('} // namespace functions' if loop.last else '') -}}
    {%- endfor -%}
{%- endset -%}
{{- format_turn('system', settings) ~ (format_turn('developer', instructions) if instructions else '') -}}

{%- set state = namespace(last_user_index=-1, function='') -%}
{%- for message in messages -%}
    {%- set state.last_user_index = loop.index0 if message.role == 'user' else state.last_user_index -%}
{%- endfor -%}
{%- for message in messages -%}
    {%- if message.role == 'assistant' -%}
        {%- if message.thinking and loop.index0 > state.last_user_index -%}
            {{- '<|start|>assistant<|channel|>analysis<|message|>' ~ message.thinking ~ '<|end|>' -}}
        {%- endif -%}
        {%- if message.tool_calls -%}
            {%- set call = message.tool_calls[0].function -%}
            {%- set state.function = 'functions.' ~ call.name -%}
            {%- set header = 'assistant to=' ~ state.function ~ '<|channel|>commentary json' -%}
            {{- format_turn('assistant<|channel|>commentary', message.content) if message.content -}}
            {{- format_turn(header, call.arguments | tojson, '<|call|>') -}}
        {%- else -%}
            {%- set end = '<|return|>' if loop.last and not add_generation_prompt else '<|end|>' -%}
            {{- format_turn('assistant<|channel|>final', message.content, end) -}}
        {%- endif -%}
    {%- elif message.role == 'tool' -%}
        {{- format_turn(state.function ~ ' to=assistant<|channel|>commentary', message.content | tojson) -}}
    {%- elif message.role == 'user' or not loop.first -%}
        {{- format_turn('user' if message.role == 'user' else 'developer', message.content) -}}
    {%- endif -%}
{%- endfor -%}
{{- '<|start|>assistant' if add_generation_prompt -}}
"""
