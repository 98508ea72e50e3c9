"""Measures a model's perplexity on a text, and its KL divergence from another model.

The method is llama-perplexity's: full, non-overlapping windows, each scored on its second half.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ropewalk.backends import open_backend
from ropewalk.engine.input_validation import validate_int32
from ropewalk.engine.logprobs import RowReducer, compute_kl_divergence
from ropewalk.engine.model import Model
from ropewalk.errors import InputError

DEFAULT_WINDOW = 512
_MIN_WINDOW = 5  # scores two tokens, the minimum for a standard error

type Logits = NDArray[np.float32]


@dataclass(frozen=True)
class Comparison:
    """The field names are keys of `ropewalk perplexity --json`."""

    perplexity: float  # of the reference model
    kl: float  # the mean of KL(reference ‖ model), in nats
    kl_error: float
    kl_99th_percentile: float
    kl_largest: float
    agreement: float  # the fraction of positions with the same top-1 token


@dataclass(frozen=True)
class Perplexity:
    """The field names are keys of `ropewalk perplexity --json`."""

    perplexity: float
    error: float  # the standard error
    window: int
    windows: int
    scored_tokens: int
    text_tokens: int
    against: Comparison | None


def perplexity(
    model: Model,
    text: str,
    *,
    against: Model | None = None,
    window: int | None = None,
    chunks: int | None = None,
    threads: int | None = None,
    progress: Callable[[int, int, float], None] | None = None,
) -> Perplexity:
    """Return the perplexity of `model` on `text`.

    Args:
        model: A model from `ropewalk.load`.
        text: The text to score. Control tokens in it are not parsed.
        against: The reference model, usually the unquantized one. It must have the same tokenizer.
        window: The tokens in each window. The default is 512, or less if the text or a context is shorter.
        chunks: The maximum number of windows.
        threads: For comparing logits. Pass the models' thread count.
        progress: Called with the number of windows scored, their total, and the perplexity so far.

    Raises:
        InputError: If `text` is shorter than a window, the tokenizers differ, or an option is invalid.
    """
    if not isinstance(model, Model) or not isinstance(against, Model | None):
        raise InputError("perplexity takes models that ropewalk.load returned, not their names.")
    token_ids = model.tokenize(text, special=False)
    if against and (
        against.info.vocabulary != model.info.vocabulary or against.tokenize(text, special=False) != token_ids
    ):
        raise InputError(
            f"{model.info.name} and {against.info.name} have different tokens, so they cannot be compared."
        )
    if window is None:
        window = min(DEFAULT_WINDOW, len(token_ids), model.info.context, (against or model).info.context)
    if len(token_ids) < (min_token_count := max(window, _MIN_WINDOW)):
        raise InputError(f"The text has {len(token_ids)} tokens, but a window takes {min_token_count}.")
    window = validate_int32("window", window, _MIN_WINDOW)
    window_count = len(token_ids) // window
    if chunks is not None:
        window_count = min(window_count, validate_int32("chunks", chunks, minimum=1))

    bos_ids = model.tokenize("")[:1]  # a BOS replaces the first token of each window
    start = window // 2 + 1
    kl_reducer = RowReducer(open_backend(threads), compute_kl_divergence)
    metrics = np.empty((4 if against else 1, window_count, window - start))
    loss_sum = 0.0
    for index in range(window_count):
        window_ids = bos_ids + token_ids[index * window + len(bos_ids) : (index + 1) * window]
        if against:
            metrics[:, index] = _compare_window(kl_reducer, model, against, window_ids, start)
        else:
            metrics[:, index] = -model.score(window_ids, start=start)
        loss_sum += metrics[0, index].mean()
        if progress:
            progress(index + 1, window_count, float(np.exp(loss_sum / (index + 1))))

    losses, *comparison_metrics = metrics.reshape(len(metrics), -1)
    value = float(np.exp(losses.mean()))
    return Perplexity(
        perplexity=value,
        error=value * _compute_standard_error(losses),
        window=window,
        windows=window_count,
        scored_tokens=len(losses),
        text_tokens=len(token_ids),
        against=_summarize_comparison(*comparison_metrics) if against else None,
    )


def _compare_window(
    kl_reducer: RowReducer, model: Model, reference: Model, token_ids: list[int], start: int
) -> NDArray[np.float64]:
    """Return [4, tokens from `start`]: the loss of `model` and of `reference`, the KL divergence, top-1 agreement."""
    block_metrics = []
    targets = np.array(token_ids[start:])
    blocks = model.logit_blocks(token_ids[:-1], start=start - 1)
    reference_blocks = reference.logit_blocks(token_ids[:-1], start=start - 1)
    for logits, reference_logits in _align_blocks(blocks, reference_blocks):
        kl, reference_logsumexp, logsumexp = kl_reducer(reference_logits, logits)
        target_index = np.arange(len(kl)), targets[: len(kl)]
        targets = targets[len(kl) :]
        losses = logsumexp - logits[target_index]
        reference_losses = reference_logsumexp - reference_logits[target_index]
        agreement = logits.argmax(axis=1) == reference_logits.argmax(axis=1)
        block_metrics.append([losses, reference_losses, np.maximum(kl, 0), agreement])
    return np.concatenate(block_metrics, axis=1)


def _align_blocks(left_blocks: Iterator[Logits], right_blocks: Iterator[Logits]) -> Iterator[tuple[Logits, Logits]]:
    """Yield the same rows of both iterators, whose block boundaries may differ."""
    right = next(right_blocks)
    for left in left_blocks:
        while len(left):
            if not len(right):
                right = next(right_blocks)
            row_count = min(len(left), len(right))
            yield left[:row_count], right[:row_count]
            left = left[row_count:]
            right = right[row_count:]


def _summarize_comparison(
    reference_losses: NDArray[np.float64], kl: NDArray[np.float64], agreement: NDArray[np.float64]
) -> Comparison:
    return Comparison(
        perplexity=float(np.exp(reference_losses.mean())),
        kl=float(kl.mean()),
        kl_error=_compute_standard_error(kl),
        kl_99th_percentile=float(np.percentile(kl, 99)),
        kl_largest=float(kl.max()),
        agreement=float(agreement.mean()),
    )


def _compute_standard_error(values: NDArray[np.float64]) -> float:
    return float(values.std(ddof=1) / np.sqrt(len(values)))
