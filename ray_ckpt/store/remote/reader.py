"""Reads one snapshot's blobs from the store, wherever their chunks are, and authenticates them."""

import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from ray_ckpt.errors import Damaged
from ray_ckpt.snapshot.chunk_map import BlobChunks, Chunk, ChunkMap
from ray_ckpt.snapshot.manifest import Blob
from ray_ckpt.store import layout
from ray_ckpt.store.catalog import Catalog, Record
from ray_ckpt.store.chunks.addresses import Addresses
from ray_ckpt.store.chunks.directory import LOOKUPS, path_of
from ray_ckpt.store.remote.ranges import Decode, Range, Ranges

Targets = Mapping[int, int]  # For a chunk's index in its blob: its offset in the local file.


class StoreReader:
    def __init__(self, record: Record, catalog: Catalog, stall_seconds: float) -> None:
        self.ranges = Ranges(catalog.files, stall_seconds)
        self.hasher = Addresses(catalog.sealing_key)
        self._record = record
        self._directory = catalog.chunks
        self._chunks: BlobChunks | None = None
        self._mutex = threading.Lock()

    def chunks(self) -> BlobChunks:
        with self._mutex:
            if self._chunks is None:
                self._chunks = BlobChunks(self._record.manifest, self._read_map())
            return self._chunks

    def copy(self, blob: Blob, targets: Targets, fd: int) -> None:
        """Download a blob into `fd`.

        Of a shared blob, only the chunks in `targets` are downloaded.
        """
        try:
            if blob.shared:
                self._copy_shared(blob, targets, fd)
            else:
                path = f"{self._record.folder}/{layout.blob_file(blob.name)}"
                seal = self._record.seal
                decode = partial(seal.recover, blob) if seal else None
                self._copy(blob, [Range(path, 0, blob.size, 0)], fd, decode)
        except FileNotFoundError:
            raise Damaged(f"The blob {blob.name} is missing from the store.") from None
        except EOFError:
            raise Damaged(f"The blob {blob.name} is shorter than the manifest says.") from None

    def _copy(self, blob: Blob, ranges: list[Range], fd: int, decode: Decode | None = None) -> None:
        # GPU blobs go last: CRIU cannot start until it has all of the others.
        self.ranges.copy(ranges, fd, urgent=blob.kind != "device", decode=decode)

    def _read_map(self) -> ChunkMap:
        if not self._record.manifest.chunks:
            return ChunkMap()
        try:
            return self._directory.read_map(self._record.folder)
        except FileNotFoundError:
            raise Damaged("The chunk map is missing from the store.") from None

    def _copy_shared(self, blob: Blob, targets: Targets, fd: int) -> None:
        for _ in range(LOOKUPS):
            tried = self.chunks()
            with suppress(FileNotFoundError, EOFError):
                return self._copy_chunks(blob, tried.of(blob), targets, fd)
            # A chunk file is gone. gc may have moved the chunks, or a capture may have stored them
            # again, so look them up.
            with self._mutex:
                if self._chunks is tried:
                    moved = self._directory.locate(tried.map)
                    self._chunks = BlobChunks(self._record.manifest, moved)
        return self._copy_chunks(blob, self.chunks().of(blob), targets, fd)

    def _copy_chunks(self, blob: Blob, chunks: list[Chunk], targets: Targets, fd: int) -> None:
        wanted = [(chunks[index], target) for index, target in targets.items()]
        self._copy(blob, _joined(wanted), fd)
        if not self.hasher.is_keyed:
            return
        addresses = [chunk.address for chunk, _ in wanted]
        parts = [(fd, target, chunk.size) for chunk, target in wanted]
        if self.hasher.encrypts(blob.kind):
            for address, part in zip(addresses, parts, strict=True):
                self.hasher.decrypt_in_place(address, part)
        if self.hasher.of(blob.kind, parts) != addresses:
            raise Damaged(f"The blob {blob.name} was altered after it was sealed.")


def _joined(wanted: list[tuple[Chunk, int]]) -> list[Range]:
    """Merge chunks that are adjacent both in the store and in the local file into single ranges."""
    ranges: list[Range] = []
    for chunk, target in wanted:
        new = Range(path_of(chunk.file.name), chunk.offset, chunk.size, target)
        path, offset, size, to = ranges[-1] if ranges else Range("", 0, 0, 0)
        if (path, offset + size, to + size) == (new.path, new.offset, new.target):
            ranges[-1] = Range(path, offset, size + new.size, to)
        else:
            ranges.append(new)
    return ranges
