"""One region of a snapshot on its way into the GPU, in the loader process."""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

from ray_ckpt.errors import Damaged, StoreError
from ray_ckpt.gpu import driver, layout
from ray_ckpt.gpu.driver import U64
from ray_ckpt.gpu.layout import CHUNK
from ray_ckpt.gpu.scan import Scanner
from ray_ckpt.gpu.transfer import Lane, Pool, open_direct

_PIECE = 16 << 20  # a lane's share of a blob: small enough that all lanes end together


class Filling:
    """The allocations lie end to end here, whatever their addresses in the engine."""

    def __init__(self, region: dict[str, Any], context: driver.Context, pool: Pool) -> None:
        self.context, self._pool = context, pool
        self.handles: list[int] = []
        self._sizes: list[int] = region["sizes"]
        self._stored: bytes = region["stored"]
        self._sums: dict[str, bytes] = region["sums"]  # by blob, in order
        context.use()
        self._base = self._created = driver.reserve(sum(self._sizes))
        self._whole = [(self._base, sum(self._sizes))]
        shard_size = len(next(iter(self._sums.values()), bytes(8))) // 8 * CHUNK
        shards = layout.cut(layout.runs(self._whole, self._stored), shard_size)
        self.blobs = dict(zip(self._sums, shards, strict=True))
        self._unread = len(self.blobs)
        self._progress = threading.Condition()

    def create(self) -> None:
        """Lanes follow close behind."""
        self.context.use()
        for size in self._sizes:
            self.handles.append(driver.create(self.context.ordinal, self._created, size))
            with self._progress:
                self._created += size
                self._progress.notify_all()

    def prepare(self, kernel: bytes) -> None:
        """Clear the chunks that were not stored, since fresh memory need not be zero."""
        self.context.use()
        self._scanner = Scanner(kernel, self._whole)
        for address, size in layout.runs(self._whole, self._stored, wanted=0):
            driver.call("cuMemsetD32Async", U64(address), 0, U64(size // 4), None)

    def read(self, name: str, fd: int, on_read: Callable[[str], None]) -> None:
        """Share a blob out among the lanes. Takes the descriptor."""
        pieces = list(layout.cut(self.blobs[name], _PIECE))
        direct = open_direct(fd, len(self._sums[name]) // 8 * CHUNK)
        left = set(range(len(pieces)))

        def load(index: int, lane: Lane) -> None:
            runs = pieces[index]
            with self._progress:
                self._progress.wait_for(lambda: self._created >= sum(runs[-1]))
            try:
                lane.load(fd if direct is None else direct, index * _PIECE, runs)
            except StoreError:
                if direct is None:
                    raise
                lane.load(fd, index * _PIECE, runs)  # some file systems refuse only the read
            with self._progress:
                left.remove(index)
                if left:
                    return
                self._unread -= 1
                self._progress.notify_all()
            os.close(fd)
            if direct is not None:
                os.close(direct)
            on_read(name)

        for index in range(len(pieces)):
            self._pool.submit(functools.partial(load, index))

    def wait_until_read(self) -> None:
        with self._progress:
            self._progress.wait_for(lambda: not self._unread)

    def check(self) -> None:
        """Compare what the GPU now holds with the manifest, so the link is checked too."""
        self.context.use()
        sums, used = self._scanner.scan()
        found, at = layout.sums_of_stored(sums, self._stored), 0
        for name, wanted in self._sums.items():
            if found[at : at + len(wanted)] != wanted:
                raise Damaged(f"A chunk of GPU memory in {name} does not match its checksum.")
            at += len(wanted)
        if used != self._stored:
            raise Damaged("GPU memory that the manifest lists as zero is not.")
