"""Holds a server's new requests while it is suspended."""

import asyncio
from typing import Any


class Gate:
    """An ASGI layer in front of all others. Use it on the server's event loop."""

    def __init__(self, app: Any) -> None:
        self.app, self._running = app, 0
        self._open, self._idle = asyncio.Event(), asyncio.Event()
        self._open.set()
        self._idle.set()

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        while not self._open.is_set():
            await self._open.wait()
        self._running += 1
        self._idle.clear()
        try:
            await self.app(scope, receive, send)
        finally:
            self._running -= 1
            if not self._running:
                self._idle.set()

    async def close(self, timeout: float | None) -> int:
        """Returns how many requests are still running after `timeout` seconds."""
        self._open.clear()
        try:
            async with asyncio.timeout(timeout):
                await self._idle.wait()
        except TimeoutError:
            pass
        return self._running

    async def open(self) -> None:
        self._open.set()
