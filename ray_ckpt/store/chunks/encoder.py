"""Turns a draft's large blobs into the chunks that a remote or sealed store keeps.

A chunk is compressed once to find its address, and again if it has to be uploaded. Keeping the
first result would take space that the node cache has not reserved, and may not have.
"""

import struct
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from ray_ckpt.errors import Damaged
from ray_ckpt.native import bulk
from ray_ckpt.snapshot.blobs import Extents, Part
from ray_ckpt.snapshot.chunk_map import BlobChunks, Chunk, ChunkFile, ChunkMap, in_one_file
from ray_ckpt.snapshot.chunks import CHUNK
from ray_ckpt.snapshot.manifest import Blob, Manifest
from ray_ckpt.store import layout
from ray_ckpt.store.chunks.addresses import Addresses
from ray_ckpt.store.chunks.encoding import Codec
from ray_ckpt.store.chunks.parts import STALL_SECONDS, read
from ray_ckpt.store.folder import Folder
from ray_ckpt.store.pieces import PIECE
from ray_ckpt.store.progress import Meter
from ray_ckpt.threads import in_parallel

_PAGE = 4096
_FEWEST_PAGES = 32
# Translates the low byte of a page's checksum to 1 if a chunk ends there, as one page in 128 does.
_ENDS_CHUNK = bytes(byte < 2 for byte in range(256))
# A folder store and format 2 keep a large file as one chunk, and must find it in a chunk file of
# its own. The parts of a file stay smaller than any such chunk, so they never have its address.
_LARGEST_PART_OF_FILE = layout.SMALLEST_IN_CHUNKS - _PAGE


class _Source(NamedTuple):
    """The part of a draft's blob that a chunk is made from."""

    blob: Blob
    offset: int
    size: int
    payload_size: int  # It is less than `size` if the chunk is compressed.


class Encoder:
    """Call `run`, and then `pieces` for each chunk that the store lacks."""

    def __init__(self, folder: Folder, sealing_key: str | None) -> None:
        self._folder = folder
        self._codec = Codec(sealing_key)
        self._hasher = Addresses(sealing_key)
        self._sources: dict[bytes, _Source] = {}  # by address

    def run(self, manifest: Manifest, local: BlobChunks) -> tuple[Manifest, BlobChunks]:
        """Return the manifest and the chunks that the snapshot is to have in the store."""
        blobs = []
        chunks: list[Chunk] = []
        large = [blob for blob in manifest.blobs if blob.size >= layout.SMALLEST_IN_CHUNKS]
        size = sum(blob.size for blob in large if blob.kind != "device")
        with closing(Meter(f"Compressing snapshot {manifest.key[:12]}", size)) as meter:
            for blob in manifest.blobs:
                if blob.size >= layout.SMALLEST_IN_CHUNKS:
                    blob, encoded = self._encode(blob, local.of(blob), meter)
                    chunks += encoded
                blobs.append(blob)
        chunk_map = ChunkMap.of(chunks)
        manifest = replace(manifest, blobs=tuple(blobs), encoded_chunks=chunk_map.digest)
        return manifest, BlobChunks(manifest, chunk_map, encoded=True)

    def pieces(self, chunk: Chunk) -> Iterator[bytes]:
        """Yield one of the chunks that `run` returned, as the store is to contain it."""
        blob, offset, size, payload_size = self._sources[chunk.address]
        with open(self._folder.open_blob(ChunkFile(blob.name, blob.size)), "rb") as file:
            payload = read((file.fileno(), offset, size))
        if payload_size < size:
            payload = self._codec.compress(payload) or payload
        # Other bytes under this address would damage every snapshot that shares the chunk, and
        # would be encrypted with the same AES key and nonce as the right ones.
        if self._hasher.of_bytes(blob.kind, payload) != chunk.address:
            raise Damaged(
                f"The blob {blob.name} changed in the node cache before it was uploaded.",
                fix="Check this node's RAM, and the disk of RAY_CKPT_CACHE_DIR.",
            )
        stored = self._codec.encrypt(chunk.address, payload)
        return (stored[at : at + PIECE] for at in range(0, len(stored), PIECE))

    def _encode(self, blob: Blob, local: list[Chunk], meter: Meter) -> tuple[Blob, list[Chunk]]:
        if blob.kind == "device":
            addresses = [chunk.address for chunk in local]
            self._sources |= {
                it.address: _Source(blob, it.offset, it.size, it.size) for it in local
            }
        else:
            with closing(Extents.of(local, self._folder.open_blob)) as whole:
                largest = _LARGEST_PART_OF_FILE if blob.kind == "files" else CHUNK
                sizes = split_by_content(whole.fds[0], blob.size, largest)
                add = partial(self._add_source, blob, meter)
                addresses = in_parallel(add, whole.split(sizes), STALL_SECONDS)
            split = struct.pack(f"<{len(sizes)}I", *sizes)
            blob = replace(blob, split=split, address=local[0].address)
        overhead = self._codec.overhead
        chunks = in_one_file(
            blob.name, ((it, self._sources[it].payload_size + overhead) for it in addresses)
        )
        return replace(blob, encoded_size=chunks[0].file.size), chunks

    def _add_source(self, blob: Blob, meter: Meter, part: Part) -> bytes:
        """Work out the address of the chunk that a part of a blob becomes, and return it."""
        data = read(part)
        payload = self._codec.compress(data) or data
        address = self._hasher.of_bytes(blob.kind, payload)
        self._sources[address] = _Source(blob, part[1], len(data), len(payload))
        meter.add(len(data))
        return address


def split_by_content(fd: int, size: int, largest: int) -> list[int]:
    """Choose the sizes of a file's chunks, by the checksums of its pages.

    A run of pages that two snapshots have in common is then split at the same pages in both,
    wherever in their files it lies, and so gives equal chunks.
    """
    ends = bulk.checksum_file(fd, 0, size, _PAGE)[::8].translate(_ENDS_CHUNK)
    sizes = []
    first = 0
    while first < len(ends):
        limit = first + largest // _PAGE
        following = ends.find(1, first + _FEWEST_PAGES - 1, limit) + 1 or limit
        sizes.append(min(following * _PAGE, size) - first * _PAGE)
        first = following
    return sizes
