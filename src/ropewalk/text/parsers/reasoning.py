"""Reasoning formats. To add one, implement `ReasoningParser` and list it in `REASONING_PARSERS`."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

# The state at the start of the output: reasoning cannot occur, the model may start it, the prompt has started it, or
# the prompt ends in the middle of its text.
type ReasoningState = Literal["none", "possible", "open", "continued"]
# Renders a user message, then the given assistant message or else the generation prompt, with reasoning enabled.
type ProbeRenderer = Callable[[dict[str, Any] | None], str]

_PROBE_MESSAGE = {"role": "assistant", "reasoning_content": "probereasoning", "content": "probeanswer"}


class ReasoningParser(Protocol):
    """A format in which a model writes `start_marker`, its reasoning, `end_marker`, `separator`, and its answer."""

    @property
    def start_marker(self) -> str: ...

    @property
    def end_marker(self) -> str: ...

    @property
    def separator(self) -> str: ...

    @property
    def answer_headers(self) -> tuple[str, ...]:
        """Empty, unless the output is a sequence of messages that `end_marker` and `separator` delimit.

        Each message then starts with `start_marker`, a tool call, or one of these. Chat templates render the first.
        The last is for text before a tool call.
        """

    def match_template(self, source: str, render_probe: ProbeRenderer) -> "ReasoningParser | None":
        """Return the parser for the chat template `source`, or None if its model does not reason in this format.

        `render_probe` compiles the template, so call it only if necessary.
        """

    def get_reasoning_state(self, prompt: str) -> ReasoningState:
        """Return the state in which the output starts after `prompt`."""

    def set_reasoning_mode(self, prompt: str, enabled: bool) -> str:
        """Return `prompt` with the reasoning block opened or closed, if the template left that choice to the model."""

    def append_reasoning(self, prompt: str, reasoning: str, close: bool) -> str:
        """Return `prompt` followed by a reasoning block that contains `reasoning`, and is complete if `close`."""


@dataclass(frozen=True)
class TagReasoningParser:
    """Reasoning between two tags, at the start of the output."""

    start_marker: str
    end_marker: str
    separator: str = ""
    padding: str = ""  # between each tag and the reasoning
    indent: str = ""  # before `start_marker`
    answer_headers: tuple[str, ...] = ()

    def match_template(self, source: str, render_probe: ProbeRenderer) -> ReasoningParser | None:
        return self if self.start_marker in source else None

    def get_reasoning_state(self, prompt: str) -> ReasoningState:
        prompt = prompt.rstrip()
        if prompt.endswith(self.start_marker):
            return "open"
        return "none" if prompt.endswith((self.end_marker + self.separator).rstrip()) else "possible"

    def set_reasoning_mode(self, prompt: str, enabled: bool) -> str:
        state = self.get_reasoning_state(prompt)
        if state == "none" or (enabled and state == "open"):
            return prompt
        return prompt + self.indent + self.start_marker if enabled else self.append_reasoning(prompt, "", close=True)

    def append_reasoning(self, prompt: str, reasoning: str, close: bool) -> str:
        if self.get_reasoning_state(prompt) != "open":
            prompt += self.indent + self.start_marker
        if prompt.endswith(self.start_marker):
            prompt += self.padding
        return prompt + reasoning + (self.padding + self.end_marker + self.separator if close else "")


class ThinkTagParser(TagReasoningParser):
    """The `<think>...</think>` format of DeepSeek R1, Qwen and GLM, whose templates differ in their whitespace."""

    def match_template(self, source: str, render_probe: ProbeRenderer) -> ReasoningParser | None:
        if self.start_marker not in source and self.end_marker not in source:
            return None
        prompt = render_probe(None)
        state = self.get_reasoning_state(prompt)
        # A template without `enable_thinking` that only strips earlier reasoning is DeepSeek R1's. One that renders
        # earlier reasoning was inherited by a model that no longer reasons, such as Qwen3 Instruct 2507.
        has_switch = self.end_marker in source and "enable_thinking" in source
        only_strips = f"'{self.end_marker}'" in source.replace('"', "'") and "reasoning_content" not in source
        if state == "none" or (state == "possible" and not has_switch and not only_strips):
            return None
        text = render_probe(_PROBE_MESSAGE)
        if not (match := re.search(rf"probereasoning(\s*){re.escape(self.end_marker)}(\s*)probeanswer", text)):
            return self
        indent = text.removeprefix(prompt).partition(self.start_marker)[0]
        return replace(self, padding=match[1], separator=match[2], indent=indent if indent.isspace() else "")


class HarmonyChannelParser(TagReasoningParser):
    """gpt-oss's analysis channel. Every message ends like reasoning does, so its start marker identifies it."""

    def get_reasoning_state(self, prompt: str) -> ReasoningState:
        state = super().get_reasoning_state(prompt)
        last_message = prompt.removesuffix(self.separator).rpartition("<|start|>")[2]
        return "possible" if state == "none" and self.start_marker not in last_message else state


class GemmaChannelParser(TagReasoningParser):
    """Gemma 4's thought channel. A token in the system turn enables it, so the template alone turns it off."""

    def set_reasoning_mode(self, prompt: str, enabled: bool) -> str:
        return super().set_reasoning_mode(prompt, enabled) if enabled and "<|think|>" in prompt else prompt


THINK_TAG_PARSER = ThinkTagParser("<think>", "</think>", separator="\n\n", padding="\n")
HARMONY_REASONING_PARSER = HarmonyChannelParser(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    separator="<|start|>assistant",
    answer_headers=(
        "<|channel|>final<|message|>",
        "<|channel|>final <|constrain|>json<|message|>",
        "<|channel|>commentary<|message|>",
    ),
)
GEMMA_REASONING_PARSER = GemmaChannelParser("<|channel>thought", "<channel|>", padding="\n")
MISTRAL_REASONING_PARSER = TagReasoningParser("[THINK]", "[/THINK]")
MUSE_REASONING_PARSER = TagReasoningParser(
    " to=self<|message|>",
    "<|eom|>",
    separator="<|start|>assistant",
    answer_headers=(" to=user<|message|>", "<|message|>"),
)
REASONING_PARSERS: tuple[ReasoningParser, ...] = (
    HARMONY_REASONING_PARSER,
    MUSE_REASONING_PARSER,
    GEMMA_REASONING_PARSER,
    MISTRAL_REASONING_PARSER,
    THINK_TAG_PARSER,
)
