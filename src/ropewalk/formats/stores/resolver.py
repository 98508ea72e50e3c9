"""Resolves a model name or path to its files, and opens them."""

import logging
import os
import re
from dataclasses import replace
from pathlib import Path

from ropewalk.errors import InputError, ModelFileError, ModelNotFoundError
from ropewalk.formats.architecture import FormatSpecs
from ropewalk.formats.checkpoint import Checkpoint
from ropewalk.formats.expert_layout import normalize_expert_tensors
from ropewalk.formats.gguf_reader import open_gguf
from ropewalk.formats.scaled_tensors import normalize_scale_tensors
from ropewalk.formats.stores.ollama import find_ollama_model, iter_ollama_models
from ropewalk.formats.stores.stored_model import StoredModel, format_name_suggestion

_HUB_NAME = re.compile(
    r"(?:(?:hf|huggingface)\.co/)?(?P<repo>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(?::(?:latest|(?P<tag>.+)))?", re.ASCII
)
_FILE_SUFFIXES = (".gguf", ".safetensors", ".bin", ".json")


def open_model_files(source: str | os.PathLike[str], architectures: FormatSpecs) -> Checkpoint:
    """Open a GGUF file, a safetensors directory, a model in Ollama's store, or `owner/repo[:Q4_K_M]` on the hub.

    The result's `spec` is its entry in `architectures`, which also defines the supported transformers models.
    Raise ModelNotFoundError if `source` cannot be resolved, and ModelFileError if it is corrupt or is not a model.
    """
    resolved = resolve_model(source, architectures)
    if not isinstance(resolved, StoredModel):
        return _open_path(resolved, architectures)
    if resolved.preset.adapters:
        logging.getLogger("ropewalk").warning(
            f"The adapter of {resolved.name} is ignored: this operation uses only its base model."
        )
    checkpoint = _open_path(resolved.path, architectures, display_name=resolved.name)
    name = resolved.name if resolved.store == "ollama" else checkpoint.name
    return replace(checkpoint, projector=resolved.projector, name=name)


def resolve_model(
    source: str | os.PathLike[str], architectures: FormatSpecs, download: bool = True
) -> Path | StoredModel:
    """Return the location of `source`, trying it as a local path, then an Ollama name, then a hub name.

    An uncached hub model is downloaded if `download` is true, unless its config.json is of none of `architectures`.
    Raise ModelNotFoundError if there is no such model, and InputError if `source` is neither a string nor a path.
    """
    if isinstance(source, StoredModel):
        return source
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"The model must be a path or a hub name, not {source!r}.")
    path = os.path.expanduser(source)
    if os.path.exists(path):
        return Path(os.path.abspath(path))
    if isinstance(source, str) and (model := find_ollama_model(source)):
        return model

    hub_name = parse_hub_name(source) if isinstance(source, str) else None
    if not hub_name:
        raise ModelNotFoundError(
            f"No such file or directory: {path!r}.{format_name_suggestion(path, list_stored_names())} "
            "A model is a GGUF file, a safetensors directory, owner/repo or a name that `ropewalk list` shows."
        )
    if not hub_name["tag"] and os.path.isdir(hub_name["owner"]):
        raise ModelNotFoundError(
            f"No such file or directory: {path!r}. "
            f"It was interpreted as a path because {hub_name['owner']} is a local directory."
        )
    if not download:
        if model := find_stored_model(path):
            return model
        hint = format_name_suggestion(path, list_stored_names()) or f" Try `ropewalk pull {path}`."
        raise ModelNotFoundError(f"{path} is not a local path, and has not been downloaded.{hint}")
    from ropewalk.formats.stores.hub import fetch_model

    try:
        return fetch_model(hub_name["repo"], hub_name["tag"], architectures)
    except ModelNotFoundError as error:
        raise add_name_suggestion(error, path) from error


def add_name_suggestion(error: ModelNotFoundError, query: str) -> ModelNotFoundError:
    """Return a copy of the hub's `error` that suggests the stored name most similar to `query`.

    Other tags of the same repository are not suggested, because `error` already lists them.
    """
    candidates = [name for name in list_stored_names() if name.partition(":")[0] != query.partition(":")[0]]
    return type(error)(f"{error}{format_name_suggestion(query, candidates)}")


def parse_hub_name(text: str) -> re.Match[str] | None:
    """Return a match with the groups `repo`, `owner` and `tag`, or None if `text` is not a hub name.

    As in Ollama, the prefix `hf.co/` is accepted, and `:latest` means no tag.
    """
    match = _HUB_NAME.fullmatch(text)
    return match if match and (match["tag"] or not text.lower().endswith(_FILE_SUFFIXES)) else None


def list_stored_models() -> list[StoredModel]:
    """Return the complete models in Ollama's store and in the Hugging Face cache."""
    from ropewalk.formats.stores.hub_cache import list_cached_models

    return [*iter_ollama_models(), *list_cached_models()]


def list_stored_names() -> list[str]:
    """Return the names of the models that `list_stored_models` returns."""
    return [model.name for model in list_stored_models()]


def find_stored_model(name: str) -> StoredModel | None:
    """Return the model `name` from either store, or None. `name` is never used as a path, and nothing is downloaded."""
    if model := find_ollama_model(name):
        return model
    if not (hub_name := parse_hub_name(name)):
        return None
    from ropewalk.formats.stores.hub_cache import iter_snapshots, list_cached_repos

    tag = hub_name["tag"]
    repos = [repo for repo in list_cached_repos() if repo.lower() == hub_name["repo"].lower()]
    for repo in repos:
        for snapshot in iter_snapshots(repo):
            selected = snapshot.find_model(tag)
            # `iter_models` supplies the canonical name. Without a tag, any complete model can replace the default one.
            for model in snapshot.iter_models():
                if model.path == selected.path if selected else not tag:
                    return model
    return None


def _open_path(path: Path, architectures: FormatSpecs, display_name: str | None = None) -> Checkpoint:
    if path.is_dir():
        from ropewalk.formats.hf.checkpoint import open_hf_checkpoint
        from ropewalk.formats.peft import PEFT_CONFIG

        if (path / PEFT_CONFIG).exists() and not (path / "config.json").exists():
            raise _build_adapter_error(display_name or path.name)
        checkpoint = open_hf_checkpoint(path, display_name or path.name, architectures)
        return checkpoint.spec.normalize_checkpoint(checkpoint)
    if path.suffix == ".safetensors":
        raise ModelFileError(f"{path.name} contains only weights. Pass its directory instead: {path.parent}")
    checkpoint = open_gguf(path)
    if checkpoint.get_metadata("general.type", str) == "adapter":
        raise _build_adapter_error(path.name)
    if checkpoint.get_metadata("general.architecture", str) == "clip":
        raise ModelFileError(
            f"{path.name} is a vision projector. Name its text model, and pass this file as mmproj (--mmproj)."
        )
    spec = architectures.get(checkpoint.get_metadata("general.architecture", str) or "")
    if not spec:
        return checkpoint
    return normalize_expert_tensors(normalize_scale_tensors(spec.normalize_checkpoint(replace(checkpoint, spec=spec))))


def _build_adapter_error(adapter_name: str) -> ModelFileError:
    return ModelFileError(
        f"{adapter_name} is a LoRA adapter, not a model. Pass its base model first, then the adapter."
    )
