"""Decides whether a file's absence is a change, or only means that this node lacks the data.

A new node needs no weights. So a file or folder that is absent as a whole is forgiven if it held a
file that a cold start could not have done without. Any other absence is a miss, and so is data
that was replaced or is only partly gone.
"""

import functools
import os
from collections import defaultdict
from collections.abc import Collection, Iterator

from ray_ckpt.inputs import credentials, digests, modules, places
from ray_ckpt.inputs.digests import Stamp
from ray_ckpt.inputs.exclusions import Exclusions
from ray_ckpt.inputs.homes import CACHES, homes
from ray_ckpt.inputs.moved_folders import NewPlaces
from ray_ckpt.inputs.recorded import CHECKED, NEEDED, Kind, Table
from ray_ckpt.snapshot.launch import Launch


class Absence:
    """`paths` are those that a check looks at, each for a row of `table`, with their `stamps`."""

    def __init__(
        self,
        table: Table,
        rows: list[int],
        paths: list[bytes],
        stamps: list[bytes],
        outputs: Collection[str],
        new_places: NewPlaces,
        launch: Launch,
    ) -> None:
        self._new_places = new_places
        self._table, self._rows, self._paths, self._launch = table, rows, paths, launch
        self._outputs = {*outputs, *(up for path in outputs for up in places.ancestors(path))}
        self._exclusions = Exclusions(launch)
        self._present: set[int] = set()  # rows, in any of their places
        self._present_data: dict[str, str] = {}  # by folder, one file that is directly in it
        self._present_below: dict[str, str] = {}
        self._needed: list[str] = []  # absent files that a cold start could not do without
        self._checked: set[str] = set()  # folders that the user's code can do without
        self._neighbours: dict[str, set[bytes]] = defaultdict(set)
        for at, row in enumerate(rows):
            if (kind := table.kinds[row]) in (Kind.CODE, Kind.MAPPED, Kind.MISSING):
                continue
            path, exists = self._path(at), Stamp.parse(stamps[at]).type != digests.ABSENT
            if exists:
                self._present.add(row)
            if kind == Kind.NEIGHBOURS:
                self._neighbours[path].update(table.details.get(row, b"").split(b"/"))
            elif table.details.get(row) == CHECKED:
                self._checked.add(path)
            elif not exists and kind == Kind.DATA and table.details.get(row) == NEEDED:
                self._needed.append(path)
            elif exists and kind == Kind.DATA:
                self._present_data[os.path.dirname(path)] = path
        for path in self._present_data.values():
            self._present_below |= dict.fromkeys(places.ancestors(path), path)
        # These hold many things that have nothing to do with each other.
        anchors = [*map(launch.outside, homes(launch).values()), *modules.search_path(launch)]
        self._general = {*anchors, *(up for it in anchors for up in places.ancestors(it))}
        known = homes(launch)
        caches = (known[name] for name in CACHES)
        self._caches = tuple(f"{launch.outside(folder)}/" for folder in caches)
        self._unit = functools.cache(_missing_unit)
        self._forgiven = {
            self._unit(path)
            for path in self._needed
            if not any(
                folder in self._checked and len(folder) >= len(self._unit(path))
                for folder in places.ancestors(path)
            )
        }

    def unexplained(self, absent: list[int]) -> Iterator[tuple[bytes, str]]:
        """The absent paths that are changes, and why. Files that were read come first."""
        for at in sorted(absent, key=lambda at: self._table.kinds[self._rows[at]] != Kind.DATA):
            row, path = self._rows[at], self._path(at)
            is_data = self._table.kinds[row] == Kind.DATA
            if is_data and (change := self._partly_gone(path, row)):
                yield self._paths[at], change
            elif self._is_looked_for_here(at) and not self._is_forgiven(path, is_data):
                why = ", and initialisation may be able to do without it" if is_data else ""
                yield self._paths[at], f"{'the file ' * is_data}{_shown(path)} is gone{why}"

    def _is_looked_for_here(self, at: int) -> bool:
        """What lay in a folder that has moved is checked in several places, but expected in one."""
        row = self._rows[at]
        recorded = self._table.paths[row]
        if at == row:
            return row not in self._present
        path = self._launch.inside(self._path(at))
        if self._table.kinds[row] in (Kind.LINK, Kind.LISTED) or places.is_system(path):
            return False
        is_checked = (
            self._table.kinds[row] != Kind.FOLDER or self._table.details.get(row) == CHECKED
        )
        is_software = places.is_software(os.fsdecode(recorded), self._launch)
        return is_checked and not is_software and os.fsencode(path) == self._new_places.of(recorded)

    def _is_forgiven(self, path: str, is_data: bool) -> bool:
        if not is_data and (path in self._outputs or self._is_in_cache(path)):
            return True
        if credentials.is_file(path) and not places.in_hub(path):
            return False
        return self._unit(path) in self._forgiven

    def _is_in_cache(self, path: str) -> bool:
        return places.in_hub(path) or f"{path}/".startswith(self._caches)

    def changed_listing(self, folder: bytes, known: set[bytes], names: set[bytes]) -> str | None:
        if change := self.new_entry(folder, names - known):
            return change
        top = _normal(folder)
        lost = [path for path in self._counting(top, known - names) if path not in self._outputs]
        left = [path for path in self._counting(top, names) if path not in self._outputs]
        # An empty mount point, on a node without the data.
        if not lost or (not left and top in self._forgiven):
            return None
        return f"{_shown(lost[0])} is gone"

    def new_entry(self, folder: bytes, names: set[bytes]) -> str | None:
        new = self._counting(_normal(folder), names)
        return f"{_shown(new[0])} is new" if new else None

    def _partly_gone(self, path: str, row: int) -> str | None:
        missing = _missing_part(path)
        folder = os.path.dirname(missing)
        own = folder not in self._general and folder.count("/") > 1
        rest = self._present_data.get(folder) if own or missing == path else None
        if rest := rest or (self._present_below.get(folder) if own else None):
            return f"the file {_shown(path)} is gone, while {_shown(rest)} is still there"
        is_elsewhere = row in self._present
        if os.path.exists(missing) and not is_elsewhere:
            return f"{_shown(missing)} is no longer a folder"
        if not (own or missing == path) or folder not in self._neighbours:
            return None
        try:
            now, then = set(digests.names_in(os.fsencode(folder))), self._neighbours[folder]
        except OSError:
            return f"{_shown(folder)} cannot be read"
        new = [
            it for it in self._counting(folder, now - then, logs=False) if it not in self._outputs
        ]
        if new and not is_elsewhere:
            return f"the file {_shown(path)} is gone, and {_shown(new[0])} is new"
        return None

    def _counting(self, folder: str, names: set[bytes], logs: bool = True) -> list[str]:
        paths = (os.path.join(folder, os.fsdecode(name)) for name in sorted(names))
        inside = self._launch.inside
        return [it for it in paths if not self._exclusions.why(inside(it), written=not logs)]

    def _path(self, at: int) -> str:
        return _normal(self._paths[at])


def _normal(path: bytes) -> str:
    text = os.fsdecode(path).removesuffix("/.") or "/"
    if "/../" in f"{text}/":
        head, _, tail = f"{text}/".rpartition("/../")
        return os.path.normpath(os.path.join(os.path.realpath(f"{head}/.."), tail))
    return text


def _missing_unit(path: str) -> str:
    """The whole that an absent path is missing with: a file, a folder, or an empty mount point."""
    missing = _missing_part(path)
    try:
        is_empty = set(os.listdir(os.path.dirname(missing))) <= {"lost+found"}
    except OSError:
        return missing
    return os.path.dirname(missing) if is_empty else missing


def _missing_part(path: str) -> str:
    """The highest part of an absent path that is no folder here."""
    while not os.path.isdir(parent := os.path.dirname(path)):
        path = parent
    return path


def _shown(path: str) -> str:
    return os.fsencode(path).decode(errors="backslashreplace")
