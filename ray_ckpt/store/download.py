"""A snapshot in the store, read through the node cache, or past it if there is no room."""

import os
import tempfile
import threading
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress

from ray_ckpt import settings
from ray_ckpt.errors import CheckpointError, Damaged, NoRoom, StoreError
from ray_ckpt.native import host
from ray_ckpt.snapshot.blobs import SHARD_SIZE
from ray_ckpt.snapshot.manifest import Blob
from ray_ckpt.store import layout, private, room
from ray_ckpt.store.base import Snapshot
from ray_ckpt.store.cache import Cache
from ray_ckpt.store.catalog import Catalog, Record
from ray_ckpt.store.folder import FIRST_BLOB, Folder
from ray_ckpt.store.pipeline import Pipeline
from ray_ckpt.store.ranges import Ranges
from ray_ckpt.store.tier import Tier

_POLL_SECONDS = 0.01
_BEAT_SECONDS = 0.1


class Download(Snapshot):
    tier = "store"

    def __init__(self, record: Record, catalog: Catalog, cache: Cache | None, stall: float) -> None:
        self.manifest = record.manifest
        self._record, self._catalog, self._cache, self._stall = record, catalog, cache, stall
        self._ranges = Ranges(catalog.files, record, stall)
        self._mutex = threading.Lock()
        self._closed = threading.Event()
        self._pipeline: Pipeline | None = None
        self._entry: tuple[Tier, Folder] | None = None
        self._beaten = 0.0
        self._cache_is_suspect = False

    def fetch(self, blobs: Sequence[Blob]) -> Generator[tuple[Blob, int], None, None]:
        try:
            with private.translated("the node cache"):
                yield from self._begin().run(blobs)
        except Damaged:
            if not self._is_listed():
                raise StoreError(
                    f"Snapshot {self._record.folder} was removed while it was being read."
                ) from None
            self._cache_is_suspect = False
            raise

    def prefetch(self) -> None:
        threading.Thread(target=self._fill_cache, name="prefetch", daemon=True).start()

    def destination(self) -> str | None:
        """Find room in the cache, and name the tier."""
        self._begin()
        return None if self._entry is None else self._entry[0].name

    def confirms_damage(self) -> bool:
        if self._cache_is_suspect:
            return True  # which costs only the cached copy
        self._ranges.close()
        with closing(Download(self._record, self._catalog, None, self._stall)) as afresh:
            confirmed = Snapshot.confirms_damage(afresh)
        if not confirmed and self._cache is not None:
            with suppress(CheckpointError):
                self._cache.forget(self.manifest.key, self.manifest.id)
        return confirmed

    def discard(self) -> None:
        with suppress(CheckpointError):
            if self._cache is not None:
                self._cache.forget(self.manifest.key, self.manifest.id)
            # Blobs that were here before us may have gone bad here. The next start will tell.
            if not self._cache_is_suspect:
                self._catalog.condemn(self._record.folder)

    def close(self) -> None:
        self._closed.set()
        self._ranges.close()
        with self._mutex:
            entry, self._entry = self._entry, None
        if self._pipeline is not None:
            self._pipeline.join(2)
        if entry is not None:
            entry[1].close()
            entry[0].limbo.sweep()

    def _begin(self) -> Pipeline:
        with self._mutex:
            self._check_open()
            if self._pipeline is None:
                self._entry = self._cache.admit(self._record) if self._cache else None
                if self._entry is not None:
                    names = (layout.blob_file(blob.name) for blob in self.manifest.blobs)
                    self._cache_is_suspect = any(map(self._entry[1].has, names))
                self._ranges.on_progress = self._beat
                budget = min(2 * SHARD_SIZE, room.ram_headroom() // 4)
                self._pipeline = Pipeline(self._obtain, budget)
            return self._pipeline

    def _fill_cache(self) -> None:
        # Whoever needs a blob meets the same error again, and reports it.
        with suppress(CheckpointError, OSError):
            if self.destination() is not None:
                blobs = sorted(self.manifest.blobs, key=lambda blob: blob.kind == "device")
                with closing(self.fetch(blobs)) as landed:
                    for _, fd in landed:
                        os.close(fd)

    def _obtain(self, blob: Blob) -> int:
        with self._mutex:
            self._check_open()
            folder = self._entry and self._entry[1].clone()
        if folder is not None:
            try:
                with closing(folder):
                    return self._through_cache(blob, folder)
            except OSError:
                pass  # the cache filled up or went away, which need not stop a restore
        fd = _unnamed_file(blob)
        return self._filled(blob, fd, lambda: None)

    def _through_cache(self, blob: Blob, folder: Folder) -> int:
        name, byte = layout.blob_file(blob.name), FIRST_BLOB + self.manifest.blobs.index(blob)
        beat, heard = 0, time.monotonic()
        while not folder.has(name) and not folder.claim(byte):
            # Someone else is downloading it. If they are frozen, we do it ourselves.
            if (latest := os.fstat(folder.fd).st_mtime_ns) != beat:
                beat, heard = latest, time.monotonic()
            elif time.monotonic() - heard > self._stall / 2:
                break
            self._closed.wait(_POLL_SECONDS)
            self._check_open()
        if folder.has(name):
            try:
                return folder.open_blob(blob)
            except Damaged:
                folder.unlink(name)
        for leftover in os.listdir(f"/proc/self/fd/{folder.fd}"):
            if leftover.startswith(f"{name}."):
                folder.unlink(leftover)
        part = f"{name}.{os.urandom(6).hex()}.part"

        def keep() -> None:
            with suppress(FileNotFoundError):  # we were taken for frozen
                os.rename(part, name, src_dir_fd=folder.fd, dst_dir_fd=folder.fd)

        try:
            return self._filled(blob, private.create(part, folder.fd), keep)
        finally:
            folder.unlink(part)

    def _filled(self, blob: Blob, fd: int, then: Callable[[], None]) -> int:
        """Download into `fd`, and trade it for a descriptor that cannot write."""
        try:
            host.make_huge(fd, blob.size)
            self._ranges.copy(blob, fd)
            then()
            return os.open(f"/proc/self/fd/{fd}", os.O_RDONLY)
        finally:
            os.close(fd)

    def _beat(self) -> None:
        """Show those who wait for us that the download moves."""
        if (now := time.monotonic()) - self._beaten > _BEAT_SECONDS:
            self._beaten = now
            with self._mutex, suppress(OSError):
                if self._entry is not None:
                    os.utime(self._entry[1].fd)

    def _is_listed(self) -> bool:
        return layout.MANIFEST in self._catalog.files.names(self._record.folder)

    def _check_open(self) -> None:
        if self._closed.is_set():
            raise StoreError("The snapshot was closed while it was being read.")


def _unnamed_file(blob: Blob) -> int:
    """A home for a blob that lasts until it is closed: RAM, unless that is tight."""
    headroom = room.ram_headroom()
    if blob.size > min(SHARD_SIZE, headroom // 8):
        for folder in (settings.cache_dir(), os.environ.get("TMPDIR") or "/tmp"):
            with suppress(OSError):
                if not room.is_ram(folder) and room.free_space(folder) > 2 * blob.size:
                    with tempfile.TemporaryFile(dir=folder) as file:
                        return os.dup(file.fileno())
    if blob.size > headroom // 3:
        raise NoRoom(
            f"Neither RAM nor the cache has room for {room.show_size(blob.size)} of the snapshot. "
            "Raise the memory limit, or set RAY_CKPT_CACHE_DIR to a larger disk."
        )
    return os.memfd_create(blob.name)
