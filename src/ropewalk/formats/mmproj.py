"""Vision encoders in GGUF: llama.cpp's mmproj files, and Ollama's layout with the encoder in the text model's file.

An opened projector has the keys and tensor names of a current mmproj file, with separate Q, K and V. Unlike in the
file, every matrix is (outputs, inputs): convolution kernels are flattened, and Gemma 3's projection is transposed.
A position table for each axis is a tensor of its own, and deepstack mergers are numbered from 0, not by their layer.
"""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ropewalk.formats.architecture import Metadata, ProjectorFormatSpec
from ropewalk.formats.checkpoint import Checkpoint, StoredTensor
from ropewalk.formats.qkv_layout import split_fused_qkv
from ropewalk.formats.rearrangement import concatenate_rows

ARCHITECTURE = "clip"
VISION_TENSOR_PREFIXES = ("v.", "mm.", "a.")  # the last is an audio encoder's, which is stored with it and is unused
PROJECTOR_TYPE_KEY = "clip.projector_type"
VISION_KEY_PREFIX = "clip.vision."
# Replaces `n_wa_pattern`, which can only express a period.
FULL_ATTENTION_LAYERS_KEY = VISION_KEY_PREFIX + "fullatt_block_indexes"
DEEPSTACK_LAYERS_KEY = VISION_KEY_PREFIX + "is_deepstack_layers"
AXIS_POSITION_TENSORS = ("v.position_embd.x.weight", "v.position_embd.y.weight")  # stacked as one tensor in a file
PATCH_NORM_TENSOR = "v.patch_norm.1.weight"  # An encoder that normalizes raw patches has no layers and no convolution.

# An audio encoder, and Ollama's packed copy of the bounds of clamped layers.
_UNUSED_TENSOR_PREFIXES = ("a.", "mm.a.", "v.clamp_data")
_POSITION_TENSOR = "v.position_embd.weight"
_DEEPSTACK_PATTERN = re.compile(r"(?<=^v\.deepstack\.)\d+")
_CONVOLUTION_TENSORS = ("v.patch_embd.weight", "v.patch_embd.weight.1")
_PROJECTION_TENSOR = "mm.input_projection.weight"  # transposed in a file that also has _PROJECTION_NORM
_PROJECTION_NORM = "mm.soft_emb_norm.weight"
_ADDITIVE_TENSORS = (_POSITION_TENSOR, *AXIS_POSITION_TENSORS, "position_embd.weight", "token_types.weight")
# llama.cpp does not use these as matmul operands in their stored layout, so they cannot be quantized.
FLOAT_ONLY_TENSORS = (*_CONVOLUTION_TENSORS, _PROJECTION_TENSOR, *_ADDITIVE_TENSORS)

# From substrings of Ollama's tensor names to llama.cpp's.
_OLLAMA_RENAMES = {
    "patch_embedding": "patch_embd",
    "patch_embd_0.weight": "patch_embd.weight",
    "patch_embd_1.weight": "patch_embd.weight.1",
    "position_embedding": "position_embd",
    "layer_norm": "ln",
    "attn_output": "attn_out",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
    "post_layernorm": "post_ln",
    "merger.ln_q": "post_ln",
    "v.merger.mlp": "mm",
    "mm.mm_": "mm.",
    "patch_embed.": "patch_embd.",
    "pos_embed": "position_embd",
    ".norm1": ".ln1",
    ".norm2": ".ln2",
    "mlp.linear_fc1": "ffn_up",
    "mlp.linear_fc2": "ffn_down",
    "v.merger.linear_fc1": "mm.0",
    "v.merger.linear_fc2": "mm.2",
    "v.merger.norm": "v.post_ln",
    "deepstack_merger": "deepstack",
    "linear_fc": "fc",
}


def read_mmproj(file: Checkpoint) -> Checkpoint:
    """Return the projector in an mmproj file, without any audio encoder."""
    projector_type = (
        file.get_metadata(PROJECTOR_TYPE_KEY, str)
        or file.get_metadata(VISION_KEY_PREFIX + "projector_type", str)
        or "mlp"
    )
    hidden_size = file.get_metadata(VISION_KEY_PREFIX + "embedding_length", int)
    tensors = {name: tensor for name, tensor in file.tensors.items() if not name.startswith(_UNUSED_TENSOR_PREFIXES)}
    swapped_prefixes = {
        name.removesuffix("down.weight")
        for name, tensor in tensors.items()
        if name.endswith(".ffn_down.weight") and tensor.shape[-1] == hidden_size != tensor.shape[0]
    }
    for prefix in swapped_prefixes:  # older converters swapped the names of ffn_up and ffn_down
        for parameter in ("weight", "bias"):
            up = f"{prefix}up.{parameter}"
            down = f"{prefix}down.{parameter}"
            tensors |= {new: tensors.pop(old) for old, new in ((up, down), (down, up)) if old in tensors}
    tensors = _renumber_deepstack(tensors, {layer: index for index, layer in enumerate(get_deepstack_layers(file))})
    metadata = {key: value for key, value in file.metadata.items() if "audio" not in key}
    metadata[PROJECTOR_TYPE_KEY] = projector_type
    typed_numbers = {key: value for key, value in file.typed_numbers.items() if key in metadata}
    return normalize_layouts(replace(file, metadata=metadata, tensors=tensors, typed_numbers=typed_numbers))


def read_ollama_projector(file: Checkpoint, specs: Iterable[ProjectorFormatSpec]) -> Checkpoint | None:
    """Return the projector inside a text model's file, or None if it has none of `specs`."""
    architecture = file.architecture
    spec = next(
        (spec for spec in specs if spec.ollama_format and architecture in spec.ollama_format.architectures), None
    )
    names = [
        name
        for name in file.tensors
        if name.startswith(VISION_TENSOR_PREFIXES) and not name.startswith(_UNUSED_TENSOR_PREFIXES)
    ]
    if not spec or not spec.ollama_format or not names:
        return None
    prefix = f"{architecture}.vision."
    metadata = {
        VISION_KEY_PREFIX + key.removeprefix(prefix): value
        for key, value in file.metadata.items()
        if key.startswith(prefix)
    }
    metadata |= {"general.architecture": ARCHITECTURE, PROJECTOR_TYPE_KEY: spec.name}
    metadata = spec.ollama_format.complete_metadata(file, metadata)
    pattern = re.compile("|".join(map(re.escape, _OLLAMA_RENAMES)))
    tensors = {pattern.sub(lambda match: _OLLAMA_RENAMES[match[0]], name): file.tensors[name] for name in names}
    kernel = tensors.get(_CONVOLUTION_TENSORS[0])
    if kernel and len(kernel.shape) == 4 and kernel.shape[1] == 2 and kernel.shape[0] % 3 == 0:
        tensors |= split_temporal_kernel(kernel.rearrange_elements((kernel.shape[0] // 3, 3, *kernel.shape[1:])))
    return normalize_layouts(Checkpoint(name=file.name, path=file.path, metadata=metadata, tensors=tensors))


def normalize_layouts(file: Checkpoint) -> Checkpoint:
    """Convert tensors that have mmproj's names and layouts to the layouts of an opened projector."""
    tensors: dict[str, StoredTensor] = {}
    for name, tensor in file.tensors.items():
        if name in _CONVOLUTION_TENSORS:
            tensor = tensor.rearrange_elements((tensor.shape[0], math.prod(tensor.shape[1:])))
        if name == _PROJECTION_TENSOR and _PROJECTION_NORM in file.tensors:
            tensor = _transpose_tensor(tensor)
        if name.endswith(("_min", "_max")):  # a clamp's bound may be infinite, which no exported tensor may be
            tensor = _clip_to_finite(tensor)
        if name == _POSITION_TENSOR and len(tensor.shape) == 3 and tensor.shape[0] == 2:
            for axis, axis_name in enumerate(AXIS_POSITION_TENSORS):
                tensors[axis_name] = tensor.slice_rows(axis, axis + 1).rearrange_elements(tensor.shape[1:])
            continue
        tensors |= split_fused_qkv(name, tensor, file.build_error)
    return replace(file, tensors=tensors)


def split_temporal_kernel(kernel: StoredTensor) -> dict[str, StoredTensor]:
    """Return one kernel per frame of a patch convolution [hidden_size, channel, 2 frames, y, x]."""
    shape = kernel.shape[:2] + kernel.shape[3:]
    return {
        name: kernel.rearrange_elements(shape, partial(np.take, indices=frame_index, axis=2))
        for frame_index, name in enumerate(_CONVOLUTION_TENSORS)
    }


def get_deepstack_layers(projector: Checkpoint) -> list[int]:
    """Return the indices of the encoder's layers whose outputs the text model adds to its first layers' outputs."""
    is_deepstack = projector.get_metadata(DEEPSTACK_LAYERS_KEY, np.ndarray)
    layer_indices = [] if is_deepstack is None else np.flatnonzero(is_deepstack).tolist()
    if layer_indices and layer_indices[-1] >= projector.require_metadata(VISION_KEY_PREFIX + "block_count", int):
        raise projector.build_error(f"{DEEPSTACK_LAYERS_KEY} names layer {layer_indices[-1]}, which does not exist")
    return layer_indices


def _renumber_deepstack(tensors: Mapping[str, StoredTensor], numbers: Mapping[int, int]) -> dict[str, StoredTensor]:
    """A number that is not in `numbers` becomes "unused", which loading then reports."""
    return {
        _DEEPSTACK_PATTERN.sub(lambda match: str(numbers.get(int(match[0]), "unused")), name): tensor
        for name, tensor in tensors.items()
    }


def get_output_size(projector: Checkpoint) -> int:
    """Return the size of an image embedding, from the last matrix: files disagree on what the size keys mean."""
    for name in (_PROJECTION_TENSOR, "mm.model.fc.weight", "mm.2.weight"):
        if name in projector.tensors:
            return projector.tensors[name].shape[0]
    raise projector.build_error("the projector's last matrix is missing")


def get_normalization(projector: Checkpoint, spec: ProjectorFormatSpec) -> NDArray[np.float32]:
    """Return [2, 3]: the mean and the standard deviation of each RGB channel. Raise ModelFileError if invalid."""
    rows = []
    for key, default in (("image_mean", spec.image_mean), ("image_std", spec.image_std)):
        values = projector.get_metadata(VISION_KEY_PREFIX + key, np.ndarray)
        # Validated as Python floats, because NumPy warns when it casts a signaling NaN.
        rows.append(default if values is None else values[:3].tolist())
    mean, std = rows
    if len(mean) != 3 or len(std) != 3 or not all(abs(value) < 1e6 for value in (*mean, *std)) or min(std) < 1e-6:
        raise projector.build_error(
            f"{VISION_KEY_PREFIX}image_mean and image_std must hold three numbers each, the latter positive"
        )
    return np.array(rows, np.float32)


def export_mmproj_tensors(projector: Checkpoint, spec: ProjectorFormatSpec) -> dict[str, StoredTensor]:
    """Return the tensors under the names and in the layouts of an mmproj file."""
    patch_size = projector.require_metadata(VISION_KEY_PREFIX + "patch_size", int)
    tensors = _renumber_deepstack(projector.tensors, dict(enumerate(get_deepstack_layers(projector))))
    if PATCH_NORM_TENSOR not in tensors:
        for name in tensors.keys() & _CONVOLUTION_TENSORS:
            tensors[name] = tensors[name].rearrange_elements((tensors[name].shape[0], 3, patch_size, patch_size))
    if _PROJECTION_NORM in tensors:
        tensors[_PROJECTION_TENSOR] = _transpose_tensor(tensors[_PROJECTION_TENSOR])
    if AXIS_POSITION_TENSORS[0] in tensors:
        tables = [tensors.pop(name) for name in AXIS_POSITION_TENSORS]
        tensors[_POSITION_TENSOR] = _concatenate_rows(tables).rearrange_elements((2, *tables[0].shape))
    for name in [name for name in tensors if spec.fuses_qkv and ".attn_q." in name]:
        parts = [tensors.pop(name.replace(".attn_q.", f".attn_{projection}.")) for projection in "qkv"]
        tensors[name.replace(".attn_q.", ".attn_qkv.")] = _concatenate_rows(parts)
    return tensors


def _concatenate_rows(parts: list[StoredTensor]) -> StoredTensor:
    if len(parts[0].shape) == 1:
        return StoredTensor.from_float32_factory(
            (sum(part.shape[0] for part in parts),), lambda: np.concatenate([part.decode() for part in parts])
        )
    has_one_type = all(part.type is parts[0].type for part in parts)
    return concatenate_rows(parts if has_one_type else [part.to_float32() for part in parts])


def export_mmproj_metadata(projector: Checkpoint, spec: ProjectorFormatSpec) -> Metadata:
    """Return the metadata of an mmproj file, with every key that llama.cpp requires."""
    mean, std = get_normalization(projector, spec)
    hidden_size = projector.tensors[_CONVOLUTION_TENSORS[0]].shape[0]
    ffn_up = projector.tensors.get("v.blk.0.ffn_up.weight")
    metadata = {
        VISION_KEY_PREFIX + "image_size": 560,  # nominal, for encoders that take any size
        VISION_KEY_PREFIX + "attention.layer_norm_epsilon": 1e-6,
        **projector.metadata,
        **projector.typed_numbers,
        "general.type": "mmproj",
        "clip.has_vision_encoder": True,
        VISION_KEY_PREFIX + "embedding_length": hidden_size,
        VISION_KEY_PREFIX + "feed_forward_length": ffn_up.shape[0] if ffn_up else 0,
        VISION_KEY_PREFIX + "projection_dim": get_output_size(projector),
        VISION_KEY_PREFIX + "image_mean": mean,
        VISION_KEY_PREFIX + "image_std": std,
    }
    if FULL_ATTENTION_LAYERS_KEY in metadata:
        layer_count = projector.require_metadata(VISION_KEY_PREFIX + "block_count", int)
        full_layers = set(np.asarray(metadata[FULL_ATTENTION_LAYERS_KEY]).tolist())
        period = min(full_layers, default=layer_count) + 1
        # Without a period the key is omitted, so llama.cpp rejects the file instead of running it incorrectly.
        if period > 0 and full_layers & {*range(layer_count)} == {*range(period - 1, layer_count, period)}:
            metadata[VISION_KEY_PREFIX + "n_wa_pattern"] = period
    return metadata


def remove_vision_encoder(model: Checkpoint) -> Checkpoint:
    """Return `model` without the vision keys and tensors that Ollama's files have."""
    prefixes = (f"{model.architecture}.vision.", f"{model.architecture}.mm.", f"{model.architecture}.audio.")

    def filter_keys(values: Mapping[str, Any]) -> Metadata:
        return {key: value for key, value in values.items() if not key.startswith(prefixes)}

    return replace(
        model,
        metadata=filter_keys(model.metadata),
        tensors={name: tensor for name, tensor in model.tensors.items() if not name.startswith(VISION_TENSOR_PREFIXES)},
        typed_numbers=filter_keys(model.typed_numbers),
    )


def _clip_to_finite(tensor: StoredTensor) -> StoredTensor:
    limit = np.finfo(np.float32).max
    return StoredTensor.from_float32_factory(tensor.shape, lambda: tensor.decode().clip(-limit, limit))


def _transpose_tensor(tensor: StoredTensor) -> StoredTensor:
    return tensor.rearrange_elements(tensor.shape[::-1], np.transpose)
