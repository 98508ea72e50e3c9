"""Loss functions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ropewalk import tensor as T
from ropewalk.errors import InputError

LossFunction = Callable[[Any, Any], T.Array]


@dataclass(frozen=True, eq=False)
class Loss:
    """`function(outputs, labels)` returns a scalar: the mean over a batch's points or, if `mean` is false, their sum.

    If `classifies` is true, the outputs are [..., class_count], and predictions and accuracy are reported too.
    """

    function: LossFunction
    mean: bool = True
    classifies: bool = False


def _require_labels(labels: T.Array | None) -> T.Array:
    if labels is None:
        raise InputError("This loss needs labels, but labels is None.")
    return labels


def _compute_mean_squared_error(outputs: T.Array, labels: T.Array | None) -> T.Array:
    labels = _require_labels(labels)
    if outputs.shape not in (labels.shape, (*labels.shape, 1)):  # [n, 1] - [n] would broadcast to [n, n]
        raise InputError(f"Outputs of shape {outputs.shape} do not match labels of shape {labels.shape}.")
    return T.square(outputs - labels.reshape(outputs.shape).astype(outputs.dtype)).mean()


def _compute_cross_entropy(outputs: T.Array, labels: T.Array | None) -> T.Array:
    labels = _require_labels(labels)
    are_probabilities = labels.shape == outputs.shape  # they may be one-hot integers
    return T.cross_entropy(outputs, labels.astype(outputs.dtype) if are_probabilities else labels).mean()


def cross_entropy(ignore_index: int = -100) -> Loss:
    """Return the mean cross-entropy over a batch's labels other than `ignore_index`, such as padding."""

    def compute_loss(outputs: T.Array, labels: T.Array | None) -> T.Array:
        labels = _require_labels(labels)
        label_count = T.maximum((labels != ignore_index).sum(), 1).astype(outputs.dtype)
        return T.cross_entropy(outputs, labels, ignore_index).sum() / label_count

    return Loss(compute_loss)


_LOSSES = {
    "mean": Loss(lambda outputs, _: outputs.mean()),
    "sum": Loss(lambda outputs, _: outputs.sum(), mean=False),
    "mse": Loss(_compute_mean_squared_error),
    "cross_entropy": Loss(_compute_cross_entropy, classifies=True),
}


def resolve_loss(loss: str | Loss | LossFunction) -> Loss:
    """Return the `Loss` for a name, a function or a `Loss`. Raises `InputError` for any other value."""
    if isinstance(loss, Loss):
        return loss
    if callable(loss):
        return Loss(loss)
    if not isinstance(loss, str) or loss not in _LOSSES:
        raise InputError(f"loss must be a function or one of {', '.join(_LOSSES)}; not {loss!r}.")
    return _LOSSES[loss]
