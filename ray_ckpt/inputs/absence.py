"""Decides whether an absent file is a change, or only means that this node lacks the data.

A new node needs no weights. So the absence of a file or a whole folder is "forgiven", and is not a
change, if it contained a file that a cold start could not have done without. Any other absence is a
miss, and so is data that was replaced or is only partly gone.
"""

import functools
import os
from collections import defaultdict
from collections.abc import Collection, Iterator

from ray_ckpt.inputs import credentials, digests, modules, places
from ray_ckpt.inputs.digests import Stamp
from ray_ckpt.inputs.exclusions import Exclusions
from ray_ckpt.inputs.homes import cache_prefixes, homes
from ray_ckpt.inputs.moved_folders import Locations
from ray_ckpt.inputs.places import shown
from ray_ckpt.inputs.recorded import CHECKED, NEEDED, Kind
from ray_ckpt.snapshot.launch import Launch


class Absence:
    """Judges the absent paths of one check. `at` is an index into `where.paths` and `stamps`."""

    def __init__(
        self, where: Locations, stamps: list[bytes], outputs: Collection[str], launch: Launch
    ) -> None:
        self._where = where
        self._table = where.table
        self._launch = launch
        self._outputs = places.with_ancestors(outputs)
        self._exclusions = Exclusions(launch)
        self._present: set[int] = set()  # the rows whose path exists in at least one location
        self._present_data: dict[str, str] = {}  # by folder, a data file that is directly in it
        self._present_below: dict[str, str] = {}  # by folder, a data file at any depth below it
        needed: list[str] = []  # absent files that a cold start could not do without
        checked: set[str] = set()  # folders that the user's code can do without
        self._neighbours: dict[str, set[bytes]] = defaultdict(set)  # folders' entries at capture
        for at, row in enumerate(where.rows):
            if (kind := self._table.kinds[row]) in (Kind.CODE, Kind.MAPPED, Kind.MISSING):
                continue
            path = _normal(where.paths[at])
            exists = Stamp.parse(stamps[at]).type != digests.ABSENT
            if exists:
                self._present.add(row)
            detail = self._table.details.get(row, b"")
            if kind == Kind.NEIGHBOURS:
                self._neighbours[path].update(detail.split(b"/"))
            elif detail == CHECKED:
                checked.add(path)
            elif not exists and kind == Kind.DATA and detail == NEEDED:
                needed.append(path)
            elif exists and kind == Kind.DATA:
                self._present_data[os.path.dirname(path)] = path
        for path in self._present_data.values():
            self._present_below |= dict.fromkeys(places.ancestors(path), path)
        # Folders such as HOME contain unrelated files, so one file says nothing about another.
        anchors = [*map(launch.outside, homes(launch).values()), *modules.search_path(launch)]
        self._general = places.with_ancestors(anchors)
        self._caches = tuple(map(launch.outside, cache_prefixes(launch)))
        self._unit = functools.cache(_missing_unit)
        self._forgiven: set[str] = set()
        for path in needed:
            unit = self._unit(path)
            # If the user's code checks for the absent folder, a cold start would go on without it.
            if not any(it in checked and len(it) >= len(unit) for it in places.ancestors(path)):
                self._forgiven.add(unit)

    def changes(self, absent: list[int]) -> Iterator[tuple[bytes, str]]:
        """Yield each absent path that counts as a change, with a message. Data files come first."""
        rows = self._where.rows
        for at in sorted(absent, key=lambda at: self._table.kinds[rows[at]] != Kind.DATA):
            path = _normal(self._where.paths[at])
            is_data = self._table.kinds[rows[at]] == Kind.DATA
            if is_data and (change := self._partly_gone(path, rows[at])):
                yield self._where.paths[at], change
            elif self._is_expected_here(at) and not self._is_forgiven(path, is_data):
                change = f"{shown(path)} is gone"
                if is_data:
                    change = f"the file {change}, and initialisation may be able to do without it"
                yield self._where.paths[at], change

    def _is_expected_here(self, at: int) -> bool:
        """Whether the file must exist at this location.

        A file in a folder that has moved is compared in the old and the new location, but need not
        exist in both.
        """
        row = self._where.rows[at]
        recorded = self._table.paths[row]
        if at == row:  # this is the recorded location
            return row not in self._present
        path = self._launch.inside(_normal(self._where.paths[at]))
        if self._table.kinds[row] in (Kind.LINK, Kind.LISTED) or places.is_system(path):
            return False
        if self._table.kinds[row] == Kind.FOLDER and self._table.details.get(row) != CHECKED:
            return False
        is_software = places.is_software(os.fsdecode(recorded), self._launch)
        return not is_software and os.fsencode(path) == self._where.new_path(recorded)

    def _is_forgiven(self, path: str, is_data: bool) -> bool:
        is_in_cache = places.in_hub(path) or f"{path}/".startswith(self._caches)
        if not is_data and (path in self._outputs or is_in_cache):
            return True
        if credentials.is_file(path) and not places.in_hub(path):
            return False
        return self._unit(path) in self._forgiven

    def changed_listing(self, folder: bytes, known: set[bytes], names: set[bytes]) -> str | None:
        """Describe how a listed folder changed, given its `known` entries and its current ones."""
        if change := self.new_entry(folder, names - known):
            return change
        top = _normal(folder)
        lost = [path for path in self._not_exempt(top, known - names) if path not in self._outputs]
        left = [path for path in self._not_exempt(top, names) if path not in self._outputs]
        # A forgiven folder with nothing left is an empty mount point on a node without the data.
        if not lost or (not left and top in self._forgiven):
            return None
        return f"{shown(lost[0])} is gone"

    def new_entry(self, folder: bytes, names: set[bytes]) -> str | None:
        new = self._not_exempt(_normal(folder), names)
        return f"{shown(new[0])} is new" if new else None

    def _partly_gone(self, path: str, row: int) -> str | None:
        """Describe the change if the data around an absent file was replaced or is partly there."""
        missing = _missing_part(path)
        folder = os.path.dirname(missing)
        is_specific = folder not in self._general and folder.count("/") > 1
        is_related = is_specific or missing == path  # the folder's other files belong with this one
        rest = self._present_data.get(folder) if is_related else None
        if is_specific and not rest:
            rest = self._present_below.get(folder)
        if rest:
            return f"the file {shown(path)} is gone, while {shown(rest)} is still there"
        is_elsewhere = row in self._present
        if os.path.exists(missing) and not is_elsewhere:
            return f"{shown(missing)} is no longer a folder"
        if not is_related or folder not in self._neighbours:
            return None
        try:
            added = set(digests.names_in(os.fsencode(folder))) - self._neighbours[folder]
        except OSError:
            return f"{shown(folder)} cannot be read"
        new = [it for it in self._not_exempt(folder, added, logs=False) if it not in self._outputs]
        if new and not is_elsewhere:
            return f"the file {shown(path)} is gone, and {shown(new[0])} is new"
        return None

    def _not_exempt(self, folder: str, names: set[bytes], logs: bool = True) -> list[str]:
        """The paths of these entries that are not exempt. Logs and locks count only if `logs`."""
        paths = (os.path.join(folder, os.fsdecode(name)) for name in sorted(names))
        inside = self._launch.inside
        return [it for it in paths if not self._exclusions.why(inside(it), written=not logs)]


def _normal(path: bytes) -> str:
    """Normalise a path. ".." is resolved on disk, because it may follow a symbolic link."""
    text = os.fsdecode(path).removesuffix("/.") or "/"
    if "/../" in f"{text}/":
        head, _, tail = f"{text}/".rpartition("/../")
        return os.path.normpath(os.path.join(os.path.realpath(f"{head}/.."), tail))
    return text


def _missing_unit(path: str) -> str:
    """The largest thing that is absent with `path`: a file, a folder, or an empty mount point."""
    missing = _missing_part(path)
    try:
        is_empty = set(os.listdir(os.path.dirname(missing))) <= {"lost+found"}
    except OSError:
        return missing
    return os.path.dirname(missing) if is_empty else missing


def _missing_part(path: str) -> str:
    """The shortest prefix of an absent path that is not a folder on this node."""
    while not os.path.isdir(parent := os.path.dirname(path)):
        path = parent
    return path
