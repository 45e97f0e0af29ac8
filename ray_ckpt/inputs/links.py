"""Follows a path as the kernel does, to find the symbolic links that decide where it leads."""

import os
from collections.abc import Iterator

from ray_ckpt.inputs.kubelet import stable
from ray_ckpt.snapshot.launch import Launch

_MAX_LINKS = 40  # the kernel's limit


def links_on_the_way(path: str, launch: Launch) -> Iterator[tuple[str, str]]:
    """Yield each link that `path` passes through, and its target, as the sandbox sees them."""
    reached = ""
    parts = path.split("/")[::-1]  # the parts still to follow, with the next one last
    links = 0
    while parts and links < _MAX_LINKS:
        if (part := parts.pop()) in ("", "."):
            continue
        here = reached.rpartition("/")[0] if part == ".." else f"{reached}/{part}"
        outside = launch.outside(here)
        if part == "..data" or outside in launch.roots.values() or not os.path.islink(outside):
            reached = here
            continue
        target = stable(os.readlink(outside))
        yield here, target
        reached = "" if target.startswith("/") else reached
        parts += target.split("/")[::-1]
        links += 1
