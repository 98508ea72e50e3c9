"""The server with real weights, and the real `ollama` command, which must be on PATH. Run with -s for measurements."""

import base64
import io
import json
import os
import shutil
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageDraw
from support import tiny_vision
from support.ollama_store import snapshot_directory, write_random_adapter
from support.polling import wait_until
from support.servers import serve_in_subprocess
from support.soak import run_soak_test

import ropewalk
from ropewalk.formats.stores.resolver import list_stored_models

pytestmark = pytest.mark.reference

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
QUESTION = "What is the capital of France?"
MESSAGES = [{"role": "user", "content": QUESTION}]


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    return ropewalk.convert(SMOLLM, tmp_path_factory.mktemp("real") / "model.gguf", quant="Q8_0")


@pytest.fixture(scope="module")
def server(model_path):
    models = model_path, f"embedder={MINILM}", SMOLVLM
    with serve_in_subprocess(model_path.with_name("log"), *models, "--cache-size", 128) as server:
        yield server


def run_ollama(url, home, *arguments):
    assert shutil.which("ollama"), "These tests need the ollama command on PATH."
    env = os.environ | {"OLLAMA_HOST": url, "HOME": str(home)}
    result = subprocess.run(
        ["ollama", *map(str, arguments)], env=env, input="", capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_official_clients_agree_with_and_without_streaming(server):
    request_fields = {"model": "model", "messages": MESSAGES, "temperature": 0, "max_completion_tokens": 30}
    text = server.openai.chat.completions.create(**request_fields).choices[0].message.content
    chunks = server.openai.chat.completions.create(**request_fields, stream=True)
    options = {"temperature": 0, "num_predict": 30}
    assert "Paris" in text and "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    assert (
        "".join(chunk.message.content for chunk in server.ollama.chat("model", MESSAGES, options=options, stream=True))
        == text
    )
    assert (
        server.openai.responses.create(model="model", input=QUESTION, temperature=0, max_output_tokens=30).output_text
        == text
    )


def test_concurrent_requests_match_serial_text_and_logprobs(server):
    def request_choices(index):
        messages = [{"role": "user", "content": f"Name {index + 2} rivers."}]
        options = {"logprobs": True, "top_logprobs": 3, "max_tokens": 32, "seed": index}
        return server.openai.chat.completions.create(model="model", messages=messages, **options).choices

    with ThreadPoolExecutor(8) as executor:
        assert list(executor.map(request_choices, range(8))) == [request_choices(index) for index in range(8)]


def test_tool_call_has_requested_arguments(server):
    parameters = {"type": "object", "properties": {"city": {"enum": ["Paris", "Oslo"]}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": parameters}}]
    request_fields = {"messages": [{"role": "user", "content": "What is the weather in Oslo?"}], "temperature": 0}
    response = server.openai.chat.completions.create(
        model="model", tools=tools, tool_choice="required", parallel_tool_calls=False, **request_fields
    )
    assert json.loads(response.choices[0].message.tool_calls[0].function.arguments) == {"city": "Oslo"}


def test_smolvlm_describes_image_through_both_clients(server):
    image = Image.new("RGB", (256, 256), "white")
    file = io.BytesIO()
    ImageDraw.Draw(image).ellipse((40, 40, 216, 216), fill="red")
    image.save(file, "PNG")
    question = "What colour is the circle?"
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    request_fields = {"messages": [{"role": "user", "content": parts}], "temperature": 0, "max_tokens": 12}
    text = (
        server.openai.chat.completions.create(model=SMOLVLM, **request_fields, timeout=300).choices[0].message.content
    )
    ollama_response = server.ollama.generate(
        SMOLVLM, question, images=[file.getvalue()], options={"temperature": 0, "num_predict": 12}
    )
    assert "red" in text.lower() and ollama_response.response == text


def test_embeddings_rank_similar_texts_higher(server):
    texts = ["A cat sits on the mat.", "A kitten lies on the rug.", "Interest rates rose again."]
    embeddings = np.array(
        [item.embedding for item in server.openai.embeddings.create(model="embedder", input=texts).data]
    )
    assert embeddings[0] @ embeddings[1] > 0.5 > 0.2 > embeddings[0] @ embeddings[2]


def test_ollama_cli_lists_shows_runs_and_stops_models(server, tmp_path):
    assert [line.split()[0] for line in run_ollama(server.url, tmp_path, "list").splitlines()[1:]] == [
        "model",
        "embedder",
        SMOLVLM,
    ]
    show_output = run_ollama(server.url, tmp_path, "show", "model")
    assert all(word in show_output for word in ("llama", "134.5M", "8192", "Q8_0", "completion"))
    assert "vision" in run_ollama(server.url, tmp_path, "show", SMOLVLM)
    assert "Paris" in run_ollama(server.url, tmp_path, "run", "model", "Say 'Paris is the capital of France'.")
    assert len(json.loads(run_ollama(server.url, tmp_path, "run", "embedder", "Hello"))) == 384
    run_ollama(server.url, tmp_path, "stop", SMOLVLM)
    assert SMOLVLM not in run_ollama(server.url, tmp_path, "ps")


def test_soak_test_has_correct_outputs_and_stable_memory(server, model_path):
    def get_resident_mib():
        return server.get_metric("process_resident_memory_bytes") / 2**20

    with ropewalk.load(model_path) as model, ropewalk.load(MINILM) as embedder:
        start_time = time.perf_counter()
        request_counts, memory_samples = run_soak_test(
            server, model, embedder, client_count=32, request_count=2000, variant_count=40, sample=get_resident_mib
        )
    print(f"\n{time.perf_counter() - start_time:.0f} s, {dict(request_counts)}")
    print(f"MiB at each tenth: {[round(sample) for sample in memory_samples]}")
    assert request_counts["cancelled"] == 200 and max(memory_samples[5:]) - max(memory_samples[:5]) < 20


def test_ollama_created_models_load_by_name(model_path, tmp_path, monkeypatch, caplog):
    store = tmp_path / "store"
    adapter = write_random_adapter(model_path, tmp_path / "adapter.gguf", size=0.05)
    vlm = tiny_vision.write_gguf_and_mmproj("smolvlm", tmp_path / "vlm")
    parameters = 'PARAMETER temperature 0\nPARAMETER num_predict 20\nPARAMETER num_ctx 2048\nPARAMETER stop "Europe"'
    modelfiles = {
        "plain": f"FROM {model_path}",
        "me/pirate:v1": f"FROM {model_path}\nADAPTER {adapter}\nSYSTEM You are a pirate.\n{parameters}",
        "custom": f'FROM {model_path}\nTEMPLATE "Question: {{{{ .Prompt }}}} Answer:"',
        "vlm": f"FROM {vlm}\nFROM {next(vlm.parent.glob('mmproj*'))}",
    }
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    monkeypatch.setenv("OLLAMA_MODELS", str(store))
    env = os.environ | {"OLLAMA_HOST": address, "HOME": str(tmp_path), "OLLAMA_NO_CLOUD": "1"}
    log_path = tmp_path / "log"
    with (
        log_path.open("w") as file,
        subprocess.Popen(["ollama", "serve"], env=env, stdout=file, stderr=file) as process,
    ):
        try:
            wait_until(lambda: f"Listening on {address}" in log_path.read_text())
            for name, text in modelfiles.items():
                (tmp_path / "Modelfile").write_text(text)
                run_ollama(address, tmp_path, "create", name, "-f", tmp_path / "Modelfile")
            listed_models = {tuple(line.split()[:2]) for line in run_ollama(address, tmp_path, "list").splitlines()[1:]}
        finally:
            process.terminate()

    store_snapshot = snapshot_directory(store)
    assert {
        (model.name, model.digest[:12]) for model in list_stored_models() if model.store == "ollama"
    } == listed_models
    with (
        ropewalk.load(model_path, lora=adapter) as expected_model,
        ropewalk.load("me/pirate:v1") as pirate,
        ropewalk.load("plain") as plain,
    ):
        system = {"role": "system", "content": "You are a pirate."}
        assert pirate.chat(MESSAGES) == expected_model.chat(
            [system, *MESSAGES], temperature=0, max_tokens=20, stop="Europe"
        )
        np.testing.assert_array_equal(pirate.logits("Hello"), expected_model.logits("Hello"))
        assert pirate.info.context == 2048 and "Paris" in plain.chat(MESSAGES, temperature=0, max_tokens=20).text
    assert not caplog.messages
    ropewalk.load("custom").close()
    assert "Go template" in caplog.text
    with ropewalk.load("vlm") as stored, ropewalk.load(vlm) as files:
        np.testing.assert_array_equal(
            stored.logits(tiny_vision.build_messages()), files.logits(tiny_vision.build_messages())
        )
    assert snapshot_directory(store) == store_snapshot
