"""The manifests in a store: which may be used, and which of several equals stays."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import msgspec

from ray_ckpt.errors import Damaged, StoreError, Unsupported
from ray_ckpt.snapshot import manifest_file
from ray_ckpt.snapshot.manifest import Manifest
from ray_ckpt.store import layout, memory
from ray_ckpt.store.files import Files

if TYPE_CHECKING:
    from ray_ckpt.store.sealing import Seal

_FIRST_READ = 4 << 20  # holds nearly any manifest
_DAMAGE_SECONDS = 7 * 86400


class Record(msgspec.Struct, frozen=True):
    """A manifest that was read and may be trusted."""

    manifest: Manifest
    data: bytes  # as stored
    seal: "Seal | None" = None

    @property
    def folder(self) -> str:
        return f"{self.manifest.key}/{self.manifest.id}"


def open_record(data: bytes, folder: str, secret: str | None) -> Record:
    """Raises Damaged, or Unsupported for what only another key or release can use."""
    sealed = manifest_file.is_sealed(data)
    if sealed and secret is None:
        raise Unsupported("it is sealed: set RAY_CKPT_KEY to the key that sealed it")
    if secret is None:
        record = Record(manifest_file.decode(data), data)
    elif not sealed:
        raise Unsupported("it is not sealed, and RAY_CKPT_KEY is set")
    else:
        from ray_ckpt.store.sealing import Seal

        manifest, seal = Seal.open(secret, data)
        record = Record(manifest, data, seal)
    if record.folder != folder:
        raise Damaged(f"the manifest belongs to {record.folder}")
    return record


def read_manifest(read: Callable[[int, int], bytes]) -> bytes:
    data = read(0, _FIRST_READ)
    size = manifest_file.stated_size(data)
    return data + read(_FIRST_READ, size + 1) if len(data) == _FIRST_READ <= size else data


class Catalog:
    def __init__(self, files: Files, secret: str | None) -> None:
        self.files, self.secret = files, secret

    def all_keys(self) -> list[str]:
        return sorted(filter(manifest_file.KEY.fullmatch, self.files.names("")))

    def folders(self, key: str) -> list[str]:
        """Only names of our own making count, so nothing else in the store is ever touched."""
        ids = filter(manifest_file.ID.fullmatch, self.files.names(key))
        return [f"{key}/{snapshot_id}" for snapshot_id in sorted(ids)]

    def read(self, folder: str) -> bytes:
        path = f"{folder}/{layout.MANIFEST}"
        return read_manifest(lambda start, end: self.files.read(path, start, end))

    def records(self, key: str, skipped: list[str] | None = None) -> list[Record]:
        """The usable snapshots of a key, newest first."""
        found = []
        for folder in self.folders(key):
            try:
                record = open_record(self.read(folder), folder, self.secret)
                if reason := memory.recall(self._topic(folder)):
                    raise Damaged(reason)
                found.append(record)
            except FileNotFoundError:
                continue  # still being uploaded, or on its way out
            except (Damaged, Unsupported) as error:
                if skipped is not None:
                    skipped.append(f"Snapshot {folder} is not used: {error}.")
        return sorted(found, key=lambda record: record.manifest.created, reverse=True)

    def equals(self, manifest: Manifest) -> list[str]:
        """The folders of the snapshots that can stand in for this one, by id."""
        return sorted(
            record.folder
            for record in self.records(manifest.key)
            if record.manifest.inputs_digest == manifest.inputs_digest
            and self.trusts(record.folder)
        )

    def trusts(self, folder: str) -> bool:
        return True

    def settle(self, manifest: Manifest) -> bool:
        """Leave one of the equals that were published at once. True if that is this one.

        Each writer calls this after its manifest is visible, so the last of them sees them all.
        The lowest id stays, whoever decides, so no two writers can delete each other's.
        """
        losers = [folder for folder in self.equals(manifest)[1:] if not self.is_pinned(folder)]
        for folder in losers:
            with suppress(StoreError):  # the right to write need not include the right to delete
                self.remove(folder)
        return f"{manifest.key}/{manifest.id}" not in losers

    def is_pinned(self, folder: str) -> bool:
        return layout.PIN in self.files.names(folder)

    def remove(self, folder: str) -> None:
        if not self.files.location.is_local:  # where a folder cannot vanish in one step
            self.files.delete(f"{folder}/{layout.MANIFEST}")
        self.files.delete_folder(folder)

    def condemn(self, folder: str) -> None:
        """Take a damaged snapshot out of use. If it cannot be deleted, this node avoids it."""
        with suppress(StoreError):
            if not self.is_pinned(folder):
                return self.remove(folder)
        memory.remember(self._topic(folder), "this node found it damaged", _DAMAGE_SECONDS)

    def _topic(self, folder: str) -> str:
        return f"damaged {self.files.location.url}/{folder}"
