"""An unsealed store on a mounted file system: written and read where it is, with no copy."""

import os
from collections.abc import Iterator
from functools import partial

from ray_ckpt.errors import NoRoom
from ray_ckpt.snapshot import manifest_file
from ray_ckpt.snapshot.manifest import Manifest
from ray_ckpt.store import layout, private, room
from ray_ckpt.store.base import Draft, FolderSnapshot, Snapshot, Upload
from ray_ckpt.store.catalog import Catalog, Record
from ray_ckpt.store.files import within
from ray_ckpt.store.folder import Folder
from ray_ckpt.store.local_files import LocalFiles
from ray_ckpt.store.location import Location

_SPARE_RAM = 2 << 30


class _Catalog(Catalog):
    def trusts(self, folder: str) -> bool:
        path = os.path.join(self.files.location.url, folder)
        try:
            return not _may_be_planted(path, os.stat(path))
        except OSError:
            return False


def _may_be_planted(path: str, status: os.stat_result) -> bool:
    """Owners mean little on network mounts, so they count only below a public folder."""
    key = os.path.dirname(path)
    if any(os.stat(above).st_mode & 0o002 for above in (os.path.dirname(key), key)):
        return not private.is_trusted(status)
    return bool(status.st_mode & 0o002)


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
        if _may_be_planted(folder.path, os.fstat(folder.fd)):
            folder.close()
            skipped.append(
                f"Snapshot {record.folder} is not used: any user could have written it. "
                f"Run `chmod -R o-w` on {self._root}, or seal with RAY_CKPT_KEY."
            )
            return None
        condemn = partial(self.catalog.condemn, record.folder)
        return FolderSnapshot(record.manifest, self._tier(), folder, self._files.limbo, condemn)

    def draft(self, key: str, size: int) -> Draft:
        with private.translated(f"the store {self._root}"):
            within(self._stall, self._root, lambda: private.make_folder(self._root))
            self._files.limbo.sweep()
            tier, free = self._tier(), room.free_space(self._root)
            if tier == "ram":  # the copy that capture restores takes the scratch folder's place
                headroom = room.ram_headroom()
                free = min(free, headroom - min(headroom // 2, _SPARE_RAM))
            if size > free:
                raise NoRoom(
                    f"The snapshot needs {room.show_size(size)}, and the store {self._root} has "
                    f"room for {room.show_size(free)}. Run `ray-ckpt gc`, or choose another store."
                )
            return _InPlaceDraft(key, tier, self._files, self.catalog)

    def _tier(self) -> str:
        return "ram" if room.is_ram(self._root) else "disk"


class _InPlaceDraft(Draft):
    def __init__(self, key: str, tier: str, files: LocalFiles, catalog: Catalog) -> None:
        super().__init__(key, layout.new_id(), tier, files.limbo.create(), files.limbo)
        self._files, self._catalog = files, catalog

    def _publish(self, manifest: Manifest) -> Upload:
        return Upload(lambda: self._move_in(manifest), background=False)

    def _move_in(self, manifest: Manifest) -> None:
        try:
            if self._catalog.equals(manifest):
                return
            private.write_file(layout.MANIFEST, manifest_file.encode(manifest), self._folder.fd)
            target = self._files.path(f"{self.key}/{self.id}")
            while not self._folder.is_at(target):
                private.make_folder(os.path.dirname(target))
                try:
                    os.rename(self._folder.path, target)
                    break
                except FileNotFoundError:  # the key's folder is removed whenever it is empty
                    if not self._folder.is_at(self._folder.path):
                        raise
            self._catalog.settle(manifest)
        finally:
            self._drop()
