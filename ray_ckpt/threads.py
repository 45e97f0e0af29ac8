"""Runs work on daemon threads, and passes the first error to the caller.

concurrent.futures is not used, for two reasons. Importing it would slow down every restore. And it
waits for its threads when Python exits, so one request to a stalled store would hang the exit.
"""

from __future__ import annotations

import os
import threading
import time
from collections import deque

from ray_ckpt.errors import StoreError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any, TypeVar, TypeVarTuple

    T = TypeVar("T")
    R = TypeVar("R")
    Args = TypeVarTuple("Args")

_POLL_SECONDS = 0.2


class Group:
    """A set of daemon threads, and the first error that any of them raised.

    `wait_for` tests its condition again whenever a thread ends or `changed` is notified.
    """

    def __init__(self, name: str, on_error: Callable[[BaseException], None] | None = None) -> None:
        self.changed = threading.Condition()
        self.error: BaseException | None = None
        self._name = name
        self._on_error = on_error
        self._running = 0

    def spawn(self, work: Callable[[*Args], object], *args: *Args) -> threading.Thread:
        def run() -> None:
            try:
                work(*args)
            except BaseException as error:
                self.fail(error)
            with self.changed:
                self._running -= 1
                self.changed.notify_all()

        thread = threading.Thread(target=run, name=self._name, daemon=True)
        with self.changed:
            thread.start()
            self._running += 1
        return thread

    def fail(self, error: BaseException) -> None:
        """Record an error, unless there is one already, and wake everyone who waits."""
        with self.changed:
            self.error = self.error or error
            self.changed.notify_all()
        if self._on_error:
            self._on_error(error)

    def wait_for(self, condition: Callable[[], object]) -> None:
        """Wait until `condition` is true, or raise the first error as soon as there is one."""
        with self.changed:
            self.changed.wait_for(lambda: self.error or condition())
        self.raise_error()

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for all threads to end. Returns False if some still run after `timeout` seconds."""
        with self.changed:
            return self.changed.wait_for(lambda: not self._running, timeout)

    def join(self) -> None:
        """Wait for all threads to end, then raise the first error."""
        self.wait()
        self.raise_error()

    def raise_error(self) -> None:
        if self.error:
            raise self.error


def within(seconds: float, work: Callable[[], T]) -> T:
    """Return the result of `work`, or raise TimeoutError if it takes longer than `seconds`.

    A thread cannot be interrupted, so after a time-out the work goes on in the background.
    """
    group = Group("ray-ckpt-request")
    results = []
    group.spawn(lambda: results.append(work()))
    if not group.wait(seconds):
        raise TimeoutError
    try:
        group.raise_error()
    finally:
        # Break the reference cycle through the error's traceback, which would keep files open.
        group.error = None
    return results.pop()


class _Job:
    """The state of one call to `WorkerPool.map`. The pool's lock guards it."""

    def __init__(self, work: Callable[[Any], Any], items: Iterable[Any], urgent: bool) -> None:
        self.work = work
        self.is_urgent = urgent
        self.waiting = deque(enumerate(items))
        self.results: list[Any] = [None] * len(self.waiting)
        self.running = 0
        self.error: BaseException | None = None
        self.ended = threading.Event()

    def fail(self, error: BaseException) -> None:
        if not self.ended.is_set():
            self.error = self.error or error
            self.waiting.clear()


class WorkerPool:
    """Up to `size` daemon threads, which start on demand. Several threads may call `map` at once.

    `stall_limit` is a number of seconds and an error. If no work makes progress for that long, the
    pool closes with that error and abandons its stuck threads. `map` raises an error from its
    work once its other running items have ended, or at once with `fail_fast`. A thread that finds
    no work ends after `idle_seconds`.
    """

    def __init__(
        self,
        name: str,
        size: int,
        stall_limit: tuple[float, Exception] | None = None,
        *,
        fail_fast: bool = False,
        idle_seconds: float = 0,
    ) -> None:
        self._size = size
        self._stall_limit = stall_limit
        self._fail_fast = fail_fast
        self._idle_seconds = idle_seconds
        self._threads = Group(name)  # Its error is the reason why the pool was closed.
        self._thread_count = 0
        self._jobs: list[_Job] = []  # Urgent jobs come first, and otherwise the oldest.
        self._changed = threading.Condition()

    def map(
        self,
        work: Callable[[T], R],
        items: Iterable[T],
        *,
        urgent: bool = False,
        while_waiting: Callable[[], None] = lambda: None,
    ) -> list[R]:
        """Call `work` on every item, and return the results in the order of the items.

        After an error, none of the remaining items starts. `urgent` items start before those of
        other callers. `while_waiting` runs on the calling thread several times a second; if it
        raises, the pool closes.
        """
        job = _Job(work, items, urgent)
        with self._changed:
            self._threads.raise_error()
            if not job.waiting:
                return []
            if not self._jobs:
                self.note_progress()
            self._jobs = sorted([*self._jobs, job], key=lambda it: not it.is_urgent)
            new_threads = min(len(job.waiting), self._size - self._thread_count)
            self._thread_count += new_threads
            self._changed.notify_all()
        try:
            for _ in range(new_threads):
                self._threads.spawn(self._work)
            while not job.ended.wait(_POLL_SECONDS):
                stalled_seconds = time.monotonic() - self._progress_at
                if self._stall_limit and stalled_seconds > self._stall_limit[0]:
                    raise self._stall_limit[1]
                while_waiting()
        except BaseException as error:
            self.close(error)
            raise
        finally:
            with self._changed:
                self._jobs.remove(job)
        if job.error:
            raise job.error
        return job.results

    def note_progress(self) -> None:
        """Restart the stall timer. Each finished item does so; slow work also calls this itself."""
        self._progress_at = time.monotonic()

    def close(self, error: BaseException, wait_seconds: float = 0) -> None:
        """Make running and later calls of `map` raise `error`, and wait for the threads to end."""
        with self._changed:
            self._threads.fail(error)
            for job in self._jobs:
                job.fail(error)
                job.ended.set()
            self._changed.notify_all()
        self._threads.wait(wait_seconds)

    def _work(self) -> None:
        # The lock is kept from the end of one item to the start of the next, which halves the
        # contention for it while many threads fill a restored process's pages.
        with self._changed:
            while job := self._next_job() or self._wait_for_job():
                self._run_item(job)
                self.note_progress()
                if (job.error and self._fail_fast) or not (job.running or job.waiting):
                    job.ended.set()
            self._thread_count -= 1

    def _run_item(self, job: _Job) -> None:
        """Run the job's next item. The caller holds the lock, which is released during the work."""
        index, item = job.waiting.popleft()
        job.running += 1
        self._changed.release()
        try:
            job.results[index] = job.work(item)
        except BaseException as error:
            with self._changed:
                job.fail(error)
        self._changed.acquire()
        job.running -= 1

    def _wait_for_job(self) -> _Job | None:
        self._changed.wait_for(lambda: self._next_job() or self._threads.error, self._idle_seconds)
        return self._next_job()

    def _next_job(self) -> _Job | None:
        return next((job for job in self._jobs if job.waiting), None)


def in_parallel(work: Callable[[T], R], items: Iterable[T], patience: float) -> list[R]:
    """Run work on a snapshot's local files, with one thread for each core. See `WorkerPool.map`.

    If no item finishes for `patience` seconds, this raises StoreError and abandons the stuck
    threads. An error from `work` is raised only when no thread is running `work` any more.
    """
    stalled = StoreError(
        f"Reading the snapshot made no progress for {patience:g} s. "
        "Check the file system of the store and of the node cache."
    )
    size = min(len(os.sched_getaffinity(0)), 16)
    return WorkerPool("ray-ckpt-read", size, (patience, stalled)).map(work, items)
