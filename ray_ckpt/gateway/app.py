"""The gateway's routes, as a plain ASGI application. A web framework would slow each request."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.parse import unquote

from ray_ckpt.gateway import cors, operations, routes, stored, ui
from ray_ckpt.gateway.access import Access, Caller, Callers, require_admin, unauthenticated
from ray_ckpt.gateway.access_log import AccessLog
from ray_ckpt.gateway.backend import Backend
from ray_ckpt.gateway.catalog import Catalog
from ray_ckpt.gateway.metrics import RequestCounts
from ray_ckpt.gateway.model_cards import ModelCards
from ray_ckpt.gateway.monitoring import Monitoring
from ray_ckpt.gateway.proxy.client_side import BufferSpace
from ray_ckpt.gateway.proxy.request import Receive, Scope, Send
from ray_ckpt.gateway.request import AdapterCall, Target
from ray_ckpt.gateway.responses import ApiError, Message, ModelsChanged, NotAwake
from ray_ckpt.gateway.visit import Visit

_MOST_LOOKUPS = 4  # of one request's model, while the models file keeps changing
_KEY_CHECK_SECONDS = 1  # how soon an open request ends after its key was taken out of the file
_OWN_ROUTES = f"/v1/..., /models/NAME/..., /ui, /health, /metrics, {operations.ROUTES}"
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
        self._keys = backend.config.keys
        self._callers = Callers(access, self._keys)
        self._catalog = Catalog(lambda: backend.config, backend.adapters)
        self._cards = ModelCards(backend, self._catalog)
        self._operations = operations.Operations(backend, self._catalog)
        self._counts = RequestCounts()
        self._monitoring = Monitoring(backend, self._counts)
        self._access_log = AccessLog()
        self._stored = stored.StoredResponses()
        self._space = BufferSpace(lambda: backend.config.max_buffered_size)
        self._open: set[Visit] = set()  # the requests for models that wait or run
        self._open_by_key: Counter[str | None] = Counter()
        self._key_watcher: asyncio.Task[None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._follow_keys()
        visit = Visit(scope, receive, send, self._backend.config, self._callers, self._space)
        try:
            await visit.serve(lambda: self._respond(visit))
        finally:
            record = visit.record
            is_routine = record.method in ("GET", "HEAD", "OPTIONS") and record.status < 400
            if record.model or not is_routine:  # a page that polls would fill the log
                self._counts.add(record)
                if path := self._backend.config.serving.access_log:
                    self._access_log.write(path, record)

    async def _respond(self, visit: Visit) -> None:
        method, path = visit.request.method, visit.request.path
        allowed = self._backend.config.serving.allowed_origins
        if visit.request.is_websocket and not visit.caller.name:  # a page cannot borrow a key
            cors.check_websocket(visit.headers, allowed)
        if cors.is_preflight(method, visit.headers):
            await visit.answer(cors.answer_preflight(visit.headers, allowed))
        elif ui.is_route(path):
            await visit.answer(ui.respond(method, path))
        elif path == "/health":
            await visit.answer(self._monitoring.health(method))
        elif visit.caller.role == "stranger":
            raise unauthenticated()
        elif path == "/metrics":
            await visit.answer(await self._monitoring.metrics(method, visit.caller))
        elif f"{path}/".startswith("/v1/models/"):
            await visit.answer(await self._cards.respond(visit))
        elif operations.is_route(path):
            caller = self._callers.as_operator(visit.caller, visit.headers, visit.scope)
            await visit.answer(await self._operations.respond(visit.request, caller))
        else:
            with self._counted(visit):
                await self._forward(visit)

    @contextmanager
    def _counted(self, visit: Visit) -> Iterator[None]:
        name, limit = visit.caller.name, visit.caller.max_requests
        if limit and self._open_by_key[name] >= limit:
            message = f"The key {name} has {limit} requests open, which is its max_requests."
            raise ApiError(429, "too_many_requests", message, [(b"retry-after", b"1")])
        self._open.add(visit)
        self._open_by_key[name] += 1
        if not self._key_watcher:
            self._key_watcher = asyncio.create_task(self._watch_keys())
        try:
            yield
        finally:
            self._open.remove(visit)
            self._open_by_key[name] -= 1

    async def _watch_keys(self) -> None:
        while self._open:
            await asyncio.sleep(_KEY_CHECK_SECONDS)
            self._follow_keys()
        self._key_watcher = None

    def _follow_keys(self) -> None:
        """After a reload, ends the open requests whose keys no longer allow them."""
        if (keys := self._backend.config.keys) is self._keys:
            return
        self._keys = keys
        self._callers = Callers(self._access, keys)
        for visit in self._open:
            visit.caller = visit.identify(self._callers)
            try:
                _require_access(visit)
            except ApiError as error:
                visit.client.abort(error)

    async def _forward(self, visit: Visit) -> None:
        target = await self._find_target(visit)
        for _ in range(_MOST_LOOKUPS - 1):
            with suppress(ModelsChanged):
                return await self._forward_to(target, visit)
            if visit.request.model:
                target = await self._catalog.find(target.asked)
            else:
                target = self._catalog.find_server(target.asked)
        await self._forward_to(target, visit)

    async def _forward_to(self, target: Target, visit: Visit) -> None:
        request = visit.request
        visit.record.model = target.model
        visit.record.adapter = target.adapter if self._catalog.knows_adapter(target) else None
        request.effect = routes.effect_of(
            request.method, request.path, target.routing.client_routes
        )
        request.is_monitoring = routes.is_monitoring(request.method, request.path)
        _require_access(visit)  # before any model is woken for it
        send: Send = self._stored.noting(request, target.asked, visit.caller, visit.pass_on)
        if request.effect in ("load_adapter", "unload_adapter"):
            send = await self._noting_adapter(visit, target, send)
        try:
            await self._backend.forward(target, request, send)
        except NotAwake:
            await visit.answer(await self._monitoring.in_place_of(target.model, request.path))

    async def _noting_adapter(self, visit: Visit, target: Target, send: Send) -> Send:
        """Reads a call that loads or unloads an adapter. The result records the call's outcome."""
        request = visit.request
        request.head += await visit.client.body.read()
        request.rest = None
        call = request.adapter_call = AdapterCall.of(request)
        if call.is_load:
            self._catalog.check_name_is_free(call.name)

        async def record_and_send(message: Message) -> None:
            if "status" in message:
                self._catalog.record(target.model, call, message["status"])
            await send(message)

        return record_and_send

    async def _find_target(self, visit: Visit) -> Target:
        """Finds the model that the request names, and removes /models/NAME from its path."""
        request = visit.request
        if not request.path.startswith("/models/"):
            return await self._catalog.find(await self._name_in(visit))
        parts = request.path.split("/")[2:]
        count = self._segments_of_name(parts)
        if not count:
            await self._catalog.refresh()
            count = self._segments_of_name(parts) or 1
        target = self._catalog.find_server(unquote("/".join(parts[:count])))
        request.path = "/" + "/".join(parts[count:])
        self._stored.model_for(request, visit.caller)  # it refuses what another key has made
        await visit.client.start_body()
        return target

    async def _name_in(self, visit: Visit) -> str:
        request = visit.request
        if name := self._stored.model_for(request, visit.caller):
            request.model = name
            await visit.client.start_body()
            return name
        if name := await request.find_model(visit.client.body):
            return name
        if stored.id_in(request):
            raise stored.not_found()
        how = "Give `model` in the request, or put /models/NAME before its path."
        if request.path.startswith("/v1/") or routes.is_inference(request.method, request.path):
            raise ApiError(400, "model_required", f"The request names no model. {how}")
        message = f"The gateway's own routes are {_OWN_ROUTES}. For a route of a server: {how}"
        raise ApiError(404, "unknown_url", message)

    def _segments_of_name(self, parts: list[str]) -> int:
        """A name may contain slashes, so take the longest run of path segments that is a name."""
        names = self._backend.config.names
        counts = range(min(len(parts), 8), 0, -1)
        return next((n for n in counts if unquote("/".join(parts[:n])) in names), 0)


def _require_access(visit: Visit) -> None:
    """Refuses a request for a model or a route that its caller may not use."""
    caller: Caller = visit.caller
    if caller.role == "stranger":
        raise unauthenticated()
    if visit.record.model and not caller.may_use(visit.record.model):
        message = f"The key {caller.name} may not use this model. /v1/models lists those it may."
        raise ApiError(403, "model_not_allowed", message)
    if visit.request.effect != "inference":
        require_admin(
            caller, _WEBSOCKET_IS_CLOSED if visit.request.is_websocket else _ROUTE_IS_CLOSED
        )
