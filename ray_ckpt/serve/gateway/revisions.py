"""Keeps all replicas on the same version of the models file, which is called a revision.

Serve gives each replica the revision that was deployed. A reloaded one is kept in the cluster's
key-value store, so that replicas which start later get it too, even if no earlier one is left.
"""

import asyncio
import logging
import pickle
import uuid
from collections.abc import Callable
from urllib.parse import quote

import msgspec
from ray import serve

from ray_ckpt.gateway.config import Config
from ray_ckpt.serve.internals import ray_storage

log = logging.getLogger("ray_ckpt")

# A health check must not fail only because the cluster's head is away.
_CHECK_SECONDS = 5


class RevisionId(msgspec.Struct, frozen=True):
    build: str  # differs for each deployment of the application
    reload: str = ""


class Revision(msgspec.Struct, frozen=True):
    id: RevisionId
    config: Config


class Revisions:
    """One replica's view. Its methods must all be called on one event loop."""

    def __init__(
        self, deployed: Revision, on_change: Callable[[Config], None] = lambda config: None
    ) -> None:
        self._prefix = f"gateway/{quote(serve.get_replica_context().app_name, safe='')}/"
        self._key = self._prefix + deployed.id.build
        self._on_change = on_change
        self._lock = asyncio.Lock()
        self.current = self._stored() or deployed

    def is_other_reload(self, other: RevisionId) -> bool:
        """Whether `other` is of this deployment, and is older or newer than the current one."""
        return other.build == self.current.id.build and other != self.current.id

    async def publish(self, config: Config) -> None:
        revision = Revision(RevisionId(self.current.id.build, uuid.uuid4().hex), config)
        await asyncio.to_thread(ray_storage.put, self._key, pickle.dumps(revision))
        await self.refresh()

    async def refresh(self) -> None:
        async with self._lock:
            stored = await asyncio.to_thread(self._stored)
            if stored and stored.id != self.current.id:
                self._on_change(stored.config)
                self.current = stored
                log.info("Reloaded %s: %s", stored.config.path, ", ".join(stored.config.servers))

    async def try_to_refresh(self) -> None:
        try:
            await asyncio.wait_for(self.refresh(), _CHECK_SECONDS)
        except Exception as error:
            log.warning("Could not check whether the models file was reloaded: %r", error)

    def forget_if_deleted(self) -> None:
        """Removes the application's revisions along with it, since they may contain secrets."""
        application = serve.status().applications.get(serve.get_replica_context().app_name)
        if application is None or application.status == "DELETING":
            ray_storage.delete_all(self._prefix)

    def _stored(self) -> Revision | None:
        data = ray_storage.get(self._key)
        return pickle.loads(data) if data else None
