"""Limits are read from directory trees with the kernel's layout and file formats."""

import os
from functools import partial

import numpy as np
import psutil
import pytest

from densedisp_edge import DdeError, Stereo, cgroups, mrf
from densedisp_edge.cpu import thread_pool

MB = 1 << 20
V1_UNLIMITED = 9223372036854771712
V2_MOUNT = "30 24 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"


def write_tree(root, membership, mounts, files):
    contents = {"proc/self/cgroup": membership, "proc/self/mountinfo": mounts}
    for name, content in (contents | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")
    return root


def write_v2_container(root, limit=500 * MB, cpu_max="150000 100000"):
    statistics = f"anon {100 * MB}\nactive_file {20 * MB}\ninactive_file {30 * MB}"
    files = {"memory.max": limit, "memory.current": 150 * MB, "memory.stat": statistics, "cpu.max": cpu_max}
    return write_tree(root, "0::/", V2_MOUNT, files)


def write_v2_service_in_limited_slice(root):
    files = {
        "robot.slice/memory.max": 500 * MB,
        "robot.slice/memory.current": 100 * MB,
        "robot.slice/cpu.max": "200000 100000",
        "robot.slice/depth.service/memory.max": "max",
        "robot.slice/depth.service/memory.current": 10 * MB,
        "robot.slice/depth.service/cpu.max": "800000 100000",
    }
    return write_tree(root, "0::/robot.slice/depth.service", V2_MOUNT, files)


def write_v1_container(root, limit=500 * MB, quota=75000):
    """Docker mounts the container's own cgroup at the mount point, while /proc/self/cgroup has the host's path."""
    mounts = [
        "41 36 0:35 /docker/abc /sys/fs/cgroup/cpuset ro - cgroup cgroup rw,cpuset",
        "42 36 0:36 /docker/abc /sys/fs/cgroup/memory ro master:9 - cgroup cgroup rw,memory",
        "43 36 0:37 /docker/abc /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct",
        "44 36 0:38 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw",
    ]
    files = {
        "memory/memory.limit_in_bytes": limit,
        "memory/memory.usage_in_bytes": 150 * MB,
        "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {50 * MB}\ntotal_active_file 0",
        "cpu,cpuacct/cpu.cfs_quota_us": quota,
        "cpu,cpuacct/cpu.cfs_period_us": 50000,
    }
    membership = "5:cpuset:/docker/abc\n4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n0::/"
    return write_tree(root, membership, "\n".join(mounts), files)


@pytest.mark.parametrize("write_cgroup", [write_v1_container, write_v2_container, write_v2_service_in_limited_slice])
def test_cgroup_limits_are_read(tmp_path, write_cgroup):
    root = write_cgroup(tmp_path)
    assert cgroups.get_total_memory(root) == 500 * MB
    assert cgroups.get_available_memory(root) == 400 * MB
    assert cgroups.get_cpu_quota(root) == 2


@pytest.mark.parametrize(
    "write_cgroup",
    [
        partial(write_v1_container, limit=V1_UNLIMITED, quota=-1),
        partial(write_v2_container, limit="max", cpu_max="max 100000"),
        lambda root: root,
    ],
    ids=["v1", "v2", "no procfs"],
)
def test_host_values_apply_without_limits(tmp_path, write_cgroup):
    root = write_cgroup(tmp_path)
    assert cgroups.get_total_memory(root) == psutil.virtual_memory().total
    assert cgroups.get_cpu_quota(root) is None


def test_thread_count_respects_cpu_quota(tmp_path, monkeypatch):
    root = write_v2_container(tmp_path, cpu_max="50000 100000")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.setattr(thread_pool, "get_cpu_quota", partial(cgroups.get_cpu_quota, root))
    assert Stereo("fast", backend="cpu").threads == 1


@pytest.fixture
def set_memory_limit(tmp_path, monkeypatch):
    """100 MB of the limit are in use."""
    read_limits = cgroups._read_memory_limits
    monkeypatch.setattr(cgroups, "_read_memory_limits", lambda _: read_limits(tmp_path))
    return partial(write_v2_container, tmp_path)


def test_solver_rejects_grid_above_memory_limit(set_memory_limit):
    set_memory_limit(110 * MB)
    with pytest.raises(DdeError, match="A grid of 200x200 with 64 labels needs"):
        mrf.solve(np.zeros((200, 200, 64), np.float32), 1 - np.eye(64))


def test_stereo_bands_fit_memory_limit(set_memory_limit):
    def count_bands(limit):
        set_memory_limit(limit)
        return len(Stereo(max_disparity=256, backend="cpu").plan((1920, 1080))._bands)

    assert count_bands(8000 * MB) == 1
    assert count_bands(400 * MB) > 1
    with pytest.raises(DdeError, match=r"1920x1080 .* 20 MB are available"):
        count_bands(120 * MB)
