"""Requests in the shapes that real agents send, over three turns: see tests/reference/test_real_agents.py."""

import json

import pytest
from support.scripted_replies import format_tool_call, script_sequence, write_long_context_model
from support.servers import serve_in_thread

INSTRUCTIONS = "Work carefully, and report what you changed. " * 100
PARAMETERS = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "properties": {
        "path": {"type": "string", "format": "path"},
        "offset": {"type": "integer", "minimum": -9007199254740991, "maximum": 9007199254740991},
        "tags": {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {}},
    },
    "required": ["path"],
    "additionalProperties": False,
}
ARGUMENTS = {"path": "a.txt"}
CACHE_HINT = {"cache_control": {"type": "ephemeral"}}


def build_claude_code_request(turn):
    messages = [
        {"role": "user", "content": [{"type": "text", "text": text} for text in ("<note>Hi</note>", "Read it")]},
        {"role": "system", "content": [{"type": "text", "text": "The directory is /project.", **CACHE_HINT}]},
    ]
    for index in range(turn):
        messages += [
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": f"c{index}", "name": "read", "input": ARGUMENTS}],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": f"c{index}", "content": "Oakum"}]},
            {"role": "system", "content": f"{9000 - index} tokens are left."},
        ]
    return "/v1/messages?beta=true", {
        "system": [
            {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2.1; cch={turn};"},
            {"type": "text", "text": INSTRUCTIONS, **CACHE_HINT},
        ],
        "messages": messages,
        "tools": [
            {"name": "read", "description": "Reads a file.", "input_schema": PARAMETERS},
            {"name": "later", "input_schema": {"type": "object", "properties": {}}, "defer_loading": True},
        ],
        "metadata": {"user_id": "someone"},
        "max_tokens": 32000,
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
    }


def build_codex_request(turn):
    turns = [("developer", INSTRUCTIONS), ("developer", "Ask first."), ("user", "<cwd>/</cwd>"), ("user", "Read it")]
    items = [
        {"type": "message", "id": "m", "role": role, "content": [{"type": "input_text", "text": text}]}
        for role, text in turns
    ]
    for index in range(turn):
        call = {"type": "function_call", "status": "completed", "name": "read", "arguments": json.dumps(ARGUMENTS)}
        items += [
            item | {"call_id": f"c{index}"} for item in (call, {"type": "function_call_output", "output": "Oakum"})
        ]
    function = {"type": "function", "name": "read", "strict": False, "parameters": PARAMETERS}
    patch_format = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** " /.+/ LF\n%import common.LF\n'}
    return "/v1/responses", {
        "input": items,
        "tools": [
            function,
            {"type": "namespace", "name": "goals", "description": "Goals.", "tools": [function]},
            {"type": "custom", "name": "apply_patch", "description": "Edits files.", "format": patch_format},
            {"type": "web_search", "external_web_access": False},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"effort": "low", "summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "client_metadata": {"turn_id": str(turn)},
    }


def build_opencode_request(turn):
    messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": "Read it"}]
    for index in range(turn):
        call = {"id": f"c{index}", "type": "function", "function": {"name": "read", "arguments": '{"path":"a.txt"}'}}
        messages += [
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": "Oakum"},
        ]
    return "/v1/chat/completions", {
        "messages": messages,
        "tools": [{"type": "function", "function": {"name": "read", "parameters": PARAMETERS}}],
        "tool_choice": "auto",
        "max_tokens": 32000,
        "stream_options": {"include_usage": True},
    }


@pytest.fixture(scope="module")
def agent_server(tmp_path_factory):
    with serve_in_thread(write_long_context_model(tmp_path_factory.mktemp("agent") / "model.gguf", 16384)) as server:
        yield server


@pytest.mark.parametrize("build_request", [build_claude_code_request, build_codex_request, build_opencode_request])
def test_agent_turns_call_tools_and_hit_the_prefix_cache(agent_server, build_request):
    with script_sequence(*[format_tool_call("read", **ARGUMENTS)] * 3) as calls:
        for turn in range(3):
            path, body = build_request(turn)
            response = agent_server.http.post(path, json=body | {"model": "model", "stream": True})
            assert response.status_code == 200 and '"name":"read"' in response.text, response.text
            assert calls[turn].text.count("Oakum") == turn and "billing" not in calls[turn].text
    assert all(call.request.cached_token_count >= 0.9 * len(call.request.prompt.tokens) for call in calls[1:])
