"""A context reserves a stack for every thread that the GPU can run: 264 MiB or more on an H100.

The stack contains nothing between kernels, so we give it up while the process is off the GPU.
Otherwise the driver's checkpoint would copy it to RAM and back.
"""

import ctypes as C

from ray_ckpt.gpu.driver import U64, call

_STACK_SIZE = 0  # CU_LIMIT_STACK_SIZE
_MULTIPROCESSORS, _THREADS_EACH = 16, 39  # device attributes


def limit() -> int:
    """The bytes for each thread, in the current context."""
    call("cuCtxGetLimit", C.byref(found := U64()), _STACK_SIZE)
    return found.value


def set_limit(size: int) -> None:
    call("cuCtxSetLimit", _STACK_SIZE, U64(size))


def size(ordinal: int) -> int:
    """The bytes for all threads together, in the current context."""
    call("cuDeviceGetAttribute", C.byref(processors := C.c_int()), _MULTIPROCESSORS, ordinal)
    call("cuDeviceGetAttribute", C.byref(threads := C.c_int()), _THREADS_EACH, ordinal)
    return limit() * processors.value * threads.value
