"""Selects a chat template for a model file that has none."""

from collections.abc import Container

from ropewalk.errors import InputError
from ropewalk.formats.architecture import FormatSpec
from ropewalk.formats.chat_templates import CHATML_TEMPLATE, GEMMA_TEMPLATE

_SMOLVLM_TEMPLATE = r"""
{{- bos_token -}}
{%- for message in messages -%}
    {%- set parts = [{'type': 'text', 'text': message.content}] if message.content is string else message.content -%}
    {{- message.role | capitalize ~ (':' if parts[0].type == 'image' else ': ') -}}
    {%- for part in parts -%} {{- '<image>' if part.type == 'image' else part.text -}} {%- endfor -%}
    {{- '<end_of_utterance>\n' -}}
{%- endfor -%}
{{- 'Assistant:' -}}
"""

_LLAMA3_TEMPLATE = r"""
{%- macro header(role) -%} {{- '<|start_header_id|>' ~ role ~ '<|end_header_id|>\n\n' -}} {%- endmacro -%}
{%- for message in messages -%}
    {{- header('ipython' if message.role == 'tool' else message.role) ~ message.content | trim ~ '<|eot_id|>' -}}
{%- endfor -%}
{{- header('assistant') -}}
"""

_TEMPLATE_BY_SPECIAL_TOKEN = {
    "<end_of_utterance>": _SMOLVLM_TEMPLATE,
    "<|start_header_id|>": _LLAMA3_TEMPLATE,
    "<|im_start|>": CHATML_TEMPLATE,
    "<start_of_turn>": GEMMA_TEMPLATE,
}


def get_builtin_template(spec: FormatSpec, special_tokens: Container[str]) -> str:
    """Return a template for a model file that has none. Raises InputError if no built-in template applies.

    The order is `spec.default_template`, a format that `special_tokens` identify, then `spec.fallback_template`.
    """
    inferred = next((source for token, source in _TEMPLATE_BY_SPECIAL_TOKEN.items() if token in special_tokens), None)
    if source := spec.default_template or inferred or spec.fallback_template:
        return source
    raise InputError(f"This model has no chat template, and none is built in for {spec.name}. Pass chat_template.")
