"""Obtains blobs ahead of their readers, within a budget of bytes."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence

from ray_ckpt.snapshot.manifest import Blob

_AHEAD = 16  # blobs for each reader, however small they are


class Pipeline:
    """The budget covers what is on its way or not yet taken, for all readers together."""

    def __init__(self, obtain: Callable[[Blob], int], budget: int) -> None:
        self._obtain, self._budget = obtain, budget
        self._changed = threading.Condition()
        self._threads: set[threading.Thread] = set()

    def run(self, blobs: Sequence[Blob]) -> Generator[tuple[Blob, int], None, None]:
        reader = _Reader(blobs)
        try:
            for _ in blobs:
                with self._changed:
                    self._start(reader)
                    while not reader.ready:
                        self._changed.wait()
                        self._start(reader)
                    blob, outcome = reader.ready.popleft()
                    reader.ahead -= 1
                    self._refund(blob)
                    if isinstance(outcome, BaseException):
                        raise outcome
                    self._start(reader)
                yield blob, outcome
        finally:
            with self._changed:
                reader.gone = True
                self._drop(reader)

    def join(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._threads, seconds)

    def _start(self, reader: "_Reader") -> None:
        # Each reader may always have one, or a paused reader could starve the others.
        while reader.waiting and reader.ahead < _AHEAD:
            if reader.ahead and reader.waiting[0].size > self._budget:
                return
            blob = reader.waiting.popleft()
            thread = threading.Thread(target=self._get, args=(reader, blob), daemon=True)
            thread.start()
            self._threads.add(thread)
            self._budget -= blob.size
            reader.ahead += 1

    def _get(self, reader: "_Reader", blob: Blob) -> None:
        outcome: int | BaseException
        try:
            outcome = self._obtain(blob)
        except BaseException as error:
            outcome = error
        with self._changed:
            reader.ready.append((blob, outcome))
            if reader.gone:
                self._drop(reader)
            self._threads.discard(threading.current_thread())
            self._changed.notify_all()

    def _drop(self, reader: "_Reader") -> None:
        while reader.ready:
            blob, outcome = reader.ready.popleft()
            self._refund(blob)
            if isinstance(outcome, int):
                os.close(outcome)

    def _refund(self, blob: Blob) -> None:
        self._budget += blob.size
        self._changed.notify_all()


class _Reader:
    def __init__(self, blobs: Sequence[Blob]) -> None:
        self.waiting = deque(blobs)
        self.ready: deque[tuple[Blob, int | BaseException]] = deque()
        self.ahead = 0
        self.gone = False
