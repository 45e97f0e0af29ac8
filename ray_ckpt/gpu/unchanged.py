"""Finds the chunks of GPU memory that are in files already, so that a sleep skips them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress

from ray_ckpt.node import disk, limits
from ray_ckpt.snapshot.blobs import BlobSource, Part
from ray_ckpt.snapshot.chunks import FINGERPRINT
from ray_ckpt.snapshot.device import Device
from ray_ckpt.snapshot.manifest import Blob


class KnownChunks:
    """The GPU memory of an engine's snapshot, or of one of its earlier sleeps.

    It keeps the files open, so they stay readable if the cache or gc deletes them.
    """

    def __init__(
        self, device: Device, blobs: Sequence[Blob], source: BlobSource, size_in_ram: int = 0
    ) -> None:
        self.size_in_ram = size_in_ram  # of the files, if they are a sleep's and not a snapshot's
        # By process, since each process computes its fingerprints with a secret of its own.
        self._parts: dict[int, dict[bytes, Part]] = {}
        self._fds: dict[tuple[int, int], int] = {}  # by device and inode
        by_name = {blob.name: blob for blob in blobs}
        limits.allow_files(4 * len(blobs) + 1024)
        with ExitStack() as undo:
            undo.callback(self.close)
            for process in device.processes:
                known = self._parts[process.pid] = {}
                for region in (region for region in process.regions if region.fingerprints):
                    ours = [by_name[name] for name in region.blobs]
                    names = _names(region.fingerprints, b"".join(blob.checksums for blob in ours))
                    known.update(zip(names, self._open(ours, source), strict=True))
            undo.pop_all()

    def find(self, pid: int, fingerprints: bytes, sums: bytes) -> list[Part | None]:
        """For each chunk, where the files have the same content, or None."""
        return list(map(self._parts.get(pid, {}).get, _names(fingerprints, sums)))

    def read_ahead(self) -> None:
        """Bring files on a disk into the page cache, which all engines share."""
        with suppress(OSError):  # the files may be closed meanwhile
            for fd in list(self._fds.values()):
                disk.read_ahead(fd, 0, os.fstat(fd).st_size)

    def close(self) -> None:
        while self._fds:
            os.close(self._fds.popitem()[1])

    def _open(self, blobs: list[Blob], source: BlobSource) -> list[Part]:
        parts: dict[str, list[Part]] = {}
        with closing(source.fetch_extents(blobs)) as arriving:
            for blob, extents in arriving:
                with closing(extents):
                    kept = {fd: self._keep(fd) for fd in extents.fds}
                    found = extents.split(blob.stored_sizes())
                    parts[blob.name] = [(kept[fd], offset, size) for fd, offset, size in found]
        return [part for blob in blobs for part in parts[blob.name]]

    def _keep(self, fd: int) -> int:
        status = os.fstat(fd)
        if (inode := (status.st_dev, status.st_ino)) not in self._fds:
            self._fds[inode] = os.dup(fd)
        return self._fds[inode]


def _names(fingerprints: bytes, sums: bytes) -> Iterator[bytes]:
    for at in range(len(sums) // 8):
        yield fingerprints[at * FINGERPRINT : (at + 1) * FINGERPRINT] + sums[at * 8 : (at + 1) * 8]
