"""The tiny classes that `doctor` snapshots."""

import ctypes as C
import os
import tempfile

from ray_ckpt.gpu import driver
from ray_ckpt.gpu.driver import U64


class Probe:
    def __init__(self, folder: str) -> None:
        # Large enough to be read from the snapshot in place, as mapped weights are.
        with tempfile.NamedTemporaryFile(dir=folder) as file:
            file.write(os.urandom(2 << 20))
            file.flush()
            self.held = os.open(file.name, os.O_RDONLY)

    def canary(self) -> int:
        return int.from_bytes(os.pread(self.held, 4, 1 << 20))


class GpuProbe(Probe):
    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        driver.uuids()
        self.context, self.address = driver.Context(0), U64()
        self.context.use()
        driver.call("cuMemAlloc_v2", C.byref(self.address), U64(4))
        driver.call("cuMemcpyHtoD_v2", self.address, os.urandom(4), U64(4))

    def canary(self) -> int:
        token = C.c_uint32()
        self.context.use()
        driver.call("cuMemcpyDtoH_v2", C.byref(token), self.address, U64(4))
        return token.value
