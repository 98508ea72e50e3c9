"""Training metrics per batch (`Score`), per sequence of batches (`Result`) and per epoch (`History`)."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Score(NamedTuple):
    """The metrics of one batch, measured before the optimizer step."""

    points: int
    loss: float
    gradient_norm: float  # of the accumulated gradient, before clipping; 0 for evaluation
    correct: int
    predictions: NDArray[np.int32]  # flattened; empty unless `Loss.classifies`


@dataclass(eq=False, repr=False)
class Result:
    """The metrics of several batches, each weighted by its point count. A statistic with too few samples is NaN."""

    mean: bool = True  # whether a batch's loss is a mean or a sum
    scores: list[Score] = field(default_factory=list)

    @property
    def points(self) -> int:
        return sum(score.points for score in self.scores)

    @property
    def predictions(self) -> NDArray[np.int32]:
        return np.concatenate([np.empty(0, np.int32), *(score.predictions for score in self.scores)])

    @property
    def loss(self) -> float:
        if not self.mean:
            return math.fsum(score.loss for score in self.scores)
        return math.fsum(score.loss * score.points for score in self.scores) / max(self.points, 1)

    @property
    def loss_uncertainty(self) -> float:
        """The standard error of a mean. For a sum it is, as in ggml, the standard deviation of a batch's loss."""
        if len(self.scores) < 2:
            return math.nan
        sizes, losses = np.array([(score.points, score.loss) for score in self.scores]).T
        point_losses = losses if self.mean else losses / sizes
        variance = np.average((point_losses - np.average(point_losses, weights=sizes)) ** 2, weights=sizes)
        return math.sqrt(variance / (len(sizes) - 1) * (1 if self.mean else sizes.sum() * sizes.mean()))

    @property
    def accuracy(self) -> float:
        return sum(score.correct for score in self.scores) / (self._prediction_count or math.nan)

    @property
    def accuracy_uncertainty(self) -> float:
        """The standard error of `accuracy`."""
        accuracy = self.accuracy
        count = self._prediction_count
        return math.sqrt(accuracy * (1 - accuracy) / (count - 1)) if count > 1 else math.nan

    @property
    def _prediction_count(self) -> int:
        return sum(len(score.predictions) for score in self.scores)

    def __repr__(self) -> str:
        parts = [
            f"{name} {value:{format_spec}}" + ("" if math.isnan(uncertainty) else f" ± {uncertainty:{format_spec}}")
            for name, format_spec, value, uncertainty in [
                ("loss", ".4g", self.loss, self.loss_uncertainty),
                ("accuracy", ".1%", self.accuracy, self.accuracy_uncertainty),
            ]
            if not math.isnan(value)
        ]
        return ", ".join(parts) if self.scores else "no batches"


class Epoch(NamedTuple):
    """The metrics of one epoch's training batches and validation batches."""

    training: Result
    validation: Result


class History(list[Epoch]):
    """The finished epochs. Each loss curve has one value per epoch that had batches of that split."""

    @property
    def losses(self) -> list[float]:
        return [epoch.training.loss for epoch in self if epoch.training.scores]

    @property
    def val_losses(self) -> list[float]:
        return [epoch.validation.loss for epoch in self if epoch.validation.scores]
