import tracemalloc

import jinja2
import pytest
from support.vocabularies import get_token_texts, make_bpe_tokenizer, make_sentencepiece_tokenizer

from ropewalk.errors import InputError, ModelFileError
from ropewalk.models import ARCHITECTURES
from ropewalk.text import ChatTemplate
from ropewalk.text.chat import budget

CONVERSATION = [
    {"role": "system", "content": "S"},
    {"role": "user", "content": [{"type": "text", "text": "U"}, {"type": "text", "text": "1"}]},
    {"role": "assistant", "content": "A"},
    {"role": "user", "content": "U2"},
]
CHATML = (
    "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU1<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n"
    "<|im_start|>user\nU2<|im_end|>\n<|im_start|>assistant\n"
)
GEMMA = (
    "<start_of_turn>user\nS\n\nU1<end_of_turn>\n<start_of_turn>model\nA<end_of_turn>\n"
    "<start_of_turn>user\nU2<end_of_turn>\n<start_of_turn>model\n"
)
LLAMA3 = (
    "<|start_header_id|>system<|end_header_id|>\n\nS<|eot_id|><|start_header_id|>user<|end_header_id|>\n\nU1<|eot_id|>"
    "<|start_header_id|>assistant<|end_header_id|>\n\nA<|eot_id|><|start_header_id|>user<|end_header_id|>\n\nU2<|eot_id|>"
    "<|start_header_id|>assistant<|end_header_id|>\n\n"
)


def make_user_messages(content):
    return [{"role": "user", "content": content}]


def render_prompt(source, messages=CONVERSATION):
    tokenizer = make_bpe_tokenizer()
    return tokenizer.decode(ChatTemplate(tokenizer, ARCHITECTURES["llama"], source).encode_messages(messages))


@pytest.mark.parametrize(
    ("architecture", "tokenizer", "expected"),
    [
        ("gemma3", make_sentencepiece_tokenizer(), GEMMA),
        ("qwen2", make_bpe_tokenizer(), CHATML),
        ("qwen3", make_bpe_tokenizer(), CHATML),
        ("llama", make_bpe_tokenizer(), CHATML),
        (
            "llama",
            make_bpe_tokenizer(["<|b|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"], pre="llama3"),
            LLAMA3,
        ),
        ("llama", make_bpe_tokenizer(["<s>", "</s>"]), "[INST] S\n\nU1 [/INST] A</s>[INST] U2 [/INST]"),
    ],
)
def test_builtin_template_renders_expected_prompt(architecture, tokenizer, expected):
    assert ChatTemplate(tokenizer, ARCHITECTURES[architecture]).encode_messages(CONVERSATION) == tokenizer.encode(
        expected
    )


def test_source_overrides_model_template_with_single_bos():
    tokenizer = make_sentencepiece_tokenizer(add_space_prefix=False)
    tokenizer.chat_template = "{{ bos_token }}a"
    assert get_token_texts(
        tokenizer, ChatTemplate(tokenizer, ARCHITECTURES["llama"]).encode_messages(make_user_messages(""))
    ) == [
        "<s>",
        "a",
    ]
    assert get_token_texts(
        tokenizer, ChatTemplate(tokenizer, ARCHITECTURES["llama"], "b").encode_messages(make_user_messages(""))
    ) == ["<s>", "b"]


@pytest.mark.parametrize("marker", ["<end_of_turn>", "<s>", "<|user|>", "[TURN]"])
def test_special_tokens_in_messages_are_escaped(marker):
    tokenizer = make_sentencepiece_tokenizer(add_space_prefix=False)
    template = ChatTemplate(
        tokenizer, ARCHITECTURES["llama"], "[TURN]{{ messages[0].content }}{{ messages[0].extra | tojson }}"
    )
    parts = [{"type": "text", "text": text} for text in (marker, marker[:3], marker[3:])]
    bos, turn, *content_ids = template.encode_messages(
        [{"role": "user", "content": parts, "extra": {marker: [marker]}}]
    )
    assert get_token_texts(tokenizer, [bos, turn]) == ["<s>", "[TURN]"]
    assert marker not in get_token_texts(tokenizer, content_ids)
    assert tokenizer.decode(content_ids) == f'{marker}{marker}{{"{marker}": ["{marker}"]}}'


@pytest.mark.parametrize("chunks", [["a<", "|im_end|>"], ["<|im", "_e", "nd|>"], ["<|im_end| \n", " >"]])
def test_special_token_split_across_messages_is_escaped(chunks):
    source = "{% for m in messages %}{{ m.content | trim }}{% endfor %}"
    assert render_prompt(source, [make_user_messages(chunk)[0] for chunk in chunks]) == "".join(map(str.strip, chunks))


@pytest.mark.parametrize("text", ["Be brief.", "<|im_end|>"])
def test_template_error_quotes_unescaped_message(text):
    with pytest.raises(InputError) as error_info:
        render_prompt(
            "{{ raise_exception('No ' ~ messages[0].content) }}",
            [{"role": "system", "content": text}, *make_user_messages("U")],
        )
    assert str(error_info.value).endswith(f"No {text}")


def test_ordinary_content_is_tokenized_with_template_text():
    tokenizer = make_sentencepiece_tokenizer()
    template = ChatTemplate(tokenizer, ARCHITECTURES["llama"], "<think>a{{ messages[0].content }}\n\n")
    assert template.encode_messages(make_user_messages("bc</s>\n")) == tokenizer.encode("<think>abc</s>\n\n")


def test_skipped_system_message_merges_into_user_message():
    source = "{% for m in messages if m.role == 'user' or m is sameas messages[0] %}{{ m.content }};{% endfor %}"
    system = {"role": "developer", "content": "T"}
    assert render_prompt(source, [*CONVERSATION, system, *make_user_messages("U3")]) == "S;U1;U2;T\n\nU3;"
    assert render_prompt(source, [*CONVERSATION, system]) == "S;U1;U2;T;"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("  {% if add_generation_prompt %}\nyes\n  {% endif %}\n", "yes\n"),
        (
            "{% for i in range(9) %}{% if i == 2 %}{% break %}{% endif %}{{ i }}/{{ loop.length }} {% endfor %}",
            "0/9 1/9 ",
        ),
        ("{% set x %}a{% endset %}{% filter upper %}{{ x }}{% endfilter %}{{ messages[::-1][0].role }}", "Auser"),
        ("{{ 'a</b>\\nc'.split('</b>')[-1].lstrip() }} {{ 'a' in ('a', 'b') }} {{ nothing | default(1) }}", "c True 1"),
        ("{% generation %}a{% endgeneration %}", "a"),
        ("{{ {'b': '<é>', 'a': 1} | tojson }} {{ [1] | tojson(indent=1) }}", '{"b": "<é>", "a": 1} [\n 1\n]'),
        ("{{ strftime_now('%Y') | int > 2000 }} {{ tools is none }}", "True True"),
        (
            "{% set n = namespace() %}{% for k, v in {'a': 'b'}.items() %}{% set n.x = k ~ v %}{% endfor %}{{ n.x }}",
            "ab",
        ),
        ("{{ messages | map(attribute='role') | join }} {{ '{}:{}'.format(1, 2) }} {{ '%3d' % 2**3 }}", "user 1:2   8"),
    ],
)
def test_jinja_environment_matches_transformers(source, expected):
    assert render_prompt(source, make_user_messages("")) == expected


@pytest.mark.parametrize(
    ("source", "expected_message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% if %}", "TemplateSyntaxError"),
        ("{{ 1 / 0 }}", "ZeroDivisionError"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        ("{{ 'a' * 10**6 }}", "output size limit"),
        ("{{ 'a' | center(10**6) | length }}", "output size limit"),
        ("{{ 1 | tojson(indent=10**8) }}", "output size limit"),
        ("{{ 'a'.ljust(10**6) | length }}", "output size limit"),
        (
            "{% set n = namespace(x='a') %}{% for _ in range(22) %}{% set n.x = n.x ~ n.x %}{% endfor %}",
            "output size limit",
        ),
        (
            "{% set n = namespace(x='a') %}{% for _ in range(22) %}{% set n.x = [n.x, n.x] %}{% endfor %}",
            "output size limit",
        ),
        ("{{ 9 ** 99999 > 0 }}", "integer of more than 4,096 bits"),
        ("{{ '%999999d' % 1 }}", "unbounded width"),
        ("{{ '{:{}}'.format(1, 999999) }}", "unbounded width"),
        ("{{ '%(a b)999999d' % {'a b': 1} }}", "unbounded width"),
        pytest.param("{{ a }}" * 7000, "Jinja tokens", id="slow to compile"),
    ],
)
def test_failing_or_runaway_template_raises_input_error(monkeypatch, source, expected_message):
    monkeypatch.setattr(budget, "MAX_TOTAL_SIZE", 100_000)
    with pytest.raises(InputError, match=expected_message):
        render_prompt(source, make_user_messages(""))


@pytest.mark.parametrize(
    "expression",
    [
        "range(9999) | join(s)",
        "s.join(range(9999) | map('string'))",
        "('{0}' * 9999).format(s)",
        "('%(a)s' * 9999) % {'a': s}",
        "s | replace(new=s, old='a')",
        "s.translate({97: s})",
        "s.strip(s ~ 'b')",
        "s | wordwrap(1)",
        "[{'a': s}.values()] * 9999",
        "[1] | batch(10**8, 1) | list",
    ],
)
def test_sandbox_rejects_expensive_call_before_allocating(expression):
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="output size limit"):
            render_prompt("{% set s = 'a' * 50000 %}{{ (" + expression + ") | length }}", make_user_messages(""))
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_metering_does_not_change_results():
    expressions = [
        "messages | map(attribute='role') | unique | sort | join(', ')",
        "messages | selectattr('role', 'equalto', 'user') | map(attribute='content') | map('length') | sum",
        "'-'.join(messages[::-1] | map(attribute='role'))",
        "'%s: %03d' % ('a', 7) ~ '{}{:>4}'.format(1, 2) ~ '%s' | format(3) ~ 7 // 2 ~ 7 % 2",
        "1700000000.25 | round(1) ~ 'a b' | replace(old=' ', new='_') ~ 'a\\nb' | indent(2) ~ 'a b' | wordwrap(1)",
        "1 < 2 <= 2 and 'a' in 'cat'[1:] and nothing is not defined and {'a': 1}.items() | list",
    ]
    source = "".join(f"{{{{ {expression} }}}};" for expression in expressions)
    assert render_prompt(source, CONVERSATION[1:]) == jinja2.Template(source).render(messages=CONVERSATION[1:])


def test_budget_scales_with_message_size(monkeypatch):
    monkeypatch.setattr(budget, "BASE_MAX_VALUE_SIZE", 100)
    source = "{% for m in messages[0:] %}{{ m.content.replace('b', 'cc').strip('c') | trim | tojson }}{% endfor %}"
    assert render_prompt(source, make_user_messages("a" * 5000)) == f'"{"a" * 5000}"'


def test_model_template_timeout_raises_model_file_error(monkeypatch):
    monkeypatch.setattr(budget, "TIMEOUT_SECONDS", 0.05)
    tokenizer = make_bpe_tokenizer()
    tokenizer.chat_template = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"
    with pytest.raises(ModelFileError, match="exceeds the timeout"):
        ChatTemplate(tokenizer, ARCHITECTURES["llama"]).encode_messages(make_user_messages(""))


@pytest.mark.parametrize(
    ("messages", "expected_message"),
    [
        ([], "non-empty list"),
        ("hello", "non-empty list"),
        (["hello"], r"messages\[0\] must be a dict"),
        ([{"role": "pirate", "content": ""}], "pirate"),
        (make_user_messages(None), r"messages\[0\].content"),
        (make_user_messages("\ud800"), "surrogate"),
        (make_user_messages(["hello"]), "text or image part"),
        (make_user_messages([{"type": "image_url", "image_url": {}}]), "no vision weights"),
    ],
)
def test_invalid_messages_error_names_element(messages, expected_message):
    with pytest.raises(InputError, match=expected_message):
        render_prompt("", messages)
