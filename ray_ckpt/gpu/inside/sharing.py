"""Reads what the sharing library (native/sharing) has recorded of this process."""

import ctypes as C
import os
from collections.abc import Iterator
from contextlib import contextmanager

from ray_ckpt.gpu import driver, nccl_settings
from ray_ckpt.gpu.inside import device_files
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
_process = C.CDLL(None)
_preloaded = hasattr(_process, "rc_sharing_list")


def communicators() -> list[Communicator]:
    """This process's communicators, oldest first. Raises NcclError if one is not usable now."""
    if not _preloaded:
        return []
    rows = (driver.U64 * (2 * _MOST_COMMUNICATORS))()
    count = _process.rc_sharing_list(rows, C.c_size_t(_MOST_COMMUNICATORS))
    library_at = _process.rc_sharing_library_at
    library_at.restype = C.c_char_p
    return [
        Communicator(rows[2 * at], os.fsdecode(library_at(driver.U64(rows[2 * at + 1])) or b""))
        for at in range(count)
    ]


def has_had_ranks() -> bool:
    """Whether this process has made a communicator with several ranks."""
    return _preloaded and bool(_process.rc_sharing_kinds() & NCCL_RANKS)


def ties() -> Ties:
    """What ties this process to others. This calls the driver, so it must not be locked."""
    recorded = _process.rc_sharing_kinds() if _preloaded else 0
    try:
        listed = communicators()
    except NcclError:
        listed = []
        recorded |= UNLISTED
    several = [it for it in listed if it.size > 1]
    uuids = driver.uuids() if several else []
    # NCCL may be linked into a program, where the sharing library does not see its calls.
    ranks = nccl_ranks(os.getpid())
    has_unseen_rank = sum(map(bool, ranks)) > sum(bool(it.rank) for it in listed)
    variable = shared_gpu_variable(_getenv)
    if several and len(ranks) <= len(listed):
        variable = ""  # all its communicators are listed, and they show whether ranks share a GPU
    required = nccl_settings.REQUIRED_FOR_SNAPSHOTS if several else {}
    return {
        "name": process_name(),
        "uses_gpu": bool(device_files.descriptors() or device_files.mappings()),
        "communicators": [
            {"size": it.size, "rank": it.rank, "ordinal": it.ordinal, "uuid": uuids[it.ordinal]}
            for it in several
        ],
        "has_other_communicators": has_unseen_rank or bool(recorded & UNLISTED),
        "shares_memory": bool(recorded & SHARED_MEMORY),
        "has_multicast": bool(recorded & MULTICAST),
        "shared_gpu_variable": variable,
        "host_id": _getenv("NCCL_HOSTID") or "",
        "old_nccl": next((it.version() for it in several if not it.can_suspend), ""),
        "wrong_settings": [name for name, value in required.items() if _getenv(name) != value],
    }


@contextmanager
def importing_own_memory() -> Iterator[None]:
    """Memory that this thread imports in the block is the loader's, and not shared with a rank."""
    if not _preloaded:
        yield
        return
    _process.rc_sharing_own_import(1)
    try:
        yield
    finally:
        _process.rc_sharing_own_import(0)


def process_name() -> str:
    with open("/proc/self/comm", errors="replace") as name:
        return f"process {os.getpid()} ({name.read().strip()})"


def _getenv(name: str) -> str | None:
    """Unlike os.environ, this sees the variables that NCCL sets from its nccl.conf files."""
    getenv = _process.getenv
    getenv.restype = C.c_char_p
    value = getenv(name.encode())
    return None if value is None else os.fsdecode(value)
