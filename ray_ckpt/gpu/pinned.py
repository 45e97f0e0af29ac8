"""Page-locked RAM on a GPU's NUMA node, which the GPU can read and write directly."""

import ctypes as C
import mmap
import os
import threading
from contextlib import suppress

from ray_ckpt.gpu import driver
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
        self._size, self._pinned = -(-size // CHUNK) * CHUNK, False
        self._memory = mmap.mmap(-1, self._size + CHUNK, flags=mmap.MAP_PRIVATE)
        address = C.addressof(C.c_char.from_buffer(self._memory))
        self.address = address + -address % CHUNK
        self._faulting = threading.Thread(target=self._fault, daemon=True)
        self._faulting.start()

    def pin(self) -> None:
        """Register it with the driver. The context must be current."""
        self._faulting.join()
        driver.call("cuMemHostRegister_v2", U64(self.address), U64(self._size), _PORTABLE)
        self._pinned = True

    def run_nearby(self) -> None:
        """Move the calling thread to the GPU's NUMA node."""
        if self._cpus:
            with suppress(OSError):
                os.sched_setaffinity(0, self._cpus)

    def close(self) -> None:
        """Call it once no copy uses the memory. The context must be current."""
        self._faulting.join()
        if self._pinned:
            driver.call("cuMemHostUnregister", U64(self.address))
        self._memory.close()

    def _fault(self) -> None:
        self.run_nearby()  # the first touch decides the NUMA node
        with suppress(OSError):
            self._memory.madvise(libc.MADV_HUGEPAGE)
        C.memset(self.address, 1, self._size)
