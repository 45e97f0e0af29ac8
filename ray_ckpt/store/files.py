"""The few things that we ask of a store. Paths are relative to its root.

A missing file raises FileNotFoundError, and anything else that goes wrong a StoreError.
"""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, TypeVar

import msgspec

from ray_ckpt.errors import StoreError
from ray_ckpt.store.location import Location

T = TypeVar("T")

# Blobs are moved, and sealed, in pieces of this size. It is part of the format.
PIECE = 1 << 20


class FileInfo(msgspec.Struct, frozen=True):
    size: int
    modified: float | None  # not every store tells


class Files(Protocol):
    location: Location
    streams: int  # how many requests at once fill the link
    span: int  # the most that one request should ask for, in whole pieces

    def names(self, folder: str) -> list[str]:
        """What is directly in a folder, as of now. Nothing, if there is no such folder."""

    def listing(self, folder: str) -> dict[str, FileInfo]:
        """The files directly in a folder."""

    def read(self, path: str, start: int, end: int) -> bytes:
        """A small range, cut short where the file ends."""

    def pieces(self, path: str, start: int, end: int) -> Iterator[memoryview]:
        """A range in pieces, each valid until the next. One attempt, with no time limit."""

    def put(self, path: str, data: bytes) -> None:
        """Write a small file."""

    def write(self, path: str, size: int, pieces: Iterable[bytes | memoryview]) -> None:
        """Write a large file. One attempt, with no time limit."""

    def delete(self, path: str) -> None:
        """Delete a file, if it is there."""

    def delete_folder(self, folder: str) -> None:
        """Delete a snapshot's folder, with whatever an upload left unfinished."""


class Transient(StoreError):
    """A failure that the next attempt may not meet."""


def retry(attempts: int, work: Callable[[], T], stop: threading.Event | None = None) -> T:
    for attempt in range(attempts - 1):
        try:
            return work()
        except Transient:
            # Replicas that were throttled together should not come back together.
            pause = 0.1 * 2**attempt * (1 + time.monotonic_ns() % 997 / 997)
            if (stop or threading.Event()).wait(pause):
                raise
    return work()


def stalled(place: object, seconds: float) -> StoreError:
    return StoreError(
        f"The store {place} made no progress for {seconds:g} s. Check that it is up and "
        "reachable, or raise RAY_CKPT_STORE_TIMEOUT."
    )


def within(seconds: float, place: object, work: Callable[[], T]) -> T:
    """Give up on work that cannot be interrupted, such as a read from a dead NFS server."""
    results: list[T] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            results.append(work())
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run, name="store-request", daemon=True)
    thread.start()
    thread.join(seconds)
    if errors:
        raise errors.pop()
    if not results:
        raise stalled(place, seconds)
    return results.pop()
