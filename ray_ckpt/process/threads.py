"""A parallel loop for reading a snapshot, where importing concurrent.futures would show."""

from __future__ import annotations

import os
import threading

from ray_ckpt.errors import StoreError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import TypeVar

    T = TypeVar("T")


def in_parallel(work: Callable[[T], object], items: Sequence[T], patience: float) -> None:
    """Call `work` on every item, and raise the first error once all threads have stopped.

    If no item is finished for `patience` seconds, raise StoreError and leave the stuck threads.
    """
    pending = iter(items)
    errors: list[BaseException] = []
    finished: list[T] = []

    def run() -> None:
        try:
            for item in pending:
                if not errors:
                    work(item)
                    finished.append(item)
        except BaseException as error:
            errors.append(error)

    count = min(len(os.sched_getaffinity(0)), 16, len(items))
    threads = [threading.Thread(target=run, daemon=True) for _ in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        seen = -1
        while thread.is_alive():
            if seen == len(finished):
                stalled = StoreError(
                    f"Reading the snapshot made no progress for {patience:g} s. "
                    "Check the file system of the store and of the node cache."
                )
                errors.append(stalled)
                raise stalled
            seen = len(finished)
            thread.join(patience)
    if errors:
        raise errors[0]
