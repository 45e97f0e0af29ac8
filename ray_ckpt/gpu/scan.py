"""Checksums and zero detection on the GPU, which reads its memory far faster than the link."""

import ctypes as C
import os
from collections.abc import Iterable
from contextlib import ExitStack

from ray_ckpt.gpu.driver import U64, call
from ray_ckpt.gpu.layout import CHUNK, Run

_THREADS = 512  # as in scan.cu
_INPUT_PTX = 1


def compile_kernel() -> bytes:
    """The shipped PTX as machine code for the current context's GPU."""
    with open(os.path.join(os.path.dirname(__file__), "scan.ptx"), "rb") as file:
        ptx = file.read() + b"\0"
    link, code, size = C.c_void_p(), C.c_void_p(), U64()
    call("cuLinkCreate_v2", 0, None, None, C.byref(link))
    try:
        call("cuLinkAddData_v2", link, _INPUT_PTX, ptx, U64(len(ptx)), b"scan.ptx", 0, None, None)
        call("cuLinkComplete", link, C.byref(code), C.byref(size))
        return C.string_at(code, size.value)
    finally:
        call("cuLinkDestroy", link)


class Scanner:
    """Scans up to `size` bytes of the current context's memory at a time."""

    def __init__(self, kernel: bytes, size: int) -> None:
        self._chunks = size // CHUNK
        module, self._function, self._results = C.c_void_p(), C.c_void_p(), C.c_void_p()
        with ExitStack() as undo:
            call("cuModuleLoadData", C.byref(module), kernel)
            undo.callback(call, "cuModuleUnload", module)
            call("cuModuleGetFunction", C.byref(self._function), module, b"rc_scan")
            # The kernel writes straight to pinned host memory, so a full GPU can be scanned.
            call("cuMemAllocHost_v2", C.byref(self._results), U64(9 * self._chunks))
            undo.callback(call, "cuMemFreeHost", self._results)
            self.close = undo.pop_all().close

    def scan(self, stretches: Iterable[Run]) -> tuple[bytes, bytes]:
        """For each chunk its 64-bit checksum; and for each a 1, or a 0 if it is all zeros."""
        sums = self._results.value or 0
        used, done = sums + 8 * self._chunks, 0
        call("cuCtxSynchronize")
        for address, size in stretches:
            values = (U64 * 3)(address, sums + 8 * done, used + done)
            pointers = (C.c_void_p * 3)(*(C.addressof(values) + 8 * i for i in range(3)))
            grid, block = (size // CHUNK, 1, 1), (_THREADS, 1, 1)
            call("cuLaunchKernel", self._function, *grid, *block, 0, None, pointers, None)
            done += size // CHUNK
        call("cuCtxSynchronize")
        return C.string_at(sums, 8 * done), C.string_at(used, done)
