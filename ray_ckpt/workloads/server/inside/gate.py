"""Makes a server's new requests wait while it sleeps."""

import asyncio
from typing import Any


class Gate:
    """ASGI middleware around the whole application. Use it only on the server's event loop."""

    def __init__(self, app: Any) -> None:
        self.app = app
        self._running = 0
        self._open = asyncio.Event()
        self._idle = asyncio.Event()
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
        """Pause new requests. Returns how many others are still running after `timeout` seconds."""
        self._open.clear()
        try:
            async with asyncio.timeout(timeout):
                await self._idle.wait()
        except TimeoutError:
            pass
        return self._running

    async def open(self) -> None:
        self._open.set()
