"""An unsealed store on a mounted file system: written and read where it is, with no copy."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from ray_ckpt.errors import NoRoom
from ray_ckpt.node import disk, memory, private
from ray_ckpt.sizes import show_size
from ray_ckpt.snapshot import manifest_file
from ray_ckpt.snapshot.manifest import Manifest
from ray_ckpt.store import layout
from ray_ckpt.store.catalog import Catalog, Record
from ray_ckpt.store.draft import Draft, Upload
from ray_ckpt.store.files import within
from ray_ckpt.store.folder import Folder
from ray_ckpt.store.local_files import LocalFiles
from ray_ckpt.store.location import Location
from ray_ckpt.store.snapshot import FolderSnapshot, Snapshot

_RAM_MARGIN = 2 << 30


class _Catalog(Catalog):
    def trusts(self, folder: str) -> bool:
        path = os.path.join(self.files.location.url, folder)
        try:
            return not _is_untrusted(path, os.stat(path))
        except OSError:
            return False


def _is_untrusted(path: str, status: os.stat_result) -> bool:
    """Ownership is unreliable on network mounts, so check it only if a parent is world-writable."""
    key = os.path.dirname(path)
    root, statuses = os.path.dirname(key), [status]
    with suppress(FileNotFoundError):
        statuses.append(os.stat(os.path.join(root, layout.CHUNK_FILES)))
    if any(os.stat(above).st_mode & 0o002 for above in (root, key)):
        return not all(map(private.is_trusted, statuses))
    return any(one.st_mode & 0o002 for one in statuses)


class InPlaceStore:
    def __init__(self, location: Location, stall: float) -> None:
        self._root, self._stall = location.url, stall
        self._files = LocalFiles(location)
        self.catalog: Catalog = _Catalog(self._files, None)

    def candidates(self, key: str, skipped: list[str]) -> Iterator[Snapshot]:
        for record in within(self._stall, self._root, lambda: self.catalog.records(key, skipped)):
            with private.translated(f"the store {self._root}"):
                snapshot = within(self._stall, self._root, partial(self._open, record, skipped))
            if snapshot:
                yield snapshot

    def _open(self, record: Record, skipped: list[str]) -> Snapshot | None:
        try:
            folder = Folder(self._files.path(record.folder))
        except FileNotFoundError:
            return None
        if _is_untrusted(folder.path, os.fstat(folder.fd)):
            folder.close()
            skipped.append(
                f"Snapshot {record.folder} is not used: any user could have written it. "
                f"Run `chmod -R o-w` on {self._root}, or seal with RAY_CKPT_KEY."
            )
            return None
        on_damage = partial(self.catalog.discard_damaged, record.folder)
        temp, shared = self._files.temp, self.catalog.chunks
        return FolderSnapshot(record.manifest, self._tier(), folder, temp, on_damage, shared=shared)

    def recheck(self, key: str, snapshot_id: str) -> bool:
        return self.catalog.is_listed(f"{key}/{snapshot_id}")

    def draft(self, key: str, size: int) -> Draft:
        with private.translated(f"the store {self._root}"):
            within(self._stall, self._root, lambda: private.make_folder(self._root))
            self.catalog.refuse_unsealed(key)
            self._files.temp.sweep()
            tier, free = self._tier(), disk.free_space(self._root)
            if tier == "ram":  # the restore after capture reuses the RAM of the scratch folder
                headroom = memory.ram_headroom()
                free = min(free, headroom - min(headroom // 2, _RAM_MARGIN))
            if size > free:
                raise NoRoom(
                    f"The snapshot needs {show_size(size)}, and the store {self._root} has "
                    f"{show_size(free)} free. Run `ray-ckpt gc`, or choose another store."
                )
            return _InPlaceDraft(key, tier, self._files, self.catalog, self._stall)

    def _tier(self) -> str:
        return "ram" if disk.is_ram(self._root) else "disk"


class _InPlaceDraft(Draft):
    def __init__(
        self, key: str, tier: str, files: LocalFiles, catalog: Catalog, stall: float
    ) -> None:
        super().__init__(key, tier, files.temp.create(), files.temp, catalog)
        self._files, self._stall = files, stall

    def _open(self, manifest: Manifest, folder: Folder) -> Snapshot:
        shared = self._catalog.chunks
        return FolderSnapshot(manifest, self._tier, folder, self._temp, self.abort, shared=shared)

    def _publish(self, manifest: Manifest) -> Upload:
        return Upload(lambda: self._move_into_store(manifest), background=False)

    def _move_into_store(self, manifest: Manifest) -> None:
        from ray_ckpt.store.chunks.collector import take_back

        removed = [self.id]
        try:
            if not self._catalog.equivalents(manifest):
                if manifest.chunks:
                    self._share_chunks(manifest)
                private.write_file(layout.MANIFEST, manifest_file.encode(manifest), self._folder.fd)
                self._rename(self._files.path(f"{self.key}/{self.id}"))
                removed = self._catalog.deduplicate(manifest)
        finally:
            self._delete()
            take_back(self._catalog, removed)

    def _share_chunks(self, manifest: Manifest) -> None:
        from ray_ckpt.store.chunks.writer import ChunkWriter
        from ray_ckpt.store.transfers import Transfers

        transfers = Transfers(self._files, self._stall)
        writer = ChunkWriter(self._catalog, manifest, self._folder, self._chunks, transfers)
        writer.run(self._folder.write_map, link=True)
        for blob in manifest.blobs:
            if blob.shared:
                self._folder.unlink(layout.blob_file(blob.name))

    def _rename(self, target: str) -> None:
        while not self._folder.is_at(target):
            private.make_folder(os.path.dirname(target))
            try:
                return os.rename(self._folder.path, target)
            except FileNotFoundError:  # the key's folder is removed whenever it is empty
                if not self._folder.is_at(self._folder.path):
                    raise
