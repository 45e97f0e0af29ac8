"""How the process and GPU layers read and write blobs, without knowing where those are kept."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Protocol, TypeVar

from ray_ckpt.snapshot.chunk_map import Chunk, ChunkFile
from ray_ckpt.snapshot.manifest import Blob

# Many files of this size can be written, uploaded and downloaded in parallel.
SHARD_SIZE = 256 << 20

File = TypeVar("File")
Part = tuple[int, int, int]  # descriptor, offset and size


class Extents:
    """A blob's bytes, as ranges of open files. Each range is an index into `fds`, offset, size."""

    def __init__(self, fds: list[int], ranges: list[tuple[int, int, int]]) -> None:
        self.fds, self.ranges = fds, ranges

    @staticmethod
    def whole(fd: int, size: int) -> "Extents":
        return Extents([fd], [(0, 0, size)])

    @staticmethod
    def of(chunks: Iterable[Chunk], open_file: Callable[[ChunkFile], int]) -> "Extents":
        return Extents.join(((it.file, it.offset, it.size) for it in chunks), open_file)

    @staticmethod
    def join(parts: Iterable[tuple[File, int, int]], open_file: Callable[[File], int]) -> "Extents":
        extents, files = Extents([], []), dict[File, int]()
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
        """The descriptor, offset and size of each chunk."""
        ranges, left = iter(self.ranges), 0
        for size in sizes:
            if not left:
                index, offset, left = next(ranges)
            yield self.fds[index], offset, size
            offset, left = offset + size, left - size

    def close(self) -> None:
        while self.fds:
            os.close(self.fds.pop())


class BlobSink(Protocol):
    def create(self, name: str) -> int:
        """A new, empty file, open for reading and writing. The caller closes it."""


class BlobSource(Protocol):
    def fetch(self, blobs: Sequence[Blob]) -> Generator[tuple[Blob, int], None, None]:
        """Yield each blob with a readable descriptor, in the order in which they become local.

        The caller verifies the checksums and closes the descriptor, and should hold few at a time:
        a blob that does not fit in the cache occupies RAM until it is closed. Thread-safe.
        """

    def fetch_extents(self, blobs: Sequence[Blob]) -> Generator[tuple[Blob, Extents], None, None]:
        """The same for GPU memory, whose chunks may lie in several files."""


class OpenBlobs:
    """A sink that keeps its files open, so that they stay readable if the draft is deleted."""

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
        return self._fds[name]

    def compose(self, name: str, parts: list[Part]) -> None:
        """Add a blob that lies in other files, which must stay open for as long as these."""
        self._composed[name] = parts

    def close(self) -> None:
        while self._fds:
            os.close(self._fds.popitem()[1])
