"""Published chat templates, compared with transformers. ROPEWALK_TEST_LLAMA_CPP names a checkout of llama.cpp."""

import os
from pathlib import Path

import pytest
from support import chat_formats
from support.chat_formats import TOOLS, USER, make_call

from ropewalk.models.gemma4_template import LARGE_MODEL_TEMPLATE

pytestmark = pytest.mark.reference

REASONING_TEMPLATES = [
    *("Qwen-Qwen3-0.6B", "Qwen3.5-4B", "Qwen4-35B-A3B", "google-gemma-4-31B-it", "openai-gpt-oss-120b"),
    *("GLM-4.6", "GLM-4.7-Flash", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "LFM3", "LFM2.5-8B-A1B"),
    "mistralai-Ministral-3-14B-Reasoning-2512",
]
PLAIN_TEMPLATES = ["Qwen-Qwen2.5-7B-Instruct", "Qwen3-Coder", "ibm-granite-granite-4.0", "ibm-granite-granite-4.1"]
PLAIN_TEMPLATES += ["meta-llama-Llama-3.1-8B-Instruct"]
INLINE_CALL_TEMPLATES = ["ibm-granite-granite-3.3-2B-Instruct", "LFM2-8B-A1B"]  # transformers drops their calls

SYSTEM = {"role": "system", "content": "Be brief."}
REASONING = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), "Consider it.")
ANSWER = {"role": "assistant", "content": "Answer", **REASONING}
CALL = {"role": "assistant", "content": "", "tool_calls": [make_call()], **REASONING}
RESULT = {"role": "tool", "tool_call_id": "call00001", "name": "run", "content": "42"}
CONVERSATIONS = [[USER], [SYSTEM, USER, ANSWER, USER], [SYSTEM, USER, CALL, RESULT], [USER, CALL, RESULT, ANSWER, USER]]


def get_template_paths():
    if "ROPEWALK_TEST_LLAMA_CPP" not in os.environ:
        pytest.skip("ROPEWALK_TEST_LLAMA_CPP is not set")
    return {path.stem: path for path in Path(os.environ["ROPEWALK_TEST_LLAMA_CPP"], "models/templates").glob("*.jinja")}


def read_source(name):
    return get_template_paths()[name].read_text("utf-8")


def render_reference(source, messages, tools, **variables):
    from transformers.utils.chat_template_utils import render_jinja_template

    variables |= {"bos_token": "<bos>", "eos_token": "<|im_end|>"}
    texts, _ = render_jinja_template([messages], tools, chat_template=source, add_generation_prompt=True, **variables)
    return texts[0]


@pytest.mark.parametrize("name", REASONING_TEMPLATES + PLAIN_TEMPLATES + INLINE_CALL_TEMPLATES)
def test_prompt_matches_transformers(name):
    source = read_source(name)
    template = chat_formats.make_template(source)
    assert template.supports_reasoning == (name in REASONING_TEMPLATES)
    for messages in CONVERSATIONS[: 2 if name in INLINE_CALL_TEMPLATES else None]:
        for tools in [TOOLS] if CALL in messages else [TOOLS, None]:
            assert template.render_messages(messages, tools or ()) == render_reference(source, messages, tools)


@pytest.mark.parametrize(
    ("name", "options", "variables"),
    [
        ("Qwen3.5-4B", {"think": False}, {"enable_thinking": False}),
        ("Qwen4-35B-A3B", {"think": False, "effort": "high"}, {"reasoning_effort": "off"}),
        ("Qwen4-35B-A3B", {"think": True, "effort": "minimal"}, {"reasoning_effort": "low"}),
        ("Qwen4-35B-A3B", {"effort": "medium"}, {"reasoning_effort": "high"}),
        ("Qwen4-35B-A3B", {"effort": "max"}, {"reasoning_effort": "xhigh"}),
        ("Qwen4-35B-A3B", {"variables": {"preserve_thinking": False}}, {"preserve_thinking": False}),
        ("openai-gpt-oss-120b", {"effort": "xhigh"}, {"reasoning_effort": "high"}),
        ("openai-gpt-oss-120b", {"effort": "low"}, {"reasoning_effort": "low"}),
        ("google-gemma-4-31B-it", {"variables": {"enable_thinking": True}}, {"enable_thinking": True}),
        ("GLM-4.7-Flash", {"think": False}, {"enable_thinking": False}),
    ],
)
def test_reasoning_options_match_transformers(name, options, variables):
    source = read_source(name)
    text = chat_formats.make_template(source).render_messages(CONVERSATIONS[1], TOOLS, **options)
    assert text == render_reference(source, CONVERSATIONS[1], TOOLS, **variables)


@pytest.mark.parametrize("name", REASONING_TEMPLATES + PLAIN_TEMPLATES + INLINE_CALL_TEMPLATES)
def test_rendered_replies_parse_back(name):
    template = chat_formats.make_template(read_source(name))
    assert "You can call these tools" not in template.render_messages([USER], TOOLS)
    chat_formats.assert_replies_round_trip(template)


@pytest.mark.parametrize("think", [False, True])
def test_builtin_gemma4_template_matches_published_template(think):
    parameters = {
        "type": "object",
        "properties": {"code": {"type": "string", "description": "Source"}},
        "required": ["code"],
    }
    tools = [{"type": "function", "function": {"name": "run", "description": "Runs code", "parameters": parameters}}]
    template = chat_formats.make_template(LARGE_MODEL_TEMPLATE)
    for messages in CONVERSATIONS:
        expected = render_reference(read_source("google-gemma-4-31B-it"), messages, tools, enable_thinking=think)
        assert template.render_messages(messages, tools, variables={"enable_thinking": think}) == expected


def test_muse_reasoning_parses_back():
    template = chat_formats.make_template(read_source("muse-glimmer"))
    answer = " to=user<|message|>Answer"
    for output, reasoning in (
        (answer, ""),
        (f" to=self<|message|>Consider it.<|eom|><|start|>assistant{answer}", "Consider it."),
    ):
        assert output in template.render_messages(
            [USER, {"role": "assistant", "content": "Answer", "reasoning_content": reasoning}, USER]
        )
        message = chat_formats.replay_output(template, [USER], chat_formats.TOKENIZER.encode(output))
        assert message == {"content": "Answer", "reasoning": reasoning, "calls": []}


def test_gemma_opens_a_turn_after_the_result_of_a_call_with_text():
    template = chat_formats.make_template(read_source("google-gemma-4-31B-it"))
    text = template.render_messages([USER, CALL | {"content": "Running."}, RESULT], TOOLS)
    assert text.endswith("Running.<turn|>\n<|turn>model\n<|channel>thought\n<channel|>")


def test_every_chat_template_keeps_all_text_of_irregular_history():
    texts = [f"text{index}." for index in range(9)]
    roles = ["developer", "system", "assistant", "user", "user", "assistant", "tool", "user", "system"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
    messages[5] = {"role": "assistant", "content": None, "tool_calls": [make_call(arguments='{"code": "text5.')]}
    messages[6] |= {"tool_call_id": "call00001"}
    failures = {}
    for name, path in get_template_paths().items():
        if not any(word in name for word in ("tts", "ASR", "translate", "tool_use", "firefunction")):
            try:
                prompt = chat_formats.make_template(path.read_text("utf-8")).render_messages(messages, TOOLS)
                if missing_texts := [text for text in [*texts, "Runs code"] if text not in prompt]:
                    failures[name] = missing_texts
            except Exception as error:
                failures[name] = repr(error)
    assert not failures
