"""The interface between an objective and the model: a loss of one pack's outputs."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from ropewalk import tensor as T
from ropewalk.finetune.data.packing import Pack

type TracedLoss = Callable[[T.Array], Sequence[T.Array]]  # a `Loss` with all but the output values bound


class TargetOutputs(NamedTuple):
    """The model's outputs for the targets of a pack. Padding rows are 0, and belong to no sequence."""

    values: T.Array  # log-probabilities [target_count], or an embedding model's states [target_count, hidden_size]
    sequence_indices: T.Array  # [target_count]: the row's example in the pack, or -1 for padding

    def sum_by_sequence(self, sequence_count: int) -> T.Array:
        """Return the log-probability of each sequence, [sequence_count]."""
        return T.where(T.arange(sequence_count)[:, None] == self.sequence_indices, self.values, 0).sum(-1)


class Loss(Hashable, Protocol):
    """A differentiable function of one pack's outputs. Equal losses share their compiled programs."""

    @property
    def metric_names(self) -> tuple[str, ...]:
        """The names of the results. The first is the one that training minimizes."""

    def __call__(self, outputs: TargetOutputs, inputs: Sequence[T.Array]) -> Sequence[T.Array]:
        """Return one scalar per metric: its sum over the pack. `inputs` are `LossTask.inputs`."""


class LossTask(NamedTuple):
    """One forward and backward pass. It is picklable unless the pack has images."""

    pack: Pack
    loss: Loss
    inputs: tuple[NDArray[Any], ...] = ()
