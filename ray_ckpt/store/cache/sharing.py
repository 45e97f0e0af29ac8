"""Lets the entries of a node cache share chunks, through hard links to each other's files.

A chunk is a part of a snapshot's data, and its address is a hash of its bytes. A blob is one of the
snapshot's data files. If `blob.shared` is true, it is stored as chunks that others may use too.

Each entry stays complete by itself, so evicting one never breaks another. A chunk that recurs in
one snapshot, as the weights that its ranks have in common do, has one place in the entry.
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
from ray_ckpt.store.chunks.parts import read_pieces
from ray_ckpt.store.folder import Folder, open_chunk_file
from ray_ckpt.store.pieces import PIECE, write


class CachedChunks:
    """Knows where the cache entries at `paths` have the `wanted` chunks of a new snapshot.

    Give the entries that are most likely to have them first.
    """

    def __init__(self, paths: Iterable[str], wanted: ChunkMap, sealing_key: str | None) -> None:
        self._sealing_key = sealing_key
        self._wanted = wanted.sizes()
        # For each file, by device and inode: an entry that has it, and the wanted chunks in it.
        self._files: dict[tuple[int, int], tuple[str, list[Chunk]]] = {}
        # The addresses not found yet, for each device, since a hard link cannot cross devices.
        self._lacking: dict[int, set[bytes]] = {}
        for path in paths if self._wanted else ():
            with suppress(OSError, CheckpointError), closing(Folder(path)) as folder:
                if private.is_trusted(os.fstat(folder.fd)):
                    self._add(folder)
        # For each address that was found: an entry that has the chunk, and where in that entry.
        self._places = {
            chunk.address: (path, chunk) for path, found in self._files.values() for chunk in found
        }

    def _add(self, folder: Folder) -> None:
        """Record the files of one entry that contain wanted chunks."""
        theirs = folder.read_map()
        by_file = dict[ChunkFile, dict[bytes, Chunk]]()
        lacking = self._lacking.setdefault(os.fstat(folder.fd).st_dev, set(self._wanted))
        if lacking.isdisjoint(theirs.sizes()):
            return
        for chunk in theirs.chunks():
            if chunk.address in self._wanted:
                by_file.setdefault(chunk.file, {})[chunk.address] = chunk
        for file, chunks in by_file.items():
            with suppress(FileNotFoundError):  # The file may not be downloaded yet.
                status = os.stat(layout.blob_file(file.name), dir_fd=folder.fd)
                inode = status.st_dev, status.st_ino
                known = self._files.get(inode, ("", []))[1]
                if status.st_size == file.size and len(chunks) > len(known):
                    self._files[inode] = folder.path, list(chunks.values())
                    lacking.difference_update(chunks)

    def link(
        self, folder: Folder, check: Callable[[list[Chunk]], bool] = lambda chunks: True
    ) -> dict[bytes, Chunk]:
        """Hard-link other entries' files into `folder`, and return the chunks gained, by address.

        A file is linked only if at least half of its bytes are wanted, and its chunks pass `check`.
        """
        linked: dict[bytes, Chunk] = {}
        largest_first = sorted(self._files.values(), key=lambda it: -len(it[1]))
        for number, (path, chunks) in enumerate(largest_first):
            new = [it for it in chunks if it.address not in linked]
            theirs = chunks[0].file
            if 2 * sum(chunk.size for chunk in new) < theirs.size:
                continue
            file = ChunkFile(f"link-{number}", theirs.size)
            name = layout.blob_file(file.name)
            new = [it._replace(file=file) for it in new]
            with suppress(OSError):  # The file may have been evicted, or be in another tier.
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
        """Copy the chunks that any entry has to their offsets in `fd`.

        Returns those that were copied and match their addresses.
        """
        copied = []
        for chunk in chunks:
            with suppress(KeyError, CheckpointError):
                path, theirs = self._places[chunk.address]
                pieces = read_pieces(partial(open_chunk_file, folder=path), theirs)
                for number, piece in enumerate(pieces):
                    write(fd, chunk.offset + number * PIECE, piece)
                    on_progress()
                copied.append(chunk)
        return set(_intact(Addresses(self._sealing_key), kind, copied, fd))

    def share(self, folder: Folder, manifest: Manifest, own: BlobChunks) -> BlobChunks:
        """Rewrite a newly captured entry to store only the chunks that others lack, each once."""
        kinds = {it.address: blob.kind for blob in manifest.blobs for it in own.of(blob)}
        hasher = Addresses(self._sealing_key)

        def check(chunks: list[Chunk]) -> bool:
            with open(folder.open_blob(chunks[0].file), "rb") as file:
                return _intact(hasher, kinds[chunks[0].address], chunks, file.fileno()) == chunks

        linked = self.link(folder, check)
        places = dict(linked)
        placed = list[Chunk]()
        for blob in (blob for blob in manifest.blobs if blob.shared):
            chunks = own.of(blob)
            rest = _without_a_place(chunks, places)
            recurring = 1 - sum(chunk.size for chunk in rest) / blob.size
            if recurring >= layout.MOST_DUPLICATED or any(it.address in linked for it in chunks):
                chunks = _place(f"{blob.name}-rest", chunks, places)
                _write_rest(folder, rest, [places[it.address] for it in rest])
            else:
                places.update((it.address, it) for it in rest)
            placed += chunks
        folder.write_map(shared := ChunkMap.of(placed))
        for file in set(own.map.files).difference(shared.files):
            folder.unlink(layout.blob_file(file.name))
        return BlobChunks(manifest, shared)


def plan_entry(manifest: Manifest, chunks: BlobChunks, linked: dict[bytes, Chunk]) -> BlobChunks:
    """Decide which file of a new entry each chunk is in.

    A chunk that is not linked goes into a file with the name of the first blob that has it.
    """
    places = dict(linked)
    blobs = (blob for blob in manifest.blobs if blob.shared)
    placed = (chunk for blob in blobs for chunk in _place(blob.name, chunks.of(blob), places))
    return BlobChunks(manifest, ChunkMap.of(placed))


def _place(name: str, chunks: list[Chunk], places: dict[bytes, Chunk]) -> list[Chunk]:
    """Return each chunk's place. Those that `places` lacks are added, in a new file `name`."""
    new = in_one_file(name, ((it.address, it.size) for it in _without_a_place(chunks, places)))
    places.update((it.address, it) for it in new)
    return [places[chunk.address] for chunk in chunks]


def _without_a_place(chunks: list[Chunk], places: dict[bytes, Chunk]) -> list[Chunk]:
    """Return one chunk for each address that `places` lacks."""
    return list({it.address: it for it in chunks if it.address not in places}.values())


def _write_rest(folder: Folder, sources: list[Chunk], targets: list[Chunk]) -> None:
    """Copy the chunks that the entry has nowhere else into their new file."""
    if not targets:
        return
    with open(private.create(layout.blob_file(targets[0].file.name), folder.fd), "r+b") as file:
        bulk.make_huge(file.fileno(), targets[0].file.size)  # in RAM, it gets huge pages
        for chunk in sources:
            file.writelines(read_pieces(folder.open_blob, chunk))


def _intact(hasher: Addresses, kind: BlobKind, chunks: list[Chunk], fd: int) -> list[Chunk]:
    """Return the chunks whose bytes in `fd` match their addresses."""
    found = hasher.of(kind, [(fd, chunk.offset, chunk.size) for chunk in chunks])
    return [chunk for chunk, address in zip(chunks, found, strict=True) if chunk.address == address]
