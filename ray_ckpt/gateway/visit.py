"""One request from its arrival to its end: who sent it, and what it has been answered so far."""

import time
from collections.abc import Awaitable, Callable

from ray_ckpt.gateway import cors
from ray_ckpt.gateway.access import KEY_SUBPROTOCOL, Caller, Callers
from ray_ckpt.gateway.access_log import Record, TokenCounter
from ray_ckpt.gateway.config import Config
from ray_ckpt.gateway.proxy.client_side import BufferSpace, ClientSide
from ray_ckpt.gateway.proxy.request import Receive, Scope, Send
from ray_ckpt.gateway.request import Request
from ray_ckpt.gateway.responses import TIMING, Message

# Some web frameworks let these headers replace the method or the path. A client could use them to
# reach another route than the one that the gateway has checked.
_OVERRIDE_HEADERS = {b"x-http-method-override", b"x-http-method", b"x-method-override"}
_OVERRIDE_HEADERS |= {b"x-original-url", b"x-rewrite-url"}
_WITH_KEY_HEADERS = _OVERRIDE_HEADERS | {b"authorization", b"x-api-key"}


class Visit:
    def __init__(
        self,
        scope: Scope,
        receive: Receive,
        send: Send,
        config: Config,
        callers: Callers,
        space: BufferSpace,
    ) -> None:
        self.scope = scope
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        # A gateway without API keys passes them on, since the server may have a key of its own.
        dropped = _WITH_KEY_HEADERS if callers.has_key else _OVERRIDE_HEADERS
        self.request = request = Request.from_scope(scope, without=dropped)
        self.caller = self.identify(callers)
        if callers.has_key:
            offered = request.subprotocols
            request.subprotocols = [it for it in offered if not it.startswith(KEY_SUBPROTOCOL)]
        request.is_from_admin = self.caller.role == "admin"
        address = scope["client"][0] if scope.get("client") else None
        self.record = Record.begin(self.caller.name, address, request.method, request.path)
        stall_seconds = config.serving.stall_seconds
        self.client = ClientSide(
            request, receive, self._send_and_note, config.max_request_size, stall_seconds, space
        )
        self._send = send
        self._cors_headers = cors.response_headers(self.headers, config.serving.allowed_origins)
        self._tokens = TokenCounter(self.record)

    def identify(self, callers: Callers) -> Caller:
        return callers.identify(self.headers, self.scope.get("subprotocols", ()))

    async def serve(self, respond: Callable[[], Awaitable[None]]) -> None:
        """Runs `respond`, and completes the record."""
        began = time.monotonic()
        try:
            await self.client.serve(respond)
        finally:
            self.record.seconds = round(time.monotonic() - began, 4)
            self.record.error = self.client.error.code if self.client.error else None

    async def answer(self, messages: list[Message]) -> None:
        for message in messages:
            await self.client.send(message)

    async def pass_on(self, message: Message) -> None:
        """Sends a part of a server's response."""
        if "body" in message:
            self._tokens.read(message["body"])
        elif TIMING in message:
            wait, wake = message.pop(TIMING)
            self.record.wait_seconds = round(wait, 4)
            self.record.wake_seconds = round(wake, 4)
            if "headers" in message:
                message["headers"] = cors.without_servers_own(message["headers"])
        await self.client.send(message)

    def _send_and_note(self, message: Message) -> Awaitable[None]:
        if "status" in message:
            self.record.status = message["status"]
            message = {**message, "headers": [*message["headers"], *self._cors_headers]}
        elif message["type"] == "websocket.accept":
            self.record.status = 101
        return self._send(message)
