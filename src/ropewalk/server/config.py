"""Server configuration: listening address, access control and concurrency limits."""

import ipaddress
from dataclasses import dataclass

MAX_BODY_BYTES = 64 << 20


@dataclass(frozen=True)
class ServerConfig:
    """The options of `ropewalk serve` that do not concern model loading."""

    host: str = "127.0.0.1"
    port: int = 11434
    api_key: str | None = None
    allowed_hosts: tuple[str, ...] = ()
    allowed_origins: tuple[str, ...] = ()
    parallel: int = 64  # maximum running requests; one engine step advances at most this many
    queue: int = 256  # maximum requests waiting for a slot
    keep_alive: float = 300  # idle seconds before a model that was loaded on demand is unloaded
    truncate_embeddings: bool = False  # the default for embedding routes whose API does not truncate


def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback address or "localhost"."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
