"""The built-in Harmony template, which Ollama's gpt-oss files need."""

from support.chat_formats import TOKENIZER, USER, assert_replies_round_trip, make_call

from ropewalk.models import ARCHITECTURES
from ropewalk.text import ChatTemplate

TEMPLATE = ChatTemplate(TOKENIZER, ARCHITECTURES["gpt-oss"])


def test_reasoning_and_tool_calls_round_trip():
    assert TEMPLATE.supports_reasoning
    assert_replies_round_trip(TEMPLATE)


def test_prompt_has_effort_instructions_typed_tools_and_history():
    properties = {
        "unit": {"enum": ["c", "f"], "default": "c", "description": "Scale"},
        "days": {"type": "array", "items": {"anyOf": [{"type": "integer"}, {"type": "null"}]}},
        "extra": True,
    }
    tools = [{"name": "run", "description": "Runs", "parameters": {"properties": properties, "required": ["days"]}}]
    messages = [
        {"role": "system", "content": "Be brief."},
        USER,
        {"role": "assistant", "content": "Earlier", "reasoning_content": "Dropped"},
        USER,
        {"role": "assistant", "reasoning_content": "Kept", "tool_calls": [make_call(arguments={"days": [1]})]},
        {"role": "tool", "tool_call_id": "call00001", "content": "42"},
    ]
    system, conversation = TEMPLATE.render_messages(messages, tools, effort="high").split("<|end|>", 1)
    assert "\n\nReasoning: high\n\n" in system
    assert conversation == (
        "<|start|>developer<|message|># Instructions\n\nBe brief.\n\n# Tools\n\n## functions\n\n"
        'namespace functions {\n\n// Runs\ntype run = (_: {\n// Scale\nunit?: "c" | "f", // default: "c"\n'
        "days: (number | null)[],\nextra?: any,\n}) => any;\n\n} // namespace functions<|end|>"
        "<|start|>user<|message|>Question<|end|><|start|>assistant<|channel|>final<|message|>Earlier<|end|>"
        "<|start|>user<|message|>Question<|end|><|start|>assistant<|channel|>analysis<|message|>Kept<|end|>"
        '<|start|>assistant to=functions.run<|channel|>commentary json<|message|>{"days": [1]}<|call|>'
        '<|start|>functions.run to=assistant<|channel|>commentary<|message|>"42"<|end|><|start|>assistant'
    )
