"""The CPU cores and host memory that this process may use. This module does not import JAX.

Containers and Slurm set limits through cgroups, which `os` and `psutil` do not report. The limit of every ancestor
cgroup applies too. The file formats are those of Linux's `Documentation/admin-guide/cgroup-v2.rst` and `cgroup-v1/`.
"""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

_PROCESS_DIRECTORY = Path("/proc/self")


class _MemoryLimit(NamedTuple):
    total_bytes: int
    free_bytes: int


class _MemoryFiles(NamedTuple):
    limit: str
    usage: str
    reclaimable_keys: tuple[str, ...]  # in `memory.stat`: caches that count as usage, and are evicted on demand


_MEMORY_FILES_V1_AND_V2 = (
    _MemoryFiles("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
    _MemoryFiles("memory.max", "memory.current", ("active_file", "inactive_file", "slab_reclaimable")),
)


def _read_lines(path: Path) -> list[str]:
    """Returns the lines of `path`, or none if it is unreadable, as when a controller is disabled or outside Linux."""
    try:
        return os.fsdecode(path.read_bytes()).splitlines()
    except OSError:
        return []


def _read_integers(path: Path) -> list[int]:
    """Returns the non-negative integers in `path`. "max" and -1, which mean no limit, are omitted."""
    return [int(word) for line in _read_lines(path) for word in line.split() if word.isdecimal()]


def _iter_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yields the directories of this process's cgroup and its visible ancestors, for `controller` in v1 and in v2."""
    cgroup_by_filesystem = {}
    for line in _read_lines(_PROCESS_DIRECTORY / "cgroup"):
        _, controllers, cgroup_path = line.split(":", 2)
        if not controllers:
            cgroup_by_filesystem["cgroup2"] = PurePosixPath(cgroup_path)
        elif controller in controllers.split(","):
            cgroup_by_filesystem["cgroup"] = PurePosixPath(cgroup_path)
    for line in _read_lines(_PROCESS_DIRECTORY / "mountinfo"):
        mount_fields, _, filesystem_fields = line.partition(" - ")
        cgroup = cgroup_by_filesystem.get(filesystem_fields.partition(" ")[0])
        if cgroup is None:
            continue
        # A container may mount only a subtree. The v1 mount of another controller has none of the files that are read.
        mount_root, mount_point = mount_fields.split(" ")[3:5]
        for ancestor in (cgroup, *cgroup.parents):
            if ancestor.is_relative_to(mount_root):
                yield Path(mount_point, ancestor.relative_to(mount_root))


def get_cpu_quota() -> int | None:
    """Returns the smallest cgroup CPU quota in cores, rounded up, or None if there is no quota."""
    quotas = []
    for directory in _iter_cgroup_directories("cpu"):
        for file_names in (["cpu.cfs_quota_us", "cpu.cfs_period_us"], ["cpu.max"]):
            match [value for name in file_names for value in _read_integers(directory / name)]:
                case [quota_microseconds, period_microseconds]:
                    quotas.append(math.ceil(quota_microseconds / period_microseconds))
    return min(quotas, default=None)


def get_cpu_count() -> int:
    """Returns the number of cores that this process can keep busy, given its affinity mask and its cgroup quota."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(core_count, get_cpu_quota() or core_count)


def _iter_memory_limits() -> Iterator[_MemoryLimit]:
    """Yields the memory limit of each enclosing cgroup that has one, with the usage of all that cgroup's processes."""
    for directory in _iter_cgroup_directories("memory"):
        for files in _MEMORY_FILES_V1_AND_V2:
            for limit_bytes in _read_integers(directory / files.limit):
                statistics = dict(line.split() for line in _read_lines(directory / "memory.stat"))
                reclaimable_bytes = sum(int(statistics.get(key, 0)) for key in files.reclaimable_keys)
                used_bytes = max(0, sum(_read_integers(directory / files.usage)) - reclaimable_bytes)
                yield _MemoryLimit(limit_bytes, max(0, limit_bytes - used_bytes))


def get_total_host_bytes() -> int:
    """Returns the size of the physical memory, or the smallest cgroup limit if that is less."""
    return min([psutil.virtual_memory().total, *(limit.total_bytes for limit in _iter_memory_limits())])


def get_free_host_bytes() -> int:
    """Returns the bytes that this process can allocate before the host or an enclosing cgroup runs out of memory."""
    return min([psutil.virtual_memory().available, *(limit.free_bytes for limit in _iter_memory_limits())])
