"""Writes models into a directory with the layout of Ollama's store."""

import hashlib
import json
from pathlib import Path

import numpy as np

from ropewalk.formats.lora import write_adapter
from ropewalk.models import open_checkpoint


def add_model(store, name, **layers):
    """Add a model to `store` and return the path of its manifest.

    `name` is host/namespace/model/tag or a suffix of it. Each layer is a path, a string or a JSON-serializable value.
    The keyword `config` gives the manifest's config blob.
    """
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    manifest_layers = []
    for media_type, layer in layers.items():
        text = layer if isinstance(layer, str | Path) else json.dumps(layer)
        data = text.read_bytes() if isinstance(text, Path) else text.encode()
        digest = hashlib.sha256(data).hexdigest()
        (store / "blobs" / f"sha256-{digest}").write_bytes(data)
        manifest_layers.append(
            {"mediaType": f"application/vnd.ollama.image.{media_type}", "digest": f"sha256:{digest}", "size": len(data)}
        )
    manifest = store.joinpath("manifests", *["registry.ollama.ai", "library", *name.split("/")][-4:])
    manifest.parent.mkdir(parents=True, exist_ok=True)
    config = {"config": manifest_layers.pop(list(layers).index("config"))} if "config" in layers else {}
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": manifest_layers} | config))
    return manifest


def snapshot_directory(store):
    """Return the size and modification time of every path under `store`."""
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in store.rglob("*")}


def write_random_adapter(model, path, size=0.3, chat_template=None):
    """Write a rank-4 GGUF adapter for one matrix of `model`, with standard deviation `size`."""
    base = open_checkpoint(model)
    rng = np.random.default_rng(0)
    row_count, column_count = base.tensors["blk.0.ffn_down.weight"].shape
    pair = rng.normal(0, size, (4, column_count)), rng.normal(0, size, (row_count, 4))
    write_adapter(path, base, {"blk.0.ffn_down.weight": pair}, alpha=4, chat_template=chat_template)
    return path
