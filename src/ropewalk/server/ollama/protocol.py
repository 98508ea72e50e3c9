"""The request models of the Ollama API, and their translation to the engine's messages and options."""

import math
import re
import secrets
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field, PlainValidator, model_validator

from ropewalk.errors import InputError
from ropewalk.formats.images import decode_base64, decode_data_url
from ropewalk.server.generation_fields import CacheFields, ChatFields, LenientInt, ReasoningEffort, SamplingFields
from ropewalk.server.protocol import (
    BoundedList,
    HistoryMessage,
    ModelName,
    PositiveInt32,
    PromptList,
    ProtocolModel,
    TopLogprobCount,
)
from ropewalk.server.serialization import MAX_DURATION_SECONDS, JsonObject
from ropewalk.server.service import GenerationRequest, Message, ModelSelector

_SECONDS_PER_UNIT = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER_PATTERN = r"\d+(?:\.\d*)?|\.\d+"
_TERM_PATTERN = re.compile(rf"({_NUMBER_PATTERN})({'|'.join(_SECONDS_PER_UNIT)})")
_DURATION_PATTERN = re.compile(rf"[-+]?(?:(?P<unitless>{_NUMBER_PATTERN})|(?:{_TERM_PATTERN.pattern})+)")
_TURN_TERMINATOR = b"\xff"  # ends each turn in `context`. UTF-8 never contains this byte.


def parse_duration(value: Any) -> float:
    """Return the seconds of a number or a Go duration such as "1h30m". A negative duration is infinite.

    Raise ValueError for any other `value`.
    """
    if isinstance(value, str) and len(value) < 64 and (match := _DURATION_PATTERN.fullmatch(value)):
        terms = _TERM_PATTERN.findall(value)
        seconds = float(match["unitless"] or sum(float(count) * _SECONDS_PER_UNIT[unit] for count, unit in terms))
        value = -seconds if value[0] == "-" else seconds
    if type(value) not in (int, float):
        raise ValueError('must be a number of seconds, or a duration such as "5m"')
    return float(value) if 0 <= value < MAX_DURATION_SECONDS else math.inf


def _decode_image(value: Any) -> bytes:
    if not isinstance(value, str):
        raise ValueError("must be a base64-encoded image")
    decode = decode_data_url if value.startswith("data:") else decode_base64
    return decode(value, "An image")


def _split_union_types(tool: JsonObject) -> JsonObject:
    """Ollama's Python client writes a parameter of type `int | str` as "integer, string". Convert that to a list."""
    properties: Any = tool
    for key in ("function", "parameters", "properties"):
        properties = properties.get(key) if isinstance(properties, dict) else None
    for schema in properties.values() if isinstance(properties, dict) else ():
        if isinstance(schema, dict) and isinstance(type_names := schema.get("type"), str) and ", " in type_names:
            schema["type"] = type_names.split(", ")
    return tool


def _reject_custom_tool(tool: JsonObject) -> JsonObject:
    if tool.get("type") == "custom":
        raise ValueError("must be a function, since this API cannot return a custom tool's call")
    return tool


def _convert_format(value: Any) -> JsonObject:
    if value not in ("", "json") and not isinstance(value, dict):
        raise ValueError('must be "json" or a JSON schema')
    return {"json_schema": value} if isinstance(value, dict) else {"json_mode": True} if value else {}


def _convert_think(value: Any) -> JsonObject:
    if isinstance(value, bool):
        return {"think": value}
    if value not in get_args(ReasoningEffort):
        raise ValueError(f"must be a boolean or one of {', '.join(get_args(ReasoningEffort))}")
    return {"reasoning_effort": value}


def _build_content(text: str, images: list[bytes]) -> list[JsonObject]:
    return [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}]


_Image = Annotated[bytes, BeforeValidator(_decode_image)]
_Tool = Annotated[JsonObject, AfterValidator(_split_union_types), AfterValidator(_reject_custom_tool)]


class _ModelRequest(ProtocolModel):
    model: ModelName = Field(validation_alias=AliasChoices("model", "name"))

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_model(cls, data: Any) -> Any:
        """The `ollama` command sends both `model` and `name`, and leaves one empty."""
        return data | {"model": None} if isinstance(data, dict) and data.get("model") == "" else data


class ShowRequest(_ModelRequest):
    """The body of /api/show."""

    verbose: bool = False


class PullRequest(_ModelRequest):
    """The body of /api/pull."""

    stream: bool = True


class _Options(SamplingFields):
    num_ctx: LenientInt | None = None


class InferenceRequest(_ModelRequest):
    """The fields of every route that loads a model."""

    keep_alive: Annotated[float, PlainValidator(parse_duration)] | None = None
    options: _Options = _Options()

    @property
    def model_selector(self) -> ModelSelector:
        return ModelSelector(self.model, keep_alive=self.keep_alive, min_context_length=self.options.num_ctx)


class EmbedRequest(InferenceRequest, CacheFields):
    """The body of /api/embed."""

    input: Annotated[PromptList, BeforeValidator(lambda value: [] if value == "" else value)] = Field(
        default_factory=list
    )
    truncate: bool = True
    dimensions: PositiveInt32 | None = None


class LegacyEmbeddingRequest(InferenceRequest, CacheFields):
    """The body of /api/embeddings."""

    prompt: str = ""
    truncate: bool | None = None


class SamplingRequest(InferenceRequest, ChatFields):
    """The fields that /api/chat and /api/generate share. Where OpenAI's fields overlap Ollama's, the latter apply."""

    stream: bool = True
    format: Annotated[JsonObject, BeforeValidator(_convert_format)] = Field(default_factory=dict)
    think: Annotated[JsonObject, BeforeValidator(_convert_think)] = Field(default_factory=dict)
    truncate: bool | None = None
    shift: bool = False
    logprobs: bool = False
    top_logprobs: TopLogprobCount = 0

    def to_engine_options(self) -> JsonObject:
        options = super().to_engine_options() | self.options.to_engine_options() | self.format | self.think
        options["logprobs"] = self.top_logprobs if self.logprobs or self.top_logprobs else None
        if self.truncate is None:
            options["context_shift"] = self.shift
        else:
            options["truncate"] = self.truncate
        if (self.options.seed or 0) < 0:  # like a negative num_predict, it overrides the Modelfile's value
            options["seed"] = secrets.randbits(63)
        return options


class _FunctionCall(ProtocolModel):
    name: str
    arguments: JsonObject | str = Field(default_factory=dict)


class _ToolCall(ProtocolModel):
    id: str | None = None
    function: _FunctionCall

    def to_dict(self) -> JsonObject:
        return self.get_explicit_fields("id") | {"function": self.function.get_explicit_fields("name", "arguments")}


class _ChatMessage(HistoryMessage):
    role: Annotated[
        Literal["system", "developer", "user", "assistant", "tool"], BeforeValidator(lambda role: str(role).lower())
    ]
    content: str = ""
    images: BoundedList[_Image] = Field(default_factory=list)
    thinking: str | None = Field(
        default=None, validation_alias=AliasChoices("thinking", "reasoning_content", "reasoning")
    )
    tool_calls: BoundedList[_ToolCall] = Field(default_factory=list)
    tool_name: str | None = Field(default=None, validation_alias=AliasChoices("tool_name", "name"))
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _reject_null_user_content(cls, data: Any) -> Any:
        """Ollama's clients omit empty content, so only an explicit null shows that the text was lost."""
        if (
            isinstance(data, dict)
            and data.get("role") == "user"
            and data.get("content", "") is None
            and not data.get("images")
        ):
            raise ValueError("has null content, but a user message needs text or images")
        return data

    def to_dict(self) -> Message:
        return self.get_explicit_fields("role", "thinking", "tool_call_id") | {
            "content": _build_content(self.content, self.images),
            "tool_calls": [call.to_dict() for call in self.tool_calls],
            "name": self.tool_name,
        }


class ChatRequest(SamplingRequest):
    """The body of /api/chat."""

    messages: BoundedList[_ChatMessage] = Field(default_factory=list)
    tools: BoundedList[_Tool] | None = None

    def to_generation_request(self) -> GenerationRequest:
        """Return the equivalent API-independent request."""
        messages = [message.to_dict() for message in self.messages]
        return GenerationRequest(self.model_selector, messages=messages, options=self.to_engine_options())


class GenerateRequest(SamplingRequest):
    """The body of /api/generate.

    Clients treat `context` as opaque. Here it holds the earlier turns as UTF-8 text, which any template can render.
    """

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    raw: bool = False
    images: BoundedList[_Image] = Field(default_factory=list)
    context: Annotated[list[int], Field(fail_fast=True)] = Field(default_factory=list)

    unsupported_fields: ClassVar = {
        "template": "Send the complete prompt with raw, or start the server with --chat-template.",
        "tools": "Use /api/chat.",
    }

    def to_generation_request(self) -> GenerationRequest:
        """Return the equivalent API-independent request. Raise InputError if `context` is malformed."""
        options = self.to_engine_options()
        if self.raw or self.suffix:
            if self.system or self.context or self.images:
                raise InputError(
                    "raw and suffix disable the chat template, so they exclude system, context and images."
                )
            if not options.get("think"):
                options.pop("think", None)
            return GenerationRequest(
                self.model_selector, prompts=[self.prompt], options=options | {"suffix": self.suffix or None}
            )
        messages: list[Message] = [{"role": "system", "content": self.system}] if self.system else []
        for index, text in enumerate(self._decode_context()):
            messages.append({"role": "assistant" if index % 2 else "user", "content": text})
        messages.append({"role": "user", "content": _build_content(self.prompt, self.images)})
        return GenerationRequest(self.model_selector, messages=messages, options=options)

    def encode_next_context(self, response_text: str) -> list[int]:
        """Return `context` extended by this request's prompt and `response_text`."""
        turns = [*self._decode_context(), self.prompt, response_text]
        return list(b"".join(turn.encode() + _TURN_TERMINATOR for turn in turns))

    def _decode_context(self) -> list[str]:
        message = "context must be a value that this server returned with an earlier response."
        try:
            *turns, remainder = [turn.decode() for turn in bytes(self.context).split(_TURN_TERMINATOR)]
        except ValueError:
            raise InputError(message) from None
        if remainder or len(turns) % 2:
            raise InputError(message)
        return turns
