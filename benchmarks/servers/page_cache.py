"""Empties the page cache, readies free memory, and finds out what has been read since."""

import ctypes
import mmap
import os
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from ray_ckpt.node.libc import MADV_HUGEPAGE
from ray_ckpt.node.memory import ram_headroom

_POPULATE_WRITE = 23
_PIECE = 64 << 20


def drop_all() -> None:
    os.sync()
    try:
        Path("/proc/sys/vm/drop_caches").write_text("3")
    except OSError as error:
        fix = "Run as root, or give --page-cache inputs."
        raise RuntimeError(f"Cannot drop the page cache ({error.strerror}). {fix}") from None


def drop(files: Iterable[Path]) -> None:
    """Drop the content of these files. The kernel keeps their inodes and folder entries."""
    for path in files:
        with suppress(OSError), path.open("rb") as file:
            os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def touch_memory(size: int) -> None:
    """Write to free memory, and free it again.

    A virtual machine may hand free memory back to its host within seconds, and using that again is
    slow. Without this, a run's speed would depend on how lately the one before it freed memory.
    """
    pieces = max(min(size, ram_headroom() * 3 // 4) // _PIECE, 1)
    with mmap.mmap(-1, pieces * _PIECE, flags=mmap.MAP_PRIVATE) as memory:
        memory.madvise(MADV_HUGEPAGE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        madvise = ctypes.CDLL(None).madvise  # Unlike mmap's own method, this releases the GIL.
        madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for index in range(pieces):
                pool.submit(madvise, start + index * _PIECE, _PIECE, _POPULATE_WRITE)


def cached_bytes(path: Path) -> int:
    pages = (ctypes.c_char * -(-path.stat().st_size // mmap.PAGESIZE))()
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapped:
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(mapped)))
        libc = ctypes.CDLL(None, use_errno=True)
        if libc.mincore(address, ctypes.c_size_t(len(mapped)), pages):
            raise OSError(ctypes.get_errno(), "mincore failed", str(path))
    return pages.raw.count(1) * mmap.PAGESIZE


def bytes_read_from_disks() -> int:
    """By the whole machine since it booted. Unlike `cached_bytes`, it includes direct I/O."""
    return int(re.findall(r"(?m)^pgpgin (\d+)", Path("/proc/vmstat").read_text())[0]) << 10
