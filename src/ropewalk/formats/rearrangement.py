"""Lazy permutations and splits of a matrix's rows and columns, for layouts that differ between file formats."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ropewalk.formats.checkpoint import ByteArray, StoredTensor
from ropewalk.formats.quant_types import F32

type IndexArray = NDArray[np.intp]
type ErrorBuilder = Callable[[str], Exception]


class Rearrangement(NamedTuple):
    """How the tensors of one module become those of one or more others. It also applies to a LoRA's factors."""

    rows: Mapping[str, IndexArray] = {}  # for each resulting module, the source rows. Together they are a permutation
    columns: IndexArray | None = None  # the source column of each resulting column


def rearrange_rows(
    name: str, tensor: StoredTensor, rearrangements: Mapping[str, Rearrangement], build_error: ErrorBuilder
) -> dict[str, StoredTensor]:
    """Return the tensors that the rows of `tensor` become, by name. `rearrangements` is keyed by module name.

    Raise `build_error(problem)` if it has the wrong number of rows.
    """
    module = get_module_name(name)
    if module not in rearrangements or not (parts := rearrangements[module].rows):
        return {name: tensor}
    names = [name.replace(f".{module}", f".{part}", 1) for part in parts]
    if name.endswith(".scale") and tensor.shape == (1,):
        return dict.fromkeys(names, tensor)
    row_count = sum(map(len, parts.values()))
    if tensor.shape[0] != row_count:
        raise build_error(f"{name} has shape {tensor.shape}, but the metadata implies {row_count} rows")
    return {part_name: select_rows(tensor, rows) for part_name, rows in zip(names, parts.values(), strict=True)}


def rearrange_columns(
    name: str, tensor: StoredTensor, rearrangements: Mapping[str, Rearrangement], build_error: ErrorBuilder
) -> StoredTensor:
    """Return the matrix `tensor` with its columns permuted. Raise `build_error(problem)` if their number is wrong."""
    columns = rearrangements.get(get_module_name(name), Rearrangement()).columns
    if columns is None or len(tensor.shape) != 2:
        return tensor
    if tensor.shape[1] != len(columns):
        raise build_error(f"{name} has shape {tensor.shape}, but the metadata implies {len(columns)} columns")
    return _permute_columns(tensor, columns)


def rearrange_tensors(
    tensors: Mapping[str, StoredTensor], rearrangements: Mapping[str, Rearrangement], build_error: ErrorBuilder
) -> dict[str, StoredTensor]:
    """Apply `rearrangements` to all of `tensors`. Raise `build_error(problem)` if two get the same name."""
    rearranged: dict[str, StoredTensor] = {}
    for name, tensor in tensors.items():
        permuted = rearrange_columns(name, tensor, rearrangements, build_error)
        for part_name, part in rearrange_rows(name, permuted, rearrangements, build_error).items():
            if rearranged.setdefault(part_name, part) is not part:
                raise build_error(f"tensor {part_name} is stored both separately and merged")
    return rearranged


def split_rows(**row_counts: int) -> Rearrangement:
    """Return the rearrangement of a matrix that consists of the given modules' rows, in order."""
    stops = accumulate(row_counts.values())
    return Rearrangement(
        {name: np.arange(stop - count, stop) for (name, count), stop in zip(row_counts.items(), stops, strict=True)}
    )


def get_module_name(tensor_name: str) -> str:
    """Return `ssm_out` for `blk.3.ssm_out.weight`, and "" for a tensor outside the text model's layers."""
    match tensor_name.split("."):
        case ["blk", _, module] | ["blk", _, module, _]:
            return module
    return ""


def select_rows(tensor: StoredTensor, rows: IndexArray) -> StoredTensor:
    """Return `tensor[rows]`. A vector becomes F32."""
    shape = (len(rows), *tensor.shape[1:])
    if len(shape) == 1:
        return StoredTensor.from_float32_factory(shape, lambda: tensor.decode()[rows])

    def read_range(start: int, stop: int) -> ByteArray:
        runs = np.split(rows[start:stop], np.flatnonzero(np.diff(rows[start:stop]) != 1) + 1)
        return _join_chunks([tensor.read(int(run[0]), int(run[-1]) + 1) for run in runs if len(run)], tensor)

    return StoredTensor(tensor.type, shape, read_range)


def concatenate_rows(tensors: Sequence[StoredTensor]) -> StoredTensor:
    """Return the rows of all `tensors`, which are matrices of one type and column count."""
    starts = np.array([0, *accumulate(tensor.shape[0] for tensor in tensors)])

    def read_range(start: int, stop: int) -> ByteArray:
        indices = range(starts.searchsorted(start, "right") - 1, starts.searchsorted(stop))
        bounds = ((max(0, start - int(starts[index])), stop - int(starts[index])) for index in indices)
        return _join_chunks(
            [tensors[index].read(*rows) for index, rows in zip(indices, bounds, strict=True)], tensors[0]
        )

    return StoredTensor(tensors[0].type, (int(starts[-1]), *tensors[0].shape[1:]), read_range)


def _join_chunks(chunks: list[ByteArray], tensor: StoredTensor) -> ByteArray:
    return chunks[0] if len(chunks) == 1 else np.concatenate(chunks or [tensor.read(0, 0)])


def _permute_columns(tensor: StoredTensor, columns: IndexArray) -> StoredTensor:
    """The result keeps its type if the permutation moves entire blocks, and is otherwise F32."""
    block_size = tensor.type.block_size
    blocks = columns[::block_size] // block_size
    if not np.array_equal(columns, (blocks[:, None] * block_size + np.arange(block_size)).ravel()):
        decoded = StoredTensor(F32, tensor.shape, lambda start, stop: tensor.decode(start, stop).view(np.uint8))
        return _permute_columns(decoded, columns)

    def read_range(start: int, stop: int) -> ByteArray:
        return tensor.read(start, stop).view(f"V{tensor.type.block_bytes}").take(blocks, axis=1).view(np.uint8)

    return StoredTensor(tensor.type, tensor.shape, read_range)
