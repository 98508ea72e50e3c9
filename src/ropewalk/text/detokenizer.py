"""Incremental conversion of generated tokens to text, reasoning and tool-call deltas."""

import codecs
import hashlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ropewalk.errors import InputError
from ropewalk.text.parsers.arguments import InputDecoder
from ropewalk.text.parsers.markers import find_partial_marker
from ropewalk.text.parsers.output_parser import OutputEvent, OutputFormat, OutputParser
from ropewalk.text.tokenizer.tokenizer import Tokenizer, validate_text

ToolCall = dict[str, Any]  # in OpenAI's format

_PAYLOAD_KEYS = {"function": "arguments", "custom": "input"}  # by the type of a call
_MAX_STOP_STRINGS = 1000  # each one is searched for after every token, which delays the other requests
# A control token decodes to no text. If a stop string names one, a lone surrogate stands for it until matching is done.
_PLACEHOLDERS = [chr(code_point) for code_point in range(0xD800, 0xE000)]


class Delta(NamedTuple):
    """The output produced since the previous delta."""

    text: str
    reasoning: str
    tool_calls: list[ToolCall]  # deltas: each has an index, and the first of a call also has its id, type and name


class IncrementalDetokenizer:
    """Decodes tokens as they are generated. The text ends before the first stop string to be completed.

    The result does not depend on token boundaries. Stop strings are not matched in reasoning or tool calls. Tool call
    ids are derived from `call_id_seed`. Raises InputError if `stop` is invalid.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: str | Sequence[str] = (),
        output_format: OutputFormat | None = None,
        call_id_seed: bytes = b"",
    ) -> None:
        output_format = output_format or OutputFormat()
        self.tool_call_count = 0  # includes a call that is still incomplete
        self.reasoning_token_count = 0
        self.matched_stop: str | None = None
        self._get_token_bytes = tokenizer.get_token_bytes if output_format.is_plain_text else tokenizer.get_output_bytes
        self._placeholders: dict[int, str] = {}  # by token id
        self._stop_strings: dict[str, str] = {}  # text to search for -> the caller's stop string
        for stop_string in _validate_stop_strings(stop):
            parts = tokenizer.special_tokens.split_text(stop_string)
            self._stop_strings |= dict.fromkeys((stop_string, "".join(map(self._spell_part, parts))), stop_string)
        self._placeholder_table = dict.fromkeys(map(ord, self._placeholders.values()))
        self._custom_tool_names = output_format.custom_tool_names
        self._input_decoder: InputDecoder | None = None  # during a call of a custom tool
        self._utf8_decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._parser = OutputParser(output_format)
        self._call_id_seed = call_id_seed
        self._stop_prefix = ""  # buffered text that may be the start of a stop string
        self._text_chunks: list[str] = []
        self._reasoning_chunks: list[str] = []
        self._tool_call_deltas: list[ToolCall] = []

    @property
    def stopped(self) -> bool:
        """Whether a stop string has matched."""
        return self.matched_stop is not None

    @property
    def is_reasoning(self) -> bool:
        """Whether the output so far ends inside a reasoning block."""
        return self._parser.is_reasoning

    @property
    def is_at_character_boundary(self) -> bool:
        """Whether the output so far ends with a complete UTF-8 sequence."""
        return not self._utf8_decoder.getstate()[0]

    def push_token(self, token_id: int) -> None:
        """Decode one generated token. Its output becomes available from `take_delta`."""
        was_reasoning = self.is_reasoning
        text = self._utf8_decoder.decode(self._get_token_bytes(token_id)) + self._placeholders.get(token_id, "")
        self._handle_events(self._parser.parse_chunk(text))
        self.reasoning_token_count += was_reasoning and self.is_reasoning

    def take_delta(self, *, final: bool = False) -> Delta:
        """Remove and return the output that later tokens cannot change. With `final`, include all buffered output."""
        if final:
            remaining_text = self._utf8_decoder.decode(b"", final=True)
            self._handle_events(self._parser.parse_chunk(remaining_text) + self._parser.flush_buffer())
            self._flush_stop_prefix()
        delta = Delta(
            text="".join(self._text_chunks).translate(self._placeholder_table),
            reasoning="".join(self._reasoning_chunks).translate(self._placeholder_table),
            tool_calls=self._tool_call_deltas,
        )
        self._text_chunks = []
        self._reasoning_chunks = []
        self._tool_call_deltas = []
        return delta

    def _spell_part(self, part: str | int) -> str:
        """Return the text that the parser receives for a stop string's `part`, which is text or a special token id."""
        if isinstance(part, str):
            return part
        if token_bytes := self._get_token_bytes(part):
            return token_bytes.decode(errors="replace")
        if len(self._placeholders) == len(_PLACEHOLDERS):
            raise InputError(f"stop has over {len(_PLACEHOLDERS):,} different control tokens.")
        return self._placeholders.setdefault(part, _PLACEHOLDERS[len(self._placeholders)])

    def _handle_events(self, events: list[OutputEvent]) -> None:
        for event_type, text in events:
            if self.stopped:
                return
            if event_type == "text":
                self._append_text(text)
            elif event_type == "reasoning":
                self._reasoning_chunks.append(text)
            elif event_type == "name":
                self._start_tool_call(text)
            elif not self._input_decoder:
                self._tool_call_deltas.append({"index": self.tool_call_count - 1, "function": {"arguments": text}})
            elif input_text := self._input_decoder.decode_chunk(text):
                self._tool_call_deltas.append({"index": self.tool_call_count - 1, "custom": {"input": input_text}})

    def _start_tool_call(self, name: str) -> None:
        self._flush_stop_prefix()
        index = self.tool_call_count
        call_id = "call_" + hashlib.sha256(b"%d %s" % (index, self._call_id_seed)).hexdigest()[:24]
        self._input_decoder = InputDecoder() if name in self._custom_tool_names else None
        call_type = "custom" if self._input_decoder else "function"
        fields = {"name": name, _PAYLOAD_KEYS[call_type]: ""}
        self._tool_call_deltas.append({"index": index, "id": call_id, "type": call_type, call_type: fields})
        self.tool_call_count += 1

    def _append_text(self, chunk: str) -> None:
        text = self._stop_prefix + chunk
        starts = (
            (text.find(stop, max(0, len(self._stop_prefix) + 1 - len(stop))), stop) for stop in self._stop_strings
        )
        matches = [(start + len(stop), start, stop) for start, stop in starts if start >= 0]
        end = min(matches)[1] if matches else find_partial_marker(text, self._stop_strings)
        self._text_chunks.append(text[:end])
        self._stop_prefix = "" if matches else text[end:]
        self.matched_stop = self._stop_strings[min(matches)[2]] if matches else None

    def _flush_stop_prefix(self) -> None:
        self._text_chunks.append(self._stop_prefix)
        self._stop_prefix = ""


def _validate_stop_strings(stop: str | Sequence[str]) -> list[str]:
    if not isinstance(stop, Sequence):
        raise InputError(f"stop must be a string or a list of strings, not {type(stop).__name__}.")
    stop_strings = [stop] if isinstance(stop, str) else stop
    if len(stop_strings) > _MAX_STOP_STRINGS:
        raise InputError(f"stop has {len(stop_strings):,} strings, and the limit is {_MAX_STOP_STRINGS:,}.")
    stop_strings = sorted(validate_text(text, "A stop string") for text in stop_strings)
    if "" in stop_strings:
        raise InputError("A stop string must not be empty.")
    return stop_strings


def merge_tool_call_deltas(deltas: Iterable[ToolCall]) -> list[ToolCall]:
    """Concatenate streamed `deltas` into complete tool calls."""
    tool_calls: list[ToolCall] = []
    for delta in deltas:
        call_type = "custom" if "custom" in delta else "function"
        if "id" in delta:
            tool_calls.append({"id": delta["id"], "type": call_type, call_type: dict(delta[call_type])})
        else:
            tool_calls[-1][call_type][_PAYLOAD_KEYS[call_type]] += delta[call_type][_PAYLOAD_KEYS[call_type]]
    return tool_calls
