"""Uploads a draft from the node cache to the store: blobs first, the manifest last."""

import os
from contextlib import closing, suppress
from functools import partial
from itertools import count
from typing import TYPE_CHECKING

from ray_ckpt.errors import CheckpointError, StoreError
from ray_ckpt.node import private
from ray_ckpt.snapshot import manifest_file
from ray_ckpt.snapshot.chunk_map import BlobChunks
from ray_ckpt.snapshot.manifest import Blob, Manifest
from ray_ckpt.store import layout
from ray_ckpt.store.cache.node_cache import Cache
from ray_ckpt.store.cache.tier import set_reserved
from ray_ckpt.store.catalog import Catalog
from ray_ckpt.store.chunks.collector import delete_chunks_written_by
from ray_ckpt.store.chunks.encoder import Encoder
from ray_ckpt.store.chunks.parts import read_pieces
from ray_ckpt.store.chunks.writer import ChunkWriter
from ray_ckpt.store.draft import Draft, Upload
from ray_ckpt.store.folder import WRITER
from ray_ckpt.store.inventory import remove_abandoned
from ray_ckpt.store.pieces import PIECE
from ray_ckpt.store.progress import Meter
from ray_ckpt.store.transfers import Transfers

if TYPE_CHECKING:
    from ray_ckpt.store.sealing import Seal


class _Duplicate(Exception):
    """An equivalent snapshot was published first."""


class CachedDraft(Draft):
    def __init__(
        self, key: str, size: int, catalog: Catalog, cache: Cache, stall_seconds: float
    ) -> None:
        self._cache = cache
        self._stall_seconds = stall_seconds
        self._cache_tier, folder = cache.reserve(size)
        super().__init__(key, self._cache_tier.name, folder, self._cache_tier.temp, catalog)
        self._store_folder = f"{key}/{self.id}"

    def _publish(self, manifest: Manifest) -> Upload:
        # Make the draft a cache entry now, so that this node's replicas can restore it during the
        # upload. If we die first, cache.tier.is_orphan finds the marker without the lock.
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
                self._keep_in_cache(manifest)
        finally:
            self._delete()
        with suppress(StoreError):
            delete_chunks_written_by(self._catalog, remove_abandoned(self._catalog, self.key))

    def _keep_in_cache(self, manifest: Manifest) -> None:
        """Keep the uploaded snapshot in the node cache, if it fits within the size limit.

        If it does not fit, the folder stays open, and the caller's `_delete` then removes it.
        """
        with suppress(OSError, CheckpointError):
            self._cache.share(self._folder, manifest, self._chunks)
        with suppress(OSError):
            self._folder.unlink(layout.UPLOADING)
            if self._cache_tier.evict_to_fit(0):
                self._folder.close()

    def _send(self, manifest: Manifest) -> None:
        """Upload the blobs and then the manifest.

        Raises _Duplicate if an equivalent snapshot wins.
        """
        catalog = self._catalog
        files = self._catalog.files
        try:
            files.put(f"{self._store_folder}/{layout.BEGUN}", b"begun\n")
            encoder = Encoder(self._folder, catalog.sealing_key)
            with private.translated("the node cache"):
                manifest, chunks = encoder.run(manifest, self._chunks)
            seal = self._seal(manifest)
            size = sum(blob.size_in_store for blob in manifest.blobs)
            with closing(Meter(f"Uploading snapshot {self.key[:12]}", size)) as meter:
                self._send_blobs(manifest, seal, chunks, encoder, meter)
            self._refuse_duplicate(manifest)
            self._require_not_deleted(manifest)
        except BaseException:
            with suppress(StoreError):
                files.delete_folder(self._store_folder)
                delete_chunks_written_by(catalog, [self.id])
            raise
        # Keep the blobs from here on: a manifest write that times out may still succeed.
        files.put(f"{self._store_folder}/{layout.MANIFEST}", _manifest_file(manifest, seal))
        with suppress(StoreError):
            for marker in (layout.UPLOADING, layout.BEGUN):
                files.delete(f"{self._store_folder}/{marker}")
        with suppress(StoreError):
            delete_chunks_written_by(catalog, duplicates := catalog.deduplicate(manifest))
            if self.id in duplicates:
                raise _Duplicate

    def _send_blobs(
        self,
        manifest: Manifest,
        seal: "Seal | None",
        chunks: BlobChunks,
        encoder: Encoder,
        meter: Meter,
    ) -> None:
        catalog = self._catalog

        def tick() -> None:
            with suppress(StoreError):
                catalog.write_time(self._store_folder, layout.UPLOADING)
                self._refuse_duplicate(manifest)

        def write(blob: Blob) -> None:
            pieces = read_pieces(self._folder.open_blob, *chunks.of(blob))
            if seal is not None:
                pieces = map(partial(seal.protect, blob), count(0, PIECE), pieces)
            path = f"{self._store_folder}/{layout.blob_file(blob.name)}"
            catalog.files.write(path, blob.size, transfers.counted(pieces))

        catalog.write_time(self._store_folder, layout.UPLOADING)
        transfers = Transfers(catalog.files, self._stall_seconds, tick, meter)
        transfers.run(write, (blob for blob in manifest.blobs if blob.has_own_file))
        if manifest.encoded_chunks:
            writer = ChunkWriter(catalog, manifest, chunks, encoder.pieces, transfers)
            writer.run(partial(catalog.chunks.write_map, self._store_folder))

    def _refuse_duplicate(self, manifest: Manifest) -> None:
        if self._catalog.equivalents(manifest):
            raise _Duplicate

    def _require_not_deleted(self, manifest: Manifest) -> None:
        """Raise StoreError if gc took this upload for abandoned, and deleted any of it."""
        stored = self._catalog.files.listing(self._store_folder)
        if layout.BEGUN not in stored:
            raise StoreError(f"The upload is missing from {self._catalog.files.location}.")
        for blob in manifest.blobs:
            info = stored.get(layout.blob_file(blob.name))
            if blob.has_own_file and (info is None or info.size != blob.size):
                raise StoreError(
                    f"The blob {blob.name} is missing from {self._catalog.files.location}."
                )

    def _seal(self, manifest: Manifest) -> "Seal | None":
        if self._catalog.sealing_key is None:
            return None
        from ray_ckpt.store.sealing import Seal

        return Seal(self._catalog.sealing_key, manifest)


def _manifest_file(manifest: Manifest, seal: "Seal | None") -> bytes:
    return manifest_file.encode(manifest) if seal is None else seal.close()
