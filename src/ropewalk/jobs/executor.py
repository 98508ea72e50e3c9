"""Applies a function to a model and each item of a stream, concurrently and in order, here or on a cluster."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from inspect import signature
from itertools import batched, chain
from pathlib import Path
from typing import Any, Protocol

from ropewalk.cluster.connection import Cluster, connect_cluster
from ropewalk.engine.loader import load
from ropewalk.engine.model import Model
from ropewalk.engine.model_runner import MAX_LOGIT_ROWS
from ropewalk.formats.atomic_write import StrPath
from ropewalk.validation import validate_path

_THREAD_COUNT = MAX_LOGIT_ROWS + 16  # a full decode batch, and prompts that are ready to join it
_MAX_PENDING_ITEMS = 16 * MAX_LOGIT_ROWS  # so that one long reply does not drain the batch
_SHARD_SIZE = 32  # items per call to a worker


@dataclass(frozen=True)
class ModelSource:
    """A resolved model and the keywords of `ropewalk.load`."""

    source: StrPath
    load_options: Mapping[str, Any]


def pop_load_options(options: dict[str, Any]) -> dict[str, Any]:
    """Remove the keywords of `ropewalk.load` from `options`, and return them."""
    load_options = {name: options.pop(name) for name in signature(load).parameters if name in options}
    for name in ("lora", "mmproj"):
        if (path := load_options.get(name)) and isinstance(path, str | Path):
            load_options[name] = validate_path(name, path)  # expands "~" here, not on a worker
    return load_options


def derive_row_seed(seed: int, row_index: int) -> int:
    """Return a 63-bit seed. A hash, unlike a sum, gives unrelated streams to the rows of runs with adjacent seeds."""
    return int.from_bytes(hashlib.sha256(f"{seed} {row_index}".encode()).digest()[:8]) >> 1


class Executor(Protocol):
    def __call__[Item, Result](
        self, function: Callable[[Model, Item], Result], items: Iterable[Item], /
    ) -> Iterator[Result]:
        """Yield `function(model, item)` for each item, in order. Only a bounded number of items is read ahead."""


class _LocalExecutor:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._threads = ThreadPoolExecutor(_THREAD_COUNT)

    def __call__[Item, Result](
        self, function: Callable[[Model, Item], Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        futures: deque[Future[Result]] = deque()
        for item in items:
            futures.append(self._threads.submit(function, self._model, item))
            while futures and (futures[0].done() or len(futures) >= _MAX_PENDING_ITEMS):
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._model.close()  # fails the calls in progress


@contextmanager
def open_executor(model: ModelSource, cluster: str | None, workers: int | None) -> Iterator[Executor]:
    """Load `model` in this process or, if `cluster` is an address, in each of `workers` actors."""
    if cluster is None:
        executor = _LocalExecutor(load(model.source, **model.load_options))
        try:
            yield executor
        finally:
            executor.close()
        return
    with connect_cluster(cluster, workers) as connection:
        from ropewalk.cluster.files import SharedFiles
        from ropewalk.cluster.worker_pool import open_worker_pool

        files = SharedFiles([model.source], map(model.load_options.get, ("lora", "mmproj")))
        create_worker = partial(_create_worker, model, files, connection)
        with open_worker_pool(connection, create_worker, concurrency=_THREAD_COUNT // _SHARD_SIZE + 1) as pool:

            def execute_on_cluster(function: Callable[[Model, Any], Any], items: Iterable[Any]) -> Iterator[Any]:
                shards = batched(map(_read_files, items), _SHARD_SIZE)
                return chain.from_iterable(pool.map_items(_execute_shard, shards, function))

            yield execute_on_cluster


def _create_worker(model: ModelSource, files: Any, cluster: Cluster) -> _LocalExecutor:
    options = dict(model.load_options)
    options |= {name: files.fetch_source(options.get(name)) for name in ("lora", "mmproj")}
    options["threads"] = cluster.get_thread_count(options.get("threads"))
    return _LocalExecutor(load(files.fetch_source(model.source), **options))


def _execute_shard(executor: _LocalExecutor, function: Callable[[Model, Any], Any], shard: Iterable[Any]) -> list[Any]:
    return list(executor(function, shard))


def _read_files(value: Any) -> Any:
    """Return `value` with each image path replaced by its bytes, since a worker may not see the driver's files."""
    if isinstance(value, Path):
        return value.read_bytes() if value.is_file() else value  # the worker reports a missing file as the row's error
    if isinstance(value, dict):
        return {key: _read_files(item) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*map(_read_files, value))
    return [_read_files(item) for item in value] if isinstance(value, list) else value
