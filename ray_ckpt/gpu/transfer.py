"""Binds native/transfer, which moves bytes between files and a GPU through pinned memory.

loader/ring.py loads with it, and inside/save.py saves.
"""

import ctypes as C
import errno
import os
from collections.abc import Sequence

from ray_ckpt.errors import Damaged, NoRoom, StoreError
from ray_ckpt.gpu import driver, process
from ray_ckpt.gpu.driver import U64
from ray_ckpt.gpu.layout import Run
from ray_ckpt.native import library_path

library = C.CDLL(library_path("transfer"), use_errno=True)
library.rc_ring_stream.restype = U64
_SHORT = -2


def table(runs: Sequence[Run]) -> tuple[object, object]:
    return (U64 * (2 * len(runs)))(*(word for run in runs for word in run)), U64(len(runs))


def check(status: int) -> None:
    if status > 0:
        name = process.call_for_address("rc_failed_call", library="transfer")
        raise driver.DriverError(process.read_text(name), status)
    if status == _SHORT:
        raise Damaged("A file of GPU memory is shorter than the manifest says.")
    if status:
        code = C.get_errno()
        text = f"Cannot move GPU memory to or from its files: {os.strerror(code)}."
        if code in (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM):
            raise NoRoom(text, fix="Free some space in RAM, the node cache or the store.")
        raise StoreError(text, fix="Check the node cache's file system.")
