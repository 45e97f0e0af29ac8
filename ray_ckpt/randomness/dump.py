"""Reads the memory of the processes in CRIU's images, as it was while they were frozen."""

import bisect
import mmap
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing
from typing import NamedTuple

from ray_ckpt.criu import protobuf
from ray_ckpt.criu.protobuf import decode, number
from ray_ckpt.native import bulk
from ray_ckpt.snapshot.launch import Launch
from ray_ckpt.threads import in_parallel

PAGE = 4096
_SEARCH_STEP = 64 << 20
_STALL_SECONDS = 600

# Field numbers from CRIU's images/*.proto.
_FILE_ID, _REGULAR_FILE, _FILE_NAME = 2, 3, 6
_HEAD_PAGES_ID = 1
_RUN_ADDRESS, _RUN_PAGES_32, _RUN_PAGES = 1, 2, 5
_MM_PROGRAM, _MM_AREAS = 12, 14
_AREA_START, _AREA_END, _AREA_OFFSET, _AREA_FILE = 1, 2, 3, 4
_AREA_FLAGS, _AREA_STATUS, _AREA_ADVICE = 6, 7, 9

_FILE_PRIVATE = 1 << 6  # in the status of an area
_MAP_TYPE, _MAP_DROPPABLE = 0xF, 0x8
_WIPE_ON_FORK = 1 << 18  # in its advice

Found = Mapping[bulk.Needle, list[int]]  # the addresses at which each needle was found


class Area(NamedTuple):
    start: int
    end: int
    path: str  # empty unless it is a private mapping of a file
    offset: int  # in that file
    is_droppable: bool
    is_wiped_on_fork: bool


class _Run(NamedTuple):
    address: int
    size: int
    offset: int  # in the file of pages


class DumpedProcess:
    """The saved memory of one process.

    CRIU leaves out unused pages, and the unchanged pages of mapped files. Those read as zeros.
    """

    def __init__(self, folder: str, pid: int, paths: Mapping[int, str]) -> None:
        self.pid = pid
        memory = decode(protobuf.read_image(f"{folder}/mm-{pid}.img")[1][0])
        self.program = paths[number(memory, _MM_PROGRAM)]
        self.areas = [_area(decode(area), paths) for area in memory[_MM_AREAS]]
        head, *entries = protobuf.read_image(f"{folder}/pagemap-{pid}.img")[1]
        self._runs: list[_Run] = []
        offset = 0
        for entry in map(decode, entries):
            size = PAGE * number(entry, _RUN_PAGES if _RUN_PAGES in entry else _RUN_PAGES_32)
            self._runs.append(_Run(number(entry, _RUN_ADDRESS), size, offset))
            offset += size
        with open(f"{folder}/pages-{number(decode(head), _HEAD_PAGES_ID)}.img", "rb") as file:
            if os.fstat(file.fileno()).st_size != offset:
                raise ValueError("the pages are not stored as they are")
            # A private mapping is never written back. ctypes takes only writable buffers.
            flags = mmap.MAP_PRIVATE | 0x4000  # MAP_NORESERVE
            self._pages = mmap.mmap(file.fileno(), 0, flags)

    def close(self) -> None:
        self._pages.close()

    def path_at(self, address: int) -> str:
        """The program or library that is mapped at an address, or an empty text."""
        area = self.areas[bisect.bisect_right(self.areas, address, key=lambda it: it.start) - 1]
        return area.path if area.start <= address < area.end else ""

    def stored(self, start: int, end: int) -> Iterator[_Run]:
        """The parts of a range of addresses that are in the dump."""
        first = bisect.bisect_right(self._runs, start, key=lambda run: run.address) - 1
        for index in range(max(first, 0), len(self._runs)):
            run = self._runs[index]
            if run.address >= end:
                return
            low = max(start, run.address)
            high = min(end, run.address + run.size)
            if low < high:
                yield _Run(low, high - low, run.offset + low - run.address)

    def read(self, address: int, size: int) -> bytes:
        data = bytearray(size)
        for part in self.stored(address, address + size):
            at = part.address - address
            data[at : at + part.size] = self._pages[part.offset : part.offset + part.size]
        return bytes(data)

    def find(self, needles: Collection[bulk.Needle]) -> Found:
        """Search all of the memory once, at addresses that are multiples of four."""
        matches: list[tuple[int, bulk.Needle]] = []
        with memoryview(self._pages) as pages:

            def search(start: int) -> None:
                stop = min(start + _SEARCH_STEP, len(pages))
                matches.extend(bulk.find(pages, start, stop, needles))

            in_parallel(search, range(0, len(pages), _SEARCH_STEP), _STALL_SECONDS)
        found = defaultdict(list)
        for offset, needle in sorted(matches):
            run = self._runs[bisect.bisect_right(self._runs, offset, key=lambda it: it.offset) - 1]
            found[needle].append(run.address + offset - run.offset)
        return found


def processes(folder: str, held: Mapping[str, str], launch: Launch) -> Iterator[DumpedProcess]:
    """Yield each process of the dump in `folder`.

    `held` maps the names under which CRIU has recorded some open files to their real paths.
    """
    paths = {}
    for file in map(decode, protobuf.read_image(f"{folder}/files.img")[1]):
        if _REGULAR_FILE in file:
            name = decode(file[_REGULAR_FILE][0])[_FILE_NAME][0]
            if isinstance(name, bytes):
                path = held.get(os.fsdecode(name), os.fsdecode(name))
                paths[number(file, _FILE_ID)] = _readable(launch.outside(path), folder)
    for pid in _numbered(folder, "pagemap"):
        with closing(DumpedProcess(folder, pid, paths)) as process:
            yield process


def _readable(path: str, folder: str) -> str:
    """The sandbox's /dev/shm is private, but the dump has a copy of it beside the images."""
    copy = os.path.join(os.path.dirname(folder), path.removeprefix("/dev/"))
    return copy if path.startswith("/dev/shm/") and os.path.exists(copy) else path


def thread_ids(folder: str) -> set[int]:
    """The ids of all threads in the dump. A process's PID is the id of its main thread."""
    return set(_numbered(folder, "core"))


def _numbered(folder: str, kind: str) -> list[int]:
    matches = (re.fullmatch(rf"{kind}-(\d+)\.img", name) for name in os.listdir(folder))
    return sorted(int(match[1]) for match in matches if match)


def _area(area: protobuf.Message, paths: Mapping[int, str]) -> Area:
    is_file = number(area, _AREA_STATUS) & _FILE_PRIVATE
    advice = number(area, _AREA_ADVICE) if _AREA_ADVICE in area else 0
    return Area(
        start=number(area, _AREA_START),
        end=number(area, _AREA_END),
        path=paths.get(number(area, _AREA_FILE), "") if is_file else "",
        offset=number(area, _AREA_OFFSET),
        is_droppable=number(area, _AREA_FLAGS) & _MAP_TYPE == _MAP_DROPPABLE,
        is_wiped_on_fork=bool(advice & _WIPE_ON_FORK),
    )
