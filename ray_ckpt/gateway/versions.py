"""Brings the pool into line with the models file, but replaces no working model by a broken one.

When the file changes a model that works, the new version is first started beside it, as an extra
model of the pool. That is its "trial". It takes over only once it has answered.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable

import msgspec
from msgspec.structs import replace

from ray_ckpt.errors import CheckpointError
from ray_ckpt.gateway.config import Config
from ray_ckpt.gateway.launcher_client import Launcher, ServerRecipe
from ray_ckpt.gateway.routes import Routing
from ray_ckpt.pool.scheduler import Scheduler

log = logging.getLogger("ray_ckpt")


class _Version(msgspec.Struct, frozen=True):
    recipe: ServerRecipe
    routing: Routing


class _Trial(msgspec.Struct, frozen=True):
    recipe: ServerRecipe
    task: asyncio.Task[None]


class Versions:
    """Its methods must all be called on one event loop."""

    config: Config  # the file, but with the version of each model that is serving

    def __init__(
        self,
        pool: Scheduler[Launcher],
        recipe_of: Callable[[Config, str], ServerRecipe],
        require_answer: Callable[[Launcher], Awaitable[None]],
    ) -> None:
        self._pool = pool
        self._recipe_of = recipe_of
        self._require_answer = require_answer
        self._file: Config
        self._serving: dict[str, _Version] = {}
        self._trials: dict[str, _Trial] = {}
        # The version that is known to work, of each model that has not passed its latest trial.
        self._fallbacks: dict[str, _Version] = {}
        self.failures: dict[str, str] = {}  # by model, why the file's version is not serving

    def apply(self, file: Config) -> None:
        self._file = file
        self._pool.limits = file.limits
        self.failures = {}
        for name in self._serving.keys() - file.servers.keys():
            self._end_trial(name)
            self._pool.remove(name)
            del self._serving[name]
            self._fallbacks.pop(name, None)
        for name in file.servers:
            recipe = self._recipe_of(file, name)
            if name in self._trials and self._trials[name].recipe == recipe:
                continue
            self._end_trial(name)
            old = self._working_version(name)
            # A server that was started before the gateway had keys may be open to all. It must go.
            if old and old.recipe != recipe and old.recipe.is_guarded == recipe.is_guarded:
                self._fallbacks[name] = old
                self._put(name, old)
                self._trials[name] = _Trial(recipe, asyncio.create_task(self._try(name, recipe)))
            else:
                if not (old and old.recipe == recipe):
                    self._fallbacks.pop(name, None)
                self._put(name, self._version_in_file(name))
        self._update_config()

    async def settle(self) -> dict[str, str]:
        """Waits until no trial is left. Returns the failures."""
        while self._trials:
            await asyncio.wait([trial.task for trial in self._trials.values()])
        return self.failures

    def take_from_file(self, name: str) -> None:
        """Lets the file's version take over without a trial."""
        if name in self._serving:
            self._end_trial(name)
            self.failures.pop(name, None)
            self._fallbacks.pop(name, None)
            self._serve(name, self._version_in_file(name))

    def close(self) -> None:
        for trial in self._trials.values():
            trial.task.cancel()
        self._trials.clear()

    def _working_version(self, name: str) -> _Version | None:
        if name in self._serving and name not in self._fallbacks and self._pool.is_working(name):
            return self._serving[name]
        return self._fallbacks.get(name)

    async def _try(self, name: str, recipe: ServerRecipe) -> None:
        log.info("Starting the changed model %s, to see that it answers.", name)
        try:
            if await self._shares_its_port(name, recipe):
                await self._try_in_place(name)
            else:
                await self._try_beside(name, recipe)
            log.info("Replaced %s by its new version.", name)
            del self._fallbacks[name]
            new = self._version_in_file(name)
        except CheckpointError as error:
            self.failures[name] = str(error)
            log.error("Not replaced: the previous version of %s goes on serving. %s", name, error)
            new = self._fallbacks[name]
        self._remove_extra(name)
        del self._trials[name]
        self._serve(name, new)

    async def _try_beside(self, name: str, recipe: ServerRecipe) -> None:
        extra = _extra_name(name)
        # The old version is not pinned meanwhile, since the new one may need all of its memory.
        self._pool.put(name, self._serving[name].recipe, pinned=False)
        hint = self._file.gpu_memory.get(name)
        self._pool.put(extra, recipe, pinned=False, size_hint=hint, is_extra=True)
        async with self._pool.use(extra) as server:
            await self._require_answer(server)
        self._pool.promote(extra, name)

    async def _try_in_place(self, name: str) -> None:
        """The old version is stopped first. If the new one fails, the next request starts it."""
        self._serve(name, self._version_in_file(name))
        async with self._pool.use(name) as server:
            await self._require_answer(server)

    async def _shares_its_port(self, name: str, recipe: ServerRecipe) -> bool:
        """Two versions of a command can listen on one port only in private networks."""
        old, new = self._serving[name].recipe.spec, recipe.spec
        if not (old.kind == new.kind == "command" and old.port == new.port):
            return False
        rows = await asyncio.to_thread(self._pool.status)
        is_cold = any(row.name == name and row.origin == "cold" for row in rows)
        return is_cold or old.options.network == "host"

    def _end_trial(self, name: str) -> None:
        if trial := self._trials.pop(name, None):
            trial.task.cancel()
            self._remove_extra(name)

    def _remove_extra(self, name: str) -> None:
        if _extra_name(name) in self._pool:
            self._pool.remove(_extra_name(name))

    def _version_in_file(self, name: str) -> _Version:
        return _Version(self._recipe_of(self._file, name), self._file.routing[name])

    def _serve(self, name: str, version: _Version) -> None:
        self._put(name, version)
        self._update_config()

    def _put(self, name: str, version: _Version) -> None:
        self._serving[name] = version
        file = self._file
        self._pool.put(name, version.recipe, name in file.pinned, file.gpu_memory.get(name))

    def _update_config(self) -> None:
        """Who may call which route follows the file at once. The adapters are the server's."""
        servers = dict(self._file.servers)
        routing = dict(self._file.routing)
        for name, version in self._serving.items():
            if version.recipe.spec != servers[name]:
                servers[name] = version.recipe.spec
                routing[name] = replace(version.routing, client_routes=routing[name].client_routes)
        self.config = replace(self._file, servers=servers, routing=routing)


def _extra_name(name: str) -> str:
    return f"{name} (new)"  # a name in the file has no space
