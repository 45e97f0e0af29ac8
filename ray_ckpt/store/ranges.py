"""Copies a snapshot's blobs from the store into files, many ranges at once."""

import itertools
import math
import os
import queue
import threading
import time
from collections.abc import Callable

from ray_ckpt.errors import Damaged, StoreError
from ray_ckpt.snapshot.manifest import Blob
from ray_ckpt.store import layout
from ray_ckpt.store.catalog import Record
from ray_ckpt.store.files import PIECE, Files, retry, stalled

_ATTEMPTS = 6  # about five seconds, in which a store can restart
_IDLE_SECONDS = 5.0
_LEAST_SPAN = 8 * PIECE


class _Copy:
    """One blob on its way. It has its own descriptor, since a stuck request may outlive it."""

    def __init__(self, blob: Blob, fd: int, starts: range) -> None:
        self.blob, self.fd, self.left, self.span = blob, os.dup(fd), len(starts), starts.step
        self.error: BaseException | None = None
        self.over = threading.Event()


class Ranges:
    def __init__(self, files: Files, record: Record, stall: float) -> None:
        self.on_progress: Callable[[], None] = lambda: None
        self._files, self._record, self._stall = files, record, stall
        self._jobs: queue.PriorityQueue[tuple[float, int, _Copy | None, int]]
        self._jobs = queue.PriorityQueue()
        self._order = itertools.count()
        self._mutex = threading.Lock()
        self._workers: set[threading.Thread] = set()
        self._copies: set[_Copy] = set()
        self._progress = 0.0
        self._ended: StoreError | None = None

    def copy(self, blob: Blob, fd: int) -> None:
        """Fill `fd`. With a seal, only authentic bytes reach it."""
        # Long requests cost the least, but one blob alone should keep every stream busy.
        span = max(blob.size // (self._files.streams * PIECE) * PIECE, _LEAST_SPAN)
        starts = range(0, blob.size, min(span, self._files.span))
        with self._mutex:
            if self._ended is not None:
                raise StoreError(str(self._ended))
            if not starts:
                return
            if not self._copies:
                self._progress = time.monotonic()
            self._copies.add(copy := _Copy(blob, fd, starts))
            for start in starts:
                # CRIU cannot begin without all of its blobs, while the GPU takes any that come.
                self._jobs.put((blob.kind == "device", next(self._order), copy, start))
            for _ in range(min(len(starts), self._files.streams - len(self._workers))):
                worker = threading.Thread(target=self._work, name="download", daemon=True)
                worker.start()
                self._workers.add(worker)
        while not copy.over.wait(self._progress + self._stall - time.monotonic()):
            if time.monotonic() - self._progress >= self._stall:
                self._end(stalled(self._files.location, self._stall))
        with self._mutex:
            self._copies.discard(copy)
        if copy.error is not None:
            raise copy.error

    def close(self) -> None:
        deadline = time.monotonic() + 0.5
        for worker in self._end(StoreError("The snapshot was closed while it was being read.")):
            worker.join(max(deadline - time.monotonic(), 0))

    def _end(self, error: StoreError) -> list[threading.Thread]:
        with self._mutex:
            self._ended = self._ended or error
            for copy in self._copies:
                self._fail(copy, error)
            for _ in self._workers:
                self._jobs.put((math.inf, next(self._order), None, 0))
            return list(self._workers)

    def _fail(self, copy: _Copy, error: BaseException) -> None:
        if not copy.over.is_set():
            copy.error = error
            copy.over.set()

    def _work(self) -> None:
        while True:
            try:
                _, _, copy, start = self._jobs.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                copy = None
            if copy is not None:
                self._do(copy, start)
                continue
            with self._mutex:
                if self._ended is not None or self._jobs.empty():
                    self._workers.discard(threading.current_thread())
                    return

    def _do(self, copy: _Copy, start: int) -> None:
        failure = None
        try:
            retry(_ATTEMPTS, lambda: self._range(copy, start), copy.over)
        except Exception as error:
            failure = error
        with self._mutex:
            if failure is not None:
                self._fail(copy, failure)
            copy.left -= 1
            if not copy.left:
                os.close(copy.fd)
                copy.over.set()

    def _range(self, copy: _Copy, offset: int) -> None:
        if copy.over.is_set():
            return
        blob, seal = copy.blob, self._record.seal
        path = f"{self._record.folder}/{layout.blob_file(blob.name)}"
        end = min(offset + copy.span, blob.size)
        try:
            for piece in self._files.pieces(path, offset, end):
                if copy.over.is_set():
                    return
                if len(piece) != min(PIECE, end - offset):
                    raise Damaged(f"The blob {blob.name} is shorter than the manifest says.")
                plain = memoryview(piece if seal is None else seal.recover(blob, offset, piece))
                while plain:
                    written = os.pwrite(copy.fd, plain, offset)
                    plain, offset = plain[written:], offset + written
                self._progress = time.monotonic()
                self.on_progress()
        except FileNotFoundError:
            raise Damaged(f"The blob {blob.name} is missing from the store.") from None
