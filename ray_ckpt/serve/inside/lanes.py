"""Gives each thread of a Ray worker that calls the user's class a counterpart in the engine.

Ray decides where each method runs: on one thread, in a pool, on an event loop, or in a concurrency
group. The engine repeats that choice, so the same calls share a thread, and the same calls overlap.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from ray_ckpt.serve.inside.worker import new_loop
from ray_ckpt.workloads.python.inside.thread_pool import ThreadPool, run_forever

T = TypeVar("T")
# A lane is a thread or an event loop of the engine. This says whether it is an event loop, and
# gives its number among the lanes of that kind. Thread 0 is the main thread.
Lane = tuple[bool, int]


class Lanes:
    """Starts each lane when it is first used. Call its methods on the runner's own event loop."""

    def __init__(self, threads: ThreadPool) -> None:
        self._threads = threads
        # It exists before it runs, since a sync `__init__` may keep the loop for its async methods.
        self.first_loop = new_loop()
        self._loops: dict[int, asyncio.AbstractEventLoop] = {}

    async def run(self, lane: Lane, function: Callable[[], T]) -> T:
        """Run a sync function. On an event loop it blocks that loop, as in an async actor."""
        is_loop, number = lane
        if not is_loop:
            result: T = await self._threads.run_on(number, function)
            return result

        async def call() -> T:
            return function()

        return await self.run_async(number, call())

    async def run_async(self, number: int, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the event loop with this number. A cancellation reaches it."""
        if number not in self._loops:
            is_first = number == 0 and not self.first_loop.is_closed()
            self._loops[number] = self.first_loop if is_first else new_loop()
            run_forever(self._loops[number], f"actor-loop-{number}")
        return await on_loop(self._loops[number], coroutine)


async def on_loop(loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, T]) -> T:
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, loop))
