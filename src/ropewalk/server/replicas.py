"""Serves through replicas under Ray Serve. Each runs the whole application; this process guards and forwards."""

import asyncio
import logging
import re
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import ray
from ray import serve
from ray.serve.config import RequestRouterConfig
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ropewalk.cluster.connection import Cluster
from ropewalk.cluster.files import SharedFiles
from ropewalk.server.affinity import compute_affinity_key
from ropewalk.server.app import build_app
from ropewalk.server.config import ServerConfig
from ropewalk.server.errors import APIError
from ropewalk.server.launcher import prepare_service
from ropewalk.server.middleware import get_route_path
from ropewalk.server.model_registry import ModelRegistry
from ropewalk.server.request_context import AFFINITY_SCOPE_KEY, get_request_context
from ropewalk.server.service import InferenceService

_LOCAL_PATH_PATTERN = re.compile(r"/|/health|/metrics|/assets/.*")
_SCOPE_KEYS = ("type", "asgi", "http_version", "method", "scheme", "path", "query_string", "headers", "server")
_SUMMARY_FIELDS = ("status", "model_name", "usage", "ignored_fields")
_MAX_ATTEMPTS = 4


class _Replica:
    def __init__(self, registry: ModelRegistry, config: ServerConfig, files: SharedFiles, cluster: Cluster) -> None:
        entries = [
            replace(entry, source=files.fetch_source(entry.source), lora=files.fetch_source(entry.lora))
            for entry in registry.pinned_entries
        ]
        options = dict(registry.load_options)
        options["mmproj"] = files.fetch_source(options.get("mmproj"))
        options["threads"] = cluster.get_thread_count(options.get("threads"))
        self._service = InferenceService(ModelRegistry(entries, options), config)
        self._app = build_app(self._service, config)
        self._preparation: asyncio.Task[None] | None = None

    async def load_models(self) -> None:
        """Not in the constructor, so that a load error reaches the caller as itself."""
        self._preparation = self._preparation or asyncio.create_task(prepare_service(self._service))
        await asyncio.shield(self._preparation)

    async def handle_request(self, scope: Scope, body: bytes) -> AsyncIterator[Message]:
        """Yield the response's ASGI messages, then the fields of the access log."""
        await self.load_models()
        messages: asyncio.Queue[Message | None] = asyncio.Queue()
        incoming: asyncio.Queue[Message] = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": body})
        task = asyncio.ensure_future(self._app(scope, incoming.get, messages.put))
        task.add_done_callback(lambda _: messages.put_nowait(None))
        try:
            while message := await messages.get():
                yield message
        finally:
            incoming.put_nowait({"type": "http.disconnect"})
        context = get_request_context(scope)
        summary = {name: getattr(context, name) for name in _SUMMARY_FIELDS}
        yield {"type": "summary", "fields": summary, "route": get_route_path(scope)}


class _ForwardingMiddleware:
    def __init__(self, app: ASGIApp, handle: Any) -> None:
        self._app = app
        self._handle = handle

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if _LOCAL_PATH_PATTERN.fullmatch(scope["path"]):
            return await self._app(scope, receive, send)
        body = await Request(scope, receive).body()
        key = await get_request_context(scope).service.preparation.run_job(
            8 * len(body), lambda: compute_affinity_key(scope["path"], body)
        )
        forwarded_scope = {name: scope[name] for name in _SCOPE_KEYS} | {AFFINITY_SCOPE_KEY: key}
        for _ in range(_MAX_ATTEMPTS):  # Ray Serve does not repeat a request that a replica had accepted
            stream = self._handle.options(stream=True, session_id=key).handle_request.remote(forwarded_scope, body)
            if await _relay_response(stream, scope, send):
                return None
        raise APIError(503, f"The replica of this request was lost {_MAX_ATTEMPTS} times.")


async def _relay_response(stream: Any, scope: Scope, send: Send) -> bool:
    """Send `stream` to the client. Return False if its replica died before anything was sent."""
    context = get_request_context(scope)
    pending_start = last_message = None
    has_started = False
    try:
        async for message in stream:
            if message["type"] == "summary":
                vars(context).update(message["fields"])
                scope["route_path"] = message["route"]
            elif message["type"] == "http.response.start":
                pending_start = message
            elif message.get("more_body"):
                if pending_start and not has_started:
                    has_started = True
                    await send(pending_start)
                    context.first_token_time = time.perf_counter()
                await send(message)
            else:
                last_message = message  # sent after the summary, since the client may then disconnect
    except ray.exceptions.RayActorError:
        if has_started:
            raise
        return False
    except asyncio.CancelledError:
        stream.cancel()
        raise
    for message in filter(None, (None if has_started else pending_start, last_message)):
        await send(message)
    return True


@contextmanager
def start_replicas(registry: ModelRegistry, config: ServerConfig, cluster: Cluster) -> Iterator[Middleware]:
    """Deploy the replicas of `registry`'s pinned models, and yield the middleware that forwards requests to them."""
    entries = registry.pinned_entries
    other_sources = [registry.load_options.get("mmproj"), *(entry.lora for entry in entries)]
    files = SharedFiles({entry.source.__fspath__(): entry.source for entry in entries}.values(), other_sources)
    deployment = serve.deployment(
        _Replica,
        num_replicas=cluster.worker_count,
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=config.parallel + config.queue + 1,  # so that a replica's own queue answers 429
        request_router_config=RequestRouterConfig(
            request_router_class="ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
        ),
        logging_config={"log_level": "ERROR", "enable_access_log": False},
    )
    name = f"ropewalk-{secrets.token_hex(4)}"
    serve.start(proxy_location="Disabled", logging_config={"log_level": "ERROR"})  # the proxy would bypass the guards
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    handle = serve.run(deployment.bind(registry, config, files, cluster), name=name, route_prefix=None)
    try:
        handle.broadcast("load_models").results()
        yield Middleware(_ForwardingMiddleware, handle)
    finally:
        serve.delete(name, _blocking=False)
