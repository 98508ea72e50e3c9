"""Hyperparameter schedules. An argument that is out of range raises `InputError`."""

import math
from collections.abc import Callable
from typing import Literal

from ropewalk.errors import InputError
from ropewalk.validation import validate_integer, validate_number

Schedule = Callable[[int, int], float]  # takes the optimizer step and the epoch, which both count from 1
Unit = Literal["step", "epoch"]


def _make_schedule(per: Unit, compute_value: Callable[[int], float]) -> Schedule:
    """`compute_value` takes the number of completed steps or epochs."""
    if per not in ("step", "epoch"):
        raise InputError(f"per must be 'step' or 'epoch', not {per!r}.")
    return lambda step, epoch: compute_value((step if per == "step" else epoch) - 1)


def _make_decay_schedule(start: float, length: int, end: float, per: Unit, curve: Callable[[float], float]) -> Schedule:
    """`curve` maps the progress, from 0 to 1, to the remaining fraction of `start - end`."""
    start = validate_number("start", start, "[0, inf)")
    length = validate_integer("length", length)
    end = validate_number("end", end, "[0, inf)")
    return _make_schedule(per, lambda elapsed: end + (start - end) * curve(min(elapsed / length, 1)))


def linear(start: float, length: int, end: float = 0.0, per: Unit = "step") -> Schedule:
    """Return a linear schedule from `start` that reaches `end` after `length` steps or epochs and then is constant."""
    return _make_decay_schedule(start, length, end, per, lambda progress: 1 - progress)


def cosine(start: float, length: int, end: float = 0.0, per: Unit = "step") -> Schedule:
    """Return a cosine schedule from `start` that reaches `end` after `length` steps or epochs and then is constant."""
    return _make_decay_schedule(start, length, end, per, lambda progress: (1 + math.cos(math.pi * progress)) / 2)


def exponential(start: float, factor: float, per: Unit = "step") -> Schedule:
    """Return a schedule that begins at `start` and is multiplied by `factor` after each step or epoch."""
    start = validate_number("start", start, "[0, inf)")
    factor = validate_number("factor", factor, "(0, 1]")
    return _make_schedule(per, lambda elapsed: start * factor**elapsed)


def warmup(steps: int, then: float | Schedule) -> Schedule:
    """Return a schedule that rises linearly for `steps` steps to the first value of `then`, and then follows `then`."""
    steps = validate_integer("steps", steps)
    main_schedule = then if callable(then) else linear(then, 1, then)
    return lambda step, epoch: main_schedule(max(step - steps, 1), epoch) * min(step / steps, 1)
