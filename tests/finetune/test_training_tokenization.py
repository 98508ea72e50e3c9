"""Token ids and loss masks of training examples, compared with the prompts that generation builds."""

import random
from itertools import groupby
from pathlib import Path

import pytest
from support.finetuning import prepare_examples
from support.vocabularies import get_token_texts, make_bpe_tokenizer, make_sentencepiece_tokenizer

from ropewalk.finetune.data import word_cache
from ropewalk.finetune.data.plain_chats import PlainChatEncoder
from ropewalk.finetune.data.readers import text_file
from ropewalk.models import ARCHITECTURES
from ropewalk.text import ChatTemplate

CHATML = r"""
{%- if tools %}{{ '<|im_start|>system\n' ~ tools | tojson ~ '<|im_end|>\n' }}{% endif -%}
{%- for m in messages -%}
    {{- '<|im_start|>' ~ m.role ~ '\n' ~ m.content -}}
    {%- for call in m.tool_calls %}{{ '<tool_call>' ~ call.function | tojson ~ '</tool_call>' }}{% endfor -%}
    {{- '<|im_end|>\n' -}}
{%- endfor -%}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif -%}
"""
LLAMA3 = r"""
{{- bos_token -}}
{%- for m in messages -%}
    {{- '<|start_header_id|>' ~ m.role ~ '<|end_header_id|>\n\n' ~ m.content | trim ~ '<|eot_id|>' -}}
{%- endfor -%}
{%- if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}{% endif -%}
"""
# Only the last assistant message keeps its reasoning, and it gets an empty block if it has none.
QWEN3 = r"""
{%- for m in messages -%}
    {{- '<|im_start|>' ~ m.role ~ '\n' -}}
    {%- if m.role == 'assistant' and loop.last %}{{ '<think>' ~ m.reasoning_content ~ '</think>' }}{% endif -%}
    {{- m.content ~ '<|im_end|>\n' -}}
{%- endfor -%}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif -%}
"""


def make_text_components(style):
    """Return the tokenizer, the template and the end-of-turn token."""
    if style == "gemma3":
        tokenizer = make_sentencepiece_tokenizer(add_space_prefix=False)
        return tokenizer, ChatTemplate(tokenizer, ARCHITECTURES["gemma3"]), "<end_of_turn>"
    if style == "llama3":
        tokenizer = make_bpe_tokenizer(
            ["<|b|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"], add_bos_token=True
        )
        return tokenizer, ChatTemplate(tokenizer, ARCHITECTURES["llama"], LLAMA3), "<|eot_id|>"
    tokenizer = make_bpe_tokenizer()
    source = {"chatml": CHATML, "qwen3": QWEN3}.get(style, style)
    return tokenizer, ChatTemplate(tokenizer, ARCHITECTURES["llama"], source), "<|im_end|>"


def make_messages(*contents):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]


def tokenize_records(style, *records, max_length=1000):
    tokenizer, template, _ = make_text_components(style)
    return prepare_examples(records, tokenizer, template, max_length)


def iterate_turns(examples):
    """Yield (all preceding token ids, target token ids) for each contiguous range of targets."""
    for tokens, loss_mask, *_ in examples:
        assert not loss_mask[0] and loss_mask[-1]
        for is_target, index_group in groupby(range(len(tokens)), loss_mask.__getitem__):
            if is_target:
                indices = list(index_group)
                yield tokens[: indices[0]].tolist(), tokens[indices].tolist()


def decode_completions(examples):
    return [make_bpe_tokenizer().decode(completion) for _, completion in iterate_turns(examples)]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("style", ["chatml", "llama3", "gemma3", "qwen3"])
def test_completion_follows_generation_prompt(style, seed):
    rng = random.Random(seed)
    tokenizer, template, end_token = make_text_components(style)
    words = ["ab", "c", " ", "\n", "é", "12", end_token, tokenizer.vocabulary.tokens[tokenizer.bos_id]]
    turn_count = (1, 2, 4, 5, 8, 9, 13, 19)[seed]
    system = [{"role": "system", "content": "S"}] * rng.randrange(2)
    messages = system + make_messages(*(f"a{''.join(rng.choices(words, k=5))}b" for _ in range(2 * turn_count)))

    examples, warnings = tokenize_records(style, {"messages": messages}, max_length=10_000)
    assert (len(examples), warnings) == (turn_count if style == "qwen3" else 1, [])
    for index, (prompt, completion) in zip(
        range(len(system) + 1, len(messages), 2), iterate_turns(examples), strict=True
    ):
        assert prompt == template.encode_messages(messages[:index])
        assert tokenizer.decode(completion) == "<think></think>" * (style == "qwen3") + messages[index]["content"]
        assert (
            [token for token in get_token_texts(tokenizer, completion) if token == end_token]
            == get_token_texts(tokenizer, completion[-1:])
            == [end_token]
        )
        assert (prompt + completion).count(tokenizer.bos_id) == (style in ("llama3", "gemma3"))


def test_token_spanning_prompt_boundary_is_split():
    source = "{% for m in messages %}{{ m.content }}{{ '<|im_end|>' if m.role == 'assistant' else 'a' }}{% endfor %}"
    tokenizer, template, _ = make_text_components(source)
    messages = make_messages("Q", "b", "R", "c")
    first, second = iterate_turns(tokenize_records(source, {"messages": messages})[0])
    assert [get_token_texts(tokenizer, part) for part in first] == [["Q", "a"], ["b", "<|im_end|>"]]
    assert second[0] == template.encode_messages(messages[:3])


def test_generation_prompt_may_differ_from_history_prefix():
    source = CHATML.replace(r"assistant\n'", r"assistant\n<think></think>'")
    examples, _ = tokenize_records(source, {"messages": make_messages("Q", "A", "R", "B")})
    assert decode_completions(examples) == ["A", "B"]
    assert all(
        make_bpe_tokenizer().decode(prompt).endswith("assistant\n<think></think>")
        for prompt, _ in iterate_turns(examples)
    )


def test_eos_is_appended_when_template_has_no_end_token():
    (example,), _ = tokenize_records(
        "{% for m in messages %}{{ m.content }}:{% endfor %}", {"messages": make_messages("Q", "A")}
    )
    assert get_token_texts(make_bpe_tokenizer(), example.token_ids[example.loss_mask]) == ["A", ":", "<|im_end|>"]


def test_reasoning_is_target_or_produces_warning():
    messages = make_messages("Q", "A", "R", "B")
    messages[1]["reasoning_content"] = "hmm"
    examples, warnings = tokenize_records("qwen3", {"messages": messages})
    assert (decode_completions(examples), warnings) == (["<think>hmm</think>A", "<think></think>B"], [])
    assert "leaves out some of a reply" in tokenize_records("chatml", {"messages": messages})[1][0]


def test_zero_weight_completion_is_excluded_from_loss():
    messages = make_messages("Q", "A", "R", "B")
    messages[1]["weight"] = 0
    assert decode_completions(tokenize_records("chatml", {"messages": messages})[0]) == ["B"]


def test_tool_calls_are_targets_and_results_are_masked():
    tools = [{"type": "function", "function": {"name": "add"}}]
    call = {
        "role": "assistant",
        "content": "add",
        "tool_calls": [{"function": {"name": "add", "arguments": '{"a": 1}'}}],
    }
    messages = [*make_messages("Q"), call, {"role": "tool", "content": "2"}, {"role": "assistant", "content": "A"}]
    examples, warnings = tokenize_records("chatml", {"messages": messages, "tools": tools})
    assert (decode_completions(examples), warnings) == (
        ['add<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>', "A"],
        [],
    )
    *_, (prompt, _) = iterate_turns(examples)
    assert prompt == make_text_components("chatml")[1].encode_messages(messages[:3], tools)
    assert make_bpe_tokenizer().decode(prompt).startswith('system\n[{"type": "function"')

    examples, warnings = tokenize_records("gemma3", {"messages": messages, "tools": tools})
    expected_text = 'add\n<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
    assert (
        [make_text_components("gemma3")[0].decode(completion).strip() for _, completion in iterate_turns(examples)],
        warnings,
    ) == ([expected_text, "A"], [])
    *_, (prompt, _) = iterate_turns(examples)
    assert prompt == make_text_components("gemma3")[1].encode_messages(messages[:3], tools)


def test_long_chats_drop_complete_turns_with_warning():
    short, longer, too_long = (
        {"messages": make_messages(*contents)} for contents in (("Q", "A"), ("Q", "B", "R", "C"), ("Q", "DD"))
    )
    max_length = len(tokenize_records("chatml", short)[0][0].token_ids)
    examples, warnings = tokenize_records("chatml", short, longer, too_long, too_long, max_length=max_length)
    assert decode_completions(examples) == ["A", "B"]
    assert warnings == [
        f"Dropped the turns that end after max_length={max_length} tokens (--max-length): 1 record, at data[1].",
        f"Skipped chats with no reply that ends within max_length={max_length} tokens (--max-length): "
        "2 records, from data[2].",
    ]
    assert not tokenize_records("chatml", short, max_length=max_length - 1)[0]


def test_tokenization_cost_is_linear_in_turn_count(monkeypatch):
    tokenizer, template, _ = make_text_components("chatml")
    encode_parts = tokenizer.encode_parts
    encoded_parts = []
    monkeypatch.setattr(
        tokenizer, "encode_parts", lambda parts, **kwargs: encoded_parts.extend(parts) or encode_parts(parts, **kwargs)
    )
    prepare_examples([{"messages": make_messages(*"QA" * 40)}], tokenizer, template, 10_000)
    assert len(encoded_parts) < 20 * 40


@pytest.mark.parametrize("style", ["chatml", "llama3", "gemma3"])
def test_rendering_cost_is_linear_in_turn_count(style, monkeypatch):
    tokenizer, template, _ = make_text_components(style)
    render = template.render_messages
    rendered_messages = []
    monkeypatch.setattr(
        template,
        "render_messages",
        lambda messages, *args, **kwargs: rendered_messages.extend(messages) or render(messages, *args, **kwargs),
    )
    prepare_examples([{"messages": make_messages(*"QA" * 200)}], tokenizer, template, 100_000)
    assert len(rendered_messages) < 20 * 200


@pytest.mark.parametrize(
    "content",
    [
        "loop.index ~ m.content",
        "m.content * (1 + (loop.revindex > 5))",
        "m.content ~ messages[loop.index0 // 2].content",
        "raise_exception('a gap') if m.content | int != loop.index0 else m.content",
    ],
)
def test_history_dependent_template_receives_full_chat(content):
    source = CHATML.replace("m.content", f"({content})")
    messages = make_messages(*map(str, range(30)))
    template = make_text_components(source)[1]
    prompts = [prompt for prompt, _ in iterate_turns(tokenize_records(source, {"messages": messages})[0])]
    assert prompts == [template.encode_messages(messages[:index]) for index in range(1, 30, 2)]


@pytest.mark.parametrize("max_length", [2, 3, 7, 1000])
@pytest.mark.parametrize("style", ["chatml", "gemma3"])
def test_document_chunks_preserve_all_tokens(style, max_length):
    tokenizer, _, end_token = make_text_components(style)
    text = f"abc\n\n{end_token} é aaaa"
    has_bos = style == "gemma3"
    examples, warnings = tokenize_records(style, {"text": text}, max_length=max_length)
    *target_ids, last = [token for _, chunk in iterate_turns(examples) for token in chunk]
    assert tokenizer.decode([examples[0].token_ids[0], *target_ids]) == text
    assert last == tokenizer.eos_id
    assert all(len(tokens) <= max_length and (tokens[0] == tokenizer.bos_id) == has_bos for tokens, *_ in examples)
    assert len(warnings) == (max_length < 1000)


def test_sample_dataset_loads_without_warnings():
    path = Path(__file__).parents[2] / "examples" / "facts.jsonl"
    examples, warnings = prepare_examples(path, *make_text_components("chatml")[:2], 256)
    assert (len(examples), warnings) == (len(path.read_text().splitlines()), [])


def get_example_lists(examples):
    return [(example.token_ids.tolist(), example.loss_mask.tolist()) for example in examples]


@pytest.mark.parametrize("style", ["chatml", "llama3", "gemma3"])
def test_preformatted_text_is_tokenized_as_its_chat(style):
    _, template, end_token = make_text_components(style)
    for system in ([], [{"role": "system", "content": "S"}]):
        messages = system + make_messages("Q", "A", "R", "B")
        expected = get_example_lists(tokenize_records(style, {"messages": messages})[0])
        text = template.render_messages(messages[:-1]) + f"B{end_token}\n"
        assert get_example_lists(tokenize_records(style, {"text": text})[0]) == expected
    expected = get_example_lists(tokenize_records(style, {"prompt": "Q", "completion": "A"})[0])
    for prompt in ("Q", template.render_messages(make_messages("Q"))):
        record = {"prompt": prompt, "completion": f"A{end_token}\n"}
        assert get_example_lists(tokenize_records(style, record)[0]) == expected
    assert "not wholly a chat" in tokenize_records(style, {"text": f"For example: {text}"})[1][0]


@pytest.mark.parametrize(
    ("reply", "reasoning"),
    [
        ({"content": "A"}, ""),
        ({"content": "A", "reasoning_content": "R"}, "R"),
        ({"content": "<think>R</think>\nA"}, "R"),
    ],
)
def test_reasoning_that_prompt_opens_is_closed(reply, reasoning):
    source = CHATML.replace("m.content", "m.content.split('</think>')[-1]").replace(r"nt\n'", r"nt\n<think>\n'")
    examples, warnings = tokenize_records(source, {"messages": [*make_messages("Q"), {"role": "assistant", **reply}]})
    assert (decode_completions(examples), warnings) == ([f"{reasoning}\n</think>\n\nA"], [])


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "style",
    [
        *("chatml", "llama3", "gemma3", "qwen3"),
        CHATML.replace("m.content", "m.content.replace('cc', 'c')"),
        CHATML.replace("m.content", "('ab' in m.content and '!' or '') ~ m.content"),
        CHATML.replace("m.content", "(m.content == 'a' and '!' or '') ~ m.content"),
        CHATML.replace("m.content", "m.content[:9]"),
    ],
    ids=lambda style: style[:6],
)
def test_plain_chat_encoder_matches_rendering_each_chat(style, seed, monkeypatch):
    rng = random.Random(seed)
    tokenizer, template, end_token = make_text_components(style)
    words = ["ab", "a", "c", "cc", " ", " ", " a", "\n", "é", "12", "{0}", "'s", "<", end_token]

    def make_content():
        return "a" + "".join(rng.choices(words, k=rng.randrange(5)))

    records = [{"messages": make_messages(*(make_content() for _ in range(rng.choice([2, 4]))))} for _ in range(40)]
    source = style if "{" in style else ""
    actual = prepare_examples(records, tokenizer, template, 1000, source)
    monkeypatch.setattr(PlainChatEncoder, "encode_chat", lambda *_: None)
    expected = prepare_examples(records, tokenizer, template, 1000, source)
    assert (get_example_lists(actual[0]), actual[1]) == (get_example_lists(expected[0]), expected[1])


def test_plain_chats_share_their_renderings(monkeypatch):
    tokenizer, template, _ = make_text_components("chatml")
    render = template.render_messages
    calls = []
    monkeypatch.setattr(template, "render_messages", lambda *args, **kwargs: calls.append(0) or render(*args, **kwargs))
    records = [{"prompt": f"Q {index}", "completion": "A b"} for index in range(100)]
    assert len(prepare_examples(records, tokenizer, template, 1000, CHATML)[0]) == 100
    assert len(calls) < 20


@pytest.mark.parametrize("style", ["chatml", "gemma3"])
def test_long_text_file_is_tokenized_in_pieces(style, tmp_path, monkeypatch):
    tokenizer, template, _ = make_text_components(style)
    text = "".join(random.Random(0).choices(["ab ", "c", "  ", "\n", "é 12"], k=500)) + "c"
    (tmp_path / "a.txt").write_text(f"\na{text}\n", "utf-8")
    monkeypatch.setattr(text_file, "_BLOCK_CHARACTERS", 70)
    monkeypatch.setattr(word_cache, "_PIECE_CHARACTERS", 50)
    (example,), _ = prepare_examples(tmp_path / "a.txt", tokenizer, template, 10_000)
    assert example.token_ids.tolist() == [*tokenizer.encode(f"a{text}"), tokenizer.eos_id]


def test_huge_chat_is_skipped_without_tokenizing(monkeypatch):
    tokenizer, template, _ = make_text_components("chatml")
    monkeypatch.setattr(template, "encode_rendered", lambda *_, **__: pytest.fail("tokenized"))
    examples, warnings = prepare_examples([{"prompt": "Q", "completion": "a " * 50_000}], tokenizer, template, 100)
    assert not examples and "Skipped chats" in warnings[0]
