"""Searches streamed text for delimiters that may be split across chunks."""

from bisect import bisect_right
from collections.abc import Iterable


def find_partial_marker(text: str, markers: Iterable[str]) -> int:
    """Return the first offset at which the rest of `text` is a proper prefix of a marker, or else `len(text)`."""
    sorted_markers = sorted(markers)  # the strings that extend a prefix sort directly after it
    max_length = max(map(len, sorted_markers), default=0)
    for start in range(max(0, len(text) - max_length + 1), len(text)):
        suffix = text[start:]
        index = bisect_right(sorted_markers, suffix)
        if index < len(sorted_markers) and sorted_markers[index].startswith(suffix):
            return start
    return len(text)


def split_at_marker(text: str, marker: str) -> tuple[str, bool]:
    """Return the part of `text` that certainly precedes `marker`, and whether `marker` follows it."""
    head, found, _ = text.partition(marker)
    return (head, True) if found else (text[: find_partial_marker(text, [marker])], False)
