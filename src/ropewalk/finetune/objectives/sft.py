"""Supervised fine-tuning: the mean cross-entropy over all target tokens of a batch."""

from collections.abc import Sequence
from dataclasses import dataclass

from ropewalk import tensor as T
from ropewalk.finetune.data.example import Sample
from ropewalk.finetune.data.packing import pack_samples
from ropewalk.finetune.losses import LossTask, TargetOutputs
from ropewalk.finetune.objectives.interface import Batch, Objective, count_tokens
from ropewalk.finetune.parameters import FloatArray


@dataclass(frozen=True)
class CrossEntropyLoss:
    metric_names = ("loss",)

    def __call__(self, outputs: TargetOutputs, inputs: Sequence[T.Array]) -> list[T.Array]:
        return [-outputs.values.sum()]


class SupervisedObjective(Objective):
    def prepare_batch(self, parameters: FloatArray, samples: Sequence[Sample], step: int) -> Batch:
        return Batch(
            tasks=[LossTask(pack, CrossEntropyLoss()) for pack in pack_samples(samples)],
            normalizer=sum(int(example.loss_mask.sum()) for (example,) in samples),
            token_count=count_tokens(samples),
        )
