"""The transfer engine: threads that move bytes between files and one GPU through pinned slots."""

import ctypes as C
import errno
import mmap
import os
import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from ray_ckpt.errors import Damaged, NoRoom, StoreError
from ray_ckpt.gpu import driver, limits
from ray_ckpt.gpu.driver import U64
from ray_ckpt.gpu.layout import CHUNK, Run
from ray_ckpt.native import library_path

_library = C.CDLL(library_path("transfer"), use_errno=True)
_library.rc_failed_call.restype = C.c_char_p
_library.rc_map_huge.restype = U64
_SHORT = -2
_PORTABLE = 1

# A write that covers only part of a new huge page has the kernel clear the rest.
SAVING = {"slot_size": 2 * CHUNK, "slots": 2}


class Lane:
    """One thread's ring of slots."""

    def __init__(self, ring: int, slot_size: int, slots: int, sleep: int) -> None:
        self._handle = C.c_void_p()
        try:
            shape = U64(ring), U64(slot_size), slots, sleep
            _check(_library.rc_lane_open(C.byref(self._handle), *shape))
        except BaseException:
            self.close()
            raise

    def load(self, fd: int, mapped: int, offset: int, runs: Sequence[Run]) -> None:
        """Copy from a file, or its mapping. The data is on the GPU once the lane is drained."""
        _check(_library.rc_lane_load(self._handle, fd, U64(mapped), U64(offset), *_table(runs)))

    def save(self, fd: int, runs: Sequence[Run]) -> None:
        _check(_library.rc_lane_save(self._handle, fd, U64(0), *_table(runs)))

    def drain(self) -> None:
        _check(_library.rc_lane_drain(self._handle))

    def close(self) -> None:
        _library.rc_lane_close(self._handle)


class Source:
    """A file to load, in the way that is fastest where it lies. Takes the descriptor."""

    def __init__(self, fd: int, size: int) -> None:
        self._fd, self._size = fd, U64(size)
        self.mapped: int = _library.rc_map_huge(fd, self._size)
        self._direct: int = _library.rc_open_direct(fd, self._size)

    def load(self, lane: Lane, offset: int, runs: Sequence[Run]) -> None:
        if self._direct >= 0:
            with suppress(StoreError):  # some file systems refuse only the read
                return lane.load(self._direct, 0, offset, runs)
        lane.load(self._fd, self.mapped, offset, runs)

    def close(self) -> None:
        _library.rc_unmap(U64(self.mapped), self._size)
        os.close(self._fd)
        if self._direct >= 0:
            os.close(self._direct)


class Pool:
    """Lanes to one GPU, each on its own thread. The first error ends the work of all.

    By default it sizes itself to the host. With `sleep`, a lane sleeps while the link is busy
    and does not spin. Make it early: its ring is faulted in while the context is made.
    """

    def __init__(
        self,
        ordinal: int,
        on_error: Callable[[Exception], None] = lambda error: None,
        *,
        gpus: int = 1,
        threads: int = 0,
        slot_size: int = 1 << 20,  # the ring should stay in the processor's cache
        slots: int = 3,
        sleep: int = 0,
    ) -> None:
        # An eighth of the cores is left to the process restore. Four lanes keep a disk busy.
        self._count = threads or min(max(limits.cores() * 7 // 8 // gpus, 4), 16)
        near = limits.cpus_near(driver.bus_id(ordinal))
        self._cpus = near if 2 * len(near) >= self._count else set()
        self._on_error, self._shape = on_error, (slot_size, slots, sleep)
        self._jobs: queue.SimpleQueue[Callable[[Lane], None] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._lanes: list[Lane] = []
        self._errors: list[Exception] = []
        self._size, self._pinned = -(-self._count * slots * slot_size // CHUNK) * CHUNK, False
        self._memory = mmap.mmap(-1, self._size + CHUNK, flags=mmap.MAP_PRIVATE)
        address = C.addressof(C.c_char.from_buffer(self._memory))
        self._ring = address + -address % CHUNK
        self._faulting = threading.Thread(target=self._fault, daemon=True)
        self._faulting.start()

    def start(self, context: driver.Context) -> None:
        self._faulting.join()
        context.use()
        driver.call("cuMemHostRegister_v2", U64(self._ring), U64(self._size), _PORTABLE)
        self._pinned = True
        slot_size, slots, _ = self._shape
        for index in range(self._count):
            ring = self._ring + index * slots * slot_size
            self._threads.append(threading.Thread(target=self._work, args=(context, ring)))
            self._threads[-1].daemon = True
            self._threads[-1].start()

    def submit(self, job: Callable[[Lane], None]) -> None:
        self._jobs.put(job)

    def finish(self) -> None:
        """Wait until all that was submitted has arrived."""
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()
        if self._errors:
            raise self._errors[0]

    def close(self) -> None:
        """After `finish`, with the context current."""
        while self._lanes:
            self._lanes.pop().close()
        self._faulting.join()
        if self._pinned:
            driver.call("cuMemHostUnregister", U64(self._ring))
        self._memory.close()

    def _fault(self) -> None:
        self._go_near()  # the first touch decides the ring's NUMA node
        with suppress(OSError):
            self._memory.madvise(mmap.MADV_HUGEPAGE)
        C.memset(self._ring, 1, self._size)

    def _go_near(self) -> None:
        if self._cpus:
            with suppress(OSError):
                os.sched_setaffinity(0, self._cpus)

    def _work(self, context: driver.Context, ring: int) -> None:
        try:
            self._go_near()
            context.use()
            lane = Lane(ring, *self._shape)
            self._lanes.append(lane)
            while not self._errors and (job := self._jobs.get()):
                job(lane)
            lane.drain()
        except Exception as error:
            self._errors.append(error)
            self._on_error(error)


def _table(runs: Sequence[Run]) -> tuple[object, object]:
    return (U64 * (2 * len(runs)))(*(word for run in runs for word in run)), U64(len(runs))


def _check(status: int) -> None:
    if status > 0:
        raise driver.DriverError(_library.rc_failed_call().decode(), status)
    if status == _SHORT:
        raise Damaged("A file of GPU memory is shorter than the manifest says.")
    if status:
        code = C.get_errno()
        text = f"Cannot move GPU memory to or from its files: {os.strerror(code)}."
        if code in (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM):
            raise NoRoom(f"{text} Make room in RAM, the node cache or the store.")
        raise StoreError(f"{text} Check the node cache's file system.")
