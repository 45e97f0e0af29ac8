"""Calls the allocator library (native/alloc), in a process that has it preloaded."""

import ctypes as C
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ray_ckpt.gpu.driver import U64, DriverError
from ray_ckpt.gpu.layout import size_of

_CHANGED = -1
_LONGEST_PAUSE_SECONDS = 30
_process = C.CDLL(None)
_preloaded = hasattr(_process, "rc_alloc_list")


class Table:
    """The current allocations. Without the library it is empty, and the driver saves them all."""

    def __init__(self) -> None:
        summary = (U64 * 3)()
        rows = (U64 * 0)()
        while _preloaded:
            _process.rc_alloc_list(summary, rows, U64(len(rows) // 3))
            if 3 * summary[1] <= len(rows):
                break
            rows = (U64 * (3 * summary[1]))()
        self.generation, count, self.managed = summary
        self.allocations: dict[int, list[tuple[int, int]]] = {}  # by ordinal
        for address, size, ordinal in sorted(rows[3 * i : 3 * i + 3] for i in range(count)):
            self.allocations.setdefault(ordinal, []).append((address, size))

    def sizes(self) -> dict[int, int]:
        """The allocated bytes, by ordinal."""
        return {ordinal: size_of(runs) for ordinal, runs in self.allocations.items()}


def allocated() -> dict[int, int]:
    return Table().sizes()


def defer_frees(deferred: bool) -> None:
    """While frees are deferred, every address in the table stays valid."""
    if _preloaded:
        _process.rc_alloc_defer_frees(int(deferred))


def unmap(generation: int, addresses: Sequence[int]) -> bool:
    """Drop these allocations' memory. False, with nothing dropped, if the table has changed."""
    listed = (U64 * len(addresses))(*addresses)
    code = _process.rc_alloc_unmap(U64(generation), listed, U64(len(listed))) if _preloaded else 0
    if code > 0:
        raise DriverError("cuMemUnmap", code)
    return code != _CHANGED


def map_handle(address: int, handle: int) -> None:
    """Put this physical memory behind an allocation."""
    if code := _process.rc_alloc_map(U64(address), U64(handle)):
        raise DriverError("cuMemMap or cuMemSetAccess", code)


@contextmanager
def other_threads_paused() -> Iterator[None]:
    """Keep the threads that wait for the locked driver waiting, even if the block unlocks it."""
    if not _preloaded:
        yield
        return
    # Let them go on after a while in any case, since one of them may hold a lock that we need.
    limit = threading.Timer(_LONGEST_PAUSE_SECONDS, _process.rc_unpause_threads)
    limit.daemon = True
    limit.start()
    _process.rc_pause_threads()
    try:
        yield
    finally:
        limit.cancel()
        _process.rc_unpause_threads()
