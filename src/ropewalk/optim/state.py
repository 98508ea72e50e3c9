"""The state of a trainer, and its file format."""

from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ropewalk import tensor as T
from ropewalk.errors import InputError
from ropewalk.formats.npz_archive import read_archive, validate_count, validate_finite, write_archive
from ropewalk.optim.metrics import Epoch, History, Result, Score
from ropewalk.validation import validate_integer

_FORMAT_VERSION = 1


@dataclass
class ParameterState:
    """The optimizer state of one parameter."""

    moments: list[T.Array]
    step_count: int = 0  # less than the trainer's if the parameter was frozen for some steps


@dataclass
class TrainerState:
    """Everything except the parameters that is needed to resume training exactly."""

    seed: int  # with the epoch number, determines each epoch's order
    step_count: int = 0
    parameter_states: dict[str, ParameterState] = field(default_factory=dict)

    # Accumulated since the last step. With a mean loss, the gradients are the mean over these points.
    gradients: dict[str, T.Array] = field(default_factory=dict)
    batch_count: int = 0
    point_count: int = 0

    history: History = field(default_factory=History)
    unfinished_epoch: Epoch | None = None  # its point counts give the position at which to resume
    order_checksum: int = 0  # of the unfinished epoch's order and split

    def clear_gradients(self) -> None:
        self.gradients = {}
        self.batch_count = self.point_count = 0


def save_state(path: Path, state: TrainerState, parameters: dict[str, T.Array], trainer_config: dict[str, Any]) -> None:
    """Write `state` and `parameters` atomically. `load_state` requires an equal `trainer_config`."""
    results = [result for epoch in (*state.history, state.unfinished_epoch or ()) for result in epoch]
    combined = Result(scores=[score for result in results for score in result.scores])
    header = {
        "seed": state.seed,
        "steps": state.step_count,
        "batches": state.batch_count,
        "points": state.point_count,
        "plan": state.order_checksum,
        "version": _FORMAT_VERSION,
        "trainer": trainer_config,
        "parameters": list(parameters),
        "gradients": list(state.gradients),
        "slots": [(name, len(entry.moments), entry.step_count) for name, entry in state.parameter_states.items()],
        "results": [(result.mean, len(result.scores)) for result in results],
        "epochs": len(state.history),
    }
    arrays: dict[str, Any] = {
        "scores": np.array([(*score[:-1], len(score.predictions)) for score in combined.scores]).reshape(-1, 5),
        "predictions": combined.predictions,
        **{f"parameter/{name}": parameter for name, parameter in parameters.items()},
        **{f"gradient/{name}": gradient for name, gradient in state.gradients.items()},
        **{
            f"moment{index}/{name}": moment
            for name, entry in state.parameter_states.items()
            for index, moment in enumerate(entry.moments)
        },
    }
    write_archive(path, header, arrays)


def load_state(path: Path, trainer_config: dict[str, Any]) -> tuple[TrainerState, dict[str, T.Array]]:
    """Return the state and the parameters in `path`.

    Raises `InputError` if the file is unreadable or damaged, or has another format version or `trainer_config`.
    """
    with read_archive(path, InputError) as (header, arrays):
        if header["version"] != _FORMAT_VERSION:
            raise InputError(f"{path} has format version {header['version']}, but only {_FORMAT_VERSION} is supported.")
        if header["trainer"] != trainer_config:
            raise InputError(f"{path} was saved by a trainer with {header['trainer']}, not {trainer_config}.")
        return _parse_state(header, arrays)


def _parse_state(header: dict[str, Any], arrays: dict[str, Any]) -> tuple[TrainerState, dict[str, T.Array]]:
    def get_array(prefix: str, name: str) -> T.Array:
        return T.array(arrays[f"{prefix}/{name}"])

    results = _parse_results(header, validate_finite(arrays["scores"]), arrays["predictions"])
    epochs = list(map(Epoch, results[::2], results[1::2]))
    finished_count = validate_count(header["epochs"])
    state = TrainerState(
        seed=validate_integer("seed", header["seed"], minimum=0),
        step_count=validate_count(header["steps"]),
        batch_count=validate_count(header["batches"]),
        point_count=validate_count(header["points"]),
        order_checksum=validate_count(header["plan"]),
        parameter_states={
            name: ParameterState(
                moments=[get_array(f"moment{index}", name) for index in range(moment_count)],
                step_count=validate_count(step_count),
            )
            for name, moment_count, step_count in header["slots"]
        },
        gradients={name: get_array("gradient", name) for name in header["gradients"]},
        history=History(epochs[:finished_count]),
        unfinished_epoch=next(iter(epochs[finished_count:]), None),
    )
    return state, {name: get_array("parameter", name) for name in header["parameters"]}


def _parse_results(header: dict[str, Any], score_table: Any, predictions: Any) -> list[Result]:
    point_counts, _, _, correct_counts, prediction_counts = score_table.astype(np.float64, casting="safe").T
    if (
        (point_counts < 1).any()
        or (correct_counts < 0).any()
        or (correct_counts > prediction_counts).any()
        or prediction_counts.sum() != len(predictions)
    ):
        raise ValueError("the counts in its scores are inconsistent")
    predictions_by_batch = np.split(
        predictions.astype(np.int32, casting="safe").reshape(len(predictions)), prediction_counts.cumsum().astype(int)
    )
    scores = (
        Score(points=int(points), loss=float(loss), gradient_norm=float(norm), correct=int(correct), predictions=ids)
        for (points, loss, norm, correct, _), ids in zip(score_table.tolist(), predictions_by_batch, strict=False)
    )
    return [Result(mean=bool(mean), scores=list(islice(scores, count))) for mean, count in header["results"]]
