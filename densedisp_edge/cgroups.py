"""The memory and CPU limits of this process's control group (v1 or v2), as set by Docker, Kubernetes or systemd."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

import psutil

ROOT = Path("/")
# For v2 and v1: the limit file, the usage file, and the prefix of the hierarchical counters in memory.stat.
MEMORY_INTERFACES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))


def _read_lines(path: Path) -> list[str]:
    try:
        return path.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return []


@cache
def _find_cgroup_directories(controller: str, root: Path) -> list[Path]:
    """Return the directories of this process's cgroup and its visible ancestors, whose limits also apply."""
    memberships = [line.split(":", 2) for line in _read_lines(root / "proc/self/cgroup")]
    cgroup_paths = {name: PurePosixPath(path) for _, names, path in memberships for name in names.split(",")}
    directories: list[Path] = []
    for fields in map(str.split, _read_lines(root / "proc/self/mountinfo")):
        mount_root, mount_point, filesystem = fields[3], fields[4], fields[fields.index("-") + 1]
        if filesystem == "cgroup2" or (filesystem == "cgroup" and controller in fields[-1].split(",")):
            cgroup_path = cgroup_paths.get("" if filesystem == "cgroup2" else controller)
            if cgroup_path and cgroup_path.is_relative_to(mount_root):
                relative = cgroup_path.relative_to(mount_root)
                directories += (root / mount_point.lstrip("/") / path for path in (relative, *relative.parents))
    return directories


def _read_memory_limits(root: Path) -> Iterator[tuple[int, int]]:
    """Yield the limit and the usage in bytes for each cgroup with a limit. Reclaimable page cache is not usage."""
    for directory in _find_cgroup_directories("memory", root):
        for limit_file, usage_file, prefix in MEMORY_INTERFACES:
            with suppress(OSError, ValueError):  # the other version's files, or the limit "max"
                limit, usage = (int((directory / name).read_text()) for name in (limit_file, usage_file))
                counters = dict(map(str.split, _read_lines(directory / "memory.stat")))
                page_cache = sum(int(counters.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
                yield limit, usage - page_cache


def get_total_memory(root: Path = ROOT) -> int:
    """Return the bytes of physical memory, or the lowest cgroup limit if that is less."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _read_memory_limits(root))])


def get_available_memory(root: Path = ROOT) -> int:
    """Return the bytes that this process can allocate without swapping or exceeding a cgroup limit."""
    remaining = (max(limit - usage, 0) for limit, usage in _read_memory_limits(root))
    return min([psutil.virtual_memory().available, *remaining])


@cache
def get_cpu_quota(root: Path = ROOT) -> int | None:
    """Return the lowest CFS bandwidth quota in cores, rounded up, or None if there is none."""
    quotas = []
    for directory in _find_cgroup_directories("cpu", root):
        names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"  # the first in v2, the others in v1
        fields = [field for name in names for line in _read_lines(directory / name) for field in line.split()]
        if fields and fields[0] not in ("max", "-1"):
            quotas.append(math.ceil(int(fields[0]) / int(fields[1])))
    return min(quotas, default=None)
