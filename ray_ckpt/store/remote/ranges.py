"""Downloads byte ranges of a store's files into local files, over many connections at once."""

import os
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from ray_ckpt.store.chunks.parts import write
from ray_ckpt.store.files import PIECE, Files, closed_while_reading, retry, stalled
from ray_ckpt.threads import WorkerPool

_ATTEMPTS = 6  # They take about five seconds, which gives a store time to restart.
_IDLE_SECONDS = 5.0  # An idle thread stays this long, so that the next blob reuses its connection.
_SMALLEST_REQUEST = 8 * PIECE

# Takes a piece's offset in the store's file and its stored bytes, and returns the bytes to write.
Decode = Callable[[int, memoryview], bytes | memoryview]


class Range(NamedTuple):
    path: str
    offset: int
    size: int
    target: int  # The offset in the local file.


class Ranges:
    """The connections that all blobs of one snapshot share. Several threads may call `copy`."""

    def __init__(self, files: Files, stall_seconds: float) -> None:
        self.on_progress: Callable[[], None] = lambda: None
        self._files = files
        limit = stall_seconds, stalled(files.location, stall_seconds)
        self._pool = WorkerPool(
            "ray-ckpt-download", files.streams, limit, fail_fast=True, idle_seconds=_IDLE_SECONDS
        )

    def copy(self, ranges: list[Range], fd: int, urgent: bool, decode: Decode | None) -> None:
        """Download the ranges into `fd`. Urgent ranges go ahead of other callers' ranges.

        Raises FileNotFoundError if a file is missing, and EOFError if it is too short.
        """
        ended = threading.Event()
        fd_lock = threading.Lock()

        def download(request: Range) -> None:
            # Write through a duplicate: a stuck request may outlive this call, and so `fd`.
            with fd_lock:
                if ended.is_set():
                    return
                duplicate = os.dup(fd)
            try:
                retry(_ATTEMPTS, partial(self._copy_one, request, duplicate, decode, ended), ended)
            finally:
                os.close(duplicate)

        # Large requests are cheapest, but one blob alone should keep every connection busy.
        per_stream = sum(one.size for one in ranges) // (self._files.streams * PIECE) * PIECE
        request_size = min(max(per_stream, _SMALLEST_REQUEST), self._files.span)
        try:
            self._pool.map(download, _split(ranges, request_size), urgent=urgent)
        finally:
            with fd_lock:
                ended.set()

    def close(self) -> None:
        self._pool.close(closed_while_reading(), wait_seconds=0.5)

    def _copy_one(
        self, request: Range, fd: int, decode: Decode | None, ended: threading.Event
    ) -> None:
        path, offset, size, target = request
        done = 0
        for piece in self._files.pieces(path, offset, offset + size):
            if ended.is_set():
                return
            if len(piece) != min(PIECE, size - done):
                raise EOFError(path)
            write(fd, target + done, decode(offset + done, piece) if decode else piece)
            done += len(piece)
            self._pool.note_progress()
            self.on_progress()


def _split(ranges: list[Range], most: int) -> Iterator[Range]:
    for path, offset, size, target in ranges:
        for at in range(0, size, most):
            yield Range(path, offset + at, min(most, size - at), target + at)
