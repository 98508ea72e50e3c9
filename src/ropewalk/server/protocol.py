"""Parses and validates JSON request bodies. Each API's own request models derive from `ProtocolModel`."""

import re
from collections import ChainMap
from collections.abc import Iterable
from functools import cache, partial
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json
from starlette.requests import Request

from ropewalk.server.errors import APIError
from ropewalk.server.request_context import RequestContext, get_request_context
from ropewalk.text.chat.messages import FOREIGN_CONTENT_KEYS

_MAX_INLINE_PARSE_BYTES = 1 << 16  # a larger body is parsed on a worker thread, not on the event loop
_MAX_JSON_CONTAINERS = 1 << 20  # a parsed array or object takes thirty times its encoded size
_PARSE_EXPANSION = 4  # peak memory per byte of a body: its strings, and the copies that decoding base64 makes
_MAX_IGNORED_FIELDS = 16
_LOGGABLE_FIELD_PATTERN = re.compile(r"[a-z][a-z0-9_]{0,39}")


def _is_prompt(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(type(token_id) is int for token_id in value))


def _validate_prompts(value: Any) -> Any:
    """Return a list of prompts, from one prompt or a list. A prompt is text or token ids.

    Anything else must be rejected: the engine would read a list of objects as messages, and their image strings as
    file paths.
    """
    is_single_prompt = isinstance(value, str) or (isinstance(value, list) and value and type(value[0]) is int)
    prompts = [value] if is_single_prompt else value
    if not isinstance(prompts, list) or not all(map(_is_prompt, prompts)):
        raise ValueError("must be text, a list of token ids, or a list of those")
    return prompts


type BoundedList[Item] = Annotated[list[Item], Field(max_length=16384, fail_fast=True)]
ModelName = Annotated[str, Field(min_length=1, max_length=512)]
PositiveInt32 = Annotated[int, Field(ge=1, lt=2**31)]
TopLogprobCount = Annotated[int, Field(ge=0, le=20)]
PromptList = Annotated[list[Any], Field(max_length=16384), BeforeValidator(_validate_prompts)]


def select_loggable_names(names: Iterable[object]) -> list[str]:
    """Return those of a client's `names` that are safe to write to the log."""
    return [name for name in names if isinstance(name, str) and _LOGGABLE_FIELD_PATTERN.fullmatch(name)][
        :_MAX_IGNORED_FIELDS
    ]


def wrap_text_in_part(content: Any) -> Any:
    """Return a message's `content` as a list of parts, if it is a string."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class ProtocolModel(BaseModel):
    """A JSON object in a request. Types are not coerced, and null is equivalent to omitting a field."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="allow")

    # Fields that would change the output and so cannot be ignored, each with a hint. Subclasses add to their bases'.
    unsupported_fields: ClassVar[dict[str, str]] = {}
    # The values with which such a field changes nothing. For a field that is not listed, those are the falsy values.
    neutral_values: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _validate_raw_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError("must be a JSON object")
        fields = {key: value for key, value in data.items() if value is not None}
        for name, (hint, neutral_values) in _collect_unsupported_fields(cls).items():
            if name in fields and (fields[name] if neutral_values is None else fields[name] not in neutral_values):
                raise ValueError(f"{name} is not supported. {hint}")
        return fields

    def get_explicit_fields(self, *names: str) -> dict[str, Any]:
        """Return the fields among `names` that the client set."""
        return {name: getattr(self, name) for name in names if name in self.model_fields_set}

    def get_ignored_fields(self) -> list[str]:
        """Return the names of unknown fields that the client set, in this object and in nested ones."""
        extra_fields = self.model_extra or {}
        names = select_loggable_names(name for name, value in extra_fields.items() if value)
        for _, value in self:
            if isinstance(value, ProtocolModel):
                names += value.get_ignored_fields()
        return names[:_MAX_IGNORED_FIELDS]


class HistoryMessage(ProtocolModel):
    """A chat message, which must not lose its text under a key that is not declared."""

    @model_validator(mode="after")
    def _reject_misplaced_text(self) -> Self:
        has_content = any(getattr(self, name, None) for name in ("content", "tool_calls", "images", "refusal"))
        if not has_content and (key := next(filter((self.model_extra or {}).get, FOREIGN_CONTENT_KEYS), None)):
            raise ValueError(f"has no content, but has the key {key!r}. Send its text as content")
        return self


@cache
def _collect_unsupported_fields(model_type: type[ProtocolModel]) -> dict[str, tuple[str, tuple[Any, ...] | None]]:
    """Return (hint, neutral values) by field name. A subclass supports a base's unsupported field by declaring it."""
    hints = ChainMap(*(vars(base).get("unsupported_fields", {}) for base in model_type.__mro__))
    neutral_values = ChainMap(*(vars(base).get("neutral_values", {}) for base in model_type.__mro__))
    return {
        name: (hint, neutral_values.get(name)) for name, hint in hints.items() if name not in model_type.model_fields
    }


async def read_body[Body: ProtocolModel](request: Request, body_type: type[Body]) -> tuple[RequestContext, Body]:
    """Return the context of `request`, and its body as `body_type`. Raise APIError (400 or 413) if that is invalid.

    Content-Type is ignored, since `curl -d` declares a form.
    """
    context = get_request_context(request.scope)
    data = await request.body()
    if len(data) <= _MAX_INLINE_PARSE_BYTES:
        body = parse_body(data, body_type)
    else:
        body = await context.service.preparation.run_job(
            _PARSE_EXPANSION * len(data), partial(parse_body, data, body_type)
        )
    context.ignored_fields = body.get_ignored_fields()
    return context, body


def parse_body[Body: ProtocolModel](data: bytes, body_type: type[Body]) -> Body:
    """Return the JSON `data` as `body_type`. Raise APIError (400 or 413) if it is invalid."""
    if data.count(b"[") + data.count(b"{") > _MAX_JSON_CONTAINERS:
        raise APIError(413, f"The request body has more than {_MAX_JSON_CONTAINERS:,} opening brackets and braces.")
    try:
        return body_type.model_validate(from_json(data, allow_inf_nan=False))
    except ValidationError as error:
        first_error = error.errors(include_url=False, include_input=False)[0]
        param = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in first_error["loc"]).lstrip(".")
        reason = first_error["msg"].removeprefix("Value error, ").rstrip(".")
        raise APIError(400, f"{param or 'The body'}: {reason}.", param=param[:200] or None) from None
    except ValueError as error:
        raise APIError(400, f"The body is not valid JSON in UTF-8: {error}.") from None
