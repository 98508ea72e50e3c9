"""A vocabulary with the markers of every chat format, and a round trip from a message to tokens and back."""

import json
from functools import cache

import numpy as np

from ropewalk.models import ARCHITECTURES
from ropewalk.text import ChatTemplate, IncrementalDetokenizer
from ropewalk.text.detokenizer import merge_tool_call_deltas
from ropewalk.text.structured.matcher import TokenTrie
from ropewalk.text.structured.params import StructuredOutputParams
from ropewalk.text.tokenizer.tokenizer import TokenType
from support.finetuning import prepare_examples
from support.vocabularies import BPE_NORMAL, make_bpe_tokenizer

CONTROL_TOKENS = """
<bos> <|im_start|> <think> </think> <tool_call> </tool_call> <|tool_call|> <|end_of_text|> <|start_of_role|> <|eot_id|>
<|start|> <|channel|> <|constrain|> <|message|> <|end|> <|return|> <|call|> <|python_tag|> <|observation|>
<|turn> <turn|> <|think|> <|channel> <channel|> <|tool_call> <tool_call|> <|"|> <|tool_response> <tool_response|>
[THINK] [/THINK] [TOOL_CALLS] [ARGS] <|tool_call_start|> <|tool_call_end|> <arg_key> </arg_key> <arg_value> </arg_value>
<|fim_prefix|> <|fim_suffix|> <|fim_middle|> <|file_sep|> <|im_end|>
""".split()  # noqa: SIM905
TOKENIZER = make_bpe_tokenizer(
    CONTROL_TOKENS,
    token_type=np.array([TokenType.CONTROL] * len(CONTROL_TOKENS) + [TokenType.NORMAL] * len(BPE_NORMAL)),
)

PARAMETERS = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "description": "Source text"},
        "count": {"type": "integer", "description": "Repetitions"},
        "dry": {"type": "boolean", "description": "No effects"},
        "label": {"type": "string", "description": "Looks like a number"},
        "options": {"type": "object", "description": "Nested values"},
        "ratio": {"type": "number", "description": "A fraction"},
    },
    "required": ["code"],
}
TOOLS = [
    {"type": "function", "function": {"name": "run", "description": "Runs code", "parameters": PARAMETERS}},
    {
        "type": "function",
        "function": {"name": "run_all", "description": "Runs all", "parameters": {"type": "object", "properties": {}}},
    },
]
ARGUMENTS = {
    "ratio": -0.25,
    "code": 'if a < b:\n\tprint("é {x}, y")\n',
    "label": "007",
    "dry": True,
    "options": {"tags": ["a", "b c"], "size": {"n": 2}, "on": False},
    "count": 3,
}
USER = {"role": "user", "content": "Question"}


def make_call(name="run", arguments=ARGUMENTS, call_id="call00001"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def make_template(source):
    return ChatTemplate(TOKENIZER, ARCHITECTURES["llama"], source)


@cache
def get_token_trie():
    return TokenTrie(TOKENIZER, len(TOKENIZER))


def get_training_target(template, messages, tools):
    """Return the prompt ids and the completion ids that fine-tuning uses for the last of `messages`."""
    history = [message | {"weight": 0} if message["role"] == "assistant" else message for message in messages[:-1]]
    record = {"messages": [*history, messages[-1]], "tools": tools}
    (example,), _ = prepare_examples([record], TOKENIZER, template, 100_000)
    return example.token_ids[~example.loss_mask].tolist(), example.token_ids[example.loss_mask].tolist()


def replay_output(template, messages, token_ids, **options):
    """Decode `token_ids` as the reply to `messages`, asserting that the grammar allows each. Return the message."""
    params = StructuredOutputParams(options)
    _, state, prefill = params.render_prompt(template, messages)
    parsers = template.tool_parser if params.tools else None, template.reasoning_parser
    constraint = params.build_constraint(get_token_trie, state, *parsers, prefill)
    detokenizer = IncrementalDetokenizer(TOKENIZER, (), params.build_output_format(state, *parsers))
    deltas = []
    for index, token_id in enumerate(token_ids):
        mask = constraint.compute_token_mask() if constraint else None
        is_allowed = mask is None or mask[token_id // 32] >> token_id % 32 & 1
        assert is_allowed, f"rejected the last token of {spell_tokens(token_ids[: index + 1])!r}"
        if token_id in TOKENIZER.end_ids:
            assert index == len(token_ids) - 1
            break
        detokenizer.push_token(token_id)
        deltas.append(detokenizer.take_delta())
        if constraint:
            constraint.accept_token(token_id)
    deltas.append(detokenizer.take_delta(final=True))
    calls = merge_tool_call_deltas(call for delta in deltas for call in delta.tool_calls)
    return {
        "content": "".join(delta.text for delta in deltas),
        "reasoning": "".join(delta.reasoning for delta in deltas),
        "calls": [
            (call["custom"]["name"], call["custom"]["input"])
            if call["type"] == "custom"
            else (call["function"]["name"], json.loads(call["function"]["arguments"]))
            for call in calls
        ],
    }


def spell_tokens(token_ids):
    """Return the text of `token_ids`, including control tokens."""
    tokens = TOKENIZER.vocabulary.tokens
    return b"".join(TOKENIZER.get_token_bytes(i) or tokens[i].encode() for i in token_ids).decode(errors="replace")


def assert_replies_round_trip(template):
    """Assert that each kind of reply, rendered as a training target, is allowed in generation and parses back."""
    first_turn = [USER]
    reasoning = "First add, then check." if template.supports_reasoning else ""
    call_message = {"role": "assistant", "content": "", "reasoning_content": reasoning, "tool_calls": [make_call()]}
    after_result = [USER, call_message, {"role": "tool", "tool_call_id": "call00001", "content": "42"}]
    replies = [{"content": "The answer.", "calls": []}, {"content": "", "calls": [("run", ARGUMENTS)]}]
    if not template.tool_parser.single_call_only:
        replies.append({"content": "", "calls": [("run_all", {}), ("run", {"code": ""})]})
        replies.append({"content": "Running it.", "calls": [("run_all", {})]})
    for history in (first_turn, after_result):
        for reply in (reply | {"reasoning": text} for reply in replies for text in {reasoning, ""}):
            calls = [make_call(*call, call_id=f"call0000{index}") for index, call in enumerate(reply["calls"], 2)]
            message = {"role": "assistant", "content": reply["content"], "reasoning_content": reply["reasoning"]}
            prompt_ids, target_ids = get_training_target(template, [*history, message | {"tool_calls": calls}], TOOLS)
            assert target_ids[-1] in TOKENIZER.end_ids, spell_tokens(target_ids)
            has_reasoning = reply["reasoning"] or (reasoning and history is after_result)
            variables = {"enable_thinking": True} if has_reasoning else {}
            expected_ids = template.encode_rendered(template.render_messages(history, TOOLS, variables=variables))
            assert prompt_ids == expected_ids, (spell_tokens(prompt_ids), spell_tokens(expected_ids))
            # With `think`, the prompt already has the first tokens of the target.
            options = {"tools": TOOLS, "think": True if has_reasoning and reply["reasoning"] else None}
            prompt = StructuredOutputParams(options).render_prompt(template, history).text
            opening = spell_tokens(template.encode_rendered(prompt)).removeprefix(spell_tokens(prompt_ids))
            output = spell_tokens(target_ids).removeprefix(opening if options["think"] else "")
            assert replay_output(template, history, TOKENIZER.encode(output), **options) == reply, output
