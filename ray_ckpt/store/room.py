"""How much RAM and disk may still be filled."""

import os
import re
from collections.abc import Iterator

_V2 = ("memory.max", "memory.current", ("active_file", "inactive_file"))
_V1 = (
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)


def ram_headroom(proc: str = "/proc") -> int:
    """Bytes that can be taken before the host, or any cgroup above us, runs out."""
    available = _fields(f"{proc}/meminfo").get("MemAvailable:")
    if available is None:  # some containers mask the file
        room = os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    else:
        room = available << 10
    for folder in _cgroups(proc):
        for limit_file, usage_file, reclaimable in (_V2, _V1):
            limit, usage = (_read(f"{folder}/{name}").strip() for name in (limit_file, usage_file))
            if limit.isdigit() and usage.isdigit() and int(limit) - int(usage) < room:
                # The kernel drops page cache before it kills. Files in RAM are not on these lists.
                stat = _fields(f"{folder}/memory.stat")
                cached = sum(stat.get(name, 0) for name in reclaimable)
                room = min(room, int(limit) - int(usage) + cached)
    return max(room, 0)


def free_space(folder: str) -> int:
    status = os.statvfs(folder)
    # A tmpfs without a size, and some FUSE mounts, report no blocks at all.
    return status.f_bavail * status.f_frsize if status.f_blocks else 1 << 60


def capacity(folder: str) -> int:
    status = os.statvfs(folder)
    return status.f_blocks * status.f_frsize or 1 << 60


def is_ram(folder: str) -> bool:
    device = os.stat(folder).st_dev
    number = f"{os.major(device)}:{os.minor(device)}"
    return any(
        mount[2] == number and kind[0] in ("tmpfs", "ramfs") for mount, kind in _mounts("/proc")
    )


def show_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def _cgroups(proc: str) -> Iterator[str]:
    """The folder of our memory cgroup, and of each one above it."""
    ours = {}
    for line in _read(f"{proc}/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        ours.update(dict.fromkeys(controllers.split(","), path))
    for mount, kind in _mounts(proc):
        if kind[0] == "cgroup2":
            own = ours.get("")
        elif kind[0] == "cgroup" and "memory" in kind[-1].split(","):
            own = ours.get("memory")
        else:
            continue
        root, top = _unescape(mount[3]), _unescape(mount[4])
        # A container's mount may begin at its own cgroup, which hides the path to it.
        steps = os.path.relpath(own or root, root).split("/")
        if steps[0] not in (".", ".."):
            yield from (os.path.join(top, *steps[: depth + 1]) for depth in range(len(steps)))
        yield top


def _mounts(proc: str) -> Iterator[tuple[list[str], list[str]]]:
    for line in _read(f"{proc}/self/mountinfo").split("\n"):
        mount, found, kind = line.partition(" - ")
        if found:
            yield mount.split(" "), kind.split(" ")


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path)


def _fields(path: str) -> dict[str, int]:
    rows = (line.split() for line in _read(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _read(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""
