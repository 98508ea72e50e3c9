"""Validation of prompts and token ids, before they reach native code."""

from collections.abc import Callable, Mapping, Set
from typing import Any

import numpy as np

from ropewalk.engine.multimodal import Prompt
from ropewalk.errors import ContextLengthError, InputError
from ropewalk.integer_math import ceil_div
from ropewalk.validation import validate_integer

MAX_INT32 = 2**31 - 1
_MAX_CHARACTERS_PER_TOKEN = 32
_MIN_CHARACTER_LIMIT = 1 << 20
_MIN_PREFIX_CHARACTERS = 1 << 16
_PREFIX_CHARACTERS_PER_TOKEN = 16


def _get_max_characters(context_length: int) -> int:
    return max(_MIN_CHARACTER_LIMIT, _MAX_CHARACTERS_PER_TOKEN * context_length)


def _get_min_prefix_length(context_length: int) -> int:
    return max(_MIN_PREFIX_CHARACTERS, _PREFIX_CHARACTERS_PER_TOKEN * context_length)


def validate_character_count(character_count: int, context_length: int) -> None:
    """Raise ContextLengthError if a prompt of `character_count` characters is too long to tokenize.

    Tokenizing takes hundreds of bytes per character, so a prompt that cannot possibly fit is rejected first.
    """
    max_characters = _get_max_characters(context_length)
    if character_count > max_characters:
        raise ContextLengthError(
            f"The prompt has {character_count:,} characters, but the context holds {context_length} tokens. "
            f"The maximum is {max_characters:,} characters, even with truncation."
        )


def tokenize_prefix(tokenize: Callable[[str], list[int]], text: str, context_length: int) -> tuple[list[int], int]:
    """Tokenize `text` or, if it is very long, a prefix with over twice `context_length` tokens or the most characters.

    Return the tokens, and the token count of all of `text`. For a prefix, that is extrapolated, and always larger.
    """
    max_characters = _get_max_characters(context_length)
    prefix_length = _get_min_prefix_length(context_length)
    tokens = tokenize(text[:prefix_length])
    while len(tokens) < 2 * context_length + 64 and prefix_length < min(len(text), max_characters):
        prefix_length = min(4 * prefix_length, max_characters)
        tokens = tokenize(text[:prefix_length])
    if prefix_length >= len(text):
        return tokens, len(tokens)
    return tokens, ceil_div(max(1, len(tokens)) * len(text), prefix_length)


def validate_text_length(tokenize: Callable[[str], list[int]], text: str, context_length: int) -> None:
    """Raise ContextLengthError if a prefix of the prompt `text` is far too long, without tokenizing the rest."""
    if len(text) > _get_min_prefix_length(context_length):
        tokens, token_count = tokenize_prefix(tokenize, text, context_length)
        if token_count > len(tokens):
            raise _build_length_error(f"about {token_count} tokens", token_count, context_length)


def validate_int32(name: str, value: Any, minimum: int) -> int:
    """Return `value` as an int. Raise InputError unless it is at least `minimum` and fits native code's int32."""
    return validate_integer(name, value, minimum, maximum=MAX_INT32)


def validate_token_ids(token_ids: Any, vocab_size: int) -> list[int]:
    """Return `token_ids` as a list of ints. Raise InputError unless each is in [0, vocab_size)."""
    if isinstance(token_ids, str | bytes | Mapping | Set) or not np.iterable(token_ids):
        raise InputError(f"Expected a list of token ids, not {type(token_ids).__name__}.")
    tokens = list(token_ids)
    for token in tokens:
        if not (type(token) is int or isinstance(token, np.integer)) or not 0 <= token < vocab_size:
            raise InputError(f"{token!r} is not a token id: expected an integer from 0 to {vocab_size - 1}.")
    return list(map(int, tokens))


def validate_prompt_length(prompt: Prompt, context_length: int) -> Prompt:
    """Return `prompt`. Raise InputError if it is empty, or ContextLengthError if it exceeds `context_length`."""
    if not prompt.tokens:
        raise InputError("The prompt is empty.")
    if len(prompt.tokens) > context_length:
        image_token_count = sum(len(placeholder.token_indices) for placeholder in prompt.placeholders)
        image_note = f" ({image_token_count} of them for images, which image_max_tokens or --image-max-tokens limits)"
        size = f"{len(prompt.tokens)} tokens{image_note if image_token_count else ''}"
        raise _build_length_error(size, len(prompt.tokens), context_length)
    return prompt


def _build_length_error(size: str, token_count: int, context_length: int) -> ContextLengthError:
    error = ContextLengthError(
        f"The prompt has {size}, but the context holds {context_length}. Shorten it, or increase ctx_size (--ctx-size)."
    )
    error.token_count = token_count
    error.context_length = context_length
    return error
