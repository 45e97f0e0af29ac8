"""Runs work on threads and keeps the first error.

concurrent.futures would add its import to every restore, and waits for stuck threads at exit.
"""

from __future__ import annotations

import os
import threading

from ray_ckpt.errors import StoreError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import TypeVar, TypeVarTuple

    T = TypeVar("T")
    Args = TypeVarTuple("Args")


class Group:
    """Daemon threads. `wait_for` looks again when one ends, or when `changed` is notified."""

    def __init__(self, name: str, on_error: Callable[[BaseException], None] | None = None) -> None:
        self.changed = threading.Condition()
        self.error: BaseException | None = None
        self._name, self._on_error, self._running = name, on_error, 0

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
        with self.changed:
            self.error = self.error or error
            self.changed.notify_all()
        if self._on_error:
            self._on_error(error)

    def wait_for(self, condition: Callable[[], object]) -> None:
        """Wait until `condition` holds, or raise the first error as soon as there is one."""
        with self.changed:
            self.changed.wait_for(lambda: self.error or condition())
        self.raise_error()

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for all threads to end. False if some still run after `timeout` seconds."""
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
    """Raise TimeoutError if `work` takes longer. It cannot be interrupted, so its thread stays."""
    group, results = Group("ray-ckpt-request"), []
    group.spawn(lambda: results.append(work()))
    if not group.wait(seconds):
        raise TimeoutError
    try:
        group.raise_error()
    finally:
        group.error = None  # its traceback refers to the group, and to open files
    return results.pop()


def in_parallel(work: Callable[[T], object], items: Sequence[T], patience: float) -> None:
    """Call `work` on every item, and raise the first error once all threads have stopped.

    If no item is finished for `patience` seconds, raise StoreError and abandon the stuck threads.
    """
    group, pending, finished = Group("ray-ckpt-read"), iter(items), []

    def run() -> None:
        for item in pending:
            if not group.error:
                work(item)
                finished.append(item)

    for _ in range(min(len(os.sched_getaffinity(0)), 16, len(items))):
        group.spawn(run)
    seen = 0
    while not group.wait(patience):
        if seen == len(finished):
            stalled = StoreError(
                f"Reading the snapshot made no progress for {patience:g} s. "
                "Check the file system of the store and of the node cache."
            )
            group.fail(stalled)
            raise stalled
        seen = len(finished)
    group.raise_error()
