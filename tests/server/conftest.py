"""Tiny models, one server for each test module, and the same models through the Python API."""

import gc
from types import SimpleNamespace

import pytest
from support import tiny_models, tiny_vision
from support.ollama_store import write_random_adapter
from support.servers import serve_in_thread

import ropewalk

_REASONING_METADATA = {
    "tokenizer.ggml.tokens": [*tiny_models.TOKENS[:-1], "</think>"],
    "tokenizer.ggml.token_type": [*tiny_models.build_gguf_metadata("qwen3")["tokenizer.ggml.token_type"][:-1], 4],
    "tokenizer.ggml.merges": [" ".join(merge) for merge in tiny_models.MERGES[:-1]],
    "tokenizer.chat_template": "{% for m in messages %}{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}"
    "{% if enable_thinking is false %}<think></think>{% else %}<think>{% endif %}",
}


@pytest.fixture(scope="module", autouse=True)
def frozen_gc():
    """Closing a model runs the garbage collector, which need not traverse the objects of clients and earlier tests."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="session")
def model_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("server_models")
    model = tiny_models.write_gguf("qwen3", directory / "model.gguf", metadata={"qwen3.context_length": 2048})
    return SimpleNamespace(
        model=model,
        tuned=write_random_adapter(model, directory / "tuned.gguf"),
        reasoner=tiny_models.write_gguf("qwen3", directory / "reasoner.gguf", metadata=_REASONING_METADATA),
        embedder=tiny_models.write_gguf("qwen3", directory / "embedder.gguf", metadata={"qwen3.pooling_type": 3}),
        vlm=tiny_vision.write_gguf_and_mmproj("smolvlm", directory / "vlm"),
    )


@pytest.fixture(scope="module")
def server(model_files):
    with serve_in_thread(
        model_files.model,
        model_files.reasoner,
        model_files.embedder,
        f"vlm={model_files.vlm}",
        adapters=[model_files.tuned],
    ) as clients:
        yield clients


@pytest.fixture(scope="module")
def python_api(model_files):
    """The same models through the Python API."""
    models = {name: ropewalk.load(getattr(model_files, name)) for name in ("model", "reasoner", "embedder", "vlm")}
    yield SimpleNamespace(**models, tuned=models["model"].with_adapter(model_files.tuned))
    for model in models.values():
        model.close()
