"""What the host allows this process: cores and open files."""

import os
import resource

from ray_ckpt.node import kernel


def cores() -> int:
    """The number of CPUs that this process may use, or fewer under a cgroup's quota."""
    allowed = len(os.sched_getaffinity(0))
    for folder in kernel.cgroups("cpu"):
        for names in (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")):
            words = [word for name in names for word in kernel.read(f"{folder}/{name}").split()]
            if len(words) == 2 and words[0].isdigit():
                allowed = min(allowed, -(-int(words[0]) // int(words[1])))  # rounded up
    return max(allowed, 1)


def cpus_near(bus_id: str) -> set[int]:
    """The allowed CPUs on a PCI device's NUMA node. Empty if unknown."""
    near: set[int] = set()
    listed = kernel.read(f"/sys/bus/pci/devices/{bus_id}/local_cpulist")
    for span in listed.replace(",", " ").split():
        first, _, last = span.partition("-")
        near.update(range(int(first), int(last or first) + 1))
    return near & os.sched_getaffinity(0)


def allow_files(count: int) -> int:
    """Raise RLIMIT_NOFILE, up to the hard limit, for `count` more files. Returns how many fit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    in_use = len(os.listdir("/proc/self/fd")) + 32  # with a reserve for the rest of the program
    if soft < in_use + count:
        soft = min(in_use + count, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return min(count, soft - in_use)
