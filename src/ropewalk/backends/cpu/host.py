"""The cores and memory available to this process, including container (cgroup) limits."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import psutil

_ROOT = Path("/")


def get_usable_core_count(root: Path = _ROOT) -> int:
    """Return the minimum of the physical core count, the affinity mask's size and the cgroup quotas under `root`."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for directory in _find_cgroup_directories(root, "cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # cgroup v2, v1
            with suppress(OSError, ValueError):  # the file is missing, or the quota is "max"
                quota, period = map(int, " ".join((directory / name).read_text() for name in names).split())
                if quota > 0:
                    limits.append(max(1, quota // period))
    return min(limits)


def get_available_memory(root: Path = _ROOT) -> int:
    """Return the bytes that this process can still allocate, given the system and the cgroup limits under `root`."""
    limits = [psutil.virtual_memory().available, get_free_address_space()]
    for directory in _find_cgroup_directories(root, "memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):  # cgroup v2, v1
            with suppress(OSError, ValueError):
                limits.append(int((directory / name).read_text()) - _read_memory_usage(directory))
    return max(0, min(limits))


def get_free_address_space() -> int:
    """Return the bytes that can still be mapped under `ulimit -v` and `ulimit -d`, which count untouched pages too."""
    limits = [sys.maxsize]
    if sys.platform == "linux":  # other systems do not enforce these limits
        import resource

        usage = psutil.Process().memory_info()
        for resource_id, used_bytes in ((resource.RLIMIT_AS, usage.vms), (resource.RLIMIT_DATA, usage.data)):
            if (limit := resource.getrlimit(resource_id)[0]) != resource.RLIM_INFINITY:
                limits.append(max(0, limit - used_bytes))
    return min(limits)


def _read_memory_usage(cgroup_directory: Path) -> int:
    """Return the bytes used by the cgroup's processes, excluding the reclaimable page cache."""
    statistics: dict[str, str] = {}
    with suppress(OSError, ValueError):
        statistics = dict(line.split() for line in (cgroup_directory / "memory.stat").read_text().splitlines())
    names = ("anon", "shmem") if "anon" in statistics else ("total_rss", "total_shmem")  # cgroup v2, v1
    return max(sum(int(statistics.get(name, 0)) for name in names), psutil.Process().memory_info().rss)


def _find_cgroup_directories(root: Path, controller: str) -> list[Path]:
    """Return the directories of this process's cgroup and its ancestors, whose limits all apply."""
    directories: list[Path] = []
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                cgroup = Path(path.lstrip("/"))
                mount_point = root / "sys/fs/cgroup" / controllers
                directories += [mount_point / ancestor for ancestor in (cgroup, *cgroup.parents)]
    return directories
