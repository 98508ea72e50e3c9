"""Attention over key and value arrays, and its gradient. Neither materializes the score matrix."""

import math
from collections.abc import Sequence

import numpy as np

from ropewalk.backends.interface import INDEX_DTYPE
from ropewalk.errors import InputError
from ropewalk.tensor.arithmetic import abs, clip, exp, log, maximum, where
from ropewalk.tensor.core import Array, Op, Operand, array, promote_operands, require_static_shape
from ropewalk.tensor.reductions import reduce_row_sum
from ropewalk.tensor.views import broadcast_to, expand_dims, reshape, split

__all__ = ["attention"]

_LN_2 = math.log(2)

# The inputs are q, k, v, and each query's key range as starts and stops. A kernel with two results concatenates them.
_FORWARD = Op("attention_forward")  # the output, and the logsumexp of each row of scores
_QUERY_GRADIENT = Op("attention_query_gradient")
_KEY_VALUE_GRADIENT = Op("attention_key_gradient")


def validate_sinks(sinks: Operand | None, q: Array) -> list[Array]:
    """Return the optional input of an attention op: [`sinks`], or []. Raises InputError unless it has one per head."""
    if sinks is None:
        return []
    (sinks,) = promote_operands("sinks", [array(sinks)], [q.dtype])
    if sinks.shape != q.shape[-2:-1]:
        raise InputError(f"sinks must have shape {q.shape[-2:-1]}, one entry per query head, not {sinks.shape}.")
    return [sinks]


def _compute_forward(q: Array, *other_inputs: Array, scale: float) -> tuple[Array, Array]:
    """Return the output, and the base-2 logsumexp [token_count, head_count, 1]. Sinks are an optional last input."""
    kernel_inputs, sinks = other_inputs[:4], other_inputs[4:]
    results = _FORWARD.make_node([q, *kernel_inputs], (q.size + q.shape[0] * q.shape[1],), q.dtype, scale=scale)
    output, logsumexp = split(results, [q.size])
    output = reshape(output, q.shape)
    logsumexp = reshape(logsumexp, (*q.shape[:2], 1))
    if not sinks:
        return output, logsumexp
    key_score = logsumexp * _LN_2
    sink_score = expand_dims(sinks[0], -1)
    total_score = maximum(key_score, sink_score) + log(1 + exp(-abs(key_score - sink_score)))
    return output * exp(key_score - total_score), total_score / _LN_2


_ATTENTION = Op("attention", definition=lambda *inputs, scale: _compute_forward(*inputs, scale=scale)[0])


@_ATTENTION.register_gradient
def _differentiate_attention(
    dy: Array, y: Array, q: Array, k: Array, v: Array, starts: Array, stops: Array, *sinks: Array, scale: float
) -> tuple[Array | None, ...]:
    """A sink acts like a key whose value is 0, so the kernels need only a logsumexp that includes it."""
    _, logsumexp = _compute_forward(q, k, v, starts, stops, *sinks, scale=scale)
    delta = reduce_row_sum(dy * y)
    inputs = [q, k, v, starts, stops, dy, logsumexp, delta]
    dk, dv = _KEY_VALUE_GRADIENT.make_node(inputs, (2, *k.shape), q.dtype, scale=scale)
    sink_gradients = [-(exp(expand_dims(scores, -1) - logsumexp * _LN_2) * delta).sum((0, 2)) for scores in sinks]
    return _QUERY_GRADIENT.make_node(inputs, q.shape, q.dtype, scale=scale), dk, dv, None, None, *sink_gradients


def attention(
    q: Operand,
    k: Operand,
    v: Operand,
    *,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    spans: Sequence[tuple[int, int]] = (),
    starts: Operand | None = None,
    places: Operand | None = None,
    sinks: Operand | None = None,
) -> Array:
    """Return scaled dot-product attention, in the shape of `q`. Raises InputError for inconsistent arguments.

    q, k, v: [..., token_count, head_count, head_size]. The query head count is a multiple of the KV head count.
    scale: multiplies the scores. The default is 1 / sqrt(head_size).
    window: a query attends only to keys that are fewer than this many tokens away.
    spans: (start, stop) ranges of tokens with bidirectional attention, such as those of an image.
    starts: int32 [..., query_count], the first key that each query may attend to. It separates packed sequences.
    places: int32 [query_count], each query's index among the keys. By default the queries are the last tokens.
    sinks: [head_count], a score for each query head that joins its softmax and has no value. It is not scaled.
    """
    q, k, v = promote_operands("attention", [array(q), array(k), array(v)])
    require_static_shape("attention", q, k, v)
    if (
        not q.ndim == k.ndim >= 3
        or k.shape != v.shape
        or q.shape[:-3] != k.shape[:-3]
        or q.shape[-1] != k.shape[-1]
        or 0 in k.shape[-2:]
        or q.shape[-2] % k.shape[-2]
        or (causal and places is None and q.shape[-3] > k.shape[-3])
    ):
        raise InputError(f"The shapes of q {q.shape}, k {k.shape} and v {v.shape} are incompatible.")
    scale = q.shape[-1] ** -0.5 if scale is None else float(scale)
    if not math.isfinite(scale):
        raise InputError(f"scale must be finite, not {scale}.")
    if window is not None and (window < 1 or window % 1):
        raise InputError(f"window must be a positive integer, not {window}.")

    batch_size = math.prod(q.shape[:-3])
    query_count = q.shape[-3]
    key_count = k.shape[-3]
    query_indices = array(np.arange(key_count - query_count, key_count) if places is None else places)
    (query_indices,) = promote_operands("places", [query_indices], [INDEX_DTYPE])
    if query_indices.shape != (query_count,):
        raise InputError(f"places must have shape ({query_count},), one entry per query, not {query_indices.shape}.")
    window_size = min(window or key_count + query_count, key_count + query_count)
    key_starts = clip(query_indices + (1 - window_size), 0)
    key_stops = clip(query_indices + (1 if causal else window_size), high=key_count)
    for span_start, span_stop in spans:
        if not 0 <= span_start <= span_stop <= key_count:
            raise InputError(f"The span {(span_start, span_stop)} is not within {key_count} tokens.")
        is_in_span = (query_indices >= span_start) & (query_indices < span_stop)
        key_stops = where(is_in_span, clip(key_stops, span_stop), key_stops)
    offsets = np.arange(batch_size)[:, None] * key_count  # the kernels see the sequences concatenated
    key_starts = key_starts + offsets
    if starts is not None:
        (min_starts,) = promote_operands("starts", [array(starts)], [INDEX_DTYPE])
        min_starts = broadcast_to(clip(min_starts, high=key_count), q.shape[:-2])
        key_starts = clip(reshape(min_starts, (batch_size, query_count)) + offsets, key_starts)
    key_ranges = [reshape(bounds, batch_size * query_count) for bounds in (key_starts, key_stops + offsets)]
    flat_qkv = [reshape(operand, (batch_size * operand.shape[-3], *operand.shape[-2:])) for operand in (q, k, v)]
    inputs = [*flat_qkv, *key_ranges, *validate_sinks(sinks, q)]
    return reshape(_ATTENTION.make_node(inputs, flat_qkv[0].shape, q.dtype, scale=scale), q.shape)
