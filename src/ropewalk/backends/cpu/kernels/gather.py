"""Kernels that read or produce indices: row gather, scatter-add, top-k selection and weight row lookup."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from ropewalk.backends.compiler.ir_builder import (
    Index,
    Pointer,
    Value,
    Variable,
    clamp_index,
    emit_if,
    emit_loop,
    emit_vector_loop,
    emit_while,
    i32,
    i64,
    make_lane_mask,
    maximum,
    minimum,
    select,
)
from ropewalk.backends.cpu.kernel_call import KernelCall, WorkGrid, WorkItem, get_units_per_item
from ropewalk.backends.cpu.simd import Target
from ropewalk.backends.cpu.weight_layout import STEP_COLUMNS, Band, PanelBuffers, StepReader, WeightLayout
from ropewalk.backends.graph import Node, get_max_size

_SCATTER_ITEM_COUNT = 64  # limited because every work item reads all the indices
_LANES = 32  # elements copied or compared at once, which is also the bits in one word of a top-k mask


def _normalize_index(index: Value, row_count: Value) -> Value:
    """Count a negative `index` from the end, and clamp the result to a valid row."""
    return clamp_index(select(index < 0, index.to(i64) + row_count, index.to(i64)), row_count)


def build_gather_call(node: Node) -> KernelCall:
    source, indices = node.inputs
    row_size = math.prod(source.shape[1:])
    arguments = {"source": source, "indices": indices, "out": node, "row_size": row_size, "row_count": source.shape[0]}
    return KernelCall(
        kernel=gather_rows,
        profile_name="take",
        grid=WorkGrid(node.shape[0], units_per_item=get_units_per_item(row_size)),
        constants=(),
        arguments=arguments,
        cost=lambda index_count: (2 * index_count * row_size * node.dtype.itemsize, 0),
    )


def gather_rows(
    _: Target, item: WorkItem, *, source: Pointer, indices: Pointer, out: Pointer, row_size: Value, row_count: Value
) -> None:
    """Set `out[i] = source[indices[i]]`, where `source` has `row_count` rows."""
    for row in emit_loop(item.start, item.stop):
        source_row = source + _normalize_index(indices[row], row_count) * row_size
        for column, mask in emit_vector_loop(row_size, _LANES):
            (out + row * row_size + column).store((source_row + column).load(_LANES, mask), mask)


def build_scatter_add_call(node: Node) -> KernelCall:
    values, indices = node.inputs
    row_size = math.prod(node.shape[1:])
    rows_per_item = max(get_units_per_item(row_size), get_max_size(node.shape[0]) // _SCATTER_ITEM_COUNT)
    index_count = indices.shape[0]
    return KernelCall(
        kernel=scatter_add_rows,
        profile_name="scatter_add",
        grid=WorkGrid(node.shape[0], units_per_item=rows_per_item),
        constants=(),
        arguments={"values": values, "indices": indices, "out": node, "row_size": row_size, "index_count": index_count},
    )


def scatter_add_rows(
    _: Target, item: WorkItem, *, values: Pointer, indices: Pointer, out: Pointer, row_size: Value, index_count: Value
) -> None:
    """Sum each `values[i]` into `out[indices[i]]`. A work item owns some rows of `out`, and adds in order of i."""
    for offset, mask in emit_vector_loop((item.stop - item.start) * row_size, _LANES):
        (out + item.start * row_size + offset).store((out.element * _LANES)(0), mask)
    for source_row in emit_loop(index_count):
        row = _normalize_index(indices[source_row], item.unit_count)
        with emit_if((row >= item.start) & (row < item.stop)):
            for column, mask in emit_vector_loop(row_size, _LANES):
                address = out + row * row_size + column
                total = address.load(_LANES, mask) + (values + source_row * row_size + column).load(_LANES, mask)
                address.store(total, mask)


class TopKSpec(NamedTuple):
    """The kernel arguments of a top-k request: for each row, k and then optionally a bitmask of allowed columns."""

    words: Any
    stride: Any  # words per row; 1 if there is no bitmask

    @staticmethod
    def from_node(node: Node) -> TopKSpec:
        return TopKSpec(words=node, stride=math.prod(node.shape[1:]))

    def load_k(self, row: Index) -> Value:
        return self.words[row * self.stride]

    def load_allowed_bits(self, row: Index, first_column: Value) -> Value:
        """Return the bitmask of the 32 columns from `first_column`."""
        has_mask = self.stride > 1
        return select(has_mask, self.words[row * self.stride + minimum(1 + first_column // 32, self.stride - 1)], -1)


def expand_bitmask(word: Value) -> Value:
    """Return the bits of `word` as a vector of 32 booleans."""
    return (word >> (i32 * 32)(range(32)) & 1).not_equals(0)


def build_top_k_call(node: Node) -> KernelCall:
    source, top_k = node.inputs
    row_count, max_k = node.shape
    arguments = {
        "source": source,
        "top_k": TopKSpec.from_node(top_k),
        "out": node,
        "row_size": source.shape[1],
        "max_k": max_k,
    }
    return KernelCall(
        kernel=select_top_k,
        profile_name="largest",
        grid=WorkGrid(row_count),
        constants=(),
        arguments=arguments,
        scratch_bytes=(max_k + 1) * source.dtype.itemsize,
    )


def select_top_k(
    _: Target, item: WorkItem, *, source: Pointer, top_k: TopKSpec, out: Pointer, row_size: Value, max_k: Value
) -> None:
    """Write the columns of one row's k largest allowed values in descending order, padded with -1 to `max_k`.

    This is insertion into a sorted list. One comparison rejects nearly every vector of the row.
    """
    row = source + item.start * row_size
    top_columns = out + item.start * max_k
    top_values = item.scratch.cast(source.element)
    k = top_k.load_k(item.start).to(i64)
    inserted_count = Variable(0)
    for index in emit_loop(max_k):
        top_columns[index] = -1
    with emit_if((k > 0) & (k <= max_k)):
        top_values[k - 1] = -math.inf
        for first, mask in emit_vector_loop(row_size, _LANES):
            with emit_if(~((row + first).load(_LANES, mask) <= top_values[k - 1]).all()):
                allowed = top_k.load_allowed_bits(item.start, first)
                for column in emit_loop(first, select(allowed.equals(0), first, minimum(first + _LANES, row_size))):
                    value = minimum(row[column], math.inf)  # A NaN becomes infinity.
                    with emit_if((value > top_values[k - 1]) & (allowed >> (column - first).to(i32) & 1).not_equals(0)):
                        _insert_sorted(top_values, top_columns, minimum(inserted_count.value, k - 1), value, column)
                        inserted_count.value += 1


def _insert_sorted(values: Pointer, columns: Pointer, last_index: Value, value: Value, column: Value) -> None:
    """Insert `value` and its `column` in descending order, overwriting the entry at `last_index`."""
    index = Variable(last_index)
    with emit_while(lambda: (index.value > 0) & (value > values[maximum(index.value - 1, 0)])):
        values[index.value], columns[index.value] = values[index.value - 1], columns[index.value - 1]
        index.value -= 1
    values[index.value], columns[index.value] = value, column.to(columns.element)


def build_lookup_call(node: Node) -> KernelCall:
    matrix, indices = node.inputs
    row_count, row_size = matrix.shape
    arguments = {
        "matrix": matrix.data.matrix,
        "indices": indices,
        "out": node,
        "row_size": row_size,
        "row_count": row_count,
    }
    return KernelCall(
        kernel=look_up_rows,
        profile_name="lookup",
        grid=WorkGrid(node.shape[0]),
        constants=(matrix.data.layout,),
        arguments=arguments,
        scratch_bytes=4 * STEP_COLUMNS * matrix.data.layout.lanes,
    )


def look_up_rows(
    target: Target,
    item: WorkItem,
    layout: WeightLayout,
    *,
    matrix: PanelBuffers,
    indices: Pointer,
    out: Pointer,
    row_size: Value,
    row_count: Value,
) -> None:
    """Decode one row of a stored matrix: decode its whole panel, as a matmul would, and keep the row's lane."""
    row = clamp_index(indices[item.start], row_count)
    decoded = item.scratch.cast(out.element)  # [column][lane]
    band = Band(layout, matrix, row // layout.band_rows)
    for step in emit_loop(matrix.steps):
        decode_column = StepReader(target, band, step, row % layout.band_rows // layout.lanes).make_column_decoder()
        for column in range(STEP_COLUMNS):
            (decoded + column * layout.lanes).store(decode_column(column))
        for index in emit_loop(STEP_COLUMNS):  # In-place compaction is safe: no source precedes its destination.
            decoded[index] = decoded[index * layout.lanes + row % layout.lanes]
        address = out + item.start * row_size + step * STEP_COLUMNS
        address.store(decoded.load(STEP_COLUMNS), make_lane_mask(row_size - step * STEP_COLUMNS, STEP_COLUMNS))
