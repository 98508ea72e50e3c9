"""The base class of subword encoders, which defers indexing the full vocabulary until after the first prompt."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import compress
from operator import itemgetter

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from ropewalk import concurrency

type EncodeFunction = Callable[[str], list[int]]

# Characters. Searching a longer prompt for tokens approaches the cost of indexing the full vocabulary.
_MAX_SHORT_PROMPT_LENGTH = 8192
# Characters of a token that are looked up in a set before the prompt is searched for the full token.
_PREFIX_LENGTH = 8
# An agent repeats its tools and history on every turn, so long segments are cached across prompts.
_MIN_CACHED_SEGMENT_LENGTH = 4096
_MAX_CACHED_TOKENS = 1 << 18


class Encoder(ABC):
    """Encodes text segments that contain no special token.

    Indexing the full vocabulary takes longer than the rest of start-up. Merges can only produce tokens that occur in
    the text, so the first prompt gets identical ids from an index of those few hundred tokens.
    """

    def __init__(self, tokens: Sequence[str], mergeable_mask: NDArray[np.bool_]) -> None:
        self._tokens = tokens
        self._mergeable_mask = mergeable_mask  # [token_count]: the tokens that merges may produce
        self._full_encode_function: EncodeFunction | None = None
        self._is_first_prompt = True
        self._long_segments: LRUCache[str, list[int]] = LRUCache(_MAX_CACHED_TOKENS, getsizeof=len)
        self._lock = concurrency.create_fork_safe_lock()

    @abstractmethod
    def _normalize_segment(self, segment: str) -> str:
        """Return `segment` in the notation of the vocabulary's token texts."""

    @abstractmethod
    def _build_encode_function(self, token_ids: list[int]) -> EncodeFunction:
        """Return a function that encodes one segment using only `token_ids`."""

    def encode(self, segments: Sequence[str]) -> list[list[int]]:
        """Return the token ids of each segment."""
        if not segments:
            return []
        # Memoized: if newlines are special tokens, a text can split into many short segments, mostly duplicates.
        return list(map(cache(partial(self._encode_segment, self._get_encode_function(segments))), segments))

    def _encode_segment(self, encode: EncodeFunction, segment: str) -> list[int]:
        if len(segment) < _MIN_CACHED_SEGMENT_LENGTH:
            return encode(segment)
        key = hashlib.sha256(segment.encode(errors="surrogatepass")).hexdigest()
        with self._lock:
            token_ids = self._long_segments.get(key)
        if token_ids is None:
            token_ids = encode(segment)
            if 0 < len(token_ids) <= _MAX_CACHED_TOKENS:
                with self._lock:
                    self._long_segments[key] = token_ids
        return token_ids

    def _get_encode_function(self, segments: Sequence[str]) -> EncodeFunction:
        with self._lock:
            is_first_prompt = self._is_first_prompt
            self._is_first_prompt = False
            if is_first_prompt and sum(map(len, segments)) <= _MAX_SHORT_PROMPT_LENGTH:
                text = "".join(map(self._normalize_segment, segments))
                return self._build_encode_function(self._find_occurring_tokens(text))
            if self._full_encode_function is None:
                self._full_encode_function = self._build_encode_function(np.flatnonzero(self._mergeable_mask).tolist())
            return self._full_encode_function

    def _find_occurring_tokens(self, text: str) -> list[int]:
        """Return the ids of the mergeable tokens that are substrings of `text`."""
        lengths = range(1, _PREFIX_LENGTH + 1)
        substrings = {text[start : start + length] for start in range(len(text)) for length in lengths}
        # `map` over built-ins executes no bytecode per token.
        prefix_occurs = map(substrings.__contains__, map(itemgetter(slice(_PREFIX_LENGTH)), self._tokens))
        candidates = compress(range(len(self._tokens)), prefix_occurs)
        return [
            token_id for token_id in candidates if self._mergeable_mask[token_id] and self._tokens[token_id] in text
        ]
