"""Attention over arrays and its gradients, in the arrays' own precision: a warp takes one row at a time.

Scores are scaled by log2(e), and the saved logsumexp is in base 2.
"""

import math
from collections.abc import Iterator, Sequence
from operator import add
from typing import Any, NamedTuple

from ropewalk.backends.compiler.ir_builder import (
    Pointer,
    Value,
    Variable,
    boolean,
    emit_if,
    i64,
    maximum,
    minimum,
    select,
)
from ropewalk.backends.cuda import ptx
from ropewalk.backends.cuda.kernel_call import Block, CallContext, KernelCall
from ropewalk.backends.graph import Node
from ropewalk.integer_math import ceil_div

MIN_SCORE = -3e38  # the maximum of no scores. It is finite, so that its difference from itself is 0
LN_2 = math.log(2)


class DenseSpec(NamedTuple):
    head_size: int
    head_count: int
    group_size: int
    scale: float

    @property
    def kv_head_count(self) -> int:
        return self.head_count // self.group_size


class DenseOperands(NamedTuple):
    """`output_gradients`, `logsumexps` and `deltas` are given only for a gradient."""

    out: Any
    query_count: Any
    key_count: Any
    queries: Any
    keys: Any
    values: Any
    starts: Any
    stops: Any
    output_gradients: Any = 0
    logsumexps: Any = 0
    deltas: Any = 0
    masks: Any = ()  # optionally a boolean array, and its strides by query and by key

    @staticmethod
    def from_node(node: Node) -> "DenseOperands":
        counts = (node.inputs[0].shape[0], node.inputs[1].shape[0])
        if not node.op.name.startswith("masked_"):
            return DenseOperands(node, *counts, *node.inputs)
        *inputs, mask = node.inputs
        strides = (mask.shape[1], 1) if node.op.name.endswith("key_gradient") else (1, mask.shape[1])
        return DenseOperands(node, *counts, *inputs)._replace(masks=((mask, *strides),))

    def emit_visible_keys(self, query: Value) -> Iterator[Value]:
        for key in ptx.emit_range(*self.load_key_range(query)):
            with emit_if(self.is_unmasked(query, key)):
                yield key

    def is_unmasked(self, query: Value, key: Value) -> Value:
        for mask, query_stride, key_stride in self.masks:
            return mask[query.to(i64) * query_stride.to(i64) + key.to(i64) * key_stride.to(i64)].not_equals(0)
        return boolean(True)

    def load_key_range(self, query: Value) -> tuple[Value, Value]:
        return maximum(self.starts[query], 0), minimum(self.stops[query], self.key_count)


def get_dense_spec(node: Node) -> DenseSpec:
    _, head_count, head_size = node.inputs[0].shape
    return DenseSpec(head_size, head_count, head_count // node.inputs[1].shape[1], node.get_param("scale"))


def build_dense_attention_calls(node: Node, _: CallContext) -> list[KernelCall]:
    kernel = _KERNELS[node.op.name.removeprefix("masked_")]
    token_count, head_count, _size = node.inputs[kernel is compute_key_gradients].shape
    arguments = {"operands": DenseOperands.from_node(node)}
    return [KernelCall(kernel, ceil_div(token_count * head_count, ptx.BLOCK_WARPS), (get_dense_spec(node),), arguments)]


def load_channels(array: Pointer, row: Value, head_size: int) -> list[Value]:
    """Return the lane's channels of `row`, with 0 beyond `head_size`."""
    source = array + row.to(i64) * head_size
    channels = (ptx.get_lane() + start for start in range(0, head_size, ptx.WARP_THREADS))
    return [select(channel < head_size, source[ptx.clamp_below(channel, head_size)], 0) for channel in channels]


def store_channels(array: Pointer, row: Value, head_size: int, values: Sequence[Value]) -> None:
    for index, value in enumerate(values):
        channel = ptx.get_lane() + index * ptx.WARP_THREADS
        with emit_if(channel < head_size):
            (array + row.to(i64) * head_size)[channel] = value


def compute_dot(a: Sequence[Value], b: Sequence[Value]) -> Value:
    total = a[0].type(0)
    for pair in zip(a, b, strict=True):
        total = ptx.fma(*pair, total)
    return ptx.reduce_lanes(total, add)


def _exp2(x: Value) -> Value:
    return ptx.exp2_approximate(x) if x.type.bits == 32 else ptx.SCALAR_OPS.math_functions["exp"](x * LN_2)


def _accumulate(totals: Sequence[Variable], factor: Value, values: Sequence[Value]) -> None:
    for total, value in zip(totals, values, strict=True):
        total.value = ptx.fma(factor, value, total.value)


class RowSoftmax:
    """The online softmax of one query. `scale` includes log2(e)."""

    def __init__(self, query: Sequence[Value], scale: float) -> None:
        element = query[0].type
        self._query = query
        self._scale = scale
        self.max_score = Variable(element(MIN_SCORE))
        self.weight_sum = Variable(element(0))
        self.value_sums = [Variable(element(0)) for _ in query]

    def add_key(self, key: Sequence[Value], value: Sequence[Value], *, bias: Value | int = 0) -> None:
        score = (compute_dot(self._query, key) + bias) * self._scale
        new_max = maximum(score, self.max_score.value)
        old_factor = _exp2(self.max_score.value - new_max)
        totals = [self.weight_sum, *self.value_sums]
        for total in totals:
            total.value *= old_factor
        _accumulate(totals, _exp2(score - new_max), [score.type(1), *value])
        self.max_score.value = new_max


def attend_rows(block: Block, spec: DenseSpec, *, operands: DenseOperands) -> None:
    """Write the output, and after it each row's logsumexp."""
    row = block.get_global_warp()
    row_count = operands.query_count * spec.head_count
    with emit_if(row < row_count):
        softmax = RowSoftmax(load_channels(operands.queries, row, spec.head_size), spec.scale / LN_2)
        for key in operands.emit_visible_keys(row // spec.head_count):
            key_row = key * spec.kv_head_count + row % spec.head_count // spec.group_size
            softmax.add_key(
                *(load_channels(array, key_row, spec.head_size) for array in (operands.keys, operands.values))
            )
        weight_sum = softmax.weight_sum.value
        factor = select(weight_sum.equals(0), 0, 1 / weight_sum)
        store_channels(operands.out, row, spec.head_size, [total.value * factor for total in softmax.value_sums])
        with emit_if(ptx.get_lane().equals(0)):
            (operands.out + row_count.to(i64) * spec.head_size)[row] = compute_logsumexp(
                softmax.max_score.value, weight_sum
            )


def compute_logsumexp(max_score: Value, weight_sum: Value) -> Value:
    """A row with no keys gets MIN_SCORE."""
    return max_score + select(weight_sum.equals(0), 0, ptx.SCALAR_OPS.math_functions["log"](weight_sum) / LN_2)


class _PairGradient(NamedTuple):
    query: list[Value]
    key: list[Value]
    output_gradient: list[Value]
    weight: Value
    score_gradient: Value


def _differentiate_pair(spec: DenseSpec, operands: DenseOperands, row: Value, key_row: Value) -> _PairGradient:
    query, output_gradient = (
        load_channels(array, row, spec.head_size) for array in (operands.queries, operands.output_gradients)
    )
    key, value = (load_channels(array, key_row, spec.head_size) for array in (operands.keys, operands.values))
    weight = _exp2(compute_dot(query, key) * (spec.scale / LN_2) - operands.logsumexps[row])
    score_gradient = weight * (compute_dot(output_gradient, value) - operands.deltas[row]) * spec.scale
    return _PairGradient(query, key, output_gradient, weight, score_gradient)


def _make_totals(spec: DenseSpec, operands: DenseOperands) -> list[Variable]:
    return [Variable(operands.out.element(0)) for _ in range(0, spec.head_size, ptx.WARP_THREADS)]


def compute_query_gradients(block: Block, spec: DenseSpec, *, operands: DenseOperands) -> None:
    row = block.get_global_warp()
    with emit_if(row < operands.query_count * spec.head_count):
        totals = _make_totals(spec, operands)
        for key in operands.emit_visible_keys(row // spec.head_count):
            pair = _differentiate_pair(
                spec, operands, row, key * spec.kv_head_count + row % spec.head_count // spec.group_size
            )
            _accumulate(totals, pair.score_gradient, pair.key)
        store_channels(operands.out, row, spec.head_size, [total.value for total in totals])


def compute_key_gradients(block: Block, spec: DenseSpec, *, operands: DenseOperands) -> None:
    """Write the gradients of the keys, and after them those of the values."""
    key_row = block.get_global_warp()
    row_count = operands.key_count * spec.kv_head_count
    with emit_if(key_row < row_count):
        key = key_row // spec.kv_head_count
        key_totals, value_totals = (_make_totals(spec, operands) for _ in range(2))
        for query in ptx.emit_range(0, operands.query_count):
            start, stop = operands.load_key_range(query)
            with emit_if((key >= start) & (key < stop) & operands.is_unmasked(query, key)):
                first_row = query * spec.head_count + key_row % spec.kv_head_count * spec.group_size
                for row in ptx.emit_range(first_row, first_row + spec.group_size):
                    pair = _differentiate_pair(spec, operands, row, key_row)
                    _accumulate(key_totals, pair.score_gradient, pair.query)
                    _accumulate(value_totals, pair.weight, pair.output_gradient)
        for row, totals in ((key_row, key_totals), (row_count + key_row, value_totals)):
            store_channels(operands.out, row, spec.head_size, [total.value for total in totals])


_KERNELS = {
    "attention_forward": attend_rows,
    "attention_query_gradient": compute_query_gradients,
    "attention_key_gradient": compute_key_gradients,
}
