"""Memory that both ends of a Link have mapped, so that large buffers need not cross the socket.

A buffer in such memory is *lent*: its frame says only where it is, and the sender keeps it alive
until the receiver has dropped its last view of it. See frames.py.

Each end has an *outbox*, into which it copies the buffers that are not in shared memory yet. A part
of an outbox is used again only when no view of it is left in either process.
"""

from __future__ import annotations

import bisect
import ctypes
import mmap
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from ray_ckpt.rpc.codec import Buffer, Packed

# The numbers of the regions. The third is memory that a program outside the Link manages.
OWNERS_OUTBOX, ENGINES_OUTBOX, FOREIGN = 1, 2, 3
# The start of an outbox keeps its pages, since new pages cost more than the copy into them.
_KEPT_BYTES = 256 << 20
_OFFSET_BITS = 56


class _Region(NamedTuple):
    address: int
    size: int
    mapping: mmap.mmap | None  # None if other code has mapped the region


class _BufferInfo(ctypes.Structure):
    """Python's `Py_buffer`, of which only the first field is read."""

    _fields_ = (("address", ctypes.c_size_t), ("rest", ctypes.c_char * 128))


class SharedMemory:
    """One end's view of the shared regions. Any thread may use it."""

    def __init__(self, outbox: int) -> None:
        """`outbox` is the number of the region that this end writes."""
        self.lent: dict[int, Buffer] = {}  # the buffers that the other end can see, by loan number
        self._outbox = outbox
        self._regions: dict[int, _Region] = {}
        self._lock = threading.Lock()
        self._used: list[tuple[int, int]] = []  # the start and end of each part, in order
        # The garbage collector may free a part while this thread has the lock, so it only lists it.
        self._freed: deque[tuple[int, int]] = deque()
        self._pid = os.getpid()

    def map(self, number: int, fd: int, offset: int, size: int) -> None:
        mapping = mmap.mmap(fd, size, offset=offset)
        self._regions = {**self._regions, number: _Region(_address_of(mapping), size, mapping)}

    def adopt(self, number: int, address: int, size: int) -> None:
        """Add a region that this process has mapped already, and never unmaps."""
        self._regions = {**self._regions, number: _Region(address, size, None)}

    def stage(self, packed: Packed, *, writable_too: bool) -> Packed:
        """Return the same value with its large buffers in shared memory, where they can be lent.

        A read-only buffer that is there already is not copied. With `writable_too`, the result is
        safe from later changes to the value. Without it, writable buffers are left for the socket,
        so that the receiver gets them in private memory.
        """
        buffers: list[Buffer] = []
        for buffer in packed.buffers:
            view = memoryview(buffer)
            stays = self.place_of(view) if view.readonly else not writable_too
            buffers.append(view if stays else self._copy(view))
        return Packed([bytes(chunk) for chunk in packed.chunks], buffers, packed.plain)

    def place_of(self, buffer: Buffer) -> int:
        """Return a buffer's region and offset as one number, or 0 if it cannot be lent."""
        view = memoryview(buffer)
        address = _address_of(view)
        for number, region in self._regions.items():
            if region.address <= address <= region.address + region.size - view.nbytes:
                may_lend = view.readonly or number == self._outbox
                return number << _OFFSET_BITS | address - region.address if may_lend else 0
        return 0

    def view(self, place: int, size: int, on_drop: Callable[[], None]) -> memoryview:
        """Return the bytes at a place. `on_drop` runs, on any thread, once no view is left."""
        number, offset = divmod(place, 1 << _OFFSET_BITS)
        array = (ctypes.c_char * size).from_address(self._regions[number].address + offset)
        # The finalizer refers to this object, which keeps the mappings and the loans alive.
        weakref.finalize(array, self._unless_forked, on_drop).atexit = False
        return memoryview(array).cast("B")

    def _unless_forked(self, function: Callable[[], None]) -> None:
        if os.getpid() == self._pid:
            function()

    def _copy(self, source: memoryview) -> Buffer:
        part = self._reserve(source.nbytes)
        if part is None:
            return bytes(source) if source.readonly else bytearray(source)
        place = self._outbox << _OFFSET_BITS | part[0]
        copy = self.view(place, source.nbytes, lambda: self._free(part))
        ctypes.memmove(_address_of(copy), _address_of(source), source.nbytes)
        return copy.toreadonly() if source.readonly else copy

    def _reserve(self, size: int) -> tuple[int, int] | None:
        """Take the first gap of the outbox that is large enough, if there is one."""
        if self._outbox not in self._regions:
            return None
        size += -size % mmap.PAGESIZE
        with self._lock:
            while self._freed:
                self._used.remove(self._freed.popleft())
            start = 0
            for begin, end in self._used:
                if begin - start >= size:
                    break
                start = end
            if start + size > self._regions[self._outbox].size:
                return None
            bisect.insort(self._used, (start, start + size))
            return start, start + size

    def _free(self, part: tuple[int, int]) -> None:
        start, end = max(part[0], _KEPT_BYTES), part[1]
        if start < end and (mapping := self._regions[self._outbox].mapping):
            mapping.madvise(mmap.MADV_REMOVE, start, end - start)
        self._freed.append(part)


def _address_of(buffer: memoryview | mmap.mmap) -> int:
    """ctypes' own way to find an address, `from_buffer`, refuses a read-only buffer."""
    info = _BufferInfo()
    ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(buffer), ctypes.byref(info), 0)
    address: int = info.address
    ctypes.pythonapi.PyBuffer_Release(ctypes.byref(info))
    return address
