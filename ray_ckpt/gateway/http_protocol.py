"""uvicorn's HTTP protocol, with limits for what a connection does before its request is known.

It also serves a request that offers an upgrade to anything but a WebSocket. Java's HttpClient
offers HTTP/2 in that way, and uvicorn would drop the request's body.
"""

import asyncio
import socket
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ray_ckpt.gateway.config import Serving
from ray_ckpt.gateway.responses import ApiError
from ray_ckpt.node import libc
from ray_ckpt.sizes import show_size

MOST_HEADER_BYTES = 64 << 10
# Closing a socket that has unread data resets it, and the client may then miss our answer.
_LINGER_SECONDS = 1


def protocol_for(serving: Callable[[], Serving]) -> type[HttpToolsProtocol]:
    """`serving` returns the limits that are in force."""
    return type("Protocol", (_LimitedProtocol,), {"serving": staticmethod(serving)})


class _LimitedProtocol(HttpToolsProtocol):
    serving: Callable[[], Serving]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.parser = _Parser(self)  # type: ignore[assignment]
        self.declined_upgrade: bytes | None = None  # the request's head, without its offer
        # The bytes that have arrived since the last head or part of a body. A trailer counts too.
        self._header_bytes = 0
        self._is_refused = False
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        serving = self.serving()
        if len(self.connections) > serving.max_connections:
            message = f"The gateway has {serving.max_connections} connections, its max_connections."
            self._refuse(ApiError(503, "too_many_connections", message))
            return
        # These make the kernel drop a client that is gone, or that does not read.
        sock = transport.get_extra_info("socket")
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, int(serving.stall_seconds) or 1)
        sock.setsockopt(socket.IPPROTO_TCP, libc.TCP_USER_TIMEOUT, int(serving.stall_seconds * 1e3))
        self._expect_a_request()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._is_refused:
            return
        self._header_bytes += len(data)
        super().data_received(data)
        if self._is_refused or self.transport.get_protocol() is not self:  # a WebSocket has it
            return
        if self._header_bytes > MOST_HEADER_BYTES:
            self._refuse_headers()
        elif self.cycle is None or self.cycle.response_complete:
            self._expect_a_request()

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        if self._is_refused:
            return
        self._stop_timer()
        lines = [b"%b: %b\r\n" % header for header in self.headers]
        if len(self.url) + sum(map(len, lines)) > MOST_HEADER_BYTES:
            self._refuse_headers()
        elif self.parser.should_upgrade() and self._offers_other_upgrade():
            version = self.parser.get_http_version().encode()
            first = b"%b %b HTTP/%b\r\n" % (self.parser.get_method(), self.url, version)
            kept = (line for line in lines if not line.startswith(b"upgrade:"))
            self.declined_upgrade = b"".join([first, *kept, b"\r\n"])
        else:
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        if not self._is_refused:
            super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        if not (self._is_refused or self.declined_upgrade):
            super().on_message_complete()

    def handle_websocket_upgrade(self) -> None:
        if not self._is_refused:
            super().handle_websocket_upgrade()

    def _offers_other_upgrade(self) -> bool:
        offers = [value.lower() for name, value in self.headers if name == b"upgrade"]
        return bool(offers) and offers[-1] != b"websocket"

    def _expect_a_request(self) -> None:
        """The time runs on while data trickles in, as from a body that was already refused."""
        if not self._timer:
            self._timer = self.loop.call_later(self.serving().stall_seconds, self.transport.close)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _refuse_headers(self) -> None:
        message = f"The request's URL and headers are larger than {show_size(MOST_HEADER_BYTES)}."
        self._refuse(ApiError(431, "headers_too_large", message))

    def _refuse(self, error: ApiError) -> None:
        self._is_refused = True
        self._stop_timer()
        if self.cycle and not self.cycle.response_complete:  # we must not write into a response
            self.transport.abort()
            return
        body = error.body()
        head = (
            f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\nconnection: close\r\n"
            f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
        )
        self.transport.write(head.encode() + body)
        self.connections.discard(self)
        self._timer = self.loop.call_later(_LINGER_SECONDS, self.transport.abort)


class _Parser:
    """httptools stops at the end of a head that offers an upgrade. This parses such a one again."""

    def __init__(self, protocol: _LimitedProtocol) -> None:
        self._protocol = protocol
        self._begin()

    def feed_data(self, data: bytes) -> None:
        while True:
            try:
                return self._parser.feed_data(data)
            except httptools.HttpParserUpgrade as stop:
                if not (head := self._protocol.declined_upgrade):
                    raise
                self._protocol.declined_upgrade = None
                data = head + data[stop.args[0] :]
                self._begin()

    def _begin(self) -> None:
        self._parser = parser = httptools.HttpRequestParser(self._protocol)
        parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's own does
        self.get_http_version = parser.get_http_version
        self.get_method = parser.get_method
        self.should_keep_alive = parser.should_keep_alive
        self.should_upgrade = parser.should_upgrade
