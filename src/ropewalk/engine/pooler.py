"""Text embeddings: truncation of the inputs, and pooling and normalization of the hidden states."""

from collections import deque
from collections.abc import Generator, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ropewalk.engine.model_runner import MAX_LOGIT_ROWS, PoolingHead, StepOutput
from ropewalk.engine.multimodal import Prompt
from ropewalk.engine.outputs import OutputStream
from ropewalk.engine.request import Request
from ropewalk.errors import ContextLengthError, InputError, NonFiniteError
from ropewalk.formats.hf.pooling import PoolingType

_MAX_PENDING_REQUESTS = 2 * MAX_LOGIT_ROWS  # per `embed` call: enough to fill every step


class PoolingRequest(Request):
    """Sends the pooled hidden states of one text, leaving out its first `skipped_token_count` tokens."""

    def __init__(
        self, tokens: list[int], head: PoolingHead, skipped_token_count: int = 0, cache_salt: bytes | None = b""
    ) -> None:
        super().__init__(Prompt(tokens))
        self.cache_salt = cache_salt
        self.needs_all_rows = head.needs_all_rows
        self._is_mean = head.pooling_type is PoolingType.MEAN
        self._skipped_token_count = skipped_token_count
        self._pooled: NDArray[np.float32] | None = None

    @np.errstate(all="ignore")  # callers reject a non-finite result
    def process_output(self, output: StepOutput) -> None:
        hidden_states = output.rows
        if self._is_mean:
            first_index = self.computed_token_count - len(hidden_states)
            hidden_states = hidden_states[max(0, self._skipped_token_count - first_index) :]
            if self._pooled is not None:
                hidden_states = np.vstack([self._pooled, hidden_states])
            self._pooled = hidden_states.sum(axis=0)  # NumPy adds rows sequentially, so chunking has no effect
        elif self._pooled is None:
            self._pooled = hidden_states[0].copy()
        if not self.remaining_token_count:
            self.send_output(self._pooled / (len(self.tokens) - self._skipped_token_count if self._is_mean else 1))


def collect_outputs(streams: Iterable[OutputStream[Any]]) -> Generator[Any, None, None]:
    """Yield the single output of each stream in order, keeping up to _MAX_PENDING_REQUESTS submitted."""
    pending: deque[OutputStream[Any]] = deque()
    try:
        for stream in streams:
            pending.append(stream)
            stream.submit_request()
            if len(pending) == _MAX_PENDING_REQUESTS:
                yield next(pending[0])
                pending.popleft()
        yield from map(next, pending)
    finally:
        for stream in pending:
            stream.close()


def normalize_embedding(embedding: NDArray[np.floating]) -> NDArray[np.float64]:
    """Return `embedding` divided by its L2 norm, unless that is 0. Raise NonFiniteError if it is not finite."""
    values = embedding.astype(np.float64)
    norm = np.sqrt(np.square(values).sum())
    if not np.isfinite(norm):
        raise NonFiniteError("The model produced an embedding that is infinite or NaN. Its weights may be damaged.")
    return values / (norm or 1)


def fit_to_context(
    tokens: list[int], token_count: int, context_length: int, suffix_ids: list[int], name: str, truncate: bool
) -> NDArray[np.int32]:
    """Return `tokens`, truncated to `context_length` if `truncate` is set. Truncation preserves final `suffix_ids`.

    `token_count` is that of the whole text, as `tokenize_prefix` returns it.
    Raises InputError if `tokens` is empty, or ContextLengthError if it is too long. The messages start with `name`.
    """
    if not tokens:
        raise InputError(f"{name} is empty.")
    if not truncate and token_count > min(len(tokens), context_length):
        size = f"{token_count} tokens" if token_count == len(tokens) else "too many characters"
        raise ContextLengthError(
            f"{name} has {size}, but the context holds {context_length} tokens. Split it, or set truncate."
        )
    if len(tokens) > context_length:
        suffix = suffix_ids[-context_length:] if tokens[len(tokens) - len(suffix_ids) :] == suffix_ids else []
        tokens = tokens[: context_length - len(suffix)] + suffix
    return np.array(tokens, np.int32)
