"""Uses fanotify to list every file that the engine opens, by any program or system call.

The marks are on the mounts of the sandbox's own mount namespace, so other processes on the host are
not reported.
"""

import os
import re
import select
import stat
import struct
import threading
import time
from collections.abc import Collection
from contextlib import suppress

from ray_ckpt.node import kernel
from ray_ckpt.sandbox.supervisor import linux

# One process's use of one file, with the fields of inputs.witness.Opened.
Opened = tuple[str, bool, bool, int, int, int, int, int, int, int]

_ACCESS, _MODIFY, _CLOSE_WRITE, _OPEN, _OVERFLOW, _FOLDERS = 1, 2, 8, 0x20, 0x4000, 0x40000000
_EVENT = struct.Struct("IBBHQii")  # fanotify_event_metadata: the last three are mask, fd and pid
_NOT_FILES = re.compile(r"/(proc|sys|dev(?!/shm/))(/|$)")
_MARK_SECONDS = 5  # the time allowed for marking, since a dead network mount may never answer
_BATCH_SECONDS = 0.02  # between reads; the kernel merges a file's events while they wait


class Opens:
    """Records opened files from its creation until `stop`."""

    def __init__(self, others: Collection[int]) -> None:
        """`others` are the processes in the sandbox that are not the engine's."""
        self._others = {0, os.getpid(), *others}
        self._seen: dict[tuple[int, int, int], Opened] = {}
        self._problem: str | None = None
        self._marked = threading.Event()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()
        if not self._marked.wait(_MARK_SECONDS):
            self._problem = "a mounted file system does not answer"

    def stop(self) -> list[Opened] | str:
        """Stop watching. Returns the opened files, or the reason that they are not known."""
        self._stopped.set()
        if not self._problem:
            self._thread.join()
        return self._problem or list(self._seen.values())

    def _watch(self) -> None:
        try:
            with open(linux.fanotify_group(), "rb", buffering=0) as group:
                _mark_mounts(group.fileno())
                self._marked.set()
                while not self._stopped.wait(_BATCH_SECONDS):
                    self._drain(group.fileno())
                linux.fanotify_unmark_all(group.fileno())
                self._drain(group.fileno())
        except OSError as error:
            self._problem = f"the kernel cannot report opened files ({error.strerror})"
        finally:
            self._marked.set()

    def _drain(self, group: int) -> None:
        waiting = select.poll()
        waiting.register(group, select.POLLIN)
        while waiting.poll(0):
            # The kernel opens each file for us, which fails if it is gone from a network mount.
            with suppress(FileNotFoundError, PermissionError):
                for *_, mask, fd, pid in _EVENT.iter_unpack(os.read(group, 256 * _EVENT.size)):
                    if mask & _OVERFLOW:
                        raise OSError(0, "its queue overflowed")
                    try:
                        if pid not in self._others:
                            self._note(mask, fd, pid)
                    finally:
                        os.close(fd)

    def _note(self, mask: int, fd: int, pid: int) -> None:
        info = os.fstat(fd)
        is_folder = stat.S_ISDIR(info.st_mode)
        if not (mask & _ACCESS if is_folder else stat.S_ISREG(info.st_mode)):
            return  # a folder counts only when it is listed, not when it is opened
        was_read = bool(mask & _ACCESS)
        was_written = bool(mask & _MODIFY or (mask & _CLOSE_WRITE and not info.st_size))
        key = info.st_dev, info.st_ino, pid
        if earlier := self._seen.get(key):
            was_read |= earlier[1]
            if not (was_written or earlier[2]):  # keep the file's state at the first read
                self._seen[key] = earlier[0], was_read, False, *earlier[3:]
                return
            was_written = True
        state = info.st_mode, info.st_ino, info.st_size, info.st_ctime_ns, info.st_dev
        path = os.readlink(f"/proc/self/fd/{fd}")
        self._seen[key] = path, was_read, was_written, *state, time.time_ns(), pid


def _mark_mounts(group: int) -> None:
    for point in sorted({mount.path for mount in kernel.mounts() if mount.kind != "autofs"}):
        if not _NOT_FILES.match(point):
            with suppress(FileNotFoundError, PermissionError):  # hidden, or not ours to read
                mask = _ACCESS | _MODIFY | _CLOSE_WRITE | _OPEN | _FOLDERS
                linux.fanotify_mark_mount(group, os.fsencode(point), mask)
