"""The servers of this node: a pool of them, and the connections to those that are awake."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import suppress

import aiohttp
import msgspec
from yarl import URL

from ray_ckpt.errors import CheckpointError
from ray_ckpt.gateway import responses
from ray_ckpt.gateway.config import Config
from ray_ckpt.gateway.launcher_client import Launcher, ServerRecipe
from ray_ckpt.gateway.request import Request
from ray_ckpt.gateway.responses import ApiError, Message
from ray_ckpt.pool.scheduler import Scheduler
from ray_ckpt.pool.status import Status
from ray_ckpt.workloads.server import forwarding

_ORIGIN = "http://localhost"
_BROKEN = (aiohttp.ClientError, OSError)


class _Listed(msgspec.Struct):
    id: str


class _Listing(msgspec.Struct):
    data: list[_Listed]


class Models:
    """Use it on one event loop."""

    def __init__(
        self,
        config: Config,
        is_guarded: bool,
        roots: dict[str, str] | None = None,
        on_plan: Callable[[list[str]], None] | None = None,
    ) -> None:
        self.config, self._is_guarded, self._roots = config, is_guarded, roots or {}
        self._pool: Scheduler[Launcher] = Scheduler(config.limits, on_plan)
        self._clients: dict[Launcher, _Client] = {}
        self._closing: set[asyncio.Task[None]] = set()
        self.reload(config)

    @property
    def is_healthy(self) -> bool:
        return not self._pool.is_closed

    def reload(self, config: Config) -> None:
        for name in self.config.servers.keys() - config.servers.keys():
            self._pool.remove(name)
        self.config, self._pool.limits = config, config.limits
        for name, spec in config.servers.items():
            recipe = ServerRecipe(spec, self._is_guarded, self._roots)
            self._pool.put(name, recipe, pinned=name in config.pinned)

    async def status(self) -> list[Status]:
        return await asyncio.to_thread(self._pool.status)

    async def forward(self, name: str, request: Request) -> AsyncGenerator[Message, None]:
        """A response that breaks off has no last message. Closing this cancels the request."""
        for is_last_try in (False, True):
            has_begun = is_events = False
            try:
                async with (
                    self._pool.use(name) as server,
                    self._client_of(server) as client,
                    await client.send(request) as answer,
                ):
                    has_begun = True
                    yield responses.start(answer.status, forwarding.response_headers(answer))
                    is_events = answer.content_length is None and _is_event_stream(answer)
                    while (data := await answer.content.readany()) and not answer.content.at_eof():
                        yield responses.chunk(data, more=True)
                last = [responses.chunk(data, more=False)]
            except CheckpointError as error:
                last = ApiError.of(error).messages()
            except _BROKEN as error:
                ending = await _ending_of(server)
                if ending and isinstance(error, aiohttp.ClientConnectorError) and not is_last_try:
                    continue  # it never reached the server
                why = ending or f"The connection to the server of {name} broke: {error}"
                failure = ApiError(502, "engine_died", why)
                event = responses.chunk(b"data: %b\n\n" % failure.body(), more=True)
                last = [event] * is_events if has_begun else failure.messages()
            for message in last:
                yield message
            return

    async def close(self) -> None:
        while self._clients:
            await self._clients.popitem()[1].session.close()
        await asyncio.to_thread(self._pool.close)

    def _client_of(self, server: Launcher) -> "_Client":
        if server not in self._clients:
            # Closing a session that is in use would leave its readers waiting for ever.
            for old in [it for it, its in self._clients.items() if it.ending() and not its.users]:
                self._closing.add(
                    task := asyncio.create_task(self._clients.pop(old).session.close())
                )
                task.add_done_callback(self._closing.discard)
            self._clients[server] = _Client(server.address)
        return self._clients[server]


class _Client:
    def __init__(self, address: str) -> None:
        keepalive = forwarding.KEEPALIVE_SECONDS
        connector = aiohttp.UnixConnector(address, limit=0, keepalive_timeout=keepalive)
        self.session = forwarding.session(connector)
        self._served: list[str] | None = None
        self._asking = asyncio.Lock()
        self.users = 0

    async def __aenter__(self) -> "_Client":
        self.users += 1
        return self

    async def __aexit__(self, *_: object) -> None:
        self.users -= 1

    async def send(self, request: Request) -> aiohttp.ClientResponse:
        if request.model:
            # vLLM refuses any name but its own. Giving it ours would be another snapshot.
            served = await self._ask(request) if self._served is None else self._served
            if served and request.model not in served:
                request.rename_model(served[0])
        headers, query = request.headers, f"?{request.query}" if request.query else ""
        if request.rest and request.length is not None:
            headers = [*headers, ("content-length", str(request.length))]
        return await self.session.request(
            request.method,
            URL(f"{_ORIGIN}{request.path}{query}", encoded=True),
            headers=headers,
            data=_upload(request) if request.rest else request.head or None,
            allow_redirects=False,
        )

    async def _ask(self, request: Request) -> list[str]:
        """What the server calls its models."""
        async with self._asking:
            if self._served is None:
                key = [it for it in request.headers if it[0] == "authorization"]
                async with self.session.get(f"{_ORIGIN}/v1/models", headers=key) as answer:
                    data = await answer.read()
                if answer.status in (401, 403, 429, 503):
                    return []
                self._served = []
                with suppress(ValueError):  # not every command has such a list
                    self._served = [it.id for it in msgspec.json.decode(data, type=_Listing).data]
            return self._served


async def _upload(request: Request) -> AsyncIterator[bytes]:
    assert request.rest is not None
    yield request.head
    async for data in request.rest:
        yield data


def _is_event_stream(answer: aiohttp.ClientResponse) -> bool:
    return answer.headers.get("content-type", "").startswith("text/event-stream")


async def _ending_of(server: Launcher) -> str | None:
    """A connection breaks a moment before the server is known to have ended."""
    for _ in range(100):
        if ending := server.ending():
            return ending
        await asyncio.sleep(0.02)
    return None
