"""Which hub file a name selects, what `rm` removes, and how failures are reported."""

import pytest
from huggingface_hub.utils import _shared_blobs
from support import tiny_models
from support.mock_hub import hub as hub

from ropewalk import InputError, ModelFileError, ModelNotFoundError
from ropewalk.formats.stores.hub_files import list_gguf_tags, select_model_files
from ropewalk.formats.stores.resolver import list_stored_names
from ropewalk.tasks.describe import describe_model
from ropewalk.tasks.stores import pull_model, remove_model


@pytest.fixture
def populated_hub(hub):
    tiny_models.write_hf_model("llama", hub.repo)
    for tag in ("Q4_0", "Q8_0"):
        tiny_models.write_gguf("llama", hub.repo / f"tiny-{tag}.gguf", tag)
    for name in ("owner/repo", "owner/repo:Q4_0", "owner/repo:Q8_0"):
        pull_model(name)
    return hub


def test_rm_removes_one_listed_model(populated_hub, tmp_path):
    remove_model("owner/repo")
    assert list_stored_names() == ["owner/repo:Q4_0", "owner/repo:Q8_0"]
    with pytest.raises(InputError, match="owner/repo:Q4_0, owner/repo:Q8_0"):
        remove_model("owner/repo")
    remove_model("owner/repo", remove_all=True)
    assert not list((tmp_path / "cache").glob("models--*"))


@pytest.mark.parametrize("remove_all", [False, True])
def test_rm_frees_shared_xet_blob(populated_hub, tmp_path, remove_all):
    blob = pull_model("owner/repo:Q4_0").path.resolve()
    size = blob.stat().st_size
    cache = tmp_path / "cache"
    _shared_blobs.publish_blob_to_shared_store(
        blob_path=str(blob), xet_hash="ab" * 32, cache_dir=cache, expected_size=size
    )
    shared_blob = blob.resolve()
    assert shared_blob.is_relative_to(cache / "blobs")
    freed_bytes = remove_model("owner/repo" if remove_all else "owner/repo:Q4_0", remove_all)
    assert not shared_blob.exists() and (freed_bytes > size if remove_all else freed_bytes == size)


def test_auxiliary_files_are_not_selected_as_model():
    auxiliary = ["dflash-x-Q4_K_M.gguf", "mtp-x-Q4_K_M.gguf", "MTP/x-Q8_0.gguf", "imatrix_unsloth.gguf"]
    files = [*auxiliary, "x-MTP-Q5_K_M.gguf", "x-UD-Q4_K_XL.gguf"]
    assert list_gguf_tags(files) == ["Q5_K_M", "UD-Q4_K_XL"]
    for tag, expected in {None: files[-2], "q4_k_xl": files[-1], auxiliary[1]: auxiliary[1]}.items():
        assert select_model_files("owner/repo", tag, files) == [expected]


@pytest.mark.parametrize(("status", "message"), [(403, r"forbidden \(403\).*token"), (429, r"rate limit.*Wait")])
def test_http_errors_get_specific_advice(hub, status, message):
    hub.error_status = status
    with pytest.raises(ModelNotFoundError, match=message):
        pull_model("owner/repo")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"metadata": {"tokenizer.ggml.pre": "unheard-of"}}, "unheard-of"),
        ({"metadata": {"general.architecture": "unheard-of"}}, "unheard-of"),
        ({"metadata": {"general.sampling.top_p": 7.0}}, "top_p"),
        ({"tensors": {"blk.0.unheard_of.weight": tiny_models.generate_uniform("extra", 96)}}, "unheard_of"),
    ],
)
def test_unloadable_model_is_not_called_ready(hub, overrides, message):
    path = tiny_models.write_gguf("llama", hub.repo / "tiny-F32.gguf", **overrides)
    with pytest.raises(ModelFileError, match=message):
        describe_model(path)
    with pytest.raises(ModelFileError, match=f"{message}.*ropewalk rm"):
        pull_model("owner/repo")
