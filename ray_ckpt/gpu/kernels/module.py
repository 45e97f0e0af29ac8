"""Compiles, loads and launches a kernel, in the current context. One block takes one chunk."""

import ctypes as C
import os
from contextlib import ExitStack

from ray_ckpt.gpu import process
from ray_ckpt.gpu.driver import U64, call

_THREADS = 512  # as the kernels expect
_INPUT_PTX = 1


def compile_kernel(name: str) -> bytes:
    """The shipped PTX as machine code for this GPU."""
    with open(os.path.join(os.path.dirname(__file__), f"{name}.ptx"), "rb") as file:
        ptx = file.read() + b"\0"
    link, code, size = C.c_void_p(), U64(), U64()
    call("cuLinkCreate_v2", 0, None, None, C.byref(link))
    try:
        call("cuLinkAddData_v2", link, _INPUT_PTX, ptx, U64(len(ptx)), name.encode(), 0, None, None)
        call("cuLinkComplete", link, C.byref(code), C.byref(size))
        return process.read(code.value, size.value)
    finally:
        call("cuLinkDestroy", link)


class Kernel(ExitStack):
    """Closing it frees its code, and all that was made through it."""

    def __init__(self, name: str, code: bytes) -> None:
        super().__init__()
        module = C.c_void_p()
        self._function = C.c_void_p()
        call("cuModuleLoadData", C.byref(module), code)
        self.callback(call, "cuModuleUnload", module)
        call("cuModuleGetFunction", C.byref(self._function), module, f"rc_{name}".encode())

    def host_memory(self, size: int) -> int:
        """Pinned, so that the kernel can use it directly."""
        return self._make("cuMemAllocHost_v2", U64(size), "cuMemFreeHost")

    def device_memory(self, size: int) -> int:
        return self._make("cuMemAlloc_v2", U64(size), "cuMemFree_v2")

    def stream(self) -> int:
        return self._make("cuStreamCreate", 1, "cuStreamDestroy_v2")  # non-blocking

    def event(self) -> int:
        return self._make("cuEventCreate", 3, "cuEventDestroy_v2")  # blocking wait, no timing

    def launch(self, chunks: int, *pointers: int, stream: int = 0) -> None:
        count = len(pointers)

        def arguments_at(address: int) -> bytes:
            """The address of each argument, followed by the arguments."""
            places = range(address + 8 * count, address + 16 * count, 8)
            return bytes((U64 * (2 * count))(*places, *pointers))

        shape = chunks, 1, 1, _THREADS, 1, 1
        with process.copied(16 * count, arguments_at) as arguments:
            call("cuLaunchKernel", self._function, *shape, 0, U64(stream), U64(arguments), None)

    def _make(self, create: str, argument: object, destroy: str) -> int:
        call(create, C.byref(made := U64()), argument)
        self.callback(call, destroy, made)
        return made.value


def wait_for(stream: int, event: int) -> None:
    """Wait until the work that is now in the stream is done."""
    call("cuEventRecord", U64(event), U64(stream))
    call("cuEventSynchronize", U64(event))
