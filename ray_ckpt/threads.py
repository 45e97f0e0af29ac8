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
    # One item of one call to `WorkerPool.map`: the function that runs it, its index, and the item.
    Task = tuple[Callable[[int, Any], None], int, Any]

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
        self._changed = threading.Condition()
        self._urgent_tasks: deque[Task] = deque()
        self._other_tasks: deque[Task] = deque()
        self._callers: set[threading.Event] = set()  # What each running `map` is waiting for.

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
        errors: list[BaseException] = []
        finished: list[int] = []
        ended = threading.Event()

        def run(index: int, item: T) -> None:
            try:
                if not (errors or self._threads.error):
                    results[index] = work(item)
            except BaseException as error:
                errors.append(error)
            finished.append(index)
            if len(finished) == len(results) or (errors and self._fail_fast):
                ended.set()

        tasks = [(run, index, item) for index, item in enumerate(items)]
        results: list[Any] = [None] * len(tasks)
        with self._changed:
            self._threads.raise_error()
            if not tasks:
                return []
            if not self._callers:
                self.note_progress()
            self._callers.add(ended)
            (self._urgent_tasks if urgent else self._other_tasks).extend(tasks)
            new_threads = min(len(tasks), self._size - self._thread_count)
            self._thread_count += new_threads
            self._changed.notify_all()
        try:
            for _ in range(new_threads):
                self._threads.spawn(self._work)
            while not ended.wait(_POLL_SECONDS):
                stalled_seconds = time.monotonic() - self._progress_at
                if self._stall_limit and stalled_seconds > self._stall_limit[0]:
                    raise self._stall_limit[1]
                while_waiting()
        except BaseException as error:
            self.close(error)
            raise
        finally:
            with self._changed:
                self._callers.remove(ended)
        if errors:
            raise errors[0]
        self._threads.raise_error()
        return results

    def note_progress(self) -> None:
        """Restart the stall timer. Each finished item does so; slow work also calls this itself."""
        self._progress_at = time.monotonic()

    def close(self, error: BaseException, wait_seconds: float = 0) -> None:
        """Make running and later calls of `map` raise `error`, and wait for the threads to end."""
        with self._changed:
            self._threads.fail(error)
            for ended in self._callers:
                ended.set()
            self._changed.notify_all()
        self._threads.wait(wait_seconds)

    def _work(self) -> None:
        while True:
            try:
                # Popping is atomic, so a busy thread takes no lock between two tasks.
                run, index, item = (self._urgent_tasks or self._other_tasks).popleft()
            except IndexError:
                with self._changed:
                    self._changed.wait_for(self._has_tasks_or_is_closed, self._idle_seconds)
                    if not (self._urgent_tasks or self._other_tasks):
                        self._thread_count -= 1
                        return
            else:
                run(index, item)
                self.note_progress()

    def _has_tasks_or_is_closed(self) -> object:
        return self._urgent_tasks or self._other_tasks or self._threads.error


def in_parallel(work: Callable[[T], R], items: Iterable[T], patience: float) -> list[R]:
    """Run work on a snapshot's local files, with one thread for each core. See `WorkerPool.map`.

    If no item finishes for `patience` seconds, this raises StoreError and abandons the stuck
    threads. An error from `work` is raised only when no thread is running `work` any more.
    """
    stalled = StoreError(
        f"Reading the snapshot made no progress for {patience:g} s.",
        fix="Check the file system of the store and of the node cache.",
    )
    size = min(len(os.sched_getaffinity(0)), 16)
    return WorkerPool("ray-ckpt-read", size, (patience, stalled)).map(work, items)
