"""The request models of /tokenize, /detokenize and /infill. As in llama.cpp, `model` is optional."""

from typing import Annotated

from pydantic import AliasChoices, Field

from ropewalk.server.generation_fields import ChatFields, GenerationFields
from ropewalk.server.openai.protocol import ChatMessage
from ropewalk.server.protocol import BoundedList, ModelName, ProtocolModel
from ropewalk.server.service import GenerationRequest, ModelSelector

_DISABLED_SAMPLERS = {"top_k": 0, "top_p": 1.0, "min_p": 0.0}


class TokenizeRequest(ChatFields):
    """The body of /tokenize: llama.cpp's `content`, or vLLM's `prompt` or `messages`."""

    model: ModelName | None = None
    content: str | None = None
    prompt: str | None = None
    messages: BoundedList[ChatMessage] | None = None
    # Whether to add BOS. As in those servers, the default is false for `content` and true for `prompt`.
    add_special_tokens: bool | None = Field(
        default=None, validation_alias=AliasChoices("add_special_tokens", "add_special")
    )
    parse_special: bool = True
    with_pieces: bool = False
    return_token_strs: bool = False


class DetokenizeRequest(ProtocolModel):
    """The body of /detokenize."""

    model: ModelName | None = None
    tokens: Annotated[list[int], Field(max_length=1 << 20, fail_fast=True)]


class _ContextFile(ProtocolModel):
    filename: str = ""
    text: str


class InfillRequest(GenerationFields):
    """The body of /infill."""

    model: ModelName | None = None
    input_prefix: str = ""
    input_suffix: str = ""
    input_extra: BoundedList[_ContextFile] = Field(default_factory=list)
    prompt: str = ""  # the current line before the cursor
    stream: bool = False
    samplers: BoundedList[str] | None = None
    n_indent: int = 0  # generation ends before a line with less indentation
    t_max_predict_ms: int = 0  # after this long, generation ends with the current line

    def to_generation_request(self, model_name: str) -> GenerationRequest:
        """Return the equivalent API-independent request."""
        options = self.to_engine_options()
        if self.samplers is not None:
            options |= {name: value for name, value in _DISABLED_SAMPLERS.items() if name not in self.samplers}
        options["suffix"] = self.input_suffix
        options["context_files"] = [{"filename": file.filename, "text": file.text} for file in self.input_extra] or None
        return GenerationRequest(ModelSelector(model_name), prompts=[self.input_prefix + self.prompt], options=options)
