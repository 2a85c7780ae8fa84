"""Tests cgroup memory limits and CPU quotas, on directory trees that imitate /proc/self and /sys/fs/cgroup."""

import os
from types import SimpleNamespace

import pytest

import moe
from moe.cli import environment
from moe.distributed import host_resources, memory

GB = 10**9
V1_NO_LIMIT = 9223372036854771712


@pytest.fixture
def create_cgroups(tmp_path, monkeypatch):
    """Simulates a host with 64 cores and 100 GB, of which 90 GB are free."""
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=100 * GB, available=90 * GB))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(host_resources, "_PROCESS_DIRECTORY", tmp_path)

    def write_files(membership, files, mount_root="/"):
        mounts = [
            "24 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw",
            f"30 24 0:26 {mount_root} {tmp_path}/v2 rw shared:4 - cgroup2 cgroup2 rw",
            f"31 24 0:27 {mount_root} {tmp_path}/memory rw - cgroup cgroup rw,memory",
            f"32 24 0:28 {mount_root} {tmp_path}/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct",
        ]
        for name, content in (files | {"cgroup": membership, "mountinfo": "\n".join(mounts)}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write_files


def get_total_and_free_gigabytes():
    return memory.get_total_host_memory().size_bytes / GB, memory.get_free_memory().size_bytes / GB


def test_v2_memory_limit_of_ancestor_cgroup_applies(create_cgroups):
    """The job uses 7 of its 8 GB, of which 4 GB are page cache. Its step has a higher limit, and its task none."""
    files = {
        "v2/job/memory.max": 8 * GB,
        "v2/job/memory.current": 7 * GB,
        "v2/job/memory.stat": f"anon {3 * GB}\nactive_file {GB}\ninactive_file {3 * GB}",
        "v2/job/step/memory.max": 16 * GB,
        "v2/job/step/memory.current": GB,
        "v2/job/step/task/memory.max": "max",
        "v2/other_job/memory.max": GB,
    }
    create_cgroups("0::/job/step/task", files)
    assert get_total_and_free_gigabytes() == (8, 5)
    with pytest.raises(moe.InputError, match=r"needs 6\.0 GB of memory, and only 5\.0 GB is free"):
        memory.check_memory(6 * GB, "a model")


def test_v1_memory_limit_of_ancestor_cgroup_applies(create_cgroups):
    files = {
        "memory/memory.limit_in_bytes": V1_NO_LIMIT,
        "memory/job/memory.limit_in_bytes": 8 * GB,
        "memory/job/memory.usage_in_bytes": 7 * GB,
        "memory/job/memory.stat": f"inactive_file 0\ntotal_inactive_file {2 * GB}",
        "memory/job/task/memory.limit_in_bytes": V1_NO_LIMIT,
    }
    create_cgroups("4:memory:/job/task\n1:cpu,cpuacct:/\n0::/", files)
    assert get_total_and_free_gigabytes() == (8, 3)


def test_limits_apply_in_container_that_mounts_only_its_own_cgroup(create_cgroups):
    files = {
        "memory/memory.limit_in_bytes": 2 * GB,
        "cpu,cpuacct/cpu.cfs_quota_us": 300_000,
        "cpu,cpuacct/cpu.cfs_period_us": 100_000,
    }
    create_cgroups("4:memory:/docker/1f\n1:cpu,cpuacct:/docker/1f", files, mount_root="/docker/1f")
    assert get_total_and_free_gigabytes() == (2, 2)
    assert host_resources.get_cpu_count() == 3


@pytest.mark.parametrize(
    ("files", "expected_count"),
    [
        ({"v2/job/cpu.max": "150000 100000", "v2/job/task/cpu.max": "max 100000"}, 2),
        ({"v2/job/cpu.max": "800000 100000", "v2/job/task/cpu.max": "10000 100000"}, 1),
        ({"v2/job/cpu.max": "12800000 100000"}, 64),
        ({"cpu,cpuacct/job/cpu.cfs_quota_us": 200_000, "cpu,cpuacct/job/cpu.cfs_period_us": 50_000}, 4),
        ({"cpu,cpuacct/job/cpu.cfs_quota_us": -1, "cpu,cpuacct/job/cpu.cfs_period_us": 100_000}, 64),
    ],
)
def test_cpu_quota_limits_core_count_and_xla_threads(create_cgroups, monkeypatch, files, expected_count):
    create_cgroups("1:cpu,cpuacct:/job/task\n0::/job/task", files)
    assert host_resources.get_cpu_count() == expected_count
    monkeypatch.setattr(os, "environ", {})
    environment.limit_xla_threads()
    assert int(os.environ.get("PJRT_NPROC", 64)) == expected_count


def test_host_without_cgroups_has_no_limit(create_cgroups):
    assert get_total_and_free_gigabytes() == (100, 90)
    assert host_resources.get_cpu_count() == 64
