"""Ops that normalize along axes: RMSNorm, LayerNorm, softmax and cross-entropy."""

import math
from collections.abc import Callable

import numpy as np

from ropewalk.backends.graph import FusionClass
from ropewalk.errors import InputError
from ropewalk.tensor.arithmetic import abs, exp, log, sqrt, where
from ropewalk.tensor.core import Array, Op, Operand, array, define_composite, normalize_axis, promote_operands
from ropewalk.tensor.indexing import check_bounds
from ropewalk.tensor.reductions import reduce_row_max, reduce_row_mean, reduce_row_sum
from ropewalk.tensor.views import arange, expand_dims, reshape, squeeze, swapaxes

__all__ = ["cross_entropy", "layer_norm", "log_softmax", "logsumexp", "rms_norm", "softmax"]

_RECIPROCAL_RMS = Op("reciprocal_rms", FusionClass.ROWWISE, lambda x, eps: 1 / sqrt(reduce_row_mean(x * x) + eps))

# The reciprocal RMS is saved for the backward pass, and the gradient for x includes the path through it.
_RMS_NORM = Op("rms_norm", FusionClass.ROWWISE, lambda x, rrms: x * rrms)
_RMS_NORM_GRADIENT = Op(
    "rms_norm_gradient",
    FusionClass.ROWWISE,
    lambda dy, x, rrms: (dy - x * (rrms * (rrms * reduce_row_mean(dy * x)))) * rrms,
)
_RMS_NORM.register_gradient(lambda dy, y, x, rrms: (_RMS_NORM_GRADIENT(dy, x, rrms), None))


def _apply_norm(
    x: Operand, weight: Operand | None, bias: Operand | None, axis: int, eps: float, subtract_mean: bool
) -> Array:
    if not isinstance(eps, int | float | np.floating) or not 0 <= eps < math.inf:
        raise InputError(f"eps must be a finite number of at least 0, not {eps!r}.")
    x, epsilon = promote_operands("layer_norm" if subtract_mean else "rms_norm", [array(x), eps])
    axis = normalize_axis(axis, x.ndim)
    size = x.shape[-1] if axis == x.ndim - 1 else math.prod(x.shape[axis:])

    def flatten_parameter(parameter: Operand) -> Array:
        parameter = array(parameter)
        if parameter.shape not in (x.shape[axis:], (size,)):
            raise InputError(f"A norm over {x.shape[axis:]} cannot take a weight or bias of shape {parameter.shape}.")
        return reshape(parameter, size)

    rows = reshape(x, (*x.shape[:axis], size))
    if subtract_mean:
        rows = rows - reduce_row_mean(rows)
    y = _RMS_NORM(rows, _RECIPROCAL_RMS.make_node([rows, epsilon], (*rows.shape[:-1], 1), x.dtype))
    if weight is not None:
        y = y * flatten_parameter(weight)
    if bias is not None:
        y = y + flatten_parameter(bias)
    return reshape(y, x.shape)


def rms_norm(
    x: Operand, weight: Operand | None = None, bias: Operand | None = None, axis: int = -1, eps: float = 1e-6
) -> Array:
    """Return `x / sqrt(mean(x**2) + eps) * weight + bias`, with the mean over `axis` and all later axes."""
    return _apply_norm(x, weight, bias, axis, eps, subtract_mean=False)


def layer_norm(
    x: Operand, weight: Operand | None = None, bias: Operand | None = None, axis: int = -1, eps: float = 1e-5
) -> Array:
    """Return `(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`, with statistics over `axis` and all later axes."""
    return _apply_norm(x, weight, bias, axis, eps, subtract_mean=True)


def _compute_shift(x: Array) -> Array:
    """Return the value to subtract before `exp`: each row's maximum, or 0 if that is not finite."""
    max_value = reduce_row_max(x)
    return where(abs(max_value) < math.inf, max_value, 0)


@define_composite(FusionClass.ROWWISE)
def _softmax(x: Array) -> Array:
    weights = exp(x - _compute_shift(x))
    return weights * (1 / reduce_row_sum(weights))


_softmax.register_gradient(lambda dy, y, x: y * (dy - reduce_row_sum(dy * y)))


@define_composite(FusionClass.ROWWISE)
def _log_softmax(x: Array) -> Array:
    shifted = x - _compute_shift(x)
    return shifted - log(reduce_row_sum(exp(shifted)))


_LOG_SOFTMAX_GRADIENT = Op("log_softmax_gradient", FusionClass.ROWWISE, lambda dy, y: dy - exp(y) * reduce_row_sum(dy))
_log_softmax.register_gradient(lambda dy, y, x: _LOG_SOFTMAX_GRADIENT(dy, y))


def _expand_logsumexp(x: Array) -> Array:
    shift = _compute_shift(x)
    return shift + log(reduce_row_sum(exp(x - shift)))


_LOGSUMEXP = Op("logsumexp", FusionClass.ROWWISE, _expand_logsumexp)
_LOGSUMEXP.register_gradient(lambda dy, y, x: dy * _softmax(x))


def _apply_along_axis(row_function: Callable[[Array], Array], x: Operand, axis: int) -> Array:
    (x,) = promote_operands("softmax", [array(x)])
    return swapaxes(row_function(swapaxes(x, axis, -1)), axis, -1)


def softmax(x: Operand, axis: int = -1) -> Array:
    """Return `exp(x) / sum(exp(x))` along `axis`, without overflow."""
    return _apply_along_axis(_softmax, x, axis)


def log_softmax(x: Operand, axis: int = -1) -> Array:
    """Return `x - logsumexp(x)` along `axis`."""
    return _apply_along_axis(_log_softmax, x, axis)


def logsumexp(x: Operand, axis: int = -1, keepdims: bool = False) -> Array:
    """Return `log(sum(exp(x)))` along `axis`, without overflow."""
    result = _apply_along_axis(lambda rows: _LOGSUMEXP.make_node([rows], (*rows.shape[:-1], 1), rows.dtype), x, axis)
    return result if keepdims else squeeze(result, axis)


# Inputs: logits [..., class_count], labels [..., 1], and arange(class_count). No one-hot matrix is materialized.
_CROSS_ENTROPY = Op(
    "cross_entropy",
    FusionClass.ROWWISE,
    lambda x, labels, class_ids: -reduce_row_sum(where(class_ids == labels, _log_softmax(x), 0)),
)
_CROSS_ENTROPY_GRADIENT = Op(
    "cross_entropy_gradient",
    FusionClass.ROWWISE,
    lambda dy, x, labels, class_ids: dy * (_softmax(x) - (class_ids == labels)),
)
_CROSS_ENTROPY.register_gradient(
    lambda dy, y, x, *others: (_CROSS_ENTROPY_GRADIENT.make_node([dy, x, *others], x.shape, x.dtype), None, None)
)


def cross_entropy(logits: Operand, labels: Operand, ignore_index: int | None = None) -> Array:
    """Return the loss of each row of `logits` [..., class_count].

    `labels` are class indices [...], or probabilities in the shape of `logits`. Raises InputError for any other shape.
    A row whose class index is `ignore_index` has a loss of 0.
    """
    (logits,) = promote_operands("cross_entropy", [array(logits)])
    labels = array(labels)
    has_soft_labels = labels.dtype.kind == "f"
    if not logits.ndim or labels.shape != (logits.shape if has_soft_labels else logits.shape[:-1]):
        raise InputError(
            f"Logits of shape {logits.shape} need integer labels of shape {logits.shape[:-1]}, or probabilities of "
            f"their own shape; not {labels.dtype} of shape {labels.shape}."
        )
    if ignore_index is not None:
        if has_soft_labels:
            raise InputError("ignore_index needs labels that are class indices, not probabilities.")
        return where(labels == ignore_index, 0, cross_entropy(logits, where(labels == ignore_index, 0, labels)))
    if has_soft_labels:  # a class with a logit of -inf and a label of 0 contributes 0, not NaN
        logprobs = _log_softmax(logits)
        return squeeze(-reduce_row_sum(labels * where((labels == 0) & (logprobs == -math.inf), 0, logprobs)), -1)
    class_count = logits.shape[-1]
    labels = expand_dims(check_bounds(labels, class_count, allow_negative=False), -1)
    return squeeze(_CROSS_ENTROPY.make_node([logits, labels, arange(class_count)], labels.shape, logits.dtype), -1)
