"""Prefix caching: lookup of the KV pages that already hold the start of a sequence.

A page is identified by its tokens and a hash of all preceding tokens, so that any page can be evicted independently.
A page of an isolated prompt matches only a sequence that has all of the prompt's tokens in that page, so a hit never
confirms a guess of part of them.
"""

import hashlib
from array import array
from bisect import bisect_left, insort
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ropewalk.backends.interface import PAGE_SIZE

_TOKEN_BYTES = 8
_MISS = (0, -1)

_Siblings = list[tuple[bytes, int]]  # (token_bytes, page), sorted so that the best match is found by bisection


class PageHash(NamedTuple):
    """The cache key of a page."""

    parent_hash: bytes  # of the cache salt and all preceding pages
    token_bytes: bytes  # the page's token ids, as int64
    sequence_bytes: bytes  # `token_bytes`, followed by the page's tokens that are known but not counted
    required_bytes: bytes  # the prefix of `sequence_bytes` that another sequence must have to match this page at all


class PageHasher:
    """Computes the PageHash of each page of `tokens`, which may grow.

    `cache_salt` identifies the weights and the tenant. The first `isolated_token_count` tokens are an isolated prompt.
    """

    def __init__(self, cache_salt: bytes, tokens: Sequence[int], isolated_token_count: int = 0) -> None:
        self._parent_hashes = [cache_salt]
        self._tokens = tokens
        self._isolated_token_count = isolated_token_count

    def hash_page(self, page_index: int, token_count: int) -> PageHash:
        """Return the key of the page at `page_index`, counting only the first `token_count` tokens."""
        while len(self._parent_hashes) <= page_index:
            parent = self.hash_page(len(self._parent_hashes) - 1, token_count)
            self._parent_hashes.append(hashlib.sha256(parent.parent_hash + parent.token_bytes).digest())
        start = page_index * PAGE_SIZE
        sequence_bytes = array("q", self._tokens[start : start + PAGE_SIZE]).tobytes()
        return PageHash(
            parent_hash=self._parent_hashes[page_index],
            token_bytes=sequence_bytes[: max(0, token_count - start) * _TOKEN_BYTES],
            sequence_bytes=sequence_bytes,
            required_bytes=sequence_bytes[: max(0, self._isolated_token_count - start) * _TOKEN_BYTES],
        )


def _count_common_tokens(first: bytes, second: bytes) -> int:
    """Return the length of the common prefix of two `token_bytes`."""
    size = min(len(first), len(second)) // _TOKEN_BYTES
    if first.startswith(second) or second.startswith(first):
        return size
    return int((np.frombuffer(first, np.int64, size) != np.frombuffer(second, np.int64, size)).argmax())


def _find_best_sibling(siblings: _Siblings, token_bytes: bytes) -> tuple[int, int]:
    index = bisect_left(siblings, (token_bytes,))
    neighbors = siblings[max(0, index - 1) : index + 1]
    return max(((_count_common_tokens(tokens, token_bytes), page) for tokens, page in neighbors), default=_MISS)


class PrefixCache:
    """The hashed pages of one pool."""

    def __init__(self) -> None:
        self._pages_by_parent: dict[bytes, dict[bytes, _Siblings]] = {}  # by `parent_hash`, then by `required_bytes`
        self._page_hashes: dict[int, PageHash] = {}

    def __contains__(self, page: int) -> bool:
        return page in self._page_hashes

    def find_best_match(self, page_hash: PageHash) -> tuple[int, int]:
        """Return the longest common prefix with any cached page, as (token count, page). The count is 0 on a miss."""
        matches = (
            _find_best_sibling(siblings, page_hash.token_bytes)
            for required_bytes, siblings in self._pages_by_parent.get(page_hash.parent_hash, {}).items()
            if page_hash.sequence_bytes.startswith(required_bytes)
        )
        return max(matches, default=_MISS)

    def add_page(self, page_hash: PageHash, page: int) -> list[int]:
        """Add `page`, unless a cached page already has all its tokens. Return the pages that it makes redundant.

        Only pages with equal `required_bytes` replace each other, or a retry's hit would depend on other prompts.
        """
        token_bytes = page_hash.token_bytes
        siblings = self._pages_by_parent.setdefault(page_hash.parent_hash, {}).setdefault(page_hash.required_bytes, [])
        if siblings and _find_best_sibling(siblings, token_bytes)[0] * _TOKEN_BYTES == len(token_bytes):
            return []
        index = bisect_left(siblings, (token_bytes,))
        redundant = [other for tokens, other in siblings[max(0, index - 1) : index] if token_bytes.startswith(tokens)]
        insort(siblings, (token_bytes, page))
        self._page_hashes[page] = page_hash
        return redundant

    def remove_page(self, page: int) -> None:
        """Remove `page`, which must be cached."""
        page_hash = self._page_hashes.pop(page)
        sibling_groups = self._pages_by_parent[page_hash.parent_hash]
        siblings = sibling_groups[page_hash.required_bytes]
        del siblings[bisect_left(siblings, (page_hash.token_bytes, page))]
        if not siblings:
            del sibling_groups[page_hash.required_bytes]
        if not sibling_groups:
            del self._pages_by_parent[page_hash.parent_hash]


def get_first_visible_page(token_index: int, window: int | None) -> int:
    """Return the index of the first page that the token at `token_index` attends to, given a sliding `window`."""
    return max(0, token_index + 1 - window) // PAGE_SIZE if window else 0


def find_longest_cache_hit(match_counts: Sequence[Sequence[int]], windows: Sequence[int | None]) -> int:
    """Return the longest prefix, in tokens, for which every pool has all the pages inside its window.

    `match_counts[pool][page_index]` is the number of that page's tokens that the pool has cached.
    """
    for page_index in reversed(range(len(match_counts[0]))):
        last_page_count = min(counts[page_index] for counts in match_counts)
        length = page_index * PAGE_SIZE + last_page_count
        visible_counts = (
            counts[get_first_visible_page(length, window) : page_index]
            for counts, window in zip(match_counts, windows, strict=True)
        )
        if last_page_count and all(min(counts, default=PAGE_SIZE) == PAGE_SIZE for counts in visible_counts):
            return length
    return 0
