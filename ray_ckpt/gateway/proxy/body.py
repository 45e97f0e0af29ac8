"""The body of a request, which can be read while it is still arriving."""

import asyncio
from collections.abc import AsyncIterator


class Body:
    def __init__(self) -> None:
        self.size = 0  # of all that has arrived so far
        self.is_complete = False
        self._unread: list[bytes] = []
        self._arrived = asyncio.Event()

    @property
    def is_read(self) -> bool:
        return self.is_complete and not self._unread

    def add(self, data: bytes, is_last: bool) -> None:
        self.size += len(data)
        self.is_complete = is_last
        self._unread.append(data)
        self._arrived.set()

    async def read_some(self) -> bytes:
        """Returns the unread data that has arrived. If there is none, it waits for some."""
        while not (self._unread or self.is_complete):
            self._arrived.clear()
            await self._arrived.wait()
        data = b"".join(self._unread)
        self._unread.clear()
        return data

    async def read(self) -> bytes:
        """Waits for the end of the body, and returns all of it that is unread."""
        return b"".join([data async for data in self])

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while not self.is_read:
            if data := await self.read_some():
                yield data
