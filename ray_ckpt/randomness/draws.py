"""Reads the table of a process's requests for entropy from the dump.

The library in native/entropy is preloaded into the process. It intercepts calls such as getrandom,
and records each caller in a table in that process's memory.
"""

import enum
import struct
from typing import NamedTuple

from ray_ckpt.native.bulk import Needle
from ray_ckpt.randomness.dump import DumpedProcess

LIBRARY = "libray_ckpt_entropy.so"

# As in native/entropy/notes.c.
_MARKER = b"ray-ckpt entropy"
_HEADER = struct.Struct("<16sQIIII")
_SITE = struct.Struct("<QQII16s")
_SAMPLE = struct.Struct("<III")
_SITES, _SAMPLES = 512, 1024
_STOPPED_AT = 24
_SAMPLES_AT = _HEADER.size + _SITES * _SITE.size
_TABLE_SIZE = _SAMPLES_AT + _SITES * _SAMPLES * _SAMPLE.size
_LIBRARY_DATA = 64 << 10  # the table begins within this much of the library's last mapping


class Action(enum.IntEnum):
    DREW = 1
    OPENED_DEVICE = 2
    SEEDED_LIBC = 3
    MARKED_FOR_WIPE = 4
    WATCHES_FORKS = 5
    DREW_IN_CPP = 6  # called std::random_device


class Site(NamedTuple):
    """All the calls of one kind (an `Action`) from one place in a program or library."""

    path: str
    action: Action
    detail: int  # the size of a draw, or the address of marked memory or of a fork handler
    code: bytes  # the start of that handler
    samples: list[Needle]  # what it drew, if that was at most 32 bytes at a time
    has_all_samples: bool

    @property
    def took_entropy(self) -> bool:
        return self.action not in (Action.MARKED_FOR_WIPE, Action.WATCHES_FORKS)


class Draws(NamedTuple):
    addresses: range  # of the table itself
    is_node: bool
    sites: list[Site]

    @property
    def stop_flag(self) -> int:
        """The address of a byte that, once set, stops the library from adding to the table."""
        return self.addresses.start + _STOPPED_AT


def read(process: DumpedProcess) -> Draws | None:
    """None if the process has not loaded the library, or has filled its table."""
    starts = [area.start for area in process.areas if area.path.endswith(LIBRARY)]
    offset = process.read(starts[-1], _LIBRARY_DATA).find(_MARKER) if starts else -1
    if offset < 0:
        return None
    table = starts[-1] + offset
    _, address, _, is_node, site_count, _ = _HEADER.unpack(process.read(table, _HEADER.size))
    if address != table or site_count > _SITES:
        return None
    sites = []
    rows = _SITE.iter_unpack(process.read(table + _HEADER.size, site_count * _SITE.size))
    for index, (caller, detail, action, count, code) in enumerate(rows):
        # An unloaded library has taken its generators with it.
        if action and (path := process.path_at(caller)):
            start = table + _SAMPLES_AT + index * _SAMPLES * _SAMPLE.size
            stored = _SAMPLE.iter_unpack(process.read(start, min(count, _SAMPLES) * _SAMPLE.size))
            samples: list[Needle] = [sample for sample in stored if sample[1]]
            sites.append(Site(path, Action(action), detail, code, samples, count <= _SAMPLES))
    return Draws(range(table, table + _TABLE_SIZE), bool(is_node), sites)
