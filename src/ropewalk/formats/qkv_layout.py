"""Row layouts of attention's Q, K and V tensors that differ between file formats."""

from collections.abc import Callable
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from ropewalk.formats.checkpoint import StoredTensor
from ropewalk.integer_math import ceil_div

# The projections that RoPE applies to, each with the metadata key of its head count.
ROTARY_HEAD_COUNT_KEYS = {"attn_q": "attention.head_count", "attn_k": "attention.head_count_kv"}


def split_fused_qkv(
    name: str,
    tensor: StoredTensor,
    build_error: Callable[[str], Exception],
    ratio: tuple[int, int, int] = (1, 1, 1),
) -> dict[str, StoredTensor]:
    """Split an `attn_qkv` tensor into `attn_q`, `attn_k` and `attn_v`, whose row counts are in `ratio`.

    Return the tensors by name; any other tensor is returned unchanged. Raise `build_error(problem)` if the rows do
    not divide in that ratio.
    """
    if ".attn_qkv." not in name:
        return {name: tensor}
    unit_row_count, remainder = divmod(tensor.shape[0], sum(ratio))
    if remainder or (len(tensor.shape) == 1 and unit_row_count % tensor.type.block_size):
        ratio_text = ":".join(map(str, ratio))
        raise build_error(f"{name} has shape {tensor.shape}, which cannot be split {ratio_text} into Q, K and V")
    boundaries = accumulate((unit_row_count * unit_count for unit_count in ratio), initial=0)
    return {
        name.replace(".attn_qkv.", f".attn_{projection}."): tensor.slice_rows(start, stop)
        for projection, (start, stop) in zip("qkv", pairwise(boundaries), strict=True)
    }


def interleave_rotary_pairs(tensor: StoredTensor, head_count: int) -> StoredTensor:
    """Permute rows i and i + head_size / 2 of each head, a rotary pair in transformers, to rows 2i and 2i + 1."""
    head_size = tensor.shape[0] // head_count

    def read_range(start: int, stop: int) -> NDArray[np.uint8]:
        if len(tensor.shape) == 1:  # a bias, permuted as a matrix of one column
            column = interleave_rotary_pairs(tensor.rearrange_elements((*tensor.shape, 1)), head_count)
            return column.read(start, stop).ravel()
        aligned_start = start // head_size * head_size
        rows = tensor.read(aligned_start, ceil_div(stop, head_size) * head_size)
        halves = rows.reshape(len(rows) // head_size, 2, head_size // 2, -1)  # [head, half, pair, row bytes]
        interleaved = np.ascontiguousarray(halves.swapaxes(1, 2)).reshape(rows.shape)
        return interleaved[start - aligned_start : stop - aligned_start]

    return StoredTensor(tensor.type, tensor.shape, read_range)
