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


class ClientSide:
    def __init__(
        self, request: HttpRequest, receive: Receive, send: Send, max_size: float = math.inf
    ) -> None:
        """`max_size` limits the request's body, or each message of a WebSocket, in bytes."""
        self.body = Body()
        self._request = request
        self._receive = receive
        self._send = send
        self._max_size = max_size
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
            async with asyncio.timeout(None) as deadline:
                reader = asyncio.create_task(self._read(deadline))
                try:
                    await respond()
                finally:
                    reader.cancel()
        except ApiError as error:
            await self._send_error(error)
        except TimeoutError:
            if not deadline.expired():
                raise
            if self._read_error:
                await self._send_error(self._read_error)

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

    async def _read(self, deadline: asyncio.Timeout) -> None:
        """Reads from the client until the request must be cancelled, and then cancels it."""
        grace_seconds = 0
        with suppress(Exception):  # under Ray Serve, `receive` raises if Serve's proxy has died
            try:
                if not self._request.is_websocket:
                    await self._read_body()
                elif await self._read_websocket():
                    grace_seconds = CLOSE_SECONDS  # for the last messages to reach the server
            except TimeoutError:
                message = f"The request made no progress for {STALL_SECONDS} s."
                self._read_error = ApiError(408, "timeout", message)
            except ApiError as error:
                self._read_error = error
        deadline.reschedule(asyncio.get_running_loop().time() + grace_seconds)

    async def _read_body(self) -> None:
        """Reads the body as fast as the client sends it, to notice at once if the client leaves.

        ASGI reports a disconnect only after all the earlier parts of the body have been read.
        """
        self._check_size(self._request.length or 0)
        size = 0
        has_more = True
        while has_more:
            async with asyncio.timeout(STALL_SECONDS):
                message = await self._receive()
            if message["type"] != "http.request":
                return
            data = message.get("body", b"")
            size += len(data)
            self._check_size(size)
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
            async with asyncio.timeout(STALL_SECONDS):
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
        if self._first_sent is None:
            for message in error.messages():
                await self.send(message)
        elif self._last_sent["type"] in ("websocket.accept", "websocket.send"):
            code = 1009 if error.status == 413 else 1011  # "message too big" or "internal error"
            reason = error.message.encode()[:_MAX_CLOSE_REASON_BYTES].decode(errors="ignore")
            await self.send({"type": "websocket.close", "code": code, "reason": reason})
        elif _is_event_stream(self._first_sent) and self._last_sent.get("more_body", True):
            # The response is left unfinished, so that no client can take it for a whole one.
            await self.send(responses.chunk(b"data: %b\n\n" % error.body(), more=True))


def _is_event_stream(start: Message) -> bool:
    """Whether the response is a stream of server-sent events to which we may add an event.

    We may not if the response has declared its length.
    """
    headers = dict(start.get("headers", ()))
    is_events: bool = headers.get(b"content-type", b"").startswith(b"text/event-stream")
    return is_events and b"content-length" not in headers
