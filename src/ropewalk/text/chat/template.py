"""Renders chat messages to a prompt with the model's Jinja template, or with a built-in one."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

from ropewalk.errors import Error, InputError, ModelFileError
from ropewalk.formats.architecture import FormatSpec
from ropewalk.text.chat.builtin_templates import get_builtin_template
from ropewalk.text.chat.effort import rank_template_levels
from ropewalk.text.chat.escaping import SpecialTokenEscaper
from ropewalk.text.chat.messages import (
    MEDIA_PLACEHOLDER_PATTERN,
    MEDIA_PLACEHOLDERS,
    REASONING_KEYS,
    Message,
    validate_messages,
)
from ropewalk.text.chat.roles import generate_role_variants, merge_skipped_system_messages
from ropewalk.text.chat.tool_messages import (
    ToolSupport,
    complete_tool,
    detect_tool_support,
    inline_tool_calls,
    inline_tool_messages,
    sort_tool_results,
    split_parallel_calls,
)
from ropewalk.text.chat.tools import Tool, validate_tools
from ropewalk.text.parsers.reasoning import REASONING_PARSERS, THINK_TAG_PARSER, ReasoningParser, ReasoningState
from ropewalk.text.parsers.tool_calls import HERMES_TOOL_PARSER, ToolParser
from ropewalk.text.tokenizer.tokenizer import Tokenizer, validate_text

_MEDIA_TYPE_BY_PLACEHOLDER = {placeholder: media_type for media_type, placeholder in MEDIA_PLACEHOLDERS.items()}
_PROBE_CONTENT = "probeforcontent"
_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt", "bos_token", "eos_token")


class RenderedPrompt(NamedTuple):
    text: str  # with special tokens escaped, for `encode_rendered`
    reasoning_state: ReasoningState  # in which the output starts
    prefill: str = ""  # the start of the answer, with which `text` ends


class ChatTemplate:
    """A model's chat format: `source` if given, else the tokenizer's template, else a built-in one."""

    def __init__(self, tokenizer: Tokenizer, spec: FormatSpec, source: str | None = None) -> None:
        self._tokenizer = tokenizer
        self._spec = spec
        self._override_source = source if source is None else validate_text(source, "chat_template")

    def with_default_source(self, source: str | None) -> ChatTemplate:
        """Return a template that uses `source`, or this one if it is overridden or `source` is empty."""
        return ChatTemplate(self._tokenizer, self._spec, source) if source and not self.is_overridden else self

    def encode_messages(
        self, messages: Sequence[Mapping[str, Any]], tools: Sequence[Mapping[str, Any]] = ()
    ) -> list[int]:
        """Return the token ids of the conversation, followed by the generation prompt."""
        return self.encode_rendered(self.render_messages(messages, tools))

    def encode_text(self, text: str) -> list[int]:
        """Return the token ids of `text` without applying the template, but with its special tokens escaped."""
        return self.encode_rendered(self._escaper.escape_text(validate_text(text, "text"), keep_output_markers=True))

    def encode_rendered(self, text: str, *, add_bos: bool = True) -> list[int]:
        """Return the token ids of the output of `render_messages`. Escaped special tokens become ordinary text."""
        parts = [
            validate_text(self._escaper.unescape_text(part), "The prompt") if isinstance(part, str) else part
            for part in self._tokenizer.special_tokens.split_text(text)
        ]
        return self._tokenizer.encode_parts(parts, add_bos=add_bos)

    def render_messages(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] = (),
        *,
        add_generation_prompt: bool = True,
        think: bool | None = None,
        effort: str | None = None,
        variables: Mapping[str, Any] | None = None,
        media_markers: Mapping[str, str] | None = None,
    ) -> str:
        """Return the prompt text. Special tokens in `messages` and `tools` stay escaped until `encode_rendered`.

        `think` forces reasoning on or off, and `effort` selects the template's nearest level. `variables` are passed
        to the template. `media_markers` maps each media type to the text that a vision model's template emits for it;
        the result has MEDIA_PLACEHOLDERS instead. Raises InputError for invalid input, and ModelFileError if the model
        file's template fails.
        """
        escaped = [self._escaper.escape_message(message) for message in validate_messages(messages, repair=True)]
        if not media_markers and any(MEDIA_PLACEHOLDER_PATTERN.search(message["content"]) for message in escaped):
            raise InputError("messages contains an image, but the model has no vision weights.")
        if think and not self.supports_reasoning:
            raise InputError("think=True, but this model's chat template does not support reasoning.")
        if reserved_names := [name for name in variables or () if name in _RESERVED_VARIABLES]:
            raise InputError(f"chat_template_kwargs cannot set {reserved_names[0]}.")
        escaped_tools = self._escaper.escape_value([definition.tool for definition in validate_tools(tools)])
        template_variables = self._escaper.escape_value(variables or {}) | self._select_reasoning_variables(
            think, effort
        )
        render = partial(
            self._render_with_media,
            media_markers=media_markers or {},
            variables=template_variables | {"add_generation_prompt": add_generation_prompt},
        )
        try:
            text = self._render_accepted_variant(*self._adapt_tool_messages(escaped, escaped_tools), render)
        except Error as error:  # it may quote an escaped message
            error.args = (self._escaper.unescape_text(error.args[0]),)
            raise
        if add_generation_prompt and escaped[-1]["role"] == "tool":
            text += self._find_missing_generation_prompt(text, template_variables)
        if think is not None and self.supports_reasoning and add_generation_prompt:
            return self.reasoning_parser.set_reasoning_mode(text, enabled=think)
        return text

    def render_continuation(
        self, messages: Sequence[Mapping[str, Any]], tools: Sequence[Mapping[str, Any]] = (), **options: Any
    ) -> RenderedPrompt:
        """Return a prompt that ends inside the final message, an assistant's. `options` are as in `render_messages`.

        If that message has reasoning but no content, the reasoning is continued.
        """
        *history, final = validate_messages(messages, repair=True)
        if final["role"] != "assistant" or "tool_calls" in final:
            raise InputError("continue_final_message requires a final assistant message without tool_calls.")
        parser = self.reasoning_parser
        reasoning, content = final.get(REASONING_KEYS[0], ""), final["content"]
        is_reasoning_complete = bool(content)
        if self.supports_reasoning and not reasoning and content.lstrip().startswith(parser.start_marker):
            reasoning, end_marker, content = content.lstrip()[len(parser.start_marker) :].partition(parser.end_marker)
            is_reasoning_complete = bool(end_marker)
            reasoning, content = reasoning.strip() if end_marker else reasoning.lstrip(), content.lstrip()
        if reasoning and self.supports_reasoning:
            options["think"] = True
        history_messages = messages[:-1] if history else [{"role": "user", "content": ""}]
        text = self.render_messages(history_messages, tools, **options)
        if MEDIA_PLACEHOLDER_PATTERN.search(content):
            raise InputError("The final assistant message has an image, so it cannot be continued.")
        if not self.supports_reasoning:
            text += self._content_indent if content else ""
        elif not content and not reasoning and not is_reasoning_complete:
            text = parser.set_reasoning_mode(text, enabled=True) if final["content"] else text
            return RenderedPrompt(text, parser.get_reasoning_state(text))
        elif reasoning or parser.get_reasoning_state(text) == "open":
            escaped_reasoning = self._escaper.escape_text(reasoning, keep_output_markers=False)
            text = parser.append_reasoning(text, escaped_reasoning, close=is_reasoning_complete)
            if not is_reasoning_complete:
                return RenderedPrompt(text, "continued")
        else:
            text = parser.set_reasoning_mode(text, enabled=False)
        if content and parser.answer_headers:
            text += parser.answer_headers[0]
        return RenderedPrompt(text + self._escaper.escape_text(content, keep_output_markers=True), "none", content)

    def restore_reasoning(self, prompt: str, completion: str, reasoning: str) -> str:
        """Return a rendered `completion` as the model should generate it after `prompt`, with its reasoning block.

        Some templates omit `reasoning` from a finished message, or omit the end of the block that `prompt` opens.
        """
        parser = self.reasoning_parser
        if not self.supports_reasoning or parser.end_marker in completion:
            return completion
        state = parser.get_reasoning_state(prompt)
        if state != "open" and not (reasoning and state == "possible"):
            return completion
        escaped_reasoning = self._escaper.escape_text(reasoning, keep_output_markers=False)
        return parser.append_reasoning(prompt, escaped_reasoning, close=True).removeprefix(prompt) + completion

    @property
    def is_overridden(self) -> bool:
        """Whether a `source` replaces the model's own template."""
        return self._override_source is not None

    @property
    def supports_reasoning(self) -> bool:
        """Whether the model reasons before it answers."""
        return self._native_reasoning_parser is not None

    @property
    def reasoning_parser(self) -> ReasoningParser:
        """The parser for the template's reasoning format. It applies only if `supports_reasoning`."""
        return self._native_reasoning_parser or THINK_TAG_PARSER

    @property
    def tool_parser(self) -> ToolParser:
        """The parser for the template's tool-call format, or for the format that `inline_tool_messages` prompts."""
        return self._tool_support.parser if self._tool_support else HERMES_TOOL_PARSER

    @property
    def _explicit_source(self) -> str | None:
        return self._tokenizer.chat_template if self._override_source is None else self._override_source

    @cached_property
    def _source(self) -> str:
        if self._explicit_source is None:
            return get_builtin_template(self._spec, self._tokenizer.special_tokens.ids)
        return self._explicit_source

    @property
    def _tool_source(self) -> str:
        """The source for conversations with tools, for which a model may have a separate template."""
        return (not self.is_overridden and self._tokenizer.tool_chat_template) or self._source

    @cached_property
    def _escaper(self) -> SpecialTokenEscaper:
        return SpecialTokenEscaper(self._tokenizer, self._source + self._tool_source)

    @cached_property
    def _native_reasoning_parser(self) -> ReasoningParser | None:
        """Evaluated at load time, so the template is compiled only if its source contains a reasoning marker."""
        source = self._explicit_source
        if source is None and self._spec.default_template_supports_reasoning:
            return THINK_TAG_PARSER if THINK_TAG_PARSER.end_marker in self._tokenizer.output_markers else None
        if source is None:
            source = self._spec.default_template or ""

        def render_probe(reply: Message | None) -> str:
            return self._render_probe(_PROBE_CONTENT, reply=reply, enable_thinking=True)

        return next(filter(None, (parser.match_template(source, render_probe) for parser in REASONING_PARSERS)), None)

    @cached_property
    def _tool_support(self) -> ToolSupport | None:
        return detect_tool_support(
            self._tool_source,
            lambda messages, tools: self._render_template(messages, {"tools": tools, "add_generation_prompt": True}),
        )

    @cached_property
    def _compiled_template(self) -> Callable[..., str]:
        return self._compile_source(self._source)

    @cached_property
    def _compiled_tool_template(self) -> Callable[..., str]:
        return self._compiled_template if self._tool_source == self._source else self._compile_source(self._tool_source)

    @cached_property
    def _content_indent(self) -> str:
        """The whitespace that the template puts between the generation prompt and a finished message's content."""
        text = self._render_probe("?", reply={"role": "assistant", "content": _PROBE_CONTENT})
        indent = text.partition(_PROBE_CONTENT)[0].removeprefix(self._render_probe("?"))
        return indent if indent.isspace() else ""

    @cached_property
    def _requires_content_parts(self) -> bool:
        """Whether the template drops string content and renders only lists of parts, as SmolVLM's does."""
        return (
            "'text'" in self._source.replace('"', "'")
            and _PROBE_CONTENT not in self._render_probe(_PROBE_CONTENT)
            and _PROBE_CONTENT in self._render_probe(_split_content_parts(_PROBE_CONTENT))
        )

    def _compile_source(self, source: str) -> Callable[..., str]:
        from ropewalk.text.chat.sandbox import compile_template

        return compile_template(source, InputError if self.is_overridden else ModelFileError)

    def _select_reasoning_variables(self, think: bool | None, effort: str | None) -> dict[str, Any]:
        variables: dict[str, Any] = {} if think is None else {"enable_thinking": think}
        effort = "none" if think is False else effort
        if effort is None:
            return variables
        for level in rank_template_levels(self._source, effort):
            if self._render_probe(_PROBE_CONTENT, reasoning_effort=level, **variables):
                return variables | {"reasoning_effort": level}
        if effort != "none":
            logging.getLogger("ropewalk").info("reasoning_effort=%r: the chat template has no effort levels.", effort)
        return variables

    def _find_missing_generation_prompt(self, prompt: str, variables: dict[str, Any]) -> str:
        """Gemma 4's template ends the model's turn after a result if the call had text, but opens no other turn."""
        last_parts = self._tokenizer.special_tokens.split_text(prompt[-64:].rstrip())
        if not last_parts or last_parts[-1] not in self._tokenizer.end_ids:
            return ""
        messages = [{"role": "user", "content": _PROBE_CONTENT}]
        closed_text = self._render_template(messages, variables | {"add_generation_prompt": False})
        text = self._render_template(messages, variables | {"add_generation_prompt": True})
        return text.removeprefix(closed_text) if text.startswith(closed_text) else ""

    def _adapt_tool_messages(
        self, messages: list[Message], tools: list[Tool]
    ) -> tuple[list[Message], list[Tool] | None]:
        """Return the messages and tools to pass to the template so that it renders every tool, call and result.

        The tools are None if the template is to render no tool, call or result itself.
        """
        if not tools and not any(message["role"] == "tool" or "tool_calls" in message for message in messages):
            return messages, None
        messages = sort_tool_results(messages)
        if self._tool_support is None:
            system_probe = self._render_probe(_PROBE_CONTENT, [{"role": "system", "content": _PROBE_CONTENT}])
            return inline_tool_messages(messages, tools, supports_system_role=bool(system_probe)), None
        parser, renders_calls = self._tool_support
        if not renders_calls:
            messages = [inline_tool_calls(message, parser) for message in messages]
        elif parser.single_call_only:
            messages = split_parallel_calls(messages, text_is_reasoning=bool(self.reasoning_parser.answer_headers))
        return messages, tools

    def _render_accepted_variant(
        self, messages: list[Message], tools: list[Tool] | None, render: Callable[..., str]
    ) -> str:
        """Render `messages` and `tools` unchanged or, if the template fails, the first rewrite that it accepts."""
        from jinja2.exceptions import SecurityError

        errors = []
        for completes_tools in (False, True) if tools else (False,):
            variant_tools = list(map(complete_tool, tools or ())) if completes_tools else tools
            render_probe = partial(render, tools=variant_tools and variant_tools[:1])
            for variant in generate_role_variants(messages):
                try:
                    return render(merge_skipped_system_messages(variant, render_probe), tools=variant_tools)
                except Error as error:
                    if isinstance(error.__cause__, SecurityError):
                        raise  # the template exceeded a limit, and would do so again
                    errors.append(error)
        raise errors[0]

    def _render_template(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        tokens = self._tokenizer.vocabulary.tokens
        token_ids = {"bos_token": self._tokenizer.bos_id, "eos_token": self._tokenizer.eos_id}
        token_texts = {name: "" if token_id is None else tokens[token_id] for name, token_id in token_ids.items()}
        tools = variables.get("tools")
        uses_tool_template = tools is not None and self._tool_source != self._source
        template = self._compiled_tool_template if uses_tool_template else self._compiled_template
        tools = tools if uses_tool_template else tools or None
        return template(**{"documents": None, **variables, **token_texts, "messages": messages, "tools": tools})

    def _render_with_media(
        self,
        messages: list[Message],
        tools: list[Tool] | None,
        media_markers: Mapping[str, str],
        variables: dict[str, Any],
    ) -> str:
        """Render `messages`, passing each content in the form that the template supports: a string or a part list."""
        media_flags = [bool(MEDIA_PLACEHOLDER_PATTERN.search(message["content"])) for message in messages]
        placeholder = MEDIA_PLACEHOLDERS["image"]
        uses_media_parts = any(media_flags) and (
            media_markers["image"] + placeholder in self._render_probe(_split_content_parts(placeholder))
        )
        converted_messages = [
            message | {"content": _split_content_parts(message["content"])}
            if self._requires_content_parts or (has_media and uses_media_parts and message["role"] != "tool")
            else message
            for message, has_media in zip(messages, media_flags, strict=True)
        ]
        text = self._render_template(converted_messages, variables | {"tools": tools})
        if uses_media_parts:
            for media_type, marker in media_markers.items():
                text = text.replace(marker + MEDIA_PLACEHOLDERS[media_type], MEDIA_PLACEHOLDERS[media_type])
        return text

    def _render_probe(
        self, content: Any, history: Sequence[Message] = (), reply: Message | None = None, **variables: Any
    ) -> str:
        """Render `history`, a user message with `content`, and `reply` or else the generation prompt.

        Return "" if the template rejects them.
        """
        messages = [*history, {"role": "user", "content": content}, *([reply] if reply else [])]
        try:
            return self._render_template(messages, variables | {"add_generation_prompt": not reply})
        except Error:
            return ""


def _split_content_parts(content: str) -> list[dict[str, str]]:
    """Convert `content` to a list of parts.

    Each media part is followed by its placeholder as text, which distinguishes the marker that the template emits for
    it from the same marker in caller-supplied text.
    """
    parts = []
    for chunk in filter(None, MEDIA_PLACEHOLDER_PATTERN.split(content)):
        if chunk in _MEDIA_TYPE_BY_PLACEHOLDER:
            parts.append({"type": _MEDIA_TYPE_BY_PLACEHOLDER[chunk]})
        parts.append({"type": "text", "text": chunk})
    return parts or [{"type": "text", "text": ""}]
