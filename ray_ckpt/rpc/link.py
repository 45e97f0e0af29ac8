"""Calls in both directions over one socket, any number at once.

A call opens with a request and ends with a result, an error or a cancellation. In between, each
side may send the other a stream of items. A sender waits once it is a window of bytes ahead of its
reader, until the reader sends a credit for the bytes that it has consumed.
"""

from __future__ import annotations

import asyncio
import contextvars
import itertools
import socket
import sys
from collections import deque
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, TypeVarTuple

from ray_ckpt.errors import EngineDied
from ray_ckpt.rpc import failures
from ray_ckpt.rpc.codec import Codec, Packed
from ray_ckpt.rpc.frames import Frames

if TYPE_CHECKING:
    from ray_ckpt.rpc.shared_memory import SharedMemory

T = TypeVar("T")
Args = TypeVarTuple("Args")
# A method of the other end's receiver. It takes the Call, then the request's arguments.
Method = Callable[[Any, "Call", *Args], Awaitable[T]]

_OPEN, _NOTIFY, _ITEM, _CREDIT, _RESULT, _ERROR, _CANCEL = range(7)
_NOTHING = Packed((), (), True)
_WINDOW = 2 * 1024 * 1024
# An item counts as at least this many bytes, so that at most 32 small items are unread.
_LEAST_COST = _WINDOW // 32


class CallEnded(ConnectionError):
    """The call is over, so nothing more can be sent or received."""


class Message(NamedTuple):
    """An item, a result or an error, still pickled.

    Its reader loads it, so that a value which fails to load harms no other call.
    """

    kind: int
    packed: Packed

    @property
    def last(self) -> bool:
        return self.kind != _ITEM

    @property
    def failed(self) -> bool:
        return self.kind == _ERROR

    def value(self) -> Any:
        if self.kind == _ERROR:
            raise failures.decode(self.packed.load())
        return self.packed.load()


class Call:
    """One side of a call. As a context manager, it cancels the call if that is still running."""

    def __init__(self, link: Link, number: int) -> None:
        self._link = link
        self._number = number
        self._inbox: deque[Message] = deque()
        self._waiters: list[asyncio.Future[None]] = []
        self._ahead = 0
        self._unreported = 0  # the bytes that we have consumed, and not yet told the sender of
        self._ended = False
        self._task: asyncio.Task[None] | None = None

    def __enter__(self) -> Call:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    async def send(self, item: Any) -> None:
        """Send an item, which may be Packed already. Waits while the reader is behind."""
        packed = item if type(item) is Packed else self._link.codec.pack(item)
        while self._ahead >= _WINDOW and not self._ended:
            await self._change()
        if self._ended:
            raise self._why_ended()
        self._ahead += max(packed.size, _LEAST_COST)
        self._link._write_value(_ITEM, self._number, packed)
        await self._link._frames.flush()

    async def receive(self) -> Message:
        while not self._inbox:
            if self._ended:
                raise self._why_ended()
            await self._change()
        message = self._inbox.popleft()
        if not self._ended:
            self._unreported += max(message.packed.size, _LEAST_COST)
            if self._unreported >= _WINDOW // 2:
                credit = self._link.codec.pack(self._unreported)
                self._unreported = 0
                self._link._frames.write(_CREDIT, self._number, credit)
        return message

    def cancel(self) -> None:
        if not self._ended:
            self._link._frames.write(_CANCEL, self._number, _NOTHING)
            self._end()

    def _arrive(self, kind: int, packed: Packed) -> None:
        if kind == _CREDIT:
            self._ahead -= packed.load()
        elif kind != _CANCEL:
            self._inbox.append(Message(kind, packed))
        if kind in (_ITEM, _CREDIT):
            self._wake()
        else:
            self._end()

    def _end(self) -> None:
        self._ended = True
        self._link._calls.pop(self._number, None)
        if self._task:
            self._task.cancel()
        self._wake()

    def _why_ended(self) -> Exception:
        lost = self._link.lost
        return EngineDied(lost) if lost else CallEnded("The call has ended.")

    def _change(self) -> asyncio.Future[None]:
        self._waiters.append(waiter := self._link.loop.create_future())
        return waiter

    def _wake(self) -> None:
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)


class Link:
    """One end of the connection. Use it only on the event loop that created it."""

    def __init__(
        self,
        sock: socket.socket,
        codec: Codec,
        receiver: object,
        *,
        owner: bool,
        on_end: Callable[[], None] | None = None,
    ) -> None:
        """The other end calls methods of `receiver`. `owner` must be true at exactly one end.

        `on_end` is called when the other end goes away, and must then `close` the link.
        """
        self.codec = codec
        self.loop = asyncio.get_running_loop()
        self.lost: str | None = None
        self._receiver = receiver
        self._numbers = itertools.count(1 if owner else 2, 2)
        self._calls: dict[int, Call] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._frames = Frames(sock, self._arrive, on_end or self.close)

    def share(self, memory: SharedMemory) -> None:
        """From now on, lend the buffers that are in this memory. Both ends must call this."""
        self._frames.memory = memory

    def request(self, method: Method[*Args, Any], *args: *Args) -> Packed:
        """Pack a request. Any thread may do this."""
        return self.codec.pack((method.__name__, args))

    def open(self, request: Packed) -> Call:
        if self.lost:
            raise EngineDied(self.lost)
        number = next(self._numbers)
        call = self._calls[number] = Call(self, number)
        self._frames.write(_OPEN, number, request)
        return call

    async def answer(self, request: Packed) -> Message:
        """Send a request, and return the first message that comes back, still pickled."""
        with self.open(request) as call:
            return await call.receive()

    async def call(self, method: Method[*Args, T], *args: *Args) -> T:
        result: T = (await self.answer(self.request(method, *args))).value()
        return result

    def notify(self, request: Packed) -> None:
        """Make a call without waiting for a result.

        Notifications and calls start in the order sent.
        """
        self._frames.write(_NOTIFY, 0, request)

    async def idle(self) -> None:
        """Wait for the receiver's other running methods, even those of cancelled calls."""
        while others := self._tasks - {asyncio.current_task()}:
            await asyncio.wait(others)

    def close(self, reason: str = "The connection to the engine's owner is closed.") -> None:
        self.lost = self.lost or reason
        self._frames.close()
        for call in list(self._calls.values()):
            call._end()

    def _write_value(self, kind: int, number: int, packed: Packed) -> None:
        """Write a value that may be part of the receiver's state, which other calls can change."""
        self._frames.write(kind, number, packed)
        if len(self._tasks) > 1:
            self._frames.copy_unsent()

    def _arrive(self, kind: int, number: int, packed: Packed) -> None:
        if kind in (_OPEN, _NOTIFY):
            self._frames.copy_unsent()  # the new call may change what an earlier one returned
            call = Call(self, number)
            serving = self._serve(call, packed) if kind == _OPEN else self._notified(call, packed)
            task = self.loop.create_task(serving, context=contextvars.Context())
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            if kind == _OPEN:
                call._task = task
                self._calls[number] = call
        elif known := self._calls.get(number):
            known._arrive(kind, packed)

    async def _serve(self, call: Call, request: Packed) -> None:
        try:
            name, args = request.load()
            result = await getattr(self._receiver, name)(call, *args)
            kind = _RESULT
            answer = result if type(result) is Packed else self.codec.pack(result)
        except BaseException as error:
            if call._ended:
                return
            kind = _ERROR
            answer = self.codec.pack(failures.encode(error, self.codec.pickle_error))
        if not call._ended:
            self._write_value(kind, call._number, answer)
            call._task = None
            call._end()

    async def _notified(self, call: Call, request: Packed) -> None:
        try:
            name, args = request.load()
            await getattr(self._receiver, name)(call, *args)
        except Exception as error:
            print(f"ray-ckpt: a one-way call failed: {error!r}", file=sys.stderr)
