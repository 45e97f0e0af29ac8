"""Closes a connection that only listens, when it keeps another model from its turn.

A web page may leave a WebSocket or an event stream open for days. A generation is never closed in
this way, since it is a POST, or a WebSocket on which messages pass.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any

from ray_ckpt.gateway.proxy.request import Send
from ray_ckpt.gateway.request import Request
from ray_ckpt.gateway.responses import ApiError, Message, is_event_stream

_LOOK_SECONDS = 0.25


class _Activity:
    def __init__(self, request: Request, send: Send) -> None:
        self._send = send
        self._receive = request.receive
        self.idle_since: float | None = None  # None unless this is a WebSocket or an event stream

    async def send(self, message: Message) -> None:
        # What a server sends on an event stream does not count, since it may be only a heartbeat.
        if message["type"].startswith("websocket.") or is_event_stream(message):
            self.idle_since = time.monotonic()
        await self._send(message)

    async def receive(self) -> Mapping[str, Any]:
        assert self._receive is not None
        message = await self._receive()
        self.idle_since = time.monotonic()
        return message

    def has_been_idle(self, seconds: float) -> bool:
        return self.idle_since is not None and time.monotonic() >= self.idle_since + seconds


@asynccontextmanager
async def closing_if_idle(
    request: Request, send: Send, seconds: float, is_in_the_way: Callable[[], bool]
) -> AsyncIterator[Send]:
    """Yields the `send` to use. Cancels the block once it has been idle and is in the way."""
    if not (request.is_websocket or request.method == "GET"):
        yield send
        return
    activity = _Activity(request, send)
    if request.receive:
        request.receive = activity.receive

    async def watch(deadline: asyncio.Timeout) -> None:
        while deadline.when() is None:
            await asyncio.sleep(_LOOK_SECONDS)
            if activity.has_been_idle(seconds) and is_in_the_way():
                deadline.reschedule(0)

    try:
        async with asyncio.timeout(None) as deadline:
            watcher = asyncio.create_task(watch(deadline))
            try:
                yield activity.send
            finally:
                watcher.cancel()
    except TimeoutError:
        if not deadline.expired():
            raise
        message = f"This was idle for {seconds:g} s, and its model must make room. Connect again."
        raise ApiError(503, "idle", message) from None
