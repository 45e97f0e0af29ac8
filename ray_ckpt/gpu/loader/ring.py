"""Loads files into a GPU through a ring of pinned slots, which many threads fill together."""

import ctypes as C
import os
import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from ray_ckpt.errors import StoreError
from ray_ckpt.gpu import driver, layout
from ray_ckpt.gpu.driver import U64
from ray_ckpt.gpu.layout import Run
from ray_ckpt.gpu.pinned import Pinned, thread_count
from ray_ckpt.gpu.transfer import check, library, table
from ray_ckpt.native.bulk import Mapping
from ray_ckpt.threads import Group

# Large slots keep the link busy, and a small ring stays in the processor's cache.
SLOTS, SLOT_SIZE = 6, 8 << 20
PART_SIZE = 1 << 20  # what one thread reads at a time
FEEDERS = 4  # jobs in the ring at once, so that it has work while one waits for the GIL
_FILE_SPAN = 1 << 48


class Source(Mapping):
    """A file to load, open in the way that is fastest where it lies. Takes the descriptor."""

    def __init__(self, fd: int, size: int) -> None:
        super().__init__(fd, size)
        self.direct: int = library.rc_open_direct(fd, U64(size))

    def close(self) -> None:
        super().close()
        os.close(self.fd)
        if self.direct >= 0:
            os.close(self.direct)


class Sources:
    """The files that contain a blob. An address in `runs` encodes a file's index and an offset."""

    def __init__(self, fds: list[int], ranges: Sequence[tuple[int, int, int]]) -> None:
        ends = [0] * len(fds)
        for index, offset, size in ranges:
            ends[index] = max(ends[index], offset + size)
        self.files = list(map(Source, fds, ends))
        self.runs = [(index * _FILE_SPAN + offset, size) for index, offset, size in ranges]

    def close(self) -> None:
        for file in self.files:
            file.close()


class Ring:
    """Loads files into one GPU, for as long as the process lives. Make it before the context."""

    def __init__(self, ordinal: int, threads: Group, gpus: int) -> None:
        self._threads, self._workers = threads, thread_count(gpus)
        self._memory = Pinned(ordinal, SLOTS * SLOT_SIZE, self._workers)
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._handle, self._started = C.c_void_p(), threading.Event()
        threads.spawn(self._spawn_threads)  # while the context is made

    def start(self, context: driver.Context) -> None:
        context.use()
        self._memory.pin()
        shape = U64(self._memory.address), U64(SLOT_SIZE), SLOTS, U64(PART_SIZE)
        check(library.rc_ring_open(C.byref(self._handle), *shape))
        self._context, self.stream = context, int(library.rc_ring_stream(self._handle))
        self._started.set()

    def submit(self, job: Callable[[], None]) -> None:
        """Queue a job that calls `load`. Jobs begin in order. Call `start` first."""
        self._jobs.put(job)

    def load(self, sources: Sources, parts: Sequence[Run], runs: Sequence[Run]) -> None:
        """Copy these parts of `sources.runs`. They have arrived once the stream is idle."""
        for (at, _), some in zip(parts, layout.cut_by(runs, (s for _, s in parts)), strict=True):
            self._load(sources.files[at // _FILE_SPAN], at % _FILE_SPAN, some)

    def _load(self, source: Source, offset: int, runs: Sequence[Run]) -> None:
        rest = U64(source.address), U64(offset), *table(runs)
        if source.direct >= 0:
            with suppress(StoreError):  # some file systems refuse direct I/O only at the read
                return check(library.rc_ring_load(self._handle, source.direct, *rest))
        check(library.rc_ring_load(self._handle, source.fd, *rest))

    def _spawn_threads(self) -> None:
        self._memory.run_nearby()  # new threads inherit this CPU affinity
        for work in [self._work] * self._workers + [self._feed] * FEEDERS:
            self._threads.spawn(work)

    def _work(self) -> None:
        self._started.wait()
        self._context.use()
        library.rc_ring_work(self._handle)

    def _feed(self) -> None:
        while True:
            self._jobs.get()()
