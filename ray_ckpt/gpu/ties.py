"""What ties one process to others on the GPUs, and what can be told of that from outside it."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import TypedDict

from ray_ckpt.node import kernel

# What native/sharing records of a process, as bits. sharing.h explains them.
NCCL_RANKS, SHARED_MEMORY, MULTICAST, UNLISTED = KINDS = 1, 2, 4, 8
MARKER = "sharing-{pid}-{kind}"  # the file in the engine's run folder that stands for one bit

# A line of /proc/net/unix for the socket that NCCL binds for each communicator: its inode and rank.
_NCCL_SOCKET = re.compile(r" (\d+) [@/]tmp/nccl-socket-(\d+)-")


class Communicator(TypedDict):
    """One process's part in an NCCL communicator that has several ranks."""

    size: int
    rank: int
    ordinal: int
    uuid: str


class Ties(TypedDict):
    name: str  # of the process, for messages
    uses_gpu: bool
    communicators: list[Communicator]  # those that we can suspend
    has_other_communicators: bool  # with several ranks too, but out of our reach
    shares_memory: bool
    has_multicast: bool
    # The variable with which NCCL allows ranks on one GPU, if it is set and the process may have
    # communicators that we cannot see.
    shared_gpu_variable: str
    old_nccl: str  # the version of an NCCL that has made one of `communicators` and cannot suspend
    wrong_settings: list[str]  # the names of REQUIRED_FOR_SNAPSHOTS that have another value


def seen_from_outside(pid: int, name: str, run_dir: str | None = None) -> Ties:
    """The ties of a process that cannot run our code. `run_dir` is that of its engine, if any."""
    markers = os.listdir(run_dir) if run_dir else []
    kinds = sum(kind for kind in KINDS if MARKER.format(pid=pid, kind=kind) in markers)
    entries = kernel.read(f"/proc/{pid}/environ").split("\0")
    env = dict(entry.partition("=")[::2] for entry in entries)
    return {
        "name": name,
        "uses_gpu": True,
        "communicators": [],
        "has_other_communicators": bool(kinds & (NCCL_RANKS | UNLISTED)) or any(nccl_ranks(pid)),
        "shares_memory": bool(kinds & SHARED_MEMORY),
        "has_multicast": bool(kinds & MULTICAST),
        "shared_gpu_variable": shared_gpu_variable(env.get),
        "old_nccl": "",
        "wrong_settings": [],
    }


def nccl_ranks(pid: int) -> list[int]:
    """The process's rank in each of its communicators, going by the names of NCCL's sockets.

    That works however NCCL was linked. But a rank of 0 does not show whether there are others.
    """
    ranks = dict(_NCCL_SOCKET.findall(kernel.read(f"/proc/{pid}/net/unix")))
    inodes = set()
    with suppress(OSError):  # it has ended, or is another user's
        for fd in os.listdir(f"/proc/{pid}/fd") if ranks else []:
            with suppress(OSError):
                inodes.add(os.readlink(f"/proc/{pid}/fd/{fd}").removeprefix("socket:[")[:-1])
    return [int(rank) for inode, rank in ranks.items() if inode in inodes]


def shared_gpu_variable(value_of: Callable[[str], str | None]) -> str:
    """NCCL refuses two ranks on one GPU, unless it is told to allow them, or that hosts differ."""
    if (value_of("NCCL_MULTI_RANK_GPU_ENABLE") or "0").strip() != "0":
        return "NCCL_MULTI_RANK_GPU_ENABLE"
    return "NCCL_HOSTID" if value_of("NCCL_HOSTID") else ""
