"""Maps exceptions to HTTP statuses, and removes the server's file paths from their messages."""

from __future__ import annotations

import logging
import re
import traceback
from collections.abc import Iterable

from starlette.exceptions import HTTPException

from ropewalk import errors
from ropewalk.formats.stores.hub import HubUnreachableError

CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"

_ERROR_STATUSES = (  # (exception type, HTTP status, OpenAI error code); the first match applies
    (HubUnreachableError, 503, None),
    (errors.ModelNotFoundError, 404, "model_not_found"),
    (errors.ContextLengthError, 400, CONTEXT_LENGTH_EXCEEDED),
    (errors.InputError, 400, None),
    (errors.ModelFileError, 400, "model_not_supported"),
    (errors.OutOfMemoryError, 503, "out_of_memory"),
    (errors.Error, 503, None),
)
# The directories of an absolute path, or of one whose start `truncate_message` elided. They may contain single spaces.
_DIRECTORY_PATTERN = re.compile(
    r"""(?:(?<![^\s'"(\[=])(?:[A-Za-z]:|~|\.\.?)?[/\\]{1,2}|…[/\\]?)(?:[^\s/\\:'"]+(?: [^\s/\\:'"]+){0,3}[/\\]{1,2})+"""
)

logger = logging.getLogger("ropewalk.server")


class APIError(Exception):
    """An error with an HTTP `status`. `code` and `param` are the fields of OpenAI's error object."""

    # Set for a prompt that truncation would make fit. Each API adds the wording that its clients recognize.
    context_error: errors.ContextLengthError | None = None

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        self.status = status
        self.message = errors.truncate_message(message)
        self.code = code
        self.param = param

    @staticmethod
    def from_exception(error: Exception, private_directories: Iterable[str] = ()) -> APIError:
        """Convert `error`, without `private_directories`. An unexpected exception is logged, and gets status 500."""
        if isinstance(error, APIError):
            return error
        if isinstance(error, HTTPException):
            return APIError(error.status_code, f"{error.detail}.")
        for error_type, status, code in _ERROR_STATUSES:
            if isinstance(error, error_type):
                api_error = APIError(status, _remove_directories(error, private_directories), code)
                api_error.context_error = error if isinstance(error, errors.ContextLengthError) else None
                return api_error
        stack_trace = "".join(traceback.format_tb(error.__traceback__))  # omits the message, which may quote a prompt
        logger.error(f"{type(error).__name__} at\n{stack_trace.rstrip()}")
        return APIError(500, f"{type(error).__name__}. This is a bug in ropewalk; the server's log has the traceback.")


def _remove_directories(error: Exception, private_directories: Iterable[str]) -> str:
    """Return the message of `error`, with each of the server's paths reduced to its file name."""
    message = str(error)
    for directory in sorted(private_directories, key=len, reverse=True):
        message = re.sub(rf"(?<![\w/\\]){re.escape(directory)}[/\\]", "", message)
    # An InputError quotes the client's own text, and names no file other than the model's.
    return message if isinstance(error, errors.InputError) else _DIRECTORY_PATTERN.sub("", message)
