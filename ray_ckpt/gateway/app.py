"""The gateway's routes, as a plain ASGI application. A web framework would slow each request."""

import time
from contextlib import suppress
from urllib.parse import unquote

from ray_ckpt.gateway import metrics, operations, responses, routes, ui
from ray_ckpt.gateway.access import Access, Caller, Callers, Role, require_admin, unauthenticated
from ray_ckpt.gateway.backend import Backend
from ray_ckpt.gateway.catalog import Catalog, unknown_model
from ray_ckpt.gateway.proxy.client_side import ClientSide
from ray_ckpt.gateway.proxy.request import Body, Receive, Scope, Send
from ray_ckpt.gateway.request import AdapterCall, Request, Target
from ray_ckpt.gateway.responses import ApiError, Message, ModelsChanged

_MOST_LOOKUPS = 3  # of one request's model, while the models file keeps changing
# Some web frameworks let these headers replace the method or the path. A client could use them to
# reach another route than the one that the gateway has checked.
_OVERRIDE_HEADERS = {b"x-http-method-override", b"x-http-method", b"x-method-override"}
_OVERRIDE_HEADERS |= {b"x-original-url", b"x-rewrite-url"}
_API_KEY_HEADERS = {b"authorization", b"x-api-key"}
_ROUTE_IS_CLOSED = (
    "This is not one of the inference routes, so it needs the administrator's key. A route that "
    "changes nothing can be opened with the model's `client_routes`."
)
_WEBSOCKET_IS_CLOSED = (
    "A WebSocket needs the administrator's key, unless the model's `client_routes` list it with "
    "the method WEBSOCKET, as in `WEBSOCKET /v1/realtime`."
)


class App:
    def __init__(self, backend: Backend, access: Access) -> None:
        self._backend = backend
        self._access = access
        self._catalog = Catalog(lambda: backend.config, backend.adapters)
        self._operations = operations.Operations(backend, self._catalog)
        self._created = int(time.time())
        # A gateway without API keys passes these headers on, since the server may have its own key.
        self._dropped_headers = _OVERRIDE_HEADERS | (_API_KEY_HEADERS if access.has_key else set())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request.from_scope(scope, without=self._dropped_headers)
        callers = Callers(self._access, self._backend.config.keys)
        is_operating = operations.is_route(request.path)
        role = callers.identify(dict(scope["headers"]), (), is_operating).role
        request.is_from_admin = role == "admin"
        client = ClientSide(request, receive, send, self._backend.config.max_request_size)
        await client.serve(lambda: self._respond(request, client, role))

    async def _respond(self, request: Request, client: ClientSide, role: Role) -> None:
        if ui.is_route(request.path):
            for part in ui.respond(request.method, request.path):
                await client.send(part)
            return
        if role == "stranger" and request.path != "/health":
            raise unauthenticated()
        if operations.is_route(request.path):
            await self._operations.respond(request, client, Caller(role))
        elif own_response := await self._own_route(request.method, request.path):
            for part in own_response:
                await client.send(part)
        else:
            await self._forward(request, client, role)

    async def _own_route(self, method: str, path: str) -> list[Message] | None:
        """The gateway's own response, or None if the request is for a model's server."""
        lists_models = f"{path}/".startswith("/v1/models/")
        if path.startswith(("/v1/", "/models/")) and not lists_models:
            return None
        if not (lists_models or path in ("/health", "/metrics")):
            known = f"/v1/..., /models/NAME/..., {operations.ROUTES}, /metrics and /health"
            raise ApiError(404, "unknown_url", f"There is no such route. They are {known}.")
        if method not in ("GET", "HEAD"):
            raise ApiError(405, "method_not_allowed", "Use GET.", [(b"allow", b"GET, HEAD")])
        if path == "/health":
            if not self._backend.is_healthy:
                raise ApiError(503, "closed", "The pool has ended. See the log.")
            return responses.json({"status": "ok"})
        if path == "/metrics":
            return responses.whole(metrics.render(await self._backend.status()), metrics.TYPE)
        if name := unquote(path.removeprefix("/v1/models").strip("/")):
            return responses.json(await self._describe_one(name))
        names = await self._catalog.names()
        listed = [self._describe(name, parent) for name, parent in names.items()]
        return responses.json({"object": "list", "data": listed})

    async def _describe_one(self, name: str) -> dict[str, object]:
        target = await self._catalog.find(name)
        if target.adapter and not self._catalog.has_adapter(target.model, target.adapter):
            raise unknown_model(name)
        return self._describe(name, target.model if target.adapter else None)

    def _describe(self, name: str, parent: str | None) -> dict[str, object]:
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "ray-ckpt"}
        return {**card, "parent": parent} if parent else card

    async def _forward(self, request: Request, client: ClientSide, role: Role) -> None:
        target = await self._find_target(request, client)
        for _ in range(_MOST_LOOKUPS - 1):
            with suppress(ModelsChanged):
                return await self._forward_to(target, request, client, role)
            if request.model:
                target = await self._catalog.find(target.asked)
            else:
                target = self._catalog.find_server(target.asked)
        await self._forward_to(target, request, client, role)

    async def _forward_to(
        self, target: Target, request: Request, client: ClientSide, role: Role
    ) -> None:
        await self._check_effect(request, target, client.body, role)

        async def record_and_send(message: Message) -> None:
            if request.adapter_call and "status" in message:
                self._catalog.record(target.model, request.adapter_call, message["status"])
            await client.send(message)

        send = record_and_send if request.adapter_call else client.send
        await self._backend.forward(target, request, send)

    async def _find_target(self, request: Request, client: ClientSide) -> Target:
        """Finds the model that the request names, and removes /models/NAME from its path."""
        if request.path.startswith("/v1/"):
            return await self._catalog.find(await request.find_model(client.body))
        parts = request.path.split("/")[2:]
        count = self._segments_of_name(parts)
        if not count:
            await self._catalog.refresh()
            count = self._segments_of_name(parts) or 1
        target = self._catalog.find_server(unquote("/".join(parts[:count])))
        request.path = "/" + "/".join(parts[count:])
        await client.start_body()
        return target

    def _segments_of_name(self, parts: list[str]) -> int:
        """A name may contain slashes, so take the longest run of path segments that is a name."""
        names = self._backend.config.names
        counts = range(min(len(parts), 8), 0, -1)
        return next((n for n in counts if unquote("/".join(parts[:n])) in names), 0)

    async def _check_effect(self, request: Request, target: Target, body: Body, role: Role) -> None:
        """Refuses a request that the caller may not send, before any model is woken for it."""
        effect = routes.effect_of(request.method, request.path, target.routing.client_routes)
        request.effect = effect
        if effect != "inference":
            require_admin(role, _WEBSOCKET_IS_CLOSED if request.is_websocket else _ROUTE_IS_CLOSED)
        if effect in ("load_adapter", "unload_adapter"):
            request.head += await body.read()
            request.rest = None
            request.adapter_call = AdapterCall.of(request)
            if effect == "load_adapter":
                self._catalog.check_name_is_free(request.adapter_call.name)
