"""The steps of a dump and a restore that need privileges."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress

from ray_ckpt.errors import Damaged, StoreError
from ray_ckpt.native import bulk, library_path
from ray_ckpt.node import libc
from ray_ckpt.rpc.channel import close_all
from ray_ckpt.sandbox.supervisor.children import Children, signal_if_alive
from ray_ckpt.threads import in_parallel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ray_ckpt.sandbox.supervisor.messages import PageBlob, Renewal

_KERNEL_FACTS = "/run/criu.kdat"  # CRIU's cache of which features the kernel has
_FILL_STEP = 4 << 20
_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"

# CRIU runs this script after the dump, while the processes are still frozen and the links that it
# made to deleted files still exist. It copies the sandbox's /dev/shm.
_SAVE_SHM = """#!/bin/sh -p
[ "$CRTOOLS_SCRIPT_ACTION" = post-dump ] || exit 0
exec cp --archive --one-file-system /dev/shm/. "$SHM_COPY"
"""


def run_criu(
    children: Children, argv: list[str], prepare: Callable[[], None], timeout: float, **env: str
) -> tuple[int | None, str]:
    """Run CRIU. Returns its exit status, or None if it ran out of time, and its log."""
    log = libc.memfd_create("criu")
    try:
        pid = children.start(argv, {"PATH": _PATH, **env}, (log, log), prepare)
        status = children.wait(pid, timeout)
        if status is None:
            signal_if_alive(pid, signal.SIGKILL)
        return status, os.pread(log, 4 << 20, 0).decode(errors="replace")
    finally:
        os.close(log)


def dump(
    children: Children,
    argv: list[str],
    folder: int,
    scratch: str,
    owner: tuple[int, int],
    timeout: float,
) -> tuple[int | None, str]:
    """Write CRIU's images to `folder`/image and a copy of /dev/shm to `folder`/shm."""
    target = f"/proc/1/fd/{folder}"
    script = f"{scratch}/save-shm"
    uid, gid = owner
    with open(script, "w") as file:
        file.write(_SAVE_SHM)
    os.chmod(script, 0o700)
    os.mkdir(f"{target}/image")
    argv = [*argv, "--images-dir", f"{target}/image", "--action-script", script]

    def as_owner() -> None:
        # With the engine's real ids, CRIU may read its limits without CAP_SYS_RESOURCE.
        os.setresgid(gid, -1, -1)
        os.setresuid(uid, -1, -1)

    # CRIU cannot probe the kernel with a user's ids, so first have it fill its cache as root.
    if uid:
        run_criu(children, [argv[0], "check", "--no-default-config"], lambda: None, timeout)
    # native/limits says why. LD_PRELOAD cannot name a path with a space or a colon.
    preload = f"{scratch}/limits.so"
    os.symlink(library_path("limits"), preload)
    try:
        return run_criu(
            children, argv, as_owner, timeout, SHM_COPY=f"{target}/shm", LD_PRELOAD=preload
        )
    finally:
        # Root can read the files as they are, and so keeps the owners of those in /dev/shm.
        for parent, folders, files in os.walk(f"{target}/") if uid else ():
            for name in folders + files:
                os.lchown(os.path.join(parent, name), uid, gid)


def restore(
    children: Children, argv: list[str], fds: list[int], facts: bytes, timeout: float
) -> tuple[int | None, str, bytes]:
    """Run `criu restore`. Returns its exit status, its log, and its cache of kernel features.

    `facts` is that cache from an earlier run, if any. It saves CRIU from probing the kernel.
    """

    def inherit() -> None:
        for fd in fds:
            os.set_inheritable(fd, True)

    if facts:
        with suppress(OSError), open(_KERNEL_FACTS, "xb") as cache:
            cache.write(facts)
    status, log = run_criu(children, argv, inherit, timeout)
    with suppress(OSError), open(_KERNEL_FACTS, "rb") as current:
        facts = current.read()
    return status, log, facts


def fill_and_close(fds: list[int], blobs: list[PageBlob], patience: float) -> None:
    try:
        fill(fds, blobs, patience)
    finally:
        close_all(fds)


def fill(fds: list[int], blobs: list[PageBlob], patience: float) -> None:
    """Verify blobs of memory pages, and write them into the restored, stopped processes.

    Raises StoreError if there is no progress for `patience` seconds.
    """

    def write(step: tuple[bulk.Mapping, PageBlob, int]) -> None:
        file, (name, size, chunk_size, sums, extents), offset = step
        try:
            bulk.fill(file, offset, min(_FILL_STEP, size - offset), chunk_size, sums, extents)
        except Damaged as error:
            raise Damaged(f"the snapshot's file {name} is damaged: {error}") from None

    with ExitStack() as stack:
        steps = []
        for fd, blob in zip(fds, blobs, strict=True):
            file = stack.enter_context(closing(bulk.Mapping(fd, blob[1])))
            steps += [(file, blob, at) for at in range(0, blob[1], _FILL_STEP)]
        try:
            in_parallel(write, steps, patience)
        except StoreError:
            stack.pop_all()  # keep the files mapped, because stalled threads may still read them
            raise


def renew(pid: int, renewals: list[Renewal]) -> None:
    """Write new state into a stopped process's random generators, so that copies differ."""
    memory = os.open(f"/proc/{pid}/mem", os.O_WRONLY)
    try:
        for _, address, size, data in renewals:
            if os.pwrite(memory, os.urandom(size) if data is None else data, address) != size:
                raise OSError(f"cannot renew a random generator in process {pid}")
    finally:
        os.close(memory)
