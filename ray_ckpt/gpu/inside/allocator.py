"""Calls the allocator library (native/alloc), in a process that has it preloaded."""

import functools
import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ray_ckpt.gpu import process
from ray_ckpt.gpu.driver import NOT_READY, U64, DriverError, milliseconds
from ray_ckpt.gpu.layout import Run, size_of

# Why the library has left memory to the driver, in the order of native/alloc/alloc.h.
_REASONS = ("small", "graphs", "ranks", "shared", "unsupported", "managed")
_ROW = 4  # words


class _Collector:
    is_paused = False  # whether `close_gate` has turned off Python's garbage collection


class Table:
    """The current allocations. Without the library it is empty, and the driver saves them all."""

    def __init__(self) -> None:
        summary = (U64 * (2 + len(_REASONS)))()
        rows = (U64 * 0)()
        while _is_preloaded():
            process.call("rc_alloc_list", summary, rows, U64(len(rows) // _ROW))
            if _ROW * summary[0] <= len(rows):
                break
            rows = (U64 * (_ROW * summary[0]))()
        count, self.from_loaders, *left = summary
        self.left: dict[str, int] = dict(zip(_REASONS, left, strict=True))  # bytes, by reason
        self.allocations: dict[int, list[Run]] = {}  # by ordinal
        self.plain: set[int] = set()  # the addresses of those that came from cudaMalloc
        found = sorted(rows[at : at + _ROW] for at in range(0, _ROW * count, _ROW))
        for address, size, ordinal, is_plain in found:
            self.allocations.setdefault(ordinal, []).append((address, size))
            if is_plain:
                self.plain.add(address)

    def sizes(self) -> dict[int, int]:
        """The allocated bytes, by ordinal."""
        return {ordinal: size_of(runs) for ordinal, runs in self.allocations.items()}


def allocated() -> dict[int, int]:
    return Table().sizes()


def left_to_driver() -> dict[str, int]:
    """`Table.left`, with the memory that only the driver can tell. It must not be locked."""
    left = (U64 * len(_REASONS))(*Table().left.values())
    _call("rc_alloc_ask_driver", left)
    return {reason: size for reason, size in zip(_REASONS, left, strict=True) if size}


def close_gate(seconds: float) -> bool:
    """Make the program's calls that use GPU memory wait, which also keeps the table as it is.

    Returns False if a call or the capture of a CUDA graph did not end in time.
    """
    # A finalizer that frees GPU memory could run on one of our threads, and wait there for ever.
    if gc.isenabled():
        gc.disable()
        _Collector.is_paused = True
    code = _call("rc_alloc_hold", milliseconds(seconds))
    if code not in (0, NOT_READY):
        raise DriverError("Closing the gate", code)
    return not code


def open_gate() -> None:
    _call("rc_alloc_let_go")
    if _Collector.is_paused:
        _Collector.is_paused = False
        gc.enable()


def prepare() -> None:
    """Make the table list all memory in use, and no more. The gate is closed, and the GPU idle."""
    if code := _call("rc_alloc_prepare"):
        raise DriverError("cuMemMap", code)


def unmap(addresses: Sequence[int]) -> None:
    """Drop these allocations' memory."""
    if code := _call("rc_alloc_unmap", (U64 * len(addresses))(*addresses), U64(len(addresses))):
        raise DriverError("cuMemUnmap", code)


def map_handle(address: int, handle: int) -> None:
    """Put the loader's physical memory behind an allocation. The library takes the handle."""
    if code := _call("rc_alloc_map", U64(address), U64(handle)):
        raise DriverError("cuMemMap or cuMemSetAccess", code)


@contextmanager
def nccl_admitted() -> Iterator[None]:
    """Let NCCL copy its own buffers, although the gate is closed."""
    _call("rc_gate_admit_nccl", 1)
    try:
        yield
    finally:
        _call("rc_gate_admit_nccl", 0)


def _call(name: str, *args: object) -> int:
    return process.call(name, *args) if _is_preloaded() else 0


@functools.cache
def _is_preloaded() -> bool:
    return process.has("rc_alloc_list")
