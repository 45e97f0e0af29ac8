"""The models of this node: the pool that starts, wakes and stops their servers."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from ray_ckpt.errors import CheckpointError
from ray_ckpt.gateway.catalog import AdaptersByModel
from ray_ckpt.gateway.config import Config, read
from ray_ckpt.gateway.forwarder import Forwarder
from ray_ckpt.gateway.launcher_client import Launcher, ServerRecipe
from ray_ckpt.gateway.proxy.client_side import STALL_SECONDS
from ray_ckpt.gateway.proxy.request import Send
from ray_ckpt.gateway.request import Request, Target
from ray_ckpt.gateway.responses import ApiError
from ray_ckpt.pool.scheduler import Lease, Scheduler
from ray_ckpt.pool.spread import Outlook
from ray_ckpt.pool.status import Status

log = logging.getLogger("ray_ckpt")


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
        self._pool: Scheduler[Launcher] = Scheduler(config.limits)
        self._forwarder = Forwarder(self, is_only_copy)
        self._websockets: list[str] = []  # the model of each open WebSocket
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
        return await self._forwarder.adapters()

    async def forward(self, target: Target, request: Request, send: Send) -> None:
        await self._forwarder.forward(target, request, send)

    @asynccontextmanager
    async def use(self, name: str, is_websocket: bool) -> AsyncIterator[Launcher]:
        """Wakes a model for one request, and keeps it awake until the block ends."""
        async with AsyncExitStack() as stack:
            server = await self._wait_for(name, stack)
            if is_websocket:
                self._websockets.append(name)
                stack.callback(self._websockets.remove, name)
            yield server

    def use_if_awake(self, name: str) -> Lease[Launcher]:
        """Entering the block raises Unavailable unless the model is awake and takes requests."""
        return self._pool.use(name, only_if_awake=True)

    async def close(self) -> None:
        await self._forwarder.close()
        await asyncio.to_thread(self._pool.close)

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
