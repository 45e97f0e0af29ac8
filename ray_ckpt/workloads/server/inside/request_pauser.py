"""Makes a server's new requests wait while it sleeps."""

import asyncio
from contextlib import suppress
from typing import Any


class RequestPauser:
    """ASGI middleware around the whole application. Use it only on the server's event loop."""

    def __init__(self, app: Any) -> None:
        self.app = app
        self._running = 0
        self._unpaused = asyncio.Event()
        self._idle = asyncio.Event()
        self._unpaused.set()
        self._idle.set()

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        while not self._unpaused.is_set():
            await self._unpaused.wait()
        self._running += 1
        self._idle.clear()
        try:
            await self.app(scope, receive, send)
        finally:
            self._running -= 1
            if not self._running:
                self._idle.set()

    async def pause(self, timeout: float | None) -> int:
        """Pause new requests. Returns how many others are still running after `timeout` seconds."""
        self._unpaused.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._idle.wait()
        return self._running

    async def unpause(self) -> None:
        self._unpaused.set()
