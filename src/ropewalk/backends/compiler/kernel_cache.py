"""The on-disk cache of compiled kernels. Processes share it without locks; any failure only causes a recompilation."""

import hashlib
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm

from ropewalk.formats.cache_directory import get_cache_directory

_MAX_VERSIONS = 4  # so that a few installations can share the cache
_MAX_KERNELS = 4096  # per version; a model needs about twenty
_VERSION_DIGITS = 16
_CHECKSUM_BYTES = 32


def compute_digest(data: bytes) -> bytes:
    """Return the SHA-256 digest of `data`."""
    return hashlib.sha256(data).digest()


def get_kernel_path(version: bytes, name: str) -> Path:
    """Return the cache file of kernel `name`. `version` is a digest of every input of the code that `name` omits."""
    return get_cache_directory() / "kernels" / version.hex()[:_VERSION_DIGITS] / name


def read_kernel(path: Path) -> bytes | None:
    """Return the object code at `path`, or None if it is missing or corrupt. LLVM crashes on a corrupt object.

    A file holds the checksum of its name and code, followed by the code.
    """
    with suppress(OSError):
        contents = path.read_bytes()
        code = contents[_CHECKSUM_BYTES:]
        if contents[:_CHECKSUM_BYTES] == _compute_checksum(path, code):
            with suppress(OSError):
                os.utime(path.parent)  # marks the version as recently used
            return code
    return None


def write_kernel(path: Path, code: bytes) -> None:
    """Write `code` to `path` atomically, evicting old entries first. I/O errors are ignored."""
    with suppress(OSError):  # another process may be removing the same files
        _evict_entries(path.parent)
    temporary_path = path.with_suffix(f".{os.urandom(4).hex()}")
    with suppress(OSError):
        try:
            temporary_path.write_bytes(_compute_checksum(path, code) + code)
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


def _compute_checksum(path: Path, code: bytes) -> bytes:
    return compute_digest(path.name.encode() + code)


def _evict_entries(version_directory: Path) -> None:
    """Create `version_directory` if needed, and enforce _MAX_VERSIONS and _MAX_KERNELS."""
    if not version_directory.exists():
        version_directory.mkdir(parents=True, exist_ok=True)
        # The pattern excludes anything that the user has put there.
        other_versions = set(version_directory.parent.glob("[0-9a-f]" * _VERSION_DIGITS)) - {version_directory}
        for stale_path in _sort_by_mtime(other_versions)[: 1 - _MAX_VERSIONS]:
            shutil.rmtree(stale_path, ignore_errors=True)
    names = os.listdir(version_directory)
    if len(names) >= _MAX_KERNELS:
        for stale_path in _sort_by_mtime(version_directory / name for name in names)[: len(names) // 2]:
            stale_path.unlink()


def _sort_by_mtime(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=os.path.getmtime)


@cache
def compute_cache_version() -> bytes:
    """Digest the LLVM version and every source file of the package, so that no edit or move leaves a stale kernel."""
    package = Path(__file__).parents[2]
    sources = b"".join(path.read_bytes() for path in sorted(package.rglob("*.py")))
    return compute_digest(bytes(llvm.llvm_version_info) + sources)
