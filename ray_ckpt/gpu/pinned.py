"""Page-locked RAM on a GPU's NUMA node, which the GPU can read and write directly."""

import mmap
import threading

from ray_ckpt.gpu import driver, process
from ray_ckpt.gpu.driver import U64
from ray_ckpt.node import libc, limits
from ray_ckpt.snapshot.chunks import CHUNK

_PORTABLE = 1


def thread_count(gpus: int = 1) -> int:
    """Threads for each GPU. Four keep a disk busy. An eighth of the cores is left for CRIU."""
    return min(max(limits.cores() * 7 // 8 // gpus, 4), 16)


class Pinned:
    """Make it before the CUDA context, so that a thread can fault its pages in meanwhile."""

    def __init__(self, ordinal: int, size: int, threads: int) -> None:
        near = limits.cpus_near(driver.bus_id(ordinal))
        self._cpus = near if 2 * len(near) >= threads else set()
        self._size = -(-size // CHUNK) * CHUNK
        self._pinned = False
        how = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        self._start = process.call_for_address(
            "mmap", None, U64(self._size + CHUNK), *how, -1, None
        )
        if self._start == -1:
            raise MemoryError
        self.address = self._start + -self._start % CHUNK
        self._faulting = threading.Thread(target=self._fault, daemon=True)
        self._faulting.start()

    def pin(self) -> None:
        """Register it with the driver. The context must be current."""
        self._faulting.join()
        driver.call("cuMemHostRegister_v2", U64(self.address), U64(self._size), _PORTABLE)
        self._pinned = True

    def run_nearby(self) -> None:
        """Move the calling thread to the GPU's NUMA node, if it may run there."""
        if self._cpus:
            mask = sum(1 << cpu for cpu in self._cpus).to_bytes(max(self._cpus) // 8 + 1, "little")
            process.call("sched_setaffinity", 0, U64(len(mask)), mask)

    def close(self) -> None:
        """Call it once no copy uses the memory. The context must be current."""
        self._faulting.join()
        if self._pinned:
            driver.call("cuMemHostUnregister", U64(self.address))
        process.call("munmap", U64(self._start), U64(self._size + CHUNK))

    def _fault(self) -> None:
        self.run_nearby()  # the first touch decides the NUMA node
        process.call("madvise", U64(self.address), U64(self._size), libc.MADV_HUGEPAGE)
        process.call("memset", U64(self.address), 1, U64(self._size))
