"""The gateway's routes, as an ASGI application. No framework is in the way of a request."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping
from contextlib import aclosing
from typing import Any, Protocol
from urllib.parse import unquote

from ray_ckpt.errors import CheckpointError
from ray_ckpt.gateway import metrics, responses, routes
from ray_ckpt.gateway.access import ADMIN_VARIABLE, CLIENT_VARIABLE, Access, Role
from ray_ckpt.gateway.body import Body, Receive
from ray_ckpt.gateway.catalog import AdaptersByModel, Catalog, unknown_model
from ray_ckpt.gateway.config import Config
from ray_ckpt.gateway.request import AdapterCall, Request, Target
from ray_ckpt.gateway.responses import ApiError, Message
from ray_ckpt.pool.status import Status
from ray_ckpt.workloads.server.forwarding import NOT_FORWARDED, path_of

Scope = Mapping[str, Any]
Send = Callable[[Message], Awaitable[None]]

_RESTART = "/admin/restart/"
# With these, a client could have some frameworks run another route than the one that we checked.
_OVERRIDES = {"x-http-method-override", "x-http-method", "x-method-override"}
_OVERRIDES |= {"x-original-url", "x-rewrite-url"}


class Backend(Protocol):
    """The servers: this node's, or those of a Ray Serve deployment."""

    @property
    def config(self) -> Config: ...

    @property
    def is_healthy(self) -> bool: ...

    async def status(self) -> list[Status]: ...

    async def adapters(self) -> AdaptersByModel: ...

    async def restart(self, name: str) -> None: ...

    def forward(self, target: Target, request: Request) -> AsyncGenerator[Message, None]: ...


class App:
    def __init__(self, backend: Backend, access: Access) -> None:
        self._backend = backend
        self._access = access
        self._catalog = Catalog(lambda: backend.config, backend.adapters)
        self._created = int(time.time())
        dropped = {*NOT_FORWARDED, *_OVERRIDES, "content-length"}
        dropped |= {"authorization", "x-api-key"} if access.has_key else set()
        self._dropped = {name.encode() for name in dropped}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        path, headers = path_of(scope), dict(scope["headers"])
        role = self._access.role_of(headers)
        try:
            if role == "stranger" and path != "/health":
                message = f"Send the gateway's {CLIENT_VARIABLE} as a bearer token."
                raise ApiError(401, "invalid_api_key", message, [(b"www-authenticate", b"Bearer")])
            own = await self._own_route(scope["method"], path, role)
            if own is None:
                return await self._pass_on(scope, path, headers, role, receive, send)
        except ApiError as error:
            own = error.messages()
        await _send_all(own, send)

    async def _own_route(self, method: str, path: str, role: Role) -> list[Message] | None:
        lists_models = f"{path}/".startswith("/v1/models/")
        if path.startswith(("/v1/", "/models/")) and not lists_models:
            return None
        if path.startswith(_RESTART):
            return await self._restart(method, unquote(path.removeprefix(_RESTART)), role)
        if not (lists_models or path in ("/health", "/status", "/metrics")):
            known = f"/v1/..., /models/NAME/..., {_RESTART}NAME, /status, /metrics and /health"
            raise ApiError(404, "unknown_url", f"There is no such route. They are {known}.")
        if method not in ("GET", "HEAD"):
            raise ApiError(405, "method_not_allowed", "Use GET.", [(b"allow", b"GET, HEAD")])
        if path == "/health":
            if not self._backend.is_healthy:
                raise ApiError(503, "closed", "The pool has ended. See the log.")
            return responses.json({"status": "ok"})
        if path == "/status":
            return responses.json({"models": await self._status(role)})
        if path == "/metrics":
            return responses.whole(metrics.render(await self._backend.status()), metrics.TYPE)
        if name := unquote(path.removeprefix("/v1/models").strip("/")):
            return responses.json(await self._describe_one(name))
        names = await self._catalog.names()
        listed = [self._describe(name, parent) for name, parent in names.items()]
        return responses.json({"object": "list", "data": listed})

    async def _status(self, role: Role) -> list[Status]:
        rows = await self._backend.status()
        for row in rows:
            if row.problem and role != "admin":  # it may quote the server's output
                row.problem = f"See the gateway's log, or ask with its {ADMIN_VARIABLE}."
        return rows

    async def _restart(self, method: str, name: str, role: Role) -> list[Message]:
        if method != "POST":
            raise ApiError(405, "method_not_allowed", "Use POST.", [(b"allow", b"POST")])
        _require_admin(role, "Restarting a model needs the administrator's key.")
        model = self._catalog.find_server(name).model
        try:
            await self._backend.restart(model)
        except CheckpointError as error:
            raise ApiError.of(error, model, role == "admin") from None
        return responses.json({"model": model, "status": "restarting"})

    async def _describe_one(self, name: str) -> dict[str, object]:
        target = await self._catalog.find(name)
        if target.adapter and not self._catalog.has_adapter(target.model, target.adapter):
            raise unknown_model(name)
        return self._describe(name, target.model if target.adapter else None)

    def _describe(self, name: str, parent: str | None) -> dict[str, object]:
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "ray-ckpt"}
        return {**card, "parent": parent} if parent else card

    async def _pass_on(
        self,
        scope: Scope,
        path: str,
        headers: dict[bytes, bytes],
        role: Role,
        receive: Receive,
        send: Send,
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
            is_from_admin=role == "admin",
        )
        has_begun = False
        try:
            # A timeout that the reader sets off cancels the work, and costs no second task.
            async with asyncio.timeout(None) as work:
                reader = asyncio.create_task(_expire_after(body, work))
                try:
                    target = await self._route(request, body, headers.get(b"content-type", b""))
                    await self._check_effect(request, target, body, role)
                    async with aclosing(self._backend.forward(target, request)) as messages:
                        async for message in messages:
                            if request.adapter_call and not has_begun:
                                call = request.adapter_call
                                self._catalog.record(target.model, call, message["status"])
                            has_begun = True
                            await send(message)
                finally:
                    reader.cancel()
        except TimeoutError:
            if not work.expired():
                raise
            if body.error and not has_begun:
                raise body.error from None

    async def _route(self, request: Request, body: Body, content_type: bytes) -> Target:
        if request.path.startswith("/v1/"):
            return await self._catalog.find(await request.find_model(body, content_type))
        parts, names = request.path.split("/")[2:], self._backend.config.names
        # A name may have slashes of its own.
        counts = range(min(len(parts), 8), 0, -1)
        count = next((n for n in counts if unquote("/".join(parts[:n])) in names), 1)
        target = self._catalog.find_server(unquote("/".join(parts[:count])))
        request.path, request.head = "/" + "/".join(parts[count:]), await body.read_some()
        request.rest = None if body.is_read else body
        return target

    async def _check_effect(self, request: Request, target: Target, body: Body, role: Role) -> None:
        """Refuses what the caller may not do, before any model is woken for it."""
        effect = routes.effect_of(request.method, request.path, target.routing.client_routes)
        request.effect = effect
        if effect != "inference":
            _require_admin(
                role,
                "This is not one of the inference routes, so it needs the administrator's key. A "
                "route that changes nothing can be opened with the model's `client_routes`.",
            )
        if effect in ("load_adapter", "unload_adapter"):
            request.head += await body.read()
            request.rest = None
            request.adapter_call = AdapterCall.of(request)
            if effect == "load_adapter":
                self._catalog.check_name_is_free(request.adapter_call.name)


def _require_admin(role: Role, why: str) -> None:
    if role not in ("admin", "local"):
        message = f"{why} The administrator sends the gateway's {ADMIN_VARIABLE} as a bearer token."
        raise ApiError(403, "admin_key_required", message)


async def _expire_after(body: Body, work: asyncio.Timeout) -> None:
    await body.receive_all()
    work.reschedule(0)


async def _send_all(messages: Iterable[Message], send: Send) -> None:
    for message in messages:
        await send(message)
