"""The route handlers of the Responses API."""

import secrets
import time

from fastapi import APIRouter, Request, Response

from ropewalk.server.openai.response_store import ResponseStore
from ropewalk.server.openai.responses_protocol import ResponsesRequest
from ropewalk.server.openai.responses_streaming import ResponseBuilder, stream_response_events
from ropewalk.server.protocol import read_body, select_loggable_names
from ropewalk.server.request_context import AFFINITY_SCOPE_KEY
from ropewalk.server.serialization import JsonObject, build_json_response, build_sse_response

router = APIRouter()


@router.post("/v1/responses")
async def create_response(request: Request) -> Response:
    """Generate a response, and store it unless `store` is false."""
    context, body = await read_body(request, ResponsesRequest)
    store = _get_store(request)
    items = store.resolve_items(body.previous_response_id, body.input)
    tool_set = body.build_tool_set(items)
    context.ignored_fields += select_loggable_names(tool_set.omitted_types)
    collector = await context.service.start_generation(context, body.to_generation_request(items, tool_set))

    def store_response(response: JsonObject) -> None:
        response["store"] = body.store and store.add_response(response, items)

    response_id = f"resp_{request.scope.get(AFFINITY_SCOPE_KEY, '')}{secrets.token_hex(16)}"
    header = {"id": response_id, "object": "response", "created_at": int(time.time())}
    builder = ResponseBuilder(header, body, tool_set, collector, on_finish=store_response)
    if body.stream:
        return build_sse_response(stream_response_events(builder, collector))
    async for batch in collector.iter_batches():
        for _, delta in batch:
            builder.add_delta(delta)
    return build_json_response(builder.response)


@router.post("/v1/responses/input_tokens")
async def count_input_tokens(request: Request) -> Response:
    """Return the length of the prompt that the same body would have in /v1/responses."""
    context, body = await read_body(request, ResponsesRequest)
    items = _get_store(request).resolve_items(body.previous_response_id, body.input)
    generation = body.to_generation_request(items, body.build_tool_set(items))
    _, token_ids = await context.service.tokenize_chat(context, generation)
    return build_json_response({"object": "response.input_tokens", "input_tokens": len(token_ids)})


@router.get("/v1/responses/{response_id}")
async def get_response(request: Request, response_id: str) -> Response:
    """Return a stored response."""
    return build_json_response(_get_store(request).get_response(response_id).response)


@router.delete("/v1/responses/{response_id}")
async def delete_response(request: Request, response_id: str) -> Response:
    """Delete a stored response."""
    _get_store(request).delete_response(response_id)
    return build_json_response({"id": response_id, "object": "response", "deleted": True})


def _get_store(request: Request) -> ResponseStore:
    if not hasattr(request.app.state, "response_store"):
        request.app.state.response_store = ResponseStore()
    return request.app.state.response_store
