"""Evaluation of arrays. Programs are cached by graph structure, so a rebuilt graph is not compiled again."""

import os
from collections.abc import Callable, Sequence
from functools import lru_cache, wraps
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from ropewalk.backends import Backend, open_backend
from ropewalk.backends.devices import resolve_device
from ropewalk.backends.graph import Node, compute_signature, rewrite_graph, toposort
from ropewalk.concurrency import create_fork_safe_lock
from ropewalk.errors import InputError
from ropewalk.tensor.core import CONSTANT, Array, make_constant, require_static_shape
from ropewalk.tensor.indexing import BOUNDS_CHECK, make_index_error
from ropewalk.tensor.linear_algebra import STORED
from ropewalk.tensor.program import ProgramCache, placeholder
from ropewalk.tensor.trees import collect_arrays, flatten_tree, make_unflattener, tracing, unflatten_tree
from ropewalk.tensor.views import reshape

__all__ = ["compile", "evaluate", "set_device", "set_threads"]

_MAX_CACHED_PROGRAMS = 129  # per cache: the latest program and 128 others
_MAX_CACHED_BYTES = 1 << 30
_thread_count: int | None = None
_device = "cpu"


def set_threads(count: int | None) -> None:
    """Set the thread count of programs compiled afterwards. None selects the usable physical cores.

    Raises InputError if `count` is out of range.
    """
    global _thread_count
    _get_backend(count, _device, os.environ.get("ROPEWALK_CPU"))
    _thread_count = count


def set_device(device: str) -> None:
    """Set the device of programs compiled afterwards: "cpu" (the default), "cuda", "cuda:N" or "auto".

    Raises InputError for another name, and DeviceError if the GPU cannot be used.
    """
    global _device
    _get_backend(_thread_count, resolve_device(device), os.environ.get("ROPEWALK_CPU"))
    _device = resolve_device(device)


@lru_cache(maxsize=8)
def _get_backend(thread_count: int | None, device: str, _instruction_set: str | None) -> Backend:
    return open_backend(thread_count, device=device)


def _get_current_backend() -> Backend:
    return _get_backend(_thread_count, _device, os.environ.get("ROPEWALK_CPU"))


class _Executable:
    """A thread-safe program that raises InputError if a computed index was out of range.

    `unflatten` rebuilds a compiled function's result from the output arrays.
    """

    def __init__(
        self, inputs: Sequence[Array], outputs: Sequence[Array], unflatten: Callable[[list[Array]], Any] = list
    ) -> None:
        require_static_shape("Evaluation", *outputs)
        nodes = toposort(outputs)
        input_set = set(inputs)
        if any(not node.inputs and node.data is None and node not in input_set for node in nodes):
            raise InputError(
                "An array that depends on a placeholder, such as a compiled function's argument, has no value."
            )
        bounds_checks = [cast(Array, node) for node in nodes if node.op is BOUNDS_CHECK]
        self._bounds = [(node.get_param("low"), node.get_param("high")) for node in bounds_checks]
        extrema: list[Array] = []
        for node in bounds_checks:
            indices = reshape(node, -1).astype(np.float64)
            extrema += [indices.min(keepdims=True), indices.max(keepdims=True)]
        self._program = _get_current_backend().compile_graph(inputs, [*outputs, *extrema])
        self._output_count = len(outputs)
        self._lock = create_fork_safe_lock()
        self.unflatten = unflatten

    @property
    def nbytes(self) -> int:
        return self._program.nbytes

    def __call__(self, values: list[NDArray[Any]]) -> list[NDArray[Any]]:
        with self._lock:
            results = self._program.run(values, {})
        assert results is not None
        if not self._bounds:
            return results
        for index, extremum in enumerate(results[self._output_count :]):
            low, high = self._bounds[index // 2]
            if not low <= extremum.item() < high:
                raise make_index_error(int(extremum.item()), high)
        return results[: self._output_count]


def _create_program_cache() -> ProgramCache[_Executable]:
    return ProgramCache(max_count=_MAX_CACHED_PROGRAMS, max_bytes=_MAX_CACHED_BYTES)


_program_cache = _create_program_cache()


def compute_values(outputs: Sequence[Array]) -> list[NDArray[Any]]:
    """Compute `outputs` in one program and return them as NumPy arrays."""
    signature, leaves = compute_signature(outputs)
    constants = [cast(Array, leaf) for leaf in leaves if leaf.op is CONSTANT]

    def build_executable() -> _Executable:
        # Constants become inputs, so that the cached program holds no data.
        inputs: dict[Node, Array] = {node: placeholder(node.shape, node.dtype) for node in constants}
        return _Executable([*inputs.values()], cast(list[Array], rewrite_graph(outputs, inputs.get)))

    if any(leaf.op is STORED for leaf in leaves):  # a cached program would keep the stored weights alive
        executable = build_executable()
    else:
        key: tuple[Any, ...] = (signature, _get_current_backend())
        executable = _program_cache.get_or_build(key, build_executable)
    return executable([node.data for node in constants])


def evaluate(*trees: Any) -> Any:
    """Compute every array in `trees` in one program.

    Returns the same structures with constants in place of the arrays: one tree for one argument, otherwise a tuple.
    """
    arrays = collect_arrays(trees)
    pending = list(dict.fromkeys(node for node in arrays if node.op is not CONSTANT))
    values = dict(zip(pending, map(make_constant, compute_values(pending)), strict=True)) if pending else {}
    results = unflatten_tree(trees, [values.get(node, node) for node in arrays])
    return results[0] if len(trees) == 1 else results


def compile(f: Callable[..., Any]) -> Callable[..., Any]:
    """Return a version of `f` that is traced once per set of shapes, runs as one native call and returns constants.

    Arrays and module parameters among the arguments are program inputs. Any other argument must be hashable, and each
    of its values is traced separately. Values that `f` captures are fixed at trace time.
    """
    cache = _create_program_cache()

    @wraps(f, updated=())
    def run_compiled(*args: Any, **kwargs: Any) -> Any:
        if tracing.active:
            return f(*args, **kwargs)
        arrays: list[Array] = []
        key = flatten_tree((args, kwargs) if kwargs else args, arrays)
        values = [node.data for node in arrays if node.op is CONSTANT]
        if len(values) < len(arrays):
            values = [node.data for node in evaluate(arrays)]

        def build_executable() -> _Executable:
            inputs = [placeholder(node.shape, node.dtype) for node in arrays]
            traced_args, traced_kwargs = unflatten_tree((args, kwargs), inputs)
            with tracing():
                results = f(*traced_args, **traced_kwargs)
            return _Executable(inputs, collect_arrays(results), make_unflattener(results))

        executable = cache.get_or_build(key, build_executable)
        return executable.unflatten([*map(make_constant, executable(values))])

    return run_compiled
