"""A remote or sealed store, which is read and written through the node cache."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from ray_ckpt.errors import StoreError
from ray_ckpt.store import layout, private
from ray_ckpt.store.base import Draft, Snapshot
from ray_ckpt.store.cache import Cache
from ray_ckpt.store.catalog import Catalog
from ray_ckpt.store.files import Files, within
from ray_ckpt.store.local_files import LocalFiles
from ray_ckpt.store.location import Location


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

    @cached_property
    def catalog(self) -> Catalog:
        files: Files
        if self._location.is_local:
            files = LocalFiles(self._location)
        elif self._location.url.startswith(("s3://", "s3a://")):
            from ray_ckpt.store.s3_files import S3Files

            files = S3Files(self._location, self._options, self._stall)
        else:
            from ray_ckpt.store.remote_files import RemoteFiles

            files = RemoteFiles(self._location, self._options, self._stall)
        return Catalog(files, self._secret)

    def candidates(self, key: str, skipped: list[str]) -> Iterator[Snapshot]:
        offered = []
        for snapshot in self.cache.snapshots(key):
            offered.append(snapshot.manifest.id)
            yield snapshot
        from ray_ckpt.store.download import Download

        catalog = self.catalog
        if self._location.is_local:
            records = within(self._stall, self._location, lambda: catalog.records(key, skipped))
        else:
            records = catalog.records(key, skipped)
        for record in records:
            # A cached copy that was discarded as damaged gets a second chance from the store.
            if record.manifest.id not in offered or not self.cache.has(key, record.manifest.id):
                yield Download(record, catalog, self.cache, self._stall)

    def draft(self, key: str, size: int) -> Draft:
        from ray_ckpt.store.upload import CachedDraft

        self._probe(f"{key}/{layout.new_id()}")
        with private.translated("the node cache"):
            return CachedDraft(key, size, self.catalog, self.cache, self._stall)

    def _probe(self, folder: str) -> None:
        """Find out that the store cannot be written before a capture is spent on it."""
        files = self.catalog.files
        try:
            files.put(f"{folder}/{layout.UPLOADING}", b"0")
        except FileNotFoundError:
            raise StoreError(
                f"The bucket or folder of the store {self._location} does not exist. Create it."
            ) from None
        with suppress(StoreError):
            files.delete_folder(folder)
