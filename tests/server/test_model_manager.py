"""Stored models are loaded on demand, evicted when idle, and pulled from the hub."""

import logging
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import ollama
import pytest
from request_data import MESSAGES
from support.mock_hub import hub as hub
from support.ollama_store import add_model
from support.polling import wait_until
from support.servers import serve_in_thread

from ropewalk.server import model_manager
from ropewalk.server.ollama import routes

OLLAMA_OPTIONS = {"num_predict": 8, "seed": 1}
PYTHON_OPTIONS = {"max_tokens": 8, "seed": 1}


@pytest.fixture
def store_server(hub, model_files, tmp_path, monkeypatch):
    monkeypatch.setattr(model_manager, "_EVICTION_INTERVAL_SECONDS", 0.02)
    store = tmp_path / "ollama"
    add_model(store, "plain/latest", model=model_files.model)
    add_model(
        store,
        "mine/v1",
        model=model_files.model,
        adapter=model_files.tuned,
        system="Be",
        params={"top_k": 3, "stop": ["zz"]},
    )
    add_model(store, "terse/latest", model=model_files.model, params={"num_predict": 2, "seed": 1})
    add_model(store, "other/latest", model=model_files.reasoner)
    add_model(store, "broken/latest", model="This is no GGUF file.")
    with serve_in_thread(parallel=2) as server:
        yield server


def get_loaded_names(server):
    return {model.model for model in server.ollama.ps().models}


def test_stored_models_load_on_demand_and_share_a_base_model(store_server, python_api, model_files, caplog):
    caplog.set_level(logging.INFO, "ropewalk")
    store_server.ollama.list()
    parents_by_name = {model.model: model.details.parent_model for model in store_server.ollama.list().models}
    assert parents_by_name == {"mine:v1": "plain:latest", "other:latest": "", "plain:latest": "", "terse:latest": ""}
    assert caplog.text.count("Not listing broken:latest") == 1 and not get_loaded_names(store_server)
    with ThreadPoolExecutor(4) as executor:
        responses = list(
            executor.map(
                lambda name: store_server.ollama.generate(name, "Hello", options=OLLAMA_OPTIONS).response,
                ["mine:v1", "plain"] * 2,
            )
        )
    expected_text = python_api.tuned.chat(
        [{"role": "system", "content": "Be"}, *MESSAGES], top_k=3, **PYTHON_OPTIONS
    ).text
    assert responses == [expected_text, python_api.model.chat(MESSAGES, **PYTHON_OPTIONS).text] * 2
    assert (
        get_loaded_names(store_server) == {"mine:v1", "plain:latest"}
        and store_server.get_metric("ropewalk_models_loaded") == 1
    )
    assert store_server.ollama.show("mine:v1").parameters == 'top_k 3\nstop "zz"'

    assert store_server.ollama.generate("plain", keep_alive=0).done_reason == "unload"
    assert (
        get_loaded_names(store_server) == {"mine:v1"}
        and store_server.ollama.generate("mine:v1", "Hello", options=OLLAMA_OPTIONS).response == expected_text
    )
    for name, status, message_pattern in (
        ("broken", 400, "not a GGUF"),
        ("mine", 404, "mean mine:v1"),
        (str(model_files.model), 404, ""),
    ):
        with pytest.raises(ollama.ResponseError, match=f"{message_pattern}.*{status}"):
            store_server.ollama.generate(name, "Hello")


def test_request_overrides_modelfile_token_limit_and_seed(store_server):
    def post_generate(**fields):
        body = {"model": "terse", "prompt": "a", "raw": True, "stream": False}
        return store_server.http.post("/api/generate", json=body | fields).json()

    assert (
        post_generate()["eval_count"] == post_generate(truncate=True)["eval_count"] == 2
        and post_generate()["response"] == post_generate()["response"]
    )
    assert post_generate(options={"num_predict": -1, "stop": ["a", "e"]})["eval_count"] > 2
    assert len({post_generate(options={"seed": -1, "temperature": 100})["response"] for _ in range(8)}) > 1


def test_downloads_do_not_occupy_inference_slots(store_server, monkeypatch):
    release_downloads = threading.Event()
    started_names = []
    monkeypatch.setattr(
        routes, "pull_model", lambda name, progress: started_names.append(name) or release_downloads.wait(60)
    )
    with ThreadPoolExecutor(2) as executor:
        pull_futures = [executor.submit(store_server.ollama.pull, "owner/repo") for _ in range(2)]
        wait_until(lambda: len(started_names) == 2)
        assert store_server.ollama.generate("plain", "Hello", options=OLLAMA_OPTIONS).done and not any(
            future.done() for future in pull_futures
        )
        release_downloads.set()


def test_idle_models_unload_on_expiry_or_low_memory(store_server, monkeypatch):
    assert store_server.ollama.chat("other", keep_alive=-1).done_reason == "load"
    store_server.openai.chat.completions.create(model="other", messages=MESSAGES, max_tokens=1)  # sends no keep_alive
    assert store_server.ollama.ps().models[0].expires_at.year > 2100
    store_server.ollama.generate("plain", "Hello", options=OLLAMA_OPTIONS, keep_alive="50ms")
    wait_until(lambda: get_loaded_names(store_server) == {"other:latest"})

    (base_model,) = store_server.manager.base_models
    monkeypatch.setattr(model_manager, "get_available_memory", lambda: 400 << 20)
    store_server.ollama.generate("plain")
    assert get_loaded_names(store_server) == {"plain:latest"} and base_model._engine.core.closed
    monkeypatch.setattr(model_manager, "get_available_memory", lambda: 100 << 20)
    wait_until(lambda: not get_loaded_names(store_server))


def test_hub_is_reached_only_by_pull_with_a_hub_name(store_server, server, hub, model_files, python_api, monkeypatch):
    shutil.copy(model_files.model, hub.repo / "tiny-F32.gguf")
    with pytest.raises(ollama.ResponseError, match="404"):
        store_server.ollama.generate("owner/repo", "Hello")
    for name in (
        "llama3",
        f"{store_server.url}/owner/repo",
        str(model_files.model),
        "../owner/repo",
        "other.test/owner/repo",
    ):
        with pytest.raises(ollama.ResponseError, match=r"hub name.*400"):
            store_server.ollama.pull(name)
    with pytest.raises(ollama.ResponseError, match="403"):
        server.ollama.pull("owner/repo")
    assert (
        store_server.ollama.pull("plain").status == server.ollama.pull("model").status == "success" and not hub.requests
    )

    *_, progress, last = store_server.ollama.pull("hf.co/owner/repo:F32", stream=True)
    assert (progress.completed, progress.total, last.status) == (*[model_files.model.stat().st_size] * 2, "success")
    assert "owner/repo:F32" in [model.id for model in store_server.openai.models.list()]
    for name in ("owner/repo", "hf.co/Owner/repo:f32", "owner/repo:latest"):
        assert (
            store_server.ollama.generate(name, "Hello", options=OLLAMA_OPTIONS).response
            == python_api.model.chat(MESSAGES, **PYTHON_OPTIONS).text
        )
    assert get_loaded_names(store_server) == {"owner/repo:F32"}
    with pytest.raises(ollama.ResponseError, match="Did you mean owner/repo:F32"):
        list(store_server.ollama.pull("owner/rep", stream=True))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(ollama.ResponseError, match=r"Check the connection.*503"):
        store_server.ollama.pull("owner/repo")
