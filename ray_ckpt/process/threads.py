"""A parallel loop for the restore path, where importing concurrent.futures would show."""

from __future__ import annotations

import os
import threading

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import TypeVar

    T = TypeVar("T")


def in_parallel(
    work: Callable[[T], object], items: Sequence[T], patience: float | None = None
) -> None:
    """Call `work` on every item, and raise the first error once all threads have stopped.

    If no item is finished for `patience` seconds, raise TimeoutError and leave the stuck threads.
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
                errors.append(error := TimeoutError())
                raise error
            seen = len(finished)
            thread.join(patience)
    if errors:
        raise errors[0]
