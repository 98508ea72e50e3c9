"""The server's lifecycle: binding the socket, preloading the pinned models, and graceful shutdown."""

import asyncio
import logging
import signal
import socket
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from types import FrameType

import uvicorn
from starlette.middleware import Middleware

from ropewalk.concurrency import start_background_thread
from ropewalk.errors import Error
from ropewalk.server.app import build_app
from ropewalk.server.config import ServerConfig
from ropewalk.server.connections import BoundedProtocol, reserve_descriptors
from ropewalk.server.model_registry import ModelRegistry
from ropewalk.server.service import InferenceService

SHUTDOWN_GRACE_SECONDS = 5  # for running requests to finish after SIGTERM
_ERROR_FLUSH_SECONDS = 0.5  # after Ctrl-C, for clients to receive the error that ends their streams
_POLL_SECONDS = 0.1
_LISTEN_BACKLOG = 2048
_EXTRA_THREAD_COUNT = 8  # beyond one for each running request: for loading, listing and parsing large bodies
_CONNECTION_KEEP_ALIVE_SECONDS = 75  # longer than clients' idle timeouts, or a connection may close as it is reused

logger = logging.getLogger("ropewalk.server")


async def prepare_service(service: InferenceService) -> None:
    """Size the running loop's thread pool for `service`, and load its pinned models."""
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(service.config.parallel + _EXTRA_THREAD_COUNT))
    for entry in service.registry.pinned_entries:
        async with service.manager.acquire_model(entry):
            pass


class Server(uvicorn.Server):
    """Serves the models of `registry`. `run` returns when a signal arrives or `should_exit` is set."""

    def __init__(self, registry: ModelRegistry, config: ServerConfig, *inner_middleware: Middleware) -> None:
        self.service = InferenceService(registry, config)
        self._socket = _bind_socket(config.host, config.port)
        host = f"[{config.host}]" if ":" in config.host else config.host
        self.url = f"http://{host}:{self._socket.getsockname()[1]}"
        uvicorn_config = uvicorn.Config(
            build_app(self.service, config, *inner_middleware),
            http=type("Protocol", (BoundedProtocol,), {"max_connections": reserve_descriptors()}),
            backlog=1,  # asyncio accepts this many connections at once, before the limit above can close any
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=_CONNECTION_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=SHUTDOWN_GRACE_SECONDS + 2,
        )
        super().__init__(uvicorn_config)
        self._interrupted = False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._interrupted = sig == signal.SIGINT  # Ctrl-C skips the grace period, since a user is waiting
        super().handle_exit(sig, frame)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """Load the pinned models, then start accepting connections. A signal cancels the loading."""
        load_task = asyncio.create_task(prepare_service(self.service))
        while not load_task.done() and not self.should_exit:
            await asyncio.wait([load_task], timeout=_POLL_SECONDS)
        if not load_task.done() or load_task.exception():
            self._socket.close()
            await self.service.manager.close()  # aborts the loading thread
            if not load_task.cancel():
                await load_task  # raises its exception
            return
        self._eviction_task = asyncio.create_task(self.service.manager.evict_idle_models())
        await super().startup([self._socket])
        self._socket.listen(_LISTEN_BACKLOG)
        logger.info(f"Listening on {self.url}")

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Drain the connections. After the grace period, close the models, so that clients receive an error."""
        self._eviction_task.cancel()
        drain_task = asyncio.create_task(super().shutdown())
        await asyncio.wait([drain_task], timeout=0 if self._interrupted else SHUTDOWN_GRACE_SECONDS)
        await self.service.manager.close()
        await asyncio.wait([drain_task], timeout=_ERROR_FLUSH_SECONDS if self._interrupted else None)
        logger.info("Stopped")


def run_server(registry: ModelRegistry, config: ServerConfig, *inner_middleware: Middleware) -> None:
    """Serve the models of `registry` until SIGINT or SIGTERM. Raise Error if the address cannot be bound.

    Unlike `Server.run`, this returns without waiting for a thread that is still loading or downloading a model.
    """
    server = Server(registry, config, *inner_middleware)
    # uvicorn raises the signal again after shutdown, and the default handler would then kill the process.
    signal.signal(signal.SIGTERM, server.handle_exit)
    with suppress(KeyboardInterrupt):
        asyncio.new_event_loop().run_until_complete(server.serve())


@contextmanager
def serve_in_background(registry: ModelRegistry, config: ServerConfig) -> Iterator[Server]:
    """Yield a server that is listening, on its own thread. Raise the error of a pinned model that fails to load."""
    server = Server(registry, config)
    outcome: Future[None] = Future()
    thread = start_background_thread(server.run, outcome)
    try:
        while not server.started and thread.is_alive():
            thread.join(_POLL_SECONDS)
        if not server.started:
            outcome.result()
        yield server
    finally:
        server.should_exit = True
        thread.join()


def _bind_socket(host: str, port: int) -> socket.socket:
    """Return a listening socket. This runs before any model is loaded, so that a port in use is reported at once."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (")[0]
        raise Error(f"Cannot listen on {host}:{port}: {reason}. Choose another --port or --host.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # accepted connections inherit it
    return listener
