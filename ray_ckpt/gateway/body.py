"""Reads a request as fast as it comes, since a client's leaving shows only after its last byte."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

from ray_ckpt.gateway.responses import ApiError
from ray_ckpt.sizes import show_size

Receive = Callable[[], Awaitable[Mapping[str, Any]]]
STALL_SECONDS = 60  # a client that neither sends nor reads would keep other models from waking


class Body:
    def __init__(self, receive: Receive, limit: int) -> None:
        self._receive, self._limit, self._size = receive, limit, 0
        self._chunks: deque[bytes] = deque()
        self._arrived = asyncio.Event()
        self._is_complete = False
        self.error: ApiError | None = None  # why it was given up, unless the client left

    @property
    def is_read(self) -> bool:
        return self._is_complete and not self._chunks

    def check_size(self, size: int) -> None:
        if size > self._limit:
            limit = show_size(self._limit)
            message = f"The request is larger than {limit}, the gateway's max_request_size."
            raise ApiError(413, "request_too_large", message)

    async def receive_all(self) -> None:
        """Returns when the request must be given up."""
        try:
            while not self._is_complete:
                async with asyncio.timeout(STALL_SECONDS):
                    message = await self._receive()
                if message["type"] != "http.request":
                    return
                self._size += len(data := message.get("body", b""))
                self.check_size(self._size)
                self._chunks.append(data)
                self._is_complete = not message.get("more_body")
                self._arrived.set()
            while (await self._receive())["type"] == "http.request":
                pass
        except TimeoutError:
            self.error = ApiError(408, "timeout", f"Nothing was sent for {STALL_SECONDS} s.")
        except ApiError as error:
            self.error = error

    async def read_some(self) -> bytes:
        """All that has arrived. Waits for more if there is none."""
        while not (self._chunks or self._is_complete):
            self._arrived.clear()
            await self._arrived.wait()
        data = b"".join(self._chunks)
        self._chunks.clear()
        return data

    async def read(self) -> bytes:
        return b"".join([data async for data in self])

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while not self.is_read:
            if data := await self.read_some():
                yield data
