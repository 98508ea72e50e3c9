"""One optimizer step: the gradient of a batch, and the update."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from ropewalk import tensor as T
from ropewalk.backends.interface import Buffer
from ropewalk.errors import NonFiniteError
from ropewalk.finetune.checkpoint import TrainingState
from ropewalk.finetune.losses import LossTask
from ropewalk.finetune.model import TrainableModel
from ropewalk.finetune.objectives.interface import Batch
from ropewalk.finetune.parameters import FloatArray
from ropewalk.optim.optimizers import Optimizer, apply_gradients, compute_clip_scale, compute_global_norm

# Above this size, a second copy of the parameters and moments would take too much memory, so they are updated in place.
_MAX_COPIED_PARAMETER_COUNT = 1 << 24
_CHUNK_SIZE = 1 << 20

# Maps the parameters and a batch's tasks to the result of `TrainableModel.compute_gradient` for each task, in order.
type TaskExecutor = Callable[[FloatArray, Sequence[LossTask]], Iterable[tuple[FloatArray, Buffer]]]


class StepRunner:
    """Maps one `TrainingState` to the next. An infinite or NaN result raises `NonFiniteError`.

    `execute_tasks` may run the tasks anywhere: their results are summed here in order, so the bytes are the same.
    """

    def __init__(self, model: TrainableModel, optimizer: Optimizer, execute_tasks: TaskExecutor | None = None) -> None:
        self._optimizer = optimizer
        self._execute_tasks = execute_tasks or partial(_execute_tasks_locally, model)
        self._graph_runner = model.graph_runner
        self.in_place_step = 0  # the last step that began to overwrite the arrays of the state before it

    def run_training_step(self, state: TrainingState, batch: Batch) -> TrainingState:
        """Return the state after one optimizer step on `batch`."""
        task_results, gradient_sum = self.compute_gradients(state.parameters, batch.tasks)
        metrics = batch.collect_metrics(task_results)
        require_finite(state.step_count + 1, {"loss": metrics["loss"]})
        return self.apply_gradients(state, gradient_sum, batch.normalizer, metrics)

    def compute_gradients(self, parameters: FloatArray, tasks: Sequence[LossTask]) -> tuple[list[FloatArray], Buffer]:
        """Return the metrics of each task, and their gradients summed in task order."""
        task_results = []
        gradient_sum: Buffer | None = None
        with np.errstate(all="ignore"):
            for metrics, gradient in self._execute_tasks(parameters, tasks):
                task_results.append(metrics)
                if gradient_sum is None:
                    gradient_sum = gradient
                elif isinstance(gradient_sum, np.ndarray) and gradient_sum.flags.writeable:
                    gradient_sum += gradient
                else:
                    (gradient_sum,) = self._graph_runner.run_on_device(
                        "add", lambda a, b: [a + b], gradient_sum, gradient
                    )
        return task_results, np.zeros_like(parameters) if gradient_sum is None else gradient_sum

    def apply_gradients(
        self, state: TrainingState, gradient_sum: Buffer, normalizer: int, metrics: Mapping[str, float]
    ) -> TrainingState:
        """Return the state after an update with the gradient `gradient_sum / normalizer`, with `metrics` recorded."""
        step = state.step_count + 1
        hyperparameters = self._optimizer.get_hyperparameters(step, 1)
        coefficients = self._optimizer.compute_coefficients(hyperparameters, step)
        run_graph = self._graph_runner.run_graph
        scalars = np.array([normalizer, hyperparameters["clip_norm"]], np.float32)
        gradient_norm, gradient_scale = run_graph("gradient_norm", _build_norm_graph, scalars, gradient_sum)
        require_finite(step, {"gradient": gradient_norm})
        scalars = np.array([gradient_scale, *coefficients], np.float32)

        def compute_update(*inputs: Buffer) -> list[Buffer]:
            """Return the parameters in host memory, and the moments in the device's."""
            parameters, *moments = self._graph_runner.run_on_device(
                "update", self._build_update_graph, scalars, *inputs
            )
            parameters = np.asarray(parameters)
            require_finite(step, {"adapter": parameters})
            return [parameters, *moments]

        if len(state.parameters) <= _MAX_COPIED_PARAMETER_COUNT:
            arrays: Sequence[Buffer] = compute_update(gradient_sum, *state.arrays)
        else:
            self.in_place_step = step
            gradient, *host_arrays = map(np.asarray, (gradient_sum, *state.arrays))
            arrays = host_arrays
            for rows in (slice(start, start + _CHUNK_SIZE) for start in range(0, len(gradient), _CHUNK_SIZE)):
                chunks = [array[rows] for array in host_arrays]
                for chunk, values in zip(chunks, compute_update(gradient[rows], *chunks), strict=True):
                    chunk[:] = values
        optimizer_metrics = {"learning_rate": hyperparameters["lr"], "gradient_norm": float(gradient_norm)}
        return replace(state, arrays=tuple(arrays), metrics=(*state.metrics, {**metrics, **optimizer_metrics}))

    def _build_update_graph(
        self, scalars: T.Array, gradient: T.Array, parameters: T.Array, *moments: T.Array
    ) -> list[T.Array]:
        gradient_scale, *coefficients = scalars
        return apply_gradients(
            type(self._optimizer),
            parameters=[parameters],
            gradients=[gradient],
            gradient_scale=gradient_scale,
            moments=moments,
            coefficients=[coefficients],
        )


def _execute_tasks_locally(
    model: TrainableModel, parameters: FloatArray, tasks: Sequence[LossTask]
) -> Iterable[tuple[FloatArray, Buffer]]:
    return (model.compute_gradient(parameters, task) for task in tasks)


def _build_norm_graph(scalars: T.Array, gradient_sum: T.Array) -> list[T.Array]:
    """Return the mean gradient's norm, and the factor that turns `gradient_sum` into the clipped mean gradient."""
    normalizer, clip_norm = scalars
    gradient_norm = compute_global_norm([gradient_sum], np.float32) / normalizer
    return [gradient_norm, compute_clip_scale(gradient_norm, clip_norm) / normalizer]


def require_finite(step: int, results: Mapping[str, ArrayLike]) -> None:
    """Raise `NonFiniteError`, naming the key, if a value of `results` is infinite or NaN."""
    for name, values in results.items():
        if not np.isfinite(np.asarray(values)).all():
            is_before_first_update = step == 0 or (step, name) == (1, "loss")
            advice = "The model's weights may be damaged." if is_before_first_update else "Try a lower learning rate."
            raise NonFiniteError(
                f"At step {step} the {name} is infinite or NaN, so training stopped. "
                f"No file was changed by this step. {advice}"
            )
