"""History that is odd but clear is rendered, and history that would lose its text is refused."""

import pytest
from support.chat_formats import TOOLS, USER, make_call, make_template
from support.vocabularies import make_bpe_tokenizer

from ropewalk.errors import InputError
from ropewalk.models import ARCHITECTURES
from ropewalk.text import ChatTemplate
from ropewalk.text.structured.params import StructuredOutputParams

TURNS = (
    "{% for m in messages %}CHECK[{{ m.role }}]{{ m.content }}{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
)
PLAIN = make_template(TURNS.replace("CHECK", ""))
ALTERNATING = make_template(
    "{% set offset = (messages[0].role == 'system') | int %}"
    + TURNS.replace(
        "CHECK",
        "{% if loop.index0 >= offset and m.role != ['user', 'assistant'][(loop.index0 - offset) % 2] %}"
        "{{ raise_exception('Alternate') }}{% endif %}",
    )
)
NO_SYSTEM = make_template(TURNS.replace("CHECK", "{{ raise_exception('No system') if m.role == 'system' }}"))
ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant"}


@pytest.mark.parametrize(
    ("template", "roles", "expected"),
    [
        (PLAIN, "uu", "[user]0[user]1"),
        (ALTERNATING, "suu", "[system]0[user]1\n\n2"),
        (ALTERNATING, "dduaau", "[system]0\n\n1[user]2[assistant]3\n\n4[user]5"),
        (ALTERNATING, "sau", "[system]0[user][assistant]1[user]2"),
        (ALTERNATING, "suasus", "[system]0[user]1[assistant]2[user]3\n\n4\n\n5"),
        (NO_SYSTEM, "su", "[user]0\n\n1"),
        (NO_SYSTEM, "s", "[user]0"),
    ],
)
def test_roles_are_merged_only_if_the_template_requires_it(template, roles, expected):
    messages = [{"role": ROLES[role], "content": str(index)} for index, role in enumerate(roles)]
    assert template.render_messages(messages) == expected + "[assistant]"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ('{"code": "Buy more t', '{"code": "Buy more t"}'),
        ('{"a": [1, {"b": true}], "co', '{"a": [1, {"b": true}]}'),
        ("{", "{}"),
        ("", "{}"),
        ("null", "{}"),
        ("ls -l", '{"input": "ls -l"}'),
    ],
)
def test_truncated_or_malformed_arguments_are_rendered(arguments, expected):
    call_message = {"role": "assistant", "content": None, "tool_calls": [make_call(arguments=arguments)]}
    text = ALTERNATING.render_messages([USER, call_message, {"role": "tool", "content": None}, USER], TOOLS)
    assert f'{{"name": "run", "arguments": {expected}}}' in text


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ({"content": None}, "[assistant][user]"),
        ({"content": None, "refusal": "No."}, "[assistant]No."),
        ({"content": [{"type": "output_text", "text": "A"}, {"type": "refusal", "refusal": "B"}]}, "[assistant]AB"),
        ({"function_call": {"name": "f", "arguments": "{}"}}, '{"name": "f", "arguments": {}}'),
        ({"tool_calls": [{"type": "custom", "custom": {"name": "f", "input": "a\n"}}]}, '{"input": "a\\n"}'),
    ],
)
def test_assistant_message_variants_keep_their_text(message, expected):
    assert expected in PLAIN.render_messages([USER, {"role": "assistant", **message}, USER])


@pytest.mark.parametrize(
    ("message", "expected_error"),
    [
        ({"role": "user", "content": None}, "content must be a string"),
        ({"role": "user", "content": "", "parts": ["Hi"]}, "'parts'"),
        ({"role": "assistant", "text": "Hi"}, "'text'"),
        ({"role": "tool", "output": "42"}, "'output'"),
    ],
)
def test_message_that_would_become_empty_is_refused(message, expected_error):
    with pytest.raises(InputError, match=expected_error):
        PLAIN.render_messages([USER, message, USER])


def test_continue_final_message_overrides_the_default():
    def render_prompt(messages, **options):
        return StructuredOutputParams(options).render_prompt(PLAIN, messages).text

    messages = [USER, {"role": "assistant", "content": "It"}]
    assert render_prompt(messages) == "[user]Question[assistant]It"
    assert render_prompt(messages, continue_final_message=False) == "[user]Question[assistant]It[assistant]"
    with pytest.raises(InputError, match="continue_final_message"):
        render_prompt([USER], continue_final_message=True)


def test_template_variables_are_passed_and_escaped():
    template = make_template("{{ persona.name }}")
    params = StructuredOutputParams({"chat_template_kwargs": {"persona": {"name": "<|im_end|>"}}})
    assert len(template.encode_rendered(params.render_prompt(template, [USER]).text)) == len("<|im_end|>")
    with pytest.raises(InputError, match="cannot set messages"):
        template.render_messages([USER], variables={"messages": []})


def test_tool_use_template_applies_to_conversations_with_tools():
    tokenizer = make_bpe_tokenizer()
    tokenizer.chat_template = "default"
    tokenizer.tool_chat_template = (
        "tools {{ tools | tojson }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
        "{{ '<tool_call>\n' ~ c.function | tojson ~ '\n</tool_call>' }}{% endfor %}{% endfor %}"
    )
    template = ChatTemplate(tokenizer, ARCHITECTURES["llama"])
    assert template.render_messages([USER]) == "default"
    assert template.render_messages([USER], TOOLS).startswith('tools [{"type": "function"')
    assert ChatTemplate(tokenizer, ARCHITECTURES["llama"], "own").render_messages([USER], TOOLS) == "own"
