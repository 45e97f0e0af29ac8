"""Moves most memory pages out of CRIU's images into blobs, for many threads to write back.

CRIU restores pages on one thread. Mapping the image into the process would be faster still than our
copying, but would change what mremap and MADV_DONTNEED do to the heap.
"""

import bisect
import mmap
import os
import re
import struct
from contextlib import suppress
from typing import NamedTuple

from ray_ckpt.criu import protobuf
from ray_ckpt.criu.packing import BlobWriter
from ray_ckpt.criu.protobuf import decode, number
from ray_ckpt.node import libc
from ray_ckpt.snapshot.blobs import SHARD_SIZE, BlobSink
from ray_ckpt.snapshot.manifest import Blob

_PAGE = 4096
_PIECE = 64 << 10
_SIGNAL_FRAMES = 32 << 10  # room on a stack for several; one takes 3 KiB, or 11 KiB with AMX
_FREED_AT_ONCE = 32 << 20
_ZEROS = bytes(_PIECE)
_PAGEMAP_MAGIC = struct.pack("<II", 0x54564319, 0x56084025)
_LAZY, _PRESENT = 2, 4  # flags of a run
_FILE_PRIVATE, _ANONYMOUS_PRIVATE = 1 << 6, 1 << 9  # status of a mapping
_GROWS_DOWN, _LOCKED, _HUGETLB = 0x100, 0x2000, 0x40000  # flags of a mapping


# Field numbers from CRIU's images/*.proto.
_CORE_THREAD_INFO, _THREAD_REGISTERS, _REGISTERS_FS_BASE = 2, 2, 22
_REGISTERS_SP, _CORE_THREAD, _THREAD_SIGNAL_STACK, _STACK_START, _STACK_SIZE = 20, 5, 7, 1, 2
_HEAD_PAGES_ID = 1
_RUN_ADDRESS, _RUN_PAGES_32, _RUN_FLAGS, _RUN_PAGES = 1, 2, 4, 5
_MM_AREAS = 14
_AREA_START, _AREA_END, _AREA_PROTECTION, _AREA_FLAGS, _AREA_STATUS = 1, 2, 5, 6, 7


class Run(NamedTuple):
    """Consecutive pages of one process, which all move to a blob or all stay in CRIU's image."""

    address: int
    size: int
    flags: int
    moves: bool
    is_anonymous: bool


class PageMap(NamedTuple):
    pid: int
    head: bytes  # the first message of the pagemap image
    pages: str  # the path of the image with the pages' content
    runs: list[Run]


def split(folder: str, sink: BlobSink) -> list[tuple[Blob, bytes]]:
    """Move pages into blobs, and return each blob with its extents.

    If the images have a form that we do not know, nothing moves, and CRIU restores all pages.
    """
    try:
        names = (re.fullmatch(r"pagemap-(\d+)\.img", name) for name in sorted(os.listdir(folder)))
        pinned = _pages_written_early(folder)
        maps = [_plan(folder, int(name[1]), pinned) for name in names if name]
    except (ValueError, LookupError, FileNotFoundError):
        return []
    shards = _Shards(sink, sum(run.size for pages in maps for run in pages.runs if run.moves))
    try:
        for pages in maps:
            count = len(shards.done)
            _move(folder, pages, shards)
            if len(shards.done) > count:  # end the blob, so that a large process waits for no other
                shards.finish()
        shards.finish()
    finally:
        shards.close()
    return shards.done


def _pages_written_early(folder: str) -> list[int]:
    """The pages that may be written before the page fill, and so must stay in CRIU's image.

    CRIU and the kernel write to each thread's control block. A signal may also arrive before a
    process has stopped, as SIGCHLD does when its child stops first. The kernel then puts a frame
    for the handler on a thread's stack, or on its alternate stack for signals.
    """
    spans = []
    for name in os.listdir(folder):
        if name.startswith("core-"):
            core = decode(protobuf.read_image(f"{folder}/{name}")[1][0])
            if _CORE_THREAD_INFO not in core:  # a zombie has no registers
                continue
            registers = decode(decode(core[_CORE_THREAD_INFO][0])[_THREAD_REGISTERS][0])
            block = number(registers, _REGISTERS_FS_BASE)
            top = number(registers, _REGISTERS_SP)
            spans += [(block - _PAGE, block + _PAGE), (top - _SIGNAL_FRAMES, top)]
            for stack in map(decode, decode(core[_CORE_THREAD][0]).get(_THREAD_SIGNAL_STACK, [])):
                start = number(stack, _STACK_START)
                top = start + number(stack, _STACK_SIZE)
                spans.append((max(start, top - _SIGNAL_FRAMES), top))
    pages = (range(low // _PAGE, high // _PAGE + 1) for low, high in spans)
    return sorted({page * _PAGE for span in pages for page in span})


def _plan(folder: str, pid: int, pinned: list[int]) -> PageMap:
    """Split a process's pages into runs. The pages in `pinned` must not move."""
    magic, (head, *entries) = protobuf.read_image(f"{folder}/pagemap-{pid}.img")
    if magic != _PAGEMAP_MAGIC or set(decode(head)) != {_HEAD_PAGES_ID}:
        raise ValueError("unknown page map")
    memory = decode(protobuf.read_image(f"{folder}/mm-{pid}.img")[1][0])
    areas = [decode(area) for area in memory[_MM_AREAS]]
    starts = [number(area, _AREA_START) for area in areas]

    runs = []
    for entry in map(decode, entries):
        flags = number(entry, _RUN_FLAGS)
        known = set(entry) <= {_RUN_ADDRESS, _RUN_PAGES_32, _RUN_FLAGS, _RUN_PAGES}
        if not known or flags not in (_PRESENT, _PRESENT | _LAZY):
            raise ValueError("unknown kind of page")
        at = number(entry, _RUN_ADDRESS)
        end = at + number(entry, _RUN_PAGES if _RUN_PAGES in entry else _RUN_PAGES_32) * _PAGE
        while at < end:
            area = areas[bisect.bisect_right(starts, at) - 1]
            if not number(area, _AREA_START) <= at < number(area, _AREA_END):
                raise ValueError("a page outside every mapping")
            stop = min(end, number(area, _AREA_END))
            moves = _can_move(area)
            nearest = bisect.bisect_left(pinned, at)
            if nearest < len(pinned) and pinned[nearest] == at:
                stop = at + _PAGE
                moves = False
            elif nearest < len(pinned):
                stop = min(stop, pinned[nearest])
            is_anonymous = bool(number(area, _AREA_STATUS) & _ANONYMOUS_PRIVATE)
            runs.append(Run(at, stop - at, flags, moves, is_anonymous))
            at = stop
    pages = f"{folder}/pages-{number(decode(head), _HEAD_PAGES_ID)}.img"
    if sum(run.size for run in runs) != os.path.getsize(pages):
        raise ValueError("the pages do not have the size that the page map gives")
    return PageMap(pid, head, pages, runs)


def _can_move(area: protobuf.Message) -> bool:
    """Whether a mapping's pages can be written after CRIU is done: private, writable memory.

    CRIU's own "lazy" flag cannot decide this, because no run gets it if a stack pointer happens to
    be page-aligned.
    """
    status = number(area, _AREA_STATUS)
    flags = number(area, _AREA_FLAGS)
    if not number(area, _AREA_PROTECTION) & mmap.PROT_WRITE or flags & _GROWS_DOWN:
        return False
    if status & _ANONYMOUS_PRIVATE:
        return not flags & (_LOCKED | _HUGETLB)
    return bool(status & _FILE_PRIVATE)


def _move(folder: str, pages: PageMap, shards: "_Shards") -> None:
    """Write the runs that move to `shards`, and rewrite the images with only the other runs."""
    entries = [pages.head]
    freed = 0
    with open(pages.pages, "r+b") as source, open(f"{pages.pages}.kept", "wb") as kept:
        for run in pages.runs:
            if not run.moves:
                count = run.size // _PAGE
                fields = {_RUN_ADDRESS: run.address, _RUN_PAGES_32: count, _RUN_FLAGS: run.flags}
                entries.append(protobuf.encode({**fields, _RUN_PAGES: count}))
            for offset in range(0, run.size, _PIECE):
                piece = source.read(min(_PIECE, run.size - offset))
                if not run.moves:
                    kept.write(piece)
                elif not (run.is_anonymous and _ZEROS.startswith(piece)):  # new memory is zero
                    shards.add(pages.pid, run.address + offset, piece)
                # Free what has been read, so that a capture needs room for the pages only once.
                if (done := source.tell()) - freed >= _FREED_AT_ONCE:
                    with suppress(OSError):  # some file systems cannot
                        libc.punch_hole(source.fileno(), freed, done - freed)
                    freed = done
    os.replace(f"{pages.pages}.kept", pages.pages)
    protobuf.write_image(f"{folder}/pagemap-{pages.pid}.img", _PAGEMAP_MAGIC, entries)


class _Shards:
    """Writes pages into blobs of up to SHARD_SIZE. `remaining` bounds the bytes still to come."""

    def __init__(self, sink: BlobSink, remaining: int) -> None:
        self._sink = sink
        self._remaining = remaining
        self._writer: BlobWriter | None = None
        self._extents: list[list[int]] = []
        self.done: list[tuple[Blob, bytes]] = []

    def add(self, pid: int, address: int, data: bytes) -> None:
        if not self._writer:
            name = f"pages-{len(self.done)}"
            self._writer = BlobWriter(self._sink, name, "pages", min(self._remaining, SHARD_SIZE))
        self._writer.write(data)
        self._remaining -= len(data)
        last = self._extents[-1] if self._extents else [0, 0, 0]
        if (last[0], last[1] + last[2]) == (pid, address):
            last[2] += len(data)
        else:
            self._extents.append([pid, address, len(data)])
        if self._writer.size + _PIECE > SHARD_SIZE:
            self.finish()

    def finish(self) -> None:
        if self._writer:
            extents = b"".join(struct.pack("<QQQ", *extent) for extent in self._extents)
            self.done.append((self._writer.finish(), extents))
            self.close()

    def close(self) -> None:
        if self._writer:
            self._writer.close()
        self._writer = None
        self._extents = []
