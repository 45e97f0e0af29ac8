"""The models of this node: the pool that wakes their servers, and a connection to each server."""

import asyncio
import logging
from contextlib import AsyncExitStack, suppress

import aiohttp

from ray_ckpt.errors import CheckpointError
from ray_ckpt.gateway.catalog import AdaptersByModel
from ray_ckpt.gateway.config import Config, read
from ray_ckpt.gateway.connection import Connection
from ray_ckpt.gateway.launcher_client import Launcher, ServerRecipe
from ray_ckpt.gateway.proxy.client_side import STALL_SECONDS
from ray_ckpt.gateway.proxy.request import Send
from ray_ckpt.gateway.proxy.server_side import CONNECTION_ERRORS
from ray_ckpt.gateway.request import Request, Target
from ray_ckpt.gateway.responses import ApiError, models_changed
from ray_ckpt.pool.scheduler import Scheduler
from ray_ckpt.pool.spread import Outlook
from ray_ckpt.pool.status import Status

log = logging.getLogger("ray_ckpt")

_LISTING_SECONDS = 5


class Models:
    """Its methods must all be called on one event loop."""

    def __init__(
        self,
        config: Config,
        is_guarded: bool,
        roots: dict[str, str] | None = None,
        is_only_copy: bool = True,
    ) -> None:
        """`is_guarded` says that the gateway has an API key.

        `is_only_copy` is false if other pools may serve the same models, as under Ray Serve.
        """
        self.config = config
        self._is_guarded = is_guarded
        self._roots = roots or {}
        self._is_only_copy = is_only_copy
        self._pool: Scheduler[Launcher] = Scheduler(config.limits)
        self._connections: dict[Launcher, Connection] = {}
        self._latest: dict[str, Connection] = {}  # by model, kept after its server has stopped
        self._websockets: list[str] = []  # the model of each open WebSocket
        self._closing: set[asyncio.Task[None]] = set()
        self.apply(config)

    @property
    def is_healthy(self) -> bool:
        return not self._pool.is_closed

    async def reload(self) -> None:
        self.read_again()

    def read_again(self) -> None:
        """Raises ConfigError, and changes nothing, if the models file has a mistake."""
        self.apply(read(self.config.path))
        log.info("Reloaded %s: %s", self.config.path, ", ".join(self.config.servers))

    def apply(self, config: Config) -> None:
        for name in self.config.servers.keys() - config.servers.keys():
            self._pool.remove(name)
            self._latest.pop(name, None)
        self.config = config
        self._pool.limits = config.limits
        for name, spec in config.servers.items():
            recipe = ServerRecipe(spec, self._is_guarded, self._roots)
            self._pool.put(name, recipe, pinned=name in config.pinned)

    async def status(self) -> list[Status]:
        return await asyncio.to_thread(self._pool.status)

    def outlooks(self) -> dict[str, Outlook]:
        return self._pool.outlooks()

    async def wake(self, name: str) -> None:
        """Returns once the model is awake or has failed. The pool logs a failure."""
        with suppress(CheckpointError):
            async with self._pool.use(name):
                pass

    async def restart(self, name: str) -> None:
        self._pool.restart(name)

    async def adapters(self) -> AdaptersByModel:
        """The adapters that each server had when it was last awake. No server is woken."""
        await asyncio.gather(*map(self._ask_if_awake, self.config.servers))
        return {
            name: connection.own_adapters
            for name, connection in self._latest.items()
            if connection.server.spec == self.config.servers.get(name)
        }

    async def forward(self, target: Target, request: Request, send: Send) -> None:
        """Wakes the model, and keeps it awake until the response or the WebSocket has ended."""
        name = target.model
        self._check_name(target)
        for is_last_try in (False, True):
            try:
                async with AsyncExitStack() as stack:
                    server = await self._wait_for(name, stack)
                    self._check_name(target)  # the file may have been reloaded meanwhile
                    if request.is_websocket:
                        self._websockets.append(name)
                        stack.callback(self._websockets.remove, name)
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

    async def close(self) -> None:
        while self._connections:
            await self._connections.popitem()[1].close()
        await asyncio.to_thread(self._pool.close)

    def _check_name(self, target: Target) -> None:
        """Refuses a request whose name has come to stand for another model, or for none."""
        names = self.config.names
        if target.adapter is None:
            is_same = names.get(target.asked) == target.model
        else:  # the name is ADAPTER or MODEL:ADAPTER
            model = names.get(target.asked.removesuffix(f":{target.adapter}"), target.model)
            is_same = model == target.model and target.asked not in names
        if not is_same:
            raise models_changed()

    async def _wait_for(self, name: str, stack: AsyncExitStack) -> Launcher:
        """Waits until the model is awake, and keeps it awake until `stack` closes.

        A start and an HTTP request come to an end, so the wait for them has no limit. A WebSocket
        may stay open for ever, so a request that one blocks fails like any other that stalls.
        """
        try:
            async with asyncio.timeout(None) as deadline:
                watcher = asyncio.create_task(self._expire_if_blocked(name, deadline))
                try:
                    return await stack.enter_async_context(self._pool.use(name))
                finally:
                    watcher.cancel()
        except TimeoutError:
            message = (
                f"The request for {name} has waited {STALL_SECONDS} s or more, because an open "
                "WebSocket keeps a model awake that must make room or stop. Try again later."
            )
            raise ApiError(503, "websocket_open", message, [(b"retry-after", b"1")]) from None

    async def _expire_if_blocked(self, name: str, deadline: asyncio.Timeout) -> None:
        while deadline.when() is None:
            await asyncio.sleep(STALL_SECONDS)
            is_on_its_way = any(row.name == name and row.target for row in await self.status())
            if not is_on_its_way and any(map(self._is_draining, set(self._websockets))):
                deadline.reschedule(0)

    def _is_draining(self, name: str) -> bool:
        """Whether an awake model takes no new requests, since the pool waits for it to be idle."""
        with suppress(CheckpointError), self._pool.use(name, only_if_awake=True):
            return False
        return True

    async def _ask_if_awake(self, name: str) -> None:
        """Asks a server for its models, but once: polling /v1/models must not keep it awake."""
        latest = self._latest.get(name)
        if latest and latest.has_been_asked and not latest.server.why_ended():
            return
        with suppress(CheckpointError, *CONNECTION_ERRORS):
            async with self._pool.use(name, only_if_awake=True) as server:
                with self._connection_to(server) as connection:
                    await asyncio.wait_for(connection.listing(key=[]), _LISTING_SECONDS)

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
                connection.inherit_adapters(earlier)
            self._connections[server] = self._latest[server.spec.name] = connection
        return self._connections[server]


async def _ending_of(server: Launcher) -> str | None:
    """How the server ended, or None. This waits, since a connection breaks before that is known."""
    for _ in range(100):
        if ending := server.why_ended():
            return ending
        await asyncio.sleep(0.02)
    return None
