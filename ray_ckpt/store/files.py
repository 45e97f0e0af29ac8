"""The file operations that each kind of store provides, and helpers for retries and time limits.

Paths are relative to the store's root. A missing file raises FileNotFoundError, and any other
failure raises StoreError.
"""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Protocol, TypeVar

import msgspec

from ray_ckpt import threads
from ray_ckpt.errors import StoreError
from ray_ckpt.store.location import Location

if TYPE_CHECKING:
    from ray_ckpt.store.remote.head_request import HeadRequest

T = TypeVar("T")
R = TypeVar("R")


class FileInfo(msgspec.Struct, frozen=True):
    size: int
    modified: float | None  # Not every store reports this time.


class Files(Protocol):
    location: Location
    streams: int  # How many requests at once it takes to use the whole bandwidth.
    span: int  # The most bytes to ask for in one request. It is a multiple of PIECE.

    def connect(self) -> None:
        """Do the setup that the first request would otherwise wait for. Most stores need none."""
        return None

    def head_request(self, path: str) -> "HeadRequest | None":
        """Return a request that checks for this file without the store's client or credentials.

        Only S3 has such requests.
        """
        return None

    def url(self, path: str) -> str | None:
        """Return a URL from which a plain GET reads this file for a while. Only S3 has one."""
        return None

    def names(self, folder: str) -> list[str]:
        """List the names in a folder, never from a cache. A missing folder is empty."""

    def listing(self, folder: str) -> dict[str, FileInfo]:
        """List the files that are directly in a folder, by name."""

    def read(self, path: str, start: int, end: int) -> bytes:
        """Read a small range, truncated at the end of the file."""

    def pieces(self, path: str, start: int, end: int) -> Iterator[memoryview]:
        """Stream a range, with no retry or time limit. The next piece may overwrite the last."""

    def put(self, path: str, data: bytes) -> None:
        """Write a small file."""

    def write(self, path: str, size: int, pieces: Iterable[bytes | memoryview]) -> None:
        """Write or replace a large file, with no retry or time limit."""

    def delete_unfinished(self, path: str) -> None:
        """Delete what interrupted writes of this file left that no listing shows.

        Only S3's multipart uploads are handled.
        """
        return None

    def delete(self, path: str) -> None:
        """Delete a file, if it is there."""

    def delete_folder(self, folder: str) -> None:
        """Delete a snapshot's folder, including unfinished uploads."""


class Transient(StoreError):
    """A failure that is worth retrying."""


def retry(attempts: int, work: Callable[[], T], stop: threading.Event | None = None) -> T:
    """Call `work` until it raises no Transient error, with growing pauses that `stop` cuts off."""
    for attempt in range(attempts - 1):
        try:
            return work()
        except Transient:
            # Vary the pause, so that replicas that were throttled together do not retry together.
            pause = 0.1 * 2**attempt * (1 + time.monotonic_ns() % 997 / 997)
            if (stop or threading.Event()).wait(pause):
                raise
    return work()


def map_requests(files: Files, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Run one small request for each item, as many at once as the store allows."""
    return threads.WorkerPool("ray-ckpt-request", files.streams).map(work, items)


def stalled(place: object, seconds: float) -> StoreError:
    return StoreError(
        f"The store {place} made no progress for {seconds:g} s.",
        fix="Check that it is up and reachable, or raise RAY_CKPT_STORE_TIMEOUT.",
    )


def closed_while_reading() -> StoreError:
    return StoreError("The snapshot was closed while it was being read.")


def within(seconds: float, place: object, work: Callable[[], T]) -> T:
    """Return the result of `work`, or raise StoreError if the store at `place` takes too long."""
    try:
        return threads.within(seconds, work)
    except TimeoutError:
        raise stalled(place, seconds) from None
