"""The graph of one batch, as pure functions of flat array lists: every input or output array costs Python time."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ropewalk import nn
from ropewalk import tensor as T
from ropewalk.errors import InputError
from ropewalk.optim.losses import Loss
from ropewalk.optim.metrics import Score
from ropewalk.optim.optimizers import Optimizer, apply_gradients, compute_clip_scale, compute_global_norm


def build_evaluation_graph(model: nn.Module, loss: Loss, x: T.Array, labels: T.Array | None = None) -> T.Array:
    """Return the batch's statistics vector, which `read_score` decodes."""
    loss_value, outputs = _compute_loss(model, loss, x, labels)
    return _pack_statistics(loss, loss_value, T.array(0.0), outputs, labels)


def build_training_graph(
    model: nn.Module,
    loss: Loss,
    optimizer_type: type[Optimizer] | None,
    step_scalars: T.Array,
    accumulated_gradients: Sequence[T.Array],
    moments: Sequence[T.Array],
    x: T.Array,
    labels: T.Array | None = None,
) -> list[T.Array]:
    """Return the statistics vector, followed by each updated parameter and its moments.

    If `optimizer_type` is None, the new accumulated gradients follow instead. `step_scalars` is
    [parameter_count, 3 + coefficient_count]: the weight of the accumulated gradient, the weight of this batch's
    gradient, `clip_norm`, and the optimizer's coefficients.
    """
    (loss_value, outputs), gradients_by_name = T.value_and_grad(_compute_loss)(model, loss, x, labels)
    gradients = list(gradients_by_name.values())
    scalar_rows = [
        [scalar.astype(gradient.dtype) for scalar in row] for gradient, row in zip(gradients, step_scalars, strict=True)
    ]
    if accumulated_gradients:
        gradients = [
            accumulated * row[0] + gradient * row[1]
            for accumulated, gradient, row in zip(accumulated_gradients, gradients, scalar_rows, strict=True)
        ]
    gradient_norm = compute_global_norm(gradients, step_scalars.dtype)
    statistics = _pack_statistics(loss, loss_value, gradient_norm, outputs, labels)
    if optimizer_type is None:
        return [statistics, *gradients]
    updated_arrays = apply_gradients(
        optimizer_type,
        parameters=list(model.parameters().values()),
        gradients=gradients,
        gradient_scale=compute_clip_scale(gradient_norm, step_scalars[0, 2]),
        moments=moments,
        coefficients=[row[3:] for row in scalar_rows],
    )
    return [statistics, *updated_arrays]


def _compute_loss(model: nn.Module, loss: Loss, x: T.Array, labels: T.Array | None) -> tuple[T.Array, Any]:
    parameter_dtype = next((parameter.dtype for parameter in model.parameters().values()), np.dtype(np.float32))
    outputs = _call_model(model, x, parameter_dtype)
    loss_value = loss.function(outputs, labels)
    if not isinstance(loss_value, T.Array) or loss_value.shape or loss_value.dtype.kind != "f":
        raise InputError(f"loss must return a float scalar, not {loss_value!r}. Reduce it with sum or mean.")
    return loss_value, outputs


def _call_model(model: Callable[[T.Array], Any], x: T.Array, dtype: np.dtype) -> Any:
    """Integer inputs may be ids or numeric features, so they are cast to `dtype` only if the model rejects them."""
    try:
        return model(x)
    except InputError as original_error:
        if x.dtype.kind == "f":
            raise
        try:
            return model(x.astype(dtype))
        except InputError:
            raise original_error from None


def _pack_statistics(
    loss: Loss, loss_value: T.Array, gradient_norm: T.Array, outputs: Any, labels: T.Array | None
) -> T.Array:
    """Return the fields of a `Score`, except `points`, as one float64 vector."""
    fields = [loss_value, gradient_norm, T.array(0)]
    if loss.classifies and labels is not None:
        predictions = outputs.argmax(-1)
        class_ids = labels.argmax(-1) if labels.shape == outputs.shape else labels
        fields[2:] = (predictions == class_ids).sum(), predictions
    return T.concatenate([field.reshape(-1).astype(np.float64) for field in fields])


def read_score(point_count: int, statistics: T.Array) -> Score:
    """Decode the statistics vector of a batch of `point_count` points."""
    values = statistics.numpy()
    loss, gradient_norm, correct_count = values[:3].tolist()
    return Score(
        points=point_count,
        loss=loss,
        gradient_norm=gradient_norm,
        correct=int(correct_count),
        predictions=values[3:].astype(np.int32),
    )
