"""The request type that all APIs translate to, and the service that submits it to the engine."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ropewalk.engine.input_validation import validate_character_count
from ropewalk.engine.model import Model, ReplyStream
from ropewalk.engine.model_runner import MAX_LOGIT_ROWS
from ropewalk.errors import ContextLengthError, InputError
from ropewalk.server.concurrency_limiter import ConcurrencyLimiter
from ropewalk.server.config import ServerConfig
from ropewalk.server.embedding_inputs import add_input_usage, encode_embedding_inputs
from ropewalk.server.errors import CONTEXT_LENGTH_EXCEEDED, APIError
from ropewalk.server.generation_fields import UNLIMITED
from ropewalk.server.metrics import Metrics
from ropewalk.server.model_manager import ModelManager
from ropewalk.server.model_registry import ModelEntry, ModelRegistry
from ropewalk.server.output_collector import OutputCollector
from ropewalk.server.preparation import PreparationBudget, count_characters, estimate_preparation_bytes
from ropewalk.server.request_context import RequestContext

Message = dict[str, Any]  # in the format of `Model.chat`. Images must be bytes: a string would be read as a file path.
Prompt = str | list[int]

MAX_CHOICES = 64
_MAX_CONCURRENT_DOWNLOADS = 2
_EMBEDDING_BATCH_SIZE = 128  # a client's disconnection is detected between batches


@dataclass(frozen=True)
class ModelSelector:
    """A served name, and the load settings that an Ollama client can send with it."""

    name: str
    keep_alive: float | None = None
    min_context_length: int | None = None


@dataclass(frozen=True)
class GenerationRequest:
    """Requests `n` completions of `messages` or, if that is None, of each of the raw `prompts`."""

    model: ModelSelector
    messages: Sequence[Message] | None = None
    prompts: Sequence[Prompt] = ()
    options: dict[str, Any] = field(default_factory=dict)  # keywords of `Model.chat`; the rest use the model's defaults
    n: int = 1
    prefers_reasoning: bool = False  # sets `think` if the model supports it

    @property
    def text_inputs(self) -> list[Any]:
        """Everything that is tokenized along with each prompt, including its images."""
        option_names = ("tools", "chat_template_kwargs", "suffix", "context_files")
        return [self.messages, *map(self.options.get, option_names)]

    def resolve_options(self, model: Model) -> dict[str, Any]:
        """Return the keywords for `model`."""
        options = dict(self.options)
        if options.get("max_tokens", model.habits.max_tokens) in (None, UNLIMITED):
            options["max_tokens"] = model.info.context  # with context shift, a model that loops would never stop
        if self.prefers_reasoning and model.info.thinks:
            options["think"] = True
        return options


class InferenceService:
    """Runs generation and embedding requests for all APIs, within the concurrency limits of `config`."""

    def __init__(self, registry: ModelRegistry, config: ServerConfig) -> None:
        self.config = config
        self.registry = registry
        self.manager = ModelManager(registry, config.keep_alive)
        self.metrics = Metrics()
        self.preparation = PreparationBudget()
        self._inference_limiter = ConcurrencyLimiter(config.parallel, config.queue)
        # For the choices of all requests beyond each one's first, so that a step has rows left for new requests.
        self._choice_slots = asyncio.Semaphore(min(config.parallel, MAX_LOGIT_ROWS) // 2)
        # Downloads have their own slots, since they take minutes and do not use the engine.
        self.download_limiter = ConcurrencyLimiter(_MAX_CONCURRENT_DOWNLOADS, config.queue)
        self.metrics.requests_running.set_function(lambda: self._inference_limiter.running_count)
        self.metrics.requests_waiting.set_function(lambda: self._inference_limiter.waiting_count)
        self.metrics.models_loaded.set_function(lambda: len(self.manager.base_models))

    async def find_entry(self, context: RequestContext, model_name: str) -> ModelEntry:
        """Return the registry entry for `model_name`, or raise ModelNotFoundError."""
        if self.registry.pinned_entries:
            entry = self.registry.find_entry(model_name)
        else:
            entry = await asyncio.to_thread(self.registry.find_entry, model_name)  # reads the stores
        context.private_directories = self.registry.get_directories(entry)
        return entry

    async def acquire_model(self, context: RequestContext, selector: ModelSelector) -> Model:
        """Wait for a concurrency slot and for the model to load. Both are held until the request ends."""
        entry = await self.find_entry(context, selector.name)
        context.model_name = entry.name
        if selector.min_context_length:
            entry = await asyncio.to_thread(self.registry.extend_context, entry, selector.min_context_length)
        await context.exit_stack.enter_async_context(self._inference_limiter.acquire_slot())
        load_start_time = time.perf_counter()
        model = await context.exit_stack.enter_async_context(self.manager.acquire_model(entry, selector.keep_alive))
        context.ready_time = time.perf_counter()
        context.load_seconds = context.ready_time - load_start_time
        return model

    async def start_generation(self, context: RequestContext, generation: GenerationRequest) -> OutputCollector:
        """Submit `generation`, and return its collector. Invalid input raises here, before the response starts."""
        choice_count = len(generation.prompts) * generation.n
        if generation.messages is None and not 0 < choice_count <= MAX_CHOICES:
            raise InputError(f"The number of prompts times n must be from 1 to {MAX_CHOICES}, not {choice_count}.")
        model = await self.acquire_model(context, generation.model)
        estimated_bytes = estimate_preparation_bytes([generation.text_inputs, generation.prompts])
        streams = await self.preparation.run_job(estimated_bytes, partial(_create_streams, model, generation))
        return OutputCollector(model, streams, generation.n, context, self._choice_slots)

    async def tokenize_chat(self, context: RequestContext, generation: GenerationRequest) -> tuple[Model, list[int]]:
        """Return the model, and the prompt that `generation.messages` render to. It may exceed the context length."""
        model = await self.acquire_model(context, generation.model)

        def tokenize_messages() -> list[int]:
            validate_prompt_size(model, count_characters(generation.text_inputs))
            return model.tokenize_chat(generation.messages or [], **generation.resolve_options(model))

        estimated_bytes = estimate_preparation_bytes(generation.text_inputs)
        return model, await self.preparation.run_job(estimated_bytes, tokenize_messages)

    async def embed_texts(
        self,
        context: RequestContext,
        selector: ModelSelector,
        texts: Sequence[Prompt],
        truncate: bool,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        **cache_options: Any,
    ) -> list[NDArray[np.float32]]:
        """Return one embedding for each of `texts`, and add their token counts to `context.usage`."""
        model = await self.acquire_model(context, selector)
        embeddings: list[NDArray[np.float32]] = []
        for start in range(0, len(texts), _EMBEDDING_BATCH_SIZE):
            batch = texts[start : start + _EMBEDDING_BATCH_SIZE]
            estimated_bytes = estimate_preparation_bytes(max(batch, key=len))  # they are tokenized one at a time
            encode_batch = partial(encode_embedding_inputs, model, batch, start, truncate, prompt_name)
            sequences = await self.preparation.run_job(estimated_bytes, encode_batch)
            embeddings.extend(await asyncio.to_thread(model.embed, sequences, dimensions=dimensions, **cache_options))
            context.usage = add_input_usage(context.usage, sequences)
        return embeddings


def _create_streams(model: Model, generation: GenerationRequest) -> list[ReplyStream]:
    """Render the template, tokenize and compile the grammar. Generation starts only when a stream is read."""
    options = generation.resolve_options(model)
    seed = options.get("seed", model.defaults.seed)
    options_by_choice: list[Any] = [
        options | ({"seed": (seed + index) % 2**64} if index and seed is not None else {})
        for index in range(generation.n)
    ]
    validate_prompt_size(model, count_characters(generation.text_inputs))
    if generation.messages is not None:
        return [model.chat(generation.messages, stream=True, **keywords) for keywords in options_by_choice]
    streams = []
    for prompt in generation.prompts:
        validate_prompt_size(model, len(prompt))
        streams += [model.generate(prompt, stream=True, **keywords) for keywords in options_by_choice]
    return streams


def validate_prompt_size(model: Model, character_count: int) -> None:
    """Reject an oversized prompt before the template is rendered, and without the hint to request truncation."""
    try:
        validate_character_count(character_count, model.info.context)
    except ContextLengthError as error:
        raise APIError(400, str(error), CONTEXT_LENGTH_EXCEEDED) from None
