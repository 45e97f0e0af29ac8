"""What ties one process to others on the GPUs, and what can be told of that from outside it."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import TypedDict

from ray_ckpt.node import kernel

# What the sharing library records of a process, as the bits of native/sharing/sharing.h.
NCCL_RANKS = 1  # it has made a communicator with several ranks
SHARED_MEMORY = 2  # it has offered GPU memory to another process, or mapped another's
MULTICAST = 4  # it has made or joined a multicast object
UNLISTED = 8  # it may have a communicator that the record lacks
MARKER = "sharing-{pid}-{kind}"  # the file in the engine's run folder that stands for one bit

_NCCL_SOCKET = re.compile(r"[@/]tmp/nccl-socket-(\d+)-")  # NCCL binds one for each communicator
_NAMED_SOCKET = re.compile(r"^(?:\S+ +){6}(\d+) (.+)$", re.MULTILINE)  # a line of /proc/net/unix


class Communicator(TypedDict):
    """One process's part in an NCCL communicator that has several ranks."""

    size: int
    rank: int
    ordinal: int
    uuid: str


class Ties(TypedDict):
    """What one process shares with others on the GPUs. guard.py decides from this."""

    name: str  # of the process, for messages
    uses_gpu: bool
    communicators: list[Communicator]  # those that we can suspend
    has_other_communicators: bool  # it has some with several ranks that we cannot suspend
    shares_memory: bool
    has_multicast: bool
    # The variable with which NCCL allows ranks on one GPU, if it is set and `communicators` do not
    # show which GPU the process uses as a rank. It may become a rank only after a restore.
    shared_gpu_variable: str
    host_id: str  # NCCL_HOSTID
    old_nccl: str  # the version of an NCCL that has made one of `communicators` and cannot suspend
    wrong_settings: list[str]  # the names of REQUIRED_FOR_SNAPSHOTS that have another value


def seen_from_outside(pid: int, name: str) -> Ties:
    """The ties of a process that cannot run our code."""
    entries = kernel.read(f"/proc/{pid}/environ").split("\0")
    env = dict(entry.partition("=")[::2] for entry in entries)
    return {
        "name": name,
        "uses_gpu": True,
        "communicators": [],
        "has_other_communicators": any(nccl_ranks(pid)),
        "shares_memory": False,
        "has_multicast": False,
        "shared_gpu_variable": shared_gpu_variable(env.get),
        "host_id": env.get("NCCL_HOSTID", ""),
        "old_nccl": "",
        "wrong_settings": [],
    }


def nccl_ranks(pid: int) -> list[int]:
    """The process's rank in each of its communicators, going by the names of NCCL's sockets.

    That works however NCCL was linked. But a rank of 0 does not show whether there are others.
    """
    return [int(found[1]) for found in map(_NCCL_SOCKET.match, unix_sockets(pid)) if found]


def unix_sockets(pid: int) -> list[str]:
    """The names of the process's Unix sockets. An abstract name begins with "@"."""
    names = dict(_NAMED_SOCKET.findall(kernel.read(f"/proc/{pid}/net/unix")))
    inodes = set()
    with suppress(OSError):  # it has ended, or is another user's
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                inodes.add(os.readlink(f"/proc/{pid}/fd/{fd}").removeprefix("socket:[")[:-1])
    return [name for inode, name in names.items() if inode in inodes]


def shared_gpu_variable(value_of: Callable[[str], str | None]) -> str:
    """The name of a variable that is set and may let two ranks share a GPU, or "" if there is none.

    NCCL refuses such ranks, unless it is told to allow them, or that they are on different hosts.
    """
    if (value_of("NCCL_MULTI_RANK_GPU_ENABLE") or "0").strip() != "0":
        return "NCCL_MULTI_RANK_GPU_ENABLE"
    return "NCCL_HOSTID" if value_of("NCCL_HOSTID") else ""
