"""Errors and warnings that name a location in the data, such as "chats.jsonl, line 3"."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from ropewalk.errors import InputError

_MAX_MESSAGE_COUNT = 100  # a message may name a key, and each record may have other keys


class UnusableRecordError(InputError):
    """A well-formed record that has nothing to train on, so it is skipped. The message is that of the warning."""


class DataWarnings:
    """Counts the records, and collects warnings about skipped or ignored data, grouped by message."""

    def __init__(self) -> None:
        self.record_count = 0
        self.skipped_count = 0  # records that should have been usable
        self.excluded_count = 0  # records that the data itself marks as not for training
        self._counts: Counter[str] = Counter()
        self._first_locations: dict[str, str] = {}

    def add(self, message: str, location: str) -> None:
        if message not in self._counts and len(self._counts) >= _MAX_MESSAGE_COUNT:
            message = "Ignored other data"
        self._counts[message] += 1
        self._first_locations.setdefault(message, location)

    def add_skipped(self, message: str, location: str) -> None:
        self.skipped_count += 1
        self.add(message, location)

    def add_excluded(self, message: str, location: str) -> None:
        self.excluded_count += 1
        self.add(message, location)

    def format_lines(self) -> list[str]:
        """Return one line per message, with its record count and first location."""
        counts = {message: "1 record, at" if n == 1 else f"{n:,} records, from" for message, n in self._counts.items()}
        return [f"{message}: {counts[message]} {location}." for message, location in self._first_locations.items()]


@contextmanager
def annotate_errors(location: str) -> Iterator[None]:
    """Prefix `location` to the message of an `InputError` raised in the block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{location}: {error}") from None
