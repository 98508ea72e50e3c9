"""Contrastive training of embedding models (InfoNCE): each anchor must be closest to its positive within the batch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np

from ropewalk import tensor as T
from ropewalk.finetune.data.example import Example, Sample
from ropewalk.finetune.data.packing import Pack, pack_samples
from ropewalk.finetune.losses import LossTask, TargetOutputs
from ropewalk.finetune.objectives.interface import Batch, Metrics, Objective, average_metrics, count_tokens
from ropewalk.finetune.parameters import FloatArray
from ropewalk.formats.hf.pooling import PoolingType

POOLED_ROWS = {PoolingType.MEAN: slice(1, None), PoolingType.FIRST: slice(1, 2), PoolingType.LAST: slice(-1, None)}


@dataclass(frozen=True)
class UpstreamGradientLoss:
    """Has the input as its gradient. The real loss spans packs, so it is differentiated first, for the embeddings."""

    metric_names = ("loss",)

    def __call__(self, outputs: TargetOutputs, inputs: Sequence[T.Array]) -> list[T.Array]:
        return [(outputs.values * inputs[0]).sum()]


class ContrastiveObjective(Objective):
    """Packs are embedded first and differentiated one by one afterwards, so memory does not grow with the batch."""

    def prepare_batch(self, parameters: FloatArray, samples: Sequence[Sample], step: int) -> Batch:
        # All anchors, then all positives, then all negatives.
        examples = [sample[index] for index in (0, 1) for sample in samples]
        examples += (example for sample in samples for example in sample[2:])
        packs = pack_samples([(self._select_pooled_rows(example),) for example in examples])
        poolers = [_build_pooling_matrix(pack) for pack in packs]
        pooled = [
            pooler @ self.model.compute_outputs(parameters, pack) for pooler, pack in zip(poolers, packs, strict=True)
        ]
        loss, accuracy, gradient = self.model.graph_runner.run_graph(
            "contrastive", self._build_graph, np.concatenate(pooled), _find_false_negatives(examples, len(samples))
        )
        pack_gradients = np.split(gradient, np.cumsum([len(pooler) for pooler in poolers])[:-1])
        return Batch(
            tasks=[
                LossTask(pack, UpstreamGradientLoss(), (pooler.T @ pack_gradient,))
                for pack, pooler, pack_gradient in zip(packs, poolers, pack_gradients, strict=True)
            ],
            normalizer=len(samples),
            token_count=count_tokens(samples),
            metrics={"loss": float(loss) / len(samples), "accuracy": float(accuracy)},
        )

    def compute_validation_metrics(self, parameters: FloatArray, samples: Iterable[Sample]) -> Metrics:
        assert self.config.batch_size
        batches = (self.prepare_batch(parameters, chunk, step=0) for chunk in batched(samples, self.config.batch_size))
        return average_metrics([(dict(batch.metrics), batch.normalizer) for batch in batches])

    def _select_pooled_rows(self, example: Example) -> Example:
        assert self.model.loader.pooling
        loss_mask = np.zeros_like(example.loss_mask)
        loss_mask[POOLED_ROWS[self.model.loader.pooling]] = True
        return example._replace(loss_mask=loss_mask)

    def _build_graph(self, embeddings: T.Array, is_false_negative: T.Array) -> list[T.Array]:
        """Return the summed loss, the fraction of anchors whose positive ranks first, and the loss's gradient."""
        anchor_count = len(is_false_negative)
        labels = T.arange(anchor_count)

        def compute_loss(vectors: T.Array) -> tuple[T.Array, T.Array]:
            assert self.config.temperature
            vectors = vectors / T.sqrt(T.square(vectors).sum(-1, keepdims=True))
            similarities = vectors[:anchor_count] @ vectors[anchor_count:].T
            logits = T.where(is_false_negative, -1e9, similarities / self.config.temperature)
            return T.cross_entropy(logits, labels).sum(), (logits.argmax(-1) == labels).mean()

        (loss, accuracy), gradient = T.value_and_grad(compute_loss)(embeddings)
        return [loss, accuracy, gradient]


def _build_pooling_matrix(pack: Pack) -> FloatArray:
    """Return [sequence_count, target_count], whose product with the outputs is each sequence's mean."""
    membership = (np.arange(pack.sequence_indices.max() + 1)[:, None] == pack.sequence_indices).astype(np.float32)
    return membership / membership.sum(axis=1, keepdims=True)


def _find_false_negatives(examples: Sequence[Example], anchor_count: int) -> np.ndarray:
    """Return [anchor_count, candidate_count]: the other candidates that the batch itself pairs with each anchor."""
    text_ids: dict[bytes, int] = {}
    ids = np.array([text_ids.setdefault(example.token_ids.tobytes(), len(text_ids)) for example in examples])
    anchor_ids, candidate_ids = np.split(ids, [anchor_count])
    is_pair = np.eye(len(text_ids), dtype=bool)
    is_pair[anchor_ids, candidate_ids[:anchor_count]] = True
    return is_pair[np.ix_(anchor_ids, candidate_ids)] & ~np.eye(anchor_count, len(candidate_ids), dtype=bool)
