"""Lists and reads a store's manifests, and removes duplicate or damaged snapshots."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import msgspec

from ray_ckpt.errors import CheckpointError, Damaged, StoreError, Unsupported
from ray_ckpt.node import notes
from ray_ckpt.snapshot import manifest_file
from ray_ckpt.snapshot.manifest import Manifest
from ray_ckpt.store import layout
from ray_ckpt.store.chunks.directory import Directory
from ray_ckpt.store.files import Files, map_requests

if TYPE_CHECKING:
    from ray_ckpt.store.sealing import Seal

_FIRST_READ = 4 << 20  # Nearly every manifest fits, and so takes a single request.
_DAMAGE_SECONDS = 7 * 86400
_SAMPLED_KEYS = 8


class Record(msgspec.Struct, frozen=True):
    """A manifest that was read from a store, validated and, if it is sealed, authenticated."""

    manifest: Manifest
    data: bytes  # The manifest file as it is stored.
    seal: "Seal | None" = None

    @property
    def folder(self) -> str:
        return f"{self.manifest.key}/{self.manifest.id}"


def open_record(data: bytes, folder: str, sealing_key: str | None) -> Record:
    """Decode the manifest file that was read from `folder`.

    Raises Damaged, or Unsupported if it needs another sealing key or a newer release.
    """
    sealed = manifest_file.is_sealed(data)
    if sealed and sealing_key is None:
        raise Unsupported("it is sealed", fix="Set RAY_CKPT_KEY to the key that sealed it.")
    if sealing_key is None:
        record = Record(manifest_file.decode(data), data)
    elif not sealed:
        raise Unsupported("it is not sealed, and RAY_CKPT_KEY is set")
    else:
        from ray_ckpt.store.sealing import Seal

        manifest, seal = Seal.open(sealing_key, data)
        record = Record(manifest, data, seal)
    if record.folder != folder:
        raise Damaged(f"the manifest belongs to {record.folder}")
    return record


def read_manifest(read: Callable[[int, int], bytes]) -> bytes:
    """Read a whole manifest file by calling `read(start, end)` once or twice."""
    data = read(0, _FIRST_READ)
    size = manifest_file.stated_size(data)
    return data + read(_FIRST_READ, size + 1) if len(data) == _FIRST_READ <= size else data


class Catalog:
    """The snapshots in one store."""

    def __init__(self, files: Files, sealing_key: str | None) -> None:
        self.files = files
        self.sealing_key = sealing_key
        self.chunks = Directory(files)

    def all_keys(self) -> list[str]:
        return sorted(filter(manifest_file.KEY.fullmatch, self.files.names("")))

    def folders(self, key: str) -> list[str]:
        """List a lookup key's KEY/ID folders.

        Other names are ignored, so that files which ray-ckpt did not make are never touched.
        """
        ids = filter(manifest_file.ID.fullmatch, self.files.names(key))
        return [f"{key}/{snapshot_id}" for snapshot_id in sorted(ids)]

    def all_folders(self) -> list[str]:
        by_key = map_requests(self.files, self.folders, self.all_keys())
        return [folder for folders in by_key for folder in folders]

    def read(self, folder: str) -> bytes:
        path = f"{folder}/{layout.MANIFEST}"
        return read_manifest(lambda start, end: self.files.read(path, start, end))

    def records(self, key: str, skipped: dict[str, str] | None = None) -> list[Record]:
        """Return a lookup key's usable snapshots, newest first.

        The reason why each other snapshot is unusable is added to `skipped`.
        """
        found = []
        for folder in self.folders(key):
            try:
                record = open_record(self.read(folder), folder, self.sealing_key)
                if reason := notes.recall(self._damage_note(folder)):
                    raise Damaged(reason)
                found.append(record)
            except FileNotFoundError:
                continue  # The snapshot is still being uploaded, or is being deleted.
            except (Damaged, Unsupported) as error:
                if skipped is not None:
                    skipped[folder] = f"Snapshot {folder} is not used: {str(error).rstrip('.')}."
        return sorted(found, key=lambda record: record.manifest.created, reverse=True)

    def equivalents(self, manifest: Manifest) -> list[str]:
        """Return the folders of the snapshots with the same lookup key and inputs, sorted by id.

        A snapshot that was captured to replace others is not equivalent to them.
        """
        return sorted(
            record.folder
            for record in self.records(manifest.key)
            if record.manifest.inputs_digest == manifest.inputs_digest
            and set(record.manifest.replaces) == set(manifest.replaces)
            and not self.other_writer(record.folder)
        )

    def other_writer(self, folder: str) -> str | None:
        """Say how an untrusted user could have written this snapshot, or return None."""
        return None

    def deduplicate(self, manifest: Manifest) -> list[str]:
        """Delete all but one of several equivalent snapshots, and return the deleted ones' ids.

        Each writer calls this after its manifest is visible, so the last one sees them all. Every
        writer keeps the lowest id, so two writers never delete each other's snapshot.
        """
        duplicates = [one for one in self.equivalents(manifest)[1:] if not self.is_pinned(one)]
        for folder in duplicates:
            with suppress(StoreError):  # The credentials may allow writes but not deletes.
                self.remove(folder)
        return [folder.partition("/")[2] for folder in duplicates]

    def refuse_unsealed(self, key: str) -> None:
        """Raise StoreError if the store's snapshots are sealed and this node has no sealing key."""
        if self.sealing_key is not None:
            return
        seals = self._sealed_states([key]) or self._sealed_states(self.all_keys()[:_SAMPLED_KEYS])
        if seals == {True}:
            raise StoreError(
                f"The store {self.files.location} is sealed, and this node has no RAY_CKPT_KEY, so "
                "nothing is written.",
                fix="Set the key, or use another store.",
            )

    def _sealed_states(self, keys: list[str]) -> set[bool]:
        """Whether each lookup key's two newest snapshots are sealed, as a set of True and False."""
        seals = set()
        for key in keys:
            for folder in self.folders(key)[-2:]:
                with suppress(FileNotFoundError, Damaged, Unsupported):
                    start = self.files.read(f"{folder}/{layout.MANIFEST}", 0, 128)
                    seals.add(manifest_file.is_sealed(start))
        return seals

    def is_listed(self, folder: str) -> bool:
        return layout.MANIFEST in self.files.names(folder)

    def mark_used(self, folder: str) -> None:
        """Record that the snapshot is in use now, so that gc keeps it."""
        with suppress(StoreError, FileNotFoundError):  # The credentials may be read-only.
            self.write_time(folder, layout.USED)

    def write_time(self, folder: str, name: str) -> None:
        self.files.put(f"{folder}/{name}", str(time.time()).encode())

    def is_pinned(self, folder: str) -> bool:
        return layout.PIN in self.files.names(folder)

    def remove(self, folder: str) -> None:
        # An object store cannot delete a folder atomically, so hide the snapshot first.
        if not self.files.location.is_local:
            self.files.delete(f"{folder}/{layout.MANIFEST}")
        self.files.delete_folder(folder)

    def discard_damaged(self, folder: str) -> None:
        """Take a damaged snapshot out of use. If it cannot be deleted, this node avoids it."""
        self.mark_chunks_suspect(folder)
        with suppress(StoreError):
            if not self.is_pinned(folder):
                return self.remove(folder)
        notes.remember(self._damage_note(folder), "this node found it damaged", _DAMAGE_SECONDS)

    def mark_chunks_suspect(self, folder: str) -> None:
        """Make the next capture check and repair every stored copy of this snapshot's chunks."""
        with suppress(CheckpointError, FileNotFoundError):
            used = self.chunks.read_map(folder).sizes()
            entries = self.chunks.entries()
            self.chunks.mark_suspect(
                e.name for e in entries if any(c.address in used for c in e.chunks())
            )

    def _damage_note(self, folder: str) -> str:
        return f"damaged {self.files.location.url}/{folder}"
