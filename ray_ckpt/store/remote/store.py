"""A remote or sealed store, which is read and written through the node cache."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from ray_ckpt import settings
from ray_ckpt.errors import StoreError
from ray_ckpt.node import private
from ray_ckpt.store import layout
from ray_ckpt.store.cache.node_cache import Cache
from ray_ckpt.store.catalog import Catalog
from ray_ckpt.store.draft import Draft
from ray_ckpt.store.files import Files, within
from ray_ckpt.store.local_files import LocalFiles
from ray_ckpt.store.location import Location
from ray_ckpt.store.snapshot import Snapshot

_RECHECK_TIMEOUT = 3.0


class CachedStore:
    def __init__(
        self,
        location: Location,
        options: Mapping[str, Any],
        secret: str | None,
        cache_dir: str,
        stall: float,
    ) -> None:
        self._location, self._options, self._secret, self._stall = location, options, secret, stall
        self.cache = Cache(cache_dir, location, secret)
        self._recheck = settings.cache_recheck_seconds()

    @cached_property
    def catalog(self) -> Catalog:
        files: Files
        if self._location.is_local:
            files = LocalFiles(self._location)
        elif self._location.url.startswith(("s3://", "s3a://")):
            from ray_ckpt.store.remote.s3_files import S3Files

            files = S3Files(self._location, self._options, self._stall)
        else:
            from ray_ckpt.store.remote.fsspec_files import RemoteFiles

            files = RemoteFiles(self._location, self._options, self._stall)
        return Catalog(files, self._secret)

    def candidates(self, key: str, skipped: list[str]) -> Iterator[Snapshot]:
        offered = []
        for snapshot in self.cache.snapshots(key):
            if self._was_removed(key, snapshot.manifest.id):
                snapshot.close()
                continue
            offered.append(snapshot.manifest.id)
            yield snapshot
        from ray_ckpt.store.remote.download import Download

        catalog = self.catalog
        if self._location.is_local:
            records = within(self._stall, self._location, lambda: catalog.records(key, skipped))
        else:
            records = catalog.records(key, skipped)
        for record in records:
            # A cached copy that was discarded as damaged is downloaded again.
            if record.manifest.id not in offered or not self.cache.has(key, record.manifest.id):
                yield Download(record, catalog, self.cache, self._stall)

    def _was_removed(self, key: str, snapshot_id: str) -> bool:
        """Asks the store if it has not been asked lately. One that is down removes nothing."""
        if self.cache.is_confirmed(key, snapshot_id, self._recheck):
            return False
        with suppress(StoreError):
            ask = partial(self.recheck, key, snapshot_id)
            return not within(min(self._stall, _RECHECK_TIMEOUT), self._location, ask)
        return False

    def recheck(self, key: str, snapshot_id: str) -> bool:
        """Whether the store still has a snapshot. If not, the cache drops it."""
        listed = self.catalog.is_listed(f"{key}/{snapshot_id}")
        if not listed and self._location.is_local and not self.catalog.files.names(""):
            raise StoreError(f"The store {self._location} is not mounted.")
        (self.cache.confirm if listed else self.cache.forget)(key, snapshot_id)
        return listed

    def draft(self, key: str, size: int) -> Draft:
        from ray_ckpt.store.remote.upload import CachedDraft

        self.catalog.refuse_unsealed(key)
        self._check_writable(f"{key}/{layout.new_id()}")
        with private.translated("the node cache"):
            return CachedDraft(key, size, self.catalog, self.cache, self._stall)

    def _check_writable(self, folder: str) -> None:
        """Fail before the capture starts if the store is not writable."""
        files = self.catalog.files
        try:
            files.put(f"{folder}/{layout.UPLOADING}", b"0")
        except FileNotFoundError:
            raise StoreError(
                f"The bucket or folder of the store {self._location} does not exist. Create it."
            ) from None
        with suppress(StoreError):
            files.delete_folder(folder)
