"""Caches functions of clients' schemas and patterns. These vary in size, so the limit is on characters, not entries."""

from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, cast

from cachetools import LRUCache

from ropewalk import concurrency

MAX_CACHED_CHARACTERS = 8 << 20  # for each function; 100 tools take about 150,000
_ENTRY_OVERHEAD = 512


def memoize_by_size[Function: Callable[..., Any]](function: Function) -> Function:
    """Return `function`, which takes hashable positional arguments, with an LRU cache of bounded size."""
    entries: LRUCache[Hashable, tuple[Any, int]] = LRUCache(MAX_CACHED_CHARACTERS, getsizeof=lambda entry: entry[1])
    lock = concurrency.create_fork_safe_lock()

    @wraps(function)
    def call_function(*arguments: Hashable) -> Any:
        with lock:
            entry = entries.get(arguments)
        if entry is None:
            result = function(*arguments)
            entry = result, len(repr((arguments, result))) + _ENTRY_OVERHEAD
            if entry[1] <= MAX_CACHED_CHARACTERS:
                with lock:
                    entries[arguments] = entry
        return entry[0]

    return cast(Function, call_function)
