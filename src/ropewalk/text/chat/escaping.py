"""Escapes special tokens in caller-supplied text, so that they are not encoded as control tokens.

While a template renders, a lone surrogate replaces the first character of each such token. Valid text never contains
one, so the escape is reversible, and only the template's own special tokens remain intact.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from ropewalk.errors import InputError, ModelFileError
from ropewalk.text.chat.messages import MEDIA_PLACEHOLDER_PATTERN, MEDIA_PLACEHOLDERS, Message
from ropewalk.text.tokenizer.tokenizer import (
    CONTROL_TYPES,
    MARKER_PATTERN,
    SpecialTokenMatcher,
    Tokenizer,
    TokenType,
    validate_text,
)

_SURROGATES = range(0xD800, 0xE000 - len(MEDIA_PLACEHOLDERS))
_SURROGATE_PATTERN = re.compile("[\ud800-\udfff]+")  # searching is far faster than translating a whole prompt
_MAX_NESTING_DEPTH = 64
_OUTPUT_MARKER_PATTERN = re.compile(r"</?(think|tool_call)>|\[/?THINK\]")


class SpecialTokenEscaper:
    """Escapes control tokens, output markers, and the user-defined tokens that `template_source` uses as delimiters."""

    def __init__(self, tokenizer: Tokenizer, template_source: str) -> None:
        def is_delimiter(text: str, token_id: int) -> bool:
            is_in_template = text.startswith(("<", "[")) and text in template_source
            return is_in_template or token_id in tokenizer.end_ids or bool(MARKER_PATTERN.fullmatch(text))

        user_defined_ids = tokenizer.vocabulary.get_ids_by_text(TokenType.USER_DEFINED)
        delimiter_ids = {text: token_id for text, token_id in user_defined_ids.items() if is_delimiter(text, token_id)}
        control_ids = tokenizer.vocabulary.get_ids_by_text(*CONTROL_TYPES)
        self._matcher = SpecialTokenMatcher(control_ids | delimiter_ids | tokenizer.output_markers)
        first_characters = {text[0] for text in self._matcher.ids if text}
        if len(first_characters) > len(_SURROGATES):
            raise ModelFileError(
                f"This model's control tokens start with {len(first_characters):,} different characters, "
                f"and the limit is {len(_SURROGATES):,}."
            )
        self._escapes = dict(zip(sorted(first_characters), map(chr, _SURROGATES), strict=False))
        self._unescape_table = {ord(surrogate): character for character, surrogate in self._escapes.items()}

    def unescape_text(self, text: str) -> str:
        """Restore the characters that were replaced by surrogates."""
        return _SURROGATE_PATTERN.sub(lambda match: match[0].translate(self._unescape_table), text)

    def escape_message(self, message: Message) -> Message:
        """Return a copy of a validated `message` in which every string is escaped."""
        # An assistant message may contain its own reasoning and calls, and a system message may show their syntax.
        keep_output_markers = message["role"] in ("assistant", "system")
        content = "".join(
            chunk if MEDIA_PLACEHOLDER_PATTERN.fullmatch(chunk) else self._escape_content(chunk, keep_output_markers)
            for chunk in MEDIA_PLACEHOLDER_PATTERN.split(message["content"])
        )
        return self.escape_value(message | {"content": ""}) | {"role": message["role"], "content": content}

    def escape_value(self, value: Any, depth: int = 0) -> Any:
        """Escape a JSON-like `value` recursively. Raises InputError if it is too deep or has an unsupported type."""
        if depth > _MAX_NESTING_DEPTH:
            raise InputError(f"A message is nested more than {_MAX_NESTING_DEPTH} levels deep.")
        if isinstance(value, str):
            return self.escape_text(validate_text(value, "A value in a message"), keep_output_markers=False)
        if isinstance(value, Mapping):
            return {self._escape_key(key): self.escape_value(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape_value(item, depth + 1) for item in value]
        if isinstance(value, int | float | None):
            return value
        raise InputError(f"A value in a message must be a string, not {type(value).__name__}.")

    def escape_text(self, text: str, keep_output_markers: bool) -> str:
        """Escape the special tokens in `text`, except for reasoning and tool-call tags if `keep_output_markers`."""
        offsets = (
            offset
            for offset, token_text in self._matcher.find_tokens(text, overlapping=True)
            if not (keep_output_markers and _OUTPUT_MARKER_PATTERN.fullmatch(token_text))
        )
        return self._escape_characters(text, offsets)

    def _escape_characters(self, text: str, offsets: Iterable[int]) -> str:
        """Escape the characters at the ascending `offsets`, unless they are escaped already."""
        chunks: list[str] = []
        end = 0
        for offset in offsets:
            chunks += text[end:offset], self._escapes.get(text[offset], text[offset])
            end = offset + 1
        return "".join([*chunks, text[end:]])

    def _escape_key(self, key: Any) -> Any:
        """Templates look up keys such as "role", so identifiers stay intact even if they contain control tokens."""
        return key if isinstance(key, str) and key.isidentifier() else self.escape_value(key)

    def _escape_content(self, content: str, keep_output_markers: bool) -> str:
        """Also escape a partial token at the end: a template may trim `content` and append the next message to it."""
        partial_offsets = sorted(self._matcher.find_partial_tokens(content.rstrip()))
        return self._escape_characters(self.escape_text(content, keep_output_markers), partial_offsets)
