"""Tells data that is simply not on this node from data that was replaced or is partly gone.

The first is no miss, so that a new node needs no weights. The others are.
"""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable

from ray_ckpt.inputs import digests, modules, places
from ray_ckpt.inputs.digests import Stamp
from ray_ckpt.inputs.exclusions import Exclusions
from ray_ckpt.inputs.homes import homes
from ray_ckpt.inputs.recorded import Kind, Table
from ray_ckpt.snapshot.launch import Launch

_SMALL = 1 << 20


class Absence:
    """`paths` are those that a check looks at, each for a row of `table`, with their `stamps`."""

    def __init__(
        self,
        table: Table,
        rows: list[int],
        paths: list[bytes],
        stamps: list[bytes],
        outputs: Collection[str],
        launch: Launch,
    ) -> None:
        self._table, self._rows, self._paths, self._launch = table, rows, paths, launch
        self._outputs = {*outputs, *(up for path in outputs for up in places.ancestors(path))}
        self._exclusions = Exclusions(launch)
        self._present: set[int] = set()  # rows, in any of their places
        self._present_data: dict[str, str] = {}  # by folder, one file that is directly in it
        self._present_below: dict[str, str] = {}
        self._absent_data: list[str] = []
        self._checked_for: set[str] = set()  # absent files that were looked at, not only opened
        self._neighbours: dict[str, set[bytes]] = defaultdict(set)
        for at, row in enumerate(rows):
            if (kind := table.kinds[row]) in (Kind.CODE, Kind.MAPPED, Kind.MISSING):
                continue
            path, exists = self._path(at), Stamp.parse(stamps[at]).type != digests.ABSENT
            if exists:
                self._present.add(row)
            if kind == Kind.NEIGHBOURS:
                self._neighbours[path].update(table.details.get(row, b"").split(b"/"))
            elif kind == Kind.MODE and not exists:
                self._checked_for.add(path)
            elif kind == Kind.DATA and not exists:
                self._absent_data.append(path)
            elif kind == Kind.DATA:
                self._present_data[os.path.dirname(path)] = path
        for path in self._present_data.values():
            self._present_below |= dict.fromkeys(places.ancestors(path), path)
        # These hold many things that have nothing to do with each other.
        anchors = [*map(launch.outside, homes(launch).values()), *modules.search_path(launch)]
        self._general = {*anchors, *(up for it in anchors for up in places.ancestors(it))}

    def unexplained(self, absent: Iterable[int]) -> str | None:
        """Why one of these absent paths is a change, if one is."""
        others: dict[int, list[str]] = defaultdict(list)
        for at in absent:
            row = self._rows[at]
            if self._table.kinds[row] != Kind.DATA:
                others[row].append(self._path(at))
            elif change := self._gone_data(self._path(at), row):
                return change
        # Of a path that was not read, being there was the answer, unless it went with the data.
        units = {_missing_part(path) for path in self._absent_data}
        folders = {os.path.dirname(path) for path in self._absent_data}
        for row, paths in others.items():
            if row not in self._present and not any(
                path in self._outputs
                or places.in_hub(path)
                or _missing_part(path) in units
                or os.path.dirname(path) in folders - self._general
                for path in paths
            ):
                return f"{_shown(paths[0])} is gone"
        return None

    def changed_listing(self, folder: bytes, known: set[bytes], names: set[bytes]) -> str | None:
        if change := self.new_entry(folder, names - known):
            return change
        top = _normal(folder)
        lost = [path for path in self._counting(top, known - names) if path not in self._outputs]
        left = [path for path in self._counting(top, names) if path not in self._outputs]
        # An empty mount point, on a node without the data.
        if not lost or (not left and any(it.startswith(f"{top}/") for it in self._absent_data)):
            return None
        return f"{_shown(lost[0])} is gone"

    def new_entry(self, folder: bytes, names: set[bytes]) -> str | None:
        new = self._counting(_normal(folder), names)
        return f"{_shown(new[0])} is new" if new else None

    def _gone_data(self, path: str, row: int) -> str | None:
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
        # A small file that was checked for may be optional, as an override is.
        optional = path in self._checked_for and self._table.sizes[row] <= _SMALL
        if optional and missing == path and now & then:
            return f"the file {_shown(path)}, which initialisation checked for, is gone"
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


def _missing_part(path: str) -> str:
    """The highest part of an absent path that is no folder here."""
    while not os.path.isdir(parent := os.path.dirname(path)):
        path = parent
    return path


def _shown(path: str) -> str:
    return os.fsencode(path).decode(errors="backslashreplace")
