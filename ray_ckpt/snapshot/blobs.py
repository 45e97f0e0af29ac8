"""The interfaces by which criu/ and gpu/ write and read blobs, wherever those are stored."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Protocol, TypeVar

from ray_ckpt.snapshot.chunk_map import Chunk, ChunkFile
from ray_ckpt.snapshot.manifest import Blob

# Memory is split into blobs of this size, so that they can be written and transferred in parallel.
SHARD_SIZE = 256 << 20

File = TypeVar("File")
Part = tuple[int, int, int]  # descriptor, offset and size


class Extents:
    """A blob's bytes, as ranges of open files: each an index into `fds`, an offset and a size."""

    def __init__(self, fds: list[int], ranges: list[tuple[int, int, int]]) -> None:
        self.fds = fds
        self.ranges = ranges

    @staticmethod
    def whole(fd: int, size: int) -> "Extents":
        return Extents([fd], [(0, 0, size)])

    @staticmethod
    def of(chunks: Iterable[Chunk], open_file: Callable[[ChunkFile], int]) -> "Extents":
        return Extents.join(((it.file, it.offset, it.size) for it in chunks), open_file)

    @staticmethod
    def join(parts: Iterable[tuple[File, int, int]], open_file: Callable[[File], int]) -> "Extents":
        """Merge adjacent parts, each a file, an offset and a size, and open each file once."""
        extents = Extents([], [])
        files = dict[File, int]()
        for file, offset, size in parts:
            index = files.setdefault(file, len(files))
            last, start, length = extents.ranges[-1] if extents.ranges else (-1, 0, 0)
            if (last, start + length) == (index, offset):
                extents.ranges[-1] = last, start, length + size
            else:
                extents.ranges.append((index, offset, size))
        try:
            extents.fds.extend(map(open_file, files))
        except BaseException:
            extents.close()
            raise
        return extents

    def split(self, sizes: Iterable[int]) -> Iterator[Part]:
        """Yield the descriptor, offset and size of consecutive chunks that have these sizes."""
        ranges = iter(self.ranges)
        left = 0
        for size in sizes:
            if not left:
                index, offset, left = next(ranges)
            yield self.fds[index], offset, size
            offset += size
            left -= size

    def close(self) -> None:
        while self.fds:
            os.close(self.fds.pop())


class BlobSink(Protocol):
    def create(self, name: str) -> int:
        """A new, empty file, open for reading and writing. The caller closes it."""


class BlobSource(Protocol):
    def fetch(self, blobs: Sequence[Blob]) -> Generator[tuple[Blob, int], None, None]:
        """Yield each blob with a readable descriptor, in the order in which they become local.

        The caller verifies the checksums and closes the descriptor. It should keep few open,
        because a blob that does not fit in the node cache occupies RAM until it is closed.
        Thread-safe.
        """

    def fetch_extents(self, blobs: Sequence[Blob]) -> Generator[tuple[Blob, Extents], None, None]:
        """Like `fetch`, for blobs of GPU memory, whose chunks may be in several files."""


class OpenBlobs:
    """A sink and a source. It keeps what it creates open, to read it even after it is deleted."""

    def __init__(self, sink: BlobSink) -> None:
        self._sink = sink
        self._fds: dict[str, int] = {}
        self._composed: dict[str, list[Part]] = {}

    def create(self, name: str) -> int:
        self._fds[name] = self._sink.create(name)
        return os.dup(self._fds[name])

    def fetch(self, blobs: Sequence[Blob]) -> Generator[tuple[Blob, int], None, None]:
        for blob in blobs:
            yield blob, os.dup(self._fds[blob.name])

    def fetch_extents(self, blobs: Sequence[Blob]) -> Generator[tuple[Blob, Extents], None, None]:
        for blob in blobs:
            parts = self._composed.get(blob.name) or [(self._fds[blob.name], 0, blob.size)]
            yield blob, Extents.join(parts, os.dup)

    def borrow(self, name: str) -> int:
        """The descriptor of a blob that was created here. The caller must not close it."""
        return self._fds[name]

    def compose(self, name: str, parts: list[Part]) -> None:
        """Add a blob that consists of parts of other files. Those must stay open until `close`."""
        self._composed[name] = parts

    def close(self) -> None:
        while self._fds:
            os.close(self._fds.popitem()[1])
