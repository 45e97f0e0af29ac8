"""One folder of the node cache, in RAM or on disk: what it holds, and what must go."""

import os
import re
import time
from contextlib import suppress
from functools import cached_property

import msgspec

from ray_ckpt.snapshot.manifest_file import ID, KEY
from ray_ckpt.store import layout, private, room
from ray_ckpt.store.folder import IN_USE, WRITER, Folder, Limbo, is_locked

_RESERVED = "reserved"  # holds the size that an entry will reach
_DISK_MARGIN = 1 << 30
# The folder may hold other things too, even a store. Only what has a name of ours is evicted.
_ENTRY = re.compile(rf"[0-9a-f]{{16}}\.(plain|[0-9a-f]{{16}})\.{KEY.pattern}\.{ID.pattern}")


class _Entry(msgspec.Struct):
    path: str
    reserved: int
    filled: int
    used: float
    in_use: bool


def is_orphan(path: str) -> bool:
    """Whether the entry's writer died before its upload was done. No one else will finish it."""
    marker = os.path.join(path, layout.UPLOADING)
    return os.path.exists(marker) and not is_locked(path, WRITER) and os.path.exists(marker)


def set_reserved(folder: Folder, size: int) -> None:
    private.write_file(_RESERVED, str(size).encode(), folder.fd)


class Tier:
    def __init__(self, root: str, limit: int | None) -> None:
        self.root, self._limit = root, limit
        self.entries = os.path.join(root, "snapshots")
        self.limbo = Limbo(root)

    @cached_property
    def name(self) -> str:
        return "ram" if room.is_ram(self.root) else "disk"

    def is_safe(self) -> bool:
        for path in (self.root, self.entries, self.limbo.path):
            # A link counts as its owner's: they can point it elsewhere at any time.
            with suppress(OSError):
                if os.lstat(path).st_uid not in (0, os.geteuid()):
                    return False
                if not private.is_trusted(os.stat(path)):
                    return False
        return True

    def prepare(self) -> bool:
        """Whether the tier can be written."""
        try:
            private.make_folder(self.entries)
        except OSError:
            return False
        return self.is_safe() and os.access(self.entries, os.W_OK)

    def names(self) -> list[str]:
        return list(filter(_ENTRY.fullmatch, _names(self.entries)))

    def create(self, size: int) -> Folder:
        folder = self.limbo.create()
        try:
            set_reserved(folder, size)
        except OSError:
            folder.close()
            self.limbo.sweep()
            raise
        return folder

    def make_room(self, size: int, *, past_limit: bool = False, spare: float = 0) -> bool:
        """Evict what is not in use, least recently used first, but only if that is enough.

        What was used within the last `spare` seconds stays.
        """
        for name in self.names():
            if is_orphan(path := os.path.join(self.entries, name)):
                self.limbo.take(path)
        self.limbo.sweep()
        paths = [os.path.join(self.entries, name) for name in self.names()]
        paths += [os.path.join(self.limbo.path, name) for name in _names(self.limbo.path)]
        entries = list(filter(None, map(_measure, paths)))
        busy = [e for e in entries if e.in_use or 0 < time.time() - e.used < spare]
        idle = sorted((entry for entry in entries if entry not in busy), key=lambda e: e.used)
        if not self._fits(size, busy, sum(entry.filled for entry in idle), past_limit):
            return False
        # Measure anew each time: evicted RAM may have been charged to another cgroup.
        while not self._fits(size, busy + idle, 0, past_limit):
            if not idle:
                return False
            if not is_locked((oldest := idle.pop(0)).path, IN_USE):
                self.limbo.take(oldest.path)
        return True

    def _fits(self, size: int, entries: list[_Entry], freed: int, past_limit: bool) -> bool:
        filled = sum(entry.filled for entry in entries)
        wanted = size + sum(max(e.reserved - e.filled, 0) for e in entries if e.in_use)
        capacity = room.capacity(self.root)
        limit = capacity // 2 if self._limit is None else self._limit
        free = room.free_space(self.root) + freed - min(capacity // 20, _DISK_MARGIN)
        if self.name == "ram":
            # The process that is restored needs as much again, and so may the next replica.
            headroom = room.ram_headroom() + freed
            free = min(free, headroom // 2)
            limit = min(limit, (headroom + filled) // 3)
        return wanted <= free and (past_limit or filled + wanted <= limit)


def _names(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _measure(path: str) -> _Entry | None:
    try:
        used = os.stat(path).st_mtime
    except OSError:
        return None
    reserved = filled = 0
    with suppress(OSError, ValueError), open(os.path.join(path, _RESERVED), "rb") as file:
        reserved = int(file.read(20))
    for folder, _, names in os.walk(path):
        for name in names:
            with suppress(OSError):
                status = os.lstat(os.path.join(folder, name))
                if name not in (layout.MANIFEST, _RESERVED):
                    filled += min(status.st_blocks * 512, status.st_size)
    return _Entry(path, reserved, filled, used, is_locked(path, IN_USE))
