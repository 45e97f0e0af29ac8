"""The node cache: copies of snapshots in RAM or on disk, shared by the node's processes.

The cache has up to two tiers, one in RAM and one on disk. An entry is one snapshot's folder in a
tier.
"""

import fcntl
import hashlib
import itertools
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from ray_ckpt.errors import CheckpointError, Damaged, NoRoom, StoreError
from ray_ckpt.node import private
from ray_ckpt.sizes import show_size
from ray_ckpt.snapshot.chunk_map import BlobChunks, ChunkMap
from ray_ckpt.snapshot.manifest import Manifest
from ray_ckpt.store import layout
from ray_ckpt.store.cache.tier import Tier, configured_tiers, is_orphan, set_reserved
from ray_ckpt.store.catalog import Record, open_record, read_manifest
from ray_ckpt.store.folder import IN_USE, Folder, is_locked, set_lock
from ray_ckpt.store.location import Location
from ray_ckpt.store.snapshot import FolderSnapshot

if TYPE_CHECKING:
    from ray_ckpt.store.cache.sharing import CachedChunks

_LOCK_TIMEOUT = 2.0
# Space is sought in two passes over the tiers. The first evicts nothing that was used in the last
# hour; the second may.
_MIN_IDLE_SECONDS = (3600, 0)


class DownloadTarget(NamedTuple):
    """The open cache entry that a snapshot is being downloaded into."""

    tier: Tier
    folder: Folder
    chunks: BlobChunks  # Says which file of this folder each chunk belongs in.


class Cache:
    """The part of the node cache that belongs to one store and one sealing key.

    An entry is named STORE.SEAL.KEY.ID. STORE is a digest of the store's URL, and SEAL is derived
    from the sealing key. KEY is the snapshot's lookup key, and ID is its id.
    """

    def __init__(self, folder: str, store: Location, sealing_key: str | None) -> None:
        self._sealing_key = sealing_key
        self._folder = folder
        self._store = hashlib.sha256(os.fsencode(store.url)).hexdigest()[:16]
        seal = "plain"
        if sealing_key is not None:
            from ray_ckpt.store.ciphers import derive

            seal = derive(sealing_key, f"cache {self._store}".encode()).hex()[:16]
        self._namespace = f"{self._store}.{seal}"
        self._tiers = configured_tiers(folder)

    def path(self, tier: Tier, key: str, snapshot_id: str) -> str:
        return os.path.join(tier.entries, f"{self._namespace}.{key}.{snapshot_id}")

    def snapshots(self, key: str) -> Iterator[FolderSnapshot]:
        """Yield a lookup key's fully cached snapshots, newest first."""
        prefix = f"{self._namespace}.{key}."
        found = [(_id_of(path), tier) for tier in self._safe_tiers() for path in tier.paths(prefix)]
        for snapshot_id, tier in sorted(found, key=lambda pair: pair[0], reverse=True):
            if snapshot := self._open(tier, key, snapshot_id):
                yield snapshot

    def find_chunks(self, wanted: ChunkMap, besides: Folder | None = None) -> "CachedChunks":
        """Find the wanted chunks in this store's cache entries, other than `besides`."""
        from ray_ckpt.store.cache.sharing import CachedChunks

        paths = (path for tier in self._safe_tiers() for path in tier.paths(f"{self._namespace}."))
        others = [path for path in paths if not (besides and besides.is_at(path))]
        others.sort(key=_id_of, reverse=True)
        return CachedChunks(others, wanted, self._sealing_key)

    def open_for_download(
        self, record: Record, chunks: BlobChunks, cached: "CachedChunks", *, may_evict: bool
    ) -> DownloadTarget | None:
        """Create or join the cache entry to download into. None if no tier has space.

        Without `may_evict`, it is also None if an eviction might make room in a better tier.
        """
        tiers = self._writable_tiers()
        with _reservation_lock(tiers):
            for tier in tiers:
                with suppress(OSError):
                    if entry := self._join(tier, record.manifest, may_evict):
                        return entry
            if not may_evict:
                for tier in tiers:
                    with suppress(OSError):
                        entry = self._create(tier, record, chunks, cached, math.inf)
                        if entry or tier.paths():
                            return entry
                return None
            for min_idle, tier in itertools.product(_MIN_IDLE_SECONDS, tiers):
                with suppress(OSError):
                    if entry := self._create(tier, record, chunks, cached, min_idle):
                        return entry
        return None

    def share(self, folder: Folder, manifest: Manifest, chunks: BlobChunks) -> None:
        """Save space in a newly captured entry, by linking to chunks that other entries have."""
        if manifest.chunks:
            shared = self.find_chunks(chunks.map, folder).share(folder, manifest, chunks)
            set_reserved(folder, _size(shared))

    def reserve(self, size: int) -> tuple[Tier, Folder]:
        """Create the folder that a capture writes its snapshot into, with room for `size` bytes.

        It may exceed the cache's size limit until the snapshot's upload ends.
        """
        tiers = self._writable_tiers()
        if not tiers:
            raise StoreError(
                f"Cannot write to the cache {self._folder}.",
                fix="Set RAY_CKPT_CACHE_DIR to a folder that can be written.",
            )
        with _reservation_lock(tiers), private.translated(f"the cache {self._folder}"):
            for min_idle, tier in itertools.product(_MIN_IDLE_SECONDS, tiers):
                if tier.evict_to_fit(size, min_idle=min_idle):
                    return tier, tier.create(size)
            if tiers[-1].evict_to_fit(size, ignore_limit=True):
                return tiers[-1], tiers[-1].create(size)
        raise NoRoom(
            f"The snapshot needs {show_size(size)}, and the cache {self._folder} cannot "
            "make room for it.",
            fix="Free some space, or set RAY_CKPT_CACHE_DIR to a larger disk.",
        )

    def has(self, key: str, snapshot_id: str) -> bool:
        return any(os.path.isdir(self.path(tier, key, snapshot_id)) for tier in self._tiers)

    def forget(self, key: str, snapshot_id: str) -> None:
        """Delete a snapshot's entries, whichever sealing key they were made with."""
        for tier in self._safe_tiers():
            for path in tier.paths(f"{self._store}."):
                if path.endswith(f".{key}.{snapshot_id}"):
                    with suppress(OSError):
                        tier.temp.delete_when_unused(path)

    def forget_damaged(self, key: str, snapshot_id: str) -> None:
        """Delete a damaged snapshot's entries, and the entries that share a file with them."""
        for tier in self._safe_tiers():
            with suppress(OSError):
                tier.delete_sharers(self.path(tier, key, snapshot_id))
        self.forget(key, snapshot_id)

    def is_uploading(self, key: str, snapshot_id: str) -> bool:
        """Whether this node captured the snapshot and has not finished uploading it."""
        paths = (self.path(tier, key, snapshot_id) for tier in self._tiers)
        return any(os.path.exists(os.path.join(path, layout.UPLOADING)) for path in paths)

    def write_small_file(self, key: str, snapshot_id: str, name: str, data: bytes) -> None:
        """Keep a small file in the snapshot's cache entry, if it has one."""
        for tier in self._safe_tiers():
            with suppress(OSError):
                private.write_file(os.path.join(self.path(tier, key, snapshot_id), name), data)

    def read_small_file(self, key: str, snapshot_id: str, name: str) -> bytes | None:
        for tier in self._safe_tiers():
            path = os.path.join(self.path(tier, key, snapshot_id), name)
            with suppress(OSError), open(private.open_regular(path), "rb") as file:
                return file.read()
        return None

    def _open(self, tier: Tier, key: str, snapshot_id: str) -> FolderSnapshot | None:
        """Open an entry, or return None if it is incomplete. An invalid entry is deleted."""
        try:
            folder = Folder(self.path(tier, key, snapshot_id))
        except OSError:
            return None
        try:
            if is_orphan(folder.path) or not private.is_trusted(os.fstat(folder.fd)):
                raise Damaged
            with open(private.open_regular(layout.MANIFEST, folder.fd), "rb") as file:
                data = read_manifest(lambda start, end: file.read(end - start))
            manifest = open_record(data, f"{key}/{snapshot_id}", self._sealing_key).manifest
            chunks = folder.read_chunks(manifest)
            present = set(os.listdir(folder.path))
        except (CheckpointError, OSError) as error:
            folder.close()
            if isinstance(error, CheckpointError | FileNotFoundError):
                self.forget(key, snapshot_id)
            return None
        if any(layout.blob_file(file.name) not in present for file in chunks.files):
            folder.close()
            return None
        with suppress(OSError):
            os.utime(folder.fd)
        on_damage = partial(self.forget_damaged, key, snapshot_id)
        return FolderSnapshot(manifest, tier.name, folder, tier.temp, on_damage, chunks=chunks)

    def _join(self, tier: Tier, manifest: Manifest, may_evict: bool) -> DownloadTarget | None:
        """Open an entry that another download created. If it is unusable, delete it."""
        path = self.path(tier, manifest.key, manifest.id)
        in_use = is_locked(path, IN_USE)
        folder = Folder(path, writable=True)
        names = {blob.name for blob in manifest.blobs}
        with suppress(CheckpointError, OSError):
            chunks = folder.read_chunks(manifest)
            # A file that is not named after a blob is a hard link to another entry's chunks. A
            # download does not fetch those, so they must all be there.
            links = (layout.blob_file(it.name) for it in chunks.files if it.name not in names)
            usable = private.is_trusted(os.fstat(folder.fd)) and all(map(folder.has, links))
            # If nobody is using the entry, nobody has made room for the bytes that it still
            # lacks. Now that we have it open, `evict_to_fit` counts those bytes.
            if usable and (in_use or tier.evict_to_fit(0, min_idle=0 if may_evict else math.inf)):
                return DownloadTarget(tier, folder, chunks)
        folder.close()
        tier.temp.delete_when_unused(path)
        return None

    def _create(
        self,
        tier: Tier,
        record: Record,
        chunks: BlobChunks,
        cached: "CachedChunks",
        min_idle: float,
    ) -> DownloadTarget | None:
        """Create an entry to download into, or return None if the tier has no room.

        Chunks that other entries have are linked before anything is evicted. The links take no
        space, and keep those files if their entries are then evicted.
        """
        from ray_ckpt.store.cache.sharing import plan_entry

        manifest = record.manifest
        folder = tier.create(0)
        path = self.path(tier, manifest.key, manifest.id)
        with suppress(OSError):
            chunks = plan_entry(manifest, chunks, cached.link(folder))
            set_reserved(folder, _size(chunks))
            if tier.evict_to_fit(0, min_idle=min_idle):
                if manifest.chunks:
                    folder.write_map(chunks.map)
                private.write_file(layout.MANIFEST, record.data, folder.fd)
                os.rename(folder.path, path)
                folder.path = path
                return DownloadTarget(tier, folder, chunks)
        folder.close()
        tier.temp.sweep()
        # Another process may have created it first.
        return self._join(tier, manifest, may_evict=min_idle != math.inf)

    def _safe_tiers(self) -> list[Tier]:
        # Another user may own the folder in /dev/shm. Then skip that tier, and still use the disk.
        private.check_cache(self._folder)
        return [tier for tier in self._tiers if tier.is_safe()]

    def _writable_tiers(self) -> list[Tier]:
        return [tier for tier in self._safe_tiers() if tier.prepare()]


def _id_of(entry_path: str) -> str:
    """The id of an entry's snapshot. Ids start with the time, so they sort from old to new."""
    return entry_path.rpartition(".")[2]


def _size(chunks: BlobChunks) -> int:
    return sum(file.size for file in chunks.files)


@contextmanager
def _reservation_lock(tiers: list[Tier]) -> Iterator[None]:
    """Let one process at a time reserve space. After a time-out, go on without the lock."""
    lock = -1
    with suppress(OSError, IndexError):
        lock = os.open(os.path.join(tiers[-1].root, layout.LOCK), os.O_RDWR | os.O_CREAT, 0o600)
    try:
        deadline = time.monotonic() + _LOCK_TIMEOUT
        while not set_lock(lock, IN_USE, fcntl.F_WRLCK) and time.monotonic() < deadline:
            time.sleep(0.002)
        yield
    finally:
        if lock >= 0:
            set_lock(lock, IN_USE, fcntl.F_UNLCK)
            os.close(lock)
