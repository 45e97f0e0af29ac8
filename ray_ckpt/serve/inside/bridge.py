"""The engine's connection for calling its owner. The calls go to serve/services.py."""

from __future__ import annotations

import asyncio
import concurrent.futures
import os
import socket
from collections.abc import Coroutine
from typing import Any, TypeVar

from ray_ckpt.errors import Unsupported
from ray_ckpt.rpc.codec import Codec, Packed
from ray_ckpt.rpc.link import Args, Call, Link, Message, Method
from ray_ckpt.serve.services import Services
from ray_ckpt.workloads.python.inside.thread_pool import run_forever

T = TypeVar("T")


class Bridge:
    """Has an event loop of its own, so any thread may use it, even while the user's loop blocks."""

    def __init__(self, codec: Codec) -> None:
        self.codec = codec
        self.loop = asyncio.new_event_loop()
        self._link: Link | None = None
        self._pid = os.getpid()
        run_forever(self.loop, "engine-bridge")

    @property
    def connected(self) -> bool:
        """False during a capture, and in a forked child of the engine."""
        return self._link is not None and self._pid == os.getpid()

    async def attach(self, sock: socket.socket | None) -> None:
        """Use this socket from now on. None disconnects the bridge."""

        async def change() -> None:
            if self._link:
                self._link.close()
            self._link = Link(sock, self.codec, self, owner=False) if sock else None

        await asyncio.wrap_future(self.submit(change()))

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        """Run a coroutine on the bridge's event loop."""
        if self._pid != os.getpid():
            coroutine.close()
            raise Unsupported("Only the engine's main process can reach Ray, not its forks.")
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def open(self, method: Method[*Args, Any], *args: *Args) -> Call:
        """Start a call. This must run on the bridge's event loop."""
        if self._link is None:
            raise ConnectionError("The engine is being captured, and cannot reach Ray now.")
        return self._link.open(self._link.request(method, *args))

    async def answer(self, method: Method[*Args, Any], *args: *Args) -> Message:
        with self.open(method, *args) as call:
            return await call.receive()

    def call(self, method: Method[*Args, T], *args: *Args) -> T:
        """Make a call, and block this thread until its result arrives."""
        result: T = self.submit(self.answer(method, *args)).result().value()
        return result

    def notify(self, method: Method[*Args, Any], *args: *Args) -> None:
        """Make a call that has no answer. It is dropped if the bridge is not connected."""
        if self.connected and (link := self._link):
            self.loop.call_soon_threadsafe(self._notify, link.request(method, *args))

    async def flush(self) -> None:
        """Wait until the owner has received all logs and metrics so far."""
        await asyncio.wrap_future(self.submit(self.answer(Services.on_sync)))

    async def on_ping(self, _: Call) -> None:
        """Answers the owner's health check, which must not wait for the user's event loop."""

    def _notify(self, request: Packed) -> None:
        if self._link:
            self._link.notify(request)
