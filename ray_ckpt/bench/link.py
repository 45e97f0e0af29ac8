"""Measures the PCIe link: the rate of plain copies between pinned RAM and the first GPU."""

import ctypes as C
import subprocess
import time

from ray_ckpt.errors import Unsupported
from ray_ckpt.gpu import driver
from ray_ckpt.gpu.driver import U64
from ray_ckpt.rpc import helper_process

_SIZE = 256 << 20
_SECONDS = 0.15


def rates() -> tuple[float, float]:
    """Bytes a second to the GPU and from it. A child measures them, so no context stays here."""
    done = subprocess.run(
        helper_process.command(__name__), capture_output=True, text=True, timeout=120
    )
    if done.returncode:
        raise Unsupported(f"Cannot measure the GPU's link: {done.stderr.strip()[-300:]}")
    up, down = map(float, done.stdout.split())
    return up, down


def main() -> None:
    driver.uuids()
    host, device = U64(), U64()
    with driver.Context(0):
        driver.call("cuMemAllocHost_v2", C.byref(host), U64(_SIZE))
        driver.call("cuMemAlloc_v2", C.byref(device), U64(_SIZE))
        for copy in (
            ("cuMemcpyHtoDAsync_v2", device, host),
            ("cuMemcpyDtoHAsync_v2", host, device),
        ):
            print(max(_rate(*copy) for _ in range(3)))


def _rate(name: str, to: U64, source: U64) -> float:
    began, copied = time.perf_counter(), 0
    while time.perf_counter() - began < _SECONDS:
        for _ in range(2):
            driver.call(name, to, source, U64(_SIZE), None)
        driver.call("cuStreamSynchronize", None)
        copied += 2 * _SIZE
    return copied / (time.perf_counter() - began)
