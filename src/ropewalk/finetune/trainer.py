"""The training loop: steps, validation, early stopping and checkpoints."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from ropewalk.finetune.checkpoint import TrainingState, get_checkpoint_path, load_checkpoint, save_checkpoint
from ropewalk.finetune.data.example import Sample
from ropewalk.finetune.objectives.interface import Objective
from ropewalk.finetune.step import StepRunner, TaskExecutor, require_finite
from ropewalk.integer_math import ceil_div

_CHECKPOINT_INTERVAL_SECONDS = 120.0


@dataclass(frozen=True)
class TrainingResult:
    """The progress of a running or finished training run."""

    out: Path
    steps: int  # in the complete run, unless it stops early
    losses: list[float]  # one per completed step
    validation: dict[int, float]  # the validation loss, by the number of completed steps
    tokens_per_second: float  # over the steps that this process ran
    metrics: Sequence[Mapping[str, float]] = ()  # all metrics of each completed step
    validation_metrics: Mapping[int, Mapping[str, float]] = field(default_factory=dict)
    best_step: int | None = None  # the step whose parameters are written, if the best are kept
    objective: str = "sft"


class Trainer:
    """Minimizes `objective` over `training_samples`, and writes the result to `out`.

    `fingerprint` has the options and digests that a checkpoint must match.
    """

    def __init__(
        self,
        objective: Objective,
        training_samples: Sequence[Sample],
        validation_samples: Sequence[Sample],
        out: Path,
        fingerprint: Mapping[str, Any],
        on_note: Callable[[str], None],
        execute_tasks: TaskExecutor | None = None,
    ) -> None:
        self._objective = objective
        self._config = config = objective.config
        self._training_samples = training_samples
        self._validation_samples = validation_samples
        self._out = out
        self._checkpoint_path = get_checkpoint_path(out)
        self._fingerprint = fingerprint
        self._on_note = on_note
        assert config.steps
        self._total_steps = config.steps
        self._validation_interval = config.get_validation_interval(len(training_samples))
        optimizer = config.build_optimizer()
        self._step_runner = StepRunner(objective.model, optimizer, execute_tasks)
        parameters = objective.model.initialize_parameters(config.seed)
        moments = (np.zeros(len(parameters), np.float32) for _ in range(optimizer.moment_count))
        self.state = TrainingState(arrays=(parameters, *moments))
        self._token_count = 0
        self._training_seconds = 0.0

    def restore_checkpoint(self) -> None:
        """Continue from the checkpoint of `out`, if there is one."""
        if self._checkpoint_path.exists():
            self.state = load_checkpoint(self._checkpoint_path, self._fingerprint, initial_state=self.state)
            self._on_note(f"Resuming from step {self.state.step_count} of {self._total_steps}.")
        else:
            self._on_note(f"{self._checkpoint_path} does not exist, so training starts from step 0.")

    def run_training(
        self, on_step: Callable[[TrainingResult], None], save_every: int | None, chat_template: str | None
    ) -> TrainingResult:
        """Run the remaining steps, write `out` and delete the checkpoint. An interrupt saves a checkpoint."""
        last_save_time = time.monotonic()
        try:
            on_step(self.build_result())
            self._run_due_validation()  # the one before the first step, or one that Ctrl-C interrupted
            batches = self._iterate_batches()
            while self.state.step_count < self._total_steps and not self._should_stop_early():
                self._run_step(next(batches))
                self._run_due_validation()
                is_timer_expired = time.monotonic() - last_save_time > _CHECKPOINT_INTERVAL_SECONDS
                if self.state.step_count % save_every == 0 if save_every else is_timer_expired:
                    save_checkpoint(self._checkpoint_path, self.state, self._fingerprint)
                    last_save_time = time.monotonic()
                on_step(self.build_result())
            self._write_output(chat_template)
        except (KeyboardInterrupt, SystemExit):
            is_half_updated = self._step_runner.in_place_step > self.state.step_count
            if is_half_updated:
                self._on_note("Stopped during an update, so no checkpoint was saved. Any earlier one can be resumed.")
            elif self.state.step_count:
                save_checkpoint(self._checkpoint_path, self.state, self._fingerprint)
                self._on_note(
                    f"Stopped after step {self.state.step_count} of {self._total_steps}, and saved "
                    f"{self._checkpoint_path}. Pass resume=True (--resume) to continue."
                )
            raise
        self._checkpoint_path.unlink(missing_ok=True)
        return self.build_result()

    def build_result(self) -> TrainingResult:
        state = self.state
        return TrainingResult(
            out=self._out,
            steps=self._total_steps,
            losses=[metrics["loss"] for metrics in state.metrics],
            validation={step: metrics["loss"] for step, metrics in state.validation_metrics.items()},
            tokens_per_second=self._token_count / self._training_seconds if self._training_seconds else 0.0,
            metrics=state.metrics,
            validation_metrics=state.validation_metrics,
            best_step=None if state.best_parameters is None else state.best_step,
            objective=self._config.objective,
        )

    def _iterate_batches(self) -> Iterator[list[Sample]]:
        """Yield the batches from the current step on, with a new permutation in each epoch."""
        samples = self._training_samples
        batch_size = self._config.batch_size
        assert batch_size
        completed_epochs, first_batch = divmod(self.state.step_count, ceil_div(len(samples), batch_size))
        for epoch in count(completed_epochs + 1):
            order = np.random.default_rng([self._config.seed, epoch]).permutation(len(samples))
            for start in range(first_batch * batch_size, len(samples), batch_size):
                yield [samples[index] for index in order[start : start + batch_size].tolist()]
            first_batch = 0

    def _run_step(self, samples: Sequence[Sample]) -> None:
        start_time = time.monotonic()
        batch = self._objective.prepare_batch(self.state.parameters, samples, self.state.step_count + 1)
        self.state = self._step_runner.run_training_step(self.state, batch)
        self._training_seconds += time.monotonic() - start_time
        self._token_count += batch.token_count

    def _run_due_validation(self) -> None:
        state = self.state
        step = state.step_count
        is_due = step % self._validation_interval == 0 or step == self._total_steps
        if not self._validation_samples or not is_due or step in state.validation_metrics:
            return
        with np.errstate(all="ignore"):
            metrics = self._objective.compute_validation_metrics(state.parameters, self._validation_samples)
        require_finite(step, {"validation loss": metrics["loss"]})
        state = replace(state, validation_metrics={**state.validation_metrics, step: metrics})
        is_best = self._config.keep_best and state.best_step == step
        self.state = replace(state, best_parameters=state.parameters.copy()) if is_best else state

    def _should_stop_early(self) -> bool:
        if not self._config.early_stopping or (best_step := self.state.best_step) is None:
            return False
        return sum(step > best_step for step in self.state.validation_metrics) >= self._config.early_stopping

    def _write_output(self, chat_template: str | None) -> None:
        state = self.state
        parameters = state.parameters if state.best_parameters is None else state.best_parameters
        self._objective.model.write_parameters(self._out, parameters, chat_template)
        if state.step_count < self._total_steps:
            self._on_note(
                f"Stopped early after step {state.step_count} of {self._total_steps}: the validation loss did not "
                f"improve in early_stopping={self._config.early_stopping} validations."
            )
        if state.best_parameters is not None and (best_step := state.best_step):
            best_loss, initial_loss = (state.validation_metrics[step]["loss"] for step in (best_step, 0))
            self._on_note(
                f"Kept the parameters of step {best_step}, with validation loss {best_loss:.4f}. "
                f"Before training it was {initial_loss:.4f}."
            )
