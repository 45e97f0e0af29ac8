"""The tiny classes that `doctor` snapshots."""

import ctypes as C
import os

from ray_ckpt.gpu import driver
from ray_ckpt.gpu.driver import U64


class Probe:
    def __init__(self) -> None:
        self.token = int.from_bytes(os.urandom(4))

    def canary(self) -> int:
        return self.token


class GpuProbe:
    """Keeps its token on the GPU alone."""

    def __init__(self) -> None:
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
