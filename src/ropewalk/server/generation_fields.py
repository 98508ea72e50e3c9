"""The request fields that every API accepts, and their translation to keywords of `Model.chat` and `Model.generate`.

They are OpenAI's, and those extensions of llama.cpp and vLLM that are implemented. The engine validates the ranges
that are not declared here.
"""

import secrets
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field, model_validator

from ropewalk.errors import InputError
from ropewalk.server.protocol import BoundedList, ProtocolModel
from ropewalk.server.serialization import JsonObject

UNLIMITED = -1  # as `max_tokens`, it also overrides the model's default

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_TokenIdString = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
_StopStrings = Annotated[  # bounded, since each is searched for after every token
    list[Annotated[str, Field(max_length=1024)]],
    Field(max_length=64),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    AfterValidator(lambda stop_strings: list(filter(None, stop_strings))),
]
# Ollama parses every numeric option as a float, so its clients send 40.0 for 40.
LenientInt = Annotated[
    int, BeforeValidator(lambda value: int(value) if isinstance(value, float) and value.is_integer() else value)
]
_TokenLimit = Annotated[LenientInt, Field(ge=-2, lt=2**31)]

_SAMPLER_HINT = "The samplers are temperature, top_k, top_p, min_p and the penalties."
_UNSUPPORTED_SAMPLERS = (
    *("typical_p", "tfs_z", "top_a", "top_n_sigma", "mirostat", "dynatemp_range", "xtc_probability", "dry_multiplier"),
    *("adaptive_target", "samplers", "min_keep", "use_beam_search", "length_penalty", "logits_processors"),
    "repetition_detection",
)
_UNSUPPORTED_CONSTRAINTS = (
    *("json_schema", "structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    *("grammar_lazy", "structural_tag"),
)


class SamplingFields(ProtocolModel):
    """The fields that are valid both at the top level of a request and in Ollama's `options`."""

    max_tokens: _TokenLimit | None = Field(
        default=None,
        validation_alias=AliasChoices(
            "max_completion_tokens", "max_output_tokens", "max_tokens", "num_predict", "n_predict"
        ),
    )
    temperature: float | None = None
    top_k: LenientInt | None = Field(default=None, ge=-1, lt=2**31)
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = Field(
        default=None, validation_alias=AliasChoices("repeat_penalty", "repetition_penalty")
    )
    repeat_last_n: LenientInt | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: LenientInt | None = Field(default=None, ge=-(2**63), lt=2**64)
    stop: _StopStrings | None = Field(default=None, validation_alias=AliasChoices("stop_sequences", "stop"))
    stop_token_ids: BoundedList[int] | None = None
    logit_bias: Annotated[dict[_TokenIdString, float], Field(max_length=1 << 18, fail_fast=True)] | None = None
    ignore_eos: bool | None = None

    unsupported_fields: ClassVar = dict.fromkeys(_UNSUPPORTED_SAMPLERS, _SAMPLER_HINT)
    neutral_values: ClassVar = {
        **dict.fromkeys(("typical_p", "tfs_z", "length_penalty"), (1,)),
        **dict.fromkeys(("top_n_sigma", "adaptive_target"), (-1, 0)),
        "min_keep": (0, 1),
    }

    def to_engine_options(self) -> JsonObject:
        """Return the keywords for the fields that the client set."""
        options = self.get_explicit_fields(*SamplingFields.model_fields)
        if self.top_k == -1:
            options["top_k"] = 0
        if self.seed == -1:  # a random seed, which also overrides the model's default
            options["seed"] = secrets.randbits(63)
        if (self.max_tokens or 0) < 0:
            options["max_tokens"] = UNLIMITED
        if self.logit_bias is not None:
            options["logit_bias"] = {int(token_id): bias for token_id, bias in self.logit_bias.items()} or None
        return options


class _JsonSchemaConfig(ProtocolModel):
    schema_: JsonObject = Field(alias="schema")


class ResponseFormat(ProtocolModel):
    """Chat completions nest the schema in `json_schema`, and the other APIs do not."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchemaConfig | None = None
    schema_: JsonObject | None = Field(default=None, alias="schema")

    @model_validator(mode="after")
    def _require_schema(self) -> Self:
        if self.type == "json_schema" and not self.json_schema and self.schema_ is None:
            raise ValueError("the type json_schema needs a schema")
        return self

    def get_ignored_fields(self) -> list[str]:
        return []  # `name`, `description` and `strict` are not worth logging: a schema is always enforced

    def to_engine_options(self) -> JsonObject:
        """Return the keyword that enforces this format, if any."""
        if self.type == "text":
            return {}
        schema = self.json_schema.schema_ if self.json_schema else self.schema_
        return {"json_mode": True} if schema is None else {"json_schema": schema}


class CacheFields(ProtocolModel):
    """The fields of every route that can use the prefix cache."""

    cache_salt: str | None = None
    cache_prompt: bool | None = None

    def get_cache_options(self) -> JsonObject:
        """Return the keywords for the fields that the client set."""
        return self.get_explicit_fields(*CacheFields.model_fields)


class GenerationFields(SamplingFields, CacheFields):
    """The fields of every route that generates text."""

    response_format: ResponseFormat | None = None
    regex: str | None = None
    grammar: str | None = None
    truncation: Literal["auto", "disabled"] = "disabled"

    unsupported_fields: ClassVar = {
        **dict.fromkeys(_UNSUPPORTED_CONSTRAINTS, "Send a schema in OpenAI's format, or send regex or grammar."),
        **dict.fromkeys(("bad_words", "allowed_token_ids"), "Use logit_bias, regex or grammar."),
        **dict.fromkeys(("n", "n_cmpl"), "For several choices, send n to /v1/chat/completions or /v1/completions."),
        **dict.fromkeys(("n_indent", "t_max_predict_ms"), "Only /infill accepts it."),
        **dict.fromkeys(
            ("include_stop_str_in_output", "skip_special_tokens"), "The text omits control and stop tokens."
        ),
        **dict.fromkeys(
            ("n_probs", "prompt_logprobs"), "Send logprobs or prompt_logprobs to OpenAI's completion routes."
        ),
        "lora": "Serve the adapter with --lora, and send its name as model.",
        "min_tokens": "Use ignore_eos with max_tokens.",
        "truncate_prompt_tokens": 'Send "truncation": "auto".',
        "prompt_embeds": "Send text or token ids.",
        "add_special_tokens": "For full control of the prompt, send token ids to /v1/completions.",
    }
    neutral_values: ClassVar = {
        **dict.fromkeys(("n", "n_cmpl"), (1,)),
        **dict.fromkeys(("skip_special_tokens", "add_special_tokens"), (True,)),
        "t_max_predict_ms": (-1, 0),
        "prompt_logprobs": (),
    }

    def to_engine_options(self) -> JsonObject:
        options = super().to_engine_options() | self.get_explicit_fields("regex") | self.get_cache_options()
        options["grammar"] = self.grammar or None  # llama.cpp's clients send "" for no grammar
        options["truncate"] = self.truncation == "auto"
        return options | (self.response_format.to_engine_options() if self.response_format else {})


class _ReasoningConfig(ProtocolModel):
    effort: ReasoningEffort | None = None


class ChatFields(GenerationFields):
    """The fields of every route that renders a chat template."""

    tools: BoundedList[JsonObject] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: JsonObject | None = None
    enable_thinking: bool | None = None
    reasoning_effort: ReasoningEffort | None = None
    reasoning: _ReasoningConfig = _ReasoningConfig()
    reasoning_budget: _TokenLimit | None = Field(
        default=None,
        validation_alias=AliasChoices(
            "reasoning_budget", "reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget"
        ),
    )
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    unsupported_fields: ClassVar = {
        "functions": "Use tools.",
        "function_call": "Use tool_choice.",
        "audio": "The output is always text.",
        "chat_template": "Start the server with --chat-template.",
        "documents": "Put them in a message, or in chat_template_kwargs.",
        "mm_processor_kwargs": "Start the server with --image-max-tokens.",
        "include_reasoning": "Reasoning is always returned, in its own field.",
        "reasoning_format": "Reasoning is always returned, in its own field.",
        "echo": "Only /v1/completions accepts it.",
    }
    neutral_values: ClassVar = {
        "include_reasoning": (True,),
        "reasoning_format": ("auto", "deepseek"),
        "add_special_tokens": (True, False),  # a template writes its own
    }

    def to_engine_options(self) -> JsonObject:
        """Return the keywords for the fields that the client set. Raise InputError if they conflict."""
        options = super().to_engine_options() | self.get_explicit_fields(
            "tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs", "continue_final_message"
        )
        if self.enable_thinking is not None:
            switch = {"enable_thinking": self.enable_thinking}
            options["chat_template_kwargs"] = switch | (self.chat_template_kwargs or {})
        if effort := self.reasoning_effort or self.reasoning.effort:
            options["reasoning_effort"] = effort
        if self.reasoning_budget is not None and self.reasoning_budget >= 0:
            options["reasoning_budget"] = self.reasoning_budget
        if self.add_generation_prompt is not None:
            if self.add_generation_prompt == self.continue_final_message:
                raise InputError("Exactly one of add_generation_prompt and continue_final_message must be true.")
            options["continue_final_message"] = not self.add_generation_prompt
        return options
