"""The Ollama API, through the official client, compared with the Python API."""

import json
import math

import numpy as np
import ollama
import pytest
from request_data import MESSAGES, SCHEMA, TOOLS, make_image_messages, make_png
from support.ollama_store import write_random_adapter
from support.servers import serve_in_thread

from ropewalk.server.ollama.protocol import parse_duration

OLLAMA_OPTIONS = {"num_predict": 12, "seed": 1}
PYTHON_OPTIONS = {"max_tokens": 12, "seed": 1}


def test_root_serves_status_text_or_chat_page(server):
    assert server.http.get("/").text == "Ollama is running" and server.http.head("/").status_code == 200
    assert server.http.get("/", headers={"Accept": "text/html"}).text.startswith("<!doctype html>")
    assert server.http.get("/api/version").json()["version"].count(".") == 2


def test_tags_ps_and_show_describe_models(server, python_api):
    models_by_name = {model.model: model for model in server.ollama.list().models}
    assert {
        name: model.details.parent_model for name, model in models_by_name.items() if model.details.parent_model
    } == {"tuned": "model"}
    assert (models_by_name["model"].size, models_by_name["model"].details.family) == (
        python_api.model.info.weight_bytes,
        "qwen3",
    )
    assert len({model.digest for model in models_by_name.values()}) == 5
    assert {model.model: model.context_length for model in server.ollama.ps().models}["model"] == 2048
    extra_capabilities = {
        name: set(server.ollama.show(name).capabilities) - {"completion", "tools"} for name in models_by_name
    }
    assert extra_capabilities == {
        "model": set(),
        "tuned": set(),
        "reasoner": {"thinking"},
        "embedder": {"embedding"},
        "vlm": {"vision"},
    }
    model_info = server.ollama.show("reasoner")
    assert "enable_thinking" in model_info.template and model_info.modelinfo["tokenizer.ggml.tokens"] == []


def test_show_returns_adapter_training_template(model_files, tmp_path):
    template = "{% for message in messages %}[{{ message.content }}]{% endfor %}"
    with serve_in_thread(
        model_files.model,
        adapters=[write_random_adapter(model_files.model, tmp_path / "own.gguf", chat_template=template)],
    ) as server:
        assert server.ollama.show("own").template == template != server.ollama.show("model").template


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 2.5, "top_k": 5, "min_p": 0.1, "repeat_penalty": 1.5, "stop": ["e"]}]
)
def test_chat_and_generate_match_python_api_with_its_defaults(server, python_api, options):
    expected, options = (
        python_api.model.chat(MESSAGES, **PYTHON_OPTIONS, **options),
        OLLAMA_OPTIONS | options | {"num_ctx": 4096},
    )
    *chunks, final_chunk = server.ollama.chat("model", MESSAGES, options=options, stream=True)
    assert "".join(chunk.message.content for chunk in chunks) == expected.text and not any(
        chunk.done for chunk in chunks
    )
    assert (final_chunk.done, final_chunk.done_reason, final_chunk.message.content) == (
        True,
        expected.finish_reason,
        "",
    )
    assert (final_chunk.prompt_eval_count, final_chunk.eval_count) == (
        expected.usage.prompt_tokens,
        len(expected.tokens),
    )
    assert (
        min(
            final_chunk.total_duration,
            final_chunk.load_duration,
            final_chunk.prompt_eval_duration,
            final_chunk.eval_duration,
        )
        > 0
    )
    assert server.ollama.chat("model", MESSAGES, options=options).message.content == expected.text
    assert server.ollama.generate("model", "Hello", options=options).response == expected.text


def test_generate_streams_by_default_and_ignores_content_type(server):
    response = server.http.post(
        "/api/generate", content=json.dumps({"model": "model", "prompt": "a", "options": OLLAMA_OPTIONS})
    )
    assert response.headers["content-type"] == "application/x-ndjson" and len(response.text.splitlines()) > 2


def test_generate_accepts_raw_system_and_context(server, python_api):
    assert (
        server.ollama.generate("model", "Hi", raw=True, options=OLLAMA_OPTIONS).response
        == python_api.model.generate("Hi", **PYTHON_OPTIONS).text
    )
    first = server.ollama.generate("model", "Hello", options=OLLAMA_OPTIONS)
    second = server.ollama.generate("model", "More", system="Be", context=first.context, options=OLLAMA_OPTIONS)
    later_messages = [{"role": "assistant", "content": first.response}, {"role": "user", "content": "More"}]
    assert (
        second.response
        == python_api.model.chat(
            [{"role": "system", "content": "Be"}, *MESSAGES, *later_messages], **PYTHON_OPTIONS
        ).text
    )


def test_generation_accepts_format_think_images_and_logprobs(server, python_api):
    assert json.loads(server.ollama.generate("model", "Hi", format=SCHEMA).response)["n"] in (1, 2, 3)
    assert server.ollama.generate("model", "Hi", format="json", options=OLLAMA_OPTIONS).response.startswith("{")
    reasoning = server.ollama.chat("reasoner", MESSAGES, think="high", options=OLLAMA_OPTIONS).message.thinking
    assert reasoning and reasoning == python_api.reasoner.chat(MESSAGES, think=True, **PYTHON_OPTIONS).reasoning
    assert server.ollama.generate("reasoner", "Hello", think=False, options=OLLAMA_OPTIONS).thinking is None
    expected = python_api.vlm.chat(make_image_messages(make_png()), logprobs=2, **PYTHON_OPTIONS)
    response = server.ollama.generate(
        "vlm", "What?", images=[make_png()], logprobs=True, top_logprobs=2, options=OLLAMA_OPTIONS
    )
    assert [entry.logprob for entry in response.logprobs] == [entry.logprob for entry in expected.logprobs]
    message = {"role": "user", "content": "What?", "images": [make_png()]}
    assert server.ollama.chat("vlm", [message], options=OLLAMA_OPTIONS).message.content == expected.text


@pytest.mark.parametrize("stream", [False, True])
def test_tool_call_arguments_are_objects(server, python_api, stream):
    options = {"tools": TOOLS, "format": SCHEMA}  # a random model must then choose between a record and a call
    seed = next(
        n for n in range(50) if python_api.model.chat(MESSAGES, tools=TOOLS, json_schema=SCHEMA, seed=n).tool_calls
    )
    expected = python_api.model.chat(MESSAGES, tools=TOOLS, json_schema=SCHEMA, seed=seed).tool_calls
    body = {"model": "model", "messages": MESSAGES, "options": {"seed": seed}, "stream": stream} | options
    chunks = [
        ollama.ChatResponse.model_validate_json(line) for line in server.http.post("/api/chat", json=body).iter_lines()
    ]
    (message,) = [chunk.message for chunk in chunks if chunk.message.tool_calls]
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls]
    assert calls == [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in expected]
    follow_up = [*MESSAGES, message, {"role": "tool", "tool_name": calls[0][0], "content": "Done"}]
    assert server.ollama.chat("model", follow_up, tools=TOOLS, options=OLLAMA_OPTIONS).done


def test_long_prompt_is_rejected_unless_truncation_is_requested(server, python_api):
    body = {"model": "model", "prompt": "~" * 3000, "raw": True, "stream": False, "options": OLLAMA_OPTIONS}
    rejected = server.http.post("/api/generate", json=body)
    assert (
        rejected.status_code == 400
        and f"{len(python_api.model.tokenize('~' * 3000))} tokens" in rejected.text
        and "2048" in rejected.text
    )
    untruncated = server.http.post("/api/generate", json=body | {"truncate": False, "shift": True})
    assert untruncated.status_code == 400 and '"truncate": true' in untruncated.json()["error"]
    expected = python_api.model.generate("~" * 3000, context_shift=True, **PYTHON_OPTIONS)
    truncated = server.http.post("/api/generate", json=body | {"truncate": True}).json()
    assert (truncated["response"], truncated["dropped_tokens"]) == (expected.text, expected.usage.dropped_tokens)
    with pytest.raises(ollama.ResponseError, match="1024"):
        server.ollama.embed("embedder", "~" * 3000, truncate=False)
    assert server.ollama.embed("embedder", "~" * 3000).prompt_eval_count == 1024


def test_embed_and_embeddings_match_python_api(server, python_api):
    expected = python_api.embedder.embed(["a", "bc"])
    np.testing.assert_array_equal(server.ollama.embed("embedder", ["a", "bc"]).embeddings, expected)
    np.testing.assert_array_equal(server.ollama.embeddings("embedder", "bc").embedding, expected[1])
    assert server.ollama.embed("embedder", "").embeddings == []  # only loads the model
    with pytest.raises(ollama.ResponseError, match=r"input\[0\] is empty"):
        server.ollama.embed("embedder", [""])


def test_chat_accepts_union_types_and_integral_floats(server, python_api):
    def find_record(key: int | str):
        """Finds a record."""

    assert server.ollama.chat("model", MESSAGES, tools=[find_record], options=OLLAMA_OPTIONS).done
    float_options = {"num_predict": 12.0, "seed": 1.0, "top_k": 5.0}
    body = {"model": "model", "messages": MESSAGES, "options": float_options, "stream": False, "top_logprobs": 2}
    response = server.http.post("/api/chat", json=body).json()
    assert response["message"]["content"] == python_api.model.chat(MESSAGES, top_k=5, **PYTHON_OPTIONS).text
    assert len(response["logprobs"][0]["top_logprobs"]) == 2


def test_parse_duration_accepts_go_syntax():
    durations = ["5m", "1h30m", "1.5s", "250ms", "0", "30", 2.5, 0, -1, "-1m", 10**400]
    assert list(map(parse_duration, durations)) == [300, 5400, 1.5, 0.25, 0, 30, 2.5, 0, math.inf, math.inf, math.inf]
