"""Holds back new work on an event loop, and waits for the work that has begun."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


class Gate:
    """Use it only on one event loop."""

    def __init__(self) -> None:
        self._running = 0
        self._opened = asyncio.Event()
        self._idle = asyncio.Event()
        self._opened.set()
        self._idle.set()

    @property
    def is_open(self) -> bool:
        return self._opened.is_set()

    async def run(self, work: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any) -> T:
        """Wait until the gate is open, and then do the work."""
        while not self.is_open:
            await self._opened.wait()
        self._running += 1
        self._idle.clear()
        try:
            return await work(*args, **kwargs)
        finally:
            self._running -= 1
            if not self._running:
                self._idle.set()

    async def close(self, timeout: float | None) -> int:
        """Returns how many calls of `run` are still at work after `timeout` seconds."""
        self._opened.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._idle.wait()
        return self._running

    async def open(self) -> None:
        self._opened.set()
