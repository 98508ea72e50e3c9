"""A streaming state machine that splits generated text into reasoning, answer text and tool calls."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import Literal

from ropewalk.text.parsers.arguments import ArgumentParser, TypeLookup
from ropewalk.text.parsers.markers import find_partial_marker, split_at_marker
from ropewalk.text.parsers.reasoning import THINK_TAG_PARSER, ReasoningParser, ReasoningState
from ropewalk.text.parsers.tool_calls import ToolParser

type OutputEvent = tuple[Literal["reasoning", "text", "name", "arguments"], str]  # "name" starts a tool call


@dataclass(frozen=True)
class OutputFormat:
    """What one request's output may contain besides answer text."""

    reasoning_state: ReasoningState = "none"
    tool_parser: ToolParser | None = None  # None disables tool calls
    argument_types: Mapping[str, TypeLookup] = field(default_factory=dict)  # for each tool that may be called
    custom_tool_names: Collection[str] = ()
    allow_calls_after_text: bool = False
    reasoning_parser: ReasoningParser = THINK_TAG_PARSER

    @property
    def is_plain_text(self) -> bool:
        return self.reasoning_state == "none" and not self.tool_parser and not self.reasoning_parser.answer_headers


class OutputParser:
    """Emits events that depend only on the text, not on chunk boundaries. Drops only markers and adjacent whitespace.

    Each state is a method that consumes what it can from `_buffer` and returns whether parsing can continue.
    """

    def __init__(self, output_format: OutputFormat) -> None:
        tool_parser = output_format.tool_parser
        reasoning_parser = output_format.reasoning_parser
        self.triggered_text = ""  # after a tool-call trigger has matched: the text so far, from the trigger onward
        self._format = output_format
        self._reasoning_parser = reasoning_parser
        self._triggers = tool_parser.triggers if tool_parser else ()
        self._call_prefixes = tool_parser.build_call_prefixes(output_format.argument_types) if tool_parser else {}
        # One precedes the next call's prefix: the call list's opening or, within a call list, its separator.
        self._call_delimiters = tool_parser.call_list.openings if tool_parser else ()
        self._argument_parser: ArgumentParser | None = None
        self._is_call_possible = True
        self._buffer = ""
        self._events: list[OutputEvent] = []
        self._state_after_reasoning = self._parse_header if reasoning_parser.answer_headers else self._parse_text
        initial_states = {
            "none": self._state_after_reasoning,
            "possible": self._parse_header,
            "open": self._skip_reasoning_whitespace,
            "continued": self._parse_reasoning,
        }
        self._state: Callable[[], bool] = initial_states[output_format.reasoning_state]

    @property
    def is_reasoning(self) -> bool:
        """Whether the text so far ends inside a reasoning block."""
        return self._state in (self._skip_reasoning_whitespace, self._parse_reasoning)

    def parse_chunk(self, text: str) -> list[OutputEvent]:
        """Append `text` to the input, and return the events that later input cannot change."""
        self._buffer += text
        while self._buffer and self._state():
            pass
        events = self._events
        self._events = []
        return events

    def flush_buffer(self) -> list[OutputEvent]:
        """Return the buffered text at the end of the input. A call truncated before its arguments is answer text."""
        text = self._buffer
        self._buffer = ""
        if not text:
            return []
        if self.is_reasoning:
            return [("reasoning", text)]
        if self._state == self._parse_arguments:
            assert self._format.tool_parser
            return [("arguments", text)] if self._format.tool_parser.syntax.root.string_style == "json" else []
        if self._reasoning_parser.answer_headers and text.startswith("<|"):  # an incomplete message header
            return []
        return [("text", text)] if self._state in (self._parse_header, self._parse_text) else []

    def _emit_prefix(self, event_type: Literal["reasoning", "text"], length: int, skip_length: int = 0) -> None:
        """Emit the first `length` characters of the buffer, and discard the next `skip_length`."""
        if length:
            self._events.append((event_type, self._buffer[:length]))
        self._buffer = self._buffer[length + skip_length :]

    def _parse_header(self) -> bool:
        """Consume the marker that starts reasoning or an answer message, if there is one."""
        start_marker = self._reasoning_parser.start_marker.lstrip()
        headers = (start_marker, *map(str.lstrip, self._reasoning_parser.answer_headers))
        text = self._buffer.lstrip()
        if header := next(filter(text.startswith, headers), None):
            self._buffer = text.removeprefix(header)
            self._is_call_possible = header == start_marker
            self._state = self._skip_reasoning_whitespace if header == start_marker else self._parse_text
        elif not any(header.startswith(text) for header in headers):
            self._is_call_possible = True
            self._state = self._parse_text
        return self._state != self._parse_header

    def _skip_reasoning_whitespace(self) -> bool:
        self._buffer = self._buffer.lstrip()
        if self._buffer:
            self._state = self._parse_reasoning
        return True

    def _parse_reasoning(self) -> bool:
        end_marker = self._reasoning_parser.end_marker
        reasoning, is_complete = split_at_marker(self._buffer, end_marker)
        length = len(reasoning.rstrip())
        self._emit_prefix("reasoning", length, len(reasoning + end_marker) - length if is_complete else 0)
        if is_complete:
            self._state = self._skip_reasoning_separator
        return is_complete

    def _skip_reasoning_separator(self) -> bool:
        return self._skip_delimiter(self._reasoning_parser.separator, self._state_after_reasoning)

    def _parse_text(self) -> bool:
        start = self._find_call_start() if self._triggers and self._is_call_possible else None
        if start is None:
            return self._parse_answer()
        call_text = self._buffer[start:]
        self._emit_prefix("text", len(self._buffer[:start].rstrip()))
        if not call_text.startswith(self._triggers):
            return False
        self.triggered_text = call_text
        return self._start_call(call_text)

    def _parse_answer(self) -> bool:
        """Emit text in which no call can start, up to the end of its message."""
        if not self._reasoning_parser.answer_headers:
            self._emit_prefix("text", len(self._buffer))
            return False
        end_marker = self._reasoning_parser.end_marker
        text, is_complete = split_at_marker(self._buffer, end_marker)
        self._emit_prefix("text", len(text), len(end_marker) if is_complete else 0)
        if is_complete:
            self._state = self._skip_reasoning_separator
        return is_complete

    def _find_call_start(self) -> int | None:
        """Return the first offset at which a call can start (possibly the buffer's end), or None if none ever can."""
        buffer = self._buffer
        if self._format.allow_calls_after_text:
            matches = re.finditer("|".join(map(re.escape, self._triggers)), buffer)
            starts = [*(match.start() for match in matches), find_partial_marker(buffer, self._triggers), len(buffer)]
        else:
            starts = [0, len(buffer) - len(buffer.lstrip())]
        for start in starts:
            text = buffer[start:]
            prefixes = (delimiter + prefix for delimiter in self._call_delimiters for prefix in self._call_prefixes)
            if not text or any(text.startswith(prefix) or prefix.startswith(text) for prefix in prefixes):
                return start
        self._is_call_possible = False
        return None

    def _start_call(self, text: str) -> bool:
        """Start a call if `text`, which ends the buffer, contains its complete prefix."""
        assert self._format.tool_parser
        for delimiter, (prefix, (name, length)) in product(self._call_delimiters, self._call_prefixes.items()):
            if text.startswith(delimiter + prefix):
                self._events.append(("name", name))
                self._buffer = text[len(delimiter) + length :]
                get_types = self._format.argument_types[name]
                self._argument_parser = self._format.tool_parser.create_argument_parser(get_types)
                self._state = self._parse_arguments
                return True
        return False

    def _parse_arguments(self) -> bool:
        assert self._argument_parser
        delta = self._argument_parser.parse_chunk(self._buffer)
        if delta.json_text:
            self._events.append(("arguments", delta.json_text))
        self._buffer = self._buffer[delta.consumed_length :]
        if delta.is_complete:
            self._state = self._skip_call_suffix
        return delta.is_complete

    def _skip_call_suffix(self) -> bool:
        tool_parser = self._format.tool_parser
        assert tool_parser
        if not tool_parser.call_list.closing:
            return self._skip_delimiter(tool_parser.call_suffix + "\n\n", self._parse_text)
        self._call_delimiters = (tool_parser.call_list.separator,)
        return self._skip_delimiter(tool_parser.call_suffix, self._parse_call_list)

    def _parse_call_list(self) -> bool:
        """Start the next call of a delimited list. The grammar ends the output at the list's closing."""
        return self._start_call(self._buffer)

    def _skip_delimiter(self, delimiter: str, next_state: Callable[[], bool]) -> bool:
        """Discard the common prefix of the buffer and `delimiter`, then enter `next_state`."""
        if len(self._buffer) < len(delimiter) and delimiter.startswith(self._buffer):
            return False
        pairs = enumerate(zip(self._buffer, delimiter, strict=False))
        common_length = next((index for index, (actual, expected) in pairs if actual != expected), len(delimiter))
        self._buffer = self._buffer[common_length:]
        self._state = next_state
        return True
