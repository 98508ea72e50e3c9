"""Builds the FastAPI application from the routers and the middleware."""

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware

from ropewalk.server.anthropic.routes import ANTHROPIC_API
from ropewalk.server.chat_page import build_page_response, page_router
from ropewalk.server.config import ServerConfig
from ropewalk.server.extensions.rerank import RERANK_API
from ropewalk.server.extensions.routes import EXTENSIONS_API
from ropewalk.server.middleware import AdmissionMiddleware, HostOriginMiddleware, RequestContextMiddleware
from ropewalk.server.ollama.routes import OLLAMA_API
from ropewalk.server.openai.routes import OPENAI_API
from ropewalk.server.request_context import get_request_context
from ropewalk.server.serialization import build_json_response
from ropewalk.server.service import InferenceService

_APIS = (RERANK_API, ANTHROPIC_API, OPENAI_API, EXTENSIONS_API, OLLAMA_API)  # the first match owns a request
_router = APIRouter()


@_router.api_route("/", methods=["GET", "HEAD"])
async def _get_root(request: Request) -> Response:
    accepts_html = "text/html" in request.headers.get("accept", "")
    # Ollama clients detect the server by this exact text.
    response = build_page_response() if accepts_html else PlainTextResponse("Ollama is running")
    response.headers["Vary"] = "Accept"
    return response


@_router.api_route("/health", methods=["GET", "HEAD"])
async def _get_health() -> Response:
    return build_json_response({"status": "ok"})


@_router.get("/metrics")
async def _get_metrics(request: Request) -> Response:
    metrics = get_request_context(request.scope).service.metrics
    return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)


async def _handle_http_exception(request: Request, error: Exception) -> Response:
    return get_request_context(request.scope).build_error_response(error)


def build_app(service: InferenceService, config: ServerConfig, *inner_middleware: Middleware) -> FastAPI:
    """Return the ASGI application that serves the APIs, the chat page, `/health` and `/metrics`."""
    middleware = [  # outermost first
        Middleware(RequestContextMiddleware, service, _APIS),
        Middleware(HostOriginMiddleware, config),
        Middleware(AdmissionMiddleware, config),
        *inner_middleware,
    ]
    app = FastAPI(
        openapi_url=None,
        redirect_slashes=False,
        middleware=middleware,
        exception_handlers={HTTPException: _handle_http_exception},
    )
    for router in (*(router for api in _APIS for router in api.routers), page_router, _router):
        app.include_router(router)
    return app
