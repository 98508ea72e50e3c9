"""Attention over float32 arrays and its gradients on tensor cores, whose operands keep 11 bits of precision (TF32).

All four results have one form. A warp owns 16 rows: queries for the output and its gradient, keys for the other two.
It loops over tiles of partner rows, turns their scores into weights, and accumulates the weighted partners.
"""

import math
from collections.abc import Sequence
from enum import Enum, auto
from operator import add

import numpy as np

from ropewalk.backends.compiler.ir_builder import Pointer, Value, Variable, emit_if, f32, i64, maximum, minimum, select
from ropewalk.backends.cuda import ptx
from ropewalk.backends.cuda.kernel_call import Block, CallContext, KernelCall
from ropewalk.backends.cuda.kernels.dense_attention import (
    LN_2,
    MIN_SCORE,
    DenseOperands,
    DenseSpec,
    compute_logsumexp,
    get_dense_spec,
)
from ropewalk.backends.graph import Node
from ropewalk.integer_math import ceil_div

_TILE_ROWS = 16
_PARTNER_ROWS = 32

type Fragments = list[list[Value]]


class Result(Enum):
    OUTPUT = auto()
    QUERY_GRADIENT = auto()
    KEY_GRADIENT = auto()
    VALUE_GRADIENT = auto()


_RESULTS = {
    "attention_forward": (Result.OUTPUT,),
    "attention_query_gradient": (Result.QUERY_GRADIENT,),
    "attention_key_gradient": (Result.KEY_GRADIENT, Result.VALUE_GRADIENT),
}


def build_tiled_attention_calls(node: Node, _: CallContext) -> list[KernelCall]:
    results = _RESULTS[node.get_param("kind")]
    owns_keys = Result.KEY_GRADIENT in results
    token_count, head_count, _size = node.inputs[owns_keys].shape
    block_count = ceil_div(ceil_div(token_count, _TILE_ROWS) * head_count, ptx.BLOCK_WARPS)
    kernel = accumulate_over_queries if owns_keys else accumulate_over_keys
    arguments = {"operands": DenseOperands.from_node(node)}
    return [KernelCall(kernel, block_count, (get_dense_spec(node), result), arguments) for result in results]


def _load_quad(spec: DenseSpec, row: Pointer, lane_channel: Value, start: int, span: int) -> list[Value]:
    """Return 4 channels from `start` + `lane_channel`, which is below `span`, with 0 beyond the head size."""
    if start + span <= spec.head_size:
        vector = (row + lane_channel + start).load(4)
        return [ptx.round_to_tf32(vector[index]) for index in range(4)]
    is_valid = lane_channel + start < spec.head_size
    vector = (row + select(is_valid, lane_channel + start, 0)).load(4)
    return [select(is_valid, ptx.round_to_tf32(vector[index]), 0) for index in range(4)]


class _HeadRows:
    """One head of an array [token][head][channel]."""

    def __init__(self, spec: DenseSpec, array: Pointer, head: Value, head_count: int, token_count: Value) -> None:
        self._spec = spec
        self._start = array + head * spec.head_size
        self._stride = head_count * spec.head_size
        self._token_count = token_count

    def _get_row(self, token: Value) -> Pointer:
        return self._start + ptx.clamp_below(token, self._token_count).to(i64) * self._stride

    def _load_quad_row(self, first_token: Value) -> list[Value]:
        row = self._get_row(first_token + ptx.get_lane() // 4)
        starts = range(0, self._spec.head_size, 16)
        return [word for start in starts for word in _load_quad(self._spec, row, ptx.get_lane() % 4 * 4, start, 16)]

    def load_tile(self, first_token: Value) -> Fragments:
        upper, lower = (self._load_quad_row(first_token + offset) for offset in (0, 8))
        return [[upper[index], lower[index], upper[index + 1], lower[index + 1]] for index in range(0, len(upper), 2)]

    def compute_products(self, tile: Fragments, first_token: Value) -> Fragments:
        """Return `tile` @ partners.T, as a fragment for every 8 partners."""
        products = []
        for offset in range(0, _PARTNER_ROWS, 8):
            words = self._load_quad_row(first_token + offset)
            sums = [f32(0)] * 4
            for index, fragment in enumerate(tile):
                sums = ptx.mma_tf32(sums, fragment, words[2 * index : 2 * index + 2])
            products.append(sums)
        return products

    def accumulate_rows(self, totals: Sequence[Sequence[Variable]], weights: Fragments, first_token: Value) -> None:
        """Add `weights` @ partners. Column n of `totals[4 g + j]` is channel 32 g + 4 n + j."""
        lane = ptx.get_lane()
        for tile, fragment in enumerate(weights):
            a = [ptx.round_to_tf32(fragment[index]) for index in (0, 2, 1, 3)]
            rows = [self._get_row(first_token + lane % 4 * 2 + (8 * tile + index)) for index in (0, 1)]
            for start in range(0, self._spec.head_size, 32):
                quads = [_load_quad(self._spec, row, lane // 4 * 4, start, 32) for row in rows]
                for sums, b in zip(totals[start // 8 :], zip(*quads, strict=True), strict=False):
                    for total, value in zip(sums, ptx.mma_tf32([total.value for total in sums], a, b), strict=True):
                        total.value = value

    def store_tile(self, totals: Sequence[Sequence[Variable]], first_token: Value) -> None:
        lane = ptx.get_lane()
        for half, group, element in np.ndindex(2, len(totals) // 4, 2):
            token = first_token + lane // 4 + 8 * half
            channel = lane % 4 * 8 + (32 * group + 4 * element)
            with emit_if((token < self._token_count) & (channel < self._spec.head_size)):
                values = [sums[2 * half + element].value for sums in totals[4 * group : 4 * group + 4]]
                ptx.store_words(self._get_row(token) + channel, values)


def _make_totals(spec: DenseSpec) -> list[list[Variable]]:
    return [[Variable(f32(0)) for _ in range(4)] for _ in range(4 * ceil_div(spec.head_size, 32))]


def _scale_rows(totals: Sequence[Sequence[Variable]], half: int, factor: Value) -> None:
    for sums in totals:
        for total in sums[2 * half : 2 * half + 2]:
            total.value *= factor


def accumulate_over_keys(block: Block, spec: DenseSpec, result: Result, *, operands: DenseOperands) -> None:
    lane = ptx.get_lane()
    warp = block.get_global_warp()
    head = warp % spec.head_count
    query_count = operands.query_count
    first_query = ((query_count - 1) // _TILE_ROWS - warp // spec.head_count) * _TILE_ROWS  # the longest rows first
    with emit_if(first_query >= 0):
        keys, values = (
            _HeadRows(spec, array, head // spec.group_size, spec.kv_head_count, operands.key_count)
            for array in (operands.keys, operands.values)
        )
        query_tile = _HeadRows(spec, operands.queries, head, spec.head_count, query_count).load_tile(first_query)
        queries = [first_query + lane // 4 + offset for offset in (0, 8)]
        rows = [ptx.clamp_below(query, query_count) * spec.head_count + head for query in queries]
        starts, stops = zip(*(operands.load_key_range(row // spec.head_count) for row in rows), strict=True)
        if result is Result.QUERY_GRADIENT:
            gradients = _HeadRows(spec, operands.output_gradients, head, spec.head_count, query_count)
            gradient_tile = gradients.load_tile(first_query)
            logsumexps, deltas = ([array[row] for row in rows] for array in (operands.logsumexps, operands.deltas))
        totals = _make_totals(spec)
        max_scores, weight_sums = ([Variable(f32(value)) for _ in rows] for value in (MIN_SCORE, 0))
        start = ptx.reduce_lanes(minimum(*starts), minimum) & -_PARTNER_ROWS
        for first_key in ptx.emit_range(start, ptx.reduce_lanes(maximum(*stops), maximum), _PARTNER_ROWS):
            weights = keys.compute_products(query_tile, first_key)
            for tile, index in np.ndindex(len(weights), 4):
                key = first_key + lane % 4 * 2 + (8 * tile + index % 2)
                is_visible = (key >= starts[index // 2]) & (key < stops[index // 2])
                weights[tile][index] = select(is_visible, weights[tile][index] * (spec.scale / LN_2), -math.inf)
            if result is Result.OUTPUT:
                for half in range(2):
                    _scale_rows(totals, half, _update_softmax(weights, half, max_scores[half], weight_sums[half]))
                values.accumulate_rows(totals, weights, first_key)
            else:
                products = values.compute_products(gradient_tile, first_key)
                for tile, index in np.ndindex(len(weights), 4):
                    weight = ptx.exp2_approximate(weights[tile][index] - logsumexps[index // 2])
                    weights[tile][index] = weight * (products[tile][index] - deltas[index // 2]) * spec.scale
                keys.accumulate_rows(totals, weights, first_key)
        for half in range(2 * (result is Result.OUTPUT)):
            weight_sum = ptx.reduce_lanes(weight_sums[half].value, add, 4)
            _scale_rows(totals, half, select(weight_sum.equals(0), 0, 1 / weight_sum))
            with emit_if((lane % 4).equals(0) & (queries[half] < query_count)):
                out = operands.out + query_count.to(i64) * (spec.head_count * spec.head_size)
                out[rows[half]] = compute_logsumexp(max_scores[half].value, weight_sum)
        _HeadRows(spec, operands.out, head, spec.head_count, query_count).store_tile(totals, first_query)


def _update_softmax(scores: Fragments, half: int, max_score: Variable, weight_sum: Variable) -> Value:
    """Replace the scores of one row by weights, and return the factor for the row's earlier sums."""
    indices = [(tile, 2 * half + element) for tile, element in np.ndindex(len(scores), 2)]
    new_max = max_score.value
    for tile, index in indices:
        new_max = ptx.find_maximum(scores[tile][index], new_max)
    new_max = ptx.reduce_lanes(new_max, ptx.find_maximum, 4)
    factor = ptx.exp2_approximate(max_score.value - new_max)
    max_score.value = new_max
    weight_sum.value *= factor
    for tile, index in indices:
        scores[tile][index] = ptx.exp2_approximate(scores[tile][index] - new_max)
        weight_sum.value += scores[tile][index]
    return factor


def accumulate_over_queries(block: Block, spec: DenseSpec, result: Result, *, operands: DenseOperands) -> None:
    lane = ptx.get_lane()
    warp = block.get_global_warp()
    kv_head = warp % spec.kv_head_count
    first_key = warp // spec.kv_head_count * _TILE_ROWS
    query_count = operands.query_count

    def get_key_rows(array: Pointer) -> _HeadRows:
        return _HeadRows(spec, array, kv_head, spec.kv_head_count, operands.key_count)

    with emit_if(first_key < operands.key_count):
        key_tile, value_tile = (get_key_rows(array).load_tile(first_key) for array in (operands.keys, operands.values))
        totals = _make_totals(spec)
        for first_query in ptx.emit_range(0, query_count, _PARTNER_ROWS):
            start, stop = operands.load_key_range(ptx.clamp_below(first_query + lane, query_count))
            stop = select(first_query + lane < query_count, stop, 0)
            with emit_if(ptx.collect_votes((start < first_key + _TILE_ROWS) & (stop > first_key)).not_equals(0)):
                for head in ptx.emit_range(kv_head * spec.group_size, (kv_head + 1) * spec.group_size):
                    queries, gradients = (
                        _HeadRows(spec, array, head, spec.head_count, query_count)
                        for array in (operands.queries, operands.output_gradients)
                    )
                    row = ptx.clamp_below(first_query + lane, query_count) * spec.head_count + head
                    lane_values = (start, stop, operands.logsumexps[row], operands.deltas[row])
                    weights = queries.compute_products(key_tile, first_query)
                    is_key_gradient = result is Result.KEY_GRADIENT
                    products = gradients.compute_products(value_tile, first_query) if is_key_gradient else []
                    for tile, element in np.ndindex(len(weights), 2):
                        source_lane = lane % 4 * 2 + (8 * tile + element)
                        low, high, logsumexp, delta = (ptx.shuffle(value, source_lane, "idx") for value in lane_values)
                        for index in (element, element + 2):
                            key = first_key + lane // 4 + index // 2 * 8
                            weight = ptx.exp2_approximate(weights[tile][index] * (spec.scale / LN_2) - logsumexp)
                            weight = weight * (products[tile][index] - delta) * spec.scale if products else weight
                            weights[tile][index] = select((key >= low) & (key < high), weight, 0)
                    (queries if is_key_gradient else gradients).accumulate_rows(totals, weights, first_query)
        offset = operands.key_count.to(i64) * (spec.kv_head_count * spec.head_size * (result is Result.VALUE_GRADIENT))
        get_key_rows(operands.out + offset).store_tile(totals, first_key)
