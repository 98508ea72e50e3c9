"""Converts training records into token ids with a loss mask."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain

import numpy as np

from ropewalk.engine.input_validation import tokenize_prefix
from ropewalk.engine.multimodal import Prompt
from ropewalk.engine.params import ChatDefaults
from ropewalk.finetune.data.chat_turns import TurnTokenizer, require_eos_id
from ropewalk.finetune.data.diagnostics import DataWarnings
from ropewalk.finetune.data.example import Example, Sample, count_common_tokens
from ropewalk.finetune.data.image_loader import ImageLoader
from ropewalk.finetune.data.paired_records import PreferencePair, PromptRecord, TextTuple
from ropewalk.finetune.data.plain_chats import PlainChatEncoder
from ropewalk.finetune.data.preformatted import ChatFormatParser
from ropewalk.finetune.data.records import Chat, Document
from ropewalk.finetune.data.word_cache import WordCache
from ropewalk.text import ChatTemplate, Tokenizer

type Record = Chat | Document | PreferencePair | PromptRecord | TextTuple


class RecordTokenizer:
    """Turns records into samples whose examples have at most `max_length` tokens.

    `template_source` is the Jinja source of `template`, or "" if that is built in.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        template_source: str,
        max_length: int,
        image_loader: ImageLoader | None = None,
        chat_defaults: ChatDefaults | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._template_source = template_source
        self._max_length = max_length
        self._max_characters = max_length * max(map(len, tokenizer.vocabulary.tokens))
        self._limit_text = f"max_length={max_length} tokens (--max-length)"
        self._image_loader = image_loader
        self._chat_defaults = chat_defaults
        self._format_parser = ChatFormatParser(tokenizer, template)

    @cached_property
    def _word_cache(self) -> WordCache:
        return WordCache(self._tokenizer)

    @cached_property
    def _plain_chat_encoder(self) -> PlainChatEncoder:
        return PlainChatEncoder(self._tokenizer, self._template, self._template_source, self._word_cache)

    def tokenize_record(self, record: Record, warnings: DataWarnings) -> Iterator[Sample]:
        """Yield the samples of `record`. What is split, dropped or skipped is reported in `warnings`."""
        if isinstance(record, PreferencePair):
            return self._tokenize_preference(record, warnings)
        if isinstance(record, PromptRecord):
            return self._tokenize_prompt(record, warnings)
        if isinstance(record, TextTuple):
            return iter([tuple(self._tokenize_embedding_input(text, record, warnings) for text in record.texts)])
        record = self._normalize_markers(record, warnings)
        if isinstance(record, Document):
            return zip(self._tokenize_document(record, warnings), strict=True)
        examples, turn_count = self._tokenize_chat(record, warnings)
        if not turn_count:
            warnings.add_skipped(f"Skipped chats with no reply that ends within {self._limit_text}", record.location)
        elif turn_count < len(record.completion_indices):
            warnings.add(f"Dropped the turns that end after {self._limit_text}", record.location)
        return zip(examples, strict=True)

    def _normalize_markers(self, record: Chat | Document, warnings: DataWarnings) -> Chat | Document:
        """Recover a chat that was rendered with the template, and remove end tokens that close a target."""
        parser = self._format_parser
        if isinstance(record, Document):
            if not isinstance(record.text, str):
                return record
            if messages := parser.parse_chat(record.text):
                indices = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
                return Chat(record.location, messages, [], indices)
            if parser.has_turn_marker(record.text):
                warnings.add("Learned chat markers as text, since the record is not wholly a chat", record.location)
                return record
            return record._replace(text=parser.strip_end_token(parser.strip_bos_token(record.text)))
        messages = record.messages
        contents = [message["content"] for message in messages]
        is_pair = len(messages) == 2 and all(isinstance(content, str) for content in contents)
        if is_pair and parser.has_turn_marker(contents[0]) and (parsed := parser.parse_chat("".join(contents))):
            return record._replace(messages=parsed, completion_indices=[len(parsed) - 1])
        for index in record.completion_indices:
            if (content := parser.strip_end_token(contents[index])) != contents[index]:
                messages = [*messages[:index], messages[index] | {"content": content}, *messages[index + 1 :]]
        return record if messages is record.messages else record._replace(messages=messages)

    def _tokenize_chat(self, chat: Chat, warnings: DataWarnings) -> tuple[list[Example], int]:
        """Return the examples, and the number of turns in them. Turns share one while each extends the previous."""
        chat = chat.prepend_defaults(self._chat_defaults) if self._chat_defaults else chat
        if example := self._plain_chat_encoder.encode_chat(chat, self._max_length):
            return [example], len(chat.completion_indices)
        loader = self._image_loader
        images = [loader.load_image(part, chat.location) for part in chat.media_parts] if loader else []
        vision_encoder = loader.vision_encoder if loader and images else None
        examples = []
        sequence = Prompt([])
        loss_mask: list[bool] = []
        turn_count = 0
        is_complete = True
        for turn in TurnTokenizer(chat, self._tokenizer, self._template, images, vision_encoder, self._max_characters):
            prompt_ids = turn.prompt.tokens
            if len(prompt_ids) >= self._max_length:
                break
            if len(prompt_ids) + len(turn.completion_ids) > self._max_length:
                continue  # the next turn can still fit, if the template drops this turn's reasoning
            if prompt_ids[: len(sequence.tokens)] != sequence.tokens:
                examples.append(_build_example(sequence, loss_mask))
                loss_mask = []
            sequence = replace(turn.prompt, tokens=prompt_ids + turn.completion_ids)
            loss_mask += [False] * (len(prompt_ids) - len(loss_mask)) + [True] * len(turn.completion_ids)
            turn_count += 1
            is_complete = is_complete and turn.is_complete
        if not is_complete:
            warnings.add("The chat template leaves out some of a reply's text or reasoning", chat.location)
        return [*examples, _build_example(sequence, loss_mask)] if turn_count else [], turn_count

    def _tokenize_document(self, document: Document, warnings: DataWarnings) -> Iterator[Example]:
        chunks = [document.text] if isinstance(document.text, str) else document.text.chunks
        bos_ids = self._tokenizer.encode("")
        pieces = (self._template.encode_text(text)[len(bos_ids) :] for text in self._word_cache.split_document(chunks))
        pending_ids = list(bos_ids)  # its first token is only context
        example_count = 0
        for token_ids in chain(pieces, [[require_eos_id(self._tokenizer)], None]):
            pending_ids += token_ids or ()
            start = 0
            while len(pending_ids) - start >= (2 if token_ids is None else self._max_length):
                # The first target needs one token of context: the BOS token, or else the preceding token.
                context_id, *target_ids = pending_ids[start : start + self._max_length]
                sequence = Prompt([*(bos_ids or [context_id]), *target_ids])
                yield _build_example(sequence, [False] + [True] * len(target_ids))
                start += len(target_ids)
                example_count += 1
            del pending_ids[:start]
        if example_count > 1:
            message = f"Split long text into examples of {self._max_length:,} tokens, with no token lost"
            warnings.add(message, document.location)

    def _tokenize_preference(self, pair: PreferencePair, warnings: DataWarnings) -> Iterator[Sample]:
        sides = []
        for record in (self._normalize_markers(side, warnings) for side in (pair.chosen, pair.rejected)):
            if isinstance(record, Chat):
                examples, turn_count = self._tokenize_chat(record, warnings)
                fits = turn_count == len(record.completion_indices)
            else:
                examples = list(self._tokenize_document(record, DataWarnings()))
                fits = len(examples) == 1
            if not fits:
                warnings.add_skipped(f"Skipped pairs that do not end within {self._limit_text}", pair.location)
                return
            if len(examples) > 1:
                warnings.add_skipped("Skipped pairs with several replies that the template rewrites", pair.location)
                return
            sides.append(examples[0])
        if isinstance(pair.chosen, Document):  # the prompt is the common prefix
            prompt_length = count_common_tokens([side.token_ids[:-1] for side in sides])
            masks = (side.loss_mask & (np.arange(len(side.loss_mask)) >= prompt_length) for side in sides)
            sides = [side._replace(loss_mask=mask) for side, mask in zip(sides, masks, strict=True)]
        yield tuple(sides)

    def _tokenize_prompt(self, record: PromptRecord, warnings: DataWarnings) -> Iterator[Sample]:
        chat = record.chat.prepend_defaults(self._chat_defaults) if self._chat_defaults else record.chat
        text = self._template.render_messages(chat.messages[:-1], chat.tools)
        token_ids = self._template.encode_rendered(text) if len(text) <= self._max_characters else None
        if token_ids and len(token_ids) < self._max_length:
            yield (_build_example(Prompt(token_ids), [False] * len(token_ids))._replace(rollout_prompt=record.prompt),)
        else:
            warnings.add_skipped(f"Skipped prompts that do not end within {self._limit_text}", record.location)

    def _tokenize_embedding_input(self, text: str, record: TextTuple, warnings: DataWarnings) -> Example:
        """Tokenize as `Model.embed` does with `truncate`. A final padding token makes every real token an input."""
        suffix_ids = [] if self._tokenizer.suffix_id is None else [self._tokenizer.suffix_id]
        token_ids, _ = tokenize_prefix(lambda part: self._tokenizer.encode(part) + suffix_ids, text, self._max_length)
        if len(token_ids) > self._max_length:
            warnings.add(f"Truncated texts to {self._limit_text}", record.location)
            token_ids = token_ids[: self._max_length - len(suffix_ids)] + suffix_ids
        return _build_example(Prompt([*token_ids, 0]), [False] + [True] * len(token_ids))


def _build_example(sequence: Prompt, loss_mask: list[bool]) -> Example:
    return Example(
        token_ids=np.maximum(sequence.tokens, -1).astype(np.int32),
        loss_mask=np.array(loss_mask, np.bool_),
        placeholders=sequence.placeholders,
        bidirectional=sequence.bidirectional,
    )
