"""Kernels that move data: a plain copy, row gather and scatter-add."""

import math

from ropewalk.backends.compiler.ir_builder import Pointer, Value, Variable, clamp_index, emit_if, i32, i64, select
from ropewalk.backends.cuda import ptx
from ropewalk.backends.cuda.kernel_call import Block, CallContext, KernelCall
from ropewalk.backends.graph import Node
from ropewalk.integer_math import ceil_div

_VECTOR_BYTES = 16


def build_copy_call(target: Node, source: Node, nbytes: int) -> KernelCall:
    """Both addresses and `nbytes` must be multiples of 16."""
    vector_count = nbytes // _VECTOR_BYTES
    arguments = {"target": target, "source": source, "vector_count": vector_count}
    return KernelCall(copy_vectors, ceil_div(vector_count, ptx.BLOCK_THREADS), (), arguments)


def copy_vectors(block: Block, *, target: Pointer, source: Pointer, vector_count: Value) -> None:
    index = block.get_global_thread()
    with emit_if(index < vector_count):
        offset = index.to(i64) * _VECTOR_BYTES
        ptx.store_words(target + offset, ptx.load_words(source + offset, 4))


def _normalize_index(index: Value, row_count: Value) -> Value:
    """Count a negative `index` from the end, and clamp the result to a valid row."""
    return clamp_index(select(index < 0, index + row_count, index), row_count.to(i64))


def build_indexing_calls(node: Node, context: CallContext) -> list[KernelCall]:
    """For `take` and `scatter_add`. Each thread writes one element."""
    source, indices = node.inputs
    row_size = math.prod(node.shape[1:])
    arguments = {"source": source, "indices": indices, "out": node, "sizes": (node.shape[0], source.shape[0], row_size)}
    block_count = ceil_div(context.get_bound(node.shape[0]) * row_size, ptx.BLOCK_THREADS)
    return [KernelCall(scatter_add_rows if node.op.name == "scatter_add" else gather_rows, block_count, (), arguments)]


def gather_rows(block: Block, *, source: Pointer, indices: Pointer, out: Pointer, sizes: tuple[Value, ...]) -> None:
    """Set `out[i] = source[indices[i]]`."""
    out_row_count, source_row_count, row_size = sizes
    element = block.get_global_thread()
    with emit_if(element // row_size < out_row_count):
        row = _normalize_index(indices[element // row_size], source_row_count)
        out[element] = (source + row * row_size.to(i64))[element % row_size]


def scatter_add_rows(
    block: Block, *, source: Pointer, indices: Pointer, out: Pointer, sizes: tuple[Value, ...]
) -> None:
    """Sum each `source[i]` into `out[indices[i]]`, in order of i."""
    out_row_count, source_row_count, row_size = sizes
    element = block.get_global_thread()
    row = element // row_size
    with emit_if(row < out_row_count):
        total = Variable(out.element(0))
        for index in ptx.emit_range(0, source_row_count):
            with emit_if(_normalize_index(indices[index], out_row_count).to(i32).equals(row)):
                total.value += (source + index.to(i64) * row_size.to(i64))[element % row_size]
        out[element] = total.value
