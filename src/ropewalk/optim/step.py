"""The training step: gradient accumulation and parameter updates, one batch at a time."""

import math
from collections.abc import Callable, Hashable
from os import PathLike
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from ropewalk import nn
from ropewalk import tensor as T
from ropewalk.errors import InputError, NonFiniteError
from ropewalk.nn.dropout import find_dropout_layers
from ropewalk.optim.binding import ParameterBinding
from ropewalk.optim.graphs import build_evaluation_graph, build_training_graph, read_score
from ropewalk.optim.losses import Loss, LossFunction, resolve_loss
from ropewalk.optim.metrics import Score
from ropewalk.optim.optimizers import AdamW, Optimizer
from ropewalk.optim.state import ParameterState, TrainerState, load_state, save_state
from ropewalk.validation import validate_integer, validate_path

BatchArray = T.Array | ArrayLike


class BatchTrainer:
    """Updates `model` in place once per `accumulate` batches. The caller may modify the model between batches.

    If `static` is true, the graph is traced once per batch shape. Otherwise the model is called for every batch.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: str | Loss | LossFunction = "mse",
        optimizer: Optimizer | None = None,
        *,
        accumulate: int = 1,
        static: bool = True,
        seed: int = 0,
    ) -> None:
        optimizer = AdamW() if optimizer is None else optimizer
        if not isinstance(model, nn.Module):
            raise InputError(f"model must be an nn.Module, not {model!r}.")
        if not isinstance(optimizer, Optimizer):
            raise InputError(f"optimizer must be an optim.Optimizer, not {optimizer!r}.")
        self.model = model
        self.optimizer = optimizer
        self.accumulate = validate_integer("accumulate", accumulate)
        self._loss = resolve_loss(loss)
        self._state = TrainerState(seed=validate_integer("seed", seed, minimum=0))
        self._run_graph = T.compile(self._build_graph) if static else lambda *args: T.evaluate(self._build_graph(*args))
        self._bind_parameters()

    @property
    def steps(self) -> int:
        """The number of optimizer steps taken."""
        return self._state.step_count

    @property
    def gradients(self) -> dict[str, T.Array]:
        """The accumulated batches' contribution to the next step's gradient, assuming batches of equal size."""
        fraction = self._state.batch_count / self.accumulate if self._loss.mean else 1
        return T.evaluate({name: gradient * fraction for name, gradient in self._state.gradients.items()})

    def evaluate(self, x: BatchArray, labels: BatchArray | None = None) -> Score:
        """Return the `Score` of a forward pass, and change no state. Raises `InputError` for an invalid batch."""
        batch = self._prepare_batch(x, labels)
        statistics = self._run_graph(build_evaluation_graph, self._binding.signature, self._binding.arrays, *batch)
        return read_score(len(batch[0]), statistics)

    def train(self, x: BatchArray, labels: BatchArray | None = None, *, flush: bool = False) -> Score:
        """Accumulate one batch's gradient and return its `Score`.

        The optimizer steps after every `accumulate` batches, or now if `flush` is true. Raises `InputError` for an
        invalid batch and `NonFiniteError` for an infinite or NaN loss or gradient; neither changes any state.
        """
        batch = self._prepare_batch(x, labels)
        binding = self._binding
        state = self._state
        point_count = batch[0].shape[0]
        if not self._parameter_states:
            raise InputError(f"{type(self.model).__name__} has no parameters to train.")
        optimizer_type = self._optimizer_type if flush or state.batch_count + 1 >= self.accumulate else None
        accumulated_gradients = [state.gradients[name] for name in binding.names] if state.batch_count else []
        moments = [moment for entry in self._parameter_states for moment in entry.moments] if optimizer_type else []
        statistics, *results = self._run_graph(
            build_training_graph,
            binding.signature,
            [*binding.arrays, self._derive_dropout_seed()] if self._has_dropout else binding.arrays,
            optimizer_type,
            self._build_step_scalars(point_count, optimizer_type),
            accumulated_gradients,
            moments,
            *batch,
        )

        score = read_score(point_count, statistics)
        if not math.isfinite(score.loss + score.gradient_norm):
            raise NonFiniteError(
                f"Step {state.step_count + 1} has a loss of {score.loss:g} and a gradient norm of "
                f"{score.gradient_norm:g}, so the parameters were not updated. Check the data, or lower lr."
            )
        if optimizer_type:
            self._commit_step(results, stride=1 + optimizer_type.moment_count)
        else:
            state.gradients = dict(zip(binding.names, results, strict=True))
            state.batch_count += 1
            state.point_count += point_count
        return score

    def reset(self, optimizer: bool = False) -> None:
        """Discard accumulated gradients and any unfinished epoch; if `optimizer` is true, moments and steps too."""
        self._state.clear_gradients()
        self._state.unfinished_epoch = None
        if optimizer:
            self._state.parameter_states = {}
            self._state.step_count = 0
            self._bind_parameters()

    def save(self, path: str | PathLike[str]) -> None:
        """Write the parameters and all state needed to resume exactly. A callback may call this at any time.

        Raises `InputError` if `path` cannot be written; an existing file is then unchanged.
        """
        save_state(validate_path("path", path), self._state, self.model.parameters(), self._get_config())

    def load(self, path: str | PathLike[str]) -> Self:
        """Restore the state that `save` wrote to `path`, and return this trainer.

        Raises `InputError`, and changes nothing, if the file is damaged or is for another model, optimizer or loss.
        """
        state, parameters = load_state(validate_path("path", path), self._get_config())
        if missing_names := self.model.parameters().keys() - parameters.keys():
            raise InputError(f"{path} was saved from another model: it has no parameter {min(missing_names)}.")
        self.model.update(parameters)
        self._state = state
        self._bind_parameters()
        return self

    def _get_config(self) -> dict[str, Any]:
        """These keys and values are part of the state file format."""
        return {"optimizer": type(self.optimizer).__name__, "loss": "a mean" if self._loss.mean else "a sum"}

    def _build_graph(self, build: Callable[..., Any], _signature: Hashable, arrays: list[T.Array], *args: Any) -> Any:
        """`_signature` is only a part of `T.compile`'s cache key. A dropout seed may follow the parameters."""
        names = self._binding.names
        model = self.model.with_parameters(dict(zip(names, arrays, strict=False)))
        return build(nn.enable_dropout(model, arrays[-1]) if len(arrays) > len(names) else model, self._loss, *args)

    def _derive_dropout_seed(self) -> T.Array:
        """It depends only on saved state, so a resumed run draws the same masks."""
        state = self._state
        return T.array(np.random.default_rng([state.seed, state.step_count, state.batch_count]).integers(2**31))

    def _bind_parameters(self) -> None:
        """Bind the model, and zero the moments and accumulated gradient of each new or reshaped parameter."""
        self._binding = ParameterBinding(self.model)
        self._has_dropout = bool(find_dropout_layers(self.model))
        self._optimizer_type = type(self.optimizer)
        moment_count = self._optimizer_type.moment_count
        state = self._state
        for name, parameter in zip(self._binding.names, self._binding.arrays, strict=True):
            entry = state.parameter_states.get(name)
            if entry is None or _get_array_specs(entry.moments) != _get_array_specs([parameter] * moment_count):
                state.parameter_states[name] = ParameterState(moments=[_make_zeros_like(parameter)] * moment_count)
            if state.batch_count and (
                name not in state.gradients
                or _get_array_specs([state.gradients[name]]) != _get_array_specs([parameter])
            ):
                state.gradients[name] = _make_zeros_like(parameter)
        self._parameter_states = [state.parameter_states[name] for name in self._binding.names]
        self._dtype = np.result_type(np.float32, *{parameter.dtype for parameter in self._binding.arrays})

    def _prepare_batch(self, x: BatchArray, labels: BatchArray | None) -> list[T.Array]:
        """Bind again if the model or optimizer changed, and return the batch with floats in the parameters' dtype."""
        if (
            self._binding.model is not self.model
            or self._optimizer_type is not type(self.optimizer)
            or not self._binding.is_valid()
        ):
            self._bind_parameters()
        batch = [self._convert_array(x)] if labels is None else [self._convert_array(x), self._convert_array(labels)]
        if batch[0].shape[:1] in ((), (0,)) or batch[0].shape[:1] != batch[-1].shape[:1]:
            shapes = " and ".join(str(array.shape) for array in batch)
            raise InputError(f"A batch needs points along its first axis, and as many labels; not shapes {shapes}.")
        return batch

    def _convert_array(self, values: BatchArray) -> T.Array:
        array = T.array(values)
        if array.dtype.kind != "f" or array.dtype == self._dtype:
            return array
        return T.array(np.asarray(values), self._dtype)

    def _build_step_scalars(self, point_count: int, optimizer_type: type[Optimizer] | None) -> T.Array:
        """Return the `step_scalars` argument of `build_training_graph`."""
        state = self._state
        total_count = state.point_count + point_count
        weights = (state.point_count / total_count, point_count / total_count) if self._loss.mean else (1, 1)
        if optimizer_type is None:
            return T.array([weights] * len(self._parameter_states), self._dtype)
        values = self.optimizer.get_hyperparameters(state.step_count + 1, len(state.history) + 1)
        step_counts = [entry.step_count for entry in self._parameter_states]
        rows = {
            count: (*weights, values["clip_norm"], *optimizer_type.compute_coefficients(values, count + 1))
            for count in set(step_counts)
        }
        return T.array([rows[count] for count in step_counts], self._dtype)

    def _commit_step(self, results: list[T.Array], stride: int) -> None:
        """`results` has `stride` arrays per parameter: its new value, then its moments."""
        self._binding.write_parameters(results[::stride])
        for index, entry in enumerate(self._parameter_states):
            entry.moments = results[index * stride + 1 : (index + 1) * stride]
            entry.step_count += 1
        self._state.step_count += 1
        self._state.clear_gradients()


def _get_array_specs(arrays: list[T.Array]) -> list[Any]:
    return [(array.shape, array.dtype) for array in arrays]


def _make_zeros_like(array: T.Array) -> T.Array:
    """Return an evaluated array of zeros, with no graph behind it."""
    return T.array(np.zeros(array.shape, array.dtype))
