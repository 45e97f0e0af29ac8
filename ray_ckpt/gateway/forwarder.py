"""Passes requests to the servers of this node's models, over one connection to each server."""

import asyncio
import logging
from contextlib import AbstractAsyncContextManager, suppress
from typing import Protocol

import aiohttp

from ray_ckpt.errors import CheckpointError
from ray_ckpt.gateway.catalog import AdaptersByModel
from ray_ckpt.gateway.config import Config
from ray_ckpt.gateway.connection import Connection
from ray_ckpt.gateway.launcher_client import Launcher
from ray_ckpt.gateway.listing import Cards
from ray_ckpt.gateway.proxy.request import Send
from ray_ckpt.gateway.proxy.server_side import CONNECTION_ERRORS
from ray_ckpt.gateway.request import Request, Target
from ray_ckpt.gateway.responses import ApiError, models_changed

log = logging.getLogger("ray_ckpt")

_LISTING_SECONDS = 5


class Servers(Protocol):
    """What a forwarder needs of the node's models. Each server stays awake until its block ends."""

    config: Config

    def use(self, name: str, is_websocket: bool) -> AbstractAsyncContextManager[Launcher]: ...

    def use_if_awake(self, name: str) -> AbstractAsyncContextManager[Launcher]: ...


class Forwarder:
    def __init__(self, models: Servers, is_only_copy: bool) -> None:
        self._models = models
        self._is_only_copy = is_only_copy
        self._connections: dict[Launcher, Connection] = {}
        self._latest: dict[str, Connection] = {}  # by model, kept after its server has stopped
        self._closing: set[asyncio.Task[None]] = set()

    async def adapters(self) -> AdaptersByModel:
        """The adapters that each server had when it was last awake. No server is woken."""
        for name in self._latest.keys() - self._models.config.servers.keys():
            del self._latest[name]
        await asyncio.gather(*map(self.ask_if_awake, self._models.config.servers))
        return {
            name: connection.own_adapters
            for name, connection in self._latest.items()
            if connection.server.spec == self._models.config.servers.get(name)
        }

    def cards(self) -> dict[str, Cards]:
        """By model, what each server said of itself in /v1/models when it was last asked."""
        config = self._models.config
        cards = {}
        for model, connection in self._latest.items():
            listing = connection.latest_listing
            if listing and connection.server.spec == config.servers.get(model):
                names = [name for name, owner in config.names.items() if owner == model]
                cards[model] = listing.cards(names, config.routing[model].served_name)
        return cards

    async def forward(self, target: Target, request: Request, send: Send) -> None:
        """Wakes the model, and keeps it awake until the response or the WebSocket has ended."""
        name = target.model
        self._check_name(target)
        for is_last_try in (False, True):
            try:
                async with self._models.use(name, request.is_websocket) as server:
                    self._check_name(target)  # the file may have been reloaded meanwhile
                    with self._connection_to(server) as connection:
                        return await connection.forward(request, target, send)
            except CheckpointError as error:
                self._check_name(target)
                raise ApiError.of(error, name, request.is_from_admin) from None
            except CONNECTION_ERRORS as error:
                ending = await _ending_of(server)
                if ending and isinstance(error, aiohttp.ClientConnectorError) and not is_last_try:
                    continue  # the request never reached the dead server, so a new one may have it
                if not ending:  # the error may quote what the server sent, so only the log gets it
                    log.warning("The connection to the server of %s broke: %s", name, error)
                why = ending or f"The connection to the server of {name} broke. The log says how."
                raise ApiError(502, "engine_died", why) from None

    async def ask_if_awake(self, name: str) -> None:
        """Asks a server for its models, but once: polling /v1/models must not keep it awake."""
        latest = self._latest.get(name)
        if latest and latest.has_been_asked and not latest.server.why_ended():
            return
        with suppress(CheckpointError, *CONNECTION_ERRORS):
            async with self._models.use_if_awake(name) as server:
                with self._connection_to(server) as connection:
                    await asyncio.wait_for(connection.listing(key=[]), _LISTING_SECONDS)

    async def close(self) -> None:
        while self._connections:
            await self._connections.popitem()[1].close()

    def _check_name(self, target: Target) -> None:
        """Refuses a request whose name has come to stand for another model, or for none."""
        names = self._models.config.names
        if target.adapter is None:
            is_same = names.get(target.asked) == target.model
        else:  # the name is ADAPTER or MODEL:ADAPTER
            model = names.get(target.asked.removesuffix(f":{target.adapter}"), target.model)
            is_same = model == target.model and target.asked not in names
        if not is_same:
            raise models_changed()

    def _connection_to(self, server: Launcher) -> Connection:
        if server not in self._connections:
            # Close the connections to servers that have ended. One that is still in use is left for
            # later, since closing it would leave its readers waiting for ever.
            for old in [it for it in self._connections.values() if not it.users]:
                if old.server.why_ended():
                    del self._connections[old.server]
                    task = asyncio.create_task(old.close())
                    self._closing.add(task)
                    task.add_done_callback(self._closing.discard)
            connection = Connection(server, self._is_only_copy)
            earlier = self._latest.get(server.spec.name)
            if earlier and earlier.server.spec == server.spec:
                connection.inherit(earlier)
            self._connections[server] = self._latest[server.spec.name] = connection
        return self._connections[server]


async def _ending_of(server: Launcher) -> str | None:
    """How the server ended, or None. This waits, since a connection breaks before that is known."""
    for _ in range(100):
        if ending := server.why_ended():
            return ending
        await asyncio.sleep(0.02)
    return None
