"""Packs and unpacks chunks on the GPU, through a staging buffer. Each thread needs its own."""

import ctypes as C
from collections.abc import Sequence

from ray_ckpt.gpu import process
from ray_ckpt.gpu.driver import U64
from ray_ckpt.gpu.kernels.module import Kernel, wait_for
from ray_ckpt.gpu.layout import Run
from ray_ckpt.snapshot.chunks import CHUNK

PACKED_AT_ONCE = 8


class Packer:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._stream = kernel.stream()
        self._event = kernel.event()
        self._staging = kernel.device_memory(PACKED_AT_ONCE * CHUNK)
        self._sizes = kernel.host_memory(4 * PACKED_AT_ONCE)

    def pack(self, address: int, count: int) -> list[Run]:
        """Returns where the bytes to store for each chunk are. They last until the next call."""
        self._kernel.launch(count, address, self._staging, self._sizes, stream=self._stream)
        wait_for(self._stream, self._event)
        sizes = memoryview(process.read(self._sizes, 4 * count)).cast("I")
        return [
            ((address if size == CHUNK else self._staging) + at * CHUNK, size)
            for at, size in enumerate(sizes)
        ]


class Unpacker:
    def __init__(self, kernel: Kernel, most_chunks: int) -> None:
        self._kernel = kernel
        self._stream = kernel.stream()
        self._event = kernel.event()
        self._staging = kernel.device_memory(most_chunks * CHUNK)
        self._jobs = (U64 * (3 * most_chunks)).from_address(kernel.host_memory(24 * most_chunks))
        self._count = 0

    def plan(self, addresses: Sequence[int], sizes: Sequence[int]) -> list[Run]:
        """Where to copy each chunk as it is stored. A plain one goes straight to its address."""
        runs = []
        jobs: list[int] = []
        free = self._staging
        for address, size in zip(addresses, sizes, strict=True):
            runs.append((address if size == CHUNK else free, size))
            if size != CHUNK:
                jobs += free, size, address
                free += size
        self._jobs[: len(jobs)] = [*jobs]
        self._count = len(jobs) // 3
        return runs

    def unpack(self, copies: int) -> None:
        """Wait for the stream `copies`, then unpack on another, so that copies can go on."""
        wait_for(copies, self._event)
        self._kernel.launch(self._count, C.addressof(self._jobs), stream=self._stream)
        wait_for(self._stream, self._event)
