"""The state of one HTTP request: the resources that it holds, and its data for the access log and the metrics."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from starlette.responses import Response
from starlette.types import Scope

from ropewalk.engine.outputs import Usage
from ropewalk.server.api import API
from ropewalk.server.errors import APIError

if TYPE_CHECKING:
    from ropewalk.server.service import InferenceService

STATUS_CLIENT_DISCONNECTED = 499  # nginx's convention
AFFINITY_SCOPE_KEY = "ropewalk.affinity_key"  # in a replica, the 16 hexadecimal digits that routed the request
CONTEXT_SCOPE_KEY = "ropewalk.request_context"


@dataclass
class RequestContext:
    """Lives from a request's first byte to its last. Times are from `time.perf_counter`."""

    api: API
    service: InferenceService
    # Releases the concurrency slot, the model and the engine requests when the request ends.
    exit_stack: AsyncExitStack = field(default_factory=AsyncExitStack)
    arrival_time: float = field(default_factory=time.perf_counter)
    ready_time: float | None = None  # when the slot and the model had been acquired
    first_token_time: float | None = None
    load_seconds: float = 0.0
    model_name: str | None = None
    usage: Usage = field(default_factory=lambda: Usage(prompt_tokens=0, completion_tokens=0))
    ignored_fields: list[str] = field(default_factory=list)  # request fields that have no effect on this server
    status: int = STATUS_CLIENT_DISCONNECTED
    private_directories: Sequence[str] = ()  # of the model's files; they are removed from error messages
    is_trusted_origin: bool = True  # False for a page on another loopback port, which --allow-origin does not name

    def record_error(self, error: Exception) -> APIError:
        """Convert `error` and record its status.

        Once a stream has started, the HTTP status has been sent: only the last event and the log can report an error.
        """
        api_error = APIError.from_exception(error, self.private_directories)
        self.status = api_error.status
        return api_error

    def build_error_response(self, error: Exception) -> Response:
        """Return the response for `error`, in the format of the API that was called."""
        return self.api.build_error_response(self.record_error(error))


def get_request_context(scope: Scope) -> RequestContext:
    """Return the context that `RequestContextMiddleware` stored in `scope`."""
    return scope[CONTEXT_SCOPE_KEY]
