"""Starts or joins a Ray cluster."""

import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from ropewalk.backends.cpu.host import get_usable_core_count
from ropewalk.errors import Error, InputError
from ropewalk.integer_math import ceil_div
from ropewalk.validation import validate_integer

_OBJECT_STORE_BYTES = 512 << 20  # of a local cluster; Ray's default is 30% of the memory


@dataclass(frozen=True)
class Cluster:
    """A connected cluster, and how many workers to start on it."""

    worker_count: int
    workers_per_node: int

    def get_thread_count(self, requested: int | None) -> int:
        """On a worker, return `requested`, or else its share of the node's cores."""
        return requested or max(1, get_usable_core_count() // self.workers_per_node)


def validate_cluster_options(cluster: str | None, workers: int | None) -> None:
    """Raise InputError for invalid values, and Error if Ray is needed but not installed."""
    if workers is not None:
        validate_integer("workers", workers, maximum=4096)
        if cluster is None:
            raise InputError("workers (--workers) needs cluster (--cluster), such as 'local'.")
    if cluster is not None and (not isinstance(cluster, str) or not cluster or "://" in cluster):
        raise InputError(f"cluster must be 'local', 'auto' or the HOST:PORT of a Ray head node, not {cluster!r}.")
    if cluster is not None and find_spec("ray") is None:
        raise Error('A cluster needs Ray. In ropewalk\'s directory, run: pip install ".[ray]"')


@contextmanager
def connect_cluster(address: str, worker_count: int | None) -> Iterator[Cluster]:
    """Join the cluster at `address`, or start a private one for "local". The default is one worker per node.

    Ray's errors inside the block are raised as Error, and a ropewalk error from a worker as itself.
    """
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    options: dict[str, Any] = {}
    if address == "local":
        # Other users of this machine can reach loopback, and a Ray job runs arbitrary code. Ray reads these at import.
        os.environ.setdefault("RAY_AUTH_MODE", "token")
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
        os.environ.setdefault("RAY_worker_niceness", "0")  # else any other program starves the workers
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on every system, this binds Ray to loopback
        options = {
            "_node_ip_address": "127.0.0.1",
            "include_dashboard": False,
            "object_store_memory": _OBJECT_STORE_BYTES,
        }
    import ray

    owns_connection = not ray.is_initialized()
    try:
        if owns_connection:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
        node_count = sum(node["Alive"] for node in ray.nodes())
        worker_count = worker_count or node_count
        yield Cluster(worker_count, workers_per_node=ceil_div(worker_count, node_count))
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    except (ray.exceptions.RayError, ConnectionError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise Error(f"The Ray cluster {address!r} failed: {reason}") from error
    finally:
        if owns_connection:
            ray.shutdown()
