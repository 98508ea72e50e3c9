"""Closes connections that send no complete request, so that they cannot exhaust the file descriptors."""

import asyncio
import sys
import time
from contextlib import suppress
from typing import Any, cast

from uvicorn.protocols.http.h11_impl import H11Protocol

_HEADER_TIMEOUT_SECONDS = 15
_MAX_CONNECTIONS = 500 if sys.platform == "win32" else 4096  # `select` on Windows handles 512 sockets
_RESERVED_DESCRIPTORS = 128  # for model files, the kernel cache and downloads


def reserve_descriptors() -> int:
    """Raise the soft limit on file descriptors as far as needed and allowed. Return the maximum connection count."""
    if sys.platform == "win32":
        return _MAX_CONNECTIONS
    import resource

    required_count = _MAX_CONNECTIONS + _RESERVED_DESCRIPTORS
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft_limit, hard_limit = (required_count if limit == resource.RLIM_INFINITY else limit for limit in limits)
    if soft_limit < (new_limit := min(required_count, hard_limit)):
        with suppress(ValueError, OSError):  # macOS has a lower limit than the one that it reports
            resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, limits[1]))
            soft_limit = new_limit
    return min(_MAX_CONNECTIONS, soft_limit - min(_RESERVED_DESCRIPTORS, soft_limit // 2))


class BoundedProtocol(H11Protocol):
    """Adds a timeout for request headers. Beyond `max_connections`, closes the one whose input is oldest."""

    max_connections = _MAX_CONNECTIONS

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._header_timer: asyncio.TimerHandle | None = None
        self._last_input_time = time.monotonic()

    @property
    def _has_open_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._update_header_timer()
        if len(self.connections) > self.max_connections:
            connections = cast(set[BoundedProtocol], self.connections)
            waiting = [other for other in connections if not other._has_open_request or other.cycle.more_body]
            oldest = min(waiting, key=lambda other: other._last_input_time)
            connections.discard(oldest)
            oldest.transport.abort()

    def data_received(self, data: bytes) -> None:
        self._last_input_time = time.monotonic()
        super().data_received(data)
        self._update_header_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._cancel_header_timer()

    def _update_header_timer(self) -> None:
        """Further bytes of an incomplete header do not restart the timer."""
        if self._has_open_request:
            self._cancel_header_timer()
        elif not self._header_timer:
            self._header_timer = self.loop.call_later(_HEADER_TIMEOUT_SECONDS, self.transport.close)

    def _cancel_header_timer(self) -> None:
        if self._header_timer:
            self._header_timer.cancel()
            self._header_timer = None
