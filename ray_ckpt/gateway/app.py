"""The gateway's routes, as an ASGI application. No framework is in the way of a request."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping
from contextlib import aclosing
from typing import Any, Protocol
from urllib.parse import unquote

from ray_ckpt.gateway import api_key, metrics, responses
from ray_ckpt.gateway.body import Body, Receive
from ray_ckpt.gateway.config import Config
from ray_ckpt.gateway.request import Request
from ray_ckpt.gateway.responses import ApiError, Message
from ray_ckpt.pool.status import Status
from ray_ckpt.workloads.server.forwarding import NOT_FORWARDED, path_of

Scope = Mapping[str, Any]
Send = Callable[[Message], Awaitable[None]]


class Backend(Protocol):
    """The servers: this node's, or those of a Ray Serve deployment."""

    @property
    def config(self) -> Config: ...

    @property
    def is_healthy(self) -> bool: ...

    async def status(self) -> list[Status]: ...

    def forward(self, name: str, request: Request) -> AsyncGenerator[Message, None]: ...


class App:
    def __init__(self, backend: Backend, key_digest: bytes | None) -> None:
        self._backend, self._key, self._created = backend, key_digest, int(time.time())
        dropped = {*NOT_FORWARDED, "content-length"}
        dropped |= {"authorization", "x-api-key"} if key_digest else set()
        self._dropped = {name.encode() for name in dropped}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        path, headers = path_of(scope), dict(scope["headers"])
        try:
            if self._key and path != "/health" and not api_key.accepts(self._key, headers):
                message = f"Send the gateway's {api_key.VARIABLE} as a bearer token."
                raise ApiError(401, "invalid_api_key", message, [(b"www-authenticate", b"Bearer")])
            own = await self._own_route(scope["method"], path)
            if own is None:
                return await self._pass_on(scope, path, headers, receive, send)
        except ApiError as error:
            own = error.messages()
        await _send_all(own, send)

    async def _own_route(self, method: str, path: str) -> list[Message] | None:
        lists_models = f"{path}/".startswith("/v1/models/")
        if path.startswith(("/v1/", "/models/")) and not lists_models:
            return None
        if not (lists_models or path in ("/health", "/status", "/metrics")):
            routes = "/v1/..., /models/NAME/..., /status, /metrics and /health"
            raise ApiError(404, "unknown_url", f"There is no such route. They are {routes}.")
        if method not in ("GET", "HEAD"):
            raise ApiError(405, "method_not_allowed", "Use GET.", [(b"allow", b"GET, HEAD")])
        if path == "/health":
            if not self._backend.is_healthy:
                raise ApiError(503, "closed", "The pool has ended. See the log.")
            return responses.json({"status": "ok"})
        if path == "/status":
            return responses.json({"models": await self._backend.status()})
        if path == "/metrics":
            return responses.whole(metrics.render(await self._backend.status()), metrics.TYPE)
        if name := unquote(path.removeprefix("/v1/models").strip("/")):
            self._resolve(name)
            return responses.json(self._describe(name))
        listed = list(map(self._describe, self._backend.config.names))
        return responses.json({"object": "list", "data": listed})

    def _describe(self, name: str) -> dict[str, object]:
        return {"id": name, "object": "model", "created": self._created, "owned_by": "ray-ckpt"}

    def _resolve(self, name: str) -> str:
        if found := self._backend.config.names.get(name):
            return found
        message = f"There is no model {name[:200]!r}. /v1/models lists them."
        raise ApiError(404, "model_not_found", message)

    async def _pass_on(
        self, scope: Scope, path: str, headers: dict[bytes, bytes], receive: Receive, send: Send
    ) -> None:
        body = Body(receive, self._backend.config.max_request_size)
        length = int(headers[b"content-length"]) if b"content-length" in headers else None
        body.check_size(length or 0)
        request = Request(
            method=scope["method"],
            path=path,
            query=scope["query_string"].decode("latin-1"),
            headers=[
                (name.decode("latin-1"), value.decode(errors="replace"))
                for name, value in scope["headers"]
                if name not in self._dropped
            ],
            length=length,
        )
        has_begun = False
        try:
            # A timeout that the reader sets off cancels the work, and costs no second task.
            async with asyncio.timeout(None) as work:
                reader = asyncio.create_task(_expire_after(body, work))
                try:
                    name = await self._route(request, body, headers.get(b"content-type", b""))
                    async with aclosing(self._backend.forward(name, request)) as messages:
                        async for message in messages:
                            has_begun = True
                            await send(message)
                finally:
                    reader.cancel()
        except TimeoutError:
            if not work.expired():
                raise
            if body.error and not has_begun:
                raise body.error from None

    async def _route(self, request: Request, body: Body, content_type: bytes) -> str:
        if request.path.startswith("/v1/"):
            return self._resolve(await request.find_model(body, content_type))
        parts, names = request.path.split("/")[2:], self._backend.config.names
        # A name may have slashes of its own.
        counts = range(min(len(parts), 8), 0, -1)
        count = next((n for n in counts if unquote("/".join(parts[:n])) in names), 1)
        name = self._resolve(unquote("/".join(parts[:count])))
        request.path, request.head = "/" + "/".join(parts[count:]), await body.read_some()
        request.rest = None if body.is_read else body
        return name


async def _expire_after(body: Body, work: asyncio.Timeout) -> None:
    await body.receive_all()
    work.reschedule(0)


async def _send_all(messages: Iterable[Message], send: Send) -> None:
    for message in messages:
        await send(message)
