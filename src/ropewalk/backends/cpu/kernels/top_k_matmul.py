"""A matmul of which only the k largest outputs are needed, computed without reading most weights' fine (low) bits.

Decoding is bound by memory bandwidth, and the output matrix can be most of a small model. So each strip of 32 rows
first gets upper bounds from its high bits alone, and is multiplied exactly only if it could still hold one of the top k
outputs. Such a strip is a *survivor*. The others are *pruned*: they keep their bounds, which are below the top k. Which
strips are pruned depends on thread timing; the top k outputs do not.

The threads share a *bounds* record for each token. It holds the largest exact output so far in each bucket of rows, and
a threshold that at least k of those reach. Threads update it without locks: a lost update only lowers the threshold.
"""

import math
from dataclasses import replace
from enum import IntEnum
from functools import reduce
from operator import add

import numpy as np

from ropewalk.backends.compiler.fused_expression import ExpressionOperands, FusedExpression
from ropewalk.backends.compiler.ir_builder import (
    Pointer,
    Value,
    Variable,
    boolean,
    emit_if,
    emit_if_else,
    emit_loop,
    emit_while,
    f32,
    i32,
    i64,
    make_lane_mask,
    maximum,
    minimum,
    select,
    u8,
)
from ropewalk.backends.cpu.kernel_call import KernelCall, WorkGrid, WorkItem
from ropewalk.backends.cpu.kernels.gather import TopKSpec, expand_bitmask
from ropewalk.backends.cpu.kernels.quantized_matmul import (
    MatmulInputs,
    Microkernel,
    build_quantized_matmul_call,
    emit_epilogue,
    get_strip_result,
    multiply_strip,
)
from ropewalk.backends.cpu.simd import Target
from ropewalk.backends.cpu.weight_layout import STRIP_ROWS
from ropewalk.backends.graph import Node, Op
from ropewalk.formats.quant_types import Q8_0, ElementType

_BUCKET_COUNT = 256  # A row's bucket is its index modulo this.
_MAX_TOKENS = 16  # With more tokens, too many strips survive for at least one of them.
# Once one strip in this many has survived, the rest get only the exact pass. That pass costs less per token in a batch.
_SINGLE_TOKEN_SURVIVOR_RATIO = 3
_BATCH_SURVIVOR_RATIO = 6
_BACKOFF_RUNS = 100  # runs of several tokens that are not pruned, after one in which too many strips survived


class BoundsField(IntEnum):
    """Offsets in a token's bounds record, in 32-bit words."""

    ENABLED = 0  # used only in the first record
    THRESHOLD = 1
    SURVIVOR_COUNT = 16  # used only in the first record
    BUCKET_MAXIMA = 32


_RECORD_WORDS = BoundsField.BUCKET_MAXIMA + _BUCKET_COUNT
_INIT_BOUNDS = Op("init_top_k_bounds")
_BACKOFF_COUNTER = Op("backoff_counter")


def get_fine_bits(element_type: ElementType) -> int:
    """Return how many low bits of `element_type` the bounding pass can skip.

    Fewer than six high bits give loose bounds: with five, 12% to 68% of a real model's strips survive for k = 40.
    """
    return 2 if element_type is Q8_0 else 0


def build_top_k_bounds(top_k: Node) -> Node:
    """Return the node of the initialized bounds records for `top_k`, which becomes the matmul's last input."""
    backoff = Node(_BACKOFF_COUNTER, (), (1,), np.dtype(np.int32), data=np.zeros(1, np.int32))  # persists across runs
    return Node(_INIT_BOUNDS, (top_k, backoff), (_MAX_TOKENS * _RECORD_WORDS,), np.dtype(np.float32))


def build_init_bounds_call(node: Node) -> KernelCall:
    top_k, backoff = node.inputs
    arguments = {"bounds": node, "top_k": TopKSpec.from_node(top_k), "token_count": top_k.shape[0], "backoff": backoff}
    return KernelCall(
        kernel=init_top_k_bounds, profile_name="open_sieve", grid=WorkGrid(1), constants=(), arguments=arguments
    )


def init_top_k_bounds(*_: object, bounds: Pointer, top_k: TopKSpec, token_count: Value, backoff: Pointer) -> None:
    """Reset the bounds records, and decide whether this run prunes."""
    words = bounds.cast(i32)
    words[BoundsField.ENABLED] = (token_count <= _MAX_TOKENS).to(i32)
    words[BoundsField.SURVIVOR_COUNT] = 0
    with emit_if((token_count > 1) & (backoff[0] > 0)):
        remaining_runs = backoff[0] - 1
        words[BoundsField.ENABLED] = 0
        backoff[0] = remaining_runs
    for token in emit_loop(minimum(token_count, _MAX_TOKENS)):
        with emit_if((top_k.load_k(token) <= 0) | (top_k.load_k(token) > _BUCKET_COUNT // 2)):
            words[BoundsField.ENABLED] = 0
        bounds[token * _RECORD_WORDS + BoundsField.THRESHOLD] = -math.inf
        for bucket in emit_loop(0, _BUCKET_COUNT, STRIP_ROWS):
            (bounds + token * _RECORD_WORDS + BoundsField.BUCKET_MAXIMA + bucket).store((f32 * STRIP_ROWS)(-math.inf))


def has_top_k_bounds(expression: FusedExpression) -> bool:
    """Return whether `expression` is the epilogue of a single matmul that has bounds records."""
    return len(expression.kernel_values) == 1 and expression.kernel_values[0].inputs[-1].op is _INIT_BOUNDS


def build_top_k_matmul_call(expression: FusedExpression) -> KernelCall:
    call = build_quantized_matmul_call(expression)
    bounds = expression.kernel_values[0].inputs[-1]
    top_k, backoff = bounds.inputs
    arguments = call.arguments | {"bounds": bounds, "top_k": TopKSpec.from_node(top_k), "backoff": backoff}
    return replace(call, kernel=compute_top_k_matmul, profile_name="screened_product", arguments=arguments)


def compute_top_k_matmul(
    target: Target,
    item: WorkItem,
    microkernels: tuple[Microkernel],
    expression: FusedExpression,
    *,
    inputs: tuple[MatmulInputs],
    operands: ExpressionOperands,
    output_size: Value,
    bounds: Pointer,
    top_k: TopKSpec,
    backoff: Pointer,
) -> None:
    """Compute one strip like `compute_quantized_matmul`, but leave upper bounds for the tokens that prune it."""
    words = bounds.cast(i32)
    token_count = item.stop - item.start
    first_row = item.part_index * STRIP_ROWS
    survivor_ratio = select(token_count.equals(1), _SINGLE_TOKEN_SURVIVOR_RATIO, _BATCH_SURVIVOR_RATIO)
    is_pruning = (words[BoundsField.ENABLED] > 0) & (
        words[BoundsField.SURVIVOR_COUNT].to(i64) * STRIP_ROWS * survivor_ratio < output_size * token_count
    )
    with emit_if((words[BoundsField.ENABLED] > 0) & ~is_pruning & (token_count > 1)):
        words[BoundsField.ENABLED] = 0
        backoff[0] = _BACKOFF_RUNS
    with emit_if(is_pruning):
        for is_masked in emit_if_else(token_count.equals(1) & top_k.load_allowed_bits(0, first_row).equals(0)):
            if is_masked:
                get_strip_result(item, 0).store((f32 * STRIP_ROWS)(-math.inf))
            else:
                multiply_strip(target, item, [replace(microkernels[0], with_fine_bits=False)], inputs)
    tokens_per_pass = select(is_pruning, 1, token_count)
    for token in emit_loop(item.start, item.stop, tokens_per_pass):
        result = get_strip_result(item, 0, token - item.start)
        record = bounds + token * _RECORD_WORDS
        allowed = expand_bitmask(top_k.load_allowed_bits(token, first_row))
        needs_exact = Variable(~is_pruning)
        with emit_if(is_pruning):  # A NaN is not below the threshold, so it survives.
            needs_exact.value = ~((result.load(STRIP_ROWS) < record[BoundsField.THRESHOLD]) | ~allowed).all()
        with emit_if(needs_exact.value):
            exact_item = replace(item, start=token, stop=token + tokens_per_pass, scratch=result.cast(u8))
            multiply_strip(target, exact_item, microkernels, inputs)
        with emit_if(needs_exact.value & is_pruning):
            words[BoundsField.SURVIVOR_COUNT] += 1
            is_candidate = allowed & make_lane_mask(output_size - first_row, STRIP_ROWS)
            exact = select(is_candidate, result.load(STRIP_ROWS), -math.inf)
            with emit_if(exact.max() > record[BoundsField.THRESHOLD]):
                maxima = record + BoundsField.BUCKET_MAXIMA + first_row % _BUCKET_COUNT
                maxima.store(maximum(exact, maxima.load(STRIP_ROWS)))
                _raise_threshold(record, top_k.load_k(token))
    emit_epilogue(target, item, expression, operands, output_size)


def _raise_threshold(record: Pointer, k: Value) -> None:
    """Raise the threshold to the next larger bucket maximum, repeatedly, while at least `k` maxima exceed it."""
    threshold = Variable(record[BoundsField.THRESHOLD])
    can_raise = Variable(boolean(True))
    with emit_while(lambda: can_raise.value):
        buckets = range(0, _BUCKET_COUNT, STRIP_ROWS)
        vectors = [(record + BoundsField.BUCKET_MAXIMA + bucket).load(STRIP_ROWS) for bucket in buckets]
        can_raise.value = reduce(add, [(maxima > threshold.value).to(i32) for maxima in vectors]).sum() >= k
        candidates = [select(maxima > threshold.value, maxima, math.inf) for maxima in vectors]
        next_threshold = reduce(minimum, candidates).reduce_lanes(minimum)
        threshold.value = select(can_raise.value, next_threshold, threshold.value)
    record[BoundsField.THRESHOLD] = maximum(threshold.value, record[BoundsField.THRESHOLD])
