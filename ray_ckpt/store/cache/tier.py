"""One folder of the node cache, in RAM or on disk, with its size limit and eviction."""

import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property

import msgspec

from ray_ckpt import settings
from ray_ckpt.node import disk, memory, private
from ray_ckpt.snapshot.manifest_file import ID, KEY
from ray_ckpt.store import layout
from ray_ckpt.store.folder import IN_USE, WRITER, Folder, TempArea, is_locked

_RESERVED = "reserved"  # A file with the size that the entry will reach.
# Files that describe an entry. Only its data counts towards its size. HEAD_REQUEST is a saved HTTP
# request, which asks the store whether it still has the snapshot.
_METADATA_FILES = (layout.MANIFEST, layout.CHUNK_MAP, layout.HEAD_REQUEST, _RESERVED)
_DISK_MARGIN = 1 << 30
# The folder may contain other files, even a store. Only names of this form are evicted.
_ENTRY = re.compile(rf"[0-9a-f]{{16}}\.(plain|[0-9a-f]{{16}})\.{KEY.pattern}\.{ID.pattern}")


class Usage(msgspec.Struct):
    """The space that one cache entry takes."""

    path: str
    reserved: int
    files: dict[int, int]  # The bytes written to each file, by inode, since entries share files.
    last_used: float
    in_use: bool


def written(entries: Iterable[Usage]) -> int:
    """Count the bytes that these entries take together, with each shared file counted once."""
    return sum({inode: size for entry in entries for inode, size in entry.files.items()}.values())


def configured_tiers(folder: str) -> list["Tier"]:
    """Return the cache's tiers in the order in which they are tried: RAM, then disk."""
    tiers = [Tier(folder, settings.cache_size())]
    ram_folder = settings.ram_cache_dir()
    ram_size = settings.ram_cache_size()
    if ram_folder is not None and ram_folder != folder and ram_size != 0:
        tiers.insert(0, Tier(ram_folder, ram_size))
    return tiers


def is_orphan(path: str) -> bool:
    """Whether the process that captured this entry died before it finished the upload."""
    marker = os.path.join(path, layout.UPLOADING)
    # Look for the marker twice, since an upload may finish and drop its lock in between.
    return os.path.exists(marker) and not is_locked(path, WRITER) and os.path.exists(marker)


def set_reserved(folder: Folder, size: int) -> None:
    private.write_file(_RESERVED, str(size).encode(), folder.fd)


class Tier:
    def __init__(self, root: str, limit: int | None) -> None:
        self.root = root
        self._limit = limit
        self.entries = os.path.join(root, "snapshots")
        self.temp = TempArea(root)

    @cached_property
    def name(self) -> str:
        return "ram" if disk.is_ram(self.root) else "disk"

    def is_safe(self) -> bool:
        """Whether no other user can write the tier's folders."""
        private.learn_owner(self.root)  # on NFS, our own files may have another user id
        for path in (self.root, self.entries, self.temp.path):
            # A symlink must be ours too, since its owner could point it elsewhere at any time.
            with suppress(OSError):
                if not private.is_ours(os.lstat(path)):
                    return False
                if not private.is_trusted(os.stat(path)):
                    return False
        return True

    def prepare(self) -> bool:
        """Create the tier's folder, and return whether it is safe and writable."""
        try:
            private.make_folder(self.entries)
        except OSError:
            return False
        return self.is_safe() and os.access(self.entries, os.W_OK)

    def paths(self, prefix: str = "") -> list[str]:
        """List the entries whose names start with `prefix`."""
        start = os.path.join(self.entries, prefix)
        found = (path for path in disk.paths_in(self.entries) if path.startswith(start))
        return [path for path in found if _ENTRY.fullmatch(os.path.basename(path))]

    def usage(self) -> list[Usage]:
        return list(filter(None, map(_measure, self.paths())))

    def delete_sharers(self, path: str) -> None:
        """Delete the entries that have a file in common with this one."""
        if ours := _measure(path):
            for entry in self.usage():
                if not entry.files.keys().isdisjoint(ours.files):
                    self.temp.delete_when_unused(entry.path)

    def create(self, size: int) -> Folder:
        folder = self.temp.create()
        try:
            set_reserved(folder, size)
        except OSError:
            folder.close()
            self.temp.sweep()
            raise
        return folder

    def evict_to_fit(self, size: int, *, ignore_limit: bool = False, min_idle: float = 0) -> bool:
        """Evict unused entries, least recently used first, until `size` more bytes fit.

        Returns whether they fit. Entries that were used in the last `min_idle` seconds stay. If
        evicting all the others would not be enough, nothing is evicted.

        The bytes that entries in use have reserved but not yet written must fit too. So a `size` of
        0 makes room for just those.
        """
        for path in filter(is_orphan, self.paths()):
            self.temp.delete_when_unused(path)
        self.temp.sweep()
        entries = [*self.usage(), *filter(None, map(_measure, disk.paths_in(self.temp.path)))]
        busy = [e for e in entries if e.in_use or 0 < time.time() - e.last_used < min_idle]
        idle = sorted((entry for entry in entries if entry not in busy), key=lambda e: e.last_used)
        if not self._fits(size, busy, written(entries) - written(busy), ignore_limit):
            return False
        # Measure again after each eviction. The freed RAM may have been charged to another cgroup,
        # and then it does not help this process.
        while not self._fits(size, busy + idle, 0, ignore_limit):
            if not idle:
                return False
            if not is_locked((oldest := idle.pop(0)).path, IN_USE):
                self.temp.delete_when_unused(oldest.path)
        return True

    def _fits(self, size: int, entries: list[Usage], freed: int, ignore_limit: bool) -> bool:
        """Whether `size` more bytes would fit beside `entries`, once `freed` bytes are gone."""
        taken = written(entries)
        wanted = size + sum(max(e.reserved - written([e]), 0) for e in entries if e.in_use)
        capacity = disk.capacity(self.root)
        limit = capacity // 2 if self._limit is None else self._limit
        free = disk.free_space(self.root) + freed - min(capacity // 20, _DISK_MARGIN)
        if self.name == "ram":
            # A restored replica may need as much RAM as its snapshot. So new data takes at most
            # half of the free RAM, which leaves room to restore it. The whole cache takes at most a
            # third of what would be free without it, which leaves room for a second replica.
            headroom = memory.ram_headroom() + freed
            free = min(free, headroom // 2)
            limit = min(limit, (headroom + taken) // 3)
        return wanted <= free and (ignore_limit or taken + wanted <= limit)


def _measure(path: str) -> Usage | None:
    try:
        last_used = os.stat(path).st_mtime
    except OSError:
        return None
    reserved = 0
    files = {}
    with suppress(OSError, ValueError), open(os.path.join(path, _RESERVED), "rb") as file:
        reserved = int(file.read(20))
    for folder, _, names in os.walk(path):
        for name in names:
            with suppress(OSError):
                status = os.lstat(os.path.join(folder, name))
                if name not in _METADATA_FILES:
                    files[status.st_ino] = min(status.st_blocks * 512, status.st_size)
    return Usage(path, reserved, files, last_used, is_locked(path, IN_USE))
