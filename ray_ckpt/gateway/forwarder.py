"""Passes requests to the servers of this node's models, over one connection to each server."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

import aiohttp

from ray_ckpt.errors import CheckpointError
from ray_ckpt.gateway.catalog import AdaptersByModel
from ray_ckpt.gateway.config import Config
from ray_ckpt.gateway.connection import Connection
from ray_ckpt.gateway.idle import closing_if_idle
from ray_ckpt.gateway.launcher_client import Launcher
from ray_ckpt.gateway.listing import Cards
from ray_ckpt.gateway.proxy.request import Send
from ray_ckpt.gateway.proxy.server_side import CONNECTION_ERRORS, ServerSide
from ray_ckpt.gateway.request import Request, Target
from ray_ckpt.gateway.responses import TIMING, ApiError, Message, models_changed, not_awake
from ray_ckpt.pool.errors import Replaced, Unavailable
from ray_ckpt.pool.lease import Lease
from ray_ckpt.pool.scheduler import Scheduler

log = logging.getLogger("ray_ckpt")

_LISTING_SECONDS = 5
_POLL_SECONDS = 0.25


class Forwarder:
    def __init__(
        self, pool: Scheduler[Launcher], config: Callable[[], Config], is_only_copy: bool
    ) -> None:
        self._pool = pool
        self._config = config
        self._is_only_copy = is_only_copy
        self._connections: dict[Launcher, Connection] = {}
        self._latest: dict[str, Connection] = {}  # by model, kept after its server has stopped
        self._closing: set[asyncio.Task[None]] = set()

    async def adapters(self) -> AdaptersByModel:
        """The adapters that each server had when it was last awake. No server is woken."""
        for name in self._latest.keys() - self._config().servers.keys():
            del self._latest[name]
        await asyncio.gather(*map(self.ask_if_awake, self._config().servers))
        return {
            name: connection.own_adapters
            for name, connection in self._latest.items()
            if connection.server.spec == self._config().servers.get(name)
        }

    def cards(self) -> dict[str, Cards]:
        """By model, what each server said of itself in /v1/models when it was last asked."""
        config = self._config()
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
            lease = self._pool.use(name, is_passive=request.is_monitoring)
            try:
                async with lease as server:
                    self._check_name(target)  # the file may have been reloaded meanwhile
                    return await self._send(lease, server, target, request, send)
            except Replaced:
                raise models_changed() from None
            except CheckpointError as error:
                self._check_name(target)
                if request.is_monitoring and isinstance(error, Unavailable):
                    raise not_awake() from None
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
        """Asks an awake server for its models, unless it has been asked already."""
        latest = self._latest.get(name)
        if latest and latest.has_been_asked and not latest.server.why_ended():
            return
        with suppress(CheckpointError, *CONNECTION_ERRORS):
            async with self._pool.use(name, is_passive=True) as server:
                with self._connection_to(server) as connection:
                    await asyncio.wait_for(connection.listing(key=[]), _LISTING_SECONDS)

    async def require_answer(self, server: Launcher) -> None:
        """Waits until a server that has started gives any answer but an error of its own."""
        deadline = time.monotonic() + self._config().limits.max_wait
        http = ServerSide(server.address)
        async with http.session:
            while not (ending := server.why_ended()):
                with suppress(*CONNECTION_ERRORS, TimeoutError):
                    async with asyncio.timeout(_LISTING_SECONDS):
                        async with http.session.get(f"{http.origin}/v1/models") as answer:
                            if answer.status < 500:
                                return
                if time.monotonic() > deadline:
                    raise CheckpointError(
                        f"The server of {server.spec.name} has started, but does not answer.",
                        fix="If it listens while it is still loading, give it a `ready` path.",
                    )
                await asyncio.sleep(_POLL_SECONDS)
        raise CheckpointError(ending)

    async def close(self) -> None:
        while self._connections:
            await self._connections.popitem()[1].close()

    async def _send(
        self, lease: Lease[Launcher], server: Launcher, target: Target, request: Request, send: Send
    ) -> None:
        def send_with_timing(message: Message) -> Awaitable[None]:
            if "status" in message or "subprotocol" in message:
                message[TIMING] = (lease.wait_seconds, lease.wake_seconds)
            return send(message)

        seconds = self._config().serving.stall_seconds
        watch = closing_if_idle(request, send_with_timing, seconds, lambda: lease.is_in_the_way)
        with self._connection_to(server) as connection:
            async with watch as watched_send:
                await connection.forward(request, target, watched_send)

    def _check_name(self, target: Target) -> None:
        """Refuses a request whose name has come to stand for another model, or for none."""
        names = self._config().names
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
