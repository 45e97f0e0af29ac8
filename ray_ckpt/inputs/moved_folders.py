"""Which folders are elsewhere in this launch than they were at capture.

A path does not say whether it was spelt out or built from HOME, the working folder or `__file__`.
So what lies in a folder that has moved is checked in both places.
"""

import os
import sys
from collections.abc import Mapping, Sequence

from ray_ckpt.inputs import modules, places
from ray_ckpt.inputs.own_code import PACKAGE
from ray_ckpt.inputs.recorded import Inputs
from ray_ckpt.snapshot.launch import Launch


def folders(
    old_homes: Mapping[str, bytes], homes: Mapping[str, bytes], moved: Mapping[bytes, bytes]
) -> list[tuple[bytes, bytes]]:
    """The old and the new place of each. `moved` has those of the top-level modules."""
    pairs = {(old_homes[name], homes[name]) for name in homes}
    pairs |= {(os.path.dirname(old), os.path.dirname(new)) for old, new in moved.items()}
    # A path may also have been built upwards, as in abspath("../settings.json").
    pairs |= {
        (os.path.dirname(old), os.path.dirname(new))
        for old, new in pairs - {(old_homes[n], homes[n]) for n in homes if n != "cwd"}
    }
    return sorted((old.rstrip(b"/"), new.rstrip(b"/")) for old, new in pairs if old != new)


class NewPlaces:
    """Where a path would be now, if it was built from the nearest known folder above it."""

    def __init__(
        self,
        inputs: Inputs,
        homes: Mapping[str, bytes],
        moved: Mapping[bytes, bytes],
    ) -> None:
        # Where two of them were the same folder, the later one decides.
        names = "cwd", *sorted({*homes} - {"cwd"})
        self._new = {inputs.homes[name]: homes[name] for name in names}
        self._new |= {os.path.dirname(old): os.path.dirname(new) for old, new in moved.items()}
        self._new |= {old: moved.get(old, old) for it in inputs.modules.values() for old in it}

    def of(self, path: bytes) -> bytes:
        around = [old for old in self._new if (path + b"/").startswith(old + b"/")]
        nearest = max(around, key=len, default=None)
        return path if nearest is None else self._new[nearest] + path[len(nearest) :]


class Project:
    """The folders that were on sys.path and no longer are. Their code must have moved with them."""

    def __init__(self, old_search_path: Sequence[bytes], launch: Launch) -> None:
        now = modules.search_path_inside(launch)
        self._left = {folder.rstrip(b"/") for folder in old_search_path if folder not in now}
        software = map(os.fsencode, (sys.prefix, sys.base_prefix, PACKAGE))
        self._staying = [folder + b"/" for folder in (*now, *software)]

    def must_have_moved(self, folder: bytes, path: bytes) -> bool:
        """Whether `path`, which is code in `folder`, must be found in that folder's new place."""
        return (
            folder in self._left
            and not any(len(it) > len(folder) and path.startswith(it) for it in self._staying)
            and not places.is_system(os.fsdecode(path))
        )
