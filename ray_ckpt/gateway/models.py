"""The models of this node: the pool that starts, wakes and stops their servers."""

import asyncio
import functools
import logging
import time
from collections import defaultdict
from contextlib import suppress

from ray_ckpt.errors import CheckpointError, ConfigError
from ray_ckpt.gateway import config as models_file
from ray_ckpt.gateway import privileges
from ray_ckpt.gateway.access_log import check_path
from ray_ckpt.gateway.catalog import AdaptersByModel
from ray_ckpt.gateway.config import Config
from ray_ckpt.gateway.forwarder import Forwarder
from ray_ckpt.gateway.launcher_client import Launcher, ServerRecipe
from ray_ckpt.gateway.listing import Cards
from ray_ckpt.gateway.output import Cursor, Excerpt, RecentOutput
from ray_ckpt.gateway.proxy.request import Send
from ray_ckpt.gateway.request import Request, Target
from ray_ckpt.gateway.responses import ApiError
from ray_ckpt.gateway.versions import Versions
from ray_ckpt.pool.errors import Replaced
from ray_ckpt.pool.scheduler import Scheduler
from ray_ckpt.pool.spread import Outlook
from ray_ckpt.pool.status import NodeStatus, Status

log = logging.getLogger("ray_ckpt")

_UNLOAD_POLL_SECONDS = 0.02


class Models:
    """Its methods must all be called on one event loop."""

    def __init__(
        self,
        config: Config,
        has_key: bool,
        roots: dict[str, str] | None = None,
        replica: str | None = None,
    ) -> None:
        """`has_key` says that the gateway's environment has an API key.

        `replica` is its id under Ray Serve, where other pools may serve the same models.
        """
        self._has_key = has_key
        self._roots = roots or {}
        self._replica = replica
        self._pool: Scheduler[Launcher] = Scheduler(config.limits)
        self._forwarder = Forwarder(self._pool, lambda: self.config, is_only_copy=not replica)
        self._output: defaultdict[str, RecentOutput] = defaultdict(RecentOutput)
        self._versions = Versions(self._pool, self._recipe_of, self._forwarder.require_answer)
        self._preloaded: set[str] = set()
        self._preloads: set[asyncio.Task[None]] = set()
        self.apply(config)

    @property
    def config(self) -> Config:
        return self._versions.config

    @property
    def is_healthy(self) -> bool:
        return not self._pool.is_closed

    async def reload(self) -> dict[str, str]:
        config = models_file.read_again(self.config)
        if config.serving.access_log:
            check_path(config.serving.access_log)
        if config.keys is not None and self.config.keys is None and not self._has_key:
            await self._require_no_changes()
        self.apply(config)
        failures = await self.settle()
        log.info("Reloaded %s: %s", config.path, ", ".join(config.servers))
        return failures

    def apply(self, config: Config) -> None:
        self._versions.apply(config)
        for name in self._output.keys() - config.servers.keys():
            del self._output[name]
        if new := [name for name in config.preloaded if name not in self._preloaded]:
            task = asyncio.create_task(self._preload(new))
            self._preloads.add(task)
            task.add_done_callback(self._preloads.discard)
        self._preloaded = set(config.preloaded)

    async def settle(self) -> dict[str, str]:
        return await self._versions.settle()

    async def status(self) -> list[Status]:
        rows = await asyncio.to_thread(self._pool.status)
        for row in rows:
            row.not_replaced = self._versions.failures.get(row.name)
            row.replica = self._replica
        return rows

    async def nodes(self, timeline_seconds: float) -> list[NodeStatus]:
        no_snapshots = await asyncio.shield(self._no_snapshots)
        node = self._pool.node_status(timeline_seconds)
        node.no_snapshots = no_snapshots
        node.replica = self._replica
        return [node]

    def outlooks(self) -> dict[str, Outlook]:
        return self._pool.outlooks()

    async def output(self, name: str, after: Cursor) -> Excerpt:
        return self._output[name].after(after, self._replica or "")

    async def load(self, name: str) -> None:
        while True:
            with suppress(Replaced):
                async with self._pool.use(name):
                    return await self._forwarder.ask_if_awake(name)

    async def unload(self, name: str) -> None:
        if name in self.config.pinned:
            message = f"{name} is pinned. Take out its `pin` in the models file, and reload."
            raise ApiError(409, "pinned", message)
        limit = self.config.limits.max_wait
        deadline = time.monotonic() + limit
        self._pool.ask_to_sleep(name)
        try:
            while self._pool.is_asked_to_sleep(name):
                if time.monotonic() > deadline:
                    message = (
                        f"{name} is still in use after {limit:g} s, the gateway's max_wait, and "
                        "stays loaded. A restart would end its requests."
                    )
                    raise ApiError(409, "in_use", message)
                await asyncio.sleep(_UNLOAD_POLL_SECONDS)
        finally:
            self._pool.ask_to_sleep(name, is_wanted=False)

    async def restart(self, name: str) -> None:
        self._versions.take_from_file(name)
        self._pool.restart(name)

    async def adapters(self) -> AdaptersByModel:
        return await self._forwarder.adapters()

    async def cards(self) -> dict[str, Cards]:
        return self._forwarder.cards()

    async def forward(self, target: Target, request: Request, send: Send) -> None:
        await self._forwarder.forward(target, request, send)

    async def close(self) -> None:
        self._versions.close()
        for task in self._preloads:
            task.cancel()
        await self._forwarder.close()
        await asyncio.to_thread(self._pool.close)

    @functools.cached_property
    def _no_snapshots(self) -> asyncio.Task[str | None]:
        return asyncio.create_task(asyncio.to_thread(privileges.why_no_snapshots))

    async def _require_no_changes(self) -> None:
        if changed := [row.name for row in await self.status() if row.changed]:
            raise ConfigError(
                f"The gateway's first keys restart every server, which would lose the changes "
                f"that were made to {', '.join(changed)}.",
                fix="Name the new weights in the file, or give them up, and restart it first.",
            )

    def _recipe_of(self, config: Config, name: str) -> ServerRecipe:
        is_guarded = self._has_key or config.keys is not None
        return ServerRecipe(config.servers[name], is_guarded, self._roots, self._output[name])

    async def _preload(self, names: list[str]) -> None:
        """One at a time, so that requests for those that are loaded get their turns in between."""
        for name in names:
            with suppress(CheckpointError):  # the pool logs a failure
                await self.load(name)
