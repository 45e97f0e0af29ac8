"""Holds back new work on an event loop, and waits for the work that has begun."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


class Gate:
    """Use it only on one event loop."""

    def __init__(self) -> None:
        self._entries: set[object] = set()  # one for each piece of work that is running
        self._opened = asyncio.Event()
        self._idle = asyncio.Event()
        self._opened.set()
        self._idle.set()

    @property
    def is_open(self) -> bool:
        return self._opened.is_set()

    async def enter(self) -> object:
        """Wait until the gate is open. The work counts as running until `leave` gets the result."""
        while not self.is_open:
            await self._opened.wait()
        self._entries.add(entry := object())
        self._idle.clear()
        return entry

    def leave(self, entry: object) -> None:
        """It may be called more than once."""
        self._entries.discard(entry)
        if not self._entries:
            self._idle.set()

    async def run(self, work: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any) -> T:
        """Do the work to its end, even if the caller is cancelled: it may have started a thread."""
        entry = await self.enter()
        task = asyncio.ensure_future(work(*args, **kwargs))
        task.add_done_callback(lambda _: self.leave(entry))
        return await asyncio.shield(task)

    async def close(self, timeout: float | None) -> int:
        """Returns how many pieces of work are still running after `timeout` seconds."""
        self._opened.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._idle.wait()
        return len(self._entries)

    async def open(self) -> None:
        """It is a coroutine so that another thread can have the loop run it."""
        self._opened.set()
