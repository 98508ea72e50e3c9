"""Tokenizes large amounts of text: word by word through a cache, or a long document in bounded pieces."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain

from ropewalk.text import Tokenizer
from ropewalk.text.tokenizer.encoder import Encoder
from ropewalk.text.tokenizer.tokenizer import SPACE_SYMBOL

_WORD_BOUNDARY = re.compile(r" (?<=\w )(?=\S)")  # the space is matched first, which is faster than a leading lookbehind
_LAST_WORD_BOUNDARY = re.compile(r".*\w(?= \S)", re.DOTALL)
_LAST_LINE_BOUNDARY = re.compile(r".*\n(?=\S)", re.DOTALL)
_MAX_CACHED_WORD_COUNT = 1 << 18
_MAX_CACHED_WORD_LENGTH = 48
_PIECE_CHARACTERS = 1 << 16
_PROBE_TEXT = "user\nI'LL say it's 12 345 or 3.14 (a/b) _x_ y...\n z  two\tnaïve ﬁ 日本語 の 🦙 é 9 $9x of the end "


class _WordTable(dict[str, list[int]]):
    """Maps a word to the ids of `prefix` and that word. A dictionary look-up runs no Python code for a known word."""

    def __init__(self, encoder: Encoder, prefix: str) -> None:
        self._encoder = encoder
        self._prefix = prefix

    def __missing__(self, word: str) -> list[int]:
        (token_ids,) = self._encoder.encode([self._prefix + word])
        if len(self) >= _MAX_CACHED_WORD_COUNT:
            self.clear()
        if len(word) <= _MAX_CACHED_WORD_LENGTH:
            self[word] = token_ids
        return token_ids


class WordCache:
    """Encodes text segments without special tokens, to the same ids as the tokenizer.

    Words are encoded separately only if no token spans a word boundary, and a probe text confirms the result.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._encoder = tokenizer.encoder
        vocabulary = tokenizer.vocabulary
        self._word_prefix = "" if vocabulary.space_prefix else " "
        self._first_words = _WordTable(self._encoder, "")
        self._later_words = _WordTable(self._encoder, self._word_prefix)
        space = "Ġ" if vocabulary.byte_level else SPACE_SYMBOL
        candidates = (index for index, text in enumerate(vocabulary.tokens) if space in text[1:] or " " in text[1:])
        texts = (vocabulary.get_token_bytes(index).decode(errors="replace") for index in candidates)
        has_spanning_token = any(re.search(r"[\w\ufffd] ", text) for text in texts)
        expected_ids = self._encoder.encode([_PROBE_TEXT])[0]
        self._splits_words = not has_spanning_token and self._encode_words(_PROBE_TEXT) == expected_ids

    def encode_segment(self, segment: str) -> list[int]:
        return self._encode_words(segment) if self._splits_words else self._encoder.encode([segment])[0]

    def split_document(self, chunks: Iterable[str]) -> Iterator[str]:
        """Regroup `chunks` into pieces that can be encoded separately: at a word's start, or else at a line's."""
        pending = ""
        for chunk in chunks:
            pending += chunk
            start = 0
            while len(pending) - start > _PIECE_CHARACTERS:
                window = pending[start : start + _PIECE_CHARACTERS]
                word_match = _LAST_WORD_BOUNDARY.match(window)
                match = word_match or _LAST_LINE_BOUNDARY.match(window)
                piece = match[0] if match else window
                yield piece
                start += len(piece) + (bool(word_match) and not self._word_prefix)  # the encoder restores this space
            pending = pending[start:]
        yield pending

    def _encode_words(self, segment: str) -> list[int]:
        first_word, *words = _WORD_BOUNDARY.split(segment)
        return list(chain(self._first_words[first_word], *map(self._later_words.__getitem__, words)))
