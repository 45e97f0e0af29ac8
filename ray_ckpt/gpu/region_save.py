"""Decides which chunks of a region are written to which files, and describes them as blobs."""

import struct
from collections.abc import Iterator
from itertools import accumulate, islice

from ray_ckpt.gpu import layout
from ray_ckpt.gpu.inside import steps
from ray_ckpt.gpu.inside.state import Scan
from ray_ckpt.gpu.unchanged import KnownChunks
from ray_ckpt.snapshot.blobs import SHARD_SIZE, OpenBlobs, Part
from ray_ckpt.snapshot.chunks import CHUNK, FINGERPRINT
from ray_ckpt.snapshot.device import Region
from ray_ckpt.snapshot.manifest import Blob

_FEWEST_FILES = 32  # spread the changed chunks over this many, so that every thread has work


class RegionSave:
    def __init__(
        self,
        pid: int,
        gpu: int,
        found: Scan,
        fingerprints: bytes,
        known: KnownChunks | None,
        numbers: Iterator[int],
    ) -> None:
        self.found = found
        self.gpu = gpu
        self._fingerprints = fingerprints
        self.count = 0  # how many of its allocations, from the first, are off the GPU
        self._numbers = numbers
        self._sums = layout.sums_of_stored(found["sums"], found["stored"])
        count = len(self._sums) // 8
        self._unchanged = known.find(pid, fingerprints, self._sums) if known else [None] * count
        changed = self._unchanged.count(None)
        self._per_file = SHARD_SIZE // CHUNK
        self._is_whole = changed == count
        if not self._is_whole:
            self._per_file = min(max(changed // _FEWEST_FILES, 8), self._per_file)
        self.size = changed * CHUNK
        self.files = self._names(changed, self._per_file)

    def order(self, pack: bool) -> steps.Save:
        unchanged = iter(self._unchanged)
        wanted = bytes(stored and not next(unchanged) for stored in self.found["stored"])
        return {"wanted": wanted, "file_size": self._per_file * CHUNK, "pack": pack}

    @property
    def on_gpu(self) -> int:
        return layout.size_of(self.found["allocations"][self.count :])

    def count_to_keep(self, keep: int) -> int:
        """How many allocations must be off the GPU, so that at most `keep` bytes stay."""
        sizes = [size for _, size in self.found["allocations"]]
        staying = sum(size <= keep for size in accumulate(reversed(sizes)))
        return max(len(sizes) - staying, self.count)

    def describe(
        self, count: int, files: OpenBlobs, sizes: dict[str, list[int]]
    ) -> tuple[Region, list[Blob]]:
        """The first `count` allocations. `sizes` has the stored size of each chunk in each file."""
        allocations = [(address, size) for address, size in self.found["allocations"][:count]]
        stored = self.found["stored"][: layout.size_of(allocations) // CHUNK]
        blobs = self._blobs(stored.count(1), files, sizes)
        region = Region(
            gpu=self.gpu,
            allocations=allocations,
            stored=stored,
            blobs=[blob.name for blob in blobs],
            fingerprints=self._fingerprints[: stored.count(1) * FINGERPRINT],
            stack_size=self.found["stack_size"],
        )
        return region, blobs

    def _blobs(self, chunks: int, files: OpenBlobs, sizes: dict[str, list[int]]) -> list[Blob]:
        if self._is_whole and chunks == len(self._unchanged):
            return [self._blob(name, at, sizes[name]) for at, name in enumerate(self.files)]
        written: Iterator[Part] = (
            (files.borrow(name), end - size, size)
            for name in self.files
            for size, end in zip(sizes[name], accumulate(sizes[name]), strict=True)
        )
        parts = [part or next(written) for part in islice(self._unchanged, chunks)]
        step = SHARD_SIZE // CHUNK
        blobs = []
        for at, name in enumerate(self._names(len(parts), step)):
            files.compose(name, some := parts[at * step : (at + 1) * step])
            blobs.append(self._blob(name, at, [size for _, _, size in some]))
        return blobs

    def _names(self, chunks: int, each: int) -> list[str]:
        return [f"device-{next(self._numbers):05}" for _ in range(0, chunks, each)]

    def _blob(self, name: str, index: int, sizes: list[int]) -> Blob:
        start = index * (SHARD_SIZE // CHUNK) * 8
        packed = struct.pack(f"<{len(sizes)}I", *sizes) if min(sizes) < CHUNK else b""
        sums = self._sums[start : start + 8 * len(sizes)]
        return Blob(name, "device", sum(sizes), CHUNK, sums, packed=packed)
