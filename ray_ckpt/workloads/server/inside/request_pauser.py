"""Makes a server's new requests wait while it sleeps, except those that monitor it."""

import asyncio
from contextlib import suppress
from typing import Any

# The pauser answers these itself, because SGLang generates a token for a health check.
_HEALTH_CHECKS = ("/health", "/health_generate", "/ping")
# Both servers answer these from the HTTP server's own memory.
_NEED_NO_GPU = ("/metrics", "/version", "/v1/models")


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
        if not self._unpaused.is_set() and scope.get("method") in ("GET", "HEAD"):
            path = scope["path"].removeprefix(scope.get("root_path", "")).rstrip("/")
            if path in _HEALTH_CHECKS:
                return await _answer_healthy(send)
            if path in _NEED_NO_GPU:
                await self.app(scope, receive, send)
                return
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


async def _answer_healthy(send: Any) -> None:
    headers = [(b"content-length", b"0")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body"})
