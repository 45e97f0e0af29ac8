import os

import pytest

from ray_ckpt.node import kernel, limits

MOUNTS = """\
30 24 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw
31 24 0:27 / /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct
"""


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"/proc/self/cgroup": "0::/a/b", "/sys/fs/cgroup/a/cpu.max": "250000 100000"}, 3),
        ({"/proc/self/cgroup": "0::/", "/sys/fs/cgroup/cpu.max": "max 100000"}, 16),
        (
            {
                "/proc/self/cgroup": "3:memory:/x\n2:cpu,cpuacct:/x",
                "/sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "200000",
                "/sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            2,
        ),
    ],
)
def test_cores_follow_the_cgroups_quota(monkeypatch, files, expected):
    files = {"/proc/self/mountinfo": MOUNTS, **files}
    monkeypatch.setattr(kernel, "read", lambda path: files.get(path, ""))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    assert limits.cores() == expected


def test_cpus_near_a_gpu_are_those_of_its_node_that_we_may_use(monkeypatch):
    monkeypatch.setattr(kernel, "read", lambda path: "0-2,8,20-23\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(1, 16)))
    assert limits.cpus_near("0000:3b:00.0") == {1, 2, 8}
