"""The proxy's side towards the client: one HTTP request or one WebSocket of an ASGI server."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

from ray_ckpt.gateway import responses
from ray_ckpt.gateway.proxy.request import Body, HttpRequest, Receive, Send
from ray_ckpt.gateway.proxy.server_side import CLOSE_SECONDS
from ray_ckpt.gateway.responses import ApiError, Message
from ray_ckpt.sizes import show_size

# A request that makes no progress for this long is cancelled, since its model cannot sleep while
# the request is open.
STALL_SECONDS = 60
_MAX_CLOSE_REASON_BYTES = 123  # set by the WebSocket protocol
# By HTTP status: "policy violation", "message too big" and "try again later".
_CLOSE_CODES = {401: 1008, 403: 1008, 413: 1009, 503: 1013}


class BufferSpace:
    """The memory for the bodies of all open requests together."""

    def __init__(self, limit: Callable[[], float] = lambda: math.inf) -> None:
        self._limit = limit
        self.used = 0

    def require(self, size: int) -> None:
        if self.used + size > self._limit():
            limit = show_size(self._limit())
            message = (
                f"The bodies of the open requests have filled {limit}, the gateway's "
                "max_buffered_size. Try again later."
            )
            raise ApiError(429, "buffers_full", message, [(b"retry-after", b"1")])


class ClientSide:
    def __init__(
        self,
        request: HttpRequest,
        receive: Receive,
        send: Send,
        max_size: float = math.inf,
        stall_seconds: float = STALL_SECONDS,
        space: BufferSpace | None = None,
    ) -> None:
        """`max_size` limits the request's body, or each message of a WebSocket, in bytes."""
        self.error: ApiError | None = None  # the one with which the request has ended
        self.body = Body()
        self._request = request
        self._receive = receive
        self._send = send
        self._max_size = max_size
        self._stall_seconds = stall_seconds
        self._space = space or BufferSpace()
        self._size = 0  # of the body so far
        self._first_sent: Message | None = None  # the response's headers, or "websocket.accept"
        self._last_sent: Message = {}
        self._read_error: ApiError | None = None
        if request.is_websocket:
            self._messages: asyncio.Queue[Mapping[str, Any]] = asyncio.Queue(maxsize=1)
            request.receive = self._messages.get
            self.body.feed_eof()

    async def serve(self, respond: Callable[[], Awaitable[None]]) -> None:
        """Runs `respond`, and cancels it if the client leaves, stalls or sends too much.

        `respond` may raise an ApiError at any time, and the client is told of it.
        """
        try:
            # The reader cancels `respond` by making this timeout expire. So `respond` can run in
            # this task, and needs none of its own.
            async with asyncio.timeout(None) as self._deadline:
                reader = asyncio.create_task(self._read())
                try:
                    await respond()
                finally:
                    reader.cancel()
                    self._space.used -= self._size
        except ApiError as error:
            await self._send_error(error)
        except TimeoutError:
            if not self._deadline.expired():
                raise
            if self._read_error:
                await self._send_error(self._read_error)

    def abort(self, error: ApiError) -> None:
        """Cancels a request that is being served, and tells the client why."""
        self._read_error = error
        self._cancel_after(0)

    async def start_body(self) -> None:
        """Puts the first part of the body in the request. The rest is passed on as it arrives."""
        self._request.head = await self.body.read_some()
        self._request.rest = None if self.body.at_eof() else self.body

    async def send(self, message: Message) -> None:
        self._first_sent = self._first_sent or message
        self._last_sent = message
        if self._request.is_websocket and message["type"].startswith("http."):
            # An HTTP response to a WebSocket's handshake refuses it.
            message = {**message, "type": f"websocket.{message['type']}"}
        try:
            await self._send(message)
        except OSError:  # the client has left, and the reader will find that out
            return

    async def _read(self) -> None:
        """Reads from the client until the request must be cancelled, and then cancels it."""
        grace_seconds = 0
        with suppress(Exception):  # under Ray Serve, `receive` raises if Serve's proxy has died
            try:
                if not self._request.is_websocket:
                    await self._read_body()
                elif await self._read_websocket():
                    grace_seconds = CLOSE_SECONDS  # for the last messages to reach the server
            except TimeoutError:
                message = f"The request made no progress for {self._stall_seconds:g} s."
                self._read_error = ApiError(408, "timeout", message)
            except ApiError as error:
                self._read_error = error
        self._cancel_after(grace_seconds)

    def _cancel_after(self, seconds: float) -> None:
        if not self._deadline.expired():
            self._deadline.reschedule(asyncio.get_running_loop().time() + seconds)

    async def _read_body(self) -> None:
        """Reads the body as fast as the client sends it, to notice at once if the client leaves.

        ASGI reports a disconnect only after all the earlier parts of the body have been read.
        """
        self._check_size(self._request.length or 0)
        self._space.require(self._request.length or 0)
        has_more = True
        while has_more:
            async with asyncio.timeout(self._stall_seconds):
                message = await self._receive()
            if message["type"] != "http.request":
                return
            data = message.get("body", b"")
            self._check_size(self._size + len(data))
            self._space.require(len(data))
            self._size += len(data)
            self._space.used += len(data)
            self.body.feed_data(data)
            has_more = message.get("more_body", False)
        self.body.feed_eof()
        while (await self._receive())["type"] == "http.request":
            pass

    async def _read_websocket(self) -> bool:
        """Returns when the client has left, and says whether the WebSocket had been accepted."""
        await self._receive()  # the first message is always "websocket.connect"
        while True:
            message = await self._receive()
            self._check_size(len(message.get("bytes") or (message.get("text") or "").encode()))
            async with asyncio.timeout(self._stall_seconds):
                await self._messages.put(message)
            if message["type"] == "websocket.disconnect":
                return self._first_sent is not None

    def _check_size(self, size: int) -> None:
        if size > self._max_size:
            limit = show_size(int(self._max_size))
            message = f"The request is larger than {limit}, the gateway's max_request_size."
            raise ApiError(413, "request_too_large", message)

    async def _send_error(self, error: ApiError) -> None:
        """Tells the client in whichever way is still possible after what it has been sent."""
        self.error = error
        if self._first_sent is None:
            for message in error.messages():
                await self.send(message)
        elif self._last_sent["type"] in ("websocket.accept", "websocket.send"):
            code = _CLOSE_CODES.get(error.status, 1011)  # "internal error"
            reason = error.message.encode()[:_MAX_CLOSE_REASON_BYTES].decode(errors="ignore")
            await self.send({"type": "websocket.close", "code": code, "reason": reason})
        elif responses.is_event_stream(self._first_sent) and self._last_sent.get("more_body", True):
            # Anthropic's clients look only at events that have a name.
            name = b"event: error\n" if self._request.path.endswith("/v1/messages") else b""
            # The response is left unfinished, so that no client can take it for a whole one.
            await self.send(responses.chunk(b"%bdata: %b\n\n" % (name, error.body()), more=True))
