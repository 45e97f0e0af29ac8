"""The servers of this node: a pool of them, and the connections to those that are awake."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress

import aiohttp

from ray_ckpt.errors import CheckpointError
from ray_ckpt.gateway import responses
from ray_ckpt.gateway.catalog import AdaptersByModel
from ray_ckpt.gateway.config import Config
from ray_ckpt.gateway.connection import Connection
from ray_ckpt.gateway.launcher_client import Launcher, ServerRecipe
from ray_ckpt.gateway.request import Request, Target
from ray_ckpt.gateway.responses import ApiError, Message
from ray_ckpt.pool.scheduler import Scheduler
from ray_ckpt.pool.status import Status
from ray_ckpt.workloads.server import forwarding

log = logging.getLogger("ray_ckpt")

_BROKEN = (aiohttp.ClientError, OSError)
_LISTING_SECONDS = 5


class Models:
    """Use it on one event loop."""

    def __init__(
        self,
        config: Config,
        is_guarded: bool,
        roots: dict[str, str] | None = None,
        on_plan: Callable[[list[str]], None] | None = None,
        is_only_copy: bool = True,
    ) -> None:
        """`is_only_copy` is false where other pools may serve the same models."""
        self._is_only_copy = is_only_copy
        self.config, self._is_guarded, self._roots = config, is_guarded, roots or {}
        self._pool: Scheduler[Launcher] = Scheduler(config.limits, on_plan)
        self._connections: dict[Launcher, Connection] = {}
        self._latest: dict[str, Connection] = {}  # of each model, also after it has stopped
        self._closing: set[asyncio.Task[None]] = set()
        self.reload(config)

    @property
    def is_healthy(self) -> bool:
        return not self._pool.is_closed

    def reload(self, config: Config) -> None:
        for name in self.config.servers.keys() - config.servers.keys():
            self._pool.remove(name)
            self._latest.pop(name, None)
        self.config, self._pool.limits = config, config.limits
        for name, spec in config.servers.items():
            recipe = ServerRecipe(spec, self._is_guarded, self._roots)
            self._pool.put(name, recipe, pinned=name in config.pinned)

    async def status(self) -> list[Status]:
        return await asyncio.to_thread(self._pool.status)

    async def restart(self, name: str) -> None:
        self._pool.restart(name)

    async def adapters(self) -> AdaptersByModel:
        """Those that each server had when it was last awake."""
        await asyncio.gather(*map(self._ask_if_awake, self.config.servers))
        return {
            name: connection.own_adapters
            for name, connection in self._latest.items()
            if connection.server.spec == self.config.servers.get(name)
        }

    async def forward(self, target: Target, request: Request) -> AsyncGenerator[Message, None]:
        """A response that breaks off has no last message. Closing this cancels the request."""
        name = target.model
        for is_last_try in (False, True):
            has_begun = is_events = False
            connection = None
            try:
                async with (
                    self._pool.use(name) as server,
                    self._connection_to(server) as connection,
                    await connection.send(request, target) as answer,
                ):
                    has_begun = True
                    yield responses.start(answer.status, forwarding.response_headers(answer))
                    is_events = answer.content_length is None and _is_event_stream(answer)
                    while (data := await answer.content.readany()) and not answer.content.at_eof():
                        yield responses.chunk(data, more=True)
                last = [responses.chunk(data, more=False)]
            except CheckpointError as error:
                last = ApiError.of(error, name, request.is_from_admin).messages()
            except ApiError as error:
                last = error.messages()
            except _BROKEN as error:
                ending = await _ending_of(server)
                if ending and isinstance(error, aiohttp.ClientConnectorError) and not is_last_try:
                    continue  # it never reached the server
                if not ending:  # this error may quote what the server has sent
                    log.warning("The connection to the server of %s broke: %s", name, error)
                why = ending or f"The connection to the server of {name} broke. The log says how."
                failure = ApiError(502, "engine_died", why)
                event = responses.chunk(b"data: %b\n\n" % failure.body(), more=True)
                last = [event] * is_events if has_begun else failure.messages()
            finally:
                if connection and request.effect not in ("inference", "maintenance"):
                    connection.forget_listing()
            for message in last:
                yield message
            return

    async def close(self) -> None:
        while self._connections:
            await self._connections.popitem()[1].session.close()
        await asyncio.to_thread(self._pool.close)

    async def _ask_if_awake(self, name: str) -> None:
        """Ask only once, or a client that polls /v1/models would keep an idle model awake."""
        latest = self._latest.get(name)
        if latest and latest.has_been_asked and not latest.server.ending():
            return
        with suppress(CheckpointError, *_BROKEN):
            async with (
                self._pool.use(name, only_if_awake=True) as server,
                self._connection_to(server) as connection,
                asyncio.timeout(_LISTING_SECONDS),
            ):
                await connection.listing(key=[])

    def _connection_to(self, server: Launcher) -> Connection:
        if server not in self._connections:
            # Closing a session that is in use would leave its readers waiting for ever.
            for old in [it for it in self._connections.values() if not it.users]:
                if old.server.ending():
                    del self._connections[old.server]
                    task = asyncio.create_task(old.session.close())
                    self._closing.add(task)
                    task.add_done_callback(self._closing.discard)
            connection = Connection(server, self._is_only_copy)
            earlier = self._latest.get(server.spec.name)
            if earlier and earlier.server.spec == server.spec:
                connection.inherit_adapters(earlier)
            self._connections[server] = self._latest[server.spec.name] = connection
        return self._connections[server]


def _is_event_stream(answer: aiohttp.ClientResponse) -> bool:
    return answer.headers.get("content-type", "").startswith("text/event-stream")


async def _ending_of(server: Launcher) -> str | None:
    """A connection breaks a moment before the server is known to have ended."""
    for _ in range(100):
        if ending := server.ending():
            return ending
        await asyncio.sleep(0.02)
    return None
