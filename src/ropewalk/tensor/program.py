"""Programs, which are graphs compiled once and run on new inputs, and the cache that holds them."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from cachetools import LRUCache
from cachetools.keys import hashkey
from numpy.typing import DTypeLike, NDArray

from ropewalk.backends.graph import Shape, SymbolicDim
from ropewalk.backends.interface import Backend, Buffer
from ropewalk.concurrency import create_fork_safe_lock
from ropewalk.errors import InputError
from ropewalk.tensor.core import Array, Op, format_type, normalize_dtype, normalize_shape

__all__ = ["Program", "ProgramCache", "get_input_specs", "placeholder"]

type InputSpecs = tuple[tuple[Shape, np.dtype], ...]

_PLACEHOLDER = Op("placeholder")


def placeholder(shape: Shape, dtype: DTypeLike = np.float32) -> Array:
    """Return a program input. The first entry of `shape` may be a `SymbolicDim`."""
    return _PLACEHOLDER.make_node([], normalize_shape(shape), normalize_dtype(dtype))


def get_input_specs(values: Iterable[Buffer]) -> InputSpecs:
    """Return the shape and dtype of each array, as a hashable value for `Program.from_function` and cache keys."""
    return tuple((value.shape, value.dtype) for value in values)


class Program:
    """The graph from the placeholders `inputs` to `outputs`, compiled by `backend`.

    Programs created with `share_workspace=True` use the same working memory, so they must not run concurrently.
    """

    def __init__(
        self, backend: Backend, inputs: Sequence[Array], outputs: Sequence[Array], share_workspace: bool = False
    ) -> None:
        self._inputs = inputs
        self.compiled = backend.compile_graph(inputs, outputs, share_workspace)

    @classmethod
    def from_function(
        cls,
        backend: Backend,
        function: Callable[..., Sequence[Array]],
        input_specs: InputSpecs,
        share_workspace: bool = False,
    ) -> Program:
        """Trace `function` on one placeholder per entry of `input_specs`, and compile the arrays that it returns."""
        inputs = [placeholder(shape, dtype) for shape, dtype in input_specs]
        return cls(backend, inputs, function(*inputs), share_workspace)

    @property
    def nbytes(self) -> int:
        """The size of the program's working memory."""
        return self.compiled.nbytes

    def __call__(self, *values: NDArray[Any]) -> list[NDArray[Any]] | None:
        """Run on one array per input. Return the outputs, or None if the run was cancelled.

        Outputs with a symbolic dimension are valid only until the next call. Raises InputError if the shape or dtype
        of a value does not match its placeholder.
        """
        return self.compiled.run(*self._validate_inputs(values))

    def run_on_device(self, *values: Buffer) -> Sequence[Buffer] | None:
        """Like a call, but inputs may be in the device's memory, and the outputs stay there. Shapes must be static."""
        if get_input_specs(values) != get_input_specs(self._inputs):
            raise InputError(f"Inputs of {get_input_specs(values)} do not fit {get_input_specs(self._inputs)}.")
        return self.compiled.run_on_device(values)

    def run_in_stages(self, *values: NDArray[Any]) -> Iterator[list[NDArray[Any]]]:
        """Run incrementally: yield [] after each stage, and finally the outputs unless the run was cancelled."""
        return self.compiled.run_in_stages(*self._validate_inputs(values))

    def _validate_inputs(self, values: Sequence[NDArray[Any]]) -> tuple[list[NDArray[Any]], dict[SymbolicDim, int]]:
        """Return C-contiguous inputs and the sizes of the symbolic dimensions. Native code checks no bounds."""
        dim_sizes: dict[SymbolicDim, int] = {}
        for expected, value in zip(self._inputs, values, strict=True):
            shape = expected.shape
            if shape and isinstance(shape[0], SymbolicDim) and value.ndim and len(value) <= shape[0].max_size:
                shape = (dim_sizes.setdefault(shape[0], len(value)), *shape[1:])
            if value.shape != shape or value.dtype != expected.dtype:
                raise InputError(
                    f"An input of {value.dtype}{list(value.shape)} does not fit the placeholder "
                    f"{format_type(expected)}."
                )
        return [np.asarray(value, order="C") for value in values], dim_sizes


class _SupportsNbytes(Protocol):
    @property
    def nbytes(self) -> int: ...


class ProgramCache[Entry: _SupportsNbytes]:
    """A thread-safe LRU cache of programs.

    It holds up to `max_count` programs. `max_bytes` bounds the working memory of all but the one built last.
    Eviction precedes each build, so with `max_count=1` the cache never keeps two programs alive.
    """

    def __init__(self, max_count: float = math.inf, max_bytes: float = math.inf) -> None:
        self.max_count = max_count
        self.max_bytes = max_bytes
        # The limits are applied by `_evict_entries`, since LRUCache rejects an entry that exceeds its `maxsize`.
        self._entries: LRUCache[Hashable, Entry] = LRUCache(math.inf, getsizeof=lambda entry: entry.nbytes)
        self._latest: tuple[Hashable, Entry] | None = None
        self._lock = create_fork_safe_lock()

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def latest(self) -> Entry | None:
        """The most recently used program; None before the first one and during a build. Reading it never blocks."""
        latest = self._latest
        return None if latest is None else latest[1]

    def get_or_build(self, key: Hashable, build: Callable[[], Entry]) -> Entry:
        """Return the program for `key`, calling `build` on a cache miss. Raises InputError if `key` is unhashable."""
        latest = self._latest
        if latest is not None and latest[0] == key:  # comparing a graph signature is faster than hashing it
            return latest[1]
        del latest  # a local reference would keep an evicted program alive during the build
        hashed_key = hashkey(key)  # memoizes its hash
        with self._lock:
            try:
                entry = self._entries.get(hashed_key)
            except TypeError as error:
                raise InputError(
                    f"The arguments of a compiled function must be arrays, modules and hashable values: {error}."
                ) from error
            if entry is None:
                self._latest = None
                self._evict_entries()
                entry = build()
                self._entries[hashed_key] = entry
            self._latest = key, entry
            return entry

    def _evict_entries(self) -> None:
        while self._entries and (len(self._entries) >= self.max_count or self._entries.currsize > self.max_bytes):
            self._entries.popitem()
