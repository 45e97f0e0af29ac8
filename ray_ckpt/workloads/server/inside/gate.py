"""Holds back new work on an event loop, and waits for the work that has begun."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


class Gate:
    """Use it only on one event loop."""

    def __init__(self) -> None:
        self._tickets: set[object] = set()  # one for each piece of work that is running
        self._opened = asyncio.Event()
        self._idle = asyncio.Event()
        self._opened.set()
        self._idle.set()

    @property
    def is_open(self) -> bool:
        return self._opened.is_set()

    async def enter(self) -> object:
        """Wait until the gate is open. The work counts as running until its ticket leaves."""
        while not self.is_open:
            await self._opened.wait()
        self._tickets.add(ticket := object())
        self._idle.clear()
        return ticket

    def leave(self, ticket: object) -> None:
        """It may be called more than once."""
        self._tickets.discard(ticket)
        if not self._tickets:
            self._idle.set()

    async def run(self, work: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any) -> T:
        ticket = await self.enter()
        try:
            return await work(*args, **kwargs)
        finally:
            self.leave(ticket)

    async def close(self, timeout: float | None) -> int:
        """Returns how many pieces of work are still running after `timeout` seconds."""
        self._opened.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._idle.wait()
        return len(self._tickets)

    async def open(self) -> None:
        self._opened.set()
