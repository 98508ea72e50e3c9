"""The route handlers of the OpenAI API."""

import asyncio
import base64
import secrets
import time

import numpy as np
from fastapi import APIRouter, Request, Response
from numpy.typing import NDArray

from ropewalk.engine.outputs import Reply
from ropewalk.errors import ContextLengthError, InputError
from ropewalk.server.api import API
from ropewalk.server.errors import CONTEXT_LENGTH_EXCEEDED, APIError
from ropewalk.server.model_registry import ModelEntry
from ropewalk.server.openai import responses_routes
from ropewalk.server.openai.errors import format_error
from ropewalk.server.openai.logprobs import CompletionChoiceFormatter, format_prompt_logprobs
from ropewalk.server.openai.protocol import ChatCompletionRequest, CompletionRequest, EmbeddingRequest
from ropewalk.server.openai.streaming import ChoiceFormatter, format_usage, stream_completion_chunks
from ropewalk.server.output_collector import OutputCollector
from ropewalk.server.protocol import read_body
from ropewalk.server.request_context import get_request_context
from ropewalk.server.serialization import (
    JsonObject,
    build_json_response,
    build_large_json_response,
    build_sse_response,
    format_timestamp,
)
from ropewalk.server.service import ModelSelector

router = APIRouter()

OPENAI_API = API(
    routers=[router, responses_routes.router],
    matches_request=lambda path, _: path.startswith("/v1/"),
    format_error=format_error,
)


@router.post("/v1/chat/completions")
async def create_chat_completion(request: Request) -> Response:
    """Generate `n` choices for the next message of a chat."""
    context, body = await read_body(request, ChatCompletionRequest)
    collector = await context.service.start_generation(context, body.to_generation_request())

    def format_choice(index: int, output: Reply) -> JsonObject:
        message: JsonObject = {"content": output.text} if output.text else {}
        if output.reasoning:
            message["reasoning"] = message["reasoning_content"] = output.reasoning  # clients read one or the other
        if output.tool_calls:
            message["tool_calls"] = output.tool_calls
        if not body.stream:
            message = {"role": "assistant", "content": None if output.tool_calls else ""} | message
        logprobs = {"content": collector.format_logprobs(output)} if body.logprobs else None
        message_key = "delta" if body.stream else "message"
        return {"index": index, message_key: message, "logprobs": logprobs, "finish_reason": output.finish_reason}

    if not body.stream:
        header = _build_header("chatcmpl", "chat.completion", body.model)
        outputs = await collector.collect_outputs()
        if body.prompt_logprobs is not None:
            header["prompt_logprobs"] = format_prompt_logprobs(collector.model, outputs[0], body.prompt_logprobs)
        return await _build_completion_response(header, collector, outputs, format_choice)
    header = _build_header("chatcmpl", "chat.completion.chunk", body.model)
    role_choices = [
        {"index": index, "delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        for index in range(body.n)
    ]
    include_usage = body.stream_options.include_usage
    return build_sse_response(stream_completion_chunks(header, collector, format_choice, include_usage, role_choices))


@router.post("/v1/completions")
async def create_completion(request: Request) -> Response:
    """Generate `n` continuations of each prompt, without a chat template."""
    context, body = await read_body(request, CompletionRequest)
    collector = await context.service.start_generation(context, body.to_generation_request())
    formatters = [
        CompletionChoiceFormatter(collector.model, body, prompt) for prompt in body.prompt for _ in range(body.n)
    ]

    def format_choice(index: int, output: Reply) -> JsonObject:
        return {"index": index} | formatters[index].format_output(output)

    header = _build_header("cmpl", "text_completion", body.model)
    if not body.stream:
        return await _build_completion_response(header, collector, await collector.collect_outputs(), format_choice)
    include_usage = body.stream_options.include_usage
    return build_sse_response(stream_completion_chunks(header, collector, format_choice, include_usage))


@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    """List the models that can be requested."""
    models = await asyncio.to_thread(get_request_context(request.scope).service.registry.list_models)
    return build_json_response(
        {"object": "list", "data": [_format_model(entry) for entry, _ in models], "has_more": False}
    )


@router.get("/v1/models/{name:path}")
async def get_model(request: Request, name: str) -> Response:
    """Return the model called `name`, or status 404."""
    context = get_request_context(request.scope)
    return build_json_response(_format_model(await context.service.find_entry(context, name)))


@router.post("/v1/embeddings")
async def create_embeddings(request: Request) -> Response:
    """Embed each text of `input`."""
    context, body = await read_body(request, EmbeddingRequest)
    if not body.input:
        raise InputError("input is an empty list.")
    truncate = body.truncation == "auto" if body.truncation else context.service.config.truncate_embeddings
    try:
        embeddings = await context.service.embed_texts(
            context,
            ModelSelector(body.model),
            body.input,
            truncate,
            body.dimensions,
            body.input_type,
            **body.get_cache_options(),
        )
    except ContextLengthError as error:
        hint = 'Here that is "truncation": "auto", or --truncate-embeddings when the server is started.'
        raise APIError(400, f"{error} {hint}", CONTEXT_LENGTH_EXCEEDED) from None
    items = (
        {"object": "embedding", "index": index, "embedding": _encode_embedding(embedding, body.encoding_format)}
        for index, embedding in enumerate(embeddings)
    )
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), context.usage.prompt_tokens)
    if context.usage.dropped_tokens:
        usage["dropped_tokens"] = context.usage.dropped_tokens
    return await build_large_json_response({"object": "list", "model": body.model, "usage": usage}, "data", items)


def _build_header(id_prefix: str, object_type: str, model_name: str) -> JsonObject:
    completion_id = f"{id_prefix}-{secrets.token_hex(12)}"
    return {"id": completion_id, "object": object_type, "created": int(time.time()), "model": model_name}


async def _build_completion_response(
    header: JsonObject, collector: OutputCollector, outputs: list[Reply], format_choice: ChoiceFormatter
) -> Response:
    choices = (format_choice(index, output) for index, output in enumerate(outputs))
    return await build_large_json_response(header | {"usage": format_usage(collector)}, "choices", choices)


def _format_model(entry: ModelEntry) -> JsonObject:
    return {
        "id": entry.name,
        "object": "model",
        "created": int(entry.modified_time),
        "owned_by": "ropewalk",
        "parent": entry.parent or None,
        # Anthropic's clients call the same route.
        "type": "model",
        "display_name": entry.name,
        "created_at": format_timestamp(entry.modified_time),
    }


def _encode_embedding(embedding: NDArray[np.float32], encoding_format: str) -> str | list[float]:
    if encoding_format == "base64":
        return base64.b64encode(embedding.astype("<f4").tobytes()).decode()
    return embedding.tolist()
