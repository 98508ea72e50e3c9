"""Disconnections, timeouts, queueing, logging and shutdown."""

import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.parse import urlsplit

import openai
import pytest
from request_data import MESSAGES
from support.polling import wait_until
from support.servers import serve_in_subprocess, serve_in_thread
from support.soak import run_soak_test

from ropewalk.server import launcher, middleware

UNBOUNDED_REQUEST = {"model": "model", "prompt": "a", "max_tokens": 2**31 - 1, "ignore_eos": True, "truncation": "auto"}


@contextmanager
def send_without_reading(server, body):
    """Send `body` to /v1/completions, never read the response, and disconnect on exit."""
    address = urlsplit(server.url)
    data = json.dumps(body)
    with socket.socket() as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)  # the buffers at both ends then fill quickly
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect((address.hostname, address.port))
        connection.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n{data}".encode()
        )
        yield


def count_engine_requests(server):
    return sum(base_model._engine.core.request_count for base_model in server.manager.base_models)


@pytest.mark.parametrize("stream", [False, True])
def test_client_disconnect_cancels_engine_requests(server, stream):
    disconnect_metric = 'ropewalk_requests_total{route="/v1/completions",status="499"}'
    initial_count = server.get_metric(disconnect_metric)
    with send_without_reading(server, UNBOUNDED_REQUEST | {"stream": stream, "n": 2}):
        wait_until(lambda: count_engine_requests(server) == 2)
    wait_until(lambda: count_engine_requests(server) == 0 and server.get_metric(disconnect_metric) == initial_count + 1)
    assert server.get_metric("ropewalk_requests_running") == 0


def test_stalled_client_times_out_and_releases_its_slot(server, monkeypatch):
    monkeypatch.setattr(middleware, "_CLIENT_TIMEOUT_SECONDS", 0.2)
    with send_without_reading(server, UNBOUNDED_REQUEST | {"stream": True, "logprobs": 20, "n": 16}):
        wait_until(lambda: count_engine_requests(server))
        wait_until(lambda: count_engine_requests(server) == 0 and server.get_metric("ropewalk_requests_running") == 0)


def test_full_queue_returns_retry_after_then_drains(model_files):
    with serve_in_thread(model_files.model, parallel=1, queue=2) as server, ThreadPoolExecutor(1) as executor:

        def create_completion():
            return server.openai.completions.create(model="model", prompt="a", max_tokens=2, seed=1)

        with send_without_reading(server, UNBOUNDED_REQUEST):
            wait_until(lambda: count_engine_requests(server))
            with send_without_reading(server, UNBOUNDED_REQUEST):
                queued_future = executor.submit(create_completion)
                wait_until(lambda: server.get_metric("ropewalk_requests_waiting") == 2)
                with pytest.raises(openai.RateLimitError) as error_info:
                    create_completion()
                assert error_info.value.response.headers["Retry-After"] == "1" and count_engine_requests(server) == 1
            wait_until(lambda: server.get_metric("ropewalk_requests_waiting") == 1)
        assert queued_future.result().choices == create_completion().choices


def test_short_soak_test_leaves_no_engine_requests(server, python_api):
    request_counts, _ = run_soak_test(
        server, python_api.model, python_api.embedder, client_count=32, request_count=150, variant_count=6
    )
    assert request_counts["cancelled"] == 15 and len(request_counts) == 11
    wait_until(lambda: count_engine_requests(server) == 0)


def test_shutdown_fails_streams_after_grace_period(model_files, monkeypatch):
    monkeypatch.setattr(launcher, "SHUTDOWN_GRACE_SECONDS", 0.1)
    with ThreadPoolExecutor(1) as executor:
        with serve_in_thread(model_files.model) as server:
            client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
            read_future = executor.submit(
                list, client.completions.create(model="model", prompt="a", stream=True, extra_body=UNBOUNDED_REQUEST)
            )
        with pytest.raises(openai.APIError, match="closed"):
            read_future.result()


def test_serve_logs_no_prompt_and_drains_on_sigterm(model_files, tmp_path):
    with serve_in_subprocess(
        log_path := tmp_path / "log", f"base={model_files.model}", "--lora", f"mine={model_files.tuned}@base"
    ) as server:
        response = server.ollama.generate(
            "mine", "A secret", system="A secret", options={"num_predict": 3, "num_gpu": 9, "seed": 1}
        )
        server.http.post("/v1/chat/completions?secret", json={"model": "secret", "messages": MESSAGES})
        server.http.get("/secret")
        assert server.get_metric('ropewalk_tokens_total{kind="generated",model="mine"}') == response.eval_count > 0
        extra_body = {"ignore_eos": True}
        stream = server.openai.completions.create(
            model="base", prompt="a", max_tokens=500, stream=True, extra_body=extra_body
        )
        server.process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(60) == 0
    lines = [line.split()[2:] for line in log_path.read_text().splitlines()]
    requests = [line[:3] + line[4:] for line in lines if line[0] in ("GET", "POST")]
    assert len(requests) == 5 and requests[0][:4] == ["POST", "/api/generate", "200", "model=mine"]
    assert requests[0][-2:] == [f"generated={response.eval_count}", "ignored=num_gpu"]
    assert lines[-1] == ["Stopped"] and "secret" not in log_path.read_text()


def test_sigint_ends_stream_with_error(model_files, tmp_path):
    with serve_in_subprocess(log_path := tmp_path / "log", f"model={model_files.model}") as server:
        extra_body = {"ignore_eos": True, "truncation": "auto"}
        stream = server.openai.completions.create(
            model="model", prompt="a", max_tokens=10**6, stream=True, extra_body=extra_body
        )
        server.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="closed"):
            list(stream)
        assert server.process.wait(60) == 0
    assert "Traceback" not in log_path.read_text()


def test_serve_rejects_used_port_and_public_host_without_key(model_files):
    def run_serve(*arguments):
        command = [sys.executable, "-m", "ropewalk", "serve", str(model_files.model), *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=60, env=env)
        return result.returncode, result.stderr

    env = {key: value for key, value in os.environ.items() if key != "ROPEWALK_API_KEY"}
    with socket.create_server(("127.0.0.1", 0)) as used_socket:
        port = used_socket.getsockname()[1]
        status, stderr = run_serve("--port", port)
        assert status == 1 and "--port" in stderr and len(stderr.splitlines()) == 1
        status, stderr = run_serve("--port", port, "--host", "0.0.0.0")
        assert status == 2 and "--api-key" in stderr and "--no-api-key" in stderr
