"""The preloaded allocator library's table, in the process that it serves."""

import ctypes as C

from ray_ckpt.gpu.driver import U64, DriverError

_CHANGED = -1
_process = C.CDLL(None)
_preloaded = hasattr(_process, "rc_alloc_list")


class Table:
    """Empty without the library: then the driver's checkpoint copies all memory."""

    def __init__(self) -> None:
        summary, rows = (U64 * 4)(), (U64 * 0)()
        while _preloaded:
            _process.rc_alloc_list(summary, rows, U64(len(rows) // 3))
            if 3 * summary[1] <= len(rows):
                break
            rows = (U64 * (3 * summary[1]))()
        self.generation, count, self.managed, self.shared = summary
        self.allocations: dict[int, list[tuple[int, int]]] = {}  # by ordinal
        for address, size, ordinal in sorted(rows[3 * i : 3 * i + 3] for i in range(count)):
            self.allocations.setdefault(ordinal, []).append((address, size))


def defer_frees(deferred: bool) -> None:
    """While frees are deferred, every address in the table stays valid."""
    if _preloaded:
        _process.rc_alloc_hold(int(deferred))


def unmap(generation: int) -> bool:
    """Drop all physical memory. False, with nothing dropped, if the table has changed."""
    code = _process.rc_alloc_unmap(U64(generation)) if _preloaded else 0
    if code > 0:
        raise DriverError("cuMemUnmap", code)
    return code != _CHANGED


def map_handle(address: int, handle: int) -> None:
    """Put this physical memory behind an allocation."""
    if code := _process.rc_alloc_map(U64(address), U64(handle)):
        raise DriverError("cuMemMap or cuMemSetAccess", code)
