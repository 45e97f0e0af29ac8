"""One region of a snapshot on its way into the GPU, in the loader process."""

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ray_ckpt.errors import Damaged
from ray_ckpt.gpu import driver, layout
from ray_ckpt.gpu.driver import U64
from ray_ckpt.gpu.layout import CHUNK
from ray_ckpt.gpu.scan import Scanner
from ray_ckpt.gpu.transfer import Ring, Source

_PIECE = 64 << 20  # about a millisecond on the link, which is how soon a pause takes hold


class Filling:
    """The allocations lie end to end here, whatever their addresses in the engine."""

    def __init__(self, region: dict[str, Any], context: driver.Context, ring: Ring) -> None:
        self.context, self._ring = context, ring
        self._handles: list[int] = []
        self._sizes: list[int] = region["sizes"]
        self._stored: bytes = region["stored"]
        self._sums: dict[str, bytes] = region["sums"]  # by blob, in order
        context.use()
        self._base = self._created = driver.reserve(sum(self._sizes))
        self._whole = [(self._base, sum(self._sizes))]
        shard_size = len(next(iter(self._sums.values()), bytes(8))) // 8 * CHUNK
        shards = layout.cut(layout.runs(self._whole, self._stored), shard_size)
        self.blobs = dict(zip(self._sums, shards, strict=True))
        self._read: list[str] = []  # their copies are under way, or done
        self._checked = 0
        self._progress = threading.Condition()

    def create(self) -> None:
        """The ring follows close behind."""
        self.context.use()
        for size in self._sizes:
            self._handles.append(driver.create(self.context.ordinal, self._created, size))
            with self._progress:
                self._created += size
                self._progress.notify_all()

    def handles(self, count: int) -> Iterator[list[int]]:
        """The allocations in order, so many at a time, as they are created."""
        for at in range(0, len(self._sizes), count):
            end = min(at + count, len(self._sizes))
            with self._progress:
                while len(self._handles) < end:
                    self._progress.wait()
            yield self._handles[at:end]

    def prepare(self, kernel: bytes) -> None:
        """Clear the chunks that were not stored, since fresh memory need not be zero."""
        self.context.use()
        self._scanner = Scanner(kernel, sum(self._sizes))
        for address, size in layout.runs(self._whole, self._stored, wanted=0):
            driver.call("cuMemsetD32Async", U64(address), 0, U64(size // 4), None)

    def read(
        self, name: str, fd: int, going: threading.Event, on_read: Callable[[str], None]
    ) -> None:
        """Queue a blob, whose pieces wait unless `going`. Takes the descriptor."""
        pieces = list(layout.cut(self.blobs[name], _PIECE))
        source = Source(fd, len(self._sums[name]) // 8 * CHUNK)
        left = set(range(len(pieces)))

        def load(index: int) -> None:
            runs = pieces[index]
            with self._progress:
                self._progress.wait_for(lambda: self._created >= sum(runs[-1]))
            going.wait()
            self._ring.load(source, index * _PIECE, runs)
            with self._progress:
                left.remove(index)
                if left:
                    return
                self._read.append(name)
                self._progress.notify_all()
            source.close()
            on_read(name)

        for index in range(len(pieces)):
            self._ring.submit(functools.partial(load, index))

    def wait_until_read(self, share: float = 1) -> None:
        with self._progress:
            self._progress.wait_for(lambda: len(self._read) >= int(share * len(self.blobs)))

    def check_blobs(self) -> None:
        """Compare what has arrived with the manifest. That is on the GPU, so after the link."""
        self.context.use()
        names = self._read[self._checked :]
        self._checked += len(names)
        stretches = layout.joined(run for name in sorted(names) for run in self.blobs[name])
        found, at = self._scanner.scan(stretches)[0], 0
        for name in sorted(names):
            if not found.startswith(self._sums[name], at):
                raise Damaged(f"A chunk of GPU memory in {name} does not match its checksum.")
            at += len(self._sums[name])
