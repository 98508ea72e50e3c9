"""The request models of OpenAI's completion and embedding routes, and their translation to the engine's format."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ropewalk.errors import InputError
from ropewalk.formats.images import decode_data_url
from ropewalk.server.generation_fields import CacheFields, ChatFields, GenerationFields
from ropewalk.server.protocol import (
    BoundedList,
    HistoryMessage,
    ModelName,
    PositiveInt32,
    PromptList,
    ProtocolModel,
    TopLogprobCount,
    wrap_text_in_part,
)
from ropewalk.server.serialization import JsonObject
from ropewalk.server.service import MAX_CHOICES, GenerationRequest, Message, ModelSelector


def _decode_image_url(value: Any) -> bytes:
    return decode_data_url(value.get("url") if isinstance(value, dict) else value, "An image")


class _ContentPart(ProtocolModel):
    type: Literal[
        "text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal", "image_url", "input_image"
    ]
    text: str | None = None
    refusal: str | None = None
    image_url: Annotated[bytes, BeforeValidator(_decode_image_url)] | None = None

    @model_validator(mode="after")
    def _validate_required_field(self) -> Self:
        required_field = "image_url" if "image" in self.type else "refusal" if self.type == "refusal" else "text"
        if getattr(self, required_field) is None:
            raise ValueError(f"a part of type {self.type} needs {required_field}")
        return self

    def to_dict(self) -> JsonObject:
        if "image" in self.type:
            return {"type": "image", "image": self.image_url}
        return {"type": "text", "text": self.refusal if self.type == "refusal" else self.text}


Content = Annotated[BoundedList[_ContentPart], BeforeValidator(wrap_text_in_part)]


def convert_content(content: list[_ContentPart] | None) -> list[JsonObject] | None:
    """Return `content` as the engine's content parts."""
    return None if content is None else [part.to_dict() for part in content]


class OpenAIRequest(GenerationFields):
    """The fields of each of OpenAI's routes that generate text."""

    model: ModelName
    stream: bool = False
    temperature: float | None = Field(default=None, ge=0, le=2)


class _FunctionCall(ProtocolModel):
    name: str
    arguments: Any = None


class _CustomCall(ProtocolModel):
    name: str
    input: str = ""


class _ToolCall(ProtocolModel):
    id: str | None = None
    function: _FunctionCall | None = None
    custom: _CustomCall | None = None

    def to_dict(self) -> JsonObject:
        fields = self.get_explicit_fields("id")
        if self.custom:
            return fields | {"type": "custom", "custom": {"name": self.custom.name, "input": self.custom.input}}
        return fields | {"function": self.function and self.function.get_explicit_fields("name", "arguments")}


class ChatMessage(HistoryMessage):
    """An element of `messages`."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str | None = None
    refusal: str | None = None
    tool_call_id: str | None = None
    tool_calls: BoundedList[_ToolCall] = Field(default_factory=list)
    reasoning_content: str | None = None
    reasoning: str | None = None

    unsupported_fields: ClassVar = {
        "images": "Put images in the content, as parts of type image_url.",
        "function_call": "Use tool_calls.",
        "audio": "Messages can contain only text and images.",
    }

    def to_dict(self) -> Message:
        """Return the message in the engine's format."""
        content = convert_content(self.content)
        return self.get_explicit_fields("role", "name", "tool_call_id", "reasoning_content", "reasoning") | {
            "content": content or self.refusal or content,
            "tool_calls": [call.to_dict() for call in self.tool_calls],
        }


class _StreamOptions(ProtocolModel):
    include_usage: bool = False


class BaseCompletionRequest(OpenAIRequest):
    """The fields that /v1/chat/completions and /v1/completions share."""

    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    best_of: int | None = None
    prompt_logprobs: TopLogprobCount | None = None
    stream_options: _StreamOptions = _StreamOptions()

    def to_engine_options(self) -> JsonObject:
        if self.best_of not in (None, self.n):
            raise InputError("best_of is not supported. Request n choices with logprobs, and select among them.")
        if self.stream and self.prompt_logprobs is not None:
            raise InputError("prompt_logprobs cannot be combined with stream.")
        return super().to_engine_options() | self.get_explicit_fields("prompt_logprobs")


class ChatCompletionRequest(BaseCompletionRequest, ChatFields):
    """The body of /v1/chat/completions."""

    messages: BoundedList[ChatMessage]
    logprobs: bool = False
    top_logprobs: TopLogprobCount = 0

    def to_generation_request(self) -> GenerationRequest:
        """Return the equivalent API-independent request. Raise InputError if fields conflict."""
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs needs logprobs to be true.")
        options = self.to_engine_options() | {"logprobs": self.top_logprobs if self.logprobs else None}
        messages = [message.to_dict() for message in self.messages]
        return GenerationRequest(ModelSelector(self.model), messages=messages, options=options, n=self.n)


class CompletionRequest(BaseCompletionRequest):
    """The body of /v1/completions."""

    prompt: PromptList
    suffix: str | None = None
    logprobs: TopLogprobCount | None = None
    echo: bool = False

    unsupported_fields: ClassVar = dict.fromkeys(
        ("tools", "chat_template_kwargs"), "It needs a chat template: use /v1/chat/completions."
    )

    @property
    def is_scoring_request(self) -> bool:
        """Evaluation tools request one token and drop the last log-probability, so an end token needs one too."""
        return self.echo and self.logprobs is not None and self.max_tokens == 1

    def to_generation_request(self) -> GenerationRequest:
        """Return the equivalent API-independent request. Raise InputError if fields conflict."""
        if self.echo and self.suffix:
            raise InputError("echo cannot be combined with suffix.")
        options = self.to_engine_options() | {"logprobs": self.logprobs, "suffix": self.suffix or None}
        if self.echo and self.logprobs is not None:
            options["prompt_logprobs"] = max(self.logprobs, self.prompt_logprobs or 0)
        if self.is_scoring_request:
            options["ignore_eos"] = True
        return GenerationRequest(ModelSelector(self.model), prompts=self.prompt, options=options, n=self.n)


class EmbeddingRequest(CacheFields):
    """The body of /v1/embeddings."""

    model: ModelName
    input: PromptList
    dimensions: PositiveInt32 | None = None
    encoding_format: Literal["float", "base64"] = "float"
    input_type: ModelName | None = None  # the name of one of the model's prompts
    truncation: Literal["auto", "disabled"] | None = None

    unsupported_fields: ClassVar = {"truncate_prompt_tokens": 'Send "truncation": "auto".'}
