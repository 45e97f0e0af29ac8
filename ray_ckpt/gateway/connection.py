"""The gateway's connection to one running server.

It makes sure that the model or LoRA adapter that a request names is the one that answers. To do so
it renames the model to what the server calls it, and loads adapters that a restored server lacks.
"""

import asyncio
import logging

import aiohttp
from msgspec.structs import replace

from ray_ckpt.gateway.catalog import adapter_in_path
from ray_ckpt.gateway.launcher_client import Launcher
from ray_ckpt.gateway.listing import Listing
from ray_ckpt.gateway.proxy.request import Headers, Send
from ray_ckpt.gateway.proxy.server_side import Response, ServerSide
from ray_ckpt.gateway.renaming import Renamer
from ray_ckpt.gateway.request import AdapterCall, LoadedAdapters, Request, Target
from ray_ckpt.gateway.responses import ApiError

log = logging.getLogger("ray_ckpt")


class Connection:
    def __init__(self, server: Launcher, is_only_copy: bool) -> None:
        """`is_only_copy` is false if other replicas may serve this model, now or later.

        Requests that change the server are then refused, since those replicas would not change.
        """
        self._http = ServerSide(server.address)
        self.server = server
        self.users = 0  # the requests that are using this connection
        # Whether the server was asked for /v1/models since it started or was last changed.
        self.has_been_asked = False
        self._is_only_copy = is_only_copy
        self._admin_key: Headers = []
        if server.admin_key:
            self._admin_key.append(("authorization", f"Bearer {server.admin_key}"))
        self._listing: Listing | None = None  # None if the server must be asked again
        self.latest_listing: Listing | None = None  # it may be from the server's previous start
        self._listing_lock = asyncio.Lock()
        self._listed_adapters: list[str] = []  # the adapters in the latest listing
        self._all_adapters: set[str] = set()  # the adapters in any listing so far
        self._adapters_from_start: set[str] | None = None  # the adapters in the first listing
        self._wanted = LoadedAdapters(0, {})  # the adapters that the administrator has loaded
        # The call that loaded each adapter into this server, or None if its outcome is unknown.
        self._applied: dict[str, AdapterCall | None] = {}
        self._last_call: AdapterCall | None = None  # its path and API key are reused to unload
        self._replayed_version = 0  # the latest version of `_wanted` that was sent to the server
        self._adapter_lock = asyncio.Lock()

    def __enter__(self) -> "Connection":
        self.users += 1
        return self

    def __exit__(self, *_: object) -> None:
        self.users -= 1

    @property
    def own_adapters(self) -> list[str]:
        """The adapters that the server lists, except those that the gateway has loaded into it."""
        return [name for name in self._listed_adapters if name not in self._applied]

    def inherit(self, earlier: "Connection") -> None:
        """Until this server is asked, assume that it lists the same as at its previous start."""
        self.latest_listing = earlier.latest_listing
        self._listed_adapters = sorted(earlier._adapters_from_start or earlier.own_adapters)

    async def close(self) -> None:
        await self._http.session.close()

    async def forward(self, request: Request, target: Target, send: Send) -> None:
        try:
            response = await self._prepare_and_send(request, target)
            if request.model and (own_names := self._own_names(request.model) - {target.asked}):
                send = Renamer(send, own_names, target.asked).send
            await response.pass_to(send)
        finally:
            if request.effect not in ("inference", "maintenance"):  # its models may have changed
                self._listing = None
                self.has_been_asked = False

    def _own_names(self, sent: str) -> frozenset[str]:
        """The names that the server may put in its response, if it was asked for `sent`."""
        return self.latest_listing.synonyms(sent) if self.latest_listing else frozenset([sent])

    async def _prepare_and_send(self, request: Request, target: Target) -> Response:
        key = request.key
        if target.loaded.version > self._wanted.version:
            self._wanted = target.loaded
        if self._replayed_version < self._wanted.version:
            await self._replay_adapters(key)
        if request.model:
            await self._name_the_model(request, target, key)
            # The gateway could not rename the model in a compressed response.
            request.headers = [it for it in request.headers if it[0] != "accept-encoding"]
        elif target.asked != target.model and await self._adapter_meant(target, key):
            raise adapter_in_path(target)
        if request.adapter_call:
            return await self._send_adapter_call(request, request.adapter_call, key)
        if request.effect == "change":
            return await self._send_change(request)
        return await self._send(request)

    async def listing(self, key: Headers, refresh: bool = False) -> Listing:
        """The server's /v1/models, which is cached. `key` has the server's own API key, if any."""
        if self._listing and not refresh:
            return self._listing
        async with self._listing_lock:
            if self._listing and not refresh:
                return self._listing
            self._listing = None
            self.has_been_asked = True
            url = f"{self._http.origin}/v1/models"
            async with self._http.session.get(url, headers=key) as answer:
                listing = Listing(await answer.read(), self.server.spec.kind)
            if answer.status not in (401, 403, 429) and answer.status < 500:
                self._listing = self.latest_listing = listing
                self._listed_adapters = listing.adapters
                self._all_adapters.update(listing.adapters)
                if self._adapters_from_start is None:
                    self._adapters_from_start = set(listing.adapters)
            return listing

    async def _adapter_meant(self, target: Target, key: Headers) -> str | None:
        """The adapter that the request asks for, or None if it asks for the base model.

        Even a name that the gateway takes for an alias may be an adapter that the server's own
        flags load.
        """
        listing = await self.listing(key)
        if target.adapter:
            return target.adapter
        if target.asked in self._all_adapters:
            return target.asked
        if adapter := listing.adapter_in(target):
            return adapter
        served_name = target.routing.served_name
        is_served_as_adapter = served_name in self._all_adapters and target.asked not in listing
        return served_name if is_served_as_adapter else None

    async def _name_the_model(self, request: Request, target: Target, key: Headers) -> None:
        """Sets the request's `model` to the server's own name for the model or the adapter."""
        adapter = await self._adapter_meant(target, key)
        # A server ignores `model` in the query of a WebSocket, or of a request that has a body. It
        # would answer with its default model.
        has_content = request.head or request.rest or request.is_websocket
        is_ignored = request.model_in == "query" and has_content
        if is_ignored and (adapter or (await self.listing(key)).has_several_models):
            message = "Give `model` in the body of this request, and not in its query."
            if request.is_websocket:
                message = (
                    "A WebSocket's query cannot choose an adapter, or one of a server's several "
                    "models. Connect to /models/NAME/..., and name it as that server expects."
                )
            raise ApiError(400, "model_required", message)
        if adapter and not self._is_as_wanted(adapter):
            async with self._adapter_lock:
                await self._replay(adapter, key)
            if not self._is_as_wanted(adapter):
                message = f"The adapter {adapter!r} could not be loaded again. The log says why."
                raise ApiError(503, "adapter_unavailable", message)

        def name_in(listing: Listing) -> str:
            if adapter:
                return listing.name_of_adapter(adapter, target, request.path)
            return listing.name_of_model(target)

        try:
            name = name_in(await self.listing(key))
        except ApiError:  # the server may have gained the model since it was last asked
            name = name_in(await self.listing(key, refresh=True))
        if name != request.model:
            request.rename_model(name)

    async def _send_change(self, request: Request) -> Response:
        """Marks the server as changed first, since it may act even after the client has left."""
        if not self._is_only_copy:
            message = (
                "This request may change the server, and under Ray Serve other or later replicas "
                "would answer without that change. Edit the models file and reload it. "
                "If the route changes nothing, add it to the model's `client_routes`."
            )
            raise ApiError(409, "change_not_supported", message)
        self.server.changes += 1
        try:
            answer = await self._send(request)
        except aiohttp.ClientConnectorError:  # the request never reached the server
            self.server.changes -= 1
            raise
        if 400 <= answer.status < 500 or answer.status in (307, 308):  # the server did not act
            self.server.changes -= 1
        elif self.server.changes == 1:
            log.info(
                "%s %.200s may have changed %s, so no snapshot will stand in for this server. If "
                "that route changes nothing, add it to the model's `client_routes`.",
                request.method,
                request.path,
                self.server.spec.name,
            )
        return answer

    async def _send_adapter_call(
        self, request: Request, call: AdapterCall, key: Headers
    ) -> Response:
        async with self._adapter_lock:
            await self.listing(key)
            if call.name in (self._adapters_from_start or ()):
                # This adapter is in the snapshot, so a restore would undo the call.
                return await self._send_change(request)
            before = dict(self._applied)
            self._applied[call.name] = None
            self._last_call = call
            answer = await self._send(request)
            if call.has_taken_effect(answer.status):
                self._wanted = self._wanted.after(call, self._wanted.version)
                self._note_as_applied(call.name, call if call.is_load else None)
            elif answer.status < 500:
                self._applied = before
            return answer

    async def _replay_adapters(self, key: Headers) -> None:
        """Loads and unloads adapters until the server has those that the administrator loaded."""
        async with self._adapter_lock:
            version = self._wanted.version
            if self._replayed_version < version:
                for name in dict.fromkeys([*self._applied, *self._wanted.calls]):
                    await self._replay(name, key)
                self._replayed_version = version

    async def _replay(self, name: str, key: Headers) -> None:
        """Loads, replaces or unloads one adapter, so that the server agrees with `_wanted`."""
        if self._is_as_wanted(name):
            return
        wanted = self._wanted.calls.get(name)
        if self._adapters_from_start is None:
            await self.listing(key)
        if name in self._applied:
            is_loaded = name in await self.listing(key, refresh=True)
        else:
            is_loaded = name in (self._adapters_from_start or ())
        self._applied[name] = None
        self._last_call = wanted or self._last_call
        assert self._last_call is not None
        if is_loaded and not await self._call(self._last_call.to_unload(name)):
            return
        if wanted is None or await self._call(wanted):
            self._note_as_applied(name, wanted)

    def _is_as_wanted(self, name: str) -> bool:
        if wanted := self._wanted.calls.get(name):
            return self._applied.get(name) == wanted
        return name not in self._applied

    def _note_as_applied(self, name: str, load: AdapterCall | None) -> None:
        self._listing = None
        if load:
            self._applied[name] = load
        else:
            del self._applied[name]
            self._listed_adapters = [it for it in self._listed_adapters if it != name]

    async def _call(self, call: AdapterCall) -> bool:
        headers = [*call.key, *self._admin_key, ("content-type", "application/json")]
        url = self._http.origin + call.path
        async with self._http.session.post(url, data=call.body, headers=headers) as reply:
            said = await reply.text(errors="replace")
        if not reply.ok:
            model = self.server.spec.name
            log.error("%s refused %s for %s: %.1000s", model, call.path, call.name, said)
        return reply.ok

    async def _send(self, request: Request) -> Response:
        if request.effect != "inference":
            # The request is copied, since it may be sent again to a server that has another key.
            request = replace(request, headers=[*request.headers, *self._admin_key])
        return await self._http.send(request)
