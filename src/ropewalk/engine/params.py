"""The options of `generate` and `chat`, and a model's defaults for them."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, Self, TypedDict

import numpy as np

from ropewalk.errors import InputError
from ropewalk.formats.checkpoint import SUPPRESSED_TOKENS_KEY, Checkpoint
from ropewalk.text.tokenizer.tokenizer import validate_text
from ropewalk.validation import validate_integer, validate_number

Messages = Sequence[Mapping[str, Any]]

_BOOLEAN_OPTIONS = (
    "ignore_eos",
    "context_shift",
    "truncate",
    "speculate",
    "cache_prompt",
    "json_mode",
    "parallel_tool_calls",
    "think",
    "continue_final_message",
)
_SAMPLING_RANGES = {
    "temperature": (Real, 0, 1000),
    "top_k": (Integral, 0, math.inf),
    "top_p": (Real, 0, 1),
    "min_p": (Real, 0, 1),
    "repeat_penalty": (Real, 0.001, 1000),
    "repeat_last_n": (Integral, -1, 2**31 - 1),
    "presence_penalty": (Real, -2, 2),
    "frequency_penalty": (Real, -2, 2),
    "seed": (Integral, -(2**63), 2**64 - 1),
    "logprobs": (Integral, 0, math.inf),
    "logit_bias": (Real, -100, 100),
}
_METADATA_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repeat_penalty": "general.sampling.penalty_repeat",
    "repeat_last_n": "general.sampling.penalty_last_n",
}


class CacheOptions(TypedDict, total=False):
    """The options of every method that can use the prefix cache."""

    cache_prompt: bool | None
    cache_salt: str | None


class Options(CacheOptions, total=False):
    """The options that `generate` and `chat` share. One that is omitted or None takes the model's default."""

    max_tokens: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repeat_penalty: float | None
    repeat_last_n: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None
    logprobs: int | None
    prompt_logprobs: int | None
    logit_bias: Mapping[int, float] | None
    context_shift: bool | None
    truncate: bool | None
    speculate: bool | None
    json_schema: Mapping[str, Any] | str | type | None  # the type is a Pydantic class
    json_mode: bool | None
    regex: str | None
    grammar: str | None


class GenerateOptions(Options, total=False):
    """The options of `generate`."""

    suffix: str | None
    context_files: Sequence[Mapping[str, str]] | None


class ChatOptions(Options, total=False):
    """The options of `chat`."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    think: bool | None
    reasoning_effort: str | None
    reasoning_budget: int | None
    continue_final_message: bool | None
    chat_template_kwargs: Mapping[str, Any] | None


def validate_options(options: Mapping[str, Any], options_type: type) -> dict[str, Any]:
    """Return the `options` that are not None. Raise InputError for a name not in `options_type`, or a bad boolean."""
    valid_names = options_type.__annotations__
    if unknown_names := [name for name in options if name not in valid_names]:
        name = unknown_names[0]
        if options_type is GenerateOptions and name in ChatOptions.__annotations__:
            raise InputError(f"{name} needs a chat template, so only chat accepts it.")
        if options_type is ChatOptions and name in GenerateOptions.__annotations__:
            raise InputError(f"{name} applies without a chat template, so only generate accepts it.")
        raise InputError(f"Unknown option {name!r}. The options are: {', '.join(valid_names)}.")
    specified = {name: value for name, value in options.items() if value is not None}
    for name in _BOOLEAN_OPTIONS:
        if name in specified:
            if not np.isscalar(specified[name]) or specified[name] not in (True, False):
                raise InputError(f"{name} must be True or False, not {specified[name]!r}.")
            specified[name] = bool(specified[name])
    return specified


def derive_cache_salt(options: Mapping[str, Any]) -> bytes | None:
    """Return the `Request.cache_salt` for the validated `options`."""
    cache_salt = validate_text(options.get("cache_salt", ""), "cache_salt")
    if not options.get("cache_prompt", True):
        return None
    return hashlib.sha256(cache_salt.encode()).digest() if cache_salt else b""


@dataclass(frozen=True)
class ChatDefaults:
    """A model's defaults other than sampling parameters: the type of `model.habits`."""

    system: str | None = None
    messages: Messages = ()  # prepended to every conversation
    max_tokens: int | None = None
    stop: str | Sequence[str] = ()

    def prepend_messages(self, messages: Messages) -> Messages:
        """Return `messages` after the default ones. A leading system message replaces `system`.

        A malformed `messages` is returned unchanged, for the chat template to reject.
        """
        if not (isinstance(messages, list | tuple) and messages and isinstance(messages[0], Mapping)):
            return messages
        system_count = int(messages[0].get("role") in ("system", "developer"))
        default_system = [{"role": "system", "content": self.system}] if self.system else []
        return [*(messages[:system_count] or default_system), *self.messages, *messages[system_count:]]


@dataclass(frozen=True)
class SamplingParams:
    """The parameters of token sampling. The constructor raises InputError for a value that is out of range."""

    temperature: float = 0.8  # 0 is greedy decoding
    top_k: int = 40  # 0 disables it
    top_p: float = 0.95
    min_p: float = 0.0
    repeat_penalty: float = 1.0  # applies to the last `repeat_last_n` tokens of the prompt and the output
    repeat_last_n: int = 64  # -1 is all tokens
    presence_penalty: float = 0.0  # this and `frequency_penalty` count only output tokens
    frequency_penalty: float = 0.0
    seed: int | None = None  # None draws a new seed for each request
    logprobs: int | None = None  # the number of alternatives to report with each token's log-probability
    logit_bias: Mapping[int, float] | None = None  # added to the logits of these token ids

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is None and field.default is None:
                continue
            if field.name != "logit_bias":
                _validate_range(field.name, value)
            elif not isinstance(value, Mapping):
                raise InputError(f"logit_bias must map token ids to numbers, not be a {type(value).__name__}.")
            else:
                for bias in value.values():
                    _validate_range(field.name, bias)

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        """Return the defaults, overridden by the checkpoint's metadata. Raise ModelFileError if that is invalid."""
        values = {name: checkpoint.metadata.get(key) for name, key in _METADATA_KEYS.items()}
        if isinstance(values["top_k"], Real) and values["top_k"] == -1:  # some models disable top-k with -1
            values["top_k"] = 0
        if (suppressed_ids := checkpoint.get_metadata(SUPPRESSED_TOKENS_KEY, np.ndarray)) is not None:
            values["logit_bias"] = dict.fromkeys(suppressed_ids.tolist(), -100)
        try:
            return cls(**{name: value for name, value in values.items() if value is not None})
        except InputError as error:
            raise checkpoint.build_error(f"in its sampling metadata, {str(error).rstrip('.')}") from error


def _validate_range(name: str, value: object) -> None:
    number_type, minimum, maximum = _SAMPLING_RANGES[name]
    if number_type is Integral:
        validate_integer(name, value, int(minimum), maximum)
    else:
        validate_number(name, value, f"[{minimum}, {maximum}]")
