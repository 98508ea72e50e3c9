"""Vectors that config.json has as settings, and that GGUF has as tensors."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ropewalk.formats.checkpoint import Checkpoint, StoredTensor


def move_metadata_to_tensors(checkpoint: Checkpoint, tensor_keys: Mapping[str, str]) -> Checkpoint:
    """Return `checkpoint` with a tensor for each entry {tensor name: key} whose key it has, and without those keys.

    The keys omit the architecture's prefix.
    """
    full_keys = {name: f"{checkpoint.architecture}.{key}" for name, key in tensor_keys.items()}
    tensors = dict(checkpoint.tensors)
    for name, key in full_keys.items():
        if (values := checkpoint.get_metadata(key, np.ndarray)) is not None:
            tensors[name] = StoredTensor.from_float32_factory(values.shape, values.astype(np.float32).copy)
    metadata = {key: value for key, value in checkpoint.metadata.items() if key not in full_keys.values()}
    return replace(checkpoint, metadata=metadata, tensors=tensors)
