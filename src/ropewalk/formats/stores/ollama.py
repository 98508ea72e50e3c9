"""Read-only access to the models in a local Ollama store."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ropewalk.errors import Error, ModelFileError
from ropewalk.formats.stores.stored_model import Preset, StoredModel

_DEFAULT_HOST_PATTERN = re.compile(r"^(registry\.ollama\.ai|ollama\.com)/")
_DEFAULT_NAMESPACE = "library"
_DEFAULT_ROOTS = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")  # the user's, then the Linux service's
_MEDIA_TYPE_PREFIX = "application/vnd.ollama.image."
_DIGEST = re.compile(r"sha256:([0-9a-f]{64})")
_MANIFEST_DIRECTORIES = ("manifests-v2", "manifests")  # Ollama 0.40 writes the first, and prefers it
_MANIFEST_LIST_TYPE = "application/vnd.ollama.manifest.list.v2+json"
_GGUF_RUNNERS = ("llamacpp", "ggml")  # in Ollama's order of preference
_INTERNAL_NAME_PATTERN = re.compile(r"llamacpp:[0-9a-f]{64}")  # keeps older versions from pruning a migrated model
_MAX_TEXT_BYTES = 16 << 20


def find_ollama_manifests() -> dict[str, Path]:
    """Return the path of each model's manifest, keyed by the name that `ollama list` shows."""
    manifests: dict[str, Path] = {}
    configured_root = os.environ.get("OLLAMA_MODELS")
    for root in [configured_root] if configured_root else _DEFAULT_ROOTS:
        for directory in _MANIFEST_DIRECTORIES:
            with suppress(OSError):  # another user may own the store
                for path in sorted(Path(os.path.expanduser(root), directory).absolute().glob("*/*/*/*")):
                    host, namespace, model, tag = path.parts[-4:]
                    name = _strip_default_prefixes(f"{host.replace('%3A', ':')}/{namespace}/{model}:{tag}")
                    if path.is_file() and tag[0] != "." and not _INTERNAL_NAME_PATTERN.fullmatch(name):
                        manifests.setdefault(name, path)
    return manifests


def iter_ollama_models() -> Iterator[StoredModel]:
    """Yield the models in the store, skipping those that are incomplete or invalid."""
    for name, manifest_path in find_ollama_manifests().items():
        with suppress(Error):
            yield _read_manifest(name, manifest_path)


def find_ollama_model(name: str) -> StoredModel | None:
    """Return the model `name`, or None if the store lacks it. Raise ModelFileError if it is incomplete or invalid.

    `name` is only compared with the stored names and never used as a path, so path traversal is impossible.
    """
    normalized_name = normalize_ollama_name(name)
    for stored_name, manifest_path in find_ollama_manifests().items():
        if stored_name.lower() == normalized_name:
            return _read_manifest(stored_name, manifest_path)
    return None


def normalize_ollama_name(name: str) -> str:
    """Return the canonical form of `name`: lower case, with a tag, and without the default host and namespace."""
    name = _strip_default_prefixes(name.lower())
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


def _strip_default_prefixes(name: str) -> str:
    return _DEFAULT_HOST_PATTERN.sub("", name).removeprefix(f"{_DEFAULT_NAMESPACE}/")


def _read_manifest(name: str, manifest_path: Path) -> StoredModel:
    try:
        manifest_text = _read_text(manifest_path)
        blob_directory = manifest_path.parents[4] / "blobs"
        manifest = _select_gguf_manifest(json.loads(manifest_text), blob_directory)
        layers: dict[str, list[Path]] = {}  # blob paths by media type
        for layer in manifest["layers"] or ():
            blob = _get_blob_path(blob_directory, layer)
            if blob.stat().st_size != layer["size"]:
                raise ValueError(f"the size of {blob.name} does not match the manifest")
            layers.setdefault(layer["mediaType"].removeprefix(_MEDIA_TYPE_PREFIX), []).append(blob)
        if "model" not in layers:
            raise ModelFileError(f"Ollama's {name} has no GGUF weights: it is a cloud model, or uses another format.")
        return StoredModel(
            name=name,
            store="ollama",
            path=layers["model"][0],
            projector=next(iter(layers.get("projector", ())), None),
            files=tuple(blob for blobs in layers.values() for blob in blobs),
            digest=hashlib.sha256(manifest_text.encode()).hexdigest(),
            modified=manifest_path.stat().st_mtime,
            preset=_read_preset(layers, _read_config(manifest, blob_directory)),
        )
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        problem = f"its manifest lacks {error}" if isinstance(error, KeyError) else error
        raise ModelFileError(f"Ollama's {name} cannot be read: {problem}. Pull or create it again.") from error


def _select_gguf_manifest(manifest: dict[str, Any], blob_directory: Path) -> dict[str, Any]:
    """Return `manifest` or, if it is a list, its preferred GGUF child. A pull downloads only one runner's child."""
    if manifest.get("mediaType") != _MANIFEST_LIST_TYPE:
        return manifest
    for runner in _GGUF_RUNNERS:
        for child in manifest["manifests"]:
            if child.get("runner", "").strip().lower() != runner:
                continue
            if child.get("layers"):
                return {**child}
            if (path := _get_blob_path(blob_directory, child)).exists():
                return {**json.loads(_read_text(path))}
    return {"layers": []}


def _get_blob_path(blob_directory: Path, reference: dict[str, Any]) -> Path:
    if not (digest := _DIGEST.fullmatch(reference["digest"])):
        raise ValueError("a layer's digest is not a SHA-256")
    return blob_directory / f"sha256-{digest[1]}"


def _read_config(manifest: dict[str, Any], blob_directory: Path) -> dict[str, Any]:
    reference = manifest.get("config") or {}
    return {**json.loads(_read_text(_get_blob_path(blob_directory, reference)))} if reference.get("digest") else {}


def _read_preset(layers: dict[str, list[Path]], config: dict[str, Any]) -> Preset:
    def read_layer(media_type: str) -> str | None:
        return _read_text(layers[media_type][-1]) if media_type in layers else None

    options: dict[str, Any] = {**json.loads(read_layer("params") or "{}")}
    messages = tuple(
        {"role": message["role"], "content": message.get("content", "")}
        for message in json.loads(read_layer("messages") or "[]")
    )
    template = read_layer("template") or read_layer("prompt")
    uses_harmony = config.get("model_family") in ("gptoss", "gpt-oss") and "<|start|>" in (template or "")
    return Preset(
        system=read_layer("system"),
        messages=messages,
        options=options,
        adapters=tuple(layers.get("adapter", ())),
        template=None if config.get("renderer") or uses_harmony else template,
    )


def _read_text(path: Path) -> str:
    if not path.is_file() or path.stat().st_size > _MAX_TEXT_BYTES:
        raise ValueError(f"{path.name} is not a text file of at most {_MAX_TEXT_BYTES >> 20} MiB")
    return path.read_bytes().decode()
