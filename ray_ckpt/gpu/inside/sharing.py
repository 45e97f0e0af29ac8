"""Reads what the sharing library (native/sharing) has recorded of this process."""

import ctypes as C
import os

from ray_ckpt.gpu import driver, nccl_settings, process
from ray_ckpt.gpu.inside import allocator, device_files
from ray_ckpt.gpu.inside.nccl import Communicator, NcclError
from ray_ckpt.gpu.ties import (
    MULTICAST,
    NCCL_RANKS,
    SHARED_MEMORY,
    UNLISTED,
    Ties,
    nccl_ranks,
    shared_gpu_variable,
)

_MOST_COMMUNICATORS = 4096


def communicators() -> list[Communicator]:
    """The communicators that we can suspend, oldest first. Those are a Python process's.

    Raises NcclError if one is not usable now.
    """
    if not (process.current.is_own and process.has("rc_sharing_list")):
        return []
    rows = (driver.U64 * (2 * _MOST_COMMUNICATORS))()
    count = process.call("rc_sharing_list", rows, C.c_size_t(_MOST_COMMUNICATORS))
    library_at = C.CDLL(None).rc_sharing_library_at
    library_at.restype = C.c_char_p
    return [
        Communicator(rows[2 * at], os.fsdecode(library_at(driver.U64(rows[2 * at + 1])) or b""))
        for at in range(count)
    ]


def has_had_ranks() -> bool:
    """Whether this process has made a communicator with several ranks."""
    return bool(_recorded() & NCCL_RANKS)


def shares_memory() -> bool:
    return bool(_recorded() & SHARED_MEMORY or allocator.Table().left["shared"])


def ties() -> Ties:
    """What ties this process to others. This calls the driver, so it must not be locked."""
    recorded = _recorded()
    if recorded & NCCL_RANKS and not process.current.is_own:
        recorded |= UNLISTED
    try:
        listed = communicators()
    except NcclError:
        listed = []
        recorded |= UNLISTED
    several = [it for it in listed if it.size > 1]
    uuids = driver.uuids() if several else []
    # NCCL may be linked into a program, where the sharing library does not see its calls.
    ranks = nccl_ranks(process.outer_pid())
    has_unseen_rank = sum(map(bool, ranks)) > sum(bool(it.rank) for it in listed)
    variable = shared_gpu_variable(_getenv)
    if several and len(ranks) <= len(listed):
        variable = ""  # all its communicators are listed, and they show whether ranks share a GPU
    required = nccl_settings.REQUIRED_FOR_SNAPSHOTS if several else {}
    return {
        "name": process.name(),
        "uses_gpu": bool(device_files.devices()),
        "communicators": [
            {"size": it.size, "rank": it.rank, "ordinal": it.ordinal, "uuid": uuids[it.ordinal]}
            for it in several
        ],
        "has_other_communicators": has_unseen_rank or bool(recorded & UNLISTED),
        "shares_memory": shares_memory(),
        "has_multicast": bool(recorded & MULTICAST),
        "shared_gpu_variable": variable,
        "host_id": _getenv("NCCL_HOSTID") or "",
        "old_nccl": next((it.version() for it in several if not it.can_suspend), ""),
        "wrong_settings": [name for name, value in required.items() if _getenv(name) != value],
    }


def _recorded() -> int:
    """The bits of what the sharing library has seen."""
    return process.call("rc_sharing_kinds") if process.has("rc_sharing_kinds") else 0


def _getenv(name: str) -> str | None:
    """Unlike os.environ, this sees the variables that NCCL sets from its nccl.conf files."""
    value = process.call_for_address("getenv", name.encode())
    return process.read_text(value) if value else None
