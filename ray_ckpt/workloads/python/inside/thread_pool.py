"""The threads of an engine: event loops, and those that run the user's sync code."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import os
import queue
import threading
import traceback
from collections.abc import Callable
from typing import Any

_Jobs = queue.SimpleQueue[Callable[[], None]]


def run_forever(loop: asyncio.AbstractEventLoop, name: str) -> None:
    """Run `loop` on a new thread. An engine whose loop ends could only hang, so it exits."""

    def run() -> None:
        asyncio.set_event_loop(loop)
        try:
            loop.run_forever()
        except BaseException:
            traceback.print_exc()
        os._exit(1)

    threading.Thread(target=run, name=name, daemon=True).start()


class ThreadPool:
    """A pool that prefers the main thread, so that calls made one at a time all run there.

    They then see what `__init__` left in thread-local state, such as torch's grad mode and
    compiled CUDA graphs, as they would in an ordinary script.
    """

    def __init__(self) -> None:
        self._main = _Jobs()
        self._idle = [self._main]  # changed only on the loop
        self._numbered = {0: self._main}
        self._running: set[asyncio.Future[Any]] = set()

    def run_on_main_thread(self) -> None:
        self._work(self._main)

    async def run(self, function: Callable[[], Any]) -> Any:
        """Run a function on an idle thread, with the caller's context variables."""
        jobs = self._idle.pop() if self._idle else self._spawn()

        def now_idle() -> None:
            self._idle.insert(len(self._idle) if jobs is self._main else 0, jobs)

        in_context = functools.partial(contextvars.copy_context().run, function)
        return await self._run(jobs, in_context, now_idle)

    async def run_on(self, number: int, function: Callable[[], Any]) -> Any:
        """Run a function on the thread with this number, in its turn. The main thread is 0.

        The function has that thread's own context variables, which last from call to call.
        """
        if number not in self._numbered:
            self._numbered[number] = self._spawn()
        return await self._run(self._numbered[number], function, lambda: None)

    async def _run(
        self, jobs: _Jobs, function: Callable[[], Any], on_end: Callable[[], None]
    ) -> Any:
        loop = asyncio.get_running_loop()
        done: asyncio.Future[tuple[Any, BaseException | None]] = loop.create_future()

        def job() -> None:
            try:
                loop.call_soon_threadsafe(finish, function(), None)
            except BaseException as error:
                loop.call_soon_threadsafe(finish, None, error)

        def finish(result: Any, error: BaseException | None) -> None:
            on_end()
            self._running.discard(done)
            done.set_result((result, error))

        self._running.add(done)
        jobs.put(job)
        result, error = await asyncio.shield(done)
        if error is not None:
            raise error
        return result

    async def idle(self) -> None:
        """Wait for every job. A cancelled call's thread runs on until its function returns."""
        while self._running:
            await asyncio.wait(self._running)

    def _spawn(self) -> _Jobs:
        jobs = _Jobs()
        threading.Thread(target=self._work, args=(jobs,), daemon=True).start()
        return jobs

    @staticmethod
    def _work(jobs: _Jobs) -> None:
        while True:
            jobs.get()()
