"""Allocates, fills and checks one region of a snapshot."""

import functools
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import accumulate

from ray_ckpt.errors import Damaged
from ray_ckpt.gpu import driver, layout
from ray_ckpt.gpu.kernels.module import Kernel
from ray_ckpt.gpu.kernels.packing import Unpacker
from ray_ckpt.gpu.kernels.scan import Scanner
from ray_ckpt.gpu.loader.protocol import RegionPlan
from ray_ckpt.gpu.loader.ring import FEEDERS, Ring, Sources
from ray_ckpt.snapshot.chunks import CHUNK

_PIECE = 64 << 20  # about a millisecond on the link, which is how soon a pause takes effect


class RegionLoad:
    """In the loader, the allocations are mapped end to end, whatever their engine addresses."""

    def __init__(self, region: RegionPlan, context: driver.Context, ring: Ring) -> None:
        self.context = context
        self._ring = ring
        self._handles: list[int] = []
        self._sizes: list[int] = region["sizes"]
        self._stored: bytes = region["stored"]
        self._sums: dict[str, bytes] = region["sums"]  # by blob, in order
        self._packed: dict[str, bytes] = region["packed"]
        self._unpackers: queue.SimpleQueue[Unpacker] = queue.SimpleQueue()
        self._kernels = ExitStack()
        context.use()
        self._base = self._created = driver.reserve(sum(self._sizes))
        self._whole = [(self._base, sum(self._sizes))]
        shard_size = len(next(iter(self._sums.values()), bytes(8))) // 8 * CHUNK
        shards = layout.cut(layout.runs(self._whole, self._stored), shard_size)
        self.blobs = dict(zip(self._sums, shards, strict=True))
        self._read: list[str] = []  # blobs whose copies to the GPU are under way, or done
        self._checked = 0
        self._progress = threading.Condition()

    def create(self, kernels: dict[str, bytes]) -> None:
        """Allocate the memory. Copies into each allocation begin as soon as it exists."""
        self.context.use()
        if self._packed:
            kernel = self._kernels.enter_context(Kernel("unpack", kernels["unpack"]))
            most = min(_PIECE // CHUNK, len(self._stored))
            for _ in range(min(FEEDERS, -(-self._stored.count(1) // most))):
                self._unpackers.put(Unpacker(kernel, most))
        for size in self._sizes:
            self._handles.append(driver.create(self.context.ordinal, self._created, size))
            with self._progress:
                self._created += size
                self._progress.notify_all()

    def handles(self, count: int) -> Iterator[list[int]]:
        """Yield the allocations' handles in order, `count` at a time, as they are created."""
        for at in range(0, len(self._sizes), count):
            end = min(at + count, len(self._sizes))
            with self._progress:
                while len(self._handles) < end:
                    self._progress.wait()
            yield self._handles[at:end]

    def prepare(self, kernels: dict[str, bytes]) -> None:
        """Clear the chunks that were not stored, since fresh memory need not be zero."""
        self.context.use()
        kernel = self._kernels.enter_context(Kernel("scan", kernels["scan"]))
        self._scanner = Scanner(kernel, sum(self._sizes))
        for address, size in layout.runs(self._whole, self._stored, wanted=0):
            driver.clear(address, size)

    def read(
        self, name: str, sources: Sources, unpaused: threading.Event, on_read: Callable[[], None]
    ) -> None:
        """Queue a blob's pieces. Each waits until `unpaused` is set. The last closes `sources`."""
        pieces = list(layout.cut(self.blobs[name], _PIECE))
        sizes = memoryview(self._packed.get(name, b"")).cast("I")
        step = _PIECE // CHUNK
        stored = [sizes[at * step : (at + 1) * step].tolist() for at in range(len(pieces))]
        lengths = [
            sum(some) or layout.size_of(runs) for some, runs in zip(stored, pieces, strict=True)
        ]
        if layout.size_of(sources.runs) != sum(lengths):
            raise Damaged(f"The chunk map and the manifest disagree on the size of {name}.")
        parts = list(layout.cut_by(sources.runs, lengths))
        left = set(range(len(pieces)))

        def load(index: int) -> None:
            runs = pieces[index]
            with self._progress:
                self._progress.wait_for(lambda: self._created >= sum(runs[-1]))
            unpaused.wait()
            if lengths[index] < layout.size_of(runs):
                self._load_packed(sources, parts[index], runs, stored[index])
            else:
                self._ring.load(sources, parts[index], runs)
            with self._progress:
                left.remove(index)
                if left:
                    return
                self._read.append(name)
                self._progress.notify_all()
            sources.close()
            on_read()

        for index in range(len(pieces)):
            self._ring.submit(functools.partial(load, index))

    def _load_packed(
        self, sources: Sources, parts: list[layout.Run], runs: list[layout.Run], sizes: list[int]
    ) -> None:
        addresses = [at for start, size in runs for at in range(start, start + size, CHUNK)]
        self.context.use()
        unpacker = self._unpackers.get()
        self._ring.load(sources, parts, layout.joined(unpacker.plan(addresses, sizes)))
        unpacker.unpack(self._ring.stream)
        self._unpackers.put(unpacker)

    def free(self) -> None:
        self.context.use()
        self._kernels.close()
        addresses = accumulate(self._sizes, initial=self._base)
        for handle, address, size in zip(self._handles, addresses, self._sizes, strict=False):
            driver.destroy(handle, address, size)
        driver.unreserve(self._base, sum(self._sizes))

    def wait_until_read(self, share: float = 1) -> None:
        with self._progress:
            self._progress.wait_for(lambda: len(self._read) >= int(share * len(self.blobs)))

    def check_blobs(self) -> None:
        """Check the blobs that have arrived. It runs on the GPU, so it covers PCIe too."""
        self.context.use()
        names = self._read[self._checked :]
        self._checked += len(names)
        stretches = layout.joined(run for name in sorted(names) for run in self.blobs[name])
        found = self._scanner.scan(stretches)[0]
        at = 0
        for name in sorted(names):
            if not found.startswith(self._sums[name], at):
                raise Damaged(f"A chunk of GPU memory in {name} does not match its checksum.")
            at += len(self._sums[name])
