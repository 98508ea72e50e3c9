"""The layout of Ollama 0.40's store, and the choice between a Modelfile's template and the file's."""

import hashlib
import json

import pytest
from support import tiny_models
from support.ollama_store import add_model

import ropewalk
from ropewalk.formats.stores.ollama import find_ollama_model, iter_ollama_models
from ropewalk.tasks.describe import describe_model

MESSAGES = [{"role": "user", "content": "Hello"}]
QUESTION_TEMPLATE = "Question: {{ .Prompt }}\nAnswer:"
PLAIN_JINJA = "jinja {{ messages[0].content }}"
TOOL_JINJA = "{% if tools %}{{ tools }}{% endif %}" + PLAIN_JINJA


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    return tmp_path / "ollama"


def write_model(tmp_path, jinja_source=PLAIN_JINJA):
    return tiny_models.write_gguf("qwen3", tmp_path / "in.gguf", metadata={"tokenizer.chat_template": jinja_source})


def add_blob(store, data):
    path = store / "blobs" / f"sha256-{hashlib.sha256(data).hexdigest()}"
    path.write_bytes(data)
    return path


def link_manifest(store, name, data):
    link = store / "manifests-v2" / name
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(add_blob(store, data))


def test_v2_manifests_precede_legacy_ones_and_hide_internal_tags(store):
    add_model(store, "mine/latest", model="old")
    guard = add_model(store, f"llamacpp/{'a' * 64}", model="new")
    link_manifest(store, "ollama.com/library/mine/latest", guard.read_bytes())
    link_manifest(store, "example.test%3A5000/team/other/v1", guard.read_bytes())
    models = {model.name: model.path.read_text() for model in iter_ollama_models()}
    assert models == {"mine:latest": "new", "example.test:5000/team/other:v1": "new"}
    assert find_ollama_model("ollama.com/library/mine").name == "mine:latest"


@pytest.mark.parametrize(
    ("downloaded", "expected"), [(["mlx", "ggml", "llamacpp"], "llamacpp"), (["mlx", "ggml"], "ggml"), (["mlx"], None)]
)
def test_manifest_list_selects_downloaded_gguf_child(store, downloaded, expected):
    children = []
    for runner in ("mlx", "ggml", "llamacpp"):
        manifest = add_model(store, "temporary/latest", model=runner)
        blob = add_blob(store, manifest.read_bytes())
        children.append({"digest": blob.name.replace("-", ":"), "runner": runner})
        manifest.unlink()
        if runner not in downloaded:
            blob.unlink()
    manifest_list = {"mediaType": "application/vnd.ollama.manifest.list.v2+json", "manifests": children}
    link_manifest(store, "ollama.com/library/mine/latest", json.dumps(manifest_list).encode())
    if expected:
        assert find_ollama_model("mine").path.read_text() == expected
    else:
        with pytest.raises(ropewalk.ModelFileError, match="no GGUF weights"):
            find_ollama_model("mine")


@pytest.mark.parametrize(
    ("jinja_source", "layers", "expected"),
    [
        (PLAIN_JINJA, {"template": QUESTION_TEMPLATE}, "Question: Hello\nAnswer:"),
        (PLAIN_JINJA, {"template": "{{ .Prompt }}"}, "Hello"),
        (TOOL_JINJA, {"template": "{{ .Prompt }}"}, "jinja Hello"),
        (TOOL_JINJA, {"template": "{{ if .Tools }}{{ end }}go {{ .Prompt }}"}, "go Hello"),
        (PLAIN_JINJA, {"template": "{{ .Prompt }}", "config": {"renderer": "qwen3"}}, "jinja Hello"),
    ],
)
def test_load_selects_template_as_ollama_does(store, tmp_path, jinja_source, layers, expected):
    add_model(store, "mine/latest", model=write_model(tmp_path, jinja_source), **layers)
    with ropewalk.load("mine") as model:
        assert model.template.render_messages(MESSAGES) == expected


def test_unsupported_template_is_refused_unless_overridden(store, tmp_path):
    add_model(store, "mine/latest", model=write_model(tmp_path), template="{{ .Prompt | urlquery }}")
    for open_model in (ropewalk.load, describe_model):
        with pytest.raises(ropewalk.ModelFileError, match=r"TEMPLATE of mine:latest.*urlquery"):
            open_model("mine")
    with ropewalk.load("mine", chat_template=PLAIN_JINJA) as model:
        assert model.template.render_messages(MESSAGES) == "jinja Hello"


def test_train_uses_modelfile_template(store, tmp_path):
    add_model(store, "mine/latest", model=write_model(tmp_path), template=QUESTION_TEMPLATE)
    data = [{"prompt": "Hello", "completion": "Hi"}]
    (loss,) = ropewalk.train("mine", data=data, out=tmp_path / "adapter.gguf", steps=1, exact=True).losses
    with ropewalk.load("mine", exact=True) as model:
        prompt = model.tokenize("Question: Hello\nAnswer:")
        scores = model.score([*prompt, *model.tokenize("Hi"), model.tokenizer.eos_id], len(prompt))
    assert loss == pytest.approx(-scores.mean(), 1e-4)
