"""Direct preference optimization (Rafailov et al., 2023) with the sigmoid loss."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ropewalk import tensor as T
from ropewalk.finetune.config import TrainingConfig
from ropewalk.finetune.data.example import Sample
from ropewalk.finetune.data.packing import pack_samples
from ropewalk.finetune.losses import LossTask, TargetOutputs
from ropewalk.finetune.model import TrainableModel
from ropewalk.finetune.objectives.interface import Batch, Objective, count_tokens
from ropewalk.finetune.parameters import FloatArray

_MAX_PAIRS_PER_PACK = 32


@dataclass(frozen=True)
class PreferenceLoss:
    """Sequences alternate between chosen and rejected. The input is the reference's log-probability of each target."""

    beta: float
    metric_names = ("loss", "accuracy", "margin")

    def __call__(self, outputs: TargetOutputs, inputs: Sequence[T.Array]) -> list[T.Array]:
        (reference_logprobs,) = inputs
        log_ratios = outputs._replace(values=outputs.values - reference_logprobs)
        rewards = self.beta * log_ratios.sum_by_sequence(2 * _MAX_PAIRS_PER_PACK).reshape(-1, 2)
        margins = rewards[:, 0] - rewards[:, 1]
        is_pair = 2 * T.arange(_MAX_PAIRS_PER_PACK) <= outputs.sequence_indices.max()
        accuracies = T.where(margins == 0, 0.5, (margins > 0).astype(np.float32))
        return [T.where(is_pair, values, 0).sum() for values in (-T.log_sigmoid(margins), accuracies, margins)]


class PreferenceObjective(Objective):
    """The reference is the model at step 0: the same weights with a new adapter, which has no effect."""

    def __init__(self, model: TrainableModel, config: TrainingConfig) -> None:
        super().__init__(model, config)
        assert config.beta
        self._loss = PreferenceLoss(config.beta)
        self._reference_parameters = model.initialize_parameters(config.seed)

    def prepare_batch(self, parameters: FloatArray, samples: Sequence[Sample], step: int) -> Batch:
        tasks = [
            LossTask(pack, self._loss, (self.model.compute_outputs(self._reference_parameters, pack),))
            for pack in pack_samples(samples, 2 * _MAX_PAIRS_PER_PACK, self.model.can_share_prefixes)
        ]
        return Batch(tasks=tasks, normalizer=len(samples), token_count=count_tokens(samples))
