"""Whether a snapshot's recorded inputs still hold."""

import os
import stat
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import TYPE_CHECKING, NamedTuple

from ray_ckpt import threads
from ray_ckpt.inputs import digests, facts, modules, moved_folders, outputs, revisions, variables
from ray_ckpt.inputs.change import Change, advise_rereading
from ray_ckpt.inputs.digests import Digests, Stamp
from ray_ckpt.inputs.homes import homes as find_homes
from ray_ckpt.inputs.kubelet import stable
from ray_ckpt.inputs.places import status
from ray_ckpt.inputs.recorded import DENIED, Entry, Inputs, Kind, Table
from ray_ckpt.snapshot.launch import ROOTS_DIR, Launch

if TYPE_CHECKING:
    from ray_ckpt.inputs.absence import Absence

_HASHED = (Kind.CODE, Kind.MAPPED, Kind.DATA, Kind.EXAMINED, Kind.LISTED, Kind.SEARCHED)
_MAY_BE_ABSENT = (Kind.DATA, Kind.EXAMINED, Kind.SIZE, Kind.LISTED, Kind.LINK, Kind.FOLDER)
_NEEDED = (Kind.CODE, Kind.MAPPED)
_OF_IMPORTS = (Kind.CODE, Kind.SEARCHED)


def check(inputs: Inputs, launch: Launch) -> Change | None:
    """None if a start from `launch` would meet the same inputs. Otherwise, what changed.

    The change is `per_replica` only if every change is.
    """
    first = None
    with closing(_changes(inputs, launch)) as changes:
        for change in changes:
            if not change.per_replica:
                return change
            first = first or change
    return first


def _changes(inputs: Inputs, launch: Launch) -> Generator[Change, None, None]:
    """Those that cost little to find come first."""
    yield from variables.changes(inputs.variables, launch)
    on_hub = revisions.Lookups(inputs.revisions, launch)
    # Modules seldom move, so other cores look at the files while this one finds that out.
    table, ahead = _Table(inputs.files), threads.Group("ray-ckpt-stamps")
    where, stamps = table.places(inputs, launch, {}), list[bytes]()
    ahead.spawn(_add_stamps, stamps, where.paths)
    yield from facts.changes(inputs.facts, launch)
    for name, program in modules.locate_programs(inputs.programs, launch).items():
        if program != inputs.programs[name]:
            yield Change(f"PATH now leads to {_shown(program) or 'nothing'} for the program {name}")
    moved: dict[bytes, bytes] = {}
    for name, now in modules.locate(inputs.modules, launch).items():
        then = inputs.modules[name]
        if now == then:
            continue
        alike = list(map(os.path.basename, now)) == list(map(os.path.basename, then))
        if alike and modules.search_path_inside(launch) != inputs.search_path:
            moved.update(pair for pair in zip(then, now, strict=True) if pair[0] != pair[1])
        elif now:
            places = ", ".join(map(_shown, now))
            yield Change(f"the module {name} would now be imported from {places}")
        else:
            yield Change(f"the module {name} ({_shown(then[0])}) is no longer found on sys.path")
    with Digests() as cache:
        ahead.join()
        if moved:
            where = table.places(inputs, launch, moved)
            stamps = digests.stamps_of(where.paths)
        yield from _Comparison(inputs, launch, table, where, moved).changes(stamps, cache)
        if change := outputs.changed(inputs, launch, moved, cache):
            yield change
    for path in inputs.kept_paths:
        if (now_at := where.new_places.of(path)) != path:
            yield Change(
                f"initialisation kept the path {_shown(path)}, which would be {_shown(now_at)} in "
                "this launch. Start from the same folder, or work the path out when it is needed"
            )
    yield from on_hub.changes()


def _add_stamps(stamps: list[bytes], paths: list[bytes]) -> None:
    stamps += digests.stamps_of(paths)


def hash_ahead(inputs: Inputs) -> None:
    """Do the reading that this node's first check would do."""
    table = Table(inputs.files)
    rows = zip(table.paths, table.kinds, strict=True)
    with Digests() as cache:
        cache.of([path for path, kind in rows if kind in _HASHED and path.startswith(b"/")])


def moves(inputs: Inputs, launch: Launch) -> dict[bytes, bytes]:
    """After a good check: the old and new place of each module that is found elsewhere now."""
    if modules.search_path_inside(launch) == inputs.search_path:
        return {}
    found = modules.locate(inputs.modules, launch)
    pairs = (
        pair for name in found for pair in zip(inputs.modules[name], found[name], strict=False)
    )
    return {old: new for old, new in pairs if old != new}


def changed_exclusions(inputs: Inputs, launch: Launch) -> list[str]:
    """What initialisation read, `ignore` names, and differs in this launch."""
    found = []
    for item in (item for item in inputs.excluded if item.digest):
        name = os.fsdecode(item.name)
        if item.kind == "file":
            name = os.path.normpath(os.path.join(launch.cwd, launch.outside(name)))
            with Digests() as cache:
                (now,) = cache.of([os.fsencode(name)])
        else:
            now = variables.digest(name, launch)
        if now != item.digest:
            found.append(_shown(os.fsencode(name)))
    return found


def is_watched(name: bytes, watched: set[bytes]) -> bool:
    """`watched` holds whole names, "*", "*.suffix" and, for modules, "name.*"."""
    stem, dot, rest = name.partition(b".")
    if name in watched or b"*" in watched or b"*." + name.rpartition(b".")[2] in watched:
        return True
    return stem + b".*" in watched and (not dot or os.fsdecode(dot + rest) in modules.SUFFIXES)


class _Places(NamedTuple):
    """Every path on this node that must be looked at, and the row that it must match."""

    rows: list[int]
    paths: list[bytes]
    optional: set[int]  # positions at which code may be absent
    moves: list[tuple[bytes, bytes]]  # the old and the new place of each folder that has moved
    new_places: moved_folders.NewPlaces


class _Table(Table):
    def places(self, inputs: Inputs, launch: Launch, moved: dict[bytes, bytes]) -> "_Places":
        homes = {name: os.fsencode(folder) for name, folder in find_homes(launch).items()}
        rows, paths = list(range(len(self.paths))), list(self.paths)
        for old, new in moved.items():
            for at in self._under(old):
                if self.kinds[at] != Kind.MAPPED:
                    paths[at] = new + self.paths[at][len(old) :]
        project, optional = moved_folders.Project(inputs.search_path, launch), set[int]()
        for old, new in (moves := moved_folders.folders(inputs.homes, homes, moved)):
            for at in self._under(old):
                kind, path = self.kinds[at], self.paths[at]
                if kind in _OF_IMPORTS and paths[at] != path:
                    continue
                if kind in _NEEDED and not project.must_have_moved(old, path):
                    optional.add(len(rows))
                rows.append(at)
                paths.append(new + path[len(old) :])
        joined = b"\0".join([b"", *paths, b""]).replace(b"\0./", b"\0" + homes["cwd"] + b"/")
        for name, folder in launch.roots.items():
            old, new = os.fsencode(f"\0{ROOTS_DIR}/{name}"), os.fsencode(f"\0{folder}")
            joined = joined.replace(old + b"/", new + b"/")
            while old + b"\0" in joined:
                joined = joined.replace(old + b"\0", new + b"\0")
        new_places = moved_folders.NewPlaces(inputs, homes, moved)
        return _Places(rows, joined.split(b"\0")[1:-1], optional, moves, new_places)

    def _under(self, folder: bytes) -> list[int]:
        if b"\0" + folder not in self.joined:
            return []
        prefix = folder + b"/"
        return [at for at, p in enumerate(self.paths) if p.startswith(prefix) or p == folder]


class _Comparison:
    def __init__(
        self,
        inputs: Inputs,
        launch: Launch,
        table: Table,
        where: _Places,
        moved: dict[bytes, bytes],
    ) -> None:
        self._inputs, self._launch, self._table, self._where = inputs, launch, table, where
        self._moved = moved
        self._lazy: Absence | None = None

    def changes(self, stamps: list[bytes], cache: Digests) -> Iterator[Change]:
        table, where, expected = self._table, self._where, self._table.digests
        unread: list[tuple[bytes, Entry]] = []
        absent: list[int] = []
        # What costs no reading comes first, so that most misses are found without hashing.
        for at, (row, known) in enumerate(zip(where.rows, cache.recall(stamps), strict=True)):
            if known == expected[row] or table.kinds[row] == Kind.NEIGHBOURS:
                continue
            stamp, entry, path = Stamp.parse(stamps[at]), table.entry(row), where.paths[at]
            if entry.kind == Kind.LINK and os.path.islink(path):
                if not self._has_target(path, entry.detail):
                    yield _change(path, f"the link {_shown(path)} points elsewhere")
            elif stamp.type == digests.ABSENT:
                if entry.kind in _NEEDED and at not in where.optional:
                    yield Change(f"the file {_shown(path)} is missing")
                if entry.kind == Kind.PRESENT and (at > row or where.rows.count(row) == 1):
                    why = "initialisation would make it anew"
                    yield Change(f"the file {_shown(path)} is gone, and {why}")
                absent += [at] if entry.kind in _MAY_BE_ABSENT else []
            elif change := _plain_change(entry, path, stamp):
                yield _change(path, change)
            elif entry.kind in _HASHED:
                unread.append((path, entry))
        for path, change in self._absence(stamps).unexplained(absent) if absent else ():
            yield _change(path, change)
        for (path, entry), digest in zip(unread, cache.of([p for p, _ in unread]), strict=True):
            if digest is None:
                yield Change(f"{_shown(path)} cannot be read, or is being written")
            elif digest == entry.digest:
                continue
            elif entry.kind not in (Kind.LISTED, Kind.SEARCHED):
                yield _change(path, f"the file {_shown(path)} changed")
            elif change := self._changed_entry(entry, path, stamps):
                yield Change(change)

    def _has_target(self, link: bytes, recorded: bytes) -> bool:
        then = os.fsencode(self._launch.outside(os.fsdecode(recorded)))
        moves = [(old, new) for old, new in self._where.moves if then.startswith(old + b"/")]
        targets = [then, *(new + then[len(old) :] for old, new in moves)]
        return os.fsencode(stable(os.fsdecode(os.readlink(link)))) in targets

    def _changed_entry(self, entry: Entry, folder: bytes, stamps: list[bytes]) -> str | None:
        known, watched = (set(names.split(b"/")) - {b""} for names in entry.detail.split(b"\0"))
        try:
            names = set(digests.names_in(folder))
        except OSError:
            return f"{_shown(folder)} cannot be read"
        if entry.kind == Kind.LISTED:
            return self._absence(stamps).changed_listing(folder, known, names)
        new = {name for name in names - known if is_watched(name, watched)}
        return self._absence(stamps).new_entry(folder, new) if new else None

    def _absence(self, stamps: list[bytes]) -> "Absence":
        if self._lazy is None:
            from ray_ckpt.inputs.absence import Absence

            left = outputs.paths_now(self._inputs, self._launch, self._moved)
            where = self._where
            self._lazy = Absence(
                self._table, where.rows, where.paths, stamps, left, where.new_places, self._launch
            )
        return self._lazy


def _plain_change(entry: Entry, path: bytes, stamp: Stamp) -> str | None:
    """Of a path that exists, without reading it."""
    kind = entry.kind
    if kind == Kind.MISSING:
        if stamp.type == digests.UNREADABLE:
            return None
        return f"{_shown(path)} exists now, and was looked for in vain at capture"
    if kind == Kind.PRESENT:
        return None
    if kind == Kind.LINK:
        return f"the link {_shown(path)} points elsewhere"
    if kind == Kind.ACCESS:
        same = os.access(path, entry.size & ~DENIED) != bool(entry.size & DENIED)
        return None if same else f"the permissions of {_shown(path)} changed"
    if stamp.type == digests.UNREADABLE:
        return f"{_shown(path)} cannot be read"
    if kind == Kind.MODE:
        info = status(os.fsdecode(path))
        same = info is not None and info.st_mode & stat.S_IRWXU == entry.size
        return None if same else f"the permissions of {_shown(path)} changed"
    if kind in (Kind.LISTED, Kind.SEARCHED, Kind.FOLDER):
        return None if stamp.type == digests.FOLDER else f"{_shown(path)} is no longer a folder"
    same = stamp.type == digests.REGULAR and stamp.size == entry.size
    return None if same else f"the file {_shown(path)} changed"


def _change(path: bytes, text: str) -> Change:
    from ray_ckpt.inputs import credentials

    if credentials.is_file(os.fsdecode(path)):
        return Change(text, advise_rereading, per_replica=True)
    return Change(text)


def _shown(path: bytes) -> str:
    return path.decode(errors="backslashreplace")
