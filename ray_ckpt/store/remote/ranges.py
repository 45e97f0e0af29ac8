"""Copies ranges of a store's files into local files, many at once."""

import itertools
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ray_ckpt.errors import StoreError
from ray_ckpt.store.chunks.parts import write
from ray_ckpt.store.files import PIECE, Files, retry, stalled

_ATTEMPTS = 6  # about five seconds, in which a store can restart
_IDLE_SECONDS = 5.0
_MIN_SPAN = 8 * PIECE


Decode = Callable[[int, memoryview], bytes | memoryview]  # given a piece's offset in its file


class Range(NamedTuple):
    path: str
    offset: int
    size: int
    target: int  # the offset in the local file


class _Copy:
    """One blob's download. It has its own descriptor, since a stuck request may outlive it."""

    def __init__(self, fd: int, count: int, decode: Decode | None) -> None:
        self.fd, self.ranges_left, self.decode = os.dup(fd), count, decode
        self.error: BaseException | None = None
        self.done = threading.Event()


class Ranges:
    def __init__(self, files: Files, stall: float) -> None:
        self.on_progress: Callable[[], None] = lambda: None
        self._files, self._stall = files, stall
        self._jobs: queue.PriorityQueue[tuple[float, int, _Copy | None, Range | None]]
        self._jobs = queue.PriorityQueue()
        self._order = itertools.count()
        self._mutex = threading.Lock()
        self._workers: set[threading.Thread] = set()
        self._copies: set[_Copy] = set()
        self._last_progress = 0.0
        self._abort_error: StoreError | None = None

    def copy(
        self, ranges: list[Range], fd: int, *, urgent: bool, decode: Decode | None = None
    ) -> None:
        """Raises FileNotFoundError if a file is missing, and EOFError if it is too short."""
        # Large requests are cheapest, but one blob alone should keep every stream busy.
        each = sum(one.size for one in ranges) // (self._files.streams * PIECE) * PIECE
        requests = list(_split(ranges, min(max(each, _MIN_SPAN), self._files.span)))
        with self._mutex:
            if self._abort_error is not None:
                raise StoreError(str(self._abort_error))
            if not requests:
                return
            if not self._copies:
                self._last_progress = time.monotonic()
            self._copies.add(copy := _Copy(fd, len(requests), decode))
            for request in requests:
                self._jobs.put((not urgent, next(self._order), copy, request))
            for _ in range(min(len(requests), self._files.streams - len(self._workers))):
                worker = threading.Thread(target=self._work, name="download", daemon=True)
                worker.start()
                self._workers.add(worker)
        while not copy.done.wait(self._last_progress + self._stall - time.monotonic()):
            if time.monotonic() - self._last_progress >= self._stall:
                self._abort(stalled(self._files.location, self._stall))
        with self._mutex:
            self._copies.discard(copy)
        if copy.error is not None:
            raise copy.error

    def close(self) -> None:
        deadline = time.monotonic() + 0.5
        for worker in self._abort(StoreError("The snapshot was closed while it was being read.")):
            worker.join(max(deadline - time.monotonic(), 0))

    def _abort(self, error: StoreError) -> list[threading.Thread]:
        with self._mutex:
            self._abort_error = self._abort_error or error
            for copy in self._copies:
                self._fail(copy, error)
            for _ in self._workers:
                self._jobs.put((math.inf, next(self._order), None, None))
            return list(self._workers)

    def _fail(self, copy: _Copy, error: BaseException) -> None:
        if not copy.done.is_set():
            copy.error = error
            copy.done.set()

    def _work(self) -> None:
        while True:
            try:
                _, _, copy, request = self._jobs.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                copy = request = None
            if copy and request:
                self._copy_with_retries(copy, request)
                continue
            with self._mutex:
                if self._abort_error is not None or self._jobs.empty():
                    self._workers.discard(threading.current_thread())
                    return

    def _copy_with_retries(self, copy: _Copy, request: Range) -> None:
        failure = None
        try:
            retry(_ATTEMPTS, lambda: self._copy_range(copy, request), copy.done)
        except Exception as error:
            failure = error
        with self._mutex:
            if failure is not None:
                self._fail(copy, failure)
            copy.ranges_left -= 1
            if not copy.ranges_left:
                os.close(copy.fd)
                copy.done.set()

    def _copy_range(self, copy: _Copy, request: Range) -> None:
        if copy.done.is_set():
            return
        path, offset, size, target = request
        done = 0
        for piece in self._files.pieces(path, offset, offset + size):
            if copy.done.is_set():
                return
            if len(piece) != min(PIECE, size - done):
                raise EOFError(path)
            write(
                copy.fd, target + done, copy.decode(offset + done, piece) if copy.decode else piece
            )
            done += len(piece)
            self._last_progress = time.monotonic()
            self.on_progress()


def _split(ranges: list[Range], span: int) -> Iterator[Range]:
    for path, offset, size, target in ranges:
        for at in range(0, size, span):
            yield Range(path, offset + at, min(span, size - at), target + at)
