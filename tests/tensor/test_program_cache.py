"""Eviction and lookup in `ProgramCache`."""

import weakref
from dataclasses import dataclass

import numpy as np
import pytest

from ropewalk import tensor as T
from ropewalk.backends import open_backend


@dataclass
class FakeProgram:
    nbytes: int = 1


def record_misses(cache, keys, nbytes=1):
    """Look up each of `keys`, and return those that had to be built."""
    misses = []
    for key in keys:
        cache.get_or_build(key, lambda key=key: misses.append(key) or FakeProgram(nbytes))
    return "".join(misses)


def test_program_cache_evicts_least_recently_used():
    assert record_misses(T.ProgramCache(max_count=2), "abacab") == "abcb"


def test_program_cache_byte_limit_excludes_newest_program():
    assert record_misses(T.ProgramCache(max_bytes=10), "aaba", nbytes=11) == "aba"
    assert record_misses(T.ProgramCache(max_bytes=10), "abcabcda", nbytes=5) == "abcda"


def test_program_cache_frees_evicted_program_before_building():
    cache = T.ProgramCache(max_count=1)
    old_program = weakref.ref(cache.get_or_build("a", FakeProgram))

    def build_program():
        assert old_program() is None
        assert cache.latest is None
        return FakeProgram()

    assert cache.get_or_build("b", build_program) is cache.latest


def test_program_cache_propagates_build_error_and_stays_usable():
    cache = T.ProgramCache()
    with pytest.raises(TypeError):
        cache.get_or_build("a", lambda: FakeProgram(1, 2))
    assert record_misses(cache, "aa") == "a"


def test_program_from_function_takes_inputs_of_given_specs():
    values = [np.ones((2, 3), np.float32), np.arange(3, dtype=np.float32)]
    program = T.Program.from_function(open_backend(1), lambda a, b: [a + b], T.get_input_specs(values))
    assert program(*values)[0].tolist() == [[1, 2, 3]] * 2
