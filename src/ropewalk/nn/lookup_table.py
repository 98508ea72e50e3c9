"""An embedding table that is too large to load. Its rows are read on the host, and are an input of the program."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

MAX_HISTORY_LENGTH = 8
NO_TOKEN = -1  # in a token window: before the start of the sequence
IMAGE_TOKEN = -2
VIDEO_TOKEN = -3
MIN_IMAGE_PLACEHOLDER = -(2**62)  # the placeholder tokens of a video are below this, and those of an image are not

type TokenArray = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class LookupTable:
    """A table whose rows depend only on token ids. `ForwardBatch.lookup_rows` returns them in a forward pass.

    Attributes:
        read_rows: Maps row ids to [row_count, row_size].
        compute_row_ids: Maps token windows [token_count, history_length + 1], oldest token first, to row ids
            [token_count, rows_per_token].
        history_length: How many preceding tokens a window has, at most MAX_HISTORY_LENGTH.
    """

    read_rows: Callable[[TokenArray], NDArray[np.float32]]
    row_size: int
    compute_row_ids: Callable[[TokenArray], TokenArray]
    rows_per_token: int = 1
    history_length: int = 0

    @property
    def output_size(self) -> int:
        return self.rows_per_token * self.row_size

    def read_chunks(self, chunks: Sequence[tuple[Sequence[int], Sequence[int]]]) -> NDArray[np.float32]:
        """Return [token_count, output_size] for chunks of (preceding tokens, tokens). Image tokens are negative."""
        windows = [self._build_windows(preceding, tokens) for preceding, tokens in chunks]
        return self.read_rows(self.compute_row_ids(np.concatenate(windows)).ravel()).reshape(-1, self.output_size)

    def read_packed(self, token_ids: NDArray[np.integer], positions: NDArray[np.integer]) -> NDArray[np.float32]:
        """Like `read_chunks`, for concatenated sequences that each start at position 0."""
        sequences = np.split(token_ids, np.flatnonzero(positions == 0)[1:])
        return self.read_chunks([((), tokens.tolist()) for tokens in sequences])

    def _build_windows(self, preceding: Sequence[int], tokens: Sequence[int]) -> TokenArray:
        known = np.array([*preceding, *tokens], np.int64)
        known = np.where(known < MIN_IMAGE_PLACEHOLDER, VIDEO_TOKEN, np.where(known < 0, IMAGE_TOKEN, known))
        padded = np.concatenate([np.full(self.history_length, NO_TOKEN), known])
        return padded[np.arange(len(preceding), len(known))[:, None] + np.arange(self.history_length + 1)]
