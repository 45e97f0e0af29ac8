"""Reads one snapshot's blobs from the store, wherever their chunks are, and decodes them."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import accumulate

from ray_ckpt.errors import Damaged
from ray_ckpt.snapshot.chunk_map import BlobChunks, Chunk, ChunkMap, in_one_file
from ray_ckpt.snapshot.manifest import Blob
from ray_ckpt.store import layout
from ray_ckpt.store.catalog import Catalog, Record
from ray_ckpt.store.chunks.directory import LOOKUPS, path_of
from ray_ckpt.store.chunks.encoding import Codec, EncodedChunk
from ray_ckpt.store.pieces import PIECE
from ray_ckpt.store.remote.ranges import Ranges
from ray_ckpt.store.remote.requests import Range
from ray_ckpt.store.remote.workers import Workers

# For the index of each wanted chunk of a decoded blob: its offset in the local file.
Targets = Mapping[int, int]


class StoreReader:
    def __init__(self, record: Record, catalog: Catalog, stall_seconds: float) -> None:
        workers = Workers.if_worthwhile(catalog, record.manifest.size, stall_seconds)
        self.ranges = Ranges(catalog.files, stall_seconds, workers)
        self._record = record
        self._is_encoded = bool(record.manifest.encoded_chunks)
        self._sealing_key = catalog.sealing_key
        self._codec = Codec(catalog.sealing_key)
        self._directory = catalog.chunks
        self._stored: BlobChunks | None = None
        self._decoded: BlobChunks | None = None
        self._mutex = threading.RLock()

    def chunks(self) -> BlobChunks:
        """The chunks of the decoded blobs. Only their addresses and sizes have a meaning."""
        with self._mutex:
            if self._decoded is None:
                self._decoded = self._decoded_chunks(self._stored_chunks())
            return self._decoded

    def copy(self, blob: Blob, targets: Targets, fd: int) -> None:
        """Download those chunks of a blob that are in `targets` into `fd`."""
        try:
            if blob.has_own_file:
                self._copy(blob, list(self._own_file(blob)), fd)
            elif targets:
                self._find_and_copy_chunks(blob, targets, fd)
        except FileNotFoundError:
            raise Damaged(f"The blob {blob.name} is missing from the store.") from None
        except EOFError:
            raise Damaged(f"The blob {blob.name} is shorter than the manifest says.") from None

    def _copy(self, blob: Blob, ranges: list[Range], fd: int) -> None:
        # GPU blobs go last: CRIU cannot start until it has all of the others.
        self.ranges.copy(ranges, fd, urgent=blob.kind != "device")

    def _own_file(self, blob: Blob) -> Iterator[Range]:
        path = f"{self._record.folder}/{layout.blob_file(blob.name)}"
        seal = self._record.seal
        for one in _in_pieces(Range(path, 0, blob.size, 0)):
            yield one._replace(decode=partial(seal.recover, blob, one.offset)) if seal else one

    def _stored_chunks(self) -> BlobChunks:
        with self._mutex:
            if self._stored is None:
                manifest = self._record.manifest
                self._stored = BlobChunks(manifest, self._read_map(), encoded=self._is_encoded)
            return self._stored

    def _read_map(self) -> ChunkMap:
        if all(blob.has_own_file for blob in self._record.manifest.blobs):
            return ChunkMap()
        try:
            return self._directory.read_map(self._record.folder)
        except FileNotFoundError:
            raise Damaged("The chunk map is missing from the store.") from None

    def _decoded_chunks(self, stored: BlobChunks) -> BlobChunks:
        if not self._is_encoded:
            return stored
        chunks = []
        for blob in (blob for blob in self._record.manifest.blobs if blob.shared):
            addresses = [blob.address] if blob.split else [it.address for it in stored.of(blob)]
            chunks += in_one_file(blob.name, zip(addresses, blob.stored_sizes(), strict=True))
        return BlobChunks(self._record.manifest, ChunkMap.of(chunks))

    def _find_and_copy_chunks(self, blob: Blob, targets: Targets, fd: int) -> None:
        copy = self._decode_chunks if self._is_encoded else self._copy_chunks
        for _ in range(LOOKUPS):
            tried = self._stored_chunks()
            with suppress(FileNotFoundError, EOFError):
                return copy(blob, tried.of(blob), targets, fd)
            # A chunk file is gone. gc may have moved the chunks, or a capture may have stored them
            # again, so look them up.
            with self._mutex:
                if self._stored is tried:
                    moved = self._directory.locate(tried.map)
                    manifest = self._record.manifest
                    self._stored = BlobChunks(manifest, moved, encoded=self._is_encoded)
        return copy(blob, self._stored_chunks().of(blob), targets, fd)

    def _decode_chunks(self, blob: Blob, chunks: list[Chunk], targets: Targets, fd: int) -> None:
        sizes = blob.decoded_sizes()
        if blob.split:  # Once it is decoded, the whole blob is one chunk.
            targets = dict(enumerate(accumulate(sizes[:-1], initial=targets[0])))
        ranges = []
        for index, target in targets.items():
            chunk = chunks[index]
            encoded = EncodedChunk(blob.name, chunk.address, chunk.size, sizes[index])
            decode = partial(self._codec.decode, encoded)
            ranges.append(_range_of(chunk, target)._replace(decode=decode, chunk=encoded))
        self._copy(blob, ranges, fd)

    def _copy_chunks(self, blob: Blob, chunks: list[Chunk], targets: Targets, fd: int) -> None:
        """Download chunks that are not encoded: those of format 2, or of a copied folder store."""
        wanted = [_range_of(chunks[index], target) for index, target in targets.items()]
        self._copy(blob, [piece for one in wanted for piece in _in_pieces(one)], fd)
        if self._sealing_key is not None:
            from ray_ckpt.store.chunks.format2 import open_in_place

            addresses = [chunks[index].address for index in targets]
            parts = [(fd, one.target, one.size) for one in wanted]
            open_in_place(self._sealing_key, blob, addresses, parts)


def _range_of(chunk: Chunk, target: int) -> Range:
    return Range(path_of(chunk.file.name), chunk.offset, chunk.size, target)


def _in_pieces(whole: Range) -> Iterator[Range]:
    for at in range(0, whole.size, PIECE):
        yield Range(whole.path, whole.offset + at, min(PIECE, whole.size - at), whole.target + at)
