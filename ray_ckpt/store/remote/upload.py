"""Uploads a draft from the node cache to the store: blobs first, the manifest last."""

import os
import time
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from ray_ckpt.errors import CheckpointError, StoreError
from ray_ckpt.node import private
from ray_ckpt.snapshot import manifest_file
from ray_ckpt.snapshot.manifest import Blob, Manifest
from ray_ckpt.store import layout
from ray_ckpt.store.cache.node_cache import Cache
from ray_ckpt.store.cache.tier import set_reserved
from ray_ckpt.store.catalog import Catalog
from ray_ckpt.store.chunks.collector import take_back
from ray_ckpt.store.chunks.parts import read_pieces
from ray_ckpt.store.chunks.writer import ChunkWriter
from ray_ckpt.store.draft import Draft, Upload
from ray_ckpt.store.folder import WRITER
from ray_ckpt.store.inventory import remove_abandoned
from ray_ckpt.store.transfers import Transfers

if TYPE_CHECKING:
    from ray_ckpt.store.sealing import Seal


class _Duplicate(Exception):
    """An equivalent snapshot was published first."""


class CachedDraft(Draft):
    def __init__(self, key: str, size: int, catalog: Catalog, cache: Cache, stall: float) -> None:
        self._cache, self._stall = cache, stall
        self._cache_tier, folder = cache.reserve(size)
        super().__init__(key, self._cache_tier.name, folder, self._cache_tier.temp, catalog)
        self._place = f"{key}/{self.id}"

    def _publish(self, manifest: Manifest) -> Upload:
        # Cache it now, so that local replicas can restore during the upload. See is_orphan.
        with suppress(OSError):
            self._folder.try_lock(WRITER)
            set_reserved(self._folder, manifest.size)
            private.write_file(layout.UPLOADING, b"", self._folder.fd)
            data = _manifest_file(manifest, self._seal(manifest))
            private.write_file(layout.MANIFEST, data, self._folder.fd)
            entry = self._cache.path(self._cache_tier, self.key, self.id)
            os.rename(self._folder.path, entry)
            self._folder.path = entry
        return Upload(partial(self._upload_and_keep, manifest), background=True)

    def _upload_and_keep(self, manifest: Manifest) -> None:
        try:
            with suppress(_Duplicate):
                self._refuse_duplicate(manifest)
                self._send(manifest)
                self._keep(manifest)
        finally:
            self._delete()
        with suppress(StoreError):
            take_back(self._catalog, remove_abandoned(self._catalog, self.key))

    def _keep(self, manifest: Manifest) -> None:
        with suppress(OSError, CheckpointError):
            self._cache.share(self._folder, manifest, self._chunks)
        with suppress(OSError):
            self._folder.unlink(layout.UPLOADING)
            if self._cache_tier.evict_to_fit(0):
                self._folder.close()

    def _send(self, manifest: Manifest) -> None:
        catalog, files, seal = self._catalog, self._catalog.files, self._seal(manifest)
        try:
            self._send_blobs(manifest, seal)
            self._refuse_duplicate(manifest)
            self._require_own_blobs(manifest)
        except BaseException:
            with suppress(StoreError):
                files.delete_folder(self._place)
                take_back(catalog, [self.id])
            raise
        # Keep the blobs from here on: a manifest write that times out may still succeed.
        files.put(f"{self._place}/{layout.MANIFEST}", _manifest_file(manifest, seal))
        with suppress(StoreError):
            files.delete(f"{self._place}/{layout.UPLOADING}")
        with suppress(StoreError):
            take_back(catalog, duplicates := catalog.deduplicate(manifest))
            if self.id in duplicates:
                raise _Duplicate

    def _send_blobs(self, manifest: Manifest, seal: "Seal | None") -> None:
        """Its own go first. If gc takes the upload for dead, their absence then shows that."""
        catalog = self._catalog

        def tick() -> None:
            with suppress(StoreError):
                self._heartbeat()
                self._refuse_duplicate(manifest)

        def write(blob: Blob) -> None:
            read = read_pieces(self._folder.open_blob, *self._chunks.of(blob))
            pieces = (
                piece if seal is None else seal.protect(blob, at, piece) for at, piece in read
            )
            path = f"{self._place}/{layout.blob_file(blob.name)}"
            catalog.files.write(path, blob.size, transfers.watched(pieces))

        self._heartbeat()
        transfers = Transfers(catalog.files, self._stall, tick)
        own = (blob for blob in manifest.blobs if not blob.shared)
        transfers.run(write, sorted(own, key=lambda blob: -blob.size))
        if manifest.chunks:
            writer = ChunkWriter(catalog, manifest, self._folder, self._chunks, transfers)
            writer.run(partial(catalog.chunks.write_map, self._place))

    def _heartbeat(self) -> None:
        self._catalog.files.put(f"{self._place}/{layout.UPLOADING}", str(time.time()).encode())

    def _refuse_duplicate(self, manifest: Manifest) -> None:
        if self._catalog.equivalents(manifest):
            raise _Duplicate

    def _require_own_blobs(self, manifest: Manifest) -> None:
        stored = self._catalog.files.listing(self._place)
        for blob in manifest.blobs:
            info = stored.get(layout.blob_file(blob.name))
            if not blob.shared and (info is None or info.size != blob.size):
                raise StoreError(
                    f"The blob {blob.name} is missing from {self._catalog.files.location}."
                )

    def _seal(self, manifest: Manifest) -> "Seal | None":
        if self._catalog.secret is None:
            return None
        from ray_ckpt.store.sealing import Seal

        return Seal(self._catalog.secret, manifest)


def _manifest_file(manifest: Manifest, seal: "Seal | None") -> bytes:
    return manifest_file.encode(manifest) if seal is None else seal.close()
