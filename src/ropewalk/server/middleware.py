"""ASGI middleware: access logging, Host and Origin checks, authentication, body limits and cancellation."""

import asyncio
import hmac
import logging
import re
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ropewalk.server.api import API
from ropewalk.server.config import MAX_BODY_BYTES, ServerConfig, is_loopback
from ropewalk.server.errors import APIError
from ropewalk.server.request_context import (
    CONTEXT_SCOPE_KEY,
    STATUS_CLIENT_DISCONNECTED,
    RequestContext,
    get_request_context,
)
from ropewalk.server.service import InferenceService

_AUTHORITY_PATTERN = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[\w.-]+))(?::\d{1,5})?", re.ASCII)
_PUBLIC_PATH_PATTERN = re.compile(r"/|/health|/assets/.*")  # the chat page must load before it can prompt for the key
_LOGGED_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
_BODILESS_METHODS = ("GET", "HEAD")
_MAX_TOTAL_BODY_BYTES = 8 * MAX_BODY_BYTES
_CLIENT_TIMEOUT_SECONDS = 60

logger = logging.getLogger("ropewalk.server")


class RequestContextMiddleware:
    """Creates each request's `RequestContext`. When the request ends, releases its resources and logs it.

    The only client-supplied strings that reach the log are the names of ignored fields.
    """

    def __init__(self, app: ASGIApp, service: InferenceService, apis: Sequence[API]) -> None:
        self._app = app
        self._service = service
        self._metrics = service.metrics
        self._apis = apis

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        api = next(api for api in self._apis if api.matches_request(scope["path"], Headers(scope=scope)))
        context = scope[CONTEXT_SCOPE_KEY] = RequestContext(api, self._service)
        response_complete = False

        async def send_and_record_status(message: Message) -> None:
            nonlocal response_complete
            if message["type"] == "http.response.start":
                context.status = message["status"]
            elif not message.get("more_body"):
                response_complete = True
            await send(message)

        try:
            async with context.exit_stack:
                await self._app(scope, receive, send_and_record_status)
        finally:
            self._record_request(scope, context, context.status if response_complete else STATUS_CLIENT_DISCONNECTED)

    def _record_request(self, scope: Scope, context: RequestContext, status: int) -> None:
        """Update the metrics, and write one line to the access log."""
        method = scope["method"] if scope["method"] in _LOGGED_METHODS else "-"
        route = get_route_path(scope)
        seconds = time.perf_counter() - context.arrival_time
        usage = context.usage
        self._metrics.requests.labels(route, status).inc()
        log_fields = [method, route, str(status), f"{seconds:.3f}s"]
        if context.model_name:
            self._metrics.request_seconds.labels(context.model_name).observe(seconds)
            log_fields.append(f"model={context.model_name}")
            token_counts = {
                "prompt": usage.prompt_tokens,
                "cached": usage.cached_tokens,
                "generated": usage.completion_tokens,
            }
            for label, token_count in token_counts.items():
                self._metrics.tokens.labels(context.model_name, label).inc(token_count)
                if token_count:
                    log_fields.append(f"{label}={token_count}")
        if context.first_token_time:
            latency = context.first_token_time - context.arrival_time
            self._metrics.first_token_seconds.labels(context.model_name).observe(latency)
        if usage.dropped_tokens:
            log_fields.append(f"dropped={usage.dropped_tokens}")
        if context.ignored_fields:
            log_fields.append(f"ignored={','.join(context.ignored_fields)}")
        logger.info(" ".join(log_fields))


def get_route_path(scope: Scope) -> str:
    """Return the pattern of the route that handled a request, here or in a replica."""
    return scope.get("route_path") or getattr(scope.get("route"), "path", "-")


class HostOriginMiddleware:
    """Rejects untrusted Host and Origin headers with status 403, and handles CORS for the other requests.

    Any web page can send requests to this machine: with its own Origin or, by DNS rebinding, with its own Host.
    """

    def __init__(self, app: ASGIApp, config: ServerConfig) -> None:
        self._app = CORSMiddleware(
            app, allow_origin_regex=".*", allow_methods=["*"], allow_headers=["*"], expose_headers=["Retry-After"]
        )
        self._allowed_hosts = {_parse_hostname(host) or host.lower() for host in (config.host, *config.allowed_hosts)}
        self._allowed_origins = {origin.lower().rstrip("/") for origin in config.allowed_origins}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        context = get_request_context(scope)
        other_origins = [origin for origin in headers.getlist("origin") if not self._is_trusted_origin(origin, host)]
        context.is_trusted_origin = not other_origins
        untrusted_origins = [
            origin for origin in other_origins if not is_loopback(_parse_hostname(_get_authority(origin)))
        ]
        if not self._is_allowed_host(host, local_address=scope["server"][0]):
            message = f"The Host {host!r} is not allowed. Start the server with --allow-host to allow it."
        elif untrusted_origins:
            origin = untrusted_origins[0]
            message = f"The Origin {origin!r} is not allowed. Start the server with --allow-origin to allow it."
        else:
            return await self._app(scope, receive, send)
        return await context.build_error_response(APIError(403, message))(scope, receive, send)

    def _is_allowed_host(self, host: str, local_address: str) -> bool:
        hostname = _parse_hostname(host)
        return is_loopback(hostname) or hostname == local_address or bool(self._allowed_hosts & {hostname, "*"})

    def _is_trusted_origin(self, origin: str, host: str) -> bool:
        is_own_origin = bool(host) and _get_authority(origin) == host.lower()
        return is_own_origin or bool(self._allowed_origins & {origin.lower(), "*"})


class AdmissionMiddleware:
    """Checks the API key, reads the body within its size limits, and cancels the handler if the client disconnects."""

    def __init__(self, app: ASGIApp, config: ServerConfig) -> None:
        self._app = app
        self._api_key = config.api_key
        self._total_body_bytes = 0  # of all open requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response_started = False

        async def send_with_timeout(message: Message) -> None:
            nonlocal response_started
            response_started = True
            async with _enforce_client_timeout("The client did not read the response"):
                await send(message)

        try:
            self._check_api_key(scope)
            if (body := await self._read_body(scope, receive)) is not None:
                await self._run_until_disconnect(scope, body, receive, send_with_timeout)
        except Exception as error:
            response = get_request_context(scope).build_error_response(error)
            if not response_started:
                await response(scope, receive, send)

    def _check_api_key(self, scope: Scope) -> None:
        is_public = scope["method"] in _BODILESS_METHODS and _PUBLIC_PATH_PATTERN.fullmatch(scope["path"])
        if self._api_key is None or is_public:
            return
        headers = Headers(scope=scope)
        key_header = get_request_context(scope).api.key_header
        scheme, _, token = headers.get("authorization", "").partition(" ")
        keys = [token if scheme.lower() == "bearer" else "", headers.get(key_header, "") if key_header else ""]
        if not any(hmac.compare_digest(key.encode("latin-1"), self._api_key.encode()) for key in keys):
            header = f"{key_header}: KEY" if key_header else "Authorization: Bearer KEY"
            raise APIError(401, f"This server needs its API key, as `{header}`.", "invalid_api_key")

    async def _read_body(self, scope: Scope, receive: Receive) -> bytes | None:
        """Return the request body, or None if the client disconnected."""
        too_large_error = APIError(413, f"The request body exceeds the maximum of {MAX_BODY_BYTES >> 20} MiB.")
        if int(Headers(scope=scope).get("content-length", 0)) > MAX_BODY_BYTES:
            raise too_large_error
        chunks = []
        body_bytes = 0
        more_body = scope["method"] not in _BODILESS_METHODS

        def release_body_bytes() -> None:
            self._total_body_bytes -= body_bytes

        get_request_context(scope).exit_stack.callback(release_body_bytes)
        while more_body:
            async with _enforce_client_timeout("No part of the request body arrived"):
                message = await receive()
            if message["type"] == "http.disconnect":
                return None
            chunk = message.get("body", b"")
            chunks.append(chunk)
            more_body = message.get("more_body", False)
            body_bytes += len(chunk)
            self._total_body_bytes += len(chunk)
            if body_bytes > MAX_BODY_BYTES:
                raise too_large_error
            if self._total_body_bytes > _MAX_TOTAL_BODY_BYTES:
                max_mib = _MAX_TOTAL_BODY_BYTES >> 20
                raise APIError(429, f"The bodies of all open requests exceed {max_mib} MiB. Try again shortly.")
        return b"".join(chunks)

    async def _run_until_disconnect(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        pending_messages: asyncio.Queue[Message] = asyncio.Queue()
        pending_messages.put_nowait({"type": "http.request", "body": body})
        handler_task = asyncio.ensure_future(self._app(scope, pending_messages.get, send))

        async def cancel_on_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            handler_task.cancel()

        disconnect_task = asyncio.create_task(cancel_on_disconnect())
        try:
            await handler_task
        except asyncio.CancelledError:
            if not disconnect_task.done():
                raise
        finally:
            disconnect_task.cancel()


def _get_authority(origin: str) -> str:
    """Return the lowercase "host[:port]" of an HTTP or HTTPS `origin`, or "" for any other."""
    scheme, _, authority = origin.lower().partition("://")
    return authority if scheme in ("http", "https") else ""


def _parse_hostname(authority: str) -> str:
    """Return the lowercase host of "host[:port]", or "" if `authority` is malformed."""
    match = _AUTHORITY_PATTERN.fullmatch(authority.lower())
    return (match["ipv6"] or match["name"]) if match else ""


@asynccontextmanager
async def _enforce_client_timeout(description: str) -> AsyncIterator[None]:
    """Raise APIError (408) on a timeout, so that a stalled client releases its slot and its body's memory."""
    try:
        async with asyncio.timeout(_CLIENT_TIMEOUT_SECONDS):
            yield
    except TimeoutError:
        raise APIError(408, f"{description} for {_CLIENT_TIMEOUT_SECONDS} seconds.") from None
