"""The transfer engine: threads that move bytes between files and one GPU through pinned slots."""

import ctypes as C
import errno
import os
import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import closing, suppress

from ray_ckpt.errors import Damaged, NoRoom, StoreError
from ray_ckpt.gpu import driver
from ray_ckpt.gpu.driver import U64
from ray_ckpt.gpu.layout import CHUNK, Run
from ray_ckpt.gpu.pinned import Pinned, thread_count
from ray_ckpt.native import library_path
from ray_ckpt.native.host import Mapping, make_huge

_library = C.CDLL(library_path("transfer"), use_errno=True)
_library.rc_failed_call.restype = C.c_char_p
_SHORT = -2
_FEEDERS = 4  # jobs in the ring at once, so that it has work while one waits for Python's lock


class Source(Mapping):
    """A file to load, open in the way that is fastest where it lies. Takes the descriptor."""

    def __init__(self, fd: int, size: int) -> None:
        super().__init__(fd, size)
        self.direct: int = _library.rc_open_direct(fd, U64(size))

    def close(self) -> None:
        super().close()
        os.close(self.fd)
        if self.direct >= 0:
            os.close(self.direct)


class Ring:
    """Loads files into one GPU, for as long as the process lives. Make it before the context."""

    def __init__(
        self,
        ordinal: int,
        on_error: Callable[[Exception], None],
        gpus: int,
        *,
        threads: int = 0,
        slot_size: int = 8 << 20,
        slots: int = 6,
        part_size: int = 1 << 20,
    ) -> None:
        self._on_error, self._threads = on_error, threads or thread_count(gpus)
        self._memory = Pinned(ordinal, slots * slot_size, self._threads)
        self._shape = U64(self._memory.address), U64(slot_size), slots, U64(part_size)
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._handle, self._started = C.c_void_p(), threading.Event()
        self._memory.spawn(self._guarded, self._spawn_threads)  # while the context is made

    def start(self, context: driver.Context) -> None:
        context.use()
        self._memory.pin()
        _check(_library.rc_ring_open(C.byref(self._handle), *self._shape))
        self._context = context
        self._started.set()

    def submit(self, job: Callable[[], None]) -> None:
        """After `start`. Jobs start in order, and call `load`."""
        self._jobs.put(job)

    def load(self, source: Source, offset: int, runs: Sequence[Run]) -> None:
        """The data is on the GPU once the context is synchronised."""
        rest = U64(source.address), U64(offset), *_table(runs)
        if source.direct >= 0:
            with suppress(StoreError):  # some file systems refuse only the read
                return _check(_library.rc_ring_load(self._handle, source.direct, *rest))
        _check(_library.rc_ring_load(self._handle, source.fd, *rest))

    def _spawn_threads(self) -> None:
        for work in [self._work] * self._threads + [self._feed] * _FEEDERS:
            self._memory.spawn(self._guarded, work)

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self._on_error(error)

    def _work(self) -> None:
        self._started.wait()
        self._context.use()
        _library.rc_ring_work(self._handle)

    def _feed(self) -> None:
        while True:
            self._jobs.get()()


def save(
    context: driver.Context,
    files: Sequence[tuple[int, Sequence[Run]]],
    *,
    threads: int = 0,
    slot_size: int = 2 * CHUNK,  # after a write to part of a huge page, the kernel clears the rest
    slots: int = 2,
) -> None:
    """Write to each empty file its runs. The first error ends the work of all threads."""
    threads, pending = threads or thread_count(), iter(files)
    errors: list[Exception] = []

    def work(address: int) -> None:
        lane = C.c_void_p()
        try:
            context.use()
            _check(_library.rc_lane_open(C.byref(lane), U64(address), U64(slot_size), slots))
            for fd, runs in pending:
                if not errors:
                    _allocate(fd, sum(size for _, size in runs))
                    _check(_library.rc_lane_save(lane, fd, *_table(runs)))
        except Exception as error:
            errors.append(error)
        finally:
            _library.rc_lane_close(lane)

    each = slots * slot_size
    with closing(Pinned(context.ordinal, threads * each, threads)) as memory:
        memory.pin()
        for thread in [memory.spawn(work, memory.address + at * each) for at in range(threads)]:
            thread.join()
    if errors:
        raise errors[0]


def _allocate(fd: int, size: int) -> None:
    os.ftruncate(fd, size)
    # A mount that gives huge pages by itself says so here, and spares the kernel clearing them.
    if os.fstat(fd).st_blksize < CHUNK:
        make_huge(fd, size)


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
