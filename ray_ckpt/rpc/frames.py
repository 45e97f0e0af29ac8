"""Sends and receives a Link's messages, as frames over a non-blocking socket.

A frame is a header, a description of each large buffer, the pickle, and then the buffers. Large
buffers are written and read in place, without a copy. Those in shared memory are not written at
all: they are lent, and the receiver gives each back with a frame of its own.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import socket
import struct
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from ray_ckpt.rpc.codec import Buffer, Packed

if TYPE_CHECKING:
    from ray_ckpt.rpc.shared_memory import SharedMemory

# The kind of message, Packed.plain, the call's number, the pickle's size and the number of buffers.
_HEADER = struct.Struct("<B?QQI")
# A buffer's size, its place in shared memory and its loan's number. Both are 0 if it is not lent.
_BUFFER = struct.Struct("<QQQ")
_GIVE_BACK = 255  # The kind of frame that ends a loan. The loan's number stands for the call's.
_SCRATCH = 64 * 1024
_SOCKET_BUFFER = 4 * 1024 * 1024
_PARTS_AT_ONCE = 512  # The kernel accepts at most 1024 in one sendmsg.


class Frames:
    """One end of the socket, which may be used only on the event loop that created it.

    `on_frame` gets each frame's kind, call number and value. `on_end` is called once, if the other
    end goes away.
    """

    def __init__(
        self,
        sock: socket.socket,
        on_frame: Callable[[int, int, Packed], None],
        on_end: Callable[[], None],
    ) -> None:
        self.memory: SharedMemory | None = None  # Set it at both ends before anything is lent.
        self._loans = itertools.count(1)
        self._socket = sock
        self._on_frame = on_frame
        self._on_end = on_end
        self._loop = asyncio.get_running_loop()
        self._unsent: deque[Buffer | asyncio.Future[None]] = deque()
        self._has_unsent_views = False
        self._scratch = memoryview(bytearray(_SCRATCH))
        self._parser: Iterator[bytearray] = iter(())
        # The rest of the buffer that is being filled. It is empty between frames.
        self._wanted = memoryview(b"")
        self._open = True
        sock.setblocking(False)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
        self._loop.add_reader(sock.fileno(), self._read)

    def write(self, kind: int, call: int, packed: Packed) -> None:
        if not self._open:
            return
        chunks, buffers, plain = packed
        size = sum(map(len, chunks))
        head = _HEADER.pack(kind, plain, call, size, len(buffers))
        if buffers:
            loans = [self._lend(buffer) for buffer in buffers]
            pairs = list(zip(buffers, loans, strict=True))
            head += b"".join(_BUFFER.pack(len(buffer), *loan) for buffer, loan in pairs)
            buffers = [buffer for buffer, (place, _) in pairs if not place]
            size += sum(map(len, buffers))
        parts = (head, *chunks, *buffers)
        self._has_unsent_views |= size >= _SCRATCH // 2
        if self._unsent:
            self._unsent.extend(parts)
            return
        try:
            sent = self._socket.sendmsg(parts[:_PARTS_AT_ONCE], (), socket.MSG_NOSIGNAL)
        except OSError:
            sent = 0  # `_writable` tries again, and tells a full socket from a broken one.
        if sent < len(head) + size:
            self._unsent.extend(parts)
            self._advance(sent)
            self._loop.add_writer(self._socket.fileno(), self._writable)

    async def flush(self) -> None:
        """Wait until all that was written has been sent, so that its buffers may be changed."""
        if self._unsent:
            self._unsent.append(sent := self._loop.create_future())
            await sent

    def copy_unsent(self) -> None:
        """Copy the buffers that are still to be sent, so that they may be changed at once."""
        if self._has_unsent_views:
            self._has_unsent_views = False
            self._unsent = deque(map(_unchanging, self._unsent))

    def close(self) -> None:
        if self._open:
            self._open = False
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())
            self._socket.close()
            self._drop_unsent()

    def _lend(self, buffer: Buffer) -> tuple[int, int]:
        """Return the buffer's place and the number of its loan, or zeros if it must be written."""
        if not self.memory or not (place := self.memory.place_of(buffer)):
            return 0, 0
        loan = next(self._loans)
        self.memory.lent[loan] = buffer
        return place, loan

    def _borrow(self, size: int, place: int, loan: int) -> memoryview:
        assert self.memory is not None
        return self.memory.view(place, size, functools.partial(self._give_back, loan))

    def _give_back(self, loan: int) -> None:
        """Any thread may call this."""
        with contextlib.suppress(RuntimeError):  # the event loop is closed
            self._loop.call_soon_threadsafe(self.write, _GIVE_BACK, loan, Packed((), (), True))

    def _deliver(self, kind: int, call: int, packed: Packed) -> None:
        if kind != _GIVE_BACK:
            self._on_frame(kind, call, packed)
        elif self.memory:
            del self.memory.lent[call]

    def _drop_unsent(self) -> None:
        for part in self._unsent:
            if isinstance(part, asyncio.Future) and not part.done():
                part.set_result(None)
        self._unsent.clear()

    def _writable(self) -> None:
        parts = itertools.islice(self._unsent, _PARTS_AT_ONCE)
        data = [part for part in parts if not isinstance(part, asyncio.Future)]
        try:
            self._advance(self._socket.sendmsg(data, (), socket.MSG_NOSIGNAL) if data else 0)
        except BlockingIOError:
            pass
        except OSError:
            self._drop_unsent()  # `_read` reports the end, after it has delivered any last answers.
        if not self._unsent:
            self._loop.remove_writer(self._socket.fileno())

    def _advance(self, sent: int) -> None:
        """Remove `sent` bytes from the queue, and wake the `flush` calls that waited for them."""
        unsent = self._unsent
        while unsent:
            part = unsent[0]
            if isinstance(part, asyncio.Future):
                if not part.done():
                    part.set_result(None)
            elif len(part) > sent:
                unsent[0] = memoryview(part)[sent:]
                return
            else:
                sent -= len(part)
            unsent.popleft()

    def _read(self) -> None:
        direct = len(self._wanted) >= _SCRATCH
        try:
            count = self._socket.recv_into(self._wanted if direct else self._scratch)
        except BlockingIOError:
            return
        except OSError:
            count = 0
        if not count:
            self.close()
            self._on_end()
        elif direct:
            self._filled(count)
        else:
            at = 0
            while at < count:
                at = self._continue_frame(at, count) if self._wanted else self._frame(at, count)

    def _frame(self, at: int, end: int) -> int:
        """Start a frame at offset `at` of the received bytes, and return the offset reached.

        Most frames are small and arrive whole. Those are delivered without the parser.
        """
        if (body := at + _HEADER.size) <= end:
            kind, plain, call, size, buffers = _HEADER.unpack_from(self._scratch, at)
            if not buffers and body + size <= end:
                data = self._scratch[body : body + size].tobytes()
                self._deliver(kind, call, Packed((data,), (), plain))
                return body + len(data)
        self._parser = self._parse()
        self._filled(0)
        return at

    def _continue_frame(self, at: int, end: int) -> int:
        step = min(end - at, len(self._wanted))
        self._wanted[:step] = self._scratch[at : at + step]
        self._filled(step)
        return at + step

    def _filled(self, count: int) -> None:
        self._wanted = self._wanted[count:]
        while not self._wanted:
            if (buffer := next(self._parser, None)) is None:
                # Drop our view of the last buffer, which now belongs to the frame's receiver.
                self._wanted = memoryview(b"")
                return
            self._wanted = memoryview(buffer)

    def _parse(self) -> Iterator[bytearray]:
        """Yield each buffer of one frame for the socket to fill, and then deliver the frame."""
        yield (head := bytearray(_HEADER.size))
        kind, plain, call, size, count = _HEADER.unpack(head)
        yield (described := bytearray(_BUFFER.size * count))
        buffers = [
            self._borrow(length, place, loan) if place else bytearray(length)
            for length, place, loan in _BUFFER.iter_unpack(described)
        ]
        yield (body := bytearray(size))
        yield from (buffer for buffer in buffers if isinstance(buffer, bytearray))
        self._deliver(kind, call, Packed((body,), buffers, plain))


def _unchanging(part: Buffer | asyncio.Future[None]) -> Buffer | asyncio.Future[None]:
    if isinstance(part, asyncio.Future) or isinstance(memoryview(part).obj, bytes):
        return part
    return bytes(part)
