"""Downloads byte ranges of a store's files into local files, over many connections at once."""

import os
import threading
from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial

from ray_ckpt.store.files import Files, closed_while_reading, retry, stalled
from ray_ckpt.store.pieces import PIECE
from ray_ckpt.store.remote import requests
from ray_ckpt.store.remote.requests import Range
from ray_ckpt.store.remote.workers import Workers
from ray_ckpt.threads import WorkerPool

_ATTEMPTS = 6  # They take about five seconds, which gives a store time to restart.
_IDLE_SECONDS = 5.0  # An idle thread stays this long, so that the next blob reuses its connection.
_SMALLEST_REQUEST = 8 * PIECE
# Linux lets one thread at a time write to a file. Large requests spread the connections of a large
# download over several blobs, and so over several files.
_REQUEST_OF_WORKER = 32 * PIECE


class Ranges:
    """The connections that all blobs of one snapshot share. Several threads may call `copy`."""

    def __init__(self, files: Files, stall_seconds: float, workers: Workers | None) -> None:
        # It is called with the number of bytes that were just written to a local file.
        self.on_progress: Callable[[int], None] = lambda size: None
        self._files = files
        self._workers = workers
        limit = stall_seconds, stalled(files.location, stall_seconds)
        self._pool = WorkerPool(
            "ray-ckpt-download", files.streams, limit, fail_fast=True, idle_seconds=_IDLE_SECONDS
        )

    def copy(self, ranges: list[Range], fd: int, urgent: bool) -> None:
        """Download the ranges into `fd`. Urgent ranges go ahead of other callers' ranges.

        Raises FileNotFoundError if a file is missing, and EOFError if it is too short.
        """
        ended = threading.Event()
        fd_lock = threading.Lock()

        def download(request: list[Range]) -> None:
            # Write through a duplicate: a stuck request may outlive this call, and so `fd`.
            with fd_lock:
                if ended.is_set():
                    return
                duplicate = os.dup(fd)
            try:
                retry(_ATTEMPTS, partial(self._copy_one, request, duplicate, ended), ended)
            finally:
                os.close(duplicate)

        # Large requests are cheapest, but one blob alone should keep every connection busy.
        per_stream = sum(one.size for one in ranges) // (self._files.streams * PIECE) * PIECE
        smallest = _REQUEST_OF_WORKER if self._workers and not urgent else _SMALLEST_REQUEST
        request_size = min(max(per_stream, smallest), self._files.span)
        try:
            self._pool.map(download, requests.group(ranges, request_size), urgent=urgent)
        finally:
            with fd_lock:
                ended.set()

    def close(self) -> None:
        if self._workers:
            self._pool.close(closed_while_reading())  # so that no request is repeated here
            self._workers.close()
        self._pool.close(closed_while_reading(), wait_seconds=0.5)

    def _copy_one(self, request: list[Range], fd: int, ended: threading.Event) -> None:
        # A request that fails in a worker is repeated here, where each kind of failure is handled.
        if self._workers and self._workers.copy(request, fd, self._note_written):
            return
        if ended.is_set():
            raise closed_while_reading()
        with closing(self._pieces(request, ended)) as pieces:
            requests.write_response(request, pieces, fd, self.on_progress)

    def _note_written(self, size: int) -> None:
        self._pool.note_progress()
        self.on_progress(size)

    def _pieces(
        self, request: list[Range], ended: threading.Event
    ) -> Generator[memoryview, None, None]:
        path = request[0].path
        left = sum(one.size for one in request)
        for piece in self._files.pieces(path, request[0].offset, request[0].offset + left):
            if ended.is_set():
                raise closed_while_reading()
            if len(piece) != min(PIECE, left):
                break
            left -= len(piece)
            self._pool.note_progress()
            yield piece
        raise EOFError(path)  # The caller asked for more than has arrived.
