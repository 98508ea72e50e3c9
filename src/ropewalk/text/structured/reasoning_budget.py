"""Ends a model's reasoning after a number of tokens, by forcing the tokens that close the block."""

from collections import deque

import numpy as np
from numpy.typing import NDArray

from ropewalk.text.detokenizer import IncrementalDetokenizer
from ropewalk.text.parsers.reasoning import ReasoningParser
from ropewalk.text.structured.matcher import GrammarConstraint, TokenTrie


class ReasoningBudgetConstraint:
    """Adds a limit of `budget` reasoning tokens to `inner`. `detokenizer` must receive each token before this does."""

    def __init__(
        self,
        token_trie: TokenTrie,
        parser: ReasoningParser,
        detokenizer: IncrementalDetokenizer,
        budget: int,
        inner: GrammarConstraint | None,
    ) -> None:
        self._mask_word_count = token_trie.mask_word_count
        self._closing_ids = token_trie.encode_output(parser.end_marker + parser.separator)
        self._detokenizer = detokenizer
        self._budget = budget
        self._inner = inner
        self._forced_ids: deque[int] = deque()

    @property
    def finished(self) -> bool:
        return bool(self._inner and self._inner.finished)

    def compute_token_mask(self) -> NDArray[np.uint32] | None:
        detokenizer = self._detokenizer
        is_exhausted = detokenizer.is_reasoning and detokenizer.reasoning_token_count >= self._budget
        if is_exhausted and not self._forced_ids and detokenizer.is_at_character_boundary:
            self._forced_ids.extend(self._closing_ids)
        if not self._forced_ids:
            return self._inner.compute_token_mask() if self._inner else None
        mask = np.zeros(self._mask_word_count, np.uint32)
        mask[self._forced_ids[0] // 32] = 1 << self._forced_ids[0] % 32
        return mask

    def accept_token(self, token_id: int) -> None:
        if self._forced_ids:
            self._forced_ids.popleft()
        if self._inner:
            self._inner.accept_token(token_id)

    def get_forced_tokens(self) -> list[int]:
        return list(self._forced_ids) or (self._inner.get_forced_tokens() if self._inner else [])
