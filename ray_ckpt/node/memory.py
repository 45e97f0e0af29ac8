"""How much RAM is free, and how much a process uses."""

import os

from ray_ckpt.node import kernel

# For each version of cgroups: the file with the limit, the file with the usage, and the fields of
# memory.stat that count page cache.
_V2 = ("memory.max", "memory.current", ("active_file", "inactive_file"))
_V1 = (
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)


def ram_headroom(proc: str = "/proc") -> int:
    """Bytes that can be allocated before the host, or any cgroup that contains us, runs out."""
    available = _fields(f"{proc}/meminfo").get("MemAvailable:")
    if available is None:  # some containers mask the file
        free = os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    else:
        free = available << 10
    for folder in kernel.cgroups("memory", proc):
        for *files, reclaimable in (_V2, _V1):
            limit, usage = (kernel.read(f"{folder}/{name}").strip() for name in files)
            if limit.isdigit() and usage.isdigit() and int(limit) - int(usage) < free:
                # Page cache is reclaimable, so it counts as free. These fields exclude tmpfs.
                stat = _fields(f"{folder}/memory.stat")
                cached = sum(stat.get(name, 0) for name in reclaimable)
                free = min(free, int(limit) - int(usage) + cached)
    return max(free, 0)


def resident(pid: int) -> int:
    """The bytes of RAM that a process uses, not counting mapped files."""
    status = _fields(f"/proc/{pid}/status")
    return (status.get("RssAnon:", 0) + status.get("RssShmem:", 0)) << 10


def _fields(path: str) -> dict[str, int]:
    rows = (line.split() for line in kernel.read(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}
