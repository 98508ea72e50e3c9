"""Tokenizes each completion of a chat, after exactly the prompt that generation would build for it."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, pairwise, zip_longest
from typing import NamedTuple

from ropewalk.engine.multimodal import ImageInput, Prompt, encode_prompt
from ropewalk.errors import InputError
from ropewalk.finetune.data.records import Chat
from ropewalk.models.vision.interface import VisionEncoder
from ropewalk.text import ChatTemplate, Tokenizer
from ropewalk.text.chat.messages import REASONING_KEYS, Message, find_media_parts
from ropewalk.text.parsers.tool_calls import GEMMA_TOOL_PARSER

_THINK_TAG = re.compile("</?think>")
_NON_WORD_CHARACTERS = re.compile(r"\W+")
# Gemma 4's template renders a message's text after its calls, but generation allows it only before them.
_GEMMA_TEXT_AFTER_CALLS = re.compile(r"(<\|tool_call>.*<tool_call\|>)(.*)(?=<\|tool_response>\Z)", re.DOTALL)
_SENTINEL_CONTENT = "\ue000"  # a private-use character, so it differs from any real completion
_FIRST_GROUP_SIZE = 4  # turns that are each rendered with their full history


class TokenizedTurn(NamedTuple):
    prompt: Prompt
    completion_ids: list[int]  # including the end token
    is_complete: bool  # the template kept all of the message's text and reasoning


class RenderedTurn(NamedTuple):
    prompt: str
    completion: str


class TurnTokenizer:
    """Iterates over the `TokenizedTurn`s of a chat. Without images, only the text that a turn adds is tokenized.

    A turn whose text exceeds `max_characters` is left out, since tokenizing takes hundreds of bytes per character.
    """

    def __init__(
        self,
        chat: Chat,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        images: Sequence[ImageInput],
        vision_encoder: VisionEncoder | None,
        max_characters: float = math.inf,
    ) -> None:
        self._max_characters = max_characters
        self._chat = chat
        self._tokenizer = tokenizer
        self._template = template
        self._images = images
        self._media_markers = vision_encoder.media_markers if vision_encoder else None
        self._bidirectional = bool(vision_encoder and vision_encoder.bidirectional)
        has_reasoning = template.supports_reasoning and any(message.get(REASONING_KEYS[0]) for message in chat.messages)
        self._variables = {"enable_thinking": True} if has_reasoning else {}  # Gemma 4 reasons only on request
        self._prefix_text = ""  # already tokenized; it ends with a special token, which no other token spans
        self._prefix_token_ids: list[int] = []

    def __iter__(self) -> Iterator[TokenizedTurn]:
        for index, rendered in zip(self._chat.completion_indices, self.render_turns(), strict=True):
            if len(rendered.prompt) > self._max_characters:
                return
            if len(rendered.prompt) + len(rendered.completion) <= self._max_characters:
                yield self._tokenize_turn(index, *rendered)

    def render_turns(self) -> Iterator[RenderedTurn]:
        """Yield the full prompt text and the completion text of each turn.

        A template may render a message differently once others follow it, so rendering the chat once is incorrect.
        Rendering every turn with its full history is quadratic, so turns are rendered in groups that double in size.
        """
        messages = self._chat.messages
        indices = self._chat.completion_indices
        rendered_count = 0
        turn = RenderedTurn("", "")
        while group := indices[rendered_count : max(2 * rendered_count, _FIRST_GROUP_SIZE)]:
            deltas = self._render_deltas(indices[rendered_count - 1], group, turn) if rendered_count else []
            for index, delta in zip_longest(group, deltas):
                if delta:
                    turn = RenderedTurn(turn.prompt + turn.completion + delta.prompt, delta.completion)
                else:
                    turn = self._render_turn(messages[: index + 1])
                yield turn
            rendered_count += len(group)

    def _render_deltas(self, previous_index: int, group: list[int], previous_turn: RenderedTurn) -> list[RenderedTurn]:
        """Return the text that each turn in `group` appends, found by rendering the chat without its middle.

        Returns [] unless every turn only appends, and the deltas concatenate to the full chat's rendering.
        """
        messages = self._chat.messages
        leading_messages = messages[: self._chat.completion_indices[0]]
        deltas = [previous_turn]
        with suppress(InputError):  # the template may reject only the shortened chat
            first_prompt = self._render_prompt(leading_messages)
            for start, index in pairwise([previous_index, *group]):
                shortened = self._render_turn(leading_messages + messages[start : index + 1])
                prefix = first_prompt + deltas[-1].completion
                if not shortened.prompt.startswith(prefix):
                    return []
                deltas.append(RenderedTurn(shortened.prompt[len(prefix) :], shortened.completion))
            expected = self._render_turn(messages[: group[-1] + 1])
            if expected == ("".join(chain(*deltas[:-1])) + deltas[-1].prompt, deltas[-1].completion):
                return deltas[1:]
        return []

    def _render_turn(self, messages: list[Message]) -> RenderedTurn:
        history = messages[:-1]
        prompt_text = self._render_prompt(history)
        message = self._adapt_tool_calls(messages[-1])
        completion_text = self._render_completion(history, prompt_text, message)
        if "tool_calls" in message and self._template.tool_parser is GEMMA_TOOL_PARSER:
            completion_text = _GEMMA_TEXT_AFTER_CALLS.sub(r"\2\1", completion_text)
        if not self._template.supports_reasoning:
            return RenderedTurn(prompt_text, completion_text)
        parser = self._template.reasoning_parser
        reasoning = message.get(REASONING_KEYS[0], "")
        if not reasoning and parser.end_marker in message["content"]:  # move inline reasoning out of the content
            inline_reasoning, _, answer = message["content"].partition(parser.end_marker)
            reasoning = inline_reasoning.strip().removeprefix(parser.start_marker).strip()
            if parser.end_marker not in completion_text or parser.get_reasoning_state(prompt_text) == "open":
                message = message | {"content": answer.lstrip()} | dict.fromkeys(REASONING_KEYS, reasoning)
                completion_text = self._render_completion(history, prompt_text, message)
        return RenderedTurn(prompt_text, self._template.restore_reasoning(prompt_text, completion_text, reasoning))

    def _render_prompt(self, history: list[Message]) -> str:
        return self._template.render_messages(
            history, self._chat.tools, variables=self._variables, media_markers=self._media_markers
        )

    def _render_completion(self, history: list[Message], prompt_text: str, message: Message) -> str:
        """Return the text that the model should generate, up to and including the first end token."""

        def render_chat(last_message: Message) -> str:
            return self._template.render_messages(
                [*history, last_message],
                self._chat.tools,
                add_generation_prompt=False,
                variables=self._variables,
                media_markers=self._media_markers,
            )

        text = render_chat(message)
        start = len(prompt_text)
        if not text.startswith(prompt_text) and self._template.reasoning_parser.answer_headers and len(history) > 1:
            # Harmony drops earlier reasoning once an answer follows, but renders a message alike after any history.
            history = [{"role": "user", "content": "?"}]
            return self._render_completion(history, self._render_prompt(history), message)
        if not text.startswith(prompt_text):  # some generation prompts differ from the start of a finished message
            sentinel_text = render_chat({"role": "assistant", "content": _SENTINEL_CONTENT})
            start = next((i for i, (a, b) in enumerate(zip(text, sentinel_text, strict=False)) if a != b), len(text))
        special_tokens = self._tokenizer.special_tokens
        for offset, token_text in special_tokens.find_tokens(text[start:]):
            if special_tokens.ids[token_text] in self._tokenizer.end_ids:
                return text[start : start + offset] + token_text
        return text[start:] + self._tokenizer.vocabulary.tokens[require_eos_id(self._tokenizer)]

    def _adapt_tool_calls(self, message: Message) -> Message:
        """Drop the text beside a tool call if the model's format allows only a single call as the whole output."""
        if "tool_calls" not in message or not self._template.tool_parser.single_call_only:
            return message
        if (call_count := len(message["tool_calls"])) > 1:
            raise InputError(
                f"This model's format allows one tool call per message, but tool_calls has {call_count}. "
                "Put each call in its own message."
            )
        return message | {"content": ""}

    def _tokenize_turn(self, index: int, prompt_text: str, completion_text: str) -> TokenizedTurn:
        images = self._images and self._images[: len(find_media_parts(self._chat.messages[:index]))]
        prompt = self._encode_text(prompt_text, images)
        token_ids = self._encode_text(prompt_text + completion_text, images).tokens
        self._prefix_text = prompt_text + completion_text
        self._prefix_token_ids = token_ids
        if not prompt.tokens:
            raise InputError("The chat template renders these messages as an empty prompt.")
        if token_ids[: len(prompt.tokens)] == prompt.tokens:
            completion_ids = token_ids[len(prompt.tokens) :]
        else:  # a token spans the boundary, but generation continues from the prompt's own last token
            completion_ids = self._template.encode_rendered(completion_text, add_bos=False)
        is_complete = _contains_message_text(completion_text, self._chat.messages[index])
        return TokenizedTurn(prompt=prompt, completion_ids=completion_ids, is_complete=is_complete)

    def _encode_text(self, text: str, images: Sequence[ImageInput]) -> Prompt:
        if images or not (self._prefix_text and text.startswith(self._prefix_text)):
            return encode_prompt(self._template, text, images, self._bidirectional)
        suffix_ids = self._template.encode_rendered(text[len(self._prefix_text) :], add_bos=False)
        return Prompt(self._prefix_token_ids + suffix_ids)


def require_eos_id(tokenizer: Tokenizer) -> int:
    """Return the EOS token id. Raises `InputError` if the tokenizer has none."""
    if tokenizer.eos_id is None:
        raise InputError("This model has no end token (EOS), so it cannot be trained to stop.")
    return tokenizer.eos_id


def _contains_message_text(completion_text: str, message: Message) -> bool:
    """Compares word characters only, because templates trim, indent, and wrap reasoning in their own tags."""
    normalized_text = _NON_WORD_CHARACTERS.sub("", completion_text)
    segments = [*_THINK_TAG.split(message["content"]), *(str(message.get(key, "")) for key in REASONING_KEYS)]
    return all(_NON_WORD_CHARACTERS.sub("", segment) in normalized_text for segment in segments)
