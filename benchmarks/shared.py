"""What benchmarks of several kinds need. It uses the standard library alone."""

import fcntl
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

PROJECT = Path(__file__).resolve().parent.parent
Results = dict[str, Any]


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def prepare_local_servers() -> None:
    """Call this before starting Ray or an S3 server, whose clients would contact outside hosts.

    It also lets the processes that they start import this package.
    """
    if not os.environ.get("LOOPBACK_ONLY"):
        raise SystemExit("Run this benchmark through scripts/loopback.py.")
    folders = [os.environ.get("PYTHONPATH"), str(PROJECT)]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))


def wait_for(condition: Callable[[], object], what: str, every: float, limit: float = 240) -> None:
    """Poll at a fixed interval in seconds, so that the wait itself can be timed."""
    deadline = time.monotonic() + limit
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {limit:g} s for {what}.")
        time.sleep(every)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Let only one of several benchmarks that run side by side make the file or folder `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{path}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function in a new Python, which has imported and cached nothing yet."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def medians(names: Sequence[str], rows: Sequence[Sequence[float]]) -> dict[str, float]:
    """The median of each column of `rows`, under that column's name."""
    return dict(zip(names, map(statistics.median, zip(*rows, strict=True)), strict=True))


def early_and_late(names: Sequence[str], rows: Sequence[Sequence[float]]) -> Results:
    """Shows a leak: the medians of the second fifth of a run, and those of its last fifth.

    The first fifth is left out, because caches are still filling then.
    """
    fifth = max(len(rows) // 5, 1)
    return {
        "early": medians(names, rows[fifth : 2 * fifth] or rows),
        "late": medians(names, rows[-fifth:]),
    }
