"""Tokenized training data."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ropewalk.engine.multimodal import PlaceholderRange


class RolloutPrompt(NamedTuple):
    """What a reward needs besides a sampled completion."""

    text: str  # the last user message
    reference: str  # the expected answer, or "" if the record has none
    record: Mapping[str, Any]


class Example(NamedTuple):
    """One tokenized training sequence."""

    token_ids: NDArray[np.int32]  # -1 at the position of each image embedding
    loss_mask: NDArray[np.bool_]  # whether token i is a target of tokens [0, i)
    placeholders: Sequence[PlaceholderRange] = ()
    bidirectional: bool = False  # whether the tokens of an image attend to each other in both directions
    rollout_prompt: RolloutPrompt | None = None


type Sample = tuple[Example, ...]  # the unit of a batch: one example, or several that an objective compares


def count_common_tokens(sequences: Sequence[NDArray[np.int32]]) -> int:
    """Return the length of the longest prefix that all `sequences` share."""
    length = min(map(len, sequences))
    is_equal = (np.stack([sequence[:length] for sequence in sequences]) == sequences[0][:length]).all(axis=0)
    return length if is_equal.all() else int(is_equal.argmin())
