"""Reads and writes ranges of local files, and never returns after only a part of the range."""

import os
from collections.abc import Callable, Iterator

from ray_ckpt.errors import Damaged
from ray_ckpt.snapshot.blobs import Part
from ray_ckpt.snapshot.chunk_map import Chunk, ChunkFile
from ray_ckpt.store.pieces import PIECE

STALL_SECONDS = 60  # How long work on local files may make no progress.


def read(part: Part) -> bytes:
    fd, offset, size = part
    if len(data := os.pread(fd, size, offset)) != size:
        raise Damaged("A file of chunks is shorter than the chunk map says.")
    return data


def read_pieces(open_file: Callable[[ChunkFile], int], chunk: Chunk) -> Iterator[bytes]:
    """Yield a chunk's bytes, a piece at a time.

    The file is reopened for each piece. Otherwise a stuck upload would keep it open, and deleting
    the draft would free no space.
    """
    for at in range(0, chunk.size, PIECE):
        fd = open_file(chunk.file)
        try:
            piece = read((fd, chunk.offset + at, min(PIECE, chunk.size - at)))
        finally:
            os.close(fd)
        yield piece
