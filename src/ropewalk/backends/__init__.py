"""Back ends compile graphs into programs and own the memory that those programs use."""

from ropewalk.backends.devices import open_backend, with_cpu_fallback
from ropewalk.backends.interface import Backend

__all__ = ["Backend", "get_free_address_space", "open_backend", "with_cpu_fallback"]


def get_free_address_space() -> int:
    """Return the bytes that the process can still reserve. It is finite only under a limit such as `ulimit -v`."""
    from ropewalk.backends.cpu import host

    return host.get_free_address_space()
