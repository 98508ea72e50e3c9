"""Tokenizes plain chats without running the template for each, which would take most of the time.

The template is rendered once for each sequence of roles, with placeholders as the contents. That skeleton is used only
if the template copies both short and long contents verbatim, and only for contents that have no special token and
none of the strings that the template tests for.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ropewalk.errors import Error
from ropewalk.finetune.data.chat_turns import TurnTokenizer
from ropewalk.finetune.data.example import Example
from ropewalk.finetune.data.records import Chat
from ropewalk.finetune.data.word_cache import WordCache
from ropewalk.text import ChatTemplate, Tokenizer

_MAX_MESSAGE_COUNT = 64
_MAX_SKELETON_COUNT = 512
_FIRST_PLACEHOLDER = 0xE100  # in the private use area
_PLACEHOLDER = re.compile(f"[{chr(_FIRST_PLACEHOLDER)}-{chr(_FIRST_PLACEHOLDER + _MAX_MESSAGE_COUNT)}]")
_LONG_PROBE = "Aa \"b\" 'c' & <d> \\ {e} [f] é\n\n\n  g\th,\r\n 1." * 200
_STRING = r"""(?:'((?:[^'\\]|\\.)+)'|"((?:[^"\\]|\\.)+)")"""
_TESTED_STRINGS = re.compile(
    rf"(?:(?:split|replace|with|find|index|count|partition|prefix|suffix|strip)\(|\bset\s+\w+\s*=)\s*{_STRING}"
    rf"|{_STRING}\s*(?:not\s+)?in\b(?!\s*(?:message|tool|\[))|{_STRING}\s*(?:not\s+)?in\s*\w+(?:\.|\[.)content"
)
_COMPARED_STRINGS = re.compile(rf"[=!]=\s*{_STRING}")

type _Part = list[int] | str  # token ids, or a format string whose fields are message indices


class _Turn(NamedTuple):
    prompt: list[_Part]  # what it adds to the previous turn
    tail: list[_Part]  # the prompt's text after its last special token, which `completion` repeats, since they adjoin
    completion: list[_Part]


class PlainChatEncoder:
    """A faster equivalent of `TurnTokenizer` for chats of text. `template_source` is "" for a built-in template."""

    def __init__(
        self, tokenizer: Tokenizer, template: ChatTemplate, template_source: str, word_cache: WordCache
    ) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._encode_segment: Callable[[str], list[int]] = word_cache.encode_segment
        self._bos_ids = tokenizer.encode("")
        self._get_skeleton = lru_cache(_MAX_SKELETON_COUNT)(self._build_skeleton)
        self._compared_strings = _find_strings(_COMPARED_STRINGS, template_source)
        # Whitespace tokens, such as Gemma's, are split off but need no escaping.
        special_tokens = tokenizer.special_tokens.ids
        self._has_whitespace_tokens = any(token.isspace() for token in special_tokens)
        markers = {token for token in special_tokens if token.strip()} | _find_strings(_TESTED_STRINGS, template_source)
        if template.supports_reasoning:
            markers.add(template.reasoning_parser.end_marker)
        prefixes = sorted({marker[:3] if marker in special_tokens else marker for marker in markers})
        self._marker_pattern = re.compile("|".join(map(re.escape, prefixes)) or "(?!)")

    def encode_chat(self, chat: Chat, max_length: int) -> Example | None:
        """Return the chat as one example, or None if it is not plain or has more than `max_length` tokens."""
        messages = chat.messages
        if chat.tools or chat.media_parts or len(messages) > _MAX_MESSAGE_COUNT:
            return None
        contents = [message["content"] for message in messages]
        if any(len(message) != 2 for message in messages) or not all(map(self._is_plain_text, contents)):
            return None
        roles = tuple(message["role"] for message in messages)
        skeleton = self._get_skeleton(roles, tuple(chat.completion_indices))
        if skeleton is None or sum(map(len, contents)) > 16 * max_length:
            return None
        token_ids = list(self._bos_ids)
        loss_mask = bytearray()
        for prompt_parts, tail_parts, completion_parts in skeleton:
            token_ids += self._encode_parts(prompt_parts, contents)
            completion_ids = self._encode_parts(completion_parts, contents)
            tail_ids = self._encode_parts(tail_parts, contents)
            if completion_ids[: len(tail_ids)] != tail_ids:
                return None
            del completion_ids[: len(tail_ids)]
            loss_mask += bytes(len(token_ids) - len(loss_mask)) + b"\1" * len(completion_ids)
            token_ids += completion_ids
        if len(token_ids) > max_length:
            return None
        return Example(np.array(token_ids, np.int32), np.frombuffer(loss_mask, np.bool_))

    def _is_plain_text(self, content: object) -> bool:
        if not isinstance(content, str) or not content or content[0].isspace() or content[-1].isspace():
            return False
        return not self._marker_pattern.search(content) and content not in self._compared_strings

    def _encode_parts(self, parts: Sequence[_Part], contents: Sequence[str]) -> list[int]:
        token_ids: list[int] = []
        for part in parts:
            if isinstance(part, list):
                token_ids += part
                continue
            text = part.format(*contents)
            for segment in self._tokenizer.special_tokens.split_text(text) if self._has_whitespace_tokens else (text,):
                token_ids += (segment,) if isinstance(segment, int) else self._encode_segment(segment)
        return token_ids

    def _build_skeleton(self, roles: tuple[str, ...], completion_indices: tuple[int, ...]) -> list[_Turn] | None:
        def render_texts(contents: Sequence[str]) -> list[str]:
            messages = [{"role": role, "content": content} for role, content in zip(roles, contents, strict=True)]
            chat = Chat("", messages, [], list(completion_indices))
            turns = TurnTokenizer(chat, self._tokenizer, self._template, [], None).render_turns()
            return [text for prompt, completion in turns for text in (prompt, prompt + completion)]

        placeholders = [chr(_FIRST_PLACEHOLDER + index) for index in range(len(roles))]
        probes = [f"{index}{_LONG_PROBE}" for index in range(len(roles))]
        try:
            texts = render_texts(placeholders)
            probe_texts = render_texts(probes)
        except Error:
            return None
        patterns = [_PLACEHOLDER.sub(_format_field, text.replace("{", "{{").replace("}", "}}")) for text in texts]
        if (
            [pattern.format(*probes) for pattern in patterns] != probe_texts
            or not all(map(str.startswith, texts[1:], texts))  # the template rewrites earlier turns
            or not all(placeholders[index] in texts[-1] for index in completion_indices)
        ):
            return None
        deltas = [pattern[start:] for start, pattern in zip([0, *map(len, patterns)], patterns, strict=False)]
        skeleton: list[_Turn] = []
        for prompt, completion in zip(deltas[::2], deltas[1::2], strict=True):
            prompt_parts = list(self._split_parts(prompt))
            if not skeleton and prompt_parts[:1] == [self._bos_ids]:
                del prompt_parts[0]
            if not prompt_parts:
                return None
            tail = prompt_parts[-1] if isinstance(prompt_parts[-1], str) else ""
            part_lists = prompt_parts, [tail] if tail else [], self._split_parts(tail + completion)
            skeleton.append(_Turn(*([*map(self._encode_constant, parts)] for parts in part_lists)))
        return skeleton

    def _encode_constant(self, part: _Part) -> _Part:
        return part if isinstance(part, list) or "{" in part else self._encode_parts([part], ())

    def _split_parts(self, pattern: str) -> Iterator[_Part]:
        """Split at the special tokens other than whitespace, which may merge with a content's own."""
        matcher = self._tokenizer.special_tokens
        end = 0
        for start, token in matcher.find_tokens(pattern):
            if token.strip():
                yield from filter(None, [pattern[end:start]])
                yield [matcher.ids[token]]
                end = start + len(token)
        yield from filter(None, [pattern[end:]])


def _format_field(placeholder: re.Match[str]) -> str:
    return f"{{{ord(placeholder[0]) - _FIRST_PLACEHOLDER}}}"


def _find_strings(pattern: re.Pattern[str], template_source: str) -> set[str]:
    """Return the string literals that `pattern` captures. Whitespace and most escapes are covered by the probe."""
    literals = (literal for groups in pattern.findall(template_source) for literal in groups)
    return {
        text for literal in literals if (text := re.sub(r"\\[nrt].*", "", re.sub(r"^(\\[nrt])+", "", literal))).strip()
    }
