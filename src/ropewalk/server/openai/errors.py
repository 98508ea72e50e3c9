"""The error format of the OpenAI API."""

from ropewalk.server.errors import APIError
from ropewalk.server.serialization import JsonObject

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def format_error(error: APIError) -> JsonObject:
    """Return the body for `error`."""
    message = error.message
    if error.context_error and (context_length := error.context_error.context_length):
        # Clients recognize this sentence, and then shorten the conversation.
        message = f"This model's maximum context length is {context_length} tokens. {message}"
    error_type = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    return {"error": {"message": message, "type": error_type, "param": error.param, "code": error.code}}
