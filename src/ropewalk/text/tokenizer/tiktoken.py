"""Reads a tiktoken.model, in which each line is a token's bytes in base64 and its rank."""

import base64
from collections.abc import Mapping

from ropewalk.text.tokenizer.tokenizer import encode_byte_level

_MAX_TOKEN_LENGTH = 1024  # bytes; bounds the quadratic search for merges
# The file has no split pattern, so that comes from the architecture.
PRE_TOKENIZER_BY_ARCHITECTURE = {"qwen4exp": "qwen4"}


def parse_ranks(text: str) -> dict[str, int]:
    """Return the rank, which is also the id, of each token in GPT-2's byte-level alphabet."""
    entries = map(str.split, filter(None, text.splitlines()))
    return {encode_byte_level(base64.b64decode(token, validate=True)): int(rank) for token, rank in entries}


def derive_merges(ranks: Mapping[str, int]) -> list[str]:
    """tiktoken merges the adjacent pair whose result has the lowest rank, so every split of a token is a merge."""
    return [
        f"{token[:index]} {token[index:]}"
        for token in sorted(ranks, key=ranks.__getitem__)
        for index in range(1, min(len(token), _MAX_TOKEN_LENGTH))
        if token[:index] in ranks and token[index:] in ranks
    ]
