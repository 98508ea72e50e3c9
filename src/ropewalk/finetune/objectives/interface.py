"""What the trainer needs of an objective."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from itertools import batched
from typing import ClassVar, NamedTuple

import numpy as np

from ropewalk.finetune.config import TrainingConfig
from ropewalk.finetune.data.example import Sample
from ropewalk.finetune.losses import LossTask
from ropewalk.finetune.model import TrainableModel
from ropewalk.finetune.parameters import FloatArray

type Metrics = dict[str, float]  # always has "loss"


class Batch(NamedTuple):
    """The work of one optimizer step."""

    tasks: Sequence[LossTask]  # their results are summed in this order
    normalizer: int  # divides the summed gradient and metrics, such as the number of targets
    token_count: int
    metrics: Mapping[str, float] = {}  # those that no task computes

    def collect_metrics(self, task_results: Sequence[FloatArray]) -> Metrics:
        """Return all metrics, given each task's. One whose name starts with "max_" is a maximum instead of a mean."""
        names = self.tasks[0].loss.metric_names if self.tasks else ()
        columns = zip(names, np.array(task_results, np.float64).T, strict=True)
        reduced = {
            name: values.max() if name.startswith("max_") else values.sum() / self.normalizer
            for name, values in columns
        }
        return {name: float(value) for name, value in (reduced | dict(self.metrics)).items()}


class Objective(ABC):
    """An objective has no state that depends on earlier steps, so a resumed run repeats an uninterrupted one."""

    validation_batch_size: ClassVar[int] = 1024  # samples that are in memory at a time

    def __init__(self, model: TrainableModel, config: TrainingConfig) -> None:
        self.model = model
        self.config = config

    @abstractmethod
    def prepare_batch(self, parameters: FloatArray, samples: Sequence[Sample], step: int) -> Batch:
        """Return the tasks of `samples` under `parameters`. `step` counts from 1."""

    def compute_validation_metrics(self, parameters: FloatArray, samples: Iterable[Sample]) -> Metrics:
        """Return the mean of each metric over `samples`."""
        results = []
        for chunk in batched(samples, self.validation_batch_size):
            batch = self.prepare_batch(parameters, chunk, step=0)
            task_results = [self.model.compute_metrics(parameters, task) for task in batch.tasks]
            results.append((batch.collect_metrics(task_results), batch.normalizer))
        return average_metrics(results)

    def close(self) -> None:  # noqa: B027
        """Release the threads and memory that the objective holds."""


def average_metrics(results: Sequence[tuple[Metrics, int]]) -> Metrics:
    """Return the weighted mean of (metrics, weight) pairs."""
    total_weight = sum(weight for _, weight in results)
    return {name: sum(metrics[name] * weight for metrics, weight in results) / total_weight for name in results[0][0]}


def count_tokens(samples: Iterable[Sample]) -> int:
    """Return the number of input tokens. An example's last token is only a target."""
    return sum(len(example.token_ids) - 1 for sample in samples for example in sample)
