"""The device files that a forked process got from its parent.

They belong to the parent's session with the driver, so the child's checkpoint leaves them open,
and CRIU cannot dump them.
"""

import ctypes as C
import mmap
import os

from ray_ckpt.gpu import driver, process
from ray_ckpt.gpu.inside import device_files

_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC
_NOT_INITIALIZED = 3
_PROT_NONE, _MAP_FIXED = 0, 0x10


def needs_checkpoint() -> bool:
    """Whether this process uses a GPU. If it only inherited the device files, close them."""
    if _forked() and device_files.devices() and _parent_had_cuda():
        close()
    return bool(device_files.devices())


def close() -> bool:
    """Close the inherited device files, and return whether there were any.

    Call it only when this process has no device files of its own. The descriptors and addresses
    stay reserved, so that a later use of them fails and cannot reach something else.
    """
    if not (_forked() and device_files.devices()):
        return False
    with open(os.devnull, "r+b", buffering=0) as null:
        for fd in device_files.descriptors():
            process.call("dup3", process.Descriptor(null.fileno()), fd, os.O_CLOEXEC)
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    for area in device_files.mappings():
        at, size = C.c_void_p(area.start), C.c_size_t(len(area))
        process.call("mmap", at, size, _PROT_NONE, flags, -1, C.c_long(0))
    return True


def _forked() -> bool:
    with open(f"{process.folder()}/stat", "rb") as stat:
        return bool(int(stat.read().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)


def _parent_had_cuda() -> bool:
    """The driver refuses every call in a child that was forked after CUDA had started."""
    try:
        driver.call("cuInit", 0)
    except driver.DriverError as error:
        return error.code == _NOT_INITIALIZED
    return False
