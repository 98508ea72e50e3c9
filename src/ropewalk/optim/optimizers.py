"""Optimizers and gradient clipping. An optimizer holds only hyperparameters; the trainer stores the moments."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import ClassVar

from numpy.typing import DTypeLike

from ropewalk import tensor as T
from ropewalk.errors import InputError
from ropewalk.optim.schedules import Schedule
from ropewalk.validation import validate_number

_MIN_EPS = 1e-19  # prevents division by 0 when a gradient's square underflows in float32
_VALID_INTERVALS = {
    "lr": "[0, inf)",
    "weight_decay": "[0, 1]",
    "clip_norm": "(0, inf]",
    "beta1": "[0, 1)",
    "beta2": "[0, 1)",
    "eps": "[0, inf)",
}


def _validate_hyperparameter(name: str, value: float, name_suffix: str = "") -> float:
    return validate_number(name + name_suffix, value, _VALID_INTERVALS.get(name, "(-inf, inf)"))


@dataclass(frozen=True)
class Optimizer(ABC):
    """An update rule. Each hyperparameter is a number or a schedule; a value out of range raises `InputError`.

    Gradients whose global norm exceeds `clip_norm` are scaled down to that norm.
    """

    moment_count: ClassVar[int] = 0  # state arrays per parameter

    lr: float | Schedule = 1e-3
    weight_decay: float | Schedule = 0.0
    clip_norm: float | Schedule = math.inf

    def __post_init__(self) -> None:
        self.get_hyperparameters(1, 1)  # validates them
        if self.lr == 0:
            raise InputError("lr must be above 0; only a schedule may reach 0.")

    @cached_property
    def _constants_and_schedules(self) -> tuple[dict[str, float], dict[str, Schedule]]:
        """Cached, so that the constants are validated only once."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        constants = {
            name: _validate_hyperparameter(name, value) for name, value in values.items() if not callable(value)
        }
        return constants, {name: value for name, value in values.items() if name not in constants}

    def get_hyperparameters(self, step: int, epoch: int) -> dict[str, float]:
        """Return the hyperparameters at `step` and `epoch`. Raises `InputError` if a scheduled one is out of range."""
        constants, schedules = self._constants_and_schedules
        return constants | {
            name: _validate_hyperparameter(name, schedule(step, epoch), f" at step {step}")
            for name, schedule in schedules.items()
        }

    @staticmethod
    @abstractmethod
    def compute_coefficients(hyperparameters: dict[str, float], step: int) -> tuple[float, ...]:
        """Return the scalars that `update_parameter` needs for a parameter's update number `step`, counted from 1.

        They are program inputs, so new values cause no recompilation.
        """

    @staticmethod
    @abstractmethod
    def update_parameter(
        parameter: T.Array, gradient: T.Array, moments: Sequence[T.Array], coefficients: Sequence[T.Array]
    ) -> list[T.Array]:
        """Return the updated parameter, followed by its updated moments."""


@dataclass(frozen=True)
class SGD(Optimizer):
    """Stochastic gradient descent with decoupled weight decay and no momentum."""

    @staticmethod
    def compute_coefficients(hyperparameters: dict[str, float], step: int) -> tuple[float, ...]:
        lr = hyperparameters["lr"]
        return 1 - lr * hyperparameters["weight_decay"], lr

    @staticmethod
    def update_parameter(
        parameter: T.Array, gradient: T.Array, moments: Sequence[T.Array], coefficients: Sequence[T.Array]
    ) -> list[T.Array]:
        decay, lr = coefficients
        return [parameter * decay - lr * gradient]


@dataclass(frozen=True)
class AdamW(Optimizer):
    """Adam with decoupled weight decay."""

    moment_count: ClassVar[int] = 2

    beta1: float | Schedule = 0.9
    beta2: float | Schedule = 0.999
    eps: float | Schedule = 1e-8

    @staticmethod
    def compute_coefficients(hyperparameters: dict[str, float], step: int) -> tuple[float, ...]:
        lr = hyperparameters["lr"]
        beta1, beta2 = hyperparameters["beta1"], hyperparameters["beta2"]
        # Both bias corrections are folded into step_size and eps.
        sqrt_correction2 = math.sqrt(1 - beta2**step)
        step_size = lr * sqrt_correction2 / (1 - beta1**step)
        eps = max(hyperparameters["eps"] * sqrt_correction2, _MIN_EPS)
        return 1 - lr * hyperparameters["weight_decay"], step_size, eps, beta1, 1 - beta1, beta2, 1 - beta2

    @staticmethod
    def update_parameter(
        parameter: T.Array, gradient: T.Array, moments: Sequence[T.Array], coefficients: Sequence[T.Array]
    ) -> list[T.Array]:
        first_moment, second_moment = moments
        decay, step_size, eps, beta1, one_minus_beta1, beta2, one_minus_beta2 = coefficients
        first_moment = beta1 * first_moment + one_minus_beta1 * gradient
        second_moment = beta2 * second_moment + one_minus_beta2 * gradient * gradient
        parameter = parameter * decay - step_size * first_moment / (T.sqrt(second_moment) + eps)
        return [parameter, first_moment, second_moment]


def compute_global_norm(gradients: Sequence[T.Array], dtype: DTypeLike) -> T.Array:
    """Return the L2 norm over all elements of `gradients`, as a scalar of `dtype`."""
    return T.sqrt(sum(_sum_squares(gradient).astype(dtype) for gradient in gradients))


def _sum_squares(gradient: T.Array) -> T.Array:
    """Reduces each row first, so that the squares are not materialized."""
    return (T.square(gradient).sum(-1) if gradient.ndim > 1 else T.square(gradient)).sum()


def compute_clip_scale(gradient_norm: T.Array, clip_norm: T.Array) -> T.Array:
    """Return the factor, at most 1, that limits a gradient's global norm to `clip_norm`."""
    return T.where(gradient_norm > clip_norm, clip_norm / gradient_norm, 1)


def apply_gradients(
    optimizer_type: type[Optimizer],
    *,
    parameters: Sequence[T.Array],
    gradients: Sequence[T.Array],
    gradient_scale: T.Array,
    moments: Sequence[T.Array],
    coefficients: Sequence[Sequence[T.Array]],
) -> list[T.Array]:
    """Build one optimizer step, and return each updated parameter followed by its updated moments.

    Every gradient is first multiplied by `gradient_scale`. For each parameter, `moments` has `moment_count`
    consecutive arrays and `coefficients` has one row.
    """
    moment_count = optimizer_type.moment_count
    results: list[T.Array] = []
    for index, (parameter, gradient, row) in enumerate(zip(parameters, gradients, coefficients, strict=True)):
        scaled_gradient = gradient * gradient_scale.astype(gradient.dtype)
        parameter_moments = moments[index * moment_count : (index + 1) * moment_count]
        results += optimizer_type.update_parameter(parameter, scaled_gradient, parameter_moments, row)
    return results
