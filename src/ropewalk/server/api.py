"""What an API package declares, so that the shared middleware needs no knowledge of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fastapi import APIRouter
from starlette.datastructures import Headers
from starlette.responses import Response

from ropewalk.server.errors import APIError
from ropewalk.server.serialization import JsonObject, build_json_response

_HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "5"}}


@dataclass(frozen=True)
class API:
    """An HTTP API: its routes, its error format and its authentication header."""

    routers: Sequence[APIRouter]
    matches_request: Callable[[str, Headers], bool]  # (path, headers); it also claims unknown routes
    format_error: Callable[[APIError], JsonObject]
    key_header: str | None = None  # carries the API key, as an alternative to `Authorization: Bearer`

    def build_error_response(self, error: APIError) -> Response:
        """Return the HTTP response for `error`."""
        return build_json_response(self.format_error(error), error.status, _HEADERS_BY_STATUS.get(error.status))
