"""One client learns nothing private, and cannot take the memory, slots or connections that others need."""

import asyncio
import socket
import sys
import threading
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest
from support import tiny_bert
from support.mock_hub import hub as hub
from support.ollama_store import add_model
from support.polling import wait_until
from support.servers import serve_in_subprocess, serve_in_thread

import ropewalk
from ropewalk.errors import ContextLengthError, InputError, ModelFileError
from ropewalk.server import connections
from ropewalk.server.errors import APIError
from ropewalk.server.preparation import PreparationBudget
from ropewalk.text import Tokenizer


def open_connection(server):
    address = urlsplit(server.url)
    return socket.create_connection((address.hostname, address.port), timeout=30)


def test_cached_tokens_do_not_confirm_a_guess(server):
    def count_cached_tokens(text):
        response = server.openai.chat.completions.create(
            model="model", messages=[{"role": "user", "content": text}], max_tokens=1
        )
        return response.usage.prompt_tokens_details.cached_tokens

    count_cached_tokens("My PIN is 4821")
    assert [count_cached_tokens(f"My PIN is {digit}") for digit in range(10)] == [0] * 10


def test_system_prompt_is_shown_only_to_trusted_origins(hub, model_files, tmp_path):
    add_model(tmp_path / "ollama", "mine/latest", model=model_files.model, system="Hidden rule")
    with serve_in_thread(allowed_origins=("http://localhost:3000",)) as server:
        origins = {None: True, server.url: True, "http://localhost:3000": True, "http://localhost:3001": False}
        for origin, is_shown in origins.items():
            response = server.http.post(
                "/api/show", json={"model": "mine"}, headers={"Origin": origin} if origin else {}
            )
            assert response.json()["capabilities"] and ("Hidden rule" in response.text) == is_shown


def test_errors_contain_no_server_path(hub, model_files, tmp_path):
    store = tmp_path / "ollama"
    add_model(store, "text/latest", model="This is no GGUF file.")
    add_model(store, "adapted/latest", model=model_files.model, adapter="This is no adapter.")
    add_model(store, "plain/latest", model=model_files.model)
    with serve_in_thread() as server:
        responses = [
            server.http.post("/api/generate", json={"model": "adapted", "prompt": "a"}),
            server.http.post("/api/show", json={"model": "text"}),
            server.http.post("/v1/completions", json={"model": "text", "prompt": "a"}),
            server.http.post("/v1/embeddings", json={"model": "plain", "input": "a"}),
        ]
    assert all(response.status_code == 400 and tmp_path.name not in response.text for response in responses)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (ModelFileError("/srv/my models/a.gguf: bad, unlike '/b/c.gguf'."), "a.gguf: bad, unlike 'c.gguf'."),
        (ModelFileError(r"Cannot read C:\Users\Some One\a.gguf."), "Cannot read a.gguf."),
        (
            ModelFileError("owner/repo has no file; see https://host/a/b."),
            "owner/repo has no file; see https://host/a/b.",
        ),
        (InputError("private/dir/a.gguf cannot resolve '/defs/a'."), "a.gguf cannot resolve '/defs/a'."),
    ],
)
def test_api_error_reduces_paths_to_file_names(error, expected):
    assert APIError.from_exception(error, ["private/dir"]).message == expected


def test_request_num_ctx_lifts_a_smaller_modelfile_limit(hub, model_files, tmp_path):
    add_model(tmp_path / "ollama", "short/latest", model=model_files.model, params={"num_ctx": 64})
    with serve_in_thread() as server:
        body = {"model": "short", "prompt": "~" * 200, "stream": False, "max_tokens": 1}
        assert server.http.post("/api/generate", json=body).status_code == 400
        assert server.http.post("/api/generate", json=body | {"options": {"num_ctx": 512}}).json()["done"]
        assert [model.context_length for model in server.ollama.ps().models] == [2048]
        server.ollama.generate("short", keep_alive=0)
        assert not server.ollama.ps().models


def test_request_with_many_choices_leaves_rows_for_others(server):
    body = {"model": "model", "prompt": "a", "max_tokens": 10**6, "ignore_eos": True, "truncation": "auto", "n": 64}
    (engine,) = {
        loaded.model._engine for loaded in server.manager.loaded_models.values() if loaded.entry.name == "model"
    }
    with server.http.stream("POST", "/v1/completions", json=body | {"stream": True}):
        wait_until(lambda: engine.core.request_count == 33)
        assert len(server.openai.completions.create(model="model", prompt="a", max_tokens=4, n=3).choices) == 3
    assert len(server.http.post("/v1/completions", json=body | {"max_tokens": 2}).json()["choices"]) == 64


@pytest.mark.parametrize(
    "data", [b"", b"GET /health HTTP/1.1\r\nHo", b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"]
)
def test_connection_without_a_complete_header_is_closed(server, monkeypatch, data):
    monkeypatch.setattr(connections, "_HEADER_TIMEOUT_SECONDS", 0.3)
    with open_connection(server) as connection:
        connection.sendall(data)
        if data.endswith(b"\r\n\r\n"):
            assert connection.recv(1000).startswith(b"HTTP/1.1 200")
            connection.sendall(b"GET /hea")
        while connection.recv(1000):
            pass


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no limit on file descriptors")
def test_idle_connections_cannot_exhaust_descriptors(model_files, tmp_path):
    prefix = ["sh", "-c", 'ulimit -n 64 && exec "$@"', "sh"]
    with (
        serve_in_subprocess(log_path := tmp_path / "log", model_files.model, prefix=prefix) as server,
        ExitStack() as stack,
    ):
        for index in range(150):
            connection = stack.enter_context(open_connection(server))
            if index % 2:
                connection.sendall(b"POST /api/chat HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
        assert server.http.get("/health", timeout=10).is_success
        assert server.ollama.generate("model", "a", options={"num_predict": 1}).done
    assert "Traceback" not in log_path.read_text() and "open files" not in log_path.read_text()


@pytest.mark.parametrize("job_bytes", [30 << 20, 10**9])
def test_preparation_budget_delays_jobs_even_after_cancellation(job_bytes):
    async def run_jobs():
        budget = PreparationBudget()
        release = threading.Event()
        first, _ = (asyncio.create_task(budget.run_job(job_bytes, lambda: release.wait(30))) for _ in range(2))
        second = asyncio.create_task(budget.run_job(job_bytes, release.is_set))
        assert await asyncio.create_task(budget.run_job(1000, lambda: "small")) == "small"
        first.cancel()
        await asyncio.wait([second], timeout=0.1)
        release.set()
        assert await second

    asyncio.run(run_jobs())


def test_text_that_cannot_fit_is_tokenized_only_in_part(python_api, tmp_path, monkeypatch):
    lengths = []
    encode_parts = Tokenizer.encode_parts

    def record_length(tokenizer, parts, **options):
        lengths.append(sum(len(part) for part in parts if isinstance(part, str)))
        return encode_parts(tokenizer, parts, **options)

    monkeypatch.setattr(Tokenizer, "encode_parts", record_length)
    with pytest.raises(ContextLengthError, match=r"about \d+ tokens"):
        python_api.model.generate("~" * 1_000_000)
    with pytest.raises(ContextLengthError, match=r"about \d+ tokens"):
        python_api.model.chat([{"role": "user", "content": "~" * 1_000_000}])
    assert max(lengths) <= 65536
    with (
        ropewalk.load(tiny_bert.write_gguf(tmp_path / "bert.gguf")) as bert,
        pytest.raises(ContextLengthError, match="too many characters"),
    ):
        bert.embed("a" * 10_000_000)
    assert max(lengths) <= 1 << 20
