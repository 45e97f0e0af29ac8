"""Works out where a snapshot's files are in a launch whose folders have moved since the capture.

A recorded path does not show whether it was a literal, or was built from HOME, the working folder
or `__file__`. So a file in a folder that has moved is checked in both the old and the new location.
"""

import os
import sys
from collections.abc import Mapping

from ray_ckpt.inputs import modules, places
from ray_ckpt.inputs.homes import homes as find_homes
from ray_ckpt.inputs.own_code import PACKAGE
from ray_ckpt.inputs.recorded import Inputs, Kind, Table
from ray_ckpt.snapshot.launch import ROOTS_DIR, Launch

Moved = Mapping[bytes, bytes]  # the new path of each top-level module that has moved, by old path


class Locations:
    """Every path on this node that a check must look at.

    `paths[at]` must match row `rows[at]` of `table`. The list starts with one path for each row, in
    order. The new locations of the files in moved folders follow.
    """

    def __init__(self, table: Table, inputs: Inputs, launch: Launch, moved: Moved) -> None:
        homes = {name: os.fsencode(folder) for name, folder in find_homes(launch).items()}
        self.table = table
        self.moved_modules = moved
        self.moves = _moved_folders(inputs.homes, homes, moved)
        self.rows = list(range(len(table.paths)))
        self.optional: set[int] = set()  # the indexes in `paths` at which code may be absent
        paths = list(table.paths)
        for old, new in moved.items():
            for row in table.rows_under(old):
                if table.kinds[row] != Kind.MAPPED:
                    paths[row] = new + table.paths[row][len(old) :]
        on_path = modules.search_path_inside(launch)
        left = {folder.rstrip(b"/") for folder in inputs.search_path if folder not in on_path}
        software = map(os.fsencode, (sys.prefix, sys.base_prefix, PACKAGE))
        staying = [folder + b"/" for folder in (*on_path, *software)]
        for old, new in self.moves:
            # If a folder has left sys.path, its code must exist in the new location. Installed
            # software, and subfolders that are still on sys.path, are excepted.
            excepted = tuple(folder for folder in staying if len(folder) > len(old))
            for row in table.rows_under(old):
                kind = table.kinds[row]
                path = table.paths[row]
                if kind in (Kind.CODE, Kind.SEARCHED) and paths[row] != path:
                    continue  # it belongs to a module, whose new location is the only one
                if kind in (Kind.CODE, Kind.MAPPED) and (
                    old not in left
                    or path.startswith(excepted)
                    or places.is_system(os.fsdecode(path))
                ):
                    self.optional.add(len(self.rows))
                self.rows.append(row)
                paths.append(new + path[len(old) :])
        self.paths = _on_host(paths, homes["cwd"], launch)
        # If two of these were the same folder at capture, the later one wins.
        names = "cwd", *sorted({*homes} - {"cwd"})
        self._new = {inputs.homes[name]: homes[name] for name in names}
        self._new |= {os.path.dirname(old): os.path.dirname(new) for old, new in moved.items()}
        self._new |= {old: moved.get(old, old) for it in inputs.modules.values() for old in it}

    def new_path(self, path: bytes) -> bytes:
        """What a recorded path would be now, if it was built from the nearest home or module."""
        above = [old for old in self._new if (path + b"/").startswith(old + b"/")]
        nearest = max(above, key=len, default=None)
        return path if nearest is None else self._new[nearest] + path[len(nearest) :]


def _moved_folders(
    old_homes: Mapping[str, bytes], homes: Mapping[str, bytes], moved: Moved
) -> list[tuple[bytes, bytes]]:
    """The old and the new path of each folder that has moved."""
    pairs = {(old_homes[name], homes[name]) for name in homes}
    pairs |= {(os.path.dirname(old), os.path.dirname(new)) for old, new in moved.items()}
    # Add the parents of the project's folders, for paths such as abspath("../settings.json").
    project = pairs - {(old_homes[name], homes[name]) for name in homes if name != "cwd"}
    pairs |= {(os.path.dirname(old), os.path.dirname(new)) for old, new in project}
    return sorted((old.rstrip(b"/"), new.rstrip(b"/")) for old, new in pairs if old != new)


def _on_host(paths: list[bytes], cwd: bytes, launch: Launch) -> list[bytes]:
    """Make recorded paths absolute paths of the host. They are joined to do that quickly."""
    joined = b"\0".join([b"", *paths, b""]).replace(b"\0./", b"\0" + cwd + b"/")
    for name, folder in launch.roots.items():
        old = os.fsencode(f"\0{ROOTS_DIR}/{name}")
        new = os.fsencode(f"\0{folder}")
        joined = joined.replace(old + b"/", new + b"/")
        while old + b"\0" in joined:  # adjacent matches share a NUL, so one pass misses some
            joined = joined.replace(old + b"\0", new + b"\0")
    return joined.split(b"\0")[1:-1]
