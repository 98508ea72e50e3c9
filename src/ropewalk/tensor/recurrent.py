"""Ops that carry state along a sequence: the causal depthwise convolution and the gated delta rule.

Each takes a `state`. In inference it is a `RecurrentState`, which the op reads and updates. In training it is the
int32 position of each token in a pack of complete sequences, and the op is differentiable.
"""

from functools import reduce
from operator import add
from typing import NamedTuple

from ropewalk.backends.interface import INDEX_DTYPE
from ropewalk.backends.recurrent_state import SequenceField, get_convolution_state_size, get_delta_rule_state_size
from ropewalk.errors import InputError
from ropewalk.tensor.arithmetic import where
from ropewalk.tensor.core import Array, Op, format_type, promote_operands, require_static_shape
from ropewalk.tensor.views import concatenate, reshape, split, zeros

__all__ = [
    "RecurrentState",
    "apply_delta_rule",
    "convolve_causal",
    "get_convolution_state_size",
    "get_delta_rule_state_size",
]

_CACHED_CONVOLUTION = Op("cached_convolution")
_CACHED_DELTA_RULE = Op("cached_delta_rule")
_DELTA_RULE = Op("delta_rule")
_DELTA_RULE_GRADIENT = Op("delta_rule_gradient")  # for each token and value head: dq, dk, dv, ddecay and dbeta


class RecurrentState(NamedTuple):
    """One op's region of the state slots, and how a step's sequences use the slots."""

    slots: Array  # back-end storage
    offset: int  # of the region within a slot, in floats
    sequences: Array  # int32 [sequence_count, len(SequenceField)]
    snapshot_slots: Array  # int32 [token_count]: the slot that receives a copy of the state after each token, or -1


def _validate_positions(positions: Array, x: Array) -> None:
    require_static_shape("A recurrent op without a RecurrentState", x)
    if positions.dtype != INDEX_DTYPE or positions.shape != x.shape[:1]:
        raise InputError(f"state must have an int32 position for each row of {format_type(x)}.")


def _get_state_inputs(state: RecurrentState, float_count: int, x: Array) -> list[Array]:
    """Return the inputs that locate a region of `float_count` floats. Raises InputError if `state` does not fit."""
    if (
        not 0 <= state.offset <= state.slots.data.float_count - float_count
        or state.sequences.shape[1:] != (len(SequenceField),)
        or state.snapshot_slots.shape != x.shape[:1]
        or (state.sequences.dtype, state.snapshot_slots.dtype, x.dtype) != (INDEX_DTYPE, INDEX_DTYPE, state.slots.dtype)
    ):
        raise InputError(f"state does not fit {format_type(x)} and a region of {float_count} floats.")
    return [state.slots, state.sequences, state.snapshot_slots]


def convolve_causal(x: Array, weight: Array, state: RecurrentState | Array, dilation: int = 1) -> Array:
    """Return the depthwise convolution of `x` [token_count, channels] with `weight` [kernel_size, channels].

    The last row of `weight` multiplies the current token, and each earlier row a token `dilation` further back. Tokens
    before the start of a sequence are zero. Raises InputError for inconsistent arguments.
    """
    x, weight = promote_operands("convolve_causal", [x, weight])
    if x.ndim != 2 or weight.shape[1:] != x.shape[1:] or not weight.size or dilation < 1:
        raise InputError(
            "convolve_causal needs x [tokens, channels], weight [kernel_size, channels] and a positive dilation, "
            f"not {format_type(x)}, {format_type(weight)} and {dilation}."
        )
    kernel_size, channel_count = weight.shape
    if isinstance(state, RecurrentState):
        inputs = _get_state_inputs(state, get_convolution_state_size(channel_count, kernel_size, dilation), x)
        return _CACHED_CONVOLUTION.make_node(
            [*inputs, x, weight], x.shape, x.dtype, offset=state.offset, dilation=dilation
        )
    _validate_positions(state, x)
    history_length = (kernel_size - 1) * dilation
    padded = concatenate([zeros((history_length, channel_count), x.dtype), x])
    positions = reshape(state, (len(x), 1))
    terms = (
        where(positions >= history_length - start, padded[start : start + len(x)], 0) * weight[tap]
        for tap, start in enumerate(range(0, history_length + 1, dilation))
    )
    return reduce(add, terms)


def apply_delta_rule(
    q: Array, k: Array, v: Array, decay: Array, beta: Array, state: RecurrentState | Array, grouped: bool = False
) -> Array:
    """Return the gated delta rule's output, in the shape of `v`. Raises InputError for inconsistent arguments.

    Each value head has a matrix S [key_size, value_size]. For each token: S = decay * S, then
    S += outer(k, beta * (v - k @ S)), and the output is q @ S.

    q, k: [token_count, key_head_count, key_size].
    v: [token_count, value_head_count, value_size]. The value head count is a multiple of the key head count.
    decay, beta: [token_count, value_head_count].
    grouped: whether consecutive value heads share a key head. Otherwise head j uses key head j % key_head_count.
    """
    q, k, v, decay, beta = operands = promote_operands("apply_delta_rule", [q, k, v, decay, beta])
    if (
        not q.ndim == v.ndim == 3
        or q.shape != k.shape
        or q.shape[0] != v.shape[0]
        or 0 in (*q.shape[1:], *v.shape[1:])
        or v.shape[1] % q.shape[1]
        or not decay.shape == beta.shape == v.shape[:2]
    ):
        shapes = ", ".join(str(operand.shape) for operand in operands)
        raise InputError(f"The shapes of q, k, v, decay and beta are incompatible: {shapes}.")
    if isinstance(state, RecurrentState):
        inputs = _get_state_inputs(state, get_delta_rule_state_size(v.shape[1], q.shape[2], v.shape[2]), v)
        return _CACHED_DELTA_RULE.make_node(
            [*inputs, *operands], v.shape, v.dtype, offset=state.offset, grouped=grouped
        )
    _validate_positions(state, v)
    decay = where(reshape(state, (len(v), 1)) > 0, decay, 0)  # clears the state at the start of each sequence
    return _DELTA_RULE.make_node([q, k, v, decay, beta], v.shape, v.dtype, grouped=grouped)


@_DELTA_RULE.register_gradient
def _differentiate_delta_rule(dy: Array, y: Array, q: Array, *others: Array, grouped: bool) -> tuple[Array, ...]:
    token_count, head_count, value_size = y.shape
    _, key_head_count, key_size = q.shape
    shape = (token_count, head_count, 2 * key_size + value_size + 2)
    gradients = _DELTA_RULE_GRADIENT.make_node([q, *others, dy], shape, y.dtype, grouped=grouped)
    dq, dk, dv, ddecay, dbeta = split(gradients, [key_size, 2 * key_size, -2, -1], axis=2)

    def sum_value_heads(gradient: Array) -> Array:
        group_size = head_count // key_head_count
        head_axes = (key_head_count, group_size) if grouped else (group_size, key_head_count)
        parts = split(reshape(gradient, (token_count, *head_axes, key_size)), group_size, axis=2 if grouped else 1)
        return reshape(reduce(add, parts), q.shape)

    return sum_value_heads(dq), sum_value_heads(dk), dv, reshape(ddecay, shape[:2]), reshape(dbeta, shape[:2])
