"""What the host allows this process: cores and open files."""

import os
import resource


def cores() -> int:
    """The CPUs that it may run on, or fewer under a cgroup's quota."""
    allowed = len(os.sched_getaffinity(0))
    for line in _read("/proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        parts = [part for part in group.split("/") if part]
        for depth in range(len(parts) + 1):
            folder = os.path.join("/sys/fs/cgroup", controllers, *parts[:depth])
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            words = [word for name in names for word in _read(f"{folder}/{name}").split()]
            if len(words) == 2 and words[0].isdigit():
                allowed = min(allowed, -(-int(words[0]) // int(words[1])))
    return max(allowed, 1)


def cpus_near(bus_id: str) -> set[int]:
    """The CPUs that it may run on within the NUMA node of a PCI device; none if unknown."""
    near: set[int] = set()
    for span in _read(f"/sys/bus/pci/devices/{bus_id}/local_cpulist").replace(",", " ").split():
        first, _, last = span.partition("-")
        near.update(range(int(first), int(last or first) + 1))
    return near & os.sched_getaffinity(0)


def allow_files(count: int) -> int:
    """Raise the limit on open files, if need be and as far as allowed, for so many more.

    Returns how many more may now be opened.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    taken = len(os.listdir("/proc/self/fd")) + 32
    if soft < taken + count:
        soft = min(taken + count, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return min(count, soft - taken)


def _read(path: str) -> str:
    try:
        with open(path) as file:
            return file.read()
    except OSError:
        return ""
