"""The public Model class, which validates each call and submits it to the engine as a request."""

from __future__ import annotations

import hashlib
import logging
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import chain
from typing import Any, Literal, Self, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from ropewalk.backends.interface import KernelProfile
from ropewalk.engine.core import AdapterPath, Engine
from ropewalk.engine.input_validation import (
    MAX_INT32,
    validate_character_count,
    validate_int32,
    validate_prompt_length,
    validate_text_length,
    validate_token_ids,
)
from ropewalk.engine.kv_cache.context_shift import truncate_prompt
from ropewalk.engine.model_runner import MAX_BATCHED_TOKENS, ModelRunner, PoolingHead
from ropewalk.engine.multimodal import ImageInput, Prompt, encode_prompt, load_images
from ropewalk.engine.outputs import OutputStream, Reply
from ropewalk.engine.params import (
    CacheOptions,
    ChatDefaults,
    ChatOptions,
    GenerateOptions,
    Messages,
    SamplingParams,
    derive_cache_salt,
    validate_options,
)
from ropewalk.engine.pooler import PoolingRequest, collect_outputs, normalize_embedding
from ropewalk.engine.request import Constraint, GenerationRequest, LogitsRequest, Request, ScoringRequest
from ropewalk.engine.retrieval import EncodedInput, Names, Retrieval
from ropewalk.errors import Error, InputError, NonFiniteError
from ropewalk.models.vision.interface import VisionEncoder
from ropewalk.text import ChatTemplate, IncrementalDetokenizer
from ropewalk.text.chat.messages import find_media_parts
from ropewalk.text.chat.template import RenderedPrompt
from ropewalk.text.infill import encode_infill_prompt, find_infill_tokens, validate_context_files
from ropewalk.text.parsers.reasoning import THINK_TAG_PARSER
from ropewalk.text.structured.params import StructuredOutputParams
from ropewalk.text.tokenizer.tokenizer import validate_text

RawPrompt = str | Sequence[int] | NDArray[np.integer[Any]]
ReplyStream = OutputStream[Reply]


@dataclass(frozen=True)
class ModelInfo:
    """The sizes and capabilities of a loaded model."""

    name: str
    architecture: str
    vocabulary: int  # the vocabulary size
    context: int  # the context length, in tokens
    weight_bytes: int
    device: str
    sees: bool  # whether it accepts images
    embeds: bool  # whether it supports `embed`
    generates: bool  # whether it supports `chat`, `generate`, `logits` and `score`
    width: int  # the default size of an embedding; for a generative model, the hidden size
    reranks: bool = False  # whether it supports `rerank`
    thinks: bool = False  # whether it can output reasoning before its answer
    fills_in_middle: bool = False  # whether `generate` accepts `suffix`


def _derive_call_id_seed(prompt: Prompt, params: SamplingParams) -> bytes:
    """Return the seed of a request's tool call ids, which repeats exactly when the output is deterministic."""
    seed = os.urandom(16).hex() if params.seed is None and params.temperature else params.seed
    return hashlib.sha256(f"{seed} {prompt.dropped_token_count} {prompt.tokens}".encode()).digest()


def _allows_truncation(options: Mapping[str, Any]) -> bool:
    return bool(options.get("context_shift") or options.get("truncate"))


class Model:
    """A loaded model, as `ropewalk.load` returns it. It is thread-safe, and concurrent calls are batched.

    Methods raise InputError for an invalid argument, ContextLengthError for a prompt that exceeds the context length,
    and Error if the model is closed.
    """

    def __init__(
        self,
        *,
        info: ModelInfo,
        defaults: SamplingParams,
        habits: ChatDefaults,
        engine: Engine,
        runner: ModelRunner,
        template: ChatTemplate,
        owns_engine: bool,
    ) -> None:
        self.info = replace(
            info,
            thinks=info.generates and template.supports_reasoning,
            fills_in_middle=info.generates and find_infill_tokens(engine.tokenizer) is not None,
        )
        self.defaults = defaults
        self.habits = habits
        self.tokenizer = engine.tokenizer
        self.template = template
        self._engine = engine
        self._owns_engine = owns_engine
        suffix_id = engine.tokenizer.suffix_id
        self._suffix_ids = [suffix_id] if suffix_id is not None and info.embeds else []
        engine.runners[self] = runner

    def with_adapter(self, lora: AdapterPath, scale: float = 1.0) -> Model:
        """Return a model that applies `lora` (None for no adapter) at `scale`.

        It shares this model's weights and KV cache memory, and closes with this model.
        """
        if (create_runner := self._engine.create_runner) is None:
            raise Error("The model is closed.")
        return Model(
            info=self.info,
            defaults=self.defaults,
            habits=self.habits,
            engine=self._engine,
            runner=create_runner(lora, scale),
            template=self._engine.resolve_template(lora),
            owns_engine=False,
        )

    def with_defaults(
        self, defaults: SamplingParams, habits: ChatDefaults, template: ChatTemplate | None = None
    ) -> Model:
        """Return this model with other defaults. Use and close the result instead of this object."""
        return Model(
            info=self.info,
            defaults=defaults,
            habits=habits,
            engine=self._engine,
            runner=self._get_runner(),
            template=template or self.template,
            owns_engine=self._owns_engine,
        )

    def isolate_prompts(self) -> None:
        """From now on, keep callers from recovering each other's prompts through the prefix cache.

        Only whole pages are shared, except with a request that contains all of an earlier request's prompt. This
        applies to all models over these weights.
        """
        self._engine.isolates_prompts = True

    def close(self) -> None:
        """Fail the calls in progress, and free the weights and the KV cache.

        A model from `with_adapter` frees only its adapter, after its calls have finished.
        """
        self._engine.runners.pop(self, None)
        if self._owns_engine:
            self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def tokenize(self, text: str, special: bool = True) -> list[int]:
        """Return the token ids of `text`, with the model's BOS token and an embedding model's suffix token.

        With `special`, the text of a control token is parsed as that token.
        """
        tokens = self.tokenizer.encode(text) if special else self.tokenizer.encode_plain_text(text)
        return tokens + self._suffix_ids

    def tokenize_chat(self, messages: Messages, **options: Unpack[ChatOptions]) -> list[int]:
        """Return the prompt that `chat` would evaluate, whatever its length. An image's tokens have the id -1."""
        specified = validate_options(options, ChatOptions)
        prompt, _ = self._encode_messages(
            messages, StructuredOutputParams(specified), allows_excess=True, cache_salt=derive_cache_salt(specified)
        )
        return [max(-1, token) for token in prompt.tokens]

    def detokenize(self, ids: Iterable[int]) -> str:
        """Return the text of `ids`, omitting control tokens and ids that only pad the vocabulary."""
        tokens = validate_token_ids(ids, max(self.info.vocabulary, len(self.tokenizer)))
        return self.tokenizer.decode([token for token in tokens if token < len(self.tokenizer)])

    def embed(
        self,
        texts: str | Iterable[RawPrompt | EncodedInput],
        truncate: bool = False,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        **options: Unpack[CacheOptions],
    ) -> NDArray[np.float32]:
        """Return unit-length embeddings, float32 [text_count, info.width].

        texts: strings, lists of token ids as `tokenize` returns them, or the results of `encode_texts`.
        truncate: truncates a text that exceeds the context length, instead of raising ContextLengthError.
        dimensions: keeps only this many leading dimensions, for models that were trained to allow it.
        prompt_name: "query", "document" or another of the model's prompts, to put before each string.
        """
        head = self._get_retrieval("embed").head
        size = self.info.width if dimensions is None else validate_int32("dimensions", dimensions, minimum=1)
        if size > head.output_size:
            raise InputError(f"dimensions is {size}, but the embeddings of {self.info.name} have {head.output_size}.")
        inputs = self.encode_texts(texts, truncate, prompt_name)
        embeddings = np.empty((len(inputs), size), np.float32)
        with closing(self._pool_inputs(inputs, options)) as pooled_vectors:
            for row, pooled in zip(embeddings, pooled_vectors, strict=True):
                row[:] = normalize_embedding(head(pooled)[:size])
        return embeddings

    def encode_texts(
        self,
        texts: str | Iterable[RawPrompt | EncodedInput],
        truncate: bool = False,
        prompt_name: str | None = None,
        names: Names = None,
    ) -> list[EncodedInput]:
        """Return the token ids that `embed` would evaluate for each text. Errors call the texts `names`."""
        return self._get_retrieval("embed").processor.encode_texts(texts, truncate, prompt_name, names)

    def rerank(
        self, query: str, texts: str | Iterable[str], truncate: bool = False, **options: Unpack[CacheOptions]
    ) -> NDArray[np.float32]:
        """Return the model's raw score of each text's relevance to `query`, float32 [text_count]. Higher is better.

        truncate: truncates a pair that exceeds the context length and logs the count, instead of raising
            ContextLengthError.
        """
        pairs = self.encode_pairs(query, texts, truncate)
        if truncated_count := sum(pair.dropped_token_count > 0 for pair in pairs):
            logging.getLogger("ropewalk").warning(
                f"{truncated_count} of {len(pairs)} pairs were truncated to {self.info.context} tokens."
            )
        return self.score_pairs(pairs, **options)

    def encode_pairs(
        self,
        query: str,
        texts: str | Iterable[str],
        truncate: bool = False,
        max_text_tokens: int | None = None,
        names: Names = None,
    ) -> list[EncodedInput]:
        """Return the token ids that `rerank` would evaluate for each text, limited to `max_text_tokens` of it."""
        return self._get_retrieval("rerank").processor.encode_pairs(query, texts, truncate, max_text_tokens, names)

    def score_pairs(self, pairs: list[EncodedInput], **options: Unpack[CacheOptions]) -> NDArray[np.float32]:
        """Return the scores of `rerank` for the result of `encode_pairs`."""
        head = self._get_retrieval("rerank").head
        with closing(self._pool_inputs(pairs, options)) as pooled_vectors:
            scores = np.array([head(pooled)[0] for pooled in pooled_vectors], np.float32)
        if not np.isfinite(scores).all():
            raise NonFiniteError("The model produced a score that is infinite or NaN. Its weights may be damaged.")
        return scores

    def logits(self, prompt: RawPrompt | Messages) -> NDArray[np.float32]:
        """Return the logits of every token, float32 [token_count, vocab_size]. Messages are rendered as in `chat`."""
        return self._compute_logits(self._encode_within_context(prompt))

    def logit_blocks(self, prompt: RawPrompt | Messages, start: int = 0) -> Iterator[NDArray[np.float32]]:
        """Yield the rows of `logits(prompt)[start:]` in blocks. A block is computed when the previous one is read."""
        encoded = self._encode_within_context(prompt)
        return self._create_stream(LogitsRequest(encoded, validate_int32("start", start, minimum=0)))

    def score(self, prompt: RawPrompt | Messages | Prompt, start: int = 1) -> NDArray[np.float32]:
        """Return the log-probability of each token from `start` on, float32 [token_count - start]; 0 for an image."""
        request = ScoringRequest(self._encode_within_context(prompt), validate_int32("start", start, minimum=1))
        if start <= len(request.tokens):
            list(self._create_stream(request))
        return request.scores[start - 1 :]

    @overload
    def generate(
        self, prompt: RawPrompt, *, stream: Literal[False] = False, **options: Unpack[GenerateOptions]
    ) -> Reply: ...
    @overload
    def generate(
        self, prompt: RawPrompt, *, stream: Literal[True], **options: Unpack[GenerateOptions]
    ) -> ReplyStream: ...
    def generate(
        self, prompt: RawPrompt, *, stream: bool = False, **options: Unpack[GenerateOptions]
    ) -> Reply | ReplyStream:
        """Continue `prompt`, a string or token ids, without a chat template. With `suffix`, fill the gap before it.

        Return a Reply or, with `stream`, an iterator of Reply chunks. Closing or dropping that cancels the request.
        """
        specified = validate_options(options, GenerateOptions)
        if "suffix" in specified or "context_files" in specified:
            prompt = self._tokenize_infill(prompt, specified)
        encoded = self._encode_prompt(prompt, _allows_truncation(specified))
        return self._generate_reply(encoded, stream, specified, StructuredOutputParams(specified), rendered=None)

    @overload
    def chat(self, messages: Messages, *, stream: Literal[False] = False, **options: Unpack[ChatOptions]) -> Reply: ...
    @overload
    def chat(self, messages: Messages, *, stream: Literal[True], **options: Unpack[ChatOptions]) -> ReplyStream: ...
    def chat(self, messages: Messages, *, stream: bool = False, **options: Unpack[ChatOptions]) -> Reply | ReplyStream:
        """Render OpenAI-style `messages` with the chat template, and return the assistant's turn as `generate` does."""
        specified = validate_options(options, ChatOptions)
        structured_params = StructuredOutputParams(specified)
        prompt, rendered = self._encode_messages(
            messages, structured_params, _allows_truncation(specified), derive_cache_salt(specified)
        )
        return self._generate_reply(prompt, stream, specified, structured_params, rendered)

    @contextmanager
    def profile(self) -> Iterator[dict[str, KernelProfile]]:
        """Yield a dictionary that accumulates a profile per kernel inside the block. "waiting" is thread idle time."""
        program = self._get_runner().program.compiled
        program.profile = {}
        try:
            yield program.profile
        finally:
            program.profile = None

    def _generate_reply(
        self,
        prompt: Prompt,
        stream: bool,
        options: dict[str, Any],
        structured_params: StructuredOutputParams,
        rendered: RenderedPrompt | None,
    ) -> Reply | ReplyStream:
        overrides = {field.name: options[field.name] for field in fields(SamplingParams) if field.name in options}
        params = replace(self.defaults, **overrides)
        if self.defaults.logit_bias:  # the tokens that the model's file suppresses
            params = replace(params, logit_bias={**self.defaults.logit_bias, **(params.logit_bias or {})})
        validate_token_ids(list(params.logit_bias or ()), self.info.vocabulary)

        is_recurrent = self._get_runner().is_recurrent
        if is_recurrent and options.get("context_shift"):
            raise InputError(
                f"context_shift is not supported by {self.info.name}: its recurrent layers cannot drop earlier tokens. "
                "Pass truncate to shorten a long prompt, or load the model with a larger ctx_size."
            )
        context_shift = _allows_truncation(options) and not is_recurrent
        if _allows_truncation(options) and len(prompt.tokens) > self.info.context:
            reply_reserve = 0 if context_shift else self.info.context // 4
            prompt = truncate_prompt(prompt, self.info.context - reply_reserve)
        validate_prompt_length(prompt, self.info.context)
        max_tokens = MAX_INT32 if context_shift else self.info.context - len(prompt.tokens)
        if (requested_max_tokens := options.get("max_tokens", self.habits.max_tokens)) is not None:
            max_tokens = min(max_tokens, validate_int32("max_tokens", requested_max_tokens, minimum=0))

        prompt_logprobs = options.get("prompt_logprobs")
        if prompt_logprobs is not None:
            prompt_logprobs = validate_int32("prompt_logprobs", prompt_logprobs, minimum=0)

        call_id_seed = _derive_call_id_seed(prompt, params) if structured_params.tools else b""
        stop = options.get("stop", self.habits.stop)
        detokenizer, constraint = self._prepare_output(structured_params, rendered, stop, call_id_seed)
        request = GenerationRequest(
            prompt,
            params=params,
            detokenizer=detokenizer,
            max_tokens=max_tokens,
            end_ids=() if options.get("ignore_eos") else self.tokenizer.end_ids,
            stream=stream,
            constraint=constraint,
            speculate=options.get("speculate", True),
            context_shift=context_shift,
            stop_token_ids=set(validate_token_ids(options.get("stop_token_ids", ()), self.info.vocabulary)),
            prompt_logprobs=prompt_logprobs,
        )
        request.cache_salt = derive_cache_salt(options)
        for placeholder in prompt.placeholders:  # the key of the vision encoder's cache
            placeholder.image.content_hash += os.urandom(16) if request.cache_salt is None else request.cache_salt
        if not max_tokens and prompt_logprobs is None:
            request.send_delta("length")
            request.finish()
        outputs = self._create_stream(request)
        return outputs if stream else Reply.join(outputs)

    def _prepare_output(
        self,
        structured_params: StructuredOutputParams,
        rendered: RenderedPrompt | None,
        stop: str | Sequence[str],
        call_id_seed: bytes,
    ) -> tuple[IncrementalDetokenizer, Constraint | None]:
        """Return what parses and constrains the output that follows `rendered`, or a raw prompt if that is None."""
        _, reasoning_state, prefill = rendered or RenderedPrompt("", "none")
        tool_parser = self.template.tool_parser if structured_params.tools else None
        reasoning_parser = self.template.reasoning_parser if rendered else THINK_TAG_PARSER
        output_format = structured_params.build_output_format(reasoning_state, tool_parser, reasoning_parser)
        detokenizer = IncrementalDetokenizer(self.tokenizer, stop, output_format, call_id_seed)
        get_token_trie = partial(self._engine.get_token_trie, self.info.vocabulary)
        constraint = structured_params.build_constraint(
            get_token_trie, reasoning_state, tool_parser, reasoning_parser, prefill
        )
        if (budget := structured_params.reasoning_budget) is None or reasoning_state == "none":
            return detokenizer, constraint
        from ropewalk.text.structured.reasoning_budget import ReasoningBudgetConstraint

        return detokenizer, ReasoningBudgetConstraint(
            get_token_trie(), reasoning_parser, detokenizer, budget, constraint
        )

    def _tokenize_infill(self, prefix: Any, options: dict[str, Any]) -> list[int]:
        texts = validate_text(prefix, "With suffix, prompt"), validate_text(options.get("suffix", ""), "suffix")
        context_files = validate_context_files(options.get("context_files", ()))
        validate_character_count(sum(map(len, chain(texts, *context_files))), self.info.context)
        return encode_infill_prompt(self.tokenizer, *texts, context_files)

    def _compute_logits(self, prompt: Prompt) -> NDArray[np.float32]:
        try:
            logits = np.empty((len(prompt.tokens), self.info.vocabulary), np.float32)
        except MemoryError as error:
            raise InputError(
                f"The logits of {len(prompt.tokens)} tokens do not fit in memory. Use `score` or `logit_blocks`."
            ) from error
        list(self._create_stream(LogitsRequest(prompt, out=logits)))
        return logits

    def _create_stream(self, request: Request) -> OutputStream[Any]:
        core = self._engine.core
        request.isolates_prompt = self._engine.isolates_prompts
        return OutputStream(request, lambda request: core.submit_request(request, self._get_runner()), core.wake_thread)

    def _get_runner(self) -> ModelRunner:
        if (runner := self._engine.runners.get(self)) is None:
            raise Error("The model is closed.")
        return runner

    def _get_retrieval(self, method_name: Literal["embed", "rerank"]) -> Retrieval:
        expected_kind = "an embedding model" if method_name == "embed" else "a reranker"
        if not self._engine.retrieval or self._kind != expected_kind:
            raise InputError(f"{self.info.name} is {self._kind}, but {method_name} needs {expected_kind}.")
        return self._engine.retrieval

    @property
    def _kind(self) -> str:
        return "a reranker" if self.info.reranks else "an embedding model" if self.info.embeds else "a generative model"

    def _pool_inputs(
        self, inputs: list[EncodedInput], options: CacheOptions
    ) -> Generator[NDArray[np.float32], None, None]:
        head = self._get_runner().head
        assert isinstance(head, PoolingHead)
        cache_salt = derive_cache_salt(validate_options(options, CacheOptions))
        requests = (
            PoolingRequest(item.token_ids.tolist(), head, item.skipped_token_count, cache_salt) for item in inputs
        )
        return collect_outputs(map(self._create_stream, requests))

    def _require_generative_model(self) -> None:
        if not self.info.generates:
            raise InputError(f"{self.info.name} is {self._kind}: it outputs neither text nor logits.")

    def _encode_prompt(self, prompt: Any, allows_excess: bool = False) -> Prompt:
        """Return a string, token ids or messages as a Prompt, which may still exceed the context length."""
        self._require_generative_model()
        if isinstance(prompt, Prompt):
            return prompt
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            return self._encode_messages(prompt, StructuredOutputParams({"continue_final_message": False}))[0]
        if isinstance(prompt, str):
            self._validate_text_size(prompt, self.tokenize, allows_excess)
            prompt = self.tokenize(prompt)
        return Prompt(validate_token_ids(prompt, self.info.vocabulary))

    def _validate_text_size(self, text: str, tokenize: Callable[[str], list[int]], allows_excess: bool) -> None:
        """Reject `text` before all of it is tokenized. With `allows_excess`, it may exceed the context length."""
        validate_character_count(len(text), self.info.context)
        if not allows_excess:
            validate_text_length(tokenize, text, self.info.context)

    def _encode_within_context(self, prompt: Any) -> Prompt:
        return validate_prompt_length(self._encode_prompt(prompt), self.info.context)

    def load_images(
        self, messages: Messages, cache_salt: bytes | None = b""
    ) -> tuple[list[ImageInput], VisionEncoder | None]:
        """Return the preprocessed images of `messages` and their encoder, which is None if there are no images."""
        if not (media_parts := find_media_parts(messages)):
            return [], None
        if (encoder_runner := self._get_runner().encoder_runner) is None:
            raise InputError(
                f"{media_parts[0][0]} is an image, but {self.info.name} has no vision weights. "
                "If it is a vision model, pass its projector as mmproj (--mmproj FILE)."
            )
        encoder = encoder_runner.vision_encoder
        images = load_images(
            media_parts, encoder, self._engine.image_max_tokens, encoder_runner.frame_cache, cache_salt
        )
        max_image_tokens = max(image.processed.max_run_length for image in images)
        if encoder.bidirectional and max_image_tokens > MAX_BATCHED_TOKENS:
            raise InputError(
                f"An image has {max_image_tokens} tokens, but the maximum with bidirectional attention is "
                f"{MAX_BATCHED_TOKENS}."
            )
        return images, encoder

    def _encode_messages(
        self,
        messages: Messages,
        structured_params: StructuredOutputParams,
        allows_excess: bool = False,
        cache_salt: bytes | None = b"",
    ) -> tuple[Prompt, RenderedPrompt]:
        self._require_generative_model()
        messages = self.habits.prepend_messages(messages)
        images, encoder = self.load_images(messages, cache_salt)
        if encoder:
            rendered = structured_params.render_prompt(self.template, messages, encoder.media_markers)
            validate_character_count(len(rendered.text), self.info.context)
            prompt = encode_prompt(self.template, rendered.text, images, encoder.bidirectional)
        else:
            rendered = structured_params.render_prompt(self.template, messages)
            self._validate_text_size(rendered.text, self.template.encode_rendered, allows_excess)
            prompt = Prompt(self.template.encode_rendered(rendered.text))
        validate_token_ids([max([0, *prompt.tokens])], self.info.vocabulary)
        turn_roles = [message.get("role") for message in messages if message.get("role") in ("user", "tool")]
        return replace(prompt, continues_turn=turn_roles[-1:] == ["tool"]), rendered
