"""Lets the entries of a node cache share chunks, through hard links to each other's files.

Each entry stays complete by itself, so evicting one never breaks another.
"""

import os
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from functools import partial

from ray_ckpt.errors import CheckpointError
from ray_ckpt.native import bulk
from ray_ckpt.node import private
from ray_ckpt.snapshot.chunk_map import BlobChunks, Chunk, ChunkFile, ChunkMap, in_one_file
from ray_ckpt.snapshot.manifest import BlobKind, Manifest
from ray_ckpt.store import layout
from ray_ckpt.store.chunks.addresses import Addresses
from ray_ckpt.store.chunks.parts import read_pieces, write
from ray_ckpt.store.folder import Folder, open_chunk_file


class CachedChunks:
    """Where the entries at `paths` hold a new snapshot's chunks. Give the likeliest first."""

    def __init__(self, paths: Iterable[str], wanted: ChunkMap, secret: str | None) -> None:
        self._secret, self._wanted = secret, wanted.sizes()
        self._files: dict[tuple[int, int], tuple[str, list[Chunk]]] = {}  # by device and inode
        self._lacking: dict[int, set[bytes]] = {}  # by device, since links stay within one
        for path in paths if self._wanted else ():
            with suppress(OSError, CheckpointError), closing(Folder(path)) as folder:
                if private.is_trusted(os.fstat(folder.fd)):
                    self._add(folder)
        self._places = {
            it.address: (path, it) for path, some in self._files.values() for it in some
        }

    def _add(self, folder: Folder) -> None:
        theirs, by_file = folder.read_map(), dict[ChunkFile, dict[bytes, Chunk]]()
        lacking = self._lacking.setdefault(os.fstat(folder.fd).st_dev, set(self._wanted))
        if lacking.isdisjoint(theirs.sizes()):
            return
        for chunk in theirs.chunks():
            if chunk.address in self._wanted:
                by_file.setdefault(chunk.file, {})[chunk.address] = chunk
        for file, chunks in by_file.items():
            with suppress(FileNotFoundError):  # not downloaded yet
                status = os.stat(layout.blob_file(file.name), dir_fd=folder.fd)
                inode = status.st_dev, status.st_ino
                known = self._files.get(inode, ("", []))[1]
                if status.st_size == file.size and len(chunks) > len(known):
                    self._files[inode] = folder.path, list(chunks.values())
                    lacking.difference_update(chunks)

    def link(
        self, folder: Folder, check: Callable[[list[Chunk]], bool] = bool
    ) -> dict[bytes, Chunk]:
        """Link the files of which at least half is wanted, and that pass `check`."""
        linked: dict[bytes, Chunk] = {}
        largest_first = sorted(self._files.values(), key=lambda it: -len(it[1]))
        for number, (path, chunks) in enumerate(largest_first):
            new, theirs = [it for it in chunks if it.address not in linked], chunks[0].file
            if 2 * sum(chunk.size for chunk in new) < theirs.size:
                continue
            file = ChunkFile(f"link-{number}", theirs.size)
            name, new = layout.blob_file(file.name), [it._replace(file=file) for it in new]
            with suppress(OSError):  # it was evicted, or is in another tier
                os.link(
                    os.path.join(path, layout.blob_file(theirs.name)), name, dst_dir_fd=folder.fd
                )
                if check(new):
                    linked |= {chunk.address: chunk for chunk in new}
                else:
                    folder.unlink(name)
        return linked

    def copy(
        self, kind: BlobKind, chunks: Iterable[Chunk], fd: int, on_progress: Callable[[], None]
    ) -> set[Chunk]:
        """Copy to their offsets those that any tier has intact, and return them."""
        copied = []
        for chunk in chunks:
            with suppress(KeyError, CheckpointError):
                path, theirs = self._places[chunk.address]
                for at, piece in read_pieces(partial(open_chunk_file, folder=path), theirs):
                    write(fd, chunk.offset + at, piece)
                    on_progress()
                copied.append(chunk)
        return set(_intact(Addresses(self._secret), kind, copied, fd))

    def share(self, folder: Folder, manifest: Manifest, own: BlobChunks) -> BlobChunks:
        """Make a captured snapshot's entry keep only the chunks that the others lack."""
        kinds = {it.address: blob.kind for blob in manifest.blobs for it in own.of(blob)}
        keys = Addresses(self._secret)

        def check(chunks: list[Chunk]) -> bool:
            with open(folder.open_blob(chunks[0].file), "rb") as file:
                return _intact(keys, kinds[chunks[0].address], chunks, file.fileno()) == chunks

        linked, placed = self.link(folder, check), list[Chunk]()
        for blob in (blob for blob in manifest.blobs if blob.shared):
            chunks = own.of(blob)
            if any(chunk.address in linked for chunk in chunks):
                rest = [chunk for chunk in chunks if chunk.address not in linked]
                chunks = _place(f"{blob.name}-rest", chunks, linked)
                _write_rest(folder, rest, [it for it in chunks if it.address not in linked])
            placed += chunks
        folder.write_map(shared := ChunkMap.of(placed))
        for file in set(own.map.files).difference(shared.files):
            folder.unlink(layout.blob_file(file.name))
        return BlobChunks(manifest, shared)


def plan_entry(manifest: Manifest, chunks: BlobChunks, linked: dict[bytes, Chunk]) -> BlobChunks:
    """What is not linked goes into a file with its blob's name."""
    blobs = (blob for blob in manifest.blobs if blob.shared)
    placed = (chunk for blob in blobs for chunk in _place(blob.name, chunks.of(blob), linked))
    return BlobChunks(manifest, ChunkMap.of(placed))


def _place(name: str, chunks: list[Chunk], linked: dict[bytes, Chunk]) -> list[Chunk]:
    rest = iter(in_one_file(name, (it[:2] for it in chunks if it.address not in linked)))
    return [linked.get(chunk.address) or next(rest) for chunk in chunks]


def _write_rest(folder: Folder, sources: list[Chunk], targets: list[Chunk]) -> None:
    if not targets:
        return
    with open(private.create(layout.blob_file(targets[0].file.name), folder.fd), "r+b") as file:
        bulk.make_huge(file.fileno(), targets[0].file.size)
        for chunk in sources:
            file.writelines(piece for _, piece in read_pieces(folder.open_blob, chunk))


def _intact(keys: Addresses, kind: BlobKind, chunks: list[Chunk], fd: int) -> list[Chunk]:
    found = keys.of(kind, [(fd, chunk.offset, chunk.size) for chunk in chunks])
    return [chunk for chunk, address in zip(chunks, found, strict=True) if chunk.address == address]
