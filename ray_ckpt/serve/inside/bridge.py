"""The engine's way to the shell. Any thread may use it, also while the user's loop is blocked."""

from __future__ import annotations

import asyncio
import concurrent.futures
import os
import socket
from collections.abc import Coroutine
from typing import Any, TypeVar

from ray_ckpt.engine.link import Call, Link, Message
from ray_ckpt.engine.threads import run_forever
from ray_ckpt.engine.wire import Codec, Packed
from ray_ckpt.errors import Unsupported

T = TypeVar("T")


class Bridge:
    def __init__(self, codec: Codec) -> None:
        self.codec = codec
        self.loop = asyncio.new_event_loop()
        self._link: Link | None = None
        self._pid = os.getpid()
        run_forever(self.loop, "engine-bridge")

    @property
    def connected(self) -> bool:
        return self._link is not None and self._pid == os.getpid()

    async def attach(self, sock: socket.socket | None) -> None:
        async def change() -> None:
            if self._link:
                self._link.close()
            self._link = Link(sock, self.codec, {"ping": ping}, owner=False) if sock else None

        await asyncio.wrap_future(self.submit(change()))

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        if self._pid != os.getpid():
            coroutine.close()
            raise Unsupported("Only the engine's main process can reach Ray Serve, not its forks.")
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def open(self, target: str, *args: Any) -> Call:
        """On the bridge's loop."""
        if self._link is None:
            raise ConnectionError("The engine is being captured, and cannot reach Ray Serve now.")
        return self._link.open(self.codec.pack((target, args)))

    async def answer(self, target: str, *args: Any) -> Message:
        with self.open(target, *args) as call:
            return await call.receive()

    def call(self, target: str, *args: Any) -> Any:
        return self.submit(self.answer(target, *args)).result().value()

    def notify(self, target: str, *args: Any) -> None:
        if self.connected:
            self.loop.call_soon_threadsafe(self._notify, self.codec.pack((target, args)))

    def _notify(self, request: Packed) -> None:
        if self._link:
            self._link.notify(request)


async def ping(_: Call) -> None:
    pass
