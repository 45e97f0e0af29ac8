"""Gives a store the chunks of a new snapshot that it lacks, and repairs those that it has."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from ray_ckpt.native import bulk
from ray_ckpt.snapshot.blobs import SHARD_SIZE
from ray_ckpt.snapshot.chunk_map import BlobChunks, Chunk, ChunkMap, in_one_file
from ray_ckpt.snapshot.manifest import BlobKind, Manifest
from ray_ckpt.store import layout
from ray_ckpt.store.catalog import Catalog
from ray_ckpt.store.chunks.addresses import Addresses
from ray_ckpt.store.chunks.directory import ListedChunkFile, path_of, places
from ray_ckpt.store.chunks.parts import read_pieces
from ray_ckpt.store.folder import Folder
from ray_ckpt.store.transfers import Transfers

# A draft's file with less than this share already stored is linked as it is, not copied.
_WASTE = 1 / 16


class ChunkWriter:
    def __init__(
        self,
        catalog: Catalog,
        manifest: Manifest,
        source: Folder,
        chunks: BlobChunks,
        transfers: Transfers,
    ) -> None:
        self._directory, self._files, self._transfers = catalog.chunks, catalog.files, transfers
        self._id, self._source, self._map = manifest.id, source, chunks.map
        self._keys = Addresses(catalog.secret)
        self._blobs = [(blob.kind, chunks.of(blob)) for blob in manifest.blobs if blob.shared]
        self._ours = {one.address: (kind, one) for kind, some in self._blobs for one in some}
        self._linked: dict[str, str] = {}  # the draft's file for each new one that is a link to it

    def run(self, write_map: Callable[[ChunkMap], None], *, link: bool = False) -> None:
        """With `link`, the source is on the store's file system and need not be copied."""
        write_map(self._map)  # from now on gc keeps these addresses, so look only afterwards
        entries = self._directory.entries()
        self._transfers.run(self._repair, filter(self._must_compare, entries))
        found = places((entry for entry in entries if not entry.retired), self._ours)
        new_files = self._plan(found, link)
        self._transfers.run(self._write, new_files)
        found = {one.address: one for some in new_files for one in some} | found
        write_map(ChunkMap.of(found[chunk.address] for chunk in self._map.chunks()))

    def _plan(self, stored: Iterable[bytes], link: bool) -> list[list[Chunk]]:
        seen, new_files, rest = set(stored), list[list[Chunk]](), list[Chunk]()

        def add(kind: BlobKind, chunks: list[Chunk]) -> str:
            name = f"{self._id}-{kind}-{len(new_files)}"
            new_files.append(in_one_file(name, (chunk[:2] for chunk in chunks)))
            return name

        for kind, chunks in self._blobs:
            new = list({it.address: it for it in chunks if it.address not in seen}.values())
            seen.update(chunk.address for chunk in new)
            if link and sum(it.size for it in new) > (1 - _WASTE) * chunks[0].file.size:
                self._linked[add(kind, chunks)] = chunks[0].file.name
            elif new and kind != "device":
                add(kind, new)
            else:
                rest += new
        for group in in_groups(rest):
            add("device", group)
        return new_files

    def _write(self, chunks: list[Chunk]) -> None:
        name, size = chunks[0].file
        self._directory.begin(chunks)
        if not self._link(name):
            pieces = (piece for chunk in chunks for piece in self._pieces(chunk.address))
            self._files.write(path_of(name), size, self._transfers.watched(pieces))
        self._directory.mark_intact(name)

    def _link(self, name: str) -> bool:
        with suppress(KeyError, OSError):  # some file systems have no hard links
            target = os.path.join(self._files.location.url, path_of(name))
            os.link(layout.blob_file(self._linked[name]), target, src_dir_fd=self._source.fd)
            return True
        return False

    def _must_compare(self, entry: ListedChunkFile) -> bool:
        """Reading a folder costs no more than writing it would. A remote store is not read."""
        return (
            entry.is_complete
            and (self._files.location.is_local or not entry.is_intact)
            and any(chunk.address in self._ours for chunk in entry.chunks())
        )

    def _repair(self, entry: ListedChunkFile) -> None:
        """Under the same name, so that every snapshot that uses the file is repaired at once."""
        chunks, watched = list(entry.chunks()), self._transfers.watched
        ours = [chunk for chunk in chunks if chunk.address in self._ours]
        with suppress(FileNotFoundError):  # gc has moved our chunks, and did not look into them
            differs = any(
                checksums(watched(self._directory.pieces(chunk)))
                != checksums(self._pieces(chunk.address))
                for chunk in ours
            )
            if differs:
                others = {
                    chunk: list(map(bytes, watched(self._directory.pieces(chunk))))
                    for chunk in set(chunks).difference(ours)
                }
                pieces = (p for it in chunks for p in others.get(it) or self._pieces(it.address))
                self._files.write(path_of(entry.name), chunks[0].file.size, watched(pieces))
            if len(ours) == len(chunks) and (differs or not entry.is_intact):
                self._directory.mark_intact(entry.name)

    def _pieces(self, address: bytes) -> Iterator[bytes]:
        kind, chunk = self._ours[address]
        for at, piece in read_pieces(self._source.open_blob, chunk):
            yield self._keys.crypt(address, at, piece) if self._keys.encrypts(kind) else piece


def checksums(pieces: Iterable[bytes | memoryview]) -> list[int]:
    return list(map(bulk.checksum, pieces))


def in_groups(chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
    """As many as make one chunk file."""
    group, size = list[Chunk](), 0
    for chunk in chunks:
        if group and size + chunk.size > SHARD_SIZE:
            yield group
            group, size = [], 0
        group.append(chunk)
        size += chunk.size
    if group:
        yield group
