"""Fill-in-the-middle prompts, in which a code model writes the text between a prefix and a suffix."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ropewalk.errors import InputError
from ropewalk.text.tokenizer.tokenizer import MARKER_PATTERN, SpecialTokenMatcher, Tokenizer, TokenType, validate_text

# The tokens before the prefix, before the suffix and before the middle, for files that do not declare their ids.
_INFILL_TOKEN_TEXTS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),
    ("[PREFIX]", "[SUFFIX]", "[MIDDLE]"),
)
_SUFFIX_FIRST_TOKEN = "[PREFIX]"  # Codestral reads the suffix, then continues the prefix without another token
_FILE_SEPARATOR_TEXTS = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")
_REPOSITORY_TEXTS = ("<|repo_name|>", "<repo_name>")


class InfillTokens(NamedTuple):
    prefix_id: int
    suffix_id: int
    middle_id: int


def find_infill_tokens(tokenizer: Tokenizer) -> InfillTokens | None:
    """Return the model's fill-in-the-middle tokens, or None if it has none."""
    candidates = [
        tokenizer.infill_ids,
        *(map(tokenizer.special_tokens.ids.get, texts) for texts in _INFILL_TOKEN_TEXTS),
    ]
    complete = ([token_id for token_id in token_ids if token_id is not None] for token_ids in candidates)
    return next((InfillTokens(*token_ids) for token_ids in complete if len(token_ids) == 3), None)


def validate_context_files(context_files: Any) -> list[tuple[str, str]]:
    """Return (filename, text) for each entry of `context_files`. Raises InputError if one is malformed."""
    if not isinstance(context_files, list | tuple) or not all(isinstance(file, Mapping) for file in context_files):
        raise InputError('context_files must be a list such as [{"filename": "a.py", "text": "..."}].')
    return [
        (
            validate_text(file.get("filename") or "untitled", f"context_files[{index}].filename"),
            validate_text(file.get("text"), f"context_files[{index}].text"),
        )
        for index, file in enumerate(context_files)
    ]


def encode_infill_prompt(
    tokenizer: Tokenizer, prefix: str, suffix: str, context_files: Sequence[tuple[str, str]]
) -> list[int]:
    """Return the prompt for the text between `prefix` and `suffix`, in which control tokens stay text.

    Raises InputError if the model has no tokens for that.
    """
    if (tokens := find_infill_tokens(tokenizer)) is None:
        raise InputError("suffix requires a model with fill-in-the-middle tokens, and this model has none.")
    special_ids = tokenizer.special_tokens.ids
    separator_id = next((special_ids[text] for text in _FILE_SEPARATOR_TEXTS if text in special_ids), None)
    parts: list[str | int] = []
    if separator_id is None:
        prefix = "".join(f"{text}\n\n" for _, text in context_files) + prefix
    elif context_files:
        if repository_text := next(filter(special_ids.__contains__, _REPOSITORY_TEXTS), None):
            parts += special_ids[repository_text], "project\n"
        for filename, text in context_files:
            parts += separator_id, f"{filename}\n{text}"
        parts += separator_id, "current\n"
    if tokenizer.vocabulary.tokens[tokens.prefix_id] == _SUFFIX_FIRST_TOKEN:
        parts += tokens.suffix_id, suffix, tokens.prefix_id, prefix
    else:
        parts += tokens.prefix_id, prefix, tokens.suffix_id, suffix, tokens.middle_id

    delimiter_ids = {*tokens, separator_id, *tokenizer.end_ids}
    user_defined_ids = tokenizer.vocabulary.get_ids_by_text(TokenType.USER_DEFINED)
    text_tokens = SpecialTokenMatcher(
        {
            text: token_id
            for text, token_id in user_defined_ids.items()
            if token_id not in delimiter_ids and not MARKER_PATTERN.fullmatch(text)
        }
    )
    return tokenizer.encode_parts(
        [piece for part in parts for piece in (text_tokens.split_text(part) if isinstance(part, str) else [part])]
    )
