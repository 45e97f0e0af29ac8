"""The event loop behind an Engine's blocking methods."""

from __future__ import annotations

import asyncio
import concurrent.futures
import os
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


class LoopThread:
    """An event loop on a thread of its own, which finishes what it has accepted."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.pid = os.getpid()
        self._lock = threading.RLock()  # the garbage collector may close a stream at any point
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name="ray-ckpt-engine", daemon=True)
        self._thread.start()

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T] | None:
        if self.pid == os.getpid():
            with self._lock:
                if not self._stopped:
                    return asyncio.run_coroutine_threadsafe(coroutine, self.loop)
        coroutine.close()
        return None

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()

    def _run(self) -> None:
        self.loop.run_forever()
        self.loop.run_until_complete(self._finish())
        self.loop.close()

    async def _finish(self) -> None:
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others)
