"""What an initialisation turned out to use, and whether all of it still holds."""

import array
import enum
import os
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
import xxhash

from ray_ckpt.snapshot import digests, modules, moving, places, variables
from ray_ckpt.snapshot.digests import Digests, Stamp
from ray_ckpt.snapshot.launch import ROOTS_DIR, Launch
from ray_ckpt.snapshot.places import is_installed

__all__ = ["Entry", "Inputs", "Kind", "check", "is_installed", "moves"]


class Kind(enum.IntEnum):
    CODE = 0  # must be there, unchanged, wherever its module is found now
    MAPPED = 1  # must be there, unchanged, at this very path
    DATA = 2  # must be unchanged or absent
    SIZE = 3  # was looked at, but not read
    MISSING = 4  # must stay absent
    LISTED = 5  # a folder that must gain no entry
    SEARCHED = 6  # a folder that must gain none of certain entries
    LINK = 7  # must point where it did
    RESOLVED = 8  # must lead where it did, through any number of links


_NEEDED = (Kind.CODE, Kind.MAPPED)
_OF_IMPORTS = (Kind.CODE, Kind.SEARCHED)


class Entry(NamedTuple):
    path: bytes  # as the sandbox sees it; "./name" is relative to the launch's folder
    kind: Kind
    digest: bytes = digests.NOTHING
    size: int = 0
    # Of a link, the target. Of a folder, the entries it had, then a NUL, then those that are
    # watched for, each list joined by "/". See `is_watched`.
    detail: bytes = b""


class Files(msgspec.Struct, frozen=True):
    """Entries by column, since ten thousand objects would take too long to decode."""

    text: bytes  # compressed MessagePack: the paths joined by NUL, and the details by position
    kinds: bytes
    sizes: bytes
    digests: bytes

    @classmethod
    def pack(cls, entries: Sequence[Entry]) -> "Files":
        paths = b"".join(b"\0" + entry.path for entry in entries)
        details = {at: entry.detail for at, entry in enumerate(entries) if entry.detail}
        return cls(
            text=zlib.compress(msgspec.msgpack.encode((paths, details))),
            kinds=bytes(entry.kind for entry in entries),
            sizes=array.array("Q", [entry.size for entry in entries]).tobytes(),
            digests=b"".join(entry.digest for entry in entries),
        )

    def __iter__(self) -> Iterator[Entry]:
        table = _Table(self)
        return map(table.entry, range(len(self.kinds)))


class Inputs(msgspec.Struct, frozen=True, kw_only=True):
    files: Files
    modules: dict[str, list[bytes]]  # top-level imports, and where sys.path led for each
    search_path: list[bytes]
    programs: dict[str, bytes]  # what PATH led to
    homes: dict[str, bytes]
    variables: dict[str, bytes]  # digests, never values
    unset: list[str]
    used_network: bool = False
    secret_names: list[str] = []

    @property
    def digest(self) -> str:
        checked = (self.files, self.modules, self.programs, self.homes, self.variables, self.unset)
        return xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode(checked))


def check(inputs: Inputs, launch: Launch) -> str | None:
    """None if a start from `launch` would meet the same inputs. Otherwise, what changed."""
    if reason := variables.changed(inputs.variables, inputs.unset, launch):
        return reason
    for name, program in modules.locate_programs(inputs.programs, launch).items():
        if program != inputs.programs[name]:
            return f"PATH now leads to {_shown(program) or 'nothing'} for the program {name}"
    moved: dict[bytes, bytes] = {}
    for name, now in modules.locate(inputs.modules, launch).items():
        then = inputs.modules[name]
        if now == then:
            continue
        alike = list(map(os.path.basename, now)) == list(map(os.path.basename, then))
        if not alike or modules.search_path_inside(launch) == inputs.search_path:
            if not now:
                return f"the module {name} ({_shown(then[0])}) is no longer found on sys.path"
            return f"the module {name} would now be imported from {', '.join(map(_shown, now))}"
        moved.update(pair for pair in zip(then, now, strict=True) if pair[0] != pair[1])
    table = _Table(inputs.files)
    with Digests() as cache:
        return _first_change(table, table.places(inputs, launch, moved), cache, launch)


def moves(inputs: Inputs, launch: Launch) -> dict[bytes, bytes]:
    """After a good check: the old and new place of each module that is found elsewhere now."""
    if modules.search_path_inside(launch) == inputs.search_path:
        return {}
    found = modules.locate(inputs.modules, launch)
    pairs = (
        pair for name in found for pair in zip(inputs.modules[name], found[name], strict=False)
    )
    return {old: new for old, new in pairs if old != new}


def is_watched(name: bytes, watched: set[bytes]) -> bool:
    """`watched` holds whole names, "*.suffix" and, for modules, "name.*"."""
    stem, dot, rest = name.partition(b".")
    if name in watched or b"*." + name.rpartition(b".")[2] in watched:
        return True
    return stem + b".*" in watched and (not dot or os.fsdecode(dot + rest) in modules.SUFFIXES)


class _Places(NamedTuple):
    """Every path on this node that must be looked at, and the row that it must match."""

    rows: list[int]
    paths: list[bytes]
    optional: set[int]  # positions at which code may be absent


class _Table:
    def __init__(self, files: Files) -> None:
        text = zlib.decompress(files.text)
        self.joined, self.details = msgspec.msgpack.decode(
            text, type=tuple[bytes, dict[int, bytes]]
        )
        self.paths = self.joined.split(b"\0")[1:]
        self.kinds, self.sizes = files.kinds, memoryview(files.sizes).cast("Q")
        self.digests = digests.split(files.digests, len(digests.NOTHING))

    def entry(self, at: int) -> Entry:
        kind, detail = Kind(self.kinds[at]), self.details.get(at, b"")
        return Entry(self.paths[at], kind, self.digests[at], self.sizes[at], detail)

    def places(self, inputs: Inputs, launch: Launch, moved: dict[bytes, bytes]) -> "_Places":
        homes = {name: os.fsencode(folder) for name, folder in places.homes(launch).items()}
        rows, paths = list(range(len(self.paths))), list(self.paths)
        for old, new in moved.items():
            for at in self._under(old):
                if self.kinds[at] != Kind.MAPPED:
                    paths[at] = new + self.paths[at][len(old) :]
        project, optional = moving.Project(inputs.search_path, launch), set[int]()
        for old, new in moving.folders(inputs.homes, homes, moved):
            for at in self._under(old):
                kind, path = self.kinds[at], self.paths[at]
                if kind == Kind.RESOLVED or (kind in _OF_IMPORTS and paths[at] != path):
                    continue
                if kind in _NEEDED and not project.took_along(old, path):
                    optional.add(len(rows))
                rows.append(at)
                paths.append(new + path[len(old) :])
        joined = b"\0".join([b"", *paths, b""]).replace(b"\0./", b"\0" + homes["cwd"] + b"/")
        for name, folder in launch.roots.items():
            old, new = os.fsencode(f"\0{ROOTS_DIR}/{name}"), os.fsencode(f"\0{folder}")
            joined = joined.replace(old + b"/", new + b"/")
            while old + b"\0" in joined:
                joined = joined.replace(old + b"\0", new + b"\0")
        return _Places(rows, joined.split(b"\0")[1:-1], optional)

    def _under(self, folder: bytes) -> list[int]:
        if b"\0" + folder not in self.joined:
            return []
        prefix = folder + b"/"
        return [at for at, p in enumerate(self.paths) if p.startswith(prefix) or p == folder]


def _first_change(table: _Table, where: _Places, cache: Digests, launch: Launch) -> str | None:
    stamps = digests.stamps_of(where.paths)
    expected, links = table.digests, (Kind.LINK, Kind.RESOLVED)
    unread: list[tuple[bytes, Entry]] = []
    noise = places.Noise(launch)
    # What costs no reading comes first, so that most misses are found without hashing.
    for at, (row, known) in enumerate(zip(where.rows, cache.recall(stamps), strict=True)):
        if known == expected[row] and table.kinds[row] not in links:
            continue
        stamp = Stamp.parse(stamps[at])
        if stamp.type == digests.ABSENT and at in where.optional:
            continue
        entry, path = table.entry(row), where.paths[at]
        if change := _plain_change(entry, path, stamp, launch):
            return change
        hashed = entry.kind not in (Kind.SIZE, Kind.MISSING, *links)
        if hashed and stamp.type != digests.ABSENT:
            unread.append((path, entry))
    for (path, entry), digest in zip(unread, cache.of([p for p, _ in unread]), strict=True):
        if digest == entry.digest:
            continue
        if digest is None:
            return f"{_shown(path)} cannot be read, or is being written"
        if entry.kind not in (Kind.LISTED, Kind.SEARCHED):
            return f"the file {_shown(path)} changed"
        if name := _new_entry(entry, path, noise):
            return f"{_shown(os.path.join(path.removesuffix(b'/.'), name))} is new"
    return None


def _plain_change(entry: Entry, path: bytes, stamp: Stamp, launch: Launch) -> str | None:
    kind = entry.kind
    if stamp.type == digests.ABSENT:
        return f"the file {_shown(path)} is missing" if kind in _NEEDED else None
    if kind == Kind.MISSING:
        if stamp.type == digests.UNREADABLE:
            return None
        return f"{_shown(path)} exists now, and was looked for in vain at capture"
    if kind in (Kind.LINK, Kind.RESOLVED):
        follow = os.readlink if kind == Kind.LINK and os.path.islink(path) else os.path.realpath
        same = os.fsdecode(follow(path)) == launch.outside(os.fsdecode(entry.detail))
        return None if same else f"the link {_shown(path)} points elsewhere"
    if stamp.type == digests.UNREADABLE:
        return f"{_shown(path)} cannot be read"
    if kind in (Kind.LISTED, Kind.SEARCHED):
        return None if stamp.type == digests.FOLDER else f"{_shown(path)} is no longer a folder"
    same = stamp.type == digests.REGULAR and stamp.size == entry.size
    return None if same else f"the file {_shown(path)} changed"


def _new_entry(entry: Entry, path: bytes, noise: places.Noise) -> bytes | None:
    known, watched = (set(names.split(b"/")) for names in entry.detail.split(b"\0"))
    try:
        names = sorted(set(os.listdir(path)) - known)
    except OSError:
        return b"."
    for name in names:
        if entry.kind == Kind.SEARCHED:
            if is_watched(name, watched):
                return name
        elif not noise(os.fsdecode(os.path.normpath(os.path.join(path, name)))):
            return name
    return None


def _shown(path: bytes) -> str:
    return path.decode(errors="backslashreplace")
