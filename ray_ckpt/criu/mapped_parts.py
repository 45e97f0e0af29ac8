"""Finds the large files of which only a part is mapped, so that a snapshot stores only that part.

llama.cpp, for one, maps its model, copies most of it to the GPU, and unmaps that again. We change
CRIU's images so that the mappings refer to a file which has only the rest.

The constants are field numbers and values from CRIU's images/*.proto.
"""

import glob
import os
from collections.abc import Iterator, Mapping

from ray_ckpt.criu import portable, protobuf
from ray_ckpt.criu.protobuf import Message, number

SMALLEST_SAVING = 64 << 20
_HUGE_PAGE = 2 << 20
_REGULAR_FILE, _ID, _NAME, _SIZE = 3, 1, 6, 8
_PROGRAM, _AREAS = 12, 14
_START, _END, _OFFSET, _FILE_ID, _STATUS = 1, 2, 3, 4, 7
_MAPS_A_FILE = 1 << 6 | 1 << 7  # privately, or shared


def narrow(folder: str, sizes: Mapping[str, int]) -> dict[str, range]:
    """`sizes` are those of the stored, read-only files, by CRIU's name for each.

    Returns the part to store of each file for which the images in `folder` now expect a part.
    """
    if not (large := {name for name, size in sizes.items() if size > SMALLEST_SAVING}):
        return {}
    entries = (
        it for entry in _messages(folder, "files.img") for it in entry.get(_REGULAR_FILE, [])
    )
    # CRIU has an entry for each time that a file was opened.
    names = {
        number(it, _ID): _name(it) for it in map(protobuf.decode, entries) if _name(it) in large
    }
    mapped: dict[int, list[range]] = {}
    opened = {number(descriptor, _ID) for descriptor in _messages(folder, "fdinfo-*.img")}
    for memory in _messages(folder, "mm-*.img"):
        opened.add(number(memory, _PROGRAM))
        for area in map(protobuf.decode, memory[_AREAS]):
            if _file_id(area) in names:
                start = number(area, _OFFSET)
                size = number(area, _END) - number(area, _START)
                mapped.setdefault(_file_id(area), []).append(range(start, start + size))

    parts = {}
    # Through a descriptor, a process can read any part.
    whole = {name for id, name in names.items() if id in opened or id not in mapped}
    for name in set(names.values()) - whole:
        ranges = [it for id in mapped if names[id] == name for it in mapped[id]]
        start = min(it.start for it in ranges) // _HUGE_PAGE * _HUGE_PAGE
        part = range(start, min(max(it.stop for it in ranges), sizes[name]))
        if 0 < len(part) <= sizes[name] - SMALLEST_SAVING:
            parts[name] = part

    def resize(file: Message) -> None:
        if _name(file) in parts and _SIZE in file:
            file[_SIZE] = [len(parts[_name(file)])]

    def shift(area: Message) -> None:
        if part := parts.get(names.get(_file_id(area), "")):
            area[_OFFSET] = [number(area, _OFFSET) - part.start]

    if parts:
        portable.edit(folder, "files.img", [_REGULAR_FILE], resize)
        portable.edit(folder, "mm-*.img", [_AREAS], shift)
    return parts


def _messages(folder: str, images: str) -> Iterator[Message]:
    for name in glob.glob(images, root_dir=folder):
        yield from map(protobuf.decode, protobuf.read_image(f"{folder}/{name}")[1])


def _name(file: Message) -> str:
    name = file[_NAME][0]
    return os.fsdecode(name) if isinstance(name, bytes) else ""


def _file_id(area: Message) -> int:
    return number(area, _FILE_ID) if number(area, _STATUS) & _MAPS_A_FILE else -1
