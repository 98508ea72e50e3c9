"""The request model of the Responses API, and the translation of its input items to chat messages."""

import base64
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ropewalk.server.generation_fields import ChatFields, ResponseFormat
from ropewalk.server.openai.protocol import Content, OpenAIRequest, convert_content
from ropewalk.server.openai.responses_tools import ToolSet, qualify_name
from ropewalk.server.protocol import BoundedList, ProtocolModel, TopLogprobCount
from ropewalk.server.serialization import JsonObject
from ropewalk.server.service import GenerationRequest, Message, ModelSelector

_REASONING_PREFIX = "ropewalk:"  # distinguishes our `encrypted_content` from that of other providers
_REQUIRED_ITEM_FIELDS = {
    "message": ("role", "content"),
    "function_call": ("name",),
    "custom_tool_call": ("name",),
    "function_call_output": ("output",),
    "custom_tool_call_output": ("output",),
    "item_reference": ("id",),
}


def encode_reasoning(text: str) -> str:
    """Return the `encrypted_content` of a reasoning item. It is only encoded, since the item has the text too."""
    return _REASONING_PREFIX + base64.b64encode(text.encode()).decode()


class InputItem(ProtocolModel):
    """An element of `input`, or an output item that is used as history."""

    type: Literal[
        "message",
        "reasoning",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
        "item_reference",
        "additional_tools",
    ] = "message"
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content | None = None
    summary: Content | None = None
    encrypted_content: str = ""
    call_id: str | None = None
    namespace: str | None = None
    name: str | None = None
    arguments: str = ""
    input: str = ""
    output: Content | None = None
    tools: BoundedList[JsonObject] = Field(default_factory=list)

    @model_validator(mode="after")
    def _validate_required_fields(self) -> Self:
        if self.model_fields_set == {"id"}:
            self.type = "item_reference"
        missing_fields = [
            name for name in _REQUIRED_ITEM_FIELDS.get(self.type, ()) if name not in self.model_fields_set
        ]
        if missing_fields:
            raise ValueError(f"an item of type {self.type} needs {missing_fields[0]}")
        return self

    def get_reasoning(self) -> str:
        """Return the text of a reasoning item, from whichever field the client preserved."""
        if not self.content and self.encrypted_content.startswith(_REASONING_PREFIX):
            with suppress(ValueError):
                return base64.b64decode(self.encrypted_content.removeprefix(_REASONING_PREFIX)).decode()
        return "".join(part.text or "" for part in self.content or self.summary or ())

    def to_tool_call(self) -> JsonObject:
        """Return a call item as an element of a message's `tool_calls`."""
        name = qualify_name(self.namespace, self.name)
        if self.type == "custom_tool_call":
            return {"id": self.call_id, "type": "custom", "custom": {"name": name, "input": self.input}}
        return {"id": self.call_id, "function": {"name": name, "arguments": self.arguments}}


def _wrap_text_in_item(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class _TextConfig(ProtocolModel):
    format: ResponseFormat = ResponseFormat.model_validate({"type": "text"})


class ResponsesRequest(OpenAIRequest, ChatFields):
    """The body of /v1/responses."""

    input: Annotated[BoundedList[InputItem], BeforeValidator(_wrap_text_in_item)]
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    text: _TextConfig = _TextConfig()
    include: BoundedList[str] = Field(default_factory=list)
    top_logprobs: TopLogprobCount | None = None
    metadata: JsonObject | None = None

    unsupported_fields: ClassVar = {
        "conversation": "Use previous_response_id, or send the complete conversation as input.",
        "prompt": "Send the prompt as instructions and input.",
        "background": "Use stream.",
    }

    def build_tool_set(self, items: Iterable[InputItem]) -> ToolSet:
        """Return the tools of this request and of the conversation's `items`."""
        return ToolSet([*(self.tools or ()), *(tool for item in items for tool in item.tools)])

    def to_generation_request(self, items: Sequence[InputItem], tool_set: ToolSet) -> GenerationRequest:
        """Return the equivalent API-independent request. `items` is `input` after the stored history."""
        include_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        options = {"continue_final_message": False} | self.to_engine_options() | self.text.format.to_engine_options()
        options["logprobs"] = (self.top_logprobs or 0) if include_logprobs else None
        options["tools"] = tool_set.definitions or None
        options["tool_choice"] = tool_set.convert_choice(self.tool_choice)
        system_messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        messages = [*system_messages, *_build_messages(items)]
        return GenerationRequest(ModelSelector(self.model), messages=messages, options=options)

    def get_echoed_fields(self) -> JsonObject:
        """Return the request parameters that the response object repeats."""
        names = {"model", "instructions", "temperature", "top_p", "metadata", "previous_response_id", "store"}
        return self.model_dump(include=names) | {
            "tools": self.tools or [],
            "tool_choice": self.tool_choice or "auto",
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "text": self.text.model_dump(by_alias=True, exclude_none=True),
            "max_output_tokens": self.max_tokens,
        }


def _build_messages(items: Iterable[InputItem]) -> list[Message]:
    """Merge an assistant's reasoning, text and call items into the one message that a chat template expects."""
    messages: list[Message] = []
    for item in items:
        if item.type == "additional_tools":
            continue
        if item.type.endswith("_output"):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": convert_content(item.output)})
            continue
        if item.type == "message" and item.role != "assistant":
            messages.append({"role": item.role, "content": convert_content(item.content)})
            continue
        if item.type == "reasoning" and not item.get_reasoning():  # another provider's, which is encrypted
            continue
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": [], "tool_calls": []})
        if item.type == "reasoning":
            messages[-1]["reasoning_content"] = messages[-1].get("reasoning_content", "") + item.get_reasoning()
        elif item.type == "message":
            messages[-1]["content"] += convert_content(item.content)
        else:
            messages[-1]["tool_calls"].append(item.to_tool_call())
    return messages
