"""A parallel loop for the restore path, where importing concurrent.futures would show."""

from __future__ import annotations

import os
import threading

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import TypeVar

    T = TypeVar("T")


def in_parallel(work: Callable[[T], object], items: Sequence[T], threads: int = 0) -> None:
    """Call `work` on every item, and raise the first error once all threads have stopped."""
    pending = iter(items)
    errors: list[BaseException] = []

    def run() -> None:
        try:
            for item in pending:
                if not errors:
                    work(item)
        except BaseException as error:
            errors.append(error)

    count = min(threads or min(len(os.sched_getaffinity(0)), 16), len(items))
    others = [threading.Thread(target=run) for _ in range(count - 1)]
    for thread in others:
        thread.start()
    run()
    for thread in others:
        thread.join()
    if errors:
        raise errors[0]
