"""The proxy's side towards one inference server: an HTTP and WebSocket client."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import suppress
from typing import Any

import aiohttp
from aiohttp import WSMsgType
from yarl import URL

from ray_ckpt.gateway import responses
from ray_ckpt.gateway.proxy.request import HttpRequest, Receive, Send, end_to_end

# `ServerSide.send` and `pass_to` raise one of these if the connection to the server fails.
CONNECTION_ERRORS = (aiohttp.ClientError, OSError)
CLOSE_SECONDS = 5  # how long the closing of a WebSocket may take

# Some close codes only report how a WebSocket ended, and may not be sent. These replace them.
_SENDABLE_CODES = {0: 1000, 1005: 1000, 1006: 1011, 1015: 1011}


class ServerSide:
    def __init__(
        self, address: str | tuple[str, int], new_socket: Callable[[], socket.socket] | None = None
    ) -> None:
        """`address` is the path of a Unix socket, or a host and a port.

        If the host is in another network namespace, `new_socket` makes sockets that can reach it.
        """
        connector: aiohttp.BaseConnector
        # No connection is used twice. A server may close one without notice, as uvicorn does after
        # a handler has raised, and the next client's request would then fail.
        pooling: dict[str, Any] = {"limit": 0, "force_close": True}
        if isinstance(address, str):
            self.origin = "http://localhost"
            connector = aiohttp.UnixConnector(address, **pooling)
        else:
            self.origin = str(URL.build(scheme="http", host=address[0], port=address[1]))
            factory = (lambda _: new_socket()) if new_socket else None
            connector = aiohttp.TCPConnector(socket_factory=factory, **pooling)
        self.session = aiohttp.ClientSession(
            connector=connector,
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            middlewares=[_raise_if_handshake_is_refused],
        )

    async def send(self, request: HttpRequest) -> "Response":
        """Returns when the server has sent its headers. The caller must then call `pass_to`."""
        query = f"?{request.query}" if request.query else ""
        url = URL(f"{self.origin}{request.path}{query}", encoded=True)
        headers = request.headers
        if request.receive:
            try:
                websocket = await self.session.ws_connect(
                    url, headers=headers, protocols=request.subprotocols, max_msg_size=0
                )
            except _HandshakeRefused as refusal:
                return _HttpResponse(refusal.args[0])
            return _WebSocket(websocket, request.receive)
        if request.rest and request.length is not None:
            headers = [*headers, ("content-length", str(request.length))]
        body = _whole_body(request) if request.rest else request.head or None
        response = await self.session.request(
            request.method, url, headers=headers, data=body, allow_redirects=False
        )
        return _HttpResponse(response)


class _HttpResponse:
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self.status = response.status
        self._response = response

    async def pass_to(self, send: Send) -> None:
        """Cancelling this closes the connection, which tells the server to stop generating."""
        async with self._response as response:
            # The ASGI server writes a Date and a Server header of its own.
            headers = end_to_end(response.raw_headers, without=(b"date", b"server"))
            await send(responses.start(self.status, headers))
            while (data := await response.content.readany()) and not response.content.at_eof():
                await send(responses.chunk(data, more=True))
        await send(responses.chunk(data, more=False))


class _WebSocket:
    status = 101

    def __init__(self, server: aiohttp.ClientWebSocketResponse, receive: Receive) -> None:
        self._server = server
        self._receive = receive
        # The server is sent the client's close code and reason, or else 1001, "going away".
        self._close_code = 1001
        self._close_reason = ""

    async def pass_to(self, send: Send) -> None:
        """Passes messages in both directions, until either side closes the WebSocket."""
        try:
            await send({"type": "websocket.accept", "subprotocol": self._server.protocol})
            await run_until_one_ends(self._pass_to_client(send), self._pass_to_server())
        finally:
            closing = self._server.close(code=self._close_code, message=self._close_reason.encode())
            with suppress(TimeoutError):
                await asyncio.wait_for(closing, CLOSE_SECONDS)

    async def _pass_to_client(self, send: Send) -> None:
        while (message := await self._server.receive()).type in (WSMsgType.TEXT, WSMsgType.BINARY):
            field = "text" if message.type is WSMsgType.TEXT else "bytes"
            await send({"type": "websocket.send", field: message.data})
        if message.type is not WSMsgType.CLOSE:
            raise aiohttp.ServerDisconnectedError("The WebSocket ended without a close frame.")
        code = _SENDABLE_CODES.get(message.data, message.data)
        await send({"type": "websocket.close", "code": code, "reason": message.extra or ""})

    async def _pass_to_server(self) -> None:
        while (message := await self._receive())["type"] == "websocket.receive":
            with suppress(ConnectionError):  # `_pass_to_client` reports that the server has gone
                if message.get("text") is None:
                    await self._server.send_bytes(message["bytes"])
                else:
                    await self._server.send_str(message["text"])
        code: int = message["code"]
        self._close_code = _SENDABLE_CODES.get(code, code)
        self._close_reason = message.get("reason") or ""


Response = _HttpResponse | _WebSocket


async def run_until_one_ends(*coroutines: Coroutine[Any, Any, None]) -> None:
    """Runs them at once. When one returns or raises, the others are cancelled."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    await asyncio.gather(*done)


class _HandshakeRefused(Exception):
    """Its argument is the server's HTTP response, whose body has not been read yet."""


async def _raise_if_handshake_is_refused(
    request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """Handle a server's refusal of a WebSocket before aiohttp's `ws_connect` sees it.

    `ws_connect` would discard the refusal's body. It would also follow a redirect, which could take
    the client to a path that the gateway does not allow it to use.
    """
    response = await handler(request)
    if "Upgrade" in request.headers and response.status != 101:
        raise _HandshakeRefused(response)
    return response


async def _whole_body(request: HttpRequest) -> AsyncIterator[bytes]:
    assert request.rest is not None
    yield request.head
    async for data in request.rest:
        yield data
