"""The epoch loop, with validation, callbacks and a progress bar."""

from __future__ import annotations

import math
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from os import PathLike
from typing import Any, NamedTuple

from ropewalk import nn
from ropewalk.errors import InputError, NonFiniteError
from ropewalk.optim.dataset import Dataset, compute_validation_size
from ropewalk.optim.losses import Loss, LossFunction
from ropewalk.optim.metrics import Epoch, History, Result
from ropewalk.optim.optimizers import Optimizer
from ropewalk.optim.step import BatchTrainer
from ropewalk.validation import validate_integer, validate_number


class Report(NamedTuple):
    """The argument of the `on_batch` callback."""

    trainer: Trainer
    epoch: int  # counted from 1
    training: bool  # false for a validation batch
    done: int  # points processed in this epoch
    result: Result  # of this epoch's training or validation batches so far


class Trainer(BatchTrainer):
    """Trains by epochs. An epoch that was stopped, or saved while in progress, resumes at its next batch."""

    _stop_requested = False

    @property
    def history(self) -> History:
        """The finished epochs."""
        return History(self._state.history)

    def stop(self) -> None:
        """Make the running `epoch` or `fit` call return before its next batch. Call it from a callback."""
        self._stop_requested = True

    def epoch(
        self,
        dataset: Dataset,
        batch_size: int = 32,
        split: int | None = None,
        on_batch: Callable[[Report], object] | None = None,
    ) -> Epoch:
        """Train on the points before index `split` (default: all), evaluate the rest, and return the metrics.

        The last training batch always steps the optimizer. Raises `InputError` for an invalid argument or if an epoch
        with another order is unfinished, and `NonFiniteError` for an infinite or NaN loss or gradient.
        """
        point_count = _get_dataset_size(dataset)
        batch_size = validate_integer("batch_size", batch_size)
        self._stop_requested = False
        split = point_count if split is None else validate_integer("split", split, 0, point_count)
        state = self._state
        epoch = self._start_or_resume_epoch(zlib.crc32(dataset.order.data, split))
        position = epoch.training.points + epoch.validation.points
        while position < point_count:
            if self._stop_requested:
                return epoch
            is_training = position < split
            start = position
            position = min(start + batch_size, split if is_training else point_count)
            batch = dataset.batch(start, position)
            score = self.train(*batch, flush=position == split) if is_training else self.evaluate(*batch)
            if not math.isfinite(score.loss):
                raise NonFiniteError(f"Validation loss is {score.loss} after step {self.steps}. Check the data.")
            result = epoch.training if is_training else epoch.validation
            result.scores.append(score)
            if on_batch:
                epoch_number = len(state.history) + 1
                on_batch(Report(trainer=self, epoch=epoch_number, training=is_training, done=position, result=result))
        state.history.append(epoch)
        state.unfinished_epoch = None
        return epoch

    def _start_or_resume_epoch(self, order_checksum: int) -> Epoch:
        state = self._state
        if state.unfinished_epoch is None or not any(result.scores for result in state.unfinished_epoch):
            state.unfinished_epoch = Epoch(training=Result(self._loss.mean), validation=Result(self._loss.mean))
            state.order_checksum = order_checksum
        if state.order_checksum != order_checksum:
            raise InputError("An epoch with another size, order or split is unfinished. Resume it, or call reset().")
        return state.unfinished_epoch

    def fit(
        self,
        dataset: Dataset,
        *,
        epochs: int = 1,
        batch_size: int = 32,
        val_split: float = 0.0,
        shuffle: bool = True,
        on_batch: Callable[[Report], object] | None = None,
        on_epoch: Callable[[Trainer], object] | None = None,
        progress: bool = True,
    ) -> History:
        """Train until `epochs` epochs are finished in total, and return the history. Raises as `epoch` does.

        The data is shuffled once and its last fraction `val_split` is held out, so the validation set is constant.
        """
        epochs = validate_integer("epochs", epochs, minimum=0)
        split = _compute_training_size(dataset, val_split)
        seed = self._state.seed
        dataset = dataset.shuffled(seed) if shuffle else dataset
        self._stop_requested = False
        with _open_progress_bar(progress, epochs * len(dataset)) as update_bar:

            def handle_batch(report: Report) -> None:
                if update_bar:
                    title = f"Epoch {report.epoch}/{epochs}, {'training' if report.training else 'validating'}"
                    update_bar(title, (report.epoch - 1) * len(dataset) + report.done, report.result)
                if on_batch:
                    on_batch(report)

            while (epoch_index := len(self._state.history)) < epochs and not self._stop_requested:
                epoch_dataset = dataset.shuffled((seed, epoch_index), split) if shuffle and epoch_index else dataset
                self.epoch(epoch_dataset, batch_size, split, handle_batch if update_bar or on_batch else None)
                if on_epoch and self._state.unfinished_epoch is None:
                    on_epoch(self)
        return self.history


def fit(
    model: nn.Module,
    dataset: Dataset,
    loss: str | Loss | LossFunction = "mse",
    optimizer: Optimizer | None = None,
    *,
    accumulate: int = 1,
    static: bool = True,
    seed: int = 0,
    resume: str | PathLike[str] | None = None,
    **options: Any,
) -> History:
    """Train `model` in place with a new `Trainer`, restored from the state file `resume` if given; return the history.

    `options` are passed to `Trainer.fit`. Raises `InputError` for an invalid argument or state file, and
    `NonFiniteError` for an infinite or NaN loss or gradient.
    """
    trainer = Trainer(model, loss, optimizer, accumulate=accumulate, static=static, seed=seed)
    return (trainer if resume is None else trainer.load(resume)).fit(dataset, **options)


def _get_dataset_size(dataset: Dataset) -> int:
    if not isinstance(dataset, Dataset):
        raise InputError(f"dataset must be an optim.Dataset, not {type(dataset).__name__}.")
    return len(dataset)


def _compute_training_size(dataset: Dataset, val_split: float) -> int:
    """Return the number of training points. The validation set consists of complete shards."""
    shard_count = _get_dataset_size(dataset) // dataset.shard_size
    unit = "points" if dataset.shard_size == 1 else "shards"
    validation_count = compute_validation_size(validate_number("val_split", val_split, "[0, 1)"), shard_count, unit)
    return (shard_count - validation_count) * dataset.shard_size


@contextmanager
def _open_progress_bar(enabled: bool, total: int) -> Iterator[Callable[[str, int, Result], None] | None]:
    """Yield `update_bar(title, completed, result)`, or None unless `enabled` is true and stderr is a terminal."""
    if not enabled or not sys.stderr or not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeRemainingColumn

    # The bar gets the Result itself, so that its statistics are computed only on a redraw.
    columns = "{task.description}", BarColumn(20), TimeRemainingColumn(), "{task.fields[result]}"
    with Progress(
        *columns, console=Console(stderr=True), refresh_per_second=4, redirect_stdout=sys.stdout.isatty()
    ) as bar:
        task = bar.add_task("", total=total, result="")
        yield lambda title, completed, result: bar.update(task, description=title, completed=completed, result=result)
