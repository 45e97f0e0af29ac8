"""Checksums and zero detection on the GPU, which reads its memory far faster than the link."""

from collections.abc import Iterable

from ray_ckpt.gpu import process
from ray_ckpt.gpu.driver import call
from ray_ckpt.gpu.kernels.module import Kernel
from ray_ckpt.gpu.layout import Run
from ray_ckpt.snapshot.chunks import CHUNK


class Scanner:
    """Scans up to `size` bytes of the current context's memory at a time."""

    def __init__(self, kernel: Kernel, size: int) -> None:
        self._kernel = kernel
        self._chunks = size // CHUNK
        # The kernel writes straight to host memory, so a full GPU can be scanned.
        self._sums = kernel.host_memory(9 * self._chunks)

    def scan(self, stretches: Iterable[Run]) -> tuple[bytes, bytes]:
        """For each chunk its 64-bit checksum; and for each a 1, or a 0 if it is all zeros."""
        used = self._sums + 8 * self._chunks
        done = 0
        call("cuCtxSynchronize")
        for address, size in stretches:
            self._kernel.launch(size // CHUNK, address, self._sums + 8 * done, used + done)
            done += size // CHUNK
        call("cuCtxSynchronize")
        return process.read(self._sums, 8 * done), process.read(used, done)
