"""Converts the layouts of experts in files to separate gate, up and down tensors [expert, row, column]."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ropewalk.errors import ModelFileError
from ropewalk.formats.checkpoint import ByteArray, Checkpoint, StoredTensor

type ErrorBuilder = Callable[[str], ModelFileError]

ROUTER_PATTERN = re.compile(r"blk\.\d+\.ffn_gate_inp(_shexp)?\.weight")
_MERGED_PATTERN = re.compile(r"blk\.\d+\.ffn_gate_up(?P<stacked>_exps)?(_shexp)?\.(?P<parameter>weight|bias|scale)")


def map_experts(
    tensor: StoredTensor, shape: tuple[int, ...], transform: Callable[[NDArray[Any]], NDArray[Any]]
) -> StoredTensor:
    """Return a tensor of `shape` that applies `transform` to each range of experts as it is read.

    `transform` gets one element for each value of a float tensor, and one for each byte of a quantized tensor.
    """
    dtype = f"u{tensor.type.block_bytes}" if tensor.type.block_size == 1 else "u1"

    def read_range(start: int, stop: int) -> ByteArray:
        return np.ascontiguousarray(transform(tensor.read(start, stop).view(dtype))).view(np.uint8)

    return StoredTensor(tensor.type, shape, read_range)


def stack_tensors(tensors: Sequence[StoredTensor]) -> StoredTensor:
    """Return `tensors`, which have one type and shape, joined along a new first axis."""

    def read_range(start: int, stop: int) -> ByteArray:
        parts = [tensor.read() for tensor in tensors[start:stop]]
        return parts[0][None] if len(parts) == 1 else np.stack(parts)

    return StoredTensor(tensors[0].type, (len(tensors), *tensors[0].shape), read_range)


def flatten_experts(tensor: StoredTensor, row_count: int) -> StoredTensor:
    """Return stacked matrices as one matrix, each zero-padded to `row_count` rows. Read only whole experts of it."""
    padding = [(0, 0), (0, row_count - tensor.shape[1]), (0, 0)]

    def read_range(start: int, stop: int) -> ByteArray:
        experts = tensor.read(start // row_count, stop // row_count)
        return (np.pad(experts, padding) if row_count > tensor.shape[1] else experts).reshape(stop - start, -1)

    return StoredTensor(tensor.type, (tensor.shape[0] * row_count, tensor.shape[2]), read_range)


def split_gate_up(
    name: str, tensor: StoredTensor, build_error: ErrorBuilder, is_interleaved: bool = False
) -> dict[str, StoredTensor]:
    """Return the gate and up tensors of a merged `ffn_gate_up` tensor, or else `{name: tensor}`.

    Gate has the first half of the rows, or the even ones if `is_interleaved`.
    """
    if not (match := _MERGED_PATTERN.fullmatch(name)):
        return {name: tensor}
    names = [name.replace("_gate_up", projection) for projection in ("_gate", "_up")]
    row_axis = int(bool(match["stacked"]))
    if match["parameter"] == "scale" and tensor.shape[row_axis:] in ((), (1,)):  # one scale for all rows
        return dict.fromkeys(names, tensor)
    is_blocked = tensor.type.block_size > 1 and len(tensor.shape) == row_axis + 1
    if len(tensor.shape) <= row_axis or tensor.shape[row_axis] % 2 or is_blocked:
        raise build_error(f"{name} has shape {tensor.shape}, which does not split into gate and up rows")
    half = tensor.shape[row_axis] // 2
    if not row_axis:
        return dict(zip(names, (tensor.slice_rows(0, half), tensor.slice_rows(half, 2 * half)), strict=True))

    def select_rows(rows: slice) -> StoredTensor:
        return map_experts(tensor, (tensor.shape[0], half, *tensor.shape[2:]), lambda experts: experts[:, rows])

    row_slices = (slice(0, None, 2), slice(1, None, 2)) if is_interleaved else (slice(half), slice(half, None))
    return dict(zip(names, map(select_rows, row_slices), strict=True))


def normalize_expert_tensors(checkpoint: Checkpoint) -> Checkpoint:
    """Return `checkpoint` with gate and up split, and with the shared expert's gate as a matrix of one row."""
    normalized: dict[str, StoredTensor] = {}
    for name, tensor in checkpoint.tensors.items():
        if name.endswith(".ffn_gate_inp_shexp.weight") and len(tensor.shape) == 1:
            tensor = stack_tensors([tensor])
        for part_name, part in split_gate_up(name, tensor, checkpoint.build_error).items():
            if normalized.setdefault(part_name, part) is not part:
                raise checkpoint.build_error(f"tensor {part_name} is stored both separately and merged")
    return replace(checkpoint, tensors=normalized)
