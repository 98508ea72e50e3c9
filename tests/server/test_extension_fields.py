"""The fields and routes of llama.cpp and vLLM, and odd requests, in every API that can carry them."""

import math
from unittest import mock

import numpy as np
import pytest
from request_data import MESSAGES, SCHEMA, TOOLS
from support import tiny_bert, tiny_models
from support.scripted_replies import script_sequence
from support.servers import serve_in_thread
from support.tiny_retrieval import write_model

from ropewalk.engine.pooler import PoolingRequest
from ropewalk.server.extensions.infill import find_line_limit

CHAT_PATHS = ["/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat"]
FIM_TOKENS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
PREFIX = "def twice(x):\n    "
SUFFIX = "\n    return y"


def post_chat(server, path, messages=MESSAGES, **fields):
    body = {"model": "model", "input" if path == "/v1/responses" else "messages": messages, "stream": False}
    return server.http.post(path, json=body | fields)


def get_completion(server, **fields):
    response = server.http.post("/v1/completions", json={"model": "model", "temperature": 0} | fields)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]


@pytest.fixture(scope="module")
def coder_server(tmp_path_factory):
    """A server with one generative model, which fills in the middle, and a BERT model."""
    directory = tmp_path_factory.mktemp("coder")
    token_types = tiny_models.build_gguf_metadata("qwen3")["tokenizer.ggml.token_type"]
    metadata = {
        "tokenizer.ggml.tokens": [*tiny_models.TOKENS[:-3], *FIM_TOKENS],
        "tokenizer.ggml.token_type": [*token_types[:-3], 3, 3, 3],
        "tokenizer.ggml.merges": [" ".join(merge) for merge in tiny_models.MERGES[:-3]],
    }
    coder_path = tiny_models.write_gguf("qwen3", directory / "coder.gguf", metadata=metadata)
    with serve_in_thread(tiny_bert.write_gguf(directory / "bert.gguf"), coder_path) as server:
        yield server


@pytest.mark.parametrize("path", CHAT_PATHS)
def test_thinking_switches_reach_the_template(server, path):
    for is_enabled, ending in ((False, "</think>"), (True, "<think>")):
        for fields in ({"chat_template_kwargs": {"enable_thinking": is_enabled}}, {"enable_thinking": is_enabled}):
            with script_sequence("a") as calls:
                assert post_chat(server, path, model="reasoner", **fields).is_success
            assert calls[0].text.endswith(ending)


@pytest.mark.parametrize("path", CHAT_PATHS)
def test_generation_fields_apply_in_every_api(server, path):
    prefill = [*MESSAGES, {"role": "assistant", "content": "It is"}]
    stop_token_id = tiny_models.TOKENS.index("~")
    with script_sequence("ABC~XYZ", "a", "a") as calls:
        fields = {"stop_token_ids": [stop_token_id], "max_tokens": -1, "reasoning_effort": "high", "typical_p": 1}
        text = post_chat(server, path, **fields).text
        post_chat(server, path, prefill, continue_final_message=True, add_generation_prompt=False)
        post_chat(server, path, prefill, continue_final_message=False)
    assert '"ABC"' in text and calls[1].text.endswith("It is") and not calls[2].text.endswith("It is")


@pytest.mark.parametrize("path", CHAT_PATHS)
def test_cache_salt_and_cache_prompt_apply_in_every_api(server, path):
    messages = [{"role": "user", "content": path * 20}]
    with script_sequence(*"aaaa") as calls:
        for fields in (
            {"cache_salt": "a"},
            {"cache_salt": "b"},
            {"cache_salt": "a", "cache_prompt": False},
            {"cache_salt": "a"},
        ):
            post_chat(server, path, messages, **fields)
    assert [call.request.cached_token_count > 0 for call in calls] == [False, False, False, True]


@pytest.mark.parametrize("path", ["/v1/embeddings", "/api/embed", "/api/embeddings", "/v1/rerank"])
def test_cache_salt_and_cache_prompt_apply_to_embedding_and_reranking(path, model_files, tmp_path):
    text = "The rope is long."
    is_rerank = path == "/v1/rerank"
    model_path = write_model("qwen3-reranker", tmp_path / "reranker") if is_rerank else model_files.embedder
    body = {"query": text, "documents": [text]} if is_rerank else {"input": text, "prompt": text}
    options = [{"cache_prompt": False}, {}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"cache_prompt": False}]
    cache_hits = []
    with (
        serve_in_thread(f"model={model_path}") as server,
        mock.patch.object(PoolingRequest, "send_output", autospec=True, side_effect=PoolingRequest.send_output) as spy,
    ):
        for fields in [*options, {"cache_salt": "a"}, {}]:
            assert server.http.post(path, json={"model": "model"} | body | fields).is_success
            cache_hits.append(spy.call_args.args[0].cached_token_count > 0)
    assert cache_hits == [False] * 5 + [True] * 2


@pytest.mark.parametrize("path", CHAT_PATHS)
@pytest.mark.parametrize(
    "fields",
    [{"lora": [{"id": 0, "scale": 1}]}, {"min_tokens": 3}, {"typical_p": 0.5}, {"skip_special_tokens": False}],
)
def test_unimplemented_field_that_changes_the_reply_is_rejected(server, path, fields):
    response = post_chat(server, path, **fields)
    assert response.status_code == 400 and f"{next(iter(fields))} is not supported" in response.text


@pytest.mark.parametrize("path", CHAT_PATHS)
@pytest.mark.parametrize("fields", [{"text": "Hello"}, {"content": None}])
def test_message_that_would_lose_its_text_is_rejected(server, path, fields):
    response = post_chat(server, path, [{"role": "user"} | fields], max_tokens=1)
    assert response.status_code == 400 and "content" in response.text


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/api/chat"])
def test_odd_history_and_tool_schemas_are_accepted(server, path):
    parameters = {"type": "object", "required": None, "properties": {"a": {"type": "array", "uniqueItems": True}}}
    truncated_call = {"id": "a", "function": {"name": "first", "arguments": '{"a": ["ro'}}
    messages = [
        *MESSAGES * 2,
        {"role": "assistant", "content": None, "tool_calls": [truncated_call]},
        {"role": "tool", "tool_call_id": "a", "content": "Invalid"},
    ]
    tools = [{"type": "function", "function": {"name": "first", "parameters": parameters}}]
    assert post_chat(server, path, messages, tools=tools, max_tokens=1).status_code == 200


def test_openai_fields_apply_on_ollama_routes(server, python_api):
    expected = python_api.model.chat(MESSAGES, max_tokens=5, temperature=1.5, seed=2).text
    response = post_chat(server, "/api/chat", max_tokens=5, temperature=1.5, seed=1, options={"seed": 2})
    assert response.json()["message"]["content"] == expected
    message = post_chat(server, "/api/chat", tools=TOOLS, tool_choice="required", parallel_tool_calls=False).json()[
        "message"
    ]
    assert len(message["tool_calls"]) == 1
    response_format = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    assert '"n"' in post_chat(server, "/api/chat", response_format=response_format).json()["message"]["content"]
    for fields in ({"n": 2}, {"tools": [{"type": "custom", "name": "patch"}]}):
        assert post_chat(server, "/api/chat", **fields).status_code == 400


def test_reasoning_budget_matches_python_api(server, python_api):
    expected = python_api.reasoner.chat(MESSAGES, reasoning_budget=4, max_tokens=20, seed=1)
    response = post_chat(
        server, "/v1/chat/completions", model="reasoner", reasoning_budget=4, max_tokens=20, seed=1
    ).json()
    assert response["choices"][0]["message"]["content"] == expected.text != ""
    assert response["usage"]["completion_tokens_details"]["reasoning_tokens"] == expected.usage.reasoning_tokens > 0


def test_stop_string_matches_a_control_token(server):
    with script_sequence("ab<|im_start|>cd"):
        choice = get_completion(server, prompt="a", stop=["<|im_start|>"])
    assert (choice["text"], choice["finish_reason"]) == ("ab", "stop")


@pytest.mark.parametrize("max_tokens", [0, 1, 3])
def test_echo_with_logprobs_scores_the_prompt(server, python_api, max_tokens):
    token_ids = python_api.model.tokenize("The rope is long")
    choice = get_completion(server, prompt=token_ids, echo=True, logprobs=1, max_tokens=max_tokens)
    first, *logprobs = choice["logprobs"]["token_logprobs"]
    assert first is None and len(logprobs) == len(token_ids) - 1 + max_tokens and "The rope is long" in choice["text"]
    np.testing.assert_allclose(logprobs[: len(token_ids) - 1], python_api.model.score(token_ids), atol=1e-4)


def test_echo_keeps_an_entry_for_an_immediate_end_token(server):
    """lm-eval requests one token, and then drops the last entry."""
    choice = get_completion(
        server, prompt=[9, 10], echo=True, logprobs=1, max_tokens=1, logit_bias={tiny_models.EOS: 100}
    )
    assert (choice["logprobs"]["tokens"][2:], choice["finish_reason"]) == (["<|endoftext|>"], "stop")


def test_prompt_logprobs_have_vllms_format(server, python_api):
    token_ids = python_api.model.tokenize_chat(MESSAGES)
    chat_entries = post_chat(server, "/v1/chat/completions", prompt_logprobs=2, max_tokens=1).json()["prompt_logprobs"]
    assert get_completion(server, prompt=token_ids, prompt_logprobs=2, max_tokens=1)["prompt_logprobs"] == chat_entries
    logprobs = [
        entry[str(token_id)]["logprob"] for entry, token_id in zip(chat_entries[1:], token_ids[1:], strict=True)
    ]
    np.testing.assert_allclose(logprobs, python_api.model.score(token_ids), atol=1e-4)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": PREFIX, "suffix": SUFFIX}),
        ("/api/generate", {"prompt": PREFIX, "suffix": SUFFIX, "stream": False}),
        ("/infill", {"input_prefix": PREFIX[:-4], "prompt": PREFIX[-4:], "input_suffix": SUFFIX}),
    ],
)
def test_fill_in_the_middle_needs_its_tokens(coder_server, server, path, body):
    with script_sequence("y = 2 * x") as calls:
        assert '"y = 2 * x"' in coder_server.http.post(path, json=body | {"model": "coder"}).text
    prompt = coder_server.http.post("/detokenize", json={"tokens": calls[0].request.prompt.tokens}).json()["prompt"]
    assert prompt.endswith(f"<|fim_prefix|>{PREFIX}<|fim_suffix|>{SUFFIX}<|fim_middle|>")
    rejected = server.http.post(path, json=body | {"model": "model"})
    assert rejected.status_code == 400 and "middle" in rejected.text


def test_capabilities_are_listed(coder_server):
    models = coder_server.http.get("/api/tags").json()["models"]
    assert [set(model["capabilities"]) for model in models] == [{"embedding"}, {"completion", "tools", "insert"}]


def test_infill_ends_before_a_line_with_less_indentation(coder_server):
    body = {"input_prefix": PREFIX, "n_indent": 4, "t_max_predict_ms": 60_000, "samplers": ["top_k", "infill"]}
    with script_sequence(*["a\n\n    b\n  c\n    d"] * 2):
        response = coder_server.http.post("/infill", json=body).json()
        events = coder_server.http.post("/infill", json=body | {"stream": True}).text
    assert (response["content"], response["stop_type"]) == ("a\n\n    b\n", "limit")
    assert events.count('"stop":true') == 1 and "  c" not in events


@pytest.mark.parametrize(
    ("text", "deadline_offset", "expected"),
    [("a\n ", math.inf, (2, False)), ("a\n  b", math.inf, (5, False)), ("a\n  b\n  c", 3, (6, True))],
)
def test_find_line_limit_waits_for_indentation_and_honors_the_deadline(text, deadline_offset, expected):
    assert find_line_limit(text, 2, deadline_offset) == expected


def test_tokenizer_routes_round_trip_control_tokens(server, coder_server, python_api):
    text = "<|im_start|>Grüße"
    response = server.http.post("/tokenize", json={"model": "model", "prompt": text}).json()
    assert (response["tokens"], response["max_model_len"]) == (python_api.model.tokenize(text), 2048)
    response = server.http.post("/tokenize", json={"model": "model", "messages": MESSAGES}).json()
    assert response["count"] == python_api.model.chat(MESSAGES, max_tokens=1).usage.prompt_tokens
    for parse_special in (True, False):
        token_ids = coder_server.http.post("/tokenize", json={"content": text, "parse_special": parse_special}).json()[
            "tokens"
        ]
        assert coder_server.http.post("/detokenize", json={"tokens": token_ids}).json()["content"] == text
        assert (tiny_models.TOKENS.index("<|im_start|>") in token_ids) == parse_special
    assert coder_server.http.get("/tokenizer_info").json()["eos_token"] == "<|endoftext|>"
    assert "model is required" in server.http.get("/tokenizer_info").text
    assert coder_server.http.post("/detokenize", json={"tokens": [-1]}).status_code == 400


def test_embedding_accepts_only_its_own_token_ids(coder_server):
    def post_embedding(value):
        return coder_server.http.post("/v1/embeddings", json={"model": "bert", "input": value})

    token_ids = coder_server.http.post("/tokenize", json={"model": "bert", "prompt": "a b"}).json()["tokens"]
    assert post_embedding([token_ids]).json() == post_embedding("a b").json()
    rejected = post_embedding([token_ids[1:-1]])
    assert rejected.status_code == 400 and "check_embedding_ctx_length=False" in rejected.text


def test_embedding_truncation_is_counted_in_each_api(server, model_files, python_api):
    body = {"model": "embedder", "input": ["a", "~" * 3000]}
    dropped_count = len(python_api.embedder.tokenize("~" * 3000)) - 1024
    assert "--truncate-embeddings" in server.http.post("/v1/embeddings", json=body).json()["error"]["message"]
    response = server.http.post("/api/embed", json=body).json()
    assert response["dropped_tokens"] == dropped_count
    np.testing.assert_array_equal(response["embeddings"], python_api.embedder.embed(body["input"], truncate=True))
    with serve_in_thread(model_files.embedder, truncate_embeddings=True) as truncating:
        assert truncating.http.post("/v1/embeddings", json=body).json()["usage"]["dropped_tokens"] == dropped_count
        assert truncating.http.post("/v1/embeddings", json=body | {"truncation": "disabled"}).status_code == 400
        legacy_body = {"model": "embedder", "prompt": "~" * 3000}
        assert truncating.http.post("/api/embeddings", json=legacy_body).json()["dropped_tokens"] == dropped_count
