"""Whether this process holds a GPU. Every process of an engine is asked, so it imports little."""

import os
from contextlib import suppress

_DEVICE = "/dev/nvidia"


def devices() -> list[str]:
    """The NVIDIA device files that it has open or mapped."""
    found = []
    for fd in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            found.append(os.readlink(f"/proc/self/fd/{fd}"))
    with open("/proc/self/maps", errors="replace") as maps:
        found += [line.split(None, 5)[-1].strip() for line in maps if _DEVICE in line]
    return sorted({path for path in found if _is_device(path)})


def _is_device(path: str) -> bool:
    # By the end of the path, since a driver that runs in a container has its own root.
    _, found, name = path.removesuffix(" (deleted)").rpartition(_DEVICE)
    return bool(found) and (path.startswith(_DEVICE) or name.isdigit() or name in ("ctl", "-uvm"))
