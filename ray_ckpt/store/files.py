"""The file operations that a store's backend provides. Paths are relative to its root.

A missing file raises FileNotFoundError, and anything else that goes wrong a StoreError.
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

# Blobs are moved, and sealed, in pieces of this size. It is part of the format.
PIECE = 1 << 20


class FileInfo(msgspec.Struct, frozen=True):
    size: int
    modified: float | None  # not every store reports it


class Files(Protocol):
    location: Location
    streams: int  # concurrent requests needed to saturate the connection
    span: int  # the largest range for one request, a multiple of PIECE

    def connect(self) -> None:
        """Do the setup that the first request would otherwise wait for."""

    def head_request(self, path: str) -> "HeadRequest | None":
        """A request that finds this file with no client or credentials, if the store has such."""

    def names(self, folder: str) -> list[str]:
        """The names in a folder, uncached. Empty if the folder does not exist."""

    def listing(self, folder: str) -> dict[str, FileInfo]:
        """The files directly in a folder."""

    def read(self, path: str, start: int, end: int) -> bytes:
        """Read a small range, truncated at the end of the file."""

    def pieces(self, path: str, start: int, end: int) -> Iterator[memoryview]:
        """Stream a range. Each piece is valid until the next. No retry and no timeout."""

    def put(self, path: str, data: bytes) -> None:
        """Write a small file."""

    def write(self, path: str, size: int, pieces: Iterable[bytes | memoryview]) -> None:
        """Write or replace a large file. No retry and no timeout."""

    def delete_unfinished(self, path: str) -> None:
        """Delete what unfinished writes of this file left outside the listing."""

    def delete(self, path: str) -> None:
        """Delete a file, if it is there."""

    def delete_folder(self, folder: str) -> None:
        """Delete a snapshot's folder, including unfinished uploads."""


class Transient(StoreError):
    """A failure that is worth retrying."""


def retry(attempts: int, work: Callable[[], T], stop: threading.Event | None = None) -> T:
    for attempt in range(attempts - 1):
        try:
            return work()
        except Transient:
            # Jitter, so that replicas throttled together do not retry together.
            pause = 0.1 * 2**attempt * (1 + time.monotonic_ns() % 997 / 997)
            if (stop or threading.Event()).wait(pause):
                raise
    return work()


def map_requests(files: Files, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Small requests, as many at once as the store takes."""
    return threads.WorkerPool("ray-ckpt-request", files.streams).map(work, items)


def stalled(place: object, seconds: float) -> StoreError:
    return StoreError(
        f"The store {place} made no progress for {seconds:g} s. Check that it is up and "
        "reachable, or raise RAY_CKPT_STORE_TIMEOUT."
    )


def closed_while_reading() -> StoreError:
    return StoreError("The snapshot was closed while it was being read.")


def within(seconds: float, place: object, work: Callable[[], T]) -> T:
    try:
        return threads.within(seconds, work)
    except TimeoutError:
        raise stalled(place, seconds) from None
