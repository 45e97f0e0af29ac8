"""Files and processes of other users, as when root starts a server whose workers change user."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from ray_ckpt.node import libc

Owner = tuple[int, int]  # a user id and a group id


def other_owner(info: os.stat_result) -> Owner | None:
    """The owner of a file, if we are root and a file that we made would have another."""
    owner = info.st_uid, info.st_gid
    return owner if os.geteuid() == 0 and owner != (0, os.getegid()) else None


@contextmanager
def real_ids_of(pid: int) -> Iterator[None]:
    """Give this thread of root's the real user and group of a process.

    The kernel then lets it change that process's limits without CAP_SYS_RESOURCE.
    """
    with open(f"/proc/{pid}/status", errors="replace") as status:
        uid, gid = (int(line.split()[1]) for line in status if line.startswith(("Uid:", "Gid:")))
    before = os.getuid(), os.getgid()
    try:
        libc.set_real_ids(uid, gid)
        yield
    finally:
        libc.set_real_ids(*before)
