"""Finds a process's GPU device files. Every process of an engine loads this, so it is small."""

import os
from contextlib import suppress

from ray_ckpt.gpu import process

_DEVICE = "/dev/nvidia"


def devices() -> list[str]:
    """The NVIDIA device files that the process has open or mapped."""
    return sorted({*descriptors().values(), *mappings().values()})


def descriptors() -> dict[int, str]:
    folder = process.folder()
    found = {}
    for fd in os.listdir(f"{folder}/fd"):
        with suppress(OSError):
            found[int(fd)] = os.readlink(f"{folder}/fd/{fd}")
    return {fd: path for fd, path in found.items() if is_device(path)}


def mappings() -> dict[range, str]:
    found = {}
    with open(f"{process.folder()}/maps", errors="replace") as maps:
        for line in maps:
            if _DEVICE in line and is_device(path := line.split(None, 5)[-1].strip()):
                start, end = line.partition(" ")[0].split("-")
                found[range(int(start, 16), int(end, 16))] = path
    return found


def is_device(path: str) -> bool:
    # Go by the end of the path, since a driver that runs in a container has its own root.
    _, found, name = path.removesuffix(" (deleted)").rpartition(_DEVICE)
    known = name.rstrip("0123456789") in ("ctl", "-uvm", "-uvm-tools", "-caps/nvidia-cap")
    return bool(found) and (path.startswith(_DEVICE) or name.isdigit() or known)
