"""The server's peak memory under oversized inputs, within a limit on its address space. Run with -s for the figures."""

import base64
import io
import re
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from support import tiny_bert, tiny_models, tiny_vision
from support.servers import serve_in_subprocess
from support.soak import run_soak_test

import ropewalk

pytestmark = [pytest.mark.reference, pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc")]

MEMORY_CAP = ["sh", "-c", 'ulimit -v 6000000 && exec "$@"', "sh"]
MAX_ADDED_MB = 400


def read_megabytes(process, field):
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024 / 1e6


def reset_peak(process):
    """Reset the peak resident size of `process`, and return the current one."""
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")
    return read_megabytes(process, "VmRSS")


@cache
def encode_photo(seed, size=(8000, 6000)):
    file = io.BytesIO()
    tiny_vision.make_image(80, 60, seed).resize(size).save(file, "JPEG")
    return base64.b64encode(file.getvalue()).decode()


def send_request(server, path, expected_status, **body):
    response = server.http.post(path, json=body | {"stream": False, "max_tokens": 1}, timeout=900)
    assert response.status_code == expected_status, response.text


def embed_unbroken_string(server, megabytes):
    send_request(server, "/api/embed", 200, model="embedder", input="a" * (megabytes * 10**6))


def send_long_prompt(server, index, **fields):
    expected_status = 200 if fields else 400
    send_request(server, "/api/generate", expected_status, model="model", prompt=f"{index % 10} . " * 250_000, **fields)


def send_photo(server, index):
    send_request(server, "/api/generate", 200, model="vlm", prompt="What?", images=[encode_photo(index % 5)])


@pytest.fixture(scope="module")
def real_server(tmp_path_factory):
    models = {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "embedder": "sentence-transformers/all-MiniLM-L6-v2",
        "vlm": "HuggingFaceTB/SmolVLM-256M-Instruct",
    }
    arguments = [*(f"{name}={source}" for name, source in models.items()), "--quant", "Q8_0", "--ctx-size", 2048]
    with serve_in_subprocess(tmp_path_factory.mktemp("memory") / "log", *arguments) as server:
        # The vision encoder's weights and working memory are not part of a request's cost.
        send_request(server, "/api/generate", 200, model="vlm", prompt="What?", images=[encode_photo(9, (512, 64))])
        yield server


@pytest.mark.parametrize(
    ("send", "arguments"),
    [
        pytest.param(embed_unbroken_string, [10], id="10 MB to embed"),
        pytest.param(embed_unbroken_string, [40], id="40 MB to embed"),
        pytest.param(send_long_prompt, range(12), id="12 refused prompts of 1 MB"),
        pytest.param(send_photo, range(5), id="5 JPEGs of 48 megapixels"),
    ],
)
def test_oversized_inputs_add_bounded_memory(real_server, send, arguments, request):
    for seed in range(5):
        encode_photo(seed)
    initial_megabytes = reset_peak(real_server.process)
    with ThreadPoolExecutor(len(arguments)) as executor:
        list(executor.map(partial(send, real_server), arguments))
    added_megabytes = read_megabytes(real_server.process, "VmHWM") - initial_megabytes
    print(f"\n{request.node.callspec.id}: {added_megabytes:.0f} MB")
    assert added_megabytes < MAX_ADDED_MB


def test_soak_with_oversized_inputs_has_correct_outputs_and_a_bounded_peak(tmp_path):
    model_path = tiny_models.write_gguf("qwen3", tmp_path / "model.gguf")
    embedder_path = tiny_bert.write_gguf(tmp_path / "embedder.gguf")
    vlm_path = tiny_vision.write_gguf_and_mmproj("smolvlm", tmp_path / "vlm")
    arguments = model_path, embedder_path, f"vlm={vlm_path}", "--cache-size", 64
    with (
        serve_in_subprocess(tmp_path / "log", *arguments, prefix=MEMORY_CAP) as server,
        ropewalk.load(model_path) as model,
        ropewalk.load(embedder_path) as embedder,
        ExitStack() as connections,
    ):

        def send_half_header(_):
            address = urlsplit(server.url)
            connections.enter_context(socket.create_connection((address.hostname, address.port))).sendall(b"GET /he")

        extra_requests = {
            "unbroken string": lambda rng: embed_unbroken_string(server, rng.choice([10, 10, 40])),
            "refused prompt": lambda rng: send_long_prompt(server, rng.randrange(10)),
            "truncated prompt": lambda rng: send_long_prompt(server, rng.randrange(10), truncate=True),
            "photo": lambda rng: send_photo(server, rng.randrange(5)),
            "64 choices": lambda _: send_request(server, "/v1/completions", 200, model="model", prompt="a", n=64),
            "half header": send_half_header,
        }
        initial_megabytes = reset_peak(server.process)
        request_counts, samples = run_soak_test(
            server,
            model,
            embedder,
            client_count=16,
            request_count=1000,
            variant_count=20,
            sample=partial(read_megabytes, server.process, "VmRSS"),
            extra_requests=extra_requests,
        )
        peak_megabytes = read_megabytes(server.process, "VmHWM")
    print(f"\n{dict(request_counts)}\nMB at each tenth: {[round(sample) for sample in samples]}")
    print(f"From {initial_megabytes:.0f} MB to a peak of {peak_megabytes:.0f} MB")
    assert extra_requests.keys() <= request_counts.keys() and peak_megabytes < initial_megabytes + 2 * MAX_ADDED_MB
    assert "Traceback" not in (tmp_path / "log").read_text()
