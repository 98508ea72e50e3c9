"""Actors that each hold one worker object, such as a loaded model."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import ray

from ropewalk.cluster.connection import Cluster

_MAX_RESTARTS = 3  # of one actor; a model that exhausts a node's memory would otherwise restart for ever
_MAX_BUFFERED_CALLS = 8  # per actor: results that wait for an earlier, slower call


class _WorkerActor:
    def __init__(self) -> None:
        self._worker: Any = None
        self._lock = threading.Lock()

    def call_worker(self, create_worker: Callable[[], Any], function: Callable[..., Any], *arguments: Any) -> Any:
        with self._lock:  # created here, not in the constructor, so that a load error reaches the caller as itself
            self._worker = self._worker or create_worker()
        return function(self._worker, *arguments)


class WorkerPool:
    """Calls functions on the workers. Ray restarts a worker that dies, and repeats its calls, so they must be pure."""

    def __init__(self, cluster: Cluster, create_worker: Callable[[], Any], concurrency: int) -> None:
        # No CPU is reserved, so that a lost node's worker can restart beside another.
        actor_class = ray.remote(_WorkerActor).options(
            num_cpus=0,
            scheduling_strategy="SPREAD",
            max_concurrency=concurrency,
            max_restarts=_MAX_RESTARTS,
            max_task_retries=_MAX_RESTARTS,
        )
        self.actors: list[Any] = [actor_class.remote() for _ in range(cluster.worker_count)]
        self._create_worker = ray.put(create_worker)
        self._concurrency = concurrency

    def wait_until_ready(self) -> None:
        """Create every worker now, so that a load error is raised before any work starts."""
        ray.get([actor.call_worker.remote(self._create_worker, bool) for actor in self.actors])

    def map_items[Item, Result](
        self, function: Callable[..., Result], items: Iterable[Item], *shared_arguments: Any
    ) -> Iterator[Result]:
        """Yield `function(worker, *shared_arguments, item)` for each item, in order. Items are read lazily."""
        shared_references = [ray.put(argument) for argument in shared_arguments]  # sent once to each node
        free_slots = deque(self.actors * self._concurrency)
        running: dict[Any, Any] = {}  # the actor of each unfinished call
        references: deque[Any] = deque()
        for item in items:
            while not free_slots or len(references) >= _MAX_BUFFERED_CALLS * len(self.actors):
                if references[0] not in running:
                    yield ray.get(references.popleft())
                else:
                    (finished,), _ = ray.wait([*running])
                    free_slots.append(running.pop(finished))
            actor = free_slots.popleft()
            references.append(actor.call_worker.remote(self._create_worker, function, *shared_references, item))
            running[references[-1]] = actor
        while references:
            yield ray.get(references.popleft())


@contextmanager
def open_worker_pool(cluster: Cluster, create_worker: Callable[[], Any], concurrency: int = 1) -> Iterator[WorkerPool]:
    """Yield a pool whose workers are each made by `create_worker`, and run up to `concurrency` calls at once."""
    pool = WorkerPool(cluster, create_worker, concurrency)
    try:
        pool.wait_until_ready()
        yield pool
    finally:
        for actor in pool.actors:
            ray.kill(actor)
