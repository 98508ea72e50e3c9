"""Recognizes data that was already rendered with the model's chat template."""

import re
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from ropewalk.errors import Error
from ropewalk.text import ChatTemplate, Tokenizer
from ropewalk.text.chat.messages import Message

_PLACEHOLDER = "\ue000"


class _Separators(NamedTuple):
    """The text that the template puts around the contents of messages."""

    system_start: str | None  # None if the template has no system turn
    system_to_user: str
    user_starts: list[str]  # with and without a default system prompt
    user_to_assistant: str
    assistant_to_user: str
    end_token: str


class ChatFormatParser:
    """Inverts a chat template for chats that have only text."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self._template = template
        tokens = tokenizer.vocabulary.tokens
        self._bos_text = "" if tokenizer.bos_id is None else tokens[tokenizer.bos_id]
        self._end_texts = tuple(filter(None, (tokens[index] for index in tokenizer.end_ids if index < len(tokens))))

    def strip_end_token(self, text: str) -> str:
        """Return `text` without the end tokens that close it. The tokenized example gets its own."""
        while (stripped := text.rstrip()).endswith(self._end_texts):
            end_text = max((end for end in self._end_texts if stripped.endswith(end)), key=len)
            if not stripped.removesuffix(end_text).strip():
                break
            text = stripped.removesuffix(end_text)
        return text

    def strip_bos_token(self, text: str) -> str:
        return text.removeprefix(self._bos_text)

    def has_turn_marker(self, text: str) -> bool:
        """Return whether `text` has the marker that opens an assistant turn."""
        return self._separators is not None and self._separators.user_to_assistant.strip() in text

    def parse_chat(self, text: str) -> list[Message] | None:
        """Return the messages that render as `text`, or None if it is not wholly in the chat format."""
        if (separators := self._separators) is None or not self.has_turn_marker(text):
            return None
        text = text.lstrip()
        # The BOS token is optional. It may also be the marker that opens a turn, so it is not simply removed.
        for candidate in (text, self._bos_text + text, text.removeprefix(self._bos_text)):
            messages: list[Message] = []
            if user_start := next(filter(candidate.startswith, separators.user_starts), None):
                body = candidate.removeprefix(user_start)
            elif separators.system_start and candidate.startswith(separators.system_start):
                system_prompt, _, body = candidate.removeprefix(separators.system_start).partition(
                    separators.system_to_user
                )
                messages.append({"role": "system", "content": system_prompt})
            else:
                continue
            for exchange in self.strip_end_token(body).split(separators.assistant_to_user):
                contents = exchange.split(separators.user_to_assistant)
                if len(contents) != 2:
                    return None
                messages += {"role": "user", "content": contents[0]}, {"role": "assistant", "content": contents[1]}
            return None if any(separators.end_token in message["content"] for message in messages) else messages
        return None

    @cached_property
    def _separators(self) -> _Separators | None:
        def render_pieces(*roles: str) -> list[str]:
            messages = [{"role": role, "content": _PLACEHOLDER} for role in roles]
            return self._template.render_messages(messages).split(_PLACEHOLDER)

        with suppress(Error, ValueError):
            user_start, user_to_assistant, assistant_to_user, _ = render_pieces("user", "assistant", "user")
            system_start, system_to_user, _ = render_pieces("system", "user")
            end = re.search("|".join(map(re.escape, self._end_texts)) or "(?!)", assistant_to_user)
            if end and user_to_assistant.strip():
                return _Separators(
                    system_start=None if system_start == user_start else system_start,
                    system_to_user=system_to_user,
                    user_starts=[user_start, assistant_to_user[end.end() :].lstrip()],
                    user_to_assistant=user_to_assistant,
                    assistant_to_user=assistant_to_user,
                    end_token=end[0],
                )
        return None
