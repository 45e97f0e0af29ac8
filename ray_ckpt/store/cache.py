"""The node cache: whole snapshots in RAM or on disk, shared by everyone who sees the folders."""

import fcntl
import hashlib
import itertools
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ray_ckpt.errors import CheckpointError, Damaged, NoRoom, StoreError
from ray_ckpt.store import layout, limits, private, room
from ray_ckpt.store.base import FolderSnapshot
from ray_ckpt.store.catalog import Record, open_record, read_manifest
from ray_ckpt.store.folder import IN_USE, Folder, is_locked, set_lock
from ray_ckpt.store.location import Location
from ray_ckpt.store.tier import Tier, is_orphan

_TURN_SECONDS = 2.0
# Any tier with room is tried before one that would have to evict what was used this recently.
_SPARE_SECONDS = (3600, 0)


class Cache:
    """One store's view of the cache. Entries are named STORE.SEAL.KEY.ID."""

    def __init__(self, folder: str, store: Location, secret: str | None) -> None:
        self._secret, self._folder = secret, folder
        self._store, seal = hashlib.sha256(os.fsencode(store.url)).hexdigest()[:16], "plain"
        if secret is not None:
            from ray_ckpt.store.sealing import derive

            seal = derive(secret, f"cache {self._store}".encode()).hex()[:16]
        self._namespace = f"{self._store}.{seal}"
        self._tiers = [Tier(folder, limits.cache_size())]
        ram_folder, ram_size = limits.ram_cache_dir(), limits.ram_cache_size()
        if ram_folder is not None and ram_folder != folder and ram_size != 0:
            self._tiers.insert(0, Tier(ram_folder, ram_size))

    def path(self, tier: Tier, key: str, snapshot_id: str) -> str:
        return os.path.join(tier.entries, f"{self._namespace}.{key}.{snapshot_id}")

    def snapshots(self, key: str) -> Iterator[FolderSnapshot]:
        """The whole ones, newest first."""
        found = [(name, tier) for tier in self._safe_tiers() for name in self._ids(tier, key)]
        for snapshot_id, tier in sorted(found, key=lambda pair: pair[0], reverse=True):
            if snapshot := self._open(tier, key, snapshot_id):
                yield snapshot

    def admit(self, record: Record) -> tuple[Tier, Folder] | None:
        """The entry to download into, perhaps begun by someone else. None if there is no room."""
        manifest, tiers = record.manifest, self._writable_tiers()
        with _turn(tiers):
            for tier in tiers:
                path = self.path(tier, manifest.key, manifest.id)
                with suppress(OSError):
                    joining = is_locked(path, IN_USE)
                    folder = Folder(path, writable=True)
                    # Held again, what it still lacks counts against the tier.
                    if private.is_trusted(os.fstat(folder.fd)) and (joining or tier.make_room(0)):
                        return tier, folder
                    folder.close()
                    tier.limbo.take(path)
            for spare, tier in itertools.product(_SPARE_SECONDS, tiers):
                with suppress(OSError):
                    if tier.make_room(manifest.size, spare=spare):
                        return tier, self._enter(tier, record)
        return None

    def reserve(self, size: int) -> tuple[Tier, Folder]:
        """A folder for a draft. It may pass the size limit, for as long as its upload takes."""
        tiers = self._writable_tiers()
        if not tiers:
            raise StoreError(
                f"Cannot write to the cache {self._folder}. Set RAY_CKPT_CACHE_DIR to a folder "
                "that can be written."
            )
        with _turn(tiers), private.translated(f"the cache {self._folder}"):
            for spare, tier in itertools.product(_SPARE_SECONDS, tiers):
                if tier.make_room(size, spare=spare):
                    return tier, tier.create(size)
            if tiers[-1].make_room(size, past_limit=True):
                return tiers[-1], tiers[-1].create(size)
        raise NoRoom(
            f"The snapshot needs {room.show_size(size)}, and the cache {self._folder} has no room "
            "for that. Free some space, or set RAY_CKPT_CACHE_DIR to a larger disk."
        )

    def has(self, key: str, snapshot_id: str) -> bool:
        return any(os.path.isdir(self.path(tier, key, snapshot_id)) for tier in self._tiers)

    def forget(self, key: str, snapshot_id: str) -> None:
        for tier in self._safe_tiers():
            for name in tier.names():
                if name.startswith(f"{self._store}.") and name.endswith(f".{key}.{snapshot_id}"):
                    with suppress(OSError):
                        tier.limbo.take(os.path.join(tier.entries, name))

    def _ids(self, tier: Tier, key: str) -> list[str]:
        prefix = f"{self._namespace}.{key}."
        return [name.removeprefix(prefix) for name in tier.names() if name.startswith(prefix)]

    def _open(self, tier: Tier, key: str, snapshot_id: str) -> FolderSnapshot | None:
        try:
            folder = Folder(self.path(tier, key, snapshot_id))
        except OSError:
            return None
        try:
            if is_orphan(folder.path) or not private.is_trusted(os.fstat(folder.fd)):
                raise Damaged
            with open(private.open_plain(layout.MANIFEST, folder.fd), "rb") as file:
                data = read_manifest(lambda start, end: file.read(end - start))
            manifest = open_record(data, f"{key}/{snapshot_id}", self._secret).manifest
            present = set(os.listdir(folder.path))
        except (CheckpointError, OSError) as error:
            folder.close()
            if isinstance(error, CheckpointError | FileNotFoundError):
                self.forget(key, snapshot_id)
            return None
        if any(layout.blob_file(blob.name) not in present for blob in manifest.blobs):
            folder.close()
            return None
        with suppress(OSError):
            os.utime(folder.fd)
        return FolderSnapshot(
            manifest, tier.name, folder, tier.limbo, lambda: self.forget(key, snapshot_id)
        )

    def _enter(self, tier: Tier, record: Record) -> Folder:
        path = self.path(tier, record.manifest.key, record.manifest.id)
        folder = tier.create(record.manifest.size)
        try:
            private.write_file(layout.MANIFEST, record.data, folder.fd)
            os.rename(folder.path, path)
        except OSError:
            folder.close()
            tier.limbo.sweep()
            return Folder(path, writable=True)  # someone else may have been quicker
        folder.path = path
        return folder

    def _safe_tiers(self) -> list[Tier]:
        # Anyone can take a name in /dev/shm, and that must not keep us from the disk.
        private.check_cache(self._folder)
        return [tier for tier in self._tiers if tier.is_safe()]

    def _writable_tiers(self) -> list[Tier]:
        return [tier for tier in self._safe_tiers() if tier.prepare()]


@contextmanager
def _turn(tiers: list[Tier]) -> Iterator[None]:
    """Take turns at handing out room, so that it is not promised twice. No one waits for long."""
    lock = -1
    with suppress(OSError, IndexError):
        lock = os.open(os.path.join(tiers[-1].root, layout.LOCK), os.O_RDWR | os.O_CREAT, 0o600)
    try:
        deadline = time.monotonic() + _TURN_SECONDS
        while not set_lock(lock, IN_USE, fcntl.F_WRLCK) and time.monotonic() < deadline:
            time.sleep(0.002)
        yield
    finally:
        if lock >= 0:
            set_lock(lock, IN_USE, fcntl.F_UNLCK)
            os.close(lock)
