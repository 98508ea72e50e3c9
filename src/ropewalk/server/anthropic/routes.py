"""The route handlers of the Anthropic API."""

from fastapi import APIRouter, Request, Response

from ropewalk.server.anthropic.protocol import MessagesRequest
from ropewalk.server.anthropic.streaming import format_error, format_message, stream_message_events
from ropewalk.server.api import API
from ropewalk.server.protocol import read_body
from ropewalk.server.serialization import build_json_response, build_sse_response

router = APIRouter()

ANTHROPIC_API = API(
    routers=[router],
    matches_request=lambda path, headers: path.startswith("/v1/messages") or "anthropic-version" in headers,
    format_error=format_error,
    key_header="x-api-key",
)


@router.post("/v1/messages")
async def create_message(request: Request) -> Response:
    """Generate the next message of a chat."""
    context, body = await read_body(request, MessagesRequest)
    collector = await context.service.start_generation(context, body.to_generation_request())
    if body.stream:
        return build_sse_response(stream_message_events(body, collector))
    (output,) = await collector.collect_outputs()
    return build_json_response(format_message(body, collector, output))


@router.post("/v1/messages/count_tokens")
async def count_tokens(request: Request) -> Response:
    """Return the length of the prompt that the same body would have in /v1/messages."""
    context, body = await read_body(request, MessagesRequest)
    _, token_ids = await context.service.tokenize_chat(context, body.to_generation_request())
    return build_json_response({"input_tokens": len(token_ids)})
