"""Identifies the weights that a file was made from, and the adapters that are merged into them."""

import hashlib
from pathlib import Path

from ropewalk.formats.checkpoint import Checkpoint
from ropewalk.formats.gguf_reader import open_gguf

ORIGIN_KEY = "ropewalk.origin"  # a digest of the operation that wrote the file, and of its source
FUSED_ADAPTERS_KEY = "ropewalk.fused_adapters"  # the digests of the adapters that are merged into a model's weights


def compute_weight_digest(checkpoint: Checkpoint) -> str:
    """Return a digest of each tensor's name, type, shape and middle row. Merging an adapter or training changes it."""
    digest = hashlib.sha256()
    for name, tensor in sorted(checkpoint.tensors.items()):
        row = tensor.shape[0] // 2
        digest.update(f"{name} {tensor.type.name} {tensor.shape}".encode())
        digest.update((tensor.read(row, row + 1) if len(tensor.shape) > 1 else tensor.read()).tobytes())
    return digest.hexdigest()


def compute_origin(operation: str, *sources: Checkpoint) -> str:
    """Return the value of ORIGIN_KEY for the output of `operation` on `sources`."""
    description = " ".join([operation, *map(compute_weight_digest, sources)])
    return hashlib.sha256(description.encode(errors="replace")).hexdigest()


def has_origin(origin: str, path: Path) -> bool:
    """Return whether the GGUF file `path` records `origin`."""
    return open_gguf(path).get_metadata(ORIGIN_KEY, str) == origin


def get_fused_adapters(checkpoint: Checkpoint) -> list[str]:
    """Return the digests of the adapters merged into a model or, for an adapter, into the model it was trained on."""
    return checkpoint.get_metadata(FUSED_ADAPTERS_KEY, list) or []
