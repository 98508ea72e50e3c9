"""Draft tokens for speculative decoding, by n-gram lookup in the sequence itself.

A draft never changes the output, because every token is still sampled from its own row of logits.
"""

import sys
from collections.abc import Sequence

MAX_DRAFT_TOKENS = 15  # with the preceding token, a multiple of the register tile
# The range of the adaptive threshold: the shortest matching n-gram for which a draft is worth its cost.
_MIN_THRESHOLD = 4
_MAX_THRESHOLD = 24
_MAX_MATCH_LENGTH = 32


def _encode_as_string(tokens: Sequence[int]) -> str:
    return "".join([chr(token % sys.maxunicode) for token in tokens])


class NgramProposer:
    """Proposes the tokens that followed the longest earlier occurrence of the suffix of `tokens`.

    The caller appends to `tokens`. They are mirrored in a string, one character each, so that `rfind` does the search.
    """

    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = tokens
        self._text = ""
        self._threshold = _MIN_THRESHOLD
        self._last_draft_start = 0
        self._last_draft: list[int] = []

    def propose_tokens(self, max_count: int) -> list[int]:
        """Return up to `max_count` draft tokens, or none if no match is long enough."""
        self._update_threshold()
        self._text += _encode_as_string(self._tokens[len(self._text) :])
        match_length, match_end = self._find_longest_match()
        if not match_length:
            return []
        # A longer match is more likely to continue.
        ratio = match_length // self._threshold
        draft_length = min(max_count, 3 if ratio < 2 else 7 if ratio < 4 else MAX_DRAFT_TOKENS)
        continuation = self._tokens[match_end : match_end + draft_length]
        draft = [continuation[index % len(continuation)] for index in range(draft_length)]  # a short cycle repeats
        first_image_index = next((index for index, token in enumerate(draft) if token < 0), draft_length)
        self._last_draft_start = len(self._text)
        self._last_draft = draft[:first_image_index]
        return self._last_draft

    def _find_longest_match(self) -> tuple[int, int]:
        """Return the length and the end index of the longest earlier occurrence of a suffix, or (0, 0)."""
        text = self._text
        length = end = 0
        size = self._threshold
        while size <= _MAX_MATCH_LENGTH and (start := text.rfind(text[-size:], 0, end or len(text) - 1)) >= 0:
            length = size
            end = start + size
            while length < min(end, _MAX_MATCH_LENGTH) and text[end - length - 1] == text[-length - 1]:
                length += 1
            size = length + 1
        return length, end

    def _update_threshold(self) -> None:
        """Raise the threshold if the last draft was rejected early, and lower it if three tokens were accepted."""
        draft = self._last_draft
        self._last_draft = []
        actual = self._tokens[self._last_draft_start : self._last_draft_start + len(draft)]
        if actual[:2] != draft[: len(actual[:2])]:
            self._threshold = min(_MAX_THRESHOLD, self._threshold + 1)
        elif len(actual) > 2 and actual[:3] == draft[:3]:
            self._threshold = max(_MIN_THRESHOLD, self._threshold - 1)
