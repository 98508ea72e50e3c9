"""Removes the multi-token prediction (MTP) block from a checkpoint. The model's own output does not depend on it."""

import logging
from dataclasses import replace

import numpy as np

from ropewalk.formats.checkpoint import Checkpoint

MTP_PREFIXES = ("mtp.", "model.mtp.")  # in transformers' files and in Ollama's
HAS_MTP_KEY = "has_mtp_block"  # follows the architecture's prefix, in an opened checkpoint only


def remove_mtp_block(checkpoint: Checkpoint) -> Checkpoint:
    """Return `checkpoint` without tensors named `mtp.`, and without the trailing layers that llama.cpp stores it as."""
    prefix = f"{checkpoint.architecture}."
    block_count = checkpoint.require_metadata(prefix + "block_count", int)
    mtp_count = checkpoint.get_metadata(prefix + "nextn_predict_layers", int) or 0
    if mtp_count and not 0 < mtp_count < min(block_count, 64):
        raise checkpoint.build_error(f"{mtp_count} of its {block_count} layers are MTP layers")
    layer_count = block_count - mtp_count
    removed_prefixes = (*MTP_PREFIXES, *(f"blk.{index}." for index in range(layer_count, block_count)))
    tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if not name.startswith(removed_prefixes)}
    if mtp_count and not any(name.startswith("blk.") for name in tensors):
        raise checkpoint.build_error("it holds only an MTP block, not the model that the block belongs to")
    updates: dict[str, object] = {"block_count": layer_count, "nextn_predict_layers": None}
    for key in ("attention.recurrent_layers", "attention.compress_ratios", "attention.head_count_kv"):
        if isinstance(values := checkpoint.metadata.get(prefix + key), np.ndarray) and len(values) == block_count:
            updates[key] = values[:layer_count]
    if len(tensors) < len(checkpoint.tensors):
        updates[HAS_MTP_KEY] = True
    return replace(checkpoint.update_hyperparameters(updates), tensors=tensors)


def report_removed_mtp_block(checkpoint: Checkpoint) -> Checkpoint:
    """Log a warning if the source of `checkpoint` has an MTP block, and return it ready for export."""
    if checkpoint.metadata.get(f"{checkpoint.architecture}.{HAS_MTP_KEY}"):
        logging.getLogger("ropewalk").warning(
            f"The multi-token prediction block of {checkpoint.name} is not written. The model's output is unaffected."
        )
    return checkpoint.update_hyperparameters({HAS_MTP_KEY: None})
