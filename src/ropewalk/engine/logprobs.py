"""Logsumexp and KL divergence over rows of logits, in native code.

NumPy would take a third as long for these reductions as a small model takes for its forward pass.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ropewalk import tensor as T
from ropewalk.errors import NonFiniteError
from ropewalk.tensor.program import ProgramCache, get_input_specs
from ropewalk.tensor.reductions import reduce_row_max, reduce_row_sum


def validate_finite(values: NDArray[Any]) -> NDArray[Any]:
    """Return `values`, which are logits or derive from them. Raise NonFiniteError if any is infinite or NaN."""
    if not np.isfinite(values).all():
        raise NonFiniteError("The model's logits are infinite or NaN. Its weights may be damaged.")
    return values


def _compute_softmax_terms(logits: T.Array) -> tuple[T.Array, T.Array, T.Array]:
    """Return exp(logits - max), its row sums, and the logsumexp of each row, all in float64."""
    max_logits = reduce_row_max(logits)
    weights = T.exp(logits - max_logits).astype(np.float64)
    weight_sums = reduce_row_sum(weights)
    return weights, weight_sums, max_logits.astype(np.float64) + T.log(weight_sums)


def compute_logsumexp(logits: T.Array) -> list[T.Array]:
    """Return [logsumexp] for each row. Subtracting it from the row's logits gives log-probabilities."""
    return [_compute_softmax_terms(logits)[2]]


def compute_kl_divergence(reference: T.Array, other: T.Array) -> list[T.Array]:
    """Return [KL(reference ‖ other), logsumexp(reference), logsumexp(other)] for each row of the two logit arrays."""
    weights, weight_sums, reference_logsumexp = _compute_softmax_terms(reference)
    other_logsumexp = _compute_softmax_terms(other)[2]
    weighted_differences = T.where(weights == 0, 0, weights * (reference - other).astype(np.float64))
    divergence = reduce_row_sum(weighted_differences) / weight_sums - (reference_logsumexp - other_logsumexp)
    return [divergence, reference_logsumexp, other_logsumexp]


class RowReducer:
    """Compiles `function` and applies it to [row_count, vocab_size] arrays without copying them. Not thread-safe."""

    def __init__(self, backend: T.Backend, function: Callable[..., list[T.Array]]) -> None:
        self._compile_program = partial(T.Program.from_function, backend, function)
        self._programs: ProgramCache[T.Program] = ProgramCache()

    def __call__(self, *logits: NDArray[np.float32]) -> NDArray[np.float64]:
        """Return [output_count, row_count]. Raise NonFiniteError if an output is not finite."""
        results: list[NDArray[Any]] = []
        while remaining_count := len(logits[0]):
            row_count = 1 << (remaining_count.bit_length() - 1)  # powers of two limit the number of programs
            inputs = [array[:row_count] for array in logits]
            specs = get_input_specs(inputs)
            program = self._programs.get_or_build(specs, partial(self._compile_program, specs))
            results.append(np.hstack(program(*inputs) or ()))
            logits = tuple(array[row_count:] for array in logits)
        return validate_finite(np.vstack(results).T)
