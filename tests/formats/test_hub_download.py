import shutil
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants
from support import tiny_models, tiny_vision
from support.mock_hub import hub as hub

from ropewalk.errors import ModelFileError, ModelNotFoundError
from ropewalk.formats.stores.hub_files import select_model_files
from ropewalk.models import open_checkpoint, open_projector


def test_safetensors_download_skips_extra_files_and_reopens_offline(hub):
    tiny_models.write_hf_model("llama", hub.repo, shards=2)
    (hub.repo / "chat_template.jinja").write_text("{{ messages }}")
    required_files = hub.list_files()
    (hub.repo / "onnx").mkdir()
    for extra in ("pytorch_model.bin", "consolidated.safetensors", "onnx/config.json", "README.md", "m-Q4_0.gguf"):
        (hub.repo / extra).touch()

    checkpoint = open_checkpoint("owner/repo")
    assert (checkpoint.name, checkpoint.tensors.keys()) == (
        "owner/repo",
        tiny_models.build_gguf_tensors("llama").keys(),
    )
    assert sorted(hub.downloads) == sorted(required_files)

    hub.requests.clear()
    assert open_checkpoint("owner/repo").path == checkpoint.path
    assert hub.requests == []
    cached = huggingface_hub.hf_hub_download("owner/repo", "config.json", local_files_only=True)
    assert Path(cached).parent == checkpoint.path
    assert huggingface_hub.scan_cache_dir(constants.HF_HUB_CACHE).warnings == []


def test_tag_downloads_only_its_shards_and_does_not_replace_default(hub):
    (hub.repo / "Q8_0").mkdir()
    tiny_models.write_gguf("qwen3", hub.repo / "Q8_0/m-Q8_0.gguf", "Q8_0", split_max_tensors=15)
    tiny_models.write_gguf("qwen3", hub.repo / "m-Q4_0.gguf", "Q4_0")

    for _ in range(2):
        hub.requests.clear()
        assert open_checkpoint("owner/repo:q8_0").tensors["output.weight"].type.name == "Q8_0"
    assert hub.requests == []
    assert hub.downloads == ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
    assert open_checkpoint("owner/repo").name == "m-Q4_0.gguf"


def test_projector_downloads_with_model_and_reopens_offline(hub):
    (hub.repo / "Q8_0").mkdir()
    tiny_vision.write_gguf("gemma3", hub.repo / "Q8_0/m-Q8_0.gguf", "Q8_0")
    for type in ("F32", "F16"):
        tiny_vision.write_mmproj("gemma3", hub.repo / f"mmproj-base-{type}.gguf", type)

    for _ in range(2):
        hub.requests.clear()
        assert open_projector(open_checkpoint("owner/repo")).name == "mmproj-base-F16.gguf"
    assert hub.requests == []
    assert hub.downloads == ["Q8_0/m-Q8_0.gguf", "mmproj-base-F16.gguf"]


@pytest.mark.parametrize("version", [4, 5])
def test_safetensors_download_includes_processor_config(version, hub):
    tiny_vision.write_hf_model("smolvlm", hub.repo, version)
    assert open_projector(open_checkpoint("owner/repo")).metadata["clip.vision.preproc_image_size"] == 96
    assert sorted(hub.downloads) == sorted(hub.list_files())


def test_new_commit_download_keeps_earlier_model_cached(hub):
    tiny_models.write_gguf("llama", hub.repo / "m-F32.gguf")
    first = open_checkpoint("owner/repo:F32").path
    tiny_models.write_gguf("llama", hub.repo / "m-F16.gguf", "F16")
    hub.commit = "b" * 40
    assert open_checkpoint("owner/repo:F16").name == "m-F16.gguf"
    hub.stop()
    assert open_checkpoint("owner/repo:F32").path == first


@pytest.mark.parametrize("name", ["tokenizer_config.json", "model-00002-of-00002.safetensors"])
def test_interrupted_download_resumes_without_repeating_files(name, hub):
    tiny_models.write_hf_model("llama", hub.repo, shards=2)
    hub.failing = {name}
    for _ in range(2):
        with pytest.raises(ModelNotFoundError, match="could not be downloaded"):
            open_checkpoint("owner/repo")
    hub.failing = set()
    open_checkpoint("owner/repo")
    assert sorted(hub.downloads) == sorted(hub.list_files())


def test_unreachable_hub_falls_back_to_untracked_snapshot(hub):
    snapshot = Path(constants.HF_HUB_CACHE, "models--owner--repo", "snapshots", hub.commit)
    tiny_models.write_hf_model("llama", snapshot)
    hub.stop()
    assert open_checkpoint("owner/repo").path == snapshot

    shutil.rmtree(snapshot)
    with pytest.raises(ModelNotFoundError, match=r"owner/repo .* is not fully cached, and could not be downloaded"):
        open_checkpoint("owner/repo")


def test_download_rejects_unsupported_model_before_weights(hub):
    (tiny_models.write_hf_model("llama", hub.repo) / "config.json").write_text('{"model_type": "mamba"}')
    with pytest.raises(ModelFileError, match=r'owner/repo/config\.json: model_type is "mamba"'):
        open_checkpoint("owner/repo")
    assert hub.downloads == ["config.json"]


@pytest.mark.parametrize("setting", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
@pytest.mark.parametrize(("seconds", "expected"), [(600, 600), (1_500_000_000, 2_147_483), (10**30, 2_147_483)])
def test_download_clamps_only_timeouts_that_overflow(setting, seconds, expected, hub, monkeypatch):
    tiny_models.write_gguf("llama", hub.repo / "m-F32.gguf")
    monkeypatch.setattr(constants, setting, seconds)
    assert open_checkpoint("owner/repo").name == "m-F32.gguf"
    assert getattr(constants, setting) == expected


def test_gated_and_unknown_repo_errors_include_advice(hub):
    tiny_models.write_hf_model("llama", hub.repo)
    hub.gated = True
    with pytest.raises(ModelNotFoundError, match=r"owner/repo is gated.*hf auth login"):
        open_checkpoint("owner/repo")
    with pytest.raises(ModelNotFoundError, match="owner/typo is neither a local path nor a repository"):
        open_checkpoint("owner/typo")


@pytest.mark.parametrize(
    "source", ["", "typo", "m.gguf", "models/m.gguf", "./owner/repo", "a/b/c", "served/typo", Path("owner/repo")]
)
def test_mistyped_path_sends_no_hub_request(source, hub):
    with pytest.raises(ModelNotFoundError, match="No such file or directory"):
        open_checkpoint(source)
    assert hub.requests == []


GGUF_FILES = [
    "mmproj-F16.gguf",
    "imatrix.gguf",
    "Qwen3-4B-BF16.gguf",
    "Qwen3-4B-IQ4_XS.gguf",
    "Qwen3-4B-Q4_0_4_4.gguf",
    "Qwen3-4B-UD-Q4_K_XL.gguf",
    "Qwen3-4B.Q4_K_M.gguf",
    "Qwen3-4B-f16-q8_0.gguf",
    "Qwen3-4B-Q6_K.gguf",
    "Qwen3-4B-Q6_K-00001-of-00002.gguf",
    "Qwen3-4B-Q6_K-00002-of-00002.gguf",
    "Qwen3-4B-abliterated-Q6_K.gguf",
    "Q5_K_M/weights.gguf",
]


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        (None, "Qwen3-4B.Q4_K_M.gguf"),
        ("Q8_0", "Qwen3-4B-f16-q8_0.gguf"),
        ("q6_k", "Qwen3-4B-Q6_K.gguf"),
        ("UD-Q4_K_XL", "Qwen3-4B-UD-Q4_K_XL.gguf"),
        ("Q5_K_M", "Q5_K_M/weights.gguf"),
        ("Qwen3-4B-abliterated-Q6_K.gguf", "Qwen3-4B-abliterated-Q6_K.gguf"),
    ],
)
def test_tag_selects_one_model(tag, expected):
    assert select_model_files("owner/repo", tag, GGUF_FILES) == [expected, "mmproj-F16.gguf"]


@pytest.mark.parametrize("tag", ["F16", "Q4_0", "Q4_K"])
def test_tag_does_not_match_projector_or_longer_tag(tag):
    choices = "BF16, IQ4_XS, Q4_0_4_4, Q4_K_M, Q5_K_M, Q6_K, Q8_0, UD-Q4_K_XL"
    with pytest.raises(ModelNotFoundError, match=f"has no {tag}. It has {choices}.$"):
        select_model_files("owner/repo", tag, GGUF_FILES)


def test_single_gguf_model_needs_no_tag():
    assert select_model_files("owner/repo", None, ["config.json", "m.gguf", "mmproj.gguf"]) == ["m.gguf", "mmproj.gguf"]


@pytest.mark.parametrize(
    ("tag", "files", "error", "message"),
    [
        (None, ["a.gguf", "b.gguf"], ModelNotFoundError, "several models.* A, B"),
        ("Q4_0", ["config.json", "model.safetensors"], ModelNotFoundError, "no GGUF files"),
        (None, ["config.json", "pytorch_model.bin"], ModelFileError, "only pickled weights"),
        (None, ["README.md"], ModelFileError, "neither GGUF files nor"),
    ],
)
def test_missing_model_error_describes_repo_contents(tag, files, error, message):
    with pytest.raises(error, match=message):
        select_model_files("owner/repo", tag, files)
