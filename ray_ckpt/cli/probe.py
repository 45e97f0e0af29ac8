"""The tiny classes that `doctor` snapshots."""

import ctypes as C
import os
import tempfile

from ray_ckpt.gpu import driver
from ray_ckpt.gpu.driver import U64


class Probe:
    def __init__(self, folder: str) -> None:
        # The snapshot must contain this deleted file. It is so large that a restored engine reads
        # it from the snapshot in place, as it would read mapped weights.
        with tempfile.NamedTemporaryFile(dir=folder) as file:
            file.write(os.urandom(2 << 20))
            file.flush()
            self.fd = os.open(file.name, os.O_RDONLY)

    def canary(self) -> int:
        return int.from_bytes(os.pread(self.fd, 4, 1 << 20))


class GpuProbe(Probe):
    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        driver.uuids()
        self.context = driver.Context(0)
        self.address = U64()
        self.context.use()
        driver.call("cuMemAlloc_v2", C.byref(self.address), U64(4))
        driver.call("cuMemcpyHtoD_v2", self.address, os.urandom(4), U64(4))

    def canary(self) -> int:
        token = C.c_uint32()
        self.context.use()
        driver.call("cuMemcpyDtoH_v2", C.byref(token), self.address, U64(4))
        return token.value
