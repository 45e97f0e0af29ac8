"""Finds the large files of which only parts are mapped, so that a snapshot stores only those.

llama.cpp, for one, maps its model, copies most of it to the GPU, and unmaps that again. We change
CRIU's images so that each remaining part is a file of its own. If the parts shared a file, a
mapping that grows would show the bytes of the next part.

The constants are field numbers and values from CRIU's images/*.proto.
"""

import glob
import itertools
import os
from collections.abc import Iterator, Mapping

from ray_ckpt.criu import portable, protobuf
from ray_ckpt.criu.protobuf import Message, number

SMALLEST_SAVING = 64 << 20
_HUGE_PAGE = 2 << 20
_ENTRY_ID, _REGULAR_FILE = 2, 3
_ID, _NAME, _SIZE = 1, 6, 8
_PROGRAM, _AREAS = 12, 14
_START, _END, _OFFSET, _FILE_ID, _STATUS = 1, 2, 3, 4, 7
_MAPS_A_FILE = 1 << 6 | 1 << 7  # privately, or shared


def narrow(folder: str, sizes: Mapping[str, int]) -> dict[str, dict[str, range]]:
    """`sizes` are those of the stored, read-only files, by CRIU's name for each.

    For each file of which the images in `folder` now expect parts, this returns those parts, by
    the names that CRIU will ask for.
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
        kept = [range(it.start, min(it.stop, sizes[name])) for it in _joined(ranges)]
        if all(kept) and sum(map(len, kept)) <= sizes[name] - SMALLEST_SAVING:
            parts[name] = {f"{name}+{it.start}": it for it in kept}
    if parts:
        _split(folder, {id: parts[name] for id, name in names.items() if name in parts})
    return parts


def _joined(ranges: list[range]) -> list[range]:
    """Sort the ranges, start each on a huge page, and join those with little between them."""
    joined: list[range] = []
    for it in sorted(ranges, key=lambda it: it.start):
        start = it.start // _HUGE_PAGE * _HUGE_PAGE
        if joined and start < joined[-1].stop + SMALLEST_SAVING:
            joined[-1] = range(joined[-1].start, max(joined[-1].stop, it.stop))
        else:
            joined.append(range(start, it.stop))
    return joined


def _split(folder: str, parts: Mapping[int, Mapping[str, range]]) -> None:
    """Replace each file's entry with one for each of its `parts`, and have mappings use those."""
    magic, entries = protobuf.read_image(f"{folder}/files.img")
    by_id = {number(protobuf.decode(entry), _ENTRY_ID): entry for entry in entries}
    unused_ids = itertools.count(max(by_id) + 1)
    new_ids: dict[int, dict[range, int]] = {}
    for old_id, named_parts in parts.items():
        entry = protobuf.decode(by_id.pop(old_id))
        file = protobuf.decode(entry[_REGULAR_FILE][0])
        for name, part in named_parts.items():
            new_ids.setdefault(old_id, {})[part] = id = next(unused_ids)
            changes: Message = {_ID: [id], _NAME: [os.fsencode(name)], _SIZE: [len(part)]}
            new_file = protobuf.encode_message(file | changes)
            changes = {_ENTRY_ID: [id], _REGULAR_FILE: [new_file]}
            by_id[id] = protobuf.encode_message(entry | changes)
    protobuf.write_image(f"{folder}/files.img", magic, list(by_id.values()))

    def move(area: Message) -> None:
        if ids := new_ids.get(_file_id(area)):
            offset = number(area, _OFFSET)
            part = [it for it in ids if it.start <= offset][-1]
            area[_FILE_ID], area[_OFFSET] = [ids[part]], [offset - part.start]

    portable.edit(folder, "mm-*.img", [_AREAS], move)


def _messages(folder: str, images: str) -> Iterator[Message]:
    for name in glob.glob(images, root_dir=folder):
        yield from map(protobuf.decode, protobuf.read_image(f"{folder}/{name}")[1])


def _name(file: Message) -> str:
    name = file[_NAME][0]
    return os.fsdecode(name) if isinstance(name, bytes) else ""


def _file_id(area: Message) -> int:
    return number(area, _FILE_ID) if number(area, _STATUS) & _MAPS_A_FILE else -1
