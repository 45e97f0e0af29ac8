"""Digests of the content of files and folders, with a cache on each node.

The cache maps a file's stamp (its path, inode, size and times; see native/stamps) to its digest, so
an unchanged file is read only once on a node.
"""

import contextlib
import ctypes
import functools
import itertools
import os
import re
import struct
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import msgspec
import xxhash

from ray_ckpt import settings, threads
from ray_ckpt.inputs.kubelet import is_internal
from ray_ckpt.inputs.places import status
from ray_ckpt.inputs.recorded import NOTHING
from ray_ckpt.native import library_path
from ray_ckpt.node import kernel

ABSENT, REGULAR, FOLDER, SPECIAL, UNREADABLE = range(5)  # file types, as in native/stamps/stamps.c

_STAMP = struct.Struct("<QQQ8x")
_SEGMENT = 32 << 20  # the segments of a large file are hashed in parallel
_MAX_CACHED = 40_000  # how many digests the cache keeps, besides those just used
_SECOND = 10**9
_SEED = 1  # of the cache's checksum; change it with the caching rules, to discard old caches
_IN_RAM = ("tmpfs", "ramfs", "hugetlbfs")
_CODE = rb"(-packages|^/usr/(local/)?lib(64)?)/|\.(pyc?|so(\.[\d.]+)?)$"


class Stamp(NamedTuple):
    type: int
    size: int
    changed: int  # ctime, in nanoseconds

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        return cls._make(_STAMP.unpack(raw))


def stamps_of(paths: Sequence[bytes]) -> list[bytes]:
    """The stamp of each path: bytes that change whenever the file's content does."""
    raw = ctypes.create_string_buffer(_STAMP.size * len(paths))
    _library().rc_stamps(b"\0".join(paths), ctypes.c_uint64(len(paths)), raw)
    return list(struct.unpack(f"{_STAMP.size}s" * len(paths), raw.raw))


def names_in(folder: bytes) -> list[bytes]:
    """A folder's sorted entries, without __pycache__ and Kubernetes' timestamped folders."""
    names = os.listdir(folder)
    return sorted(name for name in names if name != b"__pycache__" and not is_internal(name))


def digest_of_names(names: Sequence[bytes]) -> bytes:
    return xxhash.xxh3_128_digest(b"/".join(sorted(names)), seed=1)


class Digests:
    """The node's cache of digests. Leaving the `with` block saves it. Losing it only costs time."""

    def __init__(self) -> None:
        self._path = os.path.join(settings.cache_dir(), "digests")
        self._known = self._load()
        self._used: list[bytes] = []
        self._changed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._changed:
            self._save()

    def recall(self, stamps: Sequence[bytes]) -> list[bytes | None]:
        """The cached digest for each stamp, or None. No file is read."""
        self._used += stamps
        return list(map(self._known.get, stamps))

    def of(self, paths: Sequence[bytes]) -> list[bytes | None]:
        """The digest of each path, or None if it cannot be read or changes while it is read."""
        began = time.time_ns()
        stamps = stamps_of(paths)
        found = self.recall(stamps)
        missing = [at for at, digest in enumerate(found) if digest is None]
        if not missing:
            return found
        wanted = [paths[at] for at in missing]
        before = [Stamp.parse(stamps[at]) for at in missing]
        in_ram = _devices_in_ram()
        # These files can change without a new stamp, so their digests must not be cached.
        untracked = {
            path
            for path, stamp in zip(wanted, before, strict=True)
            if stamp.type == REGULAR and not _flush_mapped_writes(path, in_ram)
        }
        digests = _hash_all(wanted, before)
        for at, digest, after in zip(missing, digests, stamps_of(wanted), strict=True):
            stamp = Stamp.parse(after)
            if digest is None or (after != stamps[at] and stamp.type != FOLDER):
                continue
            found[at] = digest
            is_settled = after == stamps[at] and _is_old_enough(stamp.changed, began)
            if is_settled and paths[at] not in untracked:
                self._known[after] = digest
                self._changed = True
        return found

    def _load(self) -> dict[bytes, bytes]:
        known = {}
        with contextlib.suppress(OSError, msgspec.DecodeError), open(self._path, "rb") as file:
            info = os.fstat(file.fileno())
            data = file.read()
            trusted = info.st_uid == os.geteuid() and not info.st_mode & 0o022
            if trusted and xxhash.xxh3_64_digest(data[8:], _SEED) == data[:8]:
                known = msgspec.msgpack.decode(data[8:], type=dict[bytes, bytes])
        known[bytes(_STAMP.size)] = NOTHING  # the stamp of an absent path is all zeros
        return known

    def _save(self) -> None:
        used = {stamp: self._known[stamp] for stamp in self._used if stamp in self._known}
        others = (item for item in self._load().items() if item[0] not in used)
        data = msgspec.msgpack.encode(used | dict(itertools.islice(others, _MAX_CACHED)))
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(self._path), mode=0o700, exist_ok=True)
            # Write in place, so that a killed writer leaves no temporary file behind. A reader
            # detects a half-written file by its checksum.
            fd = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            with open(fd, "wb") as file:
                file.write(xxhash.xxh3_64_digest(data, _SEED) + data)
                file.truncate()


def _flush_mapped_writes(path: bytes, in_ram: set[int]) -> bool:
    """Make sure that the next write through a shared mapping changes the file's ctime.

    The kernel updates ctime only on the first write to a page since that page was flushed to disk,
    so flush the file. Returns False for a file in RAM, where such writes never update ctime. Code
    is not written through mappings, so it is not flushed.
    """
    if re.search(_CODE, path):
        return True
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        with contextlib.suppress(OSError):  # a read-only file system has nothing to save
            os.fdatasync(fd)
        return os.fstat(fd).st_dev not in in_ram
    finally:
        os.close(fd)


def _devices_in_ram() -> set[int]:
    numbers = (mount.device.split(":") for mount in kernel.mounts() if mount.kind in _IN_RAM)
    return {os.makedev(int(major), int(minor)) for major, minor in numbers}


def _is_old_enough(changed: int, now: int) -> bool:
    """Whether a new write would change ctime.

    A write in the same clock tick as the last may not.
    """
    if changed < 86_400 * _SECOND:  # reproducible container images set all times near zero
        return False
    # A ctime in whole seconds suggests a file system whose clock is that coarse.
    return now - changed > (_SECOND // 20 if changed % _SECOND else 2 * _SECOND)


def _hash_all(paths: Sequence[bytes], stamps: Sequence[Stamp]) -> list[bytes | None]:
    pieces: list[list[bytes | None]] = [[None] * (s.size // _SEGMENT + 1) for s in stamps]
    small = []  # hashed on this thread, because more threads would only compete for the GIL
    large = []
    first: dict[object, int] = {}  # a file that has several paths is hashed only once
    for at, stamp in enumerate(stamps):
        if stamp.size < 1 << 20:
            small.append((at, 0))
        elif (twin := first.setdefault((_inode(paths[at]), stamp), at)) != at:
            pieces[at] = pieces[twin]
        else:
            large += [(at, piece) for piece in range(len(pieces[at]))]
    shared = iter(large)

    def work(*queues: Iterable[tuple[int, int]]) -> None:
        buffer = memoryview(bytearray(1 << 20))
        for at, piece in itertools.chain(*queues):
            with contextlib.suppress(OSError):
                pieces[at][piece] = _hash(paths[at], stamps[at], piece * _SEGMENT, buffer)

    group = threads.Group("ray-ckpt-hash")
    for _ in range(min(len(large), max(len(os.sched_getaffinity(0)), 4), 16)):
        group.spawn(work, shared)
    work(small, shared)
    group.join()
    return [_combine(file) for file in pieces]


def _inode(path: bytes) -> object:
    info = status(path)
    return (info.st_dev, info.st_ino) if info else path


def _combine(pieces: list[bytes | None]) -> bytes | None:
    if len(pieces) == 1:
        return pieces[0]
    return None if None in pieces else xxhash.xxh3_128_digest(b"".join(filter(None, pieces)), 2)


def _hash(path: bytes, stamp: Stamp, offset: int, buffer: memoryview) -> bytes | None:
    """The digest of a folder's entries, or of the segment of a file that starts at `offset`."""
    if stamp.type == FOLDER:
        return digest_of_names(names_in(path))
    if stamp.type != REGULAR:
        return None
    digest = xxhash.xxh3_128()
    end = min(offset + _SEGMENT, stamp.size)
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        while offset < end and (size := os.preadv(fd, [buffer[: end - offset]], offset)):
            digest.update(buffer[:size])
            offset += size
    finally:
        os.close(fd)
    return digest.digest()


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(library_path("stamps"))
