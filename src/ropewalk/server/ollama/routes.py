"""The route handlers of the Ollama API."""

import asyncio
from contextlib import suppress

from fastapi import APIRouter, Request, Response

from ropewalk.engine.outputs import Reply, Usage
from ropewalk.errors import Error, ModelNotFoundError
from ropewalk.formats.stores.stored_model import StoredModel
from ropewalk.server.api import API
from ropewalk.server.errors import APIError
from ropewalk.server.ollama.model_info import format_model_info, format_model_summary
from ropewalk.server.ollama.protocol import (
    ChatRequest,
    EmbedRequest,
    GenerateRequest,
    LegacyEmbeddingRequest,
    PullRequest,
    SamplingRequest,
    ShowRequest,
)
from ropewalk.server.ollama.streaming import (
    PULL_SUCCESS,
    ContentFormatter,
    create_chat_formatter,
    create_generate_formatter,
    format_chunk,
    format_durations,
    format_error,
    stream_chunks,
    stream_pull_progress,
)
from ropewalk.server.protocol import read_body
from ropewalk.server.request_context import RequestContext, get_request_context
from ropewalk.server.serialization import (
    build_json_response,
    build_large_json_response,
    build_ndjson_response,
    format_timestamp,
)
from ropewalk.tasks.stores import parse_repo_and_tag, pull_model

router = APIRouter()

OLLAMA_API = API(routers=[router], matches_request=lambda *_: True, format_error=format_error)
API_VERSION = "0.24.0"  # the Ollama version whose API this implements; clients enable features by it
_EMPTY_OUTPUT = Reply(
    text="", tokens=[], logprobs=None, finish_reason=None, usage=Usage(prompt_tokens=0, completion_tokens=0)
)


@router.post("/api/chat")
async def generate_chat(request: Request) -> Response:
    """Generate the next message of a chat. Without messages, load or unload the model."""
    context, body = await read_body(request, ChatRequest)
    if not body.messages:
        return await _load_or_unload_model(context, body, create_chat_formatter())
    return await _generate_response(context, body, create_chat_formatter())


@router.post("/api/generate")
async def generate_completion(request: Request) -> Response:
    """Generate a response to a prompt. Without a prompt or images, load or unload the model."""
    context, body = await read_body(request, GenerateRequest)
    if not (body.prompt or body.suffix or body.images):
        return await _load_or_unload_model(context, body, create_generate_formatter(body))
    return await _generate_response(context, body, create_generate_formatter(body))


@router.api_route("/api/version", methods=["GET", "HEAD"])
async def get_version() -> Response:
    """Return the Ollama version that this server is compatible with."""
    return build_json_response({"version": API_VERSION})


@router.api_route("/api/tags", methods=["GET", "HEAD"])
async def list_models(request: Request) -> Response:
    """List the models that can be requested."""
    models = [
        format_model_summary(entry, description) | {"modified_at": format_timestamp(entry.modified_time)}
        for entry, description in await asyncio.to_thread(
            get_request_context(request.scope).service.registry.list_models
        )
    ]
    return build_json_response({"models": models})


@router.get("/api/ps")
async def list_loaded_models(request: Request) -> Response:
    """List the models that are in memory."""
    service = get_request_context(request.scope).service
    models = []
    for loaded in list(service.manager.loaded_models.values()):
        description = await asyncio.to_thread(service.registry.get_description, loaded.entry)
        runtime_fields = {
            "size": loaded.model.info.weight_bytes,
            "size_vram": 0,
            "context_length": loaded.model.info.context,
            "expires_at": format_timestamp(loaded.expiry_time),
        }
        models.append(format_model_summary(loaded.entry, description) | runtime_fields)
    return build_json_response({"models": models})


@router.post("/api/show")
async def show_model(request: Request) -> Response:
    """Return a model's metadata, template and capabilities, without loading it."""
    context, body = await read_body(request, ShowRequest)
    entry = await context.service.find_entry(context, body.model)

    def build_response() -> Response:
        description = context.service.registry.get_description(entry)
        return build_json_response(format_model_info(entry, description, body.verbose, context.is_trusted_origin))

    return await asyncio.to_thread(build_response)


@router.post("/api/embed")
async def create_embeddings(request: Request) -> Response:
    """Embed each text of `input`."""
    context, body = await read_body(request, EmbedRequest)
    embeddings = await context.service.embed_texts(
        context, body.model_selector, body.input, body.truncate, body.dimensions, **body.get_cache_options()
    )
    fields = {"model": body.model, "prompt_eval_count": context.usage.prompt_tokens}
    fields |= format_durations(context) | _format_dropped_tokens(context)
    return await build_large_json_response(fields, "embeddings", (embedding.tolist() for embedding in embeddings))


@router.post("/api/embeddings")
async def create_legacy_embedding(request: Request) -> Response:
    """Embed the single text of `prompt`."""
    context, body = await read_body(request, LegacyEmbeddingRequest)
    texts = [body.prompt] if body.prompt else []
    truncate = context.service.config.truncate_embeddings if body.truncate is None else body.truncate
    embeddings = await context.service.embed_texts(
        context, body.model_selector, texts, truncate, **body.get_cache_options()
    )
    return build_json_response(
        {"embedding": embeddings[0].tolist() if embeddings else []} | _format_dropped_tokens(context)
    )


@router.post("/api/pull")
async def download_model(request: Request) -> Response:
    """Download a model. This is the only route that uses the network, and it reaches only the Hugging Face hub."""
    context, body = await read_body(request, PullRequest)
    service = context.service
    with suppress(ModelNotFoundError):  # clients pull their model at every start
        entry = await service.find_entry(context, body.model)
        if entry.pinned or (isinstance(entry.source, StoredModel) and entry.source.store == "ollama"):
            return build_json_response(PULL_SUCCESS)
    if service.registry.pinned_entries:
        raise APIError(403, "This server has only the models that it was started with, and pulls no others.")
    parse_repo_and_tag(body.model)  # rejects an invalid name before the stream starts
    await context.exit_stack.enter_async_context(service.download_limiter.acquire_slot())
    progress: dict[str, tuple[int, int]] = {}

    def record_progress(file_name: str, completed_bytes: int, total_bytes: int) -> None:
        progress[file_name] = completed_bytes, total_bytes
        if download_task.cancelled():
            raise Error("The client disconnected.")

    download_task = asyncio.create_task(asyncio.to_thread(pull_model, body.model, record_progress))
    context.exit_stack.callback(download_task.cancel)
    if body.stream:
        return build_ndjson_response(stream_pull_progress(download_task, progress, context))
    await download_task
    return build_json_response(PULL_SUCCESS)


def _format_dropped_tokens(context: RequestContext) -> dict[str, int]:
    return {"dropped_tokens": context.usage.dropped_tokens} if context.usage.dropped_tokens else {}


async def _load_or_unload_model(
    context: RequestContext, body: SamplingRequest, format_content: ContentFormatter
) -> Response:
    service = context.service
    should_unload = body.keep_alive == 0
    if should_unload:
        await service.manager.unload_when_idle(await service.find_entry(context, body.model))
    else:
        await service.acquire_model(context, body.model_selector)
    header = {"model": body.model, "created_at": format_timestamp()}
    final_fields = {"done": True, "done_reason": "unload" if should_unload else "load"}
    return build_json_response(header | format_content(_EMPTY_OUTPUT) | final_fields)


async def _generate_response(
    context: RequestContext, body: ChatRequest | GenerateRequest, format_content: ContentFormatter
) -> Response:
    collector = await context.service.start_generation(context, body.to_generation_request())
    if body.stream:
        return build_ndjson_response(stream_chunks(body.model, collector, format_content))
    (output,) = await collector.collect_outputs()
    return build_json_response(format_chunk(output, body.model, collector, format_content))
