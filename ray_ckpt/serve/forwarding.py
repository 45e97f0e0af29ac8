"""Forwards Serve's HTTP requests and WebSockets to a server beside the replica."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

import aiohttp
from starlette.requests import HTTPConnection, Request
from starlette.responses import Response, StreamingResponse
from starlette.websockets import WebSocket, WebSocketDisconnect
from yarl import URL

from ray_ckpt.workloads.server import forwarding

# Close codes that only report what happened, and the ones to send in their place.
_UNSENDABLE = {0: 1000, 1005: 1000, 1006: 1011, 1015: 1011}


class Forwarder:
    def __init__(
        self, host: str, port: int, new_socket: Callable[[], socket.socket] | None = None
    ) -> None:
        """`new_socket` is for a server in another network."""
        self._origin = URL.build(scheme="http", host=host, port=port)
        connector = aiohttp.TCPConnector(
            limit=0,
            keepalive_timeout=forwarding.KEEPALIVE_SECONDS,
            socket_factory=(lambda _: new_socket()) if new_socket else None,
        )
        self._client = forwarding.session(connector)

    async def http(self, request: Request) -> Response:
        answer = await self._client.request(
            request.method,
            self._url(request),
            headers=_headers(request),
            data=await request.body() or None,
            allow_redirects=False,
        )
        response = StreamingResponse(_body(answer), answer.status)
        response.raw_headers = forwarding.response_headers(answer)
        return response

    async def websocket(self, client: WebSocket) -> None:
        try:
            server = await self._client.ws_connect(
                self._url(client),
                headers=[it for it in _headers(client) if not it[0].startswith("sec-websocket-")],
                protocols=client.scope.get("subprotocols", ()),
                max_msg_size=0,
            )
        except aiohttp.WSServerHandshakeError:
            return await client.close()  # before `accept`, this refuses the handshake
        async with server:
            await client.accept(server.protocol)
            upwards = asyncio.create_task(_to_server(client, server))
            try:
                with suppress(WebSocketDisconnect):
                    await _to_client(server, client)
            finally:
                upwards.cancel()

    async def close(self) -> None:
        await self._client.close()

    def _url(self, request: HTTPConnection) -> URL:
        path, query = (
            forwarding.path_of(request.scope),
            request.scope["query_string"].decode("latin-1"),
        )
        return URL(f"{self._origin}{path}{'?' * bool(query)}{query}", encoded=True)


def _headers(request: HTTPConnection) -> list[tuple[str, str]]:
    return [item for item in request.headers.items() if item[0] not in forwarding.NOT_FORWARDED]


async def _body(answer: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    # If the client has left, this closes the connection, and the server stops generating.
    async with answer:
        async for chunk in answer.content.iter_any():
            yield chunk


async def _to_server(client: WebSocket, server: aiohttp.ClientWebSocketResponse) -> None:
    with suppress(ConnectionError):  # the other direction reports that the server has gone
        while (message := await client.receive())["type"] == "websocket.receive":
            if message.get("text") is None:
                await server.send_bytes(message["bytes"])
            else:
                await server.send_str(message["text"])
        await server.close(code=_sendable(message.get("code")))


async def _to_client(server: aiohttp.ClientWebSocketResponse, client: WebSocket) -> None:
    while True:
        message = await server.receive()
        if message.type is aiohttp.WSMsgType.TEXT:
            await client.send_text(message.data)
        elif message.type is aiohttp.WSMsgType.BINARY:
            await client.send_bytes(message.data)
        elif message.type is aiohttp.WSMsgType.CLOSING:  # the client has closed it
            return
        else:
            return await client.close(_sendable(server.close_code), message.extra or "")


def _sendable(code: int | None) -> int:
    return _UNSENDABLE.get(code or 0) or code or 1000
