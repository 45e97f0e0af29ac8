"""A request as the proxy passes it on, and the headers that it leaves out."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, Self
from urllib.parse import quote

import msgspec

from ray_ckpt.gateway.responses import Message, RawHeaders

Scope = Mapping[str, Any]
Receive = Callable[[], Awaitable[Mapping[str, Any]]]
Send = Callable[[Message], Awaitable[None]]
Headers = list[tuple[str, str]]

# A WebSocket's handshake is a GET, but the messages that follow may do anything. It has a method
# of its own here, so that permission to GET a path is not permission to open a WebSocket there.
WEBSOCKET = "WEBSOCKET"

# These headers describe one connection, and the proxy has its own connection with each side.
_HOP_BY_HOP = b"""
    connection keep-alive te trailer transfer-encoding upgrade expect
    proxy-connection proxy-authenticate proxy-authorization
    sec-websocket-key sec-websocket-version sec-websocket-extensions sec-websocket-protocol
"""
_HOP_BY_HOP_NAMES = frozenset(_HOP_BY_HOP.split())


class Body(asyncio.StreamReader):
    """The body of a request, which can be read while it is still arriving."""

    async def read_some(self) -> bytes:
        """Returns the unread data that has arrived. If there is none, it waits for some."""
        return await self.read(sys.maxsize)

    async def __anext__(self) -> bytes:
        """Iteration yields the data as it arrives, where a plain StreamReader yields lines."""
        if data := await self.read_some():
            return data
        raise StopAsyncIteration


class HttpRequest(msgspec.Struct, kw_only=True):
    method: str
    path: str  # as the client wrote it, with its percent-escapes
    query: str
    headers: Headers
    length: int | None  # the size of the body, if the client gave it
    head: bytes = b""  # the part of the body that has been read
    rest: Body | None = None  # the part of the body that is still to come
    is_websocket: bool = False
    subprotocols: list[str] = []  # those that the client offers for a WebSocket
    receive: Receive | None = None  # returns the client's next WebSocket message

    @classmethod
    def from_scope(cls, scope: Scope, without: Iterable[bytes] = ()) -> Self:
        """The request without its body. `without` names more headers to leave out."""
        length = dict(scope["headers"]).get(b"content-length")
        headers = end_to_end(scope["headers"], without=(b"content-length", *without))
        return cls(
            method=scope.get("method", WEBSOCKET),
            path=_path_below_prefix(scope),
            query=scope["query_string"].decode("latin-1"),
            # aiohttp encodes the values as UTF-8 again.
            headers=[(name.decode(), value.decode(errors="replace")) for name, value in headers],
            length=None if length is None else int(length),
            is_websocket=scope["type"] == "websocket",
            subprotocols=list(scope.get("subprotocols", ())),
        )


def end_to_end(headers: Iterable[tuple[bytes, bytes]], without: Iterable[bytes]) -> RawHeaders:
    """The headers of a request or a response that a proxy may pass on, with lower-case names."""
    lowered = [(name.lower(), value) for name, value in headers]
    dropped = {*_HOP_BY_HOP_NAMES, *without}
    for name, value in lowered:
        if name == b"connection":  # it lists more headers that are only for this connection
            dropped.update(word.strip() for word in value.lower().split(b","))
    return [header for header in lowered if header[0] not in dropped]


def _path_below_prefix(scope: Scope) -> str:
    """The path as the client wrote it, without the route prefix of a Serve application."""
    path: str = (scope.get("raw_path") or b"").decode("latin-1") or quote(scope["path"])
    prefix = scope.get("root_path", "").rstrip("/")
    if prefix and scope["path"].startswith(prefix):
        path = "/" + "/".join(path.split("/")[1 + prefix.count("/") :])
    return path
