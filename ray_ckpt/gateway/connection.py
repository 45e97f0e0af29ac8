"""The gateway's client for one running server. It sends a request to the model that it names."""

import asyncio
import logging
from collections.abc import AsyncIterator

import aiohttp
from yarl import URL

from ray_ckpt.gateway.catalog import adapter_in_path
from ray_ckpt.gateway.launcher_client import Launcher
from ray_ckpt.gateway.listing import Listing
from ray_ckpt.gateway.request import AdapterCall, Headers, LoadedAdapters, Request, Target
from ray_ckpt.gateway.responses import ApiError
from ray_ckpt.workloads.server import forwarding

log = logging.getLogger("ray_ckpt")

_ORIGIN = "http://localhost"


class Connection:
    def __init__(self, server: Launcher, is_only_copy: bool) -> None:
        """A server can be changed only if no other copy of it answers, now or later."""
        keepalive = forwarding.KEEPALIVE_SECONDS
        connector = aiohttp.UnixConnector(server.address, limit=0, keepalive_timeout=keepalive)
        self.session = forwarding.session(connector)
        self.server = server
        self.users = 0
        self.has_been_asked = False  # for its listing, since its start or its last change
        self._is_only_copy = is_only_copy
        self._admin_key: Headers = []
        if server.admin_key:
            self._admin_key.append(("authorization", f"Bearer {server.admin_key}"))
        self._listing: Listing | None = None  # None when it must be asked for again
        self._listing_lock = asyncio.Lock()
        self._listed_adapters: list[str] = []  # in the latest listing
        self._all_adapters: set[str] = set()  # in any listing so far
        self._adapters_from_start: set[str] | None = None
        self._wanted = LoadedAdapters(0, {})
        # The loads that this server has. None stands for a call whose outcome is unknown.
        self._applied: dict[str, AdapterCall | None] = {}
        self._last_call: AdapterCall | None = None  # it shows how to unload from this server
        self._replayed_version = 0
        self._adapter_lock = asyncio.Lock()

    async def __aenter__(self) -> "Connection":
        self.users += 1
        return self

    async def __aexit__(self, *_: object) -> None:
        self.users -= 1

    @property
    def own_adapters(self) -> list[str]:
        """Those that the server lists, less those that the gateway loads into it."""
        return [name for name in self._listed_adapters if name not in self._applied]

    def inherit_adapters(self, earlier: "Connection") -> None:
        """Until this server is asked, it has those of its earlier start with the same flags."""
        self._listed_adapters = sorted(earlier._adapters_from_start or earlier.own_adapters)

    async def send(self, request: Request, target: Target) -> aiohttp.ClientResponse:
        key = request.key
        if target.loaded.version > self._wanted.version:
            self._wanted = target.loaded
        if self._replayed_version < self._wanted.version:
            await self._replay_adapters(key)
        if request.model:
            await self._name_the_model(request, target, key)
        elif target.asked != target.model and await self._adapter_meant(target, key):
            raise adapter_in_path(target)
        if request.adapter_call:
            return await self._send_adapter_call(request, request.adapter_call, key)
        if request.effect == "change":
            return await self._send_change(request, key)
        return await self._send(request)

    async def listing(self, key: Headers, refresh: bool = False) -> Listing:
        if self._listing and not refresh:
            return self._listing
        async with self._listing_lock:
            if self._listing and not refresh:
                return self._listing
            self._listing = None
            self.has_been_asked = True
            async with self.session.get(f"{_ORIGIN}/v1/models", headers=key) as answer:
                listing = Listing(await answer.read(), self.server.spec.kind)
            if answer.status not in (401, 403, 429) and answer.status < 500:
                self._listing = listing
                self._listed_adapters = listing.adapters
                self._all_adapters.update(listing.adapters)
                if self._adapters_from_start is None:
                    self._adapters_from_start = set(listing.adapters)
            return listing

    def forget_listing(self) -> None:
        self._listing = None
        self.has_been_asked = False

    async def _adapter_meant(self, target: Target, key: Headers) -> str | None:
        """An alias may be the name of an adapter that the server's own flags load."""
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
        adapter = await self._adapter_meant(target, key)
        # A server ignores the query of a request that has a body, and takes its default model.
        is_ignored = request.model_in == "query" and (request.head or request.rest)
        if is_ignored and (adapter or (await self.listing(key)).has_several_models):
            message = "Give `model` in the body of this request, and not in its query."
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

    async def _send_change(self, request: Request, key: Headers) -> aiohttp.ClientResponse:
        """The change counts from the moment it is sent, since the caller may not wait for it."""
        if not self._is_only_copy:
            message = (
                "This request may change the server, and under Ray Serve other or later replicas "
                "would answer without that change. Edit the file of models and deploy it again. "
                "If the route changes nothing, add it to the model's `client_routes`."
            )
            raise ApiError(409, "change_not_supported", message)
        self.server.changes += 1
        try:
            answer = await self._send(request)
        except aiohttp.ClientConnectorError:  # it never reached the server
            self.server.changes -= 1
            raise
        if 400 <= answer.status < 500 or answer.status in (307, 308):  # it did not act on it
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
    ) -> aiohttp.ClientResponse:
        async with self._adapter_lock:
            await self.listing(key)
            if call.name in (self._adapters_from_start or ()):
                return await self._send_change(request, key)  # a restore would undo this call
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
        """Load and unload adapters until the server has those that the administrator left."""
        async with self._adapter_lock:
            version = self._wanted.version
            if self._replayed_version < version:
                for name in dict.fromkeys([*self._applied, *self._wanted.calls]):
                    await self._replay(name, key)
                self._replayed_version = version

    async def _replay(self, name: str, key: Headers) -> None:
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
        async with self.session.post(_ORIGIN + call.path, data=call.body, headers=headers) as reply:
            said = await reply.text(errors="replace")
        if not reply.ok:
            model = self.server.spec.name
            log.error("%s refused %s for %s: %.1000s", model, call.path, call.name, said)
        return reply.ok

    async def _send(self, request: Request) -> aiohttp.ClientResponse:
        headers = request.headers
        if request.effect != "inference":
            headers = [*headers, *self._admin_key]
        query = f"?{request.query}" if request.query else ""
        if request.rest and request.length is not None:
            headers = [*headers, ("content-length", str(request.length))]
        return await self.session.request(
            request.method,
            URL(f"{_ORIGIN}{request.path}{query}", encoded=True),
            headers=headers,
            data=_upload(request) if request.rest else request.head or None,
            allow_redirects=False,
        )


async def _upload(request: Request) -> AsyncIterator[bytes]:
    assert request.rest is not None
    yield request.head
    async for data in request.rest:
        yield data
