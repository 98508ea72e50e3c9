"""The vocabulary, special-token matching, and conversion between text and token ids."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from itertools import dropwhile, pairwise
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

from ropewalk.errors import InputError
from ropewalk.text.tokenizer.encoder import Encoder

SPACE_SYMBOL = "▁"  # SentencePiece's replacement for a space
BYTE_TOKEN_PATTERN = re.compile("<0x([0-9A-Fa-f]{2})>")
MARKER_PATTERN = re.compile(r"<[|｜].+[|｜]>|<(start|end)_of_\w+>")  # token texts that resemble control tokens

# Model files often declare only one of their end tokens, so the others are recognized by their text.
END_TOKEN_TEXTS = (
    *("<eos>", "<end_of_turn>", "<turn|>", "</s>", "<｜end▁of▁sentence｜>"),
    *("<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|return|>"),
    *("<|call|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "<reponame>", "<|file_separator|>"),
    *("<|tool_response>", "<|observation|>"),  # a tool's result follows
    "<|eot|>",
)
# Delimiters of reasoning and tool calls. Some model files declare them as control tokens and others do not.
_OUTPUT_MARKERS = (
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "<|tool_call|>"),
    *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|eom|>"),  # Harmony and Muse
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),  # Gemma 4
    *("[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]", "<|tool_call_start|>", "<|tool_call_end|>"),
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
)

# GPT-2's byte-level alphabet: a printable Latin-1 character encodes itself, and the other bytes map to U+0100 onward.
_UNPRINTABLE_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_ALPHABET = {chr(byte): bytes([byte]) for byte in range(256) if byte not in _UNPRINTABLE_BYTES}
_BYTE_ALPHABET |= {chr(0x100 + rank): bytes([byte]) for rank, byte in enumerate(_UNPRINTABLE_BYTES)}
_BYTE_BY_CODE_POINT = {ord(character): byte[0] for character, byte in _BYTE_ALPHABET.items()}
_CODE_POINT_BY_BYTE = {byte: code_point for code_point, byte in _BYTE_BY_CODE_POINT.items()}


class TokenType(IntEnum):
    """Token types, numbered as in GGUF and SentencePiece."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


CONTROL_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN)  # special tokens that decode to no text


@dataclass(frozen=True)
class Vocabulary:
    """The text and type of each token, indexed by token id."""

    tokens: Sequence[str]
    token_types: NDArray[np.integer]  # [token_count]
    byte_level: bool  # token texts use GPT-2's byte-level alphabet instead of SentencePiece's notation
    space_prefix: bool = False  # the encoder prepends a space to each text segment

    def get_mask(self, *token_types: TokenType) -> NDArray[np.bool_]:
        """Return a [token_count] mask of the tokens that have one of `token_types`."""
        return np.logical_or.reduce([self.token_types == token_type.value for token_type in token_types])

    def get_ids_by_text(self, *token_types: TokenType) -> dict[str, int]:
        """Return a mapping from text to id of the tokens that have one of `token_types`."""
        return {self.tokens[token_id]: token_id for token_id in np.flatnonzero(self.get_mask(*token_types)).tolist()}

    def get_token_bytes(self, token_id: int) -> bytes:
        """Return the bytes that `token_id` decodes to, which are empty for control and unused tokens."""
        token_text = self.tokens[token_id]
        token_type = self.token_types.item(token_id)
        if token_type in CONTROL_TYPES or token_type == TokenType.UNUSED:
            return b""
        if token_type == TokenType.BYTE and (match := BYTE_TOKEN_PATTERN.fullmatch(token_text)):
            return bytes.fromhex(match[1])
        if not self.byte_level:
            return token_text.replace(SPACE_SYMBOL, " ").encode()
        if token_type == TokenType.USER_DEFINED:
            return token_text.encode()
        return b"".join([_BYTE_ALPHABET.get(character) or character.encode() for character in token_text])

    def get_all_token_bytes(self) -> list[bytes]:
        """Return `get_token_bytes` of every token. Vectorized, so several times faster than a loop."""
        needs_slow_path = ~self.get_mask(TokenType.NORMAL)
        if self.byte_level:
            code_points = np.frombuffer("".join(self.tokens).encode("utf-32-le"), np.uint32)
            table = np.full(max(_BYTE_BY_CODE_POINT) + 2, -1, np.int16)  # larger code points clip to the last entry
            table[list(_BYTE_BY_CODE_POINT)] = list(_BYTE_BY_CODE_POINT.values())
            byte_values = table.take(code_points, mode="clip")
            end_offsets = np.cumsum(np.fromiter(map(len, self.tokens), np.int64, len(self.tokens)))
            needs_slow_path[np.searchsorted(end_offsets, np.flatnonzero(byte_values < 0), side="right")] = True
            data = byte_values.astype(np.uint8).tobytes()
            token_bytes = [data[start:end] for start, end in pairwise([0, *end_offsets.tolist()])]
        else:
            token_bytes = [token_text.replace(SPACE_SYMBOL, " ").encode() for token_text in self.tokens]
        for token_id in np.flatnonzero(needs_slow_path).tolist():
            token_bytes[token_id] = self.get_token_bytes(token_id)
        return token_bytes


class SpecialTokenMatcher:
    """Finds special tokens in text. `ids` maps each token's text to its id.

    Gemma has over 6,000 special tokens, and compiling them into one regular expression would double its start-up time.
    The regular expression therefore matches only their first two characters, and a dictionary lookup does the rest.
    """

    def __init__(self, ids: Mapping[str, int]) -> None:
        self.ids = ids
        self._lengths: dict[str, list[int]] = {}  # token lengths by first character, in descending order
        for length, first_character in sorted({(len(token), token[0]) for token in ids if token}, reverse=True):
            self._lengths.setdefault(first_character, []).append(length)
        prefixes = {token[:2] for token in ids if token}
        self._prefix_pattern = re.compile("|".join(map(re.escape, prefixes)) or "(?!)")

    def find_tokens(self, text: str, *, overlapping: bool = False) -> Iterator[tuple[int, str]]:
        """Yield (offset, token text) from left to right, with the longest token that starts at each offset."""
        offset = 0
        while match := self._prefix_pattern.search(text, offset):
            start = match.start()
            offset = start + 1
            for length in self._lengths[text[start]]:
                if (token_text := text[start : start + length]) in self.ids:
                    yield start, token_text
                    if not overlapping:
                        offset = start + len(token_text)
                    break

    def find_partial_tokens(self, text: str) -> Iterator[int]:
        """Yield each offset at which the rest of `text` is a proper prefix of a token."""
        for first_character, (max_length, *_) in self._lengths.items():
            for start in range(max(0, len(text) - max_length + 1), len(text)):
                suffix = text[start:]
                if suffix[0] != first_character:
                    continue
                if any(token.startswith(suffix) and token != suffix for token in self.ids):
                    yield start

    def split_text(self, text: str) -> list[str | int]:
        """Split `text` into special token ids and the non-empty text segments between them."""
        parts: list[str | int] = []
        end = 0
        for start, token_text in self.find_tokens(text):
            parts += text[end:start], self.ids[token_text]
            end = start + len(token_text)
        return [part for part in (*parts, text[end:]) if part != ""]


class Tokenizer:
    """Converts between text and token ids.

    `end_ids` holds every token that ends generation. `suffix_id` is the token that an embedding model expects after
    each text. `output_markers` maps the reasoning and tool-call delimiters in the vocabulary to their ids.
    `tool_chat_template` replaces `chat_template` in conversations with tools. `infill_ids` holds the declared
    fill-in-the-middle tokens: those before the prefix, the suffix and the middle.
    `prefix_first_segment` prepends a space to the start of a text, but not to the text after a special token.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        encoder: Encoder,
        *,
        bos_id: int | None,
        eos_id: int | None,
        add_bos: bool,
        end_ids: Iterable[int | None],
        chat_template: str | None,
        suffix_id: int | None = None,
        prefix_first_segment: bool = False,
        tool_chat_template: str | None = None,
        infill_ids: Sequence[int | None] = (),
    ) -> None:
        self.vocabulary = vocabulary
        self.encoder = encoder
        self.bos_id = bos_id
        self.eos_id = eos_id
        self.suffix_id = suffix_id
        self.prefix_first_segment = prefix_first_segment
        self.chat_template = chat_template
        self.tool_chat_template = tool_chat_template
        self.infill_ids = infill_ids
        special_ids = vocabulary.get_ids_by_text(*CONTROL_TYPES, TokenType.USER_DEFINED)
        self.special_tokens = SpecialTokenMatcher(special_ids)
        candidate_end_ids = {eos_id, *end_ids, *self._find_end_ids_by_text()}
        if "<|return|>" in special_ids:
            candidate_end_ids.discard(special_ids.get("<|end|>"))  # in Harmony it ends only one message of the output
        self.end_ids = frozenset(token_id for token_id in candidate_end_ids if token_id is not None)
        self.output_markers = {text: special_ids[text] for text in _OUTPUT_MARKERS if text in special_ids}
        self._marker_bytes = {token_id: text.encode() for text, token_id in self.output_markers.items()}
        self._add_bos = add_bos

    def __len__(self) -> int:
        return len(self.vocabulary.tokens)

    def encode(self, text: str) -> list[int]:
        """Return the token ids of `text`, after BOS if the model uses it. Control tokens in `text` are parsed.

        Raises InputError if `text` is not a string of valid Unicode.
        """
        return self.encode_parts(self.special_tokens.split_text(validate_text(text, "text")))

    def encode_plain_text(self, text: str) -> list[int]:
        """Like `encode`, but control tokens in `text` are encoded as ordinary text."""
        return self.encode_parts(self.split_plain_text(validate_text(text, "text")))

    def split_plain_text(self, text: str) -> list[str | int]:
        """Split `text` for `encode_parts` at its user-defined tokens, but not at control tokens."""
        return self._user_defined_tokens.split_text(text)

    def encode_parts(self, parts: Sequence[str | int], *, add_bos: bool = True) -> list[int]:
        """Like `encode`, for text that is already split into special token ids and plain-text segments.

        `add_bos=False` means that `parts` continue another text.
        """
        first_part = parts[0] if parts and add_bos and self.prefix_first_segment else None
        if isinstance(first_part, str) and not first_part.startswith((" ", SPACE_SYMBOL)):
            parts = [f" {first_part}", *parts[1:]]
        segment_ids = iter(self.encoder.encode([part for part in parts if isinstance(part, str)]))
        token_ids = [
            token_id for part in parts for token_id in (next(segment_ids) if isinstance(part, str) else [part])
        ]
        if add_bos and self._add_bos and self.bos_id is not None:
            return [self.bos_id, *dropwhile(lambda token_id: token_id == self.bos_id, token_ids)]
        return token_ids

    def decode(self, token_ids: Iterable[int]) -> str:
        """Invert `encode`, omitting control tokens. Raises InputError for an id outside the vocabulary."""
        text = bytearray()
        starts_segment = True
        for token_id in token_ids:
            if isinstance(token_id, bool) or not isinstance(token_id, Integral) or not 0 <= token_id < len(self):
                raise InputError(f"Token id {token_id!r} is out of range: this model's ids are 0 to {len(self) - 1}.")
            token_bytes = self.vocabulary.get_token_bytes(token_id)
            is_special = self.special_tokens.ids.get(self.vocabulary.tokens[token_id]) == token_id
            has_prefix = self.vocabulary.space_prefix or (self.prefix_first_segment and not text)
            if has_prefix and starts_segment and not is_special:
                token_bytes = token_bytes.removeprefix(b" ")
            text += token_bytes
            starts_segment = is_special
        return text.decode(errors="replace")

    def get_token_bytes(self, token_id: int) -> bytes:
        """Return the bytes that `token_id` decodes to. Raises InputError if it is negative.

        An embedding table can have more rows than the vocabulary has tokens. Those extra ids decode to no bytes.
        """
        if token_id < 0:
            raise InputError(f"Token id {token_id} is negative.")
        return self.vocabulary.get_token_bytes(token_id) if token_id < len(self) else b""

    def get_output_bytes(self, token_id: int) -> bytes:
        """Like `get_token_bytes`, but `output_markers` decode to their text even if they are control tokens."""
        return self._marker_bytes.get(token_id) or self.get_token_bytes(token_id)

    @cached_property
    def _user_defined_tokens(self) -> SpecialTokenMatcher:
        return SpecialTokenMatcher(self.vocabulary.get_ids_by_text(TokenType.USER_DEFINED))

    def _find_end_ids_by_text(self) -> Iterable[int]:
        special_ids = self.special_tokens.ids
        end_ids = {text: special_ids[text] for text in END_TOKEN_TEXTS if text in special_ids}
        if "</s>" in end_ids and self.vocabulary.token_types[end_ids["</s>"]] == TokenType.USER_DEFINED:
            del end_ids["</s>"]  # an HTML tag in Gemma
        return end_ids.values()


def encode_byte_level(data: bytes) -> str:
    """Return `data` in GPT-2's byte-level alphabet."""
    return data.decode("latin-1").translate(_CODE_POINT_BY_BYTE)


def validate_text(text: object, name: str) -> str:
    """Return `text` if it is a string of valid Unicode. Otherwise raise an InputError that refers to it as `name`."""
    if not isinstance(text, str):
        raise InputError(f"{name} must be a string, not {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        surrogate = f"U+{ord(text[error.start]):04X} at character {error.start}"
        raise InputError(f"{name} is not valid Unicode: it has the lone surrogate {surrogate}.") from None
    return text
