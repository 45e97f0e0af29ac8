"""Runs large reads and writes of a store side by side, with retries and a limit on stalls."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from ray_ckpt import threads
from ray_ckpt.errors import StoreError
from ray_ckpt.store.files import Files, T, retry, stalled

_STREAMS = 8
_ATTEMPTS = 6
_TICK_SECONDS = 10.0
# Progress shows only for each part of a multipart upload, and no replica waits.
_TIMEOUT_FACTOR = 3


class Transfers:
    """`tick` is called every ten seconds while work runs. An error in it stops the work."""

    def __init__(self, files: Files, stall: float, tick: Callable[[], None] = lambda: None) -> None:
        self._files, self._stall, self._tick = files, stall * _TIMEOUT_FACTOR, tick
        self._stop = threading.Event()
        self._last_progress = self._last_tick = time.monotonic()

    def run(self, work: Callable[[T], None], items: Iterable[T]) -> None:
        """`work` passes its data through `watched`. After an error nothing more can be run."""
        items, workers = list(items), threads.Group("transfer")
        pending, self._last_progress = iter(items), time.monotonic()

        def take() -> None:
            for item in pending:
                self._note_progress()
                retry(_ATTEMPTS, partial(work, item), self._stop)

        try:
            for _ in range(min(_STREAMS, self._files.streams, len(items))):
                workers.spawn(take)
            while not workers.wait(0.2) and not workers.error:
                if time.monotonic() - self._last_progress > self._stall:
                    raise stalled(self._files.location, self._stall)
                if time.monotonic() - self._last_tick > _TICK_SECONDS:
                    self._tick()
                    self._last_tick = time.monotonic()
            workers.raise_error()
        except BaseException:
            self._stop.set()
            workers.wait(min(self._stall, 5))
            raise

    def watched(self, pieces: Iterable[T]) -> Iterator[T]:
        for piece in pieces:
            yield piece
            self._note_progress()

    def _note_progress(self) -> None:
        if self._stop.is_set():
            raise StoreError("The transfer was stopped.")
        self._last_progress = time.monotonic()
