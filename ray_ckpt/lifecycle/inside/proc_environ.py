"""Gives a restored copy's /proc/PID/environ the variables of the new launch.

That file shows the memory in which the kernel put the variables when the program started, and
setting a variable does not change it. Nor can we overwrite that memory: libraries keep pointers
into it, and new values may not fit. So the kernel is told to show other memory instead.
"""

import ctypes
import os
from collections.abc import Mapping

from ray_ckpt.native import library_path

_ENV_START = 50  # the numbers of two fields of /proc/self/stat, as in proc(5)
_ENV_END = 51

_shown: list[object] = []  # keeps the memory that the file shows from being freed


def update(changes: Mapping[str, tuple[str | None, str | None]]) -> None:
    """`changes` has each variable's value at capture and its value in this launch."""
    stat = _read_stat()
    before = ctypes.string_at(stat[_ENV_START], stat[_ENV_END] - stat[_ENV_START])
    after = _changed(before, changes)
    if after == before:
        return
    _shown.append(block := ctypes.create_string_buffer(after))
    numbers = (ctypes.c_uint64 * len(stat))(*stat)
    # PyDLL keeps the GIL, because the call fails if another thread shrinks the heap during it.
    library = ctypes.PyDLL(None)
    if not hasattr(library, "ray_ckpt_set_proc_environ"):  # it was started without our LD_PRELOAD
        library = ctypes.PyDLL(library_path("trace"))
    if error := library.ray_ckpt_set_proc_environ(block, ctypes.c_size_t(len(after)), numbers):
        raise OSError(error, f"cannot update /proc/self/environ: {os.strerror(error)}")


def _read_stat() -> list[int]:
    """The fields of /proc/self/stat, indexed as in proc(5). The first three are left as 0."""
    with open("/proc/self/stat", "rb") as file:
        _state, *numbers = file.read().rpartition(b")")[2].split()
    return [0, 0, 0, 0, *map(int, numbers)]


def _changed(block: bytes, changes: Mapping[str, tuple[str | None, str | None]]) -> bytes:
    parts = (entry.partition(b"=") for entry in block.split(b"\0") if entry)
    values = {name: value for name, _, value in parts}
    if not any(values.values()):
        return block  # setproctitle has erased the variables, as it does in a cold start
    for name, (old, new) in changes.items():
        key = os.fsencode(name)
        if values.get(key) != (None if old is None else os.fsencode(old)):
            continue  # the parent process set this one itself
        if new is None:
            del values[key]
        else:
            values[key] = os.fsencode(new)
    return b"".join(b"%s=%s\0" % item for item in values.items())
