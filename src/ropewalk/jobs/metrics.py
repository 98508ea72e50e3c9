"""Evaluation metrics with 95% confidence intervals. Rows are the independent samples."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

_Z = NormalDist().inv_cdf(0.975)
OTHER_CLASS = "(other)"  # a reply that is none of the classes


@dataclass(frozen=True)
class Estimate:
    """A metric over `count` rows, and its 95% confidence interval, whose bounds are None for a single loss."""

    value: float
    low: float | None
    high: float | None
    count: int


def estimate_proportion(success_count: int, count: int) -> Estimate | None:
    """Return the proportion with Wilson's score interval, or None if `count` is 0."""
    if not count:
        return None
    center = (success_count + _Z**2 / 2) / (count + _Z**2)
    radius = _Z * math.sqrt(success_count * (count - success_count) / count + _Z**2 / 4) / (count + _Z**2)
    return Estimate(success_count / count, max(0.0, center - radius), min(1.0, center + radius), count)


def estimate_ratio(totals: Sequence[float], weights: Sequence[float]) -> Estimate | None:
    """Return sum(totals) / sum(weights), with the normal interval of the delta method, or None without rows."""
    if not (count := len(totals)):
        return None
    value = math.fsum(totals) / math.fsum(weights)
    if count == 1:
        return Estimate(value, None, None, count)
    residuals = np.asarray(totals, np.float64) - value * np.asarray(weights, np.float64)
    radius = _Z * math.sqrt(count / (count - 1) * float(residuals @ residuals)) / math.fsum(weights)
    return Estimate(value, value - radius, value + radius, count)


@dataclass(frozen=True)
class ClassMetrics:
    precision: Estimate | None  # None if the class was never predicted
    recall: Estimate | None


def compute_class_metrics(
    pair_counts: Counter[tuple[str, str]],
) -> tuple[dict[str, ClassMetrics], dict[str, dict[str, int]]]:
    """Return the metrics of each expected class, and `confusion[expected][predicted]`."""
    classes = sorted({expected for expected, _ in pair_counts})
    confusion = {expected: dict.fromkeys([*classes, OTHER_CLASS], 0) for expected in classes}
    for (expected, predicted), count in pair_counts.items():
        confusion[expected][predicted if predicted in confusion else OTHER_CLASS] += count
    metrics = {
        name: ClassMetrics(
            precision=estimate_proportion(confusion[name][name], sum(row[name] for row in confusion.values())),
            recall=estimate_proportion(confusion[name][name], sum(confusion[name].values())),
        )
        for name in classes
    }
    return metrics, confusion
