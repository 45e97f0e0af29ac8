"""The steps of a dump and a restore that need privileges."""

from __future__ import annotations

import os
import signal

from ray_ckpt.native import host
from ray_ckpt.process.init import linux
from ray_ckpt.process.init.children import Children
from ray_ckpt.process.threads import in_parallel

_KERNEL_FACTS = "/run/criu.kdat"
_FILL_STEP = 4 << 20
_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"

# CRIU calls this while the tree is frozen and its links to deleted files still exist.
_SAVE_SHM = """#!/bin/sh
[ "$CRTOOLS_SCRIPT_ACTION" = post-dump ] || exit 0
exec cp --archive --one-file-system /dev/shm/. "$SHM_COPY"
"""


def run_criu(
    children: Children, argv: list[str], fds: list[int], timeout: float, **env: str
) -> tuple[int | None, str]:
    """CRIU's exit status, or None if it ran out of time, and its log."""
    log = os.memfd_create("criu")

    def inherit() -> None:
        for fd in fds:
            os.set_inheritable(fd, True)

    try:
        pid = children.start(argv, {"PATH": _PATH, **env}, (log, log), inherit)
        status = children.wait(pid, timeout)
        if status is None:
            os.kill(pid, signal.SIGKILL)
        return status, os.pread(log, 4 << 20, 0).decode(errors="replace")
    finally:
        os.close(log)


def dump(
    children: Children, argv: list[str], folder: int, scratch: str, timeout: float
) -> tuple[int | None, str]:
    """Write CRIU's images to `folder`/image and a copy of /dev/shm to `folder`/shm."""
    target, script = f"/proc/1/fd/{folder}", f"{scratch}/save-shm"
    with open(script, "w") as file:
        file.write(_SAVE_SHM)
    os.chmod(script, 0o700)
    os.mkdir(f"{target}/image")
    argv = [*argv, "--images-dir", f"{target}/image", "--action-script", script]
    try:
        return run_criu(children, argv, [], timeout, SHM_COPY=f"{target}/shm")
    finally:
        owner = os.fstat(folder)
        for parent, folders, files in os.walk(f"{target}/"):
            for name in folders + files:
                os.lchown(os.path.join(parent, name), owner.st_uid, owner.st_gid)


def restore(
    children: Children, argv: list[str], fds: list[int], facts: bytes | None, timeout: float
) -> tuple[int | None, str, bytes]:
    """Run `criu restore`, and return what it learnt about the kernel for the next time.

    CRIU probes the kernel on every run unless /run is a tmpfs with its cache, which in a container
    it rarely is. So lend it one, unless `facts` is None. The tree stays stopped meanwhile.
    """
    if facts is None or not os.path.isdir("/run"):
        return *run_criu(children, argv, fds, timeout), b""
    linux.mount("run", "/run", "tmpfs", linux.NOSUID | linux.NODEV)
    try:
        if facts:
            with open(_KERNEL_FACTS, "wb") as file:
                file.write(facts)
        status, log = run_criu(children, argv, fds, timeout)
        if os.path.exists(_KERNEL_FACTS):
            with open(_KERNEL_FACTS, "rb") as learnt:
                facts = learnt.read()
        return status, log, facts
    finally:
        linux.unmount("/run")


def fill(fd: int, size: int, chunk_size: int, sums: bytes, extents: bytes) -> None:
    """Check one blob of pages and write it into the stopped tree."""

    def write(offset: int) -> None:
        host.fill(fd, offset, min(_FILL_STEP, size - offset), chunk_size, sums, extents)

    in_parallel(write, range(0, size, _FILL_STEP))
