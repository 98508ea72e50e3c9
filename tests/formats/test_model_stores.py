import errno
import json
import shutil

import numpy as np
import pytest
from click.testing import CliRunner
from support import tiny_models, tiny_vision
from support.mock_hub import hub as hub
from support.ollama_store import add_model, snapshot_directory, write_random_adapter

import ropewalk
from ropewalk.cli.app import app
from ropewalk.formats.stores import ollama
from ropewalk.formats.stores.resolver import list_stored_names
from ropewalk.models import open_checkpoint
from ropewalk.tasks.describe import describe_model

MESSAGES = [{"role": "user", "content": "Hello"}]
CHATML = "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"


@pytest.fixture
def store(hub, tmp_path):
    return tmp_path / "ollama"


@pytest.fixture
def model_path(tmp_path):
    return tiny_models.write_gguf("qwen3", tmp_path / "weights.gguf")


def invoke_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


def test_ollama_model_applies_modelfile_without_modifying_store(store, model_path, tmp_path, caplog):
    adapter = write_random_adapter(model_path, tmp_path / "adapter.gguf")
    preset_messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    params = {"temperature": 1.5, "seed": 4, "num_predict": 9, "num_ctx": 512, "stop": ["zz"], "num_gpu": 1}
    add_model(
        store,
        "mine/latest",
        model=model_path,
        adapter=adapter,
        system="Be",
        params=params,
        messages=preset_messages,
        template=CHATML,
    )
    initial_state = snapshot_directory(store)
    options = {"temperature": 1.5, "seed": 4, "max_tokens": 9}
    with ropewalk.load("mine") as preset_model, ropewalk.load(model_path, lora=adapter) as reference_model:
        assert (preset_model.info.name, preset_model.info.context) == ("mine:latest", 512)
        assert preset_model.chat(MESSAGES) == reference_model.chat(
            [{"role": "system", "content": "Be"}, *preset_messages, *MESSAGES], **options
        )
        system_messages = [{"role": "system", "content": "Other"}]
        assert preset_model.chat([*system_messages, *MESSAGES], seed=5) == reference_model.chat(
            [*system_messages, *preset_messages, *MESSAGES], **options | {"seed": 5}
        )
        assert preset_model.generate("a") == reference_model.generate("a", **options)
        np.testing.assert_array_equal(
            preset_model.with_adapter(None).logits("a"), reference_model.with_adapter(None).logits("a")
        )
    with pytest.raises(ropewalk.Error, match="closed"):
        preset_model.generate("a")
    assert not caplog.messages and snapshot_directory(store) == initial_state
    with pytest.raises(ropewalk.InputError, match="`ollama rm mine`"):
        invoke_cli("rm", "mine")
    open_checkpoint("mine")
    assert "adapter of mine:latest is ignored" in caplog.text and snapshot_directory(store) == initial_state


def test_train_uses_modelfile_messages_and_convert_warns(store, model_path, caplog):
    preset_messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    add_model(store, "mine/latest", model=model_path, system="Be", messages=preset_messages)
    data = [{"messages": [*MESSAGES, {"role": "assistant", "content": "Hi"}]}]
    (loss,) = ropewalk.train("mine", data=data, out="adapter.gguf", steps=1, exact=True).losses
    with ropewalk.load("mine", exact=True) as preset_model:
        prompt = preset_model.template.encode_messages(
            [{"role": "system", "content": "Be"}, *preset_messages, *MESSAGES]
        )
        assert loss == pytest.approx(
            -preset_model.score(prompt + preset_model.tokenize("Hi<|im_end|>"), len(prompt)).mean(), 1e-4
        )
    ropewalk.convert("mine", "mine.gguf")
    assert "are not written" in caplog.text


def test_ollama_model_loads_projector_layer(store, tmp_path):
    text_model_path = tiny_vision.write_gguf_and_mmproj("smolvlm", tmp_path / "pair")
    add_model(store, "vision/latest", model=text_model_path, projector=next(text_model_path.parent.glob("mmproj*")))
    add_model(store, "text-only/latest", model=text_model_path)
    with ropewalk.load("vision") as stored_model, ropewalk.load(text_model_path) as reference_model:
        np.testing.assert_array_equal(
            stored_model.logits(tiny_vision.build_messages()), reference_model.logits(tiny_vision.build_messages())
        )
    assert describe_model("vision").has_vision_encoder and not describe_model("text-only").has_vision_encoder


def test_resolver_normalizes_ollama_names_and_suggests_closest(store, model_path, hub):
    for name in ("gemma3/latest", "gemma3/1b", "registry.ollama.ai/me/own/v2", "hf.co/owner/repo/Q8_0"):
        add_model(store, name, model=model_path)
    assert sorted(list_stored_names()) == ["gemma3:1b", "gemma3:latest", "hf.co/owner/repo:Q8_0", "me/own:v2"]
    for name in ("gemma3", "Gemma3:LATEST", "library/gemma3", "registry.ollama.ai/library/gemma3:latest"):
        assert open_checkpoint(name).name == "gemma3:latest"
    assert (
        open_checkpoint("me/own:v2").tensors and open_checkpoint("hf.co/owner/repo:q8_0").tensors and not hub.requests
    )
    for query, expected in (("gema3:1b", "gemma3:1b"), ("own", "me/own:v2"), ("me/owm:v2", "me/own:v2")):
        with pytest.raises(ropewalk.ModelNotFoundError, match=rf"Did you mean {expected}\?"):
            open_checkpoint(query)
    with pytest.raises(ropewalk.ModelNotFoundError) as error:
        open_checkpoint("something")
    assert "Did you mean" not in str(error.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"digest": "sha256:../../../weights.gguf"}, "digest"),
        ({"digest": "sha256:" + "0" * 64}, "No such file"),
        ({"size": 1}, "size"),
        ({"mediaType": "x"}, "no GGUF weights"),
        ({"mediaType": None}, "cannot be read"),
    ],
)
def test_corrupt_manifest_is_rejected_and_not_listed(store, model_path, change, message):
    manifest = add_model(store, "bad/latest", model=model_path)
    manifest.write_text(json.dumps({"layers": [json.loads(manifest.read_text())["layers"][0] | change]}))
    with pytest.raises(ropewalk.ModelFileError, match=message):
        ropewalk.load("bad")
    assert list_stored_names() == []


def test_pull_list_show_and_rm_manage_cached_models(hub, store, model_path, tmp_path):
    first, second = (
        tiny_vision.write_gguf("smolvlm", hub.repo / f"tiny-{quant}.gguf", quant) for quant in ("F32", "F16")
    )
    tiny_vision.write_mmproj("smolvlm", hub.repo / "mmproj-tiny.gguf")
    add_model(store, "mine/latest", model=model_path, system="Be brief")
    with pytest.raises(ropewalk.ModelNotFoundError, match="ropewalk pull owner/repo"):
        invoke_cli("show", "owner/repo")
    assert not hub.requests
    invoke_cli("pull", "owner/repo:F32", "owner/repo:f16")
    rows = {row.split()[0]: row.split()[-1] for row in invoke_cli("list").splitlines()[1:]}
    assert rows == {"owner/repo:F32": "hub", "owner/repo:F16": "hub", "mine:latest": "ollama"}
    output = invoke_cli("show", "owner/repo:F16")
    assert all(word in output for word in ("llama", "F16", "vision", "1,024 tokens", "for weights"))
    assert "Be brief" in invoke_cli("show", "mine")

    with pytest.raises(ropewalk.ModelNotFoundError, match="Did you mean owner/repo:F32"):
        invoke_cli("rm", "owner/repo:F33")
    invoke_cli("rm", "owner/repo:F32")
    sizes = [blob.stat().st_size for blob in (tmp_path / "cache").glob("*/blobs/*")]
    assert second.stat().st_size in sizes and first.stat().st_size not in sizes
    assert (
        list_stored_names() == ["mine:latest", "owner/repo:F16"] and describe_model("owner/repo:F16").has_vision_encoder
    )
    invoke_cli("rm", "owner/repo")
    assert list_stored_names() == ["mine:latest"] and not list((tmp_path / "cache").glob("models--*"))


def test_rm_last_model_keeps_files_of_other_programs(hub, model_path, tmp_path):
    shutil.copy(model_path, hub.repo / "tiny-F32.gguf")
    invoke_cli("pull", "owner/repo:F32")
    (foreign_file := next((tmp_path / "cache").glob("*/snapshots/*")) / "pytorch_model.bin").write_text("Not ours")
    invoke_cli("rm", "owner/repo:F32")
    assert foreign_file.exists() and list_stored_names() == []
    foreign_file.unlink()
    invoke_cli("pull", "owner/repo:F32")
    invoke_cli("rm", "owner/repo:F32")
    assert not list((tmp_path / "cache").glob("models--*"))


def test_user_store_precedes_service_store_unless_overridden(store, model_path, tmp_path, monkeypatch):
    monkeypatch.setattr(ollama, "_DEFAULT_ROOTS", (tmp_path / "user", tmp_path / "service"))
    user_manifest = add_model(tmp_path / "user", "both/latest", model=model_path)
    add_model(tmp_path / "service", "both/latest", model=model_path)
    service_manifest = add_model(tmp_path / "service", "one/latest", model=model_path)
    assert list_stored_names() == []
    monkeypatch.delenv("OLLAMA_MODELS")
    assert ollama.find_ollama_manifests() == {"both:latest": user_manifest, "one:latest": service_manifest}


def test_pull_updates_model_and_keeps_old_version_on_failure(hub):
    tiny_models.write_hf_model("llama", hub.repo)
    invoke_cli("pull", "owner/repo")
    shutil.rmtree(hub.repo)
    tiny_models.write_hf_model("qwen3", hub.repo)
    hub.commit = "b" * 40
    hub.failing = {"model.safetensors"}
    with pytest.raises(ropewalk.ModelNotFoundError, match="try again"):
        invoke_cli("pull", "owner/repo")
    assert describe_model("owner/repo").architecture == "llama" and list_stored_names() == ["owner/repo"]
    hub.failing = set()
    invoke_cli("pull", "owner/repo")
    assert describe_model("owner/repo").architecture == "qwen3"


def test_pull_on_full_disk_gives_advice_and_leaves_no_partial_file(hub, model_path, tmp_path, monkeypatch):
    def fail_with_disk_full(url, file, **_):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    shutil.copy(model_path, hub.repo / "tiny-F32.gguf")
    monkeypatch.setattr("huggingface_hub.file_download.http_get", fail_with_disk_full)
    with pytest.raises(ropewalk.Error, match=r"disk is too full.*HF_HOME"):
        invoke_cli("pull", "owner/repo")
    assert list_stored_names() == [] and not list((tmp_path / "cache").glob("*/blobs/*"))


def test_described_memory_matches_loaded_model(model_path):
    description = describe_model(model_path, quant="Q8_0")
    config = tiny_models.CONFIGS["qwen3"]
    with ropewalk.load(model_path, quant="Q8_0") as model:
        assert description.weight_bytes == model.info.weight_bytes < description.file_bytes
    assert description.parameter_count == sum(tensor.size for tensor in tiny_models.build_hf_weights("qwen3").values())
    values_per_token = 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]
    assert 1024 * values_per_token * 2 <= description.compute_cache_bytes(1024) < 1024 * values_per_token * 2 * 1.25
