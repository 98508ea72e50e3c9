"""The request models of the Anthropic API, and their translation to the engine's messages and options."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ropewalk.formats.images import decode_base64, decode_data_url
from ropewalk.server.generation_fields import ChatFields, ReasoningEffort, ResponseFormat
from ropewalk.server.protocol import BoundedList, ModelName, ProtocolModel, select_loggable_names, wrap_text_in_part
from ropewalk.server.serialization import JsonObject
from ropewalk.server.service import GenerationRequest, Message, ModelSelector

# Claude Code starts its system prompt with this line, whose changing hash would defeat the prefix cache.
_BILLING_HEADER_PATTERN = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_BLOCK_SEPARATOR = "\n\n"
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def _decode_image_source(source: Any) -> bytes:
    if isinstance(source, dict) and source.get("type") == "base64" and isinstance(source.get("data"), str):
        return decode_base64(source["data"], "An image")
    return decode_data_url(source.get("url") if isinstance(source, dict) else None, "An image that is not base64")


def _build_text_part(text: str) -> JsonObject:
    return {"type": "text", "text": text}


class _TextBlock(ProtocolModel):
    type: Literal["text"]
    text: str

    def to_parts(self) -> list[JsonObject]:
        return [_build_text_part(self.text)]


class _ImageBlock(ProtocolModel):
    type: Literal["image"]
    source: Annotated[bytes, BeforeValidator(_decode_image_source)]

    def to_parts(self) -> list[JsonObject]:
        return [{"type": "image", "image": self.source}]


_TextBlocks = Annotated[BoundedList[_TextBlock], BeforeValidator(wrap_text_in_part)]
_MediaBlock = Annotated[_TextBlock | _ImageBlock, Field(discriminator="type")]


def _get_document_blocks(source: Any) -> Any:
    if not isinstance(source, dict) or source.get("type") not in ("text", "content"):
        raise ValueError("must have the type text or content. For a PDF, send its text, or its pages as images")
    return wrap_text_in_part(source.get("data" if source["type"] == "text" else "content"))


class _DocumentBlock(ProtocolModel):
    type: Literal["document"]
    source: Annotated[BoundedList[_MediaBlock], BeforeValidator(_get_document_blocks)]
    title: str = ""
    context: str = ""

    def to_parts(self) -> list[JsonObject]:
        return [_build_text_part(self.title), _build_text_part(self.context), *_list_parts(self.source)]


class _SearchResultBlock(ProtocolModel):
    type: Literal["search_result"]
    title: str = ""
    source: str = ""
    content: _TextBlocks

    def to_parts(self) -> list[JsonObject]:
        return [_build_text_part(self.title), _build_text_part(self.source), *_list_parts(self.content)]


class _ToolReferenceBlock(ProtocolModel):
    type: Literal["tool_reference"]
    tool_name: str

    def to_parts(self) -> list[JsonObject]:
        return [_build_text_part(self.tool_name)]  # deferred tools are always in the prompt


_ContentBlock = _TextBlock | _ImageBlock | _DocumentBlock | _SearchResultBlock | _ToolReferenceBlock


def _list_parts(blocks: Iterable[_ContentBlock]) -> list[JsonObject]:
    return [part for block in blocks for part in block.to_parts()]


def _separate_parts(parts: Iterable[JsonObject]) -> list[JsonObject]:
    """Drop empty texts and put a blank line between adjacent ones, since a template joins parts directly."""
    separated: list[JsonObject] = []
    for part in parts:
        if part.get("text") == "":
            continue
        if separated and "text" in part and "text" in separated[-1]:
            separated.append(_build_text_part(_BLOCK_SEPARATOR))
        separated.append(part)
    return separated


class _ThinkingBlock(ProtocolModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUseBlock(ProtocolModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Any = None


class _ToolResultBlock(ProtocolModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        BoundedList[Annotated[_ContentBlock, Field(discriminator="type")]], BeforeValidator(wrap_text_in_part)
    ] = Field(default_factory=list)
    is_error: bool = False

    def to_message(self) -> Message:
        error_parts = [_build_text_part("Error: ")] if self.is_error else []  # templates have no flag for it
        content = error_parts + _separate_parts(_list_parts(self.content))
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content or ""}


_Block = Annotated[_ContentBlock | _ThinkingBlock | _ToolUseBlock | _ToolResultBlock, Field(discriminator="type")]


class _Message(ProtocolModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[BoundedList[_Block], BeforeValidator(wrap_text_in_part)]

    def to_messages(self) -> list[Message]:
        """Return a message for each tool result, then one for all other blocks."""
        results = [block.to_message() for block in self.content if isinstance(block, _ToolResultBlock)]
        parts = _list_parts(block for block in self.content if isinstance(block, _ContentBlock))
        message = {
            "role": self.role,
            # An assistant's text is split only at citations, in the middle of its sentences.
            "content": (parts if self.role == "assistant" else _separate_parts(parts)) or "",
            "reasoning_content": "".join(block.thinking for block in self.content if isinstance(block, _ThinkingBlock))
            or None,
            "tool_calls": [
                {"id": block.id, "function": {"name": block.name, "arguments": block.input}}
                for block in self.content
                if isinstance(block, _ToolUseBlock)
            ],
        }
        return results if len(results) == len(self.content) > 0 else [*results, message]


class _ToolChoice(ProtocolModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _ThinkingConfig(ProtocolModel):
    type: Literal["disabled", "enabled", "adaptive", "between_tools"]
    budget_tokens: int | None = Field(default=None, ge=0, lt=2**31)


class _OutputConfig(ProtocolModel):
    effort: ReasoningEffort | None = None
    format: ResponseFormat | None = None


def _is_client_tool(tool: JsonObject) -> bool:
    """The other tools are hosted by Anthropic, or have a schema that only its models know."""
    return tool.get("type") in (None, "custom", "function")


def _convert_tool(tool: JsonObject) -> JsonObject:
    function = {key: tool.get(key) for key in ("name", "description", "strict")}
    return {"type": "function", "function": function | {"parameters": tool.get("input_schema", tool.get("parameters"))}}


class MessagesRequest(ChatFields):
    """The body of /v1/messages and /v1/messages/count_tokens."""

    model: ModelName
    messages: BoundedList[_Message]
    system: _TextBlocks = Field(default_factory=list)
    stream: bool = False
    tool_choice: _ToolChoice | None = None
    thinking: _ThinkingConfig | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: ResponseFormat | None = None  # the earlier name of `output_config.format`

    def get_ignored_fields(self) -> list[str]:
        hosted_types = select_loggable_names(tool["type"] for tool in self.tools or () if not _is_client_tool(tool))
        blocks = [*self.system, *(block for message in self.messages for block in message.content)]
        has_breakpoint = any("cache_control" in (block.model_extra or {}) for block in blocks)
        return super().get_ignored_fields() + hosted_types + ["cache_control"] * has_breakpoint

    def to_generation_request(self) -> GenerationRequest:
        """Return the equivalent API-independent request. Raise InputError if fields conflict."""
        options = self.to_engine_options()
        options["tools"] = [_convert_tool(tool) for tool in self.tools or () if _is_client_tool(tool)] or None
        if choice := self.tool_choice:
            options["tool_choice"] = _TOOL_CHOICES.get(choice.type) or {"type": "function", "name": choice.name}
            options["parallel_tool_calls"] = not choice.disable_parallel_tool_use
        if output_format := self.output_config.format or self.output_format:
            options |= output_format.to_engine_options()

        thinks = self.thinking is not None and self.thinking.type != "disabled"
        if self.thinking and thinks:
            options = {
                "reasoning_effort": self.output_config.effort,
                "reasoning_budget": self.thinking.budget_tokens,
            } | options
        elif self.thinking or "chat_template_kwargs" not in options:
            options.setdefault("reasoning_effort", "none")  # in this API, thinking is off unless it is requested

        system_parts = _separate_parts(
            _build_text_part(_BILLING_HEADER_PATTERN.sub("", block.text)) for block in self.system
        )
        messages: list[Message] = [{"role": "system", "content": system_parts}] if system_parts else []
        messages += (converted for message in self.messages for converted in message.to_messages())
        return GenerationRequest(
            ModelSelector(self.model), messages=messages, options=options, prefers_reasoning=thinks
        )
