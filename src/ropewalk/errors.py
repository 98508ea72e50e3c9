"""The exceptions that user input or a file can cause."""

MAX_MESSAGE_LENGTH = 600
_ESCAPES = {code: ascii(chr(code))[1:-1] for code in (*range(0x20), *range(0x7F, 0xA0), *range(0xD800, 0xE000))}


def truncate_message(message: str) -> str:
    """Limit `message` to MAX_MESSAGE_LENGTH characters by eliding its middle, which is part of a quoted value."""
    half = MAX_MESSAGE_LENGTH // 2
    return message if len(message) <= MAX_MESSAGE_LENGTH else f"{message[: half - 1]}…{message[-half:]}"


class Error(Exception):
    """The base class of ropewalk's errors. The message is one short line that can be shown to the user unchanged."""

    def __str__(self) -> str:
        return truncate_message(super().__str__().translate(_ESCAPES))  # it may quote an untrusted file


class ModelNotFoundError(Error):
    """No file, directory or hub repository has this name, or it is unreachable."""


class ModelFileError(Error):
    """A model's files are corrupt, inconsistent or of an unsupported type."""


class InputError(Error, ValueError):
    """A prompt, a message, an option or an array is invalid."""


class ContextLengthError(InputError):
    """A prompt exceeds the context length. The sizes are in tokens, and None if they are not known."""

    token_count: int | None = None
    context_length: int | None = None


class OutOfMemoryError(Error):
    """The operation needs more memory than is available."""


class NonFiniteError(Error):
    """Logits, an embedding, a loss or a gradient contain infinity or NaN."""


class DeviceError(Error):
    """A GPU or its driver failed."""


class DeviceUnavailableError(DeviceError):
    """A GPU cannot be used, or cannot run this model. `is_absent` is true if there is no driver or no such GPU."""

    def __init__(self, message: str, is_absent: bool = False) -> None:
        super().__init__(message)
        self.is_absent = is_absent
