"""How the process and GPU layers read and write blobs, without knowing where those are kept."""

import os
from collections.abc import Generator, Sequence
from typing import Protocol

from ray_ckpt.snapshot.manifest import Blob

# Many files of this size can be written, uploaded and downloaded side by side.
SHARD_SIZE = 256 << 20


class BlobSink(Protocol):
    def create(self, name: str) -> int:
        """A new, empty file, open for reading and writing. The caller closes it."""


class BlobSource(Protocol):
    def fetch(self, blobs: Sequence[Blob]) -> Generator[tuple[Blob, int], None, None]:
        """Each blob with a descriptor to read it from, in any order, as it becomes local.

        The caller checks the chunks and closes the descriptor. It should hold few at a time: a
        blob that the cache has no room for lives in RAM until then. Threads may fetch at once.
        """


class OpenBlobs:
    """A sink that keeps its files open, so that they can be read back whatever becomes of it."""

    def __init__(self, sink: BlobSink) -> None:
        self._sink = sink
        self._fds: dict[str, int] = {}

    def create(self, name: str) -> int:
        self._fds[name] = self._sink.create(name)
        return os.dup(self._fds[name])

    def fetch(self, blobs: Sequence[Blob]) -> Generator[tuple[Blob, int], None, None]:
        for blob in blobs:
            yield blob, os.dup(self._fds[blob.name])

    def close(self) -> None:
        while self._fds:
            os.close(self._fds.popitem()[1])
