"""The one way in: a store, with this node's cache in front of it."""

import os
import time
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ray_ckpt import settings
from ray_ckpt.errors import CheckpointError, ConfigError
from ray_ckpt.snapshot.manifest import Manifest
from ray_ckpt.store import layout, limits, private
from ray_ckpt.store.base import Draft, Snapshot, Upload
from ray_ckpt.store.catalog import Catalog
from ray_ckpt.store.files import within
from ray_ckpt.store.in_place import InPlaceStore
from ray_ckpt.store.location import Location

if TYPE_CHECKING:
    from ray_ckpt.store.cached import CachedStore

__all__ = ["Draft", "Repository", "Snapshot", "Upload"]

_SHORTEST_SECRET = 16
_LOG_SECONDS = 5.0
_LOG_BYTES = 1 << 20
_LOGS_PER_KEY = 10


class Repository:
    """Making one touches nothing. Reasons for passing a snapshot over collect in `skipped`."""

    def __init__(self, url: str, storage_options: Mapping[str, Any] | None = None) -> None:
        self.location = Location.parse(url)
        self.skipped: list[str] = []
        self._options = dict(storage_options or {})
        self._cache_dir = settings.cache_dir()
        self._stall = limits.stall_seconds()
        secret = settings.sealing_key()
        # A key that was read from a file often ends in a newline on some nodes only.
        self._secret = None if secret is None else secret.strip()
        if self._secret is not None and len(self._secret) < _SHORTEST_SECRET:
            raise ConfigError(
                f"RAY_CKPT_KEY must have at least {_SHORTEST_SECRET} characters. "
                "Make one with `openssl rand -hex 32`."
            )

    @property
    def exposed(self) -> bool:
        """Whether a snapshot leaves this node unsealed."""
        return not self.location.is_local and self._secret is None

    @property
    def catalog(self) -> Catalog:
        return self.store.catalog

    @cached_property
    def store(self) -> "InPlaceStore | CachedStore":
        if self.location.is_local and self._secret is None:
            return InPlaceStore(self.location, self._stall)
        from ray_ckpt.store.cached import CachedStore

        return CachedStore(self.location, self._options, self._secret, self._cache_dir, self._stall)

    def candidates(self, key: str) -> Iterator[Snapshot]:
        """The node cache's snapshots, then the store's, newest first. Close each one."""
        private.check_cache(self._cache_dir)
        yield from self.store.candidates(layout.checked_key(key), self.skipped)

    def manifests(self, name: str | None = None) -> Iterator[Manifest]:
        """Every usable snapshot in the store, or those of one workload."""
        for key in self.catalog.keys():  # noqa: SIM118
            for record in self.catalog.records(key):
                if name is None or record.manifest.name == name:
                    yield record.manifest

    def draft(self, key: str, expected_size: int) -> Draft:
        """Begin a snapshot. The size must cover its blobs and its scratch folder together."""
        private.check_cache(self._cache_dir)
        return self.store.draft(layout.checked_key(key), expected_size)

    def keep_log(self, key: str, text: str) -> str | None:
        """Put a log in the store, or failing that in the cache, and say where. Never raises."""
        stamp = time.strftime("%Y%m%dt%H%M%S", time.gmtime())
        name = f"{stamp}-{os.urandom(6).hex()}.log"
        data = text.encode(errors="backslashreplace")[-_LOG_BYTES:]

        def keep(repository: Repository) -> str:
            files, folder = repository.catalog.files, f"{layout.LOGS}/{layout.checked_key(key)}"
            files.put(f"{folder}/{name}", data)
            try:
                for old in sorted(set(files.names(folder)) - {name})[: 1 - _LOGS_PER_KEY]:
                    files.delete(f"{folder}/{old}")
            except CheckpointError:
                pass  # this log is kept, which is what matters
            return f"{repository.location}/{folder}/{name}"

        try:
            return within(_LOG_SECONDS, self.location, lambda: keep(self))
        except (CheckpointError, OSError):
            try:
                private.check_cache(self._cache_dir)
                return keep(Repository(self._cache_dir))
            except (CheckpointError, OSError):
                return None
