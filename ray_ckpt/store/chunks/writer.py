"""Writes those chunks of a new snapshot that the store lacks, and repairs those that it has."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from ray_ckpt.native import bulk
from ray_ckpt.snapshot.blobs import SHARD_SIZE
from ray_ckpt.snapshot.chunk_map import BlobChunks, Chunk, ChunkMap, in_one_file
from ray_ckpt.snapshot.manifest import Manifest
from ray_ckpt.store import layout
from ray_ckpt.store.catalog import Catalog
from ray_ckpt.store.chunks.directory import ListedChunkFile, path_of, places
from ray_ckpt.store.folder import Folder
from ray_ckpt.store.transfers import Transfers


class ChunkWriter:
    """`read` yields the bytes that the store is to have for one of `chunks`, in pieces."""

    def __init__(
        self,
        catalog: Catalog,
        manifest: Manifest,
        chunks: BlobChunks,
        read: Callable[[Chunk], Iterable[bytes]],
        transfers: Transfers,
    ) -> None:
        self._directory = catalog.chunks
        self._files = catalog.files
        self._transfers = transfers
        self._id = manifest.id
        self._read = read
        self._map = chunks.map
        blobs = (blob for blob in manifest.blobs if not blob.has_own_file)
        # For each blob, the kind of chunk file that it belongs in, and its chunks.
        self._blobs: list[tuple[str, list[Chunk]]] = [
            ("split" if blob.split else blob.kind, chunks.of(blob)) for blob in blobs
        ]
        self._own_chunks = {one.address: one for _, some in self._blobs for one in some}
        self._link_from: Folder | None = None
        # For each new chunk file that is to be a hard link: the draft's file that it links to.
        self._linked: dict[str, str] = {}

    def run(self, write_map: Callable[[ChunkMap], None], link_from: Folder | None = None) -> None:
        """Store the chunks. `write_map` must save the snapshot's chunk map where gc finds it.

        `link_from` is the draft's folder if that is on the store's file system, so that its files
        can be linked instead of copied.
        """
        self._link_from = link_from
        # Claim the addresses before looking for them in the store, so that gc keeps what we find.
        write_map(self._map)
        entries = self._directory.entries()
        self._transfers.run(self._repair, filter(self._must_compare, entries))
        found = places((entry for entry in entries if not entry.retired), self._own_chunks)
        new_files = self._plan(found)
        new_bytes = sum(some[0].file.size for some in new_files)
        self._transfers.skip(sum(chunk.size for chunk in self._map.chunks()) - new_bytes)
        self._transfers.run(self._write, new_files)
        found = {one.address: one for some in new_files for one in some} | found
        write_map(ChunkMap.of(found[chunk.address] for chunk in self._map.chunks()))

    def _plan(self, stored: Iterable[bytes]) -> list[list[Chunk]]:
        """Group the chunks that are not `stored` yet into new chunk files."""
        seen = set(stored)
        new_files = list[list[Chunk]]()
        rest: dict[str, list[Chunk]] = {"device": [], "split": []}

        def add(kind: str, chunks: list[Chunk]) -> str:
            name = f"{self._id}-{kind}-{len(new_files)}"
            new_files.append(in_one_file(name, (chunk[:2] for chunk in chunks)))
            return name

        for kind, chunks in self._blobs:
            new = list({it.address: it for it in chunks if it.address not in seen}.values())
            seen.update(chunk.address for chunk in new)
            new_share = sum(chunk.size for chunk in new) / chunks[0].file.size
            if self._link_from and new_share > 1 - layout.MOST_DUPLICATED:
                self._linked[add(kind, chunks)] = chunks[0].file.name
            elif kind in rest:
                rest[kind] += new
            elif new:
                add(kind, new)
        for kind, chunks in rest.items():
            for group in in_groups(chunks):
                add(kind, group)
        return new_files

    def _write(self, chunks: list[Chunk]) -> None:
        name, size = chunks[0].file
        self._directory.write_index(chunks)
        if not self._link(name):
            pieces = (piece for chunk in chunks for piece in self._pieces(chunk.address))
            self._files.write(path_of(name), size, self._transfers.counted(pieces))
        self._directory.mark_intact(name)

    def _link(self, name: str) -> bool:
        if self._link_from and name in self._linked:
            with suppress(OSError):  # Some file systems have no hard links.
                target = os.path.join(self._files.location.url, path_of(name))
                os.link(layout.blob_file(self._linked[name]), target, src_dir_fd=self._link_from.fd)
                return True
        return False

    def _must_compare(self, entry: ListedChunkFile) -> bool:
        """Whether to compare a stored file that has some of our chunks with our own bytes.

        In a folder store we always do, since reading costs no more than writing would. In a remote
        store we download a file only if it is not marked as intact.
        """
        return (
            entry.is_complete
            and (self._files.location.is_local or not entry.is_intact)
            and any(chunk.address in self._own_chunks for chunk in entry.chunks())
        )

    def _repair(self, entry: ListedChunkFile) -> None:
        """Rewrite a stored file if its chunks differ from ours.

        It keeps its name, so that every snapshot that uses it is repaired at once.
        """
        chunks = list(entry.chunks())
        watched = self._transfers.watched
        ours = [chunk for chunk in chunks if chunk.address in self._own_chunks]
        # gc may have deleted the file. It then moved our chunks without checking their content.
        with suppress(FileNotFoundError):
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

    def _pieces(self, address: bytes) -> Iterable[bytes]:
        return self._read(self._own_chunks[address])


def checksums(pieces: Iterable[bytes | memoryview]) -> list[int]:
    return list(map(bulk.checksum, pieces))


def in_groups(chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
    """Split chunks into groups that each fit in one chunk file."""
    group, size = list[Chunk](), 0
    for chunk in chunks:
        if group and size + chunk.size > SHARD_SIZE:
            yield group
            group, size = [], 0
        group.append(chunk)
        size += chunk.size
    if group:
        yield group
